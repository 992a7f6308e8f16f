//! The prompt that a branch is conditioned on.

use crate::Wan;
use crate::inputs::check_embeddings;
use crate::network::TextKv;
use crate::prompts::{Prompt, SavedPrompts};
use crate::runner::Runner;
use rillet_sdk::{Context, ErrorKind, Job, Map, Result, Saved, Tensor};
use std::sync::Arc;

/// The embeddings of a branch's prompts, which are encoded in the background.
#[derive(Default)]
pub struct Embeddings {
    known: Vec<(Prompt, Tensor)>,
    /// Later prompts, and the job that encodes them.
    upcoming: Option<(Vec<Prompt>, Job<Vec<Tensor>>)>,
}

impl Embeddings {
    fn find(&mut self, prompt: &Prompt) -> Option<&mut Tensor> {
        self.known.iter_mut().find(|(own, _)| own == prompt).map(|(_, embeddings)| embeddings)
    }

    fn is_upcoming(&self, prompt: &Prompt) -> bool {
        self.upcoming.as_ref().is_some_and(|(upcoming, _)| upcoming.contains(prompt))
    }

    /// Starts to encode prompts in the background, while the blocks before them are denoised.
    pub fn prepare(&mut self, context: &Context, model: &Arc<Wan>, prompts: &[Prompt]) -> Result<()> {
        let missing: Vec<Prompt> =
            prompts.iter().filter(|prompt| prompt.text().is_some() && self.find(prompt).is_none()).cloned().collect();
        if !missing.iter().all(|prompt| self.is_upcoming(prompt)) {
            let (model, texts) =
                (model.clone(), missing.iter().filter_map(Prompt::text).map(str::to_owned).collect::<Vec<_>>());
            let encode = move |context: &Context| {
                texts
                    .iter()
                    .map(|text| context.to_host(&model.encode_text(context, text)?.1, context.dtype()))
                    .collect()
            };
            self.upcoming = Some((missing, Job::start(context, encode)?));
        }
        Ok(())
    }

    /// A prompt's embeddings, on the host or on the device. It waits for their encoding if need be.
    fn get(&mut self, context: &Context, model: &Wan, prompt: &Prompt) -> Result<Tensor> {
        if let Some((upcoming, job)) = self.upcoming.as_mut().filter(|(upcoming, _)| upcoming.contains(prompt)) {
            let outcome = job.wait(context).map(|encoded| self.known.extend(upcoming.drain(..).zip(encoded)));
            self.upcoming.take_if(|_| !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Cancelled));
            outcome?;
        }
        if let Some(known) = self.find(prompt) {
            return Ok(known.clone());
        }
        let embeddings = match prompt {
            Prompt::Text(text) => context.keep(&model.encode_text(context, text)?.1, context.dtype())?,
            Prompt::Embeddings(embeddings) => embeddings.clone(),
        };
        self.known.push((prompt.clone(), embeddings.clone()));
        Ok(embeddings)
    }

    /// A prompt's embeddings on the host. Those on the device are fetched only once, since that waits for the device.
    pub fn on_host(&mut self, context: &Context, model: &Wan, prompt: &Prompt) -> Result<Tensor> {
        let mut embeddings = self.get(context, model, prompt)?;
        if !embeddings.on_host() {
            embeddings = context.to_host(&embeddings, embeddings.dtype())?;
            *self.find(prompt).expect("`get` has recorded it") = embeddings.clone();
        }
        Ok(embeddings)
    }

    /// Forgets the embeddings of all other prompts.
    pub fn retain(&mut self, is_needed: impl Fn(&Prompt) -> bool) {
        self.known.retain(|(prompt, _)| is_needed(prompt));
    }
}

/// A branch's cross-attention keys and values, which are recomputed only when the prompt changes.
pub struct TextConditioning {
    pub kv: TextKv,
    /// The prompt that `kv` is for, with its embeddings, so that a fork need not encode it again.
    prompt: Option<(Prompt, Tensor)>,
    pub embeddings: Embeddings,
}

impl TextConditioning {
    pub fn new(context: &Context, runner: &Runner, embeddings: Embeddings) -> Result<Self> {
        Ok(Self {
            kv: TextKv::new(context, &runner.network.config, runner.vace(), runner.image_tokens.as_ref())?,
            prompt: None,
            embeddings,
        })
    }

    /// Makes `kv` that of `prompt`, and waits for its encoding if need be.
    pub fn set(&mut self, context: &Context, model: &Wan, runner: &Runner, prompt: &Prompt) -> Result<()> {
        if self.prompt.as_ref().is_some_and(|(own, _)| own == prompt) {
            return Ok(());
        }
        let embeddings = self.embeddings.get(context, model, prompt)?;
        self.forget();
        runner.network.set_text(context, &embeddings, runner.vace(), &mut self.kv)?;
        runner.image_tokens.iter().try_for_each(|tokens| runner.network.set_image(context, tokens, &self.kv))?;
        self.prompt = Some((prompt.clone(), embeddings));
        Ok(())
    }

    /// The prompt that `kv` is for, and its embeddings.
    pub fn prompt(&self) -> Option<&(Prompt, Tensor)> {
        self.prompt.as_ref()
    }

    pub fn save(&self, prompts: &mut SavedPrompts) -> Map {
        let Some((prompt, embeddings)) = &self.prompt else { return Map::new() };
        Map::new()
            .with("prompt", prompts.number_of(prompt))
            .with("embeddings", prompt.text().map(|_| embeddings.clone()))
    }

    pub fn restore(
        context: &Context,
        model: &Wan,
        runner: &Runner,
        state: Saved,
        prompts: &SavedPrompts,
    ) -> Result<Self> {
        let mut restored = Self::new(context, runner, Embeddings::default())?;
        let Some(prompt) = prompts.named(state, "prompt")? else { return Ok(restored) };
        if prompt.text().is_some() {
            let embeddings = state.tensor("embeddings")?;
            check_embeddings("embeddings", embeddings, 0, &runner.network.config)?;
            restored.embeddings.known.push((prompt.clone(), context.to_host(embeddings, context.dtype())?));
        }
        restored.set(context, model, runner, &prompt).map(|()| restored)
    }

    /// Has the next `set` compute `kv` again.
    pub fn forget(&mut self) {
        self.prompt = None;
    }
}
