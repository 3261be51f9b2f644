//! The examples and a C program that makes every call, built as a user would build them.

use std::path::PathBuf;

use anyhow::Context;
use xlio_tests::{Command, Path, library};

use super::*;
use crate::examples::rust_example;
use crate::{probe, start_echo};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Compiles against the headers, with the library installed under its soname.
pub fn c_program(host: &Host, source: &str, flags: &str) -> Result<PathBuf> {
    let program = host.dir().join(source.replace(['/', '.'], "_"));
    for name in ["libxlio.so", "libxlio.so.3"] {
        let _ = std::os::unix::fs::symlink(library()?, host.dir().join(name));
    }
    host.command("cc")
        .words("-Wall -Wextra -Werror -O1 -L. -Wl,-rpath,$ORIGIN -o")
        .arg(&program)
        .args([
            format!("-I{ROOT}/xlio-preload/include"),
            format!("{ROOT}/{source}"),
        ])
        .words(flags)
        .run()?;
    Ok(program)
}

fn paths() -> impl Iterator<Item = Path> {
    [Path::Packet, Path::Xdp]
        .into_iter()
        .filter(|path| path.is_testable())
}

/// Many short connections and one long one, from the kernel.
fn use_echo_server(net: &Network, family: Family) -> Result<()> {
    let connect = || {
        patient(
            net.client
                .enter(|| TcpStream::connect(net.server.address(family, PORT)))?,
        )
    };
    for len in 1..=50 {
        let mut stream = connect()?;
        stream.write_all(&random(len))?;
        assert_eq!(read(&mut stream, len)?, random(len));
    }
    let (stream, message, mut echo) = (connect()?, random(16 << 20), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (&stream)
                .write_all(&message)
                .and_then(|()| stream.shutdown(std::net::Shutdown::Write))
        });
        (&stream).read_to_end(&mut echo)
    })?;
    assert!(echo == message);
    assert_eq!(net.server.counters()?.by_kernel(), 0);
    Ok(())
}

#[test]
fn the_servers_echo_for_a_kernel_client() -> Result<()> {
    for path in paths() {
        let net = Network::new()?;
        let rust = net
            .server
            .command(rust_example("xlio-socket", "ultra_server")?);
        let _server = start_echo(rust.words(format!("veth0:{path} 0.0.0.0:{PORT}")))?;
        use_echo_server(&net, Family::V4)?;

        let net = Network::new()?;
        let linked = c_program(
            &net.server,
            "xlio-preload/examples/ultra_server.c",
            "-lxlio",
        )?;
        let c = net
            .server
            .command(linked)
            .env("XLIO_INTERFACES", format!("veth0:{path}"));
        let server = start_echo(c.arg(PORT.to_string()))?;
        Family::ALL
            .into_iter()
            .try_for_each(|family| use_echo_server(&net, family))?;
        assert_eq!(server.stderr(), "");
    }
    Ok(())
}

#[test]
fn the_clients_are_echoed_by_a_kernel_server() -> Result<()> {
    for (path, family) in paths().zip(Family::ALL) {
        let net = Network::new()?;
        let address = net.server.address(family, PORT);
        let _server = start_echo(probe(&net.server, format!("echo {address}")))?;
        let rust = net
            .client
            .command(rust_example("xlio-socket", "ultra_client")?);
        let c = net.client.command(c_program(
            &net.client,
            "xlio-preload/examples/ultra_client.c",
            "-fPIE -pie",
        )?);
        for client in [
            rust.words(format!("veth0:{path} {address}")),
            c.words(format!("{} {PORT}", address.ip())).path(path),
        ] {
            assert_eq!(client.run()?.stdout, "4000000 bytes echoed\n");
        }
        assert_eq!(net.client.counters()?.by_kernel(), 0);
    }
    Ok(())
}

#[test]
fn every_entry_of_the_table_works_linked_preloaded_and_loaded() -> Result<()> {
    for (way, path) in [
        ("linked", Path::Packet),
        ("preloaded", Path::Xdp),
        ("dlopen", Path::Packet),
    ] {
        if !path.is_testable() {
            continue;
        }
        let net = Network::new()?;
        let address = net.server.address(Family::V4, PORT);
        let _server = start_echo(probe(&net.server, format!("echo {address}")))?;
        let flags = if way == "linked" {
            "-Wl,--no-as-needed -lxlio"
        } else {
            ""
        };
        let mut program = net.client.command(c_program(
            &net.client,
            "tests/tests/e2e/ultra/api.c",
            flags,
        )?);
        if way == "preloaded" {
            program = program.preload();
        }
        let mut process = program
            .words(format!("{way} {} {PORT}", address.ip()))
            .env("XLIO_INTERFACES", format!("veth0:{path}"))
            .env(
                "XLIO_INLINE_CONFIG",
                "adopt_after=0; external_memory_limit=20mb",
            )
            .spawn()?;
        process.wait_for_stdout("listening")?;
        let mut stream = patient(
            net.server
                .enter(|| TcpStream::connect(net.client.address(Family::V4, PORT)))?,
        )?;
        stream.write_all(b"hello")?;
        assert_eq!(read(&mut stream, 5)?, b"moved");
        let output = process.wait()?.success()?;
        assert!(
            stream.read(&mut [0]).is_err(),
            "the end of its group resets it"
        );

        let said = |text: &str| {
            output
                .stderr
                .lines()
                .filter(|line| line.contains(text))
                .count()
        };
        assert_eq!(
            said("add_conf_rule:1: \"nonsense\" is not a role"),
            1,
            "{output}"
        );
        assert_eq!(
            said("path=kernel reason=an acceleration rule says so"),
            1,
            "{output}"
        );
        assert_eq!(
            said("path=kernel reason=its thread was given"),
            1,
            "{output}"
        );
        assert_eq!(
            said("path=kernel reason=it was given SO_XLIO_SHUTDOWN_RX"),
            1,
            "{output}"
        );
        assert_eq!(said("tx_bytes=4"), 1, "{output}");
    }
    Ok(())
}

#[test]
fn the_headers_suit_c_plus_plus_and_each_other() -> Result<()> {
    let host = Host::alone()?;
    let includes = "#include <mellanox/xlio_extra.h>\n#include <mellanox/xlio.h>\n#include <mellanox/xlio_types.h>";
    let uses = "int main() { ring_logic_t logic = RING_LOGIC_PER_USER_ID; return xlio_get_api() || logic != 11; }";
    std::fs::write(host.dir().join("user.cc"), format!("{includes}\n{uses}\n"))?;
    let compile = host
        .command("c++")
        .words("-Wall -Wextra -Werror -pedantic user.cc");
    compile
        .arg(format!("-I{ROOT}/xlio-preload/include"))
        .run()?;
    host.command(host.dir().join("a.out")).run().map(drop)
}

#[test]
fn the_examples_run_on_mlx5_and_send_from_their_own_memory() -> Result<()> {
    let net = Network::builder().adapters().build()?;
    let rust = net.on_adapters(
        net.server
            .command(rust_example("xlio-socket", "ultra_server")?),
        false,
    )?;
    let server = start_echo(rust.words(format!("veth0:mlx5 0.0.0.0:{PORT}")))?;
    use_echo_server(&net, Family::V4)?;
    drop(server);
    let by_listener = net.adapters()?.record(0).rules_by_main_thread;

    let address = net.client.address(Family::V6, PORT);
    let _server = start_echo(probe(&net.client, format!("echo {address}")))?;
    // The second has the example register its message with libibverbs, in the socket's domain.
    let own = format!(
        "-Dxlio_socket_register_memory=own -include {ROOT}/tests/tests/e2e/ultra/own_key.h -libverbs"
    );
    for flags in ["-fPIE -pie", &own] {
        let client = net.server.command(c_program(
            &net.server,
            "xlio-preload/examples/ultra_client.c",
            flags,
        )?);
        let client = net
            .on_adapters(client, true)?
            .env("XLIO_RELAXED_ORDERING", "1");
        let client = client.env("XLIO_TRACELEVEL", "details");
        let output = client.words(format!("{} {PORT}", address.ip())).run()?;
        assert_eq!(output.stdout, "4000000 bytes echoed\n");
        assert!(!output.stderr.contains("path=kernel"), "{output}");
        let record = net.adapters()?.record(0);
        assert_eq!(record.rules_by_main_thread, by_listener);
        let &(start, len, access) = record
            .registrations
            .iter()
            .rfind(|region| region.1 == 4000)
            .unwrap();
        assert!(
            access == 0 && (start..start + len).contains(&record.last_pointer),
            "{record:?}"
        );
    }
    // Acknowledgments that were still under way when a program ended draw resets.
    let sent = net.server.counters()?;
    assert_eq!(sent.by_kernel(), sent.tcp_out_rsts);
    Ok(())
}

/// Runs `test` on each kind of ring, with a C program of the server's that links libibverbs.
fn with_libibverbs(source: &str, test: impl Fn(&Network, Command<'_>) -> Result<()>) -> Result<()> {
    for ring in ["mlx5", "packet", "xdp"] {
        if ring == "xdp" && !require_root("xdp") {
            continue;
        }
        let net = match ring {
            "mlx5" => Network::builder().adapters().build()?,
            _ => Network::new()?,
        };
        let program = net
            .server
            .command(c_program(&net.server, source, "-lxlio -libverbs")?);
        let program = match ring {
            "mlx5" => net.on_adapters(program, false)?,
            _ => program,
        };
        let program = program.env("XLIO_INTERFACES", format!("veth0:{ring}"));
        test(&net, program).context(ring)?;
        assert_eq!(net.server.counters()?.by_kernel(), 0, "{ring}");
    }
    Ok(())
}

#[test]
fn one_registration_serves_every_group_and_outlives_them() -> Result<()> {
    with_libibverbs("tests/tests/e2e/ultra/domain.c", |net, program| {
        let address = net.client.address(Family::V4, PORT);
        let _server = start_echo(probe(&net.client, format!("echo {address}")))?;
        let output = program.words(format!("{} {PORT}", address.ip())).run()?;
        ensure!(
            output.stdout == "done\n" && output.stderr.is_empty(),
            "{output}"
        );
        Ok(())
    })
}

#[test]
fn the_sequences_of_a_storage_target_work() -> Result<()> {
    with_libibverbs("tests/tests/e2e/ultra/storage.c", |net, program| {
        let (address, peer) = (
            net.server.address(Family::V4, PORT),
            net.client.ip(Family::V4),
        );
        let mut target = program
            .words(format!("{} {peer} {PORT}", address.ip()))
            .spawn()?;
        target.wait_for_stdout("listening")?;
        let mut stream = super::patient(net.client.enter(|| TcpStream::connect(address))?)?;
        stream.write_all(b"ping")?;
        let answer = std::io::read_to_string(stream);
        target.signal(xlio_tests::Signal::USR1)?;
        let output = target.wait()?;
        ensure!(
            output.stdout.ends_with("done\n") && output.stderr.is_empty(),
            "{output}"
        );
        assert_eq!(answer?, "first,second,third");
        Ok(())
    })
}
