//! A context as an object of its own, which callers fill, fork, and start samplers from.
//!
//! A source's tokens depend on the request's task, so a cache keeps its inputs beside the keys and values for one task. A
//! request takes as many of those as it can, and computes the rest from the inputs.

use crate::Lance;
use crate::conversation::{Conversation, Item};
use crate::export::{export, import_items};
use crate::prefill::prefill;
use crate::sequence::{Block, Sequence, Task};
use crate::variant::Variant;
use rillet_nn::llm::{ControlTokens, KvContext};
use rillet_nn::mot::MotModel;
use rillet_sdk::{Context, Map, Object, Result, Saved, bail, ensure, plain};
use std::sync::Arc;

pub struct Cache {
    model: Arc<Lance>,
    /// The option `for_task`.
    task: String,
    pub conversation: Conversation,
    /// The transformer that computed `kv`.
    variant: Arc<Variant>,
    kv: KvContext,
    /// As [`Sequence::item_ends`], or empty before the first item.
    item_ends: Vec<usize>,
}

impl Cache {
    /// Computes the conversation's keys and values, less those that `earlier` has for the transformer that they need.
    pub fn build<'a>(
        context: &Context,
        model: &Arc<Lance>,
        task: &str,
        conversation: Conversation,
        earlier: impl FnOnce(&Arc<Variant>) -> Option<&'a KvContext>,
    ) -> Result<Self> {
        let variant = model.variant(Task::named(task).involves_video(&conversation)).clone();
        let Sequence { blocks, item_ends, .. } = Sequence::new(&variant, Task::named(task), &conversation)?;
        let has_sources = conversation.media().next().is_some();
        let _weights = (
            variant.network(context)?,
            (task != "text" && has_sources).then(|| variant.generation(context)).transpose()?,
        );
        let kv = prefill(context, &variant, &blocks, earlier(&variant), conversation.settings.text("cache_salt"));
        variant.wait_if_offloaded(context)?;
        Ok(Self { model: model.clone(), task: task.to_owned(), kv: kv?, conversation, variant, item_ends })
    }

    /// Takes the conversation's keys and values from the options `keys` and `values`.
    fn import(
        context: &Context,
        model: &Arc<Lance>,
        task: String,
        conversation: Conversation,
        options: &Map,
    ) -> Result<Self> {
        let variant = model.variant(Task::named(&task).involves_video(&conversation)).clone();
        let Sequence { blocks, item_ends, .. } = Sequence::new(&variant, Task::named(&task), &conversation)?;
        let labels: Vec<u64> = blocks.iter().flat_map(Block::labels).collect();
        let mut kv = KvContext::new(context, variant.llm().kv_layout())?;
        let (given, needed) = (kv.check_import(context, options)?, labels.len());
        ensure!(
            given == needed,
            InvalidArgument,
            "`keys` has {given} tokens, and the system prompt and `items` have {needed}"
        );
        kv.import(context, options, labels)?;
        Ok(Self { model: model.clone(), task, conversation, variant, kv, item_ends })
    }

    /// Its keys and values, if they are this transformer's.
    pub fn kv_of(&self, variant: &Arc<Variant>) -> Option<&KvContext> {
        Arc::ptr_eq(&self.variant, variant).then_some(&self.kv)
    }
}

impl Object for Cache {
    type Model = Lance;

    fn create(context: &Context, model: &Arc<Lance>, _task: &str, options: &Map) -> Result<Self> {
        let (task, variant) = (options.need("for_task", Map::text)?.to_owned(), model.variant(false).clone());
        // With a seed of its own, the sources' latents serve requests of any seed.
        let mut conversation = Conversation::default();
        conversation.configure(&Map::new().with("vae_seed", (task != "text").then_some(0usize)));
        conversation.configure(options);
        conversation.items = import_items(context, model, options)?;
        if options.get("keys").or(options.get("values")).is_some() {
            return Self::import(context, model, task, conversation, options);
        }
        if !conversation.items.is_empty() {
            return Self::build(context, model, &task, conversation, |_| None);
        }
        let kv = KvContext::new(context, variant.llm().kv_layout())?;
        Ok(Self { model: model.clone(), task, conversation, variant, kv, item_ends: Vec::new() })
    }

    fn describe(&self) -> Map {
        Map::new()
            .with("length", self.kv.token_count())
            .with("item_ends", self.item_ends.get(1..).unwrap_or(&[]).to_vec())
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        let state = self.kv.save().with("for_task", self.task.as_str()).with("conversation", self.conversation.save()?);
        Ok(state.with("is_second", self.variant.is_second).with("item_ends", plain(&self.item_ends)))
    }

    fn restore(context: &Context, model: &Arc<Lance>, _task: &str, _options: &Map, state: Saved) -> Result<Self> {
        let (variant, item_ends) =
            (model.variant(state.plain("is_second")?).clone(), state.plain::<Vec<usize>>("item_ends")?);
        let conversation = Conversation::restore(context, model, state.part("conversation")?)?;
        let (kv, items) = (KvContext::restore(context, variant.llm().kv_layout(), state)?, conversation.items.len());
        let is_whole = item_ends.len() == items + 1 && item_ends.is_sorted() && item_ends[items] == kv.token_count();
        state.check("item_ends", is_whole || (item_ends.is_empty() && items + kv.token_count() == 0))?;
        Ok(Self { model: model.clone(), task: state.plain("for_task")?, conversation, variant, kv, item_ends })
    }
}

impl rillet_sdk::Cache for Cache {
    fn append(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let mut conversation = self.conversation.clone();
        conversation.append(context, &self.model, updates, ["text", "noise"], ControlTokens::read(updates))?;
        let has_grown = conversation.items.len() > self.conversation.items.len();
        ensure!(has_grown, InvalidArgument, "give a `text`, an `image` or a `video` to append");
        *self = Self::build(context, &self.model, &self.task, conversation, |variant| self.kv_of(variant))?;
        Ok(())
    }

    fn fork(&self, context: &Context) -> Result<Self> {
        Ok(Self {
            model: self.model.clone(),
            task: self.task.clone(),
            conversation: self.conversation.clone(),
            variant: self.variant.clone(),
            kv: self.kv.fork(context)?,
            item_ends: self.item_ends.clone(),
        })
    }

    fn truncate(&mut self, context: &Context, length: usize) -> Result<()> {
        let count = self.kv.token_count();
        ensure!(length <= count, InvalidArgument, "the cache has {count} tokens, so {length} cannot be kept");
        // The system prompt and the items that end within `length`.
        let whole = self.item_ends.partition_point(|end| *end <= length);
        let into_next = length - whole.checked_sub(1).map_or(0, |last| self.item_ends[last]);
        let items = &mut self.conversation.items;
        let cut = match whole.checked_sub(1).and_then(|next| items.get(next)) {
            _ if into_next == 0 => None,
            Some(Item::Text(ids)) => Some(Item::Text(ids[..into_next.min(ids.len())].to_vec())),
            _ => bail!(
                InvalidArgument,
                "token {length} is within an image, a video or the system prompt; keep {} or {}",
                length - into_next,
                self.item_ends[whole]
            ),
        };
        self.kv.truncate(context, length)?;
        items.truncate(whole.saturating_sub(1));
        self.item_ends.truncate(whole);
        self.item_ends.extend(cut.is_some().then_some(length));
        items.extend(cut);
        Ok(())
    }

    fn export(&self, context: &Context) -> Result<Map> {
        let mut options = export(&self.conversation)?.with("for_task", self.task.as_str());
        if self.kv.token_count() > 0 {
            // The items that a truncation leaves may call for another system prompt or transformer.
            let conversation = self.conversation.clone();
            let current = Self::build(context, &self.model, &self.task, conversation, |variant| self.kv_of(variant))?;
            options.0.extend(current.kv.export(context)?.0);
        }
        Ok(options)
    }
}
