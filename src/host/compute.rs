//! Threads, kernels, graphs and the operations that the core provides.

use super::{give, release, take_error, with_context};
use crate::attention::Router;
use crate::context::Graph;
use crate::device::cuda::libraries;
use crate::device::{Convolution, Epilogue, Matmul};
use crate::ffi::error::rillet_error_release;
use rillet_abi as abi;
use rillet_base::{Attention, Result, Tensor, bail, ensure, ffi};
use std::ffi::{c_char, c_void};

pub unsafe extern "C" fn parallel_for(
    context: *mut abi::Context,
    count: usize,
    body: unsafe extern "C" fn(*mut c_void, usize),
    user: *mut c_void,
) {
    let user = user as usize;
    // SAFETY: the plugin keeps to the header; the plugin has agreed that `body` runs on several threads.
    unsafe {
        rillet_error_release(with_context(context, |context| {
            context.queue.device.threads.for_each(count, |index| body(user as _, index));
            Ok(())
        }));
    }
}

pub unsafe extern "C" fn launch(context: *mut abi::Context, launch: *const abi::Launch) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { with_context(context, |context| context.cuda("a kernel")?.launch_raw(&ffi::sized(launch, "the launch")?)) }
}

pub unsafe extern "C" fn library_symbol(
    context: *mut abi::Context,
    library: *const c_char,
    name: *const c_char,
    symbol: *mut *mut c_void,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |_| {
            let found = libraries::named(ffi::text(library, "the library")?)?.symbol(ffi::text(name, "the name")?)?;
            ffi::output(symbol, "symbol")?.write(found);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn library_handle(
    context: *mut abi::Context,
    library: *const c_char,
    handle: *mut *mut c_void,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let cuda = context.cuda("a library handle")?;
            let library = ffi::text(library, "the library")?;
            cuda.decline_recording(library)?;
            ffi::output(handle, "handle")?.write(match library {
                "cuda" => cuda.stream.raw.0.cast(),
                "cublasLt" => cuda.gpu().cublas_handle()?,
                "cudnn" => cuda.cudnn()?.1,
                other => bail!(InvalidArgument, "`{other}` has no handle; `cuda`, `cublasLt` and `cudnn` do"),
            });
            Ok(())
        })
    }
}

pub unsafe extern "C" fn graph_record(
    context: *mut abi::Context,
    body: unsafe extern "C" fn(*mut c_void, *mut abi::Context) -> *mut abi::Error,
    user: *mut c_void,
    graph: *mut *mut abi::Graph,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            ffi::output(graph, "graph")?.write(give(context.record(|| take_error(body(user, context.as_abi())))?));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn graph_launch(context: *mut abi::Context, graph: *mut abi::Graph) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { with_context(context, |context| context.launch_graph(ffi::reference(graph.cast(), "the graph")?)) }
}

pub unsafe extern "C" fn graph_release(graph: *mut abi::Graph) {
    // SAFETY: `graph_record` made it.
    unsafe { release::<Graph, _>(graph) }
}

pub unsafe extern "C" fn matmul(context: *mut abi::Context, request: *const abi::Matmul) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let raw = ffi::sized(request, "the matmul")?;
            ensure!(raw.activation <= abi::ACTIVATION_SWIGLU, Unsupported, "unknown activation {}", raw.activation);
            context.queue.matmul(&Matmul {
                constant_b: raw.constant_b != 0,
                a: Tensor::from_abi(&raw.a)?,
                b: Tensor::from_abi(&raw.b)?,
                out: Tensor::from_abi(&raw.out)?,
                epilogue: Epilogue {
                    row_scales: Tensor::from_optional_abi(&raw.a_scales)?,
                    column_scales: Tensor::from_optional_abi(&raw.b_scales)?,
                    bias: Tensor::from_optional_abi(&raw.bias)?,
                    gelu: raw.activation == abi::ACTIVATION_GELU_TANH,
                    gated: raw.activation == abi::ACTIVATION_SWIGLU,
                    addend: None,
                    out_scales: Tensor::from_optional_abi(&raw.out_scales)?,
                    accumulate: raw.accumulate != 0,
                },
            })
        })
    }
}

pub unsafe extern "C" fn convolve(context: *mut abi::Context, request: *const abi::Convolution) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let raw = ffi::sized(request, "the convolution")?;
            let inputs = ffi::slice(raw.inputs, raw.input_count, "the inputs")?;
            context.queue.convolve(&Convolution {
                inputs: inputs.iter().map(|input| Tensor::from_abi(input)).collect::<Result<_>>()?,
                epilogue: Epilogue {
                    column_scales: Tensor::from_optional_abi(&raw.weight_scales)?,
                    bias: Tensor::from_optional_abi(&raw.bias)?,
                    addend: Tensor::from_optional_abi(&raw.addend)?,
                    accumulate: raw.accumulate != 0,
                    ..Epilogue::default()
                },
                weight: Tensor::from_abi(&raw.weight)?,
                out: Tensor::from_abi(&raw.out)?,
                stride: raw.stride.map(|value| value as usize),
                pad_before: raw.pad_before.map(|value| value as usize),
                pad_after: raw.pad_after.map(|value| value as usize),
                winograd: raw.winograd != 0,
            })
        })
    }
}

pub unsafe extern "C" fn attend(context: *mut abi::Context, request: *const abi::Attention) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { with_context(context, |context| Router::of(context).attend(context, &Attention::from_abi(request)?)) }
}

pub unsafe extern "C" fn capabilities(context: *mut abi::Context) -> u64 {
    // SAFETY: the only contexts that plugins have are ours.
    unsafe { context.cast::<crate::context::Context>().as_ref() }
        .map_or(0, |context| context.queue.device.capabilities())
}
