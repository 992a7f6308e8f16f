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

/// The `flow_shift` that diffusers' converter writes whatever the publisher's is.
const CONVERTERS_SHIFT: f64 = 3.0;

/// The publisher's options of `generate` for a model with two experts, CLIP or VACE, which its tensors tell.
fn released_clip_options(file: &NetworkFile, has_vace: bool) -> Option<Map> {
    let sampling = |steps: usize, shift: f64| Map::new().with("sampling_steps", steps).with("timestep_shift", shift);
    let experts = |shift, [high, low]: [f64; 2], boundary: f64| {
        sampling(40, shift).with("guidance_scale", high).with("guidance_scale_2", low).with("boundary_ratio", boundary)
    };
    let avoiding = |options: Map, faults: &str| {
        let schema: serde_json::Value =
            serde_json::from_str(include_str!("../schema.json")).expect("the core has read it");
        let usual = schema["groups"]["sampling"]["negative_prompt"]["default"].as_str().unwrap_or_default();
        options.with("negative_prompt", format!("{faults}{usual}"))
    };
    Some(match (file.low_noise.is_some(), file.config.image) {
        (true, _) if file.config.takes_images() => experts(5.0, [3.5, 3.5], 0.9),
        (true, _) => experts(12.0, [4.0, 3.0], 0.875),
        (_, Some(image)) if image.positions.is_some() => avoiding(sampling(50, 16.0), "镜头切换，镜头晃动，"),
        (_, Some(_)) => avoiding(sampling(40, if file.is_480p { 3.0 } else { 5.0 }), "镜头晃动，"),
        _ if has_vace => sampling(50, 16.0),
        _ => return None,
    })
}

impl Settings {
    /// The usual height and width, and the model's description. `large` is whether the latents are those of Wan 2.2's VAE.
    pub fn describe(
        &self,
        network: Option<&NetworkFile>,
        preset: Preset,
        [large, has_vace]: [bool; 2],
        stride: usize,
    ) -> ([usize; 2], Map) {
        let release = network.and_then(|file| file.release);
        let (size, fps, pixel_frames) = if large { ([704, 1280], 24usize, 121) } else { ([480, 832], 16, 81) };
        let is_small = network.is_some_and(|file| file.is_480p && file.config.image.is_some());
        let size = release.and_then(|release| release.frame_size).filter(|_| !is_small).unwrap_or(size);
        let size = self.latent_size.map_or(size, |size| size.map(|side| side * stride));
        let pixel_frames = self.latent_frames.map_or(pixel_frames, |frames| frames * TIME_STRIDE + 1 - TIME_STRIDE);

        let streams = preset.options("stream").is_some() || !self.keeps_task() || (self.is_whole() && preset.is_wan());
        // A whole-clip network streams with the options of the LongLive that was trained from it.
        let released = preset.options("stream").or_else(|| Preset::longlive(large).options("stream"));
        let mut stream = released.filter(|_| !self.is_whole()).unwrap_or_default();
        lay_over(&mut stream, &self.sampling);
        let mut clip = preset.options("generate").unwrap_or_default().with("pixel_frames", pixel_frames);
        let mut scheduler = network.map(|file| file.scheduler.clone()).unwrap_or_default();
        if let Some(mut released) = network.and_then(|file| released_clip_options(file, has_vace)) {
            released.0.retain(|name, _| preset.is_wan() || name == "boundary_ratio");
            lay_over(&mut clip, &released);
            if scheduler.float("timestep_shift").is_none_or(|shift| shift == CONVERTERS_SHIFT) {
                scheduler.0.remove("timestep_shift");
            }
        }
        lay_over(&mut clip, &scheduler);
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
