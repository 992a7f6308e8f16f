//! A stream's state, and a copy of it to return to.

use crate::model::Flood;
use crate::network::Network;
use crate::noise::Noise;
use crate::skeleton::Placement;
use crate::steering::Steering;
use crate::stream_texts::StreamTexts;
use crate::text::{Prompt, TextEmbeddings};
use crate::window::Window;
use rillet_sdk::{Cache, Context, Dtype, Map, Object, Result, Saved, Tensor, bail, error, plain};
use std::sync::Arc;

/// A stream's state, but for the latents, which are on the device.
#[derive(Clone)]
pub struct State {
    pub window: Window<Prompt>,
    pub steering: Steering,
    pub noise: Noise,
    pub placement: Placement,
}

impl State {
    /// Each prompt is kept once, with its features, so that loading needs no encoder.
    pub fn save(&self, latents: &Tensor) -> Result<Map> {
        let mut prompts: Vec<Prompt> = Vec::new();
        let mut number_of = |prompt: &Prompt| {
            let known = prompts.iter().position(|known| known == prompt && known.string == prompt.string);
            known.unwrap_or_else(|| {
                prompts.push(prompt.clone());
                prompts.len() - 1
            })
        };
        let window = self.window.with_prompts(|prompt| Result::<_>::Ok(number_of(prompt)))?;
        let steering = self.steering.save().with("prompt", self.steering.prompt.as_ref().map(number_of));
        let prompt = |Prompt { string, text }: &Prompt| {
            Map::new().with("string", string.as_deref()).with("features", text.features.values.clone())
        };
        Ok(Map::new()
            .with("prompts", prompts.iter().map(prompt).collect::<Vec<_>>())
            .with("window", plain(&window))
            .with("steering", steering)
            .with("noise", self.noise.save())
            .with("placement", self.placement.save())
            .with("latents", latents.clone()))
    }

    pub fn restore(context: &Context, network: &Network, texts: &mut StreamTexts, state: Saved) -> Result<Self> {
        let prompt = |saved: Saved| {
            let features = TextEmbeddings::new(context, "features", saved.tensor("features")?, &network.config)?;
            Ok(Prompt { string: saved.0.text("string").map(Into::into), text: texts.of(context, network, &features)? })
        };
        let prompts = state.parts("prompts").into_iter().map(prompt).collect::<Result<Vec<_>>>()?;
        let at = |number: &usize| {
            prompts.get(*number).cloned().ok_or_else(|| error!(BadFile, "there is no prompt {number}"))
        };
        let (window, steering): (Window<usize>, _) = (state.plain("window")?, state.part("steering")?);
        state.check("window", window.is_valid())?;
        let steered = steering.plain::<Option<usize>>("prompt")?.as_ref().map(at).transpose()?;
        Ok(Self {
            window: window.with_prompts(at)?,
            steering: Steering::restore(context, steering, steered)?,
            noise: Noise::read(context, state.part("noise")?.0, network.config.pose)?,
            placement: Placement::restore(state, "placement")?,
        })
    }

    pub fn describe(&self) -> Map {
        let window = &self.window;
        Map::new()
            .with("steps", window.steps)
            .with("frames", window.committed())
            .with("window", window.size)
            .with("history_cutoff", (window.resets > 0).then_some(window.cutoff))
            .with("history_resets", window.resets)
            .with("visible_history", window.visible_history())
    }
}

/// A copy of a stream's state, which the C API holds as a cache.
#[derive(Clone)]
pub struct Snapshot {
    pub state: State,
    /// On the host.
    pub latents: Tensor,
}

impl Object for Snapshot {
    type Model = Flood;

    fn create(_: &Context, _: &Arc<Flood>, _: &str, _: &Map) -> Result<Self> {
        bail!(Unsupported, "this family's only cache is a stream's `snapshot`, which rillet_sampler_fork_cache takes")
    }

    fn describe(&self) -> Map {
        self.state.describe()
    }

    fn save(&self, _: &Context) -> Result<Map> {
        self.state.save(&self.latents)
    }

    fn restore(context: &Context, model: &Arc<Flood>, _: &str, _: &Map, saved: Saved) -> Result<Self> {
        let state =
            State::restore(context, &*model.network(context, context.dtype())?, &mut StreamTexts::new(None), saved)?;
        let latents = Tensor::host_zeros(Dtype::F32, &[state.window.size, model.config.pose])?;
        saved.fill(context, "latents", &latents).map(|()| Self { state, latents })
    }
}

impl Cache for Snapshot {
    fn append(&mut self, _: &Context, _: &Map) -> Result<()> {
        bail!(Unsupported, "a snapshot never changes")
    }

    fn fork(&self, _: &Context) -> Result<Self> {
        Ok(self.clone())
    }
}
