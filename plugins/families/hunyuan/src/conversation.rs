//! A request's inputs: a system prompt, and turns of texts and images.

use crate::Hunyuan;
use crate::reference::{Layout, Reference};
use crate::sizes::{Resolution, aspect};
use rillet_nn::llm::ControlTokens;
use rillet_sdk::{Context, Map, Result, Saved, bail, ensure};
use std::sync::Arc;

const MAX_IMAGES: usize = 3;
/// Aspect ratios that differ by less count as the same.
const ASPECT_TOLERANCE: f64 = 0.01;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    User,
    Assistant,
}

pub enum Segment {
    Text(String),
    /// Without pixels, an image only takes up its tokens in a sequence.
    Image(Layout, Option<Arc<Reference>>),
}

pub struct Conversation {
    pub system: String,
    /// The last segment is the user's.
    pub segments: Vec<(Role, Segment)>,
    pub drop_think: bool,
    /// Whether the user's texts may hold control tokens.
    pub control: ControlTokens,
}

impl Segment {
    pub fn image(reference: Reference) -> Self {
        Self::Image(reference.layout, Some(reference.into()))
    }
}

impl Conversation {
    /// From `items`, `image`, `image_sizes` and `prompt`, in that order.
    pub fn read(context: &Context, model: &Hunyuan, options: &Map) -> Result<Self> {
        let (segments, system) = (Self::read_segments(context, model, options)?, model.presets.choose(options)?);
        Ok(Self { system, segments, drop_think: options.flag("drop_think"), control: ControlTokens::read(options) })
    }

    /// The saved `items` have the form of the option of that name. A sampler's images all have pixels.
    pub fn save(&self) -> Result<Map> {
        let item = |(role, segment): &(Role, Segment)| {
            let item = match segment {
                Segment::Text(text) => Map::new().with("text", text.as_str()),
                Segment::Image(_, reference) => {
                    reference.as_deref().map(Reference::as_item).transpose()?.unwrap_or_default()
                }
            };
            Ok(item.with("role", (*role == Role::Assistant).then_some("assistant")))
        };
        Ok(Map::new()
            .with("system", self.system.as_str())
            .with("items", self.segments.iter().map(item).collect::<Result<Vec<_>>>()?)
            .with("plain_text", self.control == ControlTokens::AsText))
    }

    pub fn restore(context: &Context, model: &Hunyuan, options: &Map, state: Saved) -> Result<Self> {
        let encoding = Map::new()
            .with("vit_padding", options.text("vit_padding"))
            .with("infer_align_image_size", options.flag("infer_align_image_size"));
        let items = state.over(&encoding, &["items"]);
        let segments = Self::read_segments(context, model, &items)?;
        // The tokens of state without this entry were made with control tokens allowed, whatever the option's default.
        let control = if state.0.flag("plain_text") { ControlTokens::AsText } else { ControlTokens::Allowed };
        Ok(Self { system: state.plain("system")?, segments, drop_think: options.flag("drop_think"), control })
    }

    fn read_segments(context: &Context, model: &Hunyuan, options: &Map) -> Result<Vec<(Role, Segment)>> {
        let alone = options.tensor("image").map(|image| Map::new().with("image", image.clone()));
        let (items, sizes): (Vec<&Map>, Vec<&Map>) =
            (options.maps("items").chain(&alone).collect(), options.maps("image_sizes").collect());
        let count = sizes.len() + items.iter().filter(|item| item.get("image").is_some()).count();
        ensure!(count <= MAX_IMAGES, InvalidArgument, "a request has {count} images; the most is {MAX_IMAGES}");
        let (mut segments, mut numbers) = (Vec::new(), 0..);
        for (index, item) in items.iter().enumerate() {
            let segment = match (item.text("text"), item.tensor("image")) {
                (Some(_), None) if item.get("noise").is_some() => {
                    bail!(InvalidArgument, "item {index}: `noise` is for an `image`, not for a `text`")
                }
                (Some(text), None) => Ok(Segment::Text(text.to_owned())),
                (None, Some(_)) => {
                    Reference::read(context, model, item, options, numbers.next().unwrap_or(0)).map(Segment::image)
                }
                _ => bail!(InvalidArgument, "item {index} must have either `text` or `image`"),
            };
            let role = if item.text("role") == Some("assistant") { Role::Assistant } else { Role::User };
            segments.push((role, segment.map_err(|error| error.within(format!("item {index}")))?));
        }
        for size in sizes {
            segments.push((
                Role::User,
                Segment::Image(
                    Layout::new(model, [size.need("height", Map::count)?, size.need("width", Map::count)?])?,
                    None,
                ),
            ));
        }
        segments.extend(options.text("prompt").map(|prompt| (Role::User, Segment::Text(prompt.to_owned()))));
        ensure!(
            matches!(segments.last(), Some((Role::User, _))),
            InvalidArgument,
            "give a `prompt`, or `items` that end with the user's turn"
        );
        Ok(segments)
    }

    pub fn first_image(&self) -> Option<Layout> {
        self.segments
            .iter()
            .find_map(|(_, segment)| if let Segment::Image(layout, _) = segment { Some(*layout) } else { None })
    }

    /// For `infer_align_image_size`: the size, of the base area, that gives an image of this resolution the shape of the
    /// first reference image that was stretched to it. None if there is none, or if it has that shape already.
    pub fn aligned_size(&self, model: &Hunyuan, resolution: Resolution) -> Option<[usize; 2]> {
        let size = self.segments.iter().find_map(|(_, segment)| match segment {
            Segment::Image(layout, _) if layout.resolution.row == resolution.row => Some(layout.size),
            _ => None,
        })?;
        let scale = model.config.base_size as f64 / ((size[0] * size[1]) as f64).sqrt();
        let differs = (aspect(size) - aspect(resolution.size)).abs() >= ASPECT_TOLERANCE;
        differs.then(|| size.map(|side| ((side as f64 * scale).round_ties_even() as usize).max(1)))
    }

    /// The resolution of the image to generate, from `height` and `width`.
    pub fn resolution(&self, model: &Hunyuan, options: &Map) -> Result<Resolution> {
        let [height, width] = self.first_image().map_or([model.config.base_size; 2], |layout| layout.size);
        Ok(model
            .resolutions()?
            .snap([options.count("height").unwrap_or(height), options.count("width").unwrap_or(width)]))
    }
}
