//! Buffers that are lent in either direction.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use xlio_ring::{Buf, Pool, Span};

use crate::SocketId;
use crate::home::{Home, Note};

/// Received bytes, where the ring put them. Dropping it, on any thread, gives the memory back.
///
/// It may outlive its socket and its group, but its bytes cannot outlive it:
///
/// ```compile_fail,E0505
/// fn late(data: xlio_ultra::RecvBuf) -> u8 {
///     let bytes = &data[..];
///     drop(data);
///     bytes[0]
/// }
/// ```
pub struct RecvBuf {
    bytes: NonNull<[u8]>,
    /// `None` only while it drops.
    buf: Option<Buf>,
    port: usize,
    socket: SocketId,
    home: Arc<Home>,
}

// SAFETY: the bytes do not change while the block is held, and `home` keeps them mapped.
unsafe impl Send for RecvBuf {}
// SAFETY: as above.
unsafe impl Sync for RecvBuf {}

impl RecvBuf {
    /// `pool` is that of the group's port `port`, whose memory `home` holds when the group is dropped.
    #[inline]
    pub(crate) fn new(
        pool: &Pool,
        buf: Buf,
        port: usize,
        socket: SocketId,
        home: &Arc<Home>,
    ) -> Self {
        Self {
            bytes: pool.bytes(buf.span()).into(),
            buf: Some(buf),
            port,
            socket,
            home: home.clone(),
        }
    }

    /// Its name in the pool of this group's port, if that is where it lies.
    #[inline]
    pub(crate) fn span_in(&self, home: &Arc<Home>, port: usize) -> Option<Span> {
        let here = Arc::ptr_eq(home, &self.home) && port == self.port;
        self.buf.as_ref().filter(|_| here).map(Buf::span)
    }
}

impl Deref for RecvBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: as for `Send`.
        unsafe { self.bytes.as_ref() }
    }
}

impl Drop for RecvBuf {
    #[inline]
    fn drop(&mut self) {
        if let Some(buf) = self.buf.take() {
            let (port, socket) = (self.port, self.socket);
            self.home.post(Note::Released { port, socket, buf });
        }
    }
}

impl std::fmt::Debug for RecvBuf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RecvBuf").field(&self.bytes).finish()
    }
}

/// One allocation, which an adapter registers as a whole.
pub(crate) struct Region(pub(crate) NonNull<[u8]>);

// SAFETY: it only frees the memory. The `SendBuf`s cut from it do not overlap.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and no `SendBuf` is left.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// The caller's memory, to send from without a copy.
///
/// It is registered with an adapter at its first send there, so make a large one,
/// [split](Self::split_off) it and use the parts again and again. [Sending](crate::Group::send)
/// takes it away until the peer has it, so it cannot be changed or freed too early:
///
/// ```compile_fail,E0382
/// # use xlio_ultra::*;
/// fn early(group: &mut Group, socket: SocketId, mut data: SendBuf) {
///     let _ = group.send(socket, data, ..);
///     data[0] = 1;
/// }
/// ```
pub struct SendBuf {
    bytes: NonNull<[u8]>,
    pub(crate) region: Arc<Region>,
}

// SAFETY: it owns its bytes as a box would.
unsafe impl Send for SendBuf {}
// SAFETY: as above.
unsafe impl Sync for SendBuf {}

impl SendBuf {
    /// Keeps the bytes before `at`, and returns the rest.
    ///
    /// # Panics
    /// If `at` is beyond the end.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        let (kept, rest) = self.split_at_mut(at);
        let (kept, rest) = (kept.into(), rest.into());
        self.bytes = kept;
        Self {
            bytes: rest,
            region: self.region.clone(),
        }
    }
}

impl From<Vec<u8>> for SendBuf {
    fn from(memory: Vec<u8>) -> Self {
        let bytes = NonNull::from(Box::leak(memory.into_boxed_slice()));
        Self {
            bytes,
            region: Arc::new(Region(bytes)),
        }
    }
}

impl Deref for SendBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are ours alone, and the region keeps them allocated.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for SendBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.bytes.as_mut() }
    }
}

impl std::fmt::Debug for SendBuf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SendBuf").field(&self.bytes).finish()
    }
}
