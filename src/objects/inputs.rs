//! A call's inputs: its tensors, and the caches among its options.

use super::{Cache, Model, history};
use crate::context::Context;
use crate::device::Queue;
use crate::device::cpu::first_non_finite;
use rillet_base::{Dtype, Map, Result, Tensor, Value, bail, ensure, error};
use std::sync::Arc;

/// Device memory for the core's copy of an input. It is not scratch, since a plugin can run no graph while scratch is held.
#[derive(Default)]
pub struct InputBuffer(Option<Tensor>);

impl InputBuffer {
    /// Dense f32, at the same address as before unless it has to grow.
    pub fn floats(&mut self, queue: &Queue, shape: &[usize]) -> Result<Tensor> {
        let elements = Tensor::bytes_for(Dtype::F32, shape)? / Dtype::F32.size();
        let kept = self.0.take().filter(|memory| memory.elements() >= elements);
        let memory = kept.map_or_else(|| queue.owned(Dtype::F32, &[elements]), Ok)?;
        Ok(self.0.insert(memory).slice(0, 0..elements).reshape(shape))
    }
}

/// Refuses a tensor on another device, and a host tensor that is not finite. A device tensor is not read, since that
/// would wait for the device.
pub fn check_tensor(context: &Context, tensor: &Tensor) -> Result<()> {
    if !tensor.on_host() {
        return context.queue.check_resident([tensor]).map_err(|error| error.within("pass it through host memory"));
    }
    if tensor.dtype().is_float() {
        let dense = if tensor.is_dense() { tensor.clone() } else { context.queue.to_host(tensor)? };
        if let Some(index) = first_non_finite(&dense) {
            bail!(InvalidArgument, "element {index} of {tensor:?} is NaN or infinite");
        }
    }
    Ok(())
}

/// Calls `body` while the options' device tensors are ready in our stream's order, and their caches are held still.
pub fn with_inputs<T>(
    context: &Context,
    model: &Arc<Model>,
    options: &Map,
    body: impl FnOnce(&rillet_abi::Value) -> Result<T>,
) -> Result<T> {
    let (mut on_device, mut caches) = (false, Vec::<Arc<Cache>>::new());
    options.clone().visit_leaves(&mut |value| {
        match value {
            Value::Tensor(tensor) => {
                check_tensor(context, tensor)?;
                on_device |= !tensor.on_host();
            }
            Value::Cache(handle) => {
                let cache = handle.owner.clone().and_then(|owner| owner.downcast::<Cache>().ok());
                let cache = cache.ok_or_else(|| error!(InvalidArgument, "this is not a cache"))?;
                ensure!(Arc::ptr_eq(&cache.object.model, model), InvalidArgument, "the cache belongs to another model");
                if !caches.iter().any(|known| Arc::ptr_eq(known, &cache)) {
                    caches.push(cache);
                }
            }
            _ => {}
        }
        Ok(())
    })?;
    // In one order for all threads, so that none waits in a circle.
    caches.sort_by_key(Arc::as_ptr);
    let _turns: Vec<_> = caches.iter().map(|cache| crate::lock(&cache.lending)).collect();
    let held = caches.iter().map(|cache| cache.object.hold_settled()).collect::<Result<Vec<_>>>()?;
    if on_device {
        context.queue.follow_caller()?;
    }
    let call = history::of_call(context, options, held.iter().map(|cache| &cache.context.history))?;
    let outcome = options.with_abi(body).inspect(|_| context.history.add(&call));
    if on_device {
        context.queue.lead_caller()?;
    }
    if !held.is_empty() {
        // Once they are free, their owners may change what our queued work reads.
        context.queue.wait()?;
    }
    outcome
}

/// The options with tensors and caches described and not held, fit to keep after the call.
pub fn detached(options: &Map) -> Map {
    match options.to_json().into() {
        Value::Map(map) => map,
        _ => Map::new(),
    }
}
