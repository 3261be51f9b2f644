//! Writing the test signals in real time, and checking them.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use xlio_mxl::{Error, Reader, Ring, Writer, time};

use crate::common::{is_stopped, say};
use crate::pattern::{Grains, tone};

pub const TICK: Duration = Duration::from_millis(200);
/// A generator that is this far behind the clock skips ahead.
const MAX_DELAY: u64 = 1_000_000_000;

fn sleep_until(time: u64) {
    while !is_stopped()
        && let Some(left) = time.checked_sub(time::now())
    {
        std::thread::sleep(Duration::from_nanos(left).min(TICK));
    }
}

pub fn generate(mut writer: Writer, count: u64) -> Result<()> {
    let (definition, layout, grains) = (
        writer.definition().clone(),
        writer.layout(),
        Grains::new(&writer),
    );
    let rate = definition.rate();
    say!(
        "Writing {}: {} at {rate}",
        definition.id(),
        definition.format()
    );
    let mut index = 0;
    for _ in (0..count).take_while(|_| !is_stopped()) {
        if time::now().abs_diff(rate.time_of(index)) > MAX_DELAY {
            index = rate.index_at(time::now());
        }
        match layout.ring {
            Ring::Samples { length, .. } => {
                let batch = u64::from(layout.commit_batch).min(length as u64 / 2);
                index += batch;
                sleep_until(rate.time_of(index));
                let samples = tone(&writer, index, batch);
                writer.write_samples(index, &samples)?;
            }
            Ring::Grains { slices, .. } => {
                index += 1;
                let (start, end, slices) = (
                    rate.time_of(index),
                    rate.time_of(index + 1),
                    usize::from(slices),
                );
                sleep_until(start);
                let mut grain = writer.open_grain(index)?;
                for first in (0..slices).step_by(layout.commit_batch as usize) {
                    let last = slices.min(first + layout.commit_batch as usize);
                    sleep_until(start + (end - start) / slices as u64 * first as u64);
                    // SAFETY: the signal fills every grain, so its flow is one that has no other writer.
                    grains.fill(index, first..last, unsafe { grain.payload() });
                    grain.commit(last as u16)?;
                }
            }
        }
    }
    Ok(())
}

/// Whether the grain, or the batch before `index`, is all there. Wrong bytes are an error.
fn check(
    reader: &Reader,
    grains: &Grains,
    index: u64,
    found: &mut [u8],
    expected: &mut [u8],
) -> xlio_mxl::Result<bool> {
    let wrong = |offset| {
        Err(Error::Invalid(format!(
            "index {index} differs from the test signal at byte {offset}"
        )))
    };
    match reader.layout().ring {
        Ring::Grains { slices, .. } => {
            let grain = reader.grain(index, u16::MAX, TICK)?;
            if grain.is_invalid {
                return Ok(false);
            }
            grain.read(0, found)?;
            grains.fill(index, 0..slices.into(), expected);
            match found == expected {
                true => Ok(true),
                false => wrong(
                    found
                        .iter()
                        .zip(expected)
                        .take_while(|(found, expected)| found == expected)
                        .count(),
                ),
            }
        }
        ring @ Ring::Samples { word_size, .. } => {
            reader.samples(index, found, TICK)?;
            let expected = tone(reader, index, (found.len() / ring.unit_size()) as u64);
            let is_wrong = |(found, expected): (&[u8], &[u8])| {
                found != expected && found.iter().any(|&byte| byte != 0)
            };
            let position = found
                .chunks(word_size)
                .zip(expected.chunks(word_size))
                .position(is_wrong);
            position.map_or(Ok(*found == expected), |word| wrong(word * word_size))
        }
    }
}

pub fn verify(reader: &Reader, count: u64, allow_loss: bool, timeout: Duration) -> Result<()> {
    let (ring, grains) = (reader.layout().ring, Grains::new(reader));
    let (step, noun) = match ring {
        Ring::Grains { .. } => (1, "grains"),
        Ring::Samples { length, .. } => (
            u64::from(reader.layout().sync_batch)
                .min(length as u64 / 8)
                .max(1),
            "batches",
        ),
    };
    let (mut found, mut expected) = (
        vec![0; step as usize * ring.unit_size()],
        vec![0; ring.unit_size()],
    );
    let (mut good, mut lost, mut index, mut since) = (0, 0u64, None, Instant::now());
    // Only what is written from now on counts, so a flow that stands still does not pass.
    let old = reader.head()?;
    while good < count {
        ensure!(!is_stopped(), "stopped after {good} {noun}");
        ensure!(
            since.elapsed() < timeout,
            "nothing valid came for {timeout:?}, after {good} {noun}"
        );
        let result = match index {
            None => reader
                .next_head(old, TICK)
                .map(|head| index = Some(head.saturating_add(step))),
            Some(at) => check(reader, &grains, at, &mut found, &mut expected).map(|is_whole| {
                (good, lost) = (good + u64::from(is_whole), lost + u64::from(!is_whole));
                since = if is_whole { Instant::now() } else { since };
                index = Some(at.saturating_add(step));
            }),
        };
        match (result, index) {
            (Ok(()) | Err(Error::TooEarly), _) => {}
            (Err(Error::TooLate), Some(at)) => {
                let head = reader.head()?.max(at.saturating_add(step));
                lost += (head - at) / step;
                index = Some(head);
            }
            (Err(error), _) => bail!(error),
        }
    }
    say!("{good} {noun} are bit-exact; {lost} lost");
    ensure!(
        allow_loss || lost == 0,
        "{lost} {noun} were invalid, or gone before they were read"
    );
    Ok(())
}
