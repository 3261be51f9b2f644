//! The `[Service]` settings of a systemd unit, from its files (systemd.unit(5), systemd.syntax(7)).
//!
//! Reading them works where systemd does not run, as in a container image, and before `daemon-reload`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Where units are, the directory that wins first.
const UNIT_PATH: &str = "/etc/systemd/system.control:/run/systemd/system.control:/run/systemd/transient:\
    /run/systemd/generator.early:/etc/systemd/system:/run/systemd/system:/run/systemd/generator:\
    /usr/local/lib/systemd/system:/lib/systemd/system:/usr/lib/systemd/system:/run/systemd/generator.late";

pub struct Unit {
    pub name: String,
    /// In the order in which they apply.
    assignments: Vec<(String, String)>,
}

/// A setting that lists what is allowed, or after `~` what is not.
pub struct Filter {
    allows_listed: bool,
    listed: BTreeSet<String>,
}

impl Filter {
    pub fn allows(&self, name: &str) -> bool {
        self.listed.contains(name) == self.allows_listed
    }
}

fn directories() -> Vec<PathBuf> {
    let path = match env::var("SYSTEMD_UNIT_PATH") {
        Ok(path) if path.ends_with(':') => path + UNIT_PATH,
        Ok(path) => path,
        Err(_) => UNIT_PATH.into(),
    };
    env::split_paths(&path).collect()
}

/// `a@.service` for `a@b.service`.
fn template(name: &str) -> Option<String> {
    Some(format!("{}@.service", name.split_once('@')?.0))
}

impl Unit {
    /// The file of a unit, whose name may lack `.service`.
    pub fn find(name: &str) -> Option<(String, PathBuf)> {
        let name = format!("{}.service", name.strip_suffix(".service").unwrap_or(name));
        let mut names = [Some(name.clone()), template(&name)].into_iter().flatten();
        let file = names.find_map(|name| {
            directories()
                .into_iter()
                .map(|it| it.join(&name))
                .find(|it| it.exists())
        });
        Some((name, file?)).filter(|(name, _)| !name.contains('/'))
    }

    pub fn load(name: &str) -> Result<Self> {
        let (given, file) =
            Self::find(name).with_context(|| format!("there is no systemd unit {name:?}"))?;
        let file = file.canonicalize()?;
        ensure!(file.is_file(), "the unit {given} is masked");
        // An alias is a link to the unit's own name.
        let name = match file.file_name().and_then(|it| it.to_str()) {
            Some(own) if !given.contains('@') => own.into(),
            _ => given.clone(),
        };
        let prefixes = name
            .rmatch_indices('-')
            .map(|(at, _)| format!("{}.service", &name[..=at]));
        let scopes = [name.clone(), given]
            .into_iter()
            .chain(template(&name))
            .chain(prefixes);
        let mut drop_ins = BTreeMap::new();
        for scope in scopes.chain(["service".into()]) {
            let entries = directories()
                .into_iter()
                .flat_map(|it| fs::read_dir(it.join(format!("{scope}.d"))));
            for path in entries.flatten().flatten().map(|entry| entry.path()) {
                if path.extension().is_some_and(|it| it == "conf") {
                    drop_ins
                        .entry(path.file_name().map(ToOwned::to_owned))
                        .or_insert(path);
                }
            }
        }
        let mut assignments = Vec::new();
        for path in [file].into_iter().chain(drop_ins.into_values()) {
            assignments.extend(parse(&read(&path)?, Some("[Service]")));
        }
        Ok(Self { name, assignments })
    }

    /// A setting's values since the last empty one, which resets it.
    pub fn values(&self, key: &str) -> Vec<&str> {
        let all = self.assignments.iter().filter(|(name, _)| name == key);
        let mut values: Vec<_> = all
            .rev()
            .map(|(_, value)| &**value)
            .take_while(|it| !it.is_empty())
            .collect();
        values.reverse();
        values
    }

    pub fn last(&self, key: &str) -> Option<&str> {
        self.values(key).pop()
    }

    /// Whether a setting is there, and is not one of the words for "no".
    pub fn is_on(&self, key: &str) -> bool {
        let is_no = |value: &str| {
            ["0", "no", "n", "false", "f", "off"]
                .iter()
                .any(|no| value.eq_ignore_ascii_case(no))
        };
        self.last(key).is_some_and(|value| !is_no(value))
    }

    pub fn words(&self, key: &str) -> Vec<String> {
        self.values(key)
            .into_iter()
            .filter_map(shlex::split)
            .flatten()
            .collect()
    }

    /// `None` if the setting restricts nothing. `expand` gives the names that a word stands for.
    pub fn filter(&self, key: &str, expand: impl Fn(&str) -> Vec<String>) -> Option<Filter> {
        let is_set = self.assignments.iter().any(|(name, _)| name == key);
        let values = self.values(key);
        // Emptied, a set of capabilities holds none, where the other lists restrict nothing.
        let was_emptied = key.contains("Capabilit")
            && values.len() < self.assignments.iter().filter(|it| it.0 == key).count();
        let mut filter = (is_set && was_emptied).then(|| Filter {
            allows_listed: true,
            listed: BTreeSet::new(),
        });
        for value in values {
            let (allows, names) = value
                .strip_prefix('~')
                .map_or((true, value), |rest| (false, rest));
            if !allows && names.trim().is_empty() {
                filter = None;
            }
            let filter = filter.get_or_insert(Filter {
                allows_listed: allows,
                listed: BTreeSet::new(),
            });
            for name in names.split_whitespace().flat_map(&expand) {
                match allows == filter.allows_listed {
                    true => filter.listed.insert(name),
                    false => filter.listed.remove(&name),
                };
            }
        }
        filter
    }

    /// From `Environment=`, and then from the files that can be read.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let words = self.words("Environment");
        let direct = words.iter().filter_map(|word| word.split_once('='));
        let mut variables: BTreeMap<_, _> = direct
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        for file in self.values("EnvironmentFile") {
            let text = read(Path::new(file.trim_start_matches('-'))).unwrap_or_default();
            let unquoted =
                |(name, value): (String, String)| Some((name, shlex::split(&value)?.join(" ")));
            variables.extend(parse(&text, None).into_iter().filter_map(unquoted));
        }
        variables
    }
}

fn read(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        !bytes.contains(&0),
        "{} is not UTF-8 text, which systemd needs",
        path.display()
    );
    Ok(String::from_utf8_lossy(&bytes)
        .trim_start_matches('\u{feff}')
        .into())
}

/// The assignments under this heading, or in a file without headings.
fn parse(text: &str, wanted: Option<&str>) -> Vec<(String, String)> {
    let (mut assignments, mut section, mut whole) = (Vec::new(), None, String::new());
    let lines = text.split(['\n', '\r']).map(str::trim);
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with(['#', ';'])) {
        if let Some(start) = line.strip_suffix('\\') {
            whole.extend([start, " "]);
        } else if whole.is_empty() && line.starts_with('[') {
            section = Some(line);
        } else if let Some((key, value)) = (std::mem::take(&mut whole) + line).split_once('=')
            && section == wanted
        {
            assignments.push((key.trim().into(), value.trim().into()));
        }
    }
    assignments
}
