//! The keeper's part in one process's rings.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

use xlio_ring::{AnyRing, Flow, OpenError, RingOptions, RingParts, Steering, XdpAttachment};

use super::adapter_rules::AdapterRules;
use super::protocol::refusal;
use crate::error::Step;
use crate::{Error, Severity};

/// How long to wait for `xdp`. The keeper of a process that has just ended may still be releasing it.
const RELEASE: Duration = Duration::from_millis(200);

enum Ring {
    /// A thread is opening it, so that the process's other requests need not wait.
    Opening {
        thread: JoinHandle<Result<(RingParts, Steering), OpenError>>,
        /// The last ring's XDP program, which stays if this one does not open.
        left: Option<XdpAttachment>,
    },
    /// The keeper has opened it, and keeps the choice of its flows.
    Split(Steering),
    /// An `mlx5` ring that the process opened itself.
    Adapter(AdapterRules),
    /// The process steers it, by this BPF map.
    Own(OwnedFd),
    /// It is closed, and its XDP program waits for the next ring with this number.
    Closed(XdpAttachment),
}

/// By the numbers that the process has given them.
#[derive(Default)]
pub(super) struct Rings(BTreeMap<u32, Ring>);

fn failed(error: OpenError) -> Error {
    Error::new(Severity::Never, error.to_string())
}

fn thread() -> std::thread::Builder {
    std::thread::Builder::new().stack_size(256 << 10)
}

impl Rings {
    /// Starts to open a ring. The number is free, or its ring is closed.
    pub(super) fn begin(
        &mut self,
        number: u32,
        mut options: RingOptions,
        xdp_link: Option<OwnedFd>,
    ) -> Result<(), Error> {
        let left = match (xdp_link, self.0.get(&number)) {
            (Some(link), _) => {
                Some(XdpAttachment::from_link(link, options.ifindex).map_err(failed)?)
            }
            (None, Some(Ring::Closed(attachment))) => Some(attachment).cloned(),
            (None, _) => None,
        };
        options.xdp_attachment = left.clone();
        let open = move || {
            let start = Instant::now();
            loop {
                match AnyRing::open_split(&options) {
                    Err(OpenError::Held) if start.elapsed() < RELEASE => sleep(RELEASE / 20),
                    opened => return opened,
                }
            }
        };
        let thread = thread().spawn(open).step("starting a thread")?;
        self.0.insert(number, Ring::Opening { thread, left });
        Ok(())
    }

    /// The ring that was [begun](Self::begin), once it is open.
    pub(super) fn take(&mut self, number: u32, waits: bool) -> Result<Option<RingParts>, Error> {
        let unknown = || refusal("a ring that it is not opening");
        match self.0.get(&number) {
            Some(Ring::Opening { thread, .. }) if waits || thread.is_finished() => {}
            Some(Ring::Opening { .. }) => return Ok(None),
            _ => return Err(unknown()),
        }
        let Some(Ring::Opening { thread, left }) = self.0.remove(&number) else {
            return Err(unknown());
        };
        self.0.extend(left.map(|it| (number, Ring::Closed(it))));
        let (parts, steering) = thread.join().map_err(|_| unknown())?.map_err(failed)?;
        self.0.insert(number, Ring::Split(steering));
        Ok(Some(parts))
    }

    pub(super) fn delegate_rules(&mut self, number: u32, interface: u32) -> Result<(), Error> {
        self.0
            .insert(number, Ring::Adapter(AdapterRules::new(interface)?));
        Ok(())
    }

    pub(super) fn share_flow_map(&mut self, number: u32, map: OwnedFd) {
        self.0.insert(number, Ring::Own(map));
    }

    /// Takes a flow from whichever ring has it, of those that the process steers itself.
    pub(super) fn remove_from_flow_maps(&self, flow: Flow) {
        for ring in self.0.values() {
            if let Ring::Own(map) = ring {
                let _ = Steering::remove_from_map(map.as_fd(), &flow);
            }
        }
    }

    /// Gives its flows back to the kernel. A program in the driver stays, since detaching it may
    /// reset the link.
    pub(super) fn close(&mut self, number: u32, has_flows: bool) {
        let attachment = match self.0.remove(&number) {
            // Detaching its tcx program takes an RCU grace period, for which the calls on the
            // process's other rings need not wait.
            Some(Ring::Split(steering)) if !has_flows && !steering.has_xdp() => {
                let _ = thread().spawn(move || drop(steering));
                None
            }
            Some(Ring::Split(steering)) => steering.xdp_attachment(),
            Some(Ring::Closed(attachment)) => Some(attachment),
            Some(Ring::Opening { left, .. }) => left,
            _ => None,
        };
        self.0
            .extend(attachment.map(|attachment| (number, Ring::Closed(attachment))));
    }

    pub(super) fn steer(&mut self, number: u32, flow: Flow) -> Result<(), Error> {
        match self.0.get_mut(&number) {
            Some(Ring::Split(steering)) => steering.steer(&flow).step("steering")?,
            _ => self.adapter(number)?.allow(flow),
        }
        Ok(())
    }

    pub(super) fn unsteer(&mut self, number: u32, flow: Flow) -> Result<(), Error> {
        match self.0.get_mut(&number) {
            Some(Ring::Split(steering)) => steering.unsteer(&flow).step("unsteering")?,
            _ => self.adapter(number)?.disallow(flow),
        }
        Ok(())
    }

    pub(super) fn adapter(&mut self, number: u32) -> Result<&mut AdapterRules, Error> {
        match self.0.get_mut(&number) {
            Some(Ring::Adapter(rules)) => Ok(rules),
            _ => Err(refusal("a ring that it does not know")),
        }
    }
}
