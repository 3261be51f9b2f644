//! Medians, spreads and ratios, as a table and as JSON.

use serde_json::{Value, json};
use xlio_tests::Path;

use super::workloads::{Kind, Workload};
use super::{Series, Variant};
use crate::table;

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let (below, above) = (
        values.get(values.len().checked_sub(1)? / 2)?,
        values[values.len() / 2],
    );
    Some(below.midpoint(above))
}

/// The least and the most.
pub fn spread(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    let pairs = values.map(|value| (value, value));
    pairs.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

impl Series {
    fn values(&self) -> impl Iterator<Item = f64> {
        self.samples.iter().map(|sample| sample.figures.value)
    }

    fn spread(&self) -> Option<(f64, f64)> {
        spread(self.values())
    }

    fn tail(&self, index: usize) -> Option<f64> {
        median(
            self.samples
                .iter()
                .filter_map(|sample| Some(sample.figures.tail?[index])),
        )
    }

    /// How many times better than `baseline` this is. Above 1 is better, whatever the unit.
    /// For an overhead it is how much more this costs.
    fn gain(&self, workload: &Workload, all: &[Series], baseline: Variant) -> Option<f64> {
        let baseline = median(
            all.iter()
                .find(|series| series.variant == baseline)?
                .values(),
        )?;
        let value = median(self.values())?;
        Some(match workload.kind {
            Kind::Latency => baseline / value,
            Kind::Rate => value / baseline,
            Kind::Overhead => value - baseline,
        })
    }

    /// What the kernel sent on the preloaded hosts, of the frames that left them.
    fn evidence(&self) -> Option<String> {
        let hosts = self
            .samples
            .iter()
            .flat_map(|sample| self.variant.paths().into_iter().zip(sample.sent));
        let preloaded = hosts
            .filter(|(path, _)| *path != Path::Kernel)
            .map(|(_, sent)| (sent.by_kernel(), sent.frames));
        let (by_kernel, frames) = preloaded.reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
        Some(format!("{by_kernel} / {frames}"))
    }
}

pub fn print(workload: &Workload, all: &[Series]) {
    let (second_baseline, its_heading) = match all.iter().any(|it| it.variant == Variant::Unix) {
        true => (Variant::Unix, "vs Unix"),
        false => (Variant::Spinning, "vs spinning"),
    };
    let heading = [
        "",
        workload.unit,
        "min-max",
        "p99 µs",
        "p99.9 µs",
        "vs kernel",
        its_heading,
        "kernel sent / frames",
    ];
    let mut rows = vec![heading.map(str::to_owned).to_vec()];
    for series in all {
        let gain = |baseline| {
            series.gain(workload, all, baseline).map(|gain| {
                if workload.kind == Kind::Overhead {
                    format!("{gain:+.2}")
                } else {
                    format!("{gain:.2}x")
                }
            })
        };
        let tail = |index| series.tail(index).map(|micros| format!("{micros:.1}"));
        let cells = [
            Some(series.variant.to_string()),
            median(series.values()).map(|median| format!("{median:.2}")),
            series
                .spread()
                .map(|(min, max)| format!("{min:.2}-{max:.2}")),
            tail(0),
            tail(1),
            gain(Variant::Kernel),
            gain(second_baseline),
            series.evidence(),
        ];
        let failures =
            (!series.failures.is_empty()).then(|| format!("{} FAILED", series.failures.len()));
        rows.push(
            cells
                .into_iter()
                .map(|cell| cell.unwrap_or_else(|| "-".into()))
                .chain(failures)
                .collect(),
        );
    }
    println!("\n{}", workload.title);
    table::print(&rows);
    println!();
}

pub fn json(workload: &Workload, all: &[Series]) -> Value {
    let variant = |series: &Series| {
        let runs = series.samples.iter().map(|sample| {
            let [client, server] = sample
                .sent
                .map(|sent| json!({ "kernel_sent": sent.by_kernel(), "frames": sent.frames }));
            json!({ "value": sample.figures.value, "client": client, "server": server })
        });
        json!({
            "variant": series.variant.to_string(),
            "median": median(series.values()),
            "min": series.spread().map(|(min, _)| min),
            "max": series.spread().map(|(_, max)| max),
            "p99_us": series.tail(0),
            "p999_us": series.tail(1),
            "vs_kernel": series.gain(workload, all, Variant::Kernel),
            "vs_unix": series.gain(workload, all, Variant::Unix),
            "vs_spinning": series.gain(workload, all, Variant::Spinning),
            "runs": runs.collect::<Value>(),
            "failures": series.failures,
        })
    };
    json!({
        "title": workload.title,
        "unit": workload.unit,
        "lower_is_better": workload.kind != Kind::Rate,
        "comparison": if workload.kind == Kind::Overhead { "difference" } else { "gain" },
        "variants": all.iter().map(variant).collect::<Value>(),
    })
}

#[cfg(test)]
mod tests {
    use super::super::Sample;
    use super::super::setup::Figures;
    use super::super::workloads::WORKLOADS;
    use super::*;

    fn series(variant: Variant, values: &[f64]) -> Series {
        let sample = |&value| Sample {
            figures: Figures { value, tail: None },
            sent: Default::default(),
        };
        Series {
            variant,
            samples: values.iter().map(sample).collect(),
            failures: Vec::new(),
        }
    }

    #[test]
    fn gains_compare_medians_in_the_right_direction() {
        let all = [
            series(Variant::Kernel, &[90.0, 30.0, 20.0]),
            series(Variant::Both(Path::Packet), &[9.0, 6.0]),
            series(Variant::Both(Path::Xdp), &[]),
        ];
        for workload in WORKLOADS {
            let variants = &json(workload, &all)["variants"];
            assert_eq!(variants[1]["median"], 7.5);
            assert_eq!(
                variants[1]["vs_kernel"],
                match workload.kind {
                    Kind::Latency => 4.0,
                    Kind::Rate => 0.25,
                    Kind::Overhead => -22.5,
                }
            );
            assert!(variants[2]["vs_kernel"].is_null());
        }
    }
}
