//! Why a service is not accelerated: `xlio doctor` on a process or a unit, true reasons, and the guides.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xlio_tests::{CapabilitySet, Command, Host, Network, Process, library};

use crate::{run, xlio};

const SYSTEMD: &str = include_str!("../../../../docs/systemd.md");
const TROUBLESHOOTING: &str = include_str!("../../../../docs/troubleshooting.md");

fn blocks<'a>(guide: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    let fenced = guide.split("```").skip(1).step_by(2);
    fenced.filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// A shell in mount and PID namespaces of its own, with the commands installed. Nothing is there for
/// `sudo` and `systemctl` to do.
fn shell<'a>(host: &'a Host, script: &str) -> Result<Command<'a>> {
    let (command, root) = (env!("CARGO_BIN_EXE_xlio"), env!("CARGO_MANIFEST_DIR"));
    let install = format!(
        "mkdir -p bin; cp '{command}' '{}' bin; PATH=$PWD/bin:$PATH; mount -t tmpfs none /etc/systemd/system
         mount -t tmpfs none /usr/share; mkdir /usr/share/xlio; cp -r '{root}/../systemd' /usr/share/xlio
         ln -sf libxlio.so bin/libxlio.so.3; units=/etc/systemd/system/redis-server.service.d; mkdir $units
         printf '[Service]\\nEnvironment=LD_LIBRARY_PATH=%s\\n' $PWD/bin >$units/search.conf
         sudo() {{ \"$@\"; }}; systemctl() {{ :; }}\n",
        library()?.display()
    );
    let shell = host
        .command("unshare")
        .words("--pid --fork --mount-proc sh -ec");
    Ok(shell.arg(install + script))
}

#[test]
fn the_systemd_guide_works_and_has_the_doctors_own_lines() -> Result<()> {
    let net = Network::new()?;
    let before = shell(&net.server, "xlio doctor redis-server")?.output()?;
    ensure!(
        !before.status.success() && before.stdout.contains("does not set LD_PRELOAD"),
        "{before}"
    );
    let commands = blocks(SYSTEMD, "sh").next().context("no commands")?;
    let linked = shell(&net.server, commands)?.run()?.stdout;
    ensure!(
        linked.contains("preload ready") && linked.contains("local   ready"),
        "{linked}"
    );

    let lines = blocks(SYSTEMD, "ini").next().context("no drop-in")?;
    let fixes: Vec<_> = linked
        .lines()
        .filter_map(|line| line.trim().strip_prefix("fix: "))
        .collect();
    assert_eq!(fixes, Vec::from_iter(lines.lines().skip(2)));
    let edit = |text: String| {
        fs::write(
            net.server.dir().join("override.conf"),
            text.replace("eth0", "veth0"),
        )?;
        let script = "cp override.conf /etc/systemd/system/redis-server.service.d; xlio doctor --json -u redis-server";
        let output = shell(
            &net.server,
            &format!("{{ {commands} }} >/dev/null; {script}"),
        )?
        .output()?;
        anyhow::Ok((
            output.status.success(),
            serde_json::from_str::<Value>(&output.stdout)?,
        ))
    };
    // As an editor on another system saves it.
    let saved = format!(
        "\u{feff}{}",
        lines
            .replace("AF_NETLINK ", "AF_NETLINK \\\n# why\n  ")
            .replace('\n', "\r\n")
    );
    let (is_sound, findings) = edit(saved)?;
    ensure!(
        is_sound && findings["rings"]["ready"] == true,
        "{findings:#}"
    );
    let (is_sound, findings) = edit(format!(
        "{lines}SystemCallFilter=~memfd_create\nEnvironment=XLIO_MTU=big"
    ))?;
    assert!(
        !is_sound
            && findings["config"]["notes"][0]
                .to_string()
                .contains("XLIO_MTU"),
        "{findings:#}"
    );
    assert_eq!(
        findings["local"]["problems"][0]["fix"],
        "SystemCallFilter=memfd_create"
    );
    Ok(())
}

#[test]
fn the_doctor_knows_where_a_drop_in_would_do_nothing() -> Result<()> {
    let host = Host::alone()?;
    let absent = "printf '[Service]\\nEnvironment=LD_PRELOAD=libxlio.so.0' >$units/xlio.conf; xlio doctor redis-server";
    for (script, problem) in [
        (absent, "does not find libxlio.so.0"),
        ("xlio doctor postgresql", "only groups other units"),
    ] {
        let output = shell(&host, script)?.output()?;
        ensure!(
            !output.status.success() && output.stdout.contains(problem),
            "{output}"
        );
    }
    Ok(())
}

#[test]
fn the_troubleshooting_guide_works() -> Result<()> {
    let host = Host::alone()?;
    let start = "xlio run -- redis-server --save '' --bind 127.0.0.1 >/dev/null &
                 until redis-cli ping >/dev/null 2>&1; do sleep 0.02; done
                 redis-cli -r -1 -i 0.001 ping >pongs &
                 until [ $(wc -l <pongs) -gt 200 ]; do sleep 0.02; done\n";
    let commands: String = blocks(TROUBLESHOOTING, "sh").collect();
    let output = shell(&host, &format!("touch pongs; {start}{commands}"))?.run()?;
    let shown = blocks(TROUBLESHOOTING, "text").flat_map(str::lines).skip(2);
    for reason in shown.filter_map(|line| line.rsplit("  ").next()) {
        // Once from each command.
        ensure!(
            output.stdout.matches(reason).count() == 2,
            "{reason}: {output}"
        );
    }
    ensure!(output.stderr.contains("path="), "{output}");
    Ok(())
}

/// A program that connects to itself, runs `body` on the connection `fd`, and waits.
fn program(host: &Host, name: &str, declarations: &str, body: &str) -> Result<Process> {
    let source = format!(
        "#include <netinet/in.h>\n#include <stdio.h>\n#include <sys/syscall.h>\n#include <unistd.h>\n{declarations}
         int main(void) {{
             struct sockaddr_in to = {{AF_INET, 0, {{htonl(INADDR_LOOPBACK)}}}};
             int listener = socket(AF_INET, SOCK_STREAM, 0), fd = socket(AF_INET, SOCK_STREAM, 0);
             listen(listener, 1), getsockname(listener, (void *)&to, &(socklen_t){{sizeof to}});
             connect(fd, (void *)&to, sizeof to);
             {body};
             puts(\"ready\"), fflush(stdout), pause();
         }}"
    );
    fs::write(host.dir().join("main.c"), source)?;
    host.command("cc").args(["main.c", "-o", name]).run()?;
    let mut process = host.command(host.dir().join(name)).preload().spawn()?;
    process.wait_for_stdout("ready")?;
    Ok(process)
}

#[test]
fn reasons_are_true_of_programs_that_the_library_cannot_follow() -> Result<()> {
    let host = Host::alone()?;
    let go = r#"__attribute__((used, section(".go.buildinfo"))) char info[32] = "x";"#;
    let child = "fdopen(dup(fd), \"r\"); if (fork()) return pause(); printf(\"%d \", getpid())";
    for (name, declarations, body, reason) in [
        ("go", go, "", "a Go program"),
        (
            "ring",
            "",
            "syscall(SYS_io_uring_setup, 8, (char[120]){0})",
            "uses io_uring",
        ),
        (
            "option",
            "",
            "setsockopt(fd, IPPROTO_TCP, 10, &(int){9999}, 4)",
            "it has TCP_WINDOW_CLAMP",
        ),
        (
            "raw",
            "",
            "syscall(SYS_write, fd, \"x\", 1)",
            "raw system calls",
        ),
        ("child", "", child, "stdio uses it"),
        ("quiet", "", "", "XLIO_ADOPT_AFTER"),
    ] {
        let process = program(&host, name, declarations, body)?;
        let id = process
            .stdout()
            .split(' ')
            .next()
            .and_then(|id| id.parse().ok());
        let id = id.unwrap_or(process.id());
        for command in ["stats -p", "doctor"] {
            let said = xlio(&host, &format!("{command} {id}")).output()?;
            let blames_traffic = said.stdout.contains("too few");
            ensure!(
                said.stdout.contains(reason) && blames_traffic == (name == "quiet"),
                "{name}: {said}"
            );
        }
    }
    Ok(())
}

/// As most Go programs are.
#[test]
fn stats_does_not_advise_preloading_a_static_program() -> Result<()> {
    let host = Host::alone()?;
    let source = r#"#include <unistd.h>
        int main(void) { return write(1, "ready\n", 6) + pause(); }"#;
    fs::write(host.dir().join("main.c"), source)?;
    host.command("cc").words("main.c -static -o main").run()?;
    let mut process = host.command(host.dir().join("main")).preload().spawn()?;
    process.wait_for_stdout("ready")?;
    let said = xlio(&host, &format!("stats -p {}", process.id())).output()?;
    ensure!(
        said.stderr.contains("statically linked") && !said.stderr.contains("xlio run"),
        "{said}"
    );
    Ok(())
}

#[test]
fn the_doctor_finds_a_lost_preload_missing_capabilities_and_the_policy() -> Result<()> {
    let net = Network::new()?;
    let sleeper =
        "import socket, time; s = socket.socket(); print('ready', flush=True); time.sleep(80)";
    let examine = |command: Command<'_>| {
        let mut process = command
            .args(["/usr/bin/python3", "-S", "-c", sleeper])
            .spawn()?;
        process.wait_for_stdout("ready")?;
        // From another network namespace.
        let output = xlio(&net.client, &format!("doctor --pid {}", process.id())).output()?;
        anyhow::Ok((process.stderr(), output))
    };
    let (warning, lost) = examine(run(&net.server, "-- env -i")?)?;
    ensure!(
        warning.contains("/usr/bin/python3 is started without LD_PRELOAD"),
        "{warning}"
    );
    ensure!(
        !lost.status.success() && lost.stdout.contains("the library is not loaded"),
        "{lost}"
    );

    let shaper = "qdisc add dev veth0 root tbf rate 1gbit burst 1mb latency 1s";
    net.server.command("tc").words(shaper).run()?;
    let (_, lacking) = examine(run(&net.server, "-i veth0 --")?.without(CapabilitySet::NET_RAW))?;
    let has = |text| lacking.stdout.contains(text);
    ensure!(
        !lacking.status.success()
            && has("preload ready")
            && has("lacks CAP_NET_RAW")
            && has("tbf on veth0"),
        "{lacking}"
    );
    let (warning, sound) = examine(run(&net.server, "-i veth0 -- env")?)?;
    ensure!(
        warning.is_empty() && sound.status.success(),
        "{warning}{sound}"
    );

    std::os::unix::fs::symlink("/bin/true", net.server.dir().join("pg_ctlcluster"))?;
    let postgres = run(&net.server, "-- ./pg_ctlcluster 15 main start")?.run()?;
    ensure!(
        postgres
            .stderr
            .contains("/etc/postgresql/VERSION/CLUSTER/environment"),
        "{postgres}"
    );
    for (words, error) in [
        ("4194305", "there is no process"),
        ("none.service", "there is no systemd unit"),
    ] {
        let output = xlio(&net.server, &format!("doctor {words}")).output()?;
        ensure!(
            !output.status.success() && output.stderr.contains(error),
            "{output}"
        );
    }
    Ok(())
}
