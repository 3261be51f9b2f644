//! A libfabric endpoint with its queue and its message buffers: all the calls that move data.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::{io, mem, ptr};

use xlio_fabric_abi::system::{Entry, Object, check};
use xlio_fabric_abi::{self as abi, *};

use super::Ofi;
use crate::Buffer;
use crate::address::MAX_OFI_NAME;
use crate::provider::{Registration, Transfer};

/// The size of a message, which the common providers still send eagerly.
pub const MESSAGE: usize = 16 << 10;
const RECEIVES: usize = 64;
/// Sends and transfers share the other slots.
const SLOTS: usize = 320;

/// An operation's context is its slot, which begins with the room that `FI_CONTEXT2` asks for.
#[repr(C)]
struct Slot {
    context: [usize; 8],
    bytes: [u8; MESSAGE],
}

pub enum Event<'a> {
    Received(&'a [u8]),
    /// A send, or else a transfer, of the named link has ended.
    Ended {
        link: u64,
        is_send: bool,
        succeeded: bool,
    },
}

/// The fields are in the order in which they must be closed.
pub struct RdmEndpoint {
    endpoint: Object<abi::Ep>,
    queue: Object<abi::Cq>,
    vector: Object<abi::Av>,
    registration: Registration,
    slots: Box<[UnsafeCell<Slot>]>,
    /// For each slot in use, its link and the buffer of its transfer.
    users: Vec<Option<(u64, Option<Buffer>)>>,
    free: Vec<usize>,
    unposted: Vec<usize>,
    ofi: Ofi,
    pub name: Vec<u8>,
    has_text_names: bool,
    max_transfer: usize,
    descriptor: Option<RawFd>,
}

/// Whether an operation was taken. False means "not now".
fn posted(result: isize) -> io::Result<bool> {
    match result as c_int {
        again if again == -libc::EAGAIN => Ok(false),
        result => check(result).map(|_| true),
    }
}

impl RdmEndpoint {
    pub fn open(ofi: &Ofi, entry: Entry<'_>) -> io::Result<Self> {
        let (queue, descriptor) = ofi.open.completion_queue(2 * SLOTS, FI_CQ_FORMAT_MSG)?;
        let vector = ofi.open.address_vector(entry)?;
        // SAFETY: zeroes are valid slots. The order of the fields closes the endpoint first, and
        // the slots' registration before them.
        let (endpoint, slots, registration) = unsafe {
            let slots: Box<[UnsafeCell<Slot>]> = Box::new_zeroed_slice(SLOTS).assume_init();
            let (address, len) = (slots.as_ptr().expose_provenance(), size_of_val(&*slots));
            let registration = ofi.pin(address, len, FI_SEND | FI_RECV)?;
            (
                ofi.open.endpoint(entry, &vector, &queue)?,
                slots,
                registration,
            )
        };
        Ok(Self {
            name: endpoint.name()?,
            endpoint,
            queue,
            vector,
            registration,
            slots,
            users: vec![None; SLOTS],
            free: (RECEIVES..SLOTS).collect(),
            unposted: (0..RECEIVES).collect(),
            ofi: ofi.clone(),
            has_text_names: entry.has_text_addresses(),
            max_transfer: entry.attributes().2.max_msg_size,
            descriptor,
        })
    }

    pub fn insert(&mut self, name: &[u8]) -> io::Result<u64> {
        if name.len() > MAX_OFI_NAME || (!self.has_text_names && name.len() != self.name.len()) {
            return Err(io::Error::other(
                "the address is of another libfabric provider or family",
            ));
        }
        self.vector.insert(name)
    }

    pub fn remove(&mut self, mut peer: u64) {
        // SAFETY: this is `fi_av_remove` of one address.
        unsafe { ((*self.vector.ops).remove)(self.vector.fid(), &mut peer, 1, 0) };
    }

    /// A slot's context, bytes and descriptor.
    fn slot(&self, index: usize) -> (*mut c_void, *mut c_void, *mut c_void) {
        let slot: *mut c_void = self.slots[index].get().cast();
        (
            slot,
            slot.wrapping_byte_add(mem::offset_of!(Slot, bytes)),
            ptr::with_exposed_provenance_mut(self.registration.local as usize),
        )
    }

    /// Sends the message that `fill` writes, and whose length it returns. False means "not now".
    pub fn send(
        &mut self,
        peer: u64,
        link: u64,
        fill: impl FnOnce(&mut [u8; MESSAGE]) -> usize,
    ) -> io::Result<bool> {
        let Some(&index) = self.free.last() else {
            return Ok(false);
        };
        let len = fill(&mut self.slots[index].get_mut().bytes).min(MESSAGE);
        let (context, bytes, descriptor) = self.slot(index);
        // SAFETY: this is `fi_send`, and the slot is left alone until its completion.
        let taken = posted(unsafe {
            ((*self.endpoint.msg).send)(self.endpoint.fid(), bytes, len, descriptor, peer, context)
        })?;
        if taken {
            self.free.pop();
            self.users[index] = Some((link, None));
        }
        Ok(taken)
    }

    pub fn can_transfer(&self, len: usize) -> bool {
        (1..=self.max_transfer).contains(&len)
    }

    /// Starts a read or a write. False means "not now".
    pub fn transfer(
        &mut self,
        peer: u64,
        link: u64,
        transfer: &Transfer<'_>,
        local: &Registration,
    ) -> io::Result<bool> {
        let Some(&index) = self.free.last() else {
            return Ok(false);
        };
        let len = transfer.local.len();
        let mut descriptor: *mut c_void = ptr::with_exposed_provenance_mut(local.local as usize);
        let here = libc::iovec {
            iov_base: transfer.local.start().cast(),
            iov_len: len,
        };
        let there = RmaIov {
            addr: transfer.window.address + transfer.offset,
            len,
            key: transfer.window.token,
        };
        let message = MsgRma {
            msg_iov: &here,
            desc: (&raw mut descriptor).cast(),
            iov_count: 1,
            addr: peer,
            rma_iov: &there,
            rma_iov_count: 1,
            context: self.slot(index).0,
            data: 0,
        };
        // SAFETY: these are `fi_writemsg` and `fi_readmsg`, and the buffer is held until the
        // completion or the endpoint's end.
        let taken = posted(unsafe {
            match transfer.write {
                true => ((*self.endpoint.rma).writemsg)(
                    self.endpoint.fid(),
                    &message,
                    FI_COMPLETION | FI_DELIVERY_COMPLETE,
                ),
                false => {
                    ((*self.endpoint.rma).readmsg)(self.endpoint.fid(), &message, FI_COMPLETION)
                }
            }
        })?;
        if taken {
            self.free.pop();
            self.users[index] = Some((link, Some(transfer.local.clone())));
        }
        Ok(taken)
    }

    /// Drives libfabric, and reports what has completed.
    pub fn poll(&mut self, mut report: impl FnMut(Event<'_>)) {
        for _ in 0..SLOTS {
            while let Some(&index) = self.unposted.last() {
                let (context, bytes, descriptor) = self.slot(index);
                // SAFETY: this is `fi_recv`, and the slot is left alone until its completion.
                if unsafe {
                    ((*self.endpoint.msg).recv)(
                        self.endpoint.fid(),
                        bytes,
                        MESSAGE,
                        descriptor,
                        FI_ADDR_UNSPEC,
                        context,
                    )
                } != 0
                {
                    break;
                }
                self.unposted.pop();
            }
            let Some(done) = self.queue.read() else {
                return;
            };
            let (
                CqEntry {
                    op_context, len, ..
                },
                succeeded,
            ) = (done.entry, done.err == 0);
            let index = op_context.wrapping_sub(self.slots.as_ptr().addr()) / size_of::<Slot>();
            if index < RECEIVES {
                if succeeded {
                    report(Event::Received(
                        &self.slots[index].get_mut().bytes[..len.min(MESSAGE)],
                    ));
                }
                self.unposted.push(index);
            } else if let Some((link, buffer)) = self.users.get_mut(index).and_then(Option::take) {
                self.free.push(index);
                report(Event::Ended {
                    link,
                    is_send: buffer.is_none(),
                    succeeded,
                });
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.free.len() == SLOTS - RECEIVES
    }

    /// `None` if the provider cannot wake us; else its descriptor, unless there is work already.
    pub fn try_wait(&mut self) -> Option<Option<RawFd>> {
        let (descriptor, fabric) = (self.descriptor?, &self.ofi.open.fabric);
        // SAFETY: this is `fi_trywait` on one queue.
        Some(
            (unsafe { ((*fabric.ops).trywait)(fabric.fid(), &mut self.queue.fid(), 1) } == 0)
                .then_some(descriptor),
        )
    }
}
