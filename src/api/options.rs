use super::handle::{self, Cache, Options};
use crate::ffi::error::guard;
use crate::lock;
use rillet_abi as abi;
use rillet_base::ffi::{self, c_string};
use rillet_base::{
    Handle, Map, Result, Tensor, Value, bail, check_host_memory, ensure, error, try_to_vec, unknown_name,
};
use std::collections::HashSet;
use std::ffi::{CString, c_char, c_void};
use std::sync::Mutex;

/// Deep enough for any request, and shallow enough for every recursive walk.
const DEEPEST: usize = 24;
/// The most copies of a call's options that exist at once, as they are checked, handed to a plugin and kept for describing.
const COPIES_IN_A_CALL: usize = 10;
/// The copies that a getter holds at once: a JSON tree, its text as that grows, and the string that is lent.
const COPIES_IN_A_GETTER: usize = 5;

#[derive(Default)]
pub struct Values {
    map: Map,
    /// Strings that the caller may be holding.
    lent: Mutex<HashSet<CString>>,
}

impl From<Map> for Values {
    fn from(map: Map) -> Self {
        Self { map, lent: Mutex::default() }
    }
}

impl Values {
    fn lend(&self, text: &str) -> *const c_char {
        let (mut lent, text) = (lock(&self.lent), c_string(text));
        lent.insert(text.clone());
        lent.get(&text).map_or(std::ptr::null(), |kept| kept.as_ptr())
    }
}

/// The values of a call's options, of which NULL has none.
pub unsafe fn given<'a>(options: *const Options) -> Result<&'a Map> {
    static NONE: Map = Map(std::collections::BTreeMap::new());
    // SAFETY: the caller keeps to the header.
    let map = if options.is_null() { &NONE } else { &unsafe { handle::object(options) }?.map };
    check_host_memory(COPIES_IN_A_CALL * map.host_bytes()).map_err(|error| error.within("the options"))?;
    Ok(map)
}

fn copy_of(map: &Map) -> Result<Value> {
    check_host_memory(map.host_bytes()).map(|()| map.clone().into())
}

/// Text that is about to be copied.
unsafe fn text_to_keep<'a>(text: *const c_char, what: &str) -> Result<&'a str> {
    // SAFETY: the caller keeps to the header.
    let text = unsafe { ffi::text(text, what) }?;
    check_host_memory(text.len()).map(|()| text)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::List(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Map(map) => 1 + map.0.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// The value is made before the options are borrowed, since it may be read from them.
unsafe fn change(
    options: *mut Options,
    make: impl FnOnce() -> Result<Value>,
    apply: impl FnOnce(&mut Map, Value) -> Result<()>,
) -> *mut abi::Error {
    guard(|| {
        let value = make()?;
        ensure!(depth(&value) <= DEEPEST, InvalidArgument, "values nest more than {DEEPEST} deep");
        // SAFETY: the caller keeps to the header.
        let values = unsafe { handle::object_mut(options) }?;
        apply(&mut values.map, value)?;
        lock(&values.lent).clear();
        Ok(())
    })
}

unsafe fn set(options: *mut Options, name: *const c_char, make: impl FnOnce() -> Result<Value>) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { change(options, make, |map, value| text_to_keep(name, "the name").map(|name| map.set(name, value))) }
}

unsafe fn find<T>(
    options: *const Options,
    name: *const c_char,
    wanted: &str,
    convert: impl FnOnce(&Values, &Value) -> Option<T>,
) -> Result<T> {
    // SAFETY: the caller keeps to the header.
    let (values, name) = unsafe { (handle::object(options)?, ffi::text(name, "the name")?) };
    let missing = || error!(NotFound, "{}", unknown_name("name", name, values.map.0.keys().map(String::as_str)));
    let value = values.map.0.get(name).ok_or_else(missing)?;
    check_host_memory(COPIES_IN_A_GETTER * value.host_bytes())?;
    convert(values, value)
        .ok_or_else(|| error!(InvalidArgument, "`{name}` is of type {}, not {wanted}", value.type_name()))
}

unsafe fn get<T>(
    options: *const Options,
    name: *const c_char,
    out: *mut T,
    wanted: &str,
    convert: impl FnOnce(&Values, &Value) -> Option<T>,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe {
        ffi::output(out, "the place for the value")?.write(find(options, name, wanted, convert)?);
        Ok(())
    })
}

/// Makes an empty set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_create(options: *mut *mut Options) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(options, || Ok(Values::default())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_release(options: *mut Options) {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::release(options) }
}

/// Each setter replaces any value of that name. Names are checked by the call that receives the options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_set_bool(
    options: *mut Options,
    name: *const c_char,
    value: i32,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { set(options, name, || Ok((value != 0).into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_set_int(
    options: *mut Options,
    name: *const c_char,
    value: i64,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { set(options, name, || Ok(value.into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_set_float(
    options: *mut Options,
    name: *const c_char,
    value: f64,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { set(options, name, || Ok(value.into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_set_string(
    options: *mut Options,
    name: *const c_char,
    value: *const c_char,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { set(options, name, || Ok(text_to_keep(value, "the string")?.into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_set_bytes(
    options: *mut Options,
    name: *const c_char,
    bytes: *const c_void,
    count: usize,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { set(options, name, || try_to_vec(ffi::slice(bytes.cast(), count, "the bytes")?).map(Value::Bytes)) }
}

/// Sets any value that JSON can spell, such as a list; `null` restores the default. With a NULL name the JSON is an
/// object, and each of its members is set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_set_json(
    options: *mut Options,
    name: *const c_char,
    json: *const c_char,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        let parse = || Value::parse_json(ffi::text(json, "the JSON")?);
        let merge = |map: &mut Map, value| {
            let Value::Map(members) = value else { bail!(InvalidArgument, "JSON with no name must be an object") };
            map.0.extend(members.0);
            Ok(())
        };
        if name.is_null() { change(options, parse, merge) } else { set(options, name, parse) }
    }
}

/// The shape is copied and the data is borrowed: it must be valid during each call that receives these options. Those
/// calls copy what they keep.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_set_tensor(
    options: *mut Options,
    name: *const c_char,
    tensor: *const abi::Tensor,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { set(options, name, || Ok(Tensor::from_abi(ffi::reference(tensor, "the tensor")?)?.into())) }
}

/// The options keep the cache alive. A call that receives it takes a fork.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_set_cache(
    options: *mut Options,
    name: *const c_char,
    cache: *const Cache,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        set(options, name, || {
            let cache = handle::object(cache)?;
            Ok(Value::Cache(Handle { address: cache.object.raw() as usize, owner: Some(cache.clone()) }))
        })
    }
}

/// Sets a copy of `map`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_set_map(
    options: *mut Options,
    name: *const c_char,
    map: *const Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { set(options, name, || copy_of(&handle::object(map)?.map)) }
}

/// Adds a copy of `map` to the list of that name, which is started if need be. So a list can hold tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_append_map(
    options: *mut Options,
    name: *const c_char,
    map: *const Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        let append = |values: &mut Map, item| {
            let name = text_to_keep(name, "the name")?;
            match values.0.entry(name.to_owned()).or_insert(Value::List(Vec::new())) {
                Value::List(items) => items.push(item),
                other => bail!(InvalidArgument, "`{name}` is of type {}, not list", other.type_name()),
            }
            Ok(())
        };
        change(options, || copy_of(&handle::object(map)?.map), append)
    }
}

/// A bool reads as 0 or 1. Each getter fails with `RILLET_ERROR_NOT_FOUND` for a name that is not there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_get_int(
    options: *const Options,
    name: *const c_char,
    value: *mut i64,
) -> *mut abi::Error {
    let convert = |_: &Values, value: &Value| match value {
        Value::Int(value) => Some(*value),
        Value::Bool(value) => Some(i64::from(*value)),
        _ => None,
    };
    // SAFETY: the caller keeps to the header.
    unsafe { get(options, name, value, "int", convert) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_get_float(
    options: *const Options,
    name: *const c_char,
    value: *mut f64,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { get(options, name, value, "float", |_, value| value.as_float()) }
}

/// The results of this function and the next two last until the options are changed or released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_get_string(
    options: *const Options,
    name: *const c_char,
    value: *mut *const c_char,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { get(options, name, value, "string", |values, value| Some(values.lend(value.as_str()?))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_get_tensor(
    options: *const Options,
    name: *const c_char,
    tensor: *mut abi::Tensor,
) -> *mut abi::Error {
    let convert =
        |_: &Values, value: &Value| if let Value::Tensor(tensor) = value { Some(tensor.to_abi()) } else { None };
    // SAFETY: the caller keeps to the header.
    unsafe { get(options, name, tensor, "tensor", convert) }
}

/// Makes a copy of a map, for the caller to release. Its tensors last as long as either holds them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_get_map(
    options: *const Options,
    name: *const c_char,
    map: *mut *mut Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(map, || find(options, name, "map", |_, value| value.as_map().cloned().map(Values::from))) }
}

/// One value as JSON, or with a NULL name all of them. A tensor appears as its type and shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_options_get_json(
    options: *const Options,
    name: *const c_char,
    json: *mut *const c_char,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        if !name.is_null() {
            return get(options, name, json, "any", |values, value| Some(values.lend(&value.to_json().to_string())));
        }
        guard(|| {
            let values = handle::object(options)?;
            check_host_memory(COPIES_IN_A_GETTER * values.map.host_bytes())?;
            ffi::output(json, "the place for the JSON")?.write(values.lend(&values.map.to_json().to_string()));
            Ok(())
        })
    }
}
