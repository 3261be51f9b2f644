//! TCP. This file has the state of one [`Connection`] (RFC 9293 section 3.3.1), and the others add one
//! mechanism each to it.
//!
//! | When | Files, in the order that they run |
//! |---|---|
//! | The program calls | `calls` queues or takes bytes, and schedules the connection for the next flush |
//! | The stack flushes | `output` decides what may leave, and `emit` builds the frames |
//! | A segment arrives | `table` or `listener` finds its owner, `input` checks it, `ack` serves the sender, `receive` the receiver |
//! | A deadline passes | `timers` calls the mechanism that set it |
//!
//! `prediction` is the fast path of the first three, for small requests and replies.

mod ack;
mod ack_coalescing;
mod calls;
mod chrono;
mod close;
mod congestion;
mod cookie;
mod delayed_ack;
mod emit;
mod flows;
mod handshake;
mod input;
mod keepalive;
mod listener;
mod migrate;
mod output;
mod pacing;
mod path;
mod prediction;
mod probe;
mod rack;
mod receive;
mod records;
mod recovery;
mod rtt;
mod settings;
mod table;
mod timeout;
mod timers;
mod timestamps;
mod undo;
mod urgent;
mod window;

pub(crate) use listener::Listeners;
pub(crate) use table::Table;

use std::sync::atomic::{AtomicU32, Ordering::Release};

use xlio_ring::Ring;

use crate::env::{Env, Source};
use crate::sack::reassembly::Reassembly;
use crate::sack::scoreboard::Scoreboard;
use crate::store::{ByteQueue, Key, Keyed, List};
use crate::wire::{FlowKey, Seq, TCP, Template};
use crate::{Path, Readiness, TcpError, TcpOptions, TcpState};
use ack_coalescing::AckCoalescing;
use chrono::{Chrono, Limit};
use congestion::{Controller, Growth};
use delayed_ack::DelayedAck;
use input::ReplyLimit;
use prediction::Prediction;
use probe::LossProbe;
use rack::Rack;
use recovery::Recovery;
use rtt::Rtt;
use settings::Settings;
use timers::Timers;
use timestamps::Timestamps;
use undo::Undo;
use urgent::HeldText;
use window::Window;

/// Keeps every distance between two sequence numbers far below 2^31.
const MAX_BUFFER: u32 = 1 << 30;

/// Who holds a connection, and so who has to remove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The caller has its id.
    Caller,
    /// It is shaking hands for this listener.
    HalfOpen(Key),
    /// It waits in this listener's accept queue.
    AcceptQueue(Key),
    /// The caller has released it, and the stack removes it once it is closed.
    Released,
    /// Released, and counted among those in TIME-WAIT.
    TimeWait,
}

#[derive(Default)]
struct Sender {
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
    /// `MSG_MORE` holds a partial segment back.
    pub more: bool,
    /// The last write had `MSG_MORE`, so the end of the queue gets no PSH, even when it has to leave.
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
struct Receiver {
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
    /// Where another process can read `nxt`.
    pub published: Option<&'static AtomicU32>,
}

impl Receiver {
    /// Call once the bytes before `nxt` are queued.
    #[inline(always)]
    pub fn advance_to(&mut self, nxt: Seq) {
        self.nxt = nxt;
        if let Some(published) = self.published {
            published.store(nxt.0, Release);
        }
    }
}

/// RFC 3168 section 6.1.
#[derive(Default)]
struct Ecn {
    pub enabled: bool,
    /// Set ECE until the peer says CWR.
    pub echo: bool,
    /// Set CWR on the next new data.
    pub reduced: bool,
}

#[derive(Default)]
struct Totals {
    pub segments_in: u64,
    pub segments_out: u64,
    pub bytes_acked: u64,
    pub bytes_received: u64,
}

/// The fields that header prediction touches come first, so that it needs few cache lines.
#[repr(C)]
pub(crate) struct Connection {
    pub key: Key,
    pub flow: FlowKey,
    pub token: u64,
    pub owner: Owner,
    prediction: Prediction,
    /// Timeouts or probes in a row that went unanswered.
    retries: u8,
    /// Keepalive probes since the peer was last heard.
    keepalives: u8,
    pub events: Readiness,
    pub state: TcpState,
    /// It is on the list of connections with work.
    pub is_scheduled: bool,
    sack: bool,
    acks: DelayedAck,
    template: Template,
    timestamps: Timestamps,
    last_heard: u64,
    snd: Sender,
    rcv: Receiver,
    window: Window,
    rtt: Rtt,
    scoreboard: Scoreboard,
    totals: Totals,
    chrono: Chrono,
    congestion: Controller,
    /// The fields of the fast path end inside this one: see [`Self::HOT`].
    timers: Timers,

    options: Settings,
    coalescing: AckCoalescing,
    rack: Rack,
    growth: Growth,
    /// Pacing allows nothing before this.
    release_at: u64,
    retransmitted: u64,
    reassembly: Reassembly,
    probe: LossProbe,
    recovery: Recovery,
    undo: Undo,
    replies: ReplyLimit,
    held_text: Option<Box<HeldText>>,
    /// The IPv6 zones of the local and the remote address, kept for export.
    zones: [u32; 2],
    /// How many bytes were queued at import, any of which the other stack may have sent.
    inherited: u32,
    link_mtu: u32,
    path_mtu: u32,
    /// The VLAN that its frames travel on, or 0.
    pub vlan: u16,
    ecn: Ecn,
    error: Option<TcpError>,
    /// What ICMP last reported, to be blamed if the connection times out.
    soft_error: Option<TcpError>,
    /// The program has closed it.
    orphan: bool,
    imported: bool,
    scaling: bool,
}

impl Keyed for Connection {
    #[inline(always)]
    fn key(&self) -> Key {
        self.key
    }
}

impl Connection {
    /// How many of its first bytes header prediction touches.
    pub const HOT: usize = std::mem::offset_of!(Self, timers) + Timers::HOT;

    /// A closed connection, to be opened or imported.
    pub fn new(key: Key, flow: FlowKey, path: &Path, options: &TcpOptions, now: u64) -> Self {
        Self {
            key,
            flow,
            token: 0,
            events: Readiness::empty(),
            state: TcpState::Closed,
            owner: Owner::Caller,
            is_scheduled: false,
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
            coalescing: AckCoalescing::default(),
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
    fn is_opening(&self) -> bool {
        matches!(self.state, TcpState::SynSent | TcpState::SynReceived)
    }

    #[inline]
    fn is_finished(&self) -> bool {
        matches!(self.state, TcpState::TimeWait | TcpState::Closed)
    }

    /// Has the next flush look for something to send.
    #[inline(always)]
    fn schedule(&mut self, env: &mut Env<impl Ring>) {
        if !self.is_scheduled {
            self.is_scheduled = true;
            env.work.push_back(self.key);
        }
    }

    #[inline(always)]
    fn raise(&mut self, env: &mut Env<impl Ring>, what: Readiness) {
        if self.owner == Owner::Caller {
            if self.events.is_empty() {
                env.events.push_back(Source::Connection(self.key));
            }
            self.events |= what;
        }
    }

    /// Linux wakes every waiter when the state changes.
    fn raise_state(&mut self, env: &mut Env<impl Ring>) {
        let what = self.readiness();
        if !what.is_empty() {
            self.raise(env, what);
        }
    }
}
