//! The Ultra API: connections that may not bypass the kernel run on it.

use std::io::{IoSlice, Read};
use std::net::{Shutdown, TcpListener, TcpStream};

use xlio_socket::Backend;
use xlio_socket::ultra::{EventKind, Group, GroupOptions, SocketId};

use super::*;
use crate::ultra::c_program;

const RINGS: [Way; 4] = [Way::Packet, Way::Copying, Way::Xdp, Way::Mlx5];
const ECHOED: &str = "4000000 bytes echoed\n";

/// The example client, which sends in place and checks what comes back.
fn client(rig: &Rig, port: u16) -> Result<Command<'_>> {
    let program = c_program(
        rig.host(),
        "xlio-preload/examples/ultra_client.c",
        "-fPIE -pie",
    )?;
    rig.preloaded(
        rig.host()
            .command(program)
            .words(format!("{} {port}", rig.peer().ip())),
    )
}

/// Segments that the kernel sent for a whole run of the client, which makes a thousand exchanges.
fn by_kernel(rig: &Rig, port: u16) -> Result<u64> {
    let (output, sent) = crate::counted(rig.host(), client(rig, port)?)?;
    assert_eq!(output.stdout, ECHOED);
    Ok(sent.tcp_out_segs)
}

#[test]
fn a_client_is_judged_translated_and_never_in_clear_text() -> Result<()> {
    on(&RINGS, Family::V4, |rig| {
        assert_eq!(by_kernel(rig, PORT)?, 0);

        rig.filter("ct state established accept; drop", "ct state invalid drop")?;
        assert!((1..10).contains(&by_kernel(rig, PORT)?));
        let entries = rig.host().command("conntrack").arg("-L").run()?.stdout;
        ensure!(
            entries.contains("TIME_WAIT") && !entries.contains("ESTABLISHED"),
            "{entries}"
        );

        rig.nft(format!("table ip n {{ chain o {{ type nat hook output priority -100; tcp dport 9 dnat to :{PORT}; }}; }}"))?;
        assert!(by_kernel(rig, 9)? >= 1000);

        rig.filter("", &format!("tcp dport {PORT} reject with tcp reset"))?;
        let refused = client(rig, PORT)?.output()?;
        ensure!(refused.stderr.contains("refused"), "{refused}");

        rig.sh("nft flush ruleset; ip xfrm policy add dst 198.18.0.1 dir out tmpl proto esp mode transport")?;
        let before = rig.arrived_at_peer()?;
        let mut waiting = client(rig, PORT)?.spawn()?;
        waiting.wait_for("it says why", |it| it.stderr().contains("IPsec policy"))?;
        assert_eq!(rig.arrived_at_peer()?, before);
        rig.sh("ip xfrm policy flush")?;
        assert_eq!(waiting.wait()?.success()?.stdout, ECHOED);
        Ok(())
    })
}

/// The example server, and a kernel connection to it.
struct Echo<'a> {
    rig: &'a Rig,
    server: Process,
    stream: TcpStream,
}

impl<'a> Echo<'a> {
    fn start(rig: &'a Rig) -> Result<Self> {
        let program = c_program(rig.host(), "xlio-preload/examples/ultra_server.c", "-lxlio")?;
        let server = start_echo(rig.preloaded(rig.host().command(program).arg(PORT.to_string()))?)?;
        let stream = Self::connect(rig, TIMEOUT)?;
        Ok(Self {
            rig,
            server,
            stream,
        })
    }

    fn connect(rig: &Rig, time: Duration) -> Result<TcpStream> {
        let address = rig.host().address(rig.family, PORT);
        let stream = rig
            .net
            .client
            .enter(|| TcpStream::connect_timeout(&address, time))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        Ok(stream)
    }

    fn hear(&mut self) -> std::io::Result<()> {
        let mut answer = [0; 5];
        self.stream.read_exact(&mut answer)?;
        assert_eq!(&answer, b"hello");
        Ok(())
    }

    fn settles(&mut self, on_kernel: bool) -> Result<()> {
        let result = wait_until(
            if on_kernel {
                "it is on the kernel"
            } else {
                "it is on its ring"
            },
            || {
                let before = self.rig.host().counters()?;
                for _ in 0..100 {
                    self.stream.write_all(b"hello")?;
                    self.hear()?;
                }
                let segments = (self.rig.host().counters()? - before).tcp_out_segs;
                Ok(if on_kernel {
                    segments >= 100
                } else {
                    segments == 0
                })
            },
        );
        result.with_context(|| self.server.stderr())
    }

    /// Nothing passes between the two commands, and nothing is lost.
    fn stops_and_resumes(&mut self, forbid: &str, allow: &str) -> Result<()> {
        self.rig.sh(forbid)?;
        self.stream
            .set_read_timeout(Some(Duration::from_millis(1500)))?;
        wait_until("nothing passes", || {
            self.stream.write_all(b"hello")?;
            Ok(self.hear().is_err())
        })?;
        self.rig.sh(allow)?;
        self.stream.set_read_timeout(Some(TIMEOUT))?;
        self.hear().with_context(|| self.server.stderr())?;
        self.settles(false)
    }
}

#[test]
fn a_server_follows_the_policy_and_loses_no_byte() -> Result<()> {
    on(&RINGS, Family::V4, |rig| {
        let mut echo = Echo::start(rig)?;
        echo.settles(false)?;
        echo.stops_and_resumes("iptables-nft -A INPUT -j DROP", "iptables-nft -F")?;
        echo.stops_and_resumes(
            "ip route add blackhole 198.18.0.1",
            "ip route del 198.18.0.1",
        )?;

        // From now on the kernel's firewall judges each handshake.
        rig.filter("tcp flags syn drop", "")?;
        assert!(Echo::connect(rig, Duration::from_millis(300)).is_err());
        rig.filter("", "")?;
        echo.stream = Echo::connect(rig, TIMEOUT)?;
        echo.settles(false)?;
        rig.filter(
            "limit rate over 1000000/second burst 100000 packets drop",
            "",
        )?;
        echo.settles(true)
    })
}

#[test]
fn an_accepted_connection_waits_for_its_route_and_its_address() -> Result<()> {
    on(&RINGS, Family::V4, |rig| {
        let mut echo = Echo::start(rig)?;
        echo.settles(false)?;
        let address = format!("{}/24 dev veth0", rig.host().ip(rig.family));
        echo.stops_and_resumes(
            &format!("ip address del {address}"),
            &format!("ip address add {address}"),
        )?;
        echo.stream = Echo::connect(rig, TIMEOUT)?;
        echo.settles(false)?;
        echo.stops_and_resumes(
            "ip route add blackhole 198.18.0.1",
            "ip route del 198.18.0.1",
        )?;
        echo.stream = Echo::connect(rig, TIMEOUT)?;
        echo.settles(false)
    })
}

#[test]
fn bulk_data_survives_changes_of_path() -> Result<()> {
    on(&RINGS, Family::V4, |rig| {
        let echo = Echo::start(rig)?;
        let (mut reader, mut writer) = (&echo.stream, &echo.stream);
        let block: Vec<u8> = (0..65_521u32)
            .map(|index| (index * 7 % 251) as u8)
            .collect();
        let moves = || echo.server.stderr().matches("path=kernel").count();
        std::thread::scope(|scope| {
            let checker = scope.spawn(|| {
                let (mut blocks, mut got) = (0, vec![0; block.len()]);
                while reader.read_exact(&mut got).is_ok() {
                    assert!(got == block, "block {blocks} differs");
                    blocks += 1;
                }
                blocks
            });
            let mut sent = 0;
            let mut send_until = |what, is_done: &dyn Fn() -> Result<bool>| {
                wait_until(what, || {
                    (0..16).try_for_each(|_| writer.write_all(&block))?;
                    sent += 16;
                    is_done()
                })
            };
            let kernel_segments = || anyhow::Ok(rig.host().counters()?.tcp_out_segs);
            let result = (1..=2).try_for_each(|round| {
                rig.filter("quota over 1000000 mbytes drop", "")?;
                send_until("it is handed back", &|| Ok(moves() >= round))?;
                rig.filter("", "")?;
                let last = std::cell::Cell::new((0, 0));
                send_until("it is adopted again", &|| {
                    let (now, (before, quiet)) = (kernel_segments()?, last.get());
                    last.set((now, if now == before { quiet + 1 } else { 0 }));
                    Ok(quiet >= 8)
                })
            });
            echo.stream.shutdown(Shutdown::Write)?;
            result.with_context(|| echo.server.stderr())?;
            assert_eq!(checker.join().unwrap(), sent, "{}", echo.server.stderr());
            Ok(())
        })
    })
}

fn group() -> Result<Group> {
    Ok(Group::new(GroupOptions::new(["veth0:packet"
        .parse()
        .unwrap()]))?)
}

fn establish(group: &mut Group, peer: SocketAddr) -> Result<SocketId> {
    let socket = group.connect_to(peer)?;
    wait_until("it is established", || {
        group.poll();
        let event = group.next_event();
        Ok(event.is_some_and(|it| matches!(it.kind, EventKind::Established)))
    })?;
    assert_eq!(group.backend(socket)?, Backend::Packet);
    Ok(socket)
}

#[test]
fn the_entry_of_a_connection_that_is_dropped_between_groups_ends() -> Result<()> {
    on(&[Way::Kernel], Family::V4, |rig| {
        rig.filter("ct state established accept; drop", "")?;
        let established = || anyhow::Ok(rig.sh("conntrack -L")?.matches("ESTABLISHED").count());
        rig.host().enter(|| {
            let mut group = group()?;
            let socket = establish(&mut group, rig.peer())?;
            let detached = group.detach(socket)?;
            assert_eq!(established()?, 1);
            drop(detached);
            wait_until("its entry has ended", || {
                group.poll();
                Ok(established()? == 0)
            })
        })
    })
}

#[test]
fn a_group_that_was_not_polled_sends_nothing_against_the_policy() -> Result<()> {
    const LEN: usize = 5000;
    // More than one step of a review judges.
    const CONNECTIONS: usize = 140;
    on(&[Way::Kernel], Family::V4, |rig| {
        let client = &rig.net.client;
        let listener = client.enter(|| TcpListener::bind(client.address(rig.family, 0)))?;
        rig.host().enter(|| {
            let mut group = group()?;
            let connect = |_| {
                let socket = establish(&mut group, listener.local_addr()?)?;
                anyhow::Ok((socket, listener.accept()?.0))
            };
            let pairs = (0..CONNECTIONS).map(connect).collect::<Result<Vec<_>>>()?;
            let before = rig.arrived_at_peer()?;
            rig.sh("ip xfrm policy add dst 198.18.0.1 dir out tmpl proto esp mode transport")?;
            // A change may take this long to apply.
            std::thread::sleep(Duration::from_secs(1));
            let (socket, stream) = &pairs[CONNECTIONS - 1];
            group.send_inline(*socket, &[IoSlice::new(&[7; LEN])])?;
            group.flush(*socket);
            group.poll();
            assert_eq!(rig.arrived_at_peer()?, before);

            rig.sh("ip xfrm policy flush")?;
            stream.set_nonblocking(true)?;
            wait_until("all of it arrives", || {
                group.poll();
                while group.next_event().is_some() {}
                Ok(stream.peek(&mut [0; LEN]).is_ok_and(|len| len == LEN))
            })
        })
    })
}

#[test]
fn a_listener_does_not_answer_a_peer_that_routing_rejects() -> Result<()> {
    for (family, command) in [
        (Family::V4, "ip route add blackhole PEER"),
        (Family::V4, "ip rule add to PEER prohibit"),
        (Family::V6, "ip -6 route add unreachable PEER"),
    ] {
        on(&[Way::Kernel], family, |rig| {
            rig.host().enter(|| {
                let mut group = group()?;
                let listener = group.listen_on(rig.host().address(family, PORT))?;
                assert_eq!(group.kernel_reason(listener)?, None);
                rig.sh(command.replace("PEER", &rig.peer().ip().to_string()))?;
                wait_until("the kernel makes its handshakes", || {
                    group.poll();
                    Ok(group.kernel_reason(listener)?.is_some())
                })?;
                let before = rig.arrived_at_peer()?;
                std::thread::scope(|scope| {
                    let client = scope.spawn(|| Echo::connect(rig, Duration::from_millis(300)));
                    while !client.is_finished() {
                        group.wait(Some(Duration::from_millis(10)))?;
                    }
                    assert!(client.join().unwrap().is_err());
                    assert_eq!(rig.arrived_at_peer()?, before);
                    Ok(())
                })
            })
        })
        .context(command)?;
    }
    Ok(())
}

#[test]
fn a_listener_does_not_answer_a_peer_without_a_route() -> Result<()> {
    on(&RINGS, Family::V4, |rig| {
        let mut echo = Echo::start(rig)?;
        echo.settles(false)?;
        sh(&rig.net.client, "ip address add 198.19.0.1/32 dev veth0")?;
        let address = rig.host().address(rig.family, PORT);
        let is_answered = || {
            let before = rig.arrived_at_peer()?;
            let client = rig.net.client.command("socat").words("-u /dev/null");
            let client = client.arg(format!("TCP:{address},bind=198.19.0.1,connect-timeout=0.3"));
            anyhow::Ok(client.output()?.success().is_ok() || rig.arrived_at_peer()? != before)
        };
        assert!(!is_answered()?);
        // The first connection now waits for a route, which keeps a copying ring's listener on it.
        rig.sh("ip route add blackhole 198.18.0.1; ip route add blackhole 198.19.0.1")?;
        std::thread::sleep(Duration::from_millis(600));
        assert!(!is_answered()?);
        rig.sh("ip route del 198.18.0.1; ip route replace 198.19.0.1 via 198.18.0.1")?;
        wait_until("it is answered", is_answered)?;
        echo.settles(false)
    })
}
