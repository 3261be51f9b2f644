//! Each key that takes effect, shown from outside the library.

mod choice;
mod loading;
mod logging;
mod memory;
mod monitoring;
mod polling;
mod transport;
mod waiting;
mod workers;

use std::cell::Cell;
use std::io::{PipeWriter, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use anyhow::Result;
use xlio_tests::{Family, Network, Path, Process};

use crate::PORT;

/// Runs each line of its input, and then prints the variable `result`.
const INTERPRETER: &str = "
import os, select, sys, time
from socket import *
for number, line in enumerate(sys.stdin):
    result = None
    exec(line.replace('|', '\\n'))
    print(f'<{number}>{result}</{number}>', flush=True)
";

/// A preloaded Python on the client, which a test drives step by step, and a kernel peer.
struct Program {
    process: Process,
    input: PipeWriter,
    steps: Cell<u32>,
    net: Network,
}

impl Program {
    fn start(settings: &str) -> Result<Self> {
        let net = Network::builder().loss(0.0).build()?;
        let (output, input) = std::io::pipe()?;
        let python = net
            .client
            .command("python3")
            .args(["-I", "-S", "-c", INTERPRETER])
            .stdin(output);
        let python = python
            .path(Path::Packet)
            .env("XLIO_ADOPT_AFTER", "0")
            .env("XLIO_INLINE_CONFIG", settings);
        Ok(Self {
            process: python.spawn()?,
            input,
            steps: Cell::new(0),
            net,
        })
    }

    /// Starts a step without waiting for it. `|` separates its lines.
    fn begin(&self, code: &str) -> Result<()> {
        self.steps.set(self.steps.get() + 1);
        Ok(writeln!(&self.input, "{code}")?)
    }

    /// Waits for the last step, and returns its `result`.
    fn finish(&mut self) -> Result<String> {
        let number = self.steps.get() - 1;
        self.process.wait_for_stdout(&format!("</{number}>"))?;
        let stdout = self.process.stdout();
        let last = stdout.lines().last().unwrap_or_default();
        Ok(last.split(['>', '<']).nth(2).unwrap_or_default().to_owned())
    }

    fn run(&mut self, code: &str) -> Result<String> {
        self.begin(code)?;
        self.finish()
    }

    /// Connects the program's socket `s`, proves that it left the kernel, and returns the peer's.
    fn connect(&mut self) -> Result<TcpStream> {
        let address = self.net.server.address(Family::V4, PORT);
        let listener = self.net.server.enter(|| TcpListener::bind(address))?;
        self.run(&format!(
            "s = socket()|s.connect(('{}', {PORT}))",
            address.ip()
        ))?;
        let (mut peer, _) = listener.accept()?;
        peer.set_nodelay(true)?;
        self.greet(|| {
            std::io::Read::read_exact(&mut peer, &mut [0])?;
            peer.write_all(b"!")
        })?;
        Ok(peer)
    }

    /// The same for UDP, where the program's socket is not connected.
    fn bind_udp(&mut self) -> Result<UdpSocket> {
        let address = self.net.server.address(Family::V4, PORT);
        let peer = self.net.server.enter(|| UdpSocket::bind(address))?;
        peer.connect(self.net.client.address(Family::V4, PORT))?;
        self.run(&format!(
            "s = socket(type=SOCK_DGRAM)|s.bind(('', {PORT}))|to = ('{}', {PORT})",
            address.ip()
        ))?;
        // The first datagrams go through the kernel, which resolves the neighbour.
        xlio_tests::wait_until("UDP leaves the kernel", || {
            let before = self.net.client.counters()?;
            self.begin("s.sendto(b'?', to)|s.recv(1)")?;
            peer.recv(&mut [0]).and_then(|_| peer.send(b"!"))?;
            self.finish()?;
            Ok((self.net.client.counters()? - before).by_kernel() == 0)
        })?;
        Ok(peer)
    }

    fn greet(&mut self, mut answer: impl FnMut() -> std::io::Result<()>) -> Result<()> {
        let before = self.net.client.counters()?;
        self.begin("s.send(b'?')|s.recv(1)|s.send(b'?')|s.recv(1)")?;
        answer()?;
        answer()?;
        self.finish()?;
        assert_eq!(
            (self.net.client.counters()? - before).by_kernel(),
            0,
            "{}",
            self.process.stderr()
        );
        Ok(())
    }
}
