//! Writing and reading an object's state. Users keep it in files, so its names and shapes are a format that must last.

use crate::{Context, Kv};
use rillet_base::{Dtype, Error, Map, Result, Tensor, Value, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A small value with no tensors, for [`Saved::plain`] to read. Its floats must be finite.
pub fn plain(value: &impl Serialize) -> Value {
    serde_json::to_value(value).expect("plain data is JSON").into()
}

/// Many numbers, for [`Saved::numbers`] to read.
pub fn numbers<T: bytemuck::Pod + Send + Sync>(values: &[T], dtype: Dtype) -> Tensor {
    Tensor::from_vec(values.to_vec(), dtype, &[values.len()])
}

/// A map of saved state. Its tensors are on the host, and on loan for the call.
#[derive(Clone, Copy)]
pub struct Saved<'a>(pub &'a Map);

impl<'a> Saved<'a> {
    fn wrong(name: &str) -> Error {
        error!(BadFile, "`{name}` is missing or wrong")
    }

    /// Refuses state in which the entry `name` is not `sound`.
    pub fn check(self, name: &str, sound: bool) -> Result<()> {
        if sound { Ok(()) } else { Err(Self::wrong(name)) }
    }

    pub fn plain<T: DeserializeOwned>(self, name: &str) -> Result<T> {
        let json = self.0.get(name).map(Value::to_json).unwrap_or_default();
        serde_json::from_value(json).map_err(|error| error!(BadFile, "`{name}`: {error}"))
    }

    pub fn optional(self, name: &str) -> Option<Self> {
        self.0.map(name).map(Self)
    }

    pub fn part(self, name: &str) -> Result<Self> {
        self.optional(name).ok_or_else(|| Self::wrong(name))
    }

    /// The maps of a list.
    pub fn parts(self, name: &str) -> Vec<Self> {
        self.0.maps(name).map(Self).collect()
    }

    pub fn tensor(self, name: &str) -> Result<&'a Tensor> {
        self.0.tensor(name).ok_or_else(|| Self::wrong(name))
    }

    /// The tensors of a list.
    pub fn tensors(self, name: &str) -> impl Iterator<Item = &'a Tensor> {
        self.0.list(name).unwrap_or_default().iter().filter_map(Value::as_tensor)
    }

    pub fn numbers<T: bytemuck::Pod>(self, name: &str, dtype: Dtype) -> Result<Vec<T>> {
        let tensor = self.tensor(name)?;
        self.check(name, tensor.dtype() == dtype).and_then(|()| tensor.try_to_vec())
    }

    /// Copies a tensor of floats to one of the same shape.
    pub fn fill(self, context: &Context, name: &str, to: &Tensor) -> Result<()> {
        let from = self.tensor(name)?;
        from.check_floats(name, to.shape()).and_then(|()| context.copy(from, to))
    }

    /// Gives `kv` the rows of a store, and their number. The state must be that which the current call was given.
    pub fn store(self, context: &Context, name: &str, kv: &mut Kv) -> Result<usize> {
        let Some(saved @ Value::Kv(_)) = self.0.get(name) else { return Err(Self::wrong(name)) };
        let address = context.loans.address_of(saved);
        let address = address.ok_or_else(|| error!(State, "the KV store `{name}` was not given to this call"))?;
        // SAFETY: the core lent this store to the current call.
        unsafe { kv.restore(context, address) }
    }

    /// `options`, with those of these entries that the state has.
    pub fn over(self, options: &Map, names: &[&str]) -> Map {
        let entries = names.iter().filter_map(|name| Some((name, self.0.get(name)?.clone())));
        entries.fold(options.clone(), |all, (name, value)| all.with(name, value))
    }
}
