//! What a program's file says about whether a preload reaches it.

use std::ffi::OsStr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use object::read::elf::{ElfFile32, ElfFile64, ProgramHeader};
use object::{Endianness, Object, ReadCache};

/// The file that `exec` will run.
pub fn find(program: &OsStr) -> Option<PathBuf> {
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
pub fn out_of_reach(path: &Path) -> Option<&'static str> {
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

/// Whether it gives this user further privileges, for which the dynamic linker ignores `LD_PRELOAD`.
pub fn gains_privileges(path: &Path) -> bool {
    let (user, group) = (rustix::process::getuid(), rustix::process::getgid());
    let changes_identity = path.metadata().is_ok_and(|file| {
        (file.mode() & 0o4000 != 0 && file.uid() != user.as_raw())
            || (file.mode() & 0o2000 != 0 && file.gid() != group.as_raw())
    });
    let has_capabilities =
        || rustix::fs::getxattr(path, "security.capability", &mut [0; 32]).is_ok();
    changes_identity || (!user.is_root() && has_capabilities())
}

/// For a launcher whose server does not get its environment: what to do instead.
pub fn launcher_advice(path: &Path) -> Option<&'static str> {
    match path.file_name()?.to_str()? {
        "pg_ctlcluster" => Some(POSTGRESQL),
        "systemctl" | "service" | "systemd-run" => {
            Some("give the unit a drop-in, as `xlio doctor UNIT` shows")
        }
        "docker" | "podman" | "kubectl" | "ssh" => {
            Some("use `xlio run` where the program itself starts")
        }
        _ => None,
    }
}

/// Debian's `pg_ctlcluster` starts PostgreSQL with nothing but that file's variables.
pub const POSTGRESQL: &str =
    "add LD_PRELOAD = 'libxlio.so.3' to /etc/postgresql/VERSION/CLUSTER/environment";
