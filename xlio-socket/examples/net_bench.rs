//! One echo program on six socket libraries, for `cargo xtask bench native`.
//!
//! `net_bench API serve ADDRESS` echoes one connection. `net_bench API SECONDS ADDRESS` times 64-byte round
//! trips. API is `std`, `tokio` or `tokio-threads`: as it is, after `xlio-`, or after `unix-` with a path
//! for the address.

use std::error::Error;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;

/// `$wait` is `.await`, or nothing. `$nodelay` is there for TCP.
macro_rules! echo {
    (tcp $($net:ident)::+, $($rest:tt)*) => {
        echo!($($net)::+::TcpListener::bind, $($net)::+::TcpStream::connect, [set_nodelay], $($rest)*)
    };
    ($bind:expr, $connect:expr, [$($nodelay:ident)?], $seconds:expr, $address:expr, $($wait:tt)*) => {{
        let mut buffer = [0; 64];
        if let Some(seconds) = $seconds {
            let mut stream = $connect($address)$($wait)*?;
            $(stream.$nodelay(true)?;)?
            let (start, mut samples) = (Instant::now(), Vec::new());
            let mut sent = start;
            while sent - start < Duration::from_secs(seconds) {
                stream.write_all(&buffer)$($wait)*?;
                stream.read_exact(&mut buffer)$($wait)*?;
                let received = Instant::now();
                samples.push(received - std::mem::replace(&mut sent, received));
            }
            samples.sort_unstable();
            let median = samples[samples.len() / 2].as_secs_f64() * 1e6;
            println!("p50_us={median:.3} rounds={}", samples.len());
        } else {
            let listener = $bind($address)$($wait)*?;
            println!("ready");
            let (mut stream, _) = listener.accept()$($wait)*?;
            $(stream.$nodelay(true)?;)?
            while let len @ 1.. = stream.read(&mut buffer)$($wait)*? {
                stream.write_all(&buffer[..len])$($wait)*?;
            }
        }
        io::Result::Ok(())
    }};
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, api, role, address] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: net_bench API serve|SECONDS ADDRESS".into());
    };
    let (seconds, address) = (role.parse::<u64>().ok(), address.clone());
    let (api, mut tokio) = match api.strip_suffix("-threads") {
        Some(api) => (api, Builder::new_multi_thread()),
        None => (&api[..], Builder::new_current_thread()),
    };
    let tokio = tokio.enable_io().build()?;
    let task = match api {
        "std" => return Ok(echo!(tcp std::net, seconds, address,)?),
        "unix-std" => {
            return Ok(echo!(
                UnixListener::bind,
                UnixStream::connect,
                [],
                seconds,
                address,
            )?);
        }
        "xlio-std" => return Ok(echo!(tcp xlio_socket::net, seconds, address,)?),
        "tokio" => tokio.spawn(async move { echo!(tcp tokio::net, seconds, address, .await) }),
        "unix-tokio" => tokio.spawn(async move {
            let bind = async |path| tokio::net::UnixListener::bind(path);
            echo!(bind, tokio::net::UnixStream::connect, [], seconds, address, .await)
        }),
        "xlio-tokio" => {
            tokio.spawn(async move { echo!(tcp xlio_socket::tokio, seconds, address, .await) })
        }
        _ => return Err(format!("no such API: {api}").into()),
    };
    Ok(tokio.block_on(task)??)
}
