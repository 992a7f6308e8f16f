//! `rillet video`

mod extension;
mod recording;
mod shots;
mod state;

use crate::console::{CONSOLE, plain};
use crate::metadata::{self, Recorder, file_flag};
use crate::output::{Container, labelled};
use crate::pipeline::{latents_of, step_until};
use crate::seed::Seed;
use crate::setup::{Flags, Session, parse_finite, parse_size};
use crate::task::{Request, Task};
use crate::video_input::{Feeder, VideoFile, WholeVideo};
use crate::{image_file, input};
use anyhow::{Context, Result, bail, ensure};
use extension::Extension;
use rillet_rs::{Model, Options, Rank};
use serde_json::{Value as Json, json};
use shots::Shots;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The flags of input images and videos.
const INPUTS: [&str; 6] = ["image", "last_image", "video", "control", "mask", "reference"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's folder, a weight file in it, or OWNER/NAME on the Hugging Face hub
    #[arg(short, long)]
    model: PathBuf,
    /// What to show; - reads standard input. Repeat it for a stream of several shots
    #[arg(short, long, conflicts_with = "prompts", allow_hyphen_values = true)]
    prompt: Vec<String>,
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
    /// Frames in the file; those of any input video, or of the prompts' shots, or the model's usual number, unless given.
    /// With several -p, one number that they share, or one for each, as in 48,96
    #[arg(long, value_name = "N", value_delimiter = ',')]
    frames: Vec<u64>,
    /// A video to go on from, in the formats of --video. The output is that video and then --frames more
    #[arg(long, value_name = "FILE", conflicts_with_all = INPUTS, conflicts_with = "prompts")]
    extend: Option<PathBuf>,
    /// At the end of a stream, or at Ctrl-C, save what --resume needs
    #[arg(long, value_name = "FILE", conflicts_with_all = ["video", "control"])]
    save_state: Option<PathBuf>,
    /// Write the frames that follow a saved state; a -p changes the prompt
    #[arg(long, value_name = "FILE", conflicts_with_all = INPUTS)]
    #[arg(conflicts_with_all = ["prompts", "extend", "task", "size", "seed", "steps", "guidance", "negative"])]
    resume: Option<PathBuf>,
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
    metadata: metadata::Switch,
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

    fn total_frames(&self) -> Option<u64> {
        self.frames.iter().copied().reduce(u64::saturating_add)
    }

    /// The frames of each shot, or of all together. `usual` is the video's length without `--frames`.
    fn shot_lengths(&self, usual: Option<u64>) -> Result<Vec<u64>> {
        let lengths = if self.frames.is_empty() { usual.into_iter().collect() } else { self.frames.clone() };
        ensure!(self.prompt.len() < 2 || !lengths.is_empty(), "give the shots' lengths with --frames");
        Ok(lengths)
    }

    /// The flags that would make a video again, beside its options. `prompts` are those that are not among the options.
    fn flags_to_repeat(&self, prompts: &[String], image: Option<&Path>, length: Option<u64>) -> Vec<String> {
        let others = [("last-image", &self.last_image), ("extend", &self.extend), ("resume", &self.resume)];
        let files = others.into_iter().filter_map(|(flag, path)| Some((flag, path.as_deref()?)));
        let files = files.chain(image.map(|path| ("image", path))).chain(self.input_videos());
        let files = files.chain(self.reference.iter().map(|path| ("reference", path.as_path())));
        let lengths = if self.frames.is_empty() { length.as_slice() } else { &self.frames };
        // A saved stream has whole blocks.
        let state = self.save_state.as_ref().map(|_| "--save-state=again.state".to_owned());
        (files.map(|(flag, path)| file_flag(flag, path)))
            .chain(prompts.iter().map(|prompt| format!("--prompt={prompt}")))
            .chain(lengths.iter().map(|frames| format!("--frames={frames}")))
            .chain(state)
            .collect()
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
    /// Decides the noise: a number, or random
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<Seed>,
    /// What guidance steers away from; the model's own negative prompt unless given
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    negative: Option<String>,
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
        request.set("--seed", "seed", self.seed.map(Seed::value).transpose()?)?;
        request.set_role("--negative", "negative_prompt", self.negative.as_deref())?;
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
#[derive(Default)]
struct Job {
    options: Json,
    /// For the metadata: the options that the user gave, and the other flags.
    given: Json,
    flags: Vec<String>,
    shots: Shots,
    extension: Option<Extension>,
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
    recorder: Recorder,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let files = [&arguments.prompts, &arguments.extend, &arguments.resume].into_iter().flatten();
    let files = files.chain(arguments.images()).cloned();
    let others = files.clone().chain(arguments.prompt.iter().map(PathBuf::from));
    let all = others.chain(arguments.input_videos().map(|(_, path)| path.into()));
    let readers = all.filter(|path| path == Path::new("-")).count();
    ensure!(readers <= 1, "standard input is given for {readers} inputs, and can serve one");
    let (shots, lengths) = (arguments.prompt.len(), arguments.frames.len());
    ensure!(
        lengths <= 1 || lengths == shots,
        "--frames has {lengths} numbers for {shots} -p; give one, or one for each"
    );
    ensure!(!arguments.frames.contains(&0), "--frames is 0, and the least is 1");
    let piped = arguments.prompt.iter().map(String::as_str).find(|prompt| *prompt == "-");
    arguments.flags.on_ranks_reading(piped, files, |rank| run_as(arguments, rank))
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
    for (flag, is_given) in [
        ("--endless", arguments.endless),
        ("a second -p", arguments.prompt.len() > 1),
        ("--extend", arguments.extend.is_some()),
    ] {
        ensure!(!is_given || task.name == "stream", "{flag} needs a model that streams");
    }
    let has_state = arguments.save_state.is_some() || arguments.resume.is_some();
    ensure!(
        !has_state || session.runtime.describe()?["options"]["ranks"] == 1,
        "--save-state and --resume work on one rank"
    );
    let encoder = (arguments.input_videos().next().is_some() || arguments.extend.is_some()).then_some("encoder");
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
    if arguments.resume.is_some() {
        session.refuse_other_settings().context("a resumed video has the options that it was saved with")?;
        session.announce_device(&arguments.flags)?;
    }
    let recorder = arguments.metadata.recorder(&session, &arguments.model, &description);
    let generator = Generator { arguments, model, decoder_model, task, fps: frame_rate(&description)?, recorder };
    if let Some(path) = &arguments.resume {
        return generator.resume(&session, path);
    }
    let decoder_options = session.decoder_options(&description);
    let playlist = generator.playlist(&session)?;
    generator.check(&session, &playlist, container)?;
    session.announce_device(&arguments.flags)?;
    ensure!(decoder_options["across_ranks"] != true, "`across_ranks` is for images; rank 0 decodes a video");
    playlist.samples().enumerate().try_for_each(|(number, (video, index))| {
        let job = generator.job(&playlist, video, index)?;
        if session.leads { generator.make(job, &decoder_options, number == 0) } else { generator.follow(job) }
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
        if let Some(extension) = &job.extension {
            options = options.with_tensor("initial_latents", extension.latents.clone())?;
        }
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

    /// Whether this command must stop the stream, since the task takes no length or its state must be able to go on.
    fn stops_the_stream(&self) -> bool {
        let Arguments { save_state, resume, .. } = self.arguments;
        self.streams() && (!self.task.has("pixel_frames") || save_state.is_some() || resume.is_some())
    }

    fn playlist(&self, session: &Session) -> Result<Playlist<'a>> {
        let (Arguments { prompt, prompts, endless, sampling, .. }, frames) =
            (self.arguments, self.arguments.total_frames());
        let mut request = sampling.request(self.task, prompt.first().map(String::as_str))?;
        request.set("--frames", "pixel_frames", frames.filter(|_| self.task.has("pixel_frames") || !self.streams()))?;
        request.add_settings(&session.settings);
        let has_prompt = !request.options["prompt"].is_null() || !request.options["prompts"].is_null();
        let has_length = frames.is_some() || !request.options["pixel_frames"].is_null();
        ensure!(!has_prompt || prompts.is_none(), "give either --prompts, or a prompt with --set");
        ensure!(
            !(has_prompt && has_length && *endless && prompt.len() < 2),
            "an endless video has a number of frames only to spread --prompts or several -p over"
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
        let Arguments { image, last_image, mask, reference, output, save_state, .. } = self.arguments;
        let count = playlist.samples().count();
        ensure!(
            count == 1 || container != Container::StandardOutput,
            "there are {count} videos, and standard output takes one"
        );
        ensure!(count == 1 || save_state.is_none(), "there are {count} videos, and --save-state takes one");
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
        let mut outputs = BTreeSet::new();
        for (video, index) in playlist.samples() {
            ensure!(
                self.task.has("prompts") || video["prompts"].as_array().is_none_or(|all| single_prompt(all).is_some()),
                "video {} has several prompts, and {} takes one",
                plain(&video["name"]),
                if self.streams() { "this stream" } else { "a whole clip" }
            );
            if let Some(path) = outputs.replace(playlist.output(output, video, index)) {
                bail!("two videos would be written to {}; give their images different names", path.display());
            }
        }
        self.check_outputs(
            session,
            playlist.videos.iter().filter_map(|video| video["image"].as_str()),
            &Vec::from_iter(outputs),
        )
    }

    /// Refuses an output that would replace an input or another output. A state may replace the one that it was resumed from.
    fn check_outputs<'b>(
        &self,
        session: &Session,
        images: impl IntoIterator<Item = &'b str>,
        outputs: &[PathBuf],
    ) -> Result<()> {
        let Arguments { prompts, extend, resume, save_state, .. } = self.arguments;
        let inputs =
            session.inputs(self.task.model).with(prompts).with(extend).with(self.arguments.images()).with(images);
        let inputs = inputs.with(self.arguments.input_videos().map(|(_, path)| path));
        if let Some(state) = save_state {
            inputs.refuse(state)?;
            ensure!(
                Container::of(state).is_err(),
                "--save-state is {}, which is named like a video; end it in .state",
                state.display()
            );
        }
        let inputs = inputs.with(resume);
        outputs.iter().try_for_each(|path| inputs.refuse(path))
    }

    fn job(&self, playlist: &Playlist, video: &Json, index: i64) -> Result<Job> {
        let (Arguments { prompt, endless, image, extend, output, .. }, task) = (self.arguments, self.task);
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
        let lengths =
            [given.unwrap_or_default(), json!(self.arguments.total_frames())].into_iter().chain(usual.cloned());
        let length = lengths.into_iter().find(|length| !length.is_null());
        let prompts: Vec<String> = prompt.iter().map(|text| input::prompt(text)).collect::<Result<_>>()?;
        let mut shots =
            Shots::new(&prompts, &self.arguments.shot_lengths(length.as_ref().and_then(Json::as_u64))?).without_first();
        let length = length.filter(|_| !endless);
        let extension =
            extend.as_ref().map(|path| Extension::read(path, &self.model, task, &mut options)).transpose()?;
        let (given, [earlier, context]) =
            (options.clone(), extension.as_ref().map_or([0; 2], |own| [own.frames, own.context_frames]));
        shots.delay(context);
        if let Some(length) = length.as_ref().filter(|_| task.has("pixel_frames") && !self.stops_the_stream()) {
            options["pixel_frames"] =
                length.as_u64().map_or(length.clone(), |length| length.saturating_add(context).into());
        }
        let length =
            length.or_else(|| (!follows_input).then(|| task.default("pixel_frames").clone())).unwrap_or_default();
        ensure!(
            *endless || !inputs.is_empty() || !length.is_null() || !self.streams() || self.stops_the_stream(),
            "this model has no usual length; give --frames, or --endless with `-o -`"
        );
        let (frames, image) =
            (length.as_u64().filter(|_| !endless), image.clone().or(video["image"].as_str().map(PathBuf::from)));
        let fps = inputs.first().and_then(|(_, file)| file.frame_rate()).or(extension.as_ref().and_then(|own| own.fps));
        if let Some(fps) = fps.filter(|fps| extension.is_some() && *fps != self.fps) {
            CONSOLE.say(&format!(
                "warning: the video has {fps} frames a second and the model {}, so motion may change speed",
                self.fps
            ));
        }
        Ok(Job {
            options,
            given,
            flags: self.arguments.flags_to_repeat(prompts.get(1..).unwrap_or_default(), image.as_deref(), frames),
            shots,
            extension,
            frames: frames.map(|frames| frames.saturating_add(earlier)),
            image,
            output: playlist.output(output, video, index),
            fps: fps.unwrap_or(self.fps),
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
            job.shots.steer(self.task, &mut samplers[0])?;
            if step_until(&mut samplers, |step| latents_of(step).is_some(), |_, _, _| Ok(()))?[0].done {
                break;
            }
        }
        Ok(samplers[0].wait()?)
    }
}
