//! The C table that leads to a family.

use crate::{Context, Family, Source};
use rillet_abi as abi;
use rillet_base::{Result, error, ffi};
use std::any::Any;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

fn give_model<F: Family>(model: F) -> *mut c_void {
    Box::into_raw(Box::<Box<dyn Any + Send + Sync>>::new(Box::new(Arc::new(model)))).cast()
}

/// # Safety
/// `raw` is a model that the core passed to the current call.
pub(crate) unsafe fn model<'a, F: Family>(raw: *const c_void) -> Result<&'a Arc<F>> {
    // SAFETY: `give_model` boxed it, and the core releases it after all its objects.
    let any = unsafe { &*raw.cast::<Box<dyn Any + Send + Sync>>() };
    any.downcast_ref().ok_or_else(|| error!(Internal, "the model is not a {}", std::any::type_name::<F>()))
}

pub(crate) unsafe extern "C" fn release<T>(context: *mut abi::Context, raw: *mut c_void) {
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
                Ok(F::claim(&Source::new(context, source)?, &context.borrow_map(options)?))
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
                let (model, description) =
                    F::load(context, Source::new(context, source)?, &context.borrow_map(options)?)?;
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
                    &context.borrow_map(options)?,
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
                let (derived, description) = model::<F>(parent)?.derive(context, &context.borrow_map(options)?)?;
                context.set_result(&description).map(|()| out.write(give_model(derived)))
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
