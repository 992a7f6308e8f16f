//! A mixture of SwiGLU experts: each token gets the weighted sum of those with the largest logits.

mod cpu;
mod cuda;

use crate::layers::linear::weight_part;
use crate::load::weight_cache::interleave;
use crate::parallel::own_channels;
use crate::{Bits, FEW_ROWS, GATED_RUN, GemmInput, Loader, Quantized, ops::int4};
use rillet_sdk::{Context, Dtype, Result, Span, Tensor, abi, ensure, runs_of, share};
use std::ops::Range;

/// Bounds the scratch memory, which is several times the tokens' own.
const MOST_TOKENS: usize = 12_288;

#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    pub experts: usize,
    pub chosen: usize,
    pub width: usize,
    pub hidden: usize,
    pub bits: Bits,
    /// The experts whose weights are here. What the others would add is left out.
    pub held: Span,
}

#[derive(Clone)]
pub struct Experts {
    mixture: Mixture,
    /// Each with an axis of experts in front. The first has its gates and values in runs.
    matrices: [Quantized; 2],
}

/// What the experts are given.
pub struct Routed {
    /// Dense activations `[tokens, width]`.
    pub rows: Tensor,
    /// The same in FP8. With it, quantised experts may round their activations.
    pub rounded: Option<GemmInput>,
    /// Dense f32 `[tokens, experts]`.
    pub logits: Tensor,
}

impl Mixture {
    pub fn check(self) -> Result<()> {
        let Self { experts, chosen, width, hidden, .. } = self;
        ensure!(
            (1..=experts.min(32)).contains(&chosen) && experts <= 1024,
            Unsupported,
            "a token cannot have {chosen} of {experts} experts; the most is 32 of 1024"
        );
        let unit = self.unit();
        ensure!(
            width.is_multiple_of(unit) && hidden.is_multiple_of(unit),
            Unsupported,
            "experts of {width} by {hidden} must be multiples of {unit} in this form"
        );
        Ok(())
    }

    /// What the sides of its matrices must be multiples of.
    pub fn unit(self) -> usize {
        if self.bits == Bits::Four { int4::GROUP } else { 2 * GATED_RUN }
    }

    /// This rank's part, and its hidden channels: whole experts with `split_experts`, and else a run of each.
    pub fn own(self, context: &Context) -> (Self, Range<usize>) {
        let layout = context.layout();
        if layout.split_experts != 0 {
            let held = share(self.experts, layout.all.count, layout.all.index);
            return (Self { held: Span { start: held.start, count: held.len() }, ..self }, 0..self.hidden);
        }
        // The fast kernels need whole groups.
        let grouped = self.hidden.is_multiple_of(int4::GROUP) && self.hidden >= int4::GROUP * layout.tensor.count;
        let channels = own_channels(context, self.hidden, if grouped { int4::GROUP } else { self.unit() });
        (Self { hidden: channels.len(), ..self }, channels)
    }

    /// Of one expert's two matrices. The first has its values and then its gates.
    pub fn shapes(self) -> [[usize; 2]; 2] {
        [[2 * self.hidden, self.width], [self.width, self.hidden]]
    }

    fn holds(self, expert: usize) -> bool {
        expert.wrapping_sub(self.held.start) < self.held.count
    }

    pub fn bytes(self, whole: Dtype) -> usize {
        self.held.count * self.shapes().iter().map(|shape| self.bits.bytes(*shape, whole)).sum::<usize>()
    }

    /// About the most scratch that this many tokens need.
    pub fn scratch_bytes(self, tokens: usize, dtype: Dtype) -> usize {
        tokens.min(MOST_TOKENS) * self.chosen * 2 * (self.width + self.hidden) * dtype.size()
    }
}

impl Quantized {
    fn map(&self, each: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let [tops, scales] = [&self.tops, &self.scales].map(|part| part.as_ref().map(&each).transpose());
        Ok(Self { values: each(&self.values)?, tops: tops?, scales: scales? })
    }

    /// Each tensor, with the axis of one matrix's rows.
    fn parts(&self) -> impl Iterator<Item = (&Tensor, usize)> {
        let grouped = [&self.values].into_iter().chain(&self.tops).map(|part| (part, usize::from(self.tops.is_some())));
        grouped.chain(self.scales.iter().map(|scales| (scales, 0)))
    }
}

/// Only one expert's matrix is in memory beside the result.
fn stack(
    context: &Context,
    count: usize,
    gated: bool,
    matrix: impl Fn(usize) -> Result<Quantized>,
) -> Result<Quantized> {
    let mut next = matrix(0)?;
    let mut all = next.map(|part| context.owned(part.dtype(), &[&[count], part.shape()].concat()))?;
    for expert in 0..count {
        if expert > 0 {
            context.check_cancelled()?;
            next = matrix(expert)?;
        }
        // The CPU keeps weights as they are stored, and an adapter widens those that it changes.
        if ![next.values.dtype(), Dtype::F32].contains(&all.values.dtype()) {
            all.values = context.keep(&all.values, Dtype::F32)?;
        }
        for ((from, axis), (to, _)) in next.parts().zip(all.parts()) {
            if gated {
                interleave(context, from, &to.at(0, expert), axis)
            } else {
                context.copy(from, &to.at(0, expert))
            }?;
        }
    }
    Ok(all)
}

impl Experts {
    /// Each expert is the module of its number, and has weights of these two names.
    pub fn load(loader: &Loader, whole: Mixture, names: [&str; 2]) -> Result<Self> {
        let (mixture, channels) = whole.own(loader.context);
        let parts = [weight_part(0, 2 * whole.hidden, 2, &channels), weight_part(1, whole.hidden, 1, &channels)];
        let matrix = |expert: usize, which: usize| {
            loader.at(expert).quantized(names[which], whole.shapes()[which], parts[which], whole.bits)
        };
        if !loader.is_survey() {
            let all: Vec<_> =
                (0..whole.experts).flat_map(|expert| names.map(|name| format!("{expert}.{name}"))).collect();
            return loader.shelved(&all, |_| Self::new(loader.context, mixture, matrix));
        }
        whole.check()?;
        let mut first = Vec::new();
        for (expert, which) in (0..whole.experts).flat_map(|expert| [(expert, 0), (expert, 1)]) {
            // Those of other ranks are checked too, and take no room.
            let parts = if mixture.holds(expert) { 1 } else { usize::MAX };
            first.extend(Some(loader.discounted(parts, || matrix(expert, which))?).filter(|_| expert == 0));
        }
        Ok(Self { mixture, matrices: [first.remove(0), first.remove(0)] })
    }

    /// Without their scales.
    pub fn matrices(&mut self) -> [&mut Tensor; 2] {
        self.matrices.each_mut().map(|matrices| &mut matrices.values)
    }

    /// `matrix` takes an expert and an index of [`Mixture::shapes`].
    pub fn new(
        context: &Context,
        mixture: Mixture,
        matrix: impl Fn(usize, usize) -> Result<Quantized>,
    ) -> Result<Self> {
        mixture.check()?;
        let [gated, down] = [0, 1].map(|which| {
            stack(context, mixture.held.count, which == 0, |index| matrix(mixture.held.start + index, which))
        });
        let matrices = [gated?, down?];
        for (Quantized { values, tops, .. }, shape) in matrices.iter().zip(mixture.shapes()) {
            let expected = if tops.is_some() { int4::parts(shape)[0].1.clone() } else { shape.to_vec() };
            assert!(values.shape()[1..] == expected, "{values:?} does not suit {mixture:?}");
        }
        Ok(Self { mixture, matrices })
    }

    /// Whether the activations of this many tokens are rounded to FP8, if they are also given so.
    pub fn rounds(&self, context: &Context, tokens: usize) -> bool {
        self.mixture.bits != Bits::Whole && (!context.is_cuda() || cuda::suits_hopper(context, self.mixture, tokens))
    }

    /// As `add_into`. With `split_experts`, it also adds what the other replicas' experts make of these rows. `holdings` is the
    /// rows of each replica; none when all have the same.
    pub fn add_across(&self, context: &Context, routed: Routed, holdings: Option<&[usize]>, x: &Tensor) -> Result<()> {
        let layout @ abi::RanksLayout { replicas, .. } = context.layout();
        if layout.split_experts == 0 || replicas.count == 1 {
            return self.add_into(context, routed, x);
        }
        let gathered = |own: &Tensor, runs: &[usize]| {
            let all = context.scratch(own.dtype(), &[runs.iter().sum(), own.shape()[1]])?;
            context.copy(own, &all.slice(0, runs_of(runs).nth(replicas.index).expect("a run for each member")))?;
            context.gather(replicas, &all, runs).map(|()| all)
        };
        let routed = match holdings {
            None => routed,
            Some(runs) => {
                let rows = gathered(&routed.rows, runs)?;
                let narrow = context.wants_fp8(abi::FP8_LINEARS) && rows.shape()[0] > FEW_ROWS;
                let rounded =
                    narrow.then(|| GemmInput::quantize(context, &rows, |dtype, shape| context.scratch(dtype, shape)));
                Routed { logits: gathered(&routed.logits, runs)?, rounded: rounded.transpose()?, rows }
            }
        };
        let parts = context.activations(routed.rows.shape())?;
        context.zero(&parts)?;
        self.add_into(context, routed, &parts).and_then(|()| context.sum_into(replicas, &parts, holdings, x))
    }

    /// Adds to `x`, which is shaped and typed as the rows. Nothing waits for the device.
    pub fn add_into(&self, context: &Context, Routed { rows, rounded, logits }: Routed, x: &Tensor) -> Result<()> {
        let (tokens, Mixture { width, experts, .. }) = (x.shape()[0], self.mixture);
        let is = |tensor: &Tensor, dtype, shape: &[usize]| {
            let placed = if context.is_cuda() {
                !tensor.on_host() && tensor.data().addr().is_multiple_of(16)
            } else {
                tensor.on_host()
            };
            placed && tensor.dtype() == dtype && tensor.shape() == shape && tensor.is_dense()
        };
        let narrow = |GemmInput { values, scales, .. }: &GemmInput| {
            is(values, Dtype::Fp8, x.shape()) && scales.as_ref().is_some_and(|scales| is(scales, Dtype::F32, &[tokens]))
        };
        let fits = [&rows, x].iter().all(|wide| is(wide, context.dtype(), &[tokens, width]))
            && rounded.as_ref().is_none_or(narrow);
        assert!(
            fits && is(&logits, Dtype::F32, &[tokens, experts]),
            "{rows:?} and {logits:?} do not suit {:?}",
            self.mixture
        );
        let run = tokens.div_ceil(tokens.div_ceil(MOST_TOKENS).max(1)).max(1);
        for part in (0..tokens).step_by(run).map(|first| first..tokens.min(first + run)) {
            let input = rounded
                .clone()
                .filter(|_| self.rounds(context, part.len()))
                .unwrap_or((&rows).into())
                .rows(part.clone());
            let add = if context.is_cuda() { cuda::add_into } else { cpu::add_into };
            add(context, self, &input, &logits.slice(0, part.clone()), &x.slice(0, part))?;
        }
        Ok(())
    }
}
