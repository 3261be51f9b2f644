//! Address vectors.

use std::ffi::{c_char, c_int, c_void};
use std::net::SocketAddr;

use xlio_fabric::{Address, AddressVector, Domain, Peer, Provider};
use xlio_fabric_abi::*;

use crate::info::resolve;
use crate::object::{
    Class, Errno, INVALID, Result, UNSUPPORTED, copy_out, count, status, text, unsupported,
};

pub struct Vector {
    pub peers: AddressVector,
    is_ipv6: bool,
    address_of: fn(SocketAddr) -> Address,
}

impl Class for Vector {
    type Header = Av;
    const CLASS: usize = FI_CLASS_AV;
}

static OPS: AvOps = AvOps {
    size: size_of::<AvOps>(),
    insert,
    insertsvc,
    insertsym: unsupported,
    remove,
    lookup,
    straddr,
    av_set: unsupported,
};

pub unsafe extern "C" fn open(
    domain: *mut Fid,
    attributes: *mut AvAttr,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let (domain, attributes) = (Domain::of(domain), attributes.as_mut().ok_or(INVALID)?);
        // Shared vectors, receive contexts and asynchronous insertion.
        if !attributes.name.is_null()
            || attributes.rx_ctx_bits != 0
            || attributes.flags & (FI_COMPLETION | FI_READ) != 0
        {
            return Err(UNSUPPORTED);
        }
        if attributes.kind == 0 {
            attributes.kind = FI_AV_TABLE;
        }
        let vector = Vector {
            peers: domain.address_vector()?,
            is_ipv6: domain.interface().node.contains(':'),
            address_of: match domain.interface().provider {
                Provider::Verbs => Address::verbs,
                _ => Address::tcp,
            },
        };
        vector.publish(context, out, |fid| Av { fid, ops: &OPS })
    })
}

impl Vector {
    /// Inserts each address, and reports as `fi_av_insert` does.
    ///
    /// # Safety
    /// `out` and, with `FI_SYNC_ERR`, `errors` are null or have room for an entry for each.
    unsafe fn insert(
        &self,
        addresses: impl Iterator<Item = Option<SocketAddr>>,
        out: *mut u64,
        flags: u64,
        errors: *mut c_void,
    ) -> Result<usize> {
        if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        let mut inserted = 0;
        for (index, address) in addresses.enumerate() {
            let address =
                address.filter(|address| !address.ip().is_unspecified() && address.port() != 0);
            let peer = address
                .map(|address| self.peers.insert(&(self.address_of)(address)))
                .transpose()?;
            inserted += usize::from(peer.is_some());
            // SAFETY: the caller's promise.
            unsafe {
                if !out.is_null() {
                    out.add(index)
                        .write(peer.map_or(FI_ADDR_NOTAVAIL, |peer| peer.0));
                }
                if flags & FI_SYNC_ERR != 0 && !errors.is_null() {
                    errors.cast::<c_int>().add(index).write(if peer.is_some() {
                        0
                    } else {
                        libc::EADDRNOTAVAIL
                    });
                }
            }
        }
        Ok(inserted)
    }
}

unsafe extern "C" fn insert(
    fid: *mut Fid,
    addresses: *mut c_void,
    number: usize,
    out: *mut u64,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller gives `number` addresses in the domain's format. One of the other
    // family is not read beyond that.
    count(|| unsafe {
        let vector = Vector::of(fid);
        let (family, size) = match vector.is_ipv6 {
            true => (libc::AF_INET6, size_of::<libc::sockaddr_in6>()),
            false => (libc::AF_INET, size_of::<libc::sockaddr_in>()),
        };
        let read = |at: *mut c_void| {
            (c_int::from(at.cast::<u16>().read_unaligned()) == family)
                .then(|| read_socket_address(at))?
        };
        vector.insert(
            (0..number).map(|index| read(addresses.byte_add(index * size))),
            out,
            flags,
            context,
        )
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    fid: *mut Fid,
    node: *const c_char,
    service: *const c_char,
    out: *mut u64,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    count(|| unsafe {
        let vector = Vector::of(fid);
        let found = resolve(text(node).ok_or(INVALID)?, text(service)).unwrap_or_default();
        let address = found
            .into_iter()
            .find(|address| address.is_ipv6() == vector.is_ipv6);
        vector.insert([address].into_iter(), out, flags, context)
    }) as c_int
}

unsafe extern "C" fn remove(fid: *mut Fid, peers: *mut u64, number: usize, flags: u64) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        if flags != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        Ok((0..number)
            .try_for_each(|index| Vector::of(fid).peers.remove(Peer(*peers.add(index))))?)
    })
}

unsafe extern "C" fn lookup(fid: *mut Fid, peer: u64, into: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let address = Vector::of(fid)
            .peers
            .lookup(Peer(peer))?
            .socket_address()
            .ok_or(INVALID)?;
        // This call truncates without an error.
        copy_out(&socket_address_bytes(address), into, len).or(Ok(()))
    })
}

unsafe extern "C" fn straddr(
    _: *mut Fid,
    address: *mut c_void,
    into: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the caller's promise.
    unsafe {
        let text = match read_socket_address(address) {
            Some(address @ SocketAddr::V4(_)) => format!("fi_sockaddr_in://{address}\0"),
            Some(address) => format!("fi_sockaddr_in6://{address}\0"),
            None => "(unknown address)\0".into(),
        };
        let room = *len;
        if copy_out(text.as_bytes(), into.cast(), len).is_err() && room != 0 && !into.is_null() {
            into.add(room - 1).write(0);
        }
    }
    into
}
