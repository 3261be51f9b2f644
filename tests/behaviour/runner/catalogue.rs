//! The cases program, and what its cases declare.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

/// One case. `cases/case.h` explains the traits.
#[derive(Debug)]
pub struct Case {
    pub topic: String,
    pub name: String,
    traits: Vec<String>,
}

impl Case {
    pub fn is(&self, name: &str) -> bool {
        self.traits.iter().any(|declared| declared == name)
    }

    pub fn needs_own_hosts(&self) -> bool {
        ["ALONE", "TWO_LINKS", "LOSSY"]
            .iter()
            .any(|name| self.is(name))
    }
}

/// Compiles the program, once.
pub fn program() -> &'static Path {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("cases");
        let mut sources: Vec<_> = fs::read_dir(&directory)
            .unwrap()
            .map(|entry| PathBuf::from(entry.unwrap().file_name()))
            .filter(|file| file.extension().is_some_and(|extension| extension == "c"))
            .collect();
        sources.sort();
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("behaviour-cases");
        // Another run may be using the program.
        let fresh = program.with_extension(std::process::id().to_string());
        let status = Command::new(env::var_os("CC").unwrap_or("cc".into()))
            .current_dir(directory)
            .args(["-std=gnu11", "-g", "-Wall", "-pthread", "-o"])
            .arg(&fresh)
            .args(sources)
            .status()
            .expect("the cases need a C compiler");
        assert!(status.success(), "the cases do not compile");
        fs::rename(fresh, &program).unwrap();
        program
    })
}

pub fn cases() -> &'static [Case] {
    static CASES: OnceLock<Vec<Case>> = OnceLock::new();
    CASES.get_or_init(|| {
        let list = Command::new(program()).arg("list").output().unwrap().stdout;
        let parse = |line: &str| {
            let mut words = line
                .split_whitespace()
                .filter(|&word| word != "|")
                .map(String::from);
            Case {
                topic: words.next().unwrap().replace(".c", ""),
                name: words.next().unwrap(),
                traits: words.collect(),
            }
        };
        String::from_utf8(list)
            .unwrap()
            .lines()
            .map(parse)
            .collect()
    })
}
