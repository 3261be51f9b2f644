//! The cases about messages.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use xlio_fabric::*;

use crate::side::{Side, TIMEOUT, pattern};

/// Every way that a message can travel, expected and unexpected, and cut short.
pub fn sizes(side: &mut Side) -> Result<()> {
    let sizes = [0, 1, 64, 8200, 65536, 65537, side.large()];
    for (is_expected, room) in [(true, side.large()), (false, side.large()), (true, 10)] {
        for size in sizes {
            let bytes = pattern(size, size);
            if side.leads {
                side.sync(0)?;
                let source = side.filled(&bytes, Access::empty())?.slice(..size)?;
                side.endpoint
                    .send(side.peer, source, Transmit::new(1).data(!0 - size as u64))?;
                assert_eq!(side.done(1)?.kind, Kind::Send);
                continue;
            }
            let inbox = side.zeroed(room + 1)?;
            if !is_expected {
                side.sync(0)?;
                assert_eq!(side.arrival(Receive::new(0))?.len, size);
            }
            side.endpoint
                .receive(inbox.slice(..room)?, Receive::new(2))?;
            if is_expected {
                side.sync(0)?;
            }
            let (done, len) = (side.next()?, size.min(room));
            assert_eq!(
                (done.kind, done.len, done.overflow),
                (Kind::Receive, len, size - len)
            );
            assert_eq!(done.fault, (size > room).then_some(Fault::Truncated));
            assert_eq!(
                (done.data, done.tag, done.peer),
                (Some(!0 - size as u64), None, Some(side.peer))
            );
            assert!(inbox.to_vec(..=len)? == [&bytes[..len], &[0]].concat());
        }
    }
    Ok(())
}

pub fn tags(side: &mut Side) -> Result<()> {
    if side.leads {
        for (number, tag) in [0x100, 0x2a1, 0x2b2, 0x100, u64::MAX]
            .into_iter()
            .enumerate()
        {
            side.endpoint
                .inject(side.peer, &[number as u8], Transmit::silent().tag(tag))?;
        }
        return Ok(side.endpoint.inject(side.peer, &[5], Transmit::silent())?);
    }
    let inbox = side.zeroed(1)?;
    let any = Receive::new(0);
    for (which, tag, number) in [
        (any, None, 5),
        (any.tag(0x200, 0xff), Some(0x2a1), 1),
        (any.tag(u64::MAX, 0), Some(u64::MAX), 4),
        (any.tag(0x100, 0), Some(0x100), 0),
        (any.tag(0, u64::MAX), Some(0x2b2), 2),
        (any.tag(0x100, 0), Some(0x100), 3),
    ] {
        side.endpoint.receive(inbox.slice(..)?, which)?;
        assert_eq!((side.done(0)?.tag, inbox.to_vec(..)?), (tag, vec![number]));
    }
    Ok(())
}

pub fn peek_claim_cancel(side: &mut Side) -> Result<()> {
    let bytes = pattern(1, 100_000);
    let region = side.filled(&bytes, Access::empty())?;
    if side.leads {
        for tag in [1, 2] {
            side.endpoint.send(
                side.peer,
                region.slice(..)?,
                Transmit::new(tag).tag(tag).data(9),
            )?;
        }
        return side.done(2).and(side.done(1)).map(drop);
    }
    let (inbox, tagged) = (side.zeroed(bytes.len())?, |tag| {
        Receive::new(tag).tag(tag, 0)
    });
    let seen = side.arrival(tagged(2))?;
    assert_eq!(
        (seen.len, seen.tag, seen.data, seen.peer),
        (bytes.len(), Some(2), Some(9), Some(side.peer))
    );
    assert_eq!(side.endpoint.peek(tagged(3))?, None);
    let (first, _) = side.endpoint.claim(tagged(1))?.context("no message")?;
    let (second, _) = side.endpoint.claim(tagged(2))?.context("no message")?;
    side.endpoint.receive(inbox.slice(..)?, tagged(1))?;
    side.stays_quiet()?;
    assert!(side.endpoint.cancel(1)? && !side.endpoint.cancel(1)?);
    assert_eq!(side.failed(1)?, Fault::Cancelled);
    side.endpoint.discard(second)?;
    assert!(side.endpoint.discard(second).is_err());
    side.endpoint.receive_claimed(first, inbox.slice(..)?, 7)?;
    side.done(7)?;
    assert!(inbox.to_vec(..)? == bytes);
    Ok(())
}

/// A second sender's earlier message must be passed over.
pub fn directed(side: &mut Side) -> Result<()> {
    let second = side
        .domain
        .endpoint(None, &side.peers, &side.queue, &side.queue)?;
    if side.leads {
        second.inject(
            side.peer,
            b"second",
            Transmit::new(1).level(Level::Transmit),
        )?;
        side.done(1)?;
        side.endpoint.inject(
            side.peer,
            b"first!",
            Transmit::new(2).level(Level::Transmit),
        )?;
        side.done(2)?;
        side.introduce(second.address())?;
        return side.sync(0).map(drop);
    }
    let inbox = side.zeroed(6)?;
    side.endpoint
        .receive(inbox.slice(..)?, Receive::new(1).from(side.peer))?;
    side.done(1)?;
    assert_eq!(inbox.to_vec(..)?, b"first!");
    assert_eq!(side.arrival(Receive::new(0))?.peer, None);
    let other = side.introduce(second.address())?;
    side.endpoint
        .receive(inbox.slice(..)?, Receive::new(2).from(other))?;
    assert_eq!(
        (side.done(2)?.peer, inbox.to_vec(..)?),
        (Some(other), b"second".into())
    );
    side.sync(0).map(drop)
}

pub fn multi_receive(side: &mut Side) -> Result<()> {
    let sizes = [100, 70_000, 0, 50, 7];
    if side.leads {
        for size in sizes {
            let source = side
                .filled(&pattern(size, size), Access::empty())?
                .slice(..size)?;
            side.endpoint.send(side.peer, source, Transmit::silent())?;
        }
        return Ok(());
    }
    let inbox = side.zeroed(70_200)?;
    side.arrival(Receive::new(0))?;
    side.endpoint
        .receive(inbox.slice(..)?, Receive::new(1).multi(64))?;
    let mut places = Vec::new();
    for is_last in [false, false, false, true] {
        let done = side.done(1)?;
        assert_eq!(done.released, is_last);
        assert!(inbox.to_vec(done.offset..done.offset + done.len)? == pattern(done.len, done.len));
        places.push((done.offset, done.len));
    }
    places.sort_unstable();
    assert_eq!(places, [(0, 100), (100, 70_000), (70_100, 0), (70_100, 50)]);
    assert_eq!(side.arrival(Receive::new(0))?.len, 7);
    Ok(())
}

/// The bytes are reused before the link is even up.
pub fn inject(side: &mut Side) -> Result<()> {
    let (inbox, mut bytes) = (side.zeroed(MAX_INJECT)?, [0; MAX_INJECT + 1]);
    for round in 0..if side.leads { 300 } else { 0 } {
        bytes.fill(round as u8);
        side.endpoint
            .inject(side.peer, &bytes[1..], Transmit::silent())?;
    }
    assert!(matches!(
        side.endpoint.inject(side.peer, &bytes, Transmit::silent()),
        Err(Error::Invalid(_))
    ));
    side.sync_idle()?;
    for round in 0..if side.leads { 0 } else { 300 } {
        side.endpoint
            .receive(inbox.slice(..)?, Receive::new(round))?;
        side.done(round)?;
        assert!(inbox.to_vec(..)? == [round as u8; MAX_INJECT]);
    }
    Ok(())
}

/// Both sides connect at once. Their two links become one, with messages under way and in order.
pub fn crossing(side: &mut Side) -> Result<()> {
    let (mut sent, mut received, start) = (0, 0, Instant::now());
    side.sync_idle()?;
    loop {
        for _ in 0..20 {
            side.endpoint
                .inject(side.peer, &[], Transmit::silent().data(sent))?;
            sent += 1;
        }
        if sent == 20 {
            side.sync_idle()?;
        }
        while received < sent {
            side.endpoint
                .receive(Buffer::empty(), Receive::new(1).from(side.peer))?;
            assert_eq!(side.done(1)?.data, Some(received));
            received += 1;
        }
        let links = side.domain.counters().links;
        if side.sync(links)? + links == 2 {
            return Ok(());
        }
        assert!(start.elapsed() < TIMEOUT, "there are still {links} links");
    }
}

pub fn delivery(side: &mut Side) -> Result<()> {
    for size in [8, side.large()] {
        let (bytes, inbox) = (pattern(3, size), side.zeroed(size)?);
        if side.leads {
            let source = side.filled(&bytes, Access::empty())?.slice(..)?;
            side.endpoint
                .send(side.peer, source, Transmit::new(1).level(Level::Delivery))?;
            side.sync(0)?;
            side.stays_quiet()?;
            side.sync(0)?;
            side.done(1)?;
            side.sync(0)?;
        } else {
            side.arrival(Receive::new(0))?;
            side.sync(0)?;
            side.sync(0)?;
            side.endpoint.receive(inbox.slice(..)?, Receive::new(2))?;
            side.sync(0)?;
            assert!(
                inbox.to_vec(..)? == bytes,
                "not there when the send completed"
            );
            side.done(2)?;
        }
    }
    Ok(())
}

/// A receiver that posts nothing holds a bounded amount, stops the sender, and loses nothing.
pub fn push_back(side: &mut Side) -> Result<()> {
    let size = if xlio_tests::guest::is_inside() {
        8
    } else {
        400
    };
    let region = side.zeroed(size)?;
    if side.leads {
        let mut sent = 0;
        let mut refused = None;
        while refused.is_none_or(|since: Instant| since.elapsed() < Duration::from_millis(100)) {
            match side
                .endpoint
                .send(side.peer, region.slice(..)?, Transmit::silent().data(sent))
            {
                Ok(()) => (sent, refused) = (sent + 1, None),
                Err(Error::Again) => {
                    refused.get_or_insert_with(Instant::now);
                    side.queue.wait(Some(Duration::from_millis(1)))?;
                }
                Err(error) => return Err(error.into()),
            }
            assert!(sent <= 4096 + QUEUE_DEPTH as u64, "no push-back");
        }
        return side.sync(sent).map(drop);
    }
    let sent = side.sync(0)?;
    assert!(sent >= QUEUE_DEPTH as u64 && side.domain.counters().unexpected_bytes < 2 << 20);
    let (mut posted, mut seen) = (0, vec![false; sent as usize]);
    for _ in 0..sent {
        while posted < sent
            && side
                .endpoint
                .receive(region.slice(..)?, Receive::new(posted))
                .is_ok()
        {
            posted += 1;
        }
        let done = side.next()?;
        assert_eq!((done.data, done.fault), (Some(done.context), None));
        assert!(!std::mem::replace(&mut seen[done.context as usize], true));
    }
    assert_eq!(side.domain.counters().unexpected_bytes, 0);
    Ok(())
}

pub fn sleeping(side: &mut Side) -> Result<()> {
    const PAUSE: Duration = Duration::from_millis(200);
    let cpu = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    for round in 0..2 {
        if side.leads {
            std::thread::sleep(PAUSE * round);
            side.endpoint
                .inject(side.peer, &[], Transmit::new(1).level(Level::Delivery))?;
            side.done(1)?;
        } else {
            let before = cpu()?;
            side.endpoint.receive(Buffer::empty(), Receive::new(1))?;
            side.done(1)?;
            assert!(round == 0 || cpu()? - before < PAUSE / 2, "it spun");
        }
    }
    let queue = &side.queue;
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| queue.wait(None));
        std::thread::sleep(Duration::from_millis(5));
        queue.signal()?;
        assert_eq!(waiter.join().unwrap()?, None);
        Ok(())
    })
}
