//! Keys that write counters and frames to files.

use std::fs;
use std::io::{Read, Write};

use anyhow::Result;
use xlio_tests::wait_until;

use super::Program;

impl Program {
    fn file(&self, name: &str) -> String {
        let name = name.replace("%d", &self.process.id().to_string());
        fs::read_to_string(self.net.client.dir().join(name)).unwrap_or_default()
    }

    /// The fields of the frames in `frames.pcapng` that match a filter.
    fn captured(&self, filter: &str, field: &str) -> Result<Vec<String>> {
        let tshark = self
            .net
            .client
            .command("tshark")
            .words("-n -r frames.pcapng -T fields -o tcp.check_checksum:TRUE");
        let output = tshark.args(["-Y", filter, "-e", field]).run()?;
        Ok(output.stdout.lines().map(Into::into).collect())
    }
}

#[test]
fn capture_is_read_by_tshark_and_shared_with_a_child() -> Result<()> {
    let mut program = Program::start("capture.file_path=frames.pcapng")?;
    let mut peer = program.connect()?;
    program.run("s.send(b'out')")?;
    peer.write_all(b"in")?;
    program.run("s.recv(2)")?;
    let address = peer.local_addr()?;
    let listener = program
        .net
        .server
        .enter(|| std::net::TcpListener::bind((address.ip(), 81)))?;
    program.run(&format!("if os.fork() == 0:| c = create_connection(('{}', 81))| c.send(b'kid')| os._exit(0)|os.wait()", address.ip()))?;
    listener.accept()?.0.read_exact(&mut [0; 3])?;
    let sound = "frame.packet_flags_direction == 1 || tcp.checksum.status == 1";
    let payloads = program.captured(&format!("tcp.len > 1 && ({sound})"), "tcp.payload")?;
    assert_eq!(payloads, ["6f7574", "696e", "6b6964"]);
    Ok(())
}

#[test]
fn capture_spares_other_files_and_the_program() -> Result<()> {
    let mut program = Program::start("capture.file_path=notes")?;
    program.run("with open('notes', 'w') as f: f.write('mine')")?;
    program.connect()?;
    assert_eq!(program.file("notes"), "mine");
    assert!(program.process.stderr().contains("it holds something else"));

    let mut program = Program::start("capture.file_path=frames.pcapng")?;
    let mut peer = program.connect()?;
    program.run("import resource, signal|signal.signal(signal.SIGXFSZ, signal.SIG_DFL)|resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))")?;
    program.run("s.sendall(bytes(8000))")?;
    peer.read_exact(&mut [0; 8000])?;
    assert!(program.process.stderr().contains("the capture ends here"));
    Ok(())
}

#[test]
fn tso_enable_and_max_size() -> Result<()> {
    for (settings, expected) in [
        ("", 1..=2),
        ("tso.max_size=5000", 3..=6),
        ("tso.enable=off", 9..=12),
    ] {
        // A delayed ACK or a tail loss probe may add a frame to one try.
        wait_until(&format!("{settings:?} gives {expected:?} frames"), || {
            let mut program = Program::start(settings)?;
            let mut peer = program.connect()?;
            let before = program.net.client.counters()?;
            program.run("s.sendall(bytes(12000))")?;
            peer.read_exact(&mut [0; 12000])?;
            let frames = (program.net.client.counters()? - before).frames;
            assert!(frames >= *expected.start(), "{settings}: {frames} frames");
            Ok(expected.contains(&frames))
        })?;
    }
    Ok(())
}

#[test]
fn stats_file_path() -> Result<()> {
    let mut program = Program::start("stats.file_path=closed.%d")?;
    let _peer = program.connect()?;
    assert_eq!(program.file("closed.%d"), "");
    program.run("s.close()")?;
    let lines = program.file("closed.%d");
    assert!(
        lines.lines().count() == 1
            && lines.contains("path=packet")
            && lines.contains("rx_bytes=2 tx_bytes=2"),
        "{lines}"
    );
    Ok(())
}

#[test]
fn report_mode_and_file_path() -> Result<()> {
    for (mode, flood, expected) in [
        ("enable", 0, "engine id=0"),
        ("auto", 0, ""),
        ("auto", 400, "advice: udp_overflows="),
        ("disable", 400, ""),
    ] {
        let mut program =
            Program::start(&format!("report.mode={mode}; report.file_path=report.%d"))?;
        let peer = program.bind_udp()?;
        program.run("s.setsockopt(SOL_SOCKET, SO_RCVBUF, 4096)")?;
        (0..flood).try_for_each(|_| peer.send(&[0; 1400]).map(drop))?;
        program.begin("select.select([], [s], [], 0)|time.sleep(0.3)|os._exit(0)")?;
        let id = program.process.id();
        wait_until("it exits", || {
            Ok(!program.net.client.processes().contains(&id))
        })?;
        let report = program.file("report.%d");
        assert!(
            report.contains(expected) && report.is_empty() == expected.is_empty(),
            "{mode}: {report}"
        );
    }
    Ok(())
}

#[test]
fn mc_loopback() -> Result<()> {
    for (settings, expected) in [("", "[1, 1]"), ("mc_loopback=false", "[0, 0]")] {
        let code = "s = socket(AF_INET6, SOCK_DGRAM)|result = [s.getsockopt(IPPROTO_IP, IP_MULTICAST_LOOP), s.getsockopt(IPPROTO_IPV6, IPV6_MULTICAST_LOOP)]";
        assert_eq!(Program::start(settings)?.run(code)?, expected);
    }
    Ok(())
}
