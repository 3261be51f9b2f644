//! Queues that grow, their bounds, and the progress thread.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use xlio_fabric::*;
use xlio_tests::wait_until;

use crate::settings::{Node, with};
use crate::side::pattern;

fn growing(change: impl FnOnce(&mut Options)) -> Result<Node> {
    with(|options| {
        options.cq_overcommit = true;
        options.progress_thread = true;
        change(options);
    })
}

/// Retries for as long as the answer is "again".
fn retrying(node: &Node, post: impl Fn() -> xlio_fabric::Result<()>) -> Result<()> {
    loop {
        match post() {
            Err(Error::Again) => node.domain.progress()?,
            result => return Ok(result?),
        }
    }
}

#[test]
fn a_message_gets_past_any_number_that_nobody_has_asked_for() -> Result<()> {
    const EARLY: u64 = 30_000;
    let (sender, receiver) = (growing(|_| ())?, growing(|_| ())?);
    let peer = sender.peers.insert(receiver.endpoint.address())?;
    for number in 0..=EARLY {
        let how = Transmit::silent()
            .tag(u64::from(number == EARLY))
            .data(number);
        retrying(&sender, || sender.endpoint.inject(peer, &[7; 100], how))?;
    }
    let inbox = receiver.domain.allocate(100, Access::empty())?;
    for number in [EARLY].into_iter().chain(0..EARLY) {
        let which = Receive::new(number).tag(u64::from(number == EARLY), 0);
        receiver.endpoint.receive(inbox.slice(..)?, which)?;
        if number == EARLY {
            assert_eq!(receiver.next()?.data, Some(EARLY));
        }
    }
    for _ in 0..EARLY {
        let done = receiver.next()?;
        assert_eq!((done.data, done.fault), (Some(done.context), None));
    }
    assert_eq!(receiver.domain.counters().unexpected_bytes, 0);
    Ok(())
}

#[test]
fn unexpected_messages_stop_at_their_bound_and_none_is_lost() -> Result<()> {
    const BOUND: u64 = 2 << 20;
    const SENT: u64 = 50_000;
    let (sender, receiver) = (
        growing(|_| ())?,
        growing(|options| options.max_buffered_bytes = BOUND as usize)?,
    );
    let peer = sender.peers.insert(receiver.endpoint.address())?;
    for number in 0..SENT {
        sender
            .endpoint
            .send(peer, Buffer::empty(), Transmit::silent().data(number))?;
    }
    let held = || receiver.domain.counters().unexpected_bytes;
    wait_until("the bound is reached", || Ok(held() >= BOUND))?;
    assert_eq!(receiver.queue.wait(Some(Duration::from_millis(200)))?, None);
    assert!(held() < BOUND + (1 << 20));
    for number in 0..SENT {
        receiver
            .endpoint
            .receive(Buffer::empty(), Receive::new(0))?;
        assert_eq!(receiver.next()?.data, Some(number));
    }
    Ok(())
}

#[test]
fn a_bound_that_nothing_relieves_becomes_an_error_that_names_it() -> Result<()> {
    let node = growing(|options| {
        options.max_operations = 5000;
        options.peer_timeout = Duration::from_millis(100);
    })?;
    let post = || node.endpoint.receive(Buffer::empty(), Receive::new(0));
    (0..5000).try_for_each(|_| post())?;
    assert!(matches!(post(), Err(Error::Again)));
    let message = retrying(&node, post).unwrap_err().to_string();
    assert!(
        message.contains("5000 posted receives") && message.contains("FI_XLIO_MAX_OPERATIONS"),
        "{message}"
    );
    Ok(())
}

#[test]
fn fixed_queues_have_the_depth_that_was_asked_for() -> Result<()> {
    let node = with(|_| ())?;
    let (queue, options) = (
        node.domain.completion_queue(100_000)?,
        EndpointOptions::default().depths(1, 70_000),
    );
    let endpoint = node
        .domain
        .endpoint_with(None, &node.peers, &queue, &queue, options)?;
    let post = || endpoint.receive(Buffer::empty(), Receive::new(0));
    (0..70_000).try_for_each(|_| post())?;
    assert!(matches!(post(), Err(Error::Again)));
    Ok(())
}

#[test]
fn descriptors_are_readable_while_there_is_something_to_read() -> Result<()> {
    let (sender, receiver) = (growing(|_| ())?, with(|_| ())?);
    let counter = receiver.domain.counter()?;
    let options = EndpointOptions::default().count(Counted::Receives, &counter);
    let Node {
        domain,
        peers,
        queue,
        ..
    } = &receiver;
    let endpoint = domain.endpoint_with(None, peers, queue, queue, options)?;
    let descriptors = [queue.descriptor()?, counter.descriptor()?];
    let readable = |tv_sec| {
        descriptors.each_ref().map(|descriptor| {
            let limit = Timespec { tv_sec, tv_nsec: 0 };
            poll(&mut [PollFd::new(descriptor, PollFlags::IN)], Some(&limit)) == Ok(1)
        })
    };
    let peer = sender.peers.insert(endpoint.address())?;
    for round in 1..=3 {
        endpoint.receive(Buffer::empty(), Receive::new(round))?;
        assert_eq!(readable(0), [false; 2]);
        sender.endpoint.inject(peer, &[], Transmit::silent())?;
        assert_eq!(readable(60), [true; 2]);
        assert_eq!(queue.read()?.map(|done| done.context), Some(round));
        assert_eq!(readable(0), [false, true]);
        assert_eq!(counter.read()?.successes, round);
    }
    Ok(())
}

/// Bursts are batched, and on `shm` the receiver fetches the longer messages. Neither may need
/// another call from the sender, or a receive.
#[test]
fn sends_end_before_they_match_and_arrive_in_order_while_the_sender_computes() -> Result<()> {
    let (sender, receiver) = (growing(|_| ())?, growing(|_| ())?);
    let peer = sender.peers.insert(receiver.endpoint.address())?;
    let (bytes, inbox) = (
        pattern(1, 65536),
        receiver.domain.allocate(65536, Access::empty())?,
    );
    let sizes = [8, 8, 8, 100, 5000, 8, 20_000, 8, 65536, 9, 10, 500, 11];
    let send_all = || {
        sizes.iter().try_for_each(|&size| {
            // SAFETY: the bytes outlive the completions, and stay as they are.
            let buffer = unsafe { Buffer::from_raw(bytes.as_ptr(), size) };
            sender.endpoint.send(peer, buffer, Transmit::new(0))
        })
    };
    let end_sends = || {
        sizes
            .iter()
            .try_for_each(|_| sender.next().map(|done| assert_eq!(done.fault, None)))
    };
    let receive_all = || {
        sizes.iter().try_for_each(|&size| {
            receiver
                .endpoint
                .receive(inbox.slice(..)?, Receive::new(0))?;
            assert!(inbox.to_vec(..receiver.next()?.len)? == bytes[..size]);
            anyhow::Ok(())
        })
    };
    for _ in 0..10 {
        send_all()?;
        end_sends().and_then(|()| receive_all())?;
        send_all()?;
        receive_all().and_then(|()| end_sends())?;
    }
    assert!(receiver.domain.counters().bulk_bytes > 0);
    Ok(())
}

/// Runs a case on `shm`, and on kernel sockets. It is given a way to open nodes with a bound.
fn on_both_links(case: impl Fn(&dyn Fn(usize) -> Result<Node>) -> Result<()>) -> Result<()> {
    let tcp = Query::new().provider(Provider::Tcp).node("127.0.0.1");
    for query in [Query::new().provider(Provider::Shm), tcp] {
        case(&|bound| {
            let mut options = Options::default();
            options.cq_overcommit = true;
            options.progress_thread = true;
            options.same_host_shm = false;
            options.max_buffered_bytes = bound;
            Node::open(&query, options, 16)
        })?;
    }
    Ok(())
}

const SMALL_BOUND: usize = 1 << 20;
const LARGE_BOUND: usize = 256 << 20;

fn inject_numbered(sender: &Node, receiver: &Node, count: usize) -> Result<()> {
    let peer = sender.peers.insert(receiver.endpoint.address())?;
    (0..count).try_for_each(|number| {
        let (bytes, how) = (pattern(number, 4096), Transmit::silent().tag(0));
        retrying(sender, || sender.endpoint.inject(peer, &bytes, how))
    })
}

fn receive_numbered(receiver: &Node, count: usize, len: usize) -> Result<()> {
    let inbox = receiver.domain.allocate(len, Access::empty())?;
    for number in 0..count {
        let which = Receive::new(0).tag(0, 0);
        receiver.endpoint.receive(inbox.slice(..)?, which)?;
        assert_eq!(receiver.next()?.fault, None);
        assert!(inbox.to_vec(..)? == pattern(number, len));
    }
    Ok(())
}

#[test]
fn closing_waits_until_a_late_receiver_has_the_injected_messages() -> Result<()> {
    on_both_links(|open| {
        let (sender, receiver) = (open(LARGE_BOUND)?, open(SMALL_BOUND)?);
        inject_numbered(&sender, &receiver, 800)?;
        thread::scope(|scope| {
            scope.spawn(|| drop(sender));
            // Longer than an endpoint lingers for anything else.
            thread::sleep(Duration::from_secs(2));
            receive_numbered(&{ receiver }, 800, 4096)
        })
    })
}

#[test]
fn closing_does_not_wait_for_a_peer_that_can_never_receive() -> Result<()> {
    on_both_links(|open| {
        let (one, other) = (open(2 * SMALL_BOUND)?, open(2 * SMALL_BOUND)?);
        inject_numbered(&one, &other, 900)?;
        inject_numbered(&other, &one, 900)?;
        let closing = [one, other].map(|node| thread::spawn(|| drop(node)));
        wait_until("both have closed", || {
            Ok(closing.iter().all(|thread| thread.is_finished()))
        })
    })
}

#[test]
fn blocking_sends_beyond_the_byte_credit_end_before_any_receive() -> Result<()> {
    on_both_links(|open| {
        let nodes = [open(LARGE_BOUND)?, open(LARGE_BOUND)?];
        for (sender, receiver) in [(&nodes[0], &nodes[1]), (&nodes[1], &nodes[0])] {
            let peer = sender.peers.insert(receiver.endpoint.address())?;
            let outbox = sender.domain.allocate(8192, Access::empty())?;
            for number in 0..600 {
                outbox.write(0, &pattern(number, 8192))?;
                let how = Transmit::new(0).tag(0);
                sender.endpoint.send(peer, outbox.slice(..)?, how)?;
                assert_eq!(sender.next()?.fault, None);
            }
        }
        nodes
            .iter()
            .try_for_each(|node| receive_numbered(node, 600, 8192))
    })
}

#[test]
fn a_message_gets_past_data_that_the_bound_leaves_with_its_sender() -> Result<()> {
    on_both_links(|open| {
        let (sender, receiver) = (open(LARGE_BOUND)?, open(SMALL_BOUND)?);
        inject_numbered(&sender, &receiver, 800)?;
        let peer = sender.peers.insert(receiver.endpoint.address())?;
        sender
            .endpoint
            .inject(peer, &[], Transmit::silent().tag(1))?;
        receiver
            .endpoint
            .receive(Buffer::empty(), Receive::new(1).tag(1, 0))?;
        assert_eq!(receiver.next()?.tag, Some(1));
        assert!(receiver.domain.counters().unexpected_bytes < 5 * SMALL_BOUND as u64 / 2);
        receive_numbered(&receiver, 800, 4096)
    })
}

#[test]
fn a_peer_that_connects_at_the_bound_is_heard_once_there_is_room() -> Result<()> {
    on_both_links(|open| {
        let (receiver, late) = (open(SMALL_BOUND)?, open(SMALL_BOUND)?);
        let early = [open(LARGE_BOUND)?, open(LARGE_BOUND)?];
        let held = || receiver.domain.counters().unexpected_bytes as usize;
        // The first stays below twice the bound, so that the second is accepted.
        for (sender, total) in early.iter().zip([1, 2]) {
            inject_numbered(sender, &receiver, 256)?;
            wait_until(
                "the messages are held",
                || Ok(held() >= total * SMALL_BOUND),
            )?;
        }
        let peer = late.peers.insert(receiver.endpoint.address())?;
        late.endpoint
            .send(peer, Buffer::empty(), Transmit::new(0).tag(1))?;
        assert_eq!(late.next()?.fault, None);
        receiver
            .endpoint
            .receive(Buffer::empty(), Receive::new(1).tag(1, 0))?;
        assert_eq!(receiver.queue.wait(Some(Duration::from_millis(300)))?, None);
        drop(late);
        let inbox = receiver.domain.allocate(4096, Access::empty())?;
        for _ in 0..512 {
            receiver
                .endpoint
                .receive(inbox.slice(..)?, Receive::new(0).tag(0, 0))?;
        }
        for _ in 0..=512 {
            assert_eq!(receiver.next()?.fault, None);
        }
        Ok(())
    })
}
