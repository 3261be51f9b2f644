//! The JSON Schema of a configuration file.

use schemars::Schema;
use serde_json::json;

use crate::Settings;

/// The JSON Schema of a configuration file. It describes the plain spelling of each value; the
/// loader also accepts the looser ones that the reference lists.
pub fn schema() -> Schema {
    let mut schema = schemars::schema_for!(Settings);
    schema.insert("title".into(), "XLIO configuration".into());
    if let Some(properties) = schema.get_mut("properties") {
        properties["$schema"] = json!({ "type": "string" });
    }
    schema
}
