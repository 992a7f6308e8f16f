//! A request in flight.

use super::stateful::{State, Stateful};
use super::{Cache, Model, Savable};
use crate::loader::entry;
use rillet_abi as abi;
use rillet_base::ffi::c_string;
use rillet_base::{Map, Result, Tensor, ensure, unknown_name};
use std::sync::Arc;

pub struct Sampler {
    pub object: Stateful<Loan>,
    pub(super) table: abi::SamplerTable,
}

// SAFETY: the table's one pointer leads to a constant of a library that is never unloaded.
unsafe impl Send for Sampler {}
// SAFETY: as above.
unsafe impl Sync for Sampler {}

/// The output that the caller last read. Boxed, since the C form points into it.
#[derive(Default)]
pub struct Loan(Option<Box<Tensor>>);

/// The caller's stream may still be reading a lent device tensor that the next call overwrites.
fn recall_loan(state: &mut State<Loan>) -> Result<()> {
    match state.own.0.take() {
        Some(tensor) if !tensor.on_host() => state.context.queue.follow_caller(),
        _ => Ok(()),
    }
}

pub(super) fn begin_step(state: &mut State<Loan>) -> Result<()> {
    state.context.check_cancelled()?;
    recall_loan(state)
}

impl Sampler {
    pub fn create(model: &Arc<Model>, task: Option<&str>, options: &Map) -> Result<Self> {
        let task = task.unwrap_or(model.default_task());
        // SAFETY: the lifecycle of this family's samplers.
        let create = |lifecycle| unsafe { Stateful::create(model, lifecycle, Self::KIND, task, options) };
        model.precompiling((task, options), || Self::assemble(model, create))
    }

    pub fn step(&self) -> Result<abi::Step> {
        let _turn = self.object.model.runtime.take_turn()?;
        self.object.enter(|state| begin_step(state).and_then(|()| self.finish_step(state)))
    }

    pub(super) fn finish_step(&self, state: &State<Loan>) -> Result<abi::Step> {
        let (step, mut report) =
            (entry(self.table.step, "step")?, abi::Step { size: size_of::<abi::Step>(), ..Default::default() });
        // SAFETY: a plugin's entry, given its own object.
        state.context.call(|context| unsafe { step(context, self.object.raw(), &mut report) })?;
        state.context.history.add(b"step");
        if report.done != 0 {
            state.context.release_scratch_if_short()?;
        }
        Ok(report)
    }

    pub fn update(&self, given: &Map) -> Result<()> {
        let update = entry(self.table.update, "update")?;
        let _turn = self.object.model.runtime.together("updating a sampler", given)?;
        self.object.enter(|state| recall_loan(state).and_then(|()| self.object.update(state, "sampler", given, update)))
    }

    fn recall(&self) -> Result<()> {
        let _bound = self.object.model.runtime.device.bind()?;
        recall_loan(&mut *self.object.hold()?)
    }

    pub fn reset(&self) -> Result<()> {
        self.recall()?;
        self.object.reset(|_| ())
    }

    /// `device` is a `RILLET_DEVICE_*` value.
    pub fn read(&self, name: &str, device: i32) -> Result<abi::Tensor> {
        let outputs = &self.object.model.family.schema.task("sampler", &self.object.task)?.outputs;
        if !outputs.contains_key(name) {
            return Err(unknown_name("output", name, outputs.keys().map(String::as_str)));
        }
        let read = entry(self.table.read, "read")?;
        self.object.enter(|state| {
            recall_loan(state)?;
            let (queue, mut raw) = (&state.context.queue, abi::Tensor::default());
            // SAFETY: a plugin's entry, which lends a tensor until the next call.
            let mut tensor = unsafe {
                state
                    .context
                    .call_shielded(|context| read(context, self.object.raw(), c_string(name).as_ptr(), &mut raw))?;
                Tensor::from_abi(&raw)?
            };
            let on_host = tensor.on_host() || device == abi::DEVICE_CPU;
            if on_host != tensor.on_host() || !tensor.is_dense() {
                let (dtype, shape) = (tensor.dtype(), tensor.shape());
                let dense = if on_host { Tensor::host_zeros(dtype, shape) } else { queue.owned(dtype, shape) }?;
                queue.copy(&tensor, &dense)?;
                tensor = dense;
            }
            ensure!(
                device == abi::DEVICE_ANY || device == tensor.device().kind,
                InvalidArgument,
                "`{name}` cannot be had on device kind {device}"
            );
            if !tensor.on_host() {
                queue.lead_caller()?;
            }
            Ok(state.own.0.insert(Box::new(tensor)).to_abi())
        })
    }

    pub fn fork_cache(&self, name: &str) -> Result<Cache> {
        let fork = entry(self.table.fork_cache, "fork_cache")?;
        let _turn = self.object.model.runtime.together("forking a sampler's cache", &Map::new().with("name", name))?;
        self.object.enter(|state| {
            // SAFETY: a plugin's entry, which makes an object of its cache extension.
            state.context.shielded(|| unsafe {
                Cache::forked(&self.object.model, &state.context, |context, cache| {
                    fork(context, self.object.raw(), c_string(name).as_ptr(), cache)
                })
            })
        })
    }
}

impl Savable for Sampler {
    const KIND: &str = "sampler";
    type Own = Loan;

    fn object(&self) -> &Stateful<Loan> {
        &self.object
    }

    fn assemble(model: &Model, make: impl FnOnce(*const abi::Lifecycle) -> Result<Stateful<Loan>>) -> Result<Self> {
        // SAFETY: the ABI defines this table for this name.
        let table: abi::SamplerTable = unsafe { model.family.extension(c"rillet.sampler/1") }?;
        Ok(Self { object: make(table.lifecycle)?, table })
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        let _ = self.recall();
    }
}
