//! The task `cache`: a rolling KV cache as an object of the API, which callers fill with frames, fork, and start
//! samplers from.

use crate::Wan;
use crate::inputs::{self, POSITIVE, shaped};
use crate::kv_cache::{BlockKv, CacheLayout, RollingKvCache};
use crate::prompts::{Prompt, SavedPrompts};
use crate::request::warn_of_window_options;
use crate::runner::{Runner, kept_channels};
use crate::text::{Embeddings, TextConditioning};
use crate::window::WindowRules;
use rillet_sdk::{Context, Map, Object, Result, Saved, bail, ensure, error};
use std::sync::Arc;

pub struct Cache {
    model: Arc<Wan>,
    pub kv_cache: RollingKvCache,
    /// The buffers that an append needs. The first append makes them, on this object's own context.
    appender: Option<(Runner, TextConditioning)>,
}

impl Cache {
    pub fn holding(model: &Arc<Wan>, kv_cache: RollingKvCache) -> Self {
        Self { model: model.clone(), kv_cache, appender: None }
    }

    /// Forks the cache for one guidance branch of a sampler, whose layout must equal the cache's.
    pub fn continued_by(&self, context: &Context, layout: &CacheLayout, branch: usize) -> Result<RollingKvCache> {
        let mut pairs = self.kv_cache.layout.settings().into_iter().zip(layout.settings());
        if let Some(((name, own), (_, given))) = pairs.find(|(own, given)| own != given) {
            bail!(InvalidArgument, "it was made with {name} at {own}, and the sampler has {given}");
        }
        ensure!(!self.kv_cache.open, State, "an append to it did not finish; repeat that append");
        self.kv_cache.fork_for(context, branch)
    }
}

impl Object for Cache {
    type Model = Wan;

    fn create(context: &Context, model: &Arc<Wan>, _task: &str, options: &Map) -> Result<Self> {
        let config = model.network_config()?;
        model.check_not_only_clips()?;
        warn_of_window_options(context, options);
        let layout = CacheLayout {
            grid: inputs::grid(model, options, None, model.size)?,
            rules: WindowRules::from_options(options)?,
            kept_channels: kept_channels(config.head_size(), options.float("qk_quant_ratio")),
        };
        Ok(Self::holding(model, RollingKvCache::new(context, config, layout, true)?))
    }

    fn describe(&self) -> Map {
        self.kv_cache.describe()
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        let mut prompts = SavedPrompts::default();
        Ok(self.kv_cache.save(&mut prompts).with("prompts", prompts.save()))
    }

    fn restore(context: &Context, model: &Arc<Wan>, _task: &str, _options: &Map, state: Saved) -> Result<Self> {
        let config = model.network_config()?;
        let prompts = SavedPrompts::restore(context, config, &state.parts("prompts"))?;
        Ok(Self::holding(model, RollingKvCache::restore(context, config, state, &prompts, true)?))
    }
}

impl rillet_sdk::Cache for Cache {
    fn append(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let (config, kv_cache) = (self.model.network_config()?, &mut self.kv_cache);
        let CacheLayout { grid, ref rules, kept_channels } = kv_cache.layout;
        let latents = shaped(updates, "latents", &grid.shape(0, config.out_channels))?;
        let latents = latents.ok_or_else(|| error!(InvalidArgument, "`latents` is required"))?;
        let frames = latents.shape()[0];
        ensure!(
            frames <= rules.block,
            InvalidArgument,
            "`latents` has {frames} frames; append one block of at most {} at a time",
            rules.block
        );
        let conditioning = inputs::conditioning(updates, config, grid, frames)?;
        let prompt = inputs::prompt(context, updates, config, POSITIVE)?.or(kv_cache.prompt.clone());
        let prompt = prompt.ok_or_else(|| error!(InvalidArgument, "the first append needs a `prompt`"))?;
        let cut = updates.flag("cut") && kv_cache.window.frames > 0;
        if cut {
            rules.check_cut(kv_cache.window.frames)?;
        }
        if self.appender.is_none() {
            let runner = Runner::new(
                context,
                self.model.network(context)?,
                grid,
                kv_cache.layout.longest_pass(),
                rules.capacity,
                kept_channels,
            )?;
            let text = TextConditioning::new(context, &runner, Embeddings::default())?;
            self.appender = Some((runner, text));
        }
        let (runner, text) = self.appender.as_mut().expect("just made");
        text.set(context, &self.model, runner, &prompt)?;
        text.embeddings.retain(|_| false);
        if kv_cache.open {
            let begun = kv_cache.window.pass().frames.len();
            let same_text = kv_cache.prompt.as_ref().and_then(Prompt::text) == prompt.text();
            ensure!(begun == frames && same_text, State, "an append of {begun} frames did not finish; repeat that one");
        } else {
            kv_cache.recache_on_new_prompt(context, runner, &prompt, &text.kv)?;
            kv_cache.open_block(frames, cut);
        }
        runner.set_input(context, latents, conditioning)?;
        kv_cache.close_block(context, runner, &text.kv, BlockKv::CleanPass)
    }

    fn fork(&self, context: &Context) -> Result<Self> {
        Ok(Self::holding(&self.model, self.kv_cache.fork(context)?))
    }

    fn truncate(&mut self, _context: &Context, _length: usize) -> Result<()> {
        bail!(Unsupported, "a rolling cache has evicted what its earlier frames saw; fork it at the point to return to")
    }

    fn export(&self, _context: &Context) -> Result<Map> {
        bail!(Unsupported, "a rolling cache has no plain layout; use rillet_cache_save")
    }
}
