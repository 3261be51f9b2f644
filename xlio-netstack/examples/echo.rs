//! Two stacks on a link in memory shake hands, and one echoes what the other says.

use std::io::{IoSlice, IoSliceMut};

use xlio_netstack::{
    Instant, NetStack, Path, Readiness, RecvMode, Stack, StackOptions, TcpOpen, TcpOptions,
    TcpStack,
};
use xlio_ring::memory::{MemoryOptions, MemoryRing};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // A real program reads a monotonic clock, and draws its secrets at random.
    let now = Instant::from_nanos(0);
    let (near, far) = MemoryRing::pair(&MemoryOptions::default());
    let mut client = NetStack::new(near, StackOptions::new([1; 16]), now);
    let mut server = NetStack::new(far, StackOptions::new([2; 16]), now);

    let path = |from, to| Path::new([2, 0, 0, 0, 0, from], [2, 0, 0, 0, 0, to], 1500);
    let (local, remote) = ("198.18.0.1:5000".parse()?, "198.18.0.2:7".parse()?);
    let options = TcpOptions::default();
    let listener = server.tcp_listen(remote, 16, path(2, 1), &options, 0)?;
    let ours = client.tcp_connect(now, local, remote, path(1, 2), &options, 0)?;
    while !client.tcp_readiness(ours).contains(Readiness::WRITABLE) {
        client.poll(now);
        server.poll(now);
    }
    let (theirs, peer) = server.tcp_accept(listener, 1).ok_or("nobody connected")?;

    let mut bytes = [0; 64];
    client.tcp_send(now, ours, &[IoSlice::new(b"hello")], false)?;
    client.flush(now);
    server.poll(now);
    let len = server.tcp_recv(
        now,
        theirs,
        &mut [IoSliceMut::new(&mut bytes)],
        RecvMode::Consume,
    )?;
    server.tcp_send(now, theirs, &[IoSlice::new(&bytes[..len])], false)?;
    server.flush(now);
    client.poll(now);
    let len = client.tcp_recv(
        now,
        ours,
        &mut [IoSliceMut::new(&mut bytes)],
        RecvMode::Consume,
    )?;
    println!("{peer} got back {:?}", str::from_utf8(&bytes[..len])?);
    Ok(())
}
