//! Preloading kills no program, whatever else is in its process, and misses none of glibc's names.

mod inline_calls;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use xlio_tests::{Family, Network, Path, library};

use crate::ultra::c_program;
use crate::{PORT, counted, echo, probe, start_echo};

/// Makes 1,000 exchanges with `sys.argv[1]`, waiting and sending in several ways. `sys.argv[2]` runs first.
const CLIENT: &str = "
import ctypes, fcntl, os, select, signal, socket, sys, termios
exec(sys.argv[2])
s = socket.create_connection((sys.argv[1], 5201))
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.raise_signal(signal.SIGUSR1)
waits = [select.poll(), select.epoll()]
for wait in waits: wait.register(s, select.POLLIN)
for i in range(1000):
    s.sendmsg([b'%8d' % i])
    assert waits[i % 2].poll() and select.select([s], [], [])[0]
    assert fcntl.ioctl(s, termios.FIONREAD, bytes(4)) == (8).to_bytes(4, sys.byteorder)
    os.close(os.dup(s.fileno()))
    assert s.recv(8) == b'%8d' % i
";

/// Runs the client after the words of `launcher`. Gives its log, and whether it bypassed the kernel.
fn client(net: &Network, launcher: &[&str], prelude: &str) -> Result<(String, bool)> {
    let address = net.server.address(Family::V4, PORT);
    let _server = start_echo(probe(&net.server, format!("echo {address}")))?;
    let python = (net.client.command("env").args(launcher))
        .args([
            "python3",
            "-S",
            "-c",
            CLIENT,
            &address.ip().to_string(),
            prelude,
        ])
        .path(Path::Packet);
    let (output, sent) = counted(&net.client, python)?;
    Ok((output.stderr, sent.bypassed()))
}

#[test]
fn every_public_name_of_a_replaced_function_is_replaced() -> Result<()> {
    let net = Network::new()?;
    let symbols = |file: &str| {
        net.client
            .command("nm")
            .words("-D --defined-only")
            .arg(file)
            .run()
    };
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let libc = (maps
        .split_whitespace()
        .find(|word| word.ends_with("/libc.so.6")))
    .context("no glibc")?;
    let (ours, theirs) = (
        symbols(&library()?.to_string_lossy())?.stdout,
        symbols(libc)?.stdout,
    );
    let ours: BTreeSet<_> = ours
        .lines()
        .filter_map(|line| line.split(' ').nth(2))
        .collect();
    let mut by_address = BTreeMap::<_, Vec<_>>::new();
    for line in theirs
        .lines()
        .filter(|line| !line.ends_with("GLIBC_PRIVATE"))
    {
        if let [address, _, name, ..] = line.split([' ', '@']).collect::<Vec<_>>()[..] {
            by_address.entry(address).or_default().push(name);
        }
    }
    by_address.retain(|_, names| names.iter().any(|name| ours.contains(name)));
    assert!(by_address.len() > 100);
    let missed: Vec<_> = by_address
        .values()
        .flatten()
        .filter(|name| !ours.contains(*name))
        .collect();
    assert!(missed.is_empty(), "{missed:?}");
    Ok(())
}

#[test]
fn a_second_preloaded_library_costs_no_acceleration() -> Result<()> {
    let net = Network::new()?;
    let second = c_program(
        &net.client,
        "tests/tests/e2e/preloading/second.c",
        "-shared -fPIC",
    )?;
    let both = format!("LD_PRELOAD={} {}", library()?.display(), second.display());
    assert_eq!(client(&net, &[&both], "")?, (String::new(), true));
    Ok(())
}

#[test]
fn direct_calls_count_towards_adoption_and_never_reach_an_adopted_socket() -> Result<()> {
    let net = Network::new()?;
    let _server = start_echo(echo(&net))?;
    let source = "tests/tests/e2e/preloading/direct.c";
    let program = c_program(&net.client, source, "-pthread")?;
    let log = net.client.dir().join("log");
    for scenario in ["count", "duplicate", "replace", "fork", "thread", "handler"] {
        std::fs::write(&log, "")?;
        let command = (net.client.command(&program))
            .words(format!("{} {PORT} {scenario}", net.server.ip(Family::V4)))
            .path(Path::Packet)
            .env("XLIO_ADOPT_AFTER", "200")
            .env("XLIO_TRACELEVEL", "details")
            .env("XLIO_LOG_FILE", "log");
        let (_, sent) = counted(&net.client, command)
            .with_context(|| std::fs::read_to_string(&log).unwrap_or_default())?;
        assert!(sent.frames > sent.by_kernel() + 400, "{scenario}: {sent:?}");
    }
    Ok(())
}

#[test]
fn a_program_under_valgrind_is_accelerated() -> Result<()> {
    let is_under_it = "assert 'vgpreload' in open('/proc/self/maps').read()";
    // `python3` may be a script that starts the interpreter, which valgrind would not follow.
    let net = Network::new()?;
    let ask = "import os, sys; print(os.path.dirname(sys.executable), os.environ['PATH'], sep=':')";
    let found = net.client.command("python3").args(["-c", ask]).run()?;
    let path = format!("PATH={}", found.stdout.trim());
    let valgrind = [&path, "valgrind", "--quiet", "--tool=none"];
    let (log, bypassed) = client(&net, &valgrind, is_under_it)?;
    assert!(bypassed, "{log}");
    Ok(())
}

#[test]
fn a_sanitizer_reports_nothing() -> Result<()> {
    let net = Network::new()?;
    let address = net.server.address(Family::V4, PORT);
    let _server = start_echo(probe(&net.server, format!("echo {address}")))?;
    for (sanitizer, is_accelerated) in [
        ("address,undefined", true),
        ("thread", false),
        ("thread -static-libtsan", false),
    ] {
        let (source, flags) = (
            "tests/tests/e2e/preloading/sanitized.c",
            format!("-pthread -fsanitize={sanitizer}"),
        );
        let program = c_program(&net.client, source, &flags)?;
        // Older sanitizers fail to start where addresses are randomised widely.
        let client = net.client.command("setarch").arg("-R").arg(program);
        let (output, sent) = counted(
            &net.client,
            client.arg(address.ip().to_string()).path(Path::Packet),
        )?;
        assert_eq!(
            (&*output.stderr, sent.bypassed()),
            ("", is_accelerated),
            "{sanitizer}"
        );
    }
    Ok(())
}

#[test]
fn an_inherited_seccomp_filter_kills_nothing() -> Result<()> {
    for (number, name) in [
        (libc::SYS_bpf, Some("bpf")),
        (libc::SYS_memfd_create, Some("memfd_create")),
        (libc::SYS_reboot, None),
    ] {
        let net = Network::new()?;
        let filter = c_program(&net.client, "tests/tests/e2e/preloading/filter.c", "")?;
        let launcher = [&*filter.to_string_lossy(), &number.to_string()].map(str::to_owned);
        let (log, bypassed) = client(&net, &[&launcher[0], &launcher[1]], "")?;
        assert_eq!(bypassed, name.is_none(), "{log}");
        assert!(
            name.is_none_or(|name| log.contains(&format!("for calling {name}"))),
            "{log}"
        );
    }
    Ok(())
}

/// Defines `syscall`, which is found by version so that the library does not see its calls.
const UNSEEN: &str = "
libc = ctypes.CDLL('libc.so.6')
libc.dlvsym.restype = ctypes.c_void_p
found = [libc.dlvsym(ctypes.c_void_p(libc._handle), b'syscall', it) for it in (b'GLIBC_2.2.5', b'GLIBC_2.17')]
syscall = ctypes.CFUNCTYPE(*[ctypes.c_long] * 3, ctypes.c_void_p, ctypes.c_long)(found[0] or found[1])
";

#[test]
fn sockets_that_may_be_used_past_the_c_library_stay_on_the_kernel() -> Result<()> {
    let [setup, read, write] = [libc::SYS_io_uring_setup, libc::SYS_read, libc::SYS_write];
    for (prelude, reason) in [
        (
            format!("assert syscall({setup}, 8, bytes(bytearray(120)), 0) >= 0"),
            "uses io_uring",
        ),
        (
            format!(
                "socket.socket.sendmsg = lambda s, it: (s.send(it[0][:4], socket.MSG_MORE), syscall({write}, s.fileno(), it[0][4:], 4))"
            ),
            "without the C library",
        ),
        (
            format!(
                "socket.socket.recv = lambda s, n: (it := bytes(bytearray(n)))[:syscall({read}, s.fileno(), it, n)]"
            ),
            "without the C library",
        ),
    ] {
        let settings = [
            "XLIO_TRACELEVEL=details",
            "XLIO_ADOPT_AFTER=",
            "XLIO_CHECK_INLINE_CALLS=0",
        ];
        let (log, bypassed) = client(&Network::new()?, &settings, &[UNSEEN, &prelude].concat())?;
        assert!(!bypassed && log.contains(reason), "{log}");
    }
    Ok(())
}

#[test]
fn a_ring_that_liburing_makes_after_the_adoption_can_use_the_socket() -> Result<()> {
    let net = Network::new()?;
    let address = net.server.address(Family::V4, PORT);
    let _server = start_echo(probe(&net.server, format!("echo {address}")))?;
    let source = "tests/tests/e2e/preloading/liburing.c";
    let client = (net.client)
        .command(c_program(&net.client, source, "-luring")?)
        .arg(address.ip().to_string())
        .env("XLIO_TRACELEVEL", "details");
    let (output, sent) = counted(&net.client, client.path(Path::Packet))?;
    assert!(sent.bypassed() && output.stderr.contains("uses io_uring"));
    Ok(())
}
