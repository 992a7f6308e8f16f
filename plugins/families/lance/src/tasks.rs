//! The stateless tasks.

use crate::Lance;
use crate::config::FPS;
use crate::conversation::Conversation;
use crate::decoder::Decoder;
use crate::media::{VaeInput, kept_frames};
use crate::sequence::{Block, Content, Sequence, Task};
use crate::variant::Variant;
use rillet_nn::llm::{Position, run_tokenizer, special_id, token_tensor};
use rillet_nn::mot::{Grid, MotModel};
use rillet_sdk::{Context, Decoder as _, Dtype, Map, Object, Result, Tensor, bail};
use std::sync::Arc;

pub fn run(context: &Context, model: &Arc<Lance>, task: &str, options: &Map) -> Result<Map> {
    let conversation = || Conversation::default().with_request(context, model, options);
    match task {
        "tokenize" | "detokenize" => run_tokenizer(&model.variant(false).vocabulary()?.tokenizer, task, options),
        "sequence" => sequence(context, model, &conversation()?, options),
        "embed_image" => embed_image(context, model, &conversation()?, options),
        _ => decode_latents(context, model, options),
    }
}

fn triples(values: &[[usize; 3]]) -> Tensor {
    Tensor::from_vec(values.concat(), Dtype::I64, &[values.len(), 3])
}

/// The ids, the positions and the grids of some blocks, and of a target at its position.
fn spell_out(variant: &Variant, blocks: &[Block], target: Option<(Grid, usize)>) -> Result<[Tensor; 3]> {
    let (config, vocabulary) = (variant.llm(), variant.vocabulary()?);
    let ([open, close], pad) =
        (vocabulary.image_delimiters()?, special_id(&vocabulary.tokenizer, "<|video_pad|>", config.vocabulary)?);
    let (mut ids, mut grids) = (Vec::new(), Vec::new());
    let mut add_grid = |ids: &mut Vec<u32>, grid: Grid| {
        ids.extend([open].into_iter().chain(std::iter::repeat_n(pad, grid.tokens())).chain([close]));
        grids.push(grid.0);
    };
    for block in blocks {
        match &block.content {
            Content::Text(text) | Content::MovedText(text) => ids.extend(text),
            Content::Patches { grid, .. } | Content::Latent { grid, .. } => add_grid(&mut ids, *grid),
        }
    }
    let mut positions: Vec<Position> = blocks.iter().flat_map(|block| block.positions(config)).collect();
    if let Some((grid, position)) = target {
        add_grid(&mut ids, grid);
        positions.extend(grid.positions(config, position));
    }
    Ok([token_tensor(&ids), triples(&positions).permute(&[1, 0]), triples(&grids)])
}

fn sequence(context: &Context, model: &Lance, conversation: &Conversation, options: &Map) -> Result<Map> {
    let task = Task::named(options.need("for_task", Map::text)?);
    let variant = model.variant(task.involves_video(conversation));
    let sequence = Sequence::new(variant, task, conversation)?.closed()?;
    sequence.warn_of_sizes(context, options);
    let target = (task != Task::Text).then(|| sequence.target(options)).transpose()?;
    let of_branch = |branch: usize| target.as_ref().map(|target| (target.grid, target.positions[branch]));
    let [ids, positions, grids] = spell_out(variant, &sequence.blocks, of_branch(0))?;
    let outputs = Map::new().with("ids", ids).with("positions", positions).with("grids", grids);
    if target.is_none() {
        return Ok(outputs);
    }
    let [ids, positions, _] = spell_out(variant, &sequence.without_prompt(), of_branch(1))?;
    Ok(outputs.with("no_text_ids", ids).with("no_text_positions", positions))
}

fn embed_image(context: &Context, model: &Lance, conversation: &Conversation, options: &Map) -> Result<Map> {
    let [media] = conversation.media().collect::<Vec<_>>()[..] else {
        bail!(InvalidArgument, "give either an `image` or a `video`");
    };
    let (variant, [resolution, vit_resolution]) = (model.variant(media.is_video), Task::Text.resolutions(conversation));
    let tokens = media.vit_grid(vit_resolution)?.tokens();
    variant.check_capacity(0, tokens + media.vae_grid(resolution)?.tokens())?;
    let (frames, embedding) = (media.vit_frames(vit_resolution)?, context.activations(&[tokens, variant.llm().width])?);
    let (vision, encoder) = (variant.vision(context)?, variant.encoder(context)?);
    vision.encode(context, &frames, &embedding)?;
    let input = VaeInput { media, resolution, seed: options.int("vae_seed").unwrap_or(0), number: 0 };
    let outputs = Map::new()
        .with("embedding", context.to_host(&embedding, Dtype::F32)?)
        .with("latent", input.encode(context, &encoder)?)
        .with("vae_rgb", media.vae_frame(resolution, 0)?.to_tensor()?)
        .with("vit_rgb", frames[0].to_tensor()?);
    let Some(video) = options.tensor("video") else { return Ok(outputs) };
    let kept = kept_frames(video.shape()[0], options.float("fps").unwrap_or(FPS as f64))?;
    Ok(outputs.with("frames", Tensor::from_vec(kept.clone(), Dtype::I64, &[kept.len()])))
}

fn decode_latents(context: &Context, model: &Arc<Lance>, options: &Map) -> Result<Map> {
    let (latents, mut decoder) = (options.need("latents", Map::tensor)?, Decoder::create(context, model, "", options)?);
    let [frames, height, width] = decoder.measure(latents)?;
    latents.check_floats("latents", latents.shape())?;
    let pixels = context.scratch(Dtype::F32, &[frames, height, width, 3])?;
    decoder.decode(context, latents, &pixels)?;
    context.check_finite(&pixels, c"the decoded frames")?;
    let planar = context.to_host(&pixels.permute(&[0, 3, 1, 2]), Dtype::F32)?;
    let mut values = planar.try_to_vec::<f32>()?;
    values.iter_mut().for_each(|value| *value = value.clamp(-1.0, 1.0));
    Ok(Map::new().with("pixels", Tensor::from_f32(values, planar.shape())))
}
