//! Qwen2.5-VL's vision encoder (arXiv:2502.13923): a ViT with 2D RoPE and window attention, and an MLP that merges each 2×2
//! patches into a token.

use crate::config::{MERGE, PATCH, PATCH_FRAMES, VIT_STRIDE, VisionConfig};
use rillet_nn::{Linear, Loader, Norm, Residual, RgbImage, RmsNorm, Rope, gather, multiply, rope_table, stage_indices};
use rillet_sdk::{Attention, Context, Dtype, Extent, Result, Tensor, try_with_capacity};

const EPSILON: f32 = 1e-6;
const ROPE_THETA: f64 = 10000.0;
const MEAN: [f32; 3] = [0.481_454_66, 0.457_827_5, 0.408_210_73];
const STD: [f32; 3] = [0.268_629_54, 0.261_302_6, 0.275_777_1];
const PATCH_VALUES: usize = 3 * PATCH_FRAMES * PATCH * PATCH;
const MERGED: usize = MERGE * MERGE;

pub struct Vision {
    config: VisionConfig,
    patch_embed: Linear,
    blocks: Vec<Block>,
    merger_norm: RmsNorm,
    merger: [Linear; 2],
}

struct Block {
    norms: [RmsNorm; 2],
    qkv: Linear,
    proj: Linear,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

/// A frame's patches in the order in which they run: window by window, and the four of each token together.
struct Windows {
    /// Each patch's row and column.
    patches: Vec<[usize; 2]>,
    /// For each patch, the start and the end of its window's patches.
    ranges: Vec<[usize; 2]>,
    /// For each token of the grid, row by row, its index in that order.
    order: Vec<usize>,
}

impl Windows {
    fn new([rows, columns]: [usize; 2], window: usize) -> Self {
        let window_of = |token: &usize| [token / columns / window, token % columns / window];
        let mut tokens: Vec<usize> = (0..rows * columns).collect();
        tokens.sort_by_key(window_of);
        let (mut patches, mut ranges, mut order) = (Vec::new(), Vec::new(), vec![0; tokens.len()]);
        for members in tokens.chunk_by(|one, next| window_of(one) == window_of(next)) {
            ranges.extend(vec![[patches.len(), patches.len() + MERGED * members.len()]; MERGED * members.len()]);
            for token in members {
                order[*token] = patches.len() / MERGED;
                let [top, left] = [token / columns * MERGE, token % columns * MERGE];
                patches.extend((0..MERGED).map(|patch| [top + patch / MERGE, left + patch % MERGE]));
            }
        }
        Self { patches, ranges, order }
    }

    /// Half of a head's pairs turn with the patch's row, and half with its column.
    fn rope(&self, context: &Context, head_size: usize) -> Result<Rope> {
        let pairs = head_size / 4;
        let angles = rope_table(self.patches.len(), head_size, |patch, pair| {
            self.patches[patch][pair / pairs] as f64 * ROPE_THETA.powf(-((pair % pairs) as f64) / pairs as f64)
        });
        let spatial_angles = context.stage(&angles, Dtype::F32)?;
        Ok(Rope {
            frame_angles: spatial_angles.slice(0, 0..1),
            spatial_angles,
            frame_channels: 0,
            kept_channels: head_size,
        })
    }

    /// Host f32 `[patches, values]`, each flattened as (channel, frame, pixel row, pixel column).
    fn pixels(&self, frames: [&RgbImage; PATCH_FRAMES]) -> Result<Tensor> {
        let mut values = try_with_capacity(self.patches.len() * PATCH_VALUES)?;
        for [row, column] in &self.patches {
            for (channel, frame) in (0..3).flat_map(|channel| frames.map(|frame| (channel, frame))) {
                for y in row * PATCH..(row + 1) * PATCH {
                    let line = frame.bytes[3 * (y * frame.size[1] + column * PATCH)..][..3 * PATCH].chunks(3);
                    values.extend(line.map(|pixel| (f32::from(pixel[channel]) / 255.0 - MEAN[channel]) / STD[channel]));
                }
            }
        }
        Ok(Tensor::from_f32(values, &[self.patches.len(), PATCH_VALUES]))
    }
}

impl Block {
    fn load(loader: &Loader, &VisionConfig { width, mlp_width, .. }: &VisionConfig) -> Result<Self> {
        let norm = |name| RmsNorm::load(&loader.at(name), width, EPSILON);
        let linear = |name, outputs, inputs| Linear::load(&loader.at(name), &[outputs, inputs]);
        Ok(Self {
            norms: [norm("norm1")?, norm("norm2")?],
            qkv: linear("attn.qkv", 3 * width, width)?,
            proj: linear("attn.proj", width, width)?,
            // The released MLP's width is no multiple of 8, so the gate cannot be fused into a GEMM.
            gate_proj: linear("mlp.gate_proj", mlp_width, width)?,
            up_proj: linear("mlp.up_proj", mlp_width, width)?,
            down_proj: linear("mlp.down_proj", width, mlp_width)?,
        })
    }

    /// Updates `x` in place. Without `ranges`, every patch attends to all.
    fn forward(&self, context: &Context, x: &Tensor, rope: &Rope, ranges: Option<&Tensor>) -> Result<()> {
        let ([patches, width], head_size) = (x.dims(), rope.kept_channels);
        let normalize = |norm: &RmsNorm| Residual::new(x.clone()).normalize(context, norm.norm());

        // x += proj(attention(rope(qkv(norm(x)))))
        let h = normalize(&self.norms[0])?;
        let qkv = self.qkv.apply(context, &h)?;
        // Qwen pairs channel i with i + head size / 2, and `Rope` pairs neighbours. Reordering the channels of queries and keys
        // alike leaves their dot products as they are.
        let qk = qkv.slice(1, 0..2 * width);
        let paired = context.activations(&[patches, 2 * width / head_size, head_size / 2, 2])?;
        context.copy(&qk.split(1, head_size / 2).split(1, 2).permute(&[0, 1, 3, 2]), &paired)?;
        Norm { rope: Some(rope), ..Norm::default() }.apply(context, &paired.reshape(qk.shape()), &qk)?;
        let [q, k, v] = [0, 1, 2].map(|part| qkv.reshape(&[patches, 3, width / head_size, head_size]).at(1, part));
        let attention = Attention::new(q, vec![Extent::new(k, v)], h.split(1, head_size));
        context.attend(&Attention { ranges: ranges.cloned(), ..attention })?;
        self.proj.add_into(context, &h, x)?;

        // x += down(silu(gate(h)) · up(h))
        let h = normalize(&self.norms[1])?;
        let gate = self.gate_proj.apply(context, &h)?;
        Norm::default().then_silu().apply(context, &gate, &gate)?;
        multiply(context, &gate, &self.up_proj.apply(context, &h)?)?;
        self.down_proj.add_into(context, &gate, x)
    }
}

impl Vision {
    pub fn load(loader: &Loader, config: &VisionConfig, llm_width: usize) -> Result<Self> {
        let (width, merged) = (config.width, MERGED * config.width);
        Ok(Self {
            patch_embed: Linear::load_unbiased(
                &loader.at("patch_embed.proj"),
                &[width, 3, PATCH_FRAMES, PATCH, PATCH],
            )?,
            blocks: loader
                .layers("loading the vision encoder", "blocks", config.layers, |loader| Block::load(loader, config))?,
            merger_norm: RmsNorm::load(&loader.at("merger.ln_q"), width, EPSILON)?,
            merger: Linear::load_pair(&loader.at("merger.mlp"), ["0", "2"], [merged, merged, llm_width])?,
            config: config.clone(),
        })
    }

    /// Writes the tokens of each pair of frames to `out`, row by row. Pairs never see each other, and a last frame that is
    /// alone counts twice.
    pub fn encode(&self, context: &Context, frames: &[RgbImage], out: &Tensor) -> Result<()> {
        let (_range, config) = (context.trace(c"vision encoder"), &self.config);
        let windows = Windows::new(frames[0].size.map(|side| side / VIT_STRIDE), config.window);
        let (rope, tokens) = (windows.rope(context, config.width / config.heads)?, windows.order.len());
        let ranges = stage_indices(context, windows.ranges.iter().flatten().copied(), Some(2))?;
        let order = stage_indices(context, windows.order.iter().copied(), None)?;
        for (index, pair) in frames.chunks(PATCH_FRAMES).enumerate() {
            let pixels = windows.pixels([&pair[0], &pair[pair.len() - 1]])?;
            let x = self.patch_embed.apply(context, &context.stage(&pixels, context.dtype())?)?;
            for (layer, block) in self.blocks.iter().enumerate() {
                context.check_cancelled()?;
                block.forward(context, &x, &rope, (!config.full_attention.contains(&layer)).then_some(&ranges))?;
            }
            let h =
                Residual::new(x).normalize(context, self.merger_norm.norm())?.reshape(&[tokens, MERGED * config.width]);
            let merged = self.merger[1].apply(context, &self.merger[0].apply_with_exact_gelu(context, &h)?)?;
            gather(context, &merged, &order, &out.slice(0, index * tokens..(index + 1) * tokens))?;
        }
        Ok(())
    }
}
