//! Acceleration rules: which sockets of which programs leave the kernel.

mod endpoint;
mod parse;

use std::net::SocketAddr;
use std::sync::Arc;

use endpoint::Endpoint;
pub(crate) use parse::{groups, rule_file};

/// What a socket is doing, which decides the addresses that a rule is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// A listener and the connections it accepts: the local address.
    TcpServer,
    /// An outgoing connection: the remote address, then the local one.
    TcpClient,
    /// A bound UDP socket: the local address or the multicast group.
    UdpReceiver,
    /// A datagram being sent: the remote address.
    UdpSender,
    /// A connected UDP socket: the remote address, then the local one.
    UdpConnect,
}

/// One `use` statement.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    accelerate: bool,
    role: Role,
    first: Endpoint,
    second: Option<Endpoint>,
}

/// The rules for programs of one name and application id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleGroup {
    program: glob::Pattern,
    id: String,
    rules: Vec<Rule>,
}

/// The rules that apply to one program. Clones share them.
#[derive(Clone, Debug)]
pub struct Rules {
    rules: Arc<[Rule]>,
    otherwise: bool,
}

impl Rules {
    /// Whether a socket may be accelerated. The first matching rule decides, and
    /// `acceleration_control.default_acceleration` decides when none matches.
    ///
    /// [`Role`] says which addresses to pass. A rule's second address is ignored while `second` is
    /// unknown. IPv4-mapped addresses count as IPv4.
    pub fn allows(&self, role: Role, first: SocketAddr, second: Option<SocketAddr>) -> bool {
        self.verdict(role, first, second).unwrap_or(self.otherwise)
    }

    /// Like [`allows`](Self::allows), but `None` when no rule matches.
    pub fn verdict(
        &self,
        role: Role,
        first: SocketAddr,
        second: Option<SocketAddr>,
    ) -> Option<bool> {
        let applies = |rule: &&Rule| {
            rule.role == role
                && rule.first.matches(first)
                && rule
                    .second
                    .zip(second)
                    .is_none_or(|(pattern, local)| pattern.matches(local))
        };
        self.rules.iter().find(applies).map(|rule| rule.accelerate)
    }

    /// The rules of those `groups` that are for this program and application id.
    pub(crate) fn select(groups: &[RuleGroup], program: &str, id: &str, otherwise: bool) -> Self {
        let program = program.rsplit('/').next().unwrap_or(program);
        let rules = (groups.iter())
            .filter(|group| group.id == id || group.id == "*" || id == "*")
            .filter(|group| group.program.matches(program))
            .flat_map(|group| group.rules.iter().cloned());
        Self {
            rules: rules.collect(),
            otherwise,
        }
    }
}
