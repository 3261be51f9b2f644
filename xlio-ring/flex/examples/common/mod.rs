//! Opening a ring by name, and running a stage on it.

use std::ffi::CString;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xlio_flex::{Model, Pipeline, Stage};
use xlio_ring::{AnyRing, Flow, RingOptions, Transport};

const CHECK: Duration = Duration::from_millis(500);

/// A pipeline for 10 Gb/s that gets the UDP datagrams to `local`.
pub fn open(interface: &str, local: SocketAddr, queues: usize) -> Result<Pipeline<AnyRing>> {
    // SAFETY: the name is terminated.
    let index = unsafe { libc::if_nametoindex(CString::new(interface)?.as_ptr()) };
    ensure!(index != 0, "there is no interface {interface:?}");
    let mut options = RingOptions::new(index);
    options.mlx5.hash_flows = true;
    let mut pipeline = Pipeline::new(
        AnyRing::open(&options)?,
        &Model::new(10.0, queues.try_into()?)?,
    )?;
    pipeline.steer(&Flow {
        transport: Transport::Udp,
        local,
        remote: None,
    })?;
    Ok(pipeline)
}

/// Until the process is killed, or the ring fails.
pub fn run(mut pipeline: Pipeline<AnyRing>, mut stage: impl Stage) -> Result<()> {
    println!("ready");
    let mut checked = Instant::now();
    loop {
        if checked.elapsed() >= CHECK {
            checked = Instant::now();
            pipeline
                .failure()
                .map_or(Ok(()), Err)
                .context("the ring failed")?;
        }
        if pipeline.poll(&mut stage, Instant::now()) == 0
            && let Some((fd, due)) = pipeline.arm()
        {
            let pause = due.map_or(CHECK, |due| due.saturating_duration_since(Instant::now()));
            // SAFETY: one entry.
            unsafe {
                libc::poll(
                    &mut libc::pollfd {
                        fd,
                        events: libc::POLLIN,
                        revents: 0,
                    },
                    1,
                    pause.as_millis() as i32 + 1,
                )
            };
        }
    }
}
