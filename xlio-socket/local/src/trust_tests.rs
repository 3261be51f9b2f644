//! Mocks that are not the other end, though they run as its user, and peers that send what is slow to close.

use std::io::Write;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::{self, SocketAddrUnix, sockopt};
use xlio_host::Shadow;
use xlio_shm::unix;

use crate::flag::{Flag, Form, Step};
use crate::identity::Ends;
use crate::message::{LAYOUT, Message};
use crate::tests::connection;
use crate::watch::Watch;
use crate::{Obstacle, Offer, Pairing, StreamSet};

const GREETING: Message = Message::Greeting { can_receive: true };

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
        Ends::new(self.shadow(), &self.shadow().local_peer().unwrap().unwrap()).unwrap()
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

/// Whether the library has sent it no message of the handshake.
fn has_got_nothing(socket: &OwnedFd) -> bool {
    let mut messages = std::iter::from_fn(|| unix::receive(socket).ok()?);
    messages.all(|it| it.number == 0 && it.files.is_empty())
}

/// Takes all calls, and greets each as the peer would.
fn greet_callers(squatter: &OwnedFd) -> Vec<OwnedFd> {
    let callers = std::iter::from_fn(|| unix::accept(squatter).ok());
    Vec::from_iter(callers.inspect(|it| _ = GREETING.send(it, &[])))
}

/// Connects as the peer would: the control socket, and then the doorbell.
fn call(name: &SocketAddrUnix) -> [OwnedFd; 2] {
    [(); 2].map(|()| {
        let socket = connect(name);
        unix::send(&socket, 0, &[]).unwrap();
        socket
    })
}

/// Has a mock that does hold the peer's socket call, and be greeted.
fn call_as_peer(listener: &mut End, peer: &End) -> [OwnedFd; 2] {
    assert_eq!(listener.pair(), Err(Obstacle::PeerAbsent));
    let sockets = call(&listener.name());
    let _flag = Flag::raised(peer.shadow(), Step::Called(Form::Options), Form::Options);
    assert_eq!(listener.pair(), Err(Obstacle::Handshake));
    assert_eq!(
        Message::receive(&sockets[0], 0).unwrap().unwrap().0,
        GREETING
    );
    sockets
}

/// Lets the two take turns, and says whether both come to have the memory.
fn can_pair(ends: [&mut End; 2]) -> bool {
    let mut is_ready = [false; 2];
    for side in [0, 1].repeat(10) {
        is_ready[side] = is_ready[side] || ends[side].pair().is_ok();
    }
    is_ready == [true; 2]
}

/// As a process that is killed, after its socket was passed on where the library could not see it.
fn leave_flag_raised(end: &End, step: Step) {
    std::mem::forget(Flag::raised(end.shadow(), step, Form::Options).unwrap());
}

fn connect(name: &SocketAddrUnix) -> OwnedFd {
    let socket = unix::socket().unwrap();
    net::connect(&socket, name).unwrap();
    socket
}

#[test]
fn a_squatter_gets_nothing_and_the_ends_pair_once_it_has_gone() {
    let [mut first, mut second] = End::two();
    let squatter = squat(&first.name());
    assert_eq!(first.pair(), Err(Obstacle::NameTaken));
    assert_eq!(second.pair(), Err(Obstacle::Handshake));
    let callers = greet_callers(&squatter);
    assert_eq!(second.pair(), Err(Obstacle::PeerAbsent));
    assert!(callers.len() >= 2 && callers.iter().all(has_got_nothing));
    drop(squatter);
    assert!(can_pair([&mut first, &mut second]));
}

#[test]
fn a_flag_that_a_killed_listener_left_raised_gives_a_squatter_nothing() {
    let [mut first, mut second] = End::two();
    leave_flag_raised(&first, Step::Accepted(Form::Options));
    let (squatter, mut callers) = (squat(&first.name()), Vec::new());
    for _ in 0..10 {
        assert!(second.pair().is_err());
        callers.extend(greet_callers(&squatter));
    }
    assert!(callers.len() >= 2 && callers.iter().all(has_got_nothing));
    drop((squatter, callers));
    assert!(!can_pair([&mut first, &mut second]));
    assert_eq!(first.pair(), Err(Obstacle::OptionsInUse));
}

#[test]
fn nor_does_a_killed_callers_let_another_in() {
    let [mut listener, peer] = End::two();
    leave_flag_raised(&peer, Step::Called(Form::Options));
    assert!((0..4).all(|_| listener.pair().is_err()));
    let socket = unix::socket().unwrap();
    assert_eq!(
        net::bind(&socket, &listener.name()),
        Err(rustix::io::Errno::ADDRINUSE)
    );
    assert_eq!(
        net::connect(&socket, &listener.name()),
        Err(rustix::io::Errno::CONNREFUSED)
    );
}

#[test]
fn a_third_process_that_calls_gets_nothing_even_beside_the_peer() {
    let [mut listener, mut peer] = End::two();
    assert!(listener.pair().is_err());
    let intruder = call(&listener.name());
    GREETING.send(&intruder[0], &[]).unwrap();
    assert!((0..4).all(|_| listener.pair().is_err()));
    assert!(can_pair([&mut peer, &mut listener]));
    assert!(intruder.iter().all(has_got_nothing));
}

#[test]
fn nor_does_one_that_has_the_listeners_other_name_and_calls_in_the_peers_place() {
    let [mut listener, mut peer] = End::two();
    assert!(listener.pair().is_err());
    let squatter = squat(&peer.ends().peers_name(Form::Timer).unwrap());
    let intruder = call(&listener.name());
    // A full queue hides the true name from the peer.
    while net::connect(unix::socket().unwrap(), &listener.name()).is_ok() {}
    assert_eq!(peer.pair(), Err(Obstacle::Handshake));
    assert!(listener.pair().is_err());
    let callers = greet_callers(&squatter);
    assert!(peer.pair().is_err());
    assert!(callers.len() >= 2 && callers.iter().chain(&intruder).all(has_got_nothing));
}

#[test]
fn a_keepalive_timer_is_not_believed_once_it_could_have_started_again() {
    let [end, peer] = End::two();
    sockopt::set_tcp_keepidle(&peer.stream, Duration::from_secs(1)).unwrap();
    sockopt::set_tcp_keepintvl(&peer.stream, Duration::from_secs(1)).unwrap();
    sockopt::set_socket_keepalive(&peer.stream, true).unwrap();
    let mut ends = end.ends();
    ends.form = Form::Timer;
    let mut watch = Watch::new(ends);
    while !watch.sees_lowered(end.shadow()) {
        std::thread::sleep(Duration::from_millis(1));
    }
    std::thread::sleep(Duration::from_millis(1100));
    assert!(watch.has_expired());
}

#[test]
fn a_peer_with_another_layout_is_given_no_memory() {
    let [mut listener, peer] = End::two();
    let [control, _doorbell] = call_as_peer(&mut listener, &peer);
    let greeting = [!LAYOUT, 1, 0].map(u64::to_ne_bytes);
    unix::send_bytes(&control, greeting.as_flattened(), &[]).unwrap();
    assert!((0..3).all(|_| listener.pair() == Err(Obstacle::OtherVersion)));
    assert!(has_got_nothing(&control));
}

#[test]
fn of_two_ends_that_listen_one_calls() {
    for order in [[0, 1], [1, 0]] {
        let mut ends = End::two();
        for end in &mut ends {
            let listener = crate::listener::Listener::open(end.ends()).unwrap();
            let state = end
                .set
                .offers
                .add(crate::offer::OfferState::Listening(listener));
            end.offer.0.get_or_insert_default().state = Some(state);
        }
        assert!(can_pair(ends.get_disjoint_mut(order).unwrap()));
    }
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
    // From a third process: never accepted, alone, with too many others, and behind another message.
    for (copies, is_heard, is_second) in [
        (1, false, false),
        (1, true, false),
        (4, true, false),
        (1, true, true),
    ] {
        let [mut listener, mut peer] = End::two();
        assert!(listener.pair().is_err());
        let intruder = connect(&listener.name());
        if is_second {
            unix::send(&intruder, 7, &[]).unwrap();
        }
        let _other_end = send_lingering(&intruder, copies);
        assert!(!is_heard || can_pair([&mut peer, &mut listener]));
        drop(listener);
    }
    // From the true peer, behind its greeting.
    for (socket, is_read) in [(0, false), (0, true), (1, false), (1, true)] {
        let [mut listener, peer] = End::two();
        let sockets = call_as_peer(&mut listener, &peer);
        GREETING.send(&sockets[0], &[]).unwrap();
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
