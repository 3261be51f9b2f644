//! Many connections that each carry a few exchanges, and then stay open or close together.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::Result;
use rustix::process::{Resource, getrlimit, setrlimit};

/// On each connection.
pub const EXCHANGES: u64 = 100;

pub fn hold(listens: bool, count: usize, address: SocketAddr) -> Result<()> {
    let _open = open(listens, count, address)?;
    idle()
}

/// The listening side sends 8 kB on each, and only then reads what the other has echoed.
pub fn burst(listens: bool, count: usize, address: SocketAddr) -> Result<()> {
    let (mut all, mut block) = (open(listens, count, address)?, [1; 8192]);
    if listens {
        (all.iter_mut()).try_for_each(|stream| stream.write_all(&block))?;
    }
    for stream in &mut all {
        stream.read_exact(&mut block)?;
        if !listens {
            stream.write_all(&block)?;
        }
    }
    drop(all);
    idle()
}

fn idle() -> ! {
    println!("idle");
    loop {
        std::thread::park();
    }
}

fn open(listens: bool, count: usize, address: SocketAddr) -> Result<Vec<TcpStream>> {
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
    Ok(open)
}
