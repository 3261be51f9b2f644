//! Keys that change how the program and the housekeeping thread wait.

use std::fs;
use std::io::Write;
use std::net::UdpSocket;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use xlio_tests::{Family, wait_until};

use super::Program;
use crate::PORT;

/// Long enough for something to happen if it were going to.
const A_WHILE: Duration = Duration::from_millis(300);

pub(super) fn status(task: impl AsRef<std::path::Path>, field: &str) -> Result<String> {
    let status = fs::read_to_string(task.as_ref().join("status"))?;
    Ok(status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap_or_default()
        .trim()
        .to_owned())
}

/// Whether the program is still running, not sleeping, a while into `wait`.
fn spins(settings: &str, wait: &str) -> Result<bool> {
    let mut program = Program::start(settings)?;
    let mut peer = program.connect()?;
    program.begin(wait)?;
    sleep(A_WHILE);
    let mut running = 0;
    for _ in 0..20 {
        running += u32::from(
            status(format!("/proc/{}", program.process.id()), "State:")?.starts_with('R'),
        );
        sleep(Duration::from_millis(10));
    }
    peer.write_all(b"x")?;
    program.finish()?;
    Ok(running == 20)
}

const READ: &str = "s.recv(1)";
const SELECT: &str = "select.select([s], [], [])";

#[test]
fn a_blocking_read_hears_the_kernel_after_long_hearing_only_the_ring() -> Result<()> {
    let mut program = Program::start("blocking_rx_poll_usec=-1")?;
    let peer = program.bind_udp()?;
    (0..80).try_for_each(|_| peer.send(b"ring").map(drop))?;
    program.run("[s.recv(9) for _ in range(80)]")?;
    let looped = "socket(type=SOCK_DGRAM).sendto(b'lo', ('127.0.0.1', s.getsockname()[1]))";
    assert_eq!(
        program.run(&format!("{looped}|result = s.recv(9)"))?,
        "b'lo'"
    );
    Ok(())
}

#[test]
fn blocking_rx_poll_usec() -> Result<()> {
    assert!(!spins("iomux.poll_usec=-1", READ)?);
    assert!(spins("blocking_rx_poll_usec=-1", READ)?);
    Ok(())
}

#[test]
fn iomux_poll_usec() -> Result<()> {
    assert!(!spins("blocking_rx_poll_usec=-1", SELECT)?);
    assert!(spins("iomux.poll_usec=-1", SELECT)?);
    Ok(())
}

#[test]
fn profiles() -> Result<()> {
    assert!(spins("spec=latency", READ)?);
    Ok(())
}

#[test]
fn rx_kernel_fd_attention_level() -> Result<()> {
    for (level, expected) in [(5, 0..=5), (0, 30..=30)] {
        let mut program = Program::start(&format!("rx_kernel_fd_attention_level={level}"))?;
        let peer = program.bind_udp()?;
        for _ in 0..30 {
            peer.send(b"ring")?;
        }
        program
            .net
            .client
            .enter(|| UdpSocket::bind("127.0.0.1:0")?.send_to(b"kernel", ("127.0.0.1", PORT)))?;
        sleep(A_WHILE);
        let position: u32 = program
            .run("result = [s.recv(9) for _ in range(31)].index(b'kernel')")?
            .parse()?;
        assert!(
            expected.contains(&position),
            "at level {level}, the kernel's datagram came after {position}"
        );
    }
    Ok(())
}

#[test]
fn periodic_drain_msec() -> Result<()> {
    let visits = |period: u32| {
        let mut program = Program::start(&format!(
            "blocking_rx_poll_usec=-1, periodic_drain_msec={period}"
        ))?;
        let _peer = program.connect()?;
        program.begin(READ)?;
        sleep(3 * A_WHILE);
        let tasks = fs::read_dir(format!("/proc/{}/task", program.process.id()))?;
        let housekeeping = tasks.last().context("no threads")??.path();
        anyhow::Ok(status(housekeeping, "voluntary_ctxt_switches:")?.parse::<u32>()?)
    };
    let (often, seldom) = (visits(2)?, visits(10_000)?);
    assert!(often > 2 * seldom, "{often} and {seldom} wake-ups");
    Ok(())
}

#[test]
fn neighbor_update_interval_msec() -> Result<()> {
    for (interval, refreshed) in [(20, true), (3_600_000, false)] {
        let mut program = Program::start(&format!("update_interval_msec={interval}"))?;
        let _peer = program.connect()?;
        let entry = format!("{} dev veth0", program.net.server.ip(Family::V4));
        let ip = |arguments: String| program.net.client.command("ip").words(arguments).run();
        let is_refreshed = || {
            Ok(!ip(format!("neighbour show {entry}"))?
                .stdout
                .contains("STALE"))
        };
        ip(format!("neighbour change {entry} nud stale"))?;
        sleep(A_WHILE);
        wait_until("the neighbour is as expected", || {
            is_refreshed().map(|actual| actual == refreshed)
        })?;
    }
    Ok(())
}

#[test]
fn cpu_affinity() -> Result<()> {
    let ours = status("/proc/self", "Cpus_allowed_list:")?;
    let last = ours.rsplit([',', '-']).next().unwrap_or_default();
    for (cpus, expected) in [("-1", &*ours), (last, last)] {
        let mut program = Program::start(&format!("cpu_affinity={cpus}"))?;
        let _peer = program.connect()?;
        let id = program.process.id();
        wait_until("only the housekeeping thread is pinned", || {
            let tasks = fs::read_dir(format!("/proc/{id}/task"))?;
            let allowed = tasks
                .map(|task| status(task?.path(), "Cpus_allowed_list:"))
                .collect::<Result<Vec<_>>>()?;
            Ok(allowed == [&*ours, expected])
        })?;
    }
    Ok(())
}

#[test]
fn yield_on_poll() -> Result<()> {
    // A seccomp filter that ends the process at `sched_yield`. Had the library seen it being
    // installed, it would have left everything to the kernel, so the C library's own `dlsym` finds `prctl`.
    let trap = format!(
        "import ctypes, resource, struct|resource.setrlimit(resource.RLIMIT_CORE, (0, 0))|\
         code = ctypes.create_string_buffer(struct.pack('HBBI' * 4, 32, 0, 0, 0, 21, 0, 1, {}, 6, 0, 0, 1 << 31, 6, 0, 0, 0x7fff0000))|\
         libc = ctypes.CDLL('libc.so.6')|libc.dlvsym.restype = ctypes.c_void_p|\
         found = [libc.dlvsym(None, b'dlsym', it) for it in (b'GLIBC_2.2.5', b'GLIBC_2.17')]|\
         dlsym = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 2, ctypes.c_char_p)(found[0] or found[1])|\
         prctl = ctypes.CFUNCTYPE(*[ctypes.c_int] * 3, ctypes.c_char_p)(dlsym(libc._handle, b'prctl'))|\
         result = prctl(22, 2, struct.pack('HP', 4, ctypes.addressof(code)))",
        libc::SYS_sched_yield
    );
    for (polls, yields) in [(0, false), (10, true)] {
        let mut program = Program::start(&format!(
            "blocking_rx_poll_usec=0; iomux.poll_usec=-1; yield_on_poll={polls}"
        ))?;
        let _peer = program.connect()?;
        assert_eq!(program.run(&trap)?, "0");
        assert_eq!(
            program.run("select.select([s], [], [], 0.2)").is_err(),
            yields
        );
    }
    Ok(())
}
