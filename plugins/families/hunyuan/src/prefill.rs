//! Computing the keys and values of a sequence's first rows, or of those that nothing else has.

use crate::sequence::Sequence;
use crate::{Hunyuan, trunk};
use rillet_nn::llm::{Fingerprint, Keys, KvContext, Pass, token_of};
use rillet_nn::{Residual, staged};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, try_to_vec};
use serde::{Deserialize, Serialize};
use std::ops::Range;

pub struct Prefill<'a> {
    pub context: &'a Context,
    pub model: &'a Hunyuan,
    pub sequence: &'a Sequence<'a>,
    pub counters: &'a mut Counters,
    /// For the prefix cache, in place of that of the rows that it starts from.
    pub salt: Option<Fingerprint>,
    /// Whether it takes rows from the prefix cache.
    pub recalls: bool,
}

/// Saved state holds it, by these names.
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
    /// The rows with these labels, which are the sequence's first or their unconditional twins. It takes all that it can from
    /// `start` and from the prefix cache.
    pub fn run(&mut self, labels: &[u64], start: Option<&KvContext>) -> Result<KvContext> {
        let context = self.context;
        let mut past =
            start.map_or_else(|| KvContext::new(context, self.model.config.layout()), |start| start.fork(context))?;
        past.salt = self.salt.or(past.salt);
        past.keep_common(context, labels)?;
        if self.recalls {
            past.recall(context, &labels[past.rows()..])?;
        }
        self.counters.reused_rows += past.rows();
        self.compute(&mut past, labels, false).map(|_| past)
    }

    /// Computes every row, and also gives their final states.
    pub fn run_whole(&mut self, labels: &[u64]) -> Result<(KvContext, Vec<f32>)> {
        let mut past = KvContext::new(self.context, self.model.config.layout())?;
        past.salt = self.salt;
        self.compute(&mut past, labels, true).map(|states| (past, states))
    }

    fn embed(&mut self, labels: &[u64], rows: Range<usize>) -> Result<Tensor> {
        let Self { context, model, sequence, .. } = *self;
        let (config, ids) = (&model.config, labels[rows.clone()].iter().copied().map(token_of));
        // One more in front, for the `<timestep>` of a picture whose span is the first thing to compute.
        let x = context.activations(&[rows.len() + 1, config.width])?;
        model.network.get(context)?.embedding.embed(context, ids, &x.slice(0, 1..rows.len() + 1))?;
        for (start, reference) in sequence.references.iter().filter(|(start, _)| start + 1 >= rows.start) {
            let latent = model.encoder.get(context)?.encode(context, &reference.vae_pixels()?, &reference.noise)?;
            let first = start + 1 - rows.start;
            let separator = first + 1 + latent.shape()[1] * latent.shape()[2];
            model.generation.get(context)?.embed(context, &[0.0], &latent, &x.slice(0, first..separator))?;
            model.vision.get(context)?.encode(
                context,
                reference,
                &x.slice(0, separator + 1..separator + 1 + config.vision.rows),
            )?;
            self.counters.encoded_pictures += 1;
        }
        Ok(x.slice(0, 1..rows.len() + 1))
    }

    fn compute(&mut self, past: &mut KvContext, labels: &[u64], states: bool) -> Result<Vec<f32>> {
        let Self { context, model, sequence, .. } = *self;
        let rows = past.rows()..labels.len();
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let (network, _range) = (model.network.get(context)?, context.trace(c"prefill"));
        let x = self.embed(labels, rows.clone())?;
        past.make_room(context, rows.len())?;
        let pass = Pass {
            places: staged(context, (0..rows.len()).flat_map(|row| [row, 0, row, row]), Some(4))?,
            angles: context.stage(&trunk::angles(&model.config, &sequence.positions[rows.clone()]), Dtype::F32)?,
            ranges: Some(staged(context, rows.clone().flat_map(|row| [0, sequence.horizon(row)]), Some(2))?),
            keys: Keys::Stored,
            blocks: vec![(past, rows.len())],
            dealt: None,
        };
        network.run(context, &pass, &x, states)?;
        context.check_finite(&x, c"the context")?;
        past.commit(labels[rows.clone()].iter().copied());
        past.share(context)?;
        self.counters.computed_rows += rows.len();
        if !states {
            return Ok(Vec::new());
        }
        try_to_vec(context.to_host(&Residual::new(x).normalize(context, network.final_norm())?, Dtype::F32)?.as_slice())
    }
}
