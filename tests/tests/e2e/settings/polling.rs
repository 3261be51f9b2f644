//! Keys that change how much a call polls the ring, and how often it asks the kernel.
//!
//! Housekeeping may poll between two steps. So what a poll causes must happen every time, and what
//! the lack of one causes must happen at some time.

use std::io::Write;
use std::net::{TcpStream, UdpSocket};

use anyhow::Result;
use xlio_tests::wait_until;

use super::Program;

/// Housekeeping leaves the ring to the program for as long as it can.
const RARE_VISITS: &str = "periodic_drain_msec=10000";

#[test]
fn max_rx_poll_batch() -> Result<()> {
    // Whether one read finds a datagram that came behind 300 for another socket.
    let reader = |batch: u32| {
        let mut program = Program::start(&format!("max_rx_poll_batch={batch}, {RARE_VISITS}"))?;
        let connection = program.connect()?;
        program.run("first = s")?;
        let peer = program.bind_udp()?;
        anyhow::Ok((program, peer, connection))
    };
    let finds = |(program, peer, connection): &mut (Program, UdpSocket, TcpStream)| {
        (0..300).try_for_each(|_| peer.send(b"ahead").map(drop))?;
        connection.write_all(b"x")?;
        let found = program.run(
            "try: result = first.recv(1, MSG_DONTWAIT)|except BlockingIOError: first.recv(1)",
        )?;
        anyhow::Ok(found == "b'x'")
    };
    let (mut few, mut many) = (reader(1)?, reader(1000)?);
    wait_until("a small batch leaves it", || Ok(!finds(&mut few)?))?;
    for _ in 0..5 {
        assert!(finds(&mut many)?);
    }
    Ok(())
}

#[test]
fn skip_cq_on_rx() -> Result<()> {
    for mode in ["disable", "enable", "enable_epoll_only"] {
        let mut program = Program::start(&format!("skip_cq_on_rx={mode}, {RARE_VISITS}"))?;
        let mut peer = program.connect()?;
        let mut first_read = || {
            peer.write_all(b"a")?;
            program.run("select.select([s], [], [])")?;
            peer.write_all(b"b")?;
            // A read that finds nothing polls, so it gets the rest.
            program.run("result = s.recv(2)|if result == b'a': s.recv(1, MSG_DONTWAIT)")
        };
        if mode == "disable" {
            assert_eq!(first_read()?, "b'ab'");
        } else {
            wait_until("a read does not poll", || Ok(first_read()? == "b'a'"))?;
        }
    }
    Ok(())
}

#[test]
fn iomux_skip_os() -> Result<()> {
    // The most calls that miss a pipe's event, after many that found only the socket ready.
    let count_misses = "result = 0|for _ in range(200):\
        | for _ in range(80): e.poll(0)\
        | os.write(w, b'x'); misses = 0\
        | while len(e.poll(0)) < 2: misses += 1\
        | os.read(r, 1); result = max(result, misses)";
    for (calls, misses) in [(1, false), (0, true)] {
        let mut program = Program::start(&format!("skip_os={calls}"))?;
        let _peer = program.connect()?;
        program.run("e = select.epoll()|r, w = os.pipe()|e.register(s, select.EPOLLOUT)|e.register(r, select.EPOLLIN)")?;
        assert_eq!(program.run(count_misses)? != "0", misses, "{calls}");
    }
    Ok(())
}

#[test]
fn iomux_poll_os_ratio() -> Result<()> {
    // The share of a spin that the kernel gets. Each look at so many descriptors takes microseconds.
    let spin = "p = select.poll()|p.register(s, select.POLLIN)|pipe = os.pipe()\
        |for _ in range(100): p.register(os.dup(pipe[0]), select.POLLIN)\
        |start = os.times()|while time.process_time() < start.user + start.system + 0.25: p.poll(50)\
        |result = (os.times().system - start.system) / 0.25";
    let share = |ratio: u32| {
        let mut program = Program::start(&format!("iomux.poll_usec=-1, poll_os_ratio={ratio}"))?;
        let _peer = program.connect()?;
        anyhow::Ok(program.run(spin)?.parse::<f64>()?)
    };
    // The kernel only samples that time, and adds other processes' interrupts to it.
    wait_until("the default has twice the share of the rarest", || {
        Ok(share(10)? > 2.0 * share(0)?)
    })
}
