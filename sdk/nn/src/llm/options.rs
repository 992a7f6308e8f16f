//! Checks of a request's options that a schema cannot make.

use rillet_sdk::{Context, Dtype, Map, Result, Tensor, Value, bail, ensure};
use std::ops::Range;

/// The values of a caller's i64 tensor, which must have this shape and lie within `bounds`.
pub fn integers(
    context: &Context,
    name: &str,
    given: &Tensor,
    shape: &[usize],
    bounds: Range<i64>,
) -> Result<Vec<i64>> {
    let fits = given.dtype() == Dtype::I64 && given.shape() == shape;
    ensure!(fits, InvalidArgument, "`{name}` is {given:?}; it must be i64 {shape:?}");
    let values = context.to_host(given, Dtype::I64)?.to_vec();
    ensure!(
        values.iter().all(|value| bounds.contains(value)),
        InvalidArgument,
        "each of `{name}` must lie from {} to {}",
        bounds.start,
        bounds.end - 1
    );
    Ok(values)
}

/// A list option of exactly two numbers.
pub fn pair(options: &Map, name: &str) -> Result<[f64; 2]> {
    match options.need(name, Map::list)?.iter().filter_map(Value::as_float).collect::<Vec<_>>()[..] {
        [first, second] => Ok([first, second]),
        _ => bail!(InvalidArgument, "`{name}` must be two numbers"),
    }
}

/// The options among `names` that the caller gave. A switch that is off, or an empty text or list, asks for nothing.
fn given<'a>(options: &'a Map, names: &'a [&'a str]) -> impl Iterator<Item = &'a str> {
    let asks = |value: &Value| match value {
        Value::Bool(on) => *on,
        Value::String(text) => !text.is_empty(),
        Value::List(items) => !items.is_empty(),
        _ => true,
    };
    names.iter().copied().filter(move |name| options.was_given(name) && options.get(name).is_some_and(asks))
}

/// Warns of each of `names` that the caller gave. Use it where the result is still what was asked for. `reason` follows
/// "has no effect".
pub fn warn_unused(context: &Context, options: &Map, names: &[&str], reason: &str) {
    given(options, names).for_each(|name| context.warn(&format!("`{name}` has no effect {reason}")));
}

/// Fails if the caller gave any of `names`. Use it where ignoring the option would give another result than was asked
/// for. `reason` follows "would have no effect".
pub fn refuse_unused(options: &Map, names: &[&str], reason: &str) -> Result<()> {
    match given(options, names).next() {
        Some(name) => bail!(InvalidArgument, "`{name}` would have no effect {reason}"),
        None => Ok(()),
    }
}

/// Refuses more `forced_tokens` than the option `limit` lets a reply have.
pub fn check_forced_tokens(options: &Map, limit: &str) -> Result<()> {
    let (forced, most) = (options.list("forced_tokens").unwrap_or_default().len(), options.need(limit, Map::count)?);
    ensure!(forced <= most, InvalidArgument, "there are {forced} `forced_tokens`, and `{limit}` is {most}; raise it");
    Ok(())
}
