//! Sends messages from its own memory to an echo server, and checks what comes back.

use std::error::Error;

use xlio_socket::ultra::{EventKind, Group, GroupOptions, SendBuf};

const MESSAGES: usize = 1000;
const LEN: usize = 4000;

fn main() -> Result<(), Box<dyn Error>> {
    let (Some(interface), Some(address)) = (std::env::args().nth(1), std::env::args().nth(2))
    else {
        return Err("usage: ultra_client INTERFACE[:BACKEND] ADDRESS:PORT".into());
    };
    let mut group = Group::new(GroupOptions::new([interface.parse()?]))?;
    let socket = group.connect_to(address.parse()?)?;

    let (mut sent, mut echoed) = (0, 0);
    loop {
        group.wait(None)?;
        while let Some(event) = group.next_event() {
            // Our one buffer is ours to fill at the start, and each time that it comes back.
            let free = match event.kind {
                EventKind::Established => Some(SendBuf::from(vec![0; LEN])),
                EventKind::Sent(buffer) => Some(buffer),
                EventKind::Received(data) => {
                    let expected = (echoed..).map(|offset| (offset / LEN) as u8);
                    if !data.iter().copied().eq(expected.take(data.len())) {
                        return Err("the echo differs".into());
                    }
                    echoed += data.len();
                    if echoed == MESSAGES * LEN {
                        group.close(socket)?;
                    }
                    None
                }
                EventKind::Closed => return Err("the server closed too soon".into()),
                EventKind::Failed(errno) => return Err(errno.into()),
                EventKind::Terminated => {
                    println!("{echoed} bytes echoed");
                    return Ok(());
                }
                _ => None,
            };
            if let Some(mut buffer) = free.filter(|_| sent < MESSAGES) {
                buffer.fill(sent as u8);
                group
                    .send(socket, buffer, ..)
                    .map_err(|refused| refused.error)?;
                group.flush(socket);
                sent += 1;
            }
        }
    }
}
