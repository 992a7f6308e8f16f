//! Rows of a sequence as an object of their own. A request takes as many of them as its own sequence starts with.

use crate::Hunyuan;
use crate::conversation::{Piece, Role};
use crate::fit::Work;
use crate::prefill::{Counters, Prefill};
use crate::reference::Reference;
use crate::sequence::Sequence;
use rillet_nn::llm::{ControlTokens, Fingerprint, KvContext, TOKEN_BITS, integers, token_of, token_tensor};
use rillet_sdk::{Context, Dtype, Map, Object, Result, Saved, Tensor, abi, ensure, whole_rows};
use std::sync::Arc;

pub struct Cache {
    pub model: Arc<Hunyuan>,
    pub past: KvContext,
}

impl Object for Cache {
    type Model = Hunyuan;

    fn create(context: &Context, model: &Arc<Hunyuan>, _task: &str, options: &Map) -> Result<Self> {
        let (config, mut past) = (&model.config, KvContext::new(context, model.config.layout())?);
        past.salt = Fingerprint::salt(options);
        if ["keys", "values", "tokens", "fingerprints"].iter().any(|name| options.get(name).is_some()) {
            let rows = past.rows_of(context, options)?;
            ensure!(
                rows <= config.max_positions,
                InvalidArgument,
                "`keys` has {rows} rows; the model's limit is {}",
                config.max_positions
            );
            let tokens = integers(
                context,
                "tokens",
                options.need("tokens", Map::tensor)?,
                &[rows],
                0..config.vocabulary as i64,
            )?;
            let marks = options
                .tensor("fingerprints")
                .map(|given| integers(context, "fingerprints", given, &[rows], 0..1 << (u64::BITS - TOKEN_BITS)));
            let marks = marks.unwrap_or(Ok(vec![0; rows]))?;
            past.import(
                context,
                options,
                tokens.iter().zip(marks).map(|(token, mark)| (mark << TOKEN_BITS | token) as u64).collect(),
            )?;
        }
        Ok(Self { model: model.clone(), past })
    }

    fn describe(&self) -> Map {
        Map::new().with("length", self.past.rows())
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(self.past.save())
    }

    fn restore(context: &Context, model: &Arc<Hunyuan>, _task: &str, _options: &Map, state: Saved) -> Result<Self> {
        let past = KvContext::restore(context, model.config.layout(), state)?;
        let known = past.labels().iter().all(|label| (token_of(*label) as usize) < model.config.vocabulary);
        state.check("labels", known && past.rows() <= model.config.max_positions)?;
        Ok(Self { model: model.clone(), past })
    }
}

impl rillet_sdk::Cache for Cache {
    fn append(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let (model, labels) = (&*self.model, self.past.labels());
        let number = labels.windows(2).filter(|pair| pair[0] & abi::LABEL_TIED > pair[1] & abi::LABEL_TIED).count();
        let picture =
            updates.get("image").map(|_| Reference::read(context, model, updates, updates, number)).transpose()?;
        ensure!(picture.is_some() || updates.get("noise").is_none(), InvalidArgument, "`noise` needs an `image`");
        let pieces: Vec<Piece> = picture
            .map(Piece::picture)
            .into_iter()
            .chain(updates.text("text").map(|text| Piece::Text(text.to_owned())))
            .collect();
        ensure!(!pieces.is_empty(), InvalidArgument, "give a `text` or an `image` to append");
        let mut sequence = Sequence::after(model, labels)?;
        pieces.iter().try_for_each(|piece| sequence.piece(Role::User, piece, ControlTokens::read(updates)))?;
        model.load_parts(
            context,
            &["network"],
            Work { cached_rows: sequence.rows(), rows: sequence.rows() - labels.len(), ..Work::default() },
        )?;
        let counters = &mut Counters::default();
        self.past = Prefill { context, model, sequence: &sequence, counters, salt: None, recalls: true }
            .run(&sequence.labels, Some(&self.past))?;
        Ok(())
    }

    fn fork(&self, context: &Context) -> Result<Self> {
        Ok(Self { model: self.model.clone(), past: self.past.fork(context)? })
    }

    fn truncate(&mut self, context: &Context, length: usize) -> Result<()> {
        let labels = self.past.labels();
        ensure!(
            length <= labels.len(),
            InvalidArgument,
            "the cache has {} rows, so {length} cannot be kept",
            labels.len()
        );
        let whole = whole_rows(&labels[..length]);
        ensure!(
            whole == length,
            InvalidArgument,
            "row {length} is within a picture, whose rows saw one another; keep {whole}, or all of it"
        );
        self.past.truncate(context, length)
    }

    fn export(&self, context: &Context) -> Result<Map> {
        let (tokens, marks): (Vec<u32>, Vec<u64>) =
            self.past.labels().iter().map(|label| (token_of(*label), label >> TOKEN_BITS)).unzip();
        Ok(self
            .past
            .export(context)?
            .with("tokens", token_tensor(&tokens))
            .with("fingerprints", Tensor::from_vec(marks, Dtype::I64, &[tokens.len()])))
    }
}
