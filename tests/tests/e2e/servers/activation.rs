//! Sockets that come from a program without the library, as with systemd's socket activation.

use anyhow::{Result, ensure};
use xlio_tests::{Family, Process, library};

use super::{ask, close, echo, ping};
use crate::PORT;
use crate::matrix::Case;

on_packet! { listener connection datagrams connection_that_another_holds signed_by_the_launcher }

/// Echoes on descriptor 3, whatever kind of socket that is.
const ECHO: &str = "
import socket
s = socket.socket(fileno=3)
if s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
    s = s.accept()[0]
if s.type == socket.SOCK_DGRAM:
    s.connect(s.recvfrom(1, socket.MSG_PEEK)[1])
while data := s.recv(9999):
    s.sendall(data)
";

/// Runs `launcher`, which is not preloaded, in front of the echo server. In a PID namespace of their own,
/// other tests' descriptors are not searched.
fn launch(case: &Case, launcher: &str) -> Result<Process> {
    case.write("echo.py", ECHO)?;
    let command = case
        .net
        .server
        .command("unshare")
        .words("--pid --fork --mount-proc")
        .words(launcher);
    let command = command
        .arg("env")
        .arg(format!("LD_PRELOAD={}", library()?.display()));
    let mut server = command
        .words("XLIO_INTERFACES=veth0 XLIO_ALWAYS_ADOPT=1")
        .words("XLIO_TRACELEVEL=details XLIO_LOG_FILE=xlio.log /usr/bin/python3 -S echo.py")
        .spawn()?;
    server.wait_for("it listens", |it| it.stderr().contains("Listening"))?;
    Ok(server)
}

fn listener(case: &Case) -> Result<()> {
    let _server = launch(case, &format!("systemd-socket-activate --listen {PORT}"))?;
    let mut stream = case.connect()?;
    case.accelerated(|| echo(&mut stream))?;
    close(stream)
}

fn connection(case: &Case) -> Result<()> {
    let _server = launch(
        case,
        &format!("systemd-socket-activate --accept --listen {PORT}"),
    )?;
    let mut stream = case.connect()?;
    case.becomes_accelerated(|| echo(&mut stream))?;
    close(stream)
}

fn datagrams(case: &Case) -> Result<()> {
    // This launcher becomes the server, and what process 1 inherits may have come from outside.
    case.write("init.sh", r#""$@"; exit"#)?;
    let _server = launch(
        case,
        &format!("sh init.sh systemd-socket-activate --datagram --listen {PORT}"),
    )?;
    let socket = case.pinger()?;
    case.becomes_accelerated(|| ping(&socket))
}

/// The library sees no `setsockopt`, whether it inherits the listener or the connection.
fn signed_by_the_launcher(case: &Case) -> Result<()> {
    let [server_ip, client_ip] = [&case.net.server, &case.net.client].map(|it| it.ip(Family::V4));
    let signed = |peer| {
        format!(
            "import os, socket, struct, sys
s = socket.socket()
s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
s.setsockopt(socket.IPPROTO_TCP, 14, struct.pack('H2x4s122xH4x80s', 2, socket.inet_aton('{peer}'), 3, b'key'))
"
        )
    };
    let client = signed(server_ip)
        + &format!(
            "s.connect(('{server_ip}', {PORT}))
while 'TCP_MD5SIG' not in open(sys.argv[1]).read(): s.sendall(b'x'); assert s.recv(1) == b'x'
for _ in range(100): s.sendall(b'x'); assert s.recv(1) == b'x'"
        );
    for inherited in ["s", "s.accept()[0]"] {
        let launcher = signed(client_ip)
            + &format!(
                "s.bind(('', {PORT})), s.listen(), print('Listening', file=sys.stderr, flush=True)
inherited = os.dup({inherited}.detach()); os.dup2(inherited, 3)
if os.fork() == 0: os.execvp(sys.argv[1], sys.argv[1:])
os.closerange(3, 9), os.wait()"
            );
        case.write("launcher.py", launcher)?;
        case.write("xlio.log", "")?;
        let server = launch(case, "/usr/bin/python3 -S launcher.py")?;
        let python = case.net.client.command("/usr/bin/python3");
        python
            .args(["-Sc", &client])
            .arg(case.net.server.dir().join("xlio.log"))
            .run()?;
        server.wait()?;
        let log = case.server_log();
        ensure!(
            log.contains("TCP_MD5SIG") && !log.contains("path=packet"),
            "{log}"
        );
    }
    Ok(())
}

/// As systemd does, the launcher keeps its copy. It writes on it before it lets go.
fn connection_that_another_holds(case: &Case) -> Result<()> {
    let launcher = format!(
        "import os, socket, subprocess, sys, time
listener = socket.create_server(('', {PORT}))
print('Listening', file=sys.stderr, flush=True)
connection = listener.accept()[0].detach()
listener.close(), os.dup2(connection, 3), os.close(connection)
child = subprocess.Popen(sys.argv[1:], pass_fds=[3])
while not os.path.exists('let-go'): time.sleep(0.01)
os.write(3, b'from the launcher'), os.close(3), child.wait()"
    );
    case.write("launcher.py", launcher)?;
    let _server = launch(case, "/usr/bin/python3 -S launcher.py")?;
    let mut stream = case.connect()?;
    echo(&mut stream).and_then(|()| echo(&mut stream))?;
    let log = case.server_log();
    ensure!(
        log.contains("another process holds it too") && !log.contains("path=packet"),
        "{log}"
    );
    case.write("let-go", "")?;
    ask(&mut stream, "", "from the launcher")?;
    case.becomes_accelerated(|| echo(&mut stream))?;
    close(stream)
}
