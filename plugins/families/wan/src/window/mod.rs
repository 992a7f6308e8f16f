//! The bookkeeping of the rolling KV cache: which frames it holds, in which slots, and at which RoPE positions. No
//! tensor is involved.

use rillet_sdk::{Map, Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::ops::Range;

/// Which cached frames are recomputed under a new prompt: LongLive's KV recaching.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Recache {
    None,
    KeepSink,
    All,
}

/// The options that govern the cache. Sizes are in latent frames. Saved state holds the fields' names.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct WindowRules {
    /// The frames that are denoised together.
    pub block: usize,
    /// The most frames that a pass attends to.
    pub window: usize,
    /// The most frames that the cache holds.
    pub capacity: usize,
    /// The attention sink: the video's first frames, which are never evicted.
    pub sink: usize,
    /// Whether the current shot's first frames are a second sink.
    pub multi_shot_sink: bool,
    /// The amount that each cut adds to the temporal RoPE position.
    pub shot_rope_offset: f64,
    /// Whether a cut evicts every frame but the global sink.
    pub shot_clean_recache: bool,
    /// Whether a frame's RoPE position is its place in the window, and not in the video.
    pub relative: bool,
    pub recache: Recache,
    /// The timestep of clean and recache passes.
    pub context_noise: f64,
    pub t_scale: f64,
    pub temporal_offset: f64,
}

impl WindowRules {
    pub fn from_options(options: &Map) -> Result<Self> {
        let window = options.need("local_attn_size", Map::count)?;
        let number = |name, default| options.float(name).unwrap_or(default);
        let rules = Self {
            block: options.need("num_frame_per_block", Map::count)?,
            window,
            capacity: options.count("cache_frames").unwrap_or(window),
            sink: options.count("sink_size").unwrap_or(0),
            multi_shot_sink: options.flag("multi_shot_sink"),
            shot_rope_offset: number("multi_shot_rope_offset", 0.0),
            shot_clean_recache: options.flag("shot_clean_recache"),
            relative: options.flag("use_relative_rope"),
            recache: match options.text("recache") {
                Some("keep_sink") => Recache::KeepSink,
                Some("all") => Recache::All,
                _ => Recache::None,
            },
            context_noise: number("context_noise", 0.0),
            t_scale: number("t_scale", 1.0),
            temporal_offset: number("temporal_offset", 0.0),
        };
        let (least, capacity) = (rules.sink + rules.block, rules.capacity);
        ensure!(
            window >= least,
            InvalidArgument,
            "`local_attn_size` is {window}; `sink_size` and `num_frame_per_block` need at least {least}"
        );
        ensure!(
            capacity >= window,
            InvalidArgument,
            "`cache_frames` is {capacity}; the least is `local_attn_size`, {window}"
        );
        ensure!(
            capacity == window || rules.recache == Recache::None,
            InvalidArgument,
            "with `recache`, `cache_frames` must be {window}"
        );
        Ok(rules)
    }

    /// With `multi_shot_sink`, the frames that stay through every shot; else 0.
    fn global_sink(&self) -> usize {
        if self.multi_shot_sink { self.sink } else { 0 }
    }

    /// Whether a cut changes what the cache holds, or its positions.
    pub fn has_shots(&self) -> bool {
        self.global_sink() > 0 || (self.shot_rope_offset != 0.0 && !self.relative)
    }

    /// Refuses a scene cut at a block that starts with this frame.
    pub fn check_cut(&self, frame: usize) -> Result<()> {
        let (global, window) = (self.global_sink(), self.window);
        let least = global + global.min(self.block) + self.block;
        ensure!(
            window >= least,
            InvalidArgument,
            "a scene cut pins frames, so it needs a `local_attn_size` of at least {least}, not {window}"
        );
        ensure!(
            !self.shot_clean_recache || frame >= global,
            InvalidArgument,
            "with `shot_clean_recache`, a scene cut cannot come before latent frame {global}"
        );
        Ok(())
    }
}

/// A cached frame. Its slot is its place in storage, which eviction never moves.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct CachedFrame {
    pub frame: usize,
    pub slot: usize,
    pub position: f64,
}

/// One run of the network against the cache.
pub struct Pass {
    pub frames: Range<usize>,
    pub positions: Vec<f64>,
    /// The slots that the pass's last frames are written to. Any frames before those serve only as queries.
    pub writes: Vec<usize>,
    /// The frames that the pass attends to, oldest first, at the positions that their keys have in this pass.
    pub attends: Vec<CachedFrame>,
}

/// The cache's contents. Saved state holds the fields' names.
#[derive(Clone, Deserialize, Serialize)]
pub struct Window {
    pub rules: WindowRules,
    /// The cached frames, oldest first.
    pub list: Vec<CachedFrame>,
    /// The indices in `list` of the current shot's sink.
    pub pin: Option<Range<usize>>,
    /// Frames so far, the latest block's included.
    pub frames: usize,
    offset: f64,
    /// The latest block: its size, and whether it starts a shot.
    block: (usize, bool),
    /// The positions of the latest frames, for recaching.
    recent: VecDeque<f64>,
}

impl Window {
    pub fn new(rules: WindowRules) -> Self {
        Self {
            list: Vec::new(),
            pin: None,
            frames: 0,
            offset: rules.temporal_offset,
            block: (0, false),
            recent: VecDeque::new(),
            rules,
        }
    }

    /// Whether a window read from a file stays within its store.
    pub fn is_sound(&self) -> bool {
        let WindowRules { block, window, capacity, sink, .. } = self.rules;
        let sizes = (1..=window).contains(&block) && sink <= window - block && window <= capacity && capacity < 1 << 16;
        let list = self.list.len() <= capacity.min(self.frames) && self.list.iter().all(|entry| entry.slot < capacity);
        let pin = self.pin.as_ref().is_none_or(|pin| pin.start <= pin.end && pin.end <= self.list.len());
        sizes
            && list
            && pin
            && self.block.0 <= block.min(self.list.len())
            && self.recent.len() == window.min(self.frames)
    }

    /// The length of the list's prefix that eviction spares.
    fn protected(&self) -> usize {
        let global = self.rules.global_sink();
        match &self.pin {
            None => self.rules.sink,
            Some(pin) if pin.start == global => pin.end,
            Some(_) => global,
        }
    }

    /// Admits the next block.
    pub fn open_block(&mut self, size: usize, cut: bool) {
        self.offset += if cut { self.rules.shot_rope_offset } else { 0.0 };
        self.recent
            .extend((self.frames..self.frames + size).map(|frame| (frame as f64 + self.offset) * self.rules.t_scale));
        self.recent.drain(..self.recent.len().saturating_sub(self.rules.window));
        (self.frames, self.block) = (self.frames + size, (size, cut));
        self.admit();
    }

    fn admit(&mut self) {
        let (size, protected) = (self.block.0, self.protected());
        let excess = (self.list.len() + size).saturating_sub(self.rules.capacity);
        if excess > 0 {
            self.list.drain(protected..protected + excess);
            if let Some(pin) = self.pin.take_if(|pin| pin.start >= protected) {
                self.pin = pin.start.checked_sub(excess).map(|start| start..start + pin.len());
            }
        }
        // Taking the lowest free slots keeps the occupied ones a dense prefix of the storage.
        let free: Vec<usize> =
            (0..).filter(|slot| self.list.iter().all(|entry| entry.slot != *slot)).take(size).collect();
        let positions = self.recent.range(self.recent.len() - size..);
        let entries = (self.frames - size..).zip(free).zip(positions).map(|((frame, slot), position)| CachedFrame {
            frame,
            slot,
            position: *position,
        });
        self.list.extend(entries);
    }

    /// The frames that a pass attends to: every cached one, unless the cache is larger than the window.
    fn visible(&self) -> Vec<CachedFrame> {
        let (length, protected) = (self.list.len(), self.protected());
        let mut visible = self.list.clone();
        if length > self.rules.window {
            let pin = self
                .pin
                .clone()
                .filter(|pin| (protected..length - self.rules.window).contains(&pin.start))
                .unwrap_or(0..0);
            let latest = self.rules.window - protected - pin.len();
            visible = [&self.list[..protected], &self.list[pin], &self.list[protected.max(length - latest)..]].concat();
        }
        if self.rules.relative {
            visible
                .iter_mut()
                .enumerate()
                .for_each(|(index, entry)| entry.position = index as f64 * self.rules.t_scale);
        }
        visible
    }

    /// A pass over the open block.
    pub fn pass(&self) -> Pass {
        let attends = self.visible();
        let own = &attends[attends.len() - self.block.0..];
        let (positions, writes) = own.iter().map(|entry| (entry.position, entry.slot)).unzip();
        Pass { frames: self.frames - own.len()..self.frames, positions, writes, attends }
    }

    /// Whether closing the open block evicts the earlier shots, and so moves the block to other slots.
    pub fn closing_evicts_shots(&self) -> bool {
        let (_, cut) = self.block;
        cut && self.rules.global_sink() > 0 && self.rules.shot_clean_recache
    }

    /// Ends the open block, and returns its clean pass.
    pub fn close_block(&mut self) -> Pass {
        let ((size, cut), global) = (self.block, self.rules.global_sink());
        let pins = cut && global > 0;
        if self.closing_evicts_shots() {
            self.list.truncate(global);
            self.pin = None;
            self.admit();
        }
        let pass = self.pass();
        if pins {
            let start = self.list.len() - size;
            self.pin = Some(start..start + global.min(size));
        }
        pass
    }

    /// Recaching: replaces the cached frames with the latest ones, and returns the pass that computes them under a new
    /// prompt.
    pub fn recache(&mut self) -> Pass {
        let count = self.list.len();
        let frames = self.frames - count..self.frames;
        let kept =
            if self.rules.recache == Recache::KeepSink && frames.start > 0 { self.rules.sink.min(count) } else { 0 };
        let mut positions: Vec<f64> = self.recent.range(self.recent.len() - count..).copied().collect();
        for (index, entry) in self.list.iter_mut().enumerate().skip(kept) {
            (entry.frame, entry.position) = (frames.start + index, positions[index]);
        }
        // The frames that are written take their slots in rising order, so that they are stored as one run.
        let mut writes: Vec<usize> = self.list[kept..].iter().map(|entry| entry.slot).collect();
        writes.sort_unstable();
        self.list[kept..].iter_mut().zip(&writes).for_each(|(entry, slot)| entry.slot = *slot);
        let attends = self.visible();
        if self.rules.relative {
            positions = attends.iter().map(|entry| entry.position).collect();
        }
        Pass { frames, positions, writes, attends }
    }
}

#[cfg(test)]
mod tests;
