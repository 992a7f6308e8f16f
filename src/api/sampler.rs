use super::handle::{self, Cache, Model, Options, Sampler};
use super::names::short_text;
use super::options::given;
use super::storage;
use crate::ffi::error::{guard, quietly};
use crate::objects::{self, Savable};
use rillet_abi as abi;
use rillet_base::{Result, ensure, ffi};
use std::ffi::c_char;
use std::sync::Arc;

/// Starts a request. A NULL task is the model's `default_task`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_create(
    model: *const Model,
    task: *const c_char,
    options: *const Options,
    sampler: *mut *mut Sampler,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        handle::create(sampler, || {
            let task = (!task.is_null()).then(|| short_text(task, "the task")).transpose()?;
            objects::Sampler::create(handle::object(model)?, task, given(options)?)
        })
    }
}

/// Takes one step: one denoising step, one token or one frame. On CUDA it queues the work and returns, unless the
/// host needs the result, as it does a token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_step(sampler: *mut Sampler, step: *mut abi::Step) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header; `growable` has accepted the step.
    guard(|| unsafe {
        ffi::growable(step, "rillet_step")?;
        ffi::write_back(step, &handle::object(sampler)?.step()?);
        Ok(())
    })
}

/// Takes one step of each of `count` distinct samplers. Those of one model share its passes where the family can, and
/// each gets what it would get alone, but for rounding. Any set of samplers may be passed from call to call.
///
/// `steps` and `errors` are arrays of `count`; each step has its `size` set. Once this succeeds, each error is NULL or
/// that sampler's own, for the caller to release. A cancel that comes during the shared work stops the next step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_step_batch(
    samplers: *const *mut Sampler,
    count: usize,
    steps: *mut abi::Step,
    errors: *mut *mut abi::Error,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header; the steps are `size` apart, and each has that size.
    guard(|| unsafe {
        let samplers = ffi::slice(samplers, count, "the samplers")?.iter().map(|sampler| handle::object(*sampler));
        let samplers = samplers.collect::<Result<Vec<_>>>()?;
        if count == 0 {
            return Ok(());
        }
        let size = ffi::growable(steps, "rillet_step")?.size;
        let alike = (0..count).all(|index| *steps.byte_add(index * size).cast::<usize>() == size);
        ensure!(alike, InvalidArgument, "each rillet_step must have its `size` set");
        ffi::output(errors, "errors")?;
        for (index, outcome) in objects::step_batch(&samplers)?.into_iter().enumerate() {
            let outcome = outcome.map(|step| ffi::write_back(steps.byte_add(index * size), &step));
            errors.add(index).write(guard(|| outcome));
        }
        Ok(())
    })
}

/// Steers the request, with the task's `updates`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_update(sampler: *mut Sampler, updates: *const Options) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(sampler)?.update(given(updates)?) })
}

/// Lends an output, dense and for reading only, until the next step, update, read, reset or release. With
/// `RILLET_DEVICE_ANY` it stays where it is, and with `RILLET_DEVICE_CPU` it comes to the host. An output on the host waits
/// for its step; one on the device does not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_read(
    sampler: *mut Sampler,
    name: *const c_char,
    device: i32,
    tensor: *mut abi::Tensor,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe {
        ffi::output(tensor, "the tensor")?.write(handle::object(sampler)?.read(short_text(name, "the name")?, device)?);
        Ok(())
    })
}

/// Sets `idle` to 1 when all queued steps are done, else to 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_poll(sampler: *mut Sampler, idle: *mut i32) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe {
        let (idle, sampler) = (ffi::output(idle, "idle")?, handle::object(sampler)?);
        idle.write(sampler.object.enter(|state| state.context.queue.is_idle())?.into());
        Ok(())
    })
}

/// Waits for all queued steps, and reports any fault in them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_wait(sampler: *mut Sampler) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(sampler) }?.object.enter(|state| state.context.queue.wait()))
}

/// Makes the step in progress, or else the next one, fail with `RILLET_ERROR_CANCELLED`. That step can be taken again.
/// A reset withdraws the cancel. Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_cancel(sampler: *const Sampler) {
    // SAFETY: the caller keeps to the header.
    let sampler = || unsafe { handle::object_anywhere(sampler) };
    quietly(|| sampler().map(|sampler| sampler.object.cancel()));
}

/// Starts the request again from its first step, as last steered. It also mends a sampler that has failed. A family
/// may refuse it for a sampler that was given a cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_reset(sampler: *mut Sampler) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(sampler) }?.reset())
}

/// Forks one of the sampler's caches. Each has the name of the option through which it could have been given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_fork_cache(
    sampler: *mut Sampler,
    name: *const c_char,
    cache: *mut *mut Cache,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        handle::create(cache, || handle::object(sampler)?.fork_cache(short_text(name, "the name")?).map(Arc::new))
    }
}

/// Makes a sampler that goes on from the same step. The two share their KV caches, copy-on-write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_fork(sampler: *mut Sampler, fork: *mut *mut Sampler) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(fork, || handle::object(sampler)?.duplicate()) }
}

/// Writes the whole request, after any step. It waits for the queued steps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_save(sampler: *mut Sampler, storage: *mut abi::Storage) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { storage::save(handle::object(sampler)?, storage) })
}

/// Makes a sampler from one that was saved with this model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_load(
    model: *const Model,
    storage: *const abi::Storage,
    sampler: *mut *mut Sampler,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(sampler, || storage::load(handle::object(model)?, storage)) }
}

/// Gives `task`, `options` (those in force at the start), `attention_backends` (those that have run), `failure`,
/// `warnings`, and what the family adds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_describe(
    sampler: *mut Sampler,
    description: *mut *mut Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(description, || Ok(handle::object(sampler)?.object.describe()?.into())) }
}

/// Waits for the queued steps first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_sampler_release(sampler: *mut Sampler) {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::release(sampler) }
}
