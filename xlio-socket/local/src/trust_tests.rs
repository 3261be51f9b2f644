//! Mocks that are not the other end, though they run as its user, and peers that send what is slow to close.

use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::net::{self, SocketAddrUnix, sockopt};
use xlio_host::Shadow;
use xlio_shm::{Shared, unix};

use crate::daemon::Introduction;
use crate::identity::Ends;
use crate::link::{Inboxes, Sockets};
use crate::listener::private;
use crate::offer::OfferState;
use crate::ring::Rings;
use crate::tests::connection;
use crate::unread::MOST_FOR_ONE;
use crate::{Obstacle, Offer, Pairing, StreamSet};

/// One end of a connection, with a set of its own. The offer is dropped before the socket.
struct End {
    offer: Offer,
    set: StreamSet<()>,
    stream: TcpStream,
}

impl End {
    fn two() -> [Self; 2] {
        <[_; 2]>::from(connection()).map(|stream| Self {
            offer: Offer::default(),
            set: StreamSet::default(),
            stream,
        })
    }

    fn shadow(&self) -> Shadow<'_> {
        Shadow(self.stream.as_fd())
    }

    fn ends(&self) -> Ends {
        Ends::new(self.shadow(), self.shadow().local_peer().unwrap().unwrap()).unwrap()
    }

    fn name(&self) -> SocketAddrUnix {
        self.ends().own_name().unwrap()
    }

    fn pair(&mut self) -> Result<(), Obstacle> {
        match self.set.pair(Shadow(self.stream.as_fd()), &mut self.offer) {
            Pairing::Ready(_) => Ok(()),
            Pairing::Waiting(obstacle) => Err(obstacle),
            Pairing::Remote => panic!("the peer is on this host"),
        }
    }
}

fn squat(name: &SocketAddrUnix) -> OwnedFd {
    let socket = unix::socket().unwrap();
    net::bind(&socket, name).unwrap();
    net::listen(&socket, 64).unwrap();
    socket
}

fn has_got_nothing(squatter: &OwnedFd) -> bool {
    let mut callers = std::iter::from_fn(|| unix::accept(squatter).ok());
    callers.all(|it| unix::receive(it).is_err_and(|it| it.kind() == ErrorKind::UnexpectedEof))
}

/// Sends a well-formed invitation with this proof, and gives the control socket and the doorbell.
fn invite(name: &SocketAddrUnix, proof: BorrowedFd<'_>) -> [OwnedFd; 2] {
    let sockets = [(); 2].map(|()| connect(name));
    let (_, rings) = Shared::<Rings>::create(c"mock").unwrap();
    let (_, inboxes) = Shared::<Inboxes>::create(c"mock").unwrap();
    unix::send(&sockets[1], 7, &[]).unwrap();
    unix::send(&sockets[0], 7, &[rings.as_fd(), inboxes.as_fd(), proof]).unwrap();
    sockets
}

fn connect(name: &SocketAddrUnix) -> OwnedFd {
    let socket = unix::socket().unwrap();
    net::connect(&socket, name).unwrap();
    socket
}

#[test]
fn a_squatter_on_one_name_gets_nothing_and_the_ends_meet_at_the_other() {
    let [mut first, mut second] = End::two();
    let squatter = squat(&first.name());
    assert_eq!(first.pair(), Err(Obstacle::NameTaken));
    assert_eq!(second.pair(), Err(Obstacle::PeerAbsent));
    assert_eq!(second.pair(), Err(Obstacle::PeerAbsent));
    assert_eq!((first.pair(), second.pair()), (Ok(()), Ok(())));
    assert!(has_got_nothing(&squatter));
}

#[test]
fn nor_does_one_who_takes_the_name_after_an_offer_has_ended() {
    let withdraw = |end: &mut End| end.offer = Offer::default();
    let evict = |end: &mut End| {
        let mut others: Vec<_> = (0..40).map(|_| End::two()).collect();
        for [other, _] in &mut others {
            end.set.pair(Shadow(other.stream.as_fd()), &mut other.offer);
        }
    };
    // The process dies after it has passed the socket on, so nothing runs that could lower the flag.
    let pass_on_and_die = |end: &mut End| {
        end.offer.suspend();
        let copy = end.stream.try_clone().unwrap();
        drop(std::mem::replace(&mut end.stream, copy));
        end.offer = Offer::default();
    };
    for end_offer in [withdraw, evict, pass_on_and_die] {
        let [mut first, mut second] = End::two();
        assert!(first.pair().is_err());
        end_offer(&mut first);
        let squatter = squat(&first.name());
        assert_eq!(second.pair(), Err(Obstacle::PeerAbsent));
        assert!(has_got_nothing(&squatter));
    }
}

#[test]
fn nor_does_one_who_takes_it_between_the_callers_look_and_its_call() {
    for has_netlink in [true, false] {
        let [mut first, mut second] = End::two();
        assert!(first.pair().is_err());
        let (shadow, mut ends) = (Shadow(second.stream.as_fd()), second.ends());
        ends.peer.options.take_if(|_| !has_netlink);
        // A reading of /proc/locks can miss a line while other processes' locks come and go.
        let look = |_| {
            second.set.lock_table_budget = Default::default();
            assert!(first.pair().is_err());
            second.set.prepare_call(shadow, &ends, true).ok()
        };
        let handle = (0..100).find_map(look).unwrap();
        first.offer = Offer::default();
        let squatter = squat(&first.name());
        assert!(second.set.call(shadow, &ends, &handle).is_err());
        assert!(has_netlink || second.set.prepare_call(shadow, &ends, true).is_err());
        assert!(has_got_nothing(&squatter));
    }
}

#[test]
fn only_the_handle_of_the_peers_socket_opens_an_offer() {
    let ([mut listener, peer], [other, _]) = (End::two(), End::two());
    assert!(listener.pair().is_err());
    for proof in [
        other.shadow().handle().unwrap(),
        listener.shadow().handle().unwrap(),
        std::fs::File::open("/").unwrap().into(),
        xlio_shm::sealed_file(c"mock", 1).unwrap(),
    ] {
        let _sockets = invite(&listener.name(), proof.as_fd());
        assert_eq!(listener.pair(), Err(Obstacle::PeerAbsent));
    }
    let _sockets = invite(&listener.name(), peer.shadow().handle().unwrap().as_fd());
    assert_eq!(listener.pair(), Ok(()));
}

#[test]
fn an_introduced_end_invites_if_its_peer_may_not_but_only_so_often() {
    let [mut end, _] = End::two();
    let mut hoard = Vec::new();
    let mut is_invited = |hoard: &mut Vec<_>, tenant| {
        let [(control, theirs), (doorbell, _)] = [(); 2].map(|()| unix::pair().unwrap());
        unix::send(&theirs, 0, &[]).unwrap();
        hoard.push(theirs);
        let (control, doorbell) = (private(control).unwrap(), private(doorbell).ok());
        let state = OfferState::Introduced(Introduction {
            sockets: Sockets { control, doorbell },
            process: 1,
            tenant,
            invites: false,
        });
        end.offer.0.get_or_insert_default().state = Some(Arc::new(Mutex::new(state)));
        end.pair()
    };
    assert!((0..MOST_FOR_ONE).all(|_| is_invited(&mut hoard, 7).is_ok()));
    assert_eq!(is_invited(&mut hoard, 7), Err(Obstacle::UnreadInvitations));
    assert_eq!(is_invited(&mut hoard, 8), Ok(()));
    unix::receive(&hoard[0]).unwrap();
    assert_eq!(is_invited(&mut hoard, 7), Ok(()));
}

/// The two ends, the one with the lower inode first.
fn by_inode() -> [End; 2] {
    let mut ends = End::two();
    ends.sort_by_key(|end| end.ends().own.inode);
    ends
}

fn make_both_listen(first: &mut End, second: &mut End) {
    assert!(first.pair().is_err());
    first.offer.suspend();
    assert!(second.pair().is_err());
}

#[test]
fn of_two_ends_that_listen_the_lower_calls_at_once() {
    let [mut lower, mut higher] = by_inode();
    make_both_listen(&mut lower, &mut higher);
    assert_eq!((lower.pair(), higher.pair()), (Ok(()), Ok(())));
}

#[test]
fn the_higher_end_calls_only_after_it_has_left_that_to_the_lower() {
    let [mut lower, mut higher] = by_inode();
    make_both_listen(&mut higher, &mut lower);
    let tries = [(); 3].map(|()| higher.pair().is_ok());
    assert_eq!((tries, lower.pair()), ([false, false, true], Ok(())));
}

/// Queues on `socket` the last reference to a connection whose close waits for a minute, or until the
/// stream that is returned is dropped.
fn send_lingering(socket: &OwnedFd, copies: usize) -> TcpStream {
    let (mut lingering, other_end) = connection();
    lingering.set_nonblocking(true).unwrap();
    sockopt::set_socket_send_buffer_size(&lingering, 1).unwrap();
    while lingering.write(&[0; 1 << 16]).is_ok() {}
    sockopt::set_socket_linger(&lingering, Some(Duration::from_secs(60))).unwrap();
    unix::send(socket, 0, &vec![lingering.as_fd(); copies]).unwrap();
    other_end
}

#[test]
fn a_lingering_socket_holds_nobody_up_wherever_it_is_queued() {
    let start = Instant::now();
    // From a stranger: never accepted, as a proof, with too many others, and behind another message.
    for (copies, is_heard, is_second) in [
        (1, false, false),
        (1, true, false),
        (4, true, false),
        (1, true, true),
    ] {
        let [mut listener, _peer] = End::two();
        assert!(listener.pair().is_err());
        let stranger = connect(&listener.name());
        if is_second {
            unix::send(&stranger, 7, &[]).unwrap();
        }
        let _other_end = send_lingering(&stranger, copies);
        assert!(!is_heard || listener.pair().is_err());
        drop(listener);
    }
    // From the true peer, behind its invitation.
    for (socket, is_read) in [(0, false), (0, true), (1, false), (1, true)] {
        let [mut listener, peer] = End::two();
        assert!(listener.pair().is_err());
        let sockets = invite(&listener.name(), peer.shadow().handle().unwrap().as_fd());
        let _other_end = send_lingering(&sockets[socket], 1);
        assert_eq!(listener.pair(), Ok(()));
        if is_read {
            listener.set.housekeeping(|()| ());
            listener.set.drain_doorbell();
            assert!(listener.set.links[0].is_broken());
        }
        drop(listener);
    }
    assert!(start.elapsed() < Duration::from_secs(50));
}
