//! `cargo install` and `cargo xtask dist`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use xlio_tests::{Host, cargo, library};

use crate::outside::{Outside, output};

/// Runs a server and a client with the command in `prefix`. Returns the library that it preloaded.
fn accelerates(prefix: &Path, cache: &Path) -> Result<PathBuf> {
    let host = Host::alone()?;
    let run = |words| {
        host.command(prefix.join("bin/xlio"))
            .env("XDG_CACHE_HOME", cache)
            .words("run -i lo:packet --set always_adopt=true --")
            .words(words)
    };
    let mut server = run("redis-server --port 5201").spawn()?;
    server.wait_for_port(5201)?;
    let client = run("redis-cli -p 5201 -r 1000 ping").run()?;
    assert_eq!((client.stdout.lines().count(), &*client.stderr), (1000, ""));
    assert!(host.counters()?.tcp_out_segs < 400);
    let stats = host
        .command(prefix.join("bin/xlio_stats"))
        .words(format!("-c 1 -v 3 -p {}", server.id()))
        .run()?;
    assert!(stats.stdout.contains("interface=lo path=packet"), "{stats}");
    Ok(run("printenv LD_PRELOAD").run()?.stdout.trim().into())
}

/// One test, so that the command is built once.
#[test]
fn cargo_install_the_tarball_and_the_debian_package_each_accelerate() -> Result<()> {
    let outside = Outside::new("install")?;
    let [installed, cache, dist] = ["installed", "cache", "dist"].map(|it| outside.dir.join(it));
    output(
        cargo()
            .current_dir(&outside.dir)
            .args([
                "install",
                "--debug",
                "--locked",
                "--git",
                &outside.url(),
                "xlio-cli",
                "--root",
            ])
            .arg(&installed)
            .env("CARGO_INCREMENTAL", "0")
            .env("CARGO_TARGET_DIR", outside.target("command")?)
            .env("LIBXLIO_TARGET_DIR", outside.target("library")?),
    )?;
    outside.forget_sources();
    let unpacked = accelerates(&installed, &cache)?;
    assert!(unpacked.starts_with(&cache), "{unpacked:?}");
    fs::write(&unpacked, "damaged")?;
    assert_eq!(accelerates(&installed, &cache)?, unpacked);

    let products = installed.join("bin");
    fs::copy(library()?, products.join("libxlio.so"))?;
    let mxl = std::env::current_exe()?.with_file_name("libmxl_fabrics.so");
    output(
        Command::new("strip")
            .arg(mxl)
            .arg("-o")
            .arg(products.join("libmxl-fabrics.so.1")),
    )?;
    let mut xtask = Command::new(env!("CARGO_BIN_EXE_xtask"));
    let made = output(
        xtask
            .args(["dist", "--from"])
            .arg(products)
            .arg("--out")
            .arg(&dist),
    )?;
    let (tarball, package) = made.trim().split_once('\n').context("not two packages")?;
    let [from_tarball, from_package] = ["tarball", "package"].map(|it| outside.dir.join(it));
    fs::create_dir(&from_tarball)?;
    output(
        Command::new("tar")
            .args(["--strip-components=1", "-xf", tarball, "-C"])
            .arg(&from_tarball),
    )?;
    installs_in_a_clean_root(package, &from_package)?;
    for prefix in [from_tarball, from_package.join("usr")] {
        assert_eq!(
            accelerates(&prefix, &cache)?,
            prefix.canonicalize()?.join("lib/libxlio.so.3")
        );
        for file in [
            "share/man/man1/xlio.1",
            "share/xlio/systemd/xlio.conf",
            "share/xlio/xlio_config_schema.json",
        ] {
            assert!(prefix.join(file).is_file(), "{file}");
        }
        links_by_soname(
            &prefix,
            "libxlio.so.3",
            "share/doc/xlio/examples/ultra_server.c",
        )?;
        // A stand-in for the SDK's file, whose flags must come with ours.
        let libmxl = "Name: libmxl\nDescription: MXL\nVersion: 1.2.0\nCflags: -DFROM_LIBMXL=0\n";
        fs::write(prefix.join("lib/pkgconfig/libmxl.pc"), libmxl)?;
        let program = "#include <mxl/fabrics.h>\nint main(void) { return mxlFabricsFreeInterfaceList(FROM_LIBMXL); }";
        fs::write(prefix.join("mxl.c"), program)?;
        links_by_soname(&prefix, "libmxl-fabrics.so.1", "mxl.c")?;
    }
    output(dpkg(&from_package).args(["--purge", "xlio"]))?;
    assert!(!from_package.join("usr/bin/xlio").exists());
    Ok(())
}

const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

fn dpkg(root: &Path) -> Command {
    let mut dpkg = Command::new("dpkg");
    dpkg.env("PATH", SYSTEM_PATH)
        .arg(format!("--root={}", root.display()));
    dpkg.args(["--force-not-root", "--log=/dev/null"]);
    dpkg
}

/// The root has nothing but the libraries of the packages that ours depends on, and a socket program.
fn installs_in_a_clean_root(package: &str, root: &Path) -> Result<()> {
    let depends = output(Command::new("dpkg-deb").args(["--field", package, "Depends"]))?;
    let depends = Vec::from_iter(
        depends
            .split(',')
            .filter_map(|it| it.split_whitespace().next()),
    );
    let query = |words: &[&str]| output(Command::new("dpkg-query").args(words).args(&depends));
    let status = "Package: ${Package}\nStatus: ${Status}\nVersion: ${Version}\nArchitecture: ${Architecture}\n\n";
    for directory in ["var/lib/dpkg", "proc"] {
        fs::create_dir_all(root.join(directory))?;
    }
    fs::write(
        root.join("var/lib/dpkg/status"),
        query(&["--show", "--showformat", status])?,
    )?;
    let files = query(&["--listfiles"])?;
    let libraries = files
        .lines()
        .filter(|it| it.contains(".so.") && Path::new(it).is_file());
    output(
        Command::new("cp")
            .args(["-L", "--parents"])
            .args(libraries)
            .arg(root),
    )?;
    // Where /usr is merged, the dynamic linker is listed under it and looked for outside.
    for directory in ["lib", "lib64"] {
        let _ = std::os::unix::fs::symlink(format!("usr/{directory}"), root.join(directory));
    }
    fs::copy(env!("CARGO_BIN_EXE_xtask"), root.join("xtask"))?;
    output(dpkg(root).args(["--install", package]))?;

    let host = Host::alone()?;
    let probe = |words: &str| {
        let script = format!(
            "mount --rbind /proc proc && exec chroot . /usr/bin/xlio run -- /xtask probe {words}"
        );
        let shell = host.command("unshare").words("--mount --wd").arg(root);
        // The probe has rustix's inline system calls, and uses none on its sockets.
        let shell = shell.env("XLIO_CHECK_INLINE_CALLS", "0");
        shell.env("PATH", SYSTEM_PATH).args(["sh", "-c", &script])
    };
    let mut server = probe("echo 127.0.0.1:5201").spawn()?;
    server.wait_for_stdout("ready")?;
    assert_eq!(probe("ping tcp 0 127.0.0.1:5201").run()?.stderr, "");
    assert!(host.counters()?.tcp_out_segs < 400);
    Ok(())
}

fn links_by_soname(prefix: &Path, soname: &str, example: &str) -> Result<()> {
    let mut query = Command::new("pkg-config");
    query.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"));
    let flags = output(
        query
            .args(["--cflags", "--libs"])
            .args(soname.split('.').next()),
    )?;
    output(
        Command::new("cc")
            .current_dir(prefix)
            .arg(example)
            .args(flags.split_whitespace()),
    )?;
    let mut program = Command::new(prefix.join("a.out"));
    program.env("LD_LIBRARY_PATH", prefix.join("lib"));
    let loaded = output(program.env("LD_TRACE_LOADED_OBJECTS", "1"))?;
    assert!(
        loaded.contains(&format!("{soname} => {}", prefix.display())),
        "{loaded}"
    );
    Ok(())
}
