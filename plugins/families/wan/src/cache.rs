//! A stream's memory as an object of its own, which callers fill with frames, fork, and start samplers from.

use crate::Wan;
use crate::inputs::{self, POSITIVE, shaped};
use crate::memory::{Layout, Memory};
use crate::request::warn_of_window_options;
use crate::runner::{Runner, kept_channels};
use crate::script::{Prompt, Prompts};
use crate::text::Conditioner;
use crate::window::Rules;
use rillet_sdk::{Context, Map, Object, Result, Saved, bail, ensure, error};
use std::sync::Arc;

pub struct Cache {
    model: Arc<Wan>,
    pub memory: Memory,
    /// Made by the first append, on this object's own context.
    tools: Option<(Runner, Conditioner)>,
}

impl Cache {
    pub fn holding(model: &Arc<Wan>, memory: Memory) -> Self {
        Self { model: model.clone(), memory, tools: None }
    }

    /// A fork for a sampler with this layout.
    pub fn continued_by(&self, context: &Context, layout: &Layout, branch: usize) -> Result<Memory> {
        let mut pairs = self.memory.layout.settings().into_iter().zip(layout.settings());
        if let Some(((name, own), (_, given))) = pairs.find(|(own, given)| own != given) {
            bail!(InvalidArgument, "it was made with {name} at {own}, and the sampler has {given}");
        }
        ensure!(!self.memory.open, State, "an append to it did not finish; repeat that append");
        self.memory.fork_for(context, branch)
    }
}

impl Object for Cache {
    type Model = Wan;

    fn create(context: &Context, model: &Arc<Wan>, _task: &str, options: &Map) -> Result<Self> {
        let config = model.network_config()?;
        warn_of_window_options(context, options);
        let layout = Layout {
            grid: inputs::grid(model, options, None, model.size)?,
            rules: Rules::from_options(options)?,
            kept_channels: kept_channels(config.head_size(), options.float("qk_quant_ratio")),
        };
        Ok(Self::holding(model, Memory::new(context, config, layout, true)?))
    }

    fn describe(&self) -> Map {
        self.memory.describe()
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        let mut prompts = Prompts::default();
        Ok(self.memory.save(&mut prompts).with("prompts", prompts.save()))
    }

    fn restore(context: &Context, model: &Arc<Wan>, _task: &str, _options: &Map, state: Saved) -> Result<Self> {
        let config = model.network_config()?;
        let prompts = Prompts::restore(context, config, &state.parts("prompts"))?;
        Ok(Self::holding(model, Memory::restore(context, config, state, &prompts, true)?))
    }
}

impl rillet_sdk::Cache for Cache {
    fn append(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let (config, memory) = (self.model.network_config()?, &mut self.memory);
        let Layout { grid, ref rules, kept_channels } = memory.layout;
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
        let prompt = inputs::prompt(context, updates, config, POSITIVE)?.or(memory.prompt.clone());
        let prompt = prompt.ok_or_else(|| error!(InvalidArgument, "the first append needs a `prompt`"))?;
        let cut = updates.flag("cut") && memory.window.frames > 0;
        if cut {
            rules.check_cut(memory.window.frames)?;
        }
        if self.tools.is_none() {
            let runner = Runner::new(
                context,
                self.model.network(context)?,
                grid,
                memory.layout.longest_pass(),
                rules.capacity,
                kept_channels,
            )?;
            self.tools = Some((runner, Conditioner::new(context, config)?));
        }
        let (runner, text) = self.tools.as_mut().expect("just made");
        text.set(context, &self.model, &runner.network, &prompt)?;
        if memory.open {
            let begun = memory.window.pass().frames.len();
            let same_text = memory.prompt.as_ref().and_then(Prompt::text) == prompt.text();
            ensure!(begun == frames && same_text, State, "an append of {begun} frames did not finish; repeat that one");
        } else {
            memory.follow_prompt(context, runner, &prompt, &text.text)?;
            memory.open_block(frames, cut);
        }
        runner.set_input(context, latents, conditioning)?;
        memory.close_block(context, runner, &text.text)
    }

    fn fork(&self, context: &Context) -> Result<Self> {
        Ok(Self::holding(&self.model, self.memory.fork(context)?))
    }

    fn truncate(&mut self, _context: &Context, _length: usize) -> Result<()> {
        bail!(Unsupported, "a rolling cache has evicted what its earlier frames saw; fork it at the point to return to")
    }

    fn export(&self, _context: &Context) -> Result<Map> {
        bail!(Unsupported, "a rolling cache has no plain layout; use rillet_cache_save")
    }
}
