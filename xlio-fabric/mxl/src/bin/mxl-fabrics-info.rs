//! `mxl-fabrics-info`: lists the interfaces that flows can be carried over.

mod common;

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use xlio_mxl::Domain;
use xlio_mxl::fabrics::{capabilities, interfaces, provider_name};

use crate::common::say;

/// List the MXL fabrics interfaces of this host
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// An MXL domain; it is only checked, since interfaces do not depend on it
    #[arg(short, long, value_name = "DIR")]
    domain: Option<PathBuf>,
    /// any, efa, verbs, tcp, shm, ofi, or ofi:NAME for one of libfabric's providers
    #[arg(short, long, default_value = "any")]
    provider: String,
    /// Only interfaces at this address, or on this device
    #[arg(short, long, value_name = "ADDRESS|DEVICE")]
    node: Option<String>,
    /// Also show limits, capabilities and attributes
    #[arg(short, long)]
    verbose: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    common::run(|| {
        arguments.domain.map(Domain::open).transpose()?;
        let found = interfaces(&arguments.provider, arguments.node.as_deref())?;
        if found.is_empty() {
            eprintln!("No matching interfaces found.");
        }
        let mut counts = HashMap::new();
        for interface in found {
            let provider = provider_name(&interface);
            let number = counts
                .entry(provider.clone())
                .and_modify(|number| *number += 1)
                .or_insert(0);
            let (node, device) = (
                &interface.node,
                interface.device.as_deref().unwrap_or("<none>"),
            );
            if !arguments.verbose {
                say!("interface {provider}-{number} node {node} dev {device}");
                continue;
            }
            say!("interface {provider}-{number}");
            say!("  provider:      {provider}");
            say!("  node:          {node}");
            let found = capabilities(&interface);
            // Where libfabric cannot sleep, the library polls.
            let names = [
                (true, "BLOCKING_OPERATIONS"),
                (found.remote_write, "REMOTE_WRITE"),
                (found.send_receive, "SEND_RECEIVE"),
            ];
            let names: Vec<_> = names.iter().filter(|it| it.0).map(|it| it.1).collect();
            say!("  max message:   {} bytes", found.max_message);
            say!("  capabilities:  {}", names.join("|"));
            say!("  info:");
            for (name, value) in found.attributes {
                match (name, value.as_f64(), value.as_str()) {
                    ("link_speed", Some(bits), _) => say!("    {name}: {} gbit/s", bits / 1e9),
                    (_, _, Some(text)) => say!("    {name}: {text}"),
                    _ => say!("    {name}: {value}"),
                }
            }
        }
        Ok(())
    })
}
