//! The prompt that a branch is conditioned on.

use crate::Wan;
use crate::inputs::check_shape;
use crate::network::{Config, Network, TextKv};
use crate::prompt_schedule::{Prompt, SavedPrompts};
use rillet_sdk::{Context, ErrorKind, Job, Map, Result, Saved, Tensor};
use std::sync::Arc;

/// A branch's cross-attention keys and values, which are recomputed only when the prompt changes.
pub struct TextConditioning {
    pub kv: TextKv,
    /// The prompt that `kv` is for, with its embeddings, so that a fork need not encode it again.
    prompt: Option<(Prompt, Tensor)>,
    /// A later prompt, and the background job that encodes it.
    upcoming: Option<(Prompt, Job<Tensor>)>,
}

impl TextConditioning {
    pub fn new(context: &Context, config: &Config) -> Result<Self> {
        Ok(Self { kv: TextKv::new(context, config)?, prompt: None, upcoming: None })
    }

    /// Starts to encode a prompt in the background, while the blocks before it are denoised.
    pub fn prepare(&mut self, context: &Context, model: &Arc<Wan>, prompt: &Prompt) -> Result<()> {
        let known = self.holds(prompt) || self.upcoming.as_ref().is_some_and(|(upcoming, _)| upcoming == prompt);
        if let Some(text) = prompt.text().filter(|_| !known) {
            let (model, text) = (model.clone(), text.to_owned());
            let encode =
                move |context: &Context| context.to_host(&model.encode_text(context, &text)?.1, context.dtype());
            self.upcoming = Some((prompt.clone(), Job::start(context, encode)?));
        }
        Ok(())
    }

    /// Makes `kv` that of `prompt`, and waits for its encoding if need be.
    pub fn set(&mut self, context: &Context, model: &Wan, network: &Network, prompt: &Prompt) -> Result<()> {
        if self.holds(prompt) {
            return Ok(());
        }
        let embeddings = match (prompt, &mut self.upcoming) {
            (_, Some((upcoming, job))) if upcoming == prompt => {
                let outcome = job.wait(context);
                self.upcoming.take_if(|_| !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Cancelled));
                outcome?
            }
            (Prompt::Text(text), _) => context.keep(&model.encode_text(context, text)?.1, context.dtype())?,
            (Prompt::Embeddings(embeddings), _) => embeddings.clone(),
        };
        self.adopt(context, network, prompt.clone(), embeddings)
    }

    fn adopt(&mut self, context: &Context, network: &Network, prompt: Prompt, embeddings: Tensor) -> Result<()> {
        self.forget();
        network.set_text(context, &embeddings, &mut self.kv)?;
        self.prompt = Some((prompt, embeddings));
        Ok(())
    }

    fn holds(&self, prompt: &Prompt) -> bool {
        self.prompt.as_ref().is_some_and(|(own, _)| own == prompt)
    }

    pub fn save(&self, prompts: &mut SavedPrompts) -> Map {
        let Some((prompt, embeddings)) = &self.prompt else { return Map::new() };
        Map::new()
            .with("prompt", prompts.number_of(prompt))
            .with("embeddings", prompt.text().map(|_| embeddings.clone()))
    }

    pub fn restore(context: &Context, network: &Network, state: Saved, prompts: &SavedPrompts) -> Result<Self> {
        let (config, mut restored) = (&network.config, Self::new(context, &network.config)?);
        let Some(prompt) = prompts.named(state, "prompt")? else { return Ok(restored) };
        let embeddings = match &prompt {
            Prompt::Embeddings(embeddings) => embeddings.clone(),
            Prompt::Text(_) => context.to_host(state.tensor("embeddings")?, context.dtype())?,
        };
        check_shape("embeddings", &embeddings, &[0, config.text_width])?;
        state.check("embeddings", embeddings.shape()[0] <= config.text_len)?;
        restored.adopt(context, network, prompt, embeddings).map(|()| restored)
    }

    pub fn forget(&mut self) {
        self.prompt = None;
    }
}
