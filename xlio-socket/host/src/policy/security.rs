//! Security modules that judge packets by their labels: SELinux and Smack.
//!
//! A packet gets its label from a `SECMARK` rule, from labelled IPsec, or from a CIPSO or CALIPSO
//! option. The first two keep a flow on the kernel as any such rule or policy does, and the last
//! shows on the socket. All other packets of a flow have one label, so the kernel's verdict on its
//! first packets holds for the rest.

use crate::Shadow;

/// Whether SELinux has a policy loaded, or Smack is active.
pub(super) fn checks_packets() -> bool {
    let label = |file| std::fs::read_to_string(format!("/proc/thread-self/attr/{file}"));
    label("smack/current").is_ok() || label("current").is_ok_and(|it| is_selinux_context(&it))
}

/// AppArmor uses the same file, and SELinux says `kernel` until it has a policy.
fn is_selinux_context(label: &str) -> bool {
    label.split(':').count() >= 3 && !label.contains([' ', '/'])
}

/// Whether the peer's packets are labelled, or the kernel puts options in the socket's own, as
/// NetLabel has it do.
pub(super) fn is_labelled(shadow: Shadow<'_>) -> bool {
    let has = |level, name| match shadow.get_bytes(level, name, &mut [0]) {
        Ok(len) => len > 0,
        Err(error) => error.raw_os_error() == Some(libc::ERANGE),
    };
    has(libc::IPPROTO_IP, libc::IP_OPTIONS)
        || has(libc::IPPROTO_IPV6, libc::IPV6_HOPOPTS)
        // SELinux gives a socket that is not connected a placeholder.
        || has(libc::SOL_SOCKET, libc::SO_PEERSEC) && shadow.remote().is_ok()
}

#[test]
fn only_selinux_has_contexts() {
    assert!(is_selinux_context("system_u:system_r:httpd_t:s0\0"));
    for other in ["kernel\0", "unconfined\n", ":ns:profile (enforce)\n"] {
        assert!(!is_selinux_context(other), "{other}");
    }
}
