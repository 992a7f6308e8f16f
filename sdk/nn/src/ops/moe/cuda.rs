//! The mixture of experts on CUDA: top-k, a sort by expert, two grouped GEMMs and a weighted sum. Every launch is sized
//! for the worst routing, so the host never waits to learn the real one.

use super::{Experts, MoeConfig};
use crate::{GEMV_ROWS, GemmInput, Quantized, WeightBits, ops::int4};
use rillet_kernels::architecture::Tiles;
use rillet_kernels::moe::{self as kernels, ExpertWeights, GroupedGemm, Tile};
use rillet_sdk::{Context, Dtype, Kernel, Result, Tensor, TensorMap, TensorMaps};

/// The slots of a tile, in the kernels for few tokens and in Hopper's.
const NARROW_TILE: usize = 8;
const WIDE_TILE: usize = 32;
const HOPPER_TILE: usize = 128;
/// The rows of weights that a block takes.
const PORTABLE_COLUMNS: usize = 32;
const TILED_COLUMNS: usize = 256;
const HOPPER_COLUMNS: usize = 256;
const HOPPER_SHARED_BYTES: usize = 227 << 10;

fn uses_tensor_cores(context: &Context, MoeConfig { width, intermediate, .. }: MoeConfig) -> bool {
    context.dtype() == Dtype::Bf16 && [width, intermediate].iter().all(|depth| depth.is_multiple_of(int4::GROUP))
}

/// With fewer slots to an expert, reading the weights takes longer than multiplying, and the kernel for few tokens is faster.
fn has_many_slots(context: &Context, config: MoeConfig, tokens: usize) -> bool {
    uses_tensor_cores(context, config) && tokens * config.top_k > WIDE_TILE * config.experts
}

pub fn uses_hopper_kernel(context: &Context, config: MoeConfig, tokens: usize) -> bool {
    context.capabilities().wgmma && has_many_slots(context, config, tokens)
}

/// Where each token goes. `kernels/moe/common.cuh` explains slots and tiles.
struct Routing<'a> {
    context: &'a Context,
    config: MoeConfig,
    tokens: usize,
    tile_slots: usize,
    /// For each choice of an expert, its slot and its routing weight; for each slot, its token.
    slots: Tensor,
    weights: Tensor,
    sources: Tensor,
    tiles: Tensor,
}

fn argument(Quantized { values, group_scales, scales }: &Quantized, [outputs, depth]: [usize; 2]) -> ExpertWeights {
    ExpertWeights { values: values.into(), group_scales: group_scales.into(), scales: scales.into(), outputs, depth }
}

fn for_weights(entry: Kernel, matrices: &Quantized, gated: bool) -> Kernel {
    let is_int4 = matrices.group_scales.is_some();
    entry
        .define("W", if is_int4 { Dtype::Fp8 } else { matrices.values.dtype() })
        .define("INT4", u8::from(is_int4))
        .define("GATED", u8::from(gated))
}

impl<'a> Routing<'a> {
    fn new(context: &'a Context, config: MoeConfig, logits: &Tensor) -> Result<Self> {
        let (tokens, count) = (logits.shape()[0], logits.shape()[0] * config.top_k);
        let tile_slots = match count {
            _ if uses_hopper_kernel(context, config, tokens) => HOPPER_TILE,
            _ if has_many_slots(context, config, tokens) => Tiles::of(context.compute_capability()).expert_slots,
            few if few <= NARROW_TILE / 2 * config.experts => NARROW_TILE,
            _ => WIDE_TILE,
        };
        let (max_tiles, numbers) =
            (count.min(count / tile_slots + config.local_experts.count), || context.scratch(Dtype::I32, &[count]));
        let (weights, tiles) = (
            context.scratch(Dtype::F32, &[count])?,
            context.scratch(Dtype::I32, &[max_tiles, size_of::<Tile>() / size_of::<i32>()])?,
        );
        let (routes, choices) = (
            Self { context, config, tokens, tile_slots, slots: numbers()?, weights, sources: numbers()?, tiles },
            numbers()?,
        );
        let choose = routes
            .routing(kernels::moe_top_k())
            .threads(32 * tokens)
            .arg(logits)
            .arg(tokens as u32)
            .arg(&choices)
            .arg(&routes.weights);
        let sort = routes
            .routing(kernels::moe_sort())
            .shape([1; 3], [count.max(config.experts).next_multiple_of(32).min(1024), 1, 1]);
        let sort = sort.arg(&choices).arg(count as u32).arg(&routes.slots).arg(&routes.sources).arg(&routes.tiles);
        // SAFETY: an entry for each choice, and a tile for each expert's last slots beside the full ones.
        unsafe {
            context.launch(choose.early(routes.is_short()))?;
            context.launch(sort.arg(max_tiles as i32).arg(tile_slots as i32).early(routes.is_short()))?;
        }
        Ok(routes)
    }

    fn is_short(&self) -> bool {
        self.tokens <= GEMV_ROWS
    }

    fn routing(&self, entry: Kernel) -> Kernel {
        entry
            .define("T", self.context.dtype())
            .define("EXPERTS", self.config.experts)
            .define("TOP_K", self.config.top_k)
            .define("FIRST_LOCAL_EXPERT", self.config.local_experts.start)
            .define("LOCAL_EXPERTS", self.config.local_experts.count)
    }

    fn portable(&self, entry: Kernel, matrices: &Quantized, gated: bool) -> Kernel {
        let kernel = for_weights(entry, matrices, gated).define("T", self.context.dtype());
        kernel.define("ROW_TILES", self.tile_slots.min(WIDE_TILE) / NARROW_TILE)
    }

    /// Copies each token's row to each of its slots.
    fn permute(&self, rows: &GemmInput) -> Result<GemmInput> {
        let (context, count) = (self.context, self.slots.elements());
        let values = context.scratch(rows.values.dtype(), &[count, self.config.width])?;
        let scales = rows.scales.as_ref().map(|_| context.scratch(Dtype::F32, &[count])).transpose()?;
        let pieces = self.config.width * values.dtype().size() / 16;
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
        Ok(GemmInput { values, scales, l2_norms: None, rotated: false })
    }

    /// Quantised weights as bf16, with their scales.
    fn dequantize(&self, matrices: &Quantized, shape @ [outputs, depth]: [usize; 2]) -> Result<Quantized> {
        let values = self.context.scratch(Dtype::Bf16, &[self.config.local_experts.count, outputs, depth])?;
        let kernel = self
            .portable(kernels::moe_dequantize(), matrices, false)
            .shape([outputs, self.config.local_experts.count, 1], [256, 1, 1]);
        // SAFETY: a block for each row of each expert.
        unsafe { self.context.launch(kernel.arg(argument(matrices, shape)).arg(&values)) }?;
        Ok(Quantized { values, group_scales: None, scales: matrices.scales.clone() })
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
            self.dequantize(matrices, shape)?
        } else {
            matrices.clone()
        };
        // SAFETY: the host gives the driver's own symbol.
        let (maps, is_int4) = (
            unsafe { TensorMaps::resolve(|name| context.library_symbol(c"cuda", name)) }?,
            matrices.group_scales.is_some(),
        );
        let inputs = maps.describe(&x.values.split(0, 1), &[HOPPER_TILE, 1])?;
        let weights =
            if is_int4 { TensorMap::default() } else { maps.describe(&matrices.values, &[1, HOPPER_COLUMNS])? };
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
            .define("INT4", u8::from(is_int4))
            .define("GATED", u8::from(gated))
            .define("STAGES", if is_int4 { 6 } else { 4 })
            .shape([context.multiprocessors(), 1, 1], [384, 1, 1]);
        // SAFETY: `x` and `out` have a row for each slot, and the tiles name only experts and slots that exist.
        unsafe { context.launch(kernel.shared(HOPPER_SHARED_BYTES).arg(request)) }
    }

    /// Multiplies bf16 rows. In an 8-bit precision, 4-bit weights take them in INT8, which is every GeForce's fastest format.
    fn in_tiles(&self, x: &Tensor, matrices: &Quantized, shape: [usize; 2], gated: bool, out: &Tensor) -> Result<()> {
        let context = self.context;
        let in_int8 = self.config.bits == WeightBits::Four && context.linear_quantization().is_some();
        let dtype = if in_int8 { Dtype::I8 } else { Dtype::Bf16 };
        let specialize =
            |entry| for_weights(entry, matrices, gated).define("T", dtype).define("TILE_SLOTS", self.tile_slots);
        let (mut values, mut scales) = (x.clone(), None);
        if in_int8 {
            values = context.scratch(dtype, x.shape())?;
            scales = Some(context.scratch(Dtype::F32, &[x.elements() / int4::GROUP])?);
            let kernel = specialize(kernels::moe_quantize()).threads(x.elements() / 8);
            // SAFETY: dense rows of whole groups, and room for each element and each group's scale.
            unsafe { context.launch(kernel.arg(x).arg(x.elements()).arg(&values).arg(scales.as_ref())) }?;
        }
        let stage_bytes = self.tile_slots * (int4::GROUP * dtype.size() + 16 + size_of::<f32>());
        let kernel = specialize(kernels::grouped_gemm_tiled())
            .shape([shape[0].div_ceil(TILED_COLUMNS), self.tiles.shape()[0], 1], [256, 1, 1])
            .shared(2 * stage_bytes);
        let kernel = kernel.arg(&values).arg(scales.as_ref()).arg(gated.then_some(&self.sources)).arg(&self.tiles);
        // SAFETY: the tiles name only experts and slots that exist, and `Experts::check_weights` has checked the matrices.
        unsafe { context.launch(kernel.arg(argument(matrices, shape)).arg(out)) }
    }

    /// Returns a row for each slot. The gated GEMM takes a row for each token, and the down projection one for each
    /// slot.
    fn grouped_gemm(&self, x: &GemmInput, matrices: &Quantized, gated: bool) -> Result<Tensor> {
        let shape @ [outputs, _] = self.config.shapes()[usize::from(!gated)];
        let out = self.context.activations(&[self.slots.elements(), outputs >> u8::from(gated)])?;
        if uses_hopper_kernel(self.context, self.config, self.tokens) {
            let x = if gated { self.permute(x)? } else { x.clone() };
            return self.on_hopper(&x, matrices, shape, gated, &out).map(|()| out);
        }
        if has_many_slots(self.context, self.config, self.tokens) {
            return self.in_tiles(&x.values, matrices, shape, gated, &out).map(|()| out);
        }
        let kernel = self.portable(
            if uses_tensor_cores(self.context, self.config) {
                kernels::grouped_gemm_mma()
            } else {
                kernels::grouped_gemm_naive()
            },
            matrices,
            gated,
        );
        let kernel = kernel
            .shape([self.tiles.shape()[0], outputs.div_ceil(PORTABLE_COLUMNS), 1], [256, 1, 1])
            .early(self.is_short());
        let kernel =
            kernel.arg(&x.values).arg(gated.then_some(&self.sources)).arg(&self.tiles).arg(argument(matrices, shape));
        // SAFETY: the tiles name only experts and slots that exist, and `Experts::check_weights` has checked the matrices.
        unsafe { self.context.launch(kernel.arg(&out)) }.map(|()| out)
    }
}

pub fn add_into(context: &Context, experts: &Experts, rows: &GemmInput, logits: &Tensor, x: &Tensor) -> Result<()> {
    let (routes, [gated, down]) = (Routing::new(context, experts.config, logits)?, &experts.matrices);
    let intermediate = GemmInput::staged(context, &routes.grouped_gemm(rows, gated, true)?, rows.format())?;
    let results = routes.grouped_gemm(&intermediate, down, false)?;
    let combine = routes
        .routing(kernels::moe_combine())
        .threads(x.elements() / 8)
        .early(routes.is_short())
        .arg(&results)
        .arg(&routes.slots);
    // SAFETY: `x` is dense and aligned, and every slot has its row.
    unsafe { context.launch(combine.arg(&routes.weights).arg(routes.tokens).arg(experts.config.width as u32).arg(x)) }
}
