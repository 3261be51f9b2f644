//! An echo server on the Ultra API that copies nothing and sleeps when idle.

use std::collections::{HashMap, VecDeque};
use std::error::Error;

use xlio_socket::Errno;
use xlio_socket::ultra::{EventKind, Group, GroupOptions, RecvBuf, SocketId};

/// What a client has sent and we could not echo yet. Holding it is what slows the client down.
#[derive(Default)]
struct Client {
    waiting: VecDeque<RecvBuf>,
    done: bool,
}

fn main() -> Result<(), Box<dyn Error>> {
    let (Some(interface), Some(address)) = (std::env::args().nth(1), std::env::args().nth(2))
    else {
        return Err("usage: ultra_server INTERFACE[:BACKEND] ADDRESS:PORT".into());
    };
    let mut group = Group::new(GroupOptions::new([interface.parse()?]))?;
    group.listen_on(address.parse()?)?;
    println!("ready");

    let mut clients: HashMap<SocketId, Client> = HashMap::new();
    loop {
        group.wait(None)?;
        while let Some(event) = group.next_event() {
            let client = clients.entry(event.socket).or_default();
            match event.kind {
                EventKind::Received(data) => client.waiting.push_back(data),
                EventKind::Closed | EventKind::Failed(_) => client.done = true,
                EventKind::Terminated => {
                    clients.remove(&event.socket);
                    continue;
                }
                _ => {}
            }
            while let Some(data) = client.waiting.pop_front() {
                if let Err(refused) = group.forward(event.socket, data)
                    && refused.error.errno() == Errno::NOMEM
                {
                    client.waiting.push_front(refused.value);
                    break;
                }
            }
            if client.done && client.waiting.is_empty() {
                group.close(event.socket)?;
            }
        }
        group.flush_all();
    }
}
