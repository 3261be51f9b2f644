//! Queues that grow, their bounds, and the progress thread.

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
