//! A process's tickets with the daemon, across the daemon's absences and restarts. Only collecting an introduction waits.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use rustix::process::{Pid, getpid};
use xlio_host::sync::lock;
use xlio_host::{Shadow, canonical};
use xlio_shm::Shared;

use super::session::Session;
use super::{Reply, Request, SOCKET_NAME};
use crate::Obstacle;
use crate::flag::{Flag, Form, Step};
use crate::link::{Inboxes, Sockets, private};
use crate::ring::Rings;
use crate::wait_budget::WaitBudget;

/// How long a connection that has another way out of the kernel waits for the daemon.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(200);
/// How soon a socket that has failed is tried again, unless it is replaced.
const RETRY: Duration = Duration::from_secs(5);
/// How often introduced connections return to the kernel. NAT on the way forgets a silent one:
/// IPVS does after 15 minutes.
const LEASE: Duration = Duration::from_secs(300);

/// The least time that is worth asking for an introduction with.
const LEAST_WAIT: Duration = Duration::from_millis(10);

/// What comes with [`Reply::Introduced`].
pub(crate) struct Introduction {
    pub(crate) sockets: Sockets,
    pub(crate) memory: DaemonsMemory,
    pub(crate) process: u64,
    pub(crate) invites: bool,
}

/// The memory of two ends that the daemon has introduced.
pub(crate) struct DaemonsMemory {
    pub(crate) rings: Shared<Rings>,
    pub(crate) inboxes: Shared<Inboxes>,
}

/// What the daemon has said of a connection.
pub(crate) enum Verdict {
    /// Nothing yet.
    Pending,
    Admitted,
    /// Its introduction can be [collected](Ticket::collect).
    Matched,
    Introduced(Box<Introduction>),
    /// That has been given out.
    Collected,
    /// The daemon does not watch it.
    Declined(Obstacle),
    /// It may not be on shared memory.
    Revoked(Obstacle),
}

#[derive(Clone)]
pub(crate) struct Daemon(Arc<Mutex<Client>>);

struct Client {
    directory: PathBuf,
    /// A child of `fork` drops its parent's tickets, and must not release them.
    process: Pid,
    session: Option<Session>,
    /// The socket file that was last tried, by its inode and change time, and when.
    tried: Option<((u64, i64), Instant)>,
    /// When the process first connected, since it last had a proven daemon. An impostor that keeps
    /// coming back so delays it only once.
    unproven_since: Option<Instant>,
    /// Why there is no session.
    absence: Obstacle,
    next_ticket: u64,
    /// Earlier tickets are unknown to the present daemon.
    first_of_session: u64,
    /// Earlier introductions have run out; and when that was decided.
    first_of_lease: (u64, Instant),
    verdicts: BTreeMap<u64, Verdict>,
    /// Releases for which the socket had no room.
    released: Vec<u64>,
    /// Whether a ticket may have been revoked since housekeeping last asked.
    has_news: bool,
    /// For collecting introductions.
    wait_budget: WaitBudget,
}

impl Daemon {
    pub(crate) fn new(directory: &Path) -> Self {
        Self(Arc::new(Mutex::new(Client {
            directory: directory.into(),
            process: getpid(),
            session: None,
            tried: None,
            unproven_since: None,
            absence: Obstacle::NoDirectory,
            next_ticket: 0,
            first_of_session: 0,
            first_of_lease: (0, Instant::now()),
            verdicts: BTreeMap::new(),
            released: Vec::new(),
            has_news: false,
            wait_budget: WaitBudget::default(),
        })))
    }

    /// Asks about a connection. If the daemon cannot be asked, the ticket's verdict says why.
    pub(crate) fn ask(&self, shadow: Shadow<'_>, needs_peer: bool) -> Ticket {
        let mut client = lock(&self.0);
        client.exchange();
        let number = client.next_ticket;
        client.next_ticket += 1;
        let asked = client.admit(shadow, number, needs_peer);
        let is_registered = asked.is_ok();
        let verdict = asked.map_or_else(Verdict::Declined, |()| Verdict::Pending);
        client.verdicts.insert(number, verdict);
        Ticket {
            daemon: self.clone(),
            number,
            is_registered,
            needs_peer,
            asked: Instant::now(),
        }
    }

    /// Reads the daemon's news, or looks for a new daemon. True if a ticket may have been revoked.
    pub(crate) fn follow(&self) -> bool {
        let mut client = lock(&self.0);
        client.exchange();
        if client.first_of_lease.1.elapsed() >= LEASE {
            client.first_of_lease = (client.next_ticket, Instant::now());
            client.has_news = true;
        }
        std::mem::take(&mut client.has_news)
    }
}

impl Client {
    fn exchange(&mut self) {
        if self.session.is_none() {
            self.connect();
        }
        while let Some(session) = &mut self.session {
            match session.receive() {
                Ok(Some((reply, files))) => self.note(reply, files),
                Ok(None) => return self.send_releases(),
                Err(cause) => {
                    (self.session, self.absence) = (None, self.unusable(cause));
                    self.released.clear();
                }
            }
        }
    }

    fn unusable(&self, cause: impl Into<String>) -> Obstacle {
        Obstacle::NoDaemon(self.directory.clone(), cause.into())
    }

    /// It opens no descriptor unless there is something new to try.
    fn connect(&mut self) {
        const NOT_RUNNING: &str =
            "none is running there; start it, from the same release as the library";
        let path = self.directory.join(SOCKET_NAME);
        let file = match rustix::fs::lstat(&path) {
            // A link might lead to some other service.
            Ok(stat) if FileType::from_raw_mode(stat.st_mode) != FileType::Socket => {
                self.absence = self.unusable(format!("{SOCKET_NAME} is not a socket; remove it"));
                return;
            }
            Ok(stat) => (stat.st_ino, stat.st_ctime_nsec as i64),
            Err(errno) => {
                self.absence = match errno {
                    _ if rustix::fs::stat(&self.directory).is_err() => Obstacle::NoDirectory,
                    rustix::io::Errno::NOENT => self.unusable(NOT_RUNNING),
                    _ => self.unusable(errno.to_string()),
                };
                return;
            }
        };
        if (self.tried).is_some_and(|(tried, when)| tried == file && when.elapsed() < RETRY) {
            return;
        }
        self.tried = Some((file, Instant::now()));
        match Session::connect(&path) {
            Ok(session) => {
                self.session = Some(session);
                self.unproven_since.get_or_insert_with(Instant::now);
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                self.absence = self.unusable(NOT_RUNNING);
            }
            Err(error) => self.absence = self.unusable(error.to_string()),
        }
    }

    fn note(&mut self, reply: Reply, files: Vec<OwnedFd>) {
        let (ticket, verdict) = match reply {
            Reply::Hello => {
                (self.first_of_session, self.has_news) = (self.next_ticket, true);
                self.unproven_since = None;
                return;
            }
            Reply::Unavailable(_) => return,
            Reply::Admitted(ticket) => (ticket, Verdict::Admitted),
            Reply::Matched(ticket) => (ticket, Verdict::Matched),
            Reply::Introduced {
                ticket,
                process,
                invites,
            } => match open(files) {
                Ok((sockets, memory)) => {
                    let introduction = Introduction {
                        sockets,
                        memory,
                        process,
                        invites,
                    };
                    (ticket, Verdict::Introduced(Box::new(introduction)))
                }
                Err(error) => (ticket, Verdict::Declined(error.into())),
            },
            Reply::Declined(ticket, why) => (ticket, Verdict::Declined(Obstacle::Declined(why))),
            Reply::Refused(ticket, why) => (ticket, Verdict::Revoked(Obstacle::Policy(why))),
            Reply::Recalled(ticket) => (ticket, Verdict::Revoked(Obstacle::Recalled)),
        };
        if let Some(known) = self.verdicts.get_mut(&ticket) {
            self.has_news |= matches!(verdict, Verdict::Revoked(_));
            *known = verdict;
        }
    }

    fn admit(&mut self, shadow: Shadow<'_>, ticket: u64, needs_peer: bool) -> Result<(), Obstacle> {
        let session = self.session.as_ref().ok_or_else(|| self.absence.clone())?;
        if let Some(since) = self.unproven_since {
            return Err(silence_since(since));
        }
        if session.namespace() != shadow.namespace() {
            // The process may have moved since.
            if self.verdicts.is_empty() {
                (self.session, self.tried) = (None, None);
            }
            return Err(self.unusable("the process reached it from another network namespace"));
        }
        let handle = (shadow.handle()).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                self.unusable("the process needs /proc or open_tree to use it")
            }
            _ => error.into(),
        })?;
        let request = Request::Admit {
            ticket,
            local: canonical(shadow.local()?),
            remote: canonical(shadow.remote()?),
            interface: shadow.get(libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX)?,
            needs_peer,
        };
        (session.send(&request, Some(handle.as_fd()))).map_err(|_| Obstacle::DaemonSilent)
    }

    fn send_releases(&mut self) {
        while let (Some(session), Some(&ticket)) = (&self.session, self.released.last())
            && session.send(&Request::Release(ticket), None).is_ok()
        {
            self.released.pop();
        }
    }

    /// Whether the daemon that was asked is still there.
    fn knows(&self, ticket: u64) -> bool {
        self.session.as_ref().is_some_and(Session::is_proven) && ticket >= self.first_of_session
    }
}

/// Takes the descriptors of an introduction.
fn open(files: Vec<OwnedFd>) -> io::Result<(Sockets, DaemonsMemory)> {
    let files = <[_; 4]>::try_from(files).map_err(|_| io::ErrorKind::InvalidData)?;
    let [control, doorbell, rings, inboxes] = files;
    let (control, doorbell) = (private(control), private(doorbell));
    let sockets = Sockets {
        control: control?,
        doorbell: doorbell?,
    };
    let memory = DaemonsMemory {
        rings: Shared::open(rings)?,
        inboxes: Shared::open(inboxes)?,
    };
    Ok((sockets, memory))
}

fn silence_since(asked: Instant) -> Obstacle {
    match asked.elapsed() < ANSWER_TIMEOUT {
        true => Obstacle::Asking,
        false => Obstacle::DaemonSilent,
    }
}

/// One connection's standing with the daemon. Dropping it tells the daemon to forget the connection.
pub(crate) struct Ticket {
    daemon: Daemon,
    number: u64,
    /// Whether the request reached a daemon.
    pub(crate) is_registered: bool,
    pub(crate) needs_peer: bool,
    asked: Instant,
}

impl Ticket {
    /// For a connection that is not yet paired. An introduction is given only once.
    pub(crate) fn poll(&self) -> Verdict {
        let mut client = lock(&self.daemon.0);
        if self.is_registered {
            client.exchange();
            if !client.knows(self.number) {
                return Verdict::Revoked(Obstacle::Recalled);
            }
        }
        match client.verdicts.get_mut(&self.number) {
            None | Some(Verdict::Pending) => Verdict::Pending,
            Some(Verdict::Declined(why)) => Verdict::Declined(why.clone()),
            Some(Verdict::Revoked(why)) => Verdict::Revoked(why.clone()),
            Some(Verdict::Admitted) => Verdict::Admitted,
            Some(Verdict::Matched) => Verdict::Matched,
            Some(verdict) => std::mem::replace(verdict, Verdict::Collected),
        }
    }

    /// Asks for the introduction of a matched connection, and waits a moment for it. So its descriptors, which
    /// count against the daemon's user while they are in transit, are never left with a process that goes to sleep.
    pub(crate) fn collect(&self, shadow: Shadow<'_>) -> Verdict {
        let most = lock(&self.daemon.0).wait_budget.available();
        if most < LEAST_WAIT {
            return Verdict::Matched;
        }
        let mut flag = match Flag::raised(shadow, Step::Busy, Form::Options) {
            Ok(flag) => flag,
            Err(obstacle) => return Verdict::Declined(obstacle),
        };
        // If the ticket is still ours now, no later one for this socket can begin with the flag lowered.
        let mut verdict = self.poll();
        if !matches!(verdict, Verdict::Matched) || flag.show(shadow, Step::Collecting).is_err() {
            return verdict;
        }
        let (start, request) = (Instant::now(), Request::Collect(self.number));
        let session = |job: &dyn Fn(&Session)| lock(&self.daemon.0).session.iter().for_each(job);
        session(&|it| _ = it.send(&request, None));
        while matches!(verdict, Verdict::Matched) && start.elapsed() < most {
            session(&|it| it.wait(most.saturating_sub(start.elapsed())));
            verdict = self.poll();
        }
        lock(&self.daemon.0).wait_budget.spend(start.elapsed());
        verdict
    }

    /// What to say while the verdict is pending.
    pub(crate) fn silence(&self) -> Obstacle {
        silence_since(self.asked)
    }

    /// Why a paired connection has to return to the kernel, if it does. Without a daemon it goes on.
    pub(crate) fn revocation(&self) -> Option<Obstacle> {
        let client = lock(&self.daemon.0);
        let has_run_out = self.needs_peer && self.number < client.first_of_lease.0;
        match client.verdicts.get(&self.number) {
            Some(Verdict::Revoked(why)) => Some(why.clone()),
            _ => {
                (has_run_out || self.number < client.first_of_session).then_some(Obstacle::Recalled)
            }
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut client = lock(&self.daemon.0);
        client.verdicts.remove(&self.number);
        if self.is_registered && client.knows(self.number) && client.process == getpid() {
            client.released.push(self.number);
            client.send_releases();
        }
    }
}
