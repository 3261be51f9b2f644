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
const LEFT: f64 = 190.0;
const WIDTH: f64 = 400.0;
const ROW: usize = 24;

pub fn workloads() -> Vec<String> {
    BARS.map(|(workload, ..)| workload.to_owned()).to_vec()
}

/// The scale is logarithmic, and starts at the kernel.
pub fn draw(results: &Value) -> Result<String> {
    let gain = |workload: &str, variant: &str| {
        let variants = results["workloads"][workload]["variants"].as_array()?;
        variants.iter().find(|it| it["variant"] == variant)?["vs_kernel"].as_f64()
    };
    let gains = BARS.iter().map(|(workload, variant, _)| {
        gain(workload, variant).with_context(|| format!("the chart needs {workload} on {variant}"))
    });
    let gains = gains.collect::<Result<Vec<_>>>()?;
    let scale = WIDTH / gains.iter().copied().fold(2.0, f64::max).log2();
    let height = ROW * (BARS.len() + 2);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"660\" height=\"{height}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n\
         <text x=\"10\" y=\"20\" font-weight=\"bold\">Times better than the blocking kernel (logarithmic; veth and loopback in a virtual machine)</text>\n"
    );
    for (row, ((_, variant, label), gain)) in BARS.iter().zip(gains).enumerate() {
        let (y, len) = (ROW * (row + 1) + 12, (gain.log2() * scale).max(0.0));
        let colour = if *variant == "local" {
            "#2a9d8f"
        } else {
            "#33658a"
        };
        writeln!(
            svg,
            "<text x=\"{}\" y=\"{text}\" text-anchor=\"end\">{label}</text>\
             <rect x=\"{LEFT}\" y=\"{y}\" width=\"{len:.0}\" height=\"18\" fill=\"{colour}\"/>\
             <text x=\"{:.0}\" y=\"{text}\">{gain:.1}×</text>",
            LEFT - 8.0,
            LEFT + len + 6.0,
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
            let gain = [0.5, 4.0, 16.0][index % 3];
            results["workloads"][workload] =
                json!({ "variants": [{ "variant": variant, "vs_kernel": gain }] });
        }
        let svg = draw(&results).unwrap();
        for expected in [
            "width=\"0\"",
            "width=\"200\"",
            "width=\"400\"",
            ">0.5×<",
            ">16.0×<",
        ] {
            assert_eq!(svg.matches(expected).count(), 3, "{expected}");
        }
    }
}
