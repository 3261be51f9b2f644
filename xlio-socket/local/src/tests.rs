//! Two sets in one process, joined by loopback connections.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use xlio_host::Shadow;
use xlio_netstack::{Readiness, RecvMode};

use crate::link::Signal;
use crate::protocol::Cursors;
use crate::ring::CAPACITY;
use crate::{CallError, Channel, Offer, Pairing, PollSet, StreamSet};

struct End {
    stream: TcpStream,
    channel: Box<Channel>,
}

impl End {
    fn send(&mut self, bytes: &[u8]) -> Result<usize, CallError> {
        self.channel
            .send(Shadow(self.stream.as_fd()), &[IoSlice::new(bytes)])
    }

    fn recv(&mut self, len: usize) -> Result<Vec<u8>, CallError> {
        let mut bytes = vec![0; len];
        let len = self.channel.recv(
            Shadow(self.stream.as_fd()),
            &mut [IoSliceMut::new(&mut bytes)],
            RecvMode::Consume,
        )?;
        Ok(bytes[..len].to_vec())
    }

    fn withdraw(&mut self) -> bool {
        self.channel.withdraw(Shadow(self.stream.as_fd()))
    }

    fn retire(&mut self) -> bool {
        self.channel.retire(Shadow(self.stream.as_fd()), false)
    }
}

pub(crate) fn connection() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (client, listener.accept().unwrap().0)
}

fn share(
    sets: &mut [StreamSet<u32>; 2],
    (client, server): (TcpStream, TcpStream),
    owner: u32,
) -> [End; 2] {
    let (streams, mut offers) = ([client, server], <[Offer; 2]>::default());
    let mut channels = [None, None];
    for side in [0, 1].repeat(4) {
        let shadow = Shadow(streams[side].as_fd());
        if channels[side].is_none()
            && let Pairing::Ready(mut channel) = sets[side].pair(shadow, &mut offers[side])
        {
            channel.link.expect_stream();
            sets[side]
                .attach(&mut channel, shadow, side == 1, owner)
                .unwrap();
            channels[side] = Some(channel);
        }
    }
    let mut channels = channels.into_iter().flatten();
    streams.map(|stream| End {
        stream,
        channel: channels.next().expect("no pairing"),
    })
}

#[test]
fn the_kernels_bytes_come_before_the_rings_and_after_them() {
    let (mut client, mut server) = connection();
    client.write_all(b"one two ").unwrap();
    server.read_exact(&mut [0; 4]).unwrap();
    let [mut client, mut server] = share(&mut Default::default(), (client, server), 0);
    assert_eq!(client.send(b"three four "), Ok(11));
    assert_eq!(client.channel.totals(), (11, 0));
    assert_eq!(server.recv(10).unwrap(), b"two three ");

    assert!(client.retire());
    client.stream.write_all(b"five").unwrap();
    drop(client.stream);
    assert_eq!(server.recv(10), Err(CallError::Over));
    assert!(server.retire());
    let mut rest = String::new();
    server.stream.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "four five");
}

#[test]
fn a_peek_sees_the_ring_behind_the_kernels_bytes_even_while_leaving() {
    let (mut client, server) = connection();
    client.write_all(b"one ").unwrap();
    server.peek(&mut [0]).unwrap();
    let mut sets = Default::default();
    let [mut writer, mut reader] = share(&mut sets, (client, server), 0);
    writer.send(b"two").unwrap();
    for is_leaving in [false, true] {
        assert!(!is_leaving || !reader.withdraw());
        let (shadow, mut bytes) = (Shadow(reader.stream.as_fd()), [0; 10]);
        let into = &mut [IoSliceMut::new(&mut bytes)];
        let len = reader.channel.recv(shadow, into, RecvMode::Peek).unwrap();
        assert_eq!(&bytes[..len], b"one two");
    }
    assert_eq!(reader.recv(10).unwrap(), b"one two");
}

#[test]
fn a_connection_can_pair_again_at_once() {
    let (mut sets, mut streams) = (Default::default(), connection());
    for _ in 0..200 {
        let [client, server] = share(&mut sets, streams, 0);
        for (set, end) in sets.iter_mut().zip([&client, &server]) {
            set.detach(&end.channel, Some(Shadow(end.stream.as_fd())));
        }
        streams = (client.stream, server.stream);
    }
}

#[test]
fn a_full_ring_fits_the_smallest_kernel_buffer() {
    let [mut client, mut server] = share(&mut Default::default(), connection(), 0);
    rustix::net::sockopt::set_socket_send_buffer_size(&client.stream, 1).unwrap();
    assert_eq!(client.send(&vec![7; 2 * CAPACITY]), Ok(CAPACITY));
    assert!(client.retire() && server.retire());
    drop(client.stream);
    let mut all = Vec::new();
    server.stream.read_to_end(&mut all).unwrap();
    assert!(all == vec![7; CAPACITY]);
}

#[test]
fn bytes_that_a_dead_writer_cannot_resend_show_as_a_reset() {
    let mut sets = Default::default();
    let [mut client, mut server] = share(&mut sets, connection(), 0);
    client.send(b"unread").unwrap();
    sets[0] = StreamSet::default();
    drop(client);
    assert!(!server.retire());
    assert_eq!(
        server.stream.read(&mut [0; 8]).unwrap_err().kind(),
        std::io::ErrorKind::ConnectionReset
    );
}

#[test]
fn so_do_those_of_a_live_writer_whose_socket_was_closed_unannounced() {
    let mut sets = Default::default();
    let [mut client, mut server] = share(&mut sets, connection(), 0);
    client.send(b"unread").unwrap();
    drop(client.stream);
    assert!(!server.retire());
}

#[test]
fn a_dead_writers_bytes_are_news_although_no_fin_comes() {
    let mut sets = Default::default();
    let [mut client, mut server] = share(&mut sets, connection(), 0);
    client.send(b"last").unwrap();
    sets[0] = StreamSet::default();
    drop(client.channel);
    sets[1].housekeeping(|_| ());
    let news = server.channel.attend(Shadow(server.stream.as_fd()));
    assert!(news.unwrap().contains(Readiness::READABLE));
    assert_eq!(server.recv(9).unwrap(), b"last");
}

#[test]
fn only_streams_with_news_are_reported_and_they_share_one_link() {
    let mut sets = Default::default();
    let mut pairs: Vec<_> = (0..100)
        .map(|owner| share(&mut sets, connection(), owner))
        .collect();
    assert_eq!(sets.each_ref().map(|set| set.links.len()), [1, 1]);
    let [mut first, mut second, ..] = PollSet::all();
    for (owner, [_, server]) in pairs.iter_mut().enumerate() {
        first.insert(&mut server.channel, owner);
    }
    let news = |set: &mut PollSet<usize>| {
        let mut news = Vec::new();
        set.poll(|&owner, what| news.push((owner, what)));
        news
    };
    for _ in 0..2 {
        pairs[77][0].send(b"x").unwrap();
        assert_eq!(news(&mut first), [(77, Readiness::READABLE)]);
    }

    // A stream that moves, busy or idle, is reported by its new set alone.
    for owner in [77, 78] {
        first.remove(&pairs[owner][1].channel);
        second.insert(&mut pairs[owner][1].channel, owner);
        pairs[owner][0].send(b"x").unwrap();
        assert_eq!(news(&mut first), []);
        assert_eq!(news(&mut second), [(owner, Readiness::READABLE)]);
    }
}

#[test]
fn a_peer_that_scribbles_ends_that_connection_and_no_other() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sets = Default::default();
        let [peer, mut victim] = share(&mut sets, connection(), 0);
        let [mut client, mut server] = share(&mut sets, connection(), 1);
        let [mut polled, ..] = PollSet::all();
        polled.insert(&mut victim.channel, ());
        for _ in 0..30 {
            let memory = &peer.channel.memory;
            let word = [
                random.u64(..),
                random.u64(..64),
                random.u64(..1 << 20),
                u64::MAX - random.u64(..9),
            ][random.usize(..4)];
            // Each field starts a block of 128 bytes, or follows one that does.
            let block = random.usize(..=size_of::<[Cursors; 2]>() / 128);
            (memory.mapping()).write(block * 128 + random.usize(..2) * 8, &word.to_ne_bytes());
            let shadow = Shadow(victim.stream.as_fd());
            match random.u8(..5) {
                0 => _ = victim.channel.readiness(shadow),
                1 => _ = victim.channel.examine(shadow),
                2 => _ = victim.channel.attend(shadow),
                3 => _ = victim.send(&vec![1; 1 << random.u8(..20)]),
                _ => assert!(victim.recv(1 << 19).unwrap_or_default().len() <= CAPACITY),
            }
            polled.poll(|_, _| ());
        }
        victim.channel.retire(Shadow(victim.stream.as_fd()), true);
        client.send(b"intact").unwrap();
        assert_eq!(server.recv(10).unwrap(), b"intact", "seed {seed}");
    }
}

/// Reads through the channel until it is over, and then from the kernel to the end.
fn read_all(end: &mut End) -> Vec<u8> {
    let mut all = Vec::new();
    loop {
        match end.recv(3) {
            Ok(bytes) if bytes.is_empty() => return all,
            Ok(bytes) => all.extend(bytes),
            Err(CallError::Over) if end.withdraw() => break,
            Err(_) => std::thread::yield_now(),
        }
    }
    assert!(end.retire());
    end.stream.read_to_end(&mut all).unwrap();
    all
}

#[test]
fn a_reader_drains_the_ring_of_a_writer_that_stops_at_any_step() {
    const RING: &[u8] = b"through the ring";
    // How much of its resend the writer does, how much is read before, and whether it goes on.
    let steps = [None, Some(0), Some(5), Some(RING.len())];
    let cases = steps
        .map(|resent| [0, 2, 9].map(|read| [false, true].map(|goes_on| (resent, read, goes_on))));
    std::thread::scope(|scope| {
        for &(resent, read, goes_on) in cases.as_flattened().as_flattened() {
            scope.spawn(move || {
                let (mut client, server) = connection();
                client.write_all(b"first ").unwrap();
                let mut sets = Default::default();
                let [mut writer, mut reader] = share(&mut sets, (client, server), 0);
                assert_eq!(writer.send(RING), Ok(RING.len()));
                assert!(!reader.withdraw());
                let cursors = &writer.channel.memory.cursors[writer.channel.link.side];
                if let Some(resent) = resent {
                    cursors.revoke();
                    writer.stream.write_all(&RING[..resent]).unwrap();
                }
                let mut all = Vec::new();
                while all.len() < read {
                    all.extend(reader.recv(read - all.len()).unwrap_or_default());
                }
                match (goes_on, resent) {
                    (false, _) => {}
                    (true, None) => assert!(writer.retire()),
                    (true, Some(resent)) => {
                        writer.stream.write_all(&RING[resent..]).unwrap();
                        cursors.set_resent();
                    }
                }
                drop(writer);
                all.extend(read_all(&mut reader));
                assert_eq!(
                    all, b"first through the ring",
                    "{resent:?} {read} {goes_on}"
                );
            });
        }
    });
}

/// What the reader has sent when it leaves: nothing, bytes before the ring that the writer has not
/// read, or bytes in the ring.
const SENT_BACK: [(&[u8], &[u8]); 4] = [
    (b"", b""),
    (b"early", b""),
    (b"", b"late"),
    (b"early", b"late"),
];

/// Leaves its reader unable to resend for it, as another user would be.
fn hide_socket(writer: &End) {
    let descriptor = &writer.channel.memory.descriptors[writer.channel.link.side];
    descriptor.store(u32::MAX, std::sync::atomic::Ordering::SeqCst);
}

#[test]
fn a_reader_that_leaves_resends_for_a_stopped_writer_of_its_own_user() {
    for goes_on in [false, true] {
        let mut sets = Default::default();
        let [mut writer, mut reader] = share(&mut sets, connection(), 0);
        writer.send(b"all in the ring").unwrap();
        assert_eq!(reader.recv(4).unwrap(), b"all ");
        assert!(reader.retire());
        assert!(!goes_on || writer.retire());
        drop(writer);
        let mut rest = String::new();
        reader.stream.read_to_string(&mut rest).unwrap();
        assert_eq!(rest, "in the ring");
    }
}

/// A writer that stands still, and the socket of a reader that has left the library meanwhile.
fn leave_a_stopped_writer(
    sets: &mut [StreamSet<u32>; 2],
    early: &[u8],
    late: &[u8],
) -> (End, TcpStream) {
    let (client, mut server) = connection();
    server.write_all(early).unwrap();
    let [mut writer, mut reader] = share(sets, (client, server), 0);
    hide_socket(&writer);
    writer.send(b"in the ring").unwrap();
    assert_eq!(reader.send(late), Ok(late.len()));
    assert!(reader.retire());
    (writer, reader.stream)
}

#[test]
fn a_stopped_writers_death_resets_a_reader_that_has_left() {
    for (early, late) in SENT_BACK {
        let (writer, mut reader) = leave_a_stopped_writer(&mut Default::default(), early, late);
        drop(writer);
        let error = reader.read(&mut [0; 8]).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn if_it_goes_on_both_streams_are_whole() {
    for (early, late) in SENT_BACK {
        let mut sets = Default::default();
        let (mut writer, mut reader) = leave_a_stopped_writer(&mut sets, early, late);
        reader.write_all(b" and more").unwrap();
        reader.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(read_all(&mut writer), [early, late, b" and more"].concat());
        drop(writer);
        let mut all = String::new();
        reader.read_to_string(&mut all).unwrap();
        assert_eq!(all, "in the ring");
    }
}

#[test]
fn if_it_only_closes_the_stream_ends_cleanly() {
    let mut sets = Default::default();
    let (mut writer, mut reader) = leave_a_stopped_writer(&mut sets, b"", b"");
    assert!(writer.channel.retire(Shadow(writer.stream.as_fd()), true));
    drop(writer);
    let mut all = String::new();
    reader.read_to_string(&mut all).unwrap();
    assert_eq!(all, "in the ring");
}

#[test]
fn a_reader_that_can_send_no_filler_is_reset_at_once() {
    let mut sets = Default::default();
    let [mut writer, mut reader] = share(&mut sets, connection(), 0);
    hide_socket(&writer);
    writer.send(b"in the ring").unwrap();
    assert!(!reader.withdraw());
    reader.stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(!reader.retire());
}

#[test]
fn stopped_peers_together_cost_one_wait() {
    let mut sets = Default::default();
    let mut pairs: Vec<_> = (0..200)
        .map(|_| share(&mut sets, connection(), 0))
        .collect();
    let start = Instant::now();
    for [peer, ours] in &mut pairs {
        peer.send(b"never resent").unwrap();
        assert!(!ours.withdraw());
    }
    // Half of what a full wait for each would take.
    assert!(start.elapsed() < Duration::from_secs(10));
}

#[test]
fn a_peer_cannot_keep_us_on_the_ring_by_refilling_it() {
    let mut sets = Default::default();
    let [mut peer, mut ours] = share(&mut sets, connection(), 0);
    peer.send(b"x").unwrap();
    assert!(!ours.withdraw());
    let cursors = &peer.channel.memory.cursors[peer.channel.link.side];
    let is_over = (1..10).any(|round| {
        cursors.publish(round * CAPACITY as u64);
        ours.recv(CAPACITY) == Err(CallError::Over)
    });
    assert!(is_over);
}

#[test]
fn a_peer_that_floods_its_link_loses_it_and_no_other() {
    let floods: [fn(&End, usize); 2] = [
        |peer, index| (peer.channel.link).signal(Signal { poll_set: 0, index }),
        |peer, slot| peer.channel.link.announce(slot),
    ];
    for flood in floods {
        let mut sets: [StreamSet<u32>; 2] = Default::default();
        let [peer, mut victim] = share(&mut sets, connection(), 0);
        let [mut polled, ..] = PollSet::all();
        polled.insert(&mut victim.channel, 0);
        // The next peer is another process, with a link of its own.
        let links = std::mem::take(&mut sets[1].links);
        let [mut client, mut server] = share(&mut sets, connection(), 1);
        sets[1].links.extend(links);
        (1..100).for_each(|slot| flood(&peer, slot));
        let mut news = Vec::new();
        polled.poll(|&owner, _| news.push(owner));
        sets[1].housekeeping(|_| ());
        assert!(victim.channel.link.is_broken() && news.is_empty());
        assert!(!server.channel.link.is_broken());
        client.send(b"intact").unwrap();
        assert_eq!(server.recv(10).unwrap(), b"intact");
    }
}

#[test]
fn bytes_that_are_being_resent_count_once() {
    let mut sets = Default::default();
    let [mut writer, mut reader] = share(&mut sets, connection(), 0);
    writer.send(b"in the ring").unwrap();
    writer.stream.write_all(b"in the").unwrap();
    reader.stream.peek(&mut [0]).unwrap();
    assert_eq!(reader.channel.unread(Shadow(reader.stream.as_fd())), 11);
}

#[test]
fn a_ring_is_freed_at_its_end_and_a_draining_reader_gets_no_zeros() {
    let [mut client, mut server] = share(&mut Default::default(), connection(), 0);
    assert_eq!(client.send(&vec![7; CAPACITY]), Ok(CAPACITY));
    hide_socket(&client);
    assert!(!server.withdraw());
    let mut all = server.recv(1000).unwrap();
    assert!(client.retire());
    let mut left = vec![1; CAPACITY];
    (server.channel.memory.mapping()).read(4096, &mut left);
    assert!(left == vec![0; CAPACITY]);
    drop(client);
    all.extend(read_all(&mut server));
    assert!(all == vec![7; CAPACITY]);
}
