//! `monitor.log`.

use anyhow::Result;
use xlio_tests::{Host, Network, Path};

use crate::{echo, ping, start_echo};

/// A setting that makes any program log one warning.
const WARNING: &str = "quick_init=on";

#[test]
fn level() -> Result<()> {
    let net = Network::new()?;
    let _server = start_echo(echo(&net))?;
    let lines = [
        "no effect",
        "acceleration_control.interfaces = ",
        "path=packet",
    ];
    for (level, expected) in [
        ("error", [false; 3]),
        ("warn", [true, false, false]),
        ("details", [true; 3]),
    ] {
        let client = ping(&net, "tcp")
            .path(Path::Packet)
            .env("XLIO_INLINE_CONFIG", WARNING);
        let client = client.env("XLIO_TRACELEVEL", level).run()?;
        assert_eq!(
            lines.map(|line| client.stderr.contains(line)),
            expected,
            "{client}"
        );
    }
    Ok(())
}

#[test]
fn file_path() -> Result<()> {
    let host = Host::alone()?;
    let program = host
        .command("true")
        .preload()
        .env("XLIO_INLINE_CONFIG", WARNING)
        .env("XLIO_LOG_FILE", "log.%d")
        .spawn()?;
    let log = host.dir().join(format!("log.{}", program.id()));
    assert_eq!(program.wait()?.success()?.stderr, "");
    assert!(std::fs::read_to_string(log)?.contains("no effect"));
    Ok(())
}

#[test]
fn a_relative_file_path_ignores_chdir() -> Result<()> {
    let host = Host::alone()?;
    let script = "import os, socket; os.mkdir('away'); os.chdir('away'); socket.create_server(('127.0.0.1', 80))";
    crate::matrix::logged(
        host.command("python3")
            .args(["-c", script])
            .path(Path::Packet),
    )
    .run()?;
    assert!(std::fs::read_to_string(host.dir().join("xlio.log"))?.contains("127.0.0.1:80"));
    Ok(())
}

#[test]
fn details() -> Result<()> {
    let host = Host::alone()?;
    for details in 0..=3 {
        let program = host
            .command("true")
            .preload()
            .env(
                "XLIO_INLINE_CONFIG",
                format!("{WARNING}, details={details}"),
            )
            .spawn()?;
        let id = program.id().to_string();
        let line = program.wait()?.stderr;
        let numbers: Vec<_> = line
            .split(|c: char| !c.is_ascii_digit())
            .filter(|word| !word.is_empty())
            .collect();
        // The main thread's id is the process's.
        assert_eq!(
            numbers.iter().filter(|number| **number == id).count(),
            details.min(2),
            "{line}"
        );
        assert_eq!(numbers.len() > 2, details == 3, "{line}");
    }
    Ok(())
}

#[test]
fn colors() -> Result<()> {
    let host = Host::alone()?;
    let preload = format!("LD_PRELOAD={}", xlio_tests::library()?.display());
    for colors in [true, false] {
        let on_terminal = host
            .command("python3")
            .args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]);
        let on_terminal = on_terminal.args(["env", "-u", "NO_COLOR", &preload, "true"]);
        let run = on_terminal
            .env("XLIO_INLINE_CONFIG", format!("{WARNING}, colors={colors}"))
            .run()?;
        assert_eq!(
            (
                run.stdout.contains("no effect"),
                run.stdout.contains('\x1b')
            ),
            (true, colors),
            "{run}"
        );
    }
    let to_file = host
        .command("true")
        .preload()
        .env("XLIO_INLINE_CONFIG", WARNING)
        .run()?;
    assert!(!to_file.stderr.contains('\x1b'));
    Ok(())
}
