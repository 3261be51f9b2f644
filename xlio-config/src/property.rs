//! What the JSON Schema says of one key, beyond the name and description that schemars derives.

use schemars::Schema;
use serde_json::{Value as Json, json};

use crate::spec::Spec;
use crate::value::{Setting, Shape};

/// The `x-` members are what the reference shows.
pub(crate) fn of_key<T: Setting>(default: T, spec: Spec) -> impl FnMut(&mut Schema) {
    move |schema| {
        let shape = default.shape(&spec);
        let description = schema.get("description").and_then(Json::as_str);
        let mut description = description.unwrap_or_default().replace('\n', " ");
        description.extend(spec.no_effect.map(|why| format!("{NO_EFFECT}{why}.")));
        let mut property = plain_spellings(&shape);
        property["description"] = description.into();
        property["default"] = default.to_json();
        property["x-allowed"] = shape.describe(&spec).into();
        if !spec.variable.is_empty() {
            property["x-variable"] = spec.variable.into();
        }
        if let Some(default) = spec.upstream {
            property["x-upstream-default"] = default.into();
        }
        *schema = Schema::try_from(property).expect("it is an object");
    }
}

/// What follows the description of a key that has no effect, before the reason.
pub(crate) const NO_EFFECT: &str = " Accepted, no effect: ";

fn plain_spellings(shape: &Shape) -> Json {
    let strings = json!({ "type": "array", "items": { "type": "string" } });
    match *shape {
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
    }
}
