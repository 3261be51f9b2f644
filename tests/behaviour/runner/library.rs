//! What the library shows of itself to a program that has no use for it.

use std::collections::BTreeSet;
use std::path::Path as FilePath;
use std::process::Command;

use xlio_tests::{Host, Path, library};

use crate::catalogue::program;

fn exports(file: &FilePath) -> BTreeSet<String> {
    let listing = Command::new("nm")
        .args(["-D", "--defined-only", "-j"])
        .arg(file)
        .output()
        .unwrap();
    assert!(listing.status.success(), "nm cannot read {file:?}");
    let name = |line: &str| line.split('@').next().unwrap().to_owned();
    String::from_utf8(listing.stdout)
        .unwrap()
        .lines()
        .map(name)
        .collect()
}

#[test]
fn exports_only_the_names_that_it_replaces_and_its_own() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps
        .split_whitespace()
        .find(|word| word.ends_with("/libc.so.6"))
        .unwrap();
    let (ours, libc) = (exports(library().unwrap()), exports(libc.as_ref()));
    let others = [
        "xlio_",
        "io_uring_",
        "__asan_default_options",
        "__gmon_start__",
    ];
    let foreign: Vec<_> = ours
        .difference(&libc)
        .filter(|name| !others.iter().any(|prefix| name.starts_with(prefix)))
        .collect();
    assert!(foreign.is_empty(), "{foreign:?}");
    for name in [
        "socket",
        "fcntl64",
        "sendfile64",
        "preadv64v2",
        "__poll_chk",
        "__recvfrom_chk",
    ] {
        assert!(ours.contains(name), "{name} is missing");
    }
}

#[test]
fn prints_nothing_by_default() {
    let host = Host::alone().unwrap();
    let output = host
        .command(program())
        .arg("list")
        .path(Path::Packet)
        .run()
        .unwrap();
    assert!(!output.stdout.is_empty());
    assert_eq!(output.stderr, "");
}
