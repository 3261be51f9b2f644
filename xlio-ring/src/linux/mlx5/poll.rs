//! From what waits in the completion queues to the cheapest way of taking it.
//!
//! Each way is a function of its own, so that none pays for the registers of another.

use super::completions::Cqe;
use super::port::Port;
use super::{Mlx5Ring, first};
use crate::RxPiece;

impl Mlx5Ring {
    #[inline(always)]
    pub(super) fn poll(&mut self, batch: &mut Vec<RxPiece>) {
        let [port] = &self.ports[..] else {
            return self.poll_all(batch);
        };
        match port.sender.has_completed() {
            true => self.reap_and_poll(batch),
            false => self.poll_only(batch),
        }
    }

    /// For a ring of one port.
    #[inline(always)]
    fn poll_only(&mut self, batch: &mut Vec<RxPiece>) {
        let receiver = &first(&mut self.ports).receiver;
        if let Some(cqe) = receiver.completions.cursor.frame() {
            // SAFETY: it is the next CQE, and a lone one is not the last.
            unsafe {
                match receiver.completions.cursor.is_lone(cqe) {
                    true => self.take_lone(batch, cqe),
                    false => self.take_run(batch, 0),
                }
            }
        } else if receiver.is_ready() {
            self.take_in(batch, 0);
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
        self.turn = if self.turn + 1 < ports {
            self.turn + 1
        } else {
            0
        };
        for index in (self.turn..ports).chain(0..self.turn) {
            if self.ports[index].sender.has_completed() {
                self.reap(index);
            }
            if self.ports[index].receiver.is_ready() {
                self.take_run(batch, index);
            }
        }
    }

    #[inline(never)]
    pub(super) fn reap(&mut self, index: usize) {
        let sender = &mut self.ports[index].sender;
        if let Err(fault) = sender.reap(&mut self.pool) {
            let restarted = sender.stop(&mut self.pool).and_then(|()| sender.start());
            self.count("send", fault, restarted);
        }
    }

    /// # Safety
    /// `cqe` is the first port's next, a frame, and not the last of its lap.
    #[inline(never)]
    unsafe fn take_lone(&mut self, batch: &mut Vec<RxPiece>, cqe: Cqe) {
        let Port {
            receiver, clock, ..
        } = first(&mut self.ports);
        // SAFETY: passed on to the caller.
        if !unsafe { receiver.receive_lone(cqe, batch, &mut self.pool, &clock.conversion) } {
            self.take_run(batch, 0);
        }
    }

    #[inline(never)]
    fn take_run(&mut self, batch: &mut Vec<RxPiece>, index: usize) {
        let Port {
            receiver, clock, ..
        } = &mut self.ports[index];
        receiver.receive_run(
            batch,
            &mut self.pool,
            &mut self.rx.buffers,
            &clock.conversion,
        );
        if receiver.is_ready() {
            self.take_in(batch, index);
        }
    }

    /// Starts with a CQE that a run does not take.
    #[inline(never)]
    fn take_in(&mut self, batch: &mut Vec<RxPiece>, index: usize) {
        let (port, pool, rx) = (&mut self.ports[index], &mut self.pool, &mut self.rx);
        let (receiver, clock) = (&mut port.receiver, &port.clock.conversion);
        // Bounded, in case all that comes is dropped.
        for _ in 0..batch.capacity() {
            match receiver.receive_any(batch, pool, rx, clock) {
                Ok(true) if receiver.completions.cursor.frame().is_none() => {}
                Ok(true) => receiver.receive_run(batch, pool, &mut rx.buffers, clock),
                Ok(false) => return,
                Err(fault) => {
                    rx.stats.rx_drops += 1;
                    let restarted = receiver.restart(&mut rx.buffers, &port.keys);
                    if restarted.is_err() {
                        receiver.completions.discard();
                    }
                    return self.count("receive", fault, restarted);
                }
            }
        }
    }
}
