//! A mixture of experts (MoE) with SwiGLU experts. Each token goes to the k experts with the largest router logits, and
//! gets the sum of their outputs, weighted by the softmax of those k logits.

mod cpu;
mod cuda;

use super::check::Op;
use crate::layers::linear::weight_part;
use crate::load::weight_cache::interleave;
use crate::parallel::own_channels;
use crate::{GATED_RUN, GEMV_ROWS, GemmInput, Loader, Quantized, RowFormat, WeightBits, ops::int4};
use rillet_sdk::{Context, Dtype, Result, Span, Tensor, abi, ensure, runs_of, share};
use std::ops::Range;

const OP: Op = Op("the mixture of experts");

/// More tokens run in several passes. This bounds the scratch memory, which is several times that of the tokens.
const MAX_TOKENS: usize = 12_288;

/// The sizes of one mixture-of-experts layer.
#[derive(Clone, Copy, Debug)]
pub struct MoeConfig {
    pub experts: usize,
    /// How many experts each token goes to.
    pub top_k: usize,
    /// The model's width.
    pub width: usize,
    /// An expert's intermediate size.
    pub intermediate: usize,
    pub bits: WeightBits,
    /// The experts that this rank holds. What the others would add is left out.
    pub local_experts: Span,
}

/// The weights of one layer's routed experts. The router and any shared expert are ordinary linear layers.
#[derive(Clone)]
pub struct Experts {
    config: MoeConfig,
    /// The gate-and-up projection and the down projection, each stacked by expert. The first interleaves its gate and
    /// up rows.
    matrices: [Quantized; 2],
}

/// The inputs of the experts.
pub struct MoeInputs {
    /// Dense activations `[tokens, width]`.
    pub rows: Tensor,
    /// The same rows in FP8. Only with these may quantised experts run on FP8 activations.
    pub fp8_rows: Option<GemmInput>,
    /// The router's logits, dense f32 `[tokens, experts]`.
    pub logits: Tensor,
}

impl MoeConfig {
    /// Fails unless the kernels support these sizes.
    pub fn check(self) -> Result<()> {
        let Self { experts, top_k, width, intermediate, .. } = self;
        ensure!(
            (1..=experts.min(32)).contains(&top_k) && experts <= 1024,
            Unsupported,
            "a token cannot have {top_k} of {experts} experts; the most is 32 of 1024"
        );
        let Span { start, count } = self.local_experts;
        ensure!(
            start.saturating_add(count) <= experts,
            InvalidArgument,
            "{count} experts from {start} on exceed {experts}"
        );
        let unit = self.unit();
        ensure!(
            [width, intermediate].iter().all(|side| (1..1 << 24).contains(side) && side.is_multiple_of(unit)),
            Unsupported,
            "experts of {width} by {intermediate} must be multiples of {unit} in this form"
        );
        Ok(())
    }

    /// The number that `width` and `intermediate` must be multiples of.
    pub fn unit(self) -> usize {
        if self.bits == WeightBits::Four { int4::GROUP } else { 2 * GATED_RUN }
    }

    /// This rank's shard, and its range of intermediate channels. Under expert parallelism a rank has some whole
    /// experts; under tensor parallelism it has a slice of each.
    pub fn shard(self, context: &Context) -> (Self, Range<usize>) {
        let layout = context.layout();
        if layout.split_experts != 0 {
            let local_experts = share(self.experts, layout.all.count, layout.all.index);
            return (
                Self { local_experts: Span { start: local_experts.start, count: local_experts.len() }, ..self },
                0..self.intermediate,
            );
        }
        // The fast kernels need whole groups.
        let grouped =
            self.intermediate.is_multiple_of(int4::GROUP) && self.intermediate >= int4::GROUP * layout.tensor.count;
        let channels = own_channels(context, self.intermediate, if grouped { int4::GROUP } else { self.unit() });
        (Self { intermediate: channels.len(), ..self }, channels)
    }

    /// The shapes of one expert's two matrices. The first has its up rows and then its gate rows.
    pub fn shapes(self) -> [[usize; 2]; 2] {
        [[2 * self.intermediate, self.width], [self.width, self.intermediate]]
    }

    fn holds(self, expert: usize) -> bool {
        expert.wrapping_sub(self.local_experts.start) < self.local_experts.count
    }

    /// The bytes of this rank's experts. `whole` is their type when they are not quantised.
    pub fn bytes(self, whole: Dtype) -> usize {
        self.local_experts.count * self.shapes().iter().map(|shape| self.bits.bytes(*shape, whole)).sum::<usize>()
    }

    /// An estimate of the peak scratch memory for this many tokens.
    pub fn scratch_bytes(self, tokens: usize, dtype: Dtype) -> usize {
        tokens.min(MAX_TOKENS) * self.top_k * 2 * (self.width + self.intermediate) * dtype.size()
    }
}

impl Quantized {
    /// Fails unless this is a matrix of that form and shape, after the axes `outer`.
    fn check(&self, bits: WeightBits, shape: [usize; 2], outer: &[usize]) -> Result<()> {
        let [codes, groups, rows] = int4::parts(shape);
        let expected = match bits {
            WeightBits::Whole => [
                Some((OP.arg("weights", &self.values).floats().map(|_| self.values.dtype())?, shape.into())),
                None,
                None,
            ],
            WeightBits::Eight => [Some((Dtype::Fp8, shape.into())), None, Some(rows)],
            WeightBits::Four => [Some(codes), Some(groups), Some(rows)],
        };
        for (part, expected) in
            [Some(&self.values), self.group_scales.as_ref(), self.scales.as_ref()].into_iter().zip(expected)
        {
            ensure!(
                part.is_some() == expected.is_some(),
                InvalidArgument,
                "an expert's scales do not suit WeightBits::{bits:?}"
            );
            if let Some((part, (dtype, shape))) = part.zip(expected) {
                OP.arg("weights", part).dtype(dtype)?.shape(&[outer, &shape].concat())?;
            }
        }
        Ok(())
    }

    fn map(&self, each: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let [group_scales, scales] =
            [&self.group_scales, &self.scales].map(|part| part.as_ref().map(&each).transpose());
        Ok(Self { values: each(&self.values)?, group_scales: group_scales?, scales: scales? })
    }

    /// Each tensor, with the axis that has one matrix's rows.
    fn parts(&self) -> impl Iterator<Item = (&Tensor, usize)> {
        let grouped = [&self.values]
            .into_iter()
            .chain(&self.group_scales)
            .map(|part| (part, usize::from(self.group_scales.is_some())));
        grouped.chain(self.scales.iter().map(|scales| (scales, 0)))
    }
}

/// Stacks the experts' matrices. Only one of them is in memory at a time beside the result.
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
        // The CPU keeps weights in their stored type, but those that a LoRA changes become f32.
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
    /// Loads this rank's experts. Expert `i` has the weights `{i}.{name}` under the loader's prefix, for the two
    /// `names`.
    pub fn load(loader: &Loader, whole: MoeConfig, names: [&str; 2]) -> Result<Self> {
        let (config, channels) = whole.shard(loader.context);
        let parts =
            [weight_part(0, 2 * whole.intermediate, 2, &channels), weight_part(1, whole.intermediate, 1, &channels)];
        let matrix = |expert: usize, which: usize| {
            loader.at(expert).quantized(names[which], whole.shapes()[which], parts[which], whole.bits)
        };
        if !loader.is_dry_run() {
            let all: Vec<_> =
                (0..whole.experts).flat_map(|expert| names.map(|name| format!("{expert}.{name}"))).collect();
            return loader.cached(&all, |_| Self::new(loader.context, config, matrix));
        }
        whole.check()?;
        let mut first = Vec::new();
        for (expert, which) in (0..whole.experts).flat_map(|expert| [(expert, 0), (expert, 1)]) {
            // Other ranks' experts are checked too, but count for no memory.
            let parts = if config.holds(expert) { 1 } else { usize::MAX };
            first.extend(Some(loader.discounted(parts, || matrix(expert, which))?).filter(|_| expert == 0));
        }
        Ok(Self { config, matrices: [first.remove(0), first.remove(0)] })
    }

    /// The two stacks of weights without their scales, for offloading.
    pub fn matrices(&mut self) -> [&mut Tensor; 2] {
        self.matrices.each_mut().map(|matrices| &mut matrices.values)
    }

    /// Builds the layer from `matrix(expert, index)`, where `index` is one of [`MoeConfig::shapes`].
    pub fn new(
        context: &Context,
        config: MoeConfig,
        matrix: impl Fn(usize, usize) -> Result<Quantized>,
    ) -> Result<Self> {
        config.check()?;
        ensure!(config.local_experts.count > 0, InvalidArgument, "a rank must hold one of the experts");
        let [gated, down] = [0, 1].map(|which| {
            stack(context, config.local_experts.count, which == 0, |index| {
                let matrix = matrix(config.local_experts.start + index, which)?;
                matrix.check(config.bits, config.shapes()[which], &[]).map(|()| matrix)
            })
        });
        Ok(Self { config, matrices: [gated?, down?] })
    }

    /// Whether a call with this many tokens uses [`MoeInputs::fp8_rows`], if it is given.
    pub fn uses_fp8_rows(&self, context: &Context, tokens: usize) -> bool {
        self.config.bits != WeightBits::Whole
            && (context.capabilities().host_memory || cuda::uses_hopper_kernel(context, self.config, tokens))
    }

    /// [`MoeInputs::fp8_rows`] for these rows, if the precision and the experts call for them. On Hopper and the CPU, experts take
    /// FP8 under the precision int8 too, since 4-bit weights are decoded to FP8. Other GPUs quantise their own inputs.
    pub fn fp8_rows(&self, context: &Context, rows: &Tensor) -> Result<Option<GemmInput>> {
        let tokens = rows.shape()[0];
        let wanted =
            context.linear_quantization().is_some() && tokens > GEMV_ROWS && self.uses_fp8_rows(context, tokens);
        wanted.then(|| GemmInput::staged(context, rows, RowFormat::Fp8)).transpose()
    }

    /// As [`Self::add_into`]. Under expert parallelism, it all-gathers the replicas' tokens, and adds what every
    /// replica's experts make of this one's. `replica_tokens` counts each replica's tokens; it is `None` if all have
    /// the very same tokens.
    pub fn add_across(
        &self,
        context: &Context,
        inputs: MoeInputs,
        replica_tokens: Option<&[usize]>,
        x: &Tensor,
    ) -> Result<()> {
        let layout @ abi::RanksLayout { replicas, .. } = context.layout();
        if layout.split_experts == 0 || replicas.count == 1 {
            return self.add_into(context, inputs, x);
        }
        let tokens = self.check_inputs(context, &inputs, x)?;
        let agrees = replica_tokens.is_none_or(|runs| runs.len() == replicas.count && runs[replicas.index] == tokens);
        ensure!(agrees, InvalidArgument, "replica {} has {tokens} tokens, unlike {replica_tokens:?}", replicas.index);
        let gathered = |own: &Tensor, runs: &[usize]| {
            let all = context.scratch(own.dtype(), &[runs.iter().sum(), own.shape()[1]])?;
            context.copy(own, &all.slice(0, runs_of(runs).nth(replicas.index).expect("a run for each member")))?;
            context.gather(replicas, &all, runs).map(|()| all)
        };
        let inputs = match replica_tokens {
            None => inputs,
            Some(runs) => {
                let rows = gathered(&inputs.rows, runs)?;
                MoeInputs { fp8_rows: self.fp8_rows(context, &rows)?, logits: gathered(&inputs.logits, runs)?, rows }
            }
        };
        let parts = context.activations(inputs.rows.shape())?;
        context.zero(&parts)?;
        self.add_into(context, inputs, &parts).and_then(|()| context.sum_into(replicas, &parts, replica_tokens, x))
    }

    /// Adds the experts' output to `x`, which has the shape and the type of the rows. It does not wait for the device.
    pub fn add_into(&self, context: &Context, inputs: MoeInputs, x: &Tensor) -> Result<()> {
        self.check_inputs(context, &inputs, x)?;
        self.check_weights(context)?;
        let weights = self.matrices.iter().flat_map(Quantized::parts).map(|(part, _)| part);
        let fp8_rows = inputs.fp8_rows.iter().flat_map(|input| [&input.values].into_iter().chain(&input.scales));
        let access = context.access().reads(weights).reads(fp8_rows).reads([&inputs.rows, &inputs.logits]);
        access.writes([x]).run(|| self.run(context, &inputs, x))
    }

    /// Returns the number of tokens.
    fn check_inputs(
        &self,
        context: &Context,
        MoeInputs { rows, fp8_rows, logits }: &MoeInputs,
        x: &Tensor,
    ) -> Result<usize> {
        let ([tokens, _], MoeConfig { width, experts, .. }) = (OP.arg("x", x).dims()?, self.config);
        OP.arg("x", x).exactly(context.dtype(), &[tokens, width])?.aligned(context, 16)?;
        OP.arg("rows", rows).exactly(context.dtype(), &[tokens, width])?.aligned(context, 16)?;
        OP.arg("logits", logits).exactly(Dtype::F32, &[tokens, experts])?;
        if let Some(GemmInput { values, scales, .. }) = fp8_rows {
            let values = OP.arg("fp8_rows", values).exactly(Dtype::Fp8, &[tokens, width])?.aligned(context, 16)?;
            values.must(scales.is_some(), format_args!("have scales"))?;
            scales.iter().try_for_each(|scales| OP.arg("scales", scales).exactly(Dtype::F32, &[tokens]).map(drop))?;
        }
        Ok(tokens)
    }

    /// This is checked at each call because [`Self::matrices`] lets the caller replace the weights.
    fn check_weights(&self, context: &Context) -> Result<()> {
        let MoeConfig { bits, local_experts, .. } = self.config;
        for (matrices, shape) in self.matrices.iter().zip(self.config.shapes()) {
            matrices.check(bits, shape, &[local_experts.count])?;
            let values = OP.arg("weights", &matrices.values).dense()?.aligned(context, 16)?;
            // Only the CPU converts weights as it multiplies.
            if bits == WeightBits::Whole && !context.capabilities().host_memory {
                values.dtype(context.dtype())?;
            }
        }
        Ok(())
    }

    fn run(&self, context: &Context, MoeInputs { rows, fp8_rows, logits }: &MoeInputs, x: &Tensor) -> Result<()> {
        let tokens = x.shape()[0];
        let run = tokens.div_ceil(tokens.div_ceil(MAX_TOKENS).max(1)).max(1);
        for part in (0..tokens).step_by(run).map(|first| first..tokens.min(first + run)) {
            let input = fp8_rows
                .clone()
                .filter(|_| self.uses_fp8_rows(context, part.len()))
                .unwrap_or(rows.into())
                .rows(part.clone());
            let add = if context.is_cuda() { cuda::add_into } else { cpu::add_into };
            add(context, self, &input, &logits.slice(0, part.clone()), &x.slice(0, part))?;
        }
        Ok(())
    }
}
