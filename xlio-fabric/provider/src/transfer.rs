//! The data calls. libfabric has nine forms for each of three interfaces; all end in
//! [`Endpoint::send`], [`Endpoint::access`] or [`Endpoint::receive`].

use std::borrow::Cow;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;

use libc::iovec;
use xlio_fabric::{Buffer, MAX_INJECT, Peer, Provider, Receive, Remote};
use xlio_fabric_abi::*;

use crate::calls::{
    Flags, IOV_LIMIT, NONE, Pointer, RX_FLAGS, TX_FLAGS, data_if_flagged, slice_of, table,
};
use crate::endpoint::Endpoint;
use crate::object::{Class, Errno, INVALID, Result, count};
use crate::region::Region;

#[derive(Clone, Copy)]
enum Target {
    Write(Remote),
    Read(Remote),
}

/// The tags that a receive takes: those that equal `tag` in all bits that are not in `ignore`.
#[derive(Clone, Copy)]
struct TagFilter {
    tag: u64,
    ignore: u64,
}

/// The local side of a read or a write.
struct Local<'a> {
    parts: &'a [iovec],
    /// That of the first part, or null.
    descriptor: Pointer,
}

#[inline(always)]
fn one(iov_base: Pointer, iov_len: usize) -> [iovec; 1] {
    [iovec { iov_base, iov_len }]
}

/// # Safety
/// As for [`Buffer::from_raw`].
#[inline(always)]
unsafe fn buffer_of(parts: &[iovec]) -> Buffer {
    // SAFETY: the caller's promise.
    let buffer = |part: &iovec| unsafe { Buffer::from_raw(part.iov_base.cast(), part.iov_len) };
    match parts {
        [only] => buffer(only),
        _ => Buffer::concat(parts.iter().map(buffer)),
    }
}

/// The bytes to inject, in one piece.
///
/// # Safety
/// They are readable.
#[inline(always)]
unsafe fn bytes_of(parts: &[iovec]) -> Result<Cow<'_, [u8]>> {
    let bytes = |part: &iovec| match part.iov_len {
        0 => &[],
        // SAFETY: the caller's promise.
        len => unsafe { std::slice::from_raw_parts(part.iov_base.cast::<u8>(), len) },
    };
    match parts {
        [only] => Ok(bytes(only).into()),
        _ if parts.iter().any(|part| part.iov_len > MAX_INJECT) => Err(INVALID),
        _ => Ok(parts.iter().flat_map(bytes).copied().collect()),
    }
}

impl Endpoint {
    /// # Safety
    /// The bytes stay valid as libfabric demands.
    #[inline(always)]
    unsafe fn send(
        &self,
        parts: &[iovec],
        peer: u64,
        tag: Option<u64>,
        data: Option<u64>,
        context: Pointer,
        from: Flags,
    ) -> Result {
        let (how, is_injected) = self.describe_transmit(context, data, from)?;
        let (endpoint, how) = (self.enabled()?, tag.map_or(how, |tag| how.tag(tag)));
        // SAFETY: the caller's promise.
        Ok(unsafe {
            match is_injected {
                true => endpoint.inject(Peer(peer), &bytes_of(parts)?, how),
                false => endpoint.send(Peer(peer), buffer_of(parts), how),
            }
        }?)
    }

    /// # Safety
    /// The bytes stay valid as libfabric demands.
    unsafe fn access(
        &self,
        Local { parts, descriptor }: Local<'_>,
        peer: u64,
        target: Target,
        data: Option<u64>,
        context: Pointer,
        from: Flags,
    ) -> Result {
        let (how, is_injected) = self.describe_transmit(context, data, from)?;
        let (endpoint, peer) = (self.enabled()?, Peer(peer));
        // Only an adapter has any use for a local registration.
        let is_registered =
            !descriptor.is_null() && self.domain.interface().provider == Provider::Verbs;
        // SAFETY: the caller's promise; a descriptor is its region's address.
        Ok(unsafe {
            let registered = match parts {
                [only] if is_registered => {
                    Region::of(descriptor.cast()).buffer(only.iov_base, only.iov_len)
                }
                _ => None,
            };
            let buffer = registered.unwrap_or_else(|| buffer_of(parts));
            match target {
                Target::Write(at) if is_injected => {
                    endpoint.inject_write(peer, &bytes_of(parts)?, at, how)
                }
                Target::Write(at) => endpoint.write(peer, buffer, at, how),
                Target::Read(at) => endpoint.read(peer, buffer, at, how),
            }
        }?)
    }

    /// # Safety
    /// The bytes stay valid as libfabric demands.
    #[inline(always)]
    unsafe fn receive(
        &self,
        parts: &[iovec],
        peer: u64,
        tag: Option<TagFilter>,
        context: Pointer,
        flags: Option<u64>,
    ) -> Result {
        let flags = flags.unwrap_or_else(|| self.rx.flags.load(Relaxed));
        // Programs pass one set of flags to both directions.
        if flags
            & !(RX_FLAGS | TX_FLAGS | FI_REMOTE_CQ_DATA | FI_MORE | FI_PEEK | FI_CLAIM | FI_DISCARD)
            != 0
        {
            return Err(Errno(FI_EBADFLAGS));
        }
        let mut which = Receive::new(context.addr() as u64).report(self.rx.reports(flags));
        if self.is_directed && peer != FI_ADDR_UNSPEC {
            which = which.from(Peer(peer));
        }
        match tag {
            Some(TagFilter { tag, ignore }) => which = which.tag(tag, ignore),
            None if flags & FI_MULTI_RECV != 0 => {
                which = which.multi(self.min_multi_receive.load(Relaxed))
            }
            None => {}
        }
        // SAFETY: the caller's promise.
        let buffer = || unsafe { buffer_of(parts) };
        match (flags & (FI_PEEK | FI_CLAIM | FI_DISCARD), tag) {
            (0, _) => Ok(self.enabled()?.receive(buffer(), which)?),
            (FI_DISCARD, _) | (_, None) => Err(Errno(FI_EBADFLAGS)),
            (_, Some(TagFilter { tag, .. })) => {
                self.probe(buffer(), which, tag, context.addr(), flags)
            }
        }
    }

    /// `FI_PEEK`, `FI_CLAIM` and `FI_DISCARD`.
    #[inline(never)]
    fn probe(
        &self,
        buffer: Buffer,
        which: Receive,
        tag: u64,
        context: usize,
        flags: u64,
    ) -> Result {
        let (endpoint, (queue, _)) = (self.enabled()?, self.rx.queue.get().ok_or(Errno(FI_ENOCQ))?);
        let mut claims = self.claims.lock().unwrap_or_else(PoisonError::into_inner);
        if flags & FI_PEEK == 0 {
            let (claim, envelope) = *claims.get(&context).ok_or(INVALID)?;
            if flags & FI_DISCARD == 0 {
                endpoint.receive_claimed(claim, buffer, context as u64)?;
            } else {
                endpoint.discard(claim)?;
                queue.report_peek(context as u64, tag, Some(envelope))?;
            }
            claims.remove(&context);
            return Ok(());
        }
        let found = match flags & (FI_CLAIM | FI_DISCARD) {
            0 => endpoint.peek(which)?,
            _ => match endpoint.claim(which)? {
                Some((claim, envelope)) if flags & FI_DISCARD != 0 => {
                    endpoint.discard(claim).map(|()| Some(envelope))?
                }
                Some((claim, envelope)) => {
                    claims.insert(context, (claim, envelope));
                    Some(envelope)
                }
                None => None,
            },
        };
        Ok(queue.report_peek(context as u64, tag, found)?)
    }

    /// # Safety
    /// `message` is as `fi_readmsg` or `fi_writemsg` demands.
    unsafe fn access_message(
        &self,
        message: &MsgRma,
        target: fn(Remote) -> Target,
        data: Option<u64>,
        flags: u64,
    ) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            let Local { parts, descriptor } =
                described(message.msg_iov, message.desc, message.iov_count)?;
            let [there] = slice_of(message.rma_iov, message.rma_iov_count)? else {
                return Err(INVALID);
            };
            // The shorter of the two sides is transferred.
            let (mut clipped, mut left) = ([one(NONE, 0)[0]; IOV_LIMIT], there.len);
            for (clipped, part) in clipped.iter_mut().zip(parts) {
                [*clipped] = one(part.iov_base, part.iov_len.min(left));
                left -= clipped.iov_len;
            }
            let (local, target) = (
                Local {
                    parts: &clipped[..parts.len()],
                    descriptor,
                },
                target(at(there.addr, there.key)),
            );
            self.access(
                local,
                message.addr,
                target,
                data,
                message.context,
                Flags::Given(flags),
            )
        }
    }
}

/// # Safety
/// `parts`, and `descriptors` unless it is null, have `count` entries.
unsafe fn described<'a>(
    parts: *const iovec,
    descriptors: Pointer,
    count: usize,
) -> Result<Local<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let first = (count != 0)
            .then(|| descriptors.cast::<Pointer>().as_ref())
            .flatten();
        Ok(Local {
            parts: slice_of(parts, count)?,
            descriptor: first.copied().unwrap_or(NONE),
        })
    }
}

fn at(offset: u64, key: u64) -> Remote {
    Remote { key, offset }
}

table! { MSG_OPS: MsgOps {}, ep,
    recv(start: Pointer, len: usize, _: Pointer, peer: u64, context: Pointer)
        => ep.receive(&one(start, len), peer, None, context, None);
    recvv(parts: *const iovec, _: Pointer, n: usize, peer: u64, context: Pointer)
        => ep.receive(slice_of(parts, n)?, peer, None, context, None);
    recvmsg(message: *const Msg, flags: u64) => {
        let m = &*message;
        ep.receive(slice_of(m.msg_iov, m.iov_count)?, m.addr, None, m.context, Some(flags))
    };
    send(start: Pointer, len: usize, _: Pointer, peer: u64, context: Pointer)
        => ep.send(&one(start, len), peer, None, None, context, Flags::Default);
    sendv(parts: *const iovec, _: Pointer, n: usize, peer: u64, context: Pointer)
        => ep.send(slice_of(parts, n)?, peer, None, None, context, Flags::Default);
    sendmsg(message: *const Msg, flags: u64) => {
        let (m, data) = (&*message, data_if_flagged((*message).data, flags));
        ep.send(slice_of(m.msg_iov, m.iov_count)?, m.addr, None, data, m.context, Flags::Given(flags))
    };
    inject(start: Pointer, len: usize, peer: u64)
        => ep.send(&one(start, len), peer, None, None, NONE, Flags::Inject);
    senddata(start: Pointer, len: usize, _: Pointer, data: u64, peer: u64, context: Pointer)
        => ep.send(&one(start, len), peer, None, Some(data), context, Flags::Default);
    injectdata(start: Pointer, len: usize, data: u64, peer: u64)
        => ep.send(&one(start, len), peer, None, Some(data), NONE, Flags::Inject);
}

table! { TAGGED_OPS: TaggedOps {}, ep,
    recv(start: Pointer, len: usize, _: Pointer, peer: u64, tag: u64, ignore: u64, context: Pointer)
        => ep.receive(&one(start, len), peer, Some(TagFilter { tag, ignore }), context, None);
    recvv(parts: *const iovec, _: Pointer, n: usize, peer: u64, tag: u64, ignore: u64, context: Pointer)
        => ep.receive(slice_of(parts, n)?, peer, Some(TagFilter { tag, ignore }), context, None);
    recvmsg(message: *const MsgTagged, flags: u64) => {
        let m = &*message;
        ep.receive(slice_of(m.msg_iov, m.iov_count)?, m.addr, Some(TagFilter { tag: m.tag, ignore: m.ignore }), m.context, Some(flags))
    };
    send(start: Pointer, len: usize, _: Pointer, peer: u64, tag: u64, context: Pointer)
        => ep.send(&one(start, len), peer, Some(tag), None, context, Flags::Default);
    sendv(parts: *const iovec, _: Pointer, n: usize, peer: u64, tag: u64, context: Pointer)
        => ep.send(slice_of(parts, n)?, peer, Some(tag), None, context, Flags::Default);
    sendmsg(message: *const MsgTagged, flags: u64) => {
        let (m, data) = (&*message, data_if_flagged((*message).data, flags));
        ep.send(slice_of(m.msg_iov, m.iov_count)?, m.addr, Some(m.tag), data, m.context, Flags::Given(flags))
    };
    inject(start: Pointer, len: usize, peer: u64, tag: u64)
        => ep.send(&one(start, len), peer, Some(tag), None, NONE, Flags::Inject);
    senddata(start: Pointer, len: usize, _: Pointer, data: u64, peer: u64, tag: u64, context: Pointer)
        => ep.send(&one(start, len), peer, Some(tag), Some(data), context, Flags::Default);
    injectdata(start: Pointer, len: usize, data: u64, peer: u64, tag: u64)
        => ep.send(&one(start, len), peer, Some(tag), Some(data), NONE, Flags::Inject);
}

table! { RMA_OPS: RmaOps {}, ep,
    read(start: Pointer, len: usize, desc: Pointer, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.access(Local { parts: &one(start, len), descriptor: desc }, peer, Target::Read(at(offset, key)), None, context, Flags::Default);
    readv(parts: *const iovec, desc: Pointer, n: usize, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.access(described(parts, desc, n)?, peer, Target::Read(at(offset, key)), None, context, Flags::Default);
    readmsg(message: *const MsgRma, flags: u64)
        => ep.access_message(&*message, Target::Read, None, flags);
    write(start: Pointer, len: usize, desc: Pointer, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.access(Local { parts: &one(start, len), descriptor: desc }, peer, Target::Write(at(offset, key)), None, context, Flags::Default);
    writev(parts: *const iovec, desc: Pointer, n: usize, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.access(described(parts, desc, n)?, peer, Target::Write(at(offset, key)), None, context, Flags::Default);
    writemsg(message: *const MsgRma, flags: u64)
        => ep.access_message(&*message, Target::Write, data_if_flagged((*message).data, flags), flags);
    inject(start: Pointer, len: usize, peer: u64, offset: u64, key: u64)
        => ep.access(Local { parts: &one(start, len), descriptor: NONE }, peer, Target::Write(at(offset, key)), None, NONE, Flags::Inject);
    writedata(start: Pointer, len: usize, desc: Pointer, data: u64, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.access(Local { parts: &one(start, len), descriptor: desc }, peer, Target::Write(at(offset, key)), Some(data), context, Flags::Default);
    injectdata(start: Pointer, len: usize, data: u64, peer: u64, offset: u64, key: u64)
        => ep.access(Local { parts: &one(start, len), descriptor: NONE }, peer, Target::Write(at(offset, key)), Some(data), NONE, Flags::Inject);
}
