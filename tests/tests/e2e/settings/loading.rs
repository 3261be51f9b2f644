//! What a preloaded program does with its configuration before `main`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use anyhow::Result;
use xlio_tests::{Host, require_root};

#[test]
fn a_mistake_stops_the_program() -> Result<()> {
    let host = Host::alone()?;
    fs::write(
        host.dir().join("xlio.json"),
        "{\n\"monitor\": { \"log\": { \"levle\": 1 } } }",
    )?;
    let echo = host
        .command("echo")
        .arg("main")
        .preload()
        .env("XLIO_CONFIG_FILE", "xlio.json")
        .output()?;
    assert_eq!(
        (
            echo.status.code(),
            &*echo.stdout,
            echo.stderr.lines().count()
        ),
        (Some(255), "", 1),
        "{echo}"
    );
    assert!(
        echo.stderr.contains("xlio.json:2") && echo.stderr.contains("monitor.log.level"),
        "{echo}"
    );
    Ok(())
}

#[test]
fn a_key_without_effect_warns_once() -> Result<()> {
    let echo = Host::alone()?
        .command("echo")
        .arg("main")
        .preload()
        .env("XLIO_FORK", "0")
        .run()?;
    assert_eq!(
        (&*echo.stdout, echo.stderr.lines().count()),
        ("main\n", 1),
        "{echo}"
    );
    assert!(
        echo.stderr.contains("fork_support is accepted, no effect"),
        "{echo}"
    );
    Ok(())
}

/// Runs a copy of itself that becomes `nobody`.
#[test]
fn a_setuid_program_ignores_the_environment() -> Result<()> {
    if std::env::var_os("AS_COPY").is_some() {
        println!(
            "mtu={}",
            xlio_config::load()?.settings.network.protocols.ip.mtu
        );
        return Ok(());
    }
    if !require_root("setuid") {
        return Ok(());
    }
    // The system's temporary directory is often mounted nosuid.
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let copy = dir.path().join("copy");
    let host = Host::alone()?;
    // Copying in this process would let a concurrent fork hold the file open for writing.
    host.command("cp")
        .arg(std::env::current_exe()?)
        .arg(&copy)
        .run()?;
    chown(&copy, Some(65534), None)?;
    for (mode, obeyed) in [(0o755, true), (0o4755, false)] {
        fs::set_permissions(&copy, Permissions::from_mode(mode))?;
        let run = host
            .command(&copy)
            .words("a_setuid_program --nocapture")
            .env("AS_COPY", "1")
            .env("XLIO_MTU", "1234")
            .run()?;
        assert_eq!(run.number_after("mtu=")? == 1234.0, obeyed, "{run}");
    }
    Ok(())
}
