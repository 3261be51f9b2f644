//! The settings of a domain.

use std::time::Duration;

use crate::error::{Result, invalid};

/// How many transmits an endpoint may have unfinished, and how many receives posted, unless it
/// asks for another depth or its queues [grow](Options::cq_overcommit).
pub const QUEUE_DEPTH: usize = 1024;
/// The largest size that a completion queue, or depth that an endpoint, can ask for.
pub const MAX_COMPLETIONS: usize = 1 << 24;

/// The settings that libfabric's LPP provider has too, after `FI_LPP_`.
const LPP_NAMES: [&str; 6] = [
    "DISABLE_OSBYPASS",
    "MAX_WR_OSBYPASS_SIZE",
    "MAX_RD_OSBYPASS_SIZE",
    "CQ_OVERCOMMIT",
    "DOMAIN_CLEANUP",
    "SYSTEM_MEMCPY",
];

/// The settings of a domain. [`Options::from_env`] reads each from the variable `FI_XLIO_` plus
/// its name in capitals, unless another is given here. The first six also have LPP's names, with
/// `FI_LPP_`, which count where ours are unset.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Never read or write through a mapping of the target's region: use the bulk mechanism.
    pub disable_osbypass: bool,
    /// Writes up to this size are copied by the CPU through a mapping: the region's own, or else
    /// the link's message buffers. Larger ones use the bulk mechanism. With `None`, a region that
    /// can be mapped is, and any other gets the bulk mechanism.
    pub max_wr_osbypass_size: Option<usize>,
    /// The same for reads.
    pub max_rd_osbypass_size: Option<usize>,
    /// Let queues grow with use: completion queues beyond their size, an endpoint's operations
    /// beyond its depth, and a peer's unexpected messages beyond its credit. Otherwise what could
    /// overrun one of them has to wait.
    pub cq_overcommit: bool,
    /// Closing a domain closes whatever is open in it, and does not answer "busy".
    pub domain_cleanup: bool,
    /// Always copy with libc's `memcpy`. Otherwise large writes to a mapping bypass the cache.
    pub system_memcpy: bool,
    /// How far an endpoint's unfinished transmits, and its posted receives, may each grow.
    pub max_operations: usize,
    /// How far the domain's unexpected messages, and an endpoint's copies of injected ones, may
    /// each grow.
    pub max_buffered_bytes: usize,
    /// Have a thread make progress whenever the program has made none for 10 ms.
    pub progress_thread: bool,
    /// How long a peer that owes an answer may be silent. `FI_XLIO_PEER_TIMEOUT_MS`.
    pub peer_timeout: Duration,
    /// The IP traffic class (DSCP times four) of `tcp` connections, and of `verbs` connections
    /// over RoCEv2.
    pub traffic_class: Option<u8>,
    /// Let this user's peers in this network namespace reach a `tcp` or `verbs` endpoint through
    /// `shm`. An accelerated endpoint always does.
    pub same_host_shm: bool,
    /// The interfaces on which `tcp` uses the user-space stack, as in `XLIO_INTERFACES`.
    pub interfaces: String,
    /// Keep bulk data on a ring that copies, although the kernel is faster. `XLIO_ALWAYS_ADOPT`.
    pub always_adopt: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            disable_osbypass: false,
            max_wr_osbypass_size: None,
            max_rd_osbypass_size: None,
            cq_overcommit: false,
            domain_cleanup: true,
            system_memcpy: false,
            max_operations: 1 << 20,
            max_buffered_bytes: 256 << 20,
            progress_thread: false,
            peer_timeout: Duration::from_secs(10),
            traffic_class: None,
            same_host_shm: false,
            interfaces: String::new(),
            always_adopt: false,
        }
    }
}

impl Options {
    /// The defaults, changed by the environment.
    pub fn from_env() -> Result<Self> {
        Self::default().with_env()
    }

    /// These settings, changed by the environment.
    pub fn with_env(self) -> Result<Self> {
        self.with(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn with(mut self, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let read = |name: String| {
            let value = variable(&name)?.trim().to_ascii_lowercase();
            (!value.is_empty()).then_some((name, value))
        };
        let text = |name: &str| {
            let from_lpp = || {
                LPP_NAMES
                    .contains(&name)
                    .then(|| read(format!("FI_LPP_{name}")))?
            };
            read(format!("FI_XLIO_{name}")).or_else(from_lpp)
        };
        let wrong = |name: &str, value: &str, wanted: &str| {
            invalid(format!("{name} is {value:?}, but must be {wanted}"))
        };
        for (setting, flag) in [
            (text("DISABLE_OSBYPASS"), &mut self.disable_osbypass),
            (text("CQ_OVERCOMMIT"), &mut self.cq_overcommit),
            (text("DOMAIN_CLEANUP"), &mut self.domain_cleanup),
            (text("SYSTEM_MEMCPY"), &mut self.system_memcpy),
            (text("SAME_HOST_SHM"), &mut self.same_host_shm),
            (text("PROGRESS_THREAD"), &mut self.progress_thread),
            (read("XLIO_ALWAYS_ADOPT".into()), &mut self.always_adopt),
        ] {
            let Some((name, value)) = setting else {
                continue;
            };
            *flag = match value.as_str() {
                "1" | "true" | "yes" | "on" => true,
                "0" | "false" | "no" | "off" => false,
                _ => {
                    return Err(wrong(
                        &name,
                        &value,
                        "1, true, yes, on, 0, false, no or off",
                    ));
                }
            };
        }
        let number = |name: &str, least: usize, most: usize| {
            let parse = |(name, value): (String, String)| {
                let number = match value.strip_prefix("0x") {
                    Some(digits) => usize::from_str_radix(digits, 16),
                    None => value.parse(),
                };
                (number.ok().filter(|number| (least..=most).contains(number))).ok_or_else(|| {
                    wrong(&name, &value, &format!("a number from {least} to {most}"))
                })
            };
            text(name).map(parse).transpose()
        };
        for (name, size) in [
            ("MAX_WR_OSBYPASS_SIZE", &mut self.max_wr_osbypass_size),
            ("MAX_RD_OSBYPASS_SIZE", &mut self.max_rd_osbypass_size),
        ] {
            *size = number(name, 0, usize::MAX)?.or(*size);
        }
        if let Some(most) = number("MAX_OPERATIONS", QUEUE_DEPTH, 1 << 30)? {
            self.max_operations = most;
        }
        if let Some(most) = number("MAX_BUFFERED_BYTES", 1 << 20, 1 << 46)? {
            self.max_buffered_bytes = most;
        }
        if let Some(class) = number("TRAFFIC_CLASS", 0, 255)? {
            self.traffic_class = Some(class as u8);
        }
        if let Some(milliseconds) = number("PEER_TIMEOUT_MS", 100, 86_400_000)? {
            self.peer_timeout = Duration::from_millis(milliseconds as u64);
        }
        self.interfaces = variable("XLIO_INTERFACES").unwrap_or(self.interfaces);
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Options> {
        Options::default()
            .with(|asked| (asked.strip_prefix("FI_XLIO_") == Some(name)).then(|| value.into()))
    }

    #[test]
    fn each_variable_sets_its_field() {
        assert!(with("DISABLE_OSBYPASS", "1").unwrap().disable_osbypass);
        assert!(with("CQ_OVERCOMMIT", "Yes").unwrap().cq_overcommit);
        assert!(!with("DOMAIN_CLEANUP", " false\r").unwrap().domain_cleanup);
        assert!(with("DOMAIN_CLEANUP", "").unwrap().domain_cleanup);
        assert!(with("SYSTEM_MEMCPY", "on").unwrap().system_memcpy);
        assert_eq!(
            with("MAX_WR_OSBYPASS_SIZE", "0x100")
                .unwrap()
                .max_wr_osbypass_size,
            Some(256)
        );
        assert_eq!(
            with("MAX_RD_OSBYPASS_SIZE", "0")
                .unwrap()
                .max_rd_osbypass_size,
            Some(0)
        );
        assert_eq!(
            with("TRAFFIC_CLASS", "104").unwrap().traffic_class,
            Some(104)
        );
        assert_eq!(
            with("PEER_TIMEOUT_MS", "2000")
                .unwrap()
                .peer_timeout
                .as_secs(),
            2
        );
    }

    #[test]
    fn lpp_names_count_where_ours_are_unset() {
        let read = |variables: &[(&str, &str)]| {
            Options::default().with(|asked| {
                let found = variables.iter().find(|(name, _)| *name == asked);
                found.map(|(_, value)| value.to_string())
            })
        };
        for (name, value) in LPP_NAMES.into_iter().zip(["1", "7", "7", "1", "0", "1"]) {
            let (lpp, ours) = (format!("FI_LPP_{name}"), format!("FI_XLIO_{name}"));
            let expected = with(name, value).unwrap();
            assert_ne!(expected, Options::default());
            assert_eq!(read(&[(&lpp, value), (&ours, "")]).unwrap(), expected);
            assert_eq!(read(&[(&lpp, "?"), (&ours, value)]).unwrap(), expected);
            assert!(read(&[(&lpp, "?")]).unwrap_err().to_string().contains(&lpp));
        }
    }

    #[test]
    fn a_wrong_value_is_named() {
        for (name, value) in [("CQ_OVERCOMMIT", "maybe"), ("TRAFFIC_CLASS", "256")] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(
                message.contains(name) && message.contains(value),
                "{message}"
            );
        }
    }
}
