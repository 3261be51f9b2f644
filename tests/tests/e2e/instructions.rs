//! What the stack costs in instructions and allocations, which a busy machine does not change.

use anyhow::{Result, ensure};
use xlio_tests::{Host, cargo};

const MESSAGES: f64 = 100_000.0;

#[test]
fn a_message_stays_within_its_instructions_and_allocates_nothing() -> Result<()> {
    let mut build = cargo();
    build.args(
        "build --release -p xlio-netstack --example stack_bench --message-format=json".split(' '),
    );
    // The counts are those of the profile that is shipped.
    build
        .env_remove("CARGO_PROFILE_RELEASE_LTO")
        .env_remove("CARGO_PROFILE_RELEASE_CODEGEN_UNITS");
    let built = build.output()?;
    ensure!(
        built.status.success(),
        "{}",
        String::from_utf8_lossy(&built.stderr)
    );
    let messages =
        serde_json::Deserializer::from_slice(&built.stdout).into_iter::<serde_json::Value>();
    let programs =
        messages.filter_map(|message| Some(message.ok()?["executable"].as_str()?.to_owned()));
    let (program, host) = (programs.last().unwrap_or_default(), Host::alone()?);
    let count = |open: u32, in_use: u32| {
        let callgrind = host
            .command("valgrind")
            .words("--tool=callgrind --toggle-collect=*counted*");
        let output = callgrind
            .arg(&program)
            .words(format!("{open} {in_use} {MESSAGES}"))
            .run()?;
        assert_eq!(output.stdout, "{\"allocations\": 0}\n");
        let total = output
            .stderr
            .split("Collected : ")
            .nth(1)
            .and_then(|rest| rest.lines().next());
        anyhow::Ok(total.unwrap_or_default().parse::<f64>()? / MESSAGES)
    };
    let (one, many_open, all_in_use) = (count(1, 1)?, count(10_000, 1)?, count(10_000, 10_000)?);
    // It is 950 on x86-64. The rest is room for other compilers and C libraries.
    let limit = if cfg!(target_arch = "x86_64") {
        1010.0
    } else {
        1300.0
    };
    assert!((300.0..limit).contains(&one), "{one}");
    assert!(
        many_open < one * 1.05 && all_in_use < one * 1.2,
        "{one}, {many_open} and {all_in_use}"
    );
    Ok(())
}
