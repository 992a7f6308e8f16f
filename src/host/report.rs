//! Errors, results, logs, progress and trace ranges.

use super::with_context;
use crate::ffi::error::{give_error, rillet_error_release};
use crate::kv::Kv;
use rillet_abi as abi;
use rillet_base::{Error, ErrorKind, Map, Value, bail, ffi};
use std::ffi::{CStr, c_char};

unsafe fn lossy(text: *const c_char) -> String {
    // SAFETY: a string from the plugin.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

pub unsafe extern "C" fn error_create(code: i32, message: *const c_char) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    give_error(Error::new(ErrorKind::from_code(code), unsafe { lossy(message) }))
}

pub unsafe extern "C" fn set_result(context: *mut abi::Context, map: *const abi::Value) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header; each borrowed tensor is replaced by a copy, and each store by a fork.
    unsafe {
        with_context(context, |context| {
            let mut map = Map::from_abi(map)?;
            map.visit_leaves(&mut |value| {
                match value {
                    Value::Tensor(tensor) => **tensor = context.queue.to_host(tensor)?,
                    Value::Cache(_) => bail!(InvalidArgument, "a result cannot hold a cache"),
                    Value::Kv(store) => *value = ffi::reference(store.address as *const Kv, "a store")?.fork()?.into(),
                    _ => {}
                }
                Ok(())
            })?;
            context.result.replace(map);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn log(context: *mut abi::Context, level: i32, message: *const c_char) {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        rillet_error_release(with_context(context, |context| {
            context.reporter.log(level, &lossy(message));
            Ok(())
        }));
    }
}

pub unsafe extern "C" fn progress(
    context: *mut abi::Context,
    stage: *const c_char,
    done: u64,
    total: u64,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            context.check_cancelled()?;
            context.reporter.progress(ffi::text(stage, "the stage")?, done, total)
        })
    }
}

pub unsafe extern "C" fn check_cancelled(context: *mut abi::Context) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { with_context(context, |context| context.check_cancelled()) }
}

pub unsafe extern "C" fn trace_push(context: *mut abi::Context, name: *const c_char) {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        rillet_error_release(with_context(context, |context| {
            context.begin_stage(lossy(name));
            Ok(())
        }));
    }
}

pub unsafe extern "C" fn trace_pop(context: *mut abi::Context) {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        rillet_error_release(with_context(context, |context| {
            context.end_stage();
            Ok(())
        }));
    }
}
