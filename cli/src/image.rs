//! `rillet image`

use crate::console::{CONSOLE, members};
use crate::output::{Destination, Image, Still, labelled};
use crate::pipeline::{Delivery, Event, Pipeline, latents_of, step_until};
use crate::setup::{Session, parse_finite, parse_size};
use crate::task::Task;
use crate::{interrupt, metadata, prompt, summary};
use anyhow::{Result, bail, ensure};
use rillet_rs::{Options, Rank, Sampler, Step, Tensor};
use serde_json::Value as Json;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    shared: prompt::Arguments,
    /// In pixels; that of an --image, or the model's usual size, unless given
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<[usize; 2]>,
    /// A .png, .jpg or .safetensors file
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Images to make as one batch; each one's number is added to the seed, and to OUT's name
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(i64).range(1..=64))]
    count: i64,
    /// Denoising steps
    #[arg(long)]
    steps: Option<usize>,
    /// The guidance scale; 1 is none
    #[arg(long, allow_negative_numbers = true, value_parser = parse_finite)]
    guidance: Option<f64>,
    /// What guidance steers away from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    negative: Option<String>,
    #[command(flatten)]
    metadata: metadata::Switch,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.shared.on_ranks(None, |rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let Arguments { shared, size, output, count, steps, guidance, negative, metadata } = arguments;
    let still = Still::of(output)?;
    let path = |index: i64| if *count > 1 { labelled(output, &index.to_string()) } else { output.clone() };
    let destinations: Vec<_> = (0..*count)
        .map(|index| rank.leads().then(|| Destination::create(&path(index))).transpose())
        .collect::<Result<_>>()?;
    let (images, session) = (shared.read_images()?, Session::start(&shared.flags, rank)?);
    let model = session.open(&shared.model)?;
    let description = model.describe()?;
    let task = Task::image(&description)?;
    session.announce_device(&shared.flags)?;
    let inputs = session.inputs(&description).with(&shared.image);
    (0..*count).try_for_each(|index| inputs.refuse(&path(index)))?;
    let undecodable = description["parts"]["decoder"]["problem"].as_str();
    match undecodable {
        Some(problem) if task.is_video() => bail!("{problem}"),
        Some(problem) if still != Still::Safetensors => {
            bail!("{problem}; only latents can be written, to a .safetensors file")
        }
        _ => {}
    }

    let decoder_options = session.decoder_options(&description);
    let mut request = shared.request(task)?;
    request.set_size(*size)?;
    request.set_role("--steps", "steps", *steps)?;
    request.set_role("--guidance", "guidance", *guidance)?;
    request.set_role("--negative", "negative_prompt", negative.as_deref())?;
    request.ask_for_one_frame();
    request.add_remaining_settings(&session.settings);
    let sampler = |index| Ok(model.sampler(task.name, &prompt::with_images(&request.for_sample(index)?, &images)?)?);
    let mut samplers: Vec<Sampler> = (0..*count).map(sampler).collect::<Result<_>>()?;
    let new_pipeline = |further: &Json| -> Result<Pipeline> {
        let mut options = decoder_options.clone();
        members(further).for_each(|(name, value)| options[name] = value.clone());
        Ok(Pipeline::new(model.decoder(&Options::new(&options)?)?, still.pixel_format(), Delivery::Immediate))
    };
    let decodes = undecodable.is_none() && (rank.leads() || decoder_options["across_ranks"] == true);
    let mut pipeline = (decodes && !task.is_video()).then(|| new_pipeline(&Json::Null)).transpose()?;
    summary::announce(&description, &samplers[0].describe()?);

    let (start, recorder) = (Instant::now(), metadata.recorder(&session, &shared.model, &description));
    let _stops: Vec<_> = samplers.iter().map(interrupt::cancels).collect();
    if !task.is_video() {
        denoise(&mut samplers)?;
    }
    for (index, (sampler, destination)) in (0..).zip(samplers.iter_mut().zip(destinations)) {
        let (image, latents) = if task.is_video() {
            // A video's decoder remembers its frames, so each sample has its own.
            first_frame(new_pipeline(&Json::Null)?, sampler)?
        } else {
            let latents = sampler.read("latents")?;
            let further = sampler.describe()?["decoder_options"].take();
            let mut own = (decodes && !further.is_null()).then(|| new_pipeline(&further)).transpose()?;
            let frames =
                own.as_mut().or(pipeline.as_mut()).map(|pipeline| pipeline.decode(&latents.view())).transpose()?;
            (frames.flatten().as_ref().map(Image::first_of), latents)
        };
        let made = sampler.describe()?;
        let size = match &image {
            Some(image) => format!("{}x{}", image.width, image.height),
            None => format!("{}x{}", made["width"], made["height"]),
        };
        let flags = shared.image.iter().map(|path| metadata::file_flag("image", path)).collect();
        let record = recorder.record("image", &made, &request.for_sample(index)?.options, flags);
        destination
            .map_or(Ok(()), |destination| still.write(destination, image.as_ref(), Some(latents), record.as_deref()))?;
        CONSOLE.say(&format!("{}: {size}, made in {:.1} s", path(index).display(), start.elapsed().as_secs_f64()));
    }
    Ok(())
}

/// Steps the samplers to their ends as one batch, and prints the reasoning of a model that thinks first.
fn denoise(samplers: &mut [Sampler]) -> Result<()> {
    let (mut was_thinking, mut finished, mut denoised) = (vec![false; samplers.len()], vec![false; samplers.len()], 0);
    let on_step = |index: usize, sampler: &mut Sampler, step: Step| {
        let thinking = step.ready == Some("text");
        if std::mem::replace(&mut was_thinking[index], thinking)
            && !thinking
            && let Ok(reply) = sampler.read("reply")
        {
            CONSOLE.say(&format!("thought: {}", String::from_utf8_lossy(reply.bytes())));
        }
        // The progress bar follows the first sampler that is still running.
        if finished[..index].iter().all(|done| *done) {
            if thinking {
                CONSOLE.show("thinking", step.first as u64, None);
            } else {
                // Else the bar would run ahead of the device.
                sampler.wait()?;
                denoised += 1;
                CONSOLE.show("denoising", denoised, Some(denoised + step.steps_left as u64));
            }
        }
        finished[index] = step.done;
        Ok(())
    };
    step_until(samplers, |_| false, on_step).map(drop)
}

/// A video's first frame, and the latents that were decoded to get it.
fn first_frame(mut pipeline: Pipeline, sampler: &mut Sampler) -> Result<(Option<Image>, Tensor)> {
    let (mut image, mut blocks, mut denoised) = (None, Vec::new(), 0);
    while image.is_none() {
        let step = pipeline.next_block(sampler, |event| {
            match event {
                Event::Step(sampler, step) => {
                    denoised += 1;
                    CONSOLE.show("denoising", denoised, Some(denoised + step.steps_left as u64));
                    blocks.extend(latents_of(&step).map(|name| sampler.read(name)).transpose()?);
                }
                Event::Frames(frames) => image = Some(Image::first_of(&frames)),
            }
            Ok(())
        })?;
        ensure!(image.is_some() || !step.done, "the video ended without a frame");
    }
    Ok((image, Tensor::try_join(&blocks)?))
}
