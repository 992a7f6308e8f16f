//! Prefill: computing the keys and values of a sequence's prefix, as far as no cache has them.

use crate::sequence::Sequence;
use crate::{Hunyuan, transformer};
use rillet_nn::llm::{Fingerprint, ForwardBatch, ForwardMode, KvContext, token_of};
use rillet_nn::{Residual, stage_indices};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, try_to_vec};
use serde::{Deserialize, Serialize};
use std::ops::Range;

pub struct Prefill<'a> {
    pub context: &'a Context,
    pub model: &'a Hunyuan,
    pub sequence: &'a Sequence<'a>,
    pub counters: &'a mut Counters,
    /// The prefix cache's salt, in place of that of the context that the prefill starts from.
    pub salt: Option<Fingerprint>,
    /// Whether tokens may come from the prefix cache.
    pub uses_prefix_cache: bool,
}

/// What a request has computed and reused. Saved state and descriptions hold these names.
#[derive(Default, Deserialize, Serialize)]
pub struct Counters {
    computed_rows: usize,
    reused_rows: usize,
    encoded_pictures: usize,
}

impl Counters {
    pub fn describe(&self) -> Map {
        Map::new()
            .with("computed_rows", self.computed_rows)
            .with("reused_rows", self.reused_rows)
            .with("encoded_pictures", self.encoded_pictures)
    }
}

impl Prefill<'_> {
    /// The context of these labels, which are the sequence's prefix or its unconditional form. It reuses all that it
    /// can from `start` and from the prefix cache.
    pub fn run(&mut self, labels: &[u64], start: Option<&KvContext>) -> Result<KvContext> {
        let context = self.context;
        let mut kv =
            start.map_or_else(|| KvContext::new(context, self.model.config.layout()), |start| start.fork(context))?;
        kv.salt = self.salt.or(kv.salt);
        kv.keep_common(context, labels)?;
        if self.uses_prefix_cache {
            kv.reuse_prefix(context, &labels[kv.token_count()..])?;
        }
        self.counters.reused_rows += kv.token_count();
        self.compute(&mut kv, labels, false).map(|_| kv)
    }

    /// Computes every token, and also gives their final hidden states.
    pub fn run_whole(&mut self, labels: &[u64]) -> Result<(KvContext, Vec<f32>)> {
        let mut kv = KvContext::new(self.context, self.model.config.layout())?;
        kv.salt = self.salt;
        self.compute(&mut kv, labels, true).map(|states| (kv, states))
    }

    fn embed(&mut self, labels: &[u64], tokens: Range<usize>) -> Result<Tensor> {
        let Self { context, model, sequence, .. } = *self;
        let (config, ids) = (&model.config, labels[tokens.clone()].iter().copied().map(token_of));
        // One more in front, for the `<timestep>` of an image whose span is the first thing to compute.
        let x = context.activations(&[tokens.len() + 1, config.width])?;
        model.network.get(context)?.embedding.embed(context, ids, &x.slice(0, 1..tokens.len() + 1))?;
        for (start, reference) in sequence.references.iter().filter(|(start, _)| start + 1 >= tokens.start) {
            let latent = model.encoder.get(context)?.encode(context, &reference.vae_pixels()?, &reference.noise)?;
            let first = start + 1 - tokens.start;
            let separator = first + 1 + latent.shape()[1] * latent.shape()[2];
            model.generation.get(context)?.embed(context, &[0.0], &latent, &x.slice(0, first..separator))?;
            model.vision.get(context)?.encode(
                context,
                reference,
                &x.slice(0, separator + 1..separator + 1 + config.vision.tokens),
            )?;
            self.counters.encoded_pictures += 1;
        }
        Ok(x.slice(0, 1..tokens.len() + 1))
    }

    fn compute(&mut self, kv: &mut KvContext, labels: &[u64], states: bool) -> Result<Vec<f32>> {
        let Self { context, model, sequence, .. } = *self;
        let tokens = kv.token_count()..labels.len();
        if tokens.is_empty() {
            return Ok(Vec::new());
        }
        let (network, _range) = (model.network.get(context)?, context.trace(c"prefill"));
        let x = self.embed(labels, tokens.clone())?;
        kv.reserve(context, tokens.len())?;
        let batch = ForwardBatch {
            slots: stage_indices(context, (0..tokens.len()).flat_map(|index| [index, 0, index, index]), Some(4))?,
            rope: context
                .stage(&transformer::rope_table(&model.config, &sequence.positions[tokens.clone()]), Dtype::F32)?,
            key_ranges: Some(stage_indices(
                context,
                tokens.clone().flat_map(|index| [0, sequence.visible_keys(index)]),
                Some(2),
            )?),
            mode: ForwardMode::Prefill,
            sequences: vec![(kv, tokens.len())],
            sharding: None,
        };
        network.forward(context, &batch, &x, states)?;
        context.check_finite(&x, c"the context")?;
        kv.commit(labels[tokens.clone()].iter().copied());
        kv.publish_prefix(context)?;
        self.counters.computed_rows += tokens.len();
        if !states {
            return Ok(Vec::new());
        }
        try_to_vec(context.to_host(&Residual::new(x).normalize(context, network.final_norm())?, Dtype::F32)?.as_slice())
    }
}
