//! Worker-threads mode. The differential suite runs in it too.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use xlio_tests::{Family, wait_until};

use super::Program;
use super::waiting::status;
use crate::PORT;

impl Program {
    /// Each worker's directory in `/proc`, in order.
    fn workers(&self, count: usize) -> Result<Vec<PathBuf>> {
        let mut workers = Vec::new();
        wait_until("the workers have started", || {
            let tasks = std::fs::read_dir(format!("/proc/{}/task", self.process.id()))?.flatten();
            let named =
                tasks.filter_map(|task| Some((status(task.path(), "Name:").ok()?, task.path())));
            workers = named
                .filter(|(name, _)| name.starts_with("xlio-worker-"))
                .collect();
            Ok(workers.len() == count)
        })?;
        workers.sort();
        Ok(workers.into_iter().map(|(_, task)| task).collect())
    }

    /// The worker of each connection so far, by the log.
    fn assignments(&self) -> String {
        let log = self.process.stderr();
        log.lines()
            .filter_map(|line| Some(line.split_once(" worker=")?.1))
            .collect()
    }

    /// Runs `code`, in which `dial()` makes a connection and adds it to the list `all`.
    fn dial(&mut self, code: &str) -> Result<TcpListener> {
        let address = self.net.server.address(Family::V4, PORT);
        let listener = self.net.server.enter(|| TcpListener::bind(address))?;
        let connect = format!("s.connect(('{}', {PORT}))", address.ip());
        self.run(&format!(
            "all = []|def dial(s=None):| s = s or socket()| {connect}| all.append(s)"
        ))?;
        self.run(code)?;
        Ok(listener)
    }
}

const UNEVEN: &str = "for _ in range(6): dial()|for s in all[1::3]: s.setsockopt(SOL_SOCKET, SO_LINGER, b'\\1' + bytes(7)); s.close()|for _ in range(3): dial()";

#[test]
fn worker_policy() -> Result<()> {
    for (policy, expected) in [("round_robin", "012012012"), ("least_loaded", "012012110")] {
        let mut program = Program::start(&format!(
            "worker_threads=3; worker_policy={policy}; log.level=details"
        ))?;
        let _listener = program.dial(UNEVEN)?;
        assert_eq!(program.assignments(), expected);
    }
    Ok(())
}

#[test]
fn sockets_with_one_user_id_share_a_worker() -> Result<()> {
    let mut program = Program::start("worker_threads=3; log.level=details")?;
    let option = "s.setsockopt(SOL_SOCKET, 2810, __import__('struct').pack('4I', 1, 11, user, 0))";
    let _listener = program.dial(&format!(
        "for user in 5, 5, 4, 5:| s = socket()| {option}| dial(s)"
    ))?;
    assert_eq!(program.assignments(), "2212");
    Ok(())
}

#[test]
fn worker_cpus() -> Result<()> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..1024)
        .filter(|&cpu| allowed.is_set(cpu))
        .take(2)
        .map(|cpu| cpu.to_string())
        .collect();
    let mut program = Program::start(&format!("worker_threads=3; worker_cpus={}", cpus.join(",")))?;
    let _peer = program.connect()?;
    for (task, cpu) in program.workers(3)?.iter().zip(cpus.iter().cycle()) {
        wait_until("the worker is pinned", || {
            Ok(status(task, "Cpus_allowed_list:")? == *cpu)
        })?;
    }
    Ok(())
}

/// Only the worker is left to move the data, since housekeeping leaves its engine alone.
#[test]
fn worker_threads_carry_traffic_while_the_program_is_elsewhere_and_then_sleep() -> Result<()> {
    const LEN: usize = 300_000;
    let mut program = Program::start("worker_threads=1")?;
    let mut peer: TcpStream = program.connect()?;
    let worker = program.workers(1)?.remove(0);
    program.net.set_loss(100.0)?;
    program.run(&format!("s.sendall(b'x' * {LEN})"))?;
    program.net.set_loss(0.0)?;
    peer.set_read_timeout(Some(Duration::from_secs(30)))?;
    peer.read_exact(&mut vec![0; LEN])?;
    peer.write_all(&[7; 30_000])?;
    wait_until("all is acknowledged", || Ok(unacknowledged(&peer) == 0))?;
    assert_eq!(program.run("result = len(s.recv(99999))")?, "30000");

    let switches = || status(&worker, "voluntary_ctxt_switches:");
    wait_until("the worker sleeps through a while", || {
        let before = switches()?;
        std::thread::sleep(Duration::from_millis(300));
        Ok(before == switches()? && status(&worker, "State:")?.starts_with('S'))
    })?;
    assert!(program.net.client.counters()?.bypassed());
    Ok(())
}

fn unacknowledged(stream: &TcpStream) -> libc::c_int {
    let mut len = 0;
    // SAFETY: this request writes one int.
    unsafe {
        libc::ioctl(
            std::os::fd::AsRawFd::as_raw_fd(stream),
            libc::TIOCOUTQ,
            &raw mut len,
        )
    };
    len
}

/// On one processor the worker cannot run while the program fills its queue.
#[test]
fn a_full_queue_pushes_back_and_drops_nothing() -> Result<()> {
    const COUNT: usize = 200_000;
    let mut program = Program::start("worker_threads=1")?;
    program.run("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")?;
    let mut peer = program.connect()?;
    let worker = program.workers(1)?.remove(0);
    let id = worker.file_name().unwrap().display();
    program.run(&format!(
        "os.sched_setscheduler({id}, os.SCHED_IDLE, os.sched_param(0))"
    ))?;
    let message: Vec<u8> = (0..COUNT).map(|index| (index % 251) as u8).collect();
    program.begin(&format!(
        "got = bytes(s.recv(1)[0] for _ in range({COUNT}))|for byte in got: s.send(bytes([byte]))"
    ))?;
    peer.write_all(&message)?;
    let mut echo = vec![0; COUNT];
    peer.set_read_timeout(Some(Duration::from_secs(60)))?;
    peer.read_exact(&mut echo)?;
    let mut reader = xlio_stats::Reader::open(program.process.id())?;
    reader.ask(&Default::default())?;
    let records = reader.answer(Duration::from_secs(60))?.unwrap_or_default();
    assert!(
        records
            .iter()
            .any(|record| record.count("queue_full") > Some(0)),
        "{records:?}"
    );
    assert!(echo == message && program.net.client.counters()?.bypassed());
    Ok(())
}
