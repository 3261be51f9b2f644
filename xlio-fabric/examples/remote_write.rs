//! Writes into another endpoint's memory, over the provider that the first argument names.

use std::error::Error;
use std::time::Duration;

use xlio_fabric::{Access, Fabric, Options, Query, Remote, Transmit, interfaces};

fn main() -> Result<(), Box<dyn Error>> {
    let provider = std::env::args().nth(1).unwrap_or("shm".into()).parse()?;
    // Loopback addresses come last.
    let interface = interfaces(&Query::new().provider(provider))?
        .pop()
        .ok_or("no such interface")?;
    let domain = Fabric::open(&interface).domain(Options::from_env()?)?;
    let (peers, queue) = (domain.address_vector()?, domain.completion_queue(16)?);

    // A target in another process would hand over its address and key in the same way.
    let target = domain.endpoint(None, &peers, &queue, &queue)?;
    let memory = domain.allocate(4096, Access::REMOTE_WRITE)?;
    let (address, key) = (target.address().to_string(), memory.key());

    let initiator = domain.endpoint(None, &peers, &queue, &queue)?;
    let peer = peers.insert(&address.parse()?)?;
    initiator.inject_write(peer, b"hello", Remote { key, offset: 0 }, Transmit::new(1))?;
    let done = queue
        .wait(Some(Duration::from_secs(15)))?
        .ok_or("no completion")?;
    done.fault.map_or(Ok(()), Err)?;
    println!(
        "{address} now holds {:?}",
        String::from_utf8(memory.to_vec(..5)?)?
    );
    Ok(())
}
