//! A git repository of the working tree, and places to build from it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xlio_tests::cargo;

pub fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("{command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// The workspace's own packages.
pub fn members() -> Result<Vec<Value>> {
    let text = output(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&text)?;
    metadata["packages"]
        .as_array()
        .cloned()
        .context("no packages")
}

/// A directory outside the tree. It goes when dropped, with Cargo's checkouts of its repository.
pub struct Outside {
    name: String,
    pub dir: PathBuf,
}

impl Outside {
    pub fn new(purpose: &str) -> Result<Self> {
        let name = format!("xlio-{purpose}-{}", std::process::id());
        let outside = Self {
            dir: std::env::temp_dir().join(&name),
            name,
        };
        let repository = outside.dir.join(&outside.name);
        fs::create_dir_all(&repository)?;
        let git = |words: &str, tree: &Path| {
            let mut git = Command::new("git");
            git.current_dir(tree)
                .env("GIT_DIR", repository.join(".git"))
                .env("GIT_WORK_TREE", tree);
            output(
                git.env("GIT_CONFIG_GLOBAL", "/dev/null")
                    .args(words.split(' ')),
            )
        };
        git("init --quiet", &repository)?;
        git("add --all", root())?;
        git("checkout-index --all", &repository)?;
        // The workspace's crates compile much faster so, and the rest still match what is cached.
        let manifest = fs::read_to_string(repository.join("Cargo.toml"))?.replace(
            "[profile.dev]\nopt-level = 1",
            "[profile.dev]\nopt-level = 0",
        );
        fs::write(repository.join("Cargo.toml"), manifest)?;
        git(
            "-c user.name=test -c user.email=test@localhost commit --quiet --all --message=Snapshot",
            &repository,
        )?;
        Ok(outside)
    }

    pub fn url(&self) -> String {
        format!("file://{}", self.dir.join(&self.name).display())
    }

    /// A target directory that starts with the dependencies that this test was built with.
    pub fn target(&self, name: &str) -> Result<PathBuf> {
        let ours = Path::new(env!("CARGO_BIN_EXE_xtask")).with_file_name("");
        // Beside them, so that links work.
        let target = self.targets().join(name);
        for part in [".fingerprint", "build", "deps"] {
            let to = target.join("debug").join(part);
            fs::create_dir_all(&to)?;
            let entries = fs::read_dir(ours.join(part))?.flatten().filter(|entry| {
                let name = entry.file_name().to_string_lossy().into_owned();
                let is_dependency = part != "deps"
                    || [".rlib", ".rmeta", ".so"]
                        .iter()
                        .any(|it| name.ends_with(it));
                is_dependency && !name.contains("xlio")
            });
            // Cargo rewrites fingerprints in place, but a compiler replaces its files.
            let how = if part == "deps" { "-al" } else { "-a" };
            output(
                Command::new("cp")
                    .arg(how)
                    .args(entries.map(|it| it.path()))
                    .arg(to),
            )?;
        }
        Ok(target)
    }

    fn targets(&self) -> PathBuf {
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(&self.name)
    }

    /// Removes the repository, and every copy of it.
    pub fn forget_sources(&self) {
        let home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
        let home = home.unwrap_or(std::env::home_dir().unwrap_or_default().join(".cargo"));
        let copies = ["git/db", "git/checkouts"].map(|part| fs::read_dir(home.join(part)));
        let prefix = format!("{}-", self.name);
        let copies = copies.into_iter().flatten().flatten().flatten();
        let copies = copies.filter(|it| it.file_name().to_string_lossy().starts_with(&prefix));
        for directory in copies
            .map(|it| it.path())
            .chain([self.dir.join(&self.name), self.targets()])
        {
            let _ = fs::remove_dir_all(directory);
        }
    }
}

impl Drop for Outside {
    fn drop(&mut self) {
        self.forget_sources();
        let _ = fs::remove_dir_all(&self.dir);
    }
}
