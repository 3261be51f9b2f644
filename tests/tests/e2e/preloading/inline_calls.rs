//! Programs with system calls that bypass the C library give the kernel's results.

use std::path::PathBuf;

use anyhow::Result;
use xlio_tests::{Family, Network, Path, Process, library};

use crate::ultra::c_program;
use crate::{PORT, counted, probe, start_echo};

/// A client with an echo server on the other host, and a preloaded one on its own.
struct Rig {
    _servers: [Process; 2],
    net: Network,
}

impl Rig {
    fn new() -> Result<Self> {
        let net = Network::new()?;
        let near = probe(&net.client, format!("echo 127.0.0.1:{PORT}")).path(Path::Local);
        let _servers = [start_echo(crate::echo(&net))?, start_echo(near)?];
        Ok(Self { _servers, net })
    }

    fn build(&self, name: &str, flags: &str) -> Result<PathBuf> {
        let source = "tests/tests/e2e/preloading/inline.c";
        let built = c_program(&self.net.client, source, &format!("-O2 {flags}"))?;
        let named = built.with_file_name(name);
        std::fs::rename(built, &named)?;
        Ok(named)
    }

    /// Runs a client on the kernel, a ring and shared memory. It must exchange its bytes on the latter two
    /// if `is_accelerated`, and its log must have `reason`.
    fn check(&self, words: (&PathBuf, &str), is_accelerated: bool, reason: &str) -> Result<()> {
        let far = self.net.server.ip(Family::V4).to_string();
        for (path, ip) in [
            (Path::Kernel, &*far),
            (Path::Packet, &*far),
            (Path::Local, "127.0.0.1"),
        ] {
            let client = self.net.client.command(words.0).arg(ip).words(words.1);
            let client = client.path(path).env("XLIO_TRACELEVEL", "details");
            let (output, sent) = counted(&self.net.client, client)?;
            if path != Path::Kernel {
                let log = output.stderr;
                assert_eq!(sent.tcp_out_segs < 3000, is_accelerated, "{path}: {log}");
                assert!(log.contains(reason), "{path}: {log}");
            }
        }
        Ok(())
    }
}

#[test]
fn a_program_that_has_them_stays_on_the_kernel() -> Result<()> {
    let rig = Rig::new()?;
    for flags in ["", "-O0 -no-pie -fno-asynchronous-unwind-tables"] {
        let reason = "the program makes system calls without the C library (";
        rig.check((&rig.build("program", flags)?, ""), false, reason)?;
    }
    Ok(())
}

#[test]
fn those_that_cannot_reach_a_socket_cost_nothing() -> Result<()> {
    let rig = Rig::new()?;
    rig.check((&rig.build("program", "-DHARMLESS")?, ""), true, "")
}

#[test]
fn a_library_that_brings_them_later_finds_the_socket_handed_back() -> Result<()> {
    let rig = Rig::new()?;
    let loader = rig.build("loader", "-DLOADER=0")?;
    for (flags, function) in [("-DCONSTRUCTOR", ""), ("-nostartfiles", "finish")] {
        let plugin = rig.build("plugin.so", &format!("-DPLUGIN -shared -fPIC {flags}"))?;
        let arguments = format!("{} {function}", plugin.display());
        rig.check((&loader, &arguments), true, "plugin.so makes system calls")?;
    }
    let loader = rig.build("loader", "-DLOADER=RTLD_DEEPBIND")?;
    rig.check((&loader, "./plugin.so finish"), true, "RTLD_DEEPBIND")
}

#[test]
fn functions_that_a_later_library_finds_with_rtld_next_lose_nothing() -> Result<()> {
    let rig = Rig::new()?;
    let loader = rig.build("loader", "-DLOADER=0")?;
    // The flags of the library, whether it is preloaded, and whether the socket stays accelerated.
    for (flags, is_preloaded, is_accelerated) in [
        ("", false, true),
        ("", true, true),
        ("-DWRAPS=connect", false, true),
        ("-DWRAPS=connect", true, false),
        ("-DWRAPS=send -Wl,--hash-style=sysv", true, false),
    ] {
        let source = "tests/tests/e2e/preloading/next.c";
        let next = c_program(&rig.net.client, source, &format!("-shared -fPIC {flags}"))?;
        let second = is_preloaded.then(|| next.display().to_string());
        for preload in ["".into(), library()?.display().to_string()] {
            let client = (rig.net.client.command("env"))
                .arg(format!(
                    "LD_PRELOAD={preload} {}",
                    second.as_deref().unwrap_or("")
                ))
                .arg(&loader)
                .words(format!(
                    "{} {} finish",
                    rig.net.server.ip(Family::V4),
                    next.display()
                ))
                .env("XLIO_TRACELEVEL", "details");
            let (output, sent) = counted(&rig.net.client, client.path(Path::Packet))?;
            let (log, is_ours) = (output.stderr, !preload.is_empty());
            assert_eq!(
                sent.tcp_out_segs < 3000,
                is_ours && is_accelerated,
                "{flags}: {log}"
            );
            assert_eq!(
                log.contains("with RTLD_NEXT"),
                is_ours && !is_accelerated,
                "{flags}: {log}"
            );
        }
    }
    Ok(())
}

#[test]
fn loading_a_large_library_does_not_wait_for_its_search() -> Result<()> {
    let rig = Rig::new()?;
    for (loader, plugin, adoptions) in [("", "-DCONSTRUCTOR", 1), ("-DGOES_ON", "-DHARMLESS", 2)] {
        let loader = rig.build("loader", &format!("-DLOADER=0 {loader}"))?;
        rig.build(
            "plugin.so",
            &format!("-DPLUGIN -DLARGE -shared -fPIC {plugin}"),
        )?;
        let client = (rig.net.client.command(loader))
            .words("127.0.0.1 ./plugin.so")
            .env("XLIO_TRACELEVEL", "details");
        let log = client.path(Path::Local).run()?.stderr;
        let (_, after) = log.split_once("path=local").unwrap_or_default();
        assert!(after.contains("is being searched"), "{log}");
        assert_eq!(log.matches("path=local").count(), adoptions, "{log}");
    }
    Ok(())
}

#[test]
fn a_user_can_vouch_for_a_program() -> Result<()> {
    let rig = Rig::new()?;
    let loader = rig.build("loader", "-DLOADER=RTLD_DEEPBIND")?;
    rig.build("plugin.so", "-DPLUGIN -shared -fPIC")?;
    let client = (rig.net.client.command(loader))
        .words("127.0.0.1 ./plugin.so")
        .env("XLIO_TRACELEVEL", "details")
        .env("XLIO_CHECK_INLINE_CALLS", "0");
    let (output, sent) = counted(&rig.net.client, client.path(Path::Local))?;
    assert!(sent.tcp_out_segs < 3000, "{}", output.stderr);
    assert!(
        !output.stderr.contains("RTLD_DEEPBIND"),
        "{}",
        output.stderr
    );
    Ok(())
}

#[test]
fn forks_search_their_code_once_and_leave_it_on_disk() -> Result<()> {
    let rig = Rig::new()?;
    let client = (rig.net.client)
        .command(rig.build("large", "-DHARMLESS -DLARGE")?)
        .arg(rig.net.server.ip(Family::V4).to_string());
    let (output, sent) = counted(&rig.net.client, client.path(Path::Packet))?;
    let numbers = output.stdout.split_whitespace().map(str::parse::<u64>);
    let numbers = numbers.collect::<Result<Vec<_>, _>>()?;
    assert!(sent.bypassed());
    assert!(numbers[0] > 32 << 20 && numbers[2] < 4 << 20, "{numbers:?}");
    assert!(numbers[1] < 16 << 10, "{numbers:?}");
    Ok(())
}

#[test]
fn the_search_harms_no_program_that_uses_the_dynamic_linker() -> Result<()> {
    let rig = Rig::new()?;
    rig.build(
        "plugin.so",
        "-DPLUGIN -DHARMLESS -DSPARE_PAGES -shared -fPIC",
    )?;
    let source = "tests/tests/e2e/preloading/linker.c";
    let program = c_program(&rig.net.client, source, "-pthread -Wno-unused-parameter")?;
    for (case, is_accelerated, reason) in [
        ("dlvsym", true, "with dlvsym"),
        ("work", false, "is being searched"),
        ("dlsym", true, ""),
        ("fork", false, "was in the dynamic linker"),
        ("seccomp", true, "seccomp filter"),
        ("protected", false, "plugin.so cannot be read"),
        ("descriptor", true, ""),
    ] {
        rig.check((&program, case), is_accelerated, reason)?;
    }
    Ok(())
}
