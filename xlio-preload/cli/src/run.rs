//! `xlio run`.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use object::read::elf::{ElfFile32, ElfFile64, ProgramHeader};
use object::{Endianness, Object, ReadCache};
use rustix::net::{AddressFamily, SocketType, netdevice, socket};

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
    if let Some(kind) = find(program).as_deref().and_then(out_of_reach) {
        eprintln!(
            "xlio: warning: {} is {kind}, which a preload cannot reach; it runs on the kernel",
            program.display()
        );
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

/// The file that `exec` will run.
fn find(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let is_executable = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    env::split_paths(&env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(is_executable)
}

/// What kind of program this is, if its socket calls do not go through the C library.
fn out_of_reach(path: &Path) -> Option<&'static str> {
    let data = ReadCache::new(fs::File::open(path).ok()?);
    if ElfFile32::<Endianness, _>::parse(&data).is_ok() {
        return Some("a 32-bit program");
    }
    let elf = ElfFile64::<Endianness, _>::parse(&data).ok()?;
    let is_dynamic = elf
        .elf_program_headers()
        .iter()
        .any(|header| header.p_type(elf.endian()) == object::elf::PT_INTERP);
    match elf.section_by_name(".go.buildinfo") {
        Some(_) => Some("a Go program"),
        None => (!is_dynamic).then_some("statically linked"),
    }
}
