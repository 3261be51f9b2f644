//! Flow definitions (NMOS IS-04 flows) and writer options.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::error::{Result, invalid, require};
use crate::text;
use crate::time::Rate;

const GROUP_HINT: &str = "urn:x-nmos:tag:grouphint/v1.0";
const MAX_CHANNELS: u32 = 4096;

/// How a picture is scanned. A grain of an interlaced flow is one field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interlace {
    /// Whole frames.
    #[default]
    #[serde(rename = "progressive")]
    Progressive,
    /// Fields, the top one first.
    #[serde(rename = "interlaced_tff")]
    TopFieldFirst,
    /// Fields, the bottom one first.
    #[serde(rename = "interlaced_bff")]
    BottomFieldFirst,
}

/// What a flow carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Format {
    /// v210, or with `alpha` v210a.
    #[non_exhaustive]
    Video {
        /// Pixels in a line.
        width: u32,
        /// Lines in a frame.
        height: u32,
        /// The scan.
        interlace: Interlace,
        /// Whether a plane of alpha values follows the picture.
        alpha: bool,
    },
    /// Planar floating-point samples.
    #[non_exhaustive]
    Audio {
        /// The number of channels.
        channels: u32,
        /// Bytes in a sample: 4 or 8.
        word_size: u32,
    },
    /// SMPTE ST 291 ancillary data, as in RFC 8331.
    Data,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Video {
                width,
                height,
                interlace,
                alpha,
            } => {
                let scan = match interlace {
                    Interlace::Progressive => "p",
                    Interlace::TopFieldFirst => "i tff",
                    Interlace::BottomFieldFirst => "i bff",
                };
                write!(
                    f,
                    "v210{} {width}x{height}{scan}",
                    if alpha { "a" } else { "" }
                )
            }
            Self::Audio {
                channels,
                word_size,
            } => write!(f, "float{} x{channels}", word_size.saturating_mul(8)),
            Self::Data => f.write_str("smpte291"),
        }
    }
}

#[derive(Deserialize)]
struct Fields {
    id: String,
    label: String,
    format: String,
    tags: HashMap<String, Value>,
    media_type: Option<String>,
    grain_rate: Option<Rate>,
    sample_rate: Option<Rate>,
    #[serde(default, deserialize_with = "text::whole")]
    frame_width: Option<u32>,
    #[serde(default, deserialize_with = "text::whole")]
    frame_height: Option<u32>,
    interlace_mode: Option<Interlace>,
    #[serde(default, deserialize_with = "text::whole")]
    bit_depth: Option<u32>,
    #[serde(default, deserialize_with = "text::whole")]
    channel_count: Option<u32>,
}

fn needed<T>(value: Option<T>, key: &str) -> Result<T> {
    value.ok_or_else(|| invalid(format!("the flow definition lacks {key:?}")))
}

impl Fields {
    fn check_group_hints(&self) -> Result<()> {
        let hints = self
            .tags
            .get(GROUP_HINT)
            .and_then(Value::as_array)
            .filter(|hints| !hints.is_empty());
        for hint in hints.ok_or_else(|| {
            invalid(format!(
                "\"tags\" needs {GROUP_HINT:?} with a list such as [\"camera:Video\"]"
            ))
        })? {
            let parts: Vec<_> = hint.as_str().unwrap_or_default().split(':').collect();
            let is_valid =
                matches!(parts[..], [_, _] | [_, _, "device" | "node"]) && !parts.contains(&"");
            require!(
                is_valid,
                "the group hint {hint} is not GROUP:ROLE, GROUP:ROLE:device or GROUP:ROLE:node"
            );
        }
        Ok(())
    }

    fn video(&self) -> Result<(Format, Rate)> {
        let media_type = needed(self.media_type.as_deref(), "media_type")?;
        require!(
            matches!(media_type, "video/v210" | "video/v210a"),
            "media_type {media_type:?} is not video/v210 or video/v210a"
        );
        let (width, height) = (
            needed(self.frame_width, "frame_width")?,
            needed(self.frame_height, "frame_height")?,
        );
        require!(
            (2..=7680).contains(&width),
            "frame_width {width} is not from 2 to 7680"
        );
        require!(
            (1..=4320).contains(&height),
            "frame_height {height} is not from 1 to 4320"
        );
        let (mut rate, interlace) = (
            needed(self.grain_rate, "grain_rate")?,
            self.interlace_mode.unwrap_or_default(),
        );
        if interlace != Interlace::Progressive {
            let fraction = (rate.numerator(), rate.denominator());
            require!(
                matches!(fraction, (25, 1) | (30000, 1001)),
                "an interlaced flow's grain_rate is 25/1 or 30000/1001, not {rate}"
            );
            require!(
                height % 2 == 0,
                "an interlaced flow's frame_height is even, not {height}"
            );
            rate = needed(Rate::new(2 * fraction.0, fraction.1), "grain_rate")?;
        }
        Ok((
            Format::Video {
                width,
                height,
                interlace,
                alpha: media_type.ends_with('a'),
            },
            rate,
        ))
    }

    fn audio(&self) -> Result<(Format, Rate)> {
        let (bits, channels) = (
            needed(self.bit_depth, "bit_depth")?,
            self.channel_count.unwrap_or(1),
        );
        require!(matches!(bits, 32 | 64), "bit_depth {bits} is not 32 or 64");
        require!(
            (1..=MAX_CHANNELS).contains(&channels),
            "channel_count {channels} is not from 1 to {MAX_CHANNELS}"
        );
        Ok((
            Format::Audio {
                channels,
                word_size: bits / 8,
            },
            needed(self.sample_rate, "sample_rate")?,
        ))
    }

    fn data(&self) -> Result<(Format, Rate)> {
        let media_type = needed(self.media_type.as_deref(), "media_type")?;
        require!(
            media_type == "video/smpte291",
            "media_type {media_type:?} is not video/smpte291"
        );
        Ok((Format::Data, needed(self.grain_rate, "grain_rate")?))
    }
}

/// A flow definition that has been checked.
#[derive(Clone, Debug)]
pub struct Definition {
    id: Uuid,
    label: String,
    format: Format,
    rate: Rate,
    text: String,
}

impl Definition {
    /// Reads one from a file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        text::load(path.as_ref(), Self::parse)
    }

    /// Reads one from JSON.
    pub fn parse(json: &str) -> Result<Self> {
        let fields: Fields = text::json("flow definition", json)?;
        // Upstream reads this text too, and knows only the forms with and without hyphens.
        let id = Uuid::try_parse(&fields.id)
            .ok()
            .filter(|_| !fields.id.starts_with("urn:"));
        let id = id.ok_or_else(|| invalid(format!("the id {:?} is not a UUID", fields.id)))?;
        require!(!fields.label.is_empty(), "the label is empty");
        fields.check_group_hints()?;
        let (format, rate) = match fields.format.strip_prefix("urn:x-nmos:format:") {
            Some("video") => fields.video(),
            Some("audio") => fields.audio(),
            Some("data") => fields.data(),
            _ => Err(invalid(format!(
                "format {:?} is not urn:x-nmos:format:video, :audio or :data",
                fields.format
            ))),
        }?;
        Ok(Self {
            id,
            label: fields.label,
            format,
            rate,
            text: text::without_mark(json).into(),
        })
    }

    /// The flow's id.
    pub fn id(&self) -> Uuid {
        self.id
    }

    /// Its label.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// What it carries.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The rate of its grains, which for interlaced video are fields, or of its samples.
    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// The JSON as it was given, without a byte-order mark.
    pub fn json(&self) -> &str {
        &self.text
    }
}

/// How many slices or samples a writer means to commit, and to signal, at a time.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct WriterOptions {
    /// `maxCommitBatchSizeHint`; by default a whole grain, or 10 ms of samples.
    #[serde(
        rename = "maxCommitBatchSizeHint",
        default,
        deserialize_with = "text::whole"
    )]
    pub commit_batch: Option<u32>,
    /// `maxSyncBatchSizeHint`, a multiple of that, with the same default.
    #[serde(
        rename = "maxSyncBatchSizeHint",
        default,
        deserialize_with = "text::whole"
    )]
    pub sync_batch: Option<u32>,
}

impl WriterOptions {
    /// Reads them from a JSON file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        text::load(path.as_ref(), |json| {
            text::json("set of flow options", json)
        })
    }
}
