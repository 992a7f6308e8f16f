//! One step of some streams, and the fused per-frame operations that run between the network's GEMMs.
//!
//! A *pass* is one guidance branch: the prompted one, or the one with the empty prompt. In each pass a stream has a run
//! of tokens, one for each frame, with its newest last. The *token table* has a row for every token, pass by pass, with
//! its noise level, position, prompt and attention range. After those it lists the active frames again, since the last
//! block computes only them.

mod cpu;
mod cuda;

pub use cuda::{stream_state_words, stream_states};

use crate::network::Network;
use crate::text::{Prompt, TextKv};
use crate::window::{ACTIVE, Window};
use crate::workspace::Workspace;
use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::ops::Range;
use std::sync::Arc;

/// The empty prompt, as classifier-free guidance uses it.
pub struct NullText {
    pub text: Arc<TextKv>,
    /// If the prompt has one token, what each block's cross-attention adds to every frame: `[blocks, width]`.
    pub constants: Option<Tensor>,
}

/// One stream's input to a step.
#[derive(Clone)]
pub struct StreamStep {
    /// The window, with the step's new frame.
    pub window: Window<Prompt>,
    /// The stream's tokens in each pass, padded to a multiple of [`ACTIVE`] so that there are few graphs. The padding
    /// comes first, and no token attends to it.
    pub rows: usize,
    /// `[window, pose]`: each frame is at its number modulo the window.
    pub latents: Tensor,
    pub noise: Vec<f32>,
    pub guidance: f32,
    /// None when the guidance is 1.
    pub null: Option<Arc<NullText>>,
    /// `[pose]`: a second place for the latent that the step finishes.
    pub out: Option<Tensor>,
}

/// Whether a stream's first pass reads the frames' prompts. Every other pass reads the empty prompt.
fn reads_prompts(guidance: f32) -> bool {
    guidance != 0.0
}

/// How many forward passes a stream's step takes, and how many of them need cross-attention. Streams that step together
/// agree on both.
pub fn passes(guidance: f32, null: Option<&NullText>) -> [usize; 2] {
    let own = usize::from(reads_prompts(guidance));
    null.map_or([1, 1], |null| [own + 1, own + usize::from(null.constants.is_none())])
}

/// All that the launches of a step depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub streams: usize,
    /// The tokens of one pass.
    pub rows: usize,
    pub passes: usize,
    /// How many of the first passes need cross-attention.
    pub prompted: usize,
}

impl Shape {
    pub fn of(streams: &[StreamStep]) -> Self {
        let [passes, prompted] = passes(streams[0].guidance, streams[0].null.as_deref());
        Self { streams: streams.len(), rows: streams.iter().map(|stream| stream.rows).sum(), passes, prompted }
    }

    /// The rows of the first `passes`, in the table.
    pub fn all_rows(&self, passes: usize) -> Range<usize> {
        0..passes * self.rows
    }

    /// Where the table lists their active rows again.
    pub fn active_rows(&self, passes: usize) -> Range<usize> {
        let first = self.passes * self.rows;
        first..first + passes * self.streams * ACTIVE
    }
}

/// The streams that step together.
pub struct StepBatch<'a> {
    pub shape: Shape,
    pub streams: &'a [StreamStep],
    /// On a device with graphs, the upload of [`stream_states`]. The kernels know the streams only through it.
    pub stream_states: Option<&'a Tensor>,
    /// Where the step's memory comes from, if not from the sampler's scratch.
    pub workspace: Option<&'a Workspace>,
}

/// AdaLN's scale and shift, both `[noise levels, width]`.
pub struct Modulation {
    pub scale: Tensor,
    pub shift: Tensor,
}

/// A sublayer's output, to add to the residual stream. If it has fewer tokens than the stream, it repeats.
pub struct Branch {
    pub values: Tensor,
    /// `[levels, width]`
    pub gate: Option<Tensor>,
}

/// A residual add fused with AdaLN: `sum = x + gate · branch` and `out = layer_norm(sum) · scale + shift`, at each
/// token's noise level. All tensors are dense, and may have spare rows.
pub struct AddNorm<'a> {
    pub rows: Range<usize>,
    pub x: &'a Tensor,
    /// Whether `x` has all the rows of one pass or more, and not just `rows`.
    pub gathers: bool,
    pub branch: Option<Branch>,
    pub modulation: Modulation,
    /// A first row and a block. From there on, each row also adds its constant of that block, and has this modulation.
    pub unprompted: Option<(usize, usize, Modulation)>,
    pub sum: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

impl<'a> AddNorm<'a> {
    /// An add and norm whose sum is written over `x`.
    pub fn new(
        rows: Range<usize>,
        x: &'a Tensor,
        branch: Option<Branch>,
        modulation: Modulation,
        out: &'a Tensor,
    ) -> Self {
        Self { rows, x, gathers: true, sum: branch.as_ref().map(|_| x), branch, modulation, unprompted: None, out }
    }
}

/// Rows of the token table, their queries or keys, and the weights of their RMSNorm.
pub type Heads<'a> = (Range<usize>, &'a Tensor, &'a Tensor);

/// The operations that need the token table, on the CPU or on CUDA.
pub trait FrameOps {
    /// i32 `[table rows, 2]`: the rows that each one attends to.
    fn ranges(&self) -> &Tensor;

    fn add_norm(&self, job: AddNorm) -> Result<()>;

    /// `rope(rms(x))`, in place.
    fn qk_norm_rope(&self, parts: [Heads; 2]) -> Result<()>;

    /// Replaces each token's queries, which are not yet normed, with its attention to its own frame's prompt.
    fn cross_attend(&self, rows: Range<usize>, block: usize, queries: &Tensor) -> Result<()>;

    /// From the head's input for the active frames: projects to velocities, applies guidance, and updates the latents.
    fn euler_step(&self, h: &Tensor) -> Result<()>;
}

impl StepBatch<'_> {
    pub fn allocate(&self, context: &Context, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        self.workspace.map_or_else(|| context.scratch(dtype, shape), |workspace| workspace.take(context, dtype, shape))
    }

    /// Stores each new frame's noise, and writes the network's inputs for one pass.
    pub fn begin<'a>(
        &'a self,
        context: &'a Context,
        network: &'a Network,
        inputs: &Tensor,
    ) -> Result<Box<dyn FrameOps + 'a>> {
        Ok(match self.stream_states {
            Some(stream_states) => Box::new(cuda::TokenTable::begin(context, network, self, stream_states, inputs)?),
            None => Box::new(cpu::TokenTable::begin(context, network, self, inputs)?),
        })
    }
}
