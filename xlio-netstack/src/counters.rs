//! What the stack has seen and done.

/// Totals since the stack was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Frames received. A coalesced frame counts once.
    pub frames_in: u64,
    /// Frames that the ring took. A TSO frame counts once.
    pub frames_out: u64,
    /// Frames merged into the TCP segment before them.
    pub coalesced: u64,
    /// Frames dropped because a header was cut short or contradicted itself.
    pub malformed: u64,
    /// Frames dropped for a wrong checksum.
    pub bad_checksum: u64,
    /// Frames of a protocol, or with an extension, that this stack leaves alone.
    pub unsupported: u64,
    /// Packets for no socket.
    pub no_socket: u64,
    /// Packets whose bytes were dropped for lack of memory.
    pub no_memory: u64,
    /// Times that the ring was full even after a flush.
    pub ring_full: u64,
    /// Frames that were never sent, because the ring refused them or stayed full.
    pub tx_dropped: u64,
    /// Fragments dropped: overlapping, too many, evicted or timed out.
    pub fragments_dropped: u64,
    /// Packets put together from fragments.
    pub reassembled: u64,
    /// Datagrams dropped because a receive queue was full.
    pub udp_overflows: u64,
    /// TCP segments dropped for their sequence number, acknowledgment, timestamp or flags.
    pub tcp_rejected: u64,
    /// TCP segments that arrived ahead of a gap.
    pub tcp_out_of_order: u64,
    /// TCP segments sent again.
    pub tcp_retransmitted: u64,
    /// Retransmission timeouts.
    pub tcp_timeouts: u64,
    /// Fast recoveries entered.
    pub tcp_recoveries: u64,
    /// Tail loss probes sent.
    pub tcp_loss_probes: u64,
    /// Window reductions undone because nothing was lost.
    pub tcp_undone: u64,
    /// Handshake segments dropped because an accept queue was full.
    pub listen_overflows: u64,
    /// SYN cookies sent.
    pub syn_cookies: u64,
}

/// Why a frame goes no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Discard {
    Malformed,
    BadChecksum,
    Unsupported,
    NoSocket,
}

impl Counters {
    #[cold]
    pub(crate) fn discard(&mut self, reason: Discard) {
        *match reason {
            Discard::Malformed => &mut self.malformed,
            Discard::BadChecksum => &mut self.bad_checksum,
            Discard::Unsupported => &mut self.unsupported,
            Discard::NoSocket => &mut self.no_socket,
        } += 1;
    }
}
