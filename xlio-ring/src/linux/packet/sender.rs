//! Batched transmission on an AF_PACKET socket, with the kernel's offloads.

use std::io;
use std::ops::Range;

use rustix::net::{AddressFamily, SocketType};
use zerocopy::IntoBytes;

use super::vnet;
use crate::linux::error::{Context, OpenError};
use crate::linux::sys::{self, Fd, errno, syscall};
use crate::{Buf, Pool, RingStats, TxError, TxFrame};

pub const MAX_TSO: usize = 0xffff;
pub const MAX_SPANS: usize = 32;

const MAX_FRAMES: usize = 64;
const MAX_HELD: usize = 256;
const STAGING: usize = 128 << 10;
/// Up to this length, copying a frame together is cheaper than a vector for the kernel to walk.
const INLINE: usize = 512;

struct Queued {
    staged: Range<usize>,
    held: Range<usize>,
}

pub struct Sender {
    socket: Fd,
    frames: Vec<Queued>,
    /// How many of `frames` the kernel has taken.
    done: usize,
    staging: Vec<u8>,
    held: Vec<Buf>,
    vectors: Vec<libc::iovec>,
    messages: Vec<libc::mmsghdr>,
}

// SAFETY: the pointers in `vectors` and `messages` are used only during the call that makes them.
unsafe impl Send for Sender {}

/// An AF_PACKET socket that speaks `virtio_net_hdr` and receives nothing yet.
pub fn socket() -> Result<Fd, OpenError> {
    let socket = Fd::socket(AddressFamily::PACKET, SocketType::RAW, None)
        .needing("CAP_NET_RAW", "open an AF_PACKET socket")?;
    (socket.set(libc::SOL_PACKET, libc::PACKET_VNET_HDR, &1)).to("turn offloads on")?;
    Ok(socket)
}

pub fn bind(socket: &Fd, ifindex: u32, protocol: u16) -> Result<(), OpenError> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: ifindex as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; _],
    };
    // SAFETY: the address is readable for its size.
    unsafe {
        syscall!(
            SYS_bind,
            socket.raw(),
            &raw const address,
            size_of_val(&address)
        )
    }
    .map(drop)
    .to("bind to the interface")
}

impl Sender {
    /// A socket for [`Self::new`]. It keeps the queueing discipline: the way round it drops frames
    /// that the device cannot segment, and hides the rest from `tcpdump`.
    pub fn open(ifindex: u32) -> Result<Fd, OpenError> {
        let socket = socket()?;
        (socket.set_buffer(libc::SO_SNDBUFFORCE, libc::SO_SNDBUF, 2 << 20))
            .to("size the send buffer")?;
        // Whoever is passed the socket could bind it again, to every protocol.
        let mut nothing = [libc::sock_filter {
            code: libc::BPF_RET as u16,
            jt: 0,
            jf: 0,
            k: 0,
        }];
        let program = libc::sock_fprog {
            len: 1,
            filter: nothing.as_mut_ptr(),
        };
        (socket.set(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program))
            .and_then(|()| socket.set(libc::SOL_SOCKET, libc::SO_LOCK_FILTER, &1))
            .to("lock the filter")?;
        bind(&socket, ifindex, 0)?;
        Ok(socket)
    }

    pub fn new(socket: Fd) -> Self {
        Self {
            socket,
            frames: Vec::with_capacity(MAX_FRAMES),
            done: 0,
            staging: Vec::with_capacity(STAGING),
            held: Vec::with_capacity(MAX_HELD),
            vectors: Vec::with_capacity(MAX_FRAMES + MAX_HELD),
            messages: Vec::with_capacity(MAX_FRAMES),
        }
    }

    pub fn socket(&self) -> &Fd {
        &self.socket
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Queues a checked frame of `len` bytes.
    #[inline]
    pub fn push(
        &mut self,
        frame: &TxFrame<'_>,
        len: usize,
        pool: &mut Pool,
    ) -> Result<(), TxError> {
        let (staged, held) = (self.staging.len(), self.held.len());
        if self.frames.len() == MAX_FRAMES
            || held + frame.payload.len() > MAX_HELD
            || staged + vnet::LEN + frame.head.len().max(INLINE) > STAGING
        {
            return Err(TxError::Full);
        }
        self.staging
            .extend_from_slice(vnet::Header::new(frame, len).as_bytes());
        if len <= INLINE && !frame.borrows(pool) {
            frame.gather(pool, &mut self.staging);
        } else {
            self.staging.extend_from_slice(frame.head);
            self.held
                .extend(frame.payload.iter().map(|&span| pool.retain(span)));
        }
        self.frames.push(Queued {
            staged: staged..self.staging.len(),
            held: held..self.held.len(),
        });
        Ok(())
    }

    /// Sends what is queued. Frames stay queued while the socket's buffer is full.
    pub fn flush(&mut self, pool: &mut Pool, stats: &mut RingStats) {
        while self.done < self.frames.len() {
            let sent = match &self.frames[self.done..] {
                [only] if only.held.is_empty() => self
                    .socket
                    .send(&self.staging[only.staged.clone()])
                    .map(|_| 1),
                _ => self.send_many(pool),
            };
            match sent {
                Ok(count) => {
                    self.done += count;
                    stats.tx_frames += count as u64;
                }
                Err(error) if errno(&error) == libc::EAGAIN => return,
                Err(_) => {
                    self.done += 1;
                    stats.tx_drops += 1;
                }
            }
        }
        self.done = 0;
        self.frames.clear();
        self.staging.clear();
        self.held.drain(..).for_each(|buf| pool.release(buf));
    }

    fn send_many(&mut self, pool: &Pool) -> io::Result<usize> {
        let vector = |bytes: &[u8]| libc::iovec {
            iov_base: bytes.as_ptr().cast_mut().cast(),
            iov_len: bytes.len(),
        };
        let frames = &self.frames[self.done..];
        self.vectors.clear();
        for frame in frames {
            self.vectors
                .push(vector(&self.staging[frame.staged.clone()]));
            let held = self.held[frame.held.clone()].iter();
            self.vectors
                .extend(held.map(|buf| vector(pool.bytes(buf.span()))));
        }
        self.messages.clear();
        let mut next = self.vectors.as_mut_ptr();
        for frame in frames {
            self.messages.push(sys::message(next, 1 + frame.held.len()));
            next = next.wrapping_add(1 + frame.held.len());
        }
        let (socket, messages) = (self.socket.raw(), self.messages.as_mut_ptr());
        // SAFETY: the messages name the vectors, which name bytes that are borrowed for this call.
        unsafe {
            syscall!(
                SYS_sendmmsg,
                socket,
                messages,
                frames.len(),
                libc::MSG_DONTWAIT
            )
        }
    }
}
