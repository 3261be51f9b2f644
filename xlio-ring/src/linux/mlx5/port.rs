//! A ring's queues on one port of an adapter.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use xlio_verbs::topology::DevicePort;
use xlio_verbs::{CompletionChannel, Device, ProtectionDomain};

use super::buffers::Buffers;
use super::clock::Clock;
use super::keys::Keys;
use super::moderation::Moderator;
use super::rq::Rq;
use super::sq::Sq;
use crate::Pool;
use crate::linux::{OpenError, RingOptions};

/// The queues are dropped before the keys that they use.
pub struct Port {
    pub sq: Sq,
    pub rq: Rq,
    pub keys: Keys,
    pub clock: Clock,
    pub moderator: Moderator,
    pub place: DevicePort,
    channel: CompletionChannel,
    /// The device's count of failures before these queues were made.
    failures: u32,
    shares_device: bool,
}

/// Says what to do about an adapter's refusal.
pub fn refusal(error: xlio_verbs::Error) -> OpenError {
    let cure = match error.errno() {
        None => return OpenError::Adapter(error.to_string()),
        Some(libc::ENOMEM | libc::EAGAIN) => "raise `ulimit -l`, or grant CAP_IPC_LOCK",
        Some(libc::EMFILE | libc::ENFILE) => "raise `ulimit -n`",
        Some(libc::EPERM) => "grant CAP_NET_RAW outside any user namespace",
        Some(libc::EACCES | libc::ENOENT | libc::ENODEV) => {
            "install ibverbs-providers, and give the process /dev/infiniband"
        }
        Some(_) => "`xlio doctor --self-test` says more",
    };
    OpenError::Adapter(format!("{error}: {cure}"))
}

impl Port {
    pub fn open(
        domain: &ProtectionDomain,
        place: DevicePort,
        is_first: bool,
        pool: &Pool,
        buffers: &mut Buffers,
        options: &RingOptions,
    ) -> Result<Self, OpenError> {
        let device = domain.device();
        if !device.port(place.number).map_err(refusal)?.ethernet || !device.attributes().checksums {
            return Err(OpenError::Unsupported(
                "Ethernet with checksum offload on this port",
            ));
        }
        let make = || {
            let mut keys = Keys::new(domain.clone(), options.mlx5.relaxed_ordering, !is_first);
            keys.register_pool(pool)?;
            let channel = CompletionChannel::new_above(device, options.min_fd)?;
            Ok(Self {
                sq: Sq::new(&keys.domain, place.number, &channel, &options.mlx5)?,
                rq: Rq::new(&keys.domain, &channel, buffers)?,
                clock: Clock::new(
                    &keys.domain,
                    place.number,
                    &channel,
                    options.mlx5.timestamps,
                )?,
                keys,
                moderator: Moderator::new(options.mlx5.moderation, device.attributes()),
                place,
                channel,
                failures: device.failures(),
                shares_device: options.mlx5.shares_domain,
            })
        };
        let mut port = { make }().map_err(refusal)?;
        let has_signatures = std::env::var_os("MLX5_QP_SIGNATURE").is_some();
        if has_signatures || !port.sq.has_expected_format() || !port.rq.has_expected_format(buffers)
        {
            return Err(OpenError::Adapter(
                "libmlx5 made queues in another format: unset its MLX5_* variables".into(),
            ));
        }
        port.rq.fill(buffers, &port.keys);
        port.maintain();
        Ok(port)
    }

    pub fn device(&self) -> &Device {
        self.keys.domain.device()
    }

    pub fn has_failed(&self) -> bool {
        self.device().failures() > self.failures
    }

    /// Those that close with the port.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let device = (!self.shares_device).then(|| self.device().descriptors());
        (device.into_iter().flatten()).chain([self.event_fd().as_raw_fd()])
    }

    /// Polls readable when an armed CQ has a CQE.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    pub fn has_work(&self) -> bool {
        self.rq.is_ready() || self.sq.awaited && self.sq.has_completed()
    }

    /// Whoever takes an event arms its queue again, since others may be sleeping on the channel.
    pub fn arm(&mut self) {
        let (received, sent) = (&mut self.rq.cq, &mut self.sq.cq);
        while let Some(id) = self.channel.take_event() {
            let queue = if id == sent.queue.id() {
                &mut *sent
            } else {
                &mut *received
            };
            queue.events = queue.events.wrapping_add(1);
        }
        received.arm();
        if self.sq.awaited {
            sent.arm();
        }
    }

    pub fn maintain(&mut self) {
        self.clock.follow(&self.keys.domain);
        let cq = &self.rq.cq;
        self.moderator.adjust(&cq.queue, self.rq.frames, cq.events);
    }
}
