//! The examples of the crates that a frontend or a back end is made from.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use xlio_tests::{Family, Host, Network, cargo, require_root};

use crate::PORT;
use crate::mlx5::Caller;

/// `cargo xtask test` has built them already.
pub fn rust_example(package: &str, name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?
        .with_file_name("../examples")
        .join(name);
    if std::env::var_os(xlio_tests::LIBRARY_VARIABLE).is_none() || !path.exists() {
        let build = [
            "build",
            "-q",
            "-p",
            package,
            "--all-features",
            "--example",
            name,
        ];
        ensure!(cargo().args(build).status()?.success());
    }
    Ok(path)
}

/// The kernel has no socket at the server's address, so only the engine can have answered.
#[test]
fn an_engine_serves_tcp_on_a_tap_device() -> Result<()> {
    if !require_root("opening /dev/net/tun") {
        return Ok(());
    }
    let host = Host::alone()?;
    for step in [
        "tuntap add tap0 mode tap",
        "address add 198.18.0.1/24 dev tap0",
        "link set tap0 up",
    ] {
        host.command("ip").words(step).run()?;
    }
    let server = host.command(rust_example("xlio-engine", "tap")?);
    let mut server = server.words("tap0 198.18.0.2:7").spawn()?;
    server.wait_for_stdout("listening")?;
    for len in [1, 3_000_000] {
        let mut stream = host.enter(|| TcpStream::connect("198.18.0.2:7"))?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        let sent: Vec<u8> = (0..len).map(|offset| (offset % 251) as u8).collect();
        let (mut writer, mut echoed) = (stream.try_clone()?, Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                writer
                    .write_all(&sent)
                    .and_then(|()| writer.shutdown(Shutdown::Write))
            });
            stream.read_to_end(&mut echoed)
        })?;
        assert!(echoed == sent, "{} of {len} bytes", echoed.len());
    }
    Ok(())
}

#[test]
fn a_frontend_of_its_own_has_a_connection_adopted() -> Result<()> {
    let net = Network::new()?;
    let (interface, address) = (Host::interface(0), net.server.address(Family::V4, PORT));
    let server = net.server.command(rust_example("xlio-socket", "adopt")?);
    let mut server = server.words(format!("{interface} {address}")).spawn()?;
    server.wait_for_port(PORT)?;
    // The kernel carries the connection until the ring is open.
    Caller::new(&net.client, address)?.exchange_until_bypassed(&net.server)?;
    assert_eq!(server.wait()?.success()?.stdout, "accelerated\n");
    Ok(())
}
