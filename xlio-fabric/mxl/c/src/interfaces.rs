//! Providers and interfaces: listing them, and choosing one for set-up.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::ptr;
use std::sync::Mutex;

use xlio_mxl::fabrics::{Config, capabilities, interfaces, provider_name};

use crate::handles::{self, Handle, lock};
use crate::status::{Result, Status, run};
use crate::{Instance, info, output, text};

/// In the order of `mxlFabricsProvider`.
const PROVIDERS: [&str; 5] = ["any", "tcp", "verbs", "efa", "shm"];

const BLOCKING_OPERATIONS: u64 = 1;
const REMOTE_WRITE: u64 = 2;
const SEND_RECEIVE: u64 = 4;

/// `mxlFabricsInterfaceConfig`, with the members of `caps` and `address` in line.
#[repr(C)]
pub struct InterfaceConfig {
    version: c_int,
    provider: c_int,
    caps_version: c_int,
    flags: u64,
    max_message_size: u64,
    node: *const c_char,
    service: *const c_char,
    attr: *const c_char,
}

/// `mxlFabricsInterfaceList`.
#[repr(C)]
pub struct InterfaceList {
    next: *mut InterfaceList,
    interface: InterfaceConfig,
}

/// `mxlFabricsTargetConfig` and `mxlFabricsInitiatorConfig`.
#[repr(C)]
pub struct EndpointConfig {
    version: c_int,
    pub interface: InterfaceConfig,
    /// The writer or the reader.
    pub flow: *mut c_void,
}

/// A list that the application has, with the strings that it points to.
struct Lent {
    _entries: Vec<InterfaceList>,
    _strings: Vec<CString>,
}

// SAFETY: it points only into itself.
unsafe impl Send for Lent {}

/// By the address of each list's first entry.
static LISTS: Mutex<BTreeMap<usize, Lent>> = Mutex::new(BTreeMap::new());

fn name_of(provider: c_int) -> Result<&'static str> {
    let name = PROVIDERS.get(provider as usize).copied();
    name.ok_or_else(|| Status::InvalidArg.because(format!("{provider} is not a provider")))
}

fn is_numeric(node: &str) -> bool {
    node.split('%')
        .next()
        .is_some_and(|ip| ip.parse::<IpAddr>().is_ok())
}

impl InterfaceConfig {
    /// What to set up on. The checks, and their statuses, are in the SDK's order.
    pub unsafe fn choose(&self) -> Result<Config> {
        let provider = name_of(self.provider)?;
        if self.flags & (REMOTE_WRITE | SEND_RECEIVE) == 0 {
            return Err(Status::InvalidArg.because("caps.flags asks for no way to transfer"));
        } else if self.flags & REMOTE_WRITE == 0 {
            return Err(Status::NoFabric.because("only REMOTE_WRITE is supported"));
        } else if provider == "any" {
            return Err(Status::InvalidState.because("set-up needs a provider"));
        }
        // SAFETY: the caller's promise.
        let (node, service) = unsafe { (text(self.node)?, text(self.service)?) };
        let is_shm = provider == "shm";
        match node {
            None if service.is_some() => {
                return Err(Status::InvalidArg.because("a service needs a node"));
            }
            Some(node) if !is_shm && !is_numeric(node) => {
                return Err(
                    Status::InvalidArg.because(format!("{node:?} is not a numeric address"))
                );
            }
            _ => {}
        }
        let first = interfaces(provider, node.filter(|_| !is_shm))?
            .into_iter()
            .next();
        let mut config = Config::new(first.ok_or_else(|| {
            let place = node.unwrap_or("any address");
            Status::Unknown.because(format!("this host has no {provider} interface at {place}"))
        })?)?;
        if let Some(name) = node.filter(|_| is_shm) {
            config.interface.node = name.into();
        }
        config.service = service
            .filter(|it| !matches!(*it, "" | "0"))
            .map(Into::into);
        Ok(config)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsGetInterfaces(
    instance: Handle,
    query: *const InterfaceConfig,
    out: *mut *mut InterfaceList,
) -> c_int {
    run("mxlFabricsGetInterfaces", || {
        handles::with(instance, |_: &mut Instance| Ok(()))?;
        // SAFETY: the caller's promise.
        let (out, provider, node) = unsafe {
            match query.as_ref() {
                Some(query) => (output(out)?, name_of(query.provider)?, text(query.node)?),
                None => (output(out)?, "any", None),
            }
        };
        // Only `shm` has a node that is not a number, so no name is looked up.
        let mut found = interfaces(provider, node.filter(|node| is_numeric(node)))?;
        found
            .retain(|interface| node.is_none_or(|node| is_numeric(node) || node == interface.node));
        let (mut entries, mut strings) = (Vec::new(), Vec::new());
        for interface in found {
            let (about, name) = (capabilities(&interface), provider_name(&interface));
            let mut keep = |text: String| {
                strings.push(CString::new(text).unwrap_or_default());
                strings[strings.len() - 1].as_ptr()
            };
            let flag = |is_set: bool, flag: u64| if is_set { flag } else { 0 };
            entries.push(InterfaceList {
                next: ptr::null_mut(),
                interface: InterfaceConfig {
                    version: 0,
                    provider: PROVIDERS.iter().position(|it| *it == name).unwrap_or(0) as c_int,
                    caps_version: 0,
                    flags: BLOCKING_OPERATIONS
                        | flag(about.remote_write, REMOTE_WRITE)
                        | flag(about.send_receive, SEND_RECEIVE),
                    max_message_size: about.max_message,
                    node: keep(interface.node),
                    service: c"".as_ptr(),
                    attr: keep(serde_json::json!(about.attributes).to_string()),
                },
            });
        }
        let first = entries.iter_mut().rfold(ptr::null_mut(), |next, entry| {
            entry.next = next;
            ptr::from_mut(entry)
        });
        if !out.write(first).is_null() {
            let lent = Lent {
                _entries: entries,
                _strings: strings,
            };
            lock(&LISTS).insert(first.addr(), lent);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsFreeInterfaceList(list: *mut InterfaceList) -> c_int {
    run("mxlFabricsFreeInterfaceList", || {
        match list.is_null() || lock(&LISTS).remove(&list.addr()).is_some() {
            true => Ok(()),
            false => {
                Err(Status::InvalidArg.because("that is not the start of a list, or it is freed"))
            }
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsProviderFromString(
    name: *const c_char,
    out: *mut c_int,
) -> c_int {
    run("mxlFabricsProviderFromString", || {
        // SAFETY: the caller's promise.
        let (name, out) = unsafe { (text(name)?, output(out)?) };
        let provider = PROVIDERS.iter().position(|it| Some(*it) == name);
        out.write(provider.ok_or(Status::InvalidArg)? as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsProviderToString(
    provider: c_int,
    buffer: *mut c_char,
    size: *mut usize,
) -> c_int {
    // SAFETY: the caller's promise.
    run("mxlFabricsProviderToString", || unsafe {
        info::copy_out(name_of(provider)?, buffer, size)
    })
}
