//! `cargo xtask docs`: the files that are generated from the settings' types and the C API.

use std::fs;

use anyhow::{Context, Result, ensure};

pub fn run(check: bool) -> Result<()> {
    let files = [
        ("docs/configuration.md", xlio_config::reference()),
        (
            "xlio-config/xlio_config_schema.json",
            serde_json::to_string_pretty(&xlio_config::schema())? + "\n",
        ),
    ];
    for (name, contents) in files.into_iter().chain(crate::headers::generate()?) {
        let path = crate::root().join(name);
        if fs::read_to_string(&path).is_ok_and(|current| current == contents) {
            continue;
        }
        ensure!(!check, "{name} is stale; run `cargo xtask docs`");
        fs::write(&path, contents).with_context(|| format!("cannot write {name}"))?;
        println!("Wrote {name}");
    }
    Ok(())
}
