//! Sockets as files: `sendfile` and `splice`.

use std::ffi::{c_int, c_uint};
use std::io::IoSlice;
use std::os::fd::RawFd;
use std::sync::Arc;

use libc::off_t;
use xlio_socket::{Endpoint, Errno, Outcome, Outgoing, Reason, Transport};

use super::{can_write, check_pointers, hand_back_permanently, transfer};
use crate::inside::Inside;
use crate::real::{self, check};
use crate::table::{self, Tag};

/// How much of a file is read at a time.
const CHUNK: usize = 64 << 10;
/// sendfile(2): the most that one call transfers.
const MAX_COUNT: usize = 0x7fff_f000;
const SPLICED: Reason = Reason::permanent(
    "it is spliced, which the kernel does without copying; turn splice off in the program",
);

#[unsafe(no_mangle)]
unsafe extern "C" fn sendfile(to: c_int, from: c_int, offset: *mut off_t, count: usize) -> isize {
    hand_back_permanently(from, SPLICED);
    if table::tag(to) != Tag::Socket
        || count == 0
        || count > isize::MAX as usize
        || !check_pointers(to, can_write(offset, 1))
    {
        return real::sendfile(to, from, offset, count);
    }
    let count = count.min(MAX_COUNT);
    let attempt = |inside: &Inside, endpoint: &Arc<Endpoint>| {
        copy_file(inside, endpoint, from, offset, count)
    };
    transfer::run(to, attempt, |done| {
        match real::sendfile(to, from, offset, count - done) {
            ..0 if done > 0 => done as isize,
            sent => done as isize + sent,
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendfile64(to: c_int, from: c_int, offset: *mut off_t, count: usize) -> isize {
    sendfile(to, from, offset, count)
}

unsafe fn copy_file(
    inside: &Inside,
    endpoint: &Arc<Endpoint>,
    file: RawFd,
    offset: *mut off_t,
    count: usize,
) -> Outcome<usize> {
    let start = offset
        .as_ref()
        .copied()
        .unwrap_or_else(|| libc::lseek(file, 0, libc::SEEK_CUR));
    let mut chunk = Vec::<u8>::with_capacity(count.min(CHUNK));
    let mut done = 0;
    let mut locked = endpoint.lock(inside);
    locked.begin_data_call();
    if let Some(call) = locked.kernel_call() {
        return Outcome::Kernel { done, call };
    }
    locked.begin_call();
    drop(locked);
    let outcome = loop {
        let locked = endpoint.lock(inside);
        // Its number may name another file by now.
        let is_closed = locked.is_closed_under_call();
        if !is_closed && let Some(call) = locked.kernel_call() {
            break Outcome::Kernel { done, call };
        }
        let is_stream = endpoint.transport() == Transport::Tcp;
        drop(locked);
        let wanted = (count - done).min(CHUNK);
        let len = match check(libc::pread(
            file,
            chunk.as_mut_ptr().cast(),
            wanted,
            start + done as off_t,
        )) {
            Ok(len) if is_stream => len as usize,
            _ if is_closed && done > 0 => break Outcome::Done(Ok(done)),
            _ if is_closed => break Outcome::Done(Err(Errno::BADF)),
            // The kernel has the right answer for a pipe, a bad descriptor or a datagram socket.
            _ => {
                endpoint.lock(inside).hand_back(SPLICED);
                continue;
            }
        };
        if len == 0 {
            break Outcome::Done(Ok(done));
        }
        chunk.set_len(len);
        let mut message = Outgoing {
            data: &mut [IoSlice::new(&chunk)],
            name: &[],
            control: &[],
            flags: 0,
        };
        match endpoint.send(inside, &mut message) {
            Outcome::Done(Ok(sent)) => {
                done += sent;
                if sent < wanted || done == count {
                    break Outcome::Done(Ok(done));
                }
            }
            Outcome::Kernel { done: sent, .. } => done += sent,
            _ if done > 0 => break Outcome::Done(Ok(done)),
            failure => break failure,
        }
    };
    endpoint.lock(inside).end_call();
    if matches!(outcome, Outcome::Done(Err(Errno::PIPE))) {
        libc::raise(libc::SIGPIPE);
    }
    match offset.as_mut() {
        Some(offset) => *offset += done as off_t,
        None if done > 0 => _ = libc::lseek(file, start + done as off_t, libc::SEEK_SET),
        None => {}
    }
    outcome
}

#[unsafe(no_mangle)]
unsafe extern "C" fn splice(
    from: c_int,
    from_offset: *mut off_t,
    to: c_int,
    to_offset: *mut off_t,
    len: usize,
    flags: c_uint,
) -> isize {
    hand_back_permanently(from, SPLICED);
    hand_back_permanently(to, SPLICED);
    real::splice(from, from_offset, to, to_offset, len, flags)
}
