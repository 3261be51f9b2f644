//! The adopted connections of one process, whose sockets the keeper holds.
//!
//! The keeper makes each of their moves itself, so that none is left half done when the process dies.
//! While the process is stopped, the kernel *stands in* for its stack: it sends what was written and
//! receives what comes. At the hand-back that follows, the two states are [joined](repair::rejoin).

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::process::{Resource, getrlimit};
use xlio_netstack::TcpSnapshot;
use xlio_ring::{Flow, Stray, Transport};

use super::protocol::refusal;
use super::strays::Strays;
use super::takeover::{self, Remains};
use crate::checkpoint::Reader;
use crate::error::Step;
use crate::policy::Refusal;
use crate::repair::{self, Ends};
use crate::{Error, IfNoRoute, Rebuilding, Severity, Shadow, canonical, filter, inject};

/// The most that are kept for one connection. Its peer sends the others again.
const MAX_STRAYS: usize = 16;

/// So many descriptors stay free, or an eighth of the limit if that is less. Each session needs a few for a hand-back.
const FREE_DESCRIPTORS: u64 = 64;

enum Stage {
    Parked,
    /// The kernel stands in.
    StandingIn,
    /// Between the two steps of a hand-back.
    Rebuilt(Box<TcpSnapshot>),
    /// The keeper has taken the second step for a stopped process.
    Resumed,
}

struct Connection {
    socket: OwnedFd,
    /// A socket that has closed no longer tells.
    ends: Ends,
    stage: Stage,
    may_stand_in: bool,
    /// Segments that missed the ring, for the kernel to have after the hand-back.
    strays: Vec<Stray>,
}

impl Connection {
    fn flow(&self) -> Flow {
        Flow {
            transport: Transport::Tcp,
            local: canonical(self.ends.local),
            remote: Some(canonical(self.ends.remote)),
        }
    }
}

#[derive(Default)]
pub(super) struct Connections {
    by_cookie: BTreeMap<u64, Connection>,
    /// The file in which the process keeps their checkpoints.
    pub(super) checkpoints: Option<OwnedFd>,
    /// The one that was parked last, which may have no checkpoint yet.
    newest: Option<(u64, TcpSnapshot)>,
    /// Those that the process is to hand back, and why.
    recalled: BTreeMap<Flow, Refusal>,
    /// The process has yet to be told to ask for those.
    pub(super) has_new_recall: bool,
    pub(super) strays: Strays,
}

impl Connections {
    pub(super) fn is_empty(&self) -> bool {
        self.by_cookie.is_empty()
    }

    pub(super) fn recalled(&self) -> &BTreeMap<Flow, Refusal> {
        &self.recalled
    }

    /// Recalls the connections whose segments have missed the ring.
    pub(super) fn take_strays(&mut self) {
        while let Some(stray) = self.strays.take() {
            let Some(connection) = self.by_cookie.get_mut(&stray.cookie) else {
                continue;
            };
            self.strays.remember(canonical(connection.ends.remote).ip());
            let earlier = self.recalled.insert(connection.flow(), Refusal::strays());
            self.has_new_recall |= earlier.is_none();
            if connection.strays.len() < MAX_STRAYS {
                connection.strays.push(stray);
            }
        }
    }

    pub(super) fn park(
        &mut self,
        socket: OwnedFd,
        interface: u32,
        may_stand_in: bool,
    ) -> Result<&TcpSnapshot, Error> {
        let shadow = Shadow(socket.as_fd());
        if shadow.int(SOL_SOCKET, libc::SO_PROTOCOL).ok() != Some(IPPROTO_TCP)
            || filter::is_attached(shadow)
        {
            return Err(refusal("anything but a plain TCP socket"));
        }
        // The socket has arrived at the lowest free number.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if socket.as_raw_fd() as u64 >= limit - FREE_DESCRIPTORS.min(limit / 8) {
            let message = "the keeper is short of descriptors; raise the hard limit of ulimit -n (LimitNOFILE=)";
            return Err(Error::new(Severity::Later, message));
        }
        let (cookie, ends) = (shadow.cookie().step("SO_COOKIE")?, Ends::of(shadow)?);
        let filter = self.strays.filter(interface);
        let snapshot =
            repair::park_behind(shadow, ends, filter.map(|it| it.program().as_raw_fd()))?;
        let connection = Connection {
            socket,
            ends,
            stage: Stage::Parked,
            may_stand_in,
            strays: Vec::new(),
        };
        self.by_cookie.insert(cookie, connection);
        Ok(&self.newest.insert((cookie, snapshot)).1)
    }

    /// The process has had time to make every checkpoint.
    pub(super) fn forget_newest(&mut self) {
        self.newest = None;
    }

    pub(super) fn rebuild(
        &mut self,
        cookie: u64,
        snapshot: TcpSnapshot,
        how: Rebuilding,
    ) -> Result<(), Error> {
        let connection = self.by_cookie.get_mut(&cookie).ok_or_else(unknown)?;
        let (shadow, ends) = (Shadow(connection.socket.as_fd()), connection.ends);
        let snapshot = match connection.stage {
            Stage::Parked => repair::rebuild(shadow, &snapshot, how).map(|()| snapshot)?,
            Stage::StandingIn => repair::rejoin(shadow, ends, snapshot, how.if_no_route)?,
            Stage::Rebuilt(_) | Stage::Resumed => return Err(unknown()),
        };
        connection.stage = Stage::Rebuilt(Box::new(snapshot));
        Ok(())
    }

    /// Ends a hand-back, and lets go of the socket.
    pub(super) fn resume(&mut self, cookie: u64) -> Result<(), Error> {
        let connection = self.by_cookie.get(&cookie).ok_or_else(unknown)?;
        let shadow = Shadow(connection.socket.as_fd());
        // If its address is gone, its strays would be routed to another host.
        let has_route = repair::has_cached_route(shadow, connection.ends);
        match &connection.stage {
            Stage::Rebuilt(snapshot) => repair::resume(shadow, snapshot)?,
            Stage::Resumed => {}
            Stage::Parked | Stage::StandingIn => return Err(unknown()),
        }
        self.take_strays();
        if let Some(Connection { ends, strays, .. }) = self.remove(cookie)
            && has_route
        {
            (strays.iter()).for_each(|stray| _ = inject::stray(ends.remote, ends.local, stray));
        }
        Ok(())
    }

    fn remove(&mut self, cookie: u64) -> Option<Connection> {
        let connection = self.by_cookie.remove(&cookie)?;
        self.recalled.remove(&connection.flow());
        Some(connection)
    }

    /// The stack has closed it. With `reset`, its peer may not know.
    pub(super) fn release(&mut self, cookie: u64, reset: bool) {
        let Some(connection) = self.remove(cookie) else {
            return;
        };
        let is_live = matches!(connection.stage, Stage::StandingIn);
        if is_live || reset {
            // A live socket sends its own reset.
            repair::abandon(Shadow(connection.socket.as_fd()));
        }
        if reset && !is_live {
            takeover::provoke_reset(&connection.ends);
        }
    }

    /// For a process that is stopped. `unsteer` gives a flow's frames to the kernel.
    pub(super) fn stand_in(&mut self, mut unsteer: impl FnMut(Flow)) {
        let reader = self.reader();
        for (&cookie, connection) in self.by_cookie.iter_mut().filter(|(_, it)| it.may_stand_in) {
            let (shadow, flow) = (Shadow(connection.socket.as_fd()), connection.flow());
            let checkpoint = || {
                reader
                    .as_ref()?
                    .snapshot_of_stopped(cookie, connection.ends)
            };
            match &connection.stage {
                Stage::Parked => {
                    let Some(snapshot) = checkpoint().or_else(|| {
                        let is_recorded = reader.as_ref().is_some_and(|it| it.has(cookie));
                        let newest = self
                            .newest
                            .clone()
                            .filter(|it| it.0 == cookie && !is_recorded);
                        Some(without_received(newest?.1))
                    }) else {
                        continue;
                    };
                    // If the process is killed now, a server that is started again must get its port.
                    let _ = shadow.set(SOL_SOCKET, libc::SO_REUSEADDR, &1);
                    let how = Rebuilding {
                        is_exposed: true,
                        if_no_route: IfNoRoute::Refuse,
                    };
                    if repair::rebuild(shadow, &snapshot, how).is_ok() {
                        unsteer(flow);
                        let _ = repair::resume(shadow, &snapshot);
                        // Reading its queue would stop at the urgent mark, so such segments wait with the peer.
                        let _ = filter::drop_urgent(shadow);
                        connection.stage = Stage::StandingIn;
                        self.recalled.insert(flow, Refusal::stopped());
                        self.has_new_recall = true;
                    }
                }
                // Under a debugger it can run one call at a time, which is too little for a hand-back.
                Stage::StandingIn => {
                    checkpoint().map(|snapshot| repair::extend(shadow, &snapshot));
                }
                Stage::Rebuilt(snapshot) => {
                    unsteer(flow);
                    let _ = repair::resume(shadow, snapshot);
                    connection.stage = Stage::Resumed;
                }
                Stage::Resumed => {}
            }
        }
    }

    fn reader(&self) -> Option<Reader> {
        Reader::new(self.checkpoints.as_ref()?.try_clone().ok()?).ok()
    }

    /// For a process that has died.
    pub(super) fn take_over(mut self, interfaces: &[String]) {
        if self.is_empty() {
            return;
        }
        let (reader, mut newest) = (self.reader(), self.newest.take());
        let remains = self.by_cookie.into_iter().filter_map(|(cookie, it)| {
            let shadow = Shadow(it.socket.as_fd());
            let snapshot = match it.stage {
                // The kernel has all of it, and closes it as it would any other.
                Stage::Rebuilt(snapshot) => {
                    return repair::resume(shadow, &snapshot).ok().and(None);
                }
                Stage::Resumed => return None,
                Stage::StandingIn if shadow.remote().is_err() => return None,
                Stage::Parked | Stage::StandingIn => (reader.as_ref())
                    .and_then(|reader| reader.snapshot_of_dead(cookie, it.ends))
                    .or_else(|| Some(newest.take_if(|(of, _)| *of == cookie)?.1)),
            };
            Some(Remains {
                socket: it.socket,
                ends: it.ends,
                snapshot,
            })
        });
        takeover::run(remains, interfaces);
    }
}

/// The process keeps what had been received.
fn without_received(mut snapshot: TcpSnapshot) -> TcpSnapshot {
    let received = std::mem::take(&mut snapshot.recv_queue);
    snapshot.recv_seq = snapshot.recv_seq.wrapping_add(received.len() as u32);
    snapshot
}

fn unknown() -> Error {
    Error::new(
        Severity::Lost,
        "the keeper holds no such socket at this step",
    )
}
