//! Residual adds, norms, modulation and RoPE. Everything between two GEMMs runs as one fused pass over each row.

mod cpu;
mod cuda;

use super::check::Op;
use crate::{GemmInput, Rope, hadamard_size, with_frames};
use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};

/// How each row is normalised.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum NormKind {
    #[default]
    None,
    /// LayerNorm, with its epsilon.
    Layer(f32),
    /// RMSNorm, with its epsilon.
    Rms(f32),
}

/// `rope(silu(normalize(x) · scale + shift))` over the last axis. Each part is optional, and the default copies `x`.
///
/// A scale, shift, bias or gate is f32 `[width]`, or `[groups, width]` to give each of that many equal runs of rows its
/// own, as when each frame has its own timestep.
#[derive(Clone, Copy, Default)]
pub struct Norm<'a> {
    pub kind: NormKind,
    pub scale: Option<&'a Tensor>,
    pub shift: Option<&'a Tensor>,
    pub silu: bool,
    pub rope: Option<&'a Rope>,
    /// For an FP8 result with one scale for all rows. A [`GemmInput`] gets a scale for each row instead.
    pub out_scale: Option<f32>,
    /// Ends with the Hadamard rotation. [`Residual::normalize_to_gemm_input`] sets this as its output needs.
    pub hadamard: bool,
}

impl<'a> Norm<'a> {
    /// LayerNorm. AdaLN is this with a modulation's `1 + scale` and `shift`.
    pub fn layer(epsilon: f32, scale: &'a Tensor, shift: &'a Tensor) -> Self {
        Self { kind: NormKind::Layer(epsilon), scale: Some(scale), shift: Some(shift), ..Self::default() }
    }

    /// RMSNorm.
    pub fn rms(epsilon: f32, scale: &'a Tensor) -> Self {
        Self { kind: NormKind::Rms(epsilon), scale: Some(scale), ..Self::default() }
    }

    #[must_use]
    pub fn then_silu(self) -> Self {
        Self { silu: true, ..self }
    }

    /// Writes the norm of `x` to `out`, which may be `x`.
    pub fn apply(self, context: &Context, x: &Tensor, out: &Tensor) -> Result<()> {
        Residual::new(x.clone()).finish_into(context, self, out)
    }
}

/// A residual stream: `base + bias + gate · branch`. The add is deferred, so that it fuses with the norm that follows.
///
/// ```
/// # use rillet_nn::{Linear, Norm, Residual};
/// # use rillet_sdk::{Context, Result, Tensor};
/// fn block(context: &Context, x: &mut Residual, weight: &Tensor, linear: &Linear) -> Result<()> {
///     let h = x.normalize(context, Norm::rms(1e-6, weight))?;
///     x.add(context, linear.apply(context, &h)?, None)
/// }
/// ```
pub struct Residual {
    base: Tensor,
    bias: Option<Tensor>,
    branch: Option<Tensor>,
    gate: Option<Tensor>,
    /// For a shard of tokens: the index of its first row, and the rows of all shards.
    within: Option<[usize; 2]>,
}

const OP: Op = Op("the norm");
const TABLE_NAMES: [&str; 4] = ["bias", "gate", "scale", "shift"];

/// One fused pass, with every tensor viewed as a matrix.
struct AddNorm<'a> {
    x: Tensor,
    branch: Option<Tensor>,
    out: Option<Tensor>,
    /// Where a quantised `out` gets the scale and the L2 norm of each row.
    row_stats: Option<[Tensor; 2]>,
    write_sum: bool,
    /// The bias, the gate, the scale and the shift, each `[groups, width]`.
    tables: [Option<Tensor>; 4],
    group_rows: usize,
    /// The index of the first row among all shards' rows, by which tables and angles are looked up.
    first_row: usize,
    norm: Norm<'a>,
}

impl Residual {
    /// Starts from `base`, which every add then overwrites.
    pub fn new(base: Tensor) -> Self {
        Self { base, bias: None, branch: None, gate: None, within: None }
    }

    /// Marks these rows as one rank's token shard: rows `first..` of `all`. Modulation and RoPE use global indices.
    #[must_use]
    pub fn within(self, first: usize, all: usize) -> Self {
        Self { within: Some([first, all]), ..self }
    }

    /// Starts from `base + bias`, as after a convolution whose bias is left to the next norm.
    pub fn with_bias(base: Tensor, bias: &Tensor) -> Self {
        Self { bias: Some(bias.clone()), ..Self::new(base) }
    }

    pub fn shape(&self) -> &[usize] {
        self.base.shape()
    }

    /// Adds `gate · branch`. The work is deferred to the next norm, so `branch` must keep its values until then.
    pub fn add(&mut self, context: &Context, branch: Tensor, gate: Option<&Tensor>) -> Result<()> {
        if self.branch.is_some() {
            self.value(context)?;
        }
        (self.branch, self.gate) = (Some(branch), gate.cloned());
        Ok(())
    }

    /// Does the pending add, and returns the sum.
    pub fn value(&mut self, context: &Context) -> Result<Tensor> {
        self.run(context, true, Norm::default(), None, None)?;
        Ok(self.base.clone())
    }

    /// Does the pending add, and writes the norm of the sum to `out`.
    pub fn normalize_into(&mut self, context: &Context, norm: Norm, out: &Tensor) -> Result<()> {
        self.run(context, true, norm, Some(out), None)
    }

    /// Does the pending add, and writes the norm of the sum to a GEMM's input. Quantised rows get their scales and
    /// their L2 norms.
    pub fn normalize_to_gemm_input(&mut self, context: &Context, norm: Norm, out: &mut GemmInput) -> Result<()> {
        out.l2_norms = out.scales.as_ref().map(|scales| context.scratch(Dtype::F32, scales.shape())).transpose()?;
        let row_stats = out.scales.clone().zip(out.l2_norms.clone()).map(Into::into);
        self.run(context, true, Norm { hadamard: out.rotated, ..norm }, Some(&out.values), row_stats)
    }

    /// As [`Self::normalize_into`], with the output cut along its first axis into several tensors.
    pub fn normalize_into_runs(&mut self, context: &Context, norm: Norm, runs: &[Tensor]) -> Result<()> {
        self.run_into_runs(context, true, norm, &runs.iter().map(GemmInput::from).collect::<Vec<_>>())
    }

    /// As [`Self::normalize_into_runs`], for runs that may be quantised. Those must have room for their L2 norms.
    pub(crate) fn normalize_into_inputs(&mut self, context: &Context, norm: Norm, runs: &[GemmInput]) -> Result<()> {
        self.run_into_runs(context, true, norm, runs)
    }

    /// As [`Self::finish_into`], with the output cut along its first axis into several tensors.
    pub fn finish_into_runs(mut self, context: &Context, norm: Norm, runs: &[Tensor]) -> Result<()> {
        self.run_into_runs(context, false, norm, &runs.iter().map(GemmInput::from).collect::<Vec<_>>())
    }

    /// Does the pending add, and returns the norm of the sum in scratch memory.
    pub fn normalize(&mut self, context: &Context, norm: Norm) -> Result<Tensor> {
        let out = context.activations(self.shape())?;
        self.normalize_into(context, norm, &out).map(|()| out)
    }

    /// As [`Self::normalize_into`], without storing the sum.
    pub fn finish_into(mut self, context: &Context, norm: Norm, out: &Tensor) -> Result<()> {
        self.run(context, false, norm, Some(out), None)
    }

    fn run_into_runs(&mut self, context: &Context, keep_sum: bool, norm: Norm, outputs: &[GemmInput]) -> Result<()> {
        let runs: Vec<Tensor> = outputs.iter().map(|output| output.values.clone()).collect();
        let (bias, branch) = (self.bias.take(), self.branch.take());
        let tables = [bias.as_ref(), self.gate.as_ref(), norm.scale, norm.shift];
        let is_uniform = tables.iter().flatten().all(|table| table.rank() == 1) && norm.rope.is_none();
        ensure!(is_uniform, InvalidArgument, "a norm into several tensors takes no RoPE, and only vectors as tables");
        let frames = runs.iter().map(|run| run.shape().first().copied()).sum::<Option<usize>>();
        let covered = frames.is_some() && frames == self.shape().first().copied();
        OP.arg("x", &self.base).must(covered, format_args!("be as long as its outputs, {runs:?}"))?;
        branch.iter().try_for_each(|branch| OP.arg("branch", branch).shape(self.shape()).map(drop))?;
        let gate = self.gate.take();
        with_frames(&runs).zip(outputs).try_for_each(|((frames, out), output)| {
            let (base, branch) = (self.base.slice(0, frames.clone()), branch.as_ref().map(|all| all.slice(0, frames)));
            let row_stats = output.scales.clone().zip(output.l2_norms.clone()).map(Into::into);
            let mut part = Self { base, bias: bias.clone(), branch, gate: gate.clone(), within: None };
            part.run(
                context,
                keep_sum,
                Norm { hadamard: norm.hadamard || output.rotated, ..norm },
                Some(out),
                row_stats,
            )
        })
    }

    fn run(
        &mut self,
        context: &Context,
        keep_sum: bool,
        norm: Norm,
        out: Option<&Tensor>,
        row_stats: Option<[Tensor; 2]>,
    ) -> Result<()> {
        let (bias, branch, gate) = (self.bias.take(), self.branch.take(), self.gate.take());
        let write_sum = keep_sum && (bias.is_some() || branch.is_some());
        if self.base.elements() == 0 || (!write_sum && out.is_none()) {
            return Ok(());
        }
        let x = OP.arg("x", &self.base).floats()?.rows()?;
        let [rows, width] = x.dims();
        let as_rows = |name, tensor: Option<&Tensor>| tensor.map(|tensor| OP.arg(name, tensor).rows()).transpose();
        let tables = [
            as_rows("bias", bias.as_ref())?,
            as_rows("gate", gate.as_ref())?,
            as_rows("scale", norm.scale)?,
            as_rows("shift", norm.shift)?,
        ];
        let groups = tables.iter().flatten().map(|table| table.shape()[0]).max().unwrap_or(1);
        for (name, table) in TABLE_NAMES.into_iter().zip(&tables) {
            let Some(table) = table else { continue };
            let fits = [[1, width], [groups, width]].contains(&table.dims());
            OP.arg(name, table).dtype(Dtype::F32)?.must(fits, format_args!("be [{width}] or [{groups}, {width}]"))?;
        }
        let [first_row, all_rows] = self.within.unwrap_or([0, rows]);
        let is_shard = all_rows < 1 << 31 && first_row.saturating_add(rows) <= all_rows;
        ensure!(is_shard, InvalidArgument, "{rows} rows from row {first_row} on are not within {all_rows} rows");
        ensure!(all_rows.is_multiple_of(groups), InvalidArgument, "{all_rows} rows do not make {groups} equal groups");
        let pass = AddNorm {
            x,
            branch: as_rows("branch", branch.as_ref())?,
            out: as_rows("out", out)?,
            row_stats,
            write_sum,
            tables: tables.map(|table| table.map(|table| table.broadcast(&[groups, width]))),
            group_rows: all_rows / groups,
            first_row,
            norm,
        };
        pass.check()?;
        let run = if context.is_cuda() { cuda::run } else { cpu::run };
        context.access().reads(pass.matrices().chain(pass.floats())).writes(pass.outputs()).run(|| run(context, &pass))
    }
}

impl AddNorm<'_> {
    fn matrices(&self) -> impl Iterator<Item = &Tensor> {
        [&self.x].into_iter().chain(&self.branch).chain(&self.out)
    }

    /// The tables and the angles.
    fn floats(&self) -> impl Iterator<Item = &Tensor> {
        let angles = self.norm.rope.into_iter().flat_map(|rope| [&rope.frame_angles, &rope.spatial_angles]);
        self.tables.iter().flatten().chain(angles)
    }

    fn outputs(&self) -> impl Iterator<Item = &Tensor> {
        self.write_sum.then_some(&self.x).into_iter().chain(&self.out).chain(self.row_stats.iter().flatten())
    }

    /// What both devices rely on to stay within the tensors, beyond what making the job has checked.
    fn check(&self) -> Result<()> {
        let [rows, width] = self.x.dims();
        if let Some(branch) = &self.branch {
            OP.arg("branch", branch).floats()?.shape(&[rows, width])?;
        }
        if let Some(out) = &self.out {
            let has_scales = self.row_stats.is_some() || self.norm.out_scale.is_some();
            let out = OP.arg("out", out).shape(&[rows, width])?;
            let quantized = if self.row_stats.is_some() && self.norm.hadamard { Dtype::I8 } else { Dtype::Fp8 };
            if has_scales { out.dtype(quantized) } else { out.floats() }?;
            let is_rotatable = !self.norm.hadamard || hadamard_size(width).is_some();
            out.must(is_rotatable, format_args!("have a width that is a multiple of 64, to be rotated"))?;
        }
        for vector in self.row_stats.iter().flatten() {
            OP.arg("scales", vector).exactly(Dtype::F32, &[rows])?;
        }
        if let Some(Rope { frame_angles, spatial_angles, frame_channels, kept_channels }) = self.norm.rope {
            let (frame_angles, spatial_angles) =
                (OP.arg("frame_angles", frame_angles), OP.arg("spatial_angles", spatial_angles));
            let ([frame_count, head_size], [frame_tokens, _]) = (frame_angles.dims()?, spatial_angles.dims()?);
            let has_heads = head_size.is_multiple_of(2) && width.is_multiple_of(head_size);
            frame_angles
                .dtype(Dtype::F32)?
                .dense()?
                .must(has_heads, format_args!("have an even width that divides {width}"))?;
            spatial_angles.exactly(Dtype::F32, &[frame_tokens, head_size])?;
            let tokens = self.first_row + rows;
            frame_angles
                .must(frame_count * frame_tokens >= tokens, format_args!("have the frames of {tokens} tokens"))?;
            let in_head = *frame_channels <= head_size && frame_channels.is_multiple_of(2) && *kept_channels < 1 << 31;
            ensure!(in_head, InvalidArgument, "RoPE cannot rotate {frame_channels} of {head_size} channels by frame");
        }
        for out in self.outputs() {
            self.matrices().try_for_each(|matrix| OP.arg("x", matrix).same_or_apart_from(out).map(drop))?;
            self.floats().try_for_each(|table| OP.arg("tables", table).apart_from(out).map(drop))?;
        }
        Ok(())
    }
}
