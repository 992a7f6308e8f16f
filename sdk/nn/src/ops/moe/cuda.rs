//! Route, sort, two grouped products and a weighted sum. Every launch is sized for the worst routing, so the host never
//! learns which one happened.

use super::{Experts, Mixture};
use crate::{FEW_ROWS, GemmInput, Quantized, ops::int4};
use rillet_kernels::moe::{self as kernels, ExpertWeights, GroupedGemm, Tile};
use rillet_sdk::{Context, Dtype, Kernel, Result, Tensor, TensorMap, TensorMaps};

/// The slots of a tile, in the general kernels and in Hopper's.
const NARROW_TILE: usize = 8;
const WIDE_TILE: usize = 32;
const HOPPER_TILE: usize = 128;
/// The rows of weights that a block takes.
const GENERAL_COLUMNS: usize = 32;
const HOPPER_COLUMNS: usize = 256;
const HOPPER_SHARED_BYTES: usize = 227 << 10;

fn suits_tensor_cores(context: &Context, Mixture { width, hidden, .. }: Mixture) -> bool {
    context.dtype() == Dtype::Bf16 && [width, hidden].iter().all(|depth| depth.is_multiple_of(int4::GROUP))
}

/// With fewer slots to an expert, reading the weights takes longer than multiplying does.
pub fn suits_hopper(context: &Context, mixture: Mixture, tokens: usize) -> bool {
    context.capabilities().wgmma
        && suits_tensor_cores(context, mixture)
        && tokens * mixture.chosen > WIDE_TILE * mixture.experts
}

/// Where each token goes. `kernels/moe/common.cuh` explains slots and tiles.
struct Routing<'a> {
    context: &'a Context,
    mixture: Mixture,
    tokens: usize,
    tile_slots: usize,
    /// For each choice, its slot and its share; for each slot, its token.
    slots: Tensor,
    shares: Tensor,
    sources: Tensor,
    tiles: Tensor,
}

fn argument(Quantized { values, tops, scales }: &Quantized, [outputs, depth]: [usize; 2]) -> ExpertWeights {
    ExpertWeights { values: values.into(), group_scales: tops.into(), scales: scales.into(), outputs, depth }
}

impl<'a> Routing<'a> {
    fn new(context: &'a Context, mixture: Mixture, logits: &Tensor) -> Result<Self> {
        let (tokens, count) = (logits.shape()[0], logits.shape()[0] * mixture.chosen);
        let tile_slots = match count {
            _ if suits_hopper(context, mixture, tokens) => HOPPER_TILE,
            few if few <= NARROW_TILE / 2 * mixture.experts => NARROW_TILE,
            _ => WIDE_TILE,
        };
        let (most_tiles, numbers) =
            (count.min(count / tile_slots + mixture.held.count), || context.scratch(Dtype::I32, &[count]));
        let (shares, tiles) = (
            context.scratch(Dtype::F32, &[count])?,
            context.scratch(Dtype::I32, &[most_tiles, size_of::<Tile>() / size_of::<i32>()])?,
        );
        let (plan, choices) = (
            Self { context, mixture, tokens, tile_slots, slots: numbers()?, shares, sources: numbers()?, tiles },
            numbers()?,
        );
        let route = plan
            .routing(kernels::moe_top_k())
            .threads(32 * tokens)
            .arg(logits)
            .arg(tokens as u32)
            .arg(&choices)
            .arg(&plan.shares);
        let sort = plan
            .routing(kernels::moe_sort())
            .shape([1; 3], [count.max(mixture.experts).next_multiple_of(32).min(1024), 1, 1]);
        let sort = sort.arg(&choices).arg(count as u32).arg(&plan.slots).arg(&plan.sources).arg(&plan.tiles);
        // SAFETY: an entry for each choice, and a tile for each expert's last slots beside the full ones.
        unsafe {
            context.launch(route.early(plan.is_short()))?;
            context.launch(sort.arg(most_tiles as i32).arg(tile_slots as i32).early(plan.is_short()))?;
        }
        Ok(plan)
    }

    fn is_short(&self) -> bool {
        self.tokens <= FEW_ROWS
    }

    fn routing(&self, entry: Kernel) -> Kernel {
        entry
            .define("T", self.context.dtype())
            .define("EXPERTS", self.mixture.experts)
            .define("TOP_K", self.mixture.chosen)
            .define("FIRST_LOCAL_EXPERT", self.mixture.held.start)
            .define("LOCAL_EXPERTS", self.mixture.held.count)
    }

    fn general(&self, entry: Kernel, matrices: &Quantized, gated: bool) -> Kernel {
        let four_bits = matrices.tops.is_some();
        entry
            .define("T", self.context.dtype())
            .define("W", if four_bits { Dtype::Fp8 } else { matrices.values.dtype() })
            .define("INT4", u8::from(four_bits))
            .define("GATED", u8::from(gated))
            .define("ROW_TILES", self.tile_slots.min(WIDE_TILE) / NARROW_TILE)
    }

    /// Each token's row, in each of its slots.
    fn spread(&self, rows: &GemmInput) -> Result<GemmInput> {
        let (context, count) = (self.context, self.slots.elements());
        let values = context.scratch(rows.values.dtype(), &[count, self.mixture.width])?;
        let scales = rows.scales.as_ref().map(|_| context.scratch(Dtype::F32, &[count])).transpose()?;
        let pieces = self.mixture.width * values.dtype().size() / 16;
        let kernel = self
            .routing(kernels::moe_permute())
            .threads(self.tokens * pieces)
            .arg(&rows.values)
            .arg(rows.scales.as_ref());
        // SAFETY: dense rows of whole pieces, and room for every slot.
        unsafe {
            context
                .launch(kernel.arg(self.tokens).arg(pieces as u32).arg(&self.slots).arg(&values).arg(scales.as_ref()))
        }?;
        Ok(GemmInput { values, scales, lengths: None })
    }

    /// Quantised weights as bf16, with their scales.
    fn expand(&self, matrices: &Quantized, shape @ [outputs, depth]: [usize; 2]) -> Result<Quantized> {
        let values = self.context.scratch(Dtype::Bf16, &[self.mixture.held.count, outputs, depth])?;
        let kernel = self
            .general(kernels::moe_dequantize(), matrices, false)
            .shape([outputs, self.mixture.held.count, 1], [256, 1, 1]);
        // SAFETY: a block for each row of each expert.
        unsafe { self.context.launch(kernel.arg(argument(matrices, shape)).arg(&values)) }?;
        Ok(Quantized { values, tops: None, scales: matrices.scales.clone() })
    }

    fn on_hopper(
        &self,
        x: &GemmInput,
        matrices: &Quantized,
        shape: [usize; 2],
        gated: bool,
        out: &Tensor,
    ) -> Result<()> {
        let context = self.context;
        let matrices = &if x.scales.is_none() && matrices.scales.is_some() {
            self.expand(matrices, shape)?
        } else {
            matrices.clone()
        };
        // SAFETY: the host gives the driver's own symbol.
        let (maps, four_bits) =
            (unsafe { TensorMaps::resolve(|name| context.library_symbol(c"cuda", name)) }?, matrices.tops.is_some());
        let inputs = maps.describe(&x.values.split(0, 1), &[HOPPER_TILE, 1])?;
        let weights =
            if four_bits { TensorMap::default() } else { maps.describe(&matrices.values, &[1, HOPPER_COLUMNS])? };
        let request = GroupedGemm {
            inputs,
            weights,
            experts: argument(matrices, shape),
            tiles: (&self.tiles).into(),
            slot_scales: (&x.scales).into(),
            out: out.into(),
        };
        let kernel = kernels::grouped_gemm_hopper()
            .define("T", x.values.dtype())
            .define("INT4", u8::from(four_bits))
            .define("GATED", u8::from(gated))
            .define("STAGES", if four_bits { 6 } else { 4 })
            .shape([context.multiprocessors(), 1, 1], [384, 1, 1]);
        // SAFETY: `x` and `out` have a row for each slot, and the tiles name only experts and slots that exist.
        unsafe { context.launch(kernel.shared(HOPPER_SHARED_BYTES).arg(request)) }
    }

    /// Gives a row for each slot. The gated product takes a row for each token, and the other one for each slot.
    fn product(&self, x: &GemmInput, matrices: &Quantized, gated: bool) -> Result<Tensor> {
        let shape @ [outputs, _] = self.mixture.shapes()[usize::from(!gated)];
        let out = self.context.activations(&[self.slots.elements(), outputs >> u8::from(gated)])?;
        if self.tile_slots == HOPPER_TILE {
            let x = if gated { self.spread(x)? } else { x.clone() };
            return self.on_hopper(&x, matrices, shape, gated, &out).map(|()| out);
        }
        let kernel = self.general(
            if suits_tensor_cores(self.context, self.mixture) {
                kernels::grouped_gemm_mma()
            } else {
                kernels::grouped_gemm_naive()
            },
            matrices,
            gated,
        );
        let kernel = kernel
            .shape([self.tiles.shape()[0], outputs.div_ceil(GENERAL_COLUMNS), 1], [256, 1, 1])
            .early(self.is_short());
        let kernel =
            kernel.arg(&x.values).arg(gated.then_some(&self.sources)).arg(&self.tiles).arg(argument(matrices, shape));
        // SAFETY: the tiles name only experts and slots that exist, and `Experts::new` has checked the matrices.
        unsafe { self.context.launch(kernel.arg(&out)) }.map(|()| out)
    }
}

pub fn add_into(context: &Context, experts: &Experts, rows: &GemmInput, logits: &Tensor, x: &Tensor) -> Result<()> {
    let (plan, [gated, down]) = (Routing::new(context, experts.mixture, logits)?, &experts.matrices);
    let hidden = rows.like(context, &plan.product(rows, gated, true)?)?;
    let results = plan.product(&hidden, down, false)?;
    let collect = plan
        .routing(kernels::moe_combine())
        .threads(x.elements() / 8)
        .early(plan.is_short())
        .arg(&results)
        .arg(&plan.slots);
    // SAFETY: `x` is dense and aligned, and every slot has its row.
    unsafe { context.launch(collect.arg(&plan.shares).arg(plan.tokens).arg(experts.mixture.width as u32).arg(x)) }
}
