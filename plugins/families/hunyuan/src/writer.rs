//! A reply as it is written.

use crate::prefill::Prefill;
use crate::rules::{Allowed, Rules};
use crate::{Hunyuan, trunk};
use rillet_nn::llm::{Chosen, Feed, KvContext, LanguageModel, Sampling, TokenFeed, Transcript, token_of};
use rillet_nn::{Choice, Draw, TopKTopP};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Step, Tensor, ensure, error, try_to_vec};

/// The options of a reply.
pub struct Manner {
    rules: Rules,
    sampling: Sampling,
    likeliest: TopKTopP,
    max_tokens: usize,
    keeps_states: bool,
}

pub struct Writer {
    manner: Manner,
    pub transcript: Transcript,
    /// Every row but that of the latest token, which the next pass takes.
    pub past: KvContext,
    prompt_rows: usize,
    /// The prompt's last token, and then the reply's.
    fed: Vec<u32>,
    /// The final states of the rows, if they are kept.
    states: Vec<f32>,
    done: bool,
    /// The outcome of a pass that no step has taken yet.
    pub chosen: Option<Chosen>,
}

impl Manner {
    /// `room` is the rows that the reply may take.
    pub fn read(model: &Hunyuan, task: &str, options: &Map, room: usize) -> Result<Self> {
        let mut sampling = Sampling::read(options, model.config.vocabulary)?;
        sampling.temperature *= f32::from(options.flag("do_sample"));
        let count = Some(options.need("top_k", Map::count)?).filter(|count| *count > 0).unwrap_or(usize::MAX);
        Ok(Self {
            rules: Rules::read(model.vocabulary()?, task, options)?,
            sampling,
            likeliest: TopKTopP { count, share: options.need("top_p", Map::float)? },
            max_tokens: options.need("max_new_tokens", Map::count)?.min(room.max(1)),
            keeps_states: options.flag("keep_hidden_states"),
        })
    }
}

/// The device's choice is from all the tokens. It stands if it is also a draw from those that the rules leave.
fn stands(draw: Draw, is_allowed: bool) -> bool {
    draw.forced.is_some() || (draw.temperature == 0.0 && is_allowed)
}

impl Writer {
    pub fn new(mut prefill: Prefill, manner: Manner, start: Option<&KvContext>) -> Result<Self> {
        let (last, labels) = prefill.sequence.labels.split_last().expect("a sequence has its start");
        let (past, states) =
            if manner.keeps_states { prefill.run_whole(labels)? } else { (prefill.run(labels, start)?, Vec::new()) };
        let transcript = Transcript::new(manner.sampling.clone());
        Ok(Self {
            manner,
            transcript,
            past,
            prompt_rows: labels.len(),
            fed: vec![token_of(*last)],
            states,
            done: false,
            chosen: None,
        })
    }

    pub fn save(&self) -> Result<Map> {
        Ok(Map::new()
            .with("transcript", self.transcript.save()?)
            .with("past", self.past.save())
            .with("states", Tensor::from_f32(try_to_vec(&self.states)?, &[self.states.len()]))
            .with("done", self.done))
    }

    pub fn restore(Prefill { context, model, sequence, .. }: Prefill, manner: Manner, state: Saved) -> Result<Self> {
        let (config, mut transcript) = (&model.config, Transcript::new(manner.sampling.clone()));
        transcript.restore(state.part("transcript")?, config.vocabulary, manner.max_tokens)?;
        let (last, labels) = sequence.labels.split_last().expect("a sequence has its start");
        let (past, states) =
            (KvContext::restore(context, config.layout(), state.part("past")?)?, state.numbers("states", Dtype::F32)?);
        let (fed, done): (_, bool) = ([&[token_of(*last)], &transcript.tokens[..]].concat(), state.plain("done")?);
        state.check("past", past.rows() == labels.len() + transcript.tokens.len())?;
        state.check("states", states.len() == usize::from(manner.keeps_states) * past.rows() * config.width)?;
        state.check("done", done || transcript.tokens.len() < manner.max_tokens)?;
        Ok(Self { manner, transcript, past, prompt_rows: labels.len(), fed, states, done, chosen: None })
    }

    pub fn reset(&mut self, model: &Hunyuan) {
        self.past.rewind(self.prompt_rows);
        self.fed.truncate(1);
        self.states.truncate(self.prompt_rows * model.config.width);
        (self.transcript, self.done, self.chosen) = (Transcript::new(self.manner.sampling.clone()), false, None);
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    /// None until the reply has ended.
    pub fn finish_reason(&self) -> Option<&'static str> {
        let stopped = self.transcript.last_unforced().is_some_and(|token| self.manner.rules.stops_at(token));
        self.done.then_some(if stopped { "stop" } else { "length" })
    }

    /// Whether it is reasoning that reached its limit before its closing token.
    pub fn is_cut_thought(&self) -> bool {
        let rules = &self.manner.rules;
        self.done && rules.leads_to_image() && !self.transcript.tokens.last().is_some_and(|last| rules.stops_at(*last))
    }

    /// One pass for the next token of each.
    pub fn predict(context: &Context, model: &Hunyuan, feed: &mut TokenFeed, writers: &mut [&mut Self]) -> Result<()> {
        let (network, positions) =
            (model.network.get(context)?, writers.iter().map(|writer| [writer.past.rows(); 2]).collect::<Vec<_>>());
        let vocabulary = model.vocabulary()?;
        let feeds = writers.iter_mut().map(|Self { manner, transcript, past, fed, .. }| {
            let (draw, allowed) = (transcript.draw(), manner.rules.allowed(vocabulary, fed));
            let keeps_logits = transcript.sampling.keep_logits;
            Feed {
                past,
                token: fed[fed.len() - 1],
                draw,
                rows_left: manner.max_tokens - transcript.tokens.len(),
                wants_logits: Box::new(move |token| keeps_logits || !stands(draw, allowed.admits(vocabulary, token))),
                wants_hidden: manner.keeps_states,
            }
        });
        let speaker = LanguageModel {
            embedding: &network.embedding,
            layers: &|context, pass, x| network.run(context, pass, x, true),
            norm: network.final_norm(),
            head: &network.head,
        };
        let chosen =
            feed.run(context, &speaker, &mut feeds.collect::<Vec<_>>(), &trunk::angles(&model.config, &positions))?;
        writers.iter_mut().zip(chosen).for_each(|(writer, chosen)| writer.chosen = Some(chosen));
        Ok(())
    }

    fn choose(&self, model: &Hunyuan, Chosen { choice, logits, .. }: &Chosen) -> Result<Choice> {
        let (vocabulary, mut draw) = (model.vocabulary()?, self.transcript.draw());
        let (allowed, scale) = (
            self.manner.rules.allowed(vocabulary, &self.fed),
            if draw.temperature > 0.0 { draw.temperature } else { 1.0 },
        );
        if stands(draw, allowed.admits(vocabulary, choice.token)) {
            return Ok(*choice);
        }
        if matches!(allowed, Allowed::Ratio) {
            draw.temperature = 0.0;
        }
        let token = draw
            .among(logits, |token| allowed.admits(vocabulary, token), self.manner.likeliest)
            .unwrap_or(choice.token);
        Ok(Choice {
            token,
            log_prob: choice.log_prob + (logits[token as usize] - logits[choice.token as usize]) / scale,
        })
    }

    /// Takes the outcome of the pass.
    pub fn advance(&mut self, model: &Hunyuan) -> Result<Step> {
        let (mut chosen, vocabulary) = (self.chosen.take().expect("a pass has run"), model.vocabulary()?);
        chosen.choice = self.choose(model, &chosen)?;
        let (token, Manner { rules, max_tokens, .. }) = (chosen.choice.token, &self.manner);
        let stops = self.transcript.draw().forced.is_none() && rules.stops_at(token);
        let bytes = if stops && !rules.shows_stop(vocabulary, token) {
            Vec::new()
        } else {
            vocabulary.tokenizer.decode(token)?
        };
        let has_room = self.states.try_reserve(chosen.hidden.len()).is_ok();
        ensure!(has_room, OutOfMemory, "no host memory for `keep_hidden_states`");
        let step = self.transcript.push(&chosen, &bytes, stops || self.fed.len() == *max_tokens)?;
        self.past.commit(self.fed.last().map(|fed| u64::from(*fed)));
        self.fed.push(token);
        self.states.extend(chosen.hidden);
        self.done = step.done;
        Ok(step)
    }

    /// The reply up to the end of its reasoning, as the image stage takes it.
    pub fn reasoning(&self) -> &str {
        let reply = &self.transcript.reply;
        let end = ["</recaption>", "</think>"].iter().find_map(|tag| Some(reply.find(tag)? + tag.len()));
        &reply[..end.unwrap_or(reply.len())]
    }

    /// None for a name that is not one of text.
    pub fn read(&self, model: &Hunyuan, name: &str) -> Option<Result<Tensor>> {
        match name {
            "hidden_states" if self.manner.keeps_states => {
                let shape = [self.past.rows(), model.config.width];
                Some(try_to_vec(&self.states).map(|states| Tensor::from_f32(states, &shape)))
            }
            "hidden_states" => Some(Err(error!(State, "`hidden_states` needs the option `keep_hidden_states`"))),
            _ => self.transcript.read(name),
        }
    }
}
