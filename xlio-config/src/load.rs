//! Finds the layers, merges them, and remembers where each value came from.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;

use config::{Config, Value, ValueKind};

use crate::key::Section;
use crate::layer::{self, Layer};
use crate::settings::{Profile, with_pid};
use crate::variables::{self, CONFIG_FILE, Environment};
use crate::{Error, Key, LogLevel, Settings, file, inline, keys, profile};

/// Read in this order when `XLIO_CONFIG_FILE` is not set. Neither has to exist.
pub(crate) const DEFAULT_FILES: [&str; 2] = ["/etc/libxlio.conf", "/etc/libxlio_config.json"];

/// Settings, with what the user should be told about them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The result of all layers.
    pub settings: Settings,
    /// One line for the keys that were changed but have no effect, and one for each `XLIO_*` variable
    /// that is unknown or was not taken as it stands.
    pub warnings: Vec<String>,
    origins: BTreeMap<String, String>,
}

impl Loaded {
    /// Where a key's value came from: `default`, `profile NAME`, `FILE:LINE`, a variable's name, or
    /// the key that implies it. `None` when there is no such key.
    pub fn origin(&self, key: &str) -> Option<&str> {
        self.settings.get(key)?;
        Some(self.origins.get(key).map_or("default", String::as_str))
    }

    /// One line, `key = value (origin)`, for each setting that differs from its default.
    pub fn summary(&self) -> Vec<String> {
        let defaults = Settings::default();
        let line = |(key, origin): (&String, &String)| {
            let value = self.settings.get(key)?.to_json();
            (value != defaults.get(key)?.to_json()).then(|| format!("{key} = {value} ({origin})"))
        };
        self.origins.iter().filter_map(line).collect()
    }
}

/// Loads this process's configuration. A setuid, setgid or file-capability program ignores the
/// environment, which its less privileged caller controls, and reads only the files in `/etc`.
pub fn load() -> Result<Loaded, Error> {
    #[expect(
        unsafe_code,
        reason = "the standard library does not expose the auxiliary vector"
    )]
    // SAFETY: getauxval takes any number and only reads what the loader stored.
    let secure = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    load_from(std::env::vars_os().filter(|_| !secure))
}

/// Loads the configuration that a process with this environment would have.
pub fn load_from<K, V>(environment: impl IntoIterator<Item = (K, V)>) -> Result<Loaded, Error>
where
    K: Into<OsString>,
    V: Into<OsString>,
{
    let ours = |(name, value): (K, V)| {
        let name = name.into().into_string().ok()?;
        name.starts_with("XLIO_").then(|| (name, value.into()))
    };
    load_environment(&environment.into_iter().filter_map(ours).collect())
}

/// Loads one JSON or rule file over the defaults, ignoring the environment.
pub fn load_file(path: impl AsRef<Path>) -> Result<Loaded, Error> {
    let keys = keys();
    let layer = file_layer(&keys, path.as_ref(), true)?;
    resolve(&keys, vec![layer], Vec::new())
}

fn load_environment(environment: &Environment) -> Result<Loaded, Error> {
    let keys = keys();
    let mut warnings = Vec::new();
    let mut layers = Vec::new();
    match environment.get(CONFIG_FILE).filter(|path| !path.is_empty()) {
        Some(path) => {
            let path = with_pid(path.as_ref(), std::process::id());
            // Upstream passes over a missing rule file, and stops only for a missing JSON one.
            let required = environment
                .get("XLIO_USE_NEW_CONFIG")
                .is_some_and(|it| it == "1")
                || path.extension().is_none_or(|it| it != "conf");
            if !required && !path.exists() {
                warnings.push(format!(
                    "{CONFIG_FILE}: there is no {}, so no rules apply",
                    file::name(&path)
                ));
            }
            layers.push(file_layer(&keys, &path, required)?);
        }
        None => {
            for path in DEFAULT_FILES {
                layers.push(file_layer(&keys, path.as_ref(), false)?);
            }
        }
    }
    layers.push(variables::parse(&keys, environment, &mut warnings)?);
    if let Some(text) = environment.get(inline::VARIABLE) {
        layers.push(inline::parse(
            &keys,
            &text.to_string_lossy(),
            inline::VARIABLE,
        )?);
    }
    resolve(&keys, layers, warnings)
}

fn file_layer(keys: &[Key], path: &Path, required: bool) -> Result<Layer, Error> {
    match file::read(path) {
        Ok(bytes) => file::parse(keys, path, &bytes),
        Err(error) if !required && error.kind() == ErrorKind::NotFound => Ok(Layer::default()),
        Err(error) => Err(Error::new(
            file::name(path),
            format!("cannot read the configuration: {error}"),
        )),
    }
}

fn resolve(
    keys: &[Key],
    mut layers: Vec<Layer>,
    mut warnings: Vec<String>,
) -> Result<Loaded, Error> {
    warnings.extend(layers.iter_mut().flat_map(|layer| layer.warnings.drain(..)));
    // The profile lies under the user's layers, which are merged first to learn its name.
    let mut loaded = merge(keys, &layers)?;
    warnings.extend(without_effect(keys, &loaded));
    let is_implied = loaded.settings.applications.nginx.workers_num > 0
        && !loaded.origins.contains_key("profiles.spec");
    let profile = if is_implied {
        Profile::Nginx
    } else {
        loaded.settings.profiles.spec
    };
    if profile != Profile::None {
        layers.insert(0, profile::layer(keys, profile)?);
        loaded = merge(keys, &layers)?;
    }
    if is_implied {
        loaded.settings.profiles.spec = profile;
        loaded.origins.insert(
            "profiles.spec".into(),
            "applications.nginx.workers_num".into(),
        );
    }
    loaded.warnings = warnings;
    adjust(&mut loaded);
    Ok(loaded)
}

/// One line for all keys that have no effect and differ from their default.
fn without_effect(keys: &[Key], loaded: &Loaded) -> Option<String> {
    let defaults = Settings::default();
    let is_changed =
        |key: &&Key| key.value(&loaded.settings).to_json() != key.value(&defaults).to_json();
    let found: Vec<_> = (keys.iter().filter(is_changed))
        .filter_map(|key| {
            Some((
                key.name(),
                loaded.origins.get(key.name())?,
                key.no_effect()?,
            ))
        })
        .collect();
    match found[..] {
        [] => None,
        [(name, origin, reason)] => {
            Some(format!("{origin}: {name} is accepted, no effect: {reason}"))
        }
        _ => {
            let each: Vec<_> = found
                .iter()
                .map(|(name, origin, _)| format!("{name} ({origin})"))
                .collect();
            Some(format!(
                "{} settings are accepted, no effect: {}; the configuration manual says why",
                found.len(),
                each.join(", ")
            ))
        }
    }
}

fn merge(keys: &[Key], layers: &[Layer]) -> Result<Loaded, Error> {
    let merged = Config::builder().add_source(layers.to_vec()).build();
    let merged = merged.map_err(|error| Error::new("configuration", error.to_string()))?;
    let mut loaded = Loaded {
        settings: Settings::default(),
        warnings: Vec::new(),
        origins: BTreeMap::new(),
    };
    for key in keys {
        if let Some(raw) = key.name().split('.').try_fold(&merged.cache, member) {
            layer::assign(key, raw, &mut loaded.settings)?;
            loaded.origins.insert(
                key.name().to_owned(),
                raw.origin().unwrap_or_default().to_owned(),
            );
        }
    }
    Ok(loaded)
}

/// `Config::get` would deserialize the value and lose its origin.
fn member<'a>(table: &'a Value, name: &str) -> Option<&'a Value> {
    match &table.kind {
        ValueKind::Table(members) => members.get(name),
        _ => None,
    }
}

/// Values that upstream derives from others.
fn adjust(loaded: &mut Loaded) {
    let resources = &mut loaded.settings.core.resources;
    if resources.memory_limit == 0 {
        resources.memory_limit = Settings::default().core.resources.memory_limit;
    }
    let log = &mut loaded.settings.monitor.log;
    if log.level >= LogLevel::Debug && !loaded.origins.contains_key("monitor.log.details") {
        log.details = 2;
        loaded
            .origins
            .insert("monitor.log.details".into(), "monitor.log.level".into());
    }
}
