//! The provider's parameters, and its defaults where they are not the Rust API's.

use std::ffi::{CStr, c_int};
use std::sync::Once;

use xlio_fabric::{Error, Interface, Options, Provider, Query, Result, interfaces};
use xlio_fabric_abi::{FI_PARAM_BOOL, FI_PARAM_SIZE_T, FI_PARAM_STRING};

/// For `fi_info -e`. No help text may hold a '%'.
#[rustfmt::skip]
pub const PARAMETERS: [(&CStr, c_int, &CStr); 15] = [
    (c"transport", FI_PARAM_STRING, c"Offer only tcp or only verbs (default: both, tcp first)"),
    (c"iface", FI_PARAM_STRING, c"Offer only this network interface or RDMA device (default: all)"),
    (c"disable_osbypass", FI_PARAM_BOOL, c"Never read or write through a mapping (default: false)"),
    (c"max_wr_osbypass_size", FI_PARAM_SIZE_T, c"Largest write that the CPU copies through a mapping (default: by region)"),
    (c"max_rd_osbypass_size", FI_PARAM_SIZE_T, c"Largest read that the CPU copies through a mapping (default: by region)"),
    (c"cq_overcommit", FI_PARAM_BOOL, c"Let queues grow beyond the sizes that the program asked for (default: true)"),
    (c"domain_cleanup", FI_PARAM_BOOL, c"Closing a domain closes what is open in it (default: true)"),
    (c"system_memcpy", FI_PARAM_BOOL, c"Has no effect: the provider always copies with libc's memcpy"),
    (c"max_operations", FI_PARAM_SIZE_T, c"Most unfinished transmits, and most posted receives, of an endpoint (default: 1048576)"),
    (c"max_buffered_bytes", FI_PARAM_SIZE_T, c"Most memory for unexpected messages, and for injected ones (default: 268435456)"),
    (c"progress_thread", FI_PARAM_BOOL, c"A thread makes progress when the program has made none for 10 ms (default: true)"),
    (c"peer_timeout_ms", FI_PARAM_SIZE_T, c"How long a peer that owes an answer may be silent (default: 10000)"),
    (c"traffic_class", FI_PARAM_SIZE_T, c"IP traffic class, DSCP times four (default: the system's)"),
    (c"same_host_shm", FI_PARAM_BOOL, c"Let peers on this host use shared memory (default: true)"),
    (c"log_level", FI_PARAM_STRING, c"warn, info or debug, for this provider alone (default: FI_LOG_LEVEL)"),
];

/// LPP's parameters that its manual does not list, and that have no counterpart here.
const FOREIGN: [&str; 6] = [
    "MAX_EAGER_SIZE",
    "KEEP_ALIVE_MSEC",
    "KEEP_ALIVE_RETRIES",
    "WRITE_ONLY",
    "DISABLE_DQP",
    "DISABLE_HMEM_DMA",
];

/// A variable's value, unless it is unset or blank.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// `traffic_class` is the one that the program asked for.
pub fn options(traffic_class: Option<u8>) -> Result<Options> {
    let mut options = Options::default();
    options.cq_overcommit = true;
    options.progress_thread = true;
    options.same_host_shm = true;
    options.traffic_class = traffic_class;
    options.with_env()
}

/// The interfaces to offer at `node`, or anywhere. Programs take the first, so accelerated
/// interfaces lead.
pub fn offered_interfaces(node: Option<&str>) -> Result<Vec<Interface>> {
    let transport = variable("FI_XLIO_TRANSPORT");
    let providers = match transport.as_deref().map(str::parse) {
        None => vec![Provider::Tcp, Provider::Verbs],
        Some(Ok(provider @ (Provider::Tcp | Provider::Verbs))) => vec![provider],
        Some(_) => {
            let value = transport.unwrap_or_default();
            return Err(Error::Invalid(format!(
                "FI_XLIO_TRANSPORT is {value:?}, but must be tcp or verbs"
            )));
        }
    };
    let query = node.map_or_else(Query::new, |node| Query::new().node(node));
    let networks = interfaces(&query.clone().provider(Provider::Tcp))?;
    let mut found = Vec::new();
    for provider in providers {
        found.extend(interfaces(&query.clone().provider(provider))?);
    }
    if let (Some(transport), None, true) = (&transport, node, found.is_empty()) {
        return Err(Error::Invalid(format!(
            "FI_XLIO_TRANSPORT is {transport:?}, but no such device has an IP address"
        )));
    }
    if let Some(name) = variable("FI_XLIO_IFACE") {
        let is_named = |interface: &Interface| interface.device.as_ref() == Some(&name);
        found.retain(|interface| {
            // A wildcard address has no device, and an RDMA device has its interface's address.
            interface.device.is_none()
                || is_named(interface)
                || (networks.iter())
                    .any(|network| network.node == interface.node && is_named(network))
        });
        if node.is_none() && found.is_empty() {
            return Err(Error::Invalid(format!(
                "FI_XLIO_IFACE is {name:?}, but no such interface is up and has an address"
            )));
        }
    }
    let accelerated = variable("XLIO_INTERFACES").unwrap_or_default();
    let names: Vec<_> = accelerated
        .split(',')
        .filter_map(|entry| entry.trim().split(':').next())
        .collect();
    found.sort_by_key(|interface| {
        !(interface.device.as_deref()).is_some_and(|device| names.contains(&device))
    });
    Ok(found)
}

/// Warns, once in a process, of each of LPP's parameters that is set and cannot act.
pub fn warn_of_idle_parameters(provider: Provider, options: &Options) {
    static ONCE: Once = Once::new();
    let warn = |name: &str, why: &str| {
        let mut names = ["XLIO", "LPP"]
            .iter()
            .map(|prefix| format!("FI_{prefix}_{name}"));
        if let Some(name) = names.find(|name| variable(name).is_some()) {
            tracing::warn!("{name} {why}");
        }
    };
    ONCE.call_once(|| {
        warn("SYSTEM_MEMCPY", "has no effect: libxlio-fi.so always copies with libc's memcpy");
        let tcp = match (provider, options.same_host_shm) {
            (Provider::Tcp, true) => Some("has no effect between hosts: TCP has only its stream"),
            (Provider::Tcp, false) => Some("has no effect: TCP has only its stream"),
            _ => None,
        };
        let has_sizes = options.max_wr_osbypass_size.or(options.max_rd_osbypass_size).is_some();
        let unmapped = "has no effect: the program's memory is never mapped, so it only overrides the two OSBYPASS_SIZE parameters";
        if let Some(why) = if has_sizes { tcp } else { tcp.and(Some(unmapped)) } {
            warn("DISABLE_OSBYPASS", why);
        }
        if let Some(why) = options.disable_osbypass.then_some("has no effect: DISABLE_OSBYPASS overrides it").or(tcp) {
            warn("MAX_WR_OSBYPASS_SIZE", why);
            warn("MAX_RD_OSBYPASS_SIZE", why);
        }
        for name in FOREIGN {
            warn(name, "has no effect: libxlio-fi.so has nothing like it");
        }
    });
}
