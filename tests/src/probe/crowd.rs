//! Many connections that each carry a few exchanges, and then stay open and idle.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::Result;
use rustix::process::{Resource, getrlimit, setrlimit};

/// On each connection.
pub const EXCHANGES: u64 = 100;

pub fn hold(listens: bool, count: usize, address: SocketAddr) -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;
    let listener = listens.then(|| TcpListener::bind(address)).transpose()?;
    let (mut open, mut message) = (Vec::new(), [1; 64]);
    for _ in 0..count {
        let mut stream = match &listener {
            Some(listener) => listener.accept()?.0,
            None => TcpStream::connect(address)?,
        };
        for step in 0..2 * EXCHANGES {
            if (step % 2 == 0) == listens {
                stream.read_exact(&mut message)?
            } else {
                stream.write_all(&message)?
            }
        }
        open.push(stream);
    }
    println!("idle");
    loop {
        std::thread::park();
    }
}
