//! Activations that no GEMM's epilogue has.

use super::check::Op;
use crate::TASK_ELEMENTS;
use rillet_kernels::elementwise as kernels;
use rillet_sdk::{Context, Result, Tensor};

/// The elements that a CUDA thread takes, where the tensor's size and address allow.
const VECTOR: usize = 8;

/// A function of each element. A NaN stays one.
#[derive(Clone, Copy, Debug)]
pub enum Activation {
    /// `max(x, 0)`
    Relu,
    /// `limit · tanh(x / limit)`, with this limit.
    SoftClamp(f32),
    /// 1 above this level, and else 0.
    Threshold(f32),
}

impl Activation {
    /// Applies the function in place, to dense floats.
    pub fn apply(self, context: &Context, x: &Tensor) -> Result<()> {
        Op("the activation").arg("x", x).floats()?.dense()?;
        let (count, x) = (x.elements(), x.reshape(&[x.elements()]));
        context.access().writes([&x]).run(|| {
            if context.is_cuda() {
                let vector =
                    if count.is_multiple_of(VECTOR) && x.data().addr().is_multiple_of(16) { VECTOR } else { 1 };
                let kernel = match self {
                    Self::Relu => kernels::relu().arg(&x).arg(count),
                    Self::SoftClamp(limit) => kernels::soft_clamp().arg(&x).arg(count).arg(limit),
                    Self::Threshold(level) => kernels::threshold().arg(&x).arg(count).arg(level),
                };
                // SAFETY: a dense tensor of `count` elements, which are whole and aligned vectors.
                return unsafe {
                    context.launch(kernel.define("T", x.dtype()).define("VECTOR", vector).threads(count / vector))
                };
            }
            context.parallel_runs(count, TASK_ELEMENTS, |run| {
                let mut values = vec![0.0; run.len()];
                x.read(&[run.start], &mut values);
                values.iter_mut().for_each(|value| *value = self.of(*value));
                // SAFETY: the access writes `x`, and each thread has its own run.
                unsafe { x.write(&[run.start], &values) };
            })
        })
    }

    #[inline]
    fn of(self, x: f32) -> f32 {
        match self {
            Self::Relu if x < 0.0 => 0.0,
            Self::SoftClamp(limit) => limit * libm::tanhf(x / limit),
            Self::Threshold(level) if !x.is_nan() => f32::from(x > level),
            _ => x,
        }
    }
}
