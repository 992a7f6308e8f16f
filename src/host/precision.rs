//! The extension `rillet.precision/1`.

use crate::context::Context;
use rillet_abi as abi;
use rillet_base::ffi;
use std::ffi::c_char;

/// # Safety
/// `context` is the one that the core gave to the current call.
unsafe fn precision<'a>(context: *mut abi::Context) -> &'a crate::context::Precision {
    // SAFETY: the caller's promise; the public struct is a context's first field.
    unsafe { &(*context.cast::<Context>()).precision }
}

pub unsafe extern "C" fn int8_parts(context: *mut abi::Context) -> u32 {
    // SAFETY: the plugin keeps to the header.
    unsafe { precision(context) }.int8_parts
}

pub unsafe extern "C" fn keeps_layer(context: *mut abi::Context, module: *const c_char) -> u32 {
    // SAFETY: the plugin keeps to the header.
    unsafe { ffi::text(module, "the module").is_ok_and(|module| precision(context).keeps_layer(module)) }.into()
}

pub unsafe extern "C" fn compares_layers(context: *mut abi::Context) -> u32 {
    // SAFETY: the plugin keeps to the header.
    unsafe { precision(context) }.compares_layers().into()
}

pub unsafe extern "C" fn layer_error_add(context: *mut abi::Context, module: *const c_char, error: f64, output: f64) {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        if let Ok(module) = ffi::text(module, "the module") {
            precision(context).add_layer_error(module, [error, output]);
        }
    }
}
