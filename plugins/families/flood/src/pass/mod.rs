//! One step of some streams, and what the network does between its products.
//!
//! A stream has a run of rows in each pass, with its newest frame last. The runs of the first pass come first. After all
//! those rows, a table lists the active ones again, since the last block works on them alone.

mod cpu;
mod cuda;

pub use cuda::{note_words, notes};

use crate::network::Network;
use crate::text::{Prompt, Text};
use crate::window::{ACTIVE, Window};
use crate::workspace::Workspace;
use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::ops::Range;
use std::sync::Arc;

/// The empty prompt, as guidance uses it.
pub struct Null {
    pub text: Arc<Text>,
    pub constants: Option<Tensor>,
}

/// One stream's part in a step.
#[derive(Clone)]
pub struct Member {
    /// With the step's own frame.
    pub window: Window<Prompt>,
    /// The length of its runs: a multiple of [`ACTIVE`], so that there are few graphs. Those before the visible frames are
    /// computed, and seen by none.
    pub rows: usize,
    /// `[window, pose]`: each frame is at its number modulo the window.
    pub latents: Tensor,
    pub noise: Vec<f32>,
    pub guidance: f32,
    /// None when the guidance is 1.
    pub null: Option<Arc<Null>>,
    /// `[pose]`: a second place for the latent that the step finishes.
    pub out: Option<Tensor>,
}

impl Member {
    /// Whether its first pass reads the frames' prompts. Every other pass reads the empty one.
    fn reads_prompts(&self) -> bool {
        self.guidance != 0.0
    }

    /// Its passes, and how many of them need cross-attention. Those that step together agree on these.
    pub fn passes(&self) -> [usize; 2] {
        let own = usize::from(self.reads_prompts());
        self.null.as_ref().map_or([1, 1], |null| [own + 1, own + usize::from(null.constants.is_none())])
    }
}

/// All that the launches of a step depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub streams: usize,
    /// Of one pass.
    pub rows: usize,
    pub passes: usize,
    /// The first passes, which need cross-attention.
    pub prompted: usize,
}

impl Shape {
    pub fn of(members: &[Member]) -> Self {
        let [passes, prompted] = members[0].passes();
        Self { streams: members.len(), rows: members.iter().map(|member| member.rows).sum(), passes, prompted }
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

pub struct Pass<'a> {
    pub shape: Shape,
    pub members: &'a [Member],
    /// On CUDA, what `notes` gave for the members. The kernels know them only through this.
    pub notes: Option<&'a Tensor>,
    /// Where its memory comes from, if not from the sampler's scratch.
    pub workspace: Option<&'a Workspace>,
}

/// Both `[levels, width]`.
pub struct Modulation {
    pub scale: Tensor,
    pub shift: Tensor,
}

/// What a layer adds to the residual. With fewer rows than that, it repeats.
pub struct Branch {
    pub values: Tensor,
    /// `[levels, width]`
    pub gate: Option<Tensor>,
}

/// `sum = x + gate · branch` and `out = ln(sum) · scale + shift`, at each row's level. All are dense, and may have spare rows.
pub struct Settle<'a> {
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

impl<'a> Settle<'a> {
    /// With the sum written over `x`.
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

/// Rows of the table, their queries or keys, and the weights of their norm.
pub type Heads<'a> = (Range<usize>, &'a Tensor, &'a Tensor);

/// What is known of each row, and the operations that need it.
pub trait Table {
    /// i32 `[table rows, 2]`: the rows that each one attends to.
    fn ranges(&self) -> &Tensor;

    fn settle(&self, job: Settle) -> Result<()>;

    /// `rope(rms(x))`, in place.
    fn turn(&self, parts: [Heads; 2]) -> Result<()>;

    /// Replaces each row's queries, before their norm, with its attention to its own prompt.
    fn attend_text(&self, rows: Range<usize>, block: usize, queries: &Tensor) -> Result<()>;

    /// From the head's input for the active rows, adds the guided velocity to their latents.
    fn advance(&self, h: &Tensor) -> Result<()>;
}

impl Pass<'_> {
    pub fn allocate(&self, context: &Context, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        self.workspace.map_or_else(|| context.scratch(dtype, shape), |workspace| workspace.take(context, dtype, shape))
    }

    /// Stores each new frame's noise, and writes the network's inputs for one pass.
    pub fn begin<'a>(
        &'a self,
        context: &'a Context,
        network: &'a Network,
        inputs: &Tensor,
    ) -> Result<Box<dyn Table + 'a>> {
        Ok(match self.notes {
            Some(notes) => Box::new(cuda::Rows::begin(context, network, self, notes, inputs)?),
            None => Box::new(cpu::Rows::begin(context, network, self, inputs)?),
        })
    }
}
