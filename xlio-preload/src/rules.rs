//! The settings that the program can add to or ask about while it runs: chiefly its acceleration rules.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::sync::Mutex;

use xlio_config::{Rules, Settings};
use xlio_host::sync::lock;
use xlio_socket::Role;

use crate::process::runtime;

static SETTINGS: Mutex<Option<(Rules, Settings)>> = Mutex::new(None);

unsafe extern "C" {
    static program_invocation_short_name: *const std::ffi::c_char;
}

pub(crate) fn keep(settings: Settings) {
    *lock(&SETTINGS) = Some((rules(&settings), settings));
}

fn rules(settings: &Settings) -> Rules {
    // SAFETY: the C library sets it before any constructor runs.
    let program = unsafe { CStr::from_ptr(program_invocation_short_name) };
    settings.rules_for(&program.to_string_lossy())
}

pub(crate) fn add_rules(statements: &str) -> Result<(), xlio_config::Error> {
    if let Some((current, settings)) = &mut *lock(&SETTINGS) {
        settings.prepend_rules("add_conf_rule", statements)?;
        *current = rules(settings);
    }
    Ok(())
}

/// How much to ask of a program's own allocator.
pub(crate) fn external_memory() -> usize {
    let limit = |(_, settings): &(Rules, Settings)| settings.core.resources.external_memory_limit;
    match lock(&SETTINGS).as_ref().map_or(0, limit) {
        0 => runtime().map_or(0, |runtime| runtime.options().memory_limit),
        limit => limit as usize,
    }
}

/// Whether a rule wants this use accelerated, or wants it on the kernel.
pub(crate) fn verdict(role: Role, first: SocketAddr, second: Option<SocketAddr>) -> Option<bool> {
    role.verdict(&lock(&SETTINGS).as_ref()?.0, first, second)
}
