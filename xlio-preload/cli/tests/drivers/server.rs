//! An echo server that also obeys a few requests, for what no stock program does on cue.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use anyhow::{Result, ensure};
use xlio_tests::probe::payload;

use crate::peer::REQUEST;

/// Has the server change its user, and then echo the request.
pub const DROP_ROOT: [u8; REQUEST] = [b'd'; _];
/// Has it write [`LAST_BYTES`], print "written", and then read no more.
pub const WRITE_AND_HANG: [u8; REQUEST] = [b'w'; _];
/// More than the peer's window, so that most of them stay queued in the server.
pub const LAST_BYTES: u64 = 400_000;

pub fn run(address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    println!("ready");
    for stream in listener.incoming() {
        std::thread::spawn(|| serve(stream?));
    }
    Ok(())
}

fn serve(mut stream: TcpStream) -> Result<()> {
    let mut request = [0; REQUEST];
    loop {
        stream.read_exact(&mut request)?;
        if request == WRITE_AND_HANG {
            payload(&stream, LAST_BYTES, 0)?;
            println!("written");
            loop {
                std::thread::park();
            }
        }
        // SAFETY: no pointers.
        ensure!(request != DROP_ROOT || unsafe { libc::setuid(65534) } == 0);
        stream.write_all(&request)?;
    }
}
