//! Headers: each is checked once and passed on in parsed form.

mod address;
pub(crate) mod icmp;
pub(crate) mod ip;
pub(crate) mod plain;
mod seq;
pub(crate) mod tcp;
mod template;

pub(crate) use address::{Address, FlowKey};
pub(crate) use seq::Seq;
pub(crate) use template::{Body, Headers, MAX_HEADERS, Template};

pub(crate) const ICMP: u8 = 1;
pub(crate) const TCP: u8 = 6;
pub(crate) const UDP: u8 = 17;
pub(crate) const FRAGMENT: u8 = 44;
pub(crate) const ICMPV6: u8 = 58;

const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_IPV6: u16 = 0x86dd;
const ETHERTYPE_VLAN: u16 = 0x8100;

/// The `N` bytes at `at`, in a header whose length was checked.
#[inline(always)]
fn field<const N: usize>(header: &[u8], at: usize) -> [u8; N] {
    let bytes = header.get(at..).and_then(<[u8]>::first_chunk);
    bytes.copied().unwrap_or([0; N])
}

#[inline(always)]
pub(crate) fn be16(header: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(field(header, at))
}

#[inline(always)]
fn be32(header: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(field(header, at))
}

/// Ends a one's complement sum of 16-bit or 32-bit words.
#[inline]
fn fold(sum: u64) -> u16 {
    let half = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}
