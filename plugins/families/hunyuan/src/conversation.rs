//! What a request says: a system prompt, and turns of texts and pictures.

use crate::Hunyuan;
use crate::reference::{Layout, Reference};
use crate::sizes::Resolution;
use rillet_nn::llm::ControlTokens;
use rillet_sdk::{Context, Map, Result, Saved, bail, ensure};
use std::sync::Arc;

const MOST_PICTURES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    User,
    Assistant,
}

pub enum Piece {
    Text(String),
    /// With no content, it only takes its room in a sequence.
    Picture(Layout, Option<Arc<Reference>>),
}

pub struct Conversation {
    pub system: String,
    /// The last is the user's.
    pub pieces: Vec<(Role, Piece)>,
    pub drop_think: bool,
    /// For the user's texts.
    pub control: ControlTokens,
}

impl Piece {
    pub fn picture(reference: Reference) -> Self {
        Self::Picture(reference.layout, Some(reference.into()))
    }
}

impl Conversation {
    /// From `items`, `image`, `image_sizes` and `prompt`, in that order.
    pub fn read(context: &Context, model: &Hunyuan, options: &Map) -> Result<Self> {
        let (pieces, system) = (Self::read_pieces(context, model, options)?, model.presets.choose(options)?);
        Ok(Self { system, pieces, drop_think: options.flag("drop_think"), control: ControlTokens::read(options) })
    }

    /// Its `items` are as the option of that name. A sampler's pictures all have content.
    pub fn save(&self) -> Result<Map> {
        let item = |(role, piece): &(Role, Piece)| {
            let item = match piece {
                Piece::Text(text) => Map::new().with("text", text.as_str()),
                Piece::Picture(_, reference) => {
                    reference.as_deref().map(Reference::as_item).transpose()?.unwrap_or_default()
                }
            };
            Ok(item.with("role", (*role == Role::Assistant).then_some("assistant")))
        };
        Ok(Map::new()
            .with("system", self.system.as_str())
            .with("items", self.pieces.iter().map(item).collect::<Result<Vec<_>>>()?)
            .with("plain_text", self.control == ControlTokens::AsText))
    }

    pub fn restore(context: &Context, model: &Hunyuan, options: &Map, state: Saved) -> Result<Self> {
        let items = state.over(&Map::new().with("vit_padding", options.text("vit_padding")), &["items"]);
        let pieces = Self::read_pieces(context, model, &items)?;
        // The rows of state without this entry were made with control tokens allowed, whatever the option's default.
        let control = if state.0.flag("plain_text") { ControlTokens::AsText } else { ControlTokens::Allowed };
        Ok(Self { system: state.plain("system")?, pieces, drop_think: options.flag("drop_think"), control })
    }

    fn read_pieces(context: &Context, model: &Hunyuan, options: &Map) -> Result<Vec<(Role, Piece)>> {
        let alone = options.tensor("image").map(|image| Map::new().with("image", image.clone()));
        let (items, sizes): (Vec<&Map>, Vec<&Map>) =
            (options.maps("items").chain(&alone).collect(), options.maps("image_sizes").collect());
        let count = sizes.len() + items.iter().filter(|item| item.get("image").is_some()).count();
        ensure!(count <= MOST_PICTURES, InvalidArgument, "a request has {count} pictures; the most is {MOST_PICTURES}");
        let (mut pieces, mut numbers) = (Vec::new(), 0..);
        for (index, item) in items.iter().enumerate() {
            let piece = match (item.text("text"), item.tensor("image")) {
                (Some(_), None) if item.get("noise").is_some() => {
                    bail!(InvalidArgument, "item {index}: `noise` is for an `image`, not for a `text`")
                }
                (Some(text), None) => Ok(Piece::Text(text.to_owned())),
                (None, Some(_)) => {
                    Reference::read(context, model, item, options, numbers.next().unwrap_or(0)).map(Piece::picture)
                }
                _ => bail!(InvalidArgument, "item {index} must have either `text` or `image`"),
            };
            let role = if item.text("role") == Some("assistant") { Role::Assistant } else { Role::User };
            pieces.push((role, piece.map_err(|error| error.within(format!("item {index}")))?));
        }
        for size in sizes {
            pieces.push((
                Role::User,
                Piece::Picture(
                    Layout::new(model, [size.need("height", Map::count)?, size.need("width", Map::count)?])?,
                    None,
                ),
            ));
        }
        pieces.extend(options.text("prompt").map(|prompt| (Role::User, Piece::Text(prompt.to_owned()))));
        ensure!(
            matches!(pieces.last(), Some((Role::User, _))),
            InvalidArgument,
            "give a `prompt`, or `items` that end with the user's turn"
        );
        Ok(pieces)
    }

    pub fn first_picture(&self) -> Option<Layout> {
        self.pieces
            .iter()
            .find_map(|(_, piece)| if let Piece::Picture(layout, _) = piece { Some(*layout) } else { None })
    }

    /// That of the picture to make, from `height` and `width`.
    pub fn resolution(&self, model: &Hunyuan, options: &Map) -> Result<Resolution> {
        let [height, width] = self.first_picture().map_or([model.config.base_size; 2], |layout| layout.size);
        Ok(model
            .resolutions()?
            .snap([options.count("height").unwrap_or(height), options.count("width").unwrap_or(width)]))
    }
}
