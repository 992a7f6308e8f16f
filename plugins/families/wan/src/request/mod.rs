//! A sampler's options, checked against one another and with their tensors copied.

mod unused;

pub use unused::warn_of_window_options;

use crate::Wan;
use crate::cache::Cache;
use crate::first_frame::{self, ResizeFilter};
use crate::inputs::{self, NEGATIVE, POSITIVE, grid_of, shaped};
use crate::kv_cache::CacheLayout;
use crate::needs::Work;
use crate::network::{Config, PATCH};
use crate::prompt_schedule::{Prompt, PromptSchedule, SavedPrompts};
use crate::runner::{Grid, kept_channels};
use crate::window::WindowRules;
use rillet_nn::wan_vae::{latent_frames, pixel_frames};
use rillet_nn::{MemoryPlan, Schedule, Solver};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, Value, bail, ensure};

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
    pub prompt_schedule: PromptSchedule,
    pub cut_prefix: String,
    /// The scale and the negative prompt, unless there is no guidance.
    pub guidance: Option<(f64, Prompt)>,
    pub seed: i64,
    /// The caller's initial noise and re-noising noise, from the first generated frame on.
    pub noise: Option<Tensor>,
    pub renoise: Option<Tensor>,
    /// The option `initial_latents`, from frame 0 on.
    pub given: Option<Tensor>,
    /// The encoded `image`, which is frame 0.
    pub first_latent: Option<Tensor>,
    /// The extra input channels, from frame 0 on.
    pub conditioning: Option<Tensor>,
    /// Holds the request's memory reservation.
    pub plan: MemoryPlan,
}

pub fn schedule(options: &Map) -> Result<Schedule> {
    let solver = match options.need("sample_solver", Map::text)? {
        "unipc" => Solver::UniPc,
        "dpm++" => Solver::DpmPlusPlus,
        _ => Solver::Renoise,
    };
    let warped = solver != Solver::Renoise || options.flag("warp_denoising_step");
    let shift = if warped { options.need("timestep_shift", Map::float)? } else { 1.0 };
    let Some(list) = options.list("denoising_step_list").filter(|list| !list.is_empty()) else {
        return Ok(Schedule::linear(solver, options.need("sampling_steps", Map::count)?, shift));
    };
    ensure!(solver == Solver::Renoise, InvalidArgument, "`denoising_step_list` needs the `sample_solver` renoise");
    Ok(Schedule::shifted(solver, list.iter().filter_map(Value::as_float).map(|step| step / 1000.0), shift))
}

fn prompt_schedule(
    context: &Context,
    options: &Map,
    config: &Config,
    prefix: &str,
    continues: bool,
) -> Result<PromptSchedule> {
    let given: Vec<&str> =
        ["prompt", "prompts", "prompt_embeds"].into_iter().filter(|name| options.get(name).is_some()).collect();
    ensure!(given.len() < 2, InvalidArgument, "give `{}`, not both", given[..2].join("` or `"));
    Ok(match inputs::prompt(context, options, config, POSITIVE)? {
        Some(Prompt::Text(text)) => PromptSchedule::from_texts([&*text].into_iter(), prefix, continues),
        Some(embeddings) => PromptSchedule::constant(embeddings),
        None if options.texts("prompts").next().is_some() => {
            PromptSchedule::from_texts(options.texts("prompts"), prefix, continues)
        }
        None => bail!(InvalidArgument, "option `prompt` is required"),
    })
}

fn grid(context: &Context, model: &Wan, options: &Map, config: &Config) -> Result<Grid> {
    let mut implied =
        context.cache_option::<Cache>(options, "cache")?.map(|cache| ("cache", cache.kv_cache.layout.grid));
    for name in ["noise", "initial_latents"] {
        if let Some(latents) = shaped(options, name, &[0, config.out_channels, 0, 0])?.filter(|_| implied.is_none()) {
            implied = Some((name, grid_of(name, latents)?));
        }
    }
    let usual = match options.tensor("image") {
        Some(image) if image.dtype() != Dtype::U8 => first_frame::size_of(image)?,
        Some(image) => {
            let (shape, unit) = (first_frame::size_of(image)?, model.stride * PATCH);
            match ["height", "width"].map(|name| options.count(name)) {
                [Some(height), None] => first_frame::size_with_side(shape, 0, height, unit),
                [None, Some(width)] => first_frame::size_with_side(shape, 1, width, unit),
                _ => first_frame::size_like(shape, model.size[0] * model.size[1], unit),
            }
        }
        None => model.size,
    };
    inputs::grid(model, options, implied, usual)
}

impl Request {
    /// `start` is how many frames the continued cache has seen, or 0.
    pub fn read(
        context: &Context,
        model: &Wan,
        streaming: bool,
        options: &Map,
        schedule: &Schedule,
        start: usize,
    ) -> Result<Self> {
        let config = model.network_config()?;
        let filter = if streaming { ResizeFilter::LongLive } else { ResizeFilter::Wan };
        let grid = grid(context, model, options, config)?;
        let kept_channels = kept_channels(config.head_size(), options.float("qk_quant_ratio"));
        let rules = streaming.then(|| WindowRules::from_options(options)).transpose()?;
        let any_frames = grid.shape(0, config.out_channels);
        let (noise, given) = (shaped(options, "noise", &any_frames)?, shaped(options, "initial_latents", &any_frames)?);
        let (image, conditioning) = (options.tensor("image"), inputs::conditioning(options, config, grid, 0)?);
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

        let first_generated = start + frames_of(given).unwrap_or(0);
        let asked = frames_of(noise)
            .map(|frames| first_generated + frames)
            .or(options.count("pixel_frames").map(latent_frames));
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
                needed == frames,
                InvalidArgument,
                "`pixel_frames` is {wanted}, but `noise` makes {}; give only one of them",
                pixel_frames(frames)
            );
        }
        let generated = length.map_or(0, |length| length - first_generated);
        let renoise = options.tensor("renoise").filter(|renoise| schedule.steps() > 1 || renoise.elements() > 0);
        ensure!(renoise.is_none() || schedule.steps() > 1, InvalidArgument, "`renoise` needs two steps or more");
        if renoise.is_some() {
            ensure!(
                schedule.solver() == Solver::Renoise && generated > 0,
                InvalidArgument,
                "`renoise` needs that `sample_solver`, and a length"
            );
            shaped(
                options,
                "renoise",
                &[&[schedule.steps() - 1], &grid.shape(generated, config.out_channels)[..]].concat(),
            )?;
        }

        let skip_clean_pass = options.flag("skip_clean_pass");
        ensure!(
            !skip_clean_pass || schedule.steps() > 1,
            InvalidArgument,
            "`skip_clean_pass` needs two steps or more, since a single step's keys and values are those of pure noise"
        );

        let cut_prefix = options.text("scene_cut_prefix").unwrap_or_default().to_owned();
        let prompt_schedule = prompt_schedule(context, options, config, &cut_prefix, start > 0)?;
        let scale = options.need("guidance_scale", Map::float)?;
        let negative = if scale == 1.0 { None } else { inputs::prompt(context, options, config, NEGATIVE)? };
        let (blocks, prompts) = (
            generated.saturating_sub(usize::from(leading_frame)) / block + usize::from(leading_frame),
            options.texts("prompts").count(),
        );
        if length.is_some() && prompts > blocks {
            context.warn(&format!(
                "`prompts` has {prompts} prompts, and the video only {blocks} blocks, so the last are not used"
            ));
        }
        unused::check(context, options, schedule)?;
        let layout = rules.map(|rules| CacheLayout { grid, rules, kept_channels });
        let (pass, cached) =
            layout.as_ref().map_or((block, 0), |layout| (layout.longest_pass(), layout.rules.capacity));
        let (branches, relative) = (1 + usize::from(negative.is_some()), options.flag("use_relative_rope"));
        let plan = model.reserve_memory(context, Work { grid, block, pass, cached, branches, relative })?;
        let first_latent = image.map(|image| model.encode_first_frame(context, image, grid, filter)).transpose()?;
        let keep = |tensor: Option<&Tensor>| tensor.map(|tensor| context.keep(tensor, Dtype::F32)).transpose();
        Ok(Self {
            layout,
            plan,
            offset_and_scale: (options.need("temporal_offset", Map::float)?, options.need("t_scale", Map::float)?),
            guidance: negative.map(|negative| (scale, negative)),
            seed: options.need("seed", Map::int)?,
            noise: keep(noise)?,
            renoise: keep(renoise)?,
            given: keep(given)?,
            conditioning: keep(conditioning)?,
            grid,
            kept_channels,
            block,
            leading_frame,
            skip_clean_pass,
            length,
            prompt_schedule,
            cut_prefix,
            first_latent,
        })
    }

    /// The parts of the request that the core does not save with its options. Each tensor has its option's name.
    pub fn save(&self, model: &Wan, prompts: &mut SavedPrompts) -> Map {
        let [height, width] = self.grid.0.map(|side| side * model.stride);
        Map::new()
            .with("height", height)
            .with("width", width)
            .with("independent_first_frame", self.leading_frame)
            .with("noise", self.noise.clone())
            .with("renoise", self.renoise.clone())
            .with("initial_latents", self.given.clone())
            .with("conditioning", self.conditioning.clone())
            .with("first_latent", self.first_latent.clone())
            .with("script", self.prompt_schedule.save(prompts))
            .with("negative", self.guidance.as_ref().map(|(_, negative)| prompts.number_of(negative)))
    }

    /// Goes through `read`, so that a saved file is checked as a new request is.
    pub fn restore(
        context: &Context,
        model: &Wan,
        (streaming, options, schedule, start): (bool, &Map, &Schedule, usize),
        state: Saved,
        prompts: &SavedPrompts,
    ) -> Result<Self> {
        let names =
            ["height", "width", "independent_first_frame", "noise", "renoise", "initial_latents", "conditioning"];
        let options = state.over(options, &names).with("prompt", "").with("prompts", Value::Null);
        let mut request = Self::read(context, model, streaming, &options, schedule, start)?;
        request.prompt_schedule = PromptSchedule::restore(state.part("script")?, prompts)?;
        request.guidance = request.guidance.map(|(scale, _)| scale).zip(prompts.named(state, "negative")?);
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
