//! The receive window: what to offer (RFC 9293 section 3.8.6.2.2, RFC 7323 section 2), and how far
//! to let it grow.

use xlio_ring::Ring;

use super::Connection;
use crate::env::Env;
use crate::time::MILLISECOND;
use crate::wire::Seq;
use crate::wire::tcp::Segment;

const INITIAL_SPACE: u32 = 128 << 10;
/// The window covers at least this long, because the reader is not always on a core.
const MIN_PERIOD: u64 = 2 * MILLISECOND;

pub(super) struct Window {
    /// The acknowledgment number that we last sent: Linux's `rcv_wup`.
    pub acked: Seq,
    /// The right edge of all that we have offered. It never moves back.
    pub edge: Seq,
    pub scale: u8,
    /// How many unread bytes to allow, unless the options allow fewer.
    pub space: u32,
    /// Data was dropped for lack of memory, so the peer is told to wait.
    pub starved: bool,
    /// Bytes read since `period_start`.
    read: u32,
    period_start: u64,
    /// The round trip in milliseconds, as echoed timestamps show it to a receiver.
    echo_rtt: u16,
}

impl Window {
    pub fn new(now: u64) -> Self {
        Self {
            acked: Seq(0),
            edge: Seq(0),
            scale: 0,
            space: INITIAL_SPACE,
            starved: false,
            read: 0,
            period_start: now,
            echo_rtt: 0,
        }
    }
}

/// A window to send.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub field: u16,
    edge: Seq,
}

impl Connection {
    /// RCV.WND.
    #[inline]
    pub(super) fn open_window(&self) -> u32 {
        self.window.edge.beyond(self.rcv.nxt)
    }

    #[inline]
    fn space(&self) -> u32 {
        self.window
            .space
            .min(self.options.recv_buffer)
            .max(1 << self.window.scale)
    }

    /// The field that offers all of the space.
    pub(super) fn widest_window(&self) -> u16 {
        (self.space() >> self.window.scale).min(u16::MAX.into()) as u16
    }

    #[inline(always)]
    pub(super) fn offer(&self, env: &Env<impl Ring>) -> Offer {
        let (scale, open, space) = (self.window.scale, self.open_window(), self.space());
        let mut free = space.saturating_sub(self.rcv.queue.len());
        if env.pool().is_low() {
            free = free.min((4 * self.snd.mss).max(1 << scale));
        }
        // Silly window avoidance: never open by a sliver.
        let mut units = if free < self.snd.mss.min(space / 2) {
            0
        } else {
            free >> scale
        };
        if units << scale < open {
            // Rounding up keeps the edge from moving back, but tiny segments could push it on for
            // ever. Past some slack it is rounded down, which RFC 7323 section 2.4 allows.
            let slack = self.rcv.queue.len() + open <= space + space / 4;
            units = (open + if slack { (1 << scale) - 1 } else { 0 }) >> scale;
        }
        let field = if self.window.starved {
            0
        } else {
            units.min(u16::MAX.into())
        };
        Offer {
            field: field as u16,
            edge: self.rcv.nxt + open.max(field << scale),
        }
    }

    /// Notes that an acknowledgment with this window has left.
    #[inline(always)]
    pub(super) fn commit(&mut self, offer: Offer) {
        (self.window.acked, self.window.edge) = (self.rcv.nxt, offer.edge);
    }

    /// The program has taken `len` bytes.
    #[inline(always)]
    pub(super) fn on_read(&mut self, env: &mut Env<impl Ring>, len: u32) {
        self.window.read = self.window.read.saturating_add(len);
        if self.window.read > self.window.space / 2 {
            self.tune(env.now);
        }
        // The first test is cheaper, and follows from the second.
        if self.window.edge <= self.rcv.nxt + self.window.space / 2
            && self.open_window() <= self.space() / 2
        {
            self.announce_window(env);
        }
        self.ack_after_read(env);
    }

    /// Tells the peer if the window can double.
    pub(super) fn announce_window(&mut self, env: &mut Env<impl Ring>) {
        let (open, offered) = (
            self.open_window(),
            u32::from(self.offer(env).field) << self.window.scale,
        );
        if offered > 0 && offered >= 2 * open && !self.rcv.fin_received && !self.is_finished() {
            self.ack_soon(env);
        }
    }

    /// Dynamic right-sizing: doubles the space when half of it is read within a round trip or two.
    #[cold]
    fn tune(&mut self, now: u64) {
        self.clear_prediction();
        let window = &mut self.window;
        let rtt = self
            .rtt
            .smoothed
            .max(u64::from(window.echo_rtt) * MILLISECOND)
            .max(MIN_PERIOD);
        if now - window.period_start <= 2 * rtt && window.space < self.options.recv_buffer {
            window.space = (2 * window.space).min(self.options.recv_buffer);
        }
        (window.read, window.period_start) = (0, now);
    }

    #[inline(always)]
    pub(super) fn time_receiver(&mut self, env: &Env<impl Ring>, segment: &Segment) {
        if let Some(age) = self.timestamps.echo_age(segment, env.now) {
            // An idle sender echoes old values, so the estimate falls at once and rises slowly.
            let (sample, old) = ((age / MILLISECOND) as u16, self.window.echo_rtt);
            self.window.echo_rtt = if old == 0 {
                sample
            } else {
                sample.min(old.saturating_add(old / 8 + 1))
            };
        }
    }

    /// Makes room for the low-water mark to be reached.
    pub(super) fn fit_low_water_mark(&mut self) {
        self.window.space = self.window.space.max(2 * self.options.recv_lowat);
    }

    #[cold]
    pub(super) fn close_window_for_memory(&mut self, env: &mut Env<impl Ring>) {
        env.counters.no_memory += 1;
        self.clear_prediction();
        self.window.starved = true;
        self.ack_soon(env);
        self.arm_starved(env);
    }
}
