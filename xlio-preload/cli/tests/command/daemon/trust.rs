//! Mocks that pose as the daemon, lie to it, and abuse a peer's memory.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::net::{self, SocketAddrUnix};
use xlio_host::Shadow;
use xlio_local::daemon::{Message, Reply, Request, SOCKET_NAME};
use xlio_shm::unix;
use xlio_tests::{Family, Host, Node, Path, require_root, wait_until};

use super::{PORT, Talk, XLIO, python};

/// The next message, or `None` once the other side has hung up.
fn next<M: Message>(socket: &OwnedFd) -> Result<Option<(M, Option<OwnedFd>)>> {
    let mut received = Ok(None);
    wait_until("a message comes", || {
        received = M::receive(socket);
        Ok(!matches!(received, Ok(None)))
    })?;
    Ok(received.unwrap_or(None))
}

/// Connects to the node's daemon from `host`, with this challenge.
fn greet(node: &Node, host: &Host, probe: BorrowedFd<'_>) -> Result<(OwnedFd, Reply)> {
    let socket = host.enter(unix::socket)?;
    net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
    let path = node.daemon_directory().join(SOCKET_NAME);
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Request::Hello.send(&socket, Some(probe))?;
    let (reply, _) = next(&socket)?.context("no reply")?;
    Ok((socket, reply))
}

/// It is root, and in the last two cases has the true daemon answer the program's challenge.
#[test]
fn an_impostor_learns_of_no_connection() -> Result<()> {
    let (node, elsewhere) = (Node::new()?, Node::new()?);
    let _daemon = elsewhere.start_daemon(XLIO)?;
    let path = node.daemon_directory().join(SOCKET_NAME);
    for relays_from in [None, Some(&node.client), Some(&node.host)] {
        let _ = std::fs::remove_file(&path);
        let listener = unix::socket()?;
        net::bind(&listener, &SocketAddrUnix::new(&path)?)?;
        net::listen(&listener, 8)?;
        let mut talk = Talk::across(&node)?;
        for _ in 0..2 {
            let mut caller = None;
            wait_until("a program calls", || {
                caller = unix::accept(&listener).ok();
                Ok(caller.is_some())
            })?;
            let caller = caller.context("no caller")?;
            let (Request::Hello, Some(probe)) = next(&caller)?.context("no hello")? else {
                anyhow::bail!("the first message is no hello");
            };
            if let Some(host) = relays_from {
                greet(&elsewhere, host, probe.as_fd())?;
            }
            Reply::Hello.send(&caller, None)?;
            assert!(next::<Request>(&caller)?.is_none());
        }
        talk.wait_for_reason("has not proved CAP_NET_ADMIN")?;
        assert!(!talk.is_shared()?);
    }
    Ok(())
}

#[test]
fn a_client_that_lies_gets_nothing_and_harms_nobody() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let listener = node.server.enter(|| TcpListener::bind("198.18.0.2:0"))?;
    let connect = || {
        node.client
            .enter(|| TcpStream::connect(listener.local_addr()?))
    };
    let (victim, own) = (connect()?, connect()?);

    // A mark would take a TCP socket past firewall rules.
    let (_, reply) = greet(&node, &node.client, own.as_fd())?;
    assert!(matches!(reply, Reply::Unavailable(_)), "{reply:?}");
    assert_eq!(Shadow(own.as_fd()).int(libc::SOL_SOCKET, libc::SO_MARK)?, 0);

    let probe = node.client.enter(unix::socket)?;
    let (socket, _) = greet(&node, &node.client, probe.as_fd())?;
    let (handle, file) = (Shadow(own.as_fd()).handle()?, std::fs::File::open("/")?);
    let ask = |ticket, local: SocketAddr, proof: BorrowedFd<'_>| {
        let request = Request::Admit {
            ticket,
            local,
            remote: listener.local_addr()?,
            interface: 0,
            needs_peer: true,
        };
        request.send(&socket, Some(proof))?;
        anyhow::Ok(next::<Reply>(&socket)?.map(|(reply, _)| reply))
    };
    for (local, proof) in [
        (victim.local_addr()?, handle.as_fd()),
        (victim.local_addr()?, file.as_fd()),
        ("[::1]:1".parse()?, handle.as_fd()),
    ] {
        let reply = ask(1, local, proof)?;
        assert!(matches!(reply, Some(Reply::Declined(1, _))), "{reply:?}");
    }
    assert_eq!(
        ask(2, own.local_addr()?, handle.as_fd())?,
        Some(Reply::Admitted(2))
    );
    unix::send_bytes(&socket, &[0xff; 3000], &[])?;
    while next::<Reply>(&socket)?.is_some() {}
    Talk::across(&node)?.wait_until_shared()
}

/// Two mocks ask to be introduced for one connection after another, and one of them reads nothing.
#[test]
fn a_client_that_reads_nothing_gets_few_descriptors() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let listener = node.server.enter(|| TcpListener::bind("198.18.0.2:0"))?;
    let session =
        |host: &Host| anyhow::Ok(greet(&node, host, host.enter(unix::socket)?.as_fd())?.0);
    let sessions = [session(&node.client)?, session(&node.server)?];
    let mut introductions = 0;
    for ticket in 0..1000 {
        let client = (node.client).enter(|| TcpStream::connect(listener.local_addr()?))?;
        let ends = [client, listener.accept()?.0];
        for (end, session) in ends.iter().zip(&sessions) {
            let request = Request::Admit {
                ticket,
                local: end.local_addr()?,
                remote: end.peer_addr()?,
                interface: 0,
                needs_peer: true,
            };
            request.send(session, Some(Shadow(end.as_fd()).handle()?.as_fd()))?;
        }
        let mut reply = None;
        wait_until("the daemon decides", || {
            for _ in 0..5 {
                for (mut from, mut to) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
                    from.write_all(b"x")?;
                    to.read_exact(&mut [0])?;
                }
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
            reply = Reply::receive_with(&sessions[1], 2)?.map(|(reply, _)| reply);
            Ok(!matches!(reply, None | Some(Reply::Admitted(_))))
        })?;
        let is_introduced = matches!(reply, Some(Reply::Introduced { .. }));
        introductions += usize::from(is_introduced);
        // On a busy machine, a connection may also be given up.
        if matches!(reply, Some(Reply::Declined(_, why)) if why.contains("introductions unread")) {
            break;
        }
    }
    assert_eq!(introductions, 128);
    drop(sessions);
    Talk::across(&node)?.wait_until_shared()
}

/// Each exchange checks that the answer is to its own random question.
#[test]
fn two_networks_with_the_same_addresses_and_ports_are_kept_apart() -> Result<()> {
    let nodes = [Node::new()?, Node::new()?];
    let _daemon = nodes[0].start_daemon(XLIO)?;
    let mut talks = Vec::new();
    for node in &nodes {
        let ports = "/proc/sys/net/ipv4/ip_local_port_range";
        node.client.enter(|| std::fs::write(ports, "40000 40000"))?;
        let (to, address) = ((&node.server, PORT), node.server.ip(Family::V4));
        talks.push(Talk::start(&nodes[0], &node.client, to, address)?);
    }
    talks.iter_mut().try_for_each(Talk::wait_until_shared)?;
    talks[0].server.signal(xlio_tests::Signal::KILL)?;
    talks[1].wait_until_shared()
}

/// A user can forge any segment in a network namespace of their own.
#[test]
fn another_users_namespace_is_paired_only_with_that_users() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    let node = Node::new()?;
    let daemon = node.start_daemon(XLIO)?;
    std::fs::write(node.host.dir().join("talk.py"), include_str!("talk.py"))?;
    let script = format!(
        "until ip link set guest up; do sleep 0.01; done 2>/dev/null
         ip link set lo up
         ip address add 198.18.0.3/24 dev guest
         /usr/sbin/nft 'add table ip t; add chain ip t c {{ type nat hook output priority -100; }}
                        add rule ip t c tcp dport 1 redirect to 2'
         /usr/bin/python3 -S talk.py listen 2 &
         until ss -ltn | grep -q :2; do sleep 0.01; done
         /usr/bin/python3 -S talk.py 127.0.0.1 1 >/dev/null &
         exec /usr/bin/python3 -S talk.py 198.18.0.2 {PORT}"
    );
    let talk = python(&node, &node.server, include_str!("talk.py"));
    let mut server = talk.words(format!("listen {PORT}")).spawn()?;
    server.wait_for_port(PORT)?;
    // Its own PID namespace ends them all with the first.
    let guest = "unshare -Urnpf --mount-proc --kill-child sh -ec";
    let guest = node
        .host
        .command_as("www-data", Path::Local, guest)?
        .arg(script);
    let mut guest = (guest.env("XLIO_SERVICE_NOTIFY_DIR", node.daemon_directory())).spawn()?;
    guest.wait_for("it has left", |it| {
        !node.host.processes().contains(&it.id())
    })?;
    let link = format!(
        "link add port up master br0 type veth peer guest netns {}",
        guest.id()
    );
    node.host.command("ip").words(link).run()?;
    guest.wait_for("its own two are paired", |_| {
        daemon.stderr().contains("paired")
    })?;
    server.wait_for("it gives up", |it| it.stderr().contains("has not come"))?;
    let goal = guest.stdout().len() + 1000;
    guest.wait_for("it goes on", |it| it.stdout().len() > goal)?;
    assert!(
        !server.stderr().contains("path=local"),
        "{}",
        daemon.stderr()
    );
    Ok(())
}

/// Each process connects from a network namespace of its own.
#[test]
fn new_namespaces_and_users_get_no_new_quota() -> Result<()> {
    if !require_root("changing users") {
        return Ok(());
    }
    const CLIENT: &str = "
import socket, sys
s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
s.connect(sys.argv[1]); s.send(b'no hello'); s.recv(999)";
    const ESCAPES: &str = r#"
for escape in 'unshare -n' 'unshare -Un' 'unshare -Unpf' "setpriv --reuid 1001 unshare -Un"; do
    $escape /usr/bin/python3 -Sc "$0" "$1"
done"#;
    let node = Node::new()?;
    let mut daemon = node.start_daemon(XLIO)?;
    let socket = node.daemon_directory().join(SOCKET_NAME);
    for _ in 0..2 {
        let container = node.client.command("unshare").words("-pf sh -ec");
        container.args([ESCAPES, CLIENT]).arg(&socket).run()?;
    }
    let tenants = |log: &str| {
        let lines = log
            .lines()
            .filter_map(|it| it.split_once("counts towards "));
        Vec::from_iter(lines.map(|(_, tenant)| tenant.to_owned()))
    };
    daemon.wait_for("it names all", |it| tenants(&it.stderr()).len() == 8)?;
    for container in tenants(&daemon.stderr()).chunks(4) {
        let is_same = |it: &String| *it == container[0] && it.contains("container");
        assert!(container.iter().all(is_same), "{container:?}");
    }
    Ok(())
}

#[test]
fn a_file_whose_close_hangs_holds_up_only_its_sender() -> Result<()> {
    if !require_root("mounting FUSE") {
        return Ok(());
    }
    const MOCK: &str = "
import socket, sys
file, server = hanging_file()
signal.signal(signal.SIGTERM, lambda *_: (os.kill(server, signal.SIGKILL), os._exit(0)))
clients = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(30)]
for count, client in enumerate(clients):
    client.connect(sys.argv[1]); socket.send_fds(client, [bytes(1)], [file] * (1 + count % 3 * 100))
print('sent', flush=True); signal.pause()";
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let script = include_str!("../../../../../tests/tests/e2e/hanging_file.py").to_owned() + MOCK;
    let mock = node
        .client
        .command("/usr/bin/python3")
        .args(["-Sc", &script]);
    let mut mock = mock
        .arg(node.daemon_directory().join(SOCKET_NAME))
        .spawn()?;
    mock.wait_for_stdout("sent")?;
    let shared = Talk::across(&node).and_then(|mut talk| talk.wait_until_shared());
    mock.stop(xlio_tests::Signal::TERM)?;
    shared
}

#[test]
fn peers_that_scribble_flood_stop_and_die_cost_others_nothing() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let redis = |program, host: &Host, words: String| {
        (host.command(program).words(words).path(Path::Local))
            .env("XLIO_SERVICE_NOTIFY_DIR", node.daemon_directory())
            .spawn()
    };
    let mut server = redis(
        "redis-server",
        &node.server,
        format!("--port {PORT} --protected-mode no"),
    )?;
    server.wait_for_port(PORT)?;
    let count = format!("-h {} -p {PORT} -r 200000 -i 0.0003 incr n", Node::SERVICE);
    let mut honest = redis("redis-cli", &node.client, count)?;
    let hostile = python(&node, &node.client, include_str!("hostile_peer.py"));
    hostile.words(format!("{} {PORT}", Node::SERVICE)).run()?;

    wait_until("the honest client shares memory", || {
        let (before, goal) = (node.client.counters()?, honest.stdout().len() + 1000);
        honest.wait_for("it goes on", |it| it.stdout().len() > goal)?;
        Ok((node.client.counters()? - before).tcp_out_segs == 0)
    })?;
    let counts = honest.stdout();
    let mut counts = counts
        .lines()
        .rev()
        .skip(1)
        .collect::<Vec<_>>()
        .into_iter()
        .rev();
    assert!(
        (1..)
            .map_while(|n: u32| Some(counts.next()? == n.to_string()))
            .all(|is_next| is_next)
    );
    assert_eq!(honest.stderr() + &server.stderr(), "");
    Ok(())
}
