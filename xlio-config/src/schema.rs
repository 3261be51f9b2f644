//! The JSON Schema of a configuration file.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value as Json, json};

use crate::value::Shape;
use crate::{Key, Settings, keys};

/// The JSON Schema of a configuration file. It describes the plain spelling of each value; the
/// loader also accepts the looser ones that the reference lists.
pub fn schema() -> Schema {
    schemars::schema_for!(Settings)
}

impl JsonSchema for Settings {
    fn schema_name() -> Cow<'static, str> {
        "XLIO configuration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let defaults = Settings::default();
        let mut root = json!({ "properties": { "$schema": { "type": "string" } } });
        for key in keys() {
            let slot = key.name().split('.').fold(&mut root, |section, segment| {
                section["type"] = "object".into();
                section["additionalProperties"] = false.into();
                &mut section["properties"][segment]
            });
            *slot = property(&key, &defaults);
        }
        Schema::try_from(root).expect("the root is an object")
    }
}

fn property(key: &Key, defaults: &Settings) -> Json {
    let value = key.value(defaults);
    let strings = json!({ "type": "array", "items": { "type": "string" } });
    let mut schema = match value.shape(key.spec) {
        Shape::Boolean => json!({ "type": "boolean" }),
        Shape::Integer { min, max } => json!({ "type": "integer", "minimum": min, "maximum": max }),
        Shape::Size { min, max } => json!({
            "type": ["integer", "string"],
            "minimum": min,
            "maximum": max,
            "pattern": r"^[0-9]+(\.[0-9]{1,2})? ?([KkMmGgTt][Ii]?)?[Bb]?$",
        }),
        Shape::Text => json!({ "type": "string" }),
        Shape::Choice(spellings) => {
            let names = spellings.iter().map(|s| Json::from(s.name));
            json!({ "enum": names.chain(spellings.iter().map(|s| s.number.into())).collect::<Json>() })
        }
        Shape::Cpus => {
            json!({ "type": ["string", "integer", "array"], "items": { "type": "integer" } })
        }
        Shape::Interfaces => json!({ "type": ["array", "string"], "items": { "type": "string" } }),
        Shape::Rules => json!({
            "type": "array",
            "items": {
                "type": "object",
                "additionalProperties": false,
                "required": ["actions"],
                "properties": { "name": { "type": "string" }, "id": { "type": "string" }, "actions": strings },
            },
        }),
    };
    schema["default"] = value.to_json();
    schema["description"] = match key.no_effect() {
        Some(reason) => format!("{} Accepted, no effect: {reason}.", key.description()).into(),
        None => key.description().into(),
    };
    if let Some(variable) = key.variable() {
        schema["x-variable"] = variable.into();
    }
    schema
}
