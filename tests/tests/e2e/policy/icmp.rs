//! The firewall judges the ICMP errors that reach a connection through its ring.

use anyhow::Result;

use super::everywhere;

/// Runs on the peer's host, and answers the next segment of data with "fragmentation needed".
const TOO_BIG: &str = r#"
import socket, struct, sys
segments = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
print("ready", flush=True)
while len(quoted := segments.recv(100)) < 100:
    pass
message = struct.pack("!BBHHH", 3, 4, 0, 0, int(sys.argv[1])) + quoted[:28]
checksum = 0xffff - sum(struct.unpack("!18H", message)) % 0xffff
errors = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)
errors.sendto(message[:2] + struct.pack("!H", checksum) + message[4:], (socket.inet_ntoa(quoted[12:16]), 0))
"#;

const SEGMENT_SIZE: &str = "s.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)";

#[test]
fn only_an_accepted_error_lowers_the_path_mtu() -> Result<()> {
    everywhere(|rig| {
        let mut subject = rig.subject()?;
        subject.run("s = tcp()")?;
        for (input, mtu, expected) in [
            ("icmp type destination-unreachable drop", 1200, 1448),
            (
                "ct state established,related accept; ip protocol icmp drop",
                1300,
                1248,
            ),
        ] {
            rig.filter(input, "")?;
            subject.bypasses("s")?;
            // Without an acknowledgment, the quoted segment stays in flight.
            let peer = |rules: &str| rig.net.client.command("nft").arg(rules).run();
            peer(
                "add table inet p { chain o { type filter hook output priority 0; ip protocol tcp drop; }; }",
            )?;
            let python = rig.net.client.command("python3");
            let mut router = python
                .args(["-S", "-c", TOO_BIG, &mtu.to_string()])
                .spawn()?;
            router.wait_for_stdout("ready")?;
            subject.run("s.send(bytes(200))")?;
            router.wait()?;
            std::thread::sleep(std::time::Duration::from_millis(100));
            xlio_tests::wait_until("the segment size is as on the kernel", || {
                Ok(subject.run(SEGMENT_SIZE)? == expected.to_string())
            })?;
            peer("delete table inet p")?;
            subject.run("s.recv(200, socket.MSG_WAITALL); s = tcp()")?;
        }
        Ok(())
    })
}
