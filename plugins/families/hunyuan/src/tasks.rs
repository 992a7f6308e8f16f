//! The stateless tasks.

use crate::conversation::Conversation;
use crate::reference::Reference;
use crate::sequence::Sequence;
use crate::{Hunyuan, decoder, image_denoiser};
use rillet_nn::llm::{run_tokenizer, token_of};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor};

fn integers(values: Vec<usize>, shape: &[usize]) -> Tensor {
    Tensor::from_vec(values, Dtype::I64, shape)
}

pub fn run(context: &Context, model: &Hunyuan, task: &str, options: &Map) -> Result<Map> {
    let (config, reference) = (&model.config, || Reference::read(context, model, options, options, 0));
    match task {
        "tokenize" | "detokenize" => run_tokenizer(&model.vocabulary()?.tokenizer, task, options),
        "sequence" => sequence(context, model, options),
        "prepare_image" => {
            let reference = reference()?;
            Ok(Map::new()
                .with("vae_pixels", reference.vae_pixels()?.permute(&[2, 0, 1]))
                .with("vit_patches", reference.patches(context, config.vision.patch, config.vision.tokens)?)
                .with("vit_grid", integers(reference.layout.patches.into(), &[2])))
        }
        "embed_image" => {
            let (reference, embedding) = (reference()?, context.activations(&[config.vision.tokens, config.width])?);
            model.vision.get(context)?.encode(context, &reference, &embedding)?;
            context.check_finite(&embedding, c"the vision encoder's output")?;
            Ok(Map::new().with("embedding", context.to_host(&embedding, Dtype::F32)?))
        }
        "encode_image" => config
            .vae
            .space
            .encode_task(context, options, |pixels, noise| model.encoder.get(context)?.encode(context, pixels, noise)),
        _ => config.vae.space.decode_task(context, options, |latent| {
            decoder::decode(context, model, latent, options.flag("tiled"), Some(context.layout().all))
        }),
    }
}

fn sequence(context: &Context, model: &Hunyuan, options: &Map) -> Result<Map> {
    let (conversation, task) = (Conversation::read(context, model, options)?, options.need("bot_task", Map::text)?);
    let mut sequence = Sequence::new(model, &conversation, options.text("cot_text").unwrap_or_default())?;
    let resolution = (task == "image").then(|| conversation.resolution(model, options)).transpose()?;
    match resolution {
        Some(resolution) => sequence.target(resolution).map(drop),
        None => sequence.opening(task),
    }?;
    let (branches, count) =
        (resolution.map_or(Ok(1), |_| image_denoiser::branches(model, options))?, sequence.token_count());
    let tokens =
        [sequence.labels.clone(), sequence.unconditional()].concat().into_iter().map(|label| token_of(label) as usize);
    Ok(Map::new()
        .with("tokens", integers(tokens.take(branches * count).collect(), &[branches, count]))
        .with("positions", integers(sequence.positions.concat(), &[count, 2]))
        .with(
            "spans",
            integers(
                sequence.spans.iter().flat_map(|span| [span.start, span.end]).collect(),
                &[sequence.spans.len(), 2],
            ),
        )
        .with("size", resolution.map(|resolution| integers(resolution.size.into(), &[2]))))
}
