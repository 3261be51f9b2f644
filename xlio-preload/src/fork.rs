//! `fork`: the parent keeps its connections, and a child that uses one asks for it back.
//!
//! The forking thread first stops all others outside our locks, so that the child gets a consistent
//! copy. Each socket's [`holders`](crate::holders) are counted in shared memory. A child *recalls* a socket by marking
//! it there and waking the parent's housekeeping thread, which hands it back to the kernel.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use xlio_host::PrivateFd;
use xlio_host::sync::{lock, sleep};
use xlio_socket::{Caller, Endpoint, Locked, Place, Reason, Stopped};

use crate::holders::{self, SocketHolders, Storage};
use crate::inside::Inside;
use crate::process;
use crate::table::{self, Tag};

/// How long a `vfork` child waits for its parent's housekeeping.
const VFORK_TRIES: u32 = 50_000;
const VFORK_PAUSE: Duration = Duration::from_micros(100);

/// Sockets whose reasons a child repeats. Most children never use them.
const MAX_REPEATED: usize = 64;

pub(crate) const LISTENS: Reason = Reason::permanent("the kernel listens and shakes hands");

/// Made at the first `fork` with anything to recall.
static RECALL_PAIR: Mutex<Option<RecallPair>> = Mutex::new(None);

/// The socket pair by which children wake us. Their end stops working when this process is gone.
struct RecallPair {
    ours: PrivateFd,
    theirs: Arc<PrivateFd>,
}

impl RecallPair {
    fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        Ok(Self {
            ours: PrivateFd::copy_of(ours)?,
            theirs: PrivateFd::copy_of(theirs)?.into(),
        })
    }
}

/// A `fork` in progress. In the parent, dropping it ends that.
pub(crate) struct Fork {
    endpoints: Vec<Arc<Endpoint>>,
    stopped: Stopped,
    inside: Inside,
}

impl Fork {
    /// With `parent_stays` false the child replaces the parent as the sockets' holder, as in `daemon`.
    pub(crate) fn prepare(inside: Inside, parent_stays: bool) -> Self {
        let stopped = inside.close_gate();
        crate::inline_calls::share_with_children();
        let mut endpoints: Vec<_> = table::sockets().map(|(_, endpoint)| endpoint).collect();
        endpoints.retain(|endpoint| !endpoint.is_kernel_only());
        endpoints.sort_unstable_by_key(Arc::as_ptr);
        endpoints.dedup_by_key(|endpoint| Arc::as_ptr(endpoint));
        let fork = Self {
            endpoints,
            stopped,
            inside,
        };
        if parent_stays && fork.count_child().is_err() {
            let reason = Reason::permanent("a child process holds it too");
            fork.sockets()
                .for_each(|mut socket| socket.hand_back(reason.clone()));
        }
        fork
    }

    fn sockets(&self) -> impl Iterator<Item = Locked<'_>> {
        self.endpoints
            .iter()
            .map(|endpoint| endpoint.lock_alone(&self.stopped))
    }

    fn count_child(&self) -> io::Result<()> {
        let (runtime, mut pair) = (self.inside.runtime, lock(&RECALL_PAIR));
        if pair.is_none() && runtime.is_in_use() {
            *pair = Some(RecallPair::open()?);
            runtime.wake_housekeeping();
        }
        let is_private = |mut socket| SocketHolders::of(&mut socket).is_private();
        let private = self.sockets().map(is_private).filter(|&it| it).count();
        let shared = (private > 0)
            .then(|| Storage::allocate(private))
            .transpose()?;
        let mut shared = shared.into_iter().flatten();
        for mut socket in self.sockets() {
            let holders = SocketHolders::of(&mut socket);
            if holders.is_private()
                && let Some(storage) = shared.next()
            {
                holders.move_to(storage);
            }
            holders.add_child();
        }
        Ok(())
    }

    pub(crate) fn in_child(self) {
        process::claim_process();
        let sets = table::tagged(0).filter(|&(_, tag)| tag == Tag::Epoll);
        (sets.filter_map(|(fd, _)| table::epoll(fd))).for_each(|set| set.forget_threads());
        let parent = lock(&RECALL_PAIR).take().map(|pair| pair.theirs);
        for mut socket in self.sockets().filter(Locked::is_adopted) {
            SocketHolders::of(&mut socket).adopter = parent.clone();
        }
        self.inside.runtime.after_fork(&self.stopped);
        (self.endpoints.iter()).for_each(|endpoint| endpoint.after_fork(&self.stopped));
        holders::forget_search();
        crate::inline_calls::after_fork();
        self.repeat_reasons();
    }

    /// No call on a socket that is on the kernel for good will make the child say why.
    fn repeat_reasons(&self) {
        let sockets = table::tagged(0).filter_map(|(fd, _)| table::socket(fd));
        for endpoint in sockets.filter(|it| it.is_kernel_only()).take(MAX_REPEATED) {
            let mut socket = endpoint.lock_alone(&self.stopped);
            // `xlio stats` works these out for itself.
            let obvious = [LISTENS, Reason::ShutDown, Reason::InterfaceNotNamed];
            if socket.reason().is_some_and(|it| !obvious.contains(it)) {
                socket.repeat_reason();
            }
        }
    }
}

/// Hands back the sockets that children have asked for. Gives the descriptor on which they ask.
pub(crate) fn answer_recalls(caller: &Caller) -> Option<RawFd> {
    let pair = lock(&RECALL_PAIR);
    let ours = pair.as_ref()?.ours.as_fd();
    let (was_asked, fd) = (
        rustix::io::read(ours, &mut [0; 256]).is_ok(),
        ours.as_raw_fd(),
    );
    drop(pair);
    for (_, endpoint) in was_asked.then(table::sockets).into_iter().flatten() {
        let mut socket = endpoint.lock(caller);
        if socket.is_adopted()
            && socket.holders().is_some()
            && SocketHolders::of(&mut socket).is_wanted()
        {
            socket.hand_back(Reason::SharedWithProcess);
        }
    }
    Some(fd)
}

/// For when nothing is adopted and a child is made without the handlers. With a copy of our end, it
/// would make us seem alive to later children after we had died.
pub(crate) fn close_recall_pair() {
    lock(&RECALL_PAIR).take();
}

/// A hand-back for a `vfork` child, whose descriptors may no longer be the parent's.
pub(crate) fn hand_back_in_parent(caller: &Caller, endpoint: &Arc<Endpoint>, reason: Reason) {
    let mut socket = endpoint.lock(caller);
    if !socket.is_adopted() {
        return socket.hand_back(reason);
    }
    drop(socket);
    endpoint.hand_back_later(reason);
    for _ in 0..VFORK_TRIES {
        caller.outside(|| sleep(VFORK_PAUSE));
        if endpoint.lock(caller).place() == Place::Kernel {
            return;
        }
    }
}
