//! Direct calls. It is a program of its own, since a process has one runtime and one grant.

use std::io::IoSlice;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use xlio_socket::{Caller, Endpoint, Frontend, Options, Outcome, Outgoing, Runtime, call_directly};

struct OneThread;

impl Frontend for OneThread {
    fn makes_direct_calls(&self) -> bool {
        true
    }
}

#[test]
fn a_socket_is_granted_all_but_the_last_call_before_its_try() -> std::io::Result<()> {
    let mut options = Options::default();
    options.adopt_after = 200;
    let runtime = Runtime::install(options, &OneThread);
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    let (stream, _) = listener.accept()?;
    let (fd, caller) = (stream.as_raw_fd(), Caller::enter());
    // SAFETY: `stream` is ours alone, and `closing` is told before it drops.
    let endpoint = unsafe { Endpoint::accepted(runtime, &caller, fd, None) };
    let direct_calls = |fd| std::iter::from_fn(|| call_directly(fd, || 0)).count();
    assert_eq!(direct_calls(fd), 0);

    let message = Outgoing {
        data: &mut [IoSlice::new(b"")],
        name: &[],
        control: &[],
        flags: 0,
    };
    let outcome = endpoint.lock(&caller).try_send(&message);
    assert!(matches!(outcome, Some(Outcome::Kernel { .. })));
    drop(outcome);
    assert_eq!(direct_calls(client.as_raw_fd()), 0);
    assert_eq!(direct_calls(fd), 198);
    endpoint.lock(&caller).closing(fd);
    Ok(())
}
