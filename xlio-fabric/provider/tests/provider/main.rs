//! Debian's libfabric programs on `libxlio-fi.so`, and its tables called directly.

mod tables;

use anyhow::Result;
use xlio_tests::{Command, Family, Host, Network};

/// A libfabric program that finds the provider built with this test.
fn program<'a>(host: &'a Host, name: &str) -> Result<Command<'a>> {
    let link = host.dir().join("libxlio-fi.so");
    if !link.exists() {
        std::os::unix::fs::symlink(
            std::env::current_exe()?.with_file_name("libxlio_fi.so"),
            link,
        )?;
    }
    Ok(host.command(name).env("FI_PROVIDER_PATH", host.dir()))
}

/// Runs `fi_pingpong` with its data check, on each way that a message can travel.
fn pingpong(server: &Host, client: &Host, mode: &str, variables: &[(&str, &str)]) -> Result<()> {
    // Both ends spin, so two pairs at once would wait a time slice for each message.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    for (port, size, rounds) in [(47001, 64, 200), (47002, 20_000, 5), (47003, 1 << 20, 2)] {
        let command = |host| {
            let command = program(host, "fi_pingpong")?
                .words(format!("-p xlio -e rdm -c -m {mode} -S {size} -I {rounds}"));
            anyhow::Ok(
                variables
                    .iter()
                    .fold(command, |command, (name, value)| command.env(name, value)),
            )
        };
        let mut listener = command(server)?.words(format!("-B {port}")).spawn()?;
        listener.wait_for_port(port)?;
        let output = command(client)?
            .words(format!("-P {port} {}", server.ip(Family::V4)))
            .run()?;
        assert!(output.stdout.contains(&format!("={rounds} ")), "{output}");
        listener.wait()?.success()?;
    }
    Ok(())
}

#[test]
fn fi_info_lists_it_and_its_parameters() -> Result<()> {
    let host = Host::alone()?;
    let listing = program(&host, "fi_info")?.words("-p xlio").run()?.stdout;
    assert!(
        listing.contains("provider: xlio") && listing.contains("FI_EP_RDM"),
        "{listing}"
    );
    for unsupported in ["-t FI_EP_MSG", "-c FI_COLLECTIVE"] {
        assert!(
            program(&host, "fi_info")?
                .words(format!("-p xlio {unsupported}"))
                .run()
                .is_err()
        );
    }
    let parameters = program(&host, "fi_info")?.words("-g XLIO").run()?.stdout;
    for name in [
        "DISABLE_OSBYPASS",
        "MAX_WR_OSBYPASS_SIZE",
        "MAX_RD_OSBYPASS_SIZE",
        "CQ_OVERCOMMIT",
        "DOMAIN_CLEANUP",
        "SYSTEM_MEMCPY",
    ] {
        assert!(
            parameters.contains(&format!("FI_XLIO_{name}")),
            "{parameters}"
        );
    }
    Ok(())
}

#[test]
fn fi_pingpong_uses_shared_memory_on_one_host() -> Result<()> {
    for mode in ["msg", "tagged"] {
        let host = Host::alone()?;
        pingpong(&host, &host, mode, &[])?;
        // That leaves only its control connections.
        assert!(host.counters()?.by_kernel() < 200, "{:?}", host.counters()?);
    }
    Ok(())
}

#[test]
fn fi_pingpong_uses_tcp_between_hosts() -> Result<()> {
    let net = Network::new()?;
    pingpong(&net.server, &net.client, "tagged", &[])?;
    assert!(net.client.counters()?.by_kernel() > 200);
    Ok(())
}

#[test]
fn fi_pingpong_uses_the_stack_on_an_accelerated_interface() -> Result<()> {
    let net = Network::new()?;
    pingpong(
        &net.server,
        &net.client,
        "msg",
        &[
            ("XLIO_INTERFACES", "veth0:packet"),
            ("XLIO_ALWAYS_ADOPT", "1"),
        ],
    )?;
    assert!(
        net.client.counters()?.by_kernel() < 100,
        "{:?}",
        net.client.counters()?
    );
    Ok(())
}

#[test]
fn a_wrong_setting_is_named() -> Result<()> {
    let host = Host::alone()?;
    let command = || {
        anyhow::Ok(
            program(&host, "fi_pingpong")?
                .words("-p xlio -e rdm")
                .env("FI_XLIO_CQ_OVERCOMMIT", "perhaps"),
        )
    };
    let mut server = command()?.spawn()?;
    server.wait_for_port(47592)?;
    command()?.arg("127.0.0.1").output()?;
    let log = server.wait()?.stderr;
    assert!(
        log.contains("FI_XLIO_CQ_OVERCOMMIT is \"perhaps\""),
        "{log}"
    );
    Ok(())
}

#[test]
fn only_interfaces_on_one_subnet_share_a_fabric() -> Result<()> {
    let net = Network::builder().links(2).build()?;
    let fabrics = |name: &str, value: &str| {
        let command = program(&net.client, "fi_info")?.words("-p xlio -a FI_SOCKADDR_IN");
        let output = command.env(name, value).output()?;
        let names = output
            .stdout
            .lines()
            .filter_map(|line| line.trim().strip_prefix("fabric: "));
        anyhow::Ok(names.collect::<Vec<_>>().join(" ") + &output.stderr)
    };
    assert_eq!(
        fabrics("FI_XLIO_TRANSPORT", " TCP ")?,
        "198.18.0.0/24 198.18.1.0/24 127.0.0.0/8"
    );
    assert_eq!(
        fabrics("XLIO_INTERFACES", "veth1:packet")?,
        "198.18.1.0/24 198.18.0.0/24 127.0.0.0/8"
    );
    assert_eq!(fabrics("FI_XLIO_IFACE", "veth1")?, "198.18.1.0/24");
    for (name, value) in [
        ("FI_XLIO_IFACE", "eth9"),
        ("FI_XLIO_TRANSPORT", "udp"),
        ("FI_XLIO_TRANSPORT", "verbs"),
    ] {
        let complaint = fabrics(name, value)?;
        assert!(
            complaint.contains(&format!("{name} is {value:?}")),
            "{complaint}"
        );
    }
    Ok(())
}

#[test]
fn an_lpp_parameter_that_cannot_act_says_so() -> Result<()> {
    let host = Host::alone()?;
    let idle = [
        "SYSTEM_MEMCPY",
        "DISABLE_OSBYPASS",
        "MAX_WR_OSBYPASS_SIZE",
        "MAX_RD_OSBYPASS_SIZE",
        "MAX_EAGER_SIZE",
    ];
    let command = || {
        let command = program(&host, "fi_pingpong")?.words("-p xlio -e rdm -I 1 -S 1");
        let names = idle.iter().chain(&["CQ_OVERCOMMIT", "DOMAIN_CLEANUP"]);
        anyhow::Ok(names.fold(command, |command, name| {
            command.env(format!("FI_LPP_{name}"), "1")
        }))
    };
    let mut server = command()?.spawn()?;
    server.wait_for_port(47592)?;
    let log = command()?.arg("127.0.0.1").run()?.stderr;
    for name in idle {
        assert!(
            log.contains(&format!("FI_LPP_{name} has no effect")),
            "{log}"
        );
    }
    assert_eq!(log.lines().count(), idle.len(), "{log}");
    Ok(())
}
