//! One end's program. It is edge-triggered: once a call would block, only an event brings it back,
//! so a lost wake-up hangs the run.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::sync::LazyLock;

use fastrand::Rng;
use xlio_netstack::*;
use xlio_ring::Ring;

use crate::world::Host;

/// Every stream is a stretch of this.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 2 << 20];
    Rng::with_seed(1).fill(&mut bytes);
    bytes
});

pub fn stream(rng: &mut Rng, most: usize) -> &'static [u8] {
    let len = if rng.u8(..10) == 0 {
        0
    } else {
        rng.usize(..=most)
    };
    &NOISE[rng.usize(..1 << 20)..][..len]
}

#[derive(Debug)]
pub struct Progress {
    pub unsent: usize,
    pub unread: usize,
    pub ended: bool,
    pub error: Option<TcpError>,
}

pub struct Program {
    pub id: Option<TcpId>,
    pub options: TcpOptions,
    pub to_send: &'static [u8],
    pub to_read: &'static [u8],
    pub abort_at: u64,
    pub done: bool,
    pub ready: Readiness,
    rng: Rng,
    write_size: usize,
    read_size: usize,
    pause: u64,
    resume_at: u64,
    shut: bool,
    ended: bool,
    error: Option<TcpError>,
}

impl Program {
    pub fn new(
        rng: &mut Rng,
        options: TcpOptions,
        to_send: &'static [u8],
        to_read: &'static [u8],
    ) -> Self {
        let mut size = |len: usize| [1, 100, 3000, 200_000][rng.usize(..4)].max(len / 100);
        Self {
            id: None,
            options,
            to_send,
            to_read,
            abort_at: u64::MAX,
            done: false,
            ready: Readiness::empty(),
            write_size: size(to_send.len()),
            read_size: size(to_read.len()),
            pause: [0, 0, 100_000, 20_000_000, 2_000_000_000][rng.usize(..5)],
            resume_at: 0,
            shut: false,
            ended: false,
            error: None,
            rng: rng.fork(),
        }
    }

    pub fn progress(&self) -> Progress {
        Progress {
            unsent: self.to_send.len(),
            unread: self.to_read.len(),
            ended: self.ended,
            error: self.error,
        }
    }

    fn may_write(&self) -> bool {
        self.ready.contains(Readiness::WRITABLE) && !self.shut
    }

    fn may_read(&self) -> bool {
        self.ready.contains(Readiness::READABLE) && !self.ended
    }

    pub fn next_step(&self) -> Option<u64> {
        let finished = self.shut && self.ended && self.ready.contains(Readiness::FINISHED);
        let at = if self.may_write() || self.may_read() || finished {
            self.resume_at
        } else {
            u64::MAX
        };
        Some(at.min(self.abort_at)).filter(|&at| at != u64::MAX && self.id.is_some())
    }

    pub fn step(&mut self, stack: &mut Host, now: Instant) {
        let Some(id) = self.id else { return };
        if self.may_write() {
            self.write(stack, now, id);
        }
        if self.may_read() {
            self.read(stack, now, id);
        }
        let abort = now.as_nanos() >= self.abort_at;
        if abort || (self.shut && self.ended && self.ready.contains(Readiness::FINISHED)) {
            self.error = self
                .error
                .or(stack.tcp(id).take_error())
                .or(abort.then_some(TcpError::Reset));
            stack.tcp(id).release(now, abort);
            (self.id, self.done) = (None, true);
        }
        self.resume_at = now.as_nanos()
            + if self.rng.u8(..4) == 0 {
                self.rng.u64(..=self.pause)
            } else {
                0
            };
    }

    fn write(&mut self, stack: &mut Host, now: Instant, id: TcpId) {
        if self.to_send.is_empty() {
            self.shut = true;
            let closed = stack.tcp_readiness(id).contains(Readiness::FINISHED);
            assert_eq!(
                stack.tcp(id).shutdown(now, Shutdown::Write).is_err(),
                closed
            );
            return;
        }
        let data = &self.to_send[..self.rng.usize(1..=self.write_size).min(self.to_send.len())];
        let (first, second) = data.split_at(self.rng.usize(..=data.len()));
        let more = self.rng.u8(..8) == 0;
        let pool = stack.ring_mut().pool_mut();
        let own =
            (self.options.zero_copy && pool.in_use() < 100_000).then(|| pool.alloc(data.len()));
        let result = if let Some(mut buf) = own.flatten() {
            pool.append(&mut buf, data);
            let result = stack.tcp_send_span(now, id, buf.span(), more);
            stack.ring_mut().pool_mut().release(buf);
            result
        } else {
            stack.tcp_send(now, id, &[IoSlice::new(first), IoSlice::new(second)], more)
        };
        if result.is_ok_and(|len| len % 5 == 0) {
            stack.tcp(id).end_record();
        }
        match result {
            Ok(len) => self.to_send = &self.to_send[len..],
            Err(TcpError::WouldBlock) => self.ready -= Readiness::WRITABLE,
            Err(error) => (self.error, self.shut) = (self.error.or(Some(error)), true),
        }
    }

    fn read(&mut self, stack: &mut Host, now: Instant, id: TcpId) {
        let mut bytes = vec![
            0;
            self.rng
                .usize(1..=self.read_size)
                .min(self.to_read.len() + 1)
        ];
        let mode = [RecvMode::Peek, RecvMode::Discard]
            .get(self.rng.usize(..10))
            .copied()
            .unwrap_or(RecvMode::Consume);
        let result = if self.options.zero_copy && mode == RecvMode::Consume {
            stack.tcp_recv_buf(now, id).map(|buf| {
                let pool = stack.ring_mut().pool_mut();
                bytes = buf
                    .as_ref()
                    .map_or(Vec::new(), |buf| pool.bytes(buf.span()).to_vec());
                buf.into_iter().for_each(|buf| pool.release(buf));
                bytes.len()
            })
        } else {
            let cut = self.rng.usize(..=bytes.len());
            let (first, second) = bytes.split_at_mut(cut);
            stack.tcp_recv(
                now,
                id,
                &mut [IoSliceMut::new(first), IoSliceMut::new(second)],
                mode,
            )
        };
        match result {
            Ok(0) => {
                assert!(
                    self.to_read.is_empty() || self.error.is_some(),
                    "a clean end with bytes missing"
                );
                self.ended = true;
            }
            Ok(len) => {
                assert!(
                    mode == RecvMode::Discard || bytes[..len] == self.to_read[..len],
                    "wrong bytes"
                );
                self.to_read = &self.to_read[if mode == RecvMode::Peek { 0 } else { len }..];
            }
            Err(TcpError::WouldBlock) => self.ready -= Readiness::READABLE,
            Err(error) => (self.error, self.ended) = (self.error.or(Some(error)), true),
        }
    }
}
