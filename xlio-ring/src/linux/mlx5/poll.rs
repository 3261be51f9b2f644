//! Polls the CQs, and chooses the cheapest receive path for what they hold.
//!
//! Each path is a function of its own, so that none has to save the registers that another needs.

use super::cq::Cqe;
use super::port::Port;
use super::{Mlx5Ring, first};
use crate::RxPiece;

impl Mlx5Ring {
    #[inline(always)]
    pub(super) fn poll(&mut self, batch: &mut Vec<RxPiece>) {
        let [port] = &self.ports[..] else {
            return self.poll_all(batch);
        };
        match port.sq.has_completed() {
            true => self.reap_and_poll(batch),
            false => self.poll_only(batch),
        }
    }

    /// For a ring of one port.
    #[inline(always)]
    fn poll_only(&mut self, batch: &mut Vec<RxPiece>) {
        let rq = &first(&mut self.ports).rq;
        if let Some(cqe) = rq.cq.cursor.frame() {
            // SAFETY: it is the next CQE, and `is_single` checks that another slot follows it.
            unsafe {
                match rq.cq.cursor.is_single(cqe) {
                    true => self.take_single(batch, cqe),
                    false => self.take_burst(batch, 0),
                }
            }
        } else if rq.is_ready() {
            self.take_any(batch, 0);
        }
    }

    #[inline(never)]
    fn reap_and_poll(&mut self, batch: &mut Vec<RxPiece>) {
        self.reap(0);
        self.poll_only(batch);
    }

    /// Under a flood, no port of a bond may always come first.
    #[inline(never)]
    fn poll_all(&mut self, batch: &mut Vec<RxPiece>) {
        let ports = self.ports.len();
        self.first_polled = if self.first_polled + 1 < ports {
            self.first_polled + 1
        } else {
            0
        };
        for index in (self.first_polled..ports).chain(0..self.first_polled) {
            if self.ports[index].sq.has_completed() {
                self.reap(index);
            }
            if self.ports[index].rq.is_ready() {
                self.take_burst(batch, index);
            }
        }
    }

    #[inline(never)]
    pub(super) fn reap(&mut self, index: usize) {
        let sq = &mut self.ports[index].sq;
        if let Err(cqe_error) = sq.reap(&mut self.pool) {
            let restarted = sq.stop(&mut self.pool).and_then(|()| sq.start());
            self.on_queue_error("send", cqe_error, restarted);
        }
    }

    /// # Safety
    /// `cqe` is the first port's next, a frame, and not the last of its pass.
    #[inline(never)]
    unsafe fn take_single(&mut self, batch: &mut Vec<RxPiece>, cqe: Cqe) {
        let Port { rq, clock, .. } = first(&mut self.ports);
        // SAFETY: passed on to the caller.
        if !unsafe { rq.receive_single(cqe, batch, &mut self.pool, &clock.conversion) } {
            self.take_burst(batch, 0);
        }
    }

    #[inline(never)]
    fn take_burst(&mut self, batch: &mut Vec<RxPiece>, index: usize) {
        let Port { rq, clock, .. } = &mut self.ports[index];
        rq.receive_burst(
            batch,
            &mut self.pool,
            &mut self.rx.buffers,
            &clock.conversion,
        );
        if rq.is_ready() {
            self.take_any(batch, index);
        }
    }

    /// Starts with a CQE that a burst does not take.
    #[inline(never)]
    fn take_any(&mut self, batch: &mut Vec<RxPiece>, index: usize) {
        let (port, pool, rx) = (&mut self.ports[index], &mut self.pool, &mut self.rx);
        let (rq, clock) = (&mut port.rq, &port.clock.conversion);
        // Bounded, in case all that comes is dropped.
        for _ in 0..batch.capacity() {
            match rq.receive_any(batch, pool, rx, clock) {
                Ok(true) if rq.cq.cursor.frame().is_none() => {}
                Ok(true) => rq.receive_burst(batch, pool, &mut rx.buffers, clock),
                Ok(false) => return,
                Err(cqe_error) => {
                    rx.stats.rx_drops += 1;
                    let restarted = rq.restart(&mut rx.buffers, &port.keys);
                    if restarted.is_err() {
                        rq.cq.discard();
                    }
                    return self.on_queue_error("receive", cqe_error, restarted);
                }
            }
        }
    }
}
