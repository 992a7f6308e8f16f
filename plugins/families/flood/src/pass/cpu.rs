//! The CPU versions of the kernels in `kernels/motion`.

use super::{AddNorm, FrameOps, Heads, StepBatch, StreamStep};
use crate::config::{HEAD_SIZE, ROOT};
use crate::network::{EPSILON, LEVELS, Network};
use crate::text::{TILE, TextKv};
use crate::window::ACTIVE;
use rillet_nn::indices;
use rillet_sdk::math::exp;
use rillet_sdk::{Access, Context, Dtype, HOST, Matmul, Result, Tensor};
use std::ops::Range;

const TASK_ELEMENTS: usize = 1 << 15;

/// One token of the token table.
#[derive(Clone, Copy)]
struct Row<'a> {
    /// None before the visible frames.
    text: Option<&'a TextKv>,
    constants: Option<&'a Tensor>,
    level: usize,
    position: usize,
    /// The token's index among those of all passes.
    source: usize,
    sees: [usize; 2],
}

pub struct TokenTable<'a> {
    context: &'a Context,
    network: &'a Network,
    pass: &'a StepBatch<'a>,
    table: Vec<Row<'a>>,
    ranges: Tensor,
}

/// A stream's run in one pass, from row `first` on.
fn run_of(stream: &StreamStep, pass: usize, first: usize) -> impl Iterator<Item = Row<'_>> {
    let (rows, visible) = (stream.rows, stream.window.visible());
    let null = stream.null.as_deref().filter(|_| pass > 0 || !super::reads_prompts(stream.guidance));
    (0..rows).map(move |position| {
        let (age, source, oldest) = (rows - 1 - position, first + position, first + rows - visible);
        let end = if age >= visible {
            oldest
        } else if age < ACTIVE {
            first + rows
        } else {
            source + 1
        };
        Row {
            text: (age < visible)
                .then(|| null.map_or(&stream.window.frames[age].prompt.text, |null| &null.text).as_ref()),
            constants: null.and_then(|null| null.constants.as_ref()),
            level: age.min(ACTIVE),
            position,
            source,
            sees: [oldest, end],
        }
    })
}

/// The row of `latents` that holds the frame of this age.
fn slot(stream: &StreamStep, age: usize) -> usize {
    (stream.window.steps - 1 - age) % stream.window.size
}

fn read_row(matrix: &Tensor, row: usize) -> Vec<f32> {
    let mut values = vec![0.0; matrix.shape()[1]];
    matrix.read(&[row], &mut values);
    values
}

/// A table by level, as plain values.
fn by_level(table: &Tensor) -> Vec<Vec<f32>> {
    (0..LEVELS).map(|level| read_row(table, level)).collect()
}

/// A dot product with independent partial sums, so that the compiler may use vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        (0..16).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    lanes.iter().sum()
}

fn inverse_rms(x: &[f32]) -> f32 {
    (dot(x, x) / x.len() as f32 + EPSILON).sqrt().recip()
}

impl<'a> TokenTable<'a> {
    pub fn begin(context: &'a Context, network: &'a Network, pass: &'a StepBatch, inputs: &Tensor) -> Result<Self> {
        let mut table = Vec::new();
        for (index, stream) in
            (0..pass.shape.passes).flat_map(|index| pass.streams.iter().map(move |stream| (index, stream)))
        {
            table.extend(run_of(stream, index, table.len()));
        }
        table.extend(table.iter().filter(|row| row.level < ACTIVE).copied().collect::<Vec<_>>());

        context.zero(inputs)?;
        let mut end = 0;
        for stream in pass.streams {
            end += stream.rows;
            Access::on(HOST).writes([&stream.latents, inputs]).run(|| {
                for (age, frame) in stream.window.frames.iter().enumerate().take(stream.window.visible()) {
                    // SAFETY: the access writes both tensors, and has no other thread.
                    unsafe {
                        if age == 0 {
                            stream.latents.write(&[slot(stream, 0)], &stream.noise);
                        }
                        inputs.write(&[end - 1 - age], &network.normalized(frame.root));
                        inputs.write(&[end - 1 - age, ROOT], &read_row(&stream.latents, slot(stream, age)));
                    }
                }
                Ok(())
            })?;
        }
        let ranges = indices(table.iter().flat_map(|row| row.sees.map(|row| row as i32)), &[table.len(), 2]);
        Ok(Self { context, network, pass, table, ranges })
    }

    /// Calls `body` with each of `rows` and its index among them, on the runtime's threads, which all hold `access`.
    fn each_row(&self, access: Access, rows: Range<usize>, body: impl Fn(usize, &Row) + Sync) -> Result<()> {
        let (rows, least) = (&self.table[rows], TASK_ELEMENTS / self.network.config.width);
        access.run(|| {
            self.context.parallel_runs(rows.len(), least, |run| run.for_each(|index| body(index, &rows[index])))
        })
    }
}

/// One row's attention over every head. `tiles` are those of one block.
fn attend(queries: &mut [f32], tiles: &[[Vec<f32>; 2]], tokens: usize) {
    let (width, scale) = (queries.len(), inverse_rms(queries) / (HEAD_SIZE as f32).sqrt());
    let mut weights = vec![0.0; TILE * tiles.len()];
    for (head, query) in queries.chunks_exact_mut(HEAD_SIZE).enumerate() {
        let keys = tiles.iter().flat_map(|[keys, _]| keys.chunks_exact(width));
        weights[..tokens]
            .iter_mut()
            .zip(keys)
            .for_each(|(score, key)| *score = scale * dot(query, &key[head * HEAD_SIZE..]));
        let max_score = weights[..tokens].iter().copied().fold(f32::MIN, f32::max);
        weights[..tokens].iter_mut().for_each(|weight| *weight = exp(*weight - max_score));
        let denominator: f32 = weights.iter().sum();
        for (channel, out) in (head * HEAD_SIZE..).zip(query) {
            let terms = tiles
                .iter()
                .zip(weights.chunks_exact(TILE))
                .map(|([_, values], weights)| dot(weights, &values[channel * TILE..]));
            *out = terms.sum::<f32>() / denominator;
        }
    }
}

impl FrameOps for TokenTable<'_> {
    fn ranges(&self) -> &Tensor {
        &self.ranges
    }

    fn add_norm(&self, AddNorm { rows, x, gathers, branch, modulation, unprompted, sum, out }: AddNorm) -> Result<()> {
        let gates = branch.as_ref().and_then(|branch| branch.gate.as_ref()).map(by_level);
        let (first_unprompted, block, other) =
            unprompted.as_ref().map_or((usize::MAX, 0, &modulation), |(row, block, other)| (*row, *block, other));
        let modulations = [&modulation, other].map(|modulation| [&modulation.scale, &modulation.shift].map(by_level));
        let access =
            Access::on(HOST).reads([x]).reads(branch.as_ref().map(|branch| &branch.values)).writes(sum).writes([out]);
        self.each_row(access, rows, |index, row| {
            let mut values = read_row(x, if gathers { row.source % x.shape()[0] } else { index });
            let mut added = branch.as_ref().map(|branch| read_row(&branch.values, index % branch.values.shape()[0]));
            if let Some((added, gates)) = added.as_mut().zip(gates.as_ref()) {
                added.iter_mut().zip(&gates[row.level]).for_each(|(added, gate)| *added *= gate);
            }
            let constant =
                row.constants.filter(|_| index >= first_unprompted).map(|constants| read_row(constants, block));
            for term in added.iter().chain(&constant) {
                values.iter_mut().zip(term).for_each(|(value, term)| *value += term);
            }
            // SAFETY: the access writes this tensor, and each row belongs to one thread.
            sum.iter().for_each(|sum| unsafe { sum.write(&[index], &values) });

            let mean = dot(&values, &vec![1.0; values.len()]) / values.len() as f32;
            values.iter_mut().for_each(|value| *value -= mean);
            let ([scale, shift], inverse) =
                (&modulations[usize::from(index >= first_unprompted)], inverse_rms(&values));
            for ((value, scale), shift) in values.iter_mut().zip(&scale[row.level]).zip(&shift[row.level]) {
                *value = *value * inverse * scale + shift;
            }
            // SAFETY: as above.
            unsafe { out.write(&[index], &values) };
        })
    }

    fn qk_norm_rope(&self, parts: [Heads; 2]) -> Result<()> {
        parts.into_iter().try_for_each(|(rows, x, gains)| {
            let (gains, angles) = (gains.to_vec::<f32>(), &self.network.angles);
            self.each_row(Access::on(HOST).reads([angles]).writes([x]), rows, |index, row| {
                let (mut values, angles) = (read_row(x, index), read_row(angles, row.position));
                let inverse = inverse_rms(&values);
                values.iter_mut().zip(&gains).for_each(|(value, gain)| *value *= inverse * gain);
                for head in values.chunks_exact_mut(HEAD_SIZE) {
                    for ([a, b], [cosine, sine]) in head.as_chunks_mut().0.iter_mut().zip(angles.as_chunks().0) {
                        (*a, *b) = (*a * cosine - *b * sine, *a * sine + *b * cosine);
                    }
                }
                // SAFETY: the access writes this tensor, and each row belongs to one thread.
                unsafe { x.write(&[index], &values) };
            })
        })
    }

    fn cross_attend(&self, rows: Range<usize>, block: usize, queries: &Tensor) -> Result<()> {
        let (address, mut first) = (|row: &Row| row.text.map(std::ptr::from_ref), 0);
        for run in self.table[rows.clone()].chunk_by(|row, next| address(row) == address(next)) {
            let (start, queries) = (rows.start + first, queries.slice(0, first..first + run.len()));
            first += run.len();
            let Some(TextKv { features, tiles }) = run[0].text else { continue };
            let read = |tile: usize| [0, 1].map(|part| read_row(&tiles.at(0, tile).at(0, block), part));
            let tiles: Vec<_> = (0..features.tokens().div_ceil(TILE)).map(read).collect();
            self.each_row(Access::on(HOST).writes([&queries]), start..start + run.len(), |index, _| {
                let mut values = read_row(&queries, index);
                attend(&mut values, &tiles, features.tokens());
                // SAFETY: the access writes this tensor, and each row belongs to one thread.
                unsafe { queries.write(&[index], &values) };
            })?;
        }
        Ok(())
    }

    fn euler_step(&self, h: &Tensor) -> Result<()> {
        let (Network { head_weight, head_bias, config, .. }, shape) = (self.network, self.pass.shape);
        let velocities = self.context.scratch(Dtype::F32, &[h.shape()[0], config.pose])?;
        self.context.matmul(Matmul { bias: Some(head_bias), ..Matmul::new(h, head_weight, &velocities) })?;
        for (stream_index, stream) in self.pass.streams.iter().enumerate() {
            let scales = if shape.passes == 1 { &[1.0][..] } else { &[stream.guidance, 1.0 - stream.guidance] };
            Access::on(HOST).reads([&velocities]).writes([&stream.latents]).writes(&stream.out).run(|| {
                for age in 0..stream.window.visible().min(ACTIVE) {
                    let mut latent = read_row(&stream.latents, slot(stream, age));
                    for (pass, scale) in scales.iter().enumerate() {
                        let velocity =
                            read_row(&velocities, (pass * shape.streams + stream_index + 1) * ACTIVE - 1 - age);
                        latent
                            .iter_mut()
                            .zip(velocity)
                            .for_each(|(z, velocity)| *z += scale * velocity / ACTIVE as f32);
                    }
                    // SAFETY: the access writes both tensors, and has no other thread.
                    unsafe {
                        stream.latents.write(&[slot(stream, age)], &latent);
                        stream.out.iter().filter(|_| age == ACTIVE - 1).for_each(|out| out.write(&[0], &latent));
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
