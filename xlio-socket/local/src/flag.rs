//! How an end shows, on its TCP socket itself, which step of pairing it has come to.
//!
//! Anyone can bind or connect to an abstract name, and inode numbers repeat. But only a holder can change a
//! socket, and the kernel's tables show that socket under the connection's own addresses. A peer believes only
//! a *change* of the flag that it has seen for itself, so a flag that a killed process left raised proves nothing.
//!
//! The flag has two forms. Options that do nothing on a connected TCP socket show in sock_diag(7). For a peer
//! without netlink, the keepalive timer is set to some eight hours too, which shows in `/proc/net/tcp`.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use libc::{IPPROTO_IP, IPPROTO_TCP, SO_KEEPALIVE, SOL_SOCKET, TCP_KEEPIDLE};
use xlio_host::{LocalPeer, Shadow};

use crate::Obstacle;

const IP_RECVERR_RFC4884: c_int = 26;
/// Each with its bit in `struct inet_diag_sockopt`. The first two are off while the flag is raised, and the
/// last is on once the two between name a step.
const OPTIONS: [(c_int, u32); 5] = [
    (libc::IP_MULTICAST_LOOP, 4),
    (libc::IP_MULTICAST_ALL, 6),
    (libc::IP_BIND_ADDRESS_NO_PORT, 8),
    (libc::IP_FREEBIND, 2),
    (IP_RECVERR_RFC4884, 9),
];
const KEEPALIVE_OPTIONS: [(c_int, c_int); 2] =
    [(SOL_SOCKET, SO_KEEPALIVE), (IPPROTO_TCP, TCP_KEEPIDLE)];
type Values = [bool; OPTIONS.len()];

/// How long the timer's form of a step lasts, and so how long a pairing that uses it may take. In that time a
/// timer cannot run down from one step's range, or from Linux's largest `TCP_KEEPIDLE`, into another's.
pub(crate) const TIMER_LIFE: Duration = Duration::from_secs(300);
/// A shorter timer is the program's own.
const LEAST_TIMER: Duration = Duration::from_secs(29_000);

/// How a listener needs its peer's flag. It has another name for each, by which the caller knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Options,
    /// The keepalive timer as well.
    Timer,
}

/// What a flag says. A step tells which of the listener's two names it is about, since a third process may have the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Lowered,
    /// This end is about to take one of the next steps.
    Busy,
    /// It has connected to the peer's name.
    Called(Form),
    /// It has taken the peer's call at its own name.
    Accepted(Form),
    /// It is asking the daemon for its introduction.
    Collecting,
}

impl Step {
    /// A listener that needs the timer does not see the options, so they need no value for a call to it.
    const IN_OPTIONS: [Self; 4] = [
        Self::Called(Form::Options),
        Self::Accepted(Form::Options),
        Self::Collecting,
        Self::Accepted(Form::Timer),
    ];
    const IN_TIMER: [Self; 2] = [Self::Called(Form::Timer), Self::Accepted(Form::Timer)];

    fn values(self) -> Values {
        match Self::IN_OPTIONS.iter().position(|&it| it == self) {
            Some(number) => [false, false, number & 1 != 0, number & 2 != 0, true],
            None => [false; OPTIONS.len()],
        }
    }

    /// They keep clear of the round numbers that programs choose.
    fn seconds(self) -> u32 {
        match self {
            Self::Called(_) => 31_700,
            Self::Accepted(_) => 30_900,
            _ => 29_700,
        }
    }

    fn of_values(values: Values) -> Self {
        let named = Self::IN_OPTIONS
            .into_iter()
            .find(|it| it.values() == values);
        match values {
            [false, false, ..] => named.unwrap_or(Self::Busy),
            _ => Self::Lowered,
        }
    }

    /// From the bits of a `struct inet_diag_sockopt`.
    pub(crate) fn of_options(options: u16) -> Self {
        Self::of_values(OPTIONS.map(|(_, bit)| options >> bit & 1 != 0))
    }

    /// `None` while another timer hides the keepalive timer.
    pub(crate) fn of(peer: &LocalPeer) -> Option<Self> {
        let of_timer = |left: Duration| {
            let is_shown = |step: &Self| {
                let start = Duration::from_secs(step.seconds().into());
                start.checked_sub(left).is_some_and(|run| run < TIMER_LIFE)
            };
            match left < LEAST_TIMER {
                true => Self::Lowered,
                false => (Self::IN_TIMER.into_iter().find(is_shown)).unwrap_or(Self::Busy),
            }
        };
        (peer.options.map(Self::of_options)).or(peer.keepalive.map(of_timer))
    }
}

/// A peer never believes a flag that was raised before it looked.
pub(crate) fn check_lowered(shadow: Shadow<'_>) -> Result<(), Obstacle> {
    let is_lowered = (OPTIONS[..2].iter()).any(|&(name, _)| shadow.flag(IPPROTO_IP, name));
    is_lowered.then_some(()).ok_or(Obstacle::OptionsInUse)
}

/// Whether a flag may change this socket option.
pub(crate) fn uses_option(level: c_int, name: c_int) -> bool {
    level == IPPROTO_IP && OPTIONS.iter().any(|&(option, _)| option == name)
        || (level, name) == (libc::IPPROTO_IPV6, libc::IPV6_FREEBIND)
        || KEEPALIVE_OPTIONS.contains(&(level, name))
}

/// One socket's flag. Dropping it lowers it, and gives the program its own values back.
pub(crate) struct Flag {
    /// A duplicate would keep the connection open after the program's `close`.
    number: RawFd,
    cookie: u64,
    /// A child of `fork` drops its copy, and leaves the flag alone.
    process: u32,
    raised: Instant,
    shown: Values,
    programs_values: Values,
    /// `SO_KEEPALIVE` and `TCP_KEEPIDLE`, if the flag has the timer's form too.
    programs_keepalive: Option<[c_int; 2]>,
}

impl Flag {
    pub(crate) fn raised(shadow: Shadow<'_>, step: Step, form: Form) -> Result<Self, Obstacle> {
        let values = OPTIONS.map(|(name, _)| shadow.flag(IPPROTO_IP, name));
        if Step::of_values(values) != Step::Lowered {
            return Err(Obstacle::OptionsInUse);
        }
        let keepalive = || {
            let is_on = shadow.int(SOL_SOCKET, SO_KEEPALIVE)?;
            io::Result::Ok([is_on, shadow.int(IPPROTO_TCP, TCP_KEEPIDLE)?])
        };
        let mut flag = Self {
            number: shadow.0.as_raw_fd(),
            cookie: shadow.cookie()?,
            process: std::process::id(),
            raised: Instant::now(),
            shown: values,
            programs_values: values,
            programs_keepalive: (form == Form::Timer).then(keepalive).transpose()?,
        };
        flag.show(shadow, step).map(|()| flag)
    }

    pub(crate) fn changes(&self, level: c_int, name: c_int) -> bool {
        match KEEPALIVE_OPTIONS.contains(&(level, name)) {
            true => self.programs_keepalive.is_some(),
            false => uses_option(level, name),
        }
    }

    /// It never looks lowered in between.
    pub(crate) fn show(&mut self, shadow: Shadow<'_>, step: Step) -> Result<(), Obstacle> {
        if self.programs_keepalive.is_some() {
            // Linux takes the time since the last segment off a running timer. And an old one has come to look lowered.
            let info = shadow.tcp_info()?;
            let idle = Duration::from_millis(info.last_data_recv.min(info.last_ack_recv).into());
            if idle.max(self.raised.elapsed()) > TIMER_LIFE / 2 {
                return Err(Obstacle::Handshake);
            }
            shadow.set(IPPROTO_TCP, TCP_KEEPIDLE, &step.seconds())?;
            shadow.set(SOL_SOCKET, SO_KEEPALIVE, &1)?;
        }
        Ok(self.set(shadow, step.values())?)
    }

    /// The last option is off while the others change, so no other step shows on the way.
    fn set(&mut self, shadow: Shadow<'_>, values: Values) -> io::Result<()> {
        let changes = [(OPTIONS.len() - 1, false)].into_iter();
        for (index, value) in changes.chain(values.into_iter().enumerate()) {
            if self.shown[index] != value {
                shadow.set(IPPROTO_IP, OPTIONS[index].0, &c_int::from(value))?;
                self.shown[index] = value;
            }
        }
        Ok(())
    }
}

impl Drop for Flag {
    fn drop(&mut self) {
        // SAFETY: a number that the program has closed since fails the check below.
        let shadow = Shadow(unsafe { BorrowedFd::borrow_raw(self.number) });
        if self.process != std::process::id() || shadow.cookie().ok() != Some(self.cookie) {
            return;
        }
        let _ = self.set(shadow, self.programs_values);
        if let Some([is_on, idle]) = self.programs_keepalive {
            let _ = shadow.set(SOL_SOCKET, SO_KEEPALIVE, &is_on);
            let _ = shadow.set(IPPROTO_TCP, TCP_KEEPIDLE, &idle);
        }
    }
}

#[test]
fn each_step_shows_in_both_forms_and_the_program_keeps_its_values() -> io::Result<()> {
    use std::os::fd::AsFd;
    let (client, server) = crate::tests::connection();
    let (ours, theirs) = (Shadow(client.as_fd()), Shadow(server.as_fd()));
    let in_options = || Step::of(&ours.local_peer().unwrap().unwrap());
    let shows_in_timer = |step| {
        let since = Instant::now();
        (0..30_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            let peer = ours.peer_in_proc(since, |it| Step::of(it) == Some(step));
            peer.unwrap().is_some()
        })
    };
    theirs.set(IPPROTO_IP, IP_RECVERR_RFC4884, &1)?;
    theirs.set(IPPROTO_IP, libc::IP_MULTICAST_LOOP, &0)?;
    theirs.set(IPPROTO_TCP, TCP_KEEPIDLE, &300)?;
    let mut flag = Flag::raised(theirs, Step::Busy, Form::Timer).unwrap();
    assert!(in_options() == Some(Step::Busy) && shows_in_timer(Step::Busy));
    for step in Step::IN_OPTIONS {
        flag.show(theirs, step).unwrap();
        assert_eq!(in_options(), Some(step));
    }
    for step in Step::IN_TIMER {
        flag.show(theirs, step).unwrap();
        assert!(shows_in_timer(step), "{step:?}");
    }
    drop(flag);
    assert!(in_options() == Some(Step::Lowered) && shows_in_timer(Step::Lowered));
    assert!(!theirs.flag(SOL_SOCKET, SO_KEEPALIVE));
    assert_eq!(theirs.int(IPPROTO_TCP, TCP_KEEPIDLE)?, 300);
    let values = OPTIONS.map(|(name, _)| theirs.flag(IPPROTO_IP, name));
    assert_eq!(values, [false, true, false, false, true]);
    Ok(())
}
