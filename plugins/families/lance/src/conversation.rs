//! What a request or a cache is given: texts, images and videos in order, and the settings that decide their tokens.

use crate::Lance;
use crate::media::Media;
use crate::sequence::{TO_ASSISTANT, TO_USER};
use rillet_nn::llm::ControlTokens;
use rillet_nn::mot::{MotModel, Vocabulary};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, bail, ensure, numbers};
use std::sync::Arc;

/// The options that a request takes from its context, unless it gives them itself.
const SETTINGS: [&str; 5] = ["system", "vae_resolution", "vit_resolution", "vae_seed", "cache_salt"];

#[derive(Clone)]
pub enum Item {
    Text(Vec<u32>),
    Media(Arc<Media>),
}

#[derive(Clone, Default)]
pub struct Conversation {
    pub items: Vec<Item>,
    pub settings: Map,
}

impl Conversation {
    /// Takes the settings among these options.
    pub fn configure(&mut self, options: &Map) {
        for name in SETTINGS {
            options.get(name).inspect(|value| self.settings.set(name, (*value).clone()));
        }
    }

    /// Appends any `image` of `inputs`, then its `video`, then its text of the name `text`. `noise` names the VAE's noise for
    /// the image or the video.
    pub fn append(
        &mut self,
        context: &Context,
        model: &Lance,
        inputs: &Map,
        [text, noise]: [&str; 2],
        control: ControlTokens,
    ) -> Result<()> {
        let (image, video, given_noise) = (inputs.tensor("image"), inputs.tensor("video"), inputs.tensor(noise));
        ensure!(
            video.is_some() || inputs.get("fps").is_none(),
            InvalidArgument,
            "`fps` is the frame rate of a `video`"
        );
        let has_one = image.is_some() != video.is_some();
        ensure!(has_one || given_noise.is_none(), InvalidArgument, "`{noise}` needs either an `image` or a `video`");
        let image = image.map(|image| Media::image(context, image, given_noise));
        let video = video.map(|video| Media::video(context, video, inputs.float("fps"), given_noise));
        for media in image.into_iter().chain(video) {
            self.items.push(Item::Media(media?.into()));
        }
        if let Some(text) = inputs.text(text) {
            self.items.push(Item::Text(model.variant(false).vocabulary()?.ids(text, control)?));
        }
        Ok(())
    }

    /// Closes the user's turn, adds these tokens as the assistant's, and opens the user's next.
    pub fn push_reply(&mut self, vocabulary: &Vocabulary, reply: &[u32]) -> Result<()> {
        let [before, after] = [TO_ASSISTANT, TO_USER].map(|text| vocabulary.ids(text, ControlTokens::Allowed));
        self.items.push(Item::Text([&before?[..], reply, &after?[..]].concat()));
        Ok(())
    }

    /// This conversation, followed by a request's `items`, `image`, `video` and `prompt`.
    pub fn with_request(mut self, context: &Context, model: &Lance, options: &Map) -> Result<Self> {
        let control = ControlTokens::read(options);
        self.configure(options);
        for (index, item) in options.maps("items").enumerate() {
            let appended = match ["text", "image", "video"].iter().filter(|name| item.get(name).is_some()).count() {
                1 if item.text("role") == Some("assistant") => match item.text("text") {
                    Some(text) => {
                        let vocabulary = model.variant(false).vocabulary()?;
                        vocabulary.ids(text, control).and_then(|reply| self.push_reply(vocabulary, &reply))
                    }
                    None => bail!(InvalidArgument, "item {index} is the assistant's, so it must be a `text`"),
                },
                1 => self.append(context, model, item, ["text", "noise"], control),
                _ => bail!(InvalidArgument, "item {index} must have one of `text`, `image` and `video`"),
            };
            appended.map_err(|error| error.within(format!("item {index}")))?;
        }
        self.append(context, model, options, ["prompt", "source_noise"], control).map(|()| self)
    }

    pub fn media(&self) -> impl Iterator<Item = &Media> {
        self.items.iter().filter_map(|item| if let Item::Media(media) = item { Some(&**media) } else { None })
    }

    pub fn has_video(&self) -> bool {
        self.media().any(|media| media.is_video)
    }

    pub fn save(&self) -> Result<Map> {
        let item = |item: &Item| match item {
            Item::Text(ids) => Ok(Map::new().with("ids", numbers(ids, Dtype::I32))),
            Item::Media(media) => media.save(),
        };
        Ok(self.settings.clone().with("items", self.items.iter().map(item).collect::<Result<Vec<_>>>()?))
    }

    pub fn restore(context: &Context, model: &Lance, state: Saved) -> Result<Self> {
        let vocabulary = model.variant(false).llm().vocabulary;
        let item = |item: Saved| {
            if item.0.get("ids").is_none() {
                return Ok(Item::Media(Media::restore(context, item)?.into()));
            }
            let ids: Vec<u32> = item.numbers("ids", Dtype::I32)?;
            item.check("ids", ids.iter().all(|id| (*id as usize) < vocabulary)).map(|()| Item::Text(ids))
        };
        let mut conversation =
            Self { items: state.parts("items").into_iter().map(item).collect::<Result<_>>()?, ..Self::default() };
        conversation.configure(state.0);
        Ok(conversation)
    }
}
