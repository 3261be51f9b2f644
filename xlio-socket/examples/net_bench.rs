//! One echo program on four socket libraries, for `cargo xtask bench native`.
//!
//! `net_bench API serve ADDRESS` echoes one connection. `net_bench API SECONDS ADDRESS` times 64-byte round
//! trips. API is `std`, `xlio-std`, `tokio` or `xlio-tokio`; the last two also with `-threads`.

use std::error::Error;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;

/// `$wait` is `.await`, or nothing.
macro_rules! echo {
    ($($net:ident)::+, $seconds:expr, $address:expr, $($wait:tt)*) => {{
        let mut buffer = [0; 64];
        if let Some(seconds) = $seconds {
            let mut stream = $($net)::+::TcpStream::connect($address)$($wait)*?;
            stream.set_nodelay(true)?;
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
            let listener = $($net)::+::TcpListener::bind($address)$($wait)*?;
            let (mut stream, _) = listener.accept()$($wait)*?;
            stream.set_nodelay(true)?;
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
        "std" => return Ok(echo!(std::net, seconds, address,)?),
        "xlio-std" => return Ok(echo!(xlio_socket::net, seconds, address,)?),
        "tokio" => tokio.spawn(async move { echo!(tokio::net, seconds, address, .await) }),
        "xlio-tokio" => {
            tokio.spawn(async move { echo!(xlio_socket::tokio, seconds, address, .await) })
        }
        _ => return Err(format!("no such API: {api}").into()),
    };
    Ok(tokio.block_on(task)??)
}
