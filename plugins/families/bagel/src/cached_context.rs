//! A context: its KV cache, each token's position, and where its images lie.

use crate::Bagel;
use crate::config::Config;
use crate::items::Image;
use rillet_nn::llm::{Fingerprint, KvContext, TOKEN_BITS, integers, pair, refuse_unused};
use rillet_nn::mot::MotModel;
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, bail, ensure, numbers, plain};

const MAX_POSITION: usize = 1_000_000_000;
/// An export's `tokens` has this for each token of an image, and such a token is imported with the label below.
const IMAGE_TOKEN: i64 = -1;
const IMPORTED_IMAGE: u64 = 1 << TOKEN_BITS;

pub struct CachedContext {
    pub kv: KvContext,
    /// Each token's RoPE position. The tokens of one image block share one.
    pub positions: Vec<usize>,
    /// The index of each image's last token, and the image's height and width.
    pub images: Vec<(usize, [usize; 2])>,
    /// The same index for each image whose pixels are known, so that an image request can put it through the VAE.
    pub pixels: Vec<(usize, Image)>,
}

/// A text token's label is just its id.
pub fn is_text(label: u64) -> bool {
    label >> TOKEN_BITS == 0
}

fn are_sane(positions: &[usize]) -> bool {
    positions.is_sorted() && positions.last().is_none_or(|last| *last < MAX_POSITION)
}

impl CachedContext {
    pub fn new(context: &Context, config: &Config) -> Result<Self> {
        let kv = KvContext::new(context, config.llm.kv_layout())?;
        Ok(Self { kv, positions: Vec::new(), images: Vec::new(), pixels: Vec::new() })
    }

    pub fn fork(&self, context: &Context) -> Result<Self> {
        let (positions, images, pixels) = (self.positions.clone(), self.images.clone(), self.pixels.clone());
        Ok(Self { kv: self.kv.fork(context)?, positions, images, pixels })
    }

    pub fn save(&self) -> Result<Map> {
        let pixels = self.pixels.iter().map(|(index, image)| Ok(image.save()?.with("row", *index)));
        Ok(self
            .kv
            .save()
            .with("positions", numbers(&self.positions, Dtype::I64))
            .with("pictures", plain(&self.images))
            .with("pixels", pixels.collect::<Result<Vec<_>>>()?))
    }

    pub fn restore(context: &Context, model: &Bagel, state: Saved) -> Result<Self> {
        let kv = KvContext::restore(context, model.config.llm.kv_layout(), state)?;
        let positions = state.numbers("positions", Dtype::I64)?;
        state.check("positions", positions.len() == kv.token_count() && are_sane(&positions))?;
        let image = |saved: Saved| Ok((saved.plain("row")?, Image::restore(context, model, saved)?));
        let pixels = state.parts("pixels").into_iter().map(image).collect::<Result<_>>()?;
        let cached = Self { kv, positions, images: state.plain("pictures")?, pixels };
        cached.check_capacity(model, 0).map(|()| cached)
    }

    pub fn token_count(&self) -> usize {
        self.positions.len()
    }

    /// The RoPE position of the next token.
    pub fn position(&self) -> usize {
        self.positions.last().map_or(0, |last| last + 1)
    }

    pub fn check_capacity(&self, model: &Bagel, count: usize) -> Result<()> {
        model.check_capacity(self.token_count(), count)
    }

    /// Notes that the latest tokens are this image.
    pub fn mark_image(&mut self, image: &Image) {
        self.images.push((self.token_count() - 1, image.sizes.base));
        self.pixels.push((self.token_count() - 1, image.clone()));
    }

    /// Whether the first `length` tokens hold an image, which is the only thing whose tokens share a position.
    pub fn has_image(&self, length: usize) -> bool {
        self.positions[..length].windows(2).any(|two| two[0] == two[1])
    }

    pub fn image_size(&self) -> Option<[usize; 2]> {
        self.images.last().map(|(_, size)| *size)
    }

    /// Goes back to an earlier length.
    pub fn rewind(&mut self, length: usize) {
        self.positions.truncate(length);
        self.images.retain(|(index, _)| *index < length);
        self.pixels.retain(|(index, _)| *index < length);
        self.kv.rewind(length);
    }

    pub fn truncate(&mut self, context: &Context, length: usize) -> Result<()> {
        ensure!(
            length <= self.token_count(),
            InvalidArgument,
            "the cache has {} tokens, so {length} cannot be kept",
            self.token_count()
        );
        if let Some(position) = self.positions.get(length) {
            let [first, end] =
                [*position, position + 1].map(|bound| self.positions.partition_point(|other| *other < bound));
            ensure!(
                first == length,
                InvalidArgument,
                "row {length} is within an image, whose tokens attend to one another; keep {first} or {end}"
            );
        }
        self.rewind(length);
        self.kv.truncate(context, length)
    }

    pub fn describe(&self) -> Map {
        Map::new().with("length", self.token_count()).with("position", self.position())
    }

    pub fn export(&self, context: &Context) -> Result<Map> {
        let positions = Tensor::from_vec(self.positions.clone(), Dtype::I64, &[self.token_count()]);
        let token = |label: &u64| if is_text(*label) { *label as i64 } else { IMAGE_TOKEN };
        let images = self.images.iter().flat_map(|(index, [height, width])| [*index, *height, *width]).collect();
        Ok(self
            .kv
            .export(context)?
            .with(
                "tokens",
                Tensor::from_vec(self.kv.labels().iter().map(token).collect(), Dtype::I64, &[self.token_count()]),
            )
            .with("pictures", Tensor::from_vec(images, Dtype::I64, &[self.images.len(), 3]))
            .with("positions", positions)
            .with("picture_size", self.image_size().map(Vec::from)))
    }

    /// Builds a context from options as `export` gives them. Without those options it is empty.
    pub fn import(context: &Context, model: &Bagel, options: &Map) -> Result<Self> {
        let mut cached = Self::new(context, &model.config)?;
        cached.kv.salt = Fingerprint::salt(options);
        if ["keys", "values", "positions", "position"].iter().all(|name| options.get(name).is_none()) {
            return refuse_unused(options, &["tokens", "pictures", "picture_size"], "without `keys`").map(|()| cached);
        }
        let length = cached.kv.check_import(context, options)?;
        cached.check_capacity(model, length)?;
        let positions: Vec<usize> = match (options.tensor("positions"), options.count("position")) {
            (Some(given), None) if given.dtype() == Dtype::I64 && given.shape() == [length] => {
                context.to_host(given, Dtype::I64)?.to_vec()
            }
            // Each token then has a position of its own, so all are text.
            (None, Some(next)) if next == length => (0..length).collect(),
            (None, Some(next)) if length > 0 => vec![next - 1; length],
            _ => bail!(InvalidArgument, "with `keys`, give either `positions` as i64 [{length}] or `position`"),
        };
        ensure!(are_sane(&positions), InvalidArgument, "`positions` must never fall, and lie from 0 to {MAX_POSITION}");
        let known = IMAGE_TOKEN..model.config.llm.vocabulary as i64;
        let tokens = options.tensor("tokens").map(|given| integers(context, "tokens", given, &[length], known));
        let label = |token| if token == IMAGE_TOKEN { IMPORTED_IMAGE } else { token as u64 };
        // Tokens that came without `positions` cannot be told apart, whatever their tokens.
        let tokens = tokens.transpose()?.filter(|_| options.get("position").is_none()).unwrap_or(vec![0; length]);
        cached.kv.import(context, options, tokens.into_iter().map(label).collect())?;
        cached.positions = positions;
        if let Some(given) = options.tensor("pictures") {
            let shape = [given.shape().first().copied().unwrap_or(1), 3];
            let numbers = integers(context, "pictures", given, &shape, 1..MAX_POSITION as i64)?;
            let image = |[index, height, width]: &[i64; 3]| (*index as usize, [*height as usize, *width as usize]);
            cached.images = numbers.as_chunks().0.iter().map(image).collect();
            let last_indices = cached.images.iter().map(|(index, _)| *index).chain([length]);
            ensure!(
                last_indices.is_sorted_by(|index, next| index < next),
                InvalidArgument,
                "the token indices in `pictures` must rise, and lie below {length}"
            );
        } else if options.get("picture_size").is_some() {
            // Only an image's tokens share a position.
            let last = cached.positions.windows(2).rposition(|two| two[0] == two[1]).map_or(0, |index| index + 1);
            let size = pair(options, "picture_size")?.map(|side| side as usize);
            cached.images.extend((length > 0).then_some((last, size)));
        }
        Ok(cached)
    }
}
