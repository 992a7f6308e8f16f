//! The defaults that a model runs with: its config's, else its preset's.

use super::Preset;
use super::Settings;
use crate::vae::TIME_STRIDE;
use rillet_sdk::Map;

/// The options of a stream that a cache takes too.
const WINDOW_OPTIONS: [&str; 10] = [
    "num_frame_per_block",
    "local_attn_size",
    "sink_size",
    "multi_shot_sink",
    "multi_shot_rope_offset",
    "shot_clean_recache",
    "use_relative_rope",
    "recache",
    "context_noise",
    "t_scale",
];

/// Those that a whole clip takes from a config.
const CLIP_OPTIONS: [&str; 5] = ["timestep_shift", "sampling_steps", "guidance_scale", "negative_prompt", "seed"];

impl Settings {
    /// The usual height and width, and the model's description.
    pub fn describe(&self, preset: Preset, large: bool, stride: usize, clip_shift: Option<f64>) -> ([usize; 2], Map) {
        let (size, fps, pictures) = if large { ([704, 1280], 24usize, 121) } else { ([480, 832], 16, 81) };
        let size = self.latent_size.map_or(size, |size| size.map(|side| side * stride));
        let pictures = self.latent_frames.map_or(pictures, |frames| frames * TIME_STRIDE + 1 - TIME_STRIDE);
        let stream = self.stream.clone().unwrap_or_else(|| preset.stream(large));
        let only = |names: &[&str]| {
            Map(stream.0.clone().into_iter().filter(|(name, _)| names.contains(&name.as_str())).collect())
        };
        let mut prompts = only(&["num_frame_per_block", "independent_first_frame", "scene_cut_prefix"])
            .with("pixel_frames", pictures);
        prompts.0.extend(self.prompts.0.clone());
        let mut clip = Map::new().with("pixel_frames", pictures).with("timestep_shift", clip_shift);
        clip.0.extend(only(if self.stream.is_some() { &CLIP_OPTIONS } else { &[] }).0);
        let defaults = Map::new()
            .with("generate", clip)
            .with("cache", only(&WINDOW_OPTIONS))
            .with("read_prompts", prompts)
            .with("stream", stream);
        let description = Map::new()
            .with("preset", preset.name())
            .with("default_task", if preset == Preset::Wan && self.stream.is_none() { "generate" } else { "stream" })
            .with("defaults", defaults)
            .with("fps", fps)
            .with("height", size[0])
            .with("width", size[1])
            .with("stride", stride)
            .with("pixel_frames", pictures)
            .with("videos_per_prompt", self.videos_per_prompt);
        (size, description)
    }
}
