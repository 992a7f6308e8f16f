//! Latent tokens: their grid, their embedding, and the projection from hidden states back to velocities.

use crate::config::{Config, LatentConfig};

use rillet_nn::llm::Position;
use rillet_nn::mot::Expert;
use rillet_nn::{Checkpoint, Linear, Loader, Norm, Residual, add_gathered, stage_indices, timestep_features};
use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};
use std::ops::Range;

const TIME_FEATURES: usize = 256;
const TABLE: &str = "latent_pos_embed.pos_embed";

/// The frames, rows and columns of tokens.
#[derive(Clone, Copy)]
pub struct Grid(pub [usize; 3]);

/// How latents are cut into tokens, and the largest grid that the position table covers.
#[derive(Clone, Copy)]
pub struct LatentLayout {
    pub config: LatentConfig,
    side: usize,
    frames: usize,
}

impl Grid {
    pub fn tokens(self) -> usize {
        self.0.iter().product()
    }

    fn coordinates(self) -> impl Iterator<Item = [usize; 3]> {
        let [_, rows, columns] = self.0;
        (0..self.tokens()).map(move |token| [token / (rows * columns), token / columns % rows, token % columns])
    }

    /// The RoPE positions of a latent that starts at `start`, with its two delimiters.
    pub fn positions(self, start: usize, multimodal: bool) -> Vec<Position> {
        if !multimodal {
            return vec![[start; 3]; self.tokens() + 2];
        }
        let inner =
            self.coordinates().map(|[frame, row, column]| [2 * frame, row, column].map(|offset| start + 1 + offset));
        let [frames, rows, columns] = self.0;
        let close = start + 2 + (2 * (frames - 1)).max(rows - 1).max(columns - 1);
        [[start; 3]].into_iter().chain(inner).chain([[close; 3]]).collect()
    }
}

impl LatentLayout {
    pub fn read(checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        let (latent, [rows, _]) = (config.latent()?, checkpoint.shape(TABLE)?);
        // The config's side is stale in the release.
        let side = if config.llm.rope.multimodal { latent.stated_side } else { rows.isqrt() };
        let whole = if config.llm.rope.multimodal { rows.is_multiple_of(side * side) } else { rows == side * side };
        ensure!(
            whole,
            BadFile,
            "{}: the {rows} rows of `{TABLE}` are not squares of side {side}",
            checkpoint.file.path
        );
        Ok(Self { config: latent, side, frames: rows / (side * side) })
    }

    pub fn largest_side(self) -> usize {
        self.side * self.config.stride()
    }

    /// The token grid of an image. Each side, in pixels, is rounded down to whole tokens.
    pub fn grid(self, frames: usize, [height, width]: [usize; 2]) -> Result<Grid> {
        let (stride, most) = (self.config.stride(), self.frames);
        let [rows, columns] = [height, width].map(|side| (side / stride).max(1));
        ensure!(
            rows.max(columns) <= self.side,
            InvalidArgument,
            "the size {width}x{height} is past the position table; the limit is {} a side",
            self.largest_side()
        );
        ensure!(frames <= most, InvalidArgument, "{frames} frames are past the position table; the limit is {most}");
        Ok(Grid([frames, rows, columns]))
    }

    /// `[frames, channels, height, width]` of a grid's latent.
    pub fn latent_shape(self, Grid([frames, rows, columns]): Grid) -> [usize; 4] {
        [frames, self.config.channels, rows * self.config.patch, columns * self.config.patch]
    }

    /// Views such latents as `[frame, row, column, y, x, channel]`, which is the order of their tokens.
    pub fn by_token(self, latents: &Tensor) -> Tensor {
        latents.split(3, self.config.patch).split(2, self.config.patch).permute(&[0, 2, 4, 3, 5, 1])
    }
}

/// The weights that only image generation needs: the generation expert, and the layers before and after it.
pub struct Generation {
    pub expert: Expert,
    latent_layout: LatentLayout,
    input: Linear,
    time: [Linear; 2],
    table: Tensor,
    output: Linear,
}

impl Generation {
    pub fn load(loader: &Loader, config: &Config, latent_layout: LatentLayout) -> Result<Self> {
        let (width, token_width) = (config.llm.width, latent_layout.config.token_width());
        let giving_f32 = |name: &str, outputs, inputs| {
            Linear::load_with_output_type(&loader.at(name), &[outputs, inputs], Dtype::F32)
        };
        Ok(Self {
            expert: Expert::load(loader, &config.llm, "_moe_gen", "loading the generation expert")?,
            latent_layout,
            input: giving_f32("vae2llm", width, token_width)?,
            time: [
                giving_f32("time_embedder.mlp.0", width, TIME_FEATURES)?,
                giving_f32("time_embedder.mlp.2", width, width)?,
            ],
            table: loader.matrix(TABLE, &[latent_layout.frames * latent_layout.side * latent_layout.side, width])?,
            output: giving_f32("llm2vae", token_width, width)?,
        })
    }

    /// `vae2llm(token) + time embedding + position embedding` in f32, for a shard of `tokens`, which is `[tokens, token
    /// width]`. Frozen tokens are at time 0.
    pub fn embed(
        &self,
        context: &Context,
        grid: Grid,
        tokens: &Tensor,
        shard: Range<usize>,
        time: f32,
        frozen: &[bool],
    ) -> Result<Tensor> {
        let (rows, side) = (
            self.input.apply(context, &context.stage(&tokens.slice(0, shard.clone()), context.dtype())?)?,
            self.latent_layout.side,
        );
        let features = context.stage(&timestep_features(&[time.into(), 0.0], TIME_FEATURES), context.dtype())?;
        let hidden =
            Residual::new(self.time[0].apply(context, &features)?).normalize(context, Norm::default().then_silu())?;
        let which =
            stage_indices(context, shard.clone().map(|token| usize::from(frozen.get(token) == Some(&true))), None)?;
        add_gathered(context, &self.time[1].apply(context, &hidden)?, &which, &rows)?;
        let coordinates = stage_indices(
            context,
            grid.coordinates()
                .take(shard.end)
                .skip(shard.start)
                .map(|[frame, row, column]| (frame * side + row) * side + column),
            None,
        )?;
        add_gathered(context, &self.table, &coordinates, &rows).map(|()| rows)
    }

    /// `llm2vae`, from the hidden states after the final norm.
    pub fn velocity_into(&self, context: &Context, rows: &Tensor, out: &Tensor) -> Result<()> {
        self.output.apply_into(context, rows, out)
    }
}
