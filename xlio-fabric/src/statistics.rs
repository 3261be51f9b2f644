//! Which way bytes went.

/// What a domain has done so far. Bytes count the reads and writes that it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes that the CPU copied through a mapping of the target's region.
    pub mapped_bytes: u64,
    /// Those of them that bypassed the cache.
    pub uncached_bytes: u64,
    /// Bytes moved by the bulk mechanism: `process_vm_writev` and `process_vm_readv`, or RDMA.
    /// This includes parts of large messages on `shm`.
    pub bulk_bytes: u64,
    /// Bytes that went inside the link's frames, for the target's CPU to copy.
    pub framed_bytes: u64,
    /// Atomic operations that it started.
    pub atomics: u64,
    /// Bytes of unexpected messages that are held now.
    pub unexpected_bytes: u64,
    /// Links that are open now.
    pub links: u64,
    /// Links that were dropped because of a malformed frame.
    pub protocol_errors: u64,
}
