//! Residual sums, norms and rotary positions. Whatever lies between two products runs as one pass over each row.

mod cpu;
mod cuda;

use crate::{GemmInput, Rotation, with_frames};
use rillet_sdk::{Context, Dtype, Result, Tensor};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Statistic {
    #[default]
    None,
    /// Layer norm, with its epsilon.
    Layer(f32),
    /// RMS norm, with its epsilon.
    Rms(f32),
}

/// `rotate(silu(normalize(x) · scale + shift))` over the last axis; each part is optional.
///
/// A scale, shift, bias or gate is f32: `[width]`, or `[groups, width]` for that many equal runs of rows.
#[derive(Clone, Copy, Default)]
pub struct Norm<'a> {
    pub statistic: Statistic,
    pub scale: Option<&'a Tensor>,
    pub shift: Option<&'a Tensor>,
    pub silu: bool,
    pub rotation: Option<&'a Rotation>,
    /// The one scale of an FP8 result that is not an [`GemmInput`].
    pub out_scale: Option<f32>,
}

impl<'a> Norm<'a> {
    pub fn layer(epsilon: f32, scale: &'a Tensor, shift: &'a Tensor) -> Self {
        Self { statistic: Statistic::Layer(epsilon), scale: Some(scale), shift: Some(shift), ..Self::default() }
    }

    pub fn rms(epsilon: f32, scale: &'a Tensor) -> Self {
        Self { statistic: Statistic::Rms(epsilon), scale: Some(scale), ..Self::default() }
    }

    #[must_use]
    pub fn then_silu(self) -> Self {
        Self { silu: true, ..self }
    }

    /// `out` may be `x`.
    pub fn apply(self, context: &Context, x: &Tensor, out: &Tensor) -> Result<()> {
        Residual::new(x.clone()).finish_into(context, self, out)
    }
}

/// `base + bias + gate · branch`, left undone so that the norm that follows can do it in passing.
pub struct Residual {
    base: Tensor,
    bias: Option<Tensor>,
    branch: Option<Tensor>,
    gate: Option<Tensor>,
    /// The first row and the number of rows of the whole that it is a run of.
    within: Option<[usize; 2]>,
}

/// One pass, with every tensor a matrix.
struct Job<'a> {
    x: Tensor,
    branch: Option<Tensor>,
    out: Option<Tensor>,
    /// Where an FP8 `out` gets the scale and the length of each row.
    measures: Option<[Tensor; 2]>,
    write_sum: bool,
    /// The bias, the gate, the scale and the shift, each `[groups, width]`.
    tables: [Option<Tensor>; 4],
    group_rows: usize,
    /// For the tables and the angles, the number of the first row.
    first_row: usize,
    norm: Norm<'a>,
}

impl Residual {
    /// The sum will be written over `base`.
    pub fn new(base: Tensor) -> Self {
        Self { base, bias: None, branch: None, gate: None, within: None }
    }

    /// The rows are those from `first` on of `all`, which the tables and the angles are for.
    #[must_use]
    pub fn within(self, first: usize, all: usize) -> Self {
        Self { within: Some([first, all]), ..self }
    }

    pub fn with_bias(base: Tensor, bias: &Tensor) -> Self {
        Self { bias: Some(bias.clone()), ..Self::new(base) }
    }

    pub fn shape(&self) -> &[usize] {
        self.base.shape()
    }

    pub fn add(&mut self, context: &Context, branch: Tensor, gate: Option<&Tensor>) -> Result<()> {
        if self.branch.is_some() {
            self.value(context)?;
        }
        (self.branch, self.gate) = (Some(branch), gate.cloned());
        Ok(())
    }

    /// Does the sum.
    pub fn value(&mut self, context: &Context) -> Result<Tensor> {
        self.run(context, true, Norm::default(), None, None)?;
        Ok(self.base.clone())
    }

    /// Does the sum, and writes its norm.
    pub fn normalize_into(&mut self, context: &Context, norm: Norm, out: &Tensor) -> Result<()> {
        self.run(context, true, norm, Some(out), None)
    }

    /// Does the sum, and writes its norm. FP8 rows get their scales and their lengths.
    pub fn normalize_to_operand(&mut self, context: &Context, norm: Norm, out: &mut GemmInput) -> Result<()> {
        out.lengths = out.scales.as_ref().map(|scales| context.scratch(Dtype::F32, scales.shape())).transpose()?;
        let measures = out.scales.clone().zip(out.lengths.clone()).map(Into::into);
        self.run(context, true, norm, Some(&out.values), measures)
    }

    /// Does the sum, and writes its norm into runs of the first axis.
    pub fn normalize_into_runs(&mut self, context: &Context, norm: Norm, runs: &[Tensor]) -> Result<()> {
        self.run_in_parts(context, true, norm, runs)
    }

    /// As `finish_into`, into runs of the first axis.
    pub fn finish_into_runs(mut self, context: &Context, norm: Norm, runs: &[Tensor]) -> Result<()> {
        self.run_in_parts(context, false, norm, runs)
    }

    /// Does the sum, and gives its norm as activations.
    pub fn normalize(&mut self, context: &Context, norm: Norm) -> Result<Tensor> {
        let out = context.activations(self.shape())?;
        self.normalize_into(context, norm, &out).map(|()| out)
    }

    /// Writes the norm of a sum that nothing else needs.
    pub fn finish_into(mut self, context: &Context, norm: Norm, out: &Tensor) -> Result<()> {
        self.run(context, false, norm, Some(out), None)
    }

    fn run_in_parts(&mut self, context: &Context, keep_sum: bool, norm: Norm, runs: &[Tensor]) -> Result<()> {
        let (bias, branch) = (self.bias.take(), self.branch.take());
        let tables = [bias.as_ref(), self.gate.as_ref(), norm.scale, norm.shift];
        assert!(
            tables.iter().flatten().all(|table| table.rank() == 1) && norm.rotation.is_none(),
            "runs share their tables"
        );
        let gate = self.gate.take();
        with_frames(runs).try_for_each(|(frames, out)| {
            let (base, branch) = (self.base.slice(0, frames.clone()), branch.as_ref().map(|all| all.slice(0, frames)));
            Self { base, bias: bias.clone(), branch, gate: gate.clone(), within: None }.run(
                context,
                keep_sum,
                norm,
                Some(out),
                None,
            )
        })
    }

    fn run(
        &mut self,
        context: &Context,
        keep_sum: bool,
        norm: Norm,
        out: Option<&Tensor>,
        measures: Option<[Tensor; 2]>,
    ) -> Result<()> {
        let (bias, branch, gate) = (self.bias.take(), self.branch.take(), self.gate.take());
        let write_sum = keep_sum && (bias.is_some() || branch.is_some());
        if self.base.elements() == 0 || (!write_sum && out.is_none()) {
            return Ok(());
        }
        let x = self.base.as_rows();
        let [rows, width] = x.dims();
        let tables = [bias.as_ref(), gate.as_ref(), norm.scale, norm.shift].map(|table| table.map(Tensor::as_rows));
        let groups = tables.iter().flatten().map(|table| table.shape()[0]).max().unwrap_or(1);
        let [first_row, all_rows] = self.within.unwrap_or([0, rows]);
        assert!(
            all_rows.is_multiple_of(groups) && first_row + rows <= all_rows,
            "{all_rows} rows do not make {groups} groups"
        );
        let job = Job {
            x,
            branch: branch.as_ref().map(Tensor::as_rows),
            out: out.map(Tensor::as_rows),
            measures,
            write_sum,
            tables: tables.map(|table| table.map(|table| table.broadcast(&[groups, width]))),
            group_rows: all_rows / groups,
            first_row,
            norm,
        };
        job.check(context);
        if context.is_cuda() { cuda::run(context, &job) } else { cpu::run(context, &job) }
    }
}

impl Job<'_> {
    fn matrices(&self) -> impl Iterator<Item = &Tensor> {
        [&self.x].into_iter().chain(&self.branch).chain(&self.out)
    }

    fn floats(&self) -> impl Iterator<Item = &Tensor> {
        let angles = self.norm.rotation.into_iter().flat_map(|rotation| [&rotation.frames, &rotation.places]);
        self.tables.iter().flatten().chain(angles)
    }

    /// What both devices rely on to stay within the tensors.
    fn check(&self, context: &Context) {
        let [rows, width] = self.x.dims();
        let usable = |tensor: &Tensor| tensor.is_dense_from(1) && tensor.on_host() != context.is_cuda();

        assert!(
            self.matrices().all(|matrix| usable(matrix) && matrix.shape() == [rows, width]),
            "unlike rows beside {:?}",
            self.x
        );
        assert!(
            self.floats().all(|table| usable(table) && table.dtype() == Dtype::F32),
            "tables must be f32 on the device"
        );
        let narrow = self.out.as_ref().is_some_and(|out| out.dtype() == Dtype::Fp8);
        assert!(
            narrow == (self.measures.is_some() || self.norm.out_scale.is_some()),
            "FP8, and nothing else, has scales"
        );
        let per_row = |vector: &Tensor| vector.shape() == [rows] && vector.dtype() == Dtype::F32 && vector.is_dense();
        assert!(self.measures.iter().flatten().all(per_row), "scales do not suit {:?}", self.x);
        if let Some(Rotation { frames, places, .. }) = self.norm.rotation {
            let ([frame_count, head_size], [place_count, same]) = (frames.dims(), places.dims());
            let fits = head_size == same && head_size.is_multiple_of(2) && width.is_multiple_of(head_size);
            assert!(
                fits && frame_count * place_count >= self.first_row + rows && frames.is_dense() && places.is_dense(),
                "angles do not suit {:?}",
                self.x
            );
        }
    }
}
