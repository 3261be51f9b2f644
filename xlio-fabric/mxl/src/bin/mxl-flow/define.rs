//! Flow definitions from the command line.

use anyhow::{Context, Result};
use serde_json::json;
use xlio_mxl::{Definition, Uuid};

use crate::common::say;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    kind: Kind,
    /// The flow's id [default: a random one]
    #[arg(long, global = true)]
    id: Option<Uuid>,
    /// Its label
    #[arg(long, global = true, default_value = "Test signal")]
    label: String,
    /// Frames or samples a second, as N or N/D [default: 30000/1001, or 48000 for audio]
    #[arg(long, global = true)]
    rate: Option<String>,
}

#[derive(clap::Subcommand)]
enum Kind {
    /// v210 video
    Video {
        /// WIDTHxHEIGHT
        #[arg(long, default_value = "1920x1080")]
        size: String,
        /// With an alpha plane (v210a)
        #[arg(long)]
        alpha: bool,
        /// Fields, the top one first
        #[arg(long)]
        interlaced: bool,
    },
    /// 32-bit floating-point audio
    Audio {
        /// The number of channels
        #[arg(long, default_value_t = 2)]
        channels: u32,
    },
    /// SMPTE ST 291 ancillary data
    Data,
}

fn pair(text: &str, separator: char) -> Option<(u32, u32)> {
    let (first, second) = text.split_once(separator)?;
    first.parse().ok().zip(second.parse().ok())
}

fn random_id() -> Result<Uuid> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(uuid::Builder::from_random_bytes(bytes).into_uuid())
}

pub fn print(options: &Options) -> Result<()> {
    let is_audio = matches!(options.kind, Kind::Audio { .. });
    let text = options
        .rate
        .as_deref()
        .unwrap_or(if is_audio { "48000" } else { "30000/1001" });
    let rate = pair(text, '/').or(text.parse().ok().zip(Some(1)));
    let (numerator, denominator) =
        rate.with_context(|| format!("the rate {text:?} is not like 50 or 60000/1001"))?;
    let (format, role, mut flow) = match &options.kind {
        Kind::Video {
            size,
            alpha,
            interlaced,
        } => {
            let (width, height) = pair(size, 'x')
                .with_context(|| format!("the size {size:?} is not like 1920x1080"))?;
            let flow = json!({
                "media_type": if *alpha { "video/v210a" } else { "video/v210" },
                "frame_width": width,
                "frame_height": height,
                "interlace_mode": if *interlaced { "interlaced_tff" } else { "progressive" },
                "colorspace": "BT709",
            });
            ("video", "Video", flow)
        }
        Kind::Audio { channels } => (
            "audio",
            "Audio",
            json!({ "media_type": "audio/float32", "channel_count": channels, "bit_depth": 32 }),
        ),
        Kind::Data => ("data", "Data", json!({ "media_type": "video/smpte291" })),
    };
    flow["id"] = options.id.map_or_else(random_id, Ok)?.to_string().into();
    flow["label"] = options.label.as_str().into();
    flow["format"] = format!("urn:x-nmos:format:{format}").into();
    flow["tags"] = json!({ "urn:x-nmos:tag:grouphint/v1.0": [format!("Test signal:{role}")] });
    flow[if is_audio {
        "sample_rate"
    } else {
        "grain_rate"
    }] = json!({ "numerator": numerator, "denominator": denominator });
    say!("{}", Definition::parse(&format!("{flow:#}"))?.json());
    Ok(())
}
