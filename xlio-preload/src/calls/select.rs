//! `select`, by way of `poll`.

use std::ffi::{c_int, c_short};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use libc::{
    POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI, fd_set, pollfd, sigset_t, timespec, timeval,
};
use smallvec::SmallVec;

use super::poll::{Members, concerns_us};
use super::{can_read, can_read_mask, can_write, time_limit};
use crate::inside::{Inside, conclude, outside};
use crate::real;

/// For each of the three sets: what to ask `poll`, and which answers count (select(2)).
const KINDS: [(c_short, c_short); 3] = [
    (POLLIN, POLLIN | POLLHUP | POLLERR),
    (POLLOUT, POLLOUT | POLLERR),
    (POLLPRI, POLLPRI),
];
const BITS: usize = u64::BITS as usize;

/// The three sets, any of which may be null, and how many bits they have.
#[derive(Clone, Copy)]
struct Sets([*mut fd_set; 3], usize);

impl Sets {
    unsafe fn word(self, kind: usize, index: usize) -> Option<*mut u64> {
        (!self.0[kind].is_null()).then(|| self.0[kind].cast::<u64>().add(index))
    }

    unsafe fn entries(self) -> impl Iterator<Item = pollfd> {
        (0..self.1.div_ceil(BITS)).flat_map(move |index| {
            let words = [0, 1, 2].map(|kind| self.word(kind, index).map_or(0, |word| *word));
            let mut left = words[0] | words[1] | words[2];
            std::iter::from_fn(move || {
                let bit = (left != 0)
                    .then(|| left.trailing_zeros() as usize)
                    .filter(|bit| index * BITS + bit < self.1)?;
                left &= left - 1;
                let events = (0..3)
                    .filter(|&kind| words[kind] >> bit & 1 != 0)
                    .fold(0, |events, kind| events | KINDS[kind].0);
                Some(pollfd {
                    fd: (index * BITS + bit) as c_int,
                    events,
                    revents: 0,
                })
            })
        })
    }

    /// Writes the results, and counts the bits.
    unsafe fn answer(self, entries: &[pollfd]) -> usize {
        let mut count = 0;
        for kind in 0..3 {
            (0..self.1.div_ceil(BITS))
                .filter_map(|index| self.word(kind, index))
                .for_each(|word| *word = 0);
            for fd in entries
                .iter()
                .filter(|entry| is_ready(entry, kind))
                .map(|entry| entry.fd as usize)
            {
                self.word(kind, fd / BITS)
                    .inspect(|word| **word |= 1 << (fd % BITS));
                count += 1;
            }
        }
        count
    }
}

fn is_ready(entry: &pollfd, kind: usize) -> bool {
    entry.events & KINDS[kind].0 != 0 && entry.revents & KINDS[kind].1 != 0
}

/// Programs pass their descriptor limit with sets of 1024 bits. The kernel looks no further than
/// its table is long, and neither may we.
fn bits_in_use(count: usize) -> usize {
    static TABLE_SIZE: AtomicUsize = AtomicUsize::new(libc::FD_SETSIZE);
    if count > TABLE_SIZE.load(Relaxed)
        && let Some(_inside) = Inside::enter()
    {
        TABLE_SIZE.fetch_max(crate::table::kernel_size().unwrap_or(count), Relaxed);
    }
    count.min(TABLE_SIZE.load(Relaxed))
}

unsafe fn wait(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: Option<Duration>,
    mask: *const sigset_t,
    kernel: impl FnOnce() -> c_int,
) -> c_int {
    let sets = Sets(sets, bits_in_use(count.max(0) as usize));
    let (all, words) = (sets.0.map(|set| set.cast::<u64>()), sets.1.div_ceil(BITS));
    if !all.iter().all(|&set| can_read(set, words))
        || !sets.entries().any(|entry| concerns_us(entry.fd))
        || !can_read_mask(mask)
    {
        return kernel();
    }
    if !all.iter().all(|&set| can_write(set, words)) {
        return real::fail(libc::EFAULT);
    }
    real::pthread_testcancel();
    let Some(mut inside) = Inside::enter() else {
        return kernel();
    };
    let mut entries: SmallVec<[pollfd; 8]> = sets.entries().collect();
    let invalid = |entry: &pollfd| entry.revents & libc::POLLNVAL != 0;
    let result = match Members::of(&inside, &entries) {
        Ok(members) => members.poll(&mut inside, &mut entries, timeout, mask, |entry| {
            invalid(entry) || (0..3).any(|kind| is_ready(entry, kind))
        }),
        Err(calls) => return outside(inside, (calls, entries), |_| kernel()),
    };
    let result = result.and_then(|_| {
        if entries.iter().any(invalid) {
            Err(libc::EBADF)
        } else {
            Ok(sets.answer(&entries))
        }
    });
    drop(entries);
    conclude(inside, result)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn select(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    select_with(count, read, write, except, timeout, || {
        real::select(count, read, write, except, timeout)
    })
}

#[inline]
pub(super) unsafe fn select_with(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
    call: impl Fn() -> c_int + Copy,
) -> c_int {
    if !can_read(timeout, 1) {
        return call();
    }
    let limit = match timeout
        .as_ref()
        .map(|time| (u64::try_from(time.tv_sec), u64::try_from(time.tv_usec)))
    {
        _ if crate::process::runtime().is_none() => return call(),
        Some((Ok(seconds), Ok(micros))) => {
            Some(Duration::from_secs(seconds).saturating_add(Duration::from_micros(micros)))
        }
        Some(_) => return call(),
        None => None,
    };
    let (start, mut ours) = (limit.map(|limit| (Instant::now(), limit)), true);
    let result = wait(
        count,
        [read, write, except],
        limit,
        std::ptr::null(),
        || {
            ours = false;
            call()
        },
    );
    // Linux leaves the time that was not slept, unless the limit is in read-only memory.
    if let (true, Some((start, limit))) = (ours, start)
        && can_write(timeout, 1)
    {
        let left = limit.saturating_sub(start.elapsed());
        *timeout = timeval {
            tv_sec: left.as_secs() as _,
            tv_usec: left.subsec_micros().into(),
        };
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pselect(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    pselect_with(count, read, write, except, timeout, mask, || {
        real::pselect(count, read, write, except, timeout, mask)
    })
}

#[inline]
pub(super) unsafe fn pselect_with(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *const timespec,
    mask: *const sigset_t,
    call: impl Fn() -> c_int + Copy,
) -> c_int {
    time_limit(timeout).map_or_else(call, |limit| {
        wait(count, [read, write, except], limit, mask, call)
    })
}
