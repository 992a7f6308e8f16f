//! The arithmetic around collectives, on the CPU or by `kernels/collectives/reduce.cu`. Every tensor is dense.

use crate::device::Queue;
use rillet_base::{Dtype, Kernel, Result, Tensor};
use rillet_kernels::collectives::{self, Kept, KeyRun};
use std::ops::Range;

const TASK_ELEMENTS: usize = 1 << 16;

fn specialize(kernel: Kernel, dtype: Dtype, vector: usize) -> Kernel {
    kernel.define("T", dtype).define("VECTOR", vector)
}

/// Adds `parts[i]` to `out`, for every `i` in order.
pub fn add_up(queue: &Queue, parts: &Tensor, out: &Tensor) -> Result<()> {
    let (count, length) = (parts.shape()[0], out.elements());
    let (parts, out) = (parts.reshape(&[count, length]), out.reshape(&[length]));
    if let Some(cuda) = &queue.cuda {
        let vector = if length.is_multiple_of(8) && parts.is_aligned(16) && out.is_aligned(16) { 8 } else { 1 };
        let kernel = specialize(collectives::accumulate(), out.dtype(), vector).threads(length / vector);
        // SAFETY: `count` parts and `out` have that length, and `vector` suits them.
        return unsafe { cuda.launch(kernel.arg(&parts).arg(count as u32).arg(length).arg(&out)) };
    }
    queue.device.threads.for_each_run(length, TASK_ELEMENTS, |run| {
        let (mut sums, mut terms) = (vec![0.0; run.len()], vec![0.0; run.len()]);
        out.read(&[run.start], &mut sums);
        for part in 0..count {
            parts.read(&[part, run.start], &mut terms);
            sums.iter_mut().zip(&terms).for_each(|(sum, term)| *sum += term);
        }
        // SAFETY: each thread has its own run.
        unsafe { out.write(&[run.start], &sums) };
    });
    Ok(())
}

/// Attention over some keys, in f32.
pub struct Partial {
    /// `[queries, heads, head size]`
    pub out: Tensor,
    /// `[queries, heads]`: the log-sum-exp.
    pub levels: Tensor,
}

/// Merges `part` into `whole`, which becomes the attention over the keys of both.
pub fn merge(queue: &Queue, part: &Partial, whole: &Partial) -> Result<()> {
    let (heads, size) = (whole.levels.elements(), whole.out.shape()[2]);
    if let Some(cuda) = &queue.cuda {
        let kernel = [&part.out, &part.levels, &whole.out, &whole.levels]
            .into_iter()
            .fold(specialize(collectives::merge_attention(), Dtype::F32, 1), Kernel::arg);
        // SAFETY: both have that many heads of that size.
        return unsafe { cuda.launch(kernel.threads(32 * heads).arg(heads).arg(size as u32)) };
    }
    let ([terms, sums], levels) = ([&part.out, &whole.out].map(Tensor::as_rows), whole.levels.reshape(&[heads]));
    queue.device.threads.for_each_run(heads, TASK_ELEMENTS / size, |run| {
        let (mut old, mut sum, mut term) = ([0.0], vec![0.0; size], vec![0.0; size]);
        for (head, own) in
            run.map(|head| (head, part.levels.as_slice::<f32>()[head])).filter(|(_, own)| *own != f32::NEG_INFINITY)
        {
            levels.read(&[head], &mut old);
            sums.read(&[head], &mut sum);
            terms.read(&[head], &mut term);
            let level = old[0].max(own) + (-(old[0] - own).abs()).exp().ln_1p();
            let [old_weight, new_weight] = [old[0], own].map(|each| (each - level).exp());
            sum.iter_mut().zip(&term).for_each(|(sum, term)| *sum = old_weight * *sum + new_weight * term);
            // SAFETY: each head belongs to one thread.
            unsafe {
                sums.write(&[head], &sum);
                levels.write(&[head], &[level]);
            }
        }
    });
    Ok(())
}

/// Maps ranges of keys to the indices that they have once only the `kept` keys remain.
pub fn renumber(queue: &Queue, ranges: &Tensor, kept: &[Range<usize>; 3]) -> Result<Tensor> {
    let kept = kept.each_ref().map(|run| KeyRun { start: run.start as i32, end: run.end as i32 });
    let Some(cuda) = &queue.cuda else {
        let before =
            |bound: &i32| kept.iter().map(|KeyRun { start, end }| bound.clamp(start, end) - start).sum::<i32>();
        return Ok(Tensor::from_vec(ranges.as_slice().iter().map(before).collect(), Dtype::I32, ranges.shape()));
    };
    let (out, kernel) = (
        queue.scratch(Dtype::I32, ranges.shape())?,
        specialize(collectives::renumber_key_ranges(), Dtype::F32, 1).threads(ranges.elements()),
    );
    // SAFETY: two tensors of that many numbers.
    unsafe { cuda.launch(kernel.arg(ranges).arg(ranges.elements()).arg(Kept { runs: kept }).arg(&out)) }.map(|()| out)
}
