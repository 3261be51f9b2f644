//! Debian's PostgreSQL, which forks a process for each connection.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use xlio_tests::{Host, Path, require_root};

const CLIENTS: usize = 70;

#[test]
fn seventy_backends_take_shared_memory() -> Result<()> {
    if !require_root("the server's user") {
        return Ok(());
    }
    let host = Host::alone()?;
    let directory = host.dir().join("open");
    fs::create_dir(&directory)?;
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o1777))?;
    fs::write(directory.join("query"), "SELECT 1;")?;
    // Debian keeps the server's programs off `PATH`.
    let versions = fs::read_dir("/usr/lib/postgresql")?.flatten();
    let programs = versions.map(|entry| entry.path().join("bin")).max();
    let programs = programs.context("PostgreSQL is not installed")?;
    let command = |user, path, words: &str| {
        let command = host.command_as(user, path, &format!("{}/{words}", programs.display()))?;
        let command = command.env("PGHOST", "127.0.0.1").env("PGUSER", "postgres");
        anyhow::Ok(command.env("PGDATA", directory.join("data")))
    };

    command("postgres", Path::Kernel, "initdb --no-sync --auth trust")?.run()?;
    let server = command("postgres", Path::Local, "postgres -F -k")?.arg(&directory);
    let mut server = server.spawn()?;
    server.wait_for("it is ready", |it| it.stderr().contains("ready to accept"))?;
    let pgbench = format!("pgbench -n -M prepared -c {CLIENTS} -t 500 -f open/query");
    let pgbench = command("www-data", Path::Local, &pgbench)?.env("XLIO_TRACELEVEL", "details");
    let before = host.counters()?;
    let output = pgbench.run();
    let segments = host.counters().map(|after| (after - before).tcp_out_segs);
    // Killing it would leave its shared memory behind.
    server.stop(Signal::INT)?.success()?;

    let (output, segments) = (output?, segments?);
    ensure!(
        output.stdout.contains("processed: 35000/35000"),
        "{}",
        output.stdout
    );
    // The kernel alone would send 70,000.
    let moved = output.stderr.matches("path=local").count();
    ensure!(
        moved >= CLIENTS && segments < 35_000,
        "{moved} moved, {segments} segments\n{}",
        output.stderr
    );
    Ok(())
}
