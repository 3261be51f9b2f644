//! Values of which only some bits are known, and answers that may be "maybe".

use arrayvec::ArrayVec;

/// All of nftables' data registers together.
pub(super) const MAX_LEN: usize = 64;

/// Why something is not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Doubt {
    /// The question is about any flow, so its addresses, ports and owner are open.
    AnyFlow,
    /// What the text names may differ between a flow's packets, or is hidden from us.
    Depends(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Truth {
    No,
    Yes,
    Maybe(Doubt),
}

impl From<bool> for Truth {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

impl std::ops::Not for Truth {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Yes => Self::No,
            maybe => maybe,
        }
    }
}

impl Truth {
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::No, _) | (_, Self::No) => Self::No,
            (Self::Yes, other) | (other, Self::Yes) => other,
            (Self::Maybe(first), Self::Maybe(second)) => Self::Maybe(first.max(second)),
        }
    }
}

/// Bits that are not `known` are zero in `bits`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Byte {
    bits: u8,
    known: u8,
}

impl Byte {
    pub const UNKNOWN: Self = Self::partly(0, 0);

    pub const fn exactly(bits: u8) -> Self {
        Self::partly(bits, 0xff)
    }

    pub const fn partly(bits: u8, known: u8) -> Self {
        Self {
            bits: bits & known,
            known,
        }
    }

    pub fn is_known(self) -> bool {
        self.known == 0xff
    }
}

#[derive(Clone, Debug)]
pub(super) struct Value {
    pub bytes: ArrayVec<Byte, MAX_LEN>,
    /// Why bits are unknown, if any are.
    pub doubt: Doubt,
}

impl Value {
    pub fn new(bytes: impl IntoIterator<Item = Byte>, doubt: Doubt) -> Self {
        Self {
            bytes: bytes.into_iter().take(MAX_LEN).collect(),
            doubt,
        }
    }

    pub fn known(bytes: &[u8]) -> Self {
        Self::new(bytes.iter().copied().map(Byte::exactly), Doubt::AnyFlow)
    }

    pub fn number(number: u32) -> Self {
        Self::known(&number.to_ne_bytes())
    }

    pub fn unknown(len: usize, doubt: Doubt) -> Self {
        Self::new(std::iter::repeat_n(Byte::UNKNOWN, len), doubt)
    }

    /// The first `len` bytes. Those beyond its end are unknown.
    fn first(&self, len: usize) -> impl Iterator<Item = Byte> + Clone {
        let bytes = self.bytes.iter().copied();
        bytes.chain(std::iter::repeat(Byte::UNKNOWN)).take(len)
    }

    /// The first `len` bytes, if every bit of them is known.
    pub fn exact(&self, len: usize) -> Option<Vec<u8>> {
        let exact = |byte: Byte| byte.is_known().then_some(byte.bits);
        self.first(len).map(exact).collect()
    }

    /// `(self & mask) ^ xor`.
    pub fn bitwise(&self, mask: &[u8], xor: &[u8]) -> Self {
        let bytes = self.first(mask.len()).zip(mask).zip(xor);
        let result = |((byte, mask), xor): ((Byte, &u8), &u8)| {
            Byte::partly(byte.bits & mask ^ xor, byte.known | !mask)
        };
        Self::new(bytes.map(result), self.doubt)
    }

    /// Reverses each integer of `size` bytes among the first `len` bytes.
    pub fn swapped(&self, len: usize, size: usize) -> Self {
        let mut swapped = Self::new(self.first(len), self.doubt);
        (swapped.bytes.chunks_mut(size.max(1))).for_each(<[Byte]>::reverse);
        swapped
    }

    /// Whether `self & mask == value`.
    pub fn matches(&self, mask: &[u8], value: &[u8]) -> Truth {
        let mut truth = Truth::Yes;
        for ((byte, mask), value) in self.first(mask.len()).zip(mask).zip(value) {
            if (byte.bits & mask ^ value) & (byte.known | !mask) != 0 {
                return Truth::No;
            }
            if mask & !byte.known != 0 {
                truth = Truth::Maybe(self.doubt);
            }
        }
        truth
    }

    /// Whether `low <= self <= high`, in network order.
    pub fn within(&self, low: &[u8], high: &[u8]) -> Truth {
        let least = self.first(low.len()).map(|byte| byte.bits);
        let most = self.first(low.len()).map(|byte| byte.bits | !byte.known);
        let (low, high) = (low.iter().copied(), high.iter().copied());
        if most.clone().lt(low.clone()) || least.clone().gt(high.clone()) {
            Truth::No
        } else if least.ge(low) && most.le(high) {
            Truth::Yes
        } else {
            Truth::Maybe(self.doubt)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// "Yes" and "no" must hold for every byte that the known bits allow.
    #[test]
    fn a_definite_answer_holds_for_every_possible_value() {
        let samples = [0x00, 0x01, 0x0f, 0x12, 0x80, 0xa5, 0xf0, 0xff];
        let pairs = || samples.iter().flat_map(|&a| samples.map(|b| (a, b)));
        for (bits, known) in pairs() {
            let value = Value::new([Byte::partly(bits, known)], Doubt::AnyFlow);
            let possible = || (0..=255u8).filter(|byte| (byte ^ bits) & known == 0);
            let check = |truth: Truth, holds: &dyn Fn(u8) -> bool| match truth {
                Truth::Yes => assert!(possible().all(holds)),
                Truth::No => assert!(!possible().any(holds)),
                Truth::Maybe(_) => assert_ne!(known, 0xff),
            };
            for (a, b) in pairs() {
                check(value.matches(&[a], &[b]), &|byte| byte & a == b);
                check(value.within(&[a], &[b]), &|byte| a <= byte && byte <= b);
                let changed = value.bitwise(&[a], &[b]);
                check(changed.matches(&[0x1f], &[0x12]), &|byte| {
                    (byte & a ^ b) & 0x1f == 0x12
                });
            }
        }
    }
}
