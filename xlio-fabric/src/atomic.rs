//! Atomic operations: libfabric's types and operators, and what they do to memory.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, fence};

use zerocopy::TryFromBytes;

/// The most bytes that one atomic operation changes.
pub const MAX_ATOMIC: usize = 4096;

/// The type of each element. Both ends must have the same byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
#[non_exhaustive]
#[allow(missing_docs, reason = "these are Rust's names")]
pub enum Datatype {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    I128,
    U128,
    F32,
    F64,
    /// A real and an imaginary part.
    ComplexF32,
    /// A real and an imaginary part.
    ComplexF64,
}

impl Datatype {
    /// The bytes of one element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::ComplexF32 => 8,
            Self::I128 | Self::U128 | Self::ComplexF64 => 16,
        }
    }
}

/// What becomes of each element of the target. These are the operations of `fi_atomic(3)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the first ten combine the target with the operand"
)]
pub enum Operator {
    Min,
    Max,
    Sum,
    Product,
    LogicalOr,
    LogicalAnd,
    BitOr,
    BitAnd,
    LogicalXor,
    BitXor,
    /// It stays. There is no operand.
    Read,
    /// It becomes the operand.
    Write,
    /// It becomes the operand if `compare == target`.
    SwapIfEqual,
    /// The same if `compare != target`.
    SwapIfNotEqual,
    /// The same if `compare <= target`.
    SwapIfLessOrEqual,
    /// The same if `compare < target`.
    SwapIfLess,
    /// The same if `compare >= target`.
    SwapIfGreaterOrEqual,
    /// The same if `compare > target`.
    SwapIfGreater,
    /// It takes the operand's bits where `compare` has ones.
    MaskedSwap,
}

impl Operator {
    /// The operator that has this number in libfabric's `enum fi_op`.
    pub fn from_number(number: u8) -> Option<Self> {
        Self::try_read_from_bytes(&[number]).ok()
    }

    /// Whether it needs values to compare with.
    pub fn compares(self) -> bool {
        self as u8 >= Self::SwapIfEqual as u8
    }

    /// Whether it is defined for `datatype`. Only integers have bits, and complex numbers have no
    /// order.
    pub fn applies_to(self, datatype: Datatype) -> bool {
        use Operator::*;
        let is_complex = matches!(datatype, Datatype::ComplexF32 | Datatype::ComplexF64);
        match self {
            BitOr | BitAnd | BitXor | MaskedSwap => {
                !is_complex && !matches!(datatype, Datatype::F32 | Datatype::F64)
            }
            Min | Max | SwapIfLessOrEqual | SwapIfLess | SwapIfGreaterOrEqual | SwapIfGreater => {
                !is_complex
            }
            _ => true,
        }
    }
}

/// An operation on a row of elements, each of which changes atomically.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    /// What is done.
    pub operator: Operator,
    /// The type of each element.
    pub datatype: Datatype,
    /// One value for each element, or none for [`Operator::Read`].
    pub operands: &'a [u8],
    /// One value for each element if the operator [compares](Operator::compares), or else none.
    pub compare: &'a [u8],
}

/// An atomic operation without its values, as frames describe it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Descriptor {
    pub operator: Operator,
    pub datatype: Datatype,
    /// The bytes of the target.
    pub len: u16,
    pub fetches: bool,
}

impl Descriptor {
    pub fn new(operator: Operator, datatype: Datatype, len: usize, fetches: bool) -> Option<Self> {
        let is_valid = operator.applies_to(datatype)
            && len <= MAX_ATOMIC
            && len.is_multiple_of(datatype.size());
        is_valid.then_some(Self {
            operator,
            datatype,
            len: len as u16,
            fetches,
        })
    }

    pub fn pack(self) -> u64 {
        let [low, high] = self.len.to_le_bytes();
        let (operator, datatype) = (self.operator as u8, self.datatype as u8);
        u64::from_le_bytes([operator, datatype, low, high, self.fetches.into(), 0, 0, 0])
    }

    pub fn unpack(packed: u64) -> Option<Self> {
        let [operator, datatype, low, high, fetches, ..] = packed.to_le_bytes();
        Self::new(
            Operator::from_number(operator)?,
            Datatype::try_read_from_bytes(&[datatype]).ok()?,
            u16::from_le_bytes([low, high]).into(),
            fetches != 0,
        )
    }

    /// The bytes of the operands and the values to compare with.
    pub fn values_len(self) -> usize {
        usize::from(self.len)
            * match self.operator {
                Operator::Read => 0,
                operator => 1 + usize::from(operator.compares()),
            }
    }

    /// Carries the operation out, and gives the target's earlier bytes.
    ///
    /// # Safety
    /// `target` has `len` bytes, which are writable unless the operator only reads.
    pub unsafe fn apply(self, target: *mut u8, values: &[u8]) -> Vec<u8> {
        let (len, size) = (usize::from(self.len), self.datatype.size());
        let value_at = |at: usize| {
            let mut element = Bytes::default();
            if let Some(bytes) = values.get(at..at + size) {
                element[..size].copy_from_slice(bytes);
            }
            element
        };
        let mut earlier = Vec::with_capacity(len);
        for at in (0..len).step_by(size) {
            let (operand, compare) = (value_at(at), value_at(len + at));
            let change = |old| self.combine(old, operand, compare);
            // SAFETY: the element is inside the target, and `Read` changes nothing.
            earlier.extend(&unsafe { update(target.add(at), size, change) }[..size]);
        }
        earlier
    }

    fn combine(self, old: Bytes, operand: Bytes, compare: Bytes) -> Option<Bytes> {
        let combine = match self.datatype {
            Datatype::I8 => combine::<i8>,
            Datatype::U8 => combine::<u8>,
            Datatype::I16 => combine::<i16>,
            Datatype::U16 => combine::<u16>,
            Datatype::I32 => combine::<i32>,
            Datatype::U32 => combine::<u32>,
            Datatype::I64 => combine::<i64>,
            Datatype::U64 => combine::<u64>,
            Datatype::I128 => combine::<i128>,
            Datatype::U128 => combine::<u128>,
            Datatype::F32 => combine::<f32>,
            Datatype::F64 => combine::<f64>,
            Datatype::ComplexF32 => combine::<[f32; 2]>,
            Datatype::ComplexF64 => combine::<[f64; 2]>,
        };
        combine(self.operator, old, operand, compare)
    }
}

/// An element of any type, at the beginning.
type Bytes = [u8; 16];

/// Replaces an element with what `change` makes of it, if anything, and gives its earlier value.
///
/// An aligned element of up to 8 bytes is changed with the processor's atomic instructions, so that
/// other domains and processes may work on it too. Any other is atomic under the domain's lock.
///
/// # Safety
/// `element` has `size` bytes, which are writable if `change` gives a value.
unsafe fn update(element: *mut u8, size: usize, change: impl Fn(Bytes) -> Option<Bytes>) -> Bytes {
    macro_rules! update_as {
        ($atomic:ident, $integer:ident) => {{
            // SAFETY: the caller's promise, and the element is aligned to its size.
            let word = unsafe { $atomic::from_ptr(element.cast()) };
            let change = |old: $integer| change(old.to_bytes()).map($integer::from_bytes);
            let (Ok(old) | Err(old)) = word.fetch_update(SeqCst, Relaxed, change);
            // Only a relaxed load is allowed on read-only memory.
            fence(SeqCst);
            old.to_bytes()
        }};
    }
    match Some(size).filter(|&size| element.addr().is_multiple_of(size)) {
        Some(1) => update_as!(AtomicU8, u8),
        Some(2) => update_as!(AtomicU16, u16),
        Some(4) => update_as!(AtomicU32, u32),
        Some(8) => update_as!(AtomicU64, u64),
        _ => {
            let mut old = Bytes::default();
            // SAFETY: the caller's promise, and no element is longer than `Bytes`.
            unsafe {
                xlio_shm::copy(element, old.as_mut_ptr(), size);
                if let Some(new) = change(old) {
                    xlio_shm::copy(new.as_ptr(), element, size);
                }
            }
            old
        }
    }
}

/// The new value of an element, or `None` if it stays.
fn combine<T: Element>(
    operator: Operator,
    old_bytes: Bytes,
    operand_bytes: Bytes,
    compare_bytes: Bytes,
) -> Option<Bytes> {
    let [old, operand, compare] = [old_bytes, operand_bytes, compare_bytes].map(T::from_bytes);
    let [old_bits, bits, mask] = [old_bytes, operand_bytes, compare_bytes].map(u128::from_bytes);
    let (is_old_true, is_operand_true) = (old != T::ZERO, operand != T::ZERO);
    let truth = |is_true| Some(if is_true { T::ONE } else { T::ZERO }.to_bytes());
    let swap_if = |condition: bool| condition.then_some(operand_bytes);
    match operator {
        Operator::Min => swap_if(operand < old),
        Operator::Max => swap_if(operand > old),
        Operator::Sum => Some(old.sum(operand).to_bytes()),
        Operator::Product => Some(old.product(operand).to_bytes()),
        Operator::LogicalOr => truth(is_old_true || is_operand_true),
        Operator::LogicalAnd => truth(is_old_true && is_operand_true),
        Operator::LogicalXor => truth(is_old_true != is_operand_true),
        Operator::BitOr => Some((old_bits | bits).to_bytes()),
        Operator::BitAnd => Some((old_bits & bits).to_bytes()),
        Operator::BitXor => Some((old_bits ^ bits).to_bytes()),
        Operator::Read => None,
        Operator::Write => Some(operand_bytes),
        Operator::SwapIfEqual => swap_if(compare == old),
        Operator::SwapIfNotEqual => swap_if(compare != old),
        Operator::SwapIfLessOrEqual => swap_if(compare <= old),
        Operator::SwapIfLess => swap_if(compare < old),
        Operator::SwapIfGreaterOrEqual => swap_if(compare >= old),
        Operator::SwapIfGreater => swap_if(compare > old),
        Operator::MaskedSwap => Some((bits & mask | old_bits & !mask).to_bytes()),
    }
}

trait Element:
    Copy + PartialOrd + zerocopy::FromBytes + zerocopy::IntoBytes + zerocopy::Immutable
{
    const ZERO: Self;
    const ONE: Self;

    fn sum(self, other: Self) -> Self;

    fn product(self, other: Self) -> Self;

    fn from_bytes(bytes: Bytes) -> Self {
        Self::read_from_prefix(&bytes).map_or(Self::ZERO, |(value, _)| value)
    }

    fn to_bytes(self) -> Bytes {
        let mut bytes = Bytes::default();
        bytes[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        bytes
    }
}

macro_rules! elements {
    ($($type:ty),*: $zero:expr, $one:expr, |$a:ident, $b:ident| $sum:expr, $product:expr) => {
        $(impl Element for $type {
            const ZERO: Self = $zero;
            const ONE: Self = $one;

            fn sum(self, $b: Self) -> Self {
                let $a = self;
                $sum
            }

            fn product(self, $b: Self) -> Self {
                let $a = self;
                $product
            }
        })*
    };
}

elements!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128: 0, 1,
    |a, b| a.wrapping_add(b), a.wrapping_mul(b));
elements!(f32, f64: 0.0, 1.0, |a, b| a + b, a * b);
elements!([f32; 2], [f64; 2]: [0.0, 0.0], [1.0, 0.0],
    |a, b| [a[0] + b[0], a[1] + b[1]], [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]);

#[cfg(test)]
mod tests {
    use super::*;

    /// The new value of `old`, which must be the same at any alignment.
    fn after<T: Element>(
        datatype: Datatype,
        operator: Operator,
        [old, operand, compare]: [T; 3],
    ) -> T {
        let size = size_of::<T>();
        let descriptor = Descriptor::new(operator, datatype, size, true).unwrap();
        assert!(Descriptor::unpack(descriptor.pack()) == Some(descriptor));
        let values = [operand.as_bytes(), compare.as_bytes()].concat();
        let [aligned, unaligned] = [0, 1].map(|offset| {
            let mut words = [0u128; 2];
            let target = &mut zerocopy::IntoBytes::as_mut_bytes(&mut words)[offset..][..size];
            target.copy_from_slice(old.as_bytes());
            // SAFETY: the target is one element.
            let earlier = unsafe { descriptor.apply(target.as_mut_ptr(), &values) };
            assert_eq!(earlier, old.as_bytes());
            T::read_from_bytes(target).ok().unwrap()
        });
        assert!(aligned == unaligned);
        aligned
    }

    #[test]
    fn each_operator_does_what_the_manual_says() {
        let expected: [i32; 19] = [
            -3, 6, 3, -18, 1, 1, -1, 4, 0, -5, 6, -3, 6, -3, -3, -3, 6, 6, 7,
        ];
        for (number, expected) in (0..).zip(expected) {
            let operator = Operator::from_number(number).unwrap();
            assert_eq!(
                after(Datatype::I32, operator, [6, -3, 5]),
                expected,
                "{operator:?}"
            );
        }
    }

    #[test]
    fn types_keep_their_arithmetic() {
        assert_eq!(after(Datatype::U8, Operator::Sum, [200u8, 100, 0]), 44);
        assert_eq!(
            after(Datatype::U16, Operator::Max, [1u16, 0x8000, 0]),
            0x8000
        );
        assert_eq!(after(Datatype::I128, Operator::Min, [1i128, -1, 0]), -1);
        assert_eq!(
            after(Datatype::F64, Operator::SwapIfEqual, [0.0, 2.5, -0.0]),
            2.5
        );
        assert_eq!(
            after(Datatype::F32, Operator::LogicalOr, [0f32, 0.5, 0.0]),
            1.0
        );
        let values = [[1.0, 2.0], [3.0, 4.0], [0.0; 2]];
        assert_eq!(
            after(Datatype::ComplexF64, Operator::Product, values),
            [-5.0, 10.0]
        );
        assert!(Descriptor::new(Operator::BitOr, Datatype::F32, 4, false).is_none());
        assert!(Descriptor::new(Operator::Sum, Datatype::F32, 6, false).is_none());
    }
}
