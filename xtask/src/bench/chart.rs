//! The README's chart: how many times better than the kernel, as SVG.

use std::fmt::Write;

use anyhow::{Context, Result};
use serde_json::Value;

/// Each bar's workload, variant and label.
const BARS: [(&str, &str, &str); 9] = [
    ("tcp-rtt", "packet", "TCP round trip"),
    ("tcp-rate", "packet", "TCP messages"),
    ("redis", "packet", "Redis GET"),
    ("nginx", "packet", "nginx"),
    ("iperf3", "packet", "iperf3"),
    ("local-rtt", "local", "Same host: TCP round trip"),
    ("local-rate", "local", "Same host: TCP messages"),
    ("local-redis", "local", "Same host: Redis GET"),
    ("local-iperf3", "local", "Same host: iperf3"),
];
const LABELS: f64 = 190.0;
const WIDTH: f64 = 400.0;
const ROW: usize = 24;

pub fn workloads() -> Vec<String> {
    BARS.map(|(workload, ..)| workload.to_owned()).to_vec()
}

/// The scale is logarithmic, from the kernel's TCP at its best: blocking or spinning. A loss points left.
pub fn draw(results: &Value) -> Result<String> {
    let gain = |workload: &str, variant: &str| {
        let variants = results["workloads"][workload]["variants"].as_array()?;
        let ours = variants.iter().find(|it| it["variant"] == variant)?;
        let spinning = ours["vs_spinning"].as_f64().unwrap_or(f64::INFINITY);
        Some(ours["vs_kernel"].as_f64()?.min(spinning))
    };
    let gains = BARS.iter().map(|(workload, variant, _)| {
        gain(workload, variant).with_context(|| format!("the chart needs {workload} on {variant}"))
    });
    let gains = gains.collect::<Result<Vec<_>>>()?;
    let least = gains.iter().copied().fold(1.0, f64::min);
    let scale = WIDTH / (gains.iter().copied().fold(2.0, f64::max) / least).log2();
    let axis = LABELS - least.log2() * scale;
    let height = ROW * (BARS.len() + 2);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"660\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n\
         <text x=\"10\" y=\"20\" font-weight=\"bold\">Times better than the kernel's TCP at its best (logarithmic; in a virtual machine)</text>\n"
    );
    for (row, ((_, variant, label), gain)) in BARS.iter().zip(gains).enumerate() {
        let (y, len) = (ROW * (row + 1) + 12, gain.log2() * scale);
        let colour = if *variant == "local" {
            "#2a9d8f"
        } else {
            "#33658a"
        };
        writeln!(
            svg,
            "<text x=\"{}\" y=\"{text}\" text-anchor=\"end\">{label}</text>\
             <rect x=\"{:.0}\" y=\"{y}\" width=\"{:.0}\" height=\"18\" fill=\"{colour}\"/>\
             <text x=\"{:.0}\" y=\"{text}\">{gain:.1}×</text>",
            LABELS - 8.0,
            axis + len.min(0.0),
            len.abs(),
            axis + len.max(0.0) + 6.0,
            text = y + 14,
        )?;
    }
    Ok(svg + "</svg>\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn bars_show_the_measured_gains_and_none_is_made_up() {
        let mut results = json!({});
        for (index, (workload, variant, _)) in BARS.iter().enumerate() {
            assert!(draw(&results).is_err());
            let (blocking, spinning) =
                [(0.5, None), (4.0, Some(9.0)), (50.0, Some(16.0))][index % 3];
            let ours =
                json!({ "variant": variant, "vs_kernel": blocking, "vs_spinning": spinning });
            results["workloads"][workload] = json!({ "variants": [ours] });
        }
        let svg = draw(&results).unwrap();
        for expected in [
            "<rect x=\"190\"",
            "width=\"80\"",
            "width=\"160\"",
            "width=\"320\"",
            ">0.5×<",
            ">16.0×<",
        ] {
            assert_eq!(svg.matches(expected).count(), 3, "{expected}");
        }
    }
}
