//! The data calls. libfabric has nine forms for each of three interfaces; all end in
//! [`Endpoint::transmit`] or [`Endpoint::receive`].

use std::ffi::c_void;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;

use libc::iovec;
use xlio_fabric::{Buffer, Envelope, Level, Peer, Receive, Remote, Transmit};
use xlio_fabric_abi::*;

use crate::endpoint::Endpoint;
use crate::info::{RX_FLAGS, TX_FLAGS};
use crate::object::{Class, Errno, INVALID, Result, count};

type Pointer = *mut c_void;

#[derive(Clone, Copy)]
enum Target {
    Message(Option<u64>),
    Write(Remote),
    Read(Remote),
}

/// Where a call's flags come from.
#[derive(Clone, Copy)]
enum Flags {
    /// The endpoint's defaults.
    Default,
    /// Its own argument.
    Given(u64),
    /// An inject call, which has no completion.
    Inject,
}

/// # Safety
/// `parts` has `count` entries.
unsafe fn single(parts: *const iovec, count: usize) -> Result<(Pointer, usize)> {
    match count {
        0 => Ok((std::ptr::null_mut(), 0)),
        // SAFETY: the caller's promise.
        1 => Ok(unsafe { ((*parts).iov_base, (*parts).iov_len) }),
        _ => Err(INVALID),
    }
}

impl Endpoint {
    /// # Safety
    /// The bytes stay valid as libfabric demands.
    #[inline(always)]
    unsafe fn transmit(
        &self,
        (start, len): (Pointer, usize),
        peer: u64,
        target: Target,
        data: Option<u64>,
        context: Pointer,
        from: Flags,
    ) -> Result {
        let flags = match from {
            Flags::Default => self.tx.flags.load(Relaxed),
            Flags::Given(flags) => flags,
            Flags::Inject => FI_INJECT,
        };
        if flags & !(TX_FLAGS | FI_MORE | FI_REMOTE_CQ_DATA) != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        let level = match flags {
            _ if flags & (FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE) != 0 => Level::Delivery,
            _ if flags & FI_TRANSMIT_COMPLETE != 0 => Level::Transmit,
            _ => Level::Inject,
        };
        let mut how = Transmit::new(context.addr() as u64)
            .level(level)
            .report(!matches!(from, Flags::Inject) && self.tx.reports(flags));
        if let Some(data) = data {
            how = how.data(data);
        }
        if let Target::Message(Some(tag)) = target {
            how = how.tag(tag);
        }
        let (endpoint, peer) = (self.enabled()?, Peer(peer));
        // SAFETY: the caller's promise.
        let (buffer, bytes) = unsafe {
            (Buffer::from_raw(start.cast(), len), || {
                if len == 0 {
                    &[]
                } else {
                    std::slice::from_raw_parts(start.cast(), len)
                }
            })
        };
        Ok(match (target, flags & FI_INJECT != 0) {
            (Target::Message(_), true) => endpoint.inject(peer, bytes(), how),
            (Target::Message(_), false) => endpoint.send(peer, buffer, how),
            (Target::Write(at), true) => endpoint.inject_write(peer, bytes(), at, how),
            (Target::Write(at), false) => endpoint.write(peer, buffer, at, how),
            (Target::Read(at), _) => endpoint.read(peer, buffer, at, how),
        }?)
    }

    /// # Safety
    /// The bytes stay valid as libfabric demands.
    #[inline(always)]
    unsafe fn receive(
        &self,
        (start, len): (Pointer, usize),
        peer: u64,
        tag: Option<(u64, u64)>,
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
            Some((tag, ignore)) => which = which.tag(tag, ignore),
            None if flags & FI_MULTI_RECV != 0 => {
                which = which.multi(self.min_multi_receive.load(Relaxed))
            }
            None => {}
        }
        // SAFETY: the caller's promise.
        let buffer = unsafe { Buffer::from_raw(start.cast(), len) };
        match (flags & (FI_PEEK | FI_CLAIM | FI_DISCARD), tag) {
            (0, _) => Ok(self.enabled()?.receive(buffer, which)?),
            (FI_DISCARD, _) | (_, None) => Err(Errno(FI_EBADFLAGS)),
            (_, Some((tag, _))) => self.probe(buffer, which, tag, context.addr(), flags),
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
        if queue.is_full() {
            return Err(Errno(libc::EAGAIN));
        }
        let mut claims = self.claims.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = CqEntry {
            op_context: context,
            flags: FI_TAGGED | FI_RECV,
            tag,
            ..Default::default()
        };
        let mut entry = CqErrEntry {
            entry,
            ..Default::default()
        };
        if flags & FI_PEEK == 0 {
            let claim = *claims.get(&context).ok_or(INVALID)?;
            if flags & FI_DISCARD == 0 {
                endpoint.receive_claimed(claim, buffer, context as u64)?;
            } else {
                endpoint.discard(claim)?;
                queue.hold((entry, FI_ADDR_NOTAVAIL));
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
                    claims.insert(context, claim);
                    Some(envelope)
                }
                None => None,
            },
        };
        match found {
            Some(Envelope { len, tag, data, .. }) => {
                entry.entry.flags |= data.map_or(0, |_| FI_REMOTE_CQ_DATA);
                (entry.entry.len, entry.entry.tag, entry.entry.data) =
                    (len, tag.unwrap_or(0), data.unwrap_or(0));
            }
            None => entry.err = libc::ENOMSG,
        }
        queue.hold((
            entry,
            found
                .and_then(|envelope| envelope.peer)
                .map_or(FI_ADDR_NOTAVAIL, |peer| peer.0),
        ));
        Ok(())
    }

    /// # Safety
    /// `message` is as `fi_readmsg` or `fi_writemsg` demands.
    unsafe fn access(
        &self,
        message: &MsgRma,
        target: fn(Remote) -> Target,
        data: Option<u64>,
        flags: u64,
    ) -> Result {
        // SAFETY: the caller's promise.
        unsafe {
            let (start, len) = single(message.msg_iov, message.iov_count)?;
            let there = (message.rma_iov_count == 1)
                .then(|| *message.rma_iov)
                .ok_or(INVALID)?;
            self.transmit(
                (start, len.min(there.len)),
                message.addr,
                target(at(there.addr, there.key)),
                data,
                message.context,
                Flags::Given(flags),
            )
        }
    }
}

fn at(offset: u64, key: u64) -> Remote {
    Remote { key, offset }
}

fn data_if_flagged(data: u64, flags: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

/// Defines a table whose slots each make one call on the endpoint.
macro_rules! table {
    ($name:ident: $table:ident, $endpoint:ident, $($slot:ident($($argument:tt: $kind:ty),*) => $call:expr;)*) => {
        pub static $name: $table = {
            $(unsafe extern "C" fn $slot(fid: *mut Fid, $($argument: $kind),*) -> isize {
                // SAFETY: the caller's promise.
                count(|| unsafe {
                    let $endpoint = Endpoint::of(fid);
                    $call.map(|()| 0)
                })
            })*
            $table { size: size_of::<$table>(), $($slot),* }
        };
    };
}

const NONE: Pointer = std::ptr::null_mut();
const PLAIN: Target = Target::Message(None);

table! { MSG_OPS: MsgOps, ep,
    recv(start: Pointer, len: usize, _: Pointer, peer: u64, context: Pointer)
        => ep.receive((start, len), peer, None, context, None);
    recvv(parts: *const iovec, _: Pointer, n: usize, peer: u64, context: Pointer)
        => ep.receive(single(parts, n)?, peer, None, context, None);
    recvmsg(message: *const Msg, flags: u64) => {
        let m = &*message;
        ep.receive(single(m.msg_iov, m.iov_count)?, m.addr, None, m.context, Some(flags))
    };
    send(start: Pointer, len: usize, _: Pointer, peer: u64, context: Pointer)
        => ep.transmit((start, len), peer, PLAIN, None, context, Flags::Default);
    sendv(parts: *const iovec, _: Pointer, n: usize, peer: u64, context: Pointer)
        => ep.transmit(single(parts, n)?, peer, PLAIN, None, context, Flags::Default);
    sendmsg(message: *const Msg, flags: u64) => {
        let (m, data) = (&*message, data_if_flagged((*message).data, flags));
        ep.transmit(single(m.msg_iov, m.iov_count)?, m.addr, PLAIN, data, m.context, Flags::Given(flags))
    };
    inject(start: Pointer, len: usize, peer: u64)
        => ep.transmit((start, len), peer, PLAIN, None, NONE, Flags::Inject);
    senddata(start: Pointer, len: usize, _: Pointer, data: u64, peer: u64, context: Pointer)
        => ep.transmit((start, len), peer, PLAIN, Some(data), context, Flags::Default);
    injectdata(start: Pointer, len: usize, data: u64, peer: u64)
        => ep.transmit((start, len), peer, PLAIN, Some(data), NONE, Flags::Inject);
}

fn tagged(tag: u64) -> Target {
    Target::Message(Some(tag))
}

table! { TAGGED_OPS: TaggedOps, ep,
    recv(start: Pointer, len: usize, _: Pointer, peer: u64, tag: u64, ignore: u64, context: Pointer)
        => ep.receive((start, len), peer, Some((tag, ignore)), context, None);
    recvv(parts: *const iovec, _: Pointer, n: usize, peer: u64, tag: u64, ignore: u64, context: Pointer)
        => ep.receive(single(parts, n)?, peer, Some((tag, ignore)), context, None);
    recvmsg(message: *const MsgTagged, flags: u64) => {
        let m = &*message;
        ep.receive(single(m.msg_iov, m.iov_count)?, m.addr, Some((m.tag, m.ignore)), m.context, Some(flags))
    };
    send(start: Pointer, len: usize, _: Pointer, peer: u64, tag: u64, context: Pointer)
        => ep.transmit((start, len), peer, tagged(tag), None, context, Flags::Default);
    sendv(parts: *const iovec, _: Pointer, n: usize, peer: u64, tag: u64, context: Pointer)
        => ep.transmit(single(parts, n)?, peer, tagged(tag), None, context, Flags::Default);
    sendmsg(message: *const MsgTagged, flags: u64) => {
        let (m, data) = (&*message, data_if_flagged((*message).data, flags));
        ep.transmit(single(m.msg_iov, m.iov_count)?, m.addr, tagged(m.tag), data, m.context, Flags::Given(flags))
    };
    inject(start: Pointer, len: usize, peer: u64, tag: u64)
        => ep.transmit((start, len), peer, tagged(tag), None, NONE, Flags::Inject);
    senddata(start: Pointer, len: usize, _: Pointer, data: u64, peer: u64, tag: u64, context: Pointer)
        => ep.transmit((start, len), peer, tagged(tag), Some(data), context, Flags::Default);
    injectdata(start: Pointer, len: usize, data: u64, peer: u64, tag: u64)
        => ep.transmit((start, len), peer, tagged(tag), Some(data), NONE, Flags::Inject);
}

table! { RMA_OPS: RmaOps, ep,
    read(start: Pointer, len: usize, _: Pointer, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.transmit((start, len), peer, Target::Read(at(offset, key)), None, context, Flags::Default);
    readv(parts: *const iovec, _: Pointer, n: usize, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.transmit(single(parts, n)?, peer, Target::Read(at(offset, key)), None, context, Flags::Default);
    readmsg(message: *const MsgRma, flags: u64)
        => ep.access(&*message, Target::Read, None, flags);
    write(start: Pointer, len: usize, _: Pointer, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.transmit((start, len), peer, Target::Write(at(offset, key)), None, context, Flags::Default);
    writev(parts: *const iovec, _: Pointer, n: usize, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.transmit(single(parts, n)?, peer, Target::Write(at(offset, key)), None, context, Flags::Default);
    writemsg(message: *const MsgRma, flags: u64)
        => ep.access(&*message, Target::Write, data_if_flagged((*message).data, flags), flags);
    inject(start: Pointer, len: usize, peer: u64, offset: u64, key: u64)
        => ep.transmit((start, len), peer, Target::Write(at(offset, key)), None, NONE, Flags::Inject);
    writedata(start: Pointer, len: usize, _: Pointer, data: u64, peer: u64, offset: u64, key: u64, context: Pointer)
        => ep.transmit((start, len), peer, Target::Write(at(offset, key)), Some(data), context, Flags::Default);
    injectdata(start: Pointer, len: usize, data: u64, peer: u64, offset: u64, key: u64)
        => ep.transmit((start, len), peer, Target::Write(at(offset, key)), Some(data), NONE, Flags::Inject);
}
