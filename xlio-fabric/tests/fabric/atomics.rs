//! The cases about atomics, counters and vectors of buffers.

use anyhow::{Context, Result};
use xlio_fabric::*;

use crate::side::{Side, TIMEOUT, at, pattern};

fn on_u64<'a>(operator: Operator, operands: &'a [u8], compare: &'a [u8]) -> Atomic<'a> {
    Atomic {
        operator,
        datatype: Datatype::U64,
        operands,
        compare,
    }
}

/// Atomics keep their order among reads and writes, and obey the region's rights.
pub fn atomics(side: &mut Side) -> Result<()> {
    const ROUNDS: u64 = 50;
    let region = side.domain.allocate(MAX_ATOMIC, Access::all())?;
    let read_only = side.domain.allocate(8, Access::REMOTE_READ)?;
    let (key, read_only_key) = (side.sync(region.key())?, side.sync(read_only.key())?);
    if !side.leads {
        let done = side.done(0)?;
        assert_eq!(
            (done.kind, done.data, done.len),
            (Kind::RemoteAtomic, Some(9), MAX_ATOMIC)
        );
        assert!(region.to_vec(8..)? == 1u64.to_ne_bytes().repeat(MAX_ATOMIC / 8 - 1));
        return side.sync(0).map(drop);
    }
    let (endpoint, peer, results) = (&side.endpoint, side.peer, side.zeroed(MAX_ATOMIC)?);
    let result = |index: u64| results.slice(index as usize * 8..index as usize * 8 + 8);
    let (one, silent) = (1u64.to_ne_bytes(), Transmit::silent());
    let mut expected = Vec::new();
    for round in 0..ROUNDS {
        let value = 10 * round;
        endpoint.inject_write(peer, &value.to_ne_bytes(), at(key, 0), silent)?;
        endpoint.atomic(
            peer,
            on_u64(Operator::Sum, &one, &[]),
            Some(result(2 * round)?),
            at(key, 0),
            silent,
        )?;
        endpoint.read(peer, result(2 * round + 1)?, at(key, 0), silent)?;
        expected.extend([value, value + 1].map(u64::to_ne_bytes).concat());
    }
    let last = (10 * ROUNDS - 9).to_ne_bytes();
    for (compare, index) in [(one, 2 * ROUNDS), (last, 2 * ROUNDS + 1)] {
        let swap = on_u64(Operator::SwapIfEqual, &one, &compare);
        endpoint.atomic(peer, swap, Some(result(index)?), at(key, 0), silent)?;
    }
    let read = on_u64(Operator::Read, &[], &[]);
    endpoint.atomic(
        peer,
        read,
        Some(result(2 * ROUNDS + 2)?),
        at(key, 0),
        Transmit::new(1),
    )?;
    assert_eq!(side.done(1)?.kind, Kind::FetchAtomic);
    expected.extend([last, last, one].concat());
    assert!(results.to_vec(..expected.len())? == expected);

    let add = on_u64(Operator::Sum, &one, &[]);
    for (place, fault) in [
        (at(read_only_key, 0), Fault::AccessDenied),
        (at(key, MAX_ATOMIC - 7), Fault::OutOfRange),
        (at(!key, 0), Fault::BadKey),
    ] {
        endpoint.atomic(peer, add, Some(result(0)?), place, Transmit::new(2))?;
        assert_eq!(side.failed(2)?, fault);
    }
    endpoint.atomic(
        peer,
        read,
        Some(result(0)?),
        at(read_only_key, 0),
        Transmit::new(3),
    )?;
    side.done(3)?;
    let ones = one.repeat(MAX_ATOMIC / 8 + 1);
    for wrong in [
        on_u64(Operator::Sum, &ones, &[]),
        on_u64(Operator::SwapIfEqual, &one, &[]),
    ] {
        let refusal = endpoint.atomic(peer, wrong, None, at(key, 0), silent);
        assert!(matches!(refusal, Err(Error::Invalid(_))));
    }
    let row = on_u64(Operator::Sum, &ones[8..], &[]);
    endpoint.atomic(peer, row, None, at(key, 0), Transmit::new(4).data(9))?;
    assert_eq!(side.done(4)?.kind, Kind::Atomic);
    side.sync(0).map(drop)
}

/// Each kind of operation reaches its own counter, on both sides, silent or not.
pub fn counters(side: &mut Side) -> Result<()> {
    use Counted::*;
    let mut options = EndpointOptions::default();
    let mut counters = Vec::new();
    for counted in [Sends, Receives, Writes, Reads, RemoteWrites, RemoteReads] {
        let counter = side.domain.counter()?;
        options = options.count(counted, &counter);
        counters.push(counter);
    }
    let endpoint =
        (side.domain).endpoint_with(None, &side.peers, &side.queue, &side.queue, options)?;
    let mut region = side.domain.allocate(64, Access::all())?;
    counters.push(side.domain.counter()?);
    region.count_writes(&counters[6])?;
    let (peer, key) = (
        side.introduce(endpoint.address())?,
        side.sync(region.key())?,
    );
    let (silent, add) = (Transmit::silent(), on_u64(Operator::Sum, &[0; 8], &[]));
    if side.leads {
        endpoint.write(peer, region.slice(..)?, at(key, 0), silent)?;
        endpoint.atomic(peer, add, None, at(key, 0), silent)?;
        endpoint.atomic(peer, add, Some(region.slice(..8)?), at(key, 0), silent)?;
        endpoint.read(peer, region.slice(..)?, at(key, 0), silent)?;
        endpoint.inject(peer, &[], silent)?;
    } else {
        endpoint.receive(Buffer::empty(), Receive::new(0).report(false))?;
    }
    let expected = if side.leads {
        [1, 0, 2, 2, 0, 0, 0]
    } else {
        [0, 1, 0, 0, 2, 2, 3]
    };
    for (counter, successes) in counters.iter().zip(expected) {
        counter
            .wait(successes, Some(TIMEOUT))?
            .context("it was not counted")?;
    }
    side.sync(0)?;
    for (counter, successes) in counters.iter().zip(expected) {
        assert_eq!(
            counter.read()?,
            Count {
                successes,
                errors: 0
            }
        );
    }
    side.sync(0)?;
    if side.leads {
        endpoint.inject_write(peer, &[0], at(key, 64), silent)?;
        let count = counters[2].wait(3, Some(TIMEOUT))?;
        assert_eq!(
            count,
            Some(Count {
                successes: 2,
                errors: 1
            })
        );
        assert_eq!(side.failed(0)?, Fault::OutOfRange);
    }
    side.sync(0).map(drop)
}

/// Messages, writes and reads gather and scatter, with the two sides cut in different places.
pub fn vectors(side: &mut Side) -> Result<()> {
    let target = side.domain.allocate(side.large(), Access::all())?;
    let key = side.sync(target.key())?;
    for size in [30, 20_000, side.large()] {
        let (bytes, region) = (pattern(size, size), side.zeroed(size)?);
        // The parts lie in the region in the opposite order.
        let cut = if side.leads { size / 3 } else { 7 };
        let rotated = [&bytes[size - cut..], &bytes[..size - cut]].concat();
        let vector = Buffer::concat([
            region.slice(cut..size - 1)?,
            Buffer::empty(),
            region.slice(size - 1..)?,
            region.slice(..cut)?,
        ]);
        if side.leads {
            region.write(0, &rotated)?;
            side.endpoint
                .write(side.peer, vector.clone(), at(key, 0), Transmit::silent())?;
            side.endpoint
                .send(side.peer, vector.clone(), Transmit::new(1))?;
            side.done(1)?;
            region.write(0, &vec![0; size])?;
            side.endpoint
                .read(side.peer, vector, at(key, 0), Transmit::new(2))?;
        } else {
            side.endpoint.receive(vector, Receive::new(2))?;
        }
        assert_eq!(side.done(2)?.len, size);
        assert!(region.to_vec(..)? == rotated);
        assert!(side.leads || target.to_vec(..size)? == bytes);
        side.sync(0)?;
    }
    Ok(())
}
