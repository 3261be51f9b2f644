//! The pool against a plain model.

use xlio_ring::{Buf, OwnedPool, Pool, Span};

struct Held {
    buf: Buf,
    bytes: Vec<u8>,
    /// Handles with the same number share a block.
    block: usize,
}

#[test]
fn random_operations_match_the_model() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let limit = 1 << rng.usize(12..23);
        let (mut pool, mut held) = (OwnedPool::new(limit), Vec::<Held>::new());
        for step in 0..3000 {
            let bits = rng.usize(1..18);
            let len = rng.usize(..1 << bits);
            let [i, j] = [(); 2].map(|()| rng.usize(..held.len().max(1)));
            match if held.is_empty() { 0 } else { rng.u8(..12) } {
                0..=1 => match pool.alloc(len) {
                    Some(buf) => {
                        assert!(buf.is_empty() && pool.room(&buf) >= len.min(Pool::MAX_BLOCK));
                        held.push(Held {
                            buf,
                            bytes: Vec::new(),
                            block: step,
                        });
                    }
                    None => assert!(pool.in_use() + Pool::MAX_BLOCK > limit),
                },
                2..=3 => {
                    let mut data = vec![0; len / 4];
                    rng.fill(&mut data);
                    let count = data.len().min(pool.room(&held[i].buf));
                    assert_eq!(pool.append(&mut held[i].buf, &data), count);
                    held[i].bytes.extend(&data[..count]);
                }
                4 => {
                    let (span, data) = (held[j].buf.span(), held[j].bytes.clone());
                    let count = data.len().min(pool.room(&held[i].buf));
                    assert_eq!(pool.append_span(&mut held[i].buf, span), count);
                    held[i].bytes.extend(&data[..count]);
                }
                5 => {
                    let offset = rng.usize(..held[i].bytes.len() + 2);
                    let buf = pool.retain(held[i].buf.span().slice(offset, len));
                    let bytes = held[i]
                        .bytes
                        .iter()
                        .skip(offset)
                        .take(len)
                        .copied()
                        .collect();
                    held.push(Held {
                        buf,
                        bytes,
                        block: held[i].block,
                    });
                }
                6 => {
                    let Held { buf, bytes, .. } = &mut held[i];
                    buf.advance(len / 64);
                    bytes.drain(..bytes.len().min(len / 64));
                    buf.truncate(len);
                    bytes.truncate(len);
                }
                7 => drop(pool.trim()),
                _ => pool.release(held.swap_remove(i).buf),
            }
            let mut blocks = std::collections::BTreeMap::new();
            for entry in &held {
                assert!(
                    pool.bytes(entry.buf.span()) == entry.bytes,
                    "seed {seed}, step {step}"
                );
                blocks.insert(entry.block, pool.footprint(&entry.buf));
            }
            assert_eq!(pool.in_use(), blocks.values().sum());
            assert!(pool.in_use() <= limit);
        }
    }
}

#[test]
fn stale_and_foreign_handles_are_harmless() {
    let (mut pool, mut other) = (OwnedPool::new(1 << 20), OwnedPool::new(1 << 20));
    assert_eq!(pool.bytes(Span::default()), b"");
    let mut buf = pool.alloc(5).unwrap();
    pool.append(&mut buf, b"stale");
    let span = buf.span();
    assert_eq!(
        (other.append(&mut buf, b"x"), other.footprint(&buf)),
        (0, 0)
    );
    other.release(pool.retain(span));
    let twin = other.alloc(5).unwrap();
    pool.release(twin);
    pool.release(buf);

    assert_eq!(pool.bytes(span), b"");
    let mut nothing = pool.retain(span);
    assert_eq!((nothing.len(), pool.append(&mut nothing, b"x")), (0, 0));
    pool.release(nothing);
    assert_eq!(pool.in_use(), 0);
}

#[cfg(feature = "packet")]
#[test]
fn memory_is_resident_only_while_it_is_used() {
    fn is_resident(address: usize) -> bool {
        let mut state = 0;
        // SAFETY: one page gives one byte.
        unsafe {
            let page = address & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1);
            assert_eq!(libc::mincore(page as *mut _, 1, &mut state), 0);
        }
        state & 1 == 1
    }

    for size in [256, 2048, 16 << 10, Pool::MAX_BLOCK] {
        let mut pool = OwnedPool::new(64 << 20);
        let fill = |pool: &mut Pool| -> Vec<Buf> {
            let mut bufs: Vec<_> = (0..(3 << 20) / size)
                .map(|_| pool.alloc(size).unwrap())
                .collect();
            bufs.iter_mut()
                .for_each(|buf| assert_eq!(pool.append(buf, &vec![7; size]), size));
            bufs
        };
        let addresses = |pool: &Pool, bufs: &[Buf]| -> std::collections::BTreeSet<usize> {
            bufs.iter()
                .map(|buf| pool.bytes(buf.span()).as_ptr() as usize)
                .collect()
        };
        let mut bufs = fill(&mut pool);
        let kept = bufs.swap_remove(0);
        let used = addresses(&pool, &bufs);
        bufs.into_iter().for_each(|buf| pool.release(buf));

        assert_eq!(pool.trim(), 0, "it was used since the last call");
        assert!(pool.trim() > (3 << 20) - 3 * Pool::MAX_BLOCK);
        assert_eq!(pool.trim(), 0);
        let resident = used.iter().filter(|&&address| is_resident(address)).count();
        assert!(resident * size < Pool::MAX_BLOCK);
        assert_eq!(pool.bytes(kept.span()), vec![7; size]);

        let again = fill(&mut pool);
        let fresh = addresses(&pool, &again).difference(&used).count();
        assert!(
            fresh * size <= Pool::MAX_BLOCK,
            "trimmed memory is used again"
        );
    }
}

#[test]
fn borrowed_bytes_keep_their_address_and_cost_no_room() {
    let (mut pool, own) = (OwnedPool::new(0), [7u8; 100]);
    // SAFETY: `own` outlives the pool's references.
    let mut buf = unsafe { pool.borrow(own.as_slice().into(), 42) }.unwrap();
    assert_eq!(pool.bytes(buf.span()).as_ptr_range(), own.as_ptr_range());
    assert_eq!(pool.foreign_key(buf.span()), Some(42));
    assert_eq!((pool.append(&mut buf, b"x"), pool.in_use()), (0, 0));
    let other = pool.retain(buf.span().slice(10, 10));
    assert!(!pool.is_sole(&buf));
    pool.release(other);
    assert!(pool.is_sole(&buf));
    let span = buf.span();
    pool.release(buf);
    assert!(pool.bytes(span).is_empty());
}

#[test]
fn a_supplied_pool_stays_inside_its_supply_and_gives_it_back() {
    let mut memory = vec![0u8; xlio_ring::Supply::UNIT];
    let range = memory.as_ptr_range();
    // SAFETY: `memory` outlives the pools, and is not touched meanwhile.
    let supply =
        std::sync::Arc::new(unsafe { xlio_ring::Supply::new(memory.as_mut_slice().into()) });
    for _ in 0..2 {
        let mut pool = OwnedPool::new(usize::MAX);
        pool.set_supply(supply.clone());
        let mut count = 0;
        while let Some(mut buf) = pool.alloc(Pool::MAX_BLOCK) {
            pool.append(&mut buf, b"x");
            assert!(range.contains(&pool.bytes(buf.span()).as_ptr()));
            count += 1;
        }
        assert_eq!(count, memory.len() / Pool::MAX_BLOCK);
    }
}

#[test]
fn trimmed_memory_serves_other_sizes_and_spares_what_is_held() {
    let mut pool = OwnedPool::new(64 << 20);
    let held = pool.store_if_plenty(b"held").unwrap();
    let mut regions = Vec::new();
    for size in [2048, 256, 16 << 10, 2048] {
        let store = |index: usize| pool.store_if_plenty(&vec![index as u8; size]).unwrap();
        let bufs = Vec::from_iter((0..(4 << 20) / size).map(store));
        for (index, buf) in bufs.into_iter().enumerate() {
            assert_eq!(pool.bytes(buf.span()), vec![index as u8; size]);
            pool.release(buf);
        }
        assert!(pool.trim() + pool.trim() > 3 << 20);
        regions.push(pool.regions().len());
    }
    assert!(regions[3] <= regions[0] + 1, "{regions:?}");
    assert_eq!(pool.bytes(held.span()), b"held");
}
