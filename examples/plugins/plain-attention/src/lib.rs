//! A whole attention backend: softmax attention on the CPU, one query and head at a time.

use rillet_sdk::{Attention, AttentionBackend, Context, Plan, Result, Sequence, Tensor, export_plugin};
use std::ffi::CStr;

struct Plain;

export_plugin!(families: [], attention_backends: [Plain]);

impl AttentionBackend for Plain {
    const NAME: &'static CStr = c"plain";

    /// 0 leaves a request to others. 1 is below their scores, so this runs only when it is asked for by name.
    fn score(context: &Context, request: &Attention) -> u32 {
        let scaled = |extent: &rillet_sdk::Extent| extent.key_scales.is_some() || extent.value_scales.is_some();
        let has_fp8 = request.query_scales.is_some() || request.extents.iter().any(scaled);
        let has_extras = request.ranges.is_some() || request.bias.is_some() || request.log_sum_exp.is_some();
        u32::from(!context.is_cuda() && !has_fp8 && !has_extras)
    }

    fn plan(_context: &Context, _request: &Attention) -> Result<Plan<Self>> {
        Ok(Plan { state: Self, workspace_bytes: 0 })
    }

    fn run(&mut self, context: &Context, request: &Attention, _workspace: &Tensor) -> Result<()> {
        let [_, heads, _] = request.queries.dims();
        for sequence in &request.sequences {
            context.parallel_runs(sequence.queries.count * heads, 1, |tasks| {
                for task in tasks {
                    let (query, head) = (sequence.queries.start + task / heads, task % heads);
                    let result = attend(request, sequence, query, head);
                    // SAFETY: each query and head belongs to one task.
                    unsafe { request.out.write(&[query, head], &result) };
                }
            })?;
        }
        Ok(())
    }
}

/// One head of one row, whatever the tensor's type and strides.
fn head_of(tensor: &Tensor, row: usize, head: usize) -> Vec<f32> {
    let mut values = vec![0.0; tensor.shape()[2]];
    tensor.read(&[row, head], &mut values);
    values
}

fn attend(request: &Attention, sequence: &Sequence, query: usize, head: usize) -> Vec<f32> {
    let (own, key_head) = (head_of(&request.queries, query, head), head / request.group());
    let rows =
        || request.extents_of(sequence).iter().flat_map(|extent| (0..extent.rows()).map(move |row| (extent, row)));
    let dot = |key: Vec<f32>| own.iter().zip(key).map(|(a, b)| a * b).sum::<f32>();
    let scores: Vec<f32> =
        rows().map(|(extent, row)| request.scale * dot(head_of(&extent.keys, row, key_head))).collect();
    let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f32 = scores.iter().map(|score| (score - highest).exp()).sum();

    let mut result = vec![0.0; own.len()];
    for ((extent, row), score) in rows().zip(scores) {
        let weight = (score - highest).exp() / total;
        result.iter_mut().zip(head_of(&extent.values, row, key_head)).for_each(|(sum, value)| *sum += weight * value);
    }
    result
}
