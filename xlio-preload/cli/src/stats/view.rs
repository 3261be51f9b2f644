//! Samples for people.

use xlio_stats::Record;

use super::process::{Sample, text};
use crate::table::align;

/// Upstream's numbers work too.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum View {
    /// (1) Each socket's path and bytes, and each ring's frames and drops
    #[value(alias = "1")]
    Basic,
    /// (2) Also packets, queues and round trips
    #[value(alias = "2")]
    Extended,
    /// (3) Every field
    #[value(alias = "3")]
    Full,
    /// (4) Multicast groups
    #[value(alias = "4")]
    Multicast,
    /// (5) Queues and states, as netstat shows them
    #[value(alias = "5")]
    Netstat,
    /// (6) Rings alone, such as those of worker threads
    #[value(alias = "6")]
    Engines,
}

const ENGINE: &str = "interface worker ring group path sockets rx_frames tx_frames rx_drops tx_drops no_memory udp_overflows tcp_retransmitted pool_bytes";

pub fn show(sample: &Sample, view: View) -> String {
    let mut out = format!("{} (pid {})", sample.program, sample.pid);
    for process in sample.all("process") {
        out.extend(
            process
                .count("spin_usec")
                .map(|spun| format!(", spun for {} ms", spun / 1000)),
        );
    }
    out.push('\n');
    let columns = match view {
        View::Basic => {
            "fd protocol local remote path interface worker ring group rx_bytes tx_bytes reason"
        }
        View::Extended => {
            "fd protocol local remote path interface worker ring group rx_bytes tx_bytes rx_packets tx_packets retransmitted drops unread unacked rtt_usec reason"
        }
        View::Full => {
            return sample
                .records
                .iter()
                .fold(out, |out, it| format!("{out}  {it}\n"));
        }
        View::Multicast => {
            let members = sample.all("socket").filter(|it| it.get("groups").is_some());
            return out
                + &table(
                    "fd local interface groups rx_packets rx_bytes drops",
                    members,
                );
        }
        View::Netstat => {
            return out
                + &table(
                    "protocol path unread unacked local remote state inode",
                    sample.all("socket"),
                );
        }
        View::Engines => return out + &table(&format!("id {ENGINE}"), sample.all("engine")),
    };
    out + &table(columns, sample.all("socket")) + &table(ENGINE, sample.all("engine"))
}

/// A heading and a row for each record, or nothing if there are none.
pub fn table<'a>(columns: &str, records: impl Iterator<Item = &'a Record>) -> String {
    let cell = |record: &Record, name: &str| match record.get(name) {
        None if name != "reason" => "-".into(),
        _ => text(record, name),
    };
    let records: Vec<_> = records.collect();
    // Most programs have one ring, and neither worker threads nor Ultra groups.
    let is_used = |name: &&str| {
        !["worker", "ring", "group"].contains(name)
            || records.iter().any(|it| it.get(name).is_some())
    };
    let columns: Vec<_> = columns.split(' ').filter(is_used).collect();
    let mut rows = vec![columns.iter().map(|name| name.to_uppercase()).collect()];
    rows.extend(
        records
            .iter()
            .map(|record| columns.iter().map(|name| cell(record, name)).collect()),
    );
    if rows.len() > 1 {
        align(&rows)
    } else {
        String::new()
    }
}
