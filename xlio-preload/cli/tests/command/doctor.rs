//! `xlio doctor`.

use anyhow::Result;
use rustix::thread::CapabilitySet;
use serde_json::Value;
use xlio_tests::{Command, Network, Path, is_real_root, library, require_root};

use crate::xlio;

fn backend(command: Command<'_>, name: &str) -> Result<Value> {
    let findings: Value = serde_json::from_str(&command.output()?.stdout)?;
    Ok(findings["interfaces"][0]["backends"][name].clone())
}

#[test]
fn it_names_what_is_missing_and_its_fix_works() -> Result<()> {
    let net = Network::new()?;
    let doctor = || xlio(&net.client, "doctor --json veth0");
    assert_eq!(backend(doctor(), "packet")?["ready"], true);
    assert_eq!(backend(doctor(), "xdp")?["ready"], is_real_root());
    let lacking = backend(doctor().without(CapabilitySet::NET_RAW), "packet")?;
    assert_eq!(
        lacking["problems"][0]["missing"],
        "this process lacks CAP_NET_RAW"
    );

    net.client
        .command("ip")
        .words("link set veth0 down")
        .run()?;
    let text = xlio(&net.client, "doctor veth0").output()?;
    assert!(
        !text.status.success() && text.stdout.contains("packet  no: it is down"),
        "{text}"
    );
    let down = backend(doctor(), "packet")?;
    let fix = down["problems"][0]["fix"].as_str().unwrap_or_default();
    net.client
        .command("env")
        .words(fix.trim_start_matches("sudo "))
        .run()?;
    assert_eq!(backend(doctor(), "packet")?["ready"], true);

    let unknown = xlio(&net.client, "doctor eth9").output()?;
    assert!(unknown.stderr.contains("there are lo, veth0"), "{unknown}");
    Ok(())
}

#[test]
fn it_reports_what_the_policy_keeps_on_the_kernel() -> Result<()> {
    let net = Network::new()?;
    let doctor = || {
        let command = xlio(&net.client, "doctor veth0 --library").arg(library()?);
        anyhow::Ok(command.run()?.stdout)
    };
    // In a user namespace, the programs on its cgroup are hidden from it.
    assert_eq!(
        doctor()?.contains("policy  nothing filters"),
        is_real_root()
    );

    let rules = "table inet f {
        chain i {
            type filter hook input priority 0; policy drop
            tcp dport 80 quota over 1 mbytes drop
            ct state established accept
            limit rate 3/minute log
        }
        chain n { type nat hook postrouting priority 0; masquerade; }
    }";
    net.client.command("nft").arg(rules).run()?;
    let shaper = "qdisc add dev veth0 root tbf rate 1gbit burst 1mb latency 1s";
    net.client.command("tc").words(shaper).run()?;
    let text = doctor()?;
    for finding in [
        "first packets, since the host has a firewall",
        "against a quota: rule 3 of chain `inet f i`",
        "tbf on veth0",
        "(NAT)",
    ] {
        assert!(text.contains(finding), "{finding}: {text}");
    }
    // No established flow reaches these.
    assert!(
        !text.contains("limits its rate") && !text.contains("drops"),
        "{text}"
    );

    let unprivileged = xlio(&net.client, "doctor --json veth0").without(CapabilitySet::NET_ADMIN);
    let findings: Value = serde_json::from_str(&unprivileged.output()?.stdout)?;
    assert_eq!(
        findings["interfaces"][0]["policy"][0]["cause"],
        "unreadable"
    );
    Ok(())
}

#[test]
fn it_sees_that_xdp_is_taken() -> Result<()> {
    if !require_root("xdp") {
        return Ok(());
    }
    let talker = crate::stats::Talker::start(Path::Xdp, "")?;
    let taken = backend(xlio(&talker.net.client, "doctor --json veth0"), "xdp")?;
    assert_eq!(
        taken["problems"][0]["missing"],
        "an XDP program is attached already"
    );
    Ok(())
}

#[test]
fn its_self_test_passes_on_the_software_adapter_and_names_a_fault() -> Result<()> {
    let net = Network::builder().adapters().build()?;
    let doctor = |words| net.on_adapters(xlio(&net.server, words), false);
    assert_eq!(
        backend(doctor("doctor --json veth0")?, "mlx5")?["ready"],
        true
    );
    let healthy = doctor("doctor --self-test veth0")?.run()?;
    assert_eq!(healthy.stdout.matches("\nok  ").count(), 43, "{healthy}");
    assert!(net.adapters()?.record(0).received > 15_000);

    net.adapters()?.inject(0, |faults| {
        faults.refuse = Some((xlio_tests::Operation::Rule, 1))
    });
    let faulty = doctor("doctor --self-test veth0")?.output()?;
    let names_it = faulty
        .stdout
        .contains("FAILED  plain, copying rule: cannot make a steering rule");
    assert!(!faulty.status.success() && names_it, "{faulty}");
    let other = doctor("doctor --self-test lo")?.output()?;
    assert!(other.stderr.contains("not on an NVIDIA adapter"), "{other}");
    Ok(())
}
