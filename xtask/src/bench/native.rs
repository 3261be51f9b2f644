//! The Rust sockets beside `std::net` and `tokio::net`, on the kernel, on a Unix socket and preloaded.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xlio_tests::{Family, Host, Network, Path, library};

use super::FIRST_EXCHANGES;
use super::report::median;
use super::setup::PORT;
use crate::machine::Cpus;
use crate::table;

pub const NAME: &str = "native";

/// `tokio-threads` is tokio's multi-thread runtime.
const APIS: [&str; 3] = ["std", "tokio", "tokio-threads"];
const VARIANTS: [Variant; 4] = [
    Variant::Kernel,
    Variant::Unix,
    Variant::Preloaded,
    Variant::Native,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    Kernel,
    Unix,
    Preloaded,
    Native,
}

struct Bench<'a> {
    program: std::path::PathBuf,
    cpus: Cpus,
    seconds: u32,
    settings: &'a str,
}

pub fn run(cpus: Cpus, rounds: u32, seconds: u32, settings: &str) -> Result<Value> {
    let build = "build --quiet --release -p xlio-socket --features tokio --example net_bench";
    crate::execute(xlio_tests::cargo().args(build.split(' ')))?;
    library()?;
    let bench = Bench {
        program: std::env::current_exe()?.with_file_name("../release/examples/net_bench"),
        cpus,
        seconds,
        settings,
    };
    let mut rows = vec![Vec::from(
        ["", "kernel", "Unix", "preloaded", "native"].map(String::from),
    )];
    let mut results = json!({});
    for path in [Path::Local, Path::Packet] {
        for api in APIS {
            let mut samples = VARIANTS.map(|_| Vec::new());
            for round in 1..=rounds {
                eprintln!("[{round}/{rounds}] {NAME} {path} {api}");
                for (variant, samples) in VARIANTS.into_iter().zip(&mut samples) {
                    if variant != Variant::Unix || path == Path::Local {
                        samples.push(bench.round_trip(path, api, variant)?);
                    }
                }
            }
            let mut row = vec![format!("{path} {api}")];
            for (variant, runs) in VARIANTS.iter().zip(samples) {
                let value = median(runs.iter().copied());
                row.push(value.map_or("-".into(), |value| format!("{value:.2}")));
                results[&row[0]][format!("{variant:?}")] = json!({ "median": value, "runs": runs });
            }
            rows.push(row);
        }
    }
    println!("\nRust sockets: a 64-byte round trip, in µs");
    table::print(&rows);
    Ok(results)
}

impl Bench<'_> {
    fn round_trip(&self, path: Path, api: &str, variant: Variant) -> Result<f64> {
        let net = Network::new()?;
        let (prefix, address) = match (variant, net.server.address(Family::V4, PORT)) {
            (Variant::Unix, _) => ("unix-", "echo.sock".into()),
            (Variant::Native, address) => ("xlio-", address.to_string()),
            (_, address) => ("", address.to_string()),
        };
        let start = |host: &Host, cpu, role: &str| {
            let command = (host.command(&self.program).cpu(cpu))
                .words(format!("{prefix}{api} {role} {address}"))
                .env("XLIO_INLINE_CONFIG", self.settings);
            match (variant, path) {
                (Variant::Preloaded, _) => command.path(path),
                (Variant::Native, Path::Packet) => {
                    command.env("XLIO_INTERFACES", Host::interface(0))
                }
                _ => command,
            }
            .spawn()
        };
        let mut server = start(&net.server, self.cpus.server, "serve")?;
        server.wait_for_stdout("ready")?;
        let host = if path == Path::Local {
            &net.server
        } else {
            &net.client
        };
        let client = start(host, self.cpus.client, &self.seconds.to_string())?;
        let (output, sent) = (client.wait()?.success()?, host.counters()?);
        ensure!(
            variant == Variant::Kernel || sent.by_kernel() < FIRST_EXCHANGES,
            "{api} {variant:?} did not take the {path} path: {sent:?}"
        );
        output.number_after("p50_us=")
    }
}
