//! The SDK's protocol as its sources define it, on top of `sdk_peer.c`.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use xlio_tests::guest;

/// Compiled at first use. The guest finds what the host has compiled.
pub static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("sdk_peer");
    if !guest::is_inside() {
        crate::compile("sdk_peer.c", &program, &["-lfabric"]);
    }
    program
});

/// What drives our end while the peer is waited for.
pub type Progress<'a> = &'a mut dyn FnMut() -> Result<()>;

pub struct Peer {
    process: Child,
    lines: mpsc::Receiver<String>,
    memory: File,
    pub info: Value,
}

/// A grain's header, as far as it is not zero.
pub fn header(index: u64, flags: u32, size: usize, [total, valid]: [u16; 2]) -> Vec<u8> {
    let words = [
        [1, 4096].map(u32::to_le_bytes),
        [flags, size as u32].map(u32::to_le_bytes),
    ];
    let slices = [total, valid].map(u16::to_le_bytes);
    [
        words[0].as_flattened(),
        &index.to_le_bytes(),
        words[1].as_flattened(),
        slices.as_flattened(),
    ]
    .concat()
}

impl Peer {
    fn start(
        role: &str,
        [provider, node]: [&str; 2],
        size: usize,
        last: &str,
    ) -> Result<(Self, impl Sized + use<>)> {
        let file = tempfile::NamedTempFile::new_in("/dev/shm")?;
        file.as_file().set_len(size as u64)?;
        let mut command = Command::new(&*PROGRAM);
        command
            .args([role, provider, node])
            .arg(file.path())
            .arg(last);
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (output, (sender, lines)) =
            (process.stdout.take().context("no output")?, mpsc::channel());
        std::thread::spawn(move || {
            BufReader::new(output)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let (memory, path) = file.into_parts();
        Ok((
            Self {
                process,
                lines,
                memory,
                info: Value::Null,
            },
            path,
        ))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    pub fn line(&mut self, progress: Progress) -> Result<String> {
        let start = Instant::now();
        loop {
            progress()?;
            match self.lines.recv_timeout(Duration::from_millis(1)) {
                Err(mpsc::RecvTimeoutError::Timeout) if start.elapsed().as_secs() < 100 => {}
                line => {
                    let line = line.context("the peer is silent")?;
                    ensure!(!line.starts_with("failed"), "the peer {line}");
                    return Ok(line);
                }
            }
        }
    }

    pub fn target(place: [&str; 2], count: usize, size: usize, is_audio: bool) -> Result<Self> {
        let (mut peer, _file) = Self::start("target", place, count * size, &count.to_string())?;
        let mut numbers = || -> Result<Vec<u64>> {
            peer.line(&mut || Ok(()))?
                .split(' ')
                .map(|word| Ok(word.parse()?))
                .collect()
        };
        let name = numbers()?;
        let regions = (0..count).map(|_| {
            let region = numbers()?;
            Ok(json!({ "addr": region[0].to_string(), "len": size.to_string(), "rkey": region[1].to_string() }))
        });
        let regions: Vec<_> = regions.collect::<Result<_>>()?;
        let address: Vec<_> = name[1..].iter().map(|&byte| byte as u8).collect();
        peer.info = json!({
            "id": "7", "provider": place[0], "addressFormat": name[0],
            "fabricAddress": STANDARD.encode(address), "regions": regions,
        });
        if is_audio {
            peer.info["bounceBufferInfo"] =
                json!({ "entryCount": count.to_string(), "entrySize": size.to_string() });
        }
        Ok(peer)
    }

    /// The bytes of a target's region.
    pub fn region(&self, number: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.field(number, "len").parse()?];
        let offset = number * bytes.len();
        self.memory.read_exact_at(&mut bytes, offset as u64)?;
        Ok(bytes)
    }

    fn field(&self, region: usize, name: &str) -> &str {
        self.info["regions"][region][name]
            .as_str()
            .unwrap_or_default()
    }

    pub fn initiator(place: [&str; 2], info: &str, progress: Progress) -> Result<Self> {
        let info: Value = info.parse()?;
        let address = STANDARD.decode(info["fabricAddress"].as_str().unwrap_or_default())?;
        let address: String = address.iter().map(|byte| format!("{byte:02x}")).collect();
        let (mut peer, _file) = Self::start("initiator", place, 1 << 16, &address)?;
        peer.info = info;
        peer.line(progress).map(|_| peer)
    }

    pub fn write(
        &mut self,
        (region, offset): (usize, usize),
        bytes: &[u8],
        data: Option<u32>,
        progress: Progress,
    ) -> Result<()> {
        self.memory.write_all_at(bytes, 0)?;
        let address = self.field(region, "addr").parse::<usize>()? + offset;
        let (key, data) = (self.field(region, "rkey"), data.map_or(-1, i64::from));
        let request = format!("0 {} {address} {key} {data}\n", bytes.len());
        self.process
            .stdin
            .as_ref()
            .context("no input")?
            .write_all(request.as_bytes())?;
        self.line(progress).map(drop)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // On this signal libfabric removes its file in /dev/shm.
        let id = rustix::process::Pid::from_child(&self.process);
        let _ = rustix::process::kill_process(id, rustix::process::Signal::TERM);
        let _ = self.process.wait();
    }
}
