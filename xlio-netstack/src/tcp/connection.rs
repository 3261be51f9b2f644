//! The state of one connection (RFC 9293 section 3.3.1).

use xlio_ring::Ring;

use super::chrono::{Chrono, Limit};
use super::congestion::{Controller, Growth};
use super::delayed_ack::DelayedAck;
use super::input::ReplyLimit;
use super::prediction::Prediction;
use super::probe::LossProbe;
use super::rack::Rack;
use super::reassembly::Reassembly;
use super::recovery::Recovery;
use super::rtt::Rtt;
use super::scoreboard::Scoreboard;
use super::settings::Settings;
use super::timers::Timers;
use super::timestamps::Timestamps;
use super::undo::Undo;
use super::urgent::HeldText;
use super::window::Window;
use crate::env::{Env, Source};
use crate::store::{ByteQueue, Key, List};
use crate::wire::{FlowKey, Seq, TCP, Template};
use crate::{Path, Readiness, TcpError, TcpOptions, TcpState};

/// Keeps every distance between two sequence numbers far below 2^31.
pub(super) const MAX_BUFFER: u32 = 1 << 30;

/// Who answers for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Custody {
    /// The caller has its id.
    Caller,
    /// It is shaking hands for this listener.
    HalfOpen(Key),
    /// It waits in this listener's accept queue.
    Waiting(Key),
    /// It is forgotten once closed.
    Released,
    /// Released, and counted among those in TIME-WAIT.
    Lingering,
}

#[derive(Default)]
pub(super) struct Sender {
    pub una: Seq,
    /// Never moves back: retransmissions follow the scoreboard.
    pub nxt: Seq,
    pub wnd: u32,
    pub wl1: Seq,
    pub max_wnd: u32,
    pub scale: u8,
    /// Payload bytes in a full segment.
    pub mss: u32,
    /// The peer's MSS option.
    pub peer_mss: u16,
    /// The most payload in one frame: whole segments.
    pub max_frame: u32,
    /// Starts at `una`.
    pub queue: ByteQueue,
    /// The program has ended this direction.
    pub shutdown: bool,
    pub fin_sent: bool,
    /// The last write announced more.
    pub more: bool,
    /// And so the end of the queue gets no PSH, even when it has to leave.
    pub unpushed: bool,
    pub record_ends: List,
    /// Send what is queued, whatever Nagle or the cork say.
    pub push: bool,
    /// The end of the last partial segment, while it is unacknowledged.
    pub small_end: Option<Seq>,
    /// The program was told, or could have seen, that there is no room.
    pub wants_room: bool,
    /// The last write failed for lack of pool memory.
    pub starved: bool,
    /// The program has sent without copying.
    pub borrows: bool,
    /// What holds it up, besides congestion.
    pub limit: Option<Limit>,
    /// When data or a SYN last left.
    pub last_sent: u64,
}

impl Sender {
    /// Sequence space sent and not yet acknowledged.
    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.nxt - self.una
    }

    #[inline]
    pub fn unsent(&self) -> u32 {
        self.queue.len().saturating_sub(self.outstanding())
    }

    /// Whether data or the FIN has yet to leave for the first time.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.queue.len() > self.outstanding() || (self.shutdown && !self.fin_sent)
    }

    #[inline]
    pub fn fin_acked(&self) -> bool {
        self.fin_sent && self.una == self.nxt
    }
}

#[derive(Default)]
pub(super) struct Receiver {
    pub nxt: Seq,
    pub queue: ByteQueue,
    pub fin_received: bool,
    /// Reads end instead of blocking: after a FIN, a reset or the program's own shutdown.
    pub shutdown: bool,
    /// The program has shut down reading.
    pub stopped: bool,
    /// Urgent data waits for another stack.
    pub urgent: bool,
    pub last_data: u64,
}

/// RFC 3168 section 6.1.
#[derive(Default)]
pub(super) struct Ecn {
    pub enabled: bool,
    /// Set ECE until the peer says CWR.
    pub echo: bool,
    /// Set CWR on the next new data.
    pub reduced: bool,
}

#[derive(Default)]
pub(super) struct Totals {
    pub segments_in: u64,
    pub segments_out: u64,
    pub bytes_acked: u64,
    pub bytes_received: u64,
}

/// What a predicted dialogue touches comes first, so that it takes few cache lines.
#[repr(C)]
pub(crate) struct Connection {
    pub key: Key,
    pub flow: FlowKey,
    pub token: u64,
    pub custody: Custody,
    pub(super) prediction: Prediction,
    /// Timeouts or probes in a row that went unanswered.
    pub(super) retries: u8,
    /// Keepalive probes since the peer was last heard.
    pub(super) keepalives: u8,
    pub events: Readiness,
    pub state: TcpState,
    /// It is on the list of connections with work.
    pub awake: bool,
    pub(super) sack: bool,
    pub(super) acks: DelayedAck,
    pub(super) template: Template,
    pub(super) timestamps: Timestamps,
    pub(super) last_heard: u64,
    pub(super) snd: Sender,
    pub(super) rcv: Receiver,
    pub(super) window: Window,
    pub(super) rtt: Rtt,
    pub(super) scoreboard: Scoreboard,
    pub(super) totals: Totals,
    pub(super) chrono: Chrono,
    pub(super) congestion: Controller,
    /// Its first part is the last that such a dialogue touches.
    pub(super) timers: Timers,

    pub(super) options: Settings,
    pub(super) rack: Rack,
    pub(super) growth: Growth,
    /// Pacing allows nothing before this.
    pub(super) release_at: u64,
    pub(super) retransmitted: u64,
    pub(super) reassembly: Reassembly,
    pub(super) probe: LossProbe,
    pub(super) recovery: Recovery,
    pub(super) undo: Undo,
    pub(super) replies: ReplyLimit,
    pub(super) held_text: Option<Box<HeldText>>,
    /// The IPv6 zones of the local and the remote address, kept for export.
    pub(super) zones: [u32; 2],
    /// How many bytes were queued at import, any of which the other stack may have sent.
    pub(super) inherited: u32,
    pub(super) link_mtu: u32,
    pub(super) path_mtu: u32,
    /// The VLAN that its frames travel on, or 0.
    pub vlan: u16,
    pub(super) ecn: Ecn,
    pub(super) error: Option<TcpError>,
    /// What ICMP last reported, to be blamed if the connection times out.
    pub(super) soft_error: Option<TcpError>,
    /// The program has closed it.
    pub(super) orphan: bool,
    pub(super) imported: bool,
    pub(super) scaling: bool,
}

impl Connection {
    /// How many of its first bytes a predicted dialogue touches.
    pub const HOT: usize = std::mem::offset_of!(Self, timers) + Timers::HOT;

    /// A closed connection, to be opened or imported.
    pub fn new(key: Key, flow: FlowKey, path: &Path, options: &TcpOptions, now: u64) -> Self {
        Self {
            key,
            flow,
            token: 0,
            events: Readiness::empty(),
            state: TcpState::Closed,
            custody: Custody::Caller,
            awake: false,
            vlan: path.vlan.unwrap_or(0) & 0xfff,
            prediction: Prediction::default(),
            options: Settings::new(options),
            error: None,
            soft_error: None,
            orphan: false,
            imported: false,
            sack: false,
            scaling: false,
            zones: [0; 2],
            link_mtu: path.mtu,
            path_mtu: path.mtu,
            last_heard: now,
            template: Template::new(&flow, path, TCP),
            snd: Sender {
                last_sent: now,
                ..Sender::default()
            },
            held_text: None,
            rcv: Receiver {
                last_data: now,
                ..Receiver::default()
            },
            window: Window::new(now),
            acks: DelayedAck::default(),
            replies: ReplyLimit::default(),
            reassembly: Reassembly::default(),
            timestamps: Timestamps::default(),
            ecn: Ecn::default(),
            rtt: Rtt::default(),
            scoreboard: Scoreboard::default(),
            rack: Rack::default(),
            probe: LossProbe::default(),
            recovery: Recovery::default(),
            undo: Undo::default(),
            congestion: Controller::new(options.congestion),
            timers: Timers::default(),
            totals: Totals::default(),
            chrono: Chrono::default(),
            growth: Growth::default(),
            retries: 0,
            keepalives: 0,
            release_at: 0,
            retransmitted: 0,
            inherited: 0,
        }
    }

    #[inline]
    pub(super) fn is_opening(&self) -> bool {
        matches!(self.state, TcpState::SynSent | TcpState::SynReceived)
    }

    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        matches!(self.state, TcpState::TimeWait | TcpState::Closed)
    }

    /// Has the next flush look for something to send.
    #[inline(always)]
    pub(super) fn wake(&mut self, env: &mut Env<impl Ring>) {
        if !self.awake {
            self.awake = true;
            env.work.push_back(self.key);
        }
    }

    #[inline(always)]
    pub(super) fn raise(&mut self, env: &mut Env<impl Ring>, what: Readiness) {
        if self.custody == Custody::Caller {
            if self.events.is_empty() {
                env.events.push_back(Source::Connection(self.key));
            }
            self.events |= what;
        }
    }

    /// Linux wakes every waiter when the state changes.
    pub(super) fn raise_state(&mut self, env: &mut Env<impl Ring>) {
        let what = self.readiness();
        if !what.is_empty() {
            self.raise(env, what);
        }
    }
}
