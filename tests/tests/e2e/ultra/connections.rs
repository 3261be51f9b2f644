//! Handshakes, endings, moves and sleep.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::{Ipv6Addr, Shutdown, SocketAddr};

use xlio_socket::Errno;
use xlio_socket::ultra::SendBuf;

use super::*;

#[test]
fn connections_open_and_close_without_the_kernel() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let listener = group.listen_on(SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)))?;
        for (family, incoming) in Family::ALL
            .into_iter()
            .flat_map(|family| [(family, false), (family, true)])
        {
            let (socket, mut peer) = match incoming {
                true => rig.accept(group, family)?,
                false => rig.connect(group, family)?,
            };
            let plain = |address: SocketAddr| (address.ip().to_canonical(), address.port());
            assert_eq!(plain(group.peer_addr(socket)?), plain(peer.local_addr()?));
            assert_eq!(plain(group.local_addr(socket)?), plain(peer.peer_addr()?));
            group.set_token(socket, 7)?;
            converse(group, socket, &mut peer)?;

            peer.shutdown(Shutdown::Write)?;
            let event = next(group)?;
            assert!(matches!((event.token, event.kind), (7, EventKind::Closed)));
            group.send_inline(socket, &[IoSlice::new(b"last")])?;
            group.close(socket)?;
            assert!(matches!(next(group)?.kind, EventKind::Terminated));
            let mut rest = Vec::new();
            peer.read_to_end(&mut rest)?;
            assert_eq!(rest, b"last");
            assert_eq!(group.close(socket).unwrap_err().errno(), Errno::BADF);
        }
        let taken = rig
            .group()?
            .listen_on(rig.net.server.address(Family::V4, PORT));
        assert_eq!(taken.unwrap_err().errno(), Errno::ADDRINUSE);
        group.close(listener)?;
        assert!(matches!(next(group)?.kind, EventKind::Terminated));
        rig.kernel_was_silent()
    })
}

#[test]
fn failures_are_reported_once_and_buffers_come_back() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let refused = group.connect_to(rig.net.client.address(Family::V4, 1))?;
        let early = group.send_inline(refused, &[IoSlice::new(b"x")]);
        assert_eq!(early.unwrap_err().errno(), Errno::AGAIN);
        assert!(matches!(
            next(group)?.kind,
            EventKind::Failed(Errno::CONNREFUSED)
        ));
        let elsewhere = group.connect_to("127.0.0.1:1".parse()?).unwrap_err();
        assert_eq!(elsewhere.errno(), Errno::NODEV);
        assert!(elsewhere.to_string().contains("interface"), "{elsewhere}");

        let (socket, peer) = rig.connect(group, Family::V6)?;
        group.send(socket, vec![0; 32 << 20].into(), ..).unwrap();
        group.flush(socket);
        peer.peek(&mut [0])?;
        drop(peer);
        assert!(matches!(
            next(group)?.kind,
            EventKind::Failed(Errno::CONNRESET)
        ));
        assert!(matches!(next(group)?.kind, EventKind::Sent(_)));
        let late = group.send(socket, vec![1].into(), ..).unwrap_err();
        assert_eq!(
            (late.error.errno(), &*late.value),
            (Errno::CONNRESET, &[1][..])
        );
        stays_quiet(group, Duration::from_millis(20))?;

        let (_, mut peer) = rig.connect(group, Family::V4)?;
        *group = rig.group()?;
        assert_eq!(
            peer.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        Ok(())
    })
}

#[test]
fn an_absent_host_is_unreachable() -> Result<()> {
    let net = &Network::new()?;
    net.server.enter(|| {
        let group = &mut Rig {
            net,
            ring: Ring::Packet,
        }
        .group()?;
        group.connect_to("198.18.0.77:1".parse()?)?;
        assert!(matches!(
            next(group)?.kind,
            EventKind::Failed(Errno::HOSTUNREACH)
        ));
        Ok(())
    })
}

#[test]
fn a_connection_outlives_its_listener() -> Result<()> {
    on_every_ring(|rig| {
        let (group, address) = (&mut rig.group()?, rig.net.server.address(Family::V4, PORT));
        let listener = group.listen_on(address)?;
        let (socket, mut peer) = rig.accept(group, Family::V4)?;
        group.close(listener)?;
        assert!(matches!(next(group)?.kind, EventKind::Terminated));
        converse(group, socket, &mut peer)?;
        rig.kernel_was_silent()?;
        let again = rig.net.client.enter(|| TcpStream::connect(address));
        assert_eq!(again.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        group.listen_on(address)?;
        let (second, mut other) = rig.accept(group, Family::V4)?;
        converse(group, second, &mut other)?;
        converse(group, socket, &mut peer)
    })
}

#[test]
fn a_wildcard_listener_takes_up_a_new_address() -> Result<()> {
    let net = &Network::new()?;
    net.server.enter(|| {
        let group = &mut Rig {
            net,
            ring: Ring::Packet,
        }
        .group()?;
        group.listen_on(([0; 4], PORT).into())?;
        net.server
            .command("ip")
            .words("address add 198.18.0.9/24 dev veth0")
            .run()?;
        std::thread::scope(|scope| {
            let peer = scope.spawn(|| {
                net.client
                    .enter(|| TcpStream::connect(("198.18.0.9", PORT)))
            });
            assert!(matches!(next(group)?.kind, EventKind::Accepted(_)));
            Ok(peer.join().unwrap().map(drop)?)
        })
    })
}

#[test]
fn a_connection_moves_with_its_data_and_its_completions() -> Result<()> {
    on_every_ring(|rig| {
        let mut groups = [rig.group()?, rig.group()?];
        groups[0].listen_on(rig.net.server.address(Family::V6, PORT))?;
        for incoming in [true, false] {
            let (mut socket, mut peer) = match incoming {
                true => rig.accept(&mut groups[0], Family::V6)?,
                false => rig.connect(&mut groups[0], Family::V4)?,
            };
            for (from, to) in [(0, 1), (1, 0), (0, 1)] {
                let message = random(20_000 + from);
                rig.net.set_loss(100.0)?;
                groups[from]
                    .send(socket, SendBuf::from(message.clone()), ..)
                    .unwrap();
                groups[from].flush(socket);
                let detached = groups[from].detach(socket)?;
                assert_eq!(groups[from].close(socket).unwrap_err().errno(), Errno::BADF);
                rig.net.set_loss(0.0)?;
                peer.write_all(b"meanwhile")?;

                let group = &mut groups[to];
                socket = group.attach(detached).unwrap();
                let (mut returned, mut received) = (None, Vec::new());
                while returned.is_none() || received.len() < 9 {
                    match next(group)?.kind {
                        EventKind::Sent(buffer) => returned = Some(buffer),
                        EventKind::Received(data) => received.extend(&*data),
                        other => anyhow::bail!("{other:?}"),
                    }
                }
                assert_eq!(
                    (&*returned.unwrap(), &*received),
                    (&*message, &b"meanwhile"[..])
                );
                assert_eq!(read(&mut peer, message.len())?, message);
            }
            converse(&mut groups[1], socket, &mut peer)?;
            rig.kernel_was_silent()?;
            drop(groups[1].detach(socket)?);
            groups[1].poll();
            assert_eq!(
                peer.read(&mut [0]).unwrap_err().kind(),
                ErrorKind::ConnectionReset
            );
        }
        Ok(())
    })
}

#[test]
fn an_idle_group_sleeps_and_a_frame_wakes_it() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let (_, mut peer) = rig.connect(group, Family::V4)?;
        sleeps(group)?;
        while !group.arm()? {
            group.poll();
        }
        peer.write_all(b"!")?;
        let mut set = [rustix::event::PollFd::new(
            group,
            rustix::event::PollFlags::IN,
        )];
        assert_eq!(
            rustix::event::poll(&mut set, Some(&TIMEOUT.try_into()?))?,
            1
        );
        assert_eq!(receive(group, 1)?, b"!");
        Ok(())
    })
}

#[test]
fn options_reach_the_wire() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let (socket, mut peer) = rig.connect(group, Family::V4)?;
        let mut set = |level, name, value: &[u8]| {
            group
                .set_option(socket, level, name, value)
                .map_err(|error| error.errno())
        };
        assert_eq!(
            set(libc::IPPROTO_TCP, libc::TCP_CONGESTION, b"none"),
            Ok(())
        );
        assert_eq!(
            set(libc::IPPROTO_TCP, libc::TCP_CONGESTION, b"bbr"),
            Err(Errno::NOENT)
        );
        assert_eq!(
            set(libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, &[0; 4]),
            Err(Errno::INVAL)
        );
        assert_eq!(
            set(libc::SOL_SOCKET, libc::SO_OOBINLINE, &[1; 4]),
            Err(Errno::NOPROTOOPT)
        );
        set(libc::IPPROTO_IP, libc::IP_TTL, &9i32.to_ne_bytes())?;
        set(libc::IPPROTO_IP, libc::IP_TOS, &0x28i32.to_ne_bytes())?;
        let rules =
            "add table ip t; add chain ip t c { type filter hook input priority 0; policy drop; };
                     add rule ip t c ip ttl 9 ip dscp 10 accept";
        rig.net.client.command("nft").arg(rules).run()?;
        converse(group, socket, &mut peer)?;

        // SO_XLIO_SHUTDOWN_RX.
        group.set_option(socket, libc::SOL_SOCKET, 2821, &[])?;
        peer.write_all(b"unheard")?;
        stays_quiet(group, Duration::from_millis(50))?;
        rig.kernel_was_silent()?;
        group.set_option(
            socket,
            libc::SOL_SOCKET,
            libc::SO_LINGER,
            &[1i32, 0].map(i32::to_ne_bytes).concat(),
        )?;
        group.close(socket)?;
        assert!(matches!(next(group)?.kind, EventKind::Terminated));
        assert_eq!(
            peer.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        Ok(())
    })
}

#[test]
fn a_reply_survives_a_close_before_all_of_the_request_was_delivered() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let (socket, mut peer) = rig.connect(group, Family::V4)?;
        peer.write_all(&[1; 300])?;
        group.wait(Some(TIMEOUT))?;
        peer.write_all(&[2; 300])?;
        std::thread::sleep(Duration::from_millis(20));
        group.poll();
        assert!(matches!(next(group)?.kind, EventKind::Received(data) if data.len() == 300));
        group.send_inline(socket, &[IoSlice::new(&random(40_000))])?;
        group.close(socket)?;
        let reader = std::thread::spawn(move || {
            let mut reply = Vec::new();
            peer.read_to_end(&mut reply).map(|_| reply)
        });
        assert!(matches!(next(group)?.kind, EventKind::Terminated));
        assert!(reader.join().unwrap()? == random(40_000));
        Ok(())
    })
}
