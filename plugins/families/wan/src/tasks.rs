//! The tasks that keep no state: `encode_text`, `encode_video`, `encode_clip`, `forward` and `read_prompts`.

use crate::clip_inputs::{Image, Video, clip_tokens};
use crate::inputs::{self, POSITIVE, grid_of, shaped};
use crate::runner::{Keys, Runner, kept_channels};
use crate::text::{Embeddings, TextConditioning};
use crate::{Wan, files};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, bail, error};

pub fn run(context: &Context, model: &Wan, task: &str, options: &Map) -> Result<Map> {
    match task {
        "encode_text" => encode_text(context, model, options),
        "encode_video" => encode_video(context, model, options),
        "encode_clip" => encode_clip(context, model, options),
        "forward" => forward(context, model, options),
        "read_prompts" => files::read_prompts(context, &model.source, options),
        _ => bail!(Internal, "the schema's task `{task}` has no code"),
    }
}

fn required<'a>(options: &'a Map, name: &str, pattern: &[usize]) -> Result<&'a Tensor> {
    shaped(options, name, pattern)?.ok_or_else(|| error!(InvalidArgument, "`{name}` is required"))
}

fn encode_text(context: &Context, model: &Wan, options: &Map) -> Result<Map> {
    let (ids, embeddings) = model.encode_text(context, options.need("prompt", Map::text)?)?;
    let ids = Tensor::from_vec(ids.iter().map(|id| *id as i64).collect(), Dtype::I64, &[ids.len()]);
    Ok(Map::new().with("ids", ids).with("embeds", context.to_host(&embeddings, Dtype::F32)?))
}

fn encode_video(context: &Context, model: &Wan, options: &Map) -> Result<Map> {
    let given = Video::find(options, "video", 3)?.ok_or_else(|| error!(InvalidArgument, "`video` is required"))?;
    let video = &given.floats(context)?;
    inputs::check_pixels(context, "video", video)?;
    Ok(Map::new().with("latents", context.to_host(&model.encoder(context)?.encode(context, video)?, Dtype::F32)?))
}

fn encode_clip(context: &Context, model: &Wan, options: &Map) -> Result<Map> {
    let image = Image::read(context, "image", options.need("image", Map::tensor)?)?;
    Ok(Map::new().with("embeds", context.to_host(&clip_tokens(context, model, &[&image])?, Dtype::F32)?))
}

fn forward(context: &Context, model: &Wan, options: &Map) -> Result<Map> {
    model.check_not_only_clips()?;
    let config = model.network_config()?;
    let latents = required(options, "latents", &[0, config.out_channels, 0, 0])?;
    let (frames, grid) = (latents.shape()[0], grid_of("latents", latents)?);
    let timesteps = context.to_host(required(options, "timesteps", &[frames])?, Dtype::F32)?;
    timesteps.check_range("timesteps", 0.0..=1000.0)?;
    let timesteps: Vec<f64> = timesteps.to_vec::<f32>().into_iter().map(f64::from).collect();
    let conditioning = inputs::conditioning(options, config, grid, frames)?;
    let prompt = inputs::prompt(context, options, config, POSITIVE)?;
    let prompt = prompt.ok_or_else(|| error!(InvalidArgument, "option `prompt` is required"))?;
    let (offset, scale) = (options.need("temporal_offset", Map::float)?, options.need("t_scale", Map::float)?);
    let positions: Vec<f64> = (0..frames).map(|frame| (frame as f64 + offset) * scale).collect();
    let tokens = frames * grid.tokens();
    let up_to_itself =
        || Tensor::from_vec((0..tokens as i32).flat_map(|token| [0, token + 1]).collect(), Dtype::I32, &[tokens, 2]);
    let ranges = (options.text("attention") == Some("token_causal"))
        .then(|| context.keep(&up_to_itself(), Dtype::I32))
        .transpose()?;

    let kept = kept_channels(config.head_size(), options.float("qk_quant_ratio"));
    let mut runner = Runner::new(context, model.network(context)?, grid, frames, 0, kept)?;
    let mut text = TextConditioning::new(context, &runner, Embeddings::default())?;
    text.set(context, model, &runner, &prompt)?;
    runner.set_input(context, latents, conditioning)?;
    let velocity = context.owned(Dtype::F32, latents.shape())?;
    runner.run(
        context,
        &timesteps,
        &text.kv,
        Keys::Own { positions: &positions, ranges: ranges.as_ref() },
        Some(&velocity),
    )?;
    Ok(Map::new().with("velocity", context.to_host(&velocity, Dtype::F32)?))
}
