//! TCP's side of the boundary.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use xlio_ring::{Buf, Span};

use super::sealed::Sealed;
use crate::store::Key;
use crate::{Instant, OpenError, Path, Readiness, RecvMode, TcpError, TcpSnapshot, TcpState};

/// Moving TCP connections in and out of a [`Stack`](crate::Stack), and their bytes. The calls behave as Linux's non-blocking calls do.
pub trait TcpStack: Sealed {
    /// Takes over a connection from another stack. Raises no event. Unsent data leaves with the
    /// next flush.
    fn tcp_import(
        &mut self,
        now: Instant,
        snapshot: &TcpSnapshot,
        path: Path,
        options: &TcpOptions,
        token: u64,
    ) -> Result<TcpId, OpenError>;

    /// Describes a synchronized connection so that another stack can carry on; follow with
    /// [`remove`](crate::TcpControl::remove). Out-of-order data is left out.
    fn tcp_export(&self, now: Instant, id: TcpId) -> Option<TcpSnapshot>;

    /// Queues as much of `data` as fits. `more` holds back a partial segment, like `MSG_MORE`.
    fn tcp_send(
        &mut self,
        now: Instant,
        id: TcpId,
        data: &[IoSlice<'_>],
        more: bool,
    ) -> Result<usize, TcpError>;

    /// Takes received bytes. 0 is the end of the stream, unless `into` is empty.
    fn tcp_recv(
        &mut self,
        now: Instant,
        id: TcpId,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Result<usize, TcpError>;

    /// Queues as much as fits of bytes that the caller holds in the ring's pool, without copying.
    ///
    /// The stack keeps its own reference until [`TcpInfo::bytes_acked`] has passed them, and then
    /// raises [`Readiness::ACKNOWLEDGED`]. An empty span only asks for those events.
    fn tcp_send_span(
        &mut self,
        now: Instant,
        id: TcpId,
        data: Span,
        more: bool,
    ) -> Result<usize, TcpError>;

    /// Takes the next received bytes without copying. `None` is the end of the stream.
    ///
    /// The caller releases the handle to the ring's pool.
    fn tcp_recv_buf(&mut self, now: Instant, id: TcpId) -> Result<Option<Buf>, TcpError>;

    /// What `poll` would report.
    fn tcp_readiness(&self, id: TcpId) -> Readiness;

    /// State and counters.
    fn tcp_info(&self, now: Instant, id: TcpId) -> Option<TcpInfo>;
}

/// Names a connection. A stale id names nothing: calls on it fail with [`TcpError::NotConnected`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TcpId(pub(crate) Key);

/// A congestion control algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Congestion {
    /// RFC 9438.
    #[default]
    Cubic,
    /// RFC 5681 and RFC 6582.
    NewReno,
    /// Only the peer's window limits sending.
    None,
}

/// How the sender is responding to the network, numbered as in Linux's `tcpi_ca_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CongestionState {
    /// Nothing is amiss.
    #[default]
    Open,
    /// Data has arrived out of order, and none is taken for lost yet.
    Disorder,
    /// Slowing down for an ECN mark.
    Reduced,
    /// Fast recovery.
    Recovery,
    /// Slow start after a timeout.
    Loss,
}

/// When to probe an idle connection (RFC 9293 section 3.8.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    /// Silence before the first probe.
    pub idle: Duration,
    /// Time between probes.
    pub interval: Duration,
    /// Unanswered probes that end the connection.
    pub probes: u32,
}

/// A connection's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TcpOptions {
    /// `TCP_NODELAY`.
    pub nodelay: bool,
    /// `TCP_CORK`.
    pub cork: bool,
    /// Never delay an acknowledgment.
    pub quickack: bool,
    /// `SO_KEEPALIVE` and its timers.
    pub keepalive: Option<Keepalive>,
    /// `TCP_USER_TIMEOUT`.
    pub user_timeout: Option<Duration>,
    /// Ask for ECN in [`tcp_connect`](crate::TcpOpen::tcp_connect). Listeners always agree to it.
    pub ecn: bool,
    /// Keep received bytes where the ring put them, however few, unless the pool is low.
    pub zero_copy: bool,
    /// The caller exports the connection when it enters TIME-WAIT, so leave it to the next stack to
    /// acknowledge the peer's FIN. A second acknowledgment would draw a reset.
    pub leaves_time_wait: bool,
    /// `TCP_CONGESTION`.
    pub congestion: Congestion,
    /// Let the congestion window decay while nothing is sent, like `tcp_slow_start_after_idle`.
    pub slow_start_after_idle: bool,
    /// How many segments a TSO frame may hold however slow the path, like `tcp_min_tso_segs`.
    pub min_tso_segments: u32,
    /// Most bytes written and not yet acknowledged.
    pub send_buffer: u32,
    /// Most bytes received and not yet read. The window tunes itself up to this.
    pub recv_buffer: u32,
    /// `SO_RCVLOWAT`: it decides readiness and events, not what `tcp_recv` returns.
    pub recv_lowat: u32,
    /// `TCP_NOTSENT_LOWAT`.
    pub notsent_lowat: u32,
    /// `SO_MAX_PACING_RATE`, in bytes a second.
    pub max_pacing_rate: Option<u64>,
}

impl Default for TcpOptions {
    fn default() -> Self {
        Self {
            nodelay: false,
            cork: false,
            quickack: false,
            keepalive: None,
            user_timeout: None,
            ecn: false,
            zero_copy: false,
            leaves_time_wait: false,
            congestion: Congestion::Cubic,
            slow_start_after_idle: true,
            min_tso_segments: 2,
            send_buffer: 1 << 20,
            recv_buffer: 4 << 20,
            recv_lowat: 1,
            notsent_lowat: u32::MAX,
            max_pacing_rate: None,
        }
    }
}

/// A connection's state and its counters since it came to this stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TcpInfo {
    /// Where the state machine stands.
    pub state: TcpState,
    /// Bytes waiting to be read.
    pub unread: u32,
    /// Bytes written and not yet acknowledged, sent or not.
    pub unacked: u32,
    /// Bytes written and not yet sent.
    pub unsent: u32,
    /// Payload bytes in a full segment.
    pub mss: u32,
    /// Path MTU.
    pub pmtu: u32,
    /// Congestion window, in bytes.
    pub cwnd: u32,
    /// Slow-start threshold, in bytes.
    pub ssthresh: u32,
    /// The response to loss or marks.
    pub congestion: CongestionState,
    /// Outstanding bytes that the peer has selectively acknowledged.
    pub sacked: u32,
    /// Outstanding bytes that are taken for lost, and wait to be sent again.
    pub lost: u32,
    /// Outstanding bytes that have been sent again.
    pub resent: u32,
    /// The most segments by which one was overtaken, or 0.
    pub reordering: u32,
    /// The peer's window.
    pub snd_wnd: u32,
    /// Our window.
    pub rcv_wnd: u32,
    /// Smoothed round-trip time.
    pub srtt: Duration,
    /// Its variation.
    pub rttvar: Duration,
    /// The shortest round trip seen.
    pub min_rtt: Duration,
    /// Retransmission timeout.
    pub rto: Duration,
    /// Timeouts since the last progress.
    pub backoff: u32,
    /// Time since data was last sent.
    pub last_data_sent: Duration,
    /// Time since data last arrived.
    pub last_data_received: Duration,
    /// How long there have been bytes written and not yet acknowledged.
    pub busy: Duration,
    /// The part of that in which the peer's window held them up, in ticks of a millisecond.
    pub window_limited: Duration,
    /// The part in which all had left and the send buffer held the writer up, in the same ticks.
    pub buffer_limited: Duration,
    /// Segments received.
    pub segments_in: u64,
    /// Segments sent.
    pub segments_out: u64,
    /// Segments sent again.
    pub retransmitted: u64,
    /// Bytes that the peer has acknowledged.
    pub bytes_acked: u64,
    /// Bytes received in order.
    pub bytes_received: u64,
}
