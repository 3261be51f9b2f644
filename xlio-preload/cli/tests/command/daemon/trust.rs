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

/// Two mocks that hold both ends of one connection after another, and ask the daemon about them.
struct Mocks<'a> {
    node: &'a Node,
    listener: TcpListener,
    sessions: [OwnedFd; 2],
    next_ticket: u64,
}

/// One of their connections.
struct Matched {
    ticket: u64,
    ends: [TcpStream; 2],
}

impl<'a> Mocks<'a> {
    fn new(node: &'a Node) -> Result<Self> {
        let session =
            |host: &Host| anyhow::Ok(greet(node, host, host.enter(unix::socket)?.as_fd())?.0);
        Ok(Self {
            node,
            listener: node.server.enter(|| TcpListener::bind("198.18.0.2:0"))?,
            sessions: [session(&node.client)?, session(&node.server)?],
            next_ticket: 0,
        })
    }

    /// Only the server's mock reads what the daemon says.
    fn connect(&mut self) -> Result<Matched> {
        // On a busy machine, a connection may be given up.
        for _ in 0..10 {
            self.next_ticket += 1;
            let ticket = self.next_ticket;
            let client =
                (self.node.client).enter(|| TcpStream::connect(self.listener.local_addr()?))?;
            let ends = [client, self.listener.accept()?.0];
            for (end, session) in ends.iter().zip(&self.sessions) {
                admit(session, ticket, end)?;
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
                let replies = std::iter::from_fn(|| Reply::receive(&self.sessions[1]).ok()?);
                reply = (replies.map(|(reply, _)| reply))
                    .find(|it| matches!(it, Reply::Matched(_) | Reply::Declined(..)));
                Ok(reply.is_some())
            })?;
            if reply == Some(Reply::Matched(ticket)) {
                return Ok(Matched { ticket, ends });
            }
        }
        anyhow::bail!("the daemon matches nothing")
    }

    /// Asks for one end's introduction, with the flag that only its holder can raise.
    fn collect(&self, matched: &Matched, side: usize) -> Result<()> {
        const IP_RECVERR_RFC4884: libc::c_int = 26;
        for (name, value) in [
            (libc::IP_MULTICAST_LOOP, 0),
            (libc::IP_MULTICAST_ALL, 0),
            (libc::IP_FREEBIND, 1),
            (IP_RECVERR_RFC4884, 1),
        ] {
            Shadow(matched.ends[side].as_fd()).set(libc::IPPROTO_IP, name, &value)?;
        }
        Ok(Request::Collect(matched.ticket).send(&self.sessions[side], None)?)
    }
}

fn admit(session: &OwnedFd, ticket: u64, end: &TcpStream) -> Result<()> {
    let request = Request::Admit {
        ticket,
        local: end.local_addr()?,
        remote: end.peer_addr()?,
        interface: 0,
        needs_peer: true,
    };
    Ok(request.send(session, Some(Shadow(end.as_fd()).handle()?.as_fd()))?)
}

fn is_declined(session: &OwnedFd, cause: &str) -> Result<bool> {
    Ok(matches!(next(session)?, Some((Reply::Declined(_, why), None)) if why.contains(cause)))
}

/// A true handle stands for one that was forged, from a socket with the same inode number.
#[test]
fn a_handle_alone_gets_no_introduction() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let mut mocks = Mocks::new(&node)?;
    let matched = mocks.connect()?;
    let (other, _) = greet(
        &node,
        &node.server,
        node.server.enter(unix::socket)?.as_fd(),
    )?;
    admit(&other, 1, &matched.ends[1])?;
    assert!(is_declined(&other, "another process has asked")?);
    Request::Collect(matched.ticket).send(&mocks.sessions[1], None)?;
    assert!(is_declined(&mocks.sessions[1], "did not prove")?);

    // Nor does it with a flag that a killed holder has left raised.
    mocks.collect(&matched, 1)?;
    Request::Release(matched.ticket).send(&mocks.sessions[1], None)?;
    admit(&mocks.sessions[1], 1000, &matched.ends[1])?;
    assert!(is_declined(&mocks.sessions[1], "IP_MULTICAST_LOOP")?);
    Ok(())
}

/// The server's mock collects each introduction. The client's is idle, in the place of many idle processes.
#[test]
fn idle_ends_do_not_keep_their_containers_new_connections_on_the_kernel() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let (mut mocks, mut idle) = (Mocks::new(&node)?, Vec::new());
    for _ in 0..140 {
        let matched = mocks.connect()?;
        mocks.collect(&matched, 1)?;
        wait_until("it is introduced", || {
            let reply = Reply::receive_with(&mocks.sessions[1], unix::MAX_FILES)?;
            Ok(matches!(reply, Some((Reply::Introduced { .. }, _))))
        })?;
        idle.push(matched);
    }
    Talk::across(&node)?.wait_until_shared()
}

#[test]
fn a_client_that_collects_and_reads_nothing_gets_few_descriptors() -> Result<()> {
    let node = Node::new()?;
    let _daemon = node.start_daemon(XLIO)?;
    let (mut mocks, mut held) = (Mocks::new(&node)?, Vec::new());
    for _ in 0..70 {
        let matched = mocks.connect()?;
        mocks.collect(&matched, 0)?;
        held.push(matched);
    }
    // The daemon answers in order, so this comes after the last of those.
    mocks.connect()?;
    let replies =
        std::iter::from_fn(|| Reply::receive_with(&mocks.sessions[0], unix::MAX_FILES).ok()?);
    assert_eq!(replies.filter(|(_, files)| !files.is_empty()).count(), 64);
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
