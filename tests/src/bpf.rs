//! BPF programs that stand for those of a host's owner. All of this needs real root.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Result, ensure};

const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;

/// A place where the kernel runs programs.
#[derive(Clone, Copy, Debug)]
pub enum Hook {
    /// On the interface with the target's index.
    TcxIngress,
    /// On the cgroup whose directory is the target.
    CgroupEgress,
    /// The same.
    SockOps,
    /// The same.
    Udp4Sendmsg,
    /// On the network namespace that is the target.
    SkLookup,
    /// On IPv4's input hook in the calling thread's network namespace. The target is 0.
    NetfilterInput,
}

/// Attaches a program that returns `verdict`, for as long as the result lives.
pub fn attach(hook: Hook, target: u32, verdict: i32) -> Result<OwnedFd> {
    // `enum bpf_prog_type` and `enum bpf_attach_type`.
    let (program_type, attach_type) = match hook {
        Hook::TcxIngress => (3, 46),
        Hook::CgroupEgress => (8, 1),
        Hook::SockOps => (13, 3),
        Hook::Udp4Sendmsg => (18, 14),
        Hook::SkLookup => (30, 36),
        Hook::NetfilterInput => (32, 45),
    };
    let bpf = |command: u32, attributes: &[u64]| {
        // SAFETY: the addresses below outlive the call, whose result is a new descriptor.
        unsafe {
            let len = size_of_val(attributes);
            let fd = libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), len);
            ensure!(fd >= 0, std::io::Error::last_os_error());
            Ok(OwnedFd::from_raw_fd(fd as i32))
        }
    };
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    // r0 = verdict; exit
    let code = [pair(0xb7, verdict as u32), 0x95];
    let mut load = [0; 9];
    load[..3].copy_from_slice(&[
        pair(program_type, 2),
        code.as_ptr() as u64,
        c"GPL".as_ptr() as u64,
    ]);
    load[8] = pair(0, attach_type);
    let program = bpf(PROG_LOAD, &load)?;
    let netfilter = match hook {
        Hook::NetfilterInput => pair(libc::NFPROTO_IPV4 as u32, libc::NF_INET_LOCAL_IN as u32),
        _ => 0,
    };
    let ends = pair(program.as_raw_fd() as u32, target);
    bpf(LINK_CREATE, &[ends, attach_type.into(), netfilter])
}
