//! ICMP errors about connections. They come through the ring, so the host's firewall has not seen them.

use xlio_host::Host;
use xlio_netstack::Stack;
use xlio_ring::Ring;

use super::Engine;

impl<R: Ring, H: Host> Engine<R, H> {
    /// Acts on the ICMP errors that the host would accept, and drops the others. Call it after an event
    /// with [`Readiness::ICMP`](xlio_netstack::Readiness::ICMP), or they wait for [`maintain`](Self::maintain).
    pub fn judge_icmp(&mut self) {
        while let Some(error) = self.stack.take_icmp() {
            let Some(connection) = self.connections.get_mut(&error.id) else {
                continue;
            };
            if (connection.admitted.as_ref()).is_some_and(|it| it.accepts_icmp(error.header)) {
                let now = self.host.now();
                self.stack.apply_icmp(now, error);
                self.stack.flush(now);
            } else {
                connection.has_dropped_icmp = true;
            }
        }
    }
}
