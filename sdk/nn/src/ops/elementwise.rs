//! Element-wise arithmetic on dense tensors.

use super::check::Op;
use crate::TASK_ELEMENTS;
use rillet_kernels::elementwise::{self as kernels, MAX_TERMS, Term, Terms};
use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};

fn flat(tensor: &Tensor) -> Tensor {
    tensor.reshape(&[tensor.elements()])
}

/// `out = Σ weight · term`, over up to four dense f32 terms. `out` is dense floats of any type.
///
/// A term with fewer elements than `out` repeats, as a bias does over rows. A term may be `out` itself. One whose weight is 0
/// is not read, so it may hold anything.
pub fn combine(context: &Context, terms: &[(f64, &Tensor)], out: &Tensor) -> Result<()> {
    let (op, count) = (Op("combine"), out.elements());
    op.arg("out", out).floats()?.dense()?;
    let (out, mut used) = (flat(out), Vec::new());
    for (weight, term) in terms.iter().filter(|(weight, _)| *weight != 0.0) {
        let repeats = count.is_multiple_of(term.elements());
        op.arg("terms", term).dtype(Dtype::F32)?.dense()?.must(repeats, format_args!("divide {count} elements"))?;
        op.arg("terms", &flat(term)).same_or_apart_from(&out)?;
        used.push((*weight as f32, flat(term)));
    }
    ensure!(used.len() <= MAX_TERMS, InvalidArgument, "combine takes {MAX_TERMS} terms, and not {}", used.len());
    context.access().reads(used.iter().map(|(_, term)| term)).writes([&out]).run(|| run_combine(context, &used, &out))
}

fn run_combine(context: &Context, terms: &[(f32, Tensor)], out: &Tensor) -> Result<()> {
    let count = out.elements();
    if context.is_cuda() {
        let mut argument = Terms::default();
        for (slot, (weight, term)) in argument.at.iter_mut().zip(terms) {
            *slot = Term { data: term.into(), length: term.elements(), weight: *weight, padding: 0 };
        }
        let kernel = kernels::linear_combination().define("T", out.dtype()).threads(count);
        // SAFETY: each thread writes its element, and reads each term modulo its length.
        return unsafe { context.launch(kernel.arg(out).arg(count).arg(terms.len() as u32).arg(argument)) };
    }
    context.parallel_runs(count, TASK_ELEMENTS, |run| {
        let (mut sum, mut values) = (vec![0.0; run.len()], vec![0.0; run.len()]);
        for (weight, term) in terms {
            let mut done = 0;
            while done < run.len() {
                let start = (run.start + done) % term.elements();
                let length = (term.elements() - start).min(run.len() - done);
                term.read(&[start], &mut values[done..done + length]);
                done += length;
            }
            sum.iter_mut().zip(&values).for_each(|(sum, value)| *sum += weight * value);
        }
        // SAFETY: the caller's access writes `out`, and each thread has its own run.
        unsafe { out.write(&[run.start], &sum) };
    })
}

/// The largest absolute value, or 0 for an empty tensor. It copies `x` to the host, and so waits for the device.
pub fn abs_max(context: &Context, x: &Tensor) -> Result<f32> {
    Ok(context.to_host(x, Dtype::F32)?.to_vec::<f32>().iter().fold(0.0, |largest, value| value.abs().max(largest)))
}

/// `x *= by`, for dense floats of one type and shape.
pub fn multiply(context: &Context, x: &Tensor, by: &Tensor) -> Result<()> {
    let op = Op("multiply");
    op.arg("x", x).floats()?.dense()?;
    op.arg("by", by).exactly(x.dtype(), x.shape())?.same_or_apart_from(x)?;
    let (x, by, count) = (flat(x), flat(by), x.elements());
    context.access().reads([&by]).writes([&x]).run(|| {
        if context.is_cuda() {
            let kernel = kernels::multiply().define("T", x.dtype()).threads(count);
            // SAFETY: two dense tensors of `count` elements.
            return unsafe { context.launch(kernel.arg(&x).arg(&by).arg(count)) };
        }
        context.parallel_runs(count, TASK_ELEMENTS, |run| {
            let (mut values, mut factors) = (vec![0.0; run.len()], vec![0.0; run.len()]);
            x.read(&[run.start], &mut values);
            by.read(&[run.start], &mut factors);
            values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
            // SAFETY: the access writes `x`, and each thread has its own run.
            unsafe { x.write(&[run.start], &values) };
        })
    })
}

/// GELU in its erf form, in place on dense floats. The tanh form is an activation of a GEMM.
pub fn exact_gelu(context: &Context, x: &Tensor) -> Result<()> {
    Op("exact_gelu").arg("x", x).floats()?.dense()?;
    let (x, count) = (flat(x), x.elements());
    context.access().writes([&x]).run(|| {
        if context.is_cuda() {
            let kernel = kernels::exact_gelu().define("T", x.dtype()).threads(count);
            // SAFETY: a dense tensor of `count` elements.
            return unsafe { context.launch(kernel.arg(&x).arg(count)) };
        }
        context.parallel_runs(count, TASK_ELEMENTS, |run| {
            let mut values = vec![0.0; run.len()];
            x.read(&[run.start], &mut values);
            values
                .iter_mut()
                .for_each(|value| *value *= 0.5 * (1.0 + libm::erff(*value * std::f32::consts::FRAC_1_SQRT_2)));
            // SAFETY: the access writes `x`, and each thread has its own run.
            unsafe { x.write(&[run.start], &values) };
        })
    })
}

/// The means of `|x - from|` and of `|from|`, for dense f32 of one shape. Their ratio is the relative L1 distance by which
/// step caches judge a change. It waits for the device.
pub fn distance(context: &Context, x: &Tensor, from: &Tensor) -> Result<[f64; 2]> {
    const WARPS: usize = 8192;
    let op = Op("distance");
    op.arg("x", x).dtype(Dtype::F32)?.dense()?;
    op.arg("from", from).exactly(Dtype::F32, x.shape())?;
    let count = x.elements();
    let mean =
        |sums: [f64; 2], terms: [f32; 2]| [0, 1].map(|which| sums[which] + f64::from(terms[which]) / count as f64);
    context.access().reads([x, from]).run(|| {
        if !context.is_cuda() {
            let pairs = x.to_vec::<f32>().into_iter().zip(from.to_vec::<f32>());
            return Ok(pairs.map(|(x, from)| [(x - from).abs(), from.abs()]).fold([0.0; 2], mean));
        }
        let partials = context.scratch(Dtype::F32, &[2 * WARPS])?;
        let kernel = kernels::l1_distance().define("T", Dtype::F32).threads(32 * WARPS);
        // SAFETY: two dense tensors of `count` elements, and a pair for each warp.
        unsafe { context.launch(kernel.arg(x).arg(from).arg(count).arg(&partials)) }?;
        Ok(context.to_host(&partials, Dtype::F32)?.to_vec().as_chunks().0.iter().copied().fold([0.0; 2], mean))
    })
}

/// Raises `largest`, f32 `[1]`, to the root mean square of `x - from`, for dense f32 of one shape. It does not wait for the
/// device.
pub fn raise_to_rms_difference(context: &Context, x: &Tensor, from: &Tensor, largest: &Tensor) -> Result<()> {
    const WARPS: usize = 2048;
    let (op, count) = (Op("raise_to_rms_difference"), x.elements());
    op.arg("x", x).dtype(Dtype::F32)?.dense()?.must(count > 0, format_args!("have elements"))?;
    op.arg("from", from).exactly(Dtype::F32, x.shape())?;
    op.arg("largest", largest).exactly(Dtype::F32, &[1])?;
    context.access().reads([x, from]).writes([largest]).run(|| {
        if !context.is_cuda() {
            let pairs = x.to_vec::<f32>().into_iter().zip(from.to_vec::<f32>());
            let sum: f64 = pairs.map(|(x, from)| f64::from(x - from).powi(2)).sum();
            let raised = largest.to_vec::<f32>()[0].max((sum / count as f64).sqrt() as f32);
            // SAFETY: the access writes `largest`, and this is the only thread.
            unsafe { largest.write(&[0], &[raised]) };
            return Ok(());
        }
        let partials = context.scratch(Dtype::F32, &[WARPS])?;
        let sums = kernels::squared_difference().define("T", Dtype::F32).threads(32 * WARPS);
        // SAFETY: two dense tensors of `count` elements, and a sum for each warp.
        unsafe { context.launch(sums.arg(x).arg(from).arg(count).arg(&partials)) }?;
        let raise = kernels::raise_to_rms().define("T", Dtype::F32).threads(32);
        // SAFETY: that many sums, and one number.
        unsafe { context.launch(raise.arg(&partials).arg(WARPS).arg(count).arg(largest)) }
    })
}
