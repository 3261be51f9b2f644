//! Test signals that are functions of the index alone, so that any host can check any part.

use std::ops::Range;

use xlio_mxl::{Flow, Format, Ring};

/// 75% bars in BT.709, as 10-bit Y, Cb and Cr: white, yellow, cyan, green, magenta, red, blue, black.
const BARS: [[u32; 3]; 8] = [
    [721, 512, 512],
    [674, 176, 543],
    [581, 589, 176],
    [534, 253, 207],
    [251, 771, 817],
    [204, 435, 848],
    [111, 848, 481],
    [64, 512, 512],
];
/// Six pixels of v210.
const GROUP: usize = 16;

fn pack(values: &[u32], into: &mut [u8]) {
    for (three, word) in values.chunks(3).zip(into.as_chunks_mut().0) {
        *word = three
            .iter()
            .rev()
            .fold(0, |word, value| word << 10 | value)
            .to_le_bytes();
    }
}

fn v210(width: usize, size: usize, colour: impl Fn(usize) -> [u32; 3]) -> Vec<u8> {
    let pair = |x| {
        [
            colour(x)[1],
            colour(x)[0],
            colour(x)[2],
            colour((x + 1).min(width - 1))[0],
        ]
    };
    let mut line = vec![0; size];
    pack(
        &(0..width).step_by(2).flat_map(pair).collect::<Vec<_>>(),
        &mut line,
    );
    line
}

/// Colour bars over a grey ramp, with a moving block between them. The first six pixels of each
/// line are noise from the index and the line, so that no stale or misplaced line passes.
pub struct Pattern {
    bars: Vec<u8>,
    black: Vec<u8>,
    white: Vec<u8>,
    ramp: Vec<u8>,
    alpha: Vec<u8>,
    groups: usize,
    lines: usize,
}

impl Pattern {
    /// `None` unless the flow is video.
    fn new(flow: &Flow) -> Option<Self> {
        let (
            Format::Video { width, .. },
            Ring::Grains {
                slices,
                slice_sizes: [size, alpha_size],
                ..
            },
        ) = (flow.definition().format(), flow.layout().ring)
        else {
            return None;
        };
        let width = width as usize;
        let level = |x: usize| (64 + x * 876 / (width - 1)) as u32;
        let mut alpha = vec![0; alpha_size];
        pack(
            &(0..width)
                .map(|x| 940 - (level(x) - 64) / 2)
                .collect::<Vec<_>>(),
            &mut alpha,
        );
        Some(Self {
            bars: v210(width, size, |x| BARS[x * 8 / width]),
            black: v210(width, size, |_| BARS[7]),
            white: v210(width, size, |_| [940, 512, 512]),
            ramp: v210(width, size, |x| [level(x), 512, 512]),
            alpha,
            groups: width / 6,
            lines: slices.into(),
        })
    }

    fn draw(&self, index: u64, y: usize, line: &mut [u8], alpha: &mut [u8]) {
        let band = y * 6 / self.lines;
        line.copy_from_slice(
            [
                &self.bars,
                &self.bars,
                &self.bars,
                &self.bars,
                &self.black,
                &self.ramp,
            ][band],
        );
        if band == 4 {
            let len = self.groups / 10;
            let start = (index % (self.groups - len + 1) as u64) as usize * GROUP;
            line[start..][..len * GROUP].copy_from_slice(&self.white[start..][..len * GROUP]);
        }
        let noise = (index ^ (y as u64) << 48).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let [a, b, c, d, e, f] =
            [2, 3, 4, 5, 6, 7].map(|byte| 64 + u32::from(noise.to_le_bytes()[byte]) * 3);
        let values = [512, a, 512, b, 512, c, 512, d, 512, e, 512, f];
        pack(&values[..if self.groups == 0 { 4 } else { 12 }], line);
        alpha.copy_from_slice(&self.alpha);
        pack(&[f; 3][..if self.groups == 0 { 2 } else { 3 }], alpha);
    }
}

/// One RFC 8331 ancillary packet for line 9, of a user's type, that holds the index.
fn ancillary(index: u64) -> Vec<u8> {
    let with_check_bit = |nine: u32| nine | (!nine >> 8 & 1) << 9;
    let word = |byte: u8| with_check_bit(u32::from(byte) | (byte.count_ones() & 1) << 8);
    let mut words: Vec<u32> = [0x50, 0x01, 8]
        .into_iter()
        .chain(index.to_be_bytes())
        .map(word)
        .collect();
    words.push(with_check_bit(words.iter().sum::<u32>() & 0x1ff));
    // Twelve words, and eight bits of padding.
    let bits = words
        .iter()
        .fold(0u128, |bits, &word| bits << 10 | u128::from(word))
        << 8;
    let mut payload = [
        &20u16.to_be_bytes()[..],
        &[1, 0, 0, 0],
        &(9u32 << 20).to_be_bytes(),
        &bits.to_be_bytes(),
    ]
    .concat();
    payload.resize(4096, 0);
    payload
}

/// The grains of a video or data flow.
pub struct Grains(Option<Pattern>);

impl Grains {
    pub fn new(flow: &Flow) -> Self {
        Self(Pattern::new(flow))
    }

    /// Fills some slices of a payload.
    pub fn fill(&self, index: u64, slices: Range<usize>, payload: &mut [u8]) {
        let Some(pattern) = &self.0 else {
            return payload[slices.clone()].copy_from_slice(&ancillary(index)[slices]);
        };
        let (size, alpha_size) = (pattern.bars.len(), pattern.alpha.len());
        let (fill, alpha) = payload.split_at_mut(size * pattern.lines);
        for y in slices {
            pattern.draw(
                index,
                y,
                &mut fill[y * size..][..size],
                &mut alpha[y * alpha_size..][..alpha_size],
            );
        }
    }
}

/// The `count` samples before `head`, channel after channel: 997 Hz at -18 dBFS, and 101 Hz more
/// for each further channel. They are rounded to 16 bits, so that every libm agrees.
pub fn tone(flow: &Flow, head: u64, count: u64) -> Vec<u8> {
    let Format::Audio {
        channels,
        word_size,
        ..
    } = flow.definition().format()
    else {
        return Vec::new();
    };
    let rate = flow.definition().rate();
    let (period, mut bytes) = (u128::from(rate.numerator()), Vec::new());
    for channel in 0..channels {
        let step = u128::from(997 + 101 * (channel % 128)) * u128::from(rate.denominator());
        for index in head - count..head {
            let phase = (u128::from(index) * step % period) as f64 / period as f64;
            // Half a step off, so that no sample is zero and a gap can be told from the tone.
            let value = (((phase * std::f64::consts::TAU).sin() * 4096.0).round() + 0.5) / 32768.0;
            match word_size {
                4 => bytes.extend((value as f32).to_le_bytes()),
                _ => bytes.extend(value.to_le_bytes()),
            }
        }
    }
    bytes
}
