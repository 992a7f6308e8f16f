//! The rolling KV cache of one guidance branch, and the forward passes that maintain it.
//!
//! Each method that runs the network changes the window only after the pass has succeeded, so a failed call can be
//! repeated.

use crate::network::{Config, PATCH, TextKv};
use crate::prompts::{Prompt, SavedPrompts};
use crate::runner::{Grid, Keys, Runner};
use crate::window::{Pass, Recache, Window, WindowRules};
use rillet_nn::parallel::{owner_of, runs_branch};
use rillet_sdk::{Context, Dtype, Kv, Map, Result, Saved, Span, Tensor, abi, plain};

/// How many earlier latent frames affect a frame's decoded pixels. The VAE's causal convolutions reach back 38, and the
/// VAE treats the first frame that it is given specially.
pub const DECODER_HISTORY: usize = 40;

/// A shorter cache saves neither time nor much memory in 8 bits.
const FEWEST_INT8_TOKENS: usize = 1024;

/// Whether the runtime may keep a cache of this many tokens in 8 bits. Relative RoPE rotates the stored keys in every pass, so it
/// may not. Under fp8 even a short cache is in 8 bits, as saved state has it.
pub fn may_approximate(context: &Context, relative: bool, tokens: usize) -> bool {
    let is_needless = context.wants_int8(abi::INT8_ATTENTION) && tokens < FEWEST_INT8_TOKENS;
    context.wants_fp8(abi::FP8_ATTENTION) && !relative && !is_needless
}

/// The settings that the cached keys depend on, besides the model.
#[derive(Clone, Debug, PartialEq)]
pub struct CacheLayout {
    pub grid: Grid,
    pub rules: WindowRules,
    /// The channels of each query and key head that QK truncation keeps.
    pub kept_channels: usize,
}

impl CacheLayout {
    /// Each setting under the name that a user knows, for error messages.
    pub fn settings(&self) -> [(&'static str, String); 14] {
        let Self { grid: Grid([height, width]), rules, kept_channels } = self;
        [
            ("the latents' size", format!("{width}x{height}")),
            ("`num_frame_per_block`", rules.block.to_string()),
            ("`local_attn_size`", rules.window.to_string()),
            ("`cache_frames`", rules.capacity.to_string()),
            ("`sink_size`", rules.sink.to_string()),
            ("`multi_shot_sink`", rules.multi_shot_sink.to_string()),
            ("`multi_shot_rope_offset`", rules.shot_rope_offset.to_string()),
            ("`shot_clean_recache`", rules.shot_clean_recache.to_string()),
            ("`use_relative_rope`", rules.relative.to_string()),
            ("`recache`", format!("{:?}", rules.recache)),
            ("`context_noise`", rules.context_noise.to_string()),
            ("`t_scale`", rules.t_scale.to_string()),
            ("`temporal_offset`", rules.temporal_offset.to_string()),
            ("the channels that `qk_quant_ratio` keeps", kept_channels.to_string()),
        ]
    }

    /// The tokens that this rank stores: the cache's capacity if it runs the branch, and else none.
    fn stored_tokens(&self, held: bool) -> Span {
        Span { start: 0, count: if held { self.rules.capacity * self.grid.tokens() } else { 0 } }
    }

    fn empty_store(&self, context: &Context, config: &Config) -> Result<Kv> {
        let approximate = may_approximate(context, self.rules.relative, self.stored_tokens(true).count);
        Kv::rolling(context, [config.layers, config.heads, config.head_size()], approximate)
    }

    /// The most frames that one pass can have.
    pub fn longest_pass(&self) -> usize {
        if self.rules.recache == Recache::None { self.rules.block } else { self.rules.window }
    }
}

/// Which keys and values the cache keeps for a finished block.
#[derive(Clone, Copy, PartialEq)]
pub enum BlockKv {
    /// Those of one more pass, over the finished latents.
    CleanPass,
    /// Those that the last denoising step wrote, from latents that still had noise.
    LastStep,
}

/// The keys and values of a stream's recent frames and of its sink frames.
pub struct RollingKvCache {
    pub layout: CacheLayout,
    pub window: Window,
    kv: Kv,
    /// Whether this rank runs the branch. If not, it stores no keys and values, and only tracks the window.
    held: bool,
    /// The network's inputs for the latest frames, frame `f` at `f % window`, if recaching can need them.
    recent: Option<Tensor>,
    /// The latest finished latents, frame `f` at `f % DECODER_HISTORY`, for the decoder of a stream that goes on from here.
    history: Tensor,
    /// The prompt of the latest block.
    pub prompt: Option<Prompt>,
    /// Whether the prompt has changed and the recache pass has yet to run.
    stale: bool,
    /// Whether the latest block has yet to be closed. Its slots then hold the keys and values of its latest denoising
    /// step, if it has had one.
    pub open: bool,
    /// The window before the open block was admitted.
    before_block: Option<Window>,
}

impl RollingKvCache {
    pub fn new(context: &Context, config: &Config, layout: CacheLayout, held: bool) -> Result<Self> {
        let CacheLayout { grid, rules, .. } = &layout;

        let mut kv = layout.empty_store(context, config)?;
        kv.reserve(context, layout.stored_tokens(held))?;
        let recent = (rules.recache != Recache::None)
            .then(|| context.zeros(Dtype::F32, &grid.shape(rules.window, config.in_channels)));
        Ok(Self {
            window: Window::new(rules.clone()),
            kv,
            held,
            recent: recent.transpose()?,
            history: context.zeros(Dtype::F32, &grid.shape(DECODER_HISTORY, config.out_channels))?,
            layout,
            prompt: None,
            stale: false,
            open: false,
            before_block: None,
        })
    }

    pub fn fork(&self, context: &Context) -> Result<Self> {
        Ok(Self {
            layout: self.layout.clone(),
            window: self.window.clone(),
            kv: self.kv.fork(context)?,
            recent: self.recent.as_ref().map(|recent| context.keep(recent, Dtype::F32)).transpose()?,
            history: context.keep(&self.history, Dtype::F32)?,
            prompt: self.prompt.clone(),
            before_block: self.before_block.clone(),
            ..*self
        })
    }

    pub fn save(&self, prompts: &mut SavedPrompts) -> Map {
        let known = self.window.frames.min(DECODER_HISTORY);
        Map::new()
            .with("grid", plain(&self.layout.grid.0))
            .with("kept_channels", self.layout.kept_channels)
            .with("window", plain(&self.window))
            .with("kv", self.kv.saved())
            .with("recent", self.recent.clone())
            .with("history", (known > 0).then(|| self.history.slice(0, 0..known)))
            .with("prompt", self.prompt.as_ref().map(|prompt| prompts.number_of(prompt)))
            .with("stale", self.stale)
            .with("open", self.open)
            .with("before_block", plain(&self.before_block))
    }

    pub fn restore(
        context: &Context,
        config: &Config,
        state: Saved,
        prompts: &SavedPrompts,
        held: bool,
    ) -> Result<Self> {
        let (window, grid, kept_channels): (Window, _, _) =
            (state.plain("window")?, Grid(state.plain("grid")?), state.plain("kept_channels")?);
        state.check("window", window.is_sound())?;
        let before_block: Option<Window> = state.plain("before_block")?;
        state.check(
            "before_block",
            before_block.as_ref().is_none_or(|own| own.is_sound() && own.rules == window.rules),
        )?;
        state.check("grid", grid.0.iter().all(|side| (1..1 << 16).contains(side) && side.is_multiple_of(PATCH)))?;
        state.check("kept_channels", kept_channels <= config.head_size().next_multiple_of(8))?;
        let layout = CacheLayout { grid, rules: window.rules.clone(), kept_channels };
        let mut kv = layout.empty_store(context, config)?;
        state.check("kv", state.store(context, "kv", &mut kv)? == layout.stored_tokens(held).count)?;
        let recent = || {
            let recent = state.tensor("recent")?;
            recent.check_floats("recent", &grid.shape(layout.rules.window, config.in_channels))?;
            context.keep(recent, Dtype::F32)
        };
        // State of format 1 has no history, and gets the mean latent in its place.
        let history = context.zeros(Dtype::F32, &grid.shape(DECODER_HISTORY, config.out_channels))?;
        if state.0.get("history").is_some() {
            state.fill(context, "history", &history.slice(0, 0..window.frames.min(DECODER_HISTORY)))?;
        }
        Ok(Self {
            history,
            recent: (layout.rules.recache != Recache::None).then(recent).transpose()?,
            prompt: prompts.named(state, "prompt")?,
            stale: state.plain("stale")?,
            open: state.plain("open")?,
            before_block,
            layout,
            window,
            kv,
            held,
        })
    }

    /// Forks a cache that every rank holds, for use as a guidance branch. Ranks that do not run the branch drop the
    /// keys and values.
    pub fn fork_for(&self, context: &Context, branch: usize) -> Result<Self> {
        let mut fork = Self { held: runs_branch(context, branch), ..self.fork(context)? };
        fork.kv.truncate(context, self.layout.stored_tokens(fork.held).count).map(|()| fork)
    }

    /// Forks a guidance branch's cache, and sends its keys and values to every rank.
    pub fn fork_for_all(&self, context: &Context, branch: usize) -> Result<Self> {
        let mut fork = Self { held: true, ..self.fork(context)? };
        if !self.held {
            fork.kv.reserve(context, self.layout.stored_tokens(true))?;
        }
        fork.kv.broadcast(context, context.layout().guidance, owner_of(context, branch)).map(|()| fork)
    }

    /// Forks the positive branch's cache for use as another branch.
    pub fn fork_to_branch(&self, context: &Context, branch: usize) -> Result<Self> {
        let mut fork = Self { held: runs_branch(context, branch), ..self.fork_for_all(context, 0)? };
        fork.kv.truncate(context, self.layout.stored_tokens(fork.held).count).map(|()| fork)
    }

    /// Empties the cache. The store is made anew, since in FP8 old tokens would affect the scales of new ones beside
    /// them.
    pub fn clear(&mut self, context: &Context, config: &Config) -> Result<()> {
        self.kv = self.layout.empty_store(context, config)?;
        context.zero(&self.history)?;
        (self.window, self.prompt, self.stale, self.open, self.before_block) =
            (Window::new(self.layout.rules.clone()), None, false, false, None);
        self.kv.reserve(context, self.layout.stored_tokens(self.held)).map(drop)
    }

    /// Records the next block's prompt. If that is a new one and the option `recache` asks for it, recomputes the
    /// cached frames' keys and values under `text`.
    pub fn recache_on_new_prompt(
        &mut self,
        context: &Context,
        runner: &mut Runner,
        prompt: &Prompt,
        text: &TextKv,
    ) -> Result<()> {
        self.stale |= self.prompt.replace(prompt.clone()).is_some_and(|last| last != *prompt);
        if let Some(recent) = self.recent.clone().filter(|_| self.stale && self.window.frames > 0) {
            let (_range, mut window) = (context.trace(c"rebuild pass"), self.window.clone());
            let pass = window.recache();
            let input = runner.input(pass.frames.len());
            for (index, frame) in pass.frames.clone().enumerate() {
                context.copy(&recent.at(0, frame % window.rules.window), &input.at(0, index))?;
            }
            self.store(context, runner, text, &pass)?;
            self.window = window;
        }
        self.stale = false;
        Ok(())
    }

    /// Makes room for the next block, which starts a shot if `cut`.
    pub fn open_block(&mut self, frames: usize, cut: bool) {
        self.before_block = Some(self.window.clone());
        self.window.open_block(frames, cut);
        self.open = true;
    }

    /// Takes back the admission of the open block, if there is one. The frames that it evicted are listed again, though their keys and
    /// values are gone. No pass reads those: a recache pass writes them first, and the same block evicts them again.
    pub fn drop_block(&mut self) {
        if let Some(window) = self.before_block.take() {
            (self.window, self.open) = (window, false);
        }
    }

    /// A denoising pass over the runner's input.
    pub fn predict(
        &mut self,
        context: &Context,
        runner: &mut Runner,
        timesteps: &[f64],
        text: &TextKv,
        velocity: &Tensor,
    ) -> Result<()> {
        let keys = Keys::Cached { kv: &mut self.kv, pass: &self.window.pass(), relative: self.layout.rules.relative };
        runner.run(context, timesteps, text, keys, Some(velocity))
    }

    /// Records the finished block in the runner's input, and settles its keys and values.
    pub fn close_block(&mut self, context: &Context, runner: &mut Runner, text: &TextKv, keep: BlockKv) -> Result<()> {
        // The last step's keys and values stay behind if the block moves, and they have seen the shots that are evicted.
        let runs_pass = keep == BlockKv::CleanPass || self.window.closing_evicts_shots();
        let (_range, mut window) = (runs_pass.then(|| context.trace(c"clean pass")), self.window.clone());
        let pass = window.close_block();
        if runs_pass {
            self.store(context, runner, text, &pass)?;
        }
        let (input, channels) = (runner.input(pass.frames.len()), self.history.shape()[1]);
        for (index, frame) in pass.frames.enumerate() {
            context.copy(&input.at(0, index).slice(0, 0..channels), &self.history.at(0, frame % DECODER_HISTORY))?;
            if let Some(recent) = &self.recent {
                context.copy(&input.at(0, index), &recent.at(0, frame % window.rules.window))?;
            }
        }
        (self.window, self.open, self.before_block) = (window, false, None);
        Ok(())
    }

    /// The latents of the last frames, oldest first. No block may be open.
    pub fn latest_latents(&self, context: &Context) -> Result<Tensor> {
        let frames = self.window.frames.saturating_sub(DECODER_HISTORY)..self.window.frames;
        let latents = context.owned(Dtype::F32, &self.layout.grid.shape(frames.len(), self.history.shape()[1]))?;
        for (index, frame) in frames.enumerate() {
            context.copy(&self.history.at(0, frame % DECODER_HISTORY), &latents.at(0, index))?;
        }
        Ok(latents)
    }

    /// Runs a pass that only writes keys and values.
    fn store(&mut self, context: &Context, runner: &mut Runner, text: &TextKv, pass: &Pass) -> Result<()> {
        if !self.held {
            return Ok(());
        }
        let WindowRules { relative, context_noise, .. } = self.layout.rules;
        runner.run(
            context,
            &vec![context_noise; pass.frames.len()],
            text,
            Keys::Cached { kv: &mut self.kv, pass, relative },
            None,
        )
    }

    pub fn describe(&self) -> Map {
        let frames: Vec<usize> = self.window.list.iter().map(|entry| entry.frame).collect();
        let pinned: Vec<usize> =
            self.window.pin.clone().into_iter().flatten().filter_map(|index| frames.get(index).copied()).collect();
        Map::new().with("latent_frames", self.window.frames).with("cached_frames", frames).with("pinned_frames", pinned)
    }
}
