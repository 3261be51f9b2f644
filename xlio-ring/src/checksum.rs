//! The Internet checksum (RFC 1071).
//!
//! ```
//! use xlio_ring::checksum::Checksum;
//!
//! // The example of RFC 1071 section 3, cut at an odd offset.
//! let mut sum = Checksum::new();
//! sum.add(&[0x00, 0x01, 0xf2]);
//! sum.add(&[0x03, 0xf4, 0xf5, 0xf6, 0xf7]);
//! assert_eq!(sum.fold(), 0xddf2);
//! ```

use std::net::IpAddr;

/// From here on, vectors pay.
const LONG: usize = 128;
/// 2^15 words, so that no sum of 16-bit halves overflows.
const RUN: usize = 128 << 10;

/// A running sum over pieces of any length. Results are numbers: store them with `to_be_bytes`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Checksum {
    /// In the machine's byte order, which the sum does not depend on (RFC 1071 section 2 B).
    sum: u64,
    odd: bool,
}

impl Checksum {
    /// The sum of nothing.
    #[inline]
    pub const fn new() -> Self {
        Self { sum: 0, odd: false }
    }

    /// The sum of a pseudo-header of either family. `len` counts the transport header and payload.
    #[inline]
    pub fn pseudo_header(source: IpAddr, destination: IpAddr, protocol: u8, len: u32) -> Self {
        let mut sum = Self::new();
        for address in [source, destination] {
            match address {
                IpAddr::V4(address) => sum.add(&address.octets()),
                IpAddr::V6(address) => sum.add(&address.octets()),
            }
        }
        sum.add_u16(protocol.into());
        sum.add_u32(len);
        sum
    }

    /// Adds the bytes that follow those added so far.
    #[inline]
    pub fn add(&mut self, bytes: &[u8]) {
        let part = if bytes.len() < LONG {
            sum_short(bytes)
        } else {
            sum_long::<false>(bytes, &mut [])
        };
        self.add_part(part, bytes.len());
    }

    /// Like [`Self::add`], and copies the bytes to the front of `to` in the same pass.
    ///
    /// # Panics
    /// If `to` is shorter.
    #[inline]
    pub(crate) fn add_and_copy(&mut self, bytes: &[u8], to: &mut [u8]) {
        let to = &mut to[..bytes.len()];
        let part = if bytes.len() < LONG {
            to.copy_from_slice(bytes);
            sum_short(bytes)
        } else {
            sum_long::<true>(bytes, to)
        };
        self.add_part(part, bytes.len());
    }

    #[inline]
    fn add_part(&mut self, part: u64, len: usize) {
        // Rotating by a byte multiplies by 256 modulo 65535, which swaps the two byte lanes.
        self.sum = add_carry(self.sum, if self.odd { part.rotate_left(8) } else { part });
        self.odd ^= len % 2 == 1;
    }

    /// Adds a field that lies at an even offset.
    #[inline]
    pub fn add_u16(&mut self, value: u16) {
        self.sum = add_carry(self.sum, value.to_be().into());
    }

    /// Adds a field that lies at an even offset.
    #[inline]
    pub fn add_u32(&mut self, value: u32) {
        self.sum = add_carry(self.sum, value.to_be().into());
    }

    /// The sum in 16 bits, not complemented: what [`Offload`](crate::Offload) wants in the field.
    #[inline]
    pub fn fold(self) -> u16 {
        let half = (self.sum.wrapping_add(self.sum.rotate_left(32)) >> 32) as u32;
        u16::from_be((half.wrapping_add(half.rotate_left(16)) >> 16) as u16)
    }

    /// The value for a checksum field. It is 0 when the sum covered a correct field.
    #[inline]
    pub fn finish(self) -> u16 {
        !self.fold()
    }
}

/// The checksum of `bytes`, such as an IPv4 header. It is 0 when they include a correct one.
#[inline]
pub fn of(bytes: &[u8]) -> u16 {
    let mut sum = Checksum::new();
    sum.add(bytes);
    sum.finish()
}

#[inline]
fn add_carry(a: u64, b: u64) -> u64 {
    let (sum, carry) = a.overflowing_add(b);
    sum + u64::from(carry)
}

#[inline]
fn sum_short(bytes: &[u8]) -> u64 {
    let (words, mut rest) = bytes.as_chunks::<8>();
    let mut sum = (words.iter()).fold(0, |sum, word| add_carry(sum, u64::from_ne_bytes(*word)));
    if let Some((word, after)) = rest.split_first_chunk() {
        sum = add_carry(sum, u32::from_ne_bytes(*word).into());
        rest = after;
    }
    if let Some((word, after)) = rest.split_first_chunk() {
        sum = add_carry(sum, u16::from_ne_bytes(*word).into());
        rest = after;
    }
    if let [last] = rest {
        sum = add_carry(sum, u16::from_ne_bytes([*last, 0]).into());
    }
    sum
}

/// With `COPY`, `to` has the same length and gets the bytes.
fn sum_long<const COPY: bool>(bytes: &[u8], to: &mut [u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn sum_avx2<const COPY: bool>(bytes: &[u8], to: &mut [u8]) -> u64 {
            sum_lanes::<COPY>(bytes, to)
        }
        // SAFETY: the processor has AVX2.
        return unsafe { sum_avx2::<COPY>(bytes, to) };
    }
    sum_lanes::<COPY>(bytes, to)
}

/// Written for the vectoriser: 32-bit lanes, with the high halves summed apart to recover carries.
#[inline(always)]
fn sum_lanes<const COPY: bool>(bytes: &[u8], to: &mut [u8]) -> u64 {
    let (mut sum, mut targets) = (0, to.chunks_mut(RUN));
    // Unless the copy seems to change something, the compiler makes it a `memcpy` of its own.
    let zero = std::hint::black_box(0);
    for run in bytes.chunks(RUN) {
        let (words, rest) = run.as_chunks::<4>();
        let (mut wrapped, mut high) = (0u32, 0u32);
        let mut add = |word: u32| {
            wrapped = wrapped.wrapping_add(word);
            high = high.wrapping_add(word >> 16);
        };
        match targets.next().map(<[u8]>::as_chunks_mut::<4>) {
            Some((copies, last)) if COPY => {
                for (word, copy) in words.iter().zip(copies) {
                    let word = u32::from_ne_bytes(*word);
                    *copy = (word ^ zero).to_ne_bytes();
                    add(word);
                }
                last.iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
            }
            _ => words.iter().for_each(|word| add(u32::from_ne_bytes(*word))),
        }
        let low = wrapped.wrapping_sub(high << 16);
        sum = add_carry(sum, u64::from(low) + u64::from(high));
        sum = add_carry(sum, sum_short(rest));
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain(bytes: &[u8]) -> u16 {
        let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
        let mut sum: u64 = bytes.chunks(2).map(word).sum();
        while sum > 0xffff {
            sum = (sum & 0xffff) + (sum >> 16);
        }
        sum as u16
    }

    #[test]
    fn any_cut_matches_the_plain_sum() {
        let noise = (0..300_000u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 19) as u8);
        for bytes in [noise.collect(), vec![0xff; 300_000], vec![0; 300_000]] {
            for len in (0..600).chain([1500, 65_535, 300_000]) {
                for piece in [1, 3, 8, 257, 1001, usize::MAX] {
                    let mut sum = Checksum::new();
                    bytes[..len].chunks(piece).for_each(|piece| sum.add(piece));
                    assert_eq!(sum.fold(), plain(&bytes[..len]), "{len} by {piece}");
                    let (mut fused, mut copy) = (Checksum::new(), vec![1; len]);
                    let pieces = bytes[..len].chunks(piece).zip(copy.chunks_mut(piece));
                    pieces.for_each(|(from, to)| fused.add_and_copy(from, to));
                    assert!(
                        fused.fold() == sum.fold() && copy == bytes[..len],
                        "{len} by {piece}"
                    );
                }
            }
        }
    }

    #[test]
    fn pseudo_header_is_the_sum_of_its_fields() {
        let sum = Checksum::pseudo_header([198, 18, 0, 1].into(), [198, 18, 0, 2].into(), 6, 1300);
        let bytes = [198, 18, 0, 1, 198, 18, 0, 2, 0, 6, 5, 20];
        assert_eq!(sum.fold(), plain(&bytes));
    }
}
