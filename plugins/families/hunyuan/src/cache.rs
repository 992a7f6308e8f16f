//! A sequence's KV cache as an object of its own. A request reuses as much of it as its own sequence starts with.

use crate::Hunyuan;
use crate::conversation::{Role, Segment};
use crate::memory::Workload;
use crate::prefill::{Counters, Prefill};
use crate::reference::Reference;
use crate::sequence::Sequence;
use rillet_nn::llm::{ControlTokens, Fingerprint, KvContext, TOKEN_BITS, integers, token_of, token_tensor};
use rillet_sdk::{Context, Dtype, Map, Object, Result, Saved, Tensor, abi, ensure, whole_rows};
use std::sync::Arc;

pub struct Cache {
    pub model: Arc<Hunyuan>,
    pub kv: KvContext,
}

impl Object for Cache {
    type Model = Hunyuan;

    fn create(context: &Context, model: &Arc<Hunyuan>, _task: &str, options: &Map) -> Result<Self> {
        let (config, mut kv) = (&model.config, KvContext::new(context, model.config.layout())?);
        kv.salt = Fingerprint::salt(options);
        if ["keys", "values", "tokens", "fingerprints"].iter().any(|name| options.get(name).is_some()) {
            let length = kv.check_import(context, options)?;
            ensure!(
                length <= config.max_positions,
                InvalidArgument,
                "`keys` has {length} tokens; the model's limit is {}",
                config.max_positions
            );
            let tokens = integers(
                context,
                "tokens",
                options.need("tokens", Map::tensor)?,
                &[length],
                0..config.vocabulary as i64,
            )?;
            let fingerprints = options
                .tensor("fingerprints")
                .map(|given| integers(context, "fingerprints", given, &[length], 0..1 << (u64::BITS - TOKEN_BITS)));
            let fingerprints = fingerprints.unwrap_or(Ok(vec![0; length]))?;
            kv.import(
                context,
                options,
                tokens
                    .iter()
                    .zip(fingerprints)
                    .map(|(token, fingerprint)| (fingerprint << TOKEN_BITS | token) as u64)
                    .collect(),
            )?;
        }
        Ok(Self { model: model.clone(), kv })
    }

    fn describe(&self) -> Map {
        Map::new().with("length", self.kv.token_count())
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(self.kv.save())
    }

    fn restore(context: &Context, model: &Arc<Hunyuan>, _task: &str, _options: &Map, state: Saved) -> Result<Self> {
        let kv = KvContext::restore(context, model.config.layout(), state)?;
        let known = kv.labels().iter().all(|label| (token_of(*label) as usize) < model.config.vocabulary);
        state.check("labels", known && kv.token_count() <= model.config.max_positions)?;
        Ok(Self { model: model.clone(), kv })
    }
}

impl rillet_sdk::Cache for Cache {
    fn append(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let (model, labels) = (&*self.model, self.kv.labels());
        let number = labels.windows(2).filter(|pair| pair[0] & abi::LABEL_TIED > pair[1] & abi::LABEL_TIED).count();
        let rgb =
            updates.get("image").map(|_| Reference::read(context, model, updates, updates, number)).transpose()?;
        ensure!(rgb.is_some() || updates.get("noise").is_none(), InvalidArgument, "`noise` needs an `image`");
        let segments: Vec<Segment> = rgb
            .map(Segment::image)
            .into_iter()
            .chain(updates.text("text").map(|text| Segment::Text(text.to_owned())))
            .collect();
        ensure!(!segments.is_empty(), InvalidArgument, "give a `text` or an `image` to append");
        let mut sequence = Sequence::after(model, labels)?;
        segments.iter().try_for_each(|segment| sequence.segment(Role::User, segment, ControlTokens::read(updates)))?;
        model.load_parts(
            context,
            &["network"],
            Workload {
                cached_tokens: sequence.token_count(),
                tokens: sequence.token_count() - labels.len(),
                ..Workload::default()
            },
        )?;
        let counters = &mut Counters::default();
        self.kv = Prefill { context, model, sequence: &sequence, counters, salt: None, uses_prefix_cache: true }
            .run(&sequence.labels, Some(&self.kv))?;
        Ok(())
    }

    fn fork(&self, context: &Context) -> Result<Self> {
        Ok(Self { model: self.model.clone(), kv: self.kv.fork(context)? })
    }

    fn truncate(&mut self, context: &Context, length: usize) -> Result<()> {
        let labels = self.kv.labels();
        ensure!(
            length <= labels.len(),
            InvalidArgument,
            "the cache has {} tokens, so {length} cannot be kept",
            labels.len()
        );
        let whole = whole_rows(&labels[..length]);
        ensure!(
            whole == length,
            InvalidArgument,
            "row {length} is within an image, whose tokens attend to one another; keep {whole}, or all of it"
        );
        self.kv.truncate(context, length)
    }

    fn export(&self, context: &Context) -> Result<Map> {
        let (tokens, fingerprints): (Vec<u32>, Vec<u64>) =
            self.kv.labels().iter().map(|label| (token_of(*label), label >> TOKEN_BITS)).unzip();
        Ok(self
            .kv
            .export(context)?
            .with("tokens", token_tensor(&tokens))
            .with("fingerprints", Tensor::from_vec(fingerprints, Dtype::I64, &[tokens.len()])))
    }
}
