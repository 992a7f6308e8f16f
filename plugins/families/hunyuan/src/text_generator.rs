//! Generating a reply or reasoning, a token at a time.

use crate::constraints::TokenConstraints;
use crate::prefill::Prefill;
use crate::{Hunyuan, transformer};
use rillet_nn::llm::{
    DecodeInput, DecodeOutput, KvContext, LanguageModel, Sampling, TokenDecoder, Transcript, token_of,
};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Step, Tensor, ensure, error, try_to_vec};

/// The options of a reply.
pub struct GenerationConfig {
    constraints: TokenConstraints,
    sampling: Sampling,
    max_tokens: usize,
    keeps_hidden_states: bool,
}

pub struct TextGenerator {
    generation_config: GenerationConfig,
    pub transcript: Transcript,
    /// The keys and values of all but the latest token, which the next forward pass takes.
    pub kv: KvContext,
    /// All but the prompt's last.
    pub prompt_tokens: usize,
    /// The prompt's last token, and then the reply's.
    fed: Vec<u32>,
    /// The tokens' final hidden states, if they are kept.
    states: Vec<f32>,
    done: bool,
    /// The result of a forward pass that no step has taken yet.
    pub decoded: Option<DecodeOutput>,
}

impl GenerationConfig {
    /// `room` is the most tokens that the reply may take.
    pub fn read(model: &Hunyuan, task: &str, options: &Map, room: usize) -> Result<Self> {
        let mut sampling = Sampling::read(options, model.config.vocabulary)?;
        sampling.temperature *= f32::from(options.flag("do_sample"));
        Ok(Self {
            constraints: TokenConstraints::read(model.vocabulary()?, task, options)?,
            sampling,
            max_tokens: options.need("max_new_tokens", Map::count)?.min(room.max(1)),
            keeps_hidden_states: options.flag("keep_hidden_states"),
        })
    }
}

impl TextGenerator {
    pub fn new(mut prefill: Prefill, generation_config: GenerationConfig, start: Option<&KvContext>) -> Result<Self> {
        let (last, labels) = prefill.sequence.labels.split_last().expect("a sequence has its start");
        let (kv, states) = if generation_config.keeps_hidden_states {
            prefill.run_whole(labels)?
        } else {
            (prefill.run(labels, start)?, Vec::new())
        };
        let transcript = Transcript::new(generation_config.sampling.clone());
        Ok(Self {
            generation_config,
            transcript,
            kv,
            prompt_tokens: labels.len(),
            fed: vec![token_of(*last)],
            states,
            done: false,
            decoded: None,
        })
    }

    pub fn save(&self) -> Result<Map> {
        Ok(Map::new()
            .with("transcript", self.transcript.save()?)
            .with("past", self.kv.save())
            .with("states", Tensor::from_f32(try_to_vec(&self.states)?, &[self.states.len()]))
            .with("done", self.done))
    }

    pub fn restore(
        Prefill { context, model, sequence, .. }: Prefill,
        generation_config: GenerationConfig,
        state: Saved,
    ) -> Result<Self> {
        let (config, mut transcript) = (&model.config, Transcript::new(generation_config.sampling.clone()));
        transcript.restore(state.part("transcript")?, config.vocabulary, generation_config.max_tokens)?;
        let (last, labels) = sequence.labels.split_last().expect("a sequence has its start");
        let (kv, states) =
            (KvContext::restore(context, config.layout(), state.part("past")?)?, state.numbers("states", Dtype::F32)?);
        let (fed, done): (_, bool) = ([&[token_of(*last)], &transcript.tokens[..]].concat(), state.plain("done")?);
        state.check("past", kv.token_count() == labels.len() + transcript.tokens.len())?;
        state.check(
            "states",
            states.len() == usize::from(generation_config.keeps_hidden_states) * kv.token_count() * config.width,
        )?;
        state.check("done", done || transcript.tokens.len() < generation_config.max_tokens)?;
        Ok(Self { generation_config, transcript, kv, prompt_tokens: labels.len(), fed, states, done, decoded: None })
    }

    pub fn reset(&mut self, model: &Hunyuan) {
        self.kv.rewind(self.prompt_tokens);
        self.fed.truncate(1);
        self.states.truncate(self.prompt_tokens * model.config.width);
        (self.transcript, self.done, self.decoded) =
            (Transcript::new(self.generation_config.sampling.clone()), false, None);
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    /// None until the reply has ended.
    pub fn finish_reason(&self) -> Option<&'static str> {
        let stopped =
            self.transcript.last_unforced().is_some_and(|token| self.generation_config.constraints.stops_at(token));
        self.done.then_some(if stopped { "stop" } else { "length" })
    }

    /// Whether this is reasoning that reached its limit before its closing token.
    pub fn is_truncated_reasoning(&self) -> bool {
        let constraints = &self.generation_config.constraints;
        self.done
            && constraints.leads_to_image()
            && !self.transcript.tokens.last().is_some_and(|last| constraints.stops_at(*last))
    }

    /// One forward pass for the next token of each reply.
    pub fn predict(
        context: &Context,
        model: &Hunyuan,
        token_decoder: &mut TokenDecoder,
        generators: &mut [&mut Self],
    ) -> Result<()> {
        let (network, positions) = (
            model.network.get(context)?,
            generators.iter().map(|generator| [generator.kv.token_count(); 2]).collect::<Vec<_>>(),
        );
        let vocabulary = model.vocabulary()?;
        let inputs = generators.iter_mut().map(|Self { generation_config, transcript, kv, fed, .. }| DecodeInput {
            kv,
            token: fed[fed.len() - 1],
            draw: generation_config.constraints.constrain(transcript.draw(), vocabulary, fed),
            tokens_left: generation_config.max_tokens - transcript.tokens.len(),
            wants_logits: transcript.sampling.keep_logits,
            wants_hidden: generation_config.keeps_hidden_states,
        });
        let language_model = LanguageModel {
            embedding: &network.embedding,
            layers: &|context, batch, x| network.forward(context, batch, x, true),
            norm: network.final_norm(),
            head: &network.head,
            token_groups: &vocabulary.groups,
        };
        // SAFETY: the decoder belongs to a sampler that holds this model, and a model never unloads its network.
        let decoded = unsafe {
            token_decoder.run(
                context,
                &language_model,
                &mut inputs.collect::<Vec<_>>(),
                &transformer::rope_table(&model.config, &positions),
            )
        }?;
        generators.iter_mut().zip(decoded).for_each(|(generator, decoded)| generator.decoded = Some(decoded));
        Ok(())
    }

    /// Adds the token that `predict` decoded to the reply.
    pub fn advance(&mut self, model: &Hunyuan) -> Result<Step> {
        let (decoded, vocabulary) = (self.decoded.take().expect("a pass has run"), model.vocabulary()?);
        let (token, GenerationConfig { constraints, max_tokens, .. }) = (decoded.choice.token, &self.generation_config);
        let stops = self.transcript.draw().forced.is_none() && constraints.stops_at(token);
        let bytes = if stops && !constraints.shows_stop(vocabulary, token) {
            Vec::new()
        } else {
            vocabulary.tokenizer.decode(token)?
        };
        let fits = self.states.try_reserve(decoded.hidden.len()).is_ok();
        ensure!(fits, OutOfMemory, "no host memory for `keep_hidden_states`");
        let step = self.transcript.push(&decoded, &bytes, stops || self.fed.len() == *max_tokens)?;
        self.kv.commit(self.fed.last().map(|fed| u64::from(*fed)));
        self.fed.push(token);
        self.states.extend(decoded.hidden);
        self.done = step.done;
        Ok(step)
    }

    /// The reply up to the end of its reasoning, as the image stage takes it.
    pub fn reasoning(&self) -> &str {
        let reply = &self.transcript.reply;
        let end = ["</recaption>", "</think>"].iter().find_map(|tag| Some(reply.find(tag)? + tag.len()));
        &reply[..end.unwrap_or(reply.len())]
    }

    /// None for a name that is no output of the text stage.
    pub fn read(&self, model: &Hunyuan, name: &str) -> Option<Result<Tensor>> {
        match name {
            "hidden_states" if self.generation_config.keeps_hidden_states => {
                let shape = [self.kv.token_count(), model.config.width];
                Some(try_to_vec(&self.states).map(|states| Tensor::from_f32(states, &shape)))
            }
            "hidden_states" => Some(Err(error!(State, "`hidden_states` needs the option `keep_hidden_states`"))),
            _ => self.transcript.read(name),
        }
    }
}
