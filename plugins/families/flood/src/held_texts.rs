//! How one stream comes by its texts, and how long it holds them.

use crate::model::Flood;
use crate::network::Network;
use crate::text::{Features, Prompt, TILE, Text, TextMaker};
use crate::window::Window;
use rillet_sdk::{Context, Dtype, Map, Result, Tensor};
use std::sync::Arc;

/// A stream that is never read waits for the device after this many new texts, and lets go of the old ones.
const MOST_ADDED: usize = 16;

pub struct Texts {
    null_features: Option<Features<'static>>,
    /// A stream with graphs keeps one.
    maker: Option<TextMaker>,
    empty: Option<Arc<Text>>,
    /// Those that queued steps may read. Their memory is freed in another stream's order.
    held: Vec<Arc<Text>>,
    added: usize,
    /// How often keys and values were computed.
    pub refreshes: usize,
}

impl Texts {
    pub fn new(null_features: Option<Features<'static>>) -> Self {
        Self { null_features, maker: None, empty: None, held: Vec::new(), added: 0, refreshes: 0 }
    }

    /// Compiles and records what a new prompt will need.
    pub fn prepare(&mut self, context: &Context, network: &Network) -> Result<()> {
        let (maker, zeros) = (
            self.maker.insert(TextMaker::new(context, network)?),
            Tensor::host_zeros(Dtype::F32, &[1, network.config.text_width])?,
        );
        let features = Features::new(context, "zeros", &zeros, &network.config)?;
        (0..2).try_for_each(|_| maker.make(context, network, &features, true).map(drop))
    }

    pub fn of(&mut self, context: &Context, network: &Network, features: &Features) -> Result<Arc<Text>> {
        let fits = |text: &Arc<Text>| text.features.digest == features.digest;
        if let Some(text) = self.held.iter().find(|text| fits(text)).cloned().or_else(|| network.texts.find(fits)) {
            return Ok(text);
        }
        let text = Arc::new(match &mut self.maker {
            Some(maker) => maker.make(context, network, features, true),
            None => TextMaker::new(context, network)?.make(context, network, features, false),
        }?);
        network.texts.add(text.clone(), TILE * text.tiles.shape()[0]);
        self.refreshes += 1;
        Ok(text)
    }

    /// That of the empty prompt.
    pub fn empty(&mut self, context: &Context, model: &Flood, network: &Network) -> Result<Arc<Text>> {
        if let Some(text) = &self.empty {
            return Ok(text.clone());
        }
        let features = self.null_features.clone().map_or_else(|| model.encode(context, ""), Ok)?;
        self.of(context, network, &features).map(|text| self.empty.insert(text).clone())
    }

    /// Those of the empty prompt, if they are known.
    pub fn null_values(&self) -> Option<Tensor> {
        let features = self.null_features.as_ref().or(self.empty.as_ref().map(|text| &text.features));
        features.map(|features| features.values.clone())
    }

    /// The prompt that the options give, else the `current` one.
    pub fn prompt(
        &mut self,
        context: &Context,
        model: &Flood,
        network: &Network,
        options: &Map,
        current: Option<Prompt>,
    ) -> Result<Option<Prompt>> {
        let (string, kept) = (options.text("prompt"), current.as_ref().and_then(|prompt| prompt.string.as_deref()));
        let text = match (options.tensor("prompt_embeds"), string) {
            (Some(tensor), _) => {
                self.of(context, network, &Features::new(context, "prompt_embeds", tensor, &model.config)?)?
            }
            (None, Some("")) => self.empty(context, model, network)?,
            (None, Some(new)) if kept != Some(new) => self.of(context, network, &model.encode(context, new)?)?,
            (None, _) => return Ok(current),
        };
        Ok(Some(Prompt { string: string.map(Into::into), text }))
    }

    pub fn hold(&mut self, text: &Arc<Text>) {
        if !self.held.iter().any(|held| Arc::ptr_eq(held, text)) {
            self.held.push(text.clone());
            self.added += 1;
        }
    }

    /// Every queued step must be done.
    pub fn keep_only(&mut self, window: &Window<Prompt>) {
        self.held.retain(|held| window.frames.iter().any(|frame| Arc::ptr_eq(held, &frame.prompt.text)));
        self.added = 0;
    }

    pub fn limit(&mut self, context: &Context, window: &Window<Prompt>) -> Result<()> {
        if self.added >= MOST_ADDED {
            context.wait()?;
            self.keep_only(window);
        }
        Ok(())
    }
}
