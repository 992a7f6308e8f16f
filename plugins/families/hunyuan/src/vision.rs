//! SigLIP 2 at an image's own aspect ratio, and the aligner that projects its output to the transformer's width.

use crate::config::VisionConfig;
use crate::reference::Reference;
use rillet_nn::{Filter, Linear, Loader, Siglip, gather, stage_indices};
use rillet_sdk::{Context, Dtype, Matmul, Result, Tensor, try_filled};

pub struct Vision {
    config: VisionConfig,
    patch_embedding: Linear,
    /// f32 `[side², width]`
    position_embedding: Tensor,
    tower: Siglip,
    aligner: [Linear; 2],
}

/// Host f32 `[rows, side²]`: how much of each stored position each patch takes. Tokens beyond the grid repeat the
/// first.
fn resampling(side: usize, [down, across]: [usize; 2], tokens: usize) -> Result<Tensor> {
    let mut weights = try_filled(0.0, tokens * side * side)?;
    for (row, weights) in weights.chunks_mut(side * side).enumerate() {
        let patch = if row < down * across { row } else { 0 };
        let ((top, ys), (left, xs)) =
            (Filter::Triangle.taps(side, down, patch / across), Filter::Triangle.taps(side, across, patch % across));
        for (y, of_y) in (top..).zip(ys) {
            (left..).zip(&xs).for_each(|(x, of_x)| weights[y * side + x] = (of_y * of_x) as f32);
        }
    }
    Ok(Tensor::from_f32(weights, &[tokens, side * side]))
}

impl Vision {
    pub fn load(loader: &Loader, config: VisionConfig, llm_width: usize) -> Result<Self> {
        let (vit, VisionConfig { patch, side, tower, .. }) = (loader.at("vision_model"), config);
        Ok(Self {
            config,
            patch_embedding: Linear::load(&vit.at("embeddings.patch_embedding"), &[tower.width, 3 * patch * patch])?,
            position_embedding: vit.floats("embeddings.position_embedding.weight", &[side * side, tower.width])?,
            tower: Siglip::load(&vit, tower)?,
            aligner: Linear::load_pair(
                &loader.at("vision_aligner.layers"),
                ["0", "2"],
                [tower.width, llm_width, llm_width],
            )?,
        })
    }

    /// Writes all of an image's ViT tokens. The padding tokens are equal, so only one of them is computed.
    pub fn encode(&self, context: &Context, reference: &Reference, out: &Tensor) -> Result<()> {
        let (_range, VisionConfig { patch, side, tower, tokens }) = (context.trace(c"vision encoder"), self.config);
        let count = reference.layout.patches.iter().product::<usize>();
        let (weights, positions) = (
            resampling(side, reference.layout.patches, count + 1)?,
            context.scratch(Dtype::F32, &[count + 1, tower.width])?,
        );
        context.matmul(Matmul::new(
            &context.stage(&weights, Dtype::F32)?,
            &self.position_embedding.permute(&[1, 0]),
            &positions,
        ))?;
        let x = context.stage(&positions, context.dtype())?;
        self.patch_embedding.add_into(
            context,
            &context.stage(&reference.patches(context, patch, count + 1)?, context.dtype())?,
            &x,
        )?;
        let h = self.tower.encode(context, &x, count)?;
        if !reference.encodes_padding {
            context.zero(&h.slice(0, count..count + 1))?;
        }
        let aligned = self.aligner[1].apply(context, &self.aligner[0].apply_with_exact_gelu(context, &h)?)?;
        gather(context, &aligned, &stage_indices(context, (0..tokens).map(|row| row.min(count)), None)?, out)
    }
}
