//! A plugin's own library calls, on the handles that the core lends.

use crate::trial::{Trial, indices};
use rillet_sdk::{Dtype, Result, ensure, function_table};
use std::ffi::c_void;
use std::ptr::{null, null_mut};

type Handle = *mut c_void;

function_table! {
    struct Cublas {
        fn cublasLtMatmulDescCreate(*mut Handle, i32, i32) -> i32;
        fn cublasLtMatmulDescDestroy(Handle) -> i32;
        fn cublasLtMatrixLayoutCreate(*mut Handle, i32, usize, usize, usize) -> i32;
        fn cublasLtMatrixLayoutDestroy(Handle) -> i32;
        fn cublasLtMatmul(
            Handle, Handle, *const f32, *const u8, Handle, *const u8, Handle, *const f32, *const u8, Handle, *mut u8, Handle,
            *const c_void, *mut u8, usize, Handle
        ) -> i32;
    }
}

/// Squares a matrix. Only the stream's order puts that between the upload and the download.
pub fn check(trial: &mut Trial) -> Result<()> {
    const SIDE: usize = 48;
    let (context, [f32_type, f32_compute]) = (trial.context, [0, 68]);
    // SAFETY: the host gives cuBLASLt's own symbols.
    let api = unsafe { Cublas::resolve(|name| context.library_symbol(c"cublasLt", name)) }?;
    let (handle, stream) = (context.library_handle(c"cublasLt")?, context.library_handle(c"cuda")?);
    let (x, out) = (trial.operand(Dtype::F32, &[SIDE; 2], 0)?, trial.output(Dtype::F32, &[SIDE; 2], 0)?);
    let (mut description, mut layout, from, to) = (null_mut(), null_mut(), x.tensor.data(), out.tensor.data());
    // SAFETY: both tensors have the one layout, and each object is made before its use and destroyed once.
    let statuses = unsafe {
        [
            (api.cublasLtMatmulDescCreate)(&mut description, f32_compute, f32_type),
            (api.cublasLtMatrixLayoutCreate)(&mut layout, f32_type, SIDE, SIDE, SIDE),
            (api.cublasLtMatmul)(
                handle,
                description,
                &1.0,
                from,
                layout,
                from,
                layout,
                &0.0,
                to,
                layout,
                to,
                layout,
                null(),
                null_mut(),
                0,
                stream,
            ),
            (api.cublasLtMatrixLayoutDestroy)(layout),
            (api.cublasLtMatmulDescDestroy)(description),
        ]
    };
    ensure!(statuses == [0; 5], Device, "cuBLASLt gave {statuses:?}");
    let entry = |[row, column]: [usize; 2]| (0..SIDE).map(|at| x.at(&[row, at]) * x.at(&[at, column])).sum();
    trial.compare_within("cublasLtMatmul", &out, &indices([SIDE; 2]).map(entry).collect::<Vec<f64>>(), 1e-5)
}
