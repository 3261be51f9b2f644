//! The receiving side.

use std::ffi::{c_char, c_int};
use std::time::{Duration, Instant};

use serde_json::{Map, Value};
use xlio_mxl::fabrics::{self, Arrival};

use crate::handles::{self, Handle};
use crate::interfaces::EndpointConfig;
use crate::status::{Result, Status, run};
use crate::{create, input, libmxl, output, text, with_ready};

const MAX_CQ_DEPTH: usize = 1 << 16;

struct Target {
    target: fabrics::Target,
    /// The last that was logged. A caller that is refused tries again five times a second.
    refusal: String,
}

/// 0 where the options do not say.
fn cq_depth(options: Option<&str>) -> Result<usize> {
    let Some(json) = options.filter(|json| !json.is_empty()) else {
        return Ok(0);
    };
    let options: Map<String, Value> = serde_json::from_str(json).map_err(|error| {
        Status::InvalidArg.because(format!("the options are not a JSON object: {error}"))
    })?;
    match options.get("cqDepth").map(Value::as_f64) {
        None => Ok(0),
        Some(Some(depth)) if depth >= 1.0 => Ok((depth as usize).min(MAX_CQ_DEPTH)),
        Some(_) => Err(Status::InvalidArg.because("cqDepth is not a number from 1 up")),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsCreateTarget(instance: Handle, out: *mut Handle) -> c_int {
    // SAFETY: the caller's promise.
    run("mxlFabricsCreateTarget", || unsafe {
        create::<Target>(instance, out)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsDestroyTarget(instance: Handle, target: Handle) -> c_int {
    run("mxlFabricsDestroyTarget", || {
        handles::remove::<Option<Target>>(Some(instance), target)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsTargetSetup(
    target: Handle,
    wanted: *const EndpointConfig,
    options: *const c_char,
    out: *mut Handle,
) -> c_int {
    let set_up = |slot: &mut Option<Target>| {
        // SAFETY: the caller's promise.
        let (wanted, out, depth) =
            unsafe { (input(wanted)?, output(out)?, cq_depth(text(options)?)?) };
        // The old one may hold the port.
        *slot = None;
        // SAFETY: as above.
        let (mut config, (domain, flow)) = unsafe {
            (
                wanted.interface.choose()?,
                libmxl::flow_of_writer(wanted.flow)?,
            )
        };
        config.cq_depth = depth;
        let target = fabrics::Target::without_commits(&domain, flow, &config)?;
        out.write(handles::insert(None, target.info().clone()));
        let refusal = String::new();
        *slot = Some(Target { target, refusal });
        Ok(())
    };
    run("mxlFabricsTargetSetup", || handles::with(target, set_up))
}

/// The next grain or samples.
fn read(target: Handle, timeout_ms: u16) -> Result<Arrival> {
    let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
    with_ready(target, |Target { target, refusal }| {
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match target.progress(left)? {
                Some(media @ (Arrival::Grain { .. } | Arrival::Samples { .. })) => {
                    return Ok(media);
                }
                Some(Arrival::Refused(reason)) if reason != *refusal => {
                    tracing::warn!("refused an initiator: {reason}");
                    *refusal = reason;
                }
                Some(Arrival::Refused(_)) => {}
                Some(event) => tracing::info!("{event:?}"),
                None if Instant::now() < deadline => return Err(Status::Interrupted.into()),
                None => return Err(Status::NotReady.into()),
            }
            if left.is_zero() {
                return Err(Status::NotReady.into());
            }
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsTargetReadGrain(
    target: Handle,
    timeout_ms: u16,
    out: *mut u64,
) -> c_int {
    run("mxlFabricsTargetReadGrain", || {
        // SAFETY: the caller's promise.
        let out = unsafe { output(out) }?;
        let Arrival::Grain { index, .. } = read(target, timeout_ms)? else {
            return Err(Status::InvalidState.because("the flow has samples, not grains"));
        };
        out.write(index);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsTargetReadGrainNonBlocking(
    target: Handle,
    out: *mut u64,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { mxlFabricsTargetReadGrain(target, 0, out) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsTargetReadSamples(
    target: Handle,
    timeout_ms: u16,
    out_head: *mut u64,
    out_count: *mut usize,
) -> c_int {
    run("mxlFabricsTargetReadSamples", || {
        // SAFETY: the caller's promise.
        let (out_head, out_count) = unsafe { (output(out_head)?, output(out_count)?) };
        let Arrival::Samples { head, count, .. } = read(target, timeout_ms)? else {
            return Err(Status::InvalidState.because("the flow has grains, not samples"));
        };
        out_head.write(head);
        out_count.write(count as usize);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsTargetReadSamplesNonBlocking(
    target: Handle,
    out_head: *mut u64,
    out_count: *mut usize,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { mxlFabricsTargetReadSamples(target, 0, out_head, out_count) }
}
