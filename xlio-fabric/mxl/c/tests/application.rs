//! A C program on the library, beside a stand-in for the SDK's `libmxl`.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use xlio_mxl::{Definition, Domain, WriterOptions};
use xlio_tests::Host;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const VIDEO: &str = include_str!("../../tests/mxl/samples/video.flow_def.json");
const AUDIO: &str = include_str!("../../tests/mxl/samples/audio.flow_def.json");

fn library() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("libmxl_fabrics.so"))
}

#[test]
fn it_carries_each_medium_and_gets_the_sdks_status_for_each_mistake() -> Result<()> {
    let (host, domains) = (Host::alone()?, tempfile::tempdir_in("/dev/shm")?);
    std::os::unix::fs::symlink(library()?, host.dir().join("libmxl-fabrics.so.1"))?;
    for arguments in [
        format!("{ROOT}/tests/libmxl.c -shared -fPIC -o libmxl.so.1"),
        format!(
            "{ROOT}/tests/application.c -Wextra -pedantic -L. -l:libmxl.so.1 -l:libmxl-fabrics.so.1"
        ),
    ] {
        let cc = host
            .command("cc")
            .words(format!("-Wall -Werror -I{ROOT}/include {arguments}"));
        cc.run()?;
    }
    let video = VIDEO
        .replace("1920", "96")
        .replace("1080", "8")
        .replace("v210", "v210a");
    // The library reads these names in /proc/self/maps.
    let paths = ["the source", "the copy"].map(|name| domains.path().join(name));
    let mut writers = Vec::new();
    for path in &paths {
        fs::create_dir(path)?;
        for flow in [&video, AUDIO] {
            writers.push(
                Domain::open(path)?.writer(&Definition::parse(flow)?, WriterOptions::default())?,
            );
        }
    }
    let application = host
        .command(host.dir().join("a.out"))
        .args(paths)
        .args([&video, AUDIO]);
    let application = application
        .env("LD_LIBRARY_PATH", host.dir())
        .env("XDG_STATE_HOME", host.dir());
    let output = application.env("MXL_LOG_LEVEL", "info").run()?;
    assert!(output.stdout.ends_with("passed\n"), "{output}");
    let connections = ["Connected(", "ConnectedBySdk("].map(|it| output.stderr.matches(it).count());
    assert_eq!(connections, [4, 2], "{output}");
    Ok(())
}

#[test]
fn it_exports_the_25_functions_of_its_header_which_is_also_cpp() -> Result<()> {
    let (host, header) = (Host::alone()?, format!("{ROOT}/include/mxl/fabrics.h"));
    host.command("c++")
        .words("-Wall -Wextra -Werror -pedantic -fsyntax-only -x c++")
        .arg(&header)
        .run()?;
    let symbols = host
        .command("nm")
        .words("-D --defined-only -j")
        .arg(library()?)
        .run()?
        .stdout;
    let header = fs::read_to_string(header)?;
    let declared: BTreeSet<_> = (header.lines())
        .filter_map(|line| line.strip_prefix("mxlStatus ")?.split('(').next())
        .collect();
    let exported = symbols
        .lines()
        .filter(|name| name.starts_with("mxl"))
        .collect();
    assert_eq!((declared.len(), declared), (25, exported));
    Ok(())
}
