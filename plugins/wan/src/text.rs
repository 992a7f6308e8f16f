//! The prompt that a branch is conditioned on.

use crate::Wan;
use crate::network::{Config, Network, Text};
use crate::script::Prompt;
use rillet_sdk::{Context, ErrorKind, Result, Task, Tensor};
use std::sync::Arc;

/// Cross-attention's keys and values, made again only when the prompt changes.
pub struct Conditioner {
    pub text: Text,
    prompt: Option<Prompt>,
    /// A later prompt, and the work of encoding it.
    upcoming: Option<(Prompt, Task<Tensor>)>,
}

impl Conditioner {
    pub fn new(context: &Context, config: &Config) -> Result<Self> {
        Ok(Self { text: Text::new(context, config)?, prompt: None, upcoming: None })
    }

    /// Starts to encode a prompt beside the blocks that come before it.
    pub fn prepare(&mut self, context: &Context, model: &Arc<Wan>, prompt: &Prompt) -> Result<()> {
        let known =
            self.prompt.iter().chain(self.upcoming.iter().map(|(prompt, _)| prompt)).any(|known| known == prompt);
        if let Some(text) = prompt.text().filter(|_| !known) {
            let (model, text) = (model.clone(), text.to_owned());
            let encode = move |context: &Context| {
                context.to_host(&model.text_encoder.encode(context, &text)?.1, context.dtype())
            };
            self.upcoming = Some((prompt.clone(), Task::start(context, encode)?));
        }
        Ok(())
    }

    pub fn set(&mut self, context: &Context, model: &Wan, network: &Network, prompt: &Prompt) -> Result<()> {
        if self.prompt.as_ref() == Some(prompt) {
            return Ok(());
        }
        let embeddings = match (prompt, &mut self.upcoming) {
            (_, Some((upcoming, task))) if upcoming == prompt => {
                let outcome = task.wait(context);
                self.upcoming.take_if(|_| !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Cancelled));
                outcome?
            }
            (Prompt::Text(text), _) => model.text_encoder.encode(context, text)?.1,
            (Prompt::Embeddings(embeddings), _) => embeddings.clone(),
        };
        self.forget();
        network.set_text(context, &embeddings, &mut self.text)?;
        self.prompt = Some(prompt.clone());
        Ok(())
    }

    pub fn forget(&mut self) {
        self.prompt = None;
    }
}
