//! The forward pass of a denoising step, which predicts a velocity for each guidance branch of each request.

use super::{Generation, Grid, MotModel, MotSequence, Route, Understanding, forward, route_tokens};
use crate::llm::{DenoisingGraph, ForwardBatch, ForwardMode, KvContext, TokenSharding};
use crate::parallel::{branch_tokens, own_tokens, runs_branch};
use crate::step_cache::{StepModel, StepShape};
use rillet_sdk::{Context, Result, Tensor};
use std::ops::Range;
use std::sync::Arc;

/// A guidance branch of a request.
#[derive(Clone, Copy)]
pub struct Branch<'a> {
    /// The context that the latent tokens attend to.
    pub kv: &'a KvContext,
    /// The RoPE position of their opening delimiter.
    pub position: usize,
}

/// One request's input to a denoising step.
#[derive(Clone)]
pub struct DenoiseInput<'a> {
    pub grid: Grid,
    pub latent: Tensor,
    pub time: f32,
    pub frozen: &'a [bool],
    /// The embeddings of `<|vision_start|>` and `<|vision_end|>`.
    pub delimiters: &'a Tensor,
    /// The guidance branches to run: each one's number and context.
    pub branches: Vec<(usize, Branch<'a>)>,
}

impl DenoiseInput<'_> {
    /// Where each branch's latent tokens lie among those that this rank has of the request.
    pub fn branch_tokens(&self, context: &Context) -> Vec<Range<usize>> {
        branch_tokens(context, self.branches.iter().map(|(number, _)| *number), self.grid.tokens())
    }
}

/// The weights that a denoising step reads.
pub struct VelocityModel<'a> {
    pub context: &'a Context,
    model: &'a dyn MotModel,
    network: Arc<Understanding>,
    pub generation: Arc<Generation>,
}

/// A step's tokens on their way through the layers: every branch's latent tokens, then every branch's two delimiters.
pub struct PackedTokens<'a> {
    hidden: Tensor,
    batch: ForwardBatch<'a>,
    routes: Vec<Route<'a>>,
}

impl<'a> VelocityModel<'a> {
    pub fn new(context: &'a Context, model: &'a dyn MotModel) -> Result<Self> {
        Ok(Self { context, model, network: model.network(context)?, generation: model.generation(context)? })
    }

    /// Packs the requests into one batch. The first route is that of the latent tokens.
    fn pack<'b>(&'b self, inputs: &[DenoiseInput<'b>]) -> Result<(ForwardBatch<'b>, Vec<Route<'b>>)> {
        let Self { context, model, network, generation } = self;
        let (config, mut sequences, mut on_all_ranks) = (model.llm(), Vec::new(), Vec::new());
        for DenoiseInput { grid, branches, .. } in inputs {
            for (number, Branch { kv, position }) in branches {
                let all = grid.positions(config, *position);
                let positions =
                    [&all[..1], &all[1..][own_tokens(context, grid.tokens())], &all[all.len() - 1..]].concat();
                sequences.extend(runs_branch(context, *number).then_some(MotSequence { kv, positions }));
                on_all_ranks.push((*number, grid.tokens()));
            }
        }
        let (mut batch, routes) =
            route_tokens(context, config, &network.expert, Some(&generation.expert), &sequences, ForwardMode::Denoise)?;
        batch.sharding = Some(TokenSharding::new(context, &on_all_ranks, 1));
        Ok((batch, routes))
    }

    /// A request's latent is embedded once, and copied to each of its branches.
    fn embed(&self, inputs: &[DenoiseInput], hidden: &Tensor) -> Result<()> {
        let (Self { context, generation, .. }, mut done) = (self, 0);
        for input @ DenoiseInput { grid, latent, time, frozen, .. } in inputs {
            let embedded =
                generation.embed(context, *grid, latent, own_tokens(context, grid.tokens()), *time, frozen)?;
            for count in input.branch_tokens(context).iter().map(Range::len).filter(|count| *count > 0) {
                context.copy(&embedded, &hidden.slice(0, done..done + count))?;
                done += count;
            }
        }
        if let Some(input) = inputs.first() {
            let delimiters = hidden.slice(0, done..hidden.shape()[0]).split(0, 2);
            context.copy(&input.delimiters.split(0, 2).broadcast(delimiters.shape()), &delimiters)?;
        }
        Ok(())
    }

    /// The whole pass, as a CUDA graph once it repeats. Gives the latent tokens' hidden states after the final norm.
    ///
    /// # Safety
    /// The model's weights stay in place for as long as the inputs' KV contexts live.
    pub unsafe fn forward(&self, graph: &mut DenoisingGraph, inputs: &[DenoiseInput]) -> Result<Tensor> {
        let (config, (batch, routes)) = (self.model.llm(), self.pack(inputs)?);
        let layers = |context: &Context, batch: &ForwardBatch, hidden: &Tensor| {
            forward(context, config, batch, &routes, hidden, 0..config.layers)
        };
        // SAFETY: the routes follow from the batch's sizes, and the caller keeps the weights in place.
        let hidden = unsafe { graph.run(self.context, batch, config.width, |x| self.embed(inputs, x), layers) }?;
        self.final_norm(&hidden.slice(0, routes[0].1.clone()))
    }

    fn final_norm(&self, latent_tokens: &Tensor) -> Result<Tensor> {
        self.generation.expert.final_norm(self.context, latent_tokens)
    }
}

/// One request's step, in the pieces that a step cache runs or skips.
pub struct CachedStep<'a> {
    pub model: &'a VelocityModel<'a>,
    pub input: DenoiseInput<'a>,
}

impl<'a> StepModel for CachedStep<'a> {
    type Batch = PackedTokens<'a>;

    fn shape(&self) -> StepShape {
        let config = self.model.model.llm();
        StepShape {
            layers: config.layers,
            width: config.width,
            branches: self.input.branches.len(),
            tokens: self.input.grid.tokens(),
            extra_tokens: 2,
        }
    }

    fn embed(&self, branches: &[usize]) -> Result<(Tensor, Self::Batch)> {
        let branches = branches.iter().map(|branch| self.input.branches[*branch]).collect();
        let inputs = [DenoiseInput { branches, ..self.input.clone() }];
        let (batch, routes) = self.model.pack(&inputs)?;
        let hidden = self.model.context.activations(&[batch.token_count(), self.shape().width])?;
        self.model.embed(&inputs, &hidden)?;
        Ok((hidden.clone(), PackedTokens { hidden, batch, routes }))
    }

    fn run_layers(&self, PackedTokens { hidden, batch, routes }: &Self::Batch, layers: Range<usize>) -> Result<()> {
        forward(self.model.context, self.model.model.llm(), batch, routes, hidden, layers)
    }

    fn final_norm(&self, hidden: &Tensor) -> Result<Tensor> {
        self.model.final_norm(hidden)
    }
}
