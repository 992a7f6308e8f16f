//! The mixture of experts on the CPU: one expert after another, each on its own tokens.

use super::Experts;
use crate::{GemmInput, Quantized, gather, ops::int4, stage_indices};
use rillet_sdk::{Context, Dtype, Matmul, Result, Tensor, abi};

/// For each expert, its tokens and their routing weights. Of equal logits, the first wins.
fn route(logits: &Tensor, top_k: usize) -> Vec<Vec<(usize, f32)>> {
    let mut routes = vec![Vec::new(); logits.shape()[1]];
    for (token, logits) in logits.to_vec::<f32>().chunks(routes.len()).enumerate() {
        let mut order: Vec<usize> = (0..logits.len()).collect();
        order.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
        let weight = |expert: &usize| (logits[*expert] - logits[order[0]]).exp();
        let total: f32 = order[..top_k].iter().map(weight).sum();
        order[..top_k].iter().for_each(|expert| routes[*expert].push((token, weight(expert) / total)));
    }
    routes
}

fn gemm(context: &Context, x: &GemmInput, matrix: &Quantized, activation: u32) -> Result<Tensor> {
    let weight = if matrix.group_scales.is_some() { int4::dequantize(context, matrix)? } else { matrix.values.clone() };
    let out = context
        .activations(&[x.values.shape()[0], weight.shape()[0] >> u8::from(activation == abi::ACTIVATION_SWIGLU)])?;
    context.matmul(Matmul {
        activation,
        a_scales: x.scales.as_ref(),
        b_scales: matrix.scales.as_ref(),
        ..Matmul::new(&x.values, &weight, &out)
    })?;
    Ok(out)
}

pub fn add_into(context: &Context, experts: &Experts, rows: &GemmInput, logits: &Tensor, x: &Tensor) -> Result<()> {
    let (width, mut sums) = (x.shape()[1], context.to_host(x, Dtype::F32)?.to_vec::<f32>());
    let mut result = vec![0.0; width];
    for (expert, routes) in route(logits, experts.config.top_k)[experts.config.local_experts.start..]
        [..experts.config.local_experts.count]
        .iter()
        .enumerate()
        .filter(|(_, routes)| !routes.is_empty())
    {
        let tokens = stage_indices(context, routes.iter().map(|(token, _)| *token), None)?;
        let own = |all: &Tensor| {
            let own = context.scratch(all.dtype(), &[routes.len(), all.shape()[1]])?;
            gather(context, all, &tokens, &own).map(|()| own)
        };
        let scales = rows.scales.as_ref().map(|scales| own(&scales.split(0, 1)).map(|own| own.at(1, 0))).transpose()?;
        let [gated, down] = experts.matrices.each_ref().map(|all| all.map(|part| Ok(part.at(0, expert))));
        let input = GemmInput { values: own(&rows.values)?, scales, l2_norms: None, rotated: false };
        let results = gemm(
            context,
            &GemmInput::staged(context, &gemm(context, &input, &gated?, abi::ACTIVATION_SWIGLU)?, input.format())?,
            &down?,
            abi::ACTIVATION_NONE,
        )?;
        for (slot, (token, weight)) in routes.iter().enumerate() {
            results.read(&[slot], &mut result);
            sums[token * width..].iter_mut().zip(&result).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    context.copy(&Tensor::from_f32(sums, x.shape()), x)
}
