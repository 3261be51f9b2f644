//! Admission by itself, in cases that the end-to-end tests cannot share a process or a moment with.

use std::net::UdpSocket;
use std::os::fd::AsFd;

use anyhow::{Result, ensure};
use xlio_host::policy::{Admission, Carrier, Cause, Direction, Refusal, Request};
use xlio_host::{RouteKey, Routes, Shadow};
use xlio_socket::Transport;
use xlio_tests::bpf::{Hook, attach};
use xlio_tests::{Family, Network, require_root};

/// The verdict on a UDP flow between the two hosts. Call it on the server's.
fn admit(
    net: &Network,
    direction: Direction,
    prepare: impl Fn(Shadow<'_>) -> std::io::Result<()>,
) -> Result<Result<(), Refusal>> {
    let socket = UdpSocket::bind(net.server.address(Family::V4, 0))?;
    let (shadow, peer) = (Shadow(socket.as_fd()), net.client.address(Family::V4, 9));
    prepare(shadow)?;
    let key = RouteKey::new(Transport::Udp, socket.local_addr()?, peer);
    let interface = Routes::open()?.link("veth0")?.index;
    let request = Request::new(shadow, key, interface, direction, Carrier::Ring);
    Ok(Admission::open()?.admit(1, &request))
}

/// Without nfnetlink_hook such a program keeps flows of every namespace on the kernel, so the
/// other tests here are about outbound flows.
#[test]
fn a_netfilter_program_keeps_the_flows_that_pass_its_hook() -> Result<()> {
    if !require_root("BPF") {
        return Ok(());
    }
    let net = &Network::new()?;
    net.server.enter(|| {
        let verdict = |direction| admit(net, direction, |_| Ok(()));
        verdict(Direction::Inbound)??;
        let _link = attach(Hook::NetfilterInput, 0, libc::NF_ACCEPT)?;
        let refusal = verdict(Direction::Inbound)?.unwrap_err();
        assert!(refusal.detail.contains("on a netfilter hook"), "{refusal}");
        Ok(verdict(Direction::Outbound)??)
    })
}

/// NetLabel puts its label in the same place.
#[test]
fn a_socket_with_ip_options_stays() -> Result<()> {
    let net = &Network::new()?;
    let label =
        |shadow: Shadow<'_>| shadow.set(libc::IPPROTO_IP, libc::IP_OPTIONS, &[libc::IPOPT_NOP; 4]);
    let verdict = net
        .server
        .enter(|| admit(net, Direction::Outbound, label))?;
    assert_eq!(verdict.unwrap_err().cause, Cause::Label);
    Ok(())
}

/// Has the calling thread's `socket` fail for one protocol number.
fn refuse_protocol(protocol: i32, errno: i32) -> Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jf| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    // `struct seccomp_data` has the call's number at 0, and its third argument at 32.
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_socket as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, 32, 0),
        step(BPF_JMP | BPF_JEQ, protocol as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: the kernel copies the program.
    let status = unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER,
            &raw const program,
        )
    };
    ensure!(status == 0, std::io::Error::last_os_error());
    Ok(())
}

#[test]
fn a_module_that_is_missing_has_no_rules_but_one_that_is_refused_may() -> Result<()> {
    let net = &Network::new()?;
    let verdict = |protocol, errno| {
        net.server.enter(|| {
            refuse_protocol(protocol, errno)?;
            admit(net, Direction::Outbound, |_| Ok(()))
        })
    };
    for protocol in [libc::NETLINK_NETFILTER, libc::NETLINK_XFRM] {
        assert_eq!(
            verdict(protocol, libc::EACCES)?.unwrap_err().cause,
            Cause::Unreadable
        );
    }
    verdict(libc::NETLINK_NETFILTER, libc::EPROTONOSUPPORT)??;
    // With PF_KEY there may be IPsec policies all the same.
    assert_eq!(
        verdict(libc::NETLINK_XFRM, libc::EPROTONOSUPPORT)?.is_err(),
        std::fs::exists("/proc/net/pfkey")?
    );
    Ok(())
}
