//! Where the bytes lie, who may hold them, and for how long.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{IoSlice, Write};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use xlio_socket::Errno;
use xlio_socket::ultra::SendBuf;

use super::*;

/// Memory that cannot be read would end the test if we copied from it, and only fails the kernel's
/// copy. So the ring gets the caller's own address, also for the retransmission.
#[test]
fn the_ring_is_handed_the_callers_address() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let (socket, mut peer) = rig.connect(group, Family::V4)?;
        for len in [64, 1000, 12_000] {
            // SAFETY: the mapping is the test's own, and outlives the send.
            unsafe {
                let start = mmap_anonymous(
                    std::ptr::null_mut(),
                    len,
                    ProtFlags::WRITE,
                    MapFlags::PRIVATE,
                )?;
                let bytes = std::slice::from_raw_parts_mut(start.cast(), len);
                bytes.copy_from_slice(&random(len));
                let key = group.register(socket, (&*bytes).into())?;
                mprotect(start, len, MprotectFlags::empty())?;
                group.send_raw(socket, &[IoSlice::new(bytes)], key, Some(len as u64))?;
                group.flush(socket);
                stays_quiet(group, Duration::from_millis(5))?;
                mprotect(start, len, MprotectFlags::READ)?;
                assert!(
                    matches!(next(group)?.kind, EventKind::Completed(tag) if tag == len as u64)
                );
                munmap(start, len)?;
            }
            assert_eq!(read(&mut peer, len)?, random(len));
        }
        rig.kernel_was_silent()
    })
}

#[test]
fn received_bytes_lie_in_the_rings_memory_and_outlive_the_group() -> Result<()> {
    on_every_ring(|rig| {
        let mut group = rig.group()?;
        let (_, mut peer) = rig.connect(&mut group, Family::V4)?;
        let (mut regions, mut held) = (Vec::new(), Vec::new());
        for len in [1, 1000, 1400, 3000] {
            peer.write_all(&random(len))?;
            let EventKind::Received(data) = next(&mut group)?.kind else {
                anyhow::bail!("no data");
            };
            regions.extend(std::iter::from_fn(|| group.next_region()));
            let holds = |region: &*const [u8]| {
                (region.addr()..region.addr() + region.len()).contains(&data.as_ptr().addr())
            };
            let region = regions.iter().position(holds);
            // The first region of `xdp` is the one that it shares with the kernel. On `packet` the
            // kernel writes the largest frame straight to the pool, and the ring moves the others there.
            assert!(region.is_some() && (rig.ring != Ring::Xdp || len <= 256 || region == Some(0)));
            // SAFETY: it is in the same block, if the payload has stayed behind its headers.
            let ports = unsafe { data.as_ptr().sub(32).cast::<[u8; 2]>().read() };
            assert_eq!(u16::from_be_bytes(ports), peer.local_addr()?.port());
            held.push(data);
        }
        drop(group);
        std::thread::spawn(move || {
            held.iter()
                .for_each(|data| assert_eq!(**data, random(data.len())))
        })
        .join()
        .unwrap();
        Ok(())
    })
}

#[test]
fn a_completion_waits_for_the_acknowledgment() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let (socket, mut peer) = rig.connect(group, Family::V6)?;
        let mut first = SendBuf::from(b"one two".to_vec());
        let second = first.split_off(3);
        rig.net.set_loss(100.0)?;
        let first = group.send(socket, first, ..4).unwrap_err().value;
        group.send(socket, first, ..).unwrap();
        group.send(socket, second, 1..).unwrap();
        group.flush_all();
        stays_quiet(group, Duration::from_millis(50))?;
        rig.net.set_loss(0.0)?;
        for expected in [&b"one"[..], b" two"] {
            assert!(matches!(next(group)?.kind, EventKind::Sent(buffer) if *buffer == *expected));
        }
        assert_eq!(read(&mut peer, 6)?, b"onetwo");
        Ok(())
    })
}

#[test]
fn small_sends_wait_for_a_flush_and_leave_together() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let (socket, mut peer) = rig.connect(group, Family::V4)?;
        for byte in 0..100 {
            group.send_inline(socket, &[IoSlice::new(&[byte])])?;
        }
        group.poll();
        peer.set_nonblocking(true)?;
        assert!(peer.peek(&mut [0]).is_err());
        peer.set_nonblocking(false)?;
        group.flush_all();
        let mut bytes = [0; 200];
        let len = peer.read(&mut bytes)?;
        assert!(bytes[..len].iter().copied().eq(0..100));
        Ok(())
    })
}

#[test]
fn held_buffers_close_the_window_until_they_are_dropped() -> Result<()> {
    const LIMIT: usize = 8 << 20;
    on_every_ring(|rig| {
        let mut options = rig.options();
        options.memory_limit = LIMIT;
        let group = &mut Group::new(options)?;
        let (_, mut hog) = rig.connect(group, Family::V4)?;
        let (other, mut peer) = rig.connect(group, Family::V4)?;
        let message = random(3 * LIMIT);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| hog.write_all(&message));
            let (mut held, mut last) = (Vec::new(), Instant::now());
            while held.is_empty() || last.elapsed() < Duration::from_millis(300) {
                group.wait(Some(Duration::from_millis(10)))?;
                while let Some(EventKind::Received(data)) =
                    group.next_event().map(|event| event.kind)
                {
                    held.push(data);
                    last = Instant::now();
                }
            }
            let mut bytes: Vec<u8> = held.iter().flat_map(|data| data.iter().copied()).collect();
            assert!(bytes.len() <= LIMIT / 4 + (68 << 10) && !writer.is_finished());
            converse(group, other, &mut peer)?;
            sleeps(group)?;
            // Dropping a buffer wakes it.
            while !group.arm()? {
                group.poll();
                assert!(group.next_event().is_none());
            }
            drop(held);
            let mut set = [rustix::event::PollFd::new(
                group,
                rustix::event::PollFlags::IN,
            )];
            assert_eq!(
                rustix::event::poll(&mut set, Some(&Duration::from_millis(20).try_into()?))?,
                1
            );
            bytes.extend(receive(group, message.len() - bytes.len())?);
            assert!(bytes == message);
            Ok(writer.join().unwrap()?)
        })
    })
}

#[test]
fn enomem_can_be_retried_and_loses_nothing() -> Result<()> {
    on_every_ring(|rig| {
        let mut options = rig.options();
        options.memory_limit = 2 << 20;
        let group = &mut Group::new(options)?;
        let (socket, mut peer) = rig.connect(group, Family::V4)?;
        let too_large = group.send_inline(socket, &[IoSlice::new(&vec![0; 3 << 20])]);
        assert_eq!(too_large.unwrap_err().errno(), Errno::MSGSIZE);
        // The last part is more than the pool has room for.
        let message = random(22 << 20);
        let (many, one) = message.split_at(20 << 20);
        let (start, begun) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            let reader = scope.spawn(move || {
                begun.recv()?;
                let mut bytes = Vec::new();
                peer.read_to_end(&mut bytes)?;
                anyhow::Ok(bytes)
            });
            let mut refusals = 0;
            for part in many.chunks(10_000).chain([one]) {
                while let Err(error) = group.send_inline(socket, &[IoSlice::new(part)]) {
                    assert_eq!(error.errno(), Errno::NOMEM);
                    refusals += 1;
                    let _ = start.send(());
                    assert!(matches!(next(group)?.kind, EventKind::Writable));
                }
            }
            group.close(socket)?;
            assert!(matches!(next(group)?.kind, EventKind::Terminated));
            assert!(refusals > 0 && reader.join().unwrap()? == message);
            rig.kernel_was_silent()
        })
    })
}

#[test]
fn a_group_sleeps_beside_a_peer_that_does_not_read() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let (socket, _peer) = rig.connect(group, Family::V4)?;
        group.set_option(
            socket,
            libc::SOL_SOCKET,
            libc::SO_SNDBUF,
            &100_000i32.to_ne_bytes(),
        )?;
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(300) {
            while group
                .send_inline(socket, &[IoSlice::new(&[0; 50_000])])
                .is_ok()
            {}
            group.wait(Some(Duration::from_millis(10)))?;
            while group.next_event().is_some() {}
        }
        sleeps(group)
    })
}

thread_local! {
    static ALLOCATIONS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

struct Counting;

// SAFETY: it passes everything on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The group's own rounds allocate a little, four times a second.
#[test]
fn a_message_allocates_nothing() -> Result<()> {
    on_every_ring(|rig| {
        let group = &mut rig.group()?;
        let (socket, mut peer) = rig.connect(group, Family::V4)?;
        let (mut free, mut allocating) = (Some(SendBuf::from(vec![0; 1000])), 0);
        for _ in 0..1000 {
            let before = ALLOCATIONS.get();
            group.send_inline(socket, &[IoSlice::new(b"head")])?;
            group.send(socket, free.take().unwrap(), ..).unwrap();
            group.flush_all();
            peer.read_exact(&mut [0; 1004])?;
            peer.write_all(b"reply")?;
            for _ in 0..2 {
                if let EventKind::Sent(buffer) = next(group)?.kind {
                    free = Some(buffer);
                }
            }
            allocating += u32::from(ALLOCATIONS.get() != before);
        }
        assert!(allocating < 50, "{allocating}");
        Ok(())
    })
}
