//! The commands on hosts as they are found: behind firewalls, rebooted, without libfabric, on EFA.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use serde_json::{Value, json};
use xlio_tests::{CapabilitySet, Host, Network};

use crate::commands::{DEMO, ID, INFO, MEDIA, Studio};

/// Saves a changed copy of target 0's info as `changed.json`.
fn change_info(
    studio: &Studio,
    change: impl FnOnce(&mut serde_json::Map<String, Value>),
) -> Result<()> {
    let mut info = serde_json::from_str(&fs::read_to_string(studio.path("0.json"))?)?;
    change(&mut info);
    Ok(fs::write(
        studio.path("changed.json"),
        json!(info).to_string(),
    )?)
}

/// What the SDK's `mxlFabricsTargetInfoFromString` keeps.
fn as_the_sdk_has_it(info: &mut serde_json::Map<String, Value>) {
    info.retain(|key, _| !["flowId", "node", "xlio"].contains(&key.as_str()));
}

#[test]
fn an_existing_info_file_is_closed_to_others() -> Result<()> {
    let host = Host::alone()?;
    let studio = Studio::new(Some([&host; 2]), "", MEDIA[0])?;
    let path = studio.path("0.json");
    fs::write(&path, "x".repeat(10_000))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644))?;
    let _target = studio.target(0, "-p tcp")?;
    xlio_tests::wait_until("the info is saved", || {
        Ok(serde_json::from_slice::<Value>(&fs::read(&path)?).is_ok())
    })?;
    assert_eq!(fs::metadata(&path)?.permissions().mode() & 0o777, 0o640);
    Ok(())
}

#[test]
fn the_address_and_the_flows_id_let_nobody_in() -> Result<()> {
    let host = Host::alone()?;
    let studio = Studio::new(Some([&host; 2]), "", MEDIA[0])?;
    let (_generator, mut target) = (studio.generator()?, studio.target(0, "-p tcp")?);
    assert_eq!(
        fs::metadata(studio.path("0.json"))?.permissions().mode() & 0o077,
        0
    );

    change_info(&studio, |info| {
        info["xlio"]["secret"] = json!("0".repeat(32))
    })?;
    studio
        .initiator("-t @changed.json")?
        .wait_for("the secret in the target info is not", 1)?;
    // As release 0.1.0 wrote it for the same target.
    change_info(&studio, |info| {
        let address = info["xlio"]["address"]
            .as_str()
            .and_then(|it| it[6..].parse().ok())
            .unwrap();
        let address = xlio_fabric_abi::socket_address_bytes(address);
        info["fabricAddress"] =
            base64::Engine::encode(&base64::prelude::BASE64_STANDARD, address).into();
        info.remove("xlio");
    })?;
    studio
        .initiator("-t @changed.json")?
        .wait_for("use the info that the target prints now", 1)?;
    change_info(&studio, |info| {
        as_the_sdk_has_it(info);
        let regions = info["regions"].as_array_mut().unwrap();
        regions
            .iter_mut()
            .for_each(|region| region["rkey"] = json!("1"));
    })?;
    studio
        .initiator("-t @changed.json")?
        .wait_for("Not connected", 1)?;

    target.wait_for("Refused an initiator", 2)?;
    let flow = xlio_mxl::Domain::open(studio.path("0"))?.reader(ID.parse()?)?;
    assert!(flow.head()? == 0 && !target.log().contains("Connected"));
    let _initiator = studio.initiator("-t @0.json")?;
    studio.verify(1)
}

#[test]
fn the_secret_outlives_the_domain_or_the_home_directory_but_not_both() -> Result<()> {
    let host = Host::alone()?;
    let studio = Studio::new(Some([&host; 2]), "", MEDIA[2])?;
    let secret = |number| -> Result<Value> {
        drop(studio.target(number, "-p tcp")?);
        let info: Value = fs::read_to_string(studio.path(&format!("{number}.json")))?.parse()?;
        Ok(info["xlio"]["secret"].clone())
    };
    let in_domain = studio.path(&format!(
        "0/.xlio-mxl-key-{}",
        rustix::process::geteuid().as_raw()
    ));
    let first = secret(0)?;
    assert!(first.as_str().is_some_and(|it| it.len() == 32) && secret(1)? != first);
    // A key that others can read may be their choice.
    fs::write(&in_domain, [0; 32])?;
    fs::set_permissions(&in_domain, Permissions::from_mode(0o644))?;
    assert_eq!(secret(0)?, first);
    fs::remove_file(&in_domain)?;
    assert_eq!(secret(0)?, first);
    fs::remove_dir_all(studio.path("state"))?;
    assert_eq!(secret(0)?, first);
    fs::remove_file(&in_domain)?;
    assert_ne!(secret(0)?, first);
    Ok(())
}

#[test]
fn on_tcp_the_keys_for_the_sdks_protocol_outlive_a_restart() -> Result<()> {
    let host = Host::alone()?;
    let studio = Studio::new(Some([&host; 2]), "", MEDIA[1])?;
    let (_generator, target) = (studio.generator()?, studio.target(0, "-p tcp")?);
    change_info(&studio, as_the_sdk_has_it)?;
    let _initiator = studio.initiator("-t @changed.json")?;
    studio.verify(1)?;
    drop(target);
    let mut target = studio.target(0, "-p tcp")?;
    target.wait_for("by the SDK's protocol", 1)?;
    studio.verify(1)
}

#[test]
fn a_firewall_that_opens_only_the_chosen_port_gets_the_sdks_protocol() -> Result<()> {
    let net = Network::new()?;
    let rules = "add table inet t; add chain inet t c { type filter hook input priority 0; }; \
                 add rule inet t c tcp dport != 7001 reject with tcp reset";
    net.server.command("nft").arg(rules).run()?;
    let studio = Studio::new(Some([&net.client, &net.server]), "", MEDIA[0])?;
    let (_generator, mut target) = (studio.generator()?, studio.target(0, "-p tcp -s 7001")?);
    fs::copy(studio.path("0.json"), studio.path("first.json"))?;
    let mut initiator = studio.initiator("-t @first.json")?;
    initiator.wait_for(":7001 by the SDK's protocol", 1)?;
    studio.verify(1)?;

    // A restart alone is no reason to leave the native protocol.
    drop(target);
    net.server.command("nft").words("flush ruleset").run()?;
    initiator.wait_for("Not connected", 2)?;
    target = studio.target(0, "-p tcp -s 7001")?;
    target.wait_for("Connected to tcp://", 1)?;
    studio.verify(1)
}

#[test]
fn shm_crosses_network_namespaces_by_the_sdks_protocol() -> Result<()> {
    let hosts = [Host::alone()?, Host::alone()?];
    let studio = Studio::new(Some(hosts.each_ref()), "", MEDIA[1])?;
    let (_generator, _target) = (studio.generator()?, studio.target(0, "-p shm")?);
    let mut initiator = studio.initiator("-t @0.json")?;
    initiator.wait_for("by the SDK's protocol", 1)?;
    studio.verify(1)?;
    initiator.stop().map(drop)
}

#[test]
fn link_local_addresses_are_listed_and_carry_both_protocols() -> Result<()> {
    let net = Network::new()?;
    for (host, address) in [(&net.client, "fe80::1"), (&net.server, "fe80::2")] {
        host.command("ip")
            .words("-6 address flush dev veth0 scope link")
            .run()?;
        host.command("ip")
            .words(format!("address add {address}/64 dev veth0 nodad"))
            .run()?;
    }
    let studio = Studio::new(Some([&net.client, &net.server]), "", MEDIA[0])?;
    assert!(
        studio
            .run(INFO, "-p tcp")?
            .ends_with(" node fe80::1 dev veth0\n")
    );
    assert_eq!(
        studio.run(INFO, "-n fe80::1%lo")?,
        "No matching interfaces found.\n"
    );
    let (_generator, mut target) = (studio.generator()?, studio.target(0, "-n fe80::2%veth0")?);
    change_info(&studio, as_the_sdk_has_it)?;
    for (info, connected) in [
        ("0", "Connected to tcp://[fe80::1]"),
        ("changed", "by the SDK's protocol\n"),
    ] {
        let initiator = studio.initiator(&format!("-t @{info}.json"))?;
        target.wait_for(connected, 1)?;
        studio.verify(1)?;
        initiator.stop()?;
    }
    Ok(())
}

#[test]
fn without_libfabric_our_ends_work_and_say_what_the_sdks_need() -> Result<()> {
    let host = Host::alone()?;
    let studio = Studio::new(Some([&host; 2]), "", MEDIA[0])?;
    let (_generator, with) = (studio.generator()?, studio.target(0, "-p tcp")?);
    change_info(&studio, as_the_sdk_has_it)?;
    let listing = studio.run(INFO, "-v -n 127.0.0.1")?;
    assert!(
        listing.contains(&format!("{} bytes", u64::MAX))
            && listing.contains("protocols: native, sdk"),
        "{listing}"
    );
    drop(with);

    fs::write(studio.path("lib/libfabric.so.1"), "")?;
    let listing = studio.run(INFO, "-v -n 127.0.0.1")?;
    assert!(
        listing.contains(&format!("{} bytes", xlio_fabric::MAX_TRANSFER))
            && listing.contains("protocols: native\n"),
        "{listing}"
    );
    let refusal = studio.initiator("-t @changed.json")?.finish().unwrap_err();
    assert!(
        refusal.to_string().contains("install libfabric1"),
        "{refusal}"
    );
    let target = studio.target(0, "-p tcp -s 7001")?;
    assert!(
        target.log().contains("install libfabric1")
            && target.log().contains("at tcp://127.0.0.1:7001\n")
    );
    let _initiator = studio.initiator("-t @0.json")?;
    studio.verify(1)
}

#[test]
fn on_a_stand_in_for_efa_a_device_is_chosen_and_read_only_grains_are_sent() -> Result<()> {
    let host = Host::alone()?;
    let studio = Studio::new(Some([&host; 2]), "", MEDIA[0])?;
    let real = host
        .command("cc")
        .arg("-print-file-name=libfabric.so.1")
        .run()?
        .stdout;
    let flags = [
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic",
        &format!("-DREAL={:?}", real.trim()),
    ];
    crate::compile("efa_standin.c", &studio.path("lib/libfabric.so.1"), &flags);
    assert_eq!(
        studio.run(INFO, "-p efa")?,
        "interface efa-0 node fe80::e0 dev rdmap0s0-rdm\ninterface efa-1 node fe80::e1 dev rdmap1s0-rdm\n"
    );
    assert!(
        studio
            .run(INFO, "-p efa -v -n rdmap0s0")?
            .contains("max message:   1048576 bytes")
    );
    assert!(
        studio
            .run(INFO, "-p efa -v -n fe80::e1")?
            .contains("max message:   65536 bytes")
    );

    let (_generator, target) = (studio.generator()?, studio.target(0, "-p efa -n rdmap1s0")?);
    assert!(
        target.log().matches("an endpoint on rdmap1s0").count() == 2
            && !target.log().contains("rdmap0")
    );
    for grain in
        fs::read_dir(studio.path(&format!("source/{}.mxl-flow/grains", ID.to_lowercase())))?
    {
        fs::set_permissions(grain?.path(), Permissions::from_mode(0o444))?;
    }
    change_info(&studio, as_the_sdk_has_it)?;
    for info in ["changed", "0"] {
        let root = studio.path("");
        let root = root.display();
        let command = host
            .command(DEMO)
            .env("LD_LIBRARY_PATH", studio.path("lib"));
        let command = command.words(format!(
            "-i -d {root}source -f {ID} -n fe80::e1 -t @{root}{info}.json"
        ));
        let mut initiator = command.without(CapabilitySet::DAC_OVERRIDE).spawn()?;
        initiator.wait_for_stdout("Connected to")?;
        studio.verify(1)?;
        let output = initiator.stop(xlio_tests::Signal::INT)?;
        assert!(
            output.stderr.contains("refused read-only") && !output.stderr.contains("rdmap0"),
            "{output}"
        );
        assert_eq!(
            output.stdout.contains("by the SDK's protocol"),
            info == "changed"
        );
    }
    Ok(())
}
