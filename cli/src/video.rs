//! `rillet video`

use crate::console::{CONSOLE, gigabytes, items, plain};
use crate::output::{Container, Destination, Format, Writer, labelled};
use crate::setup::{Flags, Session, parse_finite, parse_size};
use crate::{input, interrupt, picture, summary};
use anyhow::{Context, Result, bail, ensure};
use rillet_rs::{Decoder, Model, Options, Rank, Sampler};
use serde_json::{Value as Json, json};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's folder, a weight file in it, or OWNER/NAME on the Hugging Face hub
    #[arg(short, long)]
    model: PathBuf,
    /// What to show; - reads standard input
    #[arg(short, long, conflicts_with = "prompts", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A LongLive prompt file or folder; with several videos, each one's name is added to OUT's
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// A PNG, JPEG or WebP picture to start from
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// Frames in the file; those of the prompts' shots, or the model's usual number, unless given
    #[arg(long, value_name = "N")]
    frames: Option<usize>,
    /// With `-o -`, stream until the reader closes the pipe; the prompts of a file are spread over --frames
    #[arg(long)]
    endless: bool,
    /// A .mp4, .y4m or .safetensors file, or - for Y4M on standard output
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// stream or generate; the one that the model was trained for unless given
    #[arg(long)]
    task: Option<String>,
    /// Where to decode, if not on --device: cpu or cuda[:N]
    #[arg(long, value_name = "DEVICE")]
    decoder_device: Option<String>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    flags: Flags,
}

/// The flags that `rillet live` also has.
#[derive(clap::Args)]
pub struct Sampling {
    /// In pixels; the model's usual size, in the shape of any --image, unless given
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<[usize; 2]>,
    /// Decides the noise
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<i64>,
    /// Denoising steps
    #[arg(long)]
    steps: Option<usize>,
    /// The guidance scale; 1 is none
    #[arg(long, allow_negative_numbers = true, value_parser = parse_finite)]
    guidance: Option<f64>,
}

impl Sampling {
    pub fn options(&self, prompt: Option<&str>) -> Result<Json> {
        let (Self { size, seed, steps, guidance }, prompt) = (self, prompt.map(input::prompt).transpose()?);
        Ok(json!({
            "prompt": prompt, "width": size.map(|size| size[0]), "height": size.map(|size| size[1]), "seed": seed,
            "sampling_steps": steps, "denoising_step_list": steps.map(|_| json!([])), "guidance_scale": guidance,
        }))
    }
}

/// The videos to make. A prompt file may list very many, so each one's job is built only when its turn comes.
struct Plan {
    /// What all of them share.
    options: Json,
    /// As `read_prompts` lists them.
    videos: Vec<Json>,
    takes: i64,
}

impl Plan {
    /// Each video, with the number of its take.
    fn takes(&self) -> impl Iterator<Item = (&Json, i64)> {
        self.videos.iter().flat_map(|video| (0..self.takes).map(move |take| (video, take)))
    }

    fn output(&self, usual: &Path, video: &Json, take: i64) -> PathBuf {
        let labels =
            [(self.videos.len() > 1).then(|| plain(&video["name"])), (self.takes > 1).then(|| take.to_string())];
        labels.into_iter().flatten().fold(usual.to_owned(), |path, label| labelled(&path, &label))
    }
}

/// One video to make.
struct Job {
    options: Json,
    image: Option<PathBuf>,
    output: PathBuf,
}

impl Job {
    fn request(&self) -> Result<Options> {
        let options = Options::new(&self.options)?;
        self.image.iter().try_fold(options, |options, path| Ok(options.with_tensor("image", picture::read(path)?)?))
    }
}

struct Studio<'a> {
    arguments: &'a Arguments,
    model: Model,
    /// The same on the decoder's device, if that is another.
    elsewhere: Option<Model>,
    description: Json,
    task: String,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let files = arguments.prompts.iter().chain(&arguments.image).cloned();
    arguments.flags.on_ranks_reading(arguments.prompt.as_deref(), files, |rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let container = Container::of(&arguments.output)?;
    ensure!(!arguments.endless || container == Container::StandardOutput, "--endless needs `-o -`");
    let session = Session::start(&arguments.flags, rank)?;
    let model = session.open(&arguments.model)?;
    let description = model.describe()?;
    ensure!(
        !description["fps"].is_null(),
        "the {} family makes no video; `rillet info` lists its tasks",
        plain(&description["family"])
    );
    let task = arguments.task.clone().unwrap_or(plain(&description["default_task"]));
    ensure!(!arguments.endless || task == "stream", "--endless needs a model that streams");
    for part in ["network", "text_encoder", "decoder"] {
        if let Some(problem) = description["parts"][part]["problem"].as_str() {
            bail!("{problem}");
        }
    }
    let elsewhere = arguments
        .decoder_device
        .as_ref()
        .filter(|_| session.leads)
        .map(|device| session.on_device(device)?.open(&arguments.model))
        .transpose()?;
    let studio = Studio { arguments, model, elsewhere, description, task };
    let decoder_options = session.decoder_options(&studio.description);
    let plan = studio.plan(&session)?;
    studio.check(&session, &plan, container)?;
    session.announce_device(&arguments.flags)?;
    ensure!(decoder_options["across_ranks"] != true, "`across_ranks` is for pictures; rank 0 decodes a video");
    plan.takes().enumerate().try_for_each(|(index, (video, take))| {
        let job = studio.job(&plan, video, take);
        if session.leads { studio.make(&job, container, &decoder_options, index == 0) } else { studio.follow(&job) }
    })
}

/// The prompt of a video that has only one.
fn single_prompt(prompts: &[Json]) -> Option<&Json> {
    prompts.first().filter(|first| prompts.iter().all(|prompt| prompt == *first))
}

impl Studio<'_> {
    fn schema(&self, task: &str) -> &Json {
        &self.description["schema"]["tasks"][task]["options"]
    }

    fn plan(&self, session: &Session) -> Result<Plan> {
        let Arguments { prompt, prompts, frames, endless, sampling, .. } = self.arguments;
        let mut options = sampling.options(prompt.as_deref())?;
        options["pixel_frames"] = json!(frames);
        session.settings.apply(self.schema(&self.task), &mut options);
        let (is_given, has_span) =
            (!options["prompt"].is_null() || !options["prompts"].is_null(), !options["pixel_frames"].is_null());
        ensure!(!is_given || prompts.is_none(), "give either --prompts, or a prompt with --set");
        ensure!(
            !(is_given && has_span && *endless),
            "an endless video has a number of frames only to spread --prompts over"
        );
        let mut reading = json!({"path": prompts, "pixel_frames": options["pixel_frames"]});
        if !is_given {
            session.settings.apply(self.schema("read_prompts"), &mut reading);
        }
        session.settings.apply_rest(&mut options);

        let listed = !reading["path"].is_null() || !self.description["defaults"]["read_prompts"]["path"].is_null();
        let videos = if is_given {
            vec![json!({})]
        } else {
            ensure!(listed, "give a prompt with -p, or a file of them with --prompts");
            if self.arguments.image.is_some() {
                // The picture takes the place of a first frame that is made alone.
                (reading["i2v"], reading["independent_first_frame"]) = (false.into(), false.into());
            }
            reading["path"] = json!(reading["path"].as_str().map(input::file).transpose()?);
            serde_json::from_value(self.model.run("read_prompts", &Options::new(&reading)?)?.json()?["videos"].take())?
        };
        Ok(Plan { options, videos, takes: self.description["videos_per_prompt"].as_i64().unwrap_or(1) })
    }

    /// Finds a fault in any video before the first is made.
    fn check(&self, session: &Session, plan: &Plan, container: Container) -> Result<()> {
        let Arguments { prompts, image, output, .. } = self.arguments;
        let count = plan.takes().count();
        ensure!(
            count == 1 || container != Container::StandardOutput,
            "there are {count} videos, and standard output takes one"
        );
        let pictures = plan.videos.iter().filter_map(|video| video["image"].as_str());
        let inputs = session.inputs(&self.description).with(prompts).with(image).with(pictures);
        let mut outputs = BTreeSet::new();
        for (video, take) in plan.takes() {
            ensure!(
                self.task == "stream" || video["prompts"].as_array().is_none_or(|all| single_prompt(all).is_some()),
                "video {} has several prompts, and a whole clip takes one",
                plain(&video["name"])
            );
            let path = plan.output(output, video, take);
            inputs.refuse(&path)?;
            if let Some(path) = outputs.replace(path) {
                bail!("two videos would be written to {}; give their pictures different names", path.display());
            }
        }
        Ok(())
    }

    fn job(&self, plan: &Plan, video: &Json, take: i64) -> Job {
        let mut options = plan.options.clone();
        if let Some(prompts) = video["prompts"].as_array() {
            match single_prompt(prompts) {
                Some(prompt) => options["prompt"] = prompt.clone(),
                None => options["prompts"] = prompts.clone().into(),
            }
        }
        let lengths = [&plan.options, video, &self.description].map(|source| &source["pixel_frames"]);
        options["pixel_frames"] = json!(lengths.iter().find(|frames| !frames.is_null() && !self.arguments.endless));
        let seed = options["seed"].as_i64().or(self.description["defaults"][&self.task]["seed"].as_i64());
        if take > 0 {
            options["seed"] = seed.unwrap_or(0).wrapping_add(take).into();
        }
        let image = self.arguments.image.clone().or(video["image"].as_str().map(PathBuf::from));
        Job { options, image, output: plan.output(&self.arguments.output, video, take) }
    }

    /// The part of a rank that neither decodes nor writes.
    fn follow(&self, job: &Job) -> Result<()> {
        let mut sampler = self.model.sampler(&self.task, &job.request()?)?;
        while !sampler.step()?.done {}
        Ok(sampler.wait()?)
    }

    fn make(&self, job: &Job, container: Container, decoder_options: &Json, is_first: bool) -> Result<()> {
        let (options, destination) = (job.request()?, Destination::create(&job.output)?);
        let decoder_options = Options::new(decoder_options)?;
        // The two load their weights side by side.
        let (sampler, decoder) = std::thread::scope(|scope| {
            let decoder = scope.spawn(|| self.elsewhere.as_ref().unwrap_or(&self.model).decoder(&decoder_options));
            (self.model.sampler(&self.task, &options), decoder.join().ok().context("loading the decoder stopped"))
        });
        let (mut sampler, mut decoder) = (sampler?, decoder??);
        let (request, wanted) = (sampler.describe()?, job.options["pixel_frames"].as_u64());
        // A stream that does not fit fails at its first block, but a clip only once it is all denoised.
        ensure!(
            request["plan"]["fits"] != false || self.task == "stream" || self.elsewhere.is_some(),
            "making and decoding this clip needs about {:.2} GB, and {:.2} GB is available; lower --size or --frames, or use --decoder-device",
            gigabytes(&request["plan"]["peak_bytes"]),
            gigabytes(&request["plan"]["available_bytes"])
        );
        let number =
            |value: &Json| value.as_u64().map(|number| number as usize).context("the model does not make video");
        let format = Format {
            width: number(&request["width"])?,
            height: number(&request["height"])?,
            fps: number(&self.description["fps"])?,
        };
        let mut writer = Writer::start(container, destination, format, wanted)?;
        if is_first {
            summary::announce(&self.description, &request);
        }

        let start = Instant::now();
        let work = stream(&mut sampler, &mut decoder, &mut writer, &request, self.elsewhere.is_some());
        let (frames, seconds) = (writer.finish_after(work)?, start.elapsed().as_secs_f64());
        let Format { width, height, fps } = format;
        CONSOLE.say(&format!(
            "{}: {frames} frames of {width}x{height} at {fps} a second, made in {seconds:.1} s",
            job.output.display()
        ));
        Ok(())
    }
}

/// Each block is queued before the last one's pictures are taken, so the device never waits for the host.
fn stream(
    sampler: &mut Sampler,
    decoder: &mut Decoder,
    writer: &mut Writer,
    request: &Json,
    through_host: bool,
) -> Result<()> {
    let (steps, total) = (items(&request["timesteps"]).count() as u64, request["total_latent_frames"].as_u64());
    let block = request["options"]["num_frame_per_block"].as_u64().or(total).unwrap_or(1);
    let (_stops, mut taken_steps, mut in_flight) = (interrupt::cancels(sampler), 0, 0);
    loop {
        CONSOLE.show("denoising", taken_steps, total.map(|total| total.div_ceil(block) * steps));
        let step = sampler.step()?;
        taken_steps += 1;
        if let Some(name) = step.ready {
            writer.add_latents(|| Ok(sampler.read(name)?))?;
            if through_host {
                decoder.push(&sampler.read(name)?.view())?;
            } else {
                decoder.push(&sampler.view(name)?)?;
            }
            in_flight += 1;
        }
        while in_flight > usize::from(!step.done) || (in_flight > 0 && decoder.ready()? > 0) {
            // A fault in the sampler reaches the decoder too, and is the cause.
            let taken = decoder.take(writer.pixel_format()).map_err(|error| sampler.wait().err().unwrap_or(error))?;
            taken.map(|pictures| writer.add_pictures(&pictures)).transpose()?;
            in_flight -= 1;
        }
        if step.done {
            return Ok(sampler.wait()?);
        }
    }
}
