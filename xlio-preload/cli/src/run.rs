//! `xlio run`.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use rustix::net::{AddressFamily, SocketType, netdevice, socket};

use crate::program;

const INLINE: &str = "XLIO_INLINE_CONFIG";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  xlio run -- redis-server                   same-host clients, and NVIDIA adapters
  xlio run -i eth0 -i eth1:xdp -- nginx      also these interfaces
  xlio run --set wmem=8M --set log.level=details -- iperf3 -s")]
pub struct Options {
    /// An interface to accelerate: NAME, NAME:packet, NAME:xdp or NAME:mlx5
    #[arg(short, long = "interface", value_name = "IFACE")]
    interfaces: Vec<String>,
    /// A setting, by its key or a unique tail of it
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// The library [default: libxlio.so beside this command or in ../lib, or else the copy inside it]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Returns only if the program cannot be started.
pub fn run(options: &Options) -> Result<ExitCode> {
    let (program, arguments) = options.command.split_first().context("no program")?;
    let library = options
        .library
        .clone()
        .map_or_else(crate::library::find, Ok)?;
    let library = fs::canonicalize(&library).with_context(|| library.display().to_string())?;
    ensure!(
        !library.to_string_lossy().contains([':', ' ']),
        "LD_PRELOAD cannot name {}: move it to a path with no space or colon",
        library.display()
    );

    let mut variables = vec![(
        "LD_PRELOAD",
        joined([Some(library.into()), env::var_os("LD_PRELOAD")], ":"),
    )];
    if !options.interfaces.is_empty() {
        variables.push(("XLIO_INTERFACES", options.interfaces.join(",").into()));
    }
    if !options.settings.is_empty() {
        let inherited = env::var(INLINE).unwrap_or_default();
        let flags = options.settings.iter().map(|text| (text.as_str(), "--set"));
        let merged =
            xlio_config::merge_inline([(inherited.as_str(), INLINE)].into_iter().chain(flags))?;
        variables.push((INLINE, merged.into()));
    }
    // A program that the library cannot reach would not notice a mistake.
    let loaded = xlio_config::load_from(
        env::vars_os().chain(
            variables
                .iter()
                .map(|(name, value)| (name.into(), value.clone())),
        ),
    )?;
    let probe = socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    for name in loaded
        .settings
        .acceleration_control
        .interfaces
        .iter()
        .map(|it| &it.name)
    {
        if netdevice::name_to_index(&probe, name).is_err() {
            eprintln!(
                "xlio: warning: there is no interface {name} now; `xlio doctor` lists those that there are"
            );
        }
    }
    drop(probe);
    let file = program::find(program).unwrap_or_default();
    let (name, advice) = (program.display(), program::launcher_advice(&file));
    if let Some(advice) = advice {
        eprintln!(
            "xlio: warning: {name} does not pass LD_PRELOAD on, so what it starts runs on the kernel; {advice}"
        );
    } else if let Some(kind) = program::out_of_reach(&file) {
        eprintln!(
            "xlio: warning: {name} is {kind}, which a preload cannot reach; it runs on the kernel"
        );
    } else if program::gains_privileges(&file) {
        eprintln!(
            "xlio: warning: {name} is set-user-ID or has file capabilities, so it ignores LD_PRELOAD and runs on \
             the kernel; put `xlio run` after sudo, and use ambient capabilities"
        );
    } else {
        // The library then warns of any other launcher that drops it.
        variables.push((
            xlio_config::LAUNCHED_VARIABLE,
            std::process::id().to_string().into(),
        ));
    }

    let error = Command::new(program).args(arguments).envs(variables).exec();
    eprintln!("xlio: error: cannot run {}: {error}", program.display());
    // The exit statuses that a shell gives for a missing program, and for one that cannot run.
    Ok(ExitCode::from(
        if error.kind() == std::io::ErrorKind::NotFound {
            127
        } else {
            126
        },
    ))
}

fn joined(parts: [Option<OsString>; 2], separator: &str) -> OsString {
    parts
        .into_iter()
        .flatten()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join(OsStr::new(separator))
}
