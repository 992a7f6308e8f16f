//! The residual stream of one step, and the buffers that every block reuses. A residual add is put off until the next
//! norm, and one kernel does both.

use crate::config::Config;
use crate::network::Network;
use crate::pass::{AddNorm, Branch, FrameOps, Modulation, Shape, StepBatch};
use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::ops::Range;

/// The part of a buffer that these tokens use.
pub fn first(buffer: &Tensor, tokens: &Range<usize>) -> Tensor {
    buffer.slice(0, 0..tokens.len())
}

/// The tokens that each part of one block computes, as ranges of the step's token table.
///
/// Guidance passes are equal until the first cross-attention, so the first block's self-attention runs once for all.
/// Only the active frames get a velocity, so the last block takes only keys and values from the finished ones.
pub struct BlockTokens {
    pub block: usize,
    pub is_last: bool,
    /// The tokens that give self-attention keys and values.
    pub keys: Range<usize>,
    /// The tokens that give self-attention queries.
    pub queries: Range<usize>,
    /// The tokens that go through the MLP and on to the next block.
    pub outputs: Range<usize>,
    /// The first of `outputs`, which need cross-attention. The rest have a prompt of one token, whose result is a
    /// constant.
    pub prompted: Range<usize>,
}

impl BlockTokens {
    pub fn new(shape: Shape, block: usize, blocks: usize) -> Self {
        let (distinct, is_last) = (if block == 0 { 1 } else { shape.passes }, block + 1 == blocks);
        let needed = |passes| if is_last { shape.active_rows(passes) } else { shape.all_rows(passes) };
        Self {
            block,
            is_last,
            keys: shape.all_rows(distinct),
            queries: needed(distinct),
            outputs: needed(shape.passes),
            prompted: needed(shape.prompted),
        }
    }
}

/// One step's activations, each with room for every token of every guidance pass, and its per-frame operations.
pub struct StepBuffers<'a> {
    pub context: &'a Context,
    pass: &'a StepBatch<'a>,
    pub ops: Box<dyn FrameOps + 'a>,
    /// The network's input: each frame's root motion and latent.
    pub inputs: Tensor,
    /// A norm's output.
    normed: Tensor,
    pub attended: Tensor,
    /// A sublayer's output, until it is added to the residual stream.
    pub branch: Tensor,
    pub qkv: Tensor,
    /// The MLP's inner activations.
    pub hidden: Tensor,
}

impl<'a> StepBuffers<'a> {
    pub fn begin(context: &'a Context, network: &'a Network, pass: &'a StepBatch) -> Result<Self> {
        let (&Config { width, ffn_width, .. }, tokens) =
            (&network.config, pass.shape.all_rows(pass.shape.passes).len());
        let buffer = |width| pass.allocate(context, network.dtype, &[tokens, width]);
        let (normed, attended, branch) = (buffer(width)?, buffer(width)?, buffer(width)?);
        let (qkv, hidden) = (buffer(3 * width)?, buffer(ffn_width)?);
        let inputs = pass.allocate(context, network.dtype, &[pass.shape.rows, network.config.input_width()])?;
        let ops = pass.begin(context, network, &inputs)?;
        Ok(Self { context, pass, ops, inputs, normed, attended, branch, qkv, hidden })
    }

    /// f32 memory for the residual stream of this many tokens.
    pub fn residual(&self, tokens: usize) -> Result<Tensor> {
        self.pass.allocate(self.context, Dtype::F32, &[tokens, self.normed.shape()[1]])
    }
}

/// The f32 residual stream, with the sublayer output that has yet to be added to it.
pub struct Residual<'a> {
    step: &'a StepBuffers<'a>,
    values: Tensor,
    pending: Option<Branch>,
}

impl<'a> Residual<'a> {
    pub fn new(step: &'a StepBuffers<'a>, values: Tensor) -> Self {
        Self { step, values, pending: None }
    }

    /// `x += gate · branch`, which the next norm carries out.
    pub fn add(&mut self, branch: Tensor, gate: Option<Tensor>) {
        self.pending = Some(Branch { values: branch, gate });
    }

    /// `layer_norm(x) · scale + shift`, for a stream that has every token of its guidance passes.
    pub fn normalize(&mut self, tokens: &Range<usize>, modulation: Modulation) -> Result<&'a Tensor> {
        let out = &self.step.normed;
        self.step
            .ops
            .add_norm(AddNorm::new(tokens.clone(), &self.values, self.pending.take(), modulation, out))
            .map(|()| out)
    }

    /// As `normalize`, with nothing to add, for some of the tokens and into another buffer.
    pub fn normalize_gathered(&self, tokens: &Range<usize>, modulation: Modulation) -> Result<Tensor> {
        let out = &self.step.attended;
        self.step
            .ops
            .add_norm(AddNorm::new(tokens.clone(), &self.values, None, modulation, out))
            .map(|()| first(out, tokens))
    }

    /// As `normalize`, and leaves the stream with the block's `outputs`: the first block copies it for each guidance
    /// pass, and the last keeps the active frames. Tokens that are not `prompted` add their constant at once, and get
    /// the MLP's norm.
    pub fn normalize_for_cross_attention(
        &mut self,
        tokens: &BlockTokens,
        norm: Modulation,
        mlp_norm: Modulation,
    ) -> Result<&'a Tensor> {
        let (step, changes_tokens) = (self.step, tokens.block == 0 || tokens.is_last);
        let sum = if changes_tokens { step.residual(tokens.outputs.len())? } else { self.values.clone() };
        step.ops.add_norm(AddNorm {
            sum: Some(&sum),
            unprompted: Some((tokens.prompted.len(), tokens.block, mlp_norm)),
            ..AddNorm::new(tokens.outputs.clone(), &self.values, self.pending.take(), norm, &step.normed)
        })?;
        self.values = sum;
        Ok(&step.normed)
    }

    /// As `normalize`, for a stream that starts with exactly these tokens.
    pub fn normalize_selected(&mut self, tokens: &Range<usize>, modulation: Modulation) -> Result<&'a Tensor> {
        let out = &self.step.normed;
        let add_norm = AddNorm::new(tokens.clone(), &self.values, self.pending.take(), modulation, out);
        self.step.ops.add_norm(AddNorm { gathers: false, ..add_norm }).map(|()| out)
    }

    /// The norm before the head, in f32 over the stream itself.
    pub fn finish(self, tokens: Range<usize>, modulation: Modulation) -> Result<Tensor> {
        let add_norm = AddNorm::new(tokens, &self.values, self.pending, modulation, &self.values);
        self.step.ops.add_norm(AddNorm { gathers: false, sum: None, ..add_norm }).map(|()| self.values)
    }
}
