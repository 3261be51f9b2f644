//! Opening, passing on, forking, failing and dying.

use std::collections::BTreeSet;
use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::RawFd;

use xlio_ring::{AnyRing, Backend, OpenError, Ring, RingOptions, XdpAttachment};

use crate::kernel_peer::{is_readable, set_option};
use crate::link::{FAR, IFINDEX, NEAR, ip};
use crate::support::*;
use crate::{Kind, Rig};

/// Steers a flow, and has a frame of it cross the link each way.
fn exchange(rig: &Rig, ring: &mut AnyRing, steer: bool) {
    let (local, remote) = (at(NEAR, false, 7), at(FAR, false, 8));
    if steer {
        ring.steer(&udp_flow(local, None)).unwrap();
    }
    let peer = rig.link.far(|| kernel_socket(remote));
    peer.send_to(b"ping", local).unwrap();
    expect_payloads(ring, &[b"ping"]);
    send(ring, &udp(local, remote, b"pong"));
    assert_eq!(read(&peer), b"pong");
}

pub fn errors_name_their_cause(rig: Rig) {
    let refusal = |ifindex, lacking: &[u32]| {
        let error = without(lacking, || AnyRing::open(&rig.options(ifindex))).unwrap_err();
        assert!(!error.to_string().contains('\n'));
        error
    };
    assert!(matches!(
        refusal(999, &[]),
        OpenError::UnknownInterface(999)
    ));
    assert!(matches!(refusal(0, &[]), OpenError::UnknownInterface(0)));
    assert!(
        refusal(IFINDEX[0], &[NET_RAW])
            .to_string()
            .contains("CAP_NET_RAW")
    );
    if rig.is_xdp() {
        assert!(
            refusal(IFINDEX[0], &[BPF, SYS_ADMIN])
                .to_string()
                .contains("CAP_BPF")
        );
        assert!(
            refusal(IFINDEX[0], &[NET_ADMIN, SYS_ADMIN])
                .to_string()
                .contains("CAP_NET_ADMIN")
        );
        assert!(matches!(refusal(1, &[]), OpenError::Unsupported(_)));
        ip("tuntap add mode tun name tunnel");
        assert!(matches!(
            refusal(index_of(c"tunnel"), &[]),
            OpenError::NotEthernet
        ));
    }
}

fn index_of(name: &std::ffi::CStr) -> u32 {
    // SAFETY: the name is a C string.
    unsafe { libc::if_nametoindex(name.as_ptr()) }
}

fn flags(fd: RawFd) -> i32 {
    // SAFETY: no pointers.
    unsafe { libc::fcntl(fd, libc::F_GETFD) }
}

pub fn descriptors_are_listed_high_and_close_on_exec(rig: Rig) {
    let open = || {
        (0..1000)
            .filter(|&fd| flags(fd) >= 0)
            .collect::<BTreeSet<_>>()
    };
    let before = open();
    let mut options = rig.options(IFINDEX[0]);
    options.min_fd = 700;
    let ring = rig.open(&options);
    assert_eq!(&open() - &before, ring.descriptors().into_iter().collect());
    assert!(
        ring.descriptors()
            .iter()
            .all(|&fd| fd >= 700 && flags(fd) == libc::FD_CLOEXEC)
    );
    drop(ring);
    assert_eq!(open(), before);

    options.min_fd = RawFd::MAX;
    exchange(&rig, &mut rig.open(&options), true);
}

/// Runs `action` in a child, which exits with 0 if it returns true.
fn fork(action: impl FnOnce() -> bool) -> i32 {
    // SAFETY: the only other thread waits for this one, and holds no lock.
    unsafe {
        match libc::fork() {
            0 => {
                let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(action));
                libc::_exit(i32::from(!result.unwrap_or(false)))
            }
            child => child,
        }
    }
}

fn wait(child: i32) -> i32 {
    let mut status = 0;
    // SAFETY: the status is writable.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status
}

pub fn a_child_cannot_disturb_it(rig: Rig) {
    let mut ring = rig.near();
    exchange(&rig, &mut ring, true);
    let buf = ring.pool_mut().alloc(1).unwrap();
    let page = ring.pool().bytes(buf.span()).as_ptr() as usize & !0xfff;
    let child = fork(|| {
        // SAFETY: the child never uses the ring, and `msync` only looks the address up.
        unsafe {
            libc::msync(page as *mut _, 1, libc::MS_ASYNC) == -1
                && ring
                    .descriptors()
                    .into_iter()
                    .all(|fd| libc::close(fd) == 0)
                && fs::read_to_string("/proc/self/maps")
                    .is_ok_and(|maps| !maps.contains("socket:") && !maps.contains("uverbs"))
        }
    });
    assert_eq!(wait(child), 0);
    exchange(&rig, &mut ring, false);
}

pub fn a_lost_interface_is_a_failure(rig: Rig) {
    let mut ring = rig.near();
    assert!(ring.failure().is_none());
    ip("link set near down");
    assert_eq!(ring.failure().unwrap().kind(), ErrorKind::NetworkDown);
    ip("link set near up\nneigh replace 198.18.0.2 lladdr 02:00:00:00:00:02 dev near");
    rig.link
        .far(|| ip("neigh replace 198.18.0.1 lladdr 02:00:00:00:00:01 dev far"));
    assert!(ring.failure().is_none());
    assert!(!is_readable(ring.arm().unwrap(), 0));
    crate::link::settle("near");
    rig.link.far(|| crate::link::settle("far"));
    exchange(&rig, &mut ring, true);

    ip("link delete near\nlink add near index 10 address 02:00:00:00:00:01 up type veth");
    if let Some(adapters) = &rig.link.adapters {
        // An adapter's interface goes only with the adapter, which the kernel reports so.
        adapters.inject(0, |faults| faults.fatal = true);
        until(|| ring.failure().is_some());
    }
    for _ in 0..2 {
        assert!(ring.failure().is_some());
    }
    send(&mut ring, &[0; 60]);
    assert!(poll(&mut ring).is_empty());
}

pub fn split_needs_no_privilege(rig: Rig) {
    let options = rig.options(IFINDEX[0]);
    let split = || rig.privileged(|| AnyRing::open_split(&options)).unwrap();
    let assemble = |parts| {
        without(&Vec::from_iter(0..=40), || {
            // SAFETY: each set of parts is used once. Those that are cut short are refused unmapped.
            unsafe { AnyRing::from_parts(parts, &RingOptions::new(0)) }
        })
    };
    let (parts, mut steering) = split();
    let is_locked = |fd| !set_option(fd, libc::SOL_SOCKET, libc::SO_LOCK_FILTER, &0);
    let locked = is_locked(&parts.descriptors[0]);
    assert!(is_locked(parts.descriptors.last().unwrap()), "the sender");
    let backend = options.backend.filter(|&backend| backend == Backend::Xdp);
    assert!(backend.is_some() || locked == (rig.kind != Kind::Classic));

    let mut ring = assemble(parts).unwrap();
    assert_eq!(ring.backend(), backend.unwrap_or(Backend::Packet));
    let flow = udp_flow(at(NEAR, false, 7), None);
    assert_eq!(
        ring.steer(&flow).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    steering.steer(&flow).unwrap();
    exchange(&rig, &mut ring, false);

    drop(steering);
    let own = kernel_socket(flow.local);
    rig.link
        .far(|| kernel_socket(at(FAR, false, 8)))
        .send_to(b"back", flow.local)
        .unwrap();
    assert_eq!(read(&own), b"back");
    assert!(poll(&mut ring).is_empty());

    drop(ring);
    let (mut short, _) = split();
    short.descriptors.pop();
    assert!(matches!(assemble(short), Err(OpenError::InvalidParts)));
    let (mut garbled, _) = split();
    garbled.description[0] ^= 1;
    assert!(matches!(assemble(garbled), Err(OpenError::InvalidParts)));
}

pub fn xdp_has_one_holder(rig: Rig) {
    let open = || AnyRing::open(&rig.options(IFINDEX[0]));
    for keeps_lock in [true, false] {
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let child = fork(|| {
            let mut ring = rig.near();
            ring.steer(&udp_flow(at(NEAR, false, 7), None)).unwrap();
            if !keeps_lock {
                // Without the lock, it looks like any other program that uses AF_XDP.
                let file = |fd| std::fs::read_link(format!("/proc/thread-self/fd/{fd}")).unwrap();
                let lock = file(*ring.descriptors().last().unwrap());
                for fd in ring
                    .descriptors()
                    .into_iter()
                    .filter(|&fd| file(fd) == lock)
                {
                    // SAFETY: the ring is never used again.
                    unsafe { libc::close(fd) };
                }
            }
            writer.write_all(b"!").unwrap();
            std::thread::sleep(TIME_LIMIT);
            std::mem::forget(ring);
            false
        });
        drop(writer);
        reader.read_exact(&mut [0]).unwrap();
        let refusal = open();
        // SAFETY: it is our child.
        unsafe { libc::kill(child, libc::SIGKILL) };
        wait(child);
        match refusal {
            Err(OpenError::Held) if keeps_lock => {}
            Err(OpenError::Busy) if !keeps_lock => {}
            other => panic!("{other:?}"),
        }

        let own = kernel_socket(at(NEAR, false, 7));
        rig.link
            .far(|| kernel_socket(at(FAR, false, 8)))
            .send_to(b"detached", at(NEAR, false, 7))
            .unwrap();
        assert_eq!(read(&own), b"detached");
        exchange(&rig, &mut open().unwrap(), true);
    }
}

/// The driver ignores the wake-up for a frame that is queued while the link is down.
pub fn xdp_repeats_a_missed_wake_up(rig: Rig) {
    let mut ring = rig.near();
    let (local, remote) = (at(NEAR, false, 7), at(FAR, false, 8));
    let peer = rig.link.far(|| kernel_socket(remote));
    ip("link set near down");
    send(&mut ring, &udp(local, remote, b"late"));
    ip("link set near up");
    crate::link::settle("near");
    rig.link.far(|| crate::link::settle("far"));

    ring.flush();
    assert!(poll(&mut ring).is_empty());
    peer.set_nonblocking(true).unwrap();
    assert_eq!(
        peer.recv(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    peer.set_nonblocking(false).unwrap();
    assert!(ring.failure().is_none());
    assert_eq!(read(&peer), b"late");
}

pub fn only_an_xdp_link_is_taken_over(_: Rig) {
    let other = fs::File::open("/dev/null").unwrap();
    let taken = XdpAttachment::from_link(other.into(), IFINDEX[0]);
    assert!(matches!(taken, Err(OpenError::InvalidParts)));
}
