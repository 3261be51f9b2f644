//! A ring's queues on one port of an adapter.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use xlio_verbs::topology::DevicePort;
use xlio_verbs::{CompletionChannel, Device, ProtectionDomain};

use super::buffers::Buffers;
use super::clock::Clock;
use super::keys::Keys;
use super::moderation::Moderator;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::Pool;
use crate::linux::{OpenError, RingOptions};

/// The queues are dropped before the keys that they use.
pub struct Port {
    pub sender: Sender,
    pub receiver: Receiver,
    pub keys: Keys,
    pub clock: Clock,
    pub moderator: Moderator,
    pub place: DevicePort,
    channel: CompletionChannel,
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
        device: &Device,
        place: DevicePort,
        is_first: bool,
        pool: &Pool,
        buffers: &mut Buffers,
        options: &RingOptions,
    ) -> Result<Self, OpenError> {
        if !device.port(place.number).map_err(refusal)?.ethernet || !device.attributes().checksums {
            return Err(OpenError::Unsupported(
                "Ethernet with checksum offload on this port",
            ));
        }
        let make = || {
            let mut keys = Keys::new(
                ProtectionDomain::new(device)?,
                options.mlx5.relaxed_ordering,
                !is_first,
            );
            keys.cover(pool)?;
            let channel = CompletionChannel::new_above(device, options.min_fd)?;
            Ok(Self {
                sender: Sender::new(&keys.domain, place.number, &channel, &options.mlx5)?,
                receiver: Receiver::new(&keys, &channel, buffers)?,
                clock: Clock::new(
                    &keys.domain,
                    place.number,
                    &channel,
                    options.mlx5.timestamps,
                )?,
                keys,
                moderator: Moderator::new(options.mlx5.moderation, device.attributes().moderation),
                place,
                channel,
            })
        };
        let mut port = { make }().map_err(refusal)?;
        let signs = std::env::var_os("MLX5_QP_SIGNATURE").is_some();
        if signs || !port.sender.is_plain() || !port.receiver.is_plain(buffers) {
            return Err(OpenError::Adapter(
                "libmlx5 made queues in another format: unset its MLX5_* variables".into(),
            ));
        }
        port.receiver.fill(buffers, &port.keys);
        port.tend();
        Ok(port)
    }

    pub fn device(&self) -> &Device {
        self.keys.domain.device()
    }

    /// Polls readable when an armed queue has a completion.
    pub fn alarm(&self) -> RawFd {
        self.channel.as_fd().as_raw_fd()
    }

    pub fn has_work(&self) -> bool {
        self.receiver.is_ready() || self.sender.awaited && self.sender.has_completed()
    }

    /// Whoever takes an event arms its queue again, since others may be sleeping on the channel.
    pub fn arm(&mut self) {
        let (received, sent) = (&mut self.receiver.completions, &mut self.sender.completions);
        while let Some(id) = self.channel.take_event() {
            let queue = if id == sent.queue.id() {
                &mut *sent
            } else {
                &mut *received
            };
            queue.events = queue.events.wrapping_add(1);
        }
        received.arm();
        if self.sender.awaited {
            sent.arm();
        }
    }

    pub fn tend(&mut self) {
        self.clock.follow(self.keys.domain.device());
        let completions = &self.receiver.completions;
        self.moderator
            .adjust(&completions.queue, self.receiver.frames, completions.events);
    }
}
