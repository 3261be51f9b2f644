//! A descriptor that polls readable when a group has work.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll;
use rustix::time::{TimerfdClockId, TimerfdFlags};
use xlio_engine::POLL_INTERVAL;
use xlio_host::clock;
use xlio_host::sync::{poll, readable};
use xlio_netstack::{Instant, Stack};

use crate::home::Timer;
use crate::{Errno, Error, Group};

pub(crate) struct Alarm {
    /// Watches the timer and the rings.
    set: OwnedFd,
    timer: Arc<Timer>,
    /// When the timer rings.
    at: Instant,
}

impl Alarm {
    pub(crate) fn new() -> Result<Self, Errno> {
        let alarm = Self {
            set: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            timer: Arc::new(Timer(rustix::time::timerfd_create(
                TimerfdClockId::Monotonic,
                TimerfdFlags::CLOEXEC,
            )?)),
            at: Instant::default(),
        };
        alarm.watch(alarm.timer.0.as_fd())?;
        Ok(alarm)
    }

    pub(crate) fn watch(&self, fd: BorrowedFd<'_>) -> Result<(), Errno> {
        epoll::add(
            &self.set,
            fd,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN,
        )
    }

    /// Ringing early costs one wake-up, and setting the timer for each sleep a system call each.
    fn ring_by(&mut self, now: Instant, due: Instant) -> Result<(), Errno> {
        if self.at <= now || due < self.at {
            self.timer.set(due)?;
            self.at = due;
        }
        Ok(())
    }
}

/// The descriptor to sleep on after [`Group::arm`]. It is the same for the group's whole life.
impl AsFd for Group {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alarm.set.as_fd()
    }
}

impl Group {
    /// Prepares to sleep until the group's descriptor polls readable, and then to [poll](Self::poll).
    ///
    /// False means that there is work already, or an event yet to be taken. Any other call on the group undoes it.
    pub fn arm(&mut self) -> Result<bool, Error> {
        self.read_clock();
        (self.ports.iter_mut()).for_each(|port| port.engine.stack_mut().flush(self.now));
        self.gather();
        self.kernel.ask_at_next_poll();
        if !self.ready.is_empty() {
            return Ok(false);
        }
        let mut due = self.timers.due;
        if !self.waiting.is_empty() {
            due = due.min(clock::after(self.now, POLL_INTERVAL));
        }
        for port in &mut self.ports {
            let sleep = port.engine.arm(self.now);
            due = due.min(sleep.until);
            let Some(fd) = sleep.descriptor else {
                return Ok(false);
            };
            // SAFETY: the ring owns it, and lives as long as the set.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) };
            match (port.watched, port.failed) {
                (false, false) => self.alarm.watch(fd)?,
                (true, true) => epoll::delete(&self.alarm.set, fd)?,
                _ => {}
            }
            port.watched = !port.failed;
        }
        if due <= self.now {
            return Ok(false);
        }
        self.alarm.ring_by(self.now, due)?;
        if self.throttled.is_empty() {
            return Ok(true);
        }
        // Another thread may drop a buffer, and move the timer.
        self.alarm.at = Instant::default();
        Ok(self.home.await_note(&self.alarm.timer))
    }

    /// Closing a ring would not take it out of the set while a forked child has its descriptor.
    pub(crate) fn unwatch_rings(&self) {
        for fd in (self.ports.iter()).flat_map(|port| port.engine.ring().descriptors()) {
            // SAFETY: the ring owns it.
            let _ = epoll::delete(&self.alarm.set, unsafe { BorrowedFd::borrow_raw(fd) });
        }
    }

    /// Sleeps until there is work, a signal comes or `timeout` has passed, and [polls](Self::poll).
    ///
    /// The work may be the group's own, so there need not be an event.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        if self.arm()? {
            let _ = poll(&mut [readable(self.alarm.set.as_raw_fd())], timeout);
        }
        self.poll();
        Ok(())
    }
}
