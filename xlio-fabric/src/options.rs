//! The settings of a domain.

use std::time::Duration;

use crate::error::{Result, invalid};

/// The settings of a domain. [`Options::from_env`] reads each from the variable `FI_XLIO_` plus
/// its name in capitals, unless another is given here.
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
    /// Accept more operations than their completion queue has room for. The queue then grows, up
    /// to [`MAX_COMPLETIONS`](crate::MAX_COMPLETIONS).
    pub cq_overcommit: bool,
    /// Closing a domain closes whatever is open in it, and does not answer "busy".
    pub domain_cleanup: bool,
    /// Always copy with libc's `memcpy`. Otherwise large writes to a mapping bypass the cache.
    pub system_memcpy: bool,
    /// How long a peer that owes an answer may be silent. `FI_XLIO_PEER_TIMEOUT_MS`.
    pub peer_timeout: Duration,
    /// The IP traffic class (DSCP times four) of `tcp` connections, and of `verbs` connections
    /// over RoCEv2.
    pub traffic_class: Option<u8>,
    /// Let this user's peers in this network namespace reach a `tcp` endpoint through `shm`. An
    /// accelerated endpoint always does.
    pub same_host_shm: bool,
    /// The interfaces on which `tcp` uses the user-space stack, as in `XLIO_INTERFACES`.
    pub interfaces: String,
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
            peer_timeout: Duration::from_secs(10),
            traffic_class: None,
            same_host_shm: false,
            interfaces: String::new(),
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
        let text = |name: &str| {
            let value = variable(&format!("FI_XLIO_{name}"))?;
            Some(value.trim().to_ascii_lowercase()).filter(|value| !value.is_empty())
        };
        let wrong = |name: &str, value: &str, wanted: &str| {
            invalid(format!("FI_XLIO_{name} is {value:?}, but must be {wanted}"))
        };
        for (name, flag) in [
            ("DISABLE_OSBYPASS", &mut self.disable_osbypass),
            ("CQ_OVERCOMMIT", &mut self.cq_overcommit),
            ("DOMAIN_CLEANUP", &mut self.domain_cleanup),
            ("SYSTEM_MEMCPY", &mut self.system_memcpy),
            ("SAME_HOST_SHM", &mut self.same_host_shm),
        ] {
            *flag = match text(name).as_deref() {
                None => *flag,
                Some("1" | "true" | "yes" | "on") => true,
                Some("0" | "false" | "no" | "off") => false,
                Some(value) => {
                    return Err(wrong(name, value, "1, true, yes, on, 0, false, no or off"));
                }
            };
        }
        let number = |name: &str, least: usize, most: usize| {
            let parse = |value: String| {
                let number = match value.strip_prefix("0x") {
                    Some(digits) => usize::from_str_radix(digits, 16),
                    None => value.parse(),
                };
                (number.ok().filter(|number| (least..=most).contains(number)))
                    .ok_or_else(|| wrong(name, &value, &format!("a number from {least} to {most}")))
            };
            text(name).map(parse).transpose()
        };
        for (name, size) in [
            ("MAX_WR_OSBYPASS_SIZE", &mut self.max_wr_osbypass_size),
            ("MAX_RD_OSBYPASS_SIZE", &mut self.max_rd_osbypass_size),
        ] {
            *size = number(name, 0, usize::MAX)?.or(*size);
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
