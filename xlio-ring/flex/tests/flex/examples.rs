//! The examples, between namespaces.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::net::UdpSocket;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, Mac};
use xlio_tests::{Family, Host, Network, guest};

/// `cargo test` builds them, unless it is told to build only some targets.
fn example(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?
        .with_file_name("../examples")
        .join(name);
    ensure!(
        path.exists(),
        "run `cargo build -p xlio-flex --examples` first"
    );
    Ok(path)
}

fn ip(host: &Host, lines: &str) -> Result<()> {
    fs::write(host.dir().join("batch"), lines)?;
    host.command("ip").words("-batch batch").run().map(drop)
}

/// From the 3GPP's "Specification of the 3GPP Confidentiality and Integrity Algorithms 128-EEA3 &
/// 128-EIA3, Document 3: Implementor's Test Data": sets 1 and 2 of EEA3, and 1 to 3 of EIA3.
const VECTORS: [(&str, &str); 6] = [
    (
        "eea3 173d14ba5003731d7a60049470f00a29 66035492 f 0 193 6cf65340735552ab0c9752fa6f9025fe0bd675d9005875b200000000",
        "a6c85fc66afb8533aafc2518dfe784940ee1e4b030238cc800000000",
    ),
    (
        "eea3 e5bd3ea0eb55ade866c6ac58bd54302a 56823 18 1 800 \
         14a8ef693d678507bbe7270a7f67ff5006c3525b9807e467c4e56000ba338f5d429559036751822246c80d3b38f07f4be2d8\
         ff5805f5132229bde93bbbdcaf382bf1ee972fbf9977bada8945847a2a6c9ad34a667554e04d1f7fa2c33241bd8f01ba220d",
        "131d43e0dea1be5c5a1bfd971d852cbf712d7b4f57961fea3208afa8bca433f456ad09c7417e58bc69cf8866d1353f74865e\
         80781d202dfb3ecff7fcbc3b190fe82a204ed0e350fc0f6f2613b2f2bca6df5a473a57a4a00d985ebad880d6f23864a07b01",
    ),
    (
        "eia3 00000000000000000000000000000000 0 0 0 1 00000000",
        "c8a9595e",
    ),
    (
        "eia3 00000000000000000000000000000000 0 0 0 33 00000000",
        "refused",
    ),
    (
        "eia3 47054125561eb2dda94059da05097850 561eb2dd 14 0 90 000000000000000000000000",
        "6719a088",
    ),
    (
        "eia3 c9e6cec4607c72db000aefa88385ab0a a94059da a 1 577 \
         983b41d47d780c9e1ad11d7eb70391b1de0b35da2dc62f83e7b78d6306ca0ea07e941b7be91348f9fcb170e2217fecd97f9f\
         68adb16e5d7d21e569d280ed775cebde3f4093c5388100000000",
        "fae8ff0b",
    ),
];

fn requests(host: &Host) -> Result<File> {
    let path = host.dir().join("requests");
    fs::write(&path, VECTORS.map(|(request, _)| request).join("\n"))?;
    Ok(File::open(path)?)
}

fn check_replies(replies: &str) {
    assert_eq!(
        replies.lines().collect::<Vec<_>>(),
        VECTORS.map(|(_, reply)| reply)
    );
}

#[test]
fn the_cipher_gives_the_3gpp_results_over_tcp() -> Result<()> {
    let (net, program) = (Network::new()?, example("zuc_cipher")?);
    let mut server = net
        .server
        .command(&program)
        .words(format!("serve tcp {}", net.server.ip(Family::V4)))
        .spawn()?;
    server.wait_for_stdout("\n")?;
    for _ in 0..2 {
        let client = net.client.command(&program).words(format!(
            "ask {} {}",
            server.stdout(),
            net.client.ip(Family::V4)
        ));
        check_replies(&client.stdin(requests(&net.client)?).run()?.stdout);
    }
    Ok(())
}

#[test]
fn the_cipher_gives_them_on_soft_roce() -> Result<()> {
    guest::test(|| {
        let (program, node, scratch) = (
            example("zuc_cipher")?,
            guest::ADDRESS.to_string(),
            Host::alone()?,
        );
        let mut server = Command::new(&program)
            .args(["serve", "verbs", &node])
            .stdout(Stdio::piped())
            .spawn()?;
        let mut address = String::new();
        std::io::BufRead::read_line(
            &mut std::io::BufReader::new(server.stdout.as_mut().context("no output")?),
            &mut address,
        )?;
        let client = Command::new(&program)
            .args(["ask", address.trim(), &node])
            .stdin(requests(&scratch)?)
            .output();
        server.kill().and_then(|()| server.wait())?;
        let client = client?;
        ensure!(
            address.starts_with("verbs://") && client.status.success(),
            "{address} {client:?}"
        );
        check_replies(str::from_utf8(&client.stdout)?);
        Ok(())
    })
}

#[test]
fn fragments_from_a_vxlan_device_reach_their_flows_queue_whole() -> Result<()> {
    let net = Network::new()?;
    let mut stage = net
        .server
        .command(example("vxlan_reassembly")?)
        .words("veth0 198.18.0.2:4789 8")
        .spawn()?;
    stage.wait_for_stdout("ready")?;
    ip(
        &net.client,
        "link add tunnel up type vxlan id 42 remote 198.18.0.2 dstport 4789 dev veth0\n\
         address add 198.19.1.1/24 dev tunnel\naddress add fd01::1/64 dev tunnel nodad\n\
         neigh add 198.19.1.2 lladdr 02:00:00:00:00:02 dev tunnel\nneigh add fd01::2 lladdr 02:00:00:00:00:02 dev tunnel\n",
    )?;
    let mut expected = BTreeSet::new();
    for port in 7000..7016 {
        let (any, to) = if port % 2 == 0 {
            ("0.0.0.0", "198.19.1.2:9")
        } else {
            ("::", "[fd01::2]:9")
        };
        let socket = net.client.enter(|| UdpSocket::bind((any, port)))?;
        for len in [100, 1500, 4000, 15_000] {
            let mut payload = vec![0; len];
            fastrand::Rng::with_seed(port.into()).fill(&mut payload);
            socket.send_to(&payload, to)?;
            let line = format!(
                "source={port} bytes={len} checksum={}",
                xlio_ring::checksum::of(&payload)
            );
            stage.wait_for_stdout(&line)?;
            expected.insert(line);
        }
    }
    let (output, mut queues) = (stage.stdout(), BTreeMap::<_, BTreeSet<_>>::new());
    for (queue, datagram) in output.lines().filter_map(|line| line.split_once(' ')) {
        assert!(expected.remove(datagram), "{datagram}");
        queues.entry(&datagram[..11]).or_default().insert(queue);
    }
    assert!(
        queues.len() == 16 && queues.values().all(|used| used.len() == 1),
        "{queues:?}"
    );
    assert!(
        queues.values().flatten().collect::<BTreeSet<_>>().len() >= 4,
        "{queues:?}"
    );
    Ok(())
}

/// A CoAP POST with a token for its payload.
fn message(key: &str, algorithm: &str, claims: &str) -> Vec<u8> {
    let signed = [format!(r#"{{"alg":"{algorithm}"}}"#), claims.into()]
        .map(|part| URL_SAFE_NO_PAD.encode(part))
        .join(".");
    let signature = Hmac::<sha2::Sha256>::new_from_slice(key.as_bytes())
        .unwrap()
        .chain_update(&signed)
        .finalize();
    [
        &[0x50, 0x02, 0, 1, 0xff],
        format!(
            "{signed}.{}",
            URL_SAFE_NO_PAD.encode(signature.into_bytes())
        )
        .as_bytes(),
    ]
    .concat()
}

#[test]
fn the_gate_drops_bad_tokens_and_a_flood_takes_only_its_share() -> Result<()> {
    const GATE: &str = "198.18.0.2:5683";
    for mlx5 in [false, true] {
        let net = if mlx5 {
            Network::builder().adapters().build()
        } else {
            Network::new()
        }?;
        ip(
            &net.client,
            "address add 198.18.0.11/32 dev veth0\naddress add 198.18.0.12/32 dev veth0\n",
        )?;
        let gate = net.server.command(example("token_gate")?);
        let gate = if mlx5 {
            net.on_adapters(gate, false)?
        } else {
            gate
        };
        let mut gate = gate
            .words(format!(
                "veth0 {GATE} 198.18.0.1:7 1000 198.18.0.11=calm 198.18.0.12=loud"
            ))
            .spawn()?;
        gate.wait_for_stdout("ready")?;
        let bind = |address| net.client.enter(|| UdpSocket::bind(address));
        let (backend, calm, loud) = (
            bind("198.18.0.1:7")?,
            bind("198.18.0.11:0")?,
            bind("198.18.0.12:0")?,
        );
        backend.set_read_timeout(Some(Duration::from_secs(30)))?;

        let good = message("calm", "HS256", "{}");
        backend.send_to(&good, GATE)?;
        for bad in [
            message("loud", "HS256", "{}"),
            message("calm", "none", "{}"),
            message("calm", "HS256", r#"{"exp":1}"#),
            message("calm", "HS256", r#"{"nbf":1e18}"#),
            good[..good.len() - 1].to_vec(),
            good[5..].to_vec(),
            Vec::new(),
        ] {
            calm.send_to(&bad, GATE)?;
        }
        let (flood, start, mut passed) = (
            message("loud", "HS256", &format!(r#"{{"x":"{:600}"}}"#, "")),
            Instant::now(),
            0,
        );
        for round in 0..60 {
            // That keeps the calm one at up to five sixths of its share.
            std::thread::sleep(Duration::from_millis(16));
            (0..30).try_for_each(|_| loud.send_to(&flood, GATE).map(drop))?;
            let own = message(
                "calm",
                "HS256",
                &format!(r#"{{"n":{round:500},"exp":1e18}}"#),
            );
            calm.send_to(&own, GATE)?;
            loop {
                let mut arrived = [0; 1500];
                let len = backend
                    .recv(&mut arrived)
                    .context("the calm tenant lost a message")?;
                if arrived[..len] == own {
                    break;
                }
                ensure!(arrived[..len] == flood, "a bad message got through");
                passed += len;
            }
        }
        // Its share is 62,500 bytes a second, and it offered 1.6 MB.
        assert!(
            (10_000.0..16_384.0 + 62_500.0 * start.elapsed().as_secs_f64())
                .contains(&(passed as f64)),
            "{passed}"
        );
        assert!(!mlx5 || net.adapters()?.record(0).sent > 60);
    }
    Ok(())
}
