//! A connection's state, in the form in which it moves from one stack to another.

use std::net::SocketAddr;
use std::time::Duration;

use crate::TcpError;

/// RFC 9293 section 3.3.2, numbered as in Linux's `TCP_INFO`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the RFC's names")]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum TcpState {
    #[default]
    Established = 1,
    SynSent,
    SynReceived,
    FinWait1,
    FinWait2,
    TimeWait,
    Closed,
    CloseWait,
    LastAck,
    Listen,
    Closing,
}

/// Everything that another stack needs to carry a connection on, as in Linux's `TCP_REPAIR`.
///
/// Sequence numbers count data only: a FIN takes the number after the last byte of its queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct TcpSnapshot {
    /// Our address, as on the wire.
    pub local: SocketAddr,
    /// The peer's address, as on the wire.
    pub remote: SocketAddr,
    /// Where the state machine stands. From FIN-WAIT-1 on, the program has ended its direction.
    pub state: TcpState,
    /// Whether a reset or a timeout closed it, and the program has yet to be told.
    pub error: Option<TcpError>,
    /// Sequence number of the first byte of `send_queue`.
    pub send_seq: u32,
    /// Bytes written and not yet acknowledged.
    #[cfg_attr(feature = "serde", serde(with = "serde_bytes"))]
    pub send_queue: Vec<u8>,
    /// How many of them have ever been sent.
    pub sent: usize,
    /// Whether our FIN has ever been sent.
    pub fin_sent: bool,
    /// Sequence number of the first byte of `recv_queue`.
    pub recv_seq: u32,
    /// Bytes received in order and not yet read.
    #[cfg_attr(feature = "serde", serde(with = "serde_bytes"))]
    pub recv_queue: Vec<u8>,
    /// Whether the peer's FIN follows them.
    pub fin_received: bool,
    /// The urgent pointer and the text of a segment that follows them and is not acknowledged.
    /// A stack that ignores it, as this one does, gets it again from the peer.
    pub urgent: Option<(u16, Vec<u8>)>,
    /// Whether the program has shut down reading.
    pub read_shutdown: bool,
    /// Sequence number of the segment that last updated `snd_wnd`.
    pub snd_wl1: u32,
    /// The peer's window, in bytes.
    pub snd_wnd: u32,
    /// The largest window that the peer has offered.
    pub max_window: u32,
    /// The window that we last offered, in bytes from `rcv_wup`.
    pub rcv_wnd: u32,
    /// The acknowledgment number sent with that window.
    pub rcv_wup: u32,
    /// The peer's MSS option, which does not count TCP options.
    pub mss: u16,
    /// The shifts of the peer's window and of ours, if scaling was negotiated.
    pub window_scale: Option<(u8, u8)>,
    /// Whether SACK was negotiated.
    pub sack: bool,
    /// Whether ECN was negotiated.
    pub ecn: bool,
    /// Our millisecond timestamp clock right now, if timestamps were negotiated.
    pub timestamp: Option<u32>,
    /// Smoothed round-trip time and its variation, if measured.
    pub rtt: Option<(Duration, Duration)>,
    /// Congestion window in bytes, or 0 to start afresh.
    pub cwnd: u32,
    /// Segments with data received so far, of which the first 16 are acknowledged at once. The
    /// count may stop there.
    pub data_segments_in: u32,
}

impl TcpSnapshot {
    /// An established connection with empty queues, 64 kB windows and no options.
    pub fn new(local: SocketAddr, remote: SocketAddr, send_seq: u32, recv_seq: u32) -> Self {
        Self {
            local,
            remote,
            state: TcpState::Established,
            error: None,
            send_seq,
            send_queue: Vec::new(),
            sent: 0,
            fin_sent: false,
            recv_seq,
            recv_queue: Vec::new(),
            fin_received: false,
            urgent: None,
            read_shutdown: false,
            snd_wl1: recv_seq,
            snd_wnd: 65_535,
            max_window: 65_535,
            rcv_wnd: 65_535,
            rcv_wup: recv_seq,
            mss: 1460,
            window_scale: None,
            sack: false,
            ecn: false,
            timestamp: None,
            rtt: None,
            cwnd: 0,
            data_segments_in: 16,
        }
    }
}
