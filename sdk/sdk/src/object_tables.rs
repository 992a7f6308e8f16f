//! The C tables that lead to samplers, decoders, encoders and caches.

use crate::family::{Cache, Decoder, Encoder, Object, Sampler};
use crate::family_table::{model, release};
use crate::kv::SavedStore;
use crate::{Context, Saved};
use rillet_abi as abi;
use rillet_base::{Access, Map, Permission, Result, Tensor, Value, error, ffi};
use std::any::Any;
use std::ffi::{CStr, c_char, c_void};

/// An object as the core holds it.
struct Slot {
    object: Box<dyn Any + Send>,
    /// The output that was last lent, whose shape the C form points to.
    lent: Option<Tensor>,
    /// The KV stores of the latest saved state, which the core reads before its next call on the object.
    saved_stores: Vec<SavedStore>,
}

fn give(object: Box<dyn Any + Send>) -> *mut c_void {
    Box::into_raw(Box::new(Slot { object, lent: None, saved_stores: Vec::new() })).cast()
}

/// Runs an entry's body on the object that the core passed.
unsafe fn with_object<O: Object>(
    context: *mut abi::Context,
    raw: *mut c_void,
    body: impl FnOnce(&Context, &mut O) -> Result<()>,
) -> *mut abi::Error {
    // SAFETY: the core passes its context and what `give` made, from one thread at a time.
    unsafe { Context::guard(context, |context| body(context, object(raw)?)) }
}

/// # Safety
/// `raw` is what `give` made, and nothing else uses it for `'a`.
unsafe fn object<'a, O: Object>(raw: *mut c_void) -> Result<&'a mut O> {
    // SAFETY: the caller's promise.
    let Slot { object, saved_stores, .. } = unsafe { &mut *raw.cast::<Slot>() };
    saved_stores.clear();
    object.downcast_mut().ok_or_else(|| error!(Internal, "the object is not a {}", std::any::type_name::<O>()))
}

impl Context {
    /// The cache that an option of the current call names, if any. One that was kept from another call is an error.
    pub fn cache_option<C: Cache + Sync>(&self, options: &Map, name: &str) -> Result<Option<&C>> {
        let Some(value @ Value::Cache(_)) = options.get(name) else { return Ok(None) };
        let address = self.loans.address_of(value);
        let address = address.ok_or_else(|| error!(State, "the cache `{name}` was not given to this call"))?;
        // SAFETY: the core passes only caches of this model, which `give` made, and holds them still during the call, which
        // outlasts the borrow of its context.
        Ok(unsafe { &*(address as *const Slot) }.object.downcast_ref())
    }
}

/// One of a family's optional tables.
pub struct Extension {
    pub(crate) name: &'static CStr,
    pub(crate) table: *const c_void,
}

impl Extension {
    const fn new<T>(name: &'static CStr, table: &'static T) -> Self {
        Self { name, table: std::ptr::from_ref(table).cast() }
    }

    pub const fn sampler<S: Sampler>() -> Self {
        unsafe extern "C" fn step<S: Sampler>(
            context: *mut abi::Context,
            raw: *mut c_void,
            out: *mut abi::Step,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments, with a whole step to fill.
            unsafe {
                with_object(context, raw, |context, sampler: &mut S| {
                    let (step, out) = (sampler.step(context)?, &mut *out);
                    out.ready = step.ready.map_or(std::ptr::null(), CStr::as_ptr);
                    (out.first, out.count) = (step.first as i64, step.count as i64);
                    (out.steps_left, out.done) = (step.steps_left as i32, step.done.into());
                    Ok(())
                })
            }
        }

        unsafe extern "C" fn read<S: Sampler>(
            context: *mut abi::Context,
            raw: *mut c_void,
            name: *const c_char,
            out: *mut abi::Tensor,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments. `lent` is another field than the object, and keeps the tensor in place.
            unsafe {
                with_object(context, raw, |context, sampler: &mut S| {
                    let tensor = sampler.read(context, ffi::text(name, "the name")?)?;
                    Access::new().reads([&tensor]).run(|| Ok(()))?;
                    out.write((*raw.cast::<Slot>()).lent.insert(tensor).to_abi());
                    Ok(())
                })
            }
        }

        unsafe extern "C" fn update<S: Sampler>(
            context: *mut abi::Context,
            raw: *mut c_void,
            updates: *const abi::Value,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe {
                with_object(context, raw, |context, sampler: &mut S| {
                    sampler.update(context, &context.borrow_map(updates)?)
                })
            }
        }

        unsafe extern "C" fn fork_cache<S: Sampler>(
            context: *mut abi::Context,
            raw: *mut c_void,
            name: *const c_char,
            out: *mut *mut c_void,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe {
                with_object(context, raw, |context, sampler: &mut S| {
                    sampler.fork_cache(context, ffi::text(name, "the name")?).map(|cache| out.write(give(cache)))
                })
            }
        }

        unsafe extern "C" fn prepare_batch<S: Sampler>(
            context: *mut abi::Context,
            raws: *const *mut c_void,
            count: usize,
        ) -> *mut abi::Error {
            // SAFETY: the core passes distinct samplers, and holds them all.
            unsafe {
                Context::guard(context, |context| {
                    let samplers = ffi::slice(raws, count, "the samplers")?.iter().map(|raw| object(*raw));
                    S::prepare_batch(context, &mut samplers.collect::<Result<Vec<_>>>()?)
                })
            }
        }

        let table = const {
            &abi::SamplerTable {
                size: size_of::<abi::SamplerTable>(),
                lifecycle: &lifecycle::<S>(),
                step: Some(step::<S>),
                read: Some(read::<S>),
                update: Some(update::<S>),
                fork_cache: Some(fork_cache::<S>),
                prepare_batch: Some(prepare_batch::<S>),
            }
        };
        Self::new(c"rillet.sampler/1", table)
    }

    pub const fn decoder<D: Decoder>() -> Self {
        unsafe extern "C" fn measure<D: Decoder>(
            context: *mut abi::Context,
            raw: *mut c_void,
            latents: *const abi::Tensor,
            shape: *mut usize,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments, with room for three numbers.
            unsafe {
                with_object(context, raw, |context, decoder: &mut D| {
                    decoder
                        .measure(&context.borrow_tensor(latents, Permission::Read)?)
                        .map(|sides| shape.cast::<[usize; 3]>().write(sides))
                })
            }
        }

        unsafe extern "C" fn decode<D: Decoder>(
            context: *mut abi::Context,
            raw: *mut c_void,
            latents: *const abi::Tensor,
            frames: *const abi::Tensor,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe {
                with_object(context, raw, |context, decoder: &mut D| {
                    decoder.decode(
                        context,
                        &context.borrow_tensor(latents, Permission::Read)?,
                        &context.borrow_tensor(frames, Permission::Write)?,
                    )
                })
            }
        }

        let table = const {
            &abi::DecoderTable {
                size: size_of::<abi::DecoderTable>(),
                lifecycle: &lifecycle::<D>(),
                measure: Some(measure::<D>),
                decode: Some(decode::<D>),
                rounds_pixels: D::ROUNDS_PIXELS as u32,
            }
        };
        Self::new(c"rillet.decoder/1", table)
    }

    pub const fn encoder<E: Encoder>() -> Self {
        /// # Safety
        /// `outputs` is an argument of the current call.
        unsafe fn emit(context: &Context, tensors: &Map, outputs: *const abi::Outputs) -> Result<()> {
            tensors.0.iter().filter(|(_, value)| !matches!(value, Value::Null)).try_for_each(|(name, value)| {
                let tensor = value.as_tensor().ok_or_else(|| error!(Internal, "the output `{name}` is no tensor"))?;
                // SAFETY: the caller's promise, and the access has checked the tensor.
                Access::new().reads([tensor]).run(|| unsafe {
                    let abi::Outputs { user, emit } = *outputs;
                    context.host.check(emit(user, ffi::c_string(name).as_ptr(), &tensor.to_abi()))
                })
            })
        }

        unsafe extern "C" fn encode<E: Encoder>(
            context: *mut abi::Context,
            raw: *mut c_void,
            frames: *const abi::Tensor,
            outputs: *const abi::Outputs,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe {
                with_object(context, raw, |context, encoder: &mut E| {
                    emit(context, &encoder.encode(context, &context.borrow_tensor(frames, Permission::Read)?)?, outputs)
                })
            }
        }

        unsafe extern "C" fn finish<E: Encoder>(
            context: *mut abi::Context,
            raw: *mut c_void,
            outputs: *const abi::Outputs,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe {
                with_object(context, raw, |context, encoder: &mut E| emit(context, &encoder.finish(context)?, outputs))
            }
        }

        let table = const {
            &abi::EncoderTable {
                size: size_of::<abi::EncoderTable>(),
                lifecycle: &lifecycle::<E>(),
                encode: Some(encode::<E>),
                finish: Some(finish::<E>),
            }
        };
        Self::new(c"rillet.encoder/1", table)
    }

    pub const fn cache<C: Cache>() -> Self {
        unsafe extern "C" fn append<C: Cache>(
            context: *mut abi::Context,
            raw: *mut c_void,
            updates: *const abi::Value,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe {
                with_object(context, raw, |context, cache: &mut C| cache.append(context, &context.borrow_map(updates)?))
            }
        }

        unsafe extern "C" fn fork<C: Cache>(
            context: *mut abi::Context,
            raw: *mut c_void,
            out: *mut *mut c_void,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe {
                with_object(context, raw, |context, cache: &mut C| {
                    cache.fork(context).map(|fork| out.write(give(Box::new(fork))))
                })
            }
        }

        unsafe extern "C" fn truncate<C: Cache>(
            context: *mut abi::Context,
            raw: *mut c_void,
            length: usize,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe { with_object(context, raw, |context, cache: &mut C| cache.truncate(context, length)) }
        }

        unsafe extern "C" fn export<C: Cache>(context: *mut abi::Context, raw: *mut c_void) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe { with_object(context, raw, |context, cache: &mut C| context.set_result(&cache.export(context)?)) }
        }

        let table = const {
            &abi::CacheTable {
                size: size_of::<abi::CacheTable>(),
                lifecycle: &lifecycle::<C>(),
                append: Some(append::<C>),
                fork: Some(fork::<C>),
                truncate: Some(truncate::<C>),
                export_contents: Some(export::<C>),
            }
        };
        Self::new(c"rillet.cache/1", table)
    }
}

const fn lifecycle<O: Object>() -> abi::Lifecycle {
    unsafe extern "C" fn create<O: Object>(
        context: *mut abi::Context,
        raw: *const c_void,
        task: *const c_char,
        options: *const abi::Value,
        out: *mut *mut c_void,
    ) -> *mut abi::Error {
        // SAFETY: the core's arguments.
        unsafe {
            Context::guard(context, |context| {
                let object =
                    O::create(context, model(raw)?, ffi::text(task, "the task")?, &context.borrow_map(options)?)?;
                out.write(give(Box::new(object)));
                Ok(())
            })
        }
    }

    unsafe extern "C" fn describe<O: Object>(context: *mut abi::Context, raw: *mut c_void) -> *mut abi::Error {
        // SAFETY: the core's arguments.
        unsafe { with_object(context, raw, |context, object: &mut O| context.set_result(&object.describe())) }
    }

    unsafe extern "C" fn reset<O: Object>(context: *mut abi::Context, raw: *mut c_void) -> *mut abi::Error {
        // SAFETY: the core's arguments.
        unsafe { with_object(context, raw, |context, object: &mut O| object.reset(context)) }
    }

    unsafe extern "C" fn save<O: Object>(context: *mut abi::Context, raw: *mut c_void) -> *mut abi::Error {
        // SAFETY: the core's arguments. `saved_stores` is another field than the object, and keeps every handle's store.
        unsafe {
            with_object(context, raw, |context, object: &mut O| {
                let state = object.save(context)?;
                let stores = state.leaves().filter_map(|leaf| SavedStore::of(leaf).transpose());
                (*raw.cast::<Slot>()).saved_stores = stores.collect::<Result<_>>()?;
                context.set_result_with_handles(&state)
            })
        }
    }

    unsafe extern "C" fn restore<O: Object>(
        context: *mut abi::Context,
        raw: *const c_void,
        task: *const c_char,
        options: *const abi::Value,
        state: *const abi::Value,
        out: *mut *mut c_void,
    ) -> *mut abi::Error {
        // SAFETY: the core's arguments.
        unsafe {
            Context::guard(context, |context| {
                let (task, options, state) =
                    (ffi::text(task, "the task")?, context.borrow_map(options)?, context.borrow_map(state)?);
                O::restore(context, model(raw)?, task, &options, Saved(&state))
                    .map(|object| out.write(give(Box::new(object))))
            })
        }
    }

    abi::Lifecycle {
        size: size_of::<abi::Lifecycle>(),
        create: Some(create::<O>),
        release: Some(release::<Slot>),
        describe: Some(describe::<O>),
        reset: Some(reset::<O>),
        save: Some(save::<O>),
        restore: Some(restore::<O>),
    }
}
