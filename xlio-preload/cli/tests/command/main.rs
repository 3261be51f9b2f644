//! The command as a user runs it.

mod daemon;
mod doctor;
mod guides;
mod services;
mod stats;

use std::fs;

use anyhow::Result;
use xlio_tests::{Command, Host, library};

fn xlio<'a>(host: &'a Host, words: &str) -> Command<'a> {
    host.command(env!("CARGO_BIN_EXE_xlio")).words(words)
}

fn run<'a>(host: &'a Host, words: &str) -> Result<Command<'a>> {
    Ok(xlio(host, "run --library").arg(library()?).words(words))
}

#[test]
fn run_accelerates_a_program() -> Result<()> {
    let host = Host::alone()?;
    let mut server = run(
        &host,
        "-i lo:packet --set always_adopt=true -- redis-server --port 5201",
    )?
    .spawn()?;
    server.wait_for_port(5201)?;
    let client = run(
        &host,
        "-i lo:packet --set log.level=details,always_adopt=true -- redis-cli -p 5201 -r 2000 ping",
    )?
    .run()?;
    assert!(
        client.stderr.contains("path=packet interface=lo"),
        "{client}"
    );
    assert!(host.counters()?.tcp_out_segs < 400);
    Ok(())
}

#[test]
fn run_stops_at_a_mistake_and_keeps_a_shells_statuses() -> Result<()> {
    let host = Host::alone()?;
    let mistake = run(&host, "--set wmen=1M -- echo started")?.output()?;
    assert!(
        mistake.stdout.is_empty() && mistake.stderr.contains("wmem"),
        "{mistake}"
    );
    assert_eq!(
        run(&host, "-- /nonexistent")?.output()?.status.code(),
        Some(127)
    );
    assert_eq!(
        run(&host, "-- sh -c")?
            .arg("exit 3")
            .output()?
            .status
            .code(),
        Some(3)
    );
    Ok(())
}

#[test]
fn run_warns_of_static_and_go_programs_only() -> Result<()> {
    let host = Host::alone()?;
    let go = r#"__attribute__((used, section(".go.buildinfo"))) char info[32] = "x";"#;
    for (name, extra, flag, warning) in [
        ("a", "", "-static", "statically linked"),
        ("b", go, "-O", "a Go program"),
        ("c", "", "-O", ""),
    ] {
        fs::write(
            host.dir().join("main.c"),
            format!("{extra} int main(void) {{ return 0; }}"),
        )?;
        host.command("cc")
            .args(["main.c", flag, "-o", name])
            .run()?;
        let output = run(&host, &format!("-- ./{name}"))?.run()?;
        assert!(
            output.stderr.contains(warning) && output.stderr.is_empty() == warning.is_empty(),
            "{output}"
        );
    }
    Ok(())
}

#[test]
fn config_shows_origins_and_its_json_loads_again() -> Result<()> {
    let host = Host::alone()?;
    let show = |words| {
        xlio(&host, words)
            .env("XLIO_TCP_SEND_BUFFER_SIZE", "2 MiB")
            .run()
    };
    assert!(
        show("config show")?
            .stdout
            .contains("network.protocols.tcp.wmem = 2097152 (XLIO_TCP_SEND_BUFFER_SIZE)\n")
    );
    fs::write(
        host.dir().join("all.json"),
        show("config show --json")?.stdout,
    )?;
    let program = run(&host, "-- true")?.env("XLIO_CONFIG_FILE", "all.json");
    assert_eq!(program.run()?.stderr, "");
    let checked = xlio(&host, "config check all.json").run()?.stdout;
    assert!(
        checked.starts_with("network.protocols.tcp.wmem = 2097152 (all.json:")
            && checked.ends_with(")\nall.json is valid\n"),
        "{checked}"
    );

    fs::write(
        host.dir().join("bad.json"),
        "{\n\"core\": {\"quick_int\": true}}",
    )?;
    let refused = xlio(&host, "config check bad.json").output()?;
    assert!(
        !refused.status.success()
            && refused.stderr.contains("bad.json:2")
            && refused.stderr.contains("quick_init"),
        "{refused}"
    );
    Ok(())
}

#[test]
fn the_manual_and_completions_cover_the_subcommands() -> Result<()> {
    let host = Host::alone()?;
    let page = xlio(&host, "man").run()?.stdout;
    for part in [".TH xlio 1", "XLIO CONFIG CHECK", r"\-\-prometheus"] {
        assert!(page.contains(part), "{part}");
    }
    let script = xlio(&host, "completions bash").run()?.stdout
        + "\nCOMP_WORDS=(xlio do); COMP_CWORD=1; _xlio xlio do xlio; echo $COMPREPLY";
    fs::write(host.dir().join("script"), script)?;
    assert_eq!(host.command("bash").arg("script").run()?.stdout, "doctor\n");
    Ok(())
}

#[test]
fn run_lets_the_last_setting_win_and_children_find_a_relative_file() -> Result<()> {
    let host = Host::alone()?;
    fs::write(
        host.dir().join("a.json"),
        r#"{"network.protocols.ip.mtu": 1400}"#,
    )?;
    let shown = run(
        &host,
        "-i eth9 --set wmem=8M --set wmem=4K,cpu_affinity=0,2 -- bash -c",
    )?
    .args(["cd /; \"$0\" config show; true", env!("CARGO_BIN_EXE_xlio")])
    .env("XLIO_INLINE_CONFIG", "wmem=1M; tcp.mss=900")
    .env("XLIO_CONFIG_FILE", "a.json")
    .run()?;
    for line in [
        "wmem = 4096 ",
        "mss = 900 ",
        "mtu = 1400 ",
        "cpu_affinity = \"0,2\"",
    ] {
        assert!(shown.stdout.contains(line), "{line}: {shown}");
    }
    assert!(shown.stderr.contains("no interface eth9"), "{shown}");
    let mistake = run(&host, "--set wmem=x -- true")?.output()?;
    assert!(mistake.stderr.contains("error: --set: "), "{mistake}");
    Ok(())
}

#[test]
fn size_computes_the_models_and_refuses_nonsense() -> Result<()> {
    let host = Host::alone()?;
    let model: serde_json::Value = serde_json::from_str(
        &xlio(&host, "size --gbps 100 --queues 512 --json")
            .run()?
            .stdout,
    )?;
    assert_eq!(
        [&model["software_bytes"], &model["flex_bytes"]],
        [89_544_708, 852_660]
    );
    assert_eq!(model["breakdown"]["transmit_rings"]["flex_bytes"], 32_256);
    let text = xlio(&host, "size --gbps 400 --queues 512").run()?;
    assert!(
        text.stdout.contains("3,429,060") && text.stdout.contains("48.92"),
        "{text}"
    );
    let refused = xlio(&host, "size --gbps nan --queues 512").output()?;
    assert!(
        !refused.status.success() && refused.stderr.contains("0.1 to 1600 Gb/s"),
        "{refused}"
    );
    Ok(())
}
