//! An ordinary blocking socket program, written on `std::net`, that knows nothing of the library.
//!
//! | Arguments | Does |
//! |---|---|
//! | `echo ADDRESS...` | Prints `ready`, then echoes TCP and UDP until it is killed |
//! | `repeat GROUP` | Prints `ready`, then sends each datagram to an IPv4 group on to its next port |
//! | `ping tcp\|udp SECONDS ADDRESS...` | Times 64-byte round trips to each address in turn |
//! | `longest SECONDS ADDRESS` | Times the longest call in a new connection's first exchanges |
//! | `churn EXCHANGES SECONDS ADDRESS` | Counts cycles of connect, so many exchanges and close |
//! | `obey ADDRESS` | For each input line, `cycle N` or `exchange N`, does that and prints `done` |
//! | `crowd listen\|connect COUNT ADDRESS` | Uses many connections briefly, prints `idle`, and keeps them |
//! | `burst listen\|connect COUNT ADDRESS` | The same, but sends 8 kB on each and closes them all first |
//! | `threads echo ADDRESS` | Prints `ready`, then echoes TCP with a thread for each connection |
//! | `threads COUNT MESSAGES ADDRESS` | Keeps that many threads busy on a connection each. At a line of input each makes so many exchanges, and then it prints `done` |
//! | `memcached SECONDS ADDRESS` | Counts gets on 32 connections, after three seconds of them |
//! | `sink SIZE ADDRESS` | Reads one connection to its end, so many bytes at a time |
//! | `flood SIZE SECONDS ADDRESS` | Counts writes of that size to a sink |
//! | `bursts compute\|sleep MOST SECONDS ADDRESS` | Listens, and writes bursts of up to so many messages, a millisecond apart |
//! | `bursts read ADDRESS` | Times the last message of each burst, from its write to its arrival |
//! | `spawn SECONDS PROGRAM` | Times runs of a program |
//! | `ordinary` | Times a read from `/dev/null` |
//! | `exchange listen\|connect BYTES ADDRESS` | Sends and receives at once, and prints both digests |
//! | `http BYTES ADDRESS` | Answers each request with that many bytes, or a PUT with its digest |
//!
//! Results are printed as `name=value` words. For `echo`, `ping tcp`, `churn`, `memcached`, `sink`, `flood`
//! and `bursts`, an address may also be the absolute path of a Unix socket.

mod bulk;
mod crowd;
mod echo;
mod endpoint;
mod one_way;
mod threads;

use std::net::AddrParseError;
use std::str::FromStr;

use anyhow::{Result, bail};

pub use bulk::{digest, payload};
pub use crowd::EXCHANGES as CROWD_EXCHANGES;

fn addresses<T: FromStr<Err = AddrParseError>>(words: &[&str]) -> Result<Vec<T>, AddrParseError> {
    words.iter().map(|word| word.parse()).collect()
}

/// Runs the program with these arguments.
pub fn run(arguments: &[String]) -> Result<()> {
    let seconds = |word: &str| anyhow::Ok(std::time::Duration::try_from_secs_f64(word.parse()?)?);
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["echo", ref rest @ ..] => echo::serve(&addresses(rest)?),
        ["repeat", group] => echo::repeat(group.parse()?),
        ["ping", "tcp", time, ref rest @ ..] => echo::ping_tcp(seconds(time)?, &addresses(rest)?),
        ["ping", "udp", time, ref rest @ ..] => echo::ping_udp(seconds(time)?, &addresses(rest)?),
        ["longest", time, address] => echo::longest_call(seconds(time)?, address.parse()?),
        ["churn", exchanges, time, address] => {
            echo::churn(exchanges.parse()?, seconds(time)?, &address.parse()?)
        }
        ["obey", address] => echo::obey(address.parse()?),
        ["crowd", side, count, address] => {
            crowd::hold(side == "listen", count.parse()?, address.parse()?)
        }
        ["burst", side, count, address] => {
            crowd::burst(side == "listen", count.parse()?, address.parse()?)
        }
        ["threads", "echo", address] => threads::serve(address.parse()?),
        ["threads", count, messages, address] => {
            threads::exchange(count.parse()?, messages.parse()?, address.parse()?)
        }
        ["memcached", time, address] => threads::memcached(seconds(time)?, &address.parse()?),
        ["sink", size, address] => one_way::sink(size.parse()?, &address.parse()?),
        ["flood", size, time, address] => {
            one_way::flood(size.parse()?, seconds(time)?, &address.parse()?)
        }
        ["bursts", then @ ("compute" | "sleep"), most, time, address] => one_way::write_bursts(
            most.parse()?,
            then == "sleep",
            seconds(time)?,
            &address.parse()?,
        ),
        ["bursts", "read", address] => one_way::read_bursts(&address.parse()?),
        ["ordinary"] => echo::ordinary(),
        ["spawn", time, program] => echo::spawn(seconds(time)?, program),
        ["exchange", "listen", bytes, address] => bulk::exchange(
            &std::net::TcpListener::bind(address)?.accept()?.0,
            bytes.parse()?,
            1,
        ),
        ["exchange", "connect", bytes, address] => {
            bulk::exchange(&std::net::TcpStream::connect(address)?, bytes.parse()?, 2)
        }
        ["http", bytes, address] => bulk::serve_http(bytes.parse()?, address.parse()?),
        _ => bail!("unknown arguments {arguments:?}"),
    }
}
