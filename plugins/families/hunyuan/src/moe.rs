//! The mixture of experts, `HunyuanMoE`: a shared MLP that takes every token, and routed experts of which each token
//! takes the top k.

use rillet_nn::llm::{ForwardBatch, GatedMlp, HiddenStates};
use rillet_nn::parallel::own_mlp_channels;
use rillet_nn::{Experts, FusedLinear, GATED_RUN, Linear, Loader, MoeConfig, MoeInputs, RowFormat, Share};
use rillet_sdk::{Context, Dtype, Matmul, Result, Tensor, WeightRequest};

const GATE_UP: &str = "gate_and_up_proj";
const DOWN: &str = "down_proj";

#[derive(Clone)]
pub struct Moe {
    router: Tensor,
    shared_mlp: GatedMlp,
    experts: Experts,
}

/// An unbiased projection that is quantised if the precision asks for it, with its other settings from `rest`.
pub fn linear(loader: &Loader, module: &str, [outputs, inputs]: [usize; 2], rest: FusedLinear) -> Result<Linear> {
    Linear::load_fused(
        loader,
        FusedLinear { parts: &[(module, outputs)], inputs: &[inputs], large: true, unquantized_few_rows: true, ..rest },
    )
}

impl Moe {
    /// `x += shared_mlp(h) + Σ weight · expert(h)`, over each token's top-k experts.
    pub fn add_to(&self, context: &Context, batch: &ForwardBatch, h: Tensor, x: &HiddenStates) -> Result<()> {
        let logits = self.router_logits(context, &h)?;
        // In FP8, the shared MLP and the experts read one quantised copy.
        let input = self.shared_mlp.gate_up_proj.rounded(context, &h)?;
        let tokens_per_replica = batch.sharding.as_ref().map(|sharding| &sharding.tokens_per_replica[..]);
        x.add(|sum| {
            self.shared_mlp.add_into(context, &input, sum)?;
            let fp8_rows =
                if input.format() == RowFormat::Fp8 { Some(input) } else { self.experts.fp8_rows(context, &h)? };
            let routed = MoeInputs { rows: h, fp8_rows, logits };
            self.experts.add_across(context, routed, tokens_per_replica, sum)
        })
    }

    fn router_logits(&self, context: &Context, h: &Tensor) -> Result<Tensor> {
        let logits = context.scratch(Dtype::F32, &[h.shape()[0], self.router.shape()[0]])?;
        let h = if self.router.dtype().size() > h.dtype().size() { context.stage(h, Dtype::F32)? } else { h.clone() };
        context.matmul(Matmul { constant_b: true, ..Matmul::new(&h, &self.router, &logits) }).map(|()| logits)
    }

    /// The shared MLP is as wide as `shared_experts` routed ones.
    pub fn load(loader: &Loader, mixture: MoeConfig, shared_experts: usize) -> Result<Self> {
        let (shared, width, hidden) = (loader.at("shared_mlp"), mixture.width, shared_experts * mixture.intermediate);
        // Near ties decide between experts, so the router keeps the precision that it is stored in.
        let dtype = loader.stored_dtype("gate.wg.weight")?.filter(|stored| *stored != Dtype::Bf16).map(|_| Dtype::F32);
        let router =
            WeightRequest { name: "gate.wg.weight", shape: &[mixture.experts, width], dtype, ..Default::default() };
        let channels = [own_mlp_channels(loader.context, hidden, 2 * GATED_RUN)];
        let column_parallel = FusedLinear { gated: true, share: Share::Outputs(&channels), ..FusedLinear::default() };
        let row_parallel = FusedLinear { share: Share::Inputs(&channels[0]), ..FusedLinear::default() };
        Ok(Self {
            router: loader.read(router)?,
            shared_mlp: GatedMlp {
                gate_up_proj: linear(&shared, GATE_UP, [2 * hidden, width], column_parallel)?,
                down_proj: linear(&shared, DOWN, [width, hidden], row_parallel)?,
            },
            experts: Experts::load(
                &loader.at("experts"),
                mixture,
                [&format!("{GATE_UP}.weight"), &format!("{DOWN}.weight")],
            )?,
        })
    }

    pub fn matrices(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.shared_mlp.matrices().into_iter().chain(self.experts.matrices())
    }
}
