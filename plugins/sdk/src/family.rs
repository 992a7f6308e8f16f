//! Model families, and the C tables that lead to one. `rillet_plugin.h` documents each function.
//!
//! Tensors among the options are borrowed for the call: copy what you keep.

use crate::{Context, Source};
use rillet_abi as abi;
use rillet_base::{Map, Result, Tensor, Value, bail, error, ffi};
use std::any::Any;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

/// A value of the type is a loaded model.
pub trait Family: Send + Sync + Sized + 'static {
    const NAME: &'static CStr;
    const SCHEMA: &'static CStr;
    const EXTENSIONS: &'static [Extension] = &[];

    fn claim(_source: &Source, _options: &Map) -> u32 {
        0
    }

    /// Gives the model and its description.
    fn load(context: &Context, source: Source, options: &Map) -> Result<(Self, Map)>;

    fn derive(&self, _context: &Context, _options: &Map) -> Result<Self> {
        bail!(Unsupported, "this family derives no models")
    }

    fn run(self: &Arc<Self>, _context: &Context, task: &str, _options: &Map) -> Result<Map> {
        bail!(Unsupported, "the family cannot run `{task}`")
    }
}

/// What samplers, decoders and caches share.
pub trait Object: Send + Sized + 'static {
    type Model: Family;

    fn create(context: &Context, model: &Arc<Self::Model>, task: &str, options: &Map) -> Result<Self>;

    fn describe(&self) -> Map {
        Map::new()
    }

    fn reset(&mut self, _context: &Context) -> Result<()> {
        bail!(Unsupported, "this object cannot be reset")
    }
}

/// `rillet_step`
#[derive(Default)]
pub struct Step {
    pub ready: Option<&'static CStr>,
    pub first: usize,
    pub count: usize,
    pub steps_left: usize,
    pub done: bool,
}

pub trait Sampler: Object {
    fn step(&mut self, context: &Context) -> Result<Step>;

    /// The tensor's memory must stay as it is until the next call.
    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor>;

    fn update(&mut self, _context: &Context, _updates: &Map) -> Result<()> {
        bail!(Unsupported, "this sampler takes no updates")
    }

    /// Does the shared part of these samplers' next steps, on the first one's context.
    fn prepare_batch(_context: &Context, _samplers: &mut [&mut Self]) -> Result<()> {
        Ok(())
    }

    /// The result is of the type in [`Extension::cache`].
    fn fork_cache(&mut self, _context: &Context, _name: &str) -> Result<Box<dyn Any + Send>> {
        bail!(Unsupported, "this sampler has no cache")
    }
}

pub trait Decoder: Object {
    /// The pictures that these latents will give, their height and their width.
    fn measure(&self, latents: &Tensor) -> Result<[usize; 3]>;
    fn decode(&mut self, context: &Context, latents: &Tensor, pictures: &Tensor) -> Result<()>;
}

pub trait Cache: Object {
    fn append(&mut self, context: &Context, updates: &Map) -> Result<()>;
    fn fork(&self, context: &Context) -> Result<Self>;

    fn truncate(&mut self, _context: &Context, _length: usize) -> Result<()> {
        bail!(Unsupported, "this cache cannot be truncated")
    }

    /// The options with which `create` makes an equal cache.
    fn export(&self, _context: &Context) -> Result<Map> {
        bail!(Unsupported, "this cache cannot be exported")
    }
}

/// An object as the core holds it.
struct Slot {
    object: Box<dyn Any + Send>,
    /// The output that was last lent, whose shape the C form points to.
    lent: Option<Tensor>,
}

fn give(object: Box<dyn Any + Send>) -> *mut c_void {
    Box::into_raw(Box::new(Slot { object, lent: None })).cast()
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
    let object = unsafe { &mut (*raw.cast::<Slot>()).object };
    object.downcast_mut().ok_or_else(|| error!(Internal, "the object is not a {}", std::any::type_name::<O>()))
}

/// The cache that an option of the current call names, if any.
pub fn cache_option<'a, C: Cache>(options: &'a Map, name: &str) -> Option<&'a C> {
    let Value::Cache(handle) = options.get(name)? else { return None };
    // SAFETY: the core passes only caches of this model, which `give` made, and holds them still during the call.
    unsafe { &*(handle.address as *const Slot) }.object.downcast_ref()
}

/// One of a family's optional tables.
pub struct Extension {
    name: &'static CStr,
    table: *const c_void,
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
                with_object(context, raw, |context, sampler: &mut S| sampler.update(context, &Map::from_abi(updates)?))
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
                with_object(context, raw, |_, decoder: &mut D| {
                    decoder.measure(&Tensor::from_abi(&*latents)?).map(|sides| shape.cast::<[usize; 3]>().write(sides))
                })
            }
        }

        unsafe extern "C" fn decode<D: Decoder>(
            context: *mut abi::Context,
            raw: *mut c_void,
            latents: *const abi::Tensor,
            pictures: *const abi::Tensor,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe {
                with_object(context, raw, |context, decoder: &mut D| {
                    decoder.decode(context, &Tensor::from_abi(&*latents)?, &Tensor::from_abi(&*pictures)?)
                })
            }
        }

        let table = const {
            &abi::DecoderTable {
                size: size_of::<abi::DecoderTable>(),
                lifecycle: &lifecycle::<D>(),
                measure: Some(measure::<D>),
                decode: Some(decode::<D>),
            }
        };
        Self::new(c"rillet.decoder/1", table)
    }

    pub const fn cache<C: Cache>() -> Self {
        unsafe extern "C" fn append<C: Cache>(
            context: *mut abi::Context,
            raw: *mut c_void,
            updates: *const abi::Value,
        ) -> *mut abi::Error {
            // SAFETY: the core's arguments.
            unsafe {
                with_object(context, raw, |context, cache: &mut C| cache.append(context, &Map::from_abi(updates)?))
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
                contents: Some(export::<C>),
            }
        };
        Self::new(c"rillet.cache/1", table)
    }
}

fn give_model<F: Family>(model: F) -> *mut c_void {
    Box::into_raw(Box::<Box<dyn Any + Send + Sync>>::new(Box::new(Arc::new(model)))).cast()
}

/// The model that the core passed.
unsafe fn model<'a, F: Family>(raw: *const c_void) -> Result<&'a Arc<F>> {
    // SAFETY: `give_model` boxed it, and the core releases it after all its objects.
    let any = unsafe { &*raw.cast::<Box<dyn Any + Send + Sync>>() };
    any.downcast_ref().ok_or_else(|| error!(Internal, "the model is not a {}", std::any::type_name::<F>()))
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
                let object = O::create(context, model(raw)?, ffi::text(task, "the task")?, &Map::from_abi(options)?)?;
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

    abi::Lifecycle {
        size: size_of::<abi::Lifecycle>(),
        create: Some(create::<O>),
        release: Some(release::<Slot>),
        describe: Some(describe::<O>),
        reset: Some(reset::<O>),
    }
}

unsafe extern "C" fn release<T>(context: *mut abi::Context, raw: *mut c_void) {
    // SAFETY: the core releases once what we boxed as a `T`.
    unsafe {
        Context::guard_or(context, (), |_| {
            drop(Box::from_raw(raw.cast::<T>()));
            Ok(())
        });
    }
}

#[doc(hidden)]
pub const fn family_table<F: Family>() -> abi::Family {
    unsafe extern "C" fn claim<F: Family>(
        context: *mut abi::Context,
        source: *const abi::Source,
        options: *const abi::Value,
    ) -> u32 {
        // SAFETY: the core's arguments.
        unsafe {
            Context::guard_or(context, 0, |context| {
                Ok(F::claim(&Source::new(context, source), &Map::from_abi(options)?))
            })
        }
    }

    unsafe extern "C" fn load<F: Family>(
        context: *mut abi::Context,
        source: *const abi::Source,
        options: *const abi::Value,
        out: *mut *mut c_void,
    ) -> *mut abi::Error {
        // SAFETY: the core's arguments; it keeps the source until the model is released.
        unsafe {
            Context::guard(context, |context| {
                let (model, description) = F::load(context, Source::new(context, source), &Map::from_abi(options)?)?;
                context.set_result(&description)?;
                out.write(give_model(model));
                Ok(())
            })
        }
    }

    unsafe extern "C" fn run<F: Family>(
        context: *mut abi::Context,
        raw: *const c_void,
        task: *const c_char,
        options: *const abi::Value,
    ) -> *mut abi::Error {
        // SAFETY: the core's arguments.
        unsafe {
            Context::guard(context, |context| {
                context.set_result(&model::<F>(raw)?.run(
                    context,
                    ffi::text(task, "the task")?,
                    &Map::from_abi(options)?,
                )?)
            })
        }
    }

    unsafe extern "C" fn derive<F: Family>(
        context: *mut abi::Context,
        parent: *const c_void,
        options: *const abi::Value,
        out: *mut *mut c_void,
    ) -> *mut abi::Error {
        // SAFETY: the core's arguments.
        unsafe {
            Context::guard(context, |context| {
                model::<F>(parent)?
                    .derive(context, &Map::from_abi(options)?)
                    .map(|derived| out.write(give_model(derived)))
            })
        }
    }

    unsafe extern "C" fn extension<F: Family>(name: *const c_char) -> *const c_void {
        // SAFETY: the core passes a string.
        let name = unsafe { CStr::from_ptr(name) };
        F::EXTENSIONS
            .iter()
            .find(|extension| extension.name == name)
            .map_or(std::ptr::null(), |extension| extension.table)
    }

    abi::Family {
        size: size_of::<abi::Family>(),
        name: F::NAME.as_ptr(),
        schema: F::SCHEMA.as_ptr(),
        claim: Some(claim::<F>),
        load: Some(load::<F>),
        model_release: Some(release::<Box<dyn Any + Send + Sync>>),
        run: Some(run::<F>),
        derive: Some(derive::<F>),
        extension: Some(extension::<F>),
    }
}
