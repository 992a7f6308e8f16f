//! GEMMs and convolutions, and the one place where their kernel is chosen.
//!
//! Each operation has a list of candidates, fastest first, and a request goes to the first that supports it. To add a
//! kernel, write a module with a [`Candidate`] and put that in a list. `tests/conformance` then tests it on every case that
//! it takes.

pub mod cublas;
pub mod cudnn;
mod epilogue;
mod gemv;
mod hopper;
mod hopper_small;
mod implicit;
mod int8_groups;
mod mma;

use super::{Gpu, Queue};
use crate::device::{self, Convolution, Matmul};
use rillet_base::{Result, error};

/// One implementation of an operation. It is given only requests that are valid and not empty.
struct Candidate<Request> {
    name: &'static str,
    /// Whether it can run the request on this GPU, and should be faster than the candidates after it.
    supports: fn(&Gpu, &Request) -> bool,
    run: fn(&device::Queue, &Queue, &Request) -> Result<()>,
}

const GEMMS: &[Candidate<Matmul>] =
    &[gemv::GEMM, hopper_small::GEMM, hopper::GEMM, mma::GEMM, cublas::FUSED, cublas::UNFUSED];
const GEMMS_WITH_GROUPS: &[Candidate<Matmul>] = &[hopper::GEMM, int8_groups::UNFUSED];
const CONVOLUTIONS: &[Candidate<Convolution>] = &[hopper::CONVOLUTION, mma::CONVOLUTION, cudnn::CONVOLUTION];

fn dispatch<Request>(
    candidates: &[Candidate<Request>],
    queue: &device::Queue,
    cuda: &Queue,
    request: &Request,
) -> Result<()> {
    let Some(chosen) = candidates.iter().find(|candidate| (candidate.supports)(cuda.gpu(), request)) else {
        let names: Vec<_> = candidates.iter().map(|candidate| candidate.name).collect();
        return Err(error!(Unsupported, "none of the kernels {} supports this request", names.join(", ")));
    };
    (chosen.run)(queue, cuda, request)
}

pub fn matmul(queue: &device::Queue, cuda: &Queue, request: &Matmul) -> Result<()> {
    dispatch(if request.groups() == [None; 2] { GEMMS } else { GEMMS_WITH_GROUPS }, queue, cuda, request)
}

pub fn convolve(queue: &device::Queue, cuda: &Queue, request: &Convolution) -> Result<()> {
    dispatch(CONVOLUTIONS, queue, cuda, request)
}
