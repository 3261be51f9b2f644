//! A grain as a PNG file.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use xlio_mxl::{Error, Format, Interlace, Reader, Ring};

use crate::common::{is_stopped, say};
use crate::signal::TICK;

/// The 10-bit value with this number in a line, less black.
fn value(line: &[u8], number: usize) -> f32 {
    let word = u32::from_le_bytes(line.as_chunks().0[number / 3]);
    (word >> (number % 3 * 10) & 0x3ff) as f32 - 64.0
}

/// From narrow-range BT.709.
fn pixel(line: &[u8], alpha: &[u8], x: usize) -> [u8; 4] {
    let chroma = |offset| (value(line, x / 2 * 4 + offset) - 448.0) / 896.0;
    let (y, cb, cr) = (value(line, 2 * x + 1) / 876.0, chroma(0), chroma(2));
    let opacity = if alpha.is_empty() {
        1.0
    } else {
        value(alpha, x) / 876.0
    };
    [
        y + 1.5748 * cr,
        y - 0.1873 * cb - 0.4681 * cr,
        y + 1.8556 * cb,
        opacity,
    ]
    .map(|level| (level * 255.0).round() as u8)
}

fn newest(reader: &Reader, slices: u16, payload: &mut [u8], timeout: Duration) -> Result<u64> {
    let start = Instant::now();
    loop {
        let head = reader.head()?;
        for index in [head, head.saturating_sub(1)]
            .into_iter()
            .filter(|&index| index != 0)
        {
            match reader
                .grain(index, slices, Duration::ZERO)
                .and_then(|grain| {
                    if grain.is_invalid {
                        Err(Error::TooLate)
                    } else {
                        grain.read(0, payload)
                    }
                }) {
                Ok(()) => return Ok(index),
                Err(Error::TooEarly | Error::TooLate) => {}
                Err(error) => bail!(error),
            }
        }
        ensure!(
            start.elapsed() < timeout && !is_stopped(),
            "the flow has no whole, valid grain"
        );
        let _ = reader.next_head(head, TICK);
    }
}

pub fn save(reader: &Reader, path: &Path, timeout: Duration) -> Result<()> {
    let (format, ring) = (reader.definition().format(), reader.layout().ring);
    let (
        Format::Video {
            width,
            height,
            interlace,
            ..
        },
        Ring::Grains {
            slices,
            slice_sizes: [size, alpha_size],
            ..
        },
    ) = (format, ring)
    else {
        bail!("only video can be saved as a picture, and this is {format}");
    };
    let mut payload = vec![0; ring.unit_size()];
    let index = newest(reader, slices, &mut payload, timeout)?;
    let (fill, alpha) = payload.split_at(size * usize::from(slices));
    let mut pixels = Vec::new();
    // A field's lines are doubled.
    for y in (0..height as usize).map(|y| {
        if interlace == Interlace::Progressive {
            y
        } else {
            y / 2
        }
    }) {
        pixels.extend(
            (0..width as usize)
                .flat_map(|x| pixel(&fill[y * size..], &alpha[y * alpha_size..][..alpha_size], x)),
        );
    }
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(png::ColorType::Rgba);
    encoder.write_header()?.write_image_data(&pixels)?;
    std::fs::write(path, file).with_context(|| format!("cannot write {}", path.display()))?;
    say!("Saved grain {index} as {}", path.display());
    Ok(())
}
