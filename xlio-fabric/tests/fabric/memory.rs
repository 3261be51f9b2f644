//! The cases about remote memory access.

use anyhow::Result;
use xlio_fabric::*;

use crate::side::{Side, at, pattern, process_vm_calls_work};

/// A region in the heap, which no peer can map.
pub fn private(domain: &Domain, len: usize, access: Access) -> Result<Region> {
    // SAFETY: the memory is leaked, and used only through the region.
    Ok(unsafe { domain.register(vec![0; len].leak().as_mut_ptr(), len, access, None) }?)
}

/// Each write must be visible at the target when it completes, with no more progress there.
pub fn reads_and_writes(side: &mut Side) -> Result<()> {
    let room = side.large() + 10;
    for region in [
        side.domain.allocate(room, Access::all())?,
        private(&side.domain, room, Access::all())?,
    ] {
        let key = side.sync(region.key())?;
        for size in [0, 1, 300, 70_000, side.large()] {
            let bytes = pattern(size, size);
            if side.leads {
                region.write(0, &bytes)?;
                side.endpoint.write(
                    side.peer,
                    region.slice(..size)?,
                    at(key, 3),
                    Transmit::new(1).data(size as u64),
                )?;
                assert_eq!(side.done(1)?.kind, Kind::Write);
                side.sync(0)?;
                let copy = side.zeroed(room)?;
                side.endpoint
                    .read(side.peer, copy.slice(..size)?, at(key, 3), Transmit::new(2))?;
                assert_eq!(side.done(2)?.kind, Kind::Read);
                assert!(copy.to_vec(..=size)? == [&bytes[..], &[0]].concat());
            } else {
                side.sync(0)?;
                assert!(region.to_vec(..size + 4)? == [&[0; 3], &bytes[..], &[0]].concat());
                let done = side.done(0)?;
                assert_eq!(
                    (done.kind, done.data, done.len, done.offset),
                    (Kind::RemoteWrite, Some(size as u64), size, 3)
                );
            }
            side.sync(0)?;
        }
    }
    Ok(())
}

/// Overlapping reads and writes of all kinds act in the order posted, and before a later message.
pub fn order(side: &mut Side) -> Result<()> {
    const SIZE: usize = 40_000;
    let region = side.domain.allocate(SIZE, Access::all())?;
    let key = side.sync(region.key())?;
    let (mut model, mut reads) = (vec![0; SIZE], Vec::new());
    let mut random = fastrand::Rng::with_seed(4);
    for round in 0..60 {
        let len = if random.bool() {
            random.usize(1..100)
        } else {
            random.usize(SIZE / 2..SIZE)
        };
        let offset = random.usize(..=(SIZE - len).min(200));
        let (bytes, there) = (pattern(round, len), &mut model[offset..offset + len]);
        if round % 5 == 4 {
            let copy = side.zeroed(len)?;
            if side.leads {
                side.endpoint.read(
                    side.peer,
                    copy.slice(..)?,
                    at(key, offset),
                    Transmit::silent(),
                )?;
            }
            reads.push((copy, there.to_vec()));
            continue;
        }
        there.copy_from_slice(&bytes);
        match (side.leads, len < 100) {
            (false, _) => {}
            (true, true) => side.endpoint.inject_write(
                side.peer,
                &bytes,
                at(key, offset),
                Transmit::silent(),
            )?,
            (true, false) => side.endpoint.write(
                side.peer,
                side.filled(&bytes, Access::empty())?.slice(..)?,
                at(key, offset),
                Transmit::silent(),
            )?,
        }
    }
    if side.leads {
        side.endpoint
            .inject(side.peer, &[], Transmit::new(1).level(Level::Delivery))?;
        side.done(1)?;
        for (copy, expected) in reads {
            assert!(copy.to_vec(..)? == expected);
        }
    } else {
        side.endpoint.receive(Buffer::empty(), Receive::new(1))?;
        side.done(1)?;
        assert!(region.to_vec(..)? == model);
    }
    side.sync(0).map(drop)
}

/// The target may reuse its region as soon as a message that was sent after a read arrives.
pub fn message_after_read(side: &mut Side) -> Result<()> {
    let bytes = pattern(5, side.large());
    let region = private(&side.domain, bytes.len(), Access::REMOTE_READ)?;
    let key = side.sync(region.key())?;
    if side.leads {
        side.sync(0)?;
        let (whole, how) = (region.slice(..)?, Transmit::new(1));
        side.endpoint.read(side.peer, whole, at(key, 0), how)?;
        side.endpoint.inject(side.peer, &[], Transmit::silent())?;
        side.done(1)?;
        assert!(region.to_vec(..)? == bytes, "the message overtook the read");
    } else {
        region.write(0, &bytes)?;
        side.endpoint.receive(Buffer::empty(), Receive::new(1))?;
        side.sync(0)?;
        side.done(1)?;
        region.write(bytes.len() - 8, &[0; 8])?;
    }
    side.sync(0).map(drop)
}

/// Each provider uses the mechanism that it claims, and `shm` needs nothing of the target.
pub fn mechanisms(side: &mut Side) -> Result<()> {
    const SIZE: u64 = 20_000;
    let regions = [
        side.domain.allocate(SIZE as usize, Access::all())?,
        private(&side.domain, SIZE as usize, Access::all())?,
    ];
    for (region, is_mappable) in regions.iter().zip([true, false]) {
        let key = side.sync(region.key())?;
        let expected = match side.provider() {
            Provider::Shm if is_mappable => [SIZE, 0, 0],
            Provider::Shm if !process_vm_calls_work() => [0, 0, SIZE],
            Provider::Ofi if !is_mappable => [0, 0, SIZE],
            Provider::Tcp => [0, 0, SIZE],
            _ => [0, SIZE, 0],
        };
        for round in 0..2 {
            let bytes = pattern(round, SIZE as usize);
            if side.leads {
                let tally = |counters: Counters| {
                    [
                        counters.mapped_bytes,
                        counters.bulk_bytes,
                        counters.framed_bytes,
                    ]
                };
                let before = tally(side.domain.counters());
                region.write(0, &bytes)?;
                side.endpoint
                    .write(side.peer, region.slice(..)?, at(key, 0), Transmit::new(1))?;
                side.done(1)?;
                let after = tally(side.domain.counters());
                assert_eq!(
                    [0, 1, 2].map(|index| after[index] - before[index]),
                    expected
                );
            }
            // The first use of a key asks the target.
            match round == 1 && expected[2] == 0 && side.provider() != Provider::Ofi {
                true => side.sync_idle()?,
                false => drop(side.sync(0)?),
            }
            assert!(region.to_vec(..)? == bytes);
            side.sync_idle()?;
        }
    }
    Ok(())
}

/// Wrong keys, ranges and rights fail one operation each, touch nothing, and leave the link up.
pub fn refusals(side: &mut Side) -> Result<()> {
    let guarded = side.filled(&[7; 3000], Access::empty())?;
    // SAFETY: the parts are inside `guarded`, which is dropped after them.
    let part = |offset, access| unsafe {
        side.domain
            .register(guarded.as_ptr().add(offset), 100, access, None)
    };
    let parts = [
        part(1000, Access::REMOTE_WRITE)?,
        part(2000, Access::REMOTE_READ)?,
    ];
    let (writable, readable, local) = (
        side.sync(parts[0].key())?,
        side.sync(parts[1].key())?,
        side.sync(guarded.key())?,
    );
    if side.leads {
        let buffer = side.zeroed(200_000)?;
        for (is_write, key, offset, len, fault) in [
            (true, writable ^ 1, 0, 10, Fault::BadKey),
            (false, readable ^ 1, 0, 10, Fault::BadKey),
            (true, writable, 91, 10, Fault::OutOfRange),
            (true, writable, 0, 200_000, Fault::OutOfRange),
            (true, writable, usize::MAX - 4, 10, Fault::OutOfRange),
            (false, readable, 101, 0, Fault::OutOfRange),
            (true, readable, 0, 10, Fault::AccessDenied),
            (false, writable, 0, 10, Fault::AccessDenied),
            (true, local, 0, 10, Fault::AccessDenied),
        ] {
            match is_write {
                true => side.endpoint.write(
                    side.peer,
                    buffer.slice(..len)?,
                    at(key, offset),
                    Transmit::new(1).data(1),
                )?,
                false => side.endpoint.read(
                    side.peer,
                    buffer.slice(..len)?,
                    at(key, offset),
                    Transmit::new(1),
                )?,
            }
            assert_eq!(side.failed(1)?, fault);
        }
        side.endpoint
            .inject_write(side.peer, &[1], at(readable, 0), Transmit::silent())?;
        assert_eq!(side.failed(0)?, Fault::AccessDenied);
        assert_eq!(buffer.to_vec(..10)?, [0; 10]);
        side.endpoint.read(
            side.peer,
            buffer.slice(..100)?,
            at(readable, 0),
            Transmit::new(2),
        )?;
        side.done(2)?;
    }
    side.sync(0)?;
    assert!(guarded.to_vec(..)? == [7; 3000]);
    Ok(())
}

/// A key that the initiator has been using stops working when its region is dropped.
pub fn withdrawal(side: &mut Side) -> Result<()> {
    let region = side.domain.allocate(5000, Access::all())?;
    let witness = region.slice(..)?;
    let (key, start) = (side.sync(region.key())?, region.as_ptr());
    if side.leads {
        for fill in [1, 2] {
            region.write(0, &[fill; 5000])?;
            side.endpoint
                .write(side.peer, region.slice(..)?, at(key, 0), Transmit::new(1))?;
            assert_eq!(side.next()?.fault, (fill == 2).then_some(Fault::BadKey));
            side.sync(0)?;
            if fill == 1 {
                side.endpoint.receive(Buffer::empty(), Receive::new(2))?;
                side.done(2)?;
            }
        }
        return Ok(());
    }
    side.sync(0)?;
    region.close()?;
    side.endpoint.inject(side.peer, &[], Transmit::silent())?;
    side.sync(0)?;
    // SAFETY: `witness` keeps the memory, and nothing is writing to it.
    assert!(unsafe { std::slice::from_raw_parts(start, witness.len()) } == [1; 5000]);
    Ok(())
}
