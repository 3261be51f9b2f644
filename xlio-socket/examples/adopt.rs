//! Echoes one connection, which moves to the user-space stack after a few exchanges.

use std::error::Error;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsRawFd;

use xlio_socket::{
    Caller, Endpoint, Frontend, Incoming, InterfaceName, Options, Outcome, Outgoing, Reason,
    Runtime,
};

struct Plain;

impl Frontend for Plain {}

fn main() -> Result<(), Box<dyn Error>> {
    let (Some(name), Some(address)) = (std::env::args().nth(1), std::env::args().nth(2)) else {
        return Err("usage: adopt INTERFACE ADDRESS:PORT".into());
    };
    let mut options = Options::default();
    options.interfaces.push(InterfaceName::new(name, None));
    let runtime = Runtime::install(options, &Plain);

    let (mut stream, _) = TcpListener::bind(address)?.accept()?;
    let caller = Caller::enter();
    // SAFETY: `stream` is ours alone, and `closing` is told before it drops.
    let endpoint = unsafe { Endpoint::accepted(runtime, &caller, stream.as_raw_fd(), None) };
    let mut buffer = [0; 4096];
    loop {
        let data = &mut [IoSliceMut::new(&mut buffer)];
        let len = match endpoint.recv(
            &caller,
            &mut Incoming {
                data,
                name: &mut [],
                control: &mut [],
                flags: 0,
            },
        ) {
            Outcome::Done(result) => result.map_or(0, |received| received.len),
            Outcome::Interrupted { .. } => continue,
            Outcome::Kernel { .. } => stream.read(&mut buffer).unwrap_or(0),
        };
        let data = &mut [IoSlice::new(&buffer[..len])];
        let echoed = match endpoint.send(
            &caller,
            &mut Outgoing {
                data,
                name: &[],
                control: &[],
                flags: 0,
            },
        ) {
            Outcome::Kernel { done, .. } => stream.write_all(&buffer[done..len]).is_ok(),
            outcome => matches!(outcome, Outcome::Done(Ok(sent)) if sent == len),
        };
        if len == 0 || !echoed {
            break;
        }
    }
    let mut locked = endpoint.lock(&caller);
    println!(
        "{}",
        locked
            .reason()
            .map_or("accelerated".into(), |reason| format!("kernel: {reason}"))
    );
    // The kernel finishes the close after we have exited.
    locked.hand_back(Reason::permanent("the program is done"));
    locked.closing(stream.as_raw_fd());
    Ok(())
}
