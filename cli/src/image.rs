//! `rillet image`

use crate::console::CONSOLE;
use crate::output::{Destination, Still, labelled};
use crate::request::{self, Request};
use crate::setup::{parse_finite, parse_size};
use crate::summary;
use anyhow::{Result, bail};
use rillet_rs::{Options, Rank, Sampler};
use serde_json::json;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    request: request::Arguments,
    /// In pixels; that of an --image, or the model's usual size, unless given
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<[usize; 2]>,
    /// A .png, .jpg or .safetensors file
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Pictures to make as one batch; each one's number is added to the seed, and to OUT's name
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(i64).range(1..=64))]
    count: i64,
    /// Denoising steps
    #[arg(long)]
    steps: Option<usize>,
    /// The guidance scale; 1 is none
    #[arg(long, allow_negative_numbers = true, value_parser = parse_finite)]
    guidance: Option<f64>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.request.on_ranks(|rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let Arguments { size, output, count, steps, guidance, .. } = arguments;
    let (still, path) =
        (Still::of(output)?, |take: i64| if *count > 1 { labelled(output, &take.to_string()) } else { output.clone() });
    let destinations: Vec<_> = (0..*count)
        .map(|take| rank.leads().then(|| Destination::create(&path(take))).transpose())
        .collect::<Result<_>>()?;
    let mut request = Request::open(&arguments.request, rank, "image")?;
    let inputs = request.session.inputs(&request.description).with(&arguments.request.image);
    (0..*count).try_for_each(|take| inputs.refuse(&path(take)))?;
    let undecodable = request.description["parts"]["decoder"]["problem"].as_str().map(str::to_owned);
    if let Some(problem) = undecodable.as_ref().filter(|_| still != Still::Safetensors) {
        bail!("{problem}; only latents can be written, to a .safetensors file");
    }
    let decoder_options = request.session.decoder_options(&request.description);
    let options = &mut request.options;
    (options["width"], options["height"]) = (json!(size.map(|size| size[0])), json!(size.map(|size| size[1])));
    options["steps"] = json!(steps);
    request.set(["guidance_scale", "cfg_text_scale"], *guidance);
    let mut samplers: Vec<Sampler> = (0..*count).map(|take| request.sampler(take)).collect::<Result<_>>()?;
    let decodes = undecodable.is_none() && (rank.leads() || decoder_options["across_ranks"] == true);
    let mut decoder = decodes.then(|| request.model.decoder(&Options::new(&decoder_options)?)).transpose()?;

    summary::announce(&request.description, &samplers[0].describe()?);

    let start = Instant::now();
    let _stops: Vec<_> = samplers.iter().map(crate::interrupt::cancels).collect();
    finish(&mut samplers)?;
    for (take, (sampler, destination)) in (0..).zip(samplers.iter_mut().zip(destinations)) {
        let latents = sampler.read("latents")?;
        let picture = match &mut decoder {
            Some(decoder) => decoder.push(&latents.view()).and_then(|()| decoder.take(still.pixel_format()))?,
            None => None,
        };
        destination.map_or(Ok(()), |destination| still.write(destination, picture.as_ref(), latents))?;
        let made = sampler.describe()?;
        CONSOLE.say(&format!(
            "{}: {}x{}, made in {:.1} s",
            path(take).display(),
            made["width"],
            made["height"],
            start.elapsed().as_secs_f64()
        ));
    }
    Ok(())
}

/// Steps them together to their ends, and shows any thought.
fn finish(samplers: &mut [Sampler]) -> Result<()> {
    let (mut running, mut denoised): (Vec<_>, _) = (samplers.iter_mut().map(|sampler| (sampler, false)).collect(), 0);
    while !running.is_empty() {
        let (steps, mut left) =
            (Sampler::step_batch(running.iter_mut().map(|(sampler, _)| &mut **sampler))?, Vec::new());
        for ((sampler, was_thinking), step) in running.into_iter().zip(steps) {
            let step = step?;
            let thinking = step.ready == Some("text");
            if was_thinking && !thinking {
                CONSOLE.say(&format!("thought: {}", String::from_utf8_lossy(sampler.read("reply")?.bytes())));
            }
            if left.is_empty() && thinking {
                CONSOLE.show("thinking", step.first as u64, None);
            } else if left.is_empty() {
                // Else the bar would run ahead of the device.
                sampler.wait()?;
                denoised += 1;
                CONSOLE.show("denoising", denoised, Some(denoised + step.steps_left as u64));
            }
            left.extend((!step.done).then_some((sampler, thinking)));
        }
        running = left;
    }
    Ok(())
}
