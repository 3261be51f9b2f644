//! The thread that serves one process.
//!
//! It closes the descriptors that the process sends, which may take as long as the process likes. So it
//! holds no lock then, and does hold its tenant's share of the processes.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use xlio_host::policy::{self, Cause, Refusal, Release, Ticket as FlowId};
use xlio_host::sync::{lock, poll, readable};
use xlio_host::{LOOPBACK_INDEX, ListedSocket, RouteKey, SequenceReader, Shadow, SocketFile};
use xlio_local::daemon::{Message, Reply, Request, challenge, is_collecting, is_flag_lowered};
use xlio_ring::Transport;
use xlio_shm::{Foreign, unix};

use super::Daemon;
use super::accounts::{Account, Share};
use super::flows::{Flow, Process, Stage};
use super::namespace::{self, Identity, Namespace};
use super::tenant::Tenant;

const HELLO_WAIT: Duration = Duration::from_secs(5);
/// How long a connection may take to show its sequence numbers, and in how many looks.
const READING_TIME: Duration = Duration::from_secs(2);
const READING_LOOKS: u32 = 2000;
/// How often to try again for one of the tenant's readers.
const QUEUE_PAUSE: Duration = Duration::from_millis(10);
/// How often to look whether a process that was cut off has read its introductions, or closed its socket.
const UNREAD_PAUSE: Duration = Duration::from_millis(100);
/// Room for a word about each of some thousand connections.
const SEND_BUFFER: libc::c_int = 2 << 20;

pub fn serve(daemon: &'static Daemon, socket: OwnedFd) {
    // The client's share ends before this is closed, so that must not wait.
    let socket = Foreign::new(socket);
    let served = (socket.as_fd().try_clone_to_owned().map_err(Into::into))
        .and_then(|copy| enter(daemon, copy));
    if let Err(error) = served {
        let _ = Reply::Unavailable(format!("{error:#}")).send(&socket, None);
    }
    let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Both);
}

fn enter(daemon: &'static Daemon, socket: OwnedFd) -> Result<()> {
    const UNREACHABLE: &str = "the daemon has no power over this network namespace";
    let file = namespace::of_socket(&socket).context(UNREACHABLE)?;
    let identity = Identity::of(&file)?;
    let tenant = Tenant::of(unix::credentials(&socket)?, &file, daemon.home)
        .context("the daemon cannot see the namespaces of this process")?;
    let account = daemon.accounts.of(tenant);
    let limit = account.processes.limit;
    let _share = (account.processes.take())
        .with_context(|| format!("the daemon serves {limit} processes of one user or container"))?;
    account.pace();
    let network = identity.inode;
    lock(&daemon.flows).log(format_args!(
        "a process in net:[{network}] counts towards {tenant}"
    ));
    move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))
        .context(UNREACHABLE)?;
    answer_challenge(&socket, identity)?;
    let _ = Shadow(socket.as_fd()).set(libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, &SEND_BUFFER);
    let mut name = [0; 8];
    rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty())?;
    let mut client = Client {
        daemon,
        namespace: daemon.namespaces.join(daemon, identity.inode)?,
        process: Arc::new(Process {
            socket: Foreign::new(socket),
            name: u64::from_ne_bytes(name),
            tenant,
            namespace: identity,
        }),
        account: &account,
        tickets: HashMap::new(),
        queue: VecDeque::new(),
        readings: Vec::new(),
        unread: Vec::new(),
    };
    client.process.tell(&Reply::Hello, &[]);
    while client.work().is_ok() {}
    // The process must find its tickets gone before another can get one for the same socket.
    let _ = rustix::net::shutdown(&client.process.socket, rustix::net::Shutdown::Both);
    Vec::from_iter(client.tickets.keys().copied())
        .into_iter()
        .for_each(|ticket| client.release(ticket));
    while client.has_unread() {
        std::thread::sleep(UNREAD_PAUSE);
    }
    Ok(())
}

fn answer_challenge(socket: &OwnedFd, identity: Identity) -> Result<()> {
    let _ = poll(&mut [readable(socket.as_raw_fd())], Some(HELLO_WAIT));
    let Some((Request::Hello, Some(probe))) = Request::receive(socket)? else {
        bail!("the process did not begin with a hello");
    };
    // On any other kind of socket a mark would be a privilege. And a socket of another namespace may
    // be that of a process whom this client is deceiving.
    ensure!(
        unix::is_socket(&probe) && Identity::of(&namespace::of_socket(&probe)?)? == identity,
        "its challenge is not a Unix socket of its own network namespace"
    );
    let name = rustix::net::getpeername(socket)?.and_then(|name| name.try_into().ok());
    let mark = name.as_ref().and_then(challenge);
    let mark = mark.context("its connection has no automatic name")?;
    Ok(Shadow(probe.as_fd()).set(libc::SOL_SOCKET, libc::SO_MARK, &mark)?)
}

struct Client<'a> {
    daemon: &'a Daemon,
    namespace: Arc<Namespace>,
    process: Arc<Process>,
    account: &'a Account,
    tickets: HashMap<u64, Ticket<'a>>,
    /// Connections that wait for a reader.
    queue: VecDeque<(FlowId, ListedSocket)>,
    readings: Vec<Reading<'a>>,
    /// One for each introduction that the process may not have read.
    unread: Vec<Share<'a>>,
}

struct Ticket<'a> {
    id: FlowId,
    /// Its entry in [`Flows::claimed`](super::flows::Flows::claimed). That lasts until the process releases the
    /// ticket, since it may raise the socket's flag until then.
    claim: Option<(u64, u64)>,
    _share: Share<'a>,
}

struct Reading<'a> {
    id: FlowId,
    reader: SequenceReader,
    until: Instant,
    looks: u32,
    _share: Share<'a>,
}

impl<'a> Client<'a> {
    /// One round. It fails when the process has gone, or has broken the protocol.
    fn work(&mut self) -> Result<()> {
        let has_unread = self.has_unread();
        let readers = self.readings.iter().map(|it| it.reader.as_fd());
        let descriptors = [self.process.socket.as_fd()].into_iter().chain(readers);
        let mut set = Vec::from_iter(descriptors.map(|fd| readable(fd.as_raw_fd())));
        let is_idle = self.readings.is_empty() && self.queue.is_empty() && !has_unread;
        let _ = poll(&mut set, (!is_idle).then_some(QUEUE_PAUSE));
        for (reading, entry) in std::mem::take(&mut self.readings)
            .into_iter()
            .zip(&set[1..])
        {
            self.go_on_reading(reading, entry.revents != 0);
        }
        if let Some((request, file)) = Request::receive(&self.process.socket)? {
            self.account.pace();
            self.answer(request, file)?;
        }
        self.begin_reading();
        Ok(())
    }

    fn has_unread(&mut self) -> bool {
        if !self.unread.is_empty() && unix::is_read(&self.process.socket) {
            self.unread.clear();
        }
        !self.unread.is_empty()
    }

    fn answer(&mut self, request: Request, file: Option<OwnedFd>) -> Result<()> {
        match (request, file) {
            (Request::Release(ticket), None) => self.release(ticket),
            (Request::Collect(ticket), None) => {
                let id = self.tickets.get(&ticket).map(|it| it.id);
                if let Some((id, Err(error))) = id.map(|id| (id, self.introduce(ticket, id))) {
                    self.give_up(id, error);
                }
            }
            (
                Request::Admit {
                    ticket,
                    local,
                    remote,
                    interface,
                    needs_peer,
                },
                Some(handle),
            ) if !self.tickets.contains_key(&ticket) => {
                let mut key = RouteKey::new(Transport::Tcp, local, remote);
                key.interface = interface;
                if let Err(error) = self.admit(ticket, &key, &handle, needs_peer) {
                    self.release(ticket);
                    self.process.tell(&declined(ticket, &error), &[]);
                }
            }
            _ => bail!("the request is out of place"),
        }
        Ok(())
    }

    fn admit(
        &mut self,
        ticket: u64,
        key: &RouteKey,
        handle: &OwnedFd,
        needs_peer: bool,
    ) -> Result<()> {
        let limit = self.account.connections.limit;
        let share = (self.account.connections.take())
            .with_context(|| format!("it has {limit} connections of this user or container"))?;
        let file = SocketFile::of(handle)?;
        let socket = (self.listed(key)?)
            .filter(|socket| socket.inode == file.inode && socket.key.uid == Some(file.uid))
            .context("the process holds no established connection with those addresses")?;
        let claim = needs_peer.then_some((self.process.namespace.inode, socket.cookie));
        ensure!(
            claim.is_none_or(|it| lock(&self.daemon.flows).claimed.insert(it)),
            "another process has asked about the same socket"
        );
        // It is in the table before it is judged, so that no change can come in between.
        let id = lock(&self.daemon.flows).add(Flow {
            process: self.process.clone(),
            ticket,
            key: socket.key,
            stage: if needs_peer {
                Stage::Reading
            } else {
                Stage::Direct
            },
        });
        self.tickets.insert(
            ticket,
            Ticket {
                id,
                claim,
                _share: share,
            },
        );
        let is_lowered = |it: ListedSocket| it.cookie == socket.cookie && is_flag_lowered(&it);
        ensure!(
            !needs_peer || self.listed(key)?.is_some_and(is_lowered),
            "its socket has IP_MULTICAST_LOOP and IP_MULTICAST_ALL off: leave one of them on"
        );
        match self.judge(id, &socket, file.gid) {
            Err(refusal) if refusal.cause == Cause::Unreadable => bail!(refusal),
            Err(refusal) => lock(&self.daemon.flows).refuse(id, refusal),
            Ok(()) => {
                lock(&self.daemon.flows).admit(id);
                self.queue.extend(needs_peer.then_some((id, socket)));
            }
        }
        Ok(())
    }

    fn listed(&self, key: &RouteKey) -> io::Result<Option<ListedSocket>> {
        lock(&self.namespace.sockets).established(key)
    }

    fn introduce(&mut self, ticket: u64, id: FlowId) -> Result<()> {
        let Some(key) = lock(&self.daemon.flows).matched(id) else {
            return Ok(());
        };
        let cookie = self.tickets[&ticket].claim.map(|(_, cookie)| cookie);
        ensure!(
            (self.listed(&key)?).is_some_and(|it| Some(it.cookie) == cookie && is_collecting(&it)),
            "the process did not prove in time that it holds the socket"
        );
        self.has_unread();
        let limit = self.account.unread.limit;
        self.unread.push(self.account.unread.take().with_context(|| {
            format!("stopped processes of this user or container have left {limit} introductions unread: end those")
        })?);
        Ok(lock(&self.daemon.flows).introduce(id)?)
    }

    fn judge(&self, id: FlowId, socket: &ListedSocket, gid: u32) -> Result<(), Refusal> {
        let routes = lock(&self.namespace.routes);
        // Without a route, admission says so in its own words.
        let interface = match routes.route(&socket.key) {
            Ok(route) if !route.local => route.interface,
            _ => LOOPBACK_INDEX,
        };
        let request = policy::Request::for_listed(socket, gid, interface);
        policy::check_far_side(&routes, &self.daemon.home_routes, &request)?;
        drop(routes);
        lock(&self.namespace.admission).admit(id, &request)
    }

    fn release(&mut self, ticket: u64) {
        if let Some(Ticket { id, claim, .. }) = self.tickets.remove(&ticket) {
            lock(&self.daemon.flows).remove(id, None);
            claim.inspect(|it| _ = lock(&self.daemon.flows).claimed.remove(it));
            lock(&self.namespace.admission).release(id, Release::Returned);
            self.queue.retain(|&(queued, _)| queued != id);
            self.readings.retain(|reading| reading.id != id);
        }
    }

    fn begin_reading(&mut self) {
        while !self.queue.is_empty()
            && let Some(share) = self.account.sequence_readers.take()
            && let Some((id, socket)) = self.queue.pop_front()
        {
            match SequenceReader::open(&socket) {
                Ok(reader) => self.readings.push(Reading {
                    id,
                    reader,
                    until: Instant::now() + READING_TIME,
                    looks: 0,
                    _share: share,
                }),
                Err(error) => self.give_up(id, error),
            }
        }
    }

    fn give_up(&self, id: FlowId, error: impl Into<anyhow::Error>) {
        let error = error.into();
        lock(&self.daemon.flows).remove(id, Some(&|ticket| declined(ticket, &error)));
    }

    fn go_on_reading(&mut self, mut reading: Reading<'a>, has_segments: bool) {
        reading.looks += u32::from(has_segments);
        let read = match has_segments {
            true => reading.reader.read(&lock(&self.namespace.sockets)),
            false => Ok(None),
        };
        let cause = match read {
            Ok(Some(found)) => return lock(&self.daemon.flows).match_up(reading.id, found),
            Err(error) => return self.give_up(reading.id, error),
            Ok(None) if reading.looks >= READING_LOOKS => "its segments never paused",
            Ok(None) if Instant::now() >= reading.until => {
                "too few segments reached it: it is nearly idle, or something drops them"
            }
            Ok(None) => return self.readings.push(reading),
        };
        self.give_up(reading.id, io::Error::other(cause));
    }
}

fn declined(ticket: u64, error: &anyhow::Error) -> Reply {
    let clause = format!("`xlio daemon` could not look for its peer, since {error:#}");
    Reply::Declined(ticket, clause)
}
