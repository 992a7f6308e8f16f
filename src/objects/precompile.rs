//! Compiling a model's kernels while its weights are read.
//!
//! Which kernels a model needs shows only when it runs. So a second copy of it makes a dry run on another thread, on a stand-in for
//! the GPU that reads no weights, and each kernel that this launches is compiled at once. Whatever fails there is dropped: the real
//! run compiles what is missing, and reports its own errors.

use super::{Decoder, Model, Runtime, Sampler};
use crate::device::cuda::Gpu;
use rillet_abi as abi;
use rillet_base::{Map, Result, Tensor, Value, catch_panic};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A stream's first blocks differ from its later ones, which have more frames and more keys.
const OUTPUTS: usize = 3;
const MOST_STEPS: usize = 64;
/// A smaller model has loaded before anything is compiled, and is better served by a dry run of its first real request.
const LEAST_WEIGHT_BYTES: usize = 1 << 30;

/// What loads a model again.
pub struct Precompiler {
    pub path: PathBuf,
    pub options: Map,
}

/// A sampler's task and its options.
pub type Request<'a> = (&'a str, &'a Map);

/// The options that hold no tensor and no cache, which belong to the real device.
pub fn without_handles(options: &Map) -> Map {
    fn is_plain(value: &Value) -> bool {
        match value {
            Value::Tensor(_) | Value::Cache(_) | Value::Kv(_) => false,
            Value::List(items) => items.iter().all(is_plain),
            Value::Map(map) => map.0.values().all(is_plain),
            _ => true,
        }
    }
    Map(options
        .0
        .iter()
        .filter(|(_, value)| is_plain(value))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect())
}

impl Precompiler {
    /// Does `work`, which reads weights, while the kernels of a request are compiled: of the model's usual one unless given. Also
    /// gives whether they were.
    pub fn beside<T>(
        &self,
        runtime: &Runtime,
        request: Option<Request>,
        work: impl FnOnce() -> Result<T>,
    ) -> (Result<T>, bool) {
        let Some(gpu) = runtime.device.gpu.as_ref().filter(|_| runtime.precompiles()) else { return (work(), false) };
        let (abandoned, has_run) = (Arc::new(AtomicBool::new(false)), AtomicBool::new(false));
        let dry_run =
            |stand_in| has_run.store(catch_panic(|| self.run(runtime, stand_in, request)).unwrap_or(true), Relaxed);
        let threads = runtime.device.threads.count();
        let outcome = std::thread::scope(|scope| {
            let _ = std::thread::Builder::new().spawn_scoped(scope, || gpu.dry_run(threads, &abandoned, dry_run));
            work().inspect_err(|_| abandoned.store(true, Relaxed))
        });
        (outcome, has_run.into_inner())
    }

    /// Gives whether it went as far as a request.
    fn run(&self, runtime: &Runtime, stand_in: Gpu, request: Option<Request>) -> Result<bool> {
        let runtime = runtime.on_stand_in(stand_in)?;
        let model = Model::load(&runtime, &self.path, &self.options)?;
        if request.is_none() && runtime.device.ledger.peak.load(Relaxed) < LEAST_WEIGHT_BYTES {
            return Ok(false);
        }
        let (task, mut options) = request.map_or((None, Map::new()), |(task, options)| (Some(task), options.clone()));
        if options.get("prompt").or(options.get("prompts")).is_none() {
            options.set("prompt", "A red fox runs through snow.");
        }
        let (sampler, mut decoder, mut outputs) = (Sampler::create(&model, task, &options)?, None, 0);
        for _ in 0..MOST_STEPS {
            let step = sampler.step()?;
            outputs += usize::from(!step.ready.is_null());
            if let Some(latents) =
                (!step.ready.is_null()).then(|| sampler.read("latents", abi::DEVICE_ANY).ok()).flatten()
            {
                let decoder = match &mut decoder {
                    Some(decoder) => decoder,
                    none => none.insert(Decoder::create(&model, &Map::new())?),
                };
                // SAFETY: the sampler lends the latents until its next call.
                decoder.push(&unsafe { Tensor::from_abi(&latents) }?)?;
            }
            if step.done != 0 || outputs == OUTPUTS {
                break;
            }
        }
        Ok(true)
    }
}
