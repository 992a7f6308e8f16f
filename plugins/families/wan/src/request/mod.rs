//! A sampler's options, checked against one another and with their tensors copied.

mod controls;
mod steps;
mod unused;

pub use controls::Controls;
pub use steps::{BlockSteps, StepRules};
pub use unused::warn_of_window_options;

use crate::Wan;
use crate::cache::Cache;
use crate::cached_step::read_step_cache;
use crate::clip_inputs::{ClipInputs, GivenInputs};
use crate::first_frame::{self, ResizeFilter};
use crate::inputs::{self, NEGATIVE, grid_of, shaped};
use crate::kv_cache::CacheLayout;
use crate::live_input::Input;
use crate::needs::Work;
use crate::network::{Config, PATCH};
use crate::prompts::{Prompt, SavedPrompts};
use crate::runner::{Grid, kept_channels};
use crate::window::WindowRules;
use rillet_nn::step_cache::StepCache;
use rillet_nn::wan_vae::{latent_frames, pixel_frames};
use rillet_nn::{MemoryPlan, Solver};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, bail, ensure};

pub struct Request {
    pub grid: Grid,
    pub kept_channels: usize,
    /// The KV cache's layout. A whole clip has no cache.
    pub layout: Option<CacheLayout>,
    /// The frames of a block, which for a whole clip is all of them.
    pub block: usize,
    /// Whether the first block is a single frame.
    pub leading_frame: bool,
    /// Whether the KV cache keeps the keys and values of each block's last denoising step.
    pub skip_clean_pass: bool,
    /// The video's length in latent frames, unless it is endless.
    pub length: Option<usize>,
    /// A whole clip's positions are `(frame + offset) · scale`.
    pub offset_and_scale: (f64, f64),
    pub cut_prefix: String,
    pub negative: Prompt,
    pub step_rules: StepRules,
    /// The controls before any update.
    pub controls: Controls,
    /// The caller's initial noise and re-noising noise, from the first generated frame on.
    pub noise: Option<Tensor>,
    pub renoise: Option<Tensor>,
    /// The option `initial_latents`, from frame 0 on.
    pub given: Option<Tensor>,
    /// The encoded `image`, which is frame 0.
    pub first_latent: Option<Tensor>,
    /// The extra input channels, from frame 0 on.
    pub conditioning: Option<Tensor>,
    pub clip: ClipInputs,
    /// With two experts, the timestep below which the low-noise one runs.
    pub boundary: Option<f64>,
    /// A whole clip's step cache, before any step.
    pub step_cache: Option<StepCache>,
    /// The sizes that `plan` was made for.
    pub work: Work,
    /// Holds the request's memory reservation.
    pub plan: MemoryPlan,
}

fn grid(context: &Context, model: &Wan, options: &Map, config: &Config, clip: &GivenInputs) -> Result<Grid> {
    let mut implied =
        context.cache_option::<Cache>(options, "cache")?.map(|cache| ("cache", cache.kv_cache.layout.grid));
    for name in ["noise", "initial_latents"] {
        if let Some(latents) = shaped(options, name, &[0, config.out_channels, 0, 0])?.filter(|_| implied.is_none()) {
            implied = Some((name, grid_of(name, latents)?));
        }
    }
    if let Some(size) = clip.size() {
        return inputs::grid(model, options, implied, size);
    }
    let usual = match options.tensor("image") {
        Some(image) if image.dtype() != Dtype::U8 => first_frame::size_of(image)?,
        Some(image) => {
            let (shape, unit) = (first_frame::size_of(image)?, model.stride * PATCH);
            match ["height", "width"].map(|name| options.count(name)) {
                [Some(height), None] => first_frame::size_with_side(shape, 0, height, unit),
                [None, Some(width)] => first_frame::size_with_side(shape, 1, width, unit),
                _ if config.takes_images() => first_frame::size_within(shape, model.size[0] * model.size[1], unit),
                _ => first_frame::size_like(shape, model.size[0] * model.size[1], unit),
            }
        }
        None => {
            let [video, control] = Input::ALL.map(|input| shaped(options, input.frames_name(), &[0, 3, 0, 0]));
            video?.or(control?).map_or(model.size, |frames| [frames.shape()[2], frames.shape()[3]])
        }
    };
    inputs::grid(model, options, implied, usual)
}

impl Request {
    /// `start` is how many frames the continued cache has seen, or 0.
    pub fn read(context: &Context, model: &Wan, streaming: bool, options: &Map, start: usize) -> Result<Self> {
        Self::read_over(context, model, (streaming, options, start), None)
    }

    /// A whole clip's encoded inputs come from `saved`, if that is given.
    fn read_over(
        context: &Context,
        model: &Wan,
        (streaming, options, start): (bool, &Map, usize),
        saved: Option<Saved>,
    ) -> Result<Self> {
        let config = model.network_config()?;
        let clip = match streaming {
            true => model.check_not_only_clips().map(|()| GivenInputs::default())?,
            false => GivenInputs::read(model, options, saved)?,
        };
        let (mut step_rules, mut controls) =
            (StepRules::read(options, start > 0)?, Controls::default().updated(options)?);
        let boundary = model.has_experts().then(|| options.need("boundary_ratio", Map::float)).transpose()?;
        // A caller's one scale serves both experts.
        let has_second = options.was_given("guidance_scale_2") || !options.was_given("guidance_scale");
        let second = options.float("guidance_scale_2").filter(|_| has_second);
        controls.guidance_scale_2 = boundary.map(|_| second.unwrap_or(controls.guidance_scale));
        if clip.has_video() {
            step_rules.keep_last_steps(&controls)?;
        }
        let [_, most_steps] = step_rules.step_counts(&controls)?;
        let filter = if streaming { ResizeFilter::LongLive } else { ResizeFilter::Wan };
        let grid = grid(context, model, options, config, &clip)?;
        let kept_channels = kept_channels(config.head_size(), options.float("qk_quant_ratio"));
        let rules = streaming.then(|| WindowRules::from_options(options)).transpose()?;
        let any_frames = grid.shape(0, config.out_channels);
        let (noise, given) = (shaped(options, "noise", &any_frames)?, shaped(options, "initial_latents", &any_frames)?);
        // An image-to-video network takes its image as conditioning, and not as a given frame.
        let (image, conditioning) = match clip.images[0] {
            Some(_) => (None, None),
            None => (options.tensor("image"), inputs::conditioning(options, config, grid, 0)?),
        };
        let frames_of = |tensor: Option<&Tensor>| tensor.map(|tensor| tensor.shape()[0]);

        let starts = [("cache", start > 0), ("initial_latents", given.is_some()), ("image", image.is_some())];
        let starts: Vec<&str> = starts.iter().filter(|(_, present)| *present).map(|(name, _)| *name).collect();
        ensure!(starts.len() < 2, InvalidArgument, "a video starts from `{}`, not both", starts[..2].join("` or `"));
        let leading_frame = options.flag("independent_first_frame") && starts.is_empty();
        ensure!(
            !(options.flag("independent_first_frame") && given.is_some()),
            InvalidArgument,
            "`initial_latents` cannot have an `independent_first_frame`"
        );

        // A frame-wise model takes an image as a given latent frame. The 5B models have a way of their own, within the first block.
        let holds_image = image.is_some() && model.encoder_file()?.shape().patchified;
        let is_framewise = rules.as_ref().is_some_and(|rules| rules.block == 1);
        let gives_image = image.is_some() && is_framewise && !(holds_image && options.flag("independent_first_frame"));
        ensure!(
            image.is_none() || holds_image || gives_image,
            Unsupported,
            "only the 5B models, frame-wise streams and the I2V models' whole clips can start from an `image`; this one was not trained to"
        );

        let first_generated = start + frames_of(given).unwrap_or(usize::from(gives_image));
        let of_video = clip.frames().filter(|_| !options.was_given("pixel_frames") || saved.is_some());
        let asked = frames_of(noise)
            .map(|frames| first_generated + frames)
            .or(of_video.or(options.count("pixel_frames").map(latent_frames)).map(|frames| frames + clip.references));
        let asked = asked.or(frames_of(conditioning));
        let block = rules.as_ref().map(|rules| rules.block).or(asked).unwrap_or(1);
        let whole_blocks = |frames: usize, lead: usize| lead + frames.saturating_sub(lead).next_multiple_of(block);
        for (name, frames, lead) in
            [("initial_latents", frames_of(given), 0), ("noise", frames_of(noise), usize::from(leading_frame))]
        {
            if let Some(frames) = frames.filter(|frames| whole_blocks(*frames, lead) != *frames) {
                bail!(
                    InvalidArgument,
                    "`{name}` has {frames} latent frames, which do not fill blocks of {block}; the next that does is {}",
                    whole_blocks(frames, lead)
                );
            }
        }
        let lead = first_generated + usize::from(leading_frame);
        let length = asked.map(|frames| whole_blocks(frames, lead));
        ensure!(
            length.is_none_or(|length| length > start),
            InvalidArgument,
            "`pixel_frames` ends within the {start} latent frames of `cache`"
        );
        if let Some((have, need)) = frames_of(conditioning).zip(length).filter(|(have, need)| have < need) {
            bail!(InvalidArgument, "`conditioning` has {have} latent frames, and the video has {need}");
        }
        if let Some((frames, wanted)) =
            length.zip(options.count("pixel_frames").filter(|_| options.was_given("pixel_frames")))
        {
            // A whole clip is one block, of the noise's length.
            let needed = if streaming { whole_blocks(latent_frames(wanted), lead) } else { latent_frames(wanted) };
            ensure!(
                needed + clip.references == frames,
                InvalidArgument,
                "`pixel_frames` is {wanted}, but `noise` makes {}; give only one of them",
                pixel_frames(frames.saturating_sub(clip.references))
            );
        }
        let generated = length.map_or(0, |length| length - first_generated);
        let renoise = options.tensor("renoise").filter(|renoise| most_steps > 1 || renoise.elements() > 0);
        ensure!(renoise.is_none() || most_steps > 1, InvalidArgument, "`renoise` needs two steps or more");
        if renoise.is_some() {
            ensure!(
                step_rules.solver == Solver::Renoise && generated > 0,
                InvalidArgument,
                "`renoise` needs that `sample_solver`, and a length"
            );
            shaped(options, "renoise", &[&[most_steps - 1], &grid.shape(generated, config.out_channels)[..]].concat())?;
        }

        let cut_prefix = options.text("scene_cut_prefix").unwrap_or_default().to_owned();
        let negative = inputs::prompt(context, options, config, NEGATIVE)?;
        let (blocks, prompts) = (
            generated.saturating_sub(usize::from(leading_frame)) / block + usize::from(leading_frame),
            if options.list("prompt_weights").is_some_and(|rows| !rows.is_empty()) {
                0
            } else {
                options.texts("prompts").count()
            },
        );
        if length.is_some() && prompts > blocks {
            context.warn(&format!(
                "`prompts` has {prompts} prompts, and the video only {blocks} blocks, so the last are not used"
            ));
        }
        unused::check(context, options, &step_rules.schedule(&controls, false), most_steps, controls.guidance())?;
        if !streaming {
            unused::warn_of_clip_options(context, model, options, clip.has_video());
        }
        let layout = rules.map(|rules| CacheLayout { grid, rules, kept_channels });
        let (pass, cached) =
            layout.as_ref().map_or((block, 0), |layout| (layout.longest_pass(), layout.rules.capacity));
        let (branches, relative) = (controls.guidance().branches(), options.flag("use_relative_rope"));
        let step_cache = options.map("cache").map(|cache| read_step_cache(model, cache)).transpose()?;
        let hidden_copies = step_cache.as_ref().map_or(0, |cache| cache.peak_copies(branches));
        let work = Work { grid, block, pass, cached, branches, relative, hidden_copies };
        let plan = model.reserve_memory(context, work)?;
        let (clip, of_images) = if streaming { Default::default() } else { clip.encode(context, model, grid, block)? };
        let mut first_latent = image.map(|image| model.encode_first_frame(context, image, grid, filter)).transpose()?;
        let keep = |tensor: Option<&Tensor>| tensor.map(|tensor| context.keep(tensor, Dtype::F32)).transpose();
        let request = Self {
            layout,
            step_cache,
            work,
            plan,
            offset_and_scale: (options.need("temporal_offset", Map::float)?, options.need("t_scale", Map::float)?),
            negative: negative.unwrap_or(Prompt::Text("".into())),
            step_rules,
            controls,
            noise: keep(noise)?,
            renoise: keep(renoise)?,
            given: keep(given)?.or(first_latent.take_if(|_| gives_image)),
            conditioning: keep(conditioning)?.or(of_images),
            clip,
            boundary: boundary.map(|ratio| 1000.0 * ratio),
            grid,
            kept_channels,
            block,
            leading_frame,
            skip_clean_pass: options.flag("skip_clean_pass"),
            length,
            cut_prefix,
            first_latent,
        };
        request.check_controls(&request.controls, &Map::new()).map(|()| request)
    }

    /// Refuses controls that the rest of the request does not allow. `updates` is what has made them.
    pub fn check_controls(&self, controls: &Controls, updates: &Map) -> Result<()> {
        let [fewest, most] = self.step_rules.step_counts(controls)?;
        let (steps, listed) = (controls.sampling_steps, controls.denoising_step_list.len());
        ensure!(
            updates.get("sampling_steps").is_none() || [0, steps].contains(&listed),
            InvalidArgument,
            "`sampling_steps` is {steps}, but `denoising_step_list` has {listed}; give only one of them"
        );
        ensure!(
            !self.skip_clean_pass || fewest > 1,
            InvalidArgument,
            "`skip_clean_pass` needs two steps or more, since a single step's keys and values are those of pure noise"
        );
        let rows = self.renoise.as_ref().map(|renoise| renoise.shape()[0]);
        if let Some(rows) = rows.filter(|rows| most > rows + 1) {
            bail!(InvalidArgument, "{most} steps need {} rows of `renoise`, which has {rows}", most - 1);
        }
        Ok(())
    }

    /// Whether a cut changes anything. A model that was not trained on shots has none of their options.
    pub fn has_shots(&self) -> bool {
        !self.cut_prefix.is_empty() || self.layout.as_ref().is_some_and(|layout| layout.rules.has_shots())
    }

    /// Whether the video starts from `image` or `initial_latents`.
    pub fn starts_from_frames(&self) -> bool {
        self.given.is_some() || self.first_latent.is_some()
    }

    /// The parts of the request that the core does not save with its options. Each tensor has its option's name.
    pub fn save(&self, model: &Wan, prompts: &mut SavedPrompts) -> Map {
        let [height, width] = self.grid.0.map(|side| side * model.stride);
        (self.clip.save(Map::new()))
            .with("height", height)
            .with("width", width)
            .with("independent_first_frame", self.leading_frame)
            .with("noise", self.noise.clone())
            .with("renoise", self.renoise.clone())
            .with("initial_latents", self.given.clone())
            .with("conditioning", self.conditioning.clone())
            .with("first_latent", self.first_latent.clone())
            .with("negative", prompts.number_of(&self.negative))
    }

    /// Goes through `read`, so that a saved file is checked as a new request is.
    pub fn restore(
        context: &Context,
        model: &Wan,
        (streaming, options, start): (bool, &Map, usize),
        state: Saved,
        prompts: &SavedPrompts,
    ) -> Result<Self> {
        let names =
            ["height", "width", "independent_first_frame", "noise", "renoise", "initial_latents", "conditioning"];
        let options = state.over(options, &names).with("prompts", rillet_sdk::Value::Null);
        let mut request = Self::read_over(context, model, (streaming, &options, start), Some(state))?;
        request.negative = prompts.named(state, "negative")?.unwrap_or(request.negative);
        let first = shaped(state.0, "first_latent", &request.grid.shape(1, model.network_config()?.out_channels))?;
        request.first_latent = first.map(|latent| context.keep(latent, Dtype::F32)).transpose()?;
        Ok(request)
    }

    pub fn given_frames(&self) -> usize {
        self.given.as_ref().map_or(0, |given| given.shape()[0])
    }

    /// The size of the block that starts with this frame.
    pub fn block_at(&self, frame: usize) -> usize {
        if self.leading_frame && frame == 0 { 1 } else { self.block }
    }
}
