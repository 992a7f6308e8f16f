//! A stream's state, and a copy of it to return to.

use crate::model::Flood;
use crate::skeleton::Placement;
use crate::steering::{Noise, Steering};
use crate::text::Prompt;
use crate::window::Window;
use rillet_sdk::{Cache, Context, Map, Object, Result, Tensor, bail};
use std::sync::Arc;

/// All but the latents, which are on the device.
#[derive(Clone)]
pub struct State {
    pub window: Window<Prompt>,
    pub steering: Steering,
    pub noise: Noise,
    pub placement: Placement,
}

impl State {
    pub fn describe(&self) -> Map {
        let window = &self.window;
        Map::new()
            .with("steps", window.steps)
            .with("frames", window.committed())
            .with("window", window.size)
            .with("history_cutoff", (window.resets > 0).then_some(window.cutoff))
            .with("history_resets", window.resets)
            .with("visible_history", window.visible_history())
    }
}

/// The C API holds it as a cache.
#[derive(Clone)]
pub struct Snapshot {
    pub state: State,
    /// On the host.
    pub latents: Tensor,
}

impl Object for Snapshot {
    type Model = Flood;

    fn create(_: &Context, _: &Arc<Flood>, _: &str, _: &Map) -> Result<Self> {
        bail!(Unsupported, "this family's only cache is a stream's `snapshot`, which rillet_sampler_fork_cache takes")
    }

    fn describe(&self) -> Map {
        self.state.describe()
    }
}

impl Cache for Snapshot {
    fn append(&mut self, _: &Context, _: &Map) -> Result<()> {
        bail!(Unsupported, "a snapshot never changes")
    }

    fn fork(&self, _: &Context) -> Result<Self> {
        Ok(self.clone())
    }
}
