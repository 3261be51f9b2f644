//! The atomic calls, which all end in [`Endpoint::atomic`].

use std::ffi::c_int;
use std::slice;

use xlio_fabric::{Atomic, Buffer, Datatype, MAX_ATOMIC, Operator, Peer, Remote};
use xlio_fabric_abi::*;

use crate::calls::{Flags, NONE, Pointer, data_if_flagged, slice_of, table};
use crate::endpoint::Endpoint;
use crate::object::{Class, Errno, INVALID, Result, count, status};

const NO_SUCH_ATOMIC: Errno = Errno(libc::EOPNOTSUPP);

/// In the order of `enum fi_datatype`. The gaps are the two types of `long double`.
const DATATYPES: [Option<Datatype>; 16] = {
    use Datatype::*;
    [
        Some(I8),
        Some(U8),
        Some(I16),
        Some(U16),
        Some(I32),
        Some(U32),
        Some(I64),
        Some(U64),
        Some(F32),
        Some(F64),
        Some(ComplexF32),
        Some(ComplexF64),
        None,
        None,
        Some(I128),
        Some(U128),
    ]
};

/// libfabric's three families of calls.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Write,
    Fetch,
    Compare,
}

fn translate(family: Family, datatype: c_int, op: c_int) -> Result<(Datatype, Operator)> {
    let datatype = DATATYPES.get(datatype as usize).copied().flatten();
    let both = datatype.zip(op.try_into().ok().and_then(Operator::from_number));
    let is_valid = |&(datatype, operator): &(Datatype, Operator)| {
        operator.applies_to(datatype)
            && operator.compares() == (family == Family::Compare)
            && (operator != Operator::Read || family == Family::Fetch)
    };
    both.filter(is_valid).ok_or(NO_SUCH_ATOMIC)
}

/// The arguments of a call, as the calls on `fi_msg_atomic` have them.
struct Call<'a> {
    operands: &'a [Ioc],
    compare: Option<&'a [Ioc]>,
    result: Option<&'a [Ioc]>,
    peer: u64,
    at: Remote,
    datatype: c_int,
    op: c_int,
    context: Pointer,
    data: Option<u64>,
    flags: Flags,
}

impl<'a> Call<'a> {
    fn new(
        operands: &'a [Ioc],
        peer: u64,
        at: Remote,
        datatype: c_int,
        op: c_int,
        context: Pointer,
    ) -> Self {
        Self {
            operands,
            compare: None,
            result: None,
            peer,
            at,
            datatype,
            op,
            context,
            data: None,
            flags: Flags::Default,
        }
    }

    /// # Safety
    /// `message` is as `fi_atomicmsg` demands.
    unsafe fn of_message(message: *const MsgAtomic, flags: u64) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (m, operands, there) = unsafe {
            let m = &*message;
            (
                m,
                slice_of(m.msg_iov, m.iov_count)?,
                slice_of(m.rma_iov, m.rma_iov_count)?,
            )
        };
        let [there] = there else {
            return Err(INVALID);
        };
        Ok(Self {
            data: data_if_flagged(m.data, flags),
            flags: Flags::Given(flags),
            ..Self::new(
                operands,
                m.addr,
                Remote {
                    key: there.key,
                    offset: there.addr,
                },
                m.datatype,
                m.op,
                m.context,
            )
        })
    }

    fn fetching(self, result: &'a [Ioc]) -> Self {
        Self {
            result: Some(result),
            ..self
        }
    }

    fn comparing(self, compare: &'a [Ioc]) -> Self {
        Self {
            compare: Some(compare),
            ..self
        }
    }
}

impl Endpoint {
    /// # Safety
    /// The call's buffers are valid as libfabric demands.
    unsafe fn atomic(&self, call: Call<'_>) -> Result {
        let family = match (call.compare, call.result) {
            (Some(_), _) => Family::Compare,
            (_, Some(_)) => Family::Fetch,
            _ => Family::Write,
        };
        let (datatype, operator) = translate(family, call.datatype, call.op)?;
        let lists = [Some(call.operands), call.compare, call.result].map(Option::unwrap_or_default);
        let elements = |list: &[Ioc]| {
            list.iter()
                .fold(0, |sum, part| part.count.saturating_add(sum))
        };
        if lists
            .iter()
            .any(|list| elements(list) > MAX_ATOMIC / datatype.size())
        {
            return Err(Errno(libc::EMSGSIZE));
        }
        let gather = |list: &[Ioc]| {
            let mut bytes = Vec::new();
            for part in list.iter().filter(|part| part.count != 0) {
                // SAFETY: the caller's promise.
                bytes.extend(unsafe {
                    slice::from_raw_parts(part.addr.cast::<u8>(), part.count * datatype.size())
                });
            }
            bytes
        };
        // The operands of a read may be null.
        let operands = gather(if operator == Operator::Read {
            &[]
        } else {
            lists[0]
        });
        let result = call.result.map(|list| {
            // SAFETY: the caller's promise.
            Buffer::concat(list.iter().map(|part| unsafe {
                Buffer::from_raw(part.addr.cast(), part.count * datatype.size())
            }))
        });
        let atomic = Atomic {
            operator,
            datatype,
            operands: &operands,
            compare: &gather(lists[1]),
        };
        let (how, _) = self.describe_transmit(call.context, call.data, call.flags)?;
        Ok(self
            .enabled()?
            .atomic(Peer(call.peer), atomic, result, call.at, how)?)
    }
}

fn one(addr: Pointer, count: usize) -> [Ioc; 1] {
    [Ioc { addr, count }]
}

table! { OPS: AtomicOps { writevalid, readwritevalid, compwritevalid }, ep,
    write(values: Pointer, n: usize, _: Pointer, peer: u64, offset: u64, key: u64, datatype: c_int, op: c_int, context: Pointer)
        => ep.atomic(Call::new(&one(values, n), peer, Remote { key, offset }, datatype, op, context));
    writev(values: *const Ioc, _: Pointer, n: usize, peer: u64, offset: u64, key: u64, datatype: c_int, op: c_int, context: Pointer)
        => ep.atomic(Call::new(slice_of(values, n)?, peer, Remote { key, offset }, datatype, op, context));
    writemsg(message: *const MsgAtomic, flags: u64)
        => ep.atomic(Call::of_message(message, flags)?);
    inject(values: Pointer, n: usize, peer: u64, offset: u64, key: u64, datatype: c_int, op: c_int)
        => ep.atomic(Call { flags: Flags::Inject, ..Call::new(&one(values, n), peer, Remote { key, offset }, datatype, op, NONE) });
    readwrite(values: Pointer, n: usize, _: Pointer, result: Pointer, _: Pointer,
        peer: u64, offset: u64, key: u64, datatype: c_int, op: c_int, context: Pointer)
        => ep.atomic(Call::new(&one(values, n), peer, Remote { key, offset }, datatype, op, context).fetching(&one(result, n)));
    readwritev(values: *const Ioc, _: Pointer, n: usize, result: *const Ioc, _: Pointer, results: usize,
        peer: u64, offset: u64, key: u64, datatype: c_int, op: c_int, context: Pointer)
        => ep.atomic(Call::new(slice_of(values, n)?, peer, Remote { key, offset }, datatype, op, context)
            .fetching(slice_of(result, results)?));
    readwritemsg(message: *const MsgAtomic, result: *const Ioc, _: Pointer, results: usize, flags: u64)
        => ep.atomic(Call::of_message(message, flags)?.fetching(slice_of(result, results)?));
    compwrite(values: Pointer, n: usize, _: Pointer, compare: Pointer, _: Pointer, result: Pointer, _: Pointer,
        peer: u64, offset: u64, key: u64, datatype: c_int, op: c_int, context: Pointer)
        => ep.atomic(Call::new(&one(values, n), peer, Remote { key, offset }, datatype, op, context)
            .comparing(&one(compare, n)).fetching(&one(result, n)));
    compwritev(values: *const Ioc, _: Pointer, n: usize, compare: *const Ioc, _: Pointer, compares: usize,
        result: *const Ioc, _: Pointer, results: usize,
        peer: u64, offset: u64, key: u64, datatype: c_int, op: c_int, context: Pointer)
        => ep.atomic(Call::new(slice_of(values, n)?, peer, Remote { key, offset }, datatype, op, context)
            .comparing(slice_of(compare, compares)?).fetching(slice_of(result, results)?));
    compwritemsg(message: *const MsgAtomic, compare: *const Ioc, _: Pointer, compares: usize,
        result: *const Ioc, _: Pointer, results: usize, flags: u64)
        => ep.atomic(Call::of_message(message, flags)?
            .comparing(slice_of(compare, compares)?).fetching(slice_of(result, results)?));
}

/// Defines the calls that ask how many elements an operation may have.
macro_rules! valid {
    ($($name:ident: $family:ident),*) => {
        $(unsafe extern "C" fn $name(_: *mut Fid, datatype: c_int, op: c_int, most: *mut usize) -> c_int {
            status(|| {
                let (datatype, _) = translate(Family::$family, datatype, op)?;
                // SAFETY: the caller's promise.
                *unsafe { most.as_mut() }.ok_or(INVALID)? = MAX_ATOMIC / datatype.size();
                Ok(())
            })
        })*
    };
}

valid!(writevalid: Write, readwritevalid: Fetch, compwritevalid: Compare);

/// `fi_query_atomic`.
pub unsafe extern "C" fn query(
    _: *mut Fid,
    datatype: c_int,
    op: c_int,
    out: *mut AtomicAttr,
    flags: u64,
) -> c_int {
    status(|| {
        let family = match flags {
            0 => Family::Write,
            FI_FETCH_ATOMIC => Family::Fetch,
            FI_COMPARE_ATOMIC => Family::Compare,
            _ if flags & FI_TAGGED != 0 => return Err(NO_SUCH_ATOMIC),
            _ => return Err(Errno(FI_EBADFLAGS)),
        };
        let size = translate(family, datatype, op)?.0.size();
        // SAFETY: the caller's promise.
        *unsafe { out.as_mut() }.ok_or(INVALID)? = AtomicAttr {
            count: MAX_ATOMIC / size,
            size,
        };
        Ok(())
    })
}
