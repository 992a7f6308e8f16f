//! CLIP's vision transformer (arXiv:2103.00020) in the ViT-H/14 form of OpenCLIP, as Wan 2.1 conditions on it.

use crate::{Checkpoint, FusedLinear, LayerNorm, Linear, Loader, Residual, combine};
use rillet_sdk::{Attention, Context, Dtype, Extent, Result, Tensor, ensure};

const PATCH: usize = 14;
const HEAD_SIZE: usize = 80;
const EPSILON: f32 = 1e-5;
/// The values of a patch, padded to a length that suits a GEMM.
const PATCH_WIDTH: usize = (3 * PATCH * PATCH).next_multiple_of(16);
const MEAN: [f64; 3] = [0.48145466, 0.4578275, 0.40821073];
const STD: [f64; 3] = [0.26862954, 0.26130258, 0.27577711];

/// What one layout calls the tower's tensors.
struct Names {
    patches: &'static str,
    class: &'static str,
    positions: &'static str,
    pre_norm: &'static str,
    layers: &'static str,
    norms: [&'static str; 2],
    qkv: &'static [&'static str],
    out: &'static str,
    mlp: [&'static str; 2],
}

const WAN: Names = Names {
    patches: "patch_embedding",
    class: "cls_embedding",
    positions: "pos_embedding",
    pre_norm: "pre_norm",
    layers: "transformer",
    norms: ["norm1", "norm2"],
    qkv: &["attn.to_qkv"],
    out: "attn.proj",
    mlp: ["mlp.0", "mlp.2"],
};

const TRANSFORMERS: Names = Names {
    patches: "embeddings.patch_embedding",
    class: "embeddings.class_embedding",
    positions: "embeddings.position_embedding.weight",
    pre_norm: "pre_layrnorm",
    layers: "encoder.layers",
    norms: ["layer_norm1", "layer_norm2"],
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    out: "self_attn.out_proj",
    mlp: ["mlp.fc1", "mlp.fc2"],
};

/// The sizes of a CLIP vision tower.
#[derive(Clone, Copy)]
pub struct ClipConfig {
    /// The width of a token.
    pub width: usize,
    /// The class token and the patches.
    pub tokens: usize,
    mlp_width: usize,
    layers: usize,
    names: &'static Names,
}

/// The tower without its last layer and its final norm.
pub struct ClipVision {
    config: ClipConfig,
    patch_embedding: Linear,
    class_embedding: Tensor,
    position_embedding: Tensor,
    pre_norm: LayerNorm,
    layers: Vec<Layer>,
}

struct Layer {
    norms: [LayerNorm; 2],
    qkv: Linear,
    out: Linear,
    mlp: [Linear; 2],
}

impl ClipConfig {
    /// What files put before the tower's names, for [`Checkpoint::new`] to take off.
    pub const PREFIXES: [&str; 2] = ["visual.", "vision_model."];

    /// Reads the sizes from the tensors, whose names are those of Wan or of `transformers`, less [`Self::PREFIXES`].
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let names = if checkpoint.has(WAN.positions) { &WAN } else { &TRANSFORMERS };
        let Names { patches, positions, layers, mlp, .. } = names;
        let [width, ..] = checkpoint.shape::<4>(&format!("{patches}.weight"))?;
        let table = &checkpoint.file.tensors[checkpoint.stored_name(positions)?].0;
        let tokens = table.iter().rev().nth(1).copied().unwrap_or(0);
        ensure!(
            width.is_multiple_of(HEAD_SIZE) && tokens > 1 && (tokens - 1).isqrt().pow(2) == tokens - 1,
            BadFile,
            "{} is not CLIP ViT-H/14: it has a width of {width} and {tokens} positions",
            checkpoint.file.path
        );
        let [mlp_width, _] = checkpoint.shape(&format!("{layers}.0.{}.weight", mlp[0]))?;
        Ok(Self { width, tokens, mlp_width, layers: checkpoint.count_layers(&format!("{layers}.")), names })
    }

    /// The side of the square image that the tower takes, in pixels.
    pub fn side(&self) -> usize {
        (self.tokens - 1).isqrt() * PATCH
    }
}

impl Layer {
    fn load(loader: &Loader, ClipConfig { width, mlp_width, names, .. }: ClipConfig) -> Result<Self> {
        let parts: Vec<_> = names.qkv.iter().map(|name| (*name, 3 * width / names.qkv.len())).collect();
        let qkv = FusedLinear { parts: &parts, inputs: &[width], biased: true, ..FusedLinear::default() };
        let [first, second] = names.norms.map(|name| LayerNorm::load(&loader.at(name), width, EPSILON));
        Ok(Self {
            norms: [first?, second?],
            qkv: Linear::load_fused(loader, qkv)?,
            out: Linear::load(&loader.at(names.out), &[width, width])?,
            mlp: Linear::load_pair(loader, names.mlp, [width, mlp_width, width])?,
        })
    }
}

impl ClipVision {
    /// Reads the tower through a loader at the checkpoint's root.
    pub fn load(loader: &Loader, config @ ClipConfig { width, tokens, names, .. }: ClipConfig) -> Result<Self> {
        let patch_embedding = Linear::load_unbiased(&loader.at(names.patches), &[width, 3, PATCH, PATCH])?;
        let layer = |loader: &Loader| Layer::load(loader, config);
        Ok(Self {
            config,
            patch_embedding: patch_embedding.padded(loader, PATCH_WIDTH)?,
            class_embedding: loader.floats(names.class, &[1, 1, width])?,
            position_embedding: loader.floats(names.positions, &[1, tokens, width])?,
            pre_norm: LayerNorm::load(&loader.at(names.pre_norm), width, EPSILON)?,
            layers: loader.layers("loading the image encoder", names.layers, config.layers - 1, layer)?,
        })
    }

    /// Encodes `pixels`, `[3, side, side]` from −1 to 1. Returns the input of the last layer, `[tokens, width]`, in scratch memory.
    pub fn encode(&self, context: &Context, pixels: &[f32]) -> Result<Tensor> {
        let (ClipConfig { width, tokens, .. }, side) = (self.config, self.config.side());
        ensure!(pixels.len() == 3 * side * side, InvalidArgument, "CLIP takes an image of {side}x{side}");
        let mut patches = vec![0.0; (tokens - 1) * PATCH_WIDTH];
        for (index, pixel) in pixels.iter().enumerate() {
            let (colour, y, x) = (index / (side * side), index / side % side, index % side);
            let (patch, place) =
                (y / PATCH * (side / PATCH) + x / PATCH, (colour * PATCH + y % PATCH) * PATCH + x % PATCH);
            patches[patch * PATCH_WIDTH + place] =
                (((f64::from(*pixel) + 1.0) / 2.0 - MEAN[colour]) / STD[colour]) as f32;
        }
        let patches = context.stage(&Tensor::from_f32(patches, &[tokens - 1, PATCH_WIDTH]), context.dtype())?;
        let embedded = context.scratch(Dtype::F32, &[tokens, width])?;
        context.copy(&self.class_embedding.reshape(&[width]), &embedded.at(0, 0))?;
        context.copy(&self.patch_embedding.apply(context, &patches)?, &embedded.slice(0, 1..tokens))?;
        let placed = context.activations(&[tokens, width])?;
        combine(context, &[(1.0, &embedded), (1.0, &self.position_embedding)], &placed)?;

        let normalize = |x: &Tensor, norm: &LayerNorm| Residual::new(x.clone()).normalize(context, norm.norm());
        let x = normalize(&placed, &self.pre_norm)?;
        for layer in &self.layers {
            context.check_cancelled()?;
            let h = normalize(&x, &layer.norms[0])?;
            let qkv = layer.qkv.apply(context, &h)?.reshape(&[tokens, 3, width / HEAD_SIZE, HEAD_SIZE]);
            let keys = vec![Extent::new(qkv.at(1, 1), qkv.at(1, 2))];
            context.attend(&Attention::new(qkv.at(1, 0), keys, h.split(1, HEAD_SIZE)))?;
            layer.out.add_into(context, &h, &x)?;
            let hidden = layer.mlp[0].apply_with_exact_gelu(context, &normalize(&x, &layer.norms[1])?)?;
            layer.mlp[1].add_into(context, &hidden, &x)?;
        }
        Ok(x)
    }
}
