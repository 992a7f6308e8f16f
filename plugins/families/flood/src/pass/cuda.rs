//! The launches of the kernels in `kernels/motion`, and the state of the streams that they read.

use super::{AddNorm, FrameOps, Heads, Shape, StepBatch, StreamStep};
use crate::config::{Config, HEAD_SIZE};
use crate::network::Network;
use crate::text::TILE;
use crate::window::{ACTIVE, MAX_WINDOW};
use rillet_kernels::Address;
use rillet_kernels::motion::{self, ByLevel, Counts, Frame, HeadRows, Modulation, Row, StreamState};
use rillet_sdk::{Context, Dtype, Kernel, Result, Tensor};
use std::ops::Range;

const _: () = assert!(MAX_WINDOW == motion::MAX_WINDOW);
const ROW_WORDS: usize = size_of::<Row>() / size_of::<i32>();
/// The pose channels and the frames that a block of the Euler step computes.
const EULER_TILE: [usize; 2] = [16, 5];

/// The length of one stream's entry in [`stream_states`]: a [`StreamState`], and then the new frame's noise.
pub fn stream_state_words(config: &Config) -> usize {
    size_of::<StreamState>() / size_of::<i32>() + config.pose.next_multiple_of(2)
}

/// The state of each stream as the kernels read it: host i32 `[streams, words]`.
pub fn stream_states(network: &Network, streams: &[StreamStep]) -> Tensor {
    let (length, mut first_row) = (stream_state_words(&network.config), 0);
    let mut words: Vec<i32> = Vec::with_capacity(streams.len() * length);
    for stream @ StreamStep { window, latents, noise, guidance, null, out, .. } in streams {
        let mut frames = [Frame::default(); MAX_WINDOW];
        for (slot, frame) in frames.iter_mut().zip(&window.frames) {
            let text = &frame.prompt.text;
            let (tokens, root) = (text.features.tokens() as u32, network.normalized(frame.root));
            *slot = Frame { tiles: (&text.tiles).into(), tokens, root };
        }
        let state = StreamState {
            steps: window.steps,
            cutoff: window.cutoff,
            latents: latents.into(),
            out: out.into(),
            null_text: Address::from(null.as_ref().map(|null| null.constants.as_ref().unwrap_or(&null.text.tiles))),
            null_tokens: null.as_ref().map_or(0, |null| null.text.features.tokens() as u32),
            reads_prompts: super::reads_prompts(stream.guidance).into(),
            window: window.size as u32,
            first_row,
            rows: stream.rows as u32,
            guidance: *guidance,
            frames,
        };
        let end = words.len() + length;
        words.extend(bytemuck::cast_slice(std::slice::from_ref(&state)));
        words.extend(bytemuck::cast_slice(noise));
        words.resize(end, 0);
        first_row += stream.rows as u32;
    }
    Tensor::from_vec(words, Dtype::I32, &[streams.len(), length])
}

pub struct TokenTable<'a> {
    context: &'a Context,
    network: &'a Network,
    shape: Shape,
    stream_states: &'a Tensor,
    /// i32 `[table rows, ROW_WORDS]`
    table: Tensor,
    ranges: Tensor,
}

/// A table `[levels, width]`, or none.
fn by_level(table: Option<&Tensor>) -> ByLevel {
    ByLevel { data: table.into(), stride: table.map_or(0, |table| table.strides()[0]) }
}

impl<'a> TokenTable<'a> {
    pub fn begin(
        context: &'a Context,
        network: &'a Network,
        pass: &StepBatch,
        stream_states: &'a Tensor,
        inputs: &Tensor,
    ) -> Result<Self> {
        let (shape, count) = (pass.shape, pass.shape.active_rows(pass.shape.passes).end);
        let (table, ranges) = (
            pass.allocate(context, Dtype::I32, &[count, ROW_WORDS])?,
            pass.allocate(context, Dtype::I32, &[count, 2])?,
        );
        let rows = Self { context, network, shape, stream_states, table, ranges };
        // This kernel reads what the previous step wrote without waiting for it, so it must not start early.
        let kernel =
            rows.kernel(motion::motion_prepare()).early(false).shape([MAX_WINDOW, shape.streams, 1], [160, 1, 1]);
        let kernel = [stream_states, &rows.table, &rows.ranges, inputs].into_iter().fold(kernel, Kernel::arg);
        // SAFETY: the stream states were made for streams of this shape, whose memory their samplers hold.
        unsafe { context.launch(kernel.arg(shape.rows as u32).arg(shape.passes as u32)) }.map(|()| rows)
    }

    fn kernel(&self, entry: Kernel) -> Kernel {
        let Config { width, pose, layers, .. } = self.network.config;
        let kernel = entry.define("T", self.network.dtype).define("WIDTH", width);
        kernel.define("POSE", pose).define("BLOCKS", layers).early(true)
    }

    /// A block for each row, with four channels a thread.
    fn by_rows(&self, entry: Kernel, rows: usize) -> Kernel {
        self.kernel(entry).shape([rows, 1, 1], [self.network.config.width / 4, 1, 1])
    }
}

impl FrameOps for TokenTable<'_> {
    fn ranges(&self) -> &Tensor {
        &self.ranges
    }

    fn add_norm(&self, AddNorm { rows, x, gathers, branch, modulation, unprompted, sum, out }: AddNorm) -> Result<()> {
        let (first_unprompted, block, other) =
            unprompted.as_ref().map_or((rows.len(), 0, &modulation), |(row, block, other)| (*row, *block, other));
        let (values, gate) =
            branch.as_ref().map_or((None, None), |branch| (Some(&branch.values), branch.gate.as_ref()));
        let tables = Modulation {
            gate: by_level(gate),
            scale: by_level(Some(&modulation.scale)),
            shift: by_level(Some(&modulation.shift)),
            unprompted_scale: by_level(Some(&other.scale)),
            unprompted_shift: by_level(Some(&other.shift)),
        };
        let counts = Counts {
            x_rows: if gathers { x.shape()[0] as u32 } else { 0 },
            branch_rows: values.map_or(1, |values| values.shape()[0] as u32),
            first_unprompted: first_unprompted as u32,
            block: block as u32,
        };
        let entry = if out.dtype() == Dtype::F32 { motion::motion_add_norm_f32() } else { motion::motion_add_norm() };
        let kernel = self.by_rows(entry, rows.len());
        let kernel = kernel.arg(&self.table.slice(0, rows)).arg(x).arg(values).arg(sum).arg(out);
        // SAFETY: every matrix is as wide as the network, and has the rows that `AddNorm` says.
        unsafe { self.context.launch(kernel.arg(tables).arg(counts)) }
    }

    fn qk_norm_rope(&self, parts: [Heads; 2]) -> Result<()> {
        let kernel = self
            .by_rows(motion::motion_qk_norm_rope(), parts.iter().map(|(rows, ..)| rows.len()).sum())
            .arg(&self.network.angles);
        let [queries, keys] = parts.map(|(rows, x, gains)| HeadRows {
            table: (&self.table.slice(0, rows.clone())).into(),
            x: x.into(),
            stride: x.strides()[0],
            gains: gains.into(),
            rows: rows.len(),
        });
        // SAFETY: each matrix has a row for each of its rows of the table, and a position is within the window.
        unsafe { self.context.launch(kernel.arg(queries).arg(keys)) }
    }

    fn cross_attend(&self, rows: Range<usize>, block: usize, queries: &Tensor) -> Result<()> {
        let (tiled, warps) = (self.network.dtype == Dtype::Bf16, (self.network.config.width / HEAD_SIZE).min(8));
        let blocks = if tiled { rows.len().div_ceil(TILE) } else { rows.len() };
        let kernel = self
            .kernel(if tiled { motion::motion_cross_attention() } else { motion::motion_cross_attention_naive() })
            .shape([blocks, 1, 1], [32 * warps, 1, 1]);
        // SAFETY: dense queries for these rows, each of which names a text of this network or none.
        unsafe {
            self.context.launch(
                kernel.arg(&self.table.slice(0, rows.clone())).arg(queries).arg(rows.len() as u32).arg(block as u32),
            )
        }
    }

    fn euler_step(&self, h: &Tensor) -> Result<()> {
        let Network { head_weight, head_bias, config, .. } = self.network;
        let kernel = self
            .kernel(motion::motion_euler_step())
            .shape([config.pose.div_ceil(EULER_TILE[0]), ACTIVE / EULER_TILE[1], self.shape.streams], [256, 1, 1]);
        let kernel = [self.stream_states, h, head_weight, head_bias].into_iter().fold(kernel, Kernel::arg);
        // SAFETY: `h` has the active rows of every pass, and the stream states are as in `begin`.
        unsafe { self.context.launch(kernel.arg(self.shape.passes as u32)) }
    }
}
