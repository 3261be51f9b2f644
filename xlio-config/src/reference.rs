//! The Markdown reference: a written introduction, then tables made from the declarations.

use crate::settings::Profile;
use crate::value::{Choice, Shape, size_text};
use crate::{Key, Settings, keys, profile, variables};

/// The configuration manual, in Markdown.
pub fn reference() -> String {
    let keys = keys();
    let mut page = include_str!("reference.md").to_owned();

    page += "\n## Profiles\n\n`profiles.spec` (`XLIO_SPEC`) selects one. Profiles also set keys that have no effect, \
             without a warning; those are left out here.\n\n| Profile | Sets |\n|---|---|\n";
    for &profile in Profile::VALUES
        .iter()
        .filter(|&&profile| profile != Profile::None)
    {
        let layer = profile::layer(&keys, profile).expect("the tests load every profile");
        let effective = keys.iter().filter(|key| key.no_effect().is_none());
        let values =
            effective.filter_map(|key| Some(format!("`{}` = {}", key.name(), layer.get(key)?)));
        page += &format!(
            "| `{profile}` | {} |\n",
            values.collect::<Vec<_>>().join("<br>")
        );
    }

    page += "\n## Keys\n\n";
    page += &table(keys.iter().filter(|key| key.no_effect().is_none()));

    page += "\n## Accepted, no effect\n\nThese upstream keys are checked like any other, so that existing files load. \
             Setting one logs one warning. They are grouped by the reason.\n";
    let mut reasons = Vec::new();
    for reason in keys.iter().filter_map(Key::no_effect) {
        if !reasons.contains(&reason) {
            reasons.push(reason);
            page += &format!("\nNo effect, because {reason}:\n\n");
            page += &table(keys.iter().filter(|key| key.no_effect() == Some(reason)));
        }
    }
    page += "\nVariables that have no key:\n\n| Variable | No effect, because |\n|---|---|\n";
    for (variable, reason) in variables::KEYLESS {
        page += &format!("| `{variable}` | {reason} |\n");
    }
    page
}

fn table<'a>(keys: impl Iterator<Item = &'a Key>) -> String {
    let defaults = Settings::default();
    let mut table =
        "| Key and variable | Default | Allowed | Meaning |\n|---|---|---|---|\n".to_owned();
    for key in keys {
        let value = key.value(&defaults);
        let (shape, json) = (value.shape(key.spec), value.to_json());
        let default = match (&shape, json.as_u64(), json.as_str()) {
            (Shape::Size { .. }, Some(bytes), _) => size_text(bytes),
            (_, _, Some(text)) if !text.is_empty() => text.to_owned(),
            _ => json.to_string(),
        };
        table += &format!(
            "| `{}`{} | `{default}`{} | {} | {} |\n",
            key.name(),
            key.variable()
                .map(|variable| format!("<br>`{variable}`"))
                .unwrap_or_default(),
            key.spec
                .upstream
                .map(|theirs| format!("<br>upstream: {theirs}"))
                .unwrap_or_default(),
            shape.describe(key.spec),
            key.description(),
        );
    }
    table
}
