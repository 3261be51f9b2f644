//! Connects to a TCP port through a poll group, and says how that went.

use std::error::Error;

use xlio_ultra::{EventKind, Group, GroupOptions};

fn main() -> Result<(), Box<dyn Error>> {
    let (Some(interface), Some(address)) = (std::env::args().nth(1), std::env::args().nth(2))
    else {
        return Err("usage: probe_port INTERFACE[:BACKEND] ADDRESS:PORT".into());
    };
    let mut group = Group::new(GroupOptions::new([interface.parse()?]))?;
    let socket = group.connect_to(address.parse()?)?;
    loop {
        group.wait(None)?;
        while let Some(event) = group.next_event() {
            match event.kind {
                EventKind::Established => {
                    println!("{address} is open");
                    group.close(socket)?;
                }
                EventKind::Failed(errno) => return Err(errno.into()),
                EventKind::Terminated => return Ok(()),
                _ => {}
            }
        }
    }
}
