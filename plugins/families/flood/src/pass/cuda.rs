//! The launches of `kernels/motion.cu`, and the notes through which they know the streams.

use super::{Heads, Member, Pass, Settle, Shape, Table};
use crate::config::{Config, HEAD_SIZE};
use crate::network::Network;
use crate::text::{TILE, Text};
use crate::window::{ACTIVE, LARGEST, Root};
use bytemuck::{Pod, Zeroable};
use rillet_sdk::{Context, Dtype, Kernel, Result, Tensor, include_c_str};
use std::ffi::CStr;
use std::ops::Range;

static SOURCE: &CStr = include_c_str!(
    "../../../../../kernels/prelude.cuh",
    "../../../../../kernels/motion.cuh",
    "../../../../../kernels/motion.cu"
);
static TEXT_SOURCE: &CStr = include_c_str!(
    "../../../../../kernels/prelude.cuh",
    "../../../../../kernels/motion.cuh",
    "../../../../../kernels/motion_text.cu"
);

const ROW_WORDS: usize = 6;
/// What a block of `advance` makes.
const ADVANCED: [usize; 2] = [16, 5];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    steps: usize,
    cutoff: usize,
    latents: usize,
    out: usize,
    /// Its tiles, or its constants.
    null: usize,
    null_tokens: u32,
    reads_prompts: u32,
    window: u32,
    first_row: u32,
    rows: u32,
    guidance: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Frame {
    tiles: usize,
    tokens: u32,
    root: Root,
}

/// A note is a header, the frames by age, and the new frame's noise.
pub fn note_words(config: &Config) -> usize {
    (size_of::<Header>() + LARGEST * size_of::<Frame>()) / size_of::<i32>() + config.pose.next_multiple_of(2)
}

/// Host i32 `[members, note words]`.
pub fn notes(network: &Network, members: &[Member]) -> Tensor {
    let (length, mut first_row) = (note_words(&network.config), 0);
    let mut words: Vec<i32> = Vec::with_capacity(members.len() * length);
    let tiles = |text: &Text| text.tiles.data().addr();
    for member @ Member { window, latents, noise, guidance, null, out, .. } in members {
        let end = words.len() + length;
        words.extend(bytemuck::cast_slice(&[Header {
            steps: window.steps,
            cutoff: window.cutoff,
            latents: latents.data().addr(),
            out: out.as_ref().map_or(0, |out| out.data().addr()),
            null: null.as_ref().map_or(0, |null| {
                null.constants.as_ref().map_or(tiles(&null.text), |constants| constants.data().addr())
            }),
            null_tokens: null.as_ref().map_or(0, |null| null.text.features.tokens() as u32),
            reads_prompts: member.reads_prompts().into(),
            window: window.size as u32,
            first_row,
            rows: member.rows as u32,
            guidance: *guidance,
        }]));
        let frames = window.frames.iter().map(|frame| Frame {
            tiles: tiles(&frame.prompt.text),
            tokens: frame.prompt.text.features.tokens() as u32,
            root: network.normalized(frame.root),
        });
        words.extend(
            frames.chain(std::iter::repeat(Frame::zeroed())).take(LARGEST).flat_map(bytemuck::cast::<_, [i32; 6]>),
        );
        words.extend(bytemuck::cast_slice(noise));
        words.resize(end, 0);
        first_row += member.rows as u32;
    }
    Tensor::from_vec(words, Dtype::I32, &[members.len(), length])
}

pub struct Rows<'a> {
    context: &'a Context,
    network: &'a Network,
    shape: Shape,
    notes: &'a Tensor,
    /// i32 `[table rows, ROW_WORDS]`
    table: Tensor,
    ranges: Tensor,
}

/// A table by level and its stride; zeros for none.
fn by_level(table: Option<&Tensor>) -> [isize; 2] {
    table.map_or([0; 2], |table| [table.data() as isize, table.strides()[0]])
}

impl<'a> Rows<'a> {
    pub fn begin(
        context: &'a Context,
        network: &'a Network,
        pass: &Pass,
        notes: &'a Tensor,
        inputs: &Tensor,
    ) -> Result<Self> {
        let (shape, count) = (pass.shape, pass.shape.active_rows(pass.shape.passes).end);
        let (table, ranges) = (
            pass.allocate(context, Dtype::I32, &[count, ROW_WORDS])?,
            pass.allocate(context, Dtype::I32, &[count, 2])?,
        );
        let rows = Self { context, network, shape, notes, table, ranges };
        // It does not start early, since it reads what the step before it wrote.
        let kernel = rows.kernel(SOURCE, c"begin").early(false).shape([LARGEST, shape.streams, 1], [160, 1, 1]);
        let kernel = [notes, &rows.table, &rows.ranges, inputs].into_iter().fold(kernel, Kernel::arg);
        // SAFETY: the notes were made for members of this shape, whose memory their samplers hold.
        unsafe { context.launch(kernel.arg(shape.rows as u32).arg(shape.passes as u32)) }.map(|()| rows)
    }

    fn kernel(&self, source: &'static CStr, entry: &'static CStr) -> Kernel {
        let Config { width, pose, layers, .. } = self.network.config;
        let kernel = Kernel::new(source, entry).define("T", self.network.dtype).define("WIDTH", width);
        kernel.define("POSE", pose).define("BLOCKS", layers).early(true)
    }

    /// A block for each row, with four channels a thread.
    fn by_rows(&self, entry: &'static CStr, rows: usize) -> Kernel {
        self.kernel(SOURCE, entry).shape([rows, 1, 1], [self.network.config.width / 4, 1, 1])
    }
}

impl Table for Rows<'_> {
    fn ranges(&self) -> &Tensor {
        &self.ranges
    }

    fn settle(&self, Settle { rows, x, gathers, branch, modulation, unprompted, sum, out }: Settle) -> Result<()> {
        let (first_unprompted, block, other) =
            unprompted.as_ref().map_or((rows.len(), 0, &modulation), |(row, block, other)| (*row, *block, other));
        let (values, gate) =
            branch.as_ref().map_or((None, None), |branch| (Some(&branch.values), branch.gate.as_ref()));
        let tables = [gate, Some(&modulation.scale), Some(&modulation.shift), Some(&other.scale), Some(&other.shift)]
            .map(by_level);
        let counts = [
            if gathers { x.shape()[0] } else { 0 },
            values.map_or(1, |values| values.shape()[0]),
            first_unprompted,
            block,
        ];
        let kernel = self.by_rows(if out.dtype() == Dtype::F32 { c"settle_to_f32" } else { c"settle" }, rows.len());
        let kernel = kernel.arg(&self.table.slice(0, rows)).arg(x).arg(values).arg(sum).arg(out);
        // SAFETY: every matrix is as wide as the network, and has the rows that `Settle` says.
        unsafe {
            self.context.launch(kernel.arg(tables.as_flattened()).arg(counts.map(|count| count as u32).as_slice()))
        }
    }

    fn turn(&self, parts: [Heads; 2]) -> Result<()> {
        let kernel = self.by_rows(c"turn", parts.iter().map(|(rows, ..)| rows.len()).sum()).arg(&self.network.angles);
        let words = |(rows, x, gains): Heads| {
            [
                self.table.slice(0, rows.clone()).data().addr(),
                x.data().addr(),
                x.strides()[0] as usize,
                gains.data().addr(),
                rows.len(),
            ]
        };
        let [queries, keys] = parts.map(words);
        // SAFETY: each matrix has a row for each of its rows of the table, and a position is within the window.
        unsafe { self.context.launch(kernel.arg(queries.as_slice()).arg(keys.as_slice())) }
    }

    fn attend_text(&self, rows: Range<usize>, block: usize, queries: &Tensor) -> Result<()> {
        let (tiled, warps) = (self.network.dtype == Dtype::Bf16, (self.network.config.width / HEAD_SIZE).min(8));
        let blocks = if tiled { rows.len().div_ceil(TILE) } else { rows.len() };
        let kernel = self
            .kernel(TEXT_SOURCE, if tiled { c"attend_text" } else { c"attend_text_plainly" })
            .shape([blocks, 1, 1], [32 * warps, 1, 1]);
        // SAFETY: dense queries for these rows, each of which names a text of this network or none.
        unsafe {
            self.context.launch(
                kernel.arg(&self.table.slice(0, rows.clone())).arg(queries).arg(rows.len() as u32).arg(block as u32),
            )
        }
    }

    fn advance(&self, h: &Tensor) -> Result<()> {
        let Network { head_weight, head_bias, config, .. } = self.network;
        let kernel = self
            .kernel(SOURCE, c"advance")
            .shape([config.pose.div_ceil(ADVANCED[0]), ACTIVE / ADVANCED[1], self.shape.streams], [256, 1, 1]);
        let kernel = [self.notes, h, head_weight, head_bias].into_iter().fold(kernel, Kernel::arg);
        // SAFETY: `h` has the active rows of every pass, and the notes are as in `begin`.
        unsafe { self.context.launch(kernel.arg(self.shape.passes as u32)) }
    }
}
