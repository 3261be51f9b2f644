//! Opening descriptors on a background thread without taking the program's lowest free number.
//!
//! One of the program's threads [reserves](ReservedNumbers) some high numbers. The background thread
//! moves to a [table of its own](SeparateTable) in which just those are free, opens what it likes, and
//! sends the descriptors back. They arrive at the same numbers, so whatever holds them stays valid.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use rustix::event::epoll;
use rustix::io::{DupFlags, dup3, fcntl_dupfd_cloexec};
use xlio_shm::unix;

use crate::private::raise;
use crate::shadow::check;
use crate::{PrivateFd, Reservations};

/// Private numbers in the program's table, for a [`SeparateTable`]'s descriptors.
#[derive(Debug)]
pub struct ReservedNumbers {
    receiver: PrivateFd,
    /// Each is a copy of the receiver's peer.
    placeholders: Vec<OwnedFd>,
    lent: Option<OwnedFd>,
}

impl ReservedNumbers {
    /// Reserves `count` of them, which is at least 1.
    pub fn new(count: usize) -> io::Result<Self> {
        let (receiver, sender) = unix::pair()?;
        let mut reserved = Self {
            receiver: PrivateFd::copy_of(receiver)?,
            placeholders: Vec::with_capacity(count),
            lent: None,
        };
        for _ in 0..count {
            let placeholder = raise(sender.as_fd())?;
            Reservations::report(placeholder.as_raw_fd(), true);
            reserved.placeholders.push(placeholder);
        }
        Ok(reserved)
    }

    /// Holds a copy of `fd` at one more number, which does not move, for the separate table to keep.
    pub fn lend(&mut self, fd: BorrowedFd<'_>) -> io::Result<RawFd> {
        let number = self.lent.insert(raise(fd)?).as_raw_fd();
        Reservations::report(number, true);
        Ok(number)
    }

    /// The numbers.
    pub fn numbers(&self) -> Vec<RawFd> {
        self.placeholders.iter().map(AsRawFd::as_raw_fd).collect()
    }

    /// Installs what [`SeparateTable::send`] sent with these numbers, and frees the other numbers.
    /// The caller owns the descriptors from then on, and they are still reported as private.
    pub fn receive(mut self, numbers: &[RawFd]) -> io::Result<()> {
        for numbers in numbers.chunks(unix::MAX_FILES) {
            let message = unix::receive_number(&self.receiver, numbers.len())?;
            let (_, files) = message.ok_or(io::ErrorKind::UnexpectedEof)?;
            for (file, &number) in files.iter().zip(numbers) {
                let mut placeholders = self.placeholders.iter_mut();
                let placeholder = placeholders.find(|it| it.as_raw_fd() == number);
                let placeholder = placeholder.ok_or(io::ErrorKind::InvalidInput)?;
                dup3(file, placeholder, DupFlags::CLOEXEC)?;
            }
        }
        (self.placeholders)
            .extract_if(.., |it| numbers.contains(&it.as_raw_fd()))
            .for_each(std::mem::forget);
        Ok(())
    }
}

impl Drop for ReservedNumbers {
    fn drop(&mut self) {
        (self.placeholders.iter().chain(&self.lent))
            .for_each(|it| Reservations::report(it.as_raw_fd(), false));
    }
}

/// The calling thread's own table of descriptors. Dropping it closes them all.
#[derive(Debug)]
pub struct SeparateTable {
    sender: RawFd,
    reserved: Vec<RawFd>,
}

impl SeparateTable {
    /// Leaves the process's table for good, and keeps only copies of `kept`. The first free numbers from
    /// the lowest of `reserved` on are then `reserved`. Needs Linux 5.9.
    ///
    /// # Safety
    /// `reserved` are the numbers of a [`ReservedNumbers`] that lasts for this call. Even if it fails,
    /// the thread never again uses or closes a descriptor of the process, but for those copies.
    pub unsafe fn enter(reserved: Vec<RawFd>, kept: &[RawFd]) -> io::Result<Self> {
        let (&lowest, &highest) = (reserved.iter().min().zip(reserved.iter().max()))
            .ok_or(io::ErrorKind::InvalidInput)?;
        let mut kept = [kept, &[lowest]].concat();
        kept.sort_unstable();
        // SAFETY: the first call makes the table this thread's, and nothing here owns its copies.
        unsafe {
            close_range(kept[kept.len() - 1] + 1, RawFd::MAX, true)?;
            let starts = std::iter::once(0).chain(kept.iter().map(|fd| fd + 1));
            for (first, &next) in starts.zip(&kept).filter(|&(first, &next)| first < next) {
                close_range(first, next - 1, false)?;
            }
        }
        // A C library may print to standard error. An epoll set refuses that.
        let filler = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for (first, last) in [(0, libc::STDERR_FILENO), (lowest, highest)] {
            let copies = std::iter::from_fn(|| fcntl_dupfd_cloexec(&filler, first).ok());
            (copies.take_while(|copy| copy.as_raw_fd() <= last)).for_each(std::mem::forget);
        }
        std::mem::forget(filler);
        // SAFETY: each is this thread's copy of a placeholder or of the filler.
        let freed =
            Vec::from_iter((reserved.iter()).map(|&fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        let placeholder = freed.iter().find(|it| it.as_raw_fd() == lowest);
        let sender = fcntl_dupfd_cloexec(placeholder.ok_or(io::ErrorKind::InvalidInput)?, 0)?;
        let sender = sender.into_raw_fd();
        Ok(Self { sender, reserved })
    }

    /// The lowest reserved number.
    pub fn floor(&self) -> RawFd {
        self.reserved.iter().copied().min().unwrap_or(0)
    }

    /// Sends copies of these descriptors to the process's table. Their numbers must be reserved.
    pub fn send(&self, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        if !(descriptors.iter()).all(|fd| self.reserved.contains(&fd.as_raw_fd())) {
            return Err(rustix::io::Errno::MFILE.into());
        }
        // SAFETY: it is open until the table is dropped.
        let sender = unsafe { BorrowedFd::borrow_raw(self.sender) };
        (descriptors.chunks(unix::MAX_FILES)).try_for_each(|files| unix::send(sender, 0, files))
    }
}

impl Drop for SeparateTable {
    /// Linux would do it too, but only after the thread has been joined.
    fn drop(&mut self) {
        // SAFETY: `enter` has made the table this thread's, which is done with it.
        let _ = unsafe { close_range(0, RawFd::MAX, false) };
    }
}

/// # Safety
/// Nothing that the calling thread goes on using owns these descriptors.
unsafe fn close_range(first: RawFd, last: RawFd, unshares: bool) -> io::Result<()> {
    let flags = libc::CLOSE_RANGE_UNSHARE * u32::from(unshares);
    // SAFETY: passed on to the caller.
    check(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) })
}

#[test]
fn descriptors_come_back_at_their_numbers_and_others_are_not_held() -> io::Result<()> {
    use std::io::Read;

    let reserved = ReservedNumbers::new(6)?;
    let (numbers, (_other, _)) = (reserved.numbers(), io::pipe()?);
    let open = || {
        // SAFETY: the thread uses only what it opens.
        let table = unsafe { SeparateTable::enter(numbers, &[])? };
        assert_eq!(std::fs::read_link("/proc/thread-self/fd/4").ok(), None);
        let (reader, writer) = io::pipe()?;
        rustix::io::write(writer, b"hello")?;
        assert!(table.send(&[reader.as_fd()]).is_err());
        let copies = [(); 5].map(|()| fcntl_dupfd_cloexec(&reader, table.floor()).unwrap());
        table.send(&copies.each_ref().map(AsFd::as_fd))?;
        io::Result::Ok(copies.map(IntoRawFd::into_raw_fd))
    };
    let sent = std::thread::scope(|scope| scope.spawn(open).join().unwrap())?;
    reserved.receive(&sent)?;
    // SAFETY: they have just been installed.
    let [.., mut last] = sent.map(|fd| unsafe { std::fs::File::from_raw_fd(fd) });
    let mut text = String::new();
    last.read_to_string(&mut text)?;
    assert_eq!(text, "hello");
    Ok(())
}
