//! `NAME=VALUE` settings, as people type them, sorted among the schemas that know their names.

use crate::{Error, Result};
use serde_json::Value as Json;
use std::cell::Cell;

struct Setting {
    name: String,
    text: String,
    used: Cell<bool>,
}

pub struct Settings(Vec<Setting>);

impl Setting {
    /// JSON, or else a bare string. An option that takes a string gets `12` as one.
    fn value(&self, spec: &Json) -> Json {
        let parsed = serde_json::from_str::<Json>(&self.text).ok();
        parsed
            .filter(|value| spec["type"] != "string" || value.is_string() || value.is_null())
            .unwrap_or_else(|| self.text.as_str().into())
    }
}

impl Settings {
    pub fn parse(assignments: &[String]) -> Result<Self> {
        let setting = |assignment: &String| {
            let (name, text) = assignment
                .split_once('=')
                .ok_or_else(|| Error::invalid(format!("`{assignment}` is not NAME=VALUE")))?;
            Ok(Setting { name: name.trim().to_owned(), text: text.to_owned(), used: Cell::new(false) })
        };
        assignments.iter().map(setting).collect::<Result<_>>().map(Self)
    }

    /// The last value given under a name. Looking does not count as taking it.
    pub fn get(&self, name: &str) -> Option<Json> {
        self.0.iter().rfind(|setting| setting.name == name).map(|setting| setting.value(&Json::Null))
    }

    /// Puts into the object `options` the settings that `schema`, a map of options, has.
    pub fn apply(&self, schema: &Json, options: &mut Json) {
        for setting in self.0.iter().filter(|setting| schema.get(&setting.name).is_some()) {
            options[&setting.name] = setting.value(&schema[&setting.name]);
            setting.used.set(true);
        }
    }

    /// Puts in all that no schema has taken, so that the call that receives them names the unknown ones.
    pub fn apply_rest(&self, options: &mut Json) {
        for setting in self.0.iter().filter(|setting| !setting.used.replace(true)) {
            options[&setting.name] = setting.value(&Json::Null);
        }
    }

    /// The names that no schema has taken.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|setting| !setting.used.get()).map(|setting| setting.name.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::Settings;
    use serde_json::json;

    #[test]
    fn values_are_json_or_bare_strings() {
        let settings =
            Settings::parse(&["prompt=1984", "steps=[1, 2]", "solver=a=b", "other=true"].map(String::from)).unwrap();
        let mut options = json!({});
        settings.apply(
            &json!({"prompt": {"type": "string"}, "steps": {"type": "list"}, "solver": {"type": "string"}}),
            &mut options,
        );
        assert_eq!(options, json!({"prompt": "1984", "steps": [1, 2], "solver": "a=b"}));
        assert_eq!(settings.unused().collect::<Vec<_>>(), ["other"]);
        assert!(Settings::parse(&["steps".into()]).is_err());
    }
}
