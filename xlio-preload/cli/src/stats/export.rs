//! Samples for other programs: JSON, CSV and Prometheus's text format.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;
use xlio_stats::{Record, Value};

use super::change::{IDENTITIES, is_counter};
use super::process::{Sample, text};

/// After `time,pid,program,kind`.
const COLUMNS: &str = "fd,protocol,local,remote,state,path,interface,reason,rx_bytes,tx_bytes,rx_packets,tx_packets,\
retransmitted,drops,unread,unacked,rtt_usec,rx_frames,tx_frames,rx_drops,tx_drops,pool_bytes,no_memory,udp_overflows,tcp_retransmitted,worker,group";

fn now() -> f64 {
    let time = SystemTime::now().duration_since(UNIX_EPOCH);
    time.unwrap_or_default().as_millis() as f64 / 1000.0
}

/// One line.
pub fn json(samples: &[Sample]) -> String {
    let object = |record: &Record| -> serde_json::Map<_, _> {
        let fields = record.fields().map(|(name, value)| match value {
            Value::Number(number) => (name.into(), json!(number)),
            other => (name.into(), json!(other.to_string())),
        });
        fields.collect()
    };
    let process = |sample: &Sample| {
        let mut process = sample.all("process").next().map(object).unwrap_or_default();
        let list = |kind| sample.all(kind).map(object).collect();
        process.extend([
            ("pid".into(), json!(sample.pid)),
            ("program".into(), json!(sample.program)),
            ("engines".into(), list("engine")),
            ("sockets".into(), list("socket")),
        ]);
        process
    };
    let processes: Vec<_> = samples.iter().map(process).collect();
    format!("{}\n", json!({"time": now(), "processes": processes}))
}

pub fn csv_header() -> String {
    format!("time,pid,program,kind,{COLUMNS}\n")
}

/// A row for each engine and socket.
pub fn csv(samples: &[Sample]) -> String {
    let (time, mut rows) = (now(), String::new());
    for sample in samples {
        for record in sample.all("engine").chain(sample.all("socket")) {
            let cells: Vec<_> = COLUMNS
                .split(',')
                .map(|name| cell(&text(record, name)))
                .collect();
            let (pid, program, kind) = (sample.pid, cell(&sample.program), record.kind());
            rows += &format!("{time},{pid},{program},{kind},{}\n", cells.join(","));
        }
    }
    rows
}

/// RFC 4180, and an apostrophe before what a spreadsheet would take for a formula.
fn cell(text: &str) -> String {
    let guard = if text.starts_with(['=', '+', '-', '@']) {
        "'"
    } else {
        ""
    };
    if text.contains([',', '"']) {
        format!("\"{guard}{}\"", text.replace('"', "\"\""))
    } else {
        format!("{guard}{text}")
    }
}

pub fn prometheus(samples: &[Sample]) -> String {
    // A metric's lines must stand together.
    let mut metrics = BTreeMap::<String, String>::new();
    let mut add = |name: String, labels: &str, value: u64| {
        let line = format!("{name}{{{labels}}} {value}\n");
        *metrics.entry(name).or_default() += &line;
    };
    for sample in samples {
        let process = format!(
            "pid=\"{}\",{}",
            sample.pid,
            label("program", &sample.program)
        );
        let mut paths = BTreeMap::<_, u64>::new();
        for record in &sample.records {
            let kind = record.kind();
            let labels = [
                "id",
                "worker",
                "group",
                "fd",
                "protocol",
                "local",
                "remote",
                "path",
                "interface",
                "reason",
            ]
            .into_iter()
            .filter_map(|name| Some(label(name, &record.get(name)?.to_string())))
            .fold(process.clone(), |labels, label| labels + "," + &label);
            if kind == "socket" {
                *paths.entry(text(record, "path")).or_default() += 1;
                add("xlio_socket_info".into(), &labels, 1);
            }
            for (name, value) in record.fields() {
                if let (&Value::Number(value), false) = (value, IDENTITIES.contains(&name)) {
                    let ending = if is_counter(name) { "_total" } else { "" };
                    add(format!("xlio_{kind}_{name}{ending}"), &labels, value);
                }
            }
        }
        for (path, count) in paths {
            add(
                "xlio_sockets".into(),
                &format!("{process},{}", label("path", &path)),
                count,
            );
        }
    }
    let families = metrics.iter().map(|(name, lines)| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        format!("# TYPE {name} {kind}\n{lines}")
    });
    families.collect()
}

fn label(name: &str, value: &str) -> String {
    format!(
        "{name}=\"{}\"",
        value.replace('\\', r"\\").replace('"', "\\\"")
    )
}
