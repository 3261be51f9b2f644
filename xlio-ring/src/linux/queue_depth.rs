//! How many buffers a receive queue has.

/// What a queue takes in before anyone looks. Less would lose bursts that the kernel's sockets keep.
const MIN_BYTES: usize = 4 << 20;
/// The memory cannot be swapped, and each ring of each process has its own.
const MAX_BYTES: usize = 32 << 20;

/// A power of two near `wanted`, for buffers whose `size` is a power of two.
pub(super) fn receive_buffers(wanted: u32, size: usize) -> usize {
    (wanted as usize)
        .clamp(MIN_BYTES / size, MAX_BYTES / size)
        .next_power_of_two()
}
