//! `cargo xtask dist`: a tarball that works wherever it is unpacked, and a Debian package.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{execute, root};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SONAME: &str = "libxlio.so.3";
pub const MXL_SONAME: &str = "libmxl-fabrics.so.1";
/// The release of the MXL SDK whose interface that library has.
const MXL_VERSION: &str = "1.2.0";

/// Built files, and the directory that each goes to.
const PRODUCTS: &[(&str, &str)] = &[("xlio", "bin"), ("xlio_stats", "bin")];

/// The same for `xlio-fabric`. With `--from`, those that are absent are left out.
pub const FABRIC_PRODUCTS: &[(&str, &str)] = &[
    ("libxlio-fi.so", "lib/libfabric"),
    (MXL_SONAME, "lib"),
    ("mxl-fabrics-demo", "bin"),
    ("mxl-fabrics-info", "bin"),
    ("mxl-flow", "bin"),
];

/// Files and directories of the repository, and where each goes.
const SOURCES: &[(&str, &str)] = &[
    (
        "xlio-config/xlio_config_schema.json",
        "share/xlio/xlio_config_schema.json",
    ),
    ("xlio-preload/include", "include"),
    ("xlio-preload/systemd", "share/xlio/systemd"),
    ("xlio-preload/examples", "share/doc/xlio/examples"),
    ("README.md", "share/doc/xlio/README.md"),
    ("docs", "share/doc/xlio/docs"),
    ("LICENSE-MIT", "share/doc/xlio/LICENSE-MIT"),
    ("LICENSE-APACHE", "share/doc/xlio/LICENSE-APACHE"),
];

/// The same, for the Debian package alone: these name `/usr/bin`.
const DEBIAN_SOURCES: &[(&str, &str)] = &[
    (
        "xlio-preload/cli/systemd/xlio-daemon.service",
        "usr/lib/systemd/system/xlio-daemon.service",
    ),
    (
        "xlio-preload/cli/systemd/tmpfiles.conf",
        "usr/lib/tmpfiles.d/xlio.conf",
    ),
];

/// What `xlio` prints, and where it goes.
const PRINTED: &[(&str, &str)] = &[
    ("man", "share/man/man1/xlio.1"),
    ("completions bash", "share/bash-completion/completions/xlio"),
    ("completions zsh", "share/zsh/vendor-completions/_xlio"),
    (
        "completions fish",
        "share/fish/vendor_completions.d/xlio.fish",
    ),
];

#[derive(clap::Args)]
pub struct Options {
    /// Package the products in this directory instead of building them
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// Where the packages go [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let built = match &options.from {
        Some(directory) => directory.clone(),
        None => crate::build()?.with_file_name(""),
    };
    let out = options.out.clone().unwrap_or(root().join("target/dist"));
    let name = format!("xlio-{VERSION}-{}-linux", std::env::consts::ARCH);
    let work = out.join(format!(".work-{}", std::process::id()));
    let tarball = out.join(format!("{name}.tar.gz"));
    let made = (|| {
        stage(&built, &work.join(&name))?;
        execute(
            Command::new("tar")
                .args([
                    "--owner=0",
                    "--group=0",
                    "--sort=name",
                    "--mode=go=rX",
                    "-czf",
                ])
                .arg(&tarball)
                .arg("-C")
                .args([&work, Path::new(&name)]),
        )?;
        println!("{}", tarball.display());
        fs::rename(work.join(&name), work.join("usr"))?;
        debian(&work, &out)
    })();
    let _ = fs::remove_dir_all(work);
    made
}

/// Fills a prefix, such as `/usr`.
fn stage(built: &Path, prefix: &Path) -> Result<()> {
    let is_built = |(name, _): &&(&str, &str)| built.join(name).exists();
    for (name, directory) in PRODUCTS
        .iter()
        .chain(FABRIC_PRODUCTS.iter().filter(is_built))
    {
        copy(&built.join(name), &prefix.join(directory).join(name))?;
    }
    copy(&built.join("libxlio.so"), &prefix.join("lib").join(SONAME))?;
    symlink(SONAME, prefix.join("lib/libxlio.so"))?;
    for (from, to) in SOURCES {
        copy(&root().join(from), &prefix.join(to))?;
    }
    for (arguments, to) in PRINTED {
        write(
            &prefix.join(to),
            output(Command::new(built.join("xlio")).args(arguments.split(' ')))?,
        )?;
    }
    symlink("xlio.1", prefix.join("share/man/man1/xlio_stats.1"))?;
    if built.join(MXL_SONAME).exists() {
        symlink(MXL_SONAME, prefix.join("lib/libmxl-fabrics.so"))?;
        copy(
            &root().join("xlio-fabric/mxl/c/include"),
            &prefix.join("include"),
        )?;
        pkg_config(
            prefix,
            "mxl-fabrics",
            MXL_VERSION,
            "The MXL Fabrics API",
            "libmxl",
        )?;
    }
    pkg_config(
        prefix,
        "xlio",
        VERSION,
        "Sockets on a user-space TCP and UDP stack",
        "",
    )
}

fn pkg_config(
    prefix: &Path,
    library: &str,
    version: &str,
    description: &str,
    requires: &str,
) -> Result<()> {
    write(
        &prefix.join(format!("lib/pkgconfig/lib{library}.pc")),
        format!(
            "prefix=${{pcfiledir}}/../..\nlibdir=${{prefix}}/lib\nincludedir=${{prefix}}/include\n\n\
             Name: lib{library}\nDescription: {description}\nVersion: {version}\n\
             Requires: {requires}\nLibs: -L${{libdir}} -l{library}\nCflags: -I${{includedir}}\n"
        ),
    )
}

/// With all of Conflicts, Replaces and Provides, dpkg removes them and what depends on them stays.
const NVIDIA_PACKAGES: &str = "libxlio, libxlio-dev, libxlio-utils";

/// Packs a tree that has `usr`.
fn debian(tree: &Path, out: &Path) -> Result<()> {
    let architecture = output(Command::new("dpkg").arg("--print-architecture"))
        .context("the tarball is made, but a Debian package needs dpkg")?;
    let architecture = architecture.trim();
    // Symbol versions follow the C library that it was built with.
    let libc = output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    let libc = libc.trim().trim_start_matches("glibc ");
    write(
        &tree.join("DEBIAN/control"),
        format!(
            "Package: xlio\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: XLIO in Rust\n\
             Section: net\nPriority: optional\nDepends: libc6 (>= {libc}), libgcc-s1\n\
             Suggests: libfabric1\n\
             Conflicts: {NVIDIA_PACKAGES}\nReplaces: {NVIDIA_PACKAGES}\nProvides: {NVIDIA_PACKAGES}\n\
             Description: sockets on a user-space TCP and UDP stack\n \
             Preload libxlio.so, and an unmodified program's traffic bypasses the kernel.\n \
             An independent implementation of the interface of NVIDIA's XLIO.\n"
        ),
    )?;
    write(
        &tree.join("DEBIAN/triggers"),
        "activate-noawait ldconfig\n".into(),
    )?;
    copy(
        &root().join("LICENSE-MIT"),
        &tree.join("usr/share/doc/xlio/copyright"),
    )?;
    for (from, to) in DEBIAN_SOURCES {
        copy(&root().join(from), &tree.join(to))?;
    }
    // Whatever the umask is.
    execute(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(tree))?;
    let package = out.join(format!("xlio_{VERSION}_{architecture}.deb"));
    output(
        Command::new("dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "--build"])
            .args([tree, &package]),
    )?;
    println!("{}", package.display());
    Ok(())
}

fn output(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

fn write(path: &Path, contents: String) -> Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    if from.is_dir() {
        return fs::read_dir(from)?.try_for_each(|entry| {
            let name = entry?.file_name();
            copy(&from.join(&name), &to.join(name))
        });
    }
    to.parent().map(fs::create_dir_all).transpose()?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    let mode = if to.parent().is_some_and(|it| it.ends_with("bin")) {
        0o755
    } else {
        0o644
    };
    Ok(fs::set_permissions(to, Permissions::from_mode(mode))?)
}
