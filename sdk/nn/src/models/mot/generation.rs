//! Latent tokens: their grid, their embedding, and the projection from hidden states back to velocities.

use super::{Expert, MotConfig};
use crate::image_io::LatentSpace;
use crate::llm::Position;
use crate::{Linear, Loader, Norm, Residual, add_gathered, stage_indices, timestep_features};
use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::ops::Range;

const TIME_FEATURES: usize = 256;

/// The frames, rows and columns of tokens.
#[derive(Clone, Copy)]
pub struct Grid(pub [usize; 3]);

/// How an image's latents are cut into tokens.
#[derive(Clone, Copy)]
pub struct LatentConfig {
    /// The latents' channels.
    pub channels: usize,
    /// Pixels to a latent point, on each side.
    pub downsample: usize,
    /// Latent points to a token, on each side.
    pub patch: usize,
}

/// The position embeddings of latent tokens. Token (frame, row, column) has the entry `(frame · side + row) · side +
/// column`.
#[derive(Clone, Copy)]
pub struct PositionTable {
    /// The frames that it covers.
    pub frames: usize,
    /// The rows, and the columns, of each frame.
    pub side: usize,
    /// Whether it is the checkpoint's tensor [`Self::NAME`]. Otherwise an entry is the sinusoids of its three coordinates.
    pub is_stored: bool,
}

impl Grid {
    /// The number of tokens.
    pub fn tokens(self) -> usize {
        self.0.iter().product()
    }

    fn coordinates(self) -> impl Iterator<Item = [usize; 3]> {
        let [_, rows, columns] = self.0;
        (0..self.tokens()).map(move |token| [token / (rows * columns), token / columns % rows, token % columns])
    }

    /// The RoPE positions of a latent that starts at `start`, with its two delimiters.
    pub fn positions(self, config: &MotConfig, start: usize) -> Vec<Position> {
        if !config.rope.multimodal {
            return vec![[start; 3]; self.tokens() + 2];
        }
        let inner = self.coordinates().map(|place| offsets(config, place).map(|offset| start + 1 + offset));
        [[start; 3]].into_iter().chain(inner).chain([[self.closing_position(config, start); 3]]).collect()
    }

    /// Under multimodal RoPE, the position of the closing delimiter of a grid that opens at `start`.
    pub fn closing_position(self, config: &MotConfig, start: usize) -> usize {
        start + 2 + offsets(config, self.0.map(|side| side - 1)).into_iter().fold(0, usize::max)
    }
}

/// How far a token's position lies from that of its grid's first.
fn offsets(config: &MotConfig, [frame, row, column]: [usize; 3]) -> Position {
    [config.frame_distance * frame, row, column]
}

impl PositionTable {
    /// The tensor of a stored table.
    pub const NAME: &str = "latent_pos_embed.pos_embed";

    /// The number of entries.
    pub fn entries(self) -> usize {
        self.frames * self.side * self.side
    }

    /// A token's entry. A column beyond `side` wraps into the next row.
    pub fn entry(self, [frame, row, column]: [usize; 3]) -> usize {
        (frame * self.side + row) * self.side + column
    }

    /// A computed table is kept as a row for each frame, then each row, then each column, and an entry is the sum of
    /// three. Each of those has its sinusoids in a third of the channels, and zeros in the others.
    fn load(self, loader: &Loader, width: usize) -> Result<Tensor> {
        if self.is_stored {
            return loader.matrix(Self::NAME, &[self.entries(), width]);
        }
        let (third, firsts) = (width / 6 * 2, self.first_rows());
        loader.constant([firsts[2] + self.side, width], |row, channel| {
            let axis = firsts.iter().filter(|first| **first <= row).count() - 1;
            let channels = axis * third..if axis == 2 { width } else { (axis + 1) * third };
            if !channels.contains(&channel) {
                return 0.0;
            }
            let (index, half) = (channel - channels.start, channels.len() / 2);
            let angle = (row - firsts[axis]) as f64 * 10000f64.powf(-((index % half) as f64) / half as f64);
            (if index < half { angle.sin() } else { angle.cos() }) as f32
        })
    }

    fn first_rows(self) -> [usize; 3] {
        [0, self.frames, self.frames + self.side]
    }

    /// Adds an entry of the loaded `table` to each row of `out`.
    fn add(self, context: &Context, table: &Tensor, entries: &[usize], out: &Tensor) -> Result<()> {
        let add = |row_of: &dyn Fn(usize) -> usize| {
            add_gathered(
                context,
                table,
                &stage_indices(context, entries.iter().map(|entry| row_of(*entry)), None)?,
                out,
            )
        };
        if self.is_stored {
            return add(&|entry| entry);
        }
        let (side, firsts) = (self.side, self.first_rows());
        (0..3).try_for_each(|axis| {
            add(&|entry| firsts[axis] + [entry / side / side, entry / side % side, entry % side][axis])
        })
    }
}

impl LatentConfig {
    /// The form of the VAE's latents.
    pub fn space(self) -> LatentSpace {
        LatentSpace { channels: self.channels, downsample: self.downsample }
    }

    /// The values of a token.
    pub fn token_width(self) -> usize {
        self.patch * self.patch * self.channels
    }

    /// Pixels to a token, on each side.
    pub fn stride(self) -> usize {
        self.patch * self.downsample
    }

    /// `[frames, channels, height, width]` of a grid's latent.
    pub fn latent_shape(self, Grid([frames, rows, columns]): Grid) -> [usize; 4] {
        [frames, self.channels, rows * self.patch, columns * self.patch]
    }

    /// Views such latents as `[frame, row, column, y, x, channel]`, which is the order of their tokens.
    pub fn by_token(self, latents: &Tensor) -> Tensor {
        latents.split(3, self.patch).split(2, self.patch).permute(&[0, 2, 4, 3, 5, 1])
    }
}

/// The weights that only image generation needs: the generation expert, and the layers before and after it.
pub struct Generation {
    /// The generation expert.
    pub expert: Expert,
    positions: PositionTable,
    input: Linear,
    time: [Linear; 2],
    table: Tensor,
    output: Linear,
}

impl Generation {
    /// The parts of the names of the tensors that it reads.
    pub const TENSORS: [&str; 5] = ["_moe_gen", "vae2llm.", "llm2vae.", "time_embedder.", "latent_pos_embed."];

    /// Reads the weights, for latent tokens of this form.
    pub fn load(loader: &Loader, config: &MotConfig, latent: LatentConfig, positions: PositionTable) -> Result<Self> {
        let (width, token_width) = (config.width, latent.token_width());
        let giving_f32 = |name: &str, outputs, inputs| {
            Linear::load_with_output_type(&loader.at(name), &[outputs, inputs], Dtype::F32)
        };
        Ok(Self {
            expert: Expert::load(loader, config, "_moe_gen", "loading the generation expert")?,
            positions,
            input: giving_f32("vae2llm", width, token_width)?,
            time: [
                giving_f32("time_embedder.mlp.0", width, TIME_FEATURES)?,
                giving_f32("time_embedder.mlp.2", width, width)?,
            ],
            table: positions.load(loader, width)?,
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
        let rows = self.input.apply(context, &context.stage(&tokens.slice(0, shard.clone()), context.dtype())?)?;
        let features = context.stage(&timestep_features(&[time.into(), 0.0], TIME_FEATURES), context.dtype())?;
        let hidden =
            Residual::new(self.time[0].apply(context, &features)?).normalize(context, Norm::default().then_silu())?;
        let which =
            stage_indices(context, shard.clone().map(|token| usize::from(frozen.get(token) == Some(&true))), None)?;
        add_gathered(context, &self.time[1].apply(context, &hidden)?, &which, &rows)?;
        let places = grid.coordinates().take(shard.end).skip(shard.start);
        let entries: Vec<usize> = places.map(|place| self.positions.entry(place)).collect();
        self.positions.add(context, &self.table, &entries, &rows).map(|()| rows)
    }

    /// `llm2vae`, from the hidden states after the final norm.
    pub fn velocity_into(&self, context: &Context, rows: &Tensor, out: &Tensor) -> Result<()> {
        self.output.apply_into(context, rows, out)
    }
}
