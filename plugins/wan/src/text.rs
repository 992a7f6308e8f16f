//! The prompt that a branch is conditioned on.

use crate::Wan;
use crate::network::{Config, Network, Text};
use crate::script::Prompt;
use rillet_sdk::{Context, Result};

/// Cross-attention's keys and values, made again only when the prompt changes.
pub struct Conditioner {
    pub text: Text,
    prompt: Option<Prompt>,
}

impl Conditioner {
    pub fn new(context: &Context, config: &Config) -> Result<Self> {
        Ok(Self { text: Text::new(context, config)?, prompt: None })
    }

    pub fn set(&mut self, context: &Context, model: &Wan, network: &Network, prompt: &Prompt) -> Result<()> {
        if self.prompt.as_ref() == Some(prompt) {
            return Ok(());
        }
        let embeddings = match prompt {
            Prompt::Text(text) => model.encode_text(context, text)?.1,
            Prompt::Embeddings(embeddings) => embeddings.clone(),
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
