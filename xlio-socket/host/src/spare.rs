//! Descriptors that are kept in reserve, so that a hand-back can open its sockets when the table is full.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

use crate::PrivateFd;

/// One for a raw socket, and one for the guarding listener or the [`Preference`](crate::Preference) that is open meanwhile.
const COUNT: usize = 2;

static SPARES: Mutex<Vec<PrivateFd>> = Mutex::new(Vec::new());

fn spares() -> MutexGuard<'static, Vec<PrivateFd>> {
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opens those that are missing.
pub(crate) fn reserve() -> io::Result<()> {
    let mut spares = spares();
    while spares.len() < COUNT {
        let spare = eventfd(0, EventfdFlags::CLOEXEC)?;
        // It may have got the only free number.
        spares.push(PrivateFd::copy_of(&spare).unwrap_or_else(|_| PrivateFd::keep(spare)));
    }
    Ok(())
}

pub(crate) fn is_table_full(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EMFILE)
}

/// A socket for one step of a move. If no number is free, it borrows a spare's.
#[derive(Debug)]
pub(crate) struct BriefSocket {
    socket: OwnedFd,
    /// Dropped after the socket has been closed.
    _loan: Option<Loan>,
}

impl BriefSocket {
    pub(crate) fn open(open: impl Fn() -> io::Result<OwnedFd>) -> io::Result<Self> {
        let mut _loan = None;
        loop {
            match open() {
                // Another thread may take the number first, so this can happen again.
                Err(error) if is_table_full(&error) && spares().pop().is_some() => {
                    _loan.get_or_insert_with(|| Loan);
                }
                opened => return opened.map(|socket| Self { socket, _loan }),
            }
        }
    }
}

impl AsFd for BriefSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Replaces the spares that were closed.
#[derive(Debug)]
struct Loan;

impl Drop for Loan {
    fn drop(&mut self) {
        let _ = reserve();
    }
}
