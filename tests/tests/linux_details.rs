//! Details of TCP and UDP that a program can see, checked on the kernel and then in user space.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use xlio_tests::{Family, Network, Output, Path};

const PORT: u16 = 5201;
const PATHS: [Path; 2] = [Path::Kernel, Path::Packet];

const PRELUDE: &str = "
import fcntl, select, struct, sys, time
from socket import *
peer = (sys.argv[1], int(sys.argv[2]))
def unsent(s):
    return struct.unpack('i', fcntl.ioctl(s, 0x894B, bytes(4)))[0]
";

/// Runs Python on the client, with `peer` as the server's address.
fn python(net: &Network, path: Path, family: Family, script: &str) -> Result<Output> {
    let output = net
        .client
        .command("python3")
        .args(["-c", &format!("{PRELUDE}{script}")])
        .words(format!("{} {PORT}", net.server.ip(family)))
        .path(path)
        .env("XLIO_ADOPT_AFTER", "0")
        .env("XLIO_TRACELEVEL", "details")
        .run()?;
    let adopted = output.stderr.contains("path=packet ");
    assert_eq!(adopted, path == Path::Packet, "{output}");
    Ok(output)
}

/// Runs a script with `s` connected to a peer, which `serve` plays.
fn connected(net: &Network, path: Path, script: &str, serve: fn(&mut TcpStream)) -> Result<()> {
    let address = net.server.address(Family::V4, PORT);
    let listener = net.server.enter(|| TcpListener::bind(address))?;
    let _peer = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        serve(&mut stream);
        stream
    });
    let script = format!("s = create_connection(peer)\ns.send(b'x')\n{script}");
    python(net, path, Family::V4, &script).map(drop)
}

fn answer(stream: &mut TcpStream) {
    stream.read_exact(&mut [0]).unwrap();
    stream.write_all(b"y").unwrap();
}

#[test]
fn a_connection_that_is_handed_back_keeps_its_segment_size() -> Result<()> {
    // Once the peer has answered, no wider window makes the kernel work the size out again.
    let script = "
s.recv(1)
s.setsockopt(SOL_SOCKET, SO_OOBINLINE, 1)  # Only the kernel implements it
size = s.getsockopt(SOL_TCP, TCP_MAXSEG)
assert size == 1448, size
";
    PATHS
        .into_iter()
        .try_for_each(|path| connected(&Network::new()?, path, script, answer))
}

#[test]
fn setting_nodelay_again_sends_what_is_held() -> Result<()> {
    let script = "
s.setsockopt(SOL_TCP, TCP_NODELAY, 1)
s.setsockopt(SOL_TCP, TCP_CORK, 1)
s.send(bytes(40))
s.setsockopt(SOL_TCP, TCP_NODELAY, 1)
assert unsent(s) == 0
";
    PATHS
        .into_iter()
        .try_for_each(|path| connected(&Network::new()?, path, script, |_| {}))
}

#[test]
fn a_pacing_rate_holds_a_transfer_back() -> Result<()> {
    // SO_MAX_PACING_RATE is 47. Linux lets the first ten segments and one burst go unpaced.
    let script = "
s.setsockopt(SOL_SOCKET, 47, 500_000)
start = time.monotonic()
s.sendall(bytes(300_000))
s.recv(1)
assert time.monotonic() - start > 0.3
";
    let serve = |stream: &mut TcpStream| {
        stream.read_exact(&mut vec![0; 300_000]).unwrap();
        answer(stream);
    };
    for path in PATHS {
        let net = Network::new()?;
        connected(&net, path, script, serve)?;
        assert!(path == Path::Kernel || net.client.counters()?.tcp_out_segs < 10);
    }
    Ok(())
}

#[test]
fn the_hosts_low_water_mark_for_unsent_data_applies() -> Result<()> {
    let script = "
s.setblocking(False)
while select.select([], [s], [], 0.3)[1]:
    s.send(bytes(1000))
assert 0 < unsent(s) < 20000, unsent(s)
";
    PATHS.into_iter().try_for_each(|path| {
        let net = Network::new()?;
        net.client
            .enter(|| fs::write("/proc/sys/net/ipv4/tcp_notsent_lowat", "16384"))?;
        connected(&net, path, script, |_| {})
    })
}

#[test]
fn tcp_info_shows_a_timeout_as_the_loss_state() -> Result<()> {
    let script = "
s.recv(1)
s.send(b'lost')
for _ in range(3000):
    info = s.getsockopt(SOL_TCP, TCP_INFO, 40)
    if info[1] == 4 and struct.unpack_from('4I', info, 24) == (1, 0, 1, 1):
        sys.exit()
    time.sleep(0.01)
sys.exit(f'{info}')
";
    PATHS.into_iter().try_for_each(|path| {
        let net = Network::new()?;
        let rule = "add table ip t; add chain ip t c { type filter hook input priority 0; };
                    add rule ip t c @ih,0,32 0x6c6f7374 drop";
        net.server.command("nft").arg(rule).run()?;
        connected(&net, path, script, answer)
    })
}

#[test]
fn tcp_info_counts_a_silence_from_before_the_adoption() -> Result<()> {
    let script = "
s = socket()
s.setblocking(False)
s.connect_ex(peer)
time.sleep(0.5)
sent, _, received = struct.unpack_from('3I', s.getsockopt(SOL_TCP, TCP_INFO, 56), 44)
assert min(sent, received) > 100, (sent, received)
";
    PATHS.into_iter().try_for_each(|path| {
        let net = Network::new()?;
        let address = net.server.address(Family::V4, PORT);
        let _listener = net.server.enter(|| TcpListener::bind(address))?;
        python(&net, path, Family::V4, script).map(drop)
    })
}

#[test]
fn tcp_info_times_a_closed_window() -> Result<()> {
    let script = "
s.setblocking(False)
for _ in range(3000):
    try:
        s.send(bytes(1 << 20))
    except BlockingIOError:
        time.sleep(0.01)
    busy, window = struct.unpack_from('2Q', s.getsockopt(SOL_TCP, TCP_INFO, 184), 168)
    if busy >= window >= 50_000:
        s.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack('2i', 1, 0))
        sys.exit()
sys.exit(f'{busy} {window}')
";
    PATHS
        .into_iter()
        .try_for_each(|path| connected(&Network::new()?, path, script, |_| {}))
}

#[test]
fn udp_gro_delivers_a_batch_whole_with_its_segment_size() -> Result<()> {
    let script = "
s = socket(AF_INET6 if ':' in peer[0] else AF_INET, SOCK_DGRAM)
s.setsockopt(SOL_UDP, 104, 1)  # UDP_GRO
s.connect(peer)
s.settimeout(30)
for _ in range(50):
    s.send(b'?')
    data, messages, flags, _ = s.recvmsg(65535, 64)
    assert (data, flags) == (bytes(i % 251 for i in range(2500)), 0), len(data)
    assert messages == [(SOL_UDP, 104, struct.pack('i', 1000))], messages
s.setsockopt(SOL_UDP, 104, 0)
s.send(b'?')
singles = [s.recvmsg(65535, 64)[:2] for _ in range(3)]
assert [(len(data), messages) for data, messages in singles] == [(1000, []), (1000, []), (500, [])]
";
    for (path, family) in PATHS
        .into_iter()
        .flat_map(|path| Family::ALL.map(|family| (path, family)))
    {
        let net = Network::new()?;
        let address = net.server.address(family, PORT);
        let socket = net.server.enter(|| UdpSocket::bind(address))?;
        socket.set_read_timeout(Some(Duration::from_secs(30)))?;
        let (fd, size) = (
            std::os::fd::AsRawFd::as_raw_fd(&socket),
            &1000 as *const i32,
        );
        // SAFETY: the value is an `int`, of four bytes.
        let status =
            unsafe { libc::setsockopt(fd, libc::SOL_UDP, libc::UDP_SEGMENT, size.cast(), 4) };
        assert_eq!(status, 0);
        thread::spawn(move || {
            let batch: Vec<_> = (0..=250).cycle().take(2500).collect();
            while let Ok((_, client)) = socket.recv_from(&mut [0]) {
                socket.send_to(&batch, client).unwrap();
            }
        });
        python(&net, path, family, script)?;
        let by_kernel = net.client.counters()?.udp_in_datagrams;
        assert_eq!(by_kernel < 25, path == Path::Packet, "{by_kernel}");
    }
    Ok(())
}

#[test]
fn msg_eor_keeps_corked_writes_in_separate_segments() -> Result<()> {
    let script = "
def segments():
    return struct.unpack_from('I', s.getsockopt(IPPROTO_TCP, TCP_INFO, 200), 136)[0]
s.setsockopt(IPPROTO_TCP, TCP_CORK, 1)
before = segments()
for flags in 0, MSG_EOR, MSG_EOR, 0:
    s.send(b'ab', flags)
s.setsockopt(IPPROTO_TCP, TCP_CORK, 0)
while unsent(s):
    time.sleep(0.001)
assert segments() - before >= 3, segments() - before
";
    for path in PATHS {
        connected(&Network::new()?, path, script, |peer| {
            peer.read_exact(&mut [0; 8]).unwrap()
        })?;
    }
    Ok(())
}
