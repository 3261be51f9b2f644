//! The answers to `getsockopt` that a parked shadow would get wrong.

use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET, c_int};
use rustix::io::Errno;
use xlio_engine::extensions::errno;
use xlio_engine::records;
use xlio_host::{KernelTcpInfo, Shadow, clock};
use xlio_netstack::{Congestion, TcpInfo, TcpStack, TcpState};
use xlio_stats::Record;
use zerocopy::IntoBytes;

use super::Stream;

/// What Linux reports as the threshold before the first loss.
const INFINITE_SSTHRESH: u32 = 0x7fff_ffff;

/// Whether reading this option needs the live connection.
pub(crate) fn answers(level: c_int, name: c_int) -> bool {
    matches!(
        (level, name),
        (
            SOL_SOCKET,
            libc::SO_ERROR | libc::SO_KEEPALIVE | libc::SO_REUSEADDR
        ) | (
            IPPROTO_TCP,
            libc::TCP_INFO
                | libc::TCP_MAXSEG
                | libc::TCP_CONGESTION
                | libc::TCP_REPAIR
                | libc::TCP_REPAIR_QUEUE
                | libc::TCP_REPAIR_WINDOW
                | libc::TCP_ZEROCOPY_RECEIVE
        )
    )
}

impl Stream {
    pub(super) fn info(&self) -> Option<TcpInfo> {
        let (mut engine, now) = (self.engine().ok()?, clock::now());
        engine.poll(now);
        engine.stack().tcp_info(now, self.id)
    }

    pub(crate) fn record(&self, record: Record) -> Option<Record> {
        let mut engine = self.engine().ok()?;
        let (info, path) = (
            engine.stack().tcp_info(clock::now(), self.id)?,
            engine.stack_mut().tcp(self.id).path()?,
        );
        drop(engine);
        let record = (self.interface.label(record))
            .text("next_hop", records::link_address(path.destination));
        Some(records::connection(
            record.number("state", info.state as u8),
            &info,
        ))
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.info()
            .is_none_or(|info| matches!(info.state, TcpState::Closed | TcpState::TimeWait))
    }

    pub(crate) fn get_option(
        &mut self,
        shadow: Shadow<'_>,
        level: c_int,
        name: c_int,
        value: &mut [u8],
    ) -> Option<Result<usize, Errno>> {
        /// `sizeof(struct tcp_repair_window)`.
        const REPAIR_WINDOW_LEN: usize = 20;
        let number: c_int = match (level, name) {
            (SOL_SOCKET, libc::SO_ERROR) => {
                let mut engine = self.engine().ok()?;
                engine.poll(clock::now());
                engine
                    .stack_mut()
                    .tcp(self.id)
                    .take_error()
                    .map_or(0, |error| errno(error).raw_os_error())
            }
            (SOL_SOCKET, libc::SO_KEEPALIVE) => self.settings.options.keepalive.is_some().into(),
            (SOL_SOCKET, libc::SO_REUSEADDR) => self.settings.reuse_address.into(),
            (IPPROTO_TCP, libc::TCP_REPAIR) => 0,
            // As for a socket that is not in repair mode.
            (IPPROTO_TCP, libc::TCP_REPAIR_WINDOW) if value.len() == REPAIR_WINDOW_LEN => {
                return Some(Err(Errno::PERM));
            }
            (IPPROTO_TCP, libc::TCP_REPAIR_QUEUE | libc::TCP_REPAIR_WINDOW) => {
                return Some(Err(Errno::INVAL));
            }
            (IPPROTO_TCP, libc::TCP_MAXSEG) => self.info()?.mss as c_int,
            (IPPROTO_TCP, libc::TCP_CONGESTION) => {
                let name: &[u8] = match self.settings.options.congestion {
                    Congestion::NewReno => b"reno",
                    Congestion::None => b"none",
                    _ => b"cubic",
                };
                let mut padded = [0; 16];
                copy(name, &mut padded);
                return Some(Ok(copy(&padded, value)));
            }
            (IPPROTO_TCP, libc::TCP_INFO) => {
                // Newer kernels know more fields, and the caller may count on their length.
                let len = shadow.get_bytes(level, name, value).ok()?;
                copy(
                    overlay(self.before, &self.info()?).as_bytes(),
                    &mut value[..len],
                );
                return Some(Ok(len));
            }
            _ => return None,
        };
        Some(Ok(copy(number.as_bytes(), value)))
    }
}

fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}

fn overlay(before: KernelTcpInfo, ours: &TcpInfo) -> KernelTcpInfo {
    let micros = |time: Duration| time.as_micros().try_into().unwrap_or(u32::MAX);
    let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u32::MAX);
    // A silence that began before the adoption counts from then.
    let since = |time, earlier: u32, bytes| {
        millis(time).saturating_add(if bytes == 0 { earlier } else { 0 })
    };
    let segments = |bytes: u32| bytes.div_ceil(ours.mss.max(1));
    let in_flight = ours.unacked.saturating_sub(ours.unsent);
    let bytes_retrans = ours.retransmitted * u64::from(ours.mss);
    KernelTcpInfo {
        // A socket never shows TIME-WAIT in Linux.
        state: if ours.state == TcpState::TimeWait {
            TcpState::Closed
        } else {
            ours.state
        } as u8,
        retransmits: ours.backoff.min(255) as u8,
        backoff: ours.backoff.min(255) as u8,
        rto: micros(ours.rto),
        snd_mss: ours.mss,
        unacked: segments(in_flight),
        last_data_sent: since(
            ours.last_data_sent,
            before.last_data_sent,
            ours.bytes_acked + u64::from(in_flight),
        ),
        last_data_recv: since(
            ours.last_data_received,
            before.last_data_recv,
            ours.bytes_received,
        ),
        pmtu: ours.pmtu,
        rcv_ssthresh: ours.rcv_wnd,
        rtt: micros(ours.srtt),
        rttvar: micros(ours.rttvar),
        snd_ssthresh: if ours.ssthresh >= INFINITE_SSTHRESH {
            INFINITE_SSTHRESH
        } else {
            segments(ours.ssthresh)
        },
        snd_cwnd: segments(ours.cwnd),
        total_retrans: before.total_retrans.wrapping_add(ours.retransmitted as u32),
        bytes_acked: before.bytes_acked + ours.bytes_acked,
        bytes_received: before.bytes_received + ours.bytes_received,
        segs_out: before.segs_out.wrapping_add(ours.segments_out as u32),
        segs_in: before.segs_in.wrapping_add(ours.segments_in as u32),
        notsent_bytes: ours.unsent,
        min_rtt: if ours.min_rtt.is_zero() {
            before.min_rtt
        } else {
            micros(ours.min_rtt)
        },
        bytes_sent: before.bytes_sent + ours.bytes_acked + u64::from(in_flight) + bytes_retrans,
        bytes_retrans: before.bytes_retrans + bytes_retrans,
        snd_wnd: ours.snd_wnd,
        reordering: before.reordering.max(ours.reordering),
        ca_state: ours.congestion as u8,
        sacked: ours.sacked / ours.mss.max(1),
        // Linux counts a segment as lost until its copy is acknowledged.
        lost: segments(ours.lost + ours.resent),
        retrans: segments(ours.resent),
        busy_time: before.busy_time + ours.busy.as_micros() as u64,
        rwnd_limited: before.rwnd_limited + ours.window_limited.as_micros() as u64,
        sndbuf_limited: before.sndbuf_limited + ours.buffer_limited.as_micros() as u64,
        // These were true at adoption only, and we do not measure them.
        pacing_rate: 0,
        delivery_rate: 0,
        ..before
    }
}
