//! `rillet video`

use crate::console::{CONSOLE, gigabytes, plain};
use crate::output::{Container, Destination, Writer, labelled};
use crate::pipeline::{Delivery, Event, Pipeline, latents_of, step_until};
use crate::setup::{Flags, Session, parse_finite, parse_size};
use crate::task::{Request, Task};
use crate::video_input::{Feeder, VideoFile, WholeVideo};
use crate::{image_file, input, interrupt, summary};
use anyhow::{Context, Result, bail, ensure};
use rillet_rs::{Frames, Model, Options, Rank, Sampler};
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
    /// A file or folder of prompts, in the model's own format; with several videos, each one's name is added to OUT's
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// A PNG, JPEG or WebP image to start from
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// An image to end on, for a whole clip
    #[arg(long, value_name = "FILE")]
    last_image: Option<PathBuf>,
    /// A video to transform: Y4M, or any format if ffmpeg is installed; - reads standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["image", "endless"])]
    video: Option<PathBuf>,
    /// A control video, such as depth or poses, in the same formats
    #[arg(long, value_name = "FILE", conflicts_with_all = ["image", "endless"])]
    control: Option<PathBuf>,
    /// A video that is white where a whole clip is generated, and black where it keeps --control
    #[arg(long, value_name = "FILE", conflicts_with_all = ["image", "endless"])]
    mask: Option<PathBuf>,
    /// An image of something that a whole clip is to show; may be repeated
    #[arg(long, value_name = "FILE")]
    reference: Vec<PathBuf>,
    /// Frames in the file; those of any input video, or of the prompts' shots, or the model's usual number, unless given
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

impl Arguments {
    /// The input videos, each with its flag, which is also its name in a stream's option `inputs`.
    fn input_videos(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let paths = [("video", &self.video), ("control", &self.control), ("mask", &self.mask)];
        paths.into_iter().filter_map(|(name, path)| Some((name, path.as_deref()?)))
    }

    fn images(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.image.iter().chain(&self.last_image).chain(&self.reference)
    }
}

/// The option that takes the whole video of this flag.
fn whole_option(flag: &str) -> &'static str {
    match flag {
        "video" => "video",
        "control" => "control_video",
        _ => "control_mask",
    }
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
    pub fn request<'a>(&self, task: Task<'a>, prompt: Option<&str>) -> Result<Request<'a>> {
        let mut request = task.request();
        request.set("--prompt", "prompt", prompt.map(input::prompt).transpose()?)?;
        request.set_size(self.size)?;
        request.set("--seed", "seed", self.seed)?;
        request.set_role("--steps", "steps", self.steps)?;
        request.set_role("--guidance", "guidance", self.guidance)?;
        Ok(request)
    }
}

/// The frame rate in a model's description.
pub fn frame_rate(description: &Json) -> Result<usize> {
    let fps = description["fps"].as_u64().filter(|fps| *fps > 0);
    let family = plain(&description["family"]);
    Ok(fps.with_context(|| format!("the {family} family does not describe its `fps` as a positive integer"))? as usize)
}

/// The videos to make. A prompt file may list very many, so each one's job is built only when its turn comes.
struct Playlist<'a> {
    /// The options that all the videos share.
    request: Request<'a>,
    /// The videos, as `read_prompts` lists them.
    videos: Vec<Json>,
    videos_per_prompt: i64,
}

impl Playlist<'_> {
    /// Each video, with the index of its sample.
    fn samples(&self) -> impl Iterator<Item = (&Json, i64)> {
        self.videos.iter().flat_map(|video| (0..self.videos_per_prompt).map(move |index| (video, index)))
    }

    fn output(&self, usual: &Path, video: &Json, index: i64) -> PathBuf {
        let labels = [
            (self.videos.len() > 1).then(|| plain(&video["name"])),
            (self.videos_per_prompt > 1).then(|| index.to_string()),
        ];
        labels.into_iter().flatten().fold(usual.to_owned(), |path, label| labelled(&path, &label))
    }
}

/// One video to make.
struct Job {
    options: Json,
    /// The frames to write; none for as many as the sampler gives.
    frames: Option<u64>,
    image: Option<PathBuf>,
    output: PathBuf,
    /// The videos that the stream reads.
    inputs: Vec<(&'static str, VideoFile)>,
    fps: usize,
}

struct Generator<'a> {
    arguments: &'a Arguments,
    model: Model,
    /// The same model on the decoder's device, if that is another.
    decoder_model: Option<Model>,
    task: Task<'a>,
    fps: usize,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let files = arguments.prompts.iter().chain(arguments.images()).cloned();
    let others = files.clone().chain(arguments.prompt.iter().map(PathBuf::from));
    let all = others.chain(arguments.input_videos().map(|(_, path)| path.into()));
    let readers = all.filter(|path| path == Path::new("-")).count();
    ensure!(readers <= 1, "standard input is given for {readers} inputs, and can serve one");
    arguments.flags.on_ranks_reading(arguments.prompt.as_deref(), files, |rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let container = Container::of(&arguments.output)?;
    ensure!(!arguments.endless || container == Container::StandardOutput, "--endless needs `-o -`");
    let session = Session::start(&arguments.flags, rank)?;
    let model = session.open(&arguments.model)?;
    let description = model.describe()?;
    let video = Task::video(&description).with_context(|| {
        format!("the {} family makes no video; `rillet info` lists its tasks", plain(&description["family"]))
    })?;
    let task = arguments.task.as_ref().map_or(Ok(video), |name| Task::need(&description, name))?;
    ensure!(!arguments.endless || task.name == "stream", "--endless needs a model that streams");
    let encoder = arguments.input_videos().next().map(|_| "encoder");
    for part in ["network", "image_encoder", "text_encoder", "decoder"].into_iter().chain(encoder) {
        if let Some(problem) = description["parts"][part]["problem"].as_str() {
            bail!("{problem}");
        }
    }
    let decoder_model = arguments
        .decoder_device
        .as_ref()
        .filter(|_| session.leads)
        .map(|device| session.on_device(device)?.open(&arguments.model))
        .transpose()?;
    let generator = Generator { arguments, model, decoder_model, task, fps: frame_rate(&description)? };
    let decoder_options = session.decoder_options(&description);
    let playlist = generator.playlist(&session)?;
    generator.check(&session, &playlist, container)?;
    session.announce_device(&arguments.flags)?;
    ensure!(decoder_options["across_ranks"] != true, "`across_ranks` is for images; rank 0 decodes a video");
    playlist.samples().enumerate().try_for_each(|(number, (video, index))| {
        let job = generator.job(&playlist, video, index)?;
        if session.leads {
            generator.make(job, container, &decoder_options, number == 0)
        } else {
            generator.follow(job)
        }
    })
}

/// The prompt of a video that has only one.
fn single_prompt(prompts: &[Json]) -> Option<&Json> {
    prompts.first().filter(|first| prompts.iter().all(|prompt| prompt == *first))
}

impl<'a> Generator<'a> {
    fn streams(&self) -> bool {
        self.task.name == "stream"
    }

    /// Whether the input video of this name is an option of the task, and is not fed to a stream.
    fn takes_whole(&self, name: &str) -> bool {
        !self.streams() || (name == "video" && WholeVideo::suits(self.task))
    }

    fn whole_videos(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        self.arguments.input_videos().filter(|(name, _)| self.takes_whole(name))
    }

    /// The job's options with its images and whole videos. Unless the task resamples it, a video keeps its frame rate.
    fn request(&self, job: &mut Job) -> Result<Options> {
        let mut videos = Vec::new();
        for (name, path) in self.whole_videos() {
            let video = WholeVideo::read(path)?;
            if self.task.has("fps") {
                video.set_fps(&mut job.options);
            } else if videos.is_empty() {
                job.fps = video.fps.unwrap_or(job.fps);
            }
            videos.push((whole_option(name), if name == "mask" { video.into_mask() } else { video }));
        }
        let mut options = Options::new(&job.options)?;
        for (name, video) in videos {
            options = video.add_as(name, options)?;
        }
        for (name, path) in [("image", &job.image), ("last_image", &self.arguments.last_image)] {
            if let Some(path) = path {
                options = options.with_tensor(name, image_file::read(path)?)?;
            }
        }
        match &self.arguments.reference[..] {
            [] => Ok(options),
            paths => Ok(options.with_tensor("reference_images", image_file::read_all(paths)?)?),
        }
    }

    /// Whether this command must stop the stream, since the task takes no length.
    fn stops_the_stream(&self) -> bool {
        self.streams() && !self.task.has("pixel_frames")
    }

    fn playlist(&self, session: &Session) -> Result<Playlist<'a>> {
        let Arguments { prompt, prompts, frames, endless, sampling, .. } = self.arguments;
        let mut request = sampling.request(self.task, prompt.as_deref())?;
        request.set("--frames", "pixel_frames", frames.filter(|_| !self.stops_the_stream()))?;
        ensure!(*frames != Some(0), "--frames is 0, and the least is 1");
        request.add_settings(&session.settings);
        let has_prompt = !request.options["prompt"].is_null() || !request.options["prompts"].is_null();
        let has_length = frames.is_some() || !request.options["pixel_frames"].is_null();
        ensure!(!has_prompt || prompts.is_none(), "give either --prompts, or a prompt with --set");
        ensure!(
            !(has_prompt && has_length && *endless),
            "an endless video has a number of frames only to spread --prompts over"
        );
        let videos = if has_prompt { vec![json!({})] } else { self.read_prompts(session, &request)? };
        request.add_remaining_settings(&session.settings);
        Ok(Playlist { request, videos, videos_per_prompt: self.task.model["videos_per_prompt"].as_i64().unwrap_or(1) })
    }

    /// The videos of `--prompts`, or of the file that the model's settings name.
    fn read_prompts(&self, session: &Session, video: &Request) -> Result<Vec<Json>> {
        let Arguments { prompts, image, .. } = self.arguments;
        let reader = Task::need(self.task.model, "read_prompts");
        let mut request = reader
            .context(if prompts.is_some() { "--prompts cannot be used" } else { "give a prompt with -p" })?
            .request();
        request.set("--prompts", "path", prompts.as_ref().map(|path| path.to_string_lossy()))?;
        let hints = [
            ("pixel_frames", video.options["pixel_frames"].clone()),
            ("has_first_frame", image.as_ref().map(|_| true).into()),
        ];
        for (name, value) in hints.into_iter().filter(|(name, value)| !value.is_null() && request.task.has(name)) {
            request.options[name] = value;
        }
        request.add_settings(&session.settings);
        ensure!(!request.value("path").is_null(), "give a prompt with -p, or a file of them with --prompts");
        if let Some(path) = request.options["path"].as_str() {
            request.options["path"] = input::file(path)?.to_string_lossy().into();
        }
        let mut listed = self.model.run("read_prompts", &Options::new(&request.options)?)?.json()?;
        serde_json::from_value(listed["videos"].take()).context("`read_prompts` gave no list of `videos`")
    }

    /// Finds a fault in any video before the first is made.
    fn check(&self, session: &Session, playlist: &Playlist, container: Container) -> Result<()> {
        let Arguments { prompts, image, last_image, mask, reference, output, .. } = self.arguments;
        let count = playlist.samples().count();
        ensure!(
            count == 1 || container != Container::StandardOutput,
            "there are {count} videos, and standard output takes one"
        );
        for (flag, name, is_given) in [
            ("--image", "image", image.is_some()),
            ("--last-image", "last_image", last_image.is_some()),
            ("--reference", "reference_images", !reference.is_empty()),
        ] {
            if is_given {
                self.task.need_option(flag, name)?;
            }
        }
        ensure!(mask.is_none() || !self.streams(), "--mask is for a whole clip, and this is a stream");
        let has_ranks = session.runtime.describe()?["options"]["ranks"] != 1;
        for (name, path) in self.arguments.input_videos() {
            self.task.need_option(
                &format!("--{name}"),
                if self.takes_whole(name) { whole_option(name) } else { "inputs" },
            )?;
            ensure!(
                !VideoFile::is_pipe(path) || (count == 1 && !has_ranks),
                "--{name} is a pipe, which can be read once, and each video and each rank reads it; give a file"
            );
        }
        if self.streams() && has_ranks {
            // Only rank 0 sees the frames, so the others could not tell when to stop.
            self.task.need_option("--ranks", "pixel_frames")?;
        }
        let images = playlist.videos.iter().filter_map(|video| video["image"].as_str());
        let inputs = session.inputs(self.task.model).with(prompts).with(self.arguments.images()).with(images);
        let inputs = inputs.with(self.arguments.input_videos().map(|(_, path)| path));
        let mut outputs = BTreeSet::new();
        for (video, index) in playlist.samples() {
            ensure!(
                self.task.has("prompts") || video["prompts"].as_array().is_none_or(|all| single_prompt(all).is_some()),
                "video {} has several prompts, and {} takes one",
                plain(&video["name"]),
                if self.streams() { "this stream" } else { "a whole clip" }
            );
            let path = playlist.output(output, video, index);
            inputs.refuse(&path)?;
            if let Some(path) = outputs.replace(path) {
                bail!("two videos would be written to {}; give their images different names", path.display());
            }
        }
        Ok(())
    }

    fn job(&self, playlist: &Playlist, video: &Json, index: i64) -> Result<Job> {
        let (Arguments { frames, endless, image, output, .. }, task) = (self.arguments, self.task);
        let mut options = playlist.request.for_sample(index)?.options;
        if let Some(prompts) = video["prompts"].as_array() {
            match single_prompt(prompts) {
                Some(prompt) => options["prompt"] = prompt.clone(),
                None => options["prompts"] = prompts.clone().into(),
            }
        }
        let given = options.as_object_mut().and_then(|options| options.remove("pixel_frames"));
        let open = |(name, path)| Ok((name, VideoFile::open(path)?));
        let fed = self.arguments.input_videos().filter(|(name, _)| !self.takes_whole(name));
        let inputs: Vec<(_, VideoFile)> = fed.map(open).collect::<Result<_>>()?;
        if let Some((_, first)) = inputs.first() {
            options["inputs"] = inputs.iter().map(|(name, _)| *name).collect();
            self.turn_size_like(first.size(), &mut options);
        }
        // A whole video gives a clip its length, unless the task resamples it.
        let follows_input = self.whole_videos().next().is_some() && !task.has("fps");
        let usual = [&video["pixel_frames"], &task.model["pixel_frames"]];
        let usual = usual.into_iter().filter(|_| inputs.is_empty() && !follows_input);
        let lengths = [given.unwrap_or_default(), json!(frames)].into_iter().chain(usual.cloned());
        let length = lengths.into_iter().find(|length| !length.is_null() && !endless);
        if let Some(length) = length.as_ref().filter(|_| task.has("pixel_frames")) {
            options["pixel_frames"] = length.clone();
        }
        let length =
            length.or_else(|| (!follows_input).then(|| task.default("pixel_frames").clone())).unwrap_or_default();
        ensure!(
            *endless || !inputs.is_empty() || !length.is_null() || !self.streams() || self.stops_the_stream(),
            "this model has no usual length; give --frames, or --endless with `-o -`"
        );
        Ok(Job {
            options,
            frames: length.as_u64().filter(|_| !endless),
            image: image.clone().or(video["image"].as_str().map(PathBuf::from)),
            output: playlist.output(output, video, index),
            fps: inputs.first().and_then(|(_, file)| file.frame_rate()).unwrap_or(self.fps),
            inputs,
        })
    }

    /// Without a size, an upright video gets the model's usual size turned upright, so that little of it is cropped.
    fn turn_size_like(&self, [width, height]: [usize; 2], options: &mut Json) {
        let usual = ["width", "height"].map(|side| self.task.model[side].as_u64().filter(|_| options[side].is_null()));
        if let [Some(usual_width), Some(usual_height)] = usual
            && height > width
            && usual_width > usual_height
        {
            (options["width"], options["height"]) = (usual_height.into(), usual_width.into());
        }
    }

    /// The work of a rank that neither decodes nor writes.
    fn follow(&self, mut job: Job) -> Result<()> {
        let mut samplers = [self.model.sampler(self.task.name, &self.request(&mut job)?)?];
        let mut feeder = Feeder::new(&self.model, &samplers[0], job.inputs)?;
        while feeder.feed(&mut samplers[0])? {
            if step_until(&mut samplers, |step| latents_of(step).is_some(), |_, _, _| Ok(()))?[0].done {
                break;
            }
        }
        Ok(samplers[0].wait()?)
    }

    fn make(&self, mut job: Job, container: Container, decoder_options: &Json, is_first: bool) -> Result<()> {
        let (options, destination) = (self.request(&mut job)?, Destination::create(&job.output)?);
        let (decoder_model, decoder_options) = (self.decoder_model.as_ref(), Options::new(decoder_options)?);
        // The sampler and the decoder load their weights side by side.
        let (sampler, decoder) = std::thread::scope(|scope| {
            let decoder = scope.spawn(|| decoder_model.unwrap_or(&self.model).decoder(&decoder_options));
            (self.model.sampler(self.task.name, &options), decoder.join().ok().context("loading the decoder stopped"))
        });
        let (mut sampler, decoder) = (sampler?, decoder??);
        let described = sampler.describe()?;
        // A stream that does not fit fails at its first block, but a clip only once it is all denoised.
        ensure!(
            described["plan"]["fits"] != false || self.streams() || decoder_model.is_some(),
            "making and decoding this clip needs about {:.2} GB, and {:.2} GB is available; lower --size or --frames, or use --decoder-device",
            gigabytes(&described["plan"]["peak_bytes"]),
            gigabytes(&described["plan"]["available_bytes"])
        );
        let mut feeder = Feeder::new(&self.model, &sampler, std::mem::take(&mut job.inputs))?;
        let mut writer = Writer::new(container, destination, job.fps, job.frames);
        if let (Some(width), Some(height)) = (described["width"].as_u64(), described["height"].as_u64()) {
            writer.start([width as usize, height as usize])?;
        }
        if is_first {
            summary::announce(self.task.model, &described);
        }

        let mut pipeline = Pipeline::new(decoder, writer.pixel_format(), Delivery::WhenReady);
        pipeline.through_host = decoder_model.is_some();
        let start = Instant::now();
        let work = self.write_frames(&job, &mut feeder, &mut pipeline, &mut sampler, &mut writer);
        let [width, height] = writer.size().unwrap_or_default();
        let (frames, seconds) = (writer.finish_after(work)?, start.elapsed().as_secs_f64());
        CONSOLE.say(&format!(
            "{}: {frames} frames of {width}x{height} at {} a second, made in {seconds:.1} s",
            job.output.display(),
            job.fps
        ));
        Ok(())
    }

    fn write_frames(
        &self,
        job: &Job,
        feeder: &mut Feeder,
        pipeline: &mut Pipeline,
        sampler: &mut Sampler,
        writer: &mut Writer,
    ) -> Result<()> {
        let (_stops, mut steps) = (interrupt::cancels(sampler), 0);
        while feeder.feed(sampler)? {
            let last = pipeline.next_block(sampler, |event| match event {
                Event::Step(sampler, step) => {
                    steps += 1;
                    if self.streams() {
                        CONSOLE.show("frames", writer.frames(), job.frames);
                    } else {
                        CONSOLE.show("denoising", steps, Some(steps + step.steps_left as u64));
                    }
                    latents_of(&step).map_or(Ok(()), |name| writer.add_latents(|| Ok(sampler.read(name)?)))
                }
                Event::Frames(frames) => add_frames_up_to(writer, frames, feeder.length()),
            })?;
            if last.done || (self.stops_the_stream() && Some(writer.frames()) == job.frames) {
                ensure!(writer.frames() > 0, "the video ended without a frame");
                return Ok(());
            }
        }
        while let Some(frames) = pipeline.decoder.take(writer.pixel_format())? {
            add_frames_up_to(writer, frames, feeder.length())?;
        }
        Ok(sampler.wait()?)
    }
}

/// Drops the frames that only fill the last block of an input video of this `length`.
fn add_frames_up_to(writer: &mut Writer, frames: Frames, length: Option<u64>) -> Result<()> {
    let room = length.map_or(usize::MAX, |length| length.saturating_sub(writer.frames()) as usize);
    let (count, frame_bytes) = (frames.count.min(room), frames.bytes.len() / frames.count);
    if count == 0 {
        Ok(())
    } else {
        writer.add_frames(&Frames { bytes: &frames.bytes[..count * frame_bytes], count, ..frames })
    }
}
