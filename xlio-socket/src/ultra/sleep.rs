//! A descriptor that polls readable when a group has work.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use xlio_netstack::{Instant, Stack};
use xlio_ring::Ring;

use super::{Error, Group};
use crate::wait::{BLIND_SLEEP, readable};
use crate::{Errno, clock};

pub(super) struct Timer(OwnedFd);

impl Timer {
    pub(super) fn set(&self, due: Instant) -> Result<(), Errno> {
        let time =
            |nanos| Timespec::try_from(Duration::from_nanos(nanos)).map_err(|_| Errno::INVAL);
        let setting = Itimerspec {
            it_interval: time(0)?,
            it_value: time(due.as_nanos())?,
        };
        rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::ABSTIME, &setting).map(drop)
    }
}

pub(super) struct Alarm {
    /// Watches the timer and the rings.
    set: OwnedFd,
    timer: Arc<Timer>,
    /// When the timer rings.
    at: Instant,
}

impl Alarm {
    pub(super) fn new() -> Result<Self, Errno> {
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

    pub(super) fn watch(&self, fd: BorrowedFd<'_>) -> Result<(), Errno> {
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
        self.now = clock::now();
        (self.ports.iter_mut()).for_each(|port| port.stack.flush(self.now));
        self.gather();
        self.kernel.ask_at_next_poll();
        if !self.ready.is_empty() {
            return Ok(false);
        }
        let mut due = self.upkeep.due;
        if !self.waiting.is_empty() {
            due = due.min(clock::after(self.now, BLIND_SLEEP));
        }
        for port in &mut self.ports {
            due = due.min(port.stack.next_deadline().unwrap_or(due));
            let Some(fd) = port.stack.ring_mut().arm() else {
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

    /// Sleeps until there is work, a signal comes or `timeout` has passed, and [polls](Self::poll).
    ///
    /// The work may be the group's own, so there need not be an event.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<(), Error> {
        if self.arm()? {
            let _ = crate::poll(&mut [readable(self.alarm.set.as_raw_fd())], timeout);
        }
        self.poll();
        Ok(())
    }
}
