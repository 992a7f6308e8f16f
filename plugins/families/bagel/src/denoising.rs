//! The size, the schedule and the step cache of an image request.

use crate::Bagel;
use rillet_nn::mot::{Denoiser, DenoiserSetup, read_schedule};
use rillet_nn::step_cache::StepCache;
use rillet_sdk::{Context, Map, Result, Saved, ensure};

pub const DEFAULT_SIDE: usize = 1024;

/// The main context, the one without the last text, and the one without images.
pub const MAX_BRANCHES: usize = 3;
/// TeaCache's rescaling of the input's relative change, as fitted for BAGEL, from x⁴ down.
const TEA_POLYNOMIAL: [f64; 5] = [1.33313129e6, -1.68644226e5, 7.95050740e3, -163.747873, 1.26352397];

/// `size` is that of the last given image.
pub fn start(context: &Context, model: &Bagel, options: &Map, size: Option<[usize; 2]>) -> Result<Denoiser> {
    let layout = model.latent_layout()?;
    let updates = options.need("steps", Map::count)? - usize::from(options.text("schedule") != Some("lance"));
    ensure!(updates > 0, InvalidArgument, "option `steps` counts time points, so the least is 2");
    let [height, width] = size.unwrap_or([DEFAULT_SIDE.min(layout.largest_side()); 2]);
    let size = [options.count("height").unwrap_or(height), options.count("width").unwrap_or(width)];
    let step_cache = |cache| StepCache::read(cache, model.config.llm.layers, MAX_BRANCHES, TEA_POLYNOMIAL);
    let setup = DenoiserSetup {
        latent: layout.config,
        grid: layout.grid(options.need("frames", Map::count)?, size)?,
        schedule: read_schedule(options, updates)?,
        step_cache: options.map("cache").map(step_cache).transpose()?,
    };
    Denoiser::new(context, model, setup, options)
}

pub fn restore(context: &Context, model: &Bagel, options: &Map, state: Saved) -> Result<Denoiser> {
    let options = state.over(options, &["height", "width", "noise", "step_noise"]);
    start(context, model, &options, None)?.restore(context, state)
}
