//! Schemas, and the checking of options against them. `docs/plugins.md` gives the format.

use rillet_base::{Map, Release, Result, Value, bail, ensure, error, unknown_name};
use serde::Deserialize;
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// The options that the core reads itself.
#[derive(Deserialize)]
pub struct CoreSchema {
    pub runtime: Options,
    pub probe: Options,
    pub load: Options,
    pub decoder: Options,
    pub encoder: Options,
    pub player: Options,
    /// For loading and deriving, in a family that asks for them.
    adapters: Options,
}

const TYPES: [&str; 9] = ["bool", "int", "float", "string", "bytes", "list", "map", "tensor", "cache"];
/// The core's options that a family may describe in its own way.
const REFINABLE: [&str; 2] = ["parts", "weights"];
/// An error does not quote a larger value, since its copies could use up the host's memory.
const MOST_QUOTED_BYTES: usize = 4096;

pub const CORE_JSON: &str = include_str!("schema.json");
pub static CORE: LazyLock<CoreSchema> =
    LazyLock::new(|| serde_json::from_str(CORE_JSON).expect("schema.json is valid"));

/// For each of a model's files, the names that it may have, each followed by patterns for the files that go with it.
type Files = BTreeMap<String, Vec<Vec<String>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Published {
    #[serde(default)]
    load: Options,
    #[serde(default)]
    derive: Options,
    #[serde(default)]
    adapters: bool,
    #[serde(default)]
    precompile: bool,
    #[serde(default)]
    unsupported: Vec<String>,
    #[serde(default)]
    files: Files,
    #[serde(default, rename = "releases")]
    _releases: serde::de::IgnoredAny,
    #[serde(default)]
    groups: BTreeMap<String, Options>,
    tasks: BTreeMap<String, Task>,
}

/// A family's schema, with its groups expanded and the core's options added.
#[derive(serde::Serialize)]
pub struct Schema {
    pub load: Options,
    pub derive: Options,
    /// Whether the family can make a dry run, in which its device addresses are made up.
    #[serde(skip)]
    pub precompile: bool,
    /// The core's options that the family refuses or has no use for, each as `NAME` or `NAME=CHOICE`.
    unsupported: Vec<String>,
    files: Files,
    releases: Vec<Release>,
    pub tasks: BTreeMap<String, Task>,
}

#[derive(Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields)]
pub struct Task {
    /// `run`, `sampler`, `decoder`, `encoder` or `cache`.
    pub kind: String,
    help: String,
    #[serde(default, skip_serializing)]
    groups: Vec<String>,
    #[serde(default)]
    pub options: Options,
    #[serde(default)]
    pub updates: Options,
    #[serde(default)]
    pub outputs: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize, serde::Serialize)]
pub struct Options(BTreeMap<String, Spec>);

#[derive(Clone, Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields)]
struct Spec {
    #[serde(rename = "type")]
    type_name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    help: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<Json>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    required: bool,
    /// What the option means to a client that does not know the family. `rillet check-plugin` checks it, so that a role
    /// which is added later does not stop a plugin from loading here.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<String>,
    /// The list options that a client empties when it sets this option through its role.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    clears: Vec<String>,
    /// A packed model does not keep this option.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    transient: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    min: Option<serde_json::Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max: Option<serde_json::Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    choices: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    items: Option<Box<Spec>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fields: Option<Options>,
}

impl Schema {
    /// `text` may be several JSON objects in a row, so that families can append one table of releases to their own schemas.
    pub fn parse(text: &str, family: &str) -> Result<Self> {
        let invalid = |error| error!(BadFile, "its schema is not valid: {error}");
        let mut json = Json::Object(Default::default());
        for object in serde_json::Deserializer::from_str(text).into_iter::<serde_json::Map<_, _>>() {
            object.map_err(invalid)?.into_iter().for_each(|(key, value): (String, _)| json[key] = value);
        }
        let releases = Release::table(&json, family)?;
        let Published { mut load, mut derive, adapters, precompile, unsupported, files, groups, mut tasks, .. } =
            serde_json::from_value(json).map_err(invalid)?;
        load.validate()?;
        derive.validate()?;
        if let Some(entry) = unsupported.iter().find(|entry| !CORE.load.offers(entry) && !CORE.decoder.offers(entry)) {
            bail!(BadFile, "its schema calls `{entry}` unsupported, which is no option or choice of the core's");
        }
        load.add_cores(&CORE.load)?;
        if adapters {
            load.add_cores(&CORE.adapters)?;
            derive.add_cores(&CORE.adapters)?;
        }
        for (title, task) in &mut tasks {
            let known = ["run", "sampler"].contains(&task.kind.as_str())
                || ["decoder", "encoder", "cache"].contains(&title.as_str()) && task.kind == *title;
            ensure!(known, BadFile, "its schema's task `{title}` cannot be of the kind `{}`", task.kind);
            for name in &task.groups {
                task.options.add(groups.get(name).ok_or_else(|| error!(BadFile, "its schema has no group `{name}`"))?);
            }
            task.options.validate()?;
            task.updates.validate()?;
            match task.kind.as_str() {
                "decoder" => task.options.add_cores(&CORE.decoder)?,
                "encoder" => task.options.add_cores(&CORE.encoder)?,
                _ => {}
            }
        }
        Ok(Self { load, derive, precompile, unsupported, files, releases, tasks })
    }

    pub fn can_derive(&self) -> bool {
        !self.derive.0.is_empty()
    }

    pub fn task(&self, kind: &str, name: &str) -> Result<&Task> {
        let of_kind = || self.tasks.iter().filter(|(_, task)| task.kind == kind);
        let found = of_kind().find(|(known, _)| *known == name).map(|(_, task)| task);
        found.ok_or_else(|| unknown_name(&format!("{kind} task"), name, of_kind().map(|(known, _)| known.as_str())))
    }
}

impl Options {
    /// An option that is already here stays, so a task can refine one of a group.
    fn add(&mut self, others: &Self) {
        for (name, spec) in &others.0 {
            self.0.entry(name.clone()).or_insert_with(|| spec.clone());
        }
    }

    fn add_cores(&mut self, cores: &Self) -> Result<()> {
        if let Some(name) =
            cores.0.keys().find(|name| self.0.contains_key(*name) && !REFINABLE.contains(&name.as_str()))
        {
            bail!(BadFile, "its schema defines `{name}`, which is the core's");
        }
        self.add(cores);
        Ok(())
    }

    fn validate(&self) -> Result<()> {
        self.0.iter().try_for_each(|(name, spec)| {
            ensure!(
                !name.starts_with("rillet_"),
                BadFile,
                "its schema defines `{name}`, and such names are the core's"
            );
            spec.validate().map_err(|error| error!(BadFile, "its schema's option `{name}`: {error}"))
        })
    }

    /// Whether it has the option `NAME`, or for `NAME=CHOICE` that choice of it.
    fn offers(&self, entry: &str) -> bool {
        let Some((name, choice)) = entry.split_once('=') else { return self.0.contains_key(entry) };
        self.0.get(name).and_then(|spec| spec.choices.as_ref()).is_some_and(|all| all.iter().any(|one| one == choice))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The list options that this one overrides only once they are empty.
    pub fn cleared_by(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], |spec| &spec.clears)
    }

    pub fn is_transient(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|spec| spec.transient)
    }

    /// The given values alone, each converted to its option's type. A null counts as not given.
    pub fn check_given(&self, given: &Map) -> Result<Map> {
        let mut checked = Map::new();
        for (name, value) in &given.0 {
            let spec =
                self.0.get(name).ok_or_else(|| unknown_name("option", name, self.0.keys().map(String::as_str)))?;
            if !matches!(value, Value::Null) {
                checked.set(name, spec.check(value).map_err(|error| error.within(format!("option `{name}`")))?);
            }
        }
        Ok(checked)
    }

    /// Options as a description has them, less those that stood for tensors and caches, and with the defaults of any that
    /// have been added since.
    pub fn restored(&self, described: &Map) -> Result<Map> {
        let mut values = self.check_given(&self.defaults())?;
        values.0.extend(self.check_given(&self.without_handles(described))?.0);
        Ok(values)
    }

    fn without_handles(&self, described: &Map) -> Map {
        let kept = |(name, value): (&String, &Value)| {
            Some((name.clone(), self.0.get(name).map_or(Some(value.clone()), |spec| spec.without_handles(value))?))
        };
        Map(described.0.iter().filter_map(kept).collect())
    }

    fn defaults(&self) -> Map {
        Map(self.0.iter().filter_map(|(name, spec)| Some((name.clone(), spec.default.clone()?.into()))).collect())
    }

    /// The values in force: those given, else the model's defaults, else the schema's.
    pub fn resolve(&self, given: &Map, model_defaults: Option<&Map>) -> Result<Map> {
        let mut values = self.check_given(&self.defaults())?;
        let from_model = model_defaults.map(|defaults| self.check_given(defaults)).transpose();
        values.0.extend(from_model.map_err(|error| error.within("the model's settings"))?.unwrap_or_default().0);
        values.0.extend(self.check_given(given)?.0);
        match self.0.iter().find(|(name, spec)| spec.required && values.get(name).is_none()) {
            Some((name, spec)) => bail!(InvalidArgument, "option `{name}` is required: {}", spec.help),
            None => Ok(values),
        }
    }
}

impl Spec {
    fn validate(&self) -> Result<()> {
        if !TYPES.contains(&self.type_name.as_str()) {
            return Err(unknown_name("type", &self.type_name, TYPES));
        }
        self.items.iter().try_for_each(|items| items.validate())?;
        self.fields.iter().try_for_each(Options::validate)?;
        self.default.iter().try_for_each(|default| self.check(&default.clone().into()).map(drop))
    }

    fn without_handles(&self, described: &Value) -> Option<Value> {
        match (described, &self.items, &self.fields) {
            _ if ["tensor", "cache", "bytes"].contains(&self.type_name.as_str()) => None,
            (Value::List(items), Some(spec), _) => {
                Some(Value::List(items.iter().filter_map(|item| spec.without_handles(item)).collect()))
            }
            (Value::Map(map), _, Some(fields)) => {
                let kept = fields.without_handles(map);
                let whole = fields.0.iter().all(|(name, spec)| !spec.required || kept.get(name).is_some());
                whole.then(|| kept.into())
            }
            _ => Some(described.clone()),
        }
    }

    fn check(&self, value: &Value) -> Result<Value> {
        let value = match (self.type_name.as_str(), value) {
            ("float", Value::Int(number)) => Value::Float(*number as f64),
            ("int", Value::Float(number)) if number.fract() == 0.0 && number.abs() < 2f64.powi(53) => {
                Value::Int(*number as i64)
            }
            ("list", Value::List(items)) => {
                let item = |(index, item): (usize, &Value)| match &self.items {
                    Some(spec) => spec.check(item).map_err(|error| error.within(format!("item {index}"))),
                    None => Ok(item.clone()),
                };
                Value::List(items.iter().enumerate().map(item).collect::<Result<_>>()?)
            }
            // One item stands for a list of one.
            ("list", item) if self.items.is_some() => return self.check(&Value::List(vec![item.clone()])),
            ("map", Value::Map(map)) => {
                self.fields.as_ref().map_or(Ok(map.clone()), |fields| fields.resolve(map, None))?.into()
            }
            (wanted, value) if wanted == value.type_name() => value.clone(),
            (wanted, value) => {
                let quoted =
                    if value.host_bytes() < MOST_QUOTED_BYTES { value.to_json().to_string() } else { "…".into() };
                bail!(InvalidArgument, "it takes a value of type {wanted}, not the {} {quoted}", value.type_name())
            }
        };
        if let Some(number) = value.as_float() {
            ensure!(number.is_finite(), InvalidArgument, "{number} is not a finite number");
            if let Some(min) = self.min.as_ref().filter(|min| min.as_f64().is_some_and(|min| number < min)) {
                bail!(InvalidArgument, "{number} is too small; the least is {min}");
            }
            if let Some(max) = self.max.as_ref().filter(|max| max.as_f64().is_some_and(|max| number > max)) {
                bail!(InvalidArgument, "{number} is too large; the most is {max}");
            }
        }
        match (&self.choices, value.as_str()) {
            (Some(choices), Some(text)) if !choices.iter().any(|choice| choice == text) => {
                Err(unknown_name("value", text, choices.iter().map(String::as_str)))
            }
            _ => Ok(value),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn resolve(given: Json, defaults: Json) -> Result<Json> {
        let options: Options = serde_json::from_value(json!({
            "steps": {"type": "int", "default": 4, "min": 1, "max": 9},
            "shift": {"type": "float", "default": 5},
            "solver": {"type": "string", "choices": ["unipc", "renoise"]},
            "lora": {"type": "list", "items": {"type": "map", "fields": {"file": {"type": "string", "required": true}}}},
        }))
        .unwrap();
        let [Value::Map(given), Value::Map(defaults)] = [given, defaults].map(Value::from) else { unreachable!() };
        Ok(options.resolve(&given, Some(&defaults))?.to_json())
    }

    #[test]
    fn a_faulty_schema_is_refused_by_name() {
        let loading = |name: &str, option: Json| json!({"load": {name: option}, "tasks": {}});
        let task = |name: &str, kind: &str| json!({"tasks": {name: {"kind": kind, "help": ""}}});
        for (schema, cause) in [
            (loading("steps", json!({"type": "integer"})), "integer"),
            (loading("steps", json!({"type": "int", "maximum": 3})), "maximum"),
            (loading("steps", json!({"type": "int", "default": 4, "max": 3})), "steps"),
            (loading("sizes", json!({"type": "list", "items": {"type": "size"}})), "sizes"),
            (loading("precision", json!({"type": "int"})), "`precision`, which is the core's"),
            (loading("rillet_mine", json!({"type": "int"})), "rillet_mine"),
            (json!({"unsupported": ["precision=fp4"], "tasks": {}}), "precision=fp4"),
            (json!({"releases": [{"name": "a", "repos": []}], "tasks": {}}), "repos"),
            (task("draw", "samplers"), "samplers"),
            (task("pictures", "decoder"), "pictures"),
        ] {
            let message = Schema::parse(&schema.to_string(), "a").err().unwrap().message;
            assert!(message.contains(cause), "{message}");
        }
        assert!(Schema::parse(&loading("weights", json!({"type": "string"})).to_string(), "a").is_ok());
    }

    #[test]
    fn given_values_win_over_the_model_and_the_schema() {
        let values =
            resolve(json!({"steps": 2.0, "shift": null, "lora": {"file": "a"}}), json!({"steps": 3, "shift": 7}));
        assert_eq!(values.unwrap(), json!({"steps": 2, "shift": 7.0, "lora": [{"file": "a"}]}));
        assert_eq!(resolve(json!({}), json!({})).unwrap(), json!({"steps": 4, "shift": 5.0}));
    }

    #[test]
    fn errors_name_the_option_and_the_nearest_valid_value() {
        for (given, message) in [
            (json!({"stesp": 1}), "unknown option `stesp`; did you mean `steps`?"),
            (json!({"steps": 0}), "option `steps`: 0 is too small; the least is 1"),
            (json!({"steps": 10}), "option `steps`: 10 is too large; the most is 9"),
            (json!({"steps": 1.5}), "option `steps`: it takes a value of type int, not the float 1.5"),
            (json!({"solver": "unipx"}), "option `solver`: unknown value `unipx`; did you mean `unipc`?"),
            (json!({"lora": [{}]}), "option `lora`: item 0: option `file` is required: "),
        ] {
            assert_eq!(resolve(given, json!({})).unwrap_err().message, message);
        }
    }
}
