//! What a socket's ring says of itself and of its memory.

use std::ptr::NonNull;

use xlio_ring::{AnyRing, Backend, Ring};

use crate::entry::{self, State};
use crate::{Errno, Error, Group, SocketId};

impl Group {
    fn port_of(&mut self, socket: SocketId) -> Result<usize, Error> {
        Ok(match &entry::find(&mut self.sockets, socket)?.state {
            State::Connected(connection) => connection.port,
            State::OnKernel(on_kernel) => on_kernel.port,
            State::Resolving { admitted, .. } => {
                let key = admitted.request().key;
                self.route(&key)?.0
            }
            _ => return Err(Errno::NOTCONN.into()),
        })
    }

    fn ring_of(&mut self, socket: SocketId) -> Result<&mut AnyRing, Error> {
        let port = self.port_of(socket)?;
        Ok(self.ports[port].engine.ring_mut())
    }

    /// Whether the ring of a socket that is connecting or connected copies its data, as all but `mlx5` do.
    pub fn ring_copies(&mut self, socket: SocketId) -> Result<bool, Error> {
        let port = self.port_of(socket)?;
        Ok(self.ports[port].copies())
    }

    /// The back end that carries a socket that is connecting or connected.
    ///
    /// One that is on the kernel gives `ENODEV`, with the [reason](Self::kernel_reason).
    pub fn backend(&mut self, socket: SocketId) -> Result<Backend, Error> {
        if let Some(reason) = self.kernel_reason(socket)? {
            return Err(Error::because(Errno::NODEV, reason.to_string()));
        }
        Ok(self.ring_of(socket)?.backend())
    }

    /// Whether [`send_raw`](Self::send_raw) looks at the key, as it does on an adapter.
    pub fn needs_keys(&mut self, socket: SocketId) -> Result<bool, Error> {
        Ok(self.ring_of(socket)?.backend() == Backend::Mlx5)
    }

    /// The `struct ibv_pd` of a socket that is connecting or connected, if its ring has one. An adapter
    /// has the same one in every group, for the life of the process.
    pub fn protection_domain(
        &mut self,
        socket: SocketId,
    ) -> Result<Option<NonNull<std::ffi::c_void>>, Error> {
        Ok(self.ring_of(socket)?.protection_domain())
    }

    /// The key that [`send_raw`](Self::send_raw) needs for `memory`, on every socket of this
    /// one's interface: in any group, or on a bond of several adapters in this one.
    /// [`SendBuf`](crate::SendBuf) needs none.
    ///
    /// # Safety
    /// `memory` is mapped and readable.
    pub unsafe fn register(
        &mut self,
        socket: SocketId,
        memory: NonNull<[u8]>,
    ) -> Result<u32, Error> {
        // SAFETY: passed on to the caller.
        Ok(unsafe { self.ring_of(socket)?.register(memory) }?)
    }

    /// Undoes [`register`](Self::register), as dropping the group does.
    ///
    /// # Safety
    /// No send with this key is under way or follows.
    pub unsafe fn deregister(&mut self, socket: SocketId, key: u32) -> Result<(), Error> {
        self.ring_of(socket)?.deregister(key);
        Ok(())
    }

    /// Memory that received data can lie in and that no earlier call has reported.
    ///
    /// It stays mapped until the group and all of its [`RecvBuf`](crate::RecvBuf)s are dropped.
    #[inline]
    pub fn next_region(&mut self) -> Option<*const [u8]> {
        self.ports.iter_mut().find_map(|port| {
            let mut regions = port.engine.ring().pool().regions();
            if regions.len() == port.announced {
                return None;
            }
            port.announced += 1;
            regions.nth(port.announced - 1).map(<*mut [u8]>::cast_const)
        })
    }
}
