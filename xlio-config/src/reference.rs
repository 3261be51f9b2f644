//! The Markdown reference: a written introduction, then tables made from the JSON Schema.

use serde_json::Value as Json;

use crate::property::NO_EFFECT;
use crate::settings::Profile;
use crate::value::{Choice, size_text};
use crate::{Key, keys, profile, schema, variables};

/// The configuration manual, in Markdown.
pub fn reference() -> String {
    let (keys, schema) = (keys(), schema().to_value());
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
    page += &table(&schema, keys.iter().filter(|key| key.no_effect().is_none()));

    page += "\n## Accepted, no effect\n\nThese upstream keys are checked like any other, so that existing files load. \
             One warning names those that differ from their default. They are grouped by the reason.\n";
    let mut reasons = Vec::new();
    for reason in keys.iter().filter_map(Key::no_effect) {
        if !reasons.contains(&reason) {
            reasons.push(reason);
            page += &format!("\nNo effect, because {reason}:\n\n");
            page += &table(
                &schema,
                keys.iter().filter(|key| key.no_effect() == Some(reason)),
            );
        }
    }
    page += "\nVariables that have no key:\n\n| Variable | No effect, because |\n|---|---|\n";
    for (variable, reason) in variables::KEYLESS {
        page += &format!("| `{variable}` | {reason} |\n");
    }
    page
}

fn table<'a>(schema: &Json, keys: impl Iterator<Item = &'a Key>) -> String {
    let mut table =
        "| Key and variable | Default | Allowed | Meaning |\n|---|---|---|---|\n".to_owned();
    for key in keys {
        let name = key.name();
        let property = (name.split('.')).fold(schema, |section, part| &section["properties"][part]);
        let text = |member: &str| property[member].as_str();
        let is_size = text("pattern").is_some();
        let default = match (property["default"].as_u64(), text("default")) {
            (Some(bytes), _) if is_size => size_text(bytes),
            (_, Some(text)) if !text.is_empty() => text.to_owned(),
            _ => property["default"].to_string(),
        };
        let variable = text("x-variable").map_or(String::new(), |it| format!("<br>`{it}`"));
        let upstream =
            text("x-upstream-default").map_or(String::new(), |it| format!("<br>upstream: {it}"));
        let allowed = text("x-allowed").unwrap_or_default();
        let meaning = text("description")
            .and_then(|it| it.split(NO_EFFECT).next())
            .unwrap_or_default();
        table +=
            &format!("| `{name}`{variable} | `{default}`{upstream} | {allowed} | {meaning} |\n");
    }
    table
}
