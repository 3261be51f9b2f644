//! ICMP errors about connections, which the stack's owner may want to judge first.

use xlio_ring::Ring;

use super::NetStack;
use crate::counters::Discard::{self, NoSocket};
use crate::tcp::Owner;
use crate::wire::icmp::Report;
use crate::{IcmpHeader, Instant, TcpId};

/// Further errors are dropped. Their connections send again, and so draw another.
pub(super) const MAX_HELD: usize = 16;

/// An error that quotes a sequence number in flight, and has had no effect yet.
#[derive(Clone, Copy, Debug)]
pub struct IcmpError {
    /// The connection that it is about.
    pub id: TcpId,
    /// Who sent it, and its type.
    pub header: IcmpHeader,
    report: Report,
}

impl<R: Ring> NetStack<R> {
    /// The next error that is [held](crate::StackOptions::holds_icmp).
    pub fn take_icmp(&mut self) -> Option<IcmpError> {
        self.held_icmp.as_mut()?.pop_at(0)
    }

    /// Lets such an error take effect.
    pub fn apply_icmp(&mut self, now: Instant, error: IcmpError) {
        if let Ok((connection, env)) = self.enter(now, error.id) {
            connection.on_icmp(env, &error.report);
        }
    }

    pub(super) fn receive_icmp(&mut self, report: Report) -> Result<(), Discard> {
        let connection = (self.connections.find(&self.env, &report.flow)).ok_or(NoSocket)?;
        let key = connection.key;
        let Some(held) = &mut self.held_icmp else {
            connection.on_icmp(&mut self.env, &report);
            (self.listeners).review(&mut self.env, &mut self.connections, key);
            return Ok(());
        };
        let (id, header) = (TcpId(key), report.header);
        if connection.owner == Owner::Caller
            && held.iter().all(|error| error.id != id)
            && connection.announce_icmp(&mut self.env, &report)
        {
            let _ = held.try_push(IcmpError { id, header, report });
        }
        Ok(())
    }
}
