//! The SigLIP ViT, and the connector that projects its output to the transformer's width.

use crate::config::VisionConfig;
use rillet_nn::{Linear, Loader, Siglip, add_gathered, stage_indices};
use rillet_sdk::{Context, Result, Tensor, ensure};

pub struct Vision {
    config: VisionConfig,
    patch_embedding: Linear,
    position_embedding: Tensor,
    tower: Siglip,
    connector: [Linear; 2],
    llm_positions: Tensor,
}

impl VisionConfig {
    /// The patches down and across an image of this size.
    pub fn grid(self, [height, width]: [usize; 2]) -> Result<[usize; 2]> {
        let most = self.side * self.patch;
        ensure!(
            height.max(width) <= most,
            InvalidArgument,
            "the vision encoder would get {width}x{height}, and its limit is {most} a side; lower `vit_size`"
        );
        Ok([height / self.patch, width / self.patch])
    }
}

impl Vision {
    pub fn load(loader: &Loader, config: VisionConfig, llm_width: usize) -> Result<Self> {
        let (vit, VisionConfig { patch, side, .. }, width) =
            (loader.at("vit_model.vision_model"), config, config.tower.width);
        Ok(Self {
            config,
            patch_embedding: Linear::load(&vit.at("embeddings.patch_embedding"), &[width, 3 * patch * patch])?,
            position_embedding: vit.matrix("embeddings.position_embedding.weight", &[side * side, width])?,
            tower: Siglip::load(&vit, config.tower)?,
            connector: Linear::load_pair(&loader.at("connector"), ["fc1", "fc2"], [width, llm_width, llm_width])?,
            llm_positions: loader.matrix("vit_pos_embed.pos_embed", &[side * side, llm_width])?,
        })
    }

    /// From floats `[H, W, 3]`, writes a token to `out` for each patch.
    pub fn encode(&self, context: &Context, pixels: &Tensor, out: &Tensor) -> Result<()> {
        let (_range, VisionConfig { patch, side, .. }) = (context.trace(c"vision encoder"), self.config);
        let [rows, columns] = self.config.grid([pixels.shape()[0], pixels.shape()[1]])?;
        let places =
            stage_indices(context, (0..rows * columns).map(|index| index / columns * side + index % columns), None)?;
        let patches =
            context.stage(&pixels.split(1, patch).split(0, patch).permute(&[0, 2, 1, 3, 4]), context.dtype())?;
        let x = self.patch_embedding.apply(context, &patches.reshape(&[rows * columns, 3 * patch * patch]))?;
        add_gathered(context, &self.position_embedding, &places, &x)?;
        let h = self.tower.encode(context, &x, rows * columns)?;
        let hidden = if self.config.exact_gelu {
            self.connector[0].apply_with_exact_gelu(context, &h)?
        } else {
            self.connector[0].apply_with_gelu(context, &h)?
        };
        self.connector[1].apply_into(context, &hidden, out)?;
        add_gathered(context, &self.llm_positions, &places, out)
    }
}
