//! The defaults that a model runs with: its preset's and its config's.

use super::settings::lay_over;
use super::{NetworkFile, Preset, Settings};
use rillet_nn::wan_vae::TIME_STRIDE;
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

/// The options that a whole clip takes from a config.
const CLIP_OPTIONS: [&str; 8] = [
    "sample_solver",
    "timestep_shift",
    "sampling_steps",
    "denoising_step_list",
    "warp_denoising_step",
    "guidance_scale",
    "negative_prompt",
    "seed",
];

fn only(options: &Map, names: &[&str]) -> Map {
    Map(options.0.clone().into_iter().filter(|(name, _)| names.contains(&name.as_str())).collect())
}

impl Settings {
    /// The usual height and width, and the model's description. `large` is whether the latents are those of Wan 2.2's VAE.
    pub fn describe(
        &self,
        network: Option<&NetworkFile>,
        preset: Preset,
        large: bool,
        stride: usize,
    ) -> ([usize; 2], Map) {
        let release = network.and_then(|file| file.release);
        let (size, fps, pixel_frames) = if large { ([704, 1280], 24usize, 121) } else { ([480, 832], 16, 81) };
        let size = release.and_then(|release| release.frame_size).unwrap_or(size);
        let size = self.latent_size.map_or(size, |size| size.map(|side| side * stride));
        let pixel_frames = self.latent_frames.map_or(pixel_frames, |frames| frames * TIME_STRIDE + 1 - TIME_STRIDE);

        let streams = preset.options("stream").is_some() || !self.keeps_task() || (self.is_whole() && preset.is_wan());
        // A whole-clip network streams with the options of the LongLive that was trained from it.
        let released = preset.options("stream").or_else(|| Preset::longlive(large).options("stream"));
        let mut stream = released.filter(|_| !self.is_whole()).unwrap_or_default();
        lay_over(&mut stream, &self.sampling);
        let mut clip = preset.options("generate").unwrap_or_default().with("pixel_frames", pixel_frames);
        lay_over(&mut clip, &network.map(|file| file.scheduler.clone()).unwrap_or_default());
        lay_over(&mut clip, &only(&self.sampling, &CLIP_OPTIONS));
        let mut prompts = only(&stream, &["num_frame_per_block", "independent_first_frame", "scene_cut_prefix"])
            .with("pixel_frames", pixel_frames);
        lay_over(&mut prompts, &self.prompts);
        let defaults = Map::new()
            .with("generate", clip)
            .with("cache", only(&stream, &WINDOW_OPTIONS))
            .with("read_prompts", prompts)
            .with("stream", stream);
        let description = Map::new()
            .with("release", release.map(|release| release.name.as_str()))
            .with("preset", preset.name())
            .with("default_task", if streams { "stream" } else { "generate" })
            .with("defaults", defaults)
            .with("fps", fps)
            .with("height", size[0])
            .with("width", size[1])
            .with("stride", stride)
            .with("pixel_frames", pixel_frames)
            .with("videos_per_prompt", self.videos_per_prompt);
        (size, description)
    }
}
