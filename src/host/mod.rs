//! The table that plugins call. Each entry converts its arguments and calls the core; none has logic of its own.
//!
//! Every entry's safety rests on the plugin keeping to `rillet_plugin.h`: its pointers are null or as documented there.

mod compute;
mod extensions;
mod files;
mod job;
mod kv;
mod memory;
mod planning;
mod precision;
mod ranks;
mod report;
mod tokenizer;

use crate::context::Context;
use crate::ffi::error;
use rillet_abi as abi;
use rillet_base::{Result, Tensor, ffi};

pub use crate::ffi::error::take_error;

pub static TABLE: abi::Host = abi::Host {
    size: size_of::<abi::Host>(),
    error_create: report::error_create,
    error_code: error::rillet_error_code,
    error_message: error::rillet_error_message,
    error_release: error::rillet_error_release,
    set_result: report::set_result,
    log: report::log,
    progress: report::progress,
    check_cancelled: report::check_cancelled,
    trace_push: report::trace_push,
    trace_pop: report::trace_pop,
    allocate: memory::allocate,
    buffer_release: memory::buffer_release,
    memory_available: memory::available,
    parked_create: memory::parked_create::<false>,
    parked_fetch: memory::parked_fetch,
    parked_wait: memory::parked_wait,
    parked_release: memory::parked_release,
    copy: memory::copy,
    zero: memory::zero,
    check_finite: memory::check_finite,
    wait: memory::wait,
    parallel_for: compute::parallel_for,
    job_start: job::start,
    job_wait: job::wait,
    job_release: job::release,
    launch: compute::launch,
    library_symbol: compute::library_symbol,
    library_handle: compute::library_handle,
    graph_record: compute::graph_record,
    graph_launch: compute::graph_launch,
    graph_release: compute::graph_release,
    matmul: compute::matmul,
    convolve: compute::convolve,
    attend: compute::attend,
    ranks_arrange: ranks::arrange,
    ranks_layout: ranks::layout,
    ranks_gather: ranks::gather,
    ranks_finish: ranks::finish,
    ranks_sum: ranks::sum,
    ranks_lend: ranks::lend,
    attend_split: ranks::attend,
    kv_create: kv::create,
    kv_fork: kv::fork,
    kv_restore: kv::restore,
    kv_reserve: kv::reserve,
    kv_target: kv::target,
    kv_attend: kv::attend,
    kv_truncate: kv::truncate,
    kv_read: kv::read,
    kv_broadcast: kv::broadcast,
    kv_release: kv::release,
    prefix_find: kv::find_prefix,
    prefix_store: kv::store_prefix,
    source_file: files::source_file,
    source_read: files::source_read,
    weights_open: files::weights_open,
    weights_info: files::weights_info,
    weights_digest: files::weights_digest,
    weights_read: files::weights_read,
    weights_keep: files::weights_keep,
    weights_release: files::weights_release,
    tokenizer_create: tokenizer::create,
    tokenizer_encode: tokenizer::encode,
    tokenizer_decode: tokenizer::decode,
    tokenizer_release: tokenizer::release,
    extension: extensions::find,
};

/// Runs an entry's body on the context that the core gave to the plugin.
unsafe fn with_context(context: *mut abi::Context, body: impl FnOnce(&Context) -> Result<()>) -> *mut abi::Error {
    // SAFETY: the only contexts that plugins have are ours.
    error::report(|| body(unsafe { ffi::reference(context.cast(), "the context") }?))
}

unsafe fn tensor(raw: *const abi::Tensor) -> Result<Tensor> {
    // SAFETY: the plugin's promise; the view is used only during the call.
    unsafe { Tensor::from_abi(ffi::reference(raw, "a tensor")?) }
}

/// Hands an object to a plugin, as the opaque type `Opaque`.
fn give<T, Opaque>(object: T) -> *mut Opaque {
    Box::into_raw(Box::new(object)).cast()
}

/// Drops what `give` made from a `T`.
unsafe fn release<T, Opaque>(object: *mut Opaque) {
    if !object.is_null() {
        // SAFETY: the plugin releases each object once.
        error::quietly(|| drop(unsafe { Box::from_raw(object.cast::<T>()) }));
    }
}
