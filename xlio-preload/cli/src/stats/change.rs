//! The difference between two samples.

use std::collections::HashMap;

use xlio_stats::{Record, Value};

use super::process::{Sample, text};

/// The numbers that say what a record is about.
pub const IDENTITIES: [&str; 6] = ["fd", "inode", "id", "worker", "ring", "group"];
const GAUGES: [&str; 10] = [
    "sockets",
    "pool_bytes",
    "pool_limit_bytes",
    "rtt_usec",
    "unread",
    "unacked",
    "mss",
    "cwnd",
    "snd_wnd",
    "rcv_wnd",
];

/// Whether this number only grows.
pub fn is_counter(name: &str) -> bool {
    !GAUGES.contains(&name) && !IDENTITIES.contains(&name)
}

/// A socket of the Ultra API has only its addresses.
fn identity(record: &Record) -> (&str, [String; 4]) {
    (
        record.kind(),
        ["inode", "id", "local", "remote"].map(|name| text(record, name)),
    )
}

/// `now`, with its counters counted from the same process's sample in `earlier`.
pub fn since(now: &Sample, earlier: &[Sample]) -> Sample {
    let earlier = earlier.iter().filter(|sample| sample.pid == now.pid);
    let earlier: HashMap<_, _> = earlier
        .flat_map(|it| &it.records)
        .map(|it| (identity(it), it))
        .collect();
    let subtract = |record: &Record| {
        let before = earlier.get(&identity(record));
        record
            .fields()
            .fold(record.clone(), |change, (name, value)| {
                match (value, before.and_then(|it| it.count(name))) {
                    // A socket that is adopted again starts from zero.
                    (&Value::Number(now), Some(before)) if is_counter(name) && now >= before => {
                        change.number(name, now - before)
                    }
                    _ => change,
                }
            })
    };
    Sample {
        records: now.records.iter().map(subtract).collect(),
        program: now.program.clone(),
        ..*now
    }
}
