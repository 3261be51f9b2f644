//! Has the firmware put steering rules in the adapter's flow tables.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};

use xlio_verbs::fork::Permit;
use xlio_verbs::raw::{FlowRule, Packets, Receiver, WorkQueue};

use super::delegation::DelegatedRule;
use super::target::{LinkHeader, Target};
use crate::{HASH_KEY, RuleDelegate, RuleRequest};

/// Rules have this many priorities, and Linux keeps a flow table for each.
const PRIORITIES: usize = 4;

/// A rule on one port. Dropping it removes the rule.
#[expect(dead_code, reason = "the fields are only dropped")]
pub enum Installed {
    Own(FlowRule),
    Delegated(DelegatedRule),
}

/// Makes a ring's rules, on each of its ports.
pub struct Installer {
    /// For each priority, rules that match nothing.
    ///
    /// Linux creates a flow table with its first rule and destroys it with its last, which takes the
    /// firmware much longer than the rule. These keep the tables between one connection and the next.
    placeholders: [OnceLock<Vec<FlowRule>>; PRIORITIES],
    ports: Vec<RuleDestinations>,
    link: LinkHeader,
    delegate: OnceLock<Arc<dyn RuleDelegate>>,
    /// Makes only the rules that take a TCP connection.
    connections_delegate: OnceLock<Arc<dyn RuleDelegate>>,
}

impl Installer {
    pub fn new(ports: Vec<RuleDestinations>, link: LinkHeader) -> Self {
        Self {
            placeholders: Default::default(),
            ports,
            link,
            delegate: OnceLock::new(),
            connections_delegate: OnceLock::new(),
        }
    }

    /// Makes all flow tables now, while the process may.
    pub fn keep_tables(&self, permit: &Permit) {
        (0..PRIORITIES as u16).for_each(|priority| self.keep_table(priority, permit));
    }

    /// Without its placeholder a table still works, so a refusal is ignored.
    fn keep_table(&self, priority: u16, _: &Permit) {
        self.placeholders[usize::from(priority)].get_or_init(|| {
            let nowhere = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
            let target = Target {
                local: nowhere.ip(),
                packets: Packets::Tcp(0),
                remote: (priority < 2).then_some(nowhere),
            };
            // No station has this address.
            let link = LinkHeader {
                mac: [0; 6],
                ..self.link
            };
            let rule = target.rule(link, priority.is_multiple_of(2).then_some(0));
            (self.ports.iter())
                .filter_map(|RuleDestinations { receivers, port }| {
                    FlowRule::new(&receivers[0], *port, &rule).ok()
                })
                .collect()
        });
    }

    pub fn delegate_to(&self, delegate: Arc<dyn RuleDelegate>) {
        let _ = self.delegate.set(delegate);
    }

    pub fn delegate_connections_to(&self, delegate: Arc<dyn RuleDelegate>) {
        let _ = self.connections_delegate.set(delegate);
    }

    pub fn is_delegated(&self) -> bool {
        self.delegate.get().is_some()
    }

    /// `tag` is as for [`Target::rule`].
    pub fn install(
        &self,
        target: Target,
        tag: Option<u32>,
        permit: &Permit,
    ) -> io::Result<Vec<Installed>> {
        let rule = target.rule(self.link, tag);
        let takes_connection =
            matches!(target.packets, Packets::Tcp(_)) && target.remote.is_some() && tag.is_some();
        let on_port = |RuleDestinations { receivers, port }: &RuleDestinations| {
            let family = 2 * usize::from(target.local.is_ipv6());
            let hashing = match target.packets {
                Packets::Tcp(_) => receivers.get(1 + family),
                Packets::Udp(_) => receivers.get(2 + family),
                _ => None,
            };
            let receiver = hashing.unwrap_or(&receivers[0]);
            let ask = |delegate| {
                let request = RuleRequest::new(target, tag, receiver.handle());
                DelegatedRule::new(delegate, receiver, request).map(Installed::Delegated)
            };
            if let Some(delegate) = self.delegate.get() {
                return ask(delegate);
            }
            self.keep_table(rule.priority, permit);
            let delegate = self.connections_delegate.get().filter(|_| takes_connection);
            if let Some(Ok(rule)) = delegate.map(ask) {
                return Ok(rule);
            }
            Ok(Installed::Own(FlowRule::new(receiver, *port, &rule)?))
        };
        self.ports.iter().map(on_port).collect()
    }
}

/// The RSS queue pairs through which rules deliver to one port's RQ.
pub struct RuleDestinations {
    /// One that hashes nothing, and then perhaps one each for TCP and UDP over IPv4, and over IPv6.
    receivers: Vec<Receiver>,
    port: u8,
}

impl RuleDestinations {
    pub fn new(rq: &WorkQueue, port: u8, hashing: bool) -> xlio_verbs::Result<Self> {
        let kinds = (0..4)
            .filter(|_| hashing)
            .map(|kind| Receiver::hashing(rq, HASH_KEY, kind >= 2, kind % 2 == 0));
        let receivers = [Receiver::new(rq)].into_iter().chain(kinds);
        Ok(Self {
            receivers: receivers.collect::<Result<_, _>>()?,
            port,
        })
    }
}
