//! `xlio config`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use xlio_config::Loaded;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print every setting as a program started here would have it, and where it came from
    Show {
        /// Print the values alone, as a configuration file
        #[arg(long)]
        json: bool,
    },
    /// Check a JSON or rule file. It opens no device
    Check {
        /// The file
        file: PathBuf,
        /// Print the verdict as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the JSON Schema of a configuration file
    Schema,
}

pub fn run(command: &Command) -> Result<()> {
    let mut out = stdout().lock();
    match command {
        Command::Show { json } => {
            let loaded = warn(xlio_config::load()?);
            let values = loaded.settings.to_json();
            if *json {
                return Ok(writeln!(out, "{values:#}")?);
            }
            for key in xlio_config::keys() {
                let value = key
                    .name()
                    .split('.')
                    .fold(&values, |values, part| &values[part]);
                writeln!(
                    out,
                    "{} = {value} ({})",
                    key.name(),
                    loaded.origin(key.name()).unwrap_or_default()
                )?;
            }
        }
        Command::Check { file, json: true } => {
            let result = xlio_config::load_file(file);
            let verdict = match &result {
                Ok(loaded) => {
                    json!({"valid": true, "changed": loaded.summary(), "warnings": loaded.warnings})
                }
                Err(error) => json!({"valid": false, "error": error.to_string()}),
            };
            writeln!(out, "{verdict:#}")?;
            result?;
        }
        Command::Check { file, .. } => {
            let changed = warn(xlio_config::load_file(file)?).summary();
            changed
                .iter()
                .try_for_each(|line| writeln!(out, "{line}"))?;
            writeln!(out, "{} is valid", file.display())?;
        }
        Command::Schema => writeln!(out, "{:#}", xlio_config::schema().as_value())?,
    }
    Ok(())
}

fn warn(loaded: Loaded) -> Loaded {
    loaded
        .warnings
        .iter()
        .for_each(|warning| eprintln!("xlio: warning: {warning}"));
    loaded
}
