//! Element-wise arithmetic on dense tensors.

use crate::TASK_ELEMENTS;
use rillet_kernels::elementwise::{self as kernels, MAX_TERMS, Term, Terms};
use rillet_sdk::{Context, Dtype, Result, Tensor};

fn flat(tensor: &Tensor) -> Tensor {
    tensor.reshape(&[tensor.elements()])
}

/// `out = Σ weight · term`, over up to four f32 terms. A term shorter than `out` repeats, and one may be `out` itself.
pub fn combine(context: &Context, terms: &[(f64, &Tensor)], out: &Tensor) -> Result<()> {
    // A weight of 0 must not carry over what an unwritten term holds.
    let terms: Vec<_> =
        terms.iter().filter(|(weight, _)| *weight != 0.0).map(|(weight, term)| (*weight as f32, flat(term))).collect();
    let (out, count) = (flat(out), out.elements());
    let fits = |term: &Tensor| {
        term.dtype() == Dtype::F32 && term.device() == out.device() && count.is_multiple_of(term.elements())
    };
    assert!(
        terms.len() <= MAX_TERMS && terms.iter().all(|(_, term)| fits(term)),
        "cannot combine {terms:?} into {out:?}"
    );
    if context.is_cuda() {
        let mut argument = Terms::default();
        for (slot, (weight, term)) in argument.at.iter_mut().zip(&terms) {
            *slot = Term { data: term.into(), length: term.elements(), weight: *weight, padding: 0 };
        }
        let kernel = kernels::linear_combination().define("T", out.dtype()).threads(count);
        // SAFETY: each thread writes its element, and reads each term modulo its length.
        return unsafe { context.launch(kernel.arg(&out).arg(count).arg(terms.len() as u32).arg(argument)) };
    }
    context.parallel_runs(count, TASK_ELEMENTS, |run| {
        let (mut sum, mut values) = (vec![0.0; run.len()], vec![0.0; run.len()]);
        for (weight, term) in &terms {
            let mut done = 0;
            while done < run.len() {
                let start = (run.start + done) % term.elements();
                let length = (term.elements() - start).min(run.len() - done);
                term.read(&[start], &mut values[done..done + length]);
                done += length;
            }
            sum.iter_mut().zip(&values).for_each(|(sum, value)| *sum += weight * value);
        }
        // SAFETY: each thread has its own run.
        unsafe { out.write(&[run.start], &sum) };
    })
}

/// The largest size among a few values; 0 if there are none. It waits for the device.
pub fn largest(context: &Context, x: &Tensor) -> Result<f32> {
    Ok(context.to_host(x, Dtype::F32)?.to_vec::<f32>().iter().fold(0.0, |largest, value| value.abs().max(largest)))
}

/// `x *= by`
pub fn multiply(context: &Context, x: &Tensor, by: &Tensor) -> Result<()> {
    assert!(
        x.shape() == by.shape() && x.dtype() == by.dtype() && x.device() == by.device(),
        "cannot multiply {x:?} by {by:?}"
    );
    let (x, by, count) = (flat(x), flat(by), x.elements());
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
        // SAFETY: each thread has its own run.
        unsafe { x.write(&[run.start], &values) };
    })
}

/// GELU in its erf form, in place.
pub fn exact_gelu(context: &Context, x: &Tensor) -> Result<()> {
    let (x, count) = (flat(x), x.elements());
    if context.is_cuda() {
        // SAFETY: a dense tensor of `count` elements.
        return unsafe {
            context.launch(kernels::exact_gelu().define("T", x.dtype()).threads(count).arg(&x).arg(count))
        };
    }
    context.parallel_runs(count, TASK_ELEMENTS, |run| {
        let mut values = vec![0.0; run.len()];
        x.read(&[run.start], &mut values);
        values
            .iter_mut()
            .for_each(|value| *value *= 0.5 * (1.0 + libm::erff(*value * std::f32::consts::FRAC_1_SQRT_2)));
        // SAFETY: each thread has its own run.
        unsafe { x.write(&[run.start], &values) };
    })
}

/// The means of `|x - from|` and of `|from|`, for f32. It waits for the device.
pub fn distance(context: &Context, x: &Tensor, from: &Tensor) -> Result<[f64; 2]> {
    const WARPS: usize = 8192;
    let alike =
        |other: &Tensor| other.shape() == x.shape() && other.dtype() == Dtype::F32 && other.device() == x.device();
    assert!(alike(x) && alike(from), "cannot compare {x:?} with {from:?}");
    let (x, from, count) = (flat(x), flat(from), x.elements());
    let mean =
        |sums: [f64; 2], terms: [f32; 2]| [0, 1].map(|which| sums[which] + f64::from(terms[which]) / count as f64);
    if !context.is_cuda() {
        return Ok(x
            .to_vec::<f32>()
            .iter()
            .zip(from.to_vec::<f32>())
            .map(|(x, from)| [(x - from).abs(), from.abs()])
            .fold([0.0; 2], mean));
    }
    let (partials, kernel) =
        (context.scratch(Dtype::F32, &[2 * WARPS])?, kernels::l1_distance().define("T", Dtype::F32));
    // SAFETY: two dense tensors of `count` elements, and a pair for each warp.
    unsafe { context.launch(kernel.threads(32 * WARPS).arg(&x).arg(&from).arg(count).arg(&partials)) }?;
    Ok(context.to_host(&partials, Dtype::F32)?.to_vec().as_chunks().0.iter().copied().fold([0.0; 2], mean))
}
