//! `mxl-fabrics-info`: lists the interfaces that flows can be carried over.

mod common;

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use xlio_mxl::Domain;
use xlio_mxl::fabrics::{interfaces, provider_name};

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
    /// Only interfaces at this address
    #[arg(short, long, value_name = "ADDRESS")]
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
            say!("  max message:   {} bytes", xlio_fabric::MAX_TRANSFER);
            say!("  capabilities:  BLOCKING_OPERATIONS|REMOTE_WRITE|SEND_RECEIVE");
            say!("  info:\n    device_name: {device}");
        }
        Ok(())
    })
}
