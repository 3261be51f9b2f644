//! The segment size, path MTU discovery (RFC 1191, RFC 8201) and other ICMP errors (RFC 5927).

use xlio_ring::Ring;

use super::Connection;
use super::timers::Timer;
use crate::env::Env;
use crate::time::SECOND;
use crate::wire::icmp::{Problem, Report};
use crate::wire::{TCP, Template};
use crate::{Path, Readiness};

/// Linux's `tcp_min_snd_mss`.
const MIN_MSS: u32 = 48;
/// Bounds the burst that one frame becomes when segments are small.
const MAX_SEGMENTS_PER_FRAME: u32 = 64;
/// RFC 1191 section 6.3: then a larger size is tried again.
const PATH_MTU_LIFETIME: u64 = 600 * SECOND;

/// The MSS option for an MTU.
pub(super) fn mss_for(mtu: u32, ip_header_len: u32) -> u16 {
    mtu.min(65_535)
        .saturating_sub(ip_header_len + 20)
        .max(MIN_MSS) as u16
}

impl Connection {
    pub(super) fn update_mss(&mut self, env: &Env<impl Ring>) {
        let options = if self.timestamps.enabled { 12 } else { 0 };
        let ip_header_len = self.flow.ip_header_len();
        let mss = u32::from(mss_for(self.path_mtu, ip_header_len).min(self.snd.peer_mss))
            .max(MIN_MSS)
            - options;
        let segments = env.max_tso.saturating_sub(ip_header_len + 20 + options) / mss;
        self.clear_prediction();
        self.snd.mss = mss;
        self.snd.max_frame = segments.clamp(1, MAX_SEGMENTS_PER_FRAME) * mss;
        self.recovery.duplicates = 0;
    }

    pub(super) fn set_path_mtu(&mut self, env: &mut Env<impl Ring>, mtu: u32) {
        (self.path_mtu, self.template.fragmentable) = (mtu, self.template.is_always_fragmentable);
        self.update_mss(env);
    }

    pub fn path(&self) -> Path {
        self.template.path(self.link_mtu)
    }

    pub fn set_path(&mut self, env: &mut Env<impl Ring>, path: &Path) {
        let old = std::mem::replace(&mut self.template, Template::new(&self.flow, path, TCP));
        self.template.id = old.id;
        self.template.fragmentable |= old.fragmentable && !old.is_always_fragmentable;
        self.vlan = path.vlan.unwrap_or(0) & 0xfff;
        if path.mtu != self.link_mtu {
            self.link_mtu = path.mtu;
            self.set_path_mtu(env, path.mtu);
        }
    }

    fn believes(&self, env: &mut Env<impl Ring>, report: &Report) -> bool {
        // RFC 5927 section 4.1: a forger must guess a sequence number in flight.
        let is_in_flight = !self.is_finished() && report.seq.within(self.snd.una, self.snd.nxt);
        env.counters.tcp_rejected += u64::from(!is_in_flight);
        is_in_flight
    }

    /// Raises an event for an error that is to be held, unless it could have no effect.
    pub fn announce_icmp(&mut self, env: &mut Env<impl Ring>, report: &Report) -> bool {
        let is_believed = self.believes(env, report);
        if is_believed {
            self.raise(env, Readiness::ICMP);
        }
        is_believed
    }

    pub fn on_icmp(&mut self, env: &mut Env<impl Ring>, report: &Report) {
        self.clear_prediction();
        if !self.believes(env, report) {
            return;
        }
        match report.problem {
            Problem::TooBig(mtu) => self.on_too_big(env, mtu),
            Problem::Undeliverable(error) if self.is_opening() => self.terminate(env, Some(error)),
            Problem::Undeliverable(error) => self.soft_error = Some(error),
        }
    }

    fn on_too_big(&mut self, env: &mut Env<impl Ring>, mtu: u32) {
        // Linux's `min_pmtu`, and RFC 8201 section 4.
        let is_v4 = self.flow.local.is_v4();
        let floor = if is_v4 { 552 } else { 1280 };
        // Below the floor, segments only get through if routers may fragment them.
        let must_fragment = is_v4 && mtu < floor && !self.template.fragmentable;
        let mtu = mtu.max(floor).min(self.path_mtu);
        if mtu == self.path_mtu && !must_fragment {
            return;
        }
        let old_mss = self.snd.mss;
        self.set_path_mtu(env, mtu);
        self.template.fragmentable |= must_fragment;
        self.arm(env, Timer::PathMtu, env.now + PATH_MTU_LIFETIME);
        if (self.snd.mss < old_mss || must_fragment)
            && !self.is_opening()
            && self.snd.outstanding() > 0
        {
            // The segments were too large, which is no sign of congestion.
            self.resend_all(env);
        }
    }
}
