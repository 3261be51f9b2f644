//! Merging the two links of peers that connected to each other at the same time.
//!
//! With a link for each direction, TCP's acknowledgments cannot ride on replies, which doubles the
//! time of a round trip. So one peer moves to the other's link. It sends `Retire` as the last frame
//! on its own, and `Resume` on the other. Its peer reads nothing after `Resume` until it has read
//! `Retire`, which keeps the messages in order without making the sender wait.

use std::collections::HashMap;

use super::Engine;
use super::connection::Connection;
use crate::wire::{Frame, Header};

impl Connection {
    fn is_idle(&self) -> bool {
        self.operations.is_empty()
            && self.rendezvous.is_empty()
            && self.outgoing.is_empty()
            && self.batch.is_empty()
            && self.grants.is_unused()
    }
}

impl Engine {
    /// Says whether there may be more to merge later.
    #[inline(never)]
    pub(super) fn merge_links(&mut self) -> bool {
        let mut is_unfinished = false;
        let mut accepted = HashMap::new();
        for (index, connection) in &self.connections {
            match (connection.remote, connection.peer) {
                (None, _) => is_unfinished = true,
                // The endpoint with the greater nonce is the one that moves.
                (Some(remote), Some(peer))
                    if !connection.is_active && remote.nonce < self.nonce =>
                {
                    accepted.insert((peer, remote.nonce), index);
                }
                _ => {}
            }
        }
        for ((peer, nonce), theirs) in accepted {
            let Some(route) = self
                .routes
                .get_mut(peer.0 as usize)
                .and_then(Option::as_mut)
            else {
                continue;
            };
            let Some((own, other)) = (*route != theirs)
                .then(|| self.connections.get2_mut(*route, theirs))
                .flatten()
            else {
                continue;
            };
            let is_same_peer =
                (own.address.as_ref()).is_some_and(|address| other.link.comes_from(address));
            let Some(remote) = own.remote.filter(|remote| remote.nonce == nonce) else {
                continue;
            };
            if !own.is_active || !is_same_peer || own.is_ending() || other.is_ending() {
                continue;
            }
            if !own.is_idle() {
                is_unfinished |= own.grants.is_unused();
                continue;
            }
            own.queue(Header::new(Frame::Retire, 0));
            own.is_retired = true;
            other.queue(Header {
                data: remote.id.pack().into(),
                ..Header::new(Frame::Resume, 0)
            });
            *route = theirs;
        }
        is_unfinished
    }

    /// Lets links go on whose peer's earlier link has ended, and says whether there were any.
    #[inline(never)]
    pub(super) fn resume_links(&mut self) -> bool {
        let mut is_any_resumed = false;
        let paused = self
            .connections
            .iter()
            .filter_map(|(index, connection)| Some((index, connection.paused_for?)));
        for (index, earlier) in paused.collect::<Vec<_>>() {
            let connection = self.connections.get(earlier.index as usize);
            if !connection
                .is_some_and(|connection| connection.id == earlier && !connection.is_active)
            {
                self.connections[index].paused_for = None;
                self.connections[index].readable = true;
                is_any_resumed = true;
            }
        }
        is_any_resumed
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::io;
    use std::sync::{Arc, Mutex};
    use std::time::{Duration, Instant};

    use super::Connection;
    use crate::provider::{Link, Listening, Port, Transport};
    use crate::span::{Span, SpanMut, total};
    use crate::state::State;
    use crate::wire::HEADER;
    use crate::*;

    /// One direction of a link. Its reader gets only as many bytes as the test allows.
    #[derive(Clone)]
    struct Pipe(Arc<Mutex<Queue>>);

    struct Queue {
        bytes: VecDeque<u8>,
        allowed: usize,
    }

    impl Pipe {
        fn allowing(allowed: usize) -> Self {
            Self(Arc::new(Mutex::new(Queue {
                bytes: VecDeque::new(),
                allowed,
            })))
        }
    }

    /// One end of a link: what it sends, and what it receives.
    struct End(Pipe, Pipe);

    impl Link for End {
        fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize> {
            let mut bytes = vec![0; total(parts)];
            SpanMut::from(&mut bytes[..]).gather(parts, 0);
            self.0.0.lock().unwrap().bytes.extend(&bytes);
            Ok(bytes.len())
        }

        fn receive(&mut self, mut into: SpanMut<'_>) -> io::Result<usize> {
            let Queue { bytes, allowed } = &mut *self.1.0.lock().unwrap();
            let len = into.fill(Span::from(bytes.as_slices().0).take(*allowed));
            *allowed -= len;
            Ok(bytes.drain(..len).len())
        }
    }

    /// A provider with one link to open and one to accept.
    #[derive(Default)]
    struct Wires {
        opened: Option<End>,
        accepted: Option<End>,
    }

    impl Transport for Wires {
        fn listen(&mut self, name: Option<&str>) -> Result<Listening> {
            Ok((
                Address::shm(name.unwrap())?,
                vec![Box::new(std::mem::take(self))],
            ))
        }
    }

    impl Port for Wires {
        fn connect(&mut self, _: &Address) -> io::Result<Box<dyn Link>> {
            Ok(Box::new(self.opened.take().unwrap()))
        }

        fn accept(&mut self) -> Option<Box<dyn Link>> {
            Some(Box::new(self.accepted.take()?))
        }

        fn drive(&mut self) -> bool {
            true
        }
    }

    struct Side {
        domain: Domain,
        endpoint: Endpoint,
        queue: CompletionQueue,
        peer: Peer,
    }

    impl Side {
        fn new(name: &str, other: &str, opened: End, accepted: End) -> Result<Self> {
            let (opened, accepted) = (Some(opened), Some(accepted));
            let options = Options {
                peer_timeout: Duration::from_secs(3600),
                ..Options::default()
            };
            let state = State::new(Box::new(Wires { opened, accepted }), options);
            let domain = Domain::new(Interface::new(Provider::Shm, "", None), state);
            let (peers, queue) = (domain.address_vector()?, domain.completion_queue(8)?);
            let endpoint = domain.endpoint(Some(name), &peers, &queue, &queue)?;
            let peer = peers.insert(&Address::shm(other)?)?;
            (0..2).try_for_each(|_| endpoint.receive(Buffer::empty(), Receive::new(0)))?;
            Ok(Self {
                domain,
                endpoint,
                queue,
                peer,
            })
        }

        fn send(&self, number: u64) -> Result<()> {
            self.endpoint
                .inject(self.peer, &[], Transmit::silent().data(number))
        }

        fn has(&self, test: fn(&Connection) -> bool) -> bool {
            let state = self.endpoint.domain.lock();
            state.engines[0]
                .connections
                .iter()
                .any(|(_, connection)| test(connection))
        }
    }

    #[test]
    fn crossing_links_become_one_and_no_message_overtakes_the_retired_one() -> Result<()> {
        let [a_to_b, b_to_a] = [(); 2].map(|()| Pipe::allowing(0));
        let allow = |bytes| [&a_to_b, &b_to_a].map(|pipe| pipe.0.lock().unwrap().allowed = bytes);
        let link = |out: &Pipe| {
            let back = Pipe::allowing(usize::MAX);
            (End(out.clone(), back.clone()), End(back, out.clone()))
        };
        let ((a_opened, b_accepted), (b_opened, a_accepted)) = (link(&a_to_b), link(&b_to_a));
        let sides = [
            Side::new("a", "b", a_opened, a_accepted)?,
            Side::new("b", "a", b_opened, b_accepted)?,
        ];
        let progress_until = |is_done: &dyn Fn() -> bool| {
            let start = Instant::now();
            while !is_done() {
                assert!(start.elapsed() < Duration::from_secs(60));
                sides
                    .iter()
                    .for_each(|side| side.domain.progress().unwrap());
            }
        };
        sides.iter().try_for_each(|side| side.send(1))?;
        // On each link the `Hello` arrives, and the first message stays behind.
        allow(HEADER + "shm://a".len());
        let mover = || {
            sides
                .iter()
                .position(|side| side.has(|link| link.is_retired))
        };
        progress_until(&|| mover().is_some());
        let mover = mover().unwrap();
        let (sender, receiver) = (&sides[mover], &sides[1 - mover]);
        sender.send(2)?;
        progress_until(&|| receiver.has(|link| link.paused_for.is_some()));
        assert!(!receiver.queue.peek()? && !receiver.has(|link| link.is_retired));

        allow(usize::MAX);
        for number in [1, 2] {
            progress_until(&|| receiver.queue.peek().unwrap());
            assert_eq!(receiver.queue.read()?.unwrap().data, Some(number));
        }
        assert_eq!(receiver.domain.counters().links, 1);
        progress_until(&|| sender.queue.peek().unwrap());
        assert_eq!(sender.queue.read()?.unwrap().data, Some(1));
        Ok(())
    }
}
