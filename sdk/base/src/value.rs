//! Named, typed values: options, results and descriptions.

use crate::{Owner, Result, Tensor, bail, check_host_memory, ensure, error, ffi, try_with_capacity};
use rillet_abi as abi;
use serde_json::{Value as Json, json};
use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::c_void;

const MAX_DEPTH: usize = 32;
/// Among the options of a task, the list of those that the caller gave. The others are defaults.
const GIVEN: &str = "rillet_given";
/// About what a value takes beside its contents, with the allocator's share.
const VALUE_BYTES: usize = 64;
/// A map's first entry allocates a whole node of its B-tree.
const MAP_BYTES: usize = 640;

/// An object that the other side of the ABI knows by its address, and what keeps it alive. Anyone can make one, so the SDK
/// follows only an address that the core lent to the current call.
#[derive(Clone, Debug)]
pub struct Handle {
    pub address: usize,
    pub owner: Option<Owner>,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    String(String),
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Map(Map),
    Tensor(Box<Tensor>),
    Cache(Handle),
    Kv(Handle),
}

#[derive(Clone, Debug, Default)]
pub struct Map(pub BTreeMap<String, Value>);

impl Value {
    /// The name of its type, as schemas spell it.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Float(_) => "float",
            Self::String(_) => "string",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "list",
            Self::Map(_) => "map",
            Self::Tensor(_) => "tensor",
            Self::Cache(_) => "cache",
            Self::Kv(_) => "kv",
        }
    }

    pub fn as_float(&self) -> Option<f64> {
        match self {
            Self::Int(value) => Some(*value as f64),
            Self::Float(value) => Some(*value),
            _ => None,
        }
    }

    pub fn as_map(&self) -> Option<&Map> {
        if let Self::Map(map) = self { Some(map) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// Tensors, bytes and caches appear as descriptions.
    pub fn to_json(&self) -> Json {
        match self {
            Self::Null => Json::Null,
            Self::Bool(value) => json!(value),
            Self::Int(value) => json!(value),
            Self::Float(value) => json!(value),
            Self::String(text) => json!(text),
            Self::Bytes(bytes) => json!({ "bytes": bytes.len() }),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(map) => map.to_json(),
            Self::Tensor(tensor) => json!({ "dtype": tensor.dtype().name(), "shape": tensor.shape() }),
            Self::Cache(_) | Self::Kv(_) => json!({ self.type_name(): true }),
        }
    }

    /// About how much host memory a copy takes. Copies share their tensors' data.
    pub fn host_bytes(&self) -> usize {
        VALUE_BYTES
            + match self {
                Self::String(text) => text.len(),
                Self::Bytes(bytes) => bytes.len(),
                Self::List(items) => items.iter().map(Self::host_bytes).sum(),
                Self::Map(map) => map.host_bytes(),
                Self::Tensor(_) => size_of::<Tensor>(),
                _ => 0,
            }
    }

    /// Parses JSON, if the host has room for its values.
    pub fn parse_json(json: &str) -> Result<Self> {
        let bytes_of = |byte| match byte {
            b'{' => MAP_BYTES,
            b',' | b':' | b'[' => VALUE_BYTES,
            _ => 1,
        };
        // The parser's tree, the room that it grows into, and the values that are made from it.
        check_host_memory(3 * json.bytes().map(bytes_of).sum::<usize>())?;
        let parsed = serde_json::from_str::<Json>(json);
        parsed.map(Self::from).map_err(|error| error!(InvalidArgument, "the JSON is not valid: {error}"))
    }

    /// Calls `visit` on every value that is not a list or a map.
    pub fn visit_leaves(&mut self, visit: &mut impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        match self {
            Self::List(items) => items.iter_mut().try_for_each(|item| item.visit_leaves(visit)),
            Self::Map(map) => map.visit_leaves(visit),
            leaf => visit(leaf),
        }
    }

    /// `keep` receives what the C form points to.
    fn to_abi(&self, keep: &mut Vec<Box<dyn Any>>) -> abi::Value {
        let of = |kind| abi::Value { kind, ..Default::default() };
        match self {
            Self::Null => of(abi::VALUE_NULL),
            Self::Bool(value) => abi::Value { integer: i64::from(*value), ..of(abi::VALUE_BOOL) },
            Self::Int(value) => abi::Value { integer: *value, number: *value as f64, ..of(abi::VALUE_INT) },
            Self::Float(value) => abi::Value { number: *value, ..of(abi::VALUE_FLOAT) },
            Self::String(text) => {
                abi::Value { data: kept(terminated(text), keep), count: text.len(), ..of(abi::VALUE_STRING) }
            }
            Self::Bytes(bytes) => {
                abi::Value { data: bytes.as_ptr().cast(), count: bytes.len(), ..of(abi::VALUE_BYTES) }
            }
            Self::List(items) => {
                let raw = items.iter().map(|item| item.to_abi(keep)).collect();
                abi::Value { data: kept(raw, keep), count: items.len(), ..of(abi::VALUE_LIST) }
            }
            Self::Map(map) => map.to_abi(keep),
            Self::Tensor(tensor) => abi::Value { data: kept(vec![tensor.to_abi()], keep), ..of(abi::VALUE_TENSOR) },
            Self::Cache(handle) => abi::Value { data: handle.address as *const c_void, ..of(abi::VALUE_CACHE) },
            Self::Kv(handle) => abi::Value { data: handle.address as *const c_void, ..of(abi::VALUE_KV) },
        }
    }

    unsafe fn from_abi(raw: &abi::Value, depth: usize) -> Result<Self> {
        ensure!(depth < MAX_DEPTH, InvalidArgument, "values nest more than {MAX_DEPTH} deep");
        check_host_memory(match raw.kind {
            abi::VALUE_STRING | abi::VALUE_BYTES => raw.count,
            abi::VALUE_MAP => raw.count.saturating_mul(2 * VALUE_BYTES).saturating_add(MAP_BYTES),
            _ => 0,
        })?;
        // SAFETY: each arm reads `data` as what the ABI says that its kind points to.
        unsafe {
            let bytes = || ffi::slice(raw.data.cast::<u8>(), raw.count, "a value's data");
            let items = || ffi::slice(raw.data.cast::<abi::Value>(), raw.count, "a value's items");
            Ok(match raw.kind {
                abi::VALUE_NULL => Self::Null,
                abi::VALUE_BOOL => Self::Bool(raw.integer != 0),
                abi::VALUE_INT => Self::Int(raw.integer),
                abi::VALUE_FLOAT => Self::Float(raw.number),
                abi::VALUE_STRING => Self::String(String::from_utf8_lossy(bytes()?).into_owned()),
                abi::VALUE_BYTES => Self::Bytes(bytes()?.to_vec()),
                abi::VALUE_LIST => {
                    let mut list = try_with_capacity(raw.count)?;
                    for item in items()? {
                        list.push(Self::from_abi(item, depth + 1)?);
                    }
                    Self::List(list)
                }
                abi::VALUE_MAP => {
                    let entry = |item: &abi::Value| {
                        Ok((ffi::text(item.name, "a name in a map")?.to_owned(), Self::from_abi(item, depth + 1)?))
                    };
                    Self::Map(Map(items()?.iter().map(entry).collect::<Result<_>>()?))
                }
                abi::VALUE_TENSOR => Tensor::from_abi(ffi::reference(raw.data.cast(), "a tensor")?)?.into(),
                abi::VALUE_CACHE => Self::Cache(Handle { address: raw.data as usize, owner: None }),
                abi::VALUE_KV => Self::Kv(Handle { address: raw.data as usize, owner: None }),
                other => bail!(Unsupported, "unknown kind of value {other}"),
            })
        }
    }
}

fn terminated(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}

fn kept<T: 'static>(items: Vec<T>, keep: &mut Vec<Box<dyn Any>>) -> *const c_void {
    let address = items.as_ptr().cast();
    keep.push(Box::new(items));
    address
}

impl Map {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.to_owned(), value.into());
    }

    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.set(name, value);
        self
    }

    /// These options of a task, with the names of those that the caller has `given`.
    #[must_use]
    pub fn noting_given(&self, given: &Self) -> Self {
        let names = given.0.keys().filter(|name| given.get(name).is_some());
        self.clone().with(GIVEN, names.cloned().collect::<Vec<_>>())
    }

    /// Whether the caller gave this option of a task. No option of restored state counts as given.
    pub fn was_given(&self, name: &str) -> bool {
        self.texts(GIVEN).any(|given| given == name)
    }

    /// As [`Value::host_bytes`].
    pub fn host_bytes(&self) -> usize {
        MAP_BYTES + self.0.iter().map(|(name, value)| VALUE_BYTES + name.len() + value.host_bytes()).sum::<usize>()
    }

    /// A null counts as absent.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !matches!(value, Value::Null))
    }

    pub fn flag(&self, name: &str) -> bool {
        matches!(self.get(name), Some(Value::Bool(true)))
    }

    /// As `flag`, for a switch that may be left open.
    pub fn choice(&self, name: &str) -> Option<bool> {
        self.get(name).map(|_| self.flag(name))
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        if let Some(Value::Int(value)) = self.get(name) { Some(*value) } else { None }
    }

    /// An integer that is not negative.
    pub fn count(&self, name: &str) -> Option<usize> {
        self.int(name).and_then(|value| value.try_into().ok())
    }

    pub fn float(&self, name: &str) -> Option<f64> {
        self.get(name)?.as_float()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub fn list(&self, name: &str) -> Option<&[Value]> {
        if let Some(Value::List(items)) = self.get(name) { Some(items) } else { None }
    }

    /// The strings of a list; none when it is absent.
    pub fn texts(&self, name: &str) -> impl Iterator<Item = &str> {
        self.list(name).unwrap_or_default().iter().filter_map(Value::as_str)
    }

    /// The maps of a list; none when it is absent.
    pub fn maps(&self, name: &str) -> impl Iterator<Item = &Self> {
        self.list(name).unwrap_or_default().iter().filter_map(Value::as_map)
    }

    pub fn map(&self, name: &str) -> Option<&Self> {
        self.get(name)?.as_map()
    }

    /// A tensor that came through the ABI is borrowed: copy it to keep it beyond the call.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.get(name)?.as_tensor()
    }

    /// Reads a value that must be there: `options.need("steps", Map::count)`.
    pub fn need<'a, T>(&'a self, name: &str, read: impl FnOnce(&'a Self, &str) -> Option<T>) -> Result<T> {
        read(self, name).ok_or_else(|| error!(InvalidArgument, "`{name}` is required"))
    }

    /// Every value, at any depth, that is not a list or a map.
    pub fn leaves(&self) -> impl Iterator<Item = &Value> {
        let mut pending: Vec<&Value> = self.0.values().collect();
        std::iter::from_fn(move || {
            loop {
                match pending.pop()? {
                    Value::List(items) => pending.extend(items),
                    Value::Map(map) => pending.extend(map.0.values()),
                    leaf => return Some(leaf),
                }
            }
        })
    }

    pub fn visit_leaves(&mut self, visit: &mut impl FnMut(&mut Value) -> Result<()>) -> Result<()> {
        let mut entries = self.0.iter_mut();
        entries
            .try_for_each(|(name, value)| value.visit_leaves(visit).map_err(|error| error.within(format!("`{name}`"))))
    }

    pub fn to_json(&self) -> Json {
        self.0.iter().map(|(name, value)| (name.clone(), value.to_json())).collect()
    }

    fn to_abi(&self, keep: &mut Vec<Box<dyn Any>>) -> abi::Value {
        let named = |(name, value): (&String, &Value)| {
            let name = kept(terminated(name), keep).cast();
            abi::Value { name, ..value.to_abi(keep) }
        };
        let items = self.0.iter().map(named).collect();
        abi::Value { kind: abi::VALUE_MAP, data: kept(items, keep), count: self.0.len(), ..Default::default() }
    }

    /// Lends the C form to `body`.
    pub fn with_abi<T>(&self, body: impl FnOnce(&abi::Value) -> T) -> T {
        let mut keep = Vec::new();
        body(&self.to_abi(&mut keep))
    }

    /// # Safety
    /// `raw` is null or a valid value, whose tensors stay valid while they are used.
    pub unsafe fn from_abi(raw: *const abi::Value) -> Result<Self> {
        // SAFETY: the caller's promise.
        match unsafe { Value::from_abi(ffi::reference(raw, "a map")?, 0) }? {
            Value::Map(map) => Ok(map),
            other => bail!(InvalidArgument, "a map was expected, not a {}", other.type_name()),
        }
    }
}

impl From<Json> for Value {
    fn from(json: Json) -> Self {
        match json {
            Json::Null => Self::Null,
            Json::Bool(value) => Self::Bool(value),
            Json::Number(number) => number.as_i64().map_or(Self::Float(number.as_f64().unwrap_or(f64::NAN)), Self::Int),
            Json::String(text) => Self::String(text),
            Json::Array(items) => items.into(),
            Json::Object(entries) => Self::Map(Map(entries.into_iter().map(|(name, x)| (name, x.into())).collect())),
        }
    }
}

macro_rules! value_from {
    ($($from:ty: |$value:ident| $to:expr;)*) => {$(
        impl From<$from> for Value {
            fn from($value: $from) -> Self {
                $to
            }
        }
    )*};
}

value_from! {
    bool: |value| Self::Bool(value);
    i64: |value| Self::Int(value);
    usize: |value| Self::Int(value as i64);
    f64: |value| Self::Float(value);
    &str: |text| Self::String(text.to_owned());
    String: |text| Self::String(text);
    Map: |map| Self::Map(map);
    Tensor: |tensor| Self::Tensor(Box::new(tensor));
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn survives_the_c_form() {
        let map = Map::new()
            .with("nested", json!({"list": [1, 2.5, "a\u{0}b", null, true], "empty": {}}))
            .with("tensor", Tensor::from_f32(vec![1.0, 2.0], &[2, 1]));
        // SAFETY: `map` outlives the copy.
        let copy = map.with_abi(|raw| unsafe { Map::from_abi(raw) }).unwrap();
        assert_eq!(copy.to_json(), map.to_json());
        assert_eq!(copy.tensor("tensor").unwrap().to_vec::<f32>(), [1.0, 2.0]);
    }
}
