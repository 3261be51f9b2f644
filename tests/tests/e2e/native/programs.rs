//! Whole programs: the examples against preloaded clients, and writers that end without closing.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use xlio_socket::net::{Runtime, TcpListener, TcpStream};
use xlio_stats::{Reader, Request};
use xlio_tests::probe::{digest, payload};
use xlio_tests::{Command, Host, Path};

use super::{Ends, WARM_UP, blocking};
use crate::PORT;
use crate::examples::rust_example;

/// Sets a Rust program's path through its environment.
fn on(path: Path, command: Command<'_>) -> Command<'_> {
    match path {
        Path::Packet => command
            .always_adopting(true)
            .env("XLIO_INTERFACES", Host::interface(0)),
        _ => command,
    }
}

#[test]
fn hyper_serves_a_preloaded_curl() -> Result<()> {
    let example = rust_example("xlio-socket", "http")?;
    // A program may also be preloaded by mistake.
    for (path, preloaded) in [
        (Path::Local, Path::Kernel),
        (Path::Packet, Path::Kernel),
        (Path::Local, Path::Local),
    ] {
        let ends = Ends::new(path)?;
        let server = ends
            .net
            .server
            .command(&example)
            .arg(ends.address().to_string());
        let mut server = on(path, server.path(preloaded)).spawn()?;
        server.wait_for_port(PORT)?;
        let curl = ends.client_host().command("curl").path(path);
        let pages = curl
            .words(format!("-s http://{}/[1-2000]", ends.address()))
            .run()?;
        let expected = String::from_iter((1..=2000).map(|page| format!("Hello, /{page}\n")));
        assert!(pages.stdout == expected, "{pages}");
        assert_eq!(server.stderr(), "");
        ends.assert_counters(2000);
    }
    Ok(())
}

#[test]
fn rustls_serves_a_preloaded_python() -> Result<()> {
    const CLIENT: &str = "
import socket, ssl, sys
context = ssl.create_default_context(cafile='certificate.pem')
with context.wrap_socket(socket.create_connection(sys.argv[1].split(':')), server_hostname='xlio.test') as tls:
    for round in range(2000):
        tls.sendall(b'%d' % round)
        assert tls.recv(16) == b'%d' % round
";
    let ends = Ends::new(Path::Local)?;
    let (host, address) = (&ends.net.server, ends.address().to_string());
    host.command("openssl")
        .words("req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=xlio.test")
        .words("-keyout key.pem -out certificate.pem")
        .run()?;
    let server = host.command(rust_example("xlio-socket", "tls")?);
    let mut server = server
        .args([&address, "certificate.pem", "key.pem"])
        .spawn()?;
    server.wait_for_port(PORT)?;
    host.command("python3")
        .args(["-c", CLIENT, &address])
        .path(Path::Local)
        .run()?;
    ends.assert_counters(2000);
    Ok(())
}

#[test]
fn a_bad_variable_fails_the_first_socket_and_is_named() -> Result<()> {
    let host = Host::alone()?;
    let server = host
        .command(rust_example("xlio-socket", "http")?)
        .arg("127.0.0.1:80");
    let output = server.env("XLIO_ADOPT_AFTER", "soon").output()?;
    assert!(
        output.stderr.contains("XLIO_ADOPT_AFTER") && output.stderr.contains("InvalidInput"),
        "{output}"
    );
    Ok(())
}

/// More than a peer that does not read takes, and less than a writer can queue.
const LAST_BYTES: [(Path, u64); 2] = [(Path::Local, 100_000), (Path::Packet, 250_000)];

/// The writer is this test, run again.
#[test]
fn what_a_write_accepted_arrives_however_the_program_ends() -> Result<()> {
    if let Ok(order) = std::env::var("WRITER") {
        let [address, bytes, end] = Vec::from_iter(order.split(' '))[..] else {
            panic!("{order}")
        };
        let stream = TcpStream::connect(address)?;
        blocking::ping(&stream, WARM_UP)?;
        let sent = payload(&stream, bytes.parse()?, 3)?;
        writeln!(std::io::stdout(), "path={} sent={sent}", stream.path())?;
        match end {
            "drop" => return Ok(()),
            "exit" => std::process::exit(0),
            _ => {
                rustix::process::kill_process(rustix::process::getpid(), xlio_tests::Signal::KILL)?
            }
        }
    }
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    for (path, bytes) in LAST_BYTES {
        for end in ["drop", "exit", "kill"] {
            let ends = Ends::new(path)?;
            let (host, address) = (&ends.net.server, ends.address());
            let listener = host.enter(|| TcpListener::bind_in(address, ends.server))?;
            listener.set_option(
                libc::SOL_SOCKET,
                libc::SO_RCVBUF,
                &(32i32 << 10).to_ne_bytes(),
            )?;
            let writer = ends
                .client_host()
                .command(std::env::current_exe()?)
                .args(["--exact", &name]);
            // Without a keeper, only the handler for exit can save the bytes.
            let writer = on(path, writer).env("XLIO_KEEPER", if end == "kill" { "1" } else { "0" });
            let writer = writer
                .env("WRITER", format!("{address} {bytes} {end}"))
                .spawn()?;
            host.enter(|| {
                let (stream, _) = listener.accept()?;
                blocking::echo(&stream, WARM_UP)?;
                let output = writer.wait()?;
                let received = digest(&stream)?;
                let is_there = |text| output.stdout.contains(&text);
                assert!(
                    is_there(format!("path={path}")) && is_there(format!("sent={received}")),
                    "{end}: {received}: {output}"
                );
                anyhow::Ok(())
            })?;
        }
    }
    Ok(())
}

/// The program is this test, run again, so that no other test's runtimes are in it.
#[test]
fn statistics_show_the_sockets_of_every_runtime() -> Result<()> {
    if std::env::var_os("ALONE").is_none() {
        let (host, name) = (
            Host::alone()?,
            std::thread::current().name().unwrap_or_default().to_owned(),
        );
        let again = host
            .command(std::env::current_exe()?)
            .args(["--exact", &name]);
        return again
            .env("ALONE", "1")
            .run()
            .map(|it| assert!(it.stdout.contains("1 passed")));
    }
    let listener = TcpListener::bind_in("127.0.0.1:0", Runtime::builder().build())?;
    assert!(
        Reader::open(std::process::id()).is_ok(),
        "with only a listener"
    );
    let client = TcpStream::connect_in(listener.local_addr()?, Runtime::builder().build())?;
    let (server, _) = listener.accept()?;
    std::thread::scope(|scope| {
        scope.spawn(|| blocking::echo(&server, WARM_UP));
        blocking::ping(&client, WARM_UP)
    })?;
    let mut reader = Reader::open(std::process::id())?;
    reader.ask(&Request::default())?;
    let records = reader.answer(Duration::from_secs(30))?.unwrap_or_default();
    assert_eq!(
        records.iter().filter(|it| it.kind() == "socket").count(),
        2,
        "{records:?}"
    );
    Ok(())
}
