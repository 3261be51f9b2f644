//! What another program could be holding on an interface. Both act on the caller's namespace.

use std::io::{Error, Result};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, XdpUmemReg, XdpUmemRegFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, netdevice, socket_with, sockopt};

fn index(interface: &str) -> Result<u32> {
    Ok(netdevice::name_to_index(
        std::net::UdpSocket::bind("127.0.0.1:0")?,
        interface,
    )?)
}

fn bpf(command: i32, attributes: &[u64]) -> Result<OwnedFd> {
    // SAFETY: the kernel reads `attributes` and the live buffers that it points to.
    match unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            size_of_val(attributes),
        )
    } {
        -1 => Err(Error::last_os_error()),
        // SAFETY: both commands return a new descriptor.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
    }
}

/// Attaches a program that passes every frame, until the descriptor closes.
pub fn hold_xdp_hook(interface: &str) -> Result<OwnedFd> {
    const PROG_LOAD: i32 = 5;
    const LINK_CREATE: i32 = 28;
    const PROG_TYPE_XDP: u64 = 6;
    const ATTACH_XDP: u64 = 37;
    const SKB_MODE: u64 = 2;
    let pair = |first: u64, second: u64| first | second << 32;
    // r0 = XDP_PASS; exit
    let code = [pair(0xb7, 2), 0x95];
    let program = bpf(
        PROG_LOAD,
        &[
            pair(PROG_TYPE_XDP, 2),
            code.as_ptr() as u64,
            c"MIT".as_ptr() as u64,
        ],
    )?;
    bpf(
        LINK_CREATE,
        &[
            pair(program.as_raw_fd() as u64, index(interface)?.into()),
            pair(ATTACH_XDP, SKB_MODE),
        ],
    )
}

/// Binds an `AF_XDP` socket to a queue, until the descriptor closes.
pub fn hold_queue(interface: &str, queue: u32) -> Result<OwnedFd> {
    const LENGTH: usize = 16 << 12;
    let socket = socket_with(
        AddressFamily::XDP,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    // SAFETY: a new mapping, which is never unmapped, replaces nothing.
    let memory = unsafe {
        mmap_anonymous(
            std::ptr::null_mut(),
            LENGTH,
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::SHARED,
        )
    }?;
    let umem = XdpUmemReg {
        addr: memory as u64,
        len: LENGTH as u64,
        chunk_size: 4096,
        headroom: 0,
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    sockopt::set_xdp_umem_reg(&socket, umem)?;
    sockopt::set_xdp_umem_fill_ring_size(&socket, 16)?;
    sockopt::set_xdp_umem_completion_ring_size(&socket, 16)?;
    sockopt::set_xdp_rx_ring_size(&socket, 16)?;
    bind(
        &socket,
        &SocketAddrXdp::new(SocketAddrXdpFlags::XDP_COPY, index(interface)?, queue),
    )?;
    Ok(socket)
}
