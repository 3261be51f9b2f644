//! The data path of a UDP socket with a part on the engines. Its shadow stays live and serves
//! everything else.
//!
//! It has a receive queue, an [`attachment`], on each interface that it hears. [`bindings`] decides which
//! of its addresses those take, and [`senders`] from whom. [`transmit`] sends through an engine once the
//! kernel has shown the way to a destination. Where a ring gets only copies of a flow, [`switchover`] moves it
//! there and [`overlap`] moves it back.

mod ancillary;
mod attachment;
mod bindings;
mod copies;
mod options;
mod overlap;
mod receive;
mod senders;
mod switchover;
mod transmit;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use xlio_host::policy::{Refusal, Request, Review};
use xlio_host::{LinuxHost, Shadow, clock};
use xlio_netstack::{Instant, Readiness};
use xlio_stats::Record;

pub(crate) use ancillary::ControlWriter;
use attachment::Attachment;
use options::Settings;
pub(crate) use options::{check_options, note_choice, supports};
use senders::Senders;
use switchover::Switchover;
pub use transmit::note_reported_error;
use transmit::{Addressing, Destination};

use crate::config::SocketConfig;
use crate::data_path::{DataPath, Stop};
use crate::owner::Owner;
use crate::{Incoming, Outgoing, Queue, Reason, Received, Runtime, Thread, Watchers};

type Admitted = xlio_engine::Admitted<LinuxHost>;

/// What a socket has carried since its adoption.
#[derive(Default)]
struct Traffic {
    rx_bytes: u64,
    rx_packets: u64,
    tx_bytes: u64,
    tx_packets: u64,
    drops: u32,
}

/// A flow that has been silent this long returns to the kernel, so that its conntrack entry can expire.
const IDLE: Duration = Duration::from_secs(10);

pub(crate) struct Datagrams {
    runtime: &'static Runtime,
    /// What holds where no rule does.
    accelerates: bool,
    settings: Settings,
    attachments: Vec<Attachment>,
    destinations: BTreeMap<Addressing, Destination>,
    senders: Senders,
    /// The last reason that the host's policy gave for keeping one of its flows on the kernel.
    refusal: Option<Refusal>,
    /// A group that it hears through the kernel because of another socket on its port.
    contested: Option<IpAddr>,
    /// Datagrams to take from the engines before the shadow has a turn. At 0 it is read dry.
    shadow_turn: u32,
    /// Whether the shadow may still hold datagrams from before the adoption.
    backlog: bool,
    /// A flow's rule is being made, so the shadow is read first until an engine has a datagram.
    awaits_rule: bool,
    /// A ring that had failed is being opened, on an interface that it hears through the shadow meanwhile.
    awaits_ring: bool,
    /// The shadow's count of drops, once its filter has seen the copies of all that the program has read.
    expected_drops: u32,
    /// The move of the flows that the rings listen to, and of those that the shadow's filter has begun to drop.
    listening: Option<Box<Switchover>>,
    filtered: Option<Box<Switchover>>,
    /// Datagrams in a row that came from the engines.
    streak: u32,
    /// The next receive need not ask the shadow, since a wait that watches it follows.
    spares_shadow: bool,
    /// When a send next asks the shadow for an ICMP error.
    error_check: Instant,
    reported_errors: u32,
    traffic: Traffic,
}

impl Datagrams {
    /// Attaches a bound socket to the engines. `commit` has the last word before that.
    pub(crate) fn adopt(
        runtime: &'static Runtime,
        owner: &Arc<dyn Owner>,
        shadow: Shadow<'_>,
        config: &SocketConfig,
        commit: impl FnOnce() -> Result<(), Reason>,
    ) -> Result<Self, Reason> {
        let mut datagrams = Self {
            runtime,
            accelerates: config.accelerates(runtime.options()),
            settings: Settings::read(runtime, shadow, config)?,
            attachments: Vec::new(),
            destinations: BTreeMap::new(),
            senders: Senders::default(),
            refusal: None,
            contested: None,
            shadow_turn: 0,
            backlog: true,
            awaits_rule: false,
            awaits_ring: false,
            expected_drops: shadow.drops(),
            listening: None,
            filtered: None,
            streak: 0,
            spares_shadow: false,
            error_check: Instant::default(),
            reported_errors: 0,
            traffic: Traffic::default(),
        };
        let plan = datagrams.plan(shadow, config)?;
        commit()?;
        datagrams
            .attach(owner, shadow, plan)
            .inspect_err(|_| datagrams.hand_back(shadow))?;
        Ok(datagrams)
    }

    /// Follows a change to the shadow's options or addresses, or to the network.
    pub(crate) fn follow(
        &mut self,
        owner: &Arc<dyn Owner>,
        shadow: Shadow<'_>,
        config: &SocketConfig,
    ) -> Result<(), Reason> {
        self.settings = Settings::read(self.runtime, shadow, config)?;
        self.destinations.values_mut().for_each(Destination::expire);
        let plan = self.plan(shadow, config)?;
        self.attach(owner, shadow, plan)
    }

    fn admit(&mut self, shadow: Shadow<'_>, request: Request) -> Result<Admitted, Refusal> {
        self.runtime.context.start_keeper_for_rings();
        let result = Admitted::new(self.runtime.host(), shadow, request);
        match &result {
            Err(refusal) => self.note_refusal(&request, refusal),
            Ok(_) => drop(self.refusal.take_if(|it| it.cause.is_transient())),
        }
        result
    }

    fn note_refusal(&mut self, request: &Request, refusal: &Refusal) {
        // The wait for a flow's first packets must not hide what keeps another on the kernel for good.
        let is_news = (self.refusal.as_ref()).is_none_or(|known| {
            known != refusal && (known.cause.is_transient() || !refusal.cause.is_transient())
        });
        if is_news {
            let (local, remote) = (request.key.local, request.key.remote);
            tracing::info!("udp local={local} remote={remote} path=kernel reason={refusal}");
            self.refusal = Some(refusal.clone());
        }
    }

    /// Stops bypassing the kernel where a review says so. If true, the caller must [follow](Self::follow).
    pub(crate) fn release_refused(&mut self, review: &Review) -> bool {
        let arriving = self.senders.remove_refused(review);
        let is_refused = |it: &Admitted| it.refusal(review).is_some();
        let leaving = (self.destinations)
            .extract_if(.., |_, it| it.admitted.as_ref().is_some_and(is_refused));
        let leaving: Vec<_> = leaving.filter_map(|(_, it)| it.admitted).collect();
        for admitted in arriving.iter().chain(&leaving) {
            if let Some(refusal) = admitted.refusal(review) {
                self.note_refusal(admitted.request(), refusal);
            }
        }
        !arriving.is_empty()
    }

    /// The same for flows that have fallen silent.
    pub(crate) fn release_idle(&mut self) -> bool {
        let now = clock::now();
        self.destinations.retain(|_, it| !it.is_idle(now));
        self.senders.remove_idle(now)
    }

    /// The engines that it is on, as a bit for each number.
    #[inline]
    pub(crate) fn engines(&self) -> u64 {
        (self.attachments.iter()).fold(0, |engines, it| engines | 1 << it.interface.engine_number)
    }

    /// Has the calling thread drive them, and gives its [id](Thread::id).
    #[inline]
    fn use_engines(&self) -> usize {
        Thread::use_engines(self.engines())
    }

    /// Counts it towards its thread's load, once in each round, and says whether it belongs on another engine.
    pub(crate) fn is_misplaced(&mut self, watchers: &Watchers, moves: u32) -> bool {
        self.attachments.iter_mut().fold(false, |is_misplaced, it| {
            is_misplaced | (self.runtime).is_misplaced(it.interface, &mut it.usage, watchers, moves)
        })
    }

    pub(crate) fn has_received(&self) -> bool {
        self.traffic.rx_packets > 0
    }

    pub(crate) fn record(&self, mut record: Record) -> Record {
        let refusal = self.refusal.as_ref().map(Refusal::to_string);
        if let Some(reason) = refusal.or(self.contested.map(|_| bindings::CONTESTED.into())) {
            record = record.text("reason", reason);
            if self
                .attachments
                .iter()
                .all(|it| it.steered().next().is_none())
                && self.destinations.values().all(|it| it.admitted.is_none())
            {
                return record.text("path", "kernel");
            }
        }
        let first = self.attachments.iter().min_by_key(|it| it.index);
        let record = first
            .iter()
            .fold(record, |record, it| it.interface.label(record));
        let mut groups: Vec<_> = self
            .attachments
            .iter()
            .flat_map(Attachment::groups)
            .collect();
        groups.sort();
        groups.dedup();
        let record = record
            .number("rx_bytes", self.traffic.rx_bytes)
            .number("tx_bytes", self.traffic.tx_bytes)
            .number("rx_packets", self.traffic.rx_packets)
            .number("tx_packets", self.traffic.tx_packets)
            .number("drops", self.traffic.drops);
        if groups.is_empty() {
            record
        } else {
            record.text("groups", groups.join(","))
        }
    }

    pub(crate) fn describe(&self) -> String {
        self.attachments
            .iter()
            .map(|attachment| attachment.interface.describe())
            .collect::<Vec<_>>()
            .join(" and ")
    }
}

impl DataPath for Datagrams {
    #[inline]
    fn send(&mut self, shadow: Shadow<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop> {
        if message.flags & libc::MSG_MORE != 0 {
            return Err(Stop::HandBack(Reason::CorkedDatagrams));
        }
        let sent = self.transmit(shadow, message)?;
        self.traffic.tx_packets += 1;
        self.traffic.tx_bytes += sent as u64;
        Ok(sent)
    }

    #[inline]
    fn recv(
        &mut self,
        shadow: Shadow<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Stop> {
        Ok(self.receive(shadow, message)?)
    }

    fn readiness(&mut self, _: Shadow<'_>) -> Readiness {
        self.use_engines();
        if self.pending().is_some() {
            Readiness::READABLE
        } else {
            Readiness::empty()
        }
    }

    fn queued(&mut self, shadow: Shadow<'_>, queue: Queue) -> Option<usize> {
        (queue == Queue::Unread).then(|| self.next_len(shadow))?
    }
}
