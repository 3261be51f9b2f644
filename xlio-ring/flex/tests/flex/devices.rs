//! A pipeline on real back ends, and what it leaves to an adapter.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::Result;
use xlio_flex::{Model, Pipeline, Stage, Transmit, flow_hash};
use xlio_ring::{AnyRing, Flow, RingOptions, Transport};
use xlio_software_adapter::Adapters;
use xlio_tests::{Family, Network, wait_until};

/// The directory of the adapters' files, in the run of this test that has their shim.
const INSIDE: &str = "SYSFS_PATH";

/// Sends each IPv4 datagram back. Swapping changes no checksum.
struct Mirror(usize);

impl Stage for Mirror {
    fn process(&mut self, queue: usize, frame: &[u8], out: &mut Transmit) {
        assert_eq!(queue, flow_hash(frame) as usize % self.0);
        let mut frame = frame.to_vec();
        for fields in [0..12, 26..34, 34..38] {
            frame[fields.clone()].rotate_left(fields.len() / 2);
        }
        // A veth leaves the checksum unfinished, and zero means none.
        frame[40..42].fill(0);
        out.push(queue, &frame, None).unwrap();
    }
}

fn mirror(net: &Network, queues: u32) -> Result<(Pipeline<AnyRing>, bool)> {
    let mut pipeline = net.server.enter(|| {
        // SAFETY: the name is terminated.
        let mut options = RingOptions::new(unsafe { libc::if_nametoindex(c"veth0".as_ptr()) });
        options.mlx5.hash_flows = true;
        let mut pipeline = Pipeline::new(AnyRing::open(&options)?, &Model::new(1.0, queues)?)?;
        pipeline.steer(&Flow {
            transport: Transport::Udp,
            local: net.server.address(Family::V4, 7),
            remote: None,
        })?;
        anyhow::Ok(pipeline)
    })?;
    let is_paced = pipeline.limit_sending(0, 100_000);
    for len in (1..8900).step_by(293) {
        let (socket, mut payload) = (
            net.client.enter(|| UdpSocket::bind("0.0.0.0:0"))?,
            vec![0; len],
        );
        fastrand::Rng::with_seed(len as u64).fill(&mut payload);
        socket.set_read_timeout(Some(Duration::from_millis(1)))?;
        socket.send_to(&payload, net.server.address(Family::V4, 7))?;
        let mut reply = vec![0; 9000];
        wait_until("the reply", || {
            pipeline.poll(&mut Mirror(queues as usize), Instant::now());
            Ok(socket
                .recv(&mut reply)
                .is_ok_and(|len| reply[..len] == payload))
        })?;
    }
    wait_until("all has completed", || {
        pipeline.poll(&mut Mirror(1), Instant::now());
        Ok(pipeline.transmit().pending() == 0)
    })?;
    Ok((pipeline, is_paced))
}

#[test]
fn on_packet_it_hashes_and_paces_by_itself() -> Result<()> {
    let (pipeline, is_paced) = mirror(&Network::builder().mtu(9000).build()?, 1)?;
    assert_eq!(
        (
            pipeline.counters().admitted,
            pipeline.counters().hashed_by_adapter,
            is_paced
        ),
        (31, 0, false)
    );
    Ok(())
}

#[test]
fn on_mlx5_the_adapter_hashes_and_paces() -> Result<()> {
    let Some(dir) = std::env::var_os(INSIDE) else {
        let (scratch, test) = (
            xlio_tests::Host::alone()?,
            "devices::on_mlx5_the_adapter_hashes_and_paces",
        );
        let mut again = std::process::Command::new(std::env::current_exe()?);
        let output = again
            .args(["--exact", test])
            .envs(Adapters::environment(&scratch.dir().join("sys"), None)?)
            .output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        anyhow::ensure!(text.contains(" 1 passed"), "{text}");
        return Ok(());
    };
    let net = Network::builder().mtu(9000).adapters().build()?;
    std::os::unix::fs::symlink(net.adapters()?.dir(), dir)?;
    for queues in [1, 16] {
        let (pipeline, is_paced) = mirror(&net, queues)?;
        assert_eq!(
            (pipeline.counters().hashed_by_adapter, is_paced),
            (31, queues == 1)
        );
    }
    // The shared pool itself, with no relaxed ordering and no writing.
    assert!(
        net.adapters()?
            .record(0)
            .registrations
            .iter()
            .any(|&(_, len, access)| (len, access) == (65_536, 0))
    );
    Ok(())
}
