//! The commands, as the getting-started page uses them.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Result, ensure};
use xlio_mxl::fabrics::TargetInfo;
use xlio_tests::{Family, Host, Network, guest, wait_until};

pub const DEMO: &str = env!("CARGO_BIN_EXE_mxl-fabrics-demo");
pub const INFO: &str = env!("CARGO_BIN_EXE_mxl-fabrics-info");
const FLOW: &str = env!("CARGO_BIN_EXE_mxl-flow");
pub const ID: &str = "5FBEC3B1-1B0F-417D-9059-8B94A47197ED";
pub const MEDIA: [&str; 3] = [
    "video --size 320x180 --alpha --interlaced",
    "audio --channels 3",
    "data --rate 50",
];

/// A process that is killed when it is dropped.
pub struct Running(Child, PathBuf);

impl Running {
    pub fn log(&self) -> String {
        fs::read_to_string(&self.1).unwrap_or_default()
    }

    pub fn wait_for(&mut self, text: &str, times: usize) -> Result<()> {
        let start = std::time::Instant::now();
        while self.log().matches(text).count() < times {
            ensure!(
                self.0.try_wait()?.is_none() && start.elapsed().as_secs() < 120,
                "no {text:?} in: {}",
                self.log()
            );
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        Ok(())
    }

    /// Ends it in good order, so that a peer that cannot see it die does not wait for it.
    pub fn stop(self) -> Result<String> {
        let id = rustix::process::Pid::from_child(&self.0);
        rustix::process::kill_process(id, rustix::process::Signal::INT)?;
        self.finish()
    }

    pub fn finish(mut self) -> Result<String> {
        ensure!(self.0.wait()?.success(), "{}", self.log());
        Ok(self.log())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A directory with the flow `flow.json`, its generator, and the domains `0` to `2` and `source`.
/// Its programs look for libraries in `lib` first.
pub struct Studio<'a> {
    directory: tempfile::TempDir,
    /// The sender's host and the receivers', unless this is the guest.
    hosts: Option<[&'a Host; 2]>,
    interfaces: &'a str,
    always_adopts: bool,
    log_level: &'a str,
    peer_timeout_ms: &'a str,
    started: std::cell::Cell<usize>,
}

impl<'a> Studio<'a> {
    pub fn new(hosts: Option<[&'a Host; 2]>, interfaces: &'a str, media: &str) -> Result<Self> {
        let studio = Self {
            directory: tempfile::tempdir_in("/dev/shm")?,
            hosts,
            interfaces,
            always_adopts: true,
            log_level: "warn",
            peer_timeout_ms: "30000",
            started: 0.into(),
        };
        let root = studio.directory.path();
        fs::create_dir(root.join("lib"))?;
        for domain in ["0", "1", "2", "source"] {
            fs::create_dir(root.join(domain))?;
            // Enough for a loaded machine.
            fs::write(
                root.join(domain).join("options.json"),
                r#"{"urn:x-mxl:option:history_duration/v1.0": 2000000000}"#,
            )?;
        }
        fs::write(
            root.join("flow.json"),
            studio
                .start(0, FLOW, &format!("define {media} --id {ID}"))?
                .finish()?,
        )?;
        Ok(studio)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn start(&self, host: usize, program: &str, arguments: &str) -> Result<Running> {
        let log = self.directory.path().join(format!(
            "{}.log",
            self.started.replace(self.started.get() + 1)
        ));
        let (mut command, file) = (Command::new(program), File::create(&log)?);
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.directory)
            .stdout(file.try_clone()?)
            .stderr(file);
        command
            .env("LD_LIBRARY_PATH", self.path("lib"))
            .env("XDG_STATE_HOME", self.path("state"))
            .env("XLIO_INTERFACES", self.interfaces)
            .env("XLIO_ALWAYS_ADOPT", self.always_adopts.to_string())
            .env("MXL_LOG_LEVEL", self.log_level)
            .env("FI_XLIO_PEER_TIMEOUT_MS", self.peer_timeout_ms);
        Ok(Running(
            self.hosts
                .map(|hosts| hosts[host].enter(|| command.spawn()))
                .unwrap_or_else(|| command.spawn())?,
            log,
        ))
    }

    pub fn run(&self, program: &str, arguments: &str) -> Result<String> {
        self.start(0, program, arguments)?.finish()
    }

    pub fn generator(&self) -> Result<Running> {
        // Video is committed, and so sent, in parts.
        let hints = r#"{"maxCommitBatchSizeHint": 30, "maxSyncBatchSizeHint": 30}"#;
        let is_video =
            fs::read_to_string(self.directory.path().join("flow.json"))?.contains("v210");
        fs::write(
            self.directory.path().join("hints.json"),
            if is_video { hints } else { "{}" },
        )?;
        let mut generator = self.start(
            0,
            FLOW,
            "generate -d source -f flow.json --flow-options hints.json",
        )?;
        generator.wait_for("Writing", 1).map(|()| generator)
    }

    pub fn target(&self, number: usize, choice: &str) -> Result<Running> {
        let mut target = self.start(
            1,
            DEMO,
            &format!("-d {number} -f flow.json -t {number}.json {choice}"),
        )?;
        target.wait_for("Target info:", 1).map(|()| target)
    }

    pub fn initiator(&self, infos: &str) -> Result<Running> {
        self.start(0, DEMO, &format!("-i -d source -f {ID} {infos}"))
    }

    /// Checks what arrives. Losses depend on the machine's load, and wrong bytes do not.
    pub fn verify(&self, targets: usize) -> Result<()> {
        let start = |number| {
            self.start(
                0,
                FLOW,
                &format!("verify -d {number} -f {ID} -c 5 --allow-loss --timeout 100"),
            )
        };
        for verifier in (0..targets).map(start).collect::<Vec<_>>() {
            assert!(verifier?.finish()?.contains("are bit-exact"));
        }
        Ok(())
    }
}

impl Drop for Studio<'_> {
    /// A killed target leaves the file of libfabric's `shm` for its successor.
    fn drop(&mut self) {
        for number in 0..3 {
            let info = TargetInfo::load(self.path(&format!("{number}.json")));
            let address = info
                .ok()
                .and_then(|info| info.sdk_address())
                .unwrap_or_default();
            if let Some(name) = address.strip_prefix("fi_ns://") {
                let _ = fs::remove_file(format!("/dev/shm/{name}"));
            }
        }
    }
}

/// Carries each medium to one target, and then to three.
fn carry(hosts: [&Host; 2], interfaces: &str, choice: &str) -> Result<()> {
    for media in MEDIA {
        let studio = Studio::new(Some(hosts), interfaces, media)?;
        let _generator = studio.generator()?;
        let _targets: Vec<_> = (0..3)
            .map(|number| studio.target(number, choice))
            .collect::<Result<_>>()?;
        for count in [1, 3] {
            let mut initiator = studio.initiator(
                &(0..count)
                    .map(|number| format!("-t @{number}.json "))
                    .collect::<String>(),
            )?;
            initiator.wait_for("Connected to", count)?;
            studio.verify(count)?;
            assert_eq!(initiator.stop()?.matches("Total:").count(), count);
        }
    }
    Ok(())
}

#[test]
fn over_shm() -> Result<()> {
    carry([&Host::alone()?; 2], "", "-p shm")
}

#[test]
fn over_tcp() -> Result<()> {
    for (interfaces, family) in [("", Family::V6), ("veth0:packet", Family::V4)] {
        let net = Network::new()?;
        carry(
            [&net.client, &net.server],
            interfaces,
            &format!("-n {}", net.server.ip(family)),
        )?;
        for host in [&net.client, &net.server] {
            assert_eq!(
                host.counters()?.bypassed(),
                !interfaces.is_empty(),
                "{:?}",
                host.counters()?
            );
        }
    }
    Ok(())
}

#[test]
fn over_ofi() -> Result<()> {
    carry([&Host::alone()?; 2], "", "-p ofi:tcp -n 127.0.0.1")
}

/// Kills the target and then the initiator, and gives those that replaced them.
fn restart_each_side(studio: &Studio, choice: &str) -> Result<[Running; 2]> {
    let mut target = studio.target(0, choice)?;
    // Pasted once, so that nothing tells the initiator of the new target.
    let log = target.log();
    let info = log
        .split("Target info:")
        .nth(1)
        .and_then(|rest| rest.split_whitespace().next());
    let pasted = format!("-t {}", info.unwrap_or_default());
    let mut initiator = studio.initiator(&pasted)?;
    studio.verify(1)?;

    drop(target);
    target = studio.target(0, choice)?;
    studio.verify(1)?;

    drop(initiator);
    initiator = studio.initiator(&pasted)?;
    target.wait_for("Connected to", 2)?;
    studio.verify(1)?;
    Ok([target, initiator])
}

/// Processes are slow to start in the guest, so `transport` has the other media and three targets.
#[test]
fn over_verbs_with_restarts() -> Result<()> {
    guest::test(|| {
        let studio = Studio::new(None, "", "video --size 96x16 --rate 10")?;
        let listing = studio.run(INFO, "-p verbs")?;
        assert!(listing.contains(&format!(
            "verbs-0 node {} dev {}",
            guest::ADDRESS,
            guest::DEVICE
        )));
        let _generator = studio.generator()?;
        restart_each_side(&studio, "-p verbs").map(drop)
    })
}

#[test]
fn the_flow_resumes_after_any_process_is_killed() -> Result<()> {
    for choice in ["-p shm", "-p tcp"] {
        let host = Host::alone()?;
        let studio = Studio::new(Some([&host; 2]), "", MEDIA[0])?;
        let generator = studio.generator()?;
        let [mut target, _initiator] = restart_each_side(&studio, choice)?;

        drop(generator);
        assert!(
            studio
                .run(FLOW, "list -d source")?
                .contains("inactive  v210a 320x180i tff at 60000/1001")
        );
        assert!(
            studio
                .run(FLOW, "gc -d source")?
                .contains(&ID.to_lowercase())
        );
        let _generator = studio.generator()?;
        target.wait_for("Connected to", 3)?;
        studio.verify(1)?;
    }
    Ok(())
}

#[test]
fn video_leaves_a_ring_that_copies_and_says_so() -> Result<()> {
    let net = Network::new()?;
    let hosts = Some([&net.client, &net.server]);
    let mut studio = Studio::new(hosts, "veth0:packet", "video --size 3840x30")?;
    (studio.always_adopts, studio.log_level) = (false, "info");
    let _generator = studio.generator()?;
    let mut target = studio.target(0, &format!("-n {}", net.server.ip(Family::V4)))?;
    let mut initiator = studio.initiator("-t @0.json")?;
    for end in [&mut initiator, &mut target] {
        end.wait_for("path=kernel reason=it carries bulk data", 1)?;
    }
    studio.verify(1)?;
    let sent = net.client.counters()?;
    assert!(!sent.kernel_had_under(10), "{sent:?}");
    assert_eq!(initiator.stop()?.matches("ultra tcp").count(), 1);
    Ok(())
}

/// No kernel speaks for a dead peer here, so only its silence shows.
fn resume_by_timeout(interfaces: &str, choice: &str) -> Result<()> {
    let net = Network::new()?;
    let mut studio = Studio::new(Some([&net.client, &net.server]), interfaces, MEDIA[0])?;
    studio.peer_timeout_ms = "1000";
    let _generator = studio.generator()?;
    let _sides = restart_each_side(&studio, choice)?;
    assert_eq!(net.client.counters()?.bypassed(), !interfaces.is_empty());
    Ok(())
}

#[test]
fn the_flow_resumes_on_the_stack() -> Result<()> {
    resume_by_timeout("veth0:packet", "-p tcp")
}

#[test]
fn the_flow_resumes_on_ofi() -> Result<()> {
    resume_by_timeout("", "-p ofi:tcp")
}

#[test]
fn a_picture_has_the_bars_and_a_wrong_flow_fails_verification() -> Result<()> {
    let host = Host::alone()?;
    let studio = Studio::new(Some([&host; 2]), "", "video --size 320x180")?;
    let generator = studio.generator()?;
    studio.run(FLOW, "png -d source -f flow.json -o grain.png")?;
    let mut pixels = vec![0; 320 * 180 * 4];
    png::Decoder::new(std::io::BufReader::new(File::open(
        studio.directory.path().join("grain.png"),
    )?))
    .read_info()?
    .next_frame(&mut pixels)?;
    for (x, colour) in [
        (20, [191, 191, 191]),
        (60, [191, 191, 0]),
        (220, [191, 0, 0]),
        (260, [0, 0, 191]),
    ] {
        assert!(
            pixels[x * 4..]
                .iter()
                .zip(colour)
                .all(|(found, wanted)| found.abs_diff(wanted) <= 1),
            "at {x}"
        );
    }
    let refusal = studio
        .run(DEMO, "-d source -f flow.json -p shm")
        .unwrap_err();
    assert!(refusal.to_string().contains("has a writer in"), "{refusal}");
    drop(generator);

    let flow = xlio_mxl::Definition::load(studio.directory.path().join("flow.json"))?;
    let mut writer = xlio_mxl::Domain::open(studio.directory.path().join("0"))?
        .writer(&flow, Default::default())?;
    let (mut verifier, mut index) = (
        studio.start(0, FLOW, "verify -d 0 -f flow.json --allow-loss")?,
        0,
    );
    wait_until("the verifier ends", || {
        index += 1;
        writer.open_grain(index)?.commit(180)?;
        Ok(verifier.0.try_wait()?.is_some())
    })?;
    assert!(
        verifier
            .finish()
            .unwrap_err()
            .to_string()
            .contains("differs from the test signal")
    );
    Ok(())
}

#[test]
fn a_full_tmpfs_leaves_nothing_behind() -> Result<()> {
    let host = Host::alone()?;
    let studio = Studio::new(Some([&host; 2]), "", "video")?;
    let script = format!(
        "mount -t tmpfs -o size=8m none 0 && ! {DEMO} -d 0 -f flow.json -p shm && test -z \"$(ls -A 0)\""
    );
    fs::write(studio.directory.path().join("script"), script)?;
    let log = studio.run("unshare", "--mount sh script")?;
    assert!(
        log.contains("needs 28 MB: No space left on device"),
        "{log}"
    );
    Ok(())
}

#[test]
fn interfaces_are_listed_in_order_and_filtered() -> Result<()> {
    let host = Host::alone()?;
    let list = |arguments| anyhow::Ok(host.command(INFO).words(arguments).run()?.stdout);
    let all = list("-p any")?;
    assert!(
        all.starts_with("interface tcp-0 node 127.0.0.1 dev lo\n")
            && all.ends_with(" dev <none>\n")
            && all.contains("shm-0"),
        "{all}"
    );
    assert_eq!(list("-n 127.0.0.1")?.lines().count(), 1);
    assert!(list("-v -p shm")?.contains("  capabilities:  BLOCKING_OPERATIONS|REMOTE_WRITE"));
    assert!(list("-p udp").is_err());
    Ok(())
}

#[test]
fn a_target_whose_files_are_cut_takes_nobody_with_it() -> Result<()> {
    let host = Host::alone()?;
    let studio = Studio::new(Some([&host; 2]), "", MEDIA[0])?;
    let _generator = studio.generator()?;
    let (_sound, mut cut) = (studio.target(0, "-p shm")?, studio.target(1, "-p shm")?);
    let _initiator = studio.initiator("-t @0.json -t @1.json")?;
    studio.verify(2)?;
    let grains = format!("1/{}.mxl-flow/grains", ID.to_lowercase());
    // All are opened first, since the target removes them once it notices.
    let files = fs::read_dir(studio.directory.path().join(grains))?
        .map(|grain| fs::File::options().write(true).open(grain?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.iter().try_for_each(|file| file.set_len(0))?;
    wait_until("the target ends", || Ok(cut.0.try_wait()?.is_some()))?;
    assert!(cut.finish().unwrap_err().to_string().contains("truncated"));
    let _replacement = studio.target(1, "-p shm")?;
    studio.verify(2)
}
