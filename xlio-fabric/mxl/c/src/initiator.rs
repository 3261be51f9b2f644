//! The sending side.

use std::ffi::{c_char, c_int};
use std::time::{Duration, Instant};

use xlio_mxl::Ring;
use xlio_mxl::fabrics::{self, TargetId, TargetInfo, provider_name};

use crate::handles::{self, Handle};
use crate::info::info_of;
use crate::interfaces::EndpointConfig;
use crate::status::{Result, Status, run};
use crate::{create, input, libmxl, with_ready};

/// How often a blocking call looks at targets that have never been reached.
const RETRY: Duration = Duration::from_millis(10);

struct Initiator {
    initiator: fabrics::Initiator,
    targets: Vec<Added>,
    /// The provider is `tcp` or `verbs`, where some of the SDK's statuses differ.
    has_connections: bool,
    /// A target has been removed since the last progress.
    has_removed: bool,
}

struct Added {
    info: TargetInfo,
    id: TargetId,
    status: fabrics::Status,
    has_connected: bool,
}

impl Initiator {
    fn has_samples(&self) -> bool {
        matches!(self.initiator.flow().layout().ring, Ring::Samples { .. })
    }

    fn remove(&mut self, position: usize) {
        self.initiator
            .remove_target(self.targets.remove(position).id);
        self.has_removed = true;
    }

    /// Whether all that was queued has gone.
    fn progress(&mut self, timeout: Duration) -> Result<bool> {
        let is_idle = self.initiator.progress(timeout)?;
        for target in &mut self.targets {
            let status = self.initiator.target(target.id).map(|(status, _)| status);
            let Some(status) = status.filter(|status| **status != target.status) else {
                continue;
            };
            target.status = status.clone();
            target.has_connected |= *status == fabrics::Status::Connected;
            match status {
                fabrics::Status::Down(reason) | fabrics::Status::Mismatched(reason) => {
                    tracing::warn!("not connected to {}: {reason}", target.info);
                }
                _ => tracing::info!("connected to {}", target.info),
            }
        }
        Ok(is_idle)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsCreateInitiator(instance: Handle, out: *mut Handle) -> c_int {
    // SAFETY: the caller's promise.
    run("mxlFabricsCreateInitiator", || unsafe {
        create::<Initiator>(instance, out)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsDestroyInitiator(instance: Handle, initiator: Handle) -> c_int {
    run("mxlFabricsDestroyInitiator", || {
        handles::remove::<Option<Initiator>>(Some(instance), initiator)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsInitiatorSetup(
    initiator: Handle,
    wanted: *const EndpointConfig,
    _options: *const c_char,
) -> c_int {
    let set_up = |slot: &mut Option<Initiator>| {
        // SAFETY: the caller's promise.
        let wanted = unsafe { input(wanted) }?;
        *slot = None;
        // SAFETY: as above.
        let (mut config, (domain, flow)) = unsafe {
            (
                wanted.interface.choose()?,
                libmxl::flow_of_reader(wanted.flow)?,
            )
        };
        let has_connections = matches!(provider_name(&config.interface).as_str(), "tcp" | "verbs");
        // Nobody needs an initiator's name, and applications give several the same service.
        config.service.take_if(|_| !has_connections);
        *slot = Some(Initiator {
            initiator: fabrics::Initiator::new(domain.reader(flow)?, &config)?,
            targets: Vec::new(),
            has_connections,
            has_removed: false,
        });
        Ok(())
    };
    run("mxlFabricsInitiatorSetup", || {
        handles::with(initiator, set_up)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsInitiatorAddTarget(initiator: Handle, info: Handle) -> c_int {
    let add = |this: &mut Initiator, info: TargetInfo| {
        if this
            .targets
            .iter()
            .any(|added| added.info.id() == info.id())
        {
            return match this.has_connections {
                true => Ok(()),
                false => Err(Status::Exists.because(format!("{info} is a target already"))),
            };
        }
        if this.has_samples() && info.max_batch_bytes().is_none() {
            return Err(Status::InvalidArg.because("the flow is audio, and the target's is not"));
        }
        // The SDK forgets a target that has closed, so applications add its successor without
        // removing it.
        if let Some(old) =
            (this.targets.iter()).position(|added| added.info.address() == info.address())
        {
            this.remove(old);
        }
        this.targets.push(Added {
            id: this.initiator.add_target(&info)?,
            info,
            status: fabrics::Status::Connecting,
            has_connected: false,
        });
        Ok(())
    };
    run("mxlFabricsInitiatorAddTarget", || {
        let info = info_of(info)?;
        with_ready(initiator, |this| add(this, info))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsInitiatorRemoveTarget(initiator: Handle, info: Handle) -> c_int {
    run("mxlFabricsInitiatorRemoveTarget", || {
        let info = info_of(info)?;
        with_ready(initiator, |this: &mut Initiator| {
            let position = this
                .targets
                .iter()
                .position(|added| added.info.id() == info.id());
            this.remove(
                position
                    .ok_or_else(|| Status::NotFound.because(format!("{info} is not a target")))?,
            );
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsInitiatorTransferGrain(
    initiator: Handle,
    index: u64,
    start: u16,
    end: u16,
) -> c_int {
    let transfer = |this: &mut Initiator| {
        let Ring::Grains { slices, .. } = this.initiator.flow().layout().ring else {
            return Err(Status::InvalidState.because("the flow has samples, not grains"));
        };
        if start <= end && end > slices {
            return Err(Status::InvalidState.because(format!("a grain has only {slices} slices")));
        }
        this.initiator.transfer_grain(index, start..end)?;
        // This sends an invalid grain, after which the SDK's demo makes no further call. A valid
        // one is committed only when its payload has landed, which takes a later `MakeProgress`.
        this.progress(Duration::ZERO).map(drop)
    };
    run("mxlFabricsInitiatorTransferGrain", || {
        with_ready(initiator, transfer)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsInitiatorTransferSamples(
    initiator: Handle,
    head: u64,
    count: usize,
) -> c_int {
    let transfer = |this: &mut Initiator| {
        if !this.has_samples() {
            return Err(Status::InvalidState.because("the flow has grains, not samples"));
        }
        let bytes = count.saturating_mul(this.initiator.flow().layout().ring.unit_size()) as u64;
        if this
            .targets
            .iter()
            .any(|added| added.info.max_batch_bytes() < Some(bytes))
        {
            return Err(Status::InvalidArg.because(format!(
                "{count} samples are more than a target takes at once"
            )));
        }
        this.initiator.transfer_samples(head, count)?;
        this.progress(Duration::ZERO).map(drop)
    };
    run("mxlFabricsInitiatorTransferSamples", || {
        with_ready(initiator, transfer)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsInitiatorMakeProgressBlocking(
    initiator: Handle,
    timeout_ms: u16,
) -> c_int {
    let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
    let left = || deadline.saturating_duration_since(Instant::now());
    let progress = |this: &mut Initiator| {
        let has_removed = std::mem::take(&mut this.has_removed);
        if this.targets.is_empty() && this.has_connections && !has_removed {
            return Err(Status::Interrupted.because("the initiator has no target"));
        }
        // A target that was reached once, and is down now, does not hold up the others.
        while !(this.progress(left())? && this.targets.iter().all(|added| added.has_connected)) {
            if left().is_zero() {
                return Err(Status::NotReady.into());
            }
            std::thread::sleep(left().min(RETRY));
        }
        Ok(())
    };
    run("mxlFabricsInitiatorMakeProgress", || {
        with_ready(initiator, progress)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsInitiatorMakeProgressNonBlocking(initiator: Handle) -> c_int {
    mxlFabricsInitiatorMakeProgressBlocking(initiator, 0)
}
