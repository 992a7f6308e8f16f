//! `rillet motion`

mod bvh;
mod drawing;

use crate::console::{CONSOLE, items, plain};
use crate::metadata::{self, file_flag};
use crate::output::{Container, Destination, Writer, ending};
use crate::seed::Seed;
use crate::setup::{Flags, Session, parse_finite, parse_size};
use crate::task::Task;
use crate::{input, summary};
use anyhow::{Context, Result, bail, ensure};
use glam::Vec3;

use rillet_rs::{Frames, Model, Options, Rank, Sampler, Tensor};
use serde_json::{Value as Json, json};
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::Instant;

const USUAL_FRAMES: usize = 150;
const USUAL_SIZE: [usize; 2] = [768, 576];

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's folder, a checkpoint in it, or OWNER/NAME on the Hugging Face hub
    #[arg(short, long)]
    model: PathBuf,
    /// What the character does; - reads it from standard input
    #[arg(short, long, required_unless_present = "prompts", conflicts_with = "prompts", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A prompt on each line; they share the frames, unless each starts with a frame or a time, as in `45:`, `1.5s:` or `1:30`
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// Waypoints in CSV or JSON: x and z in metres, and perhaps time and heading; the character stays in place unless given
    #[arg(long, value_name = "FILE")]
    path: Option<PathBuf>,
    /// Metres a second: between waypoints that have no times or, without --path, straight ahead
    #[arg(long, allow_negative_numbers = true)]
    speed: Option<f32>,
    /// Frames in the file; those of the path, or else 150, unless given
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000_000))]
    frames: Option<u32>,
    /// A .bvh, .npy or .mp4 file
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// What a .npy file holds for each frame
    #[arg(long, default_value = "frame", value_parser = ["frame", "joints", "rotations"])]
    values: String,
    /// A JSON list of each joint's [x, y, z] from its parent, in place of the model's own skeleton
    #[arg(long, value_name = "FILE")]
    offsets: Option<PathBuf>,
    /// Of an .mp4 file, in pixels; 768x576 unless given
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<[usize; 2]>,
    /// Decides the noise: a number, or random
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<Seed>,
    /// The guidance scale; 1 is none
    #[arg(long, allow_negative_numbers = true, value_parser = parse_finite)]
    guidance: Option<f64>,
    #[command(flatten)]
    metadata: metadata::Switch,
    #[command(flatten)]
    flags: Flags,
}

impl Arguments {
    fn input_files(&self) -> impl Iterator<Item = PathBuf> {
        self.prompts.iter().chain(&self.path).chain(&self.offsets).cloned()
    }

    /// The flags that would make an animation again, beside its options.
    fn flags_to_repeat(&self, frames: usize) -> Vec<String> {
        let files = [("prompts", &self.prompts), ("path", &self.path), ("offsets", &self.offsets)];
        (files.into_iter().filter_map(|(flag, path)| Some(file_flag(flag, path.as_ref()?))))
            .chain(self.speed.map(|speed| format!("--speed={speed}")))
            .chain(self.size.map(|[width, height]| format!("--size={width}x{height}")))
            .chain([format!("--frames={frames}")])
            .collect()
    }
}

struct Joint {
    name: String,
    parent: Option<usize>,
    offset: Vec3,
    /// Where its bone ends, if it has no child.
    tip: Vec3,
}

/// Where the character is told to go.
struct Route {
    /// None if the character stays in place.
    roots: Option<Tensor>,
    start: Option<Json>,
    /// Each frame's place on the ground; none without a path.
    places: Vec<Vec3>,
}

fn route(arguments: &Arguments, session: &Session, model: &Model, task: Task, fps: usize) -> Result<Route> {
    let Some(file) = &arguments.path else {
        arguments.speed.map_or(Ok(()), |_| task.need_option("--speed", "roots"))?;
        let roots = arguments.speed.map(|speed| Tensor::floats(&[1, 3], vec![0.0, 0.0, speed / fps as f32]));
        return Ok(Route { roots, start: None, places: Vec::new() });
    };
    task.need_option("--path", "roots")?;
    let mut request = Task::need(task.model, "plan_path").context("--path cannot be used")?.request();
    request.set("--speed", "speed", arguments.speed)?;
    request.add_settings(&session.settings);
    request.set("--path", "file", Some(input::file(file)?.to_string_lossy()))?;
    let plan = model.run("plan_path", &Options::new(&request.options)?)?;
    let places = plan.tensor("places")?.values().as_chunks().0.iter().map(|[x, z]| Vec3::new(*x, 0.0, *z)).collect();
    // The character stands where the path ends.
    let roots = Tensor::try_join(&[plan.tensor("roots")?, Tensor::floats(&[1, 3], vec![0.0; 3])])?;
    Ok(Route { roots: Some(roots), start: Some(plan.json()?["start"].take()).filter(Json::is_object), places })
}

fn skeleton(arguments: &Arguments, description: &Json) -> Result<Vec<Joint>> {
    let joint = |joint: &Json| {
        let offset: Vec3 = serde_json::from_value::<[f32; 3]>(joint["offset"].clone())?.into();
        let tip = serde_json::from_value::<Option<[f32; 3]>>(joint["tip"].clone())?;
        Ok(Joint {
            name: plain(&joint["name"]),
            parent: joint["parent"].as_u64().map(|parent| parent as usize),
            offset,
            tip: tip.map_or(offset / 2.0, Vec3::from),
        })
    };
    let mut joints: Vec<Joint> = items(&description["skeleton"]).map(joint).collect::<Result<_>>()?;
    ensure!(
        joints.iter().enumerate().all(|(index, joint)| joint.parent.map_or(index == 0, |parent| parent < index)),
        "the model's `skeleton` must list its root first, and each other joint after its parent"
    );
    if let Some(path) = &arguments.offsets {
        let read = || Ok(serde_json::from_str::<Vec<[f32; 3]>>(&rillet_base::read_text(&input::file(path)?)?)?);
        let offsets = anyhow::Result::<_>::with_context(read(), || {
            format!("cannot read a list of [x, y, z] from {}", path.display())
        })?;
        ensure!(
            offsets.len() == joints.len(),
            "{} has {} offsets for {} joints",
            path.display(),
            offsets.len(),
            joints.len()
        );
        for (joint, offset) in joints.iter_mut().zip(offsets.into_iter().map(Vec3::from)).skip(1) {
            // A tip grows with the bone before it.
            let growth = Some(offset.length() / joint.offset.length()).filter(|growth| growth.is_normal());
            (joint.offset, joint.tip) = (offset, joint.tip * growth.unwrap_or(1.0));
        }
    }
    Ok(joints)
}

/// A stream, and the prompts still to come, the last one first.
struct Animation {
    sampler: Sampler,
    prompts: Vec<Json>,
    steps: u64,
    frames: usize,
}

impl Animation {
    fn each_frame(&mut self, mut write: impl FnMut(&mut Sampler) -> Result<()>) -> Result<()> {
        let (_stops, mut written) = (crate::interrupt::cancels(&self.sampler), 0);
        while written < self.frames {
            if let Some(next) = self.prompts.pop_if(|next| next["frame"] == self.steps) {
                self.sampler.update(&Options::new(&json!({"prompt": next["prompt"]}))?)?;
            }
            self.steps += 1;
            if self.sampler.step()?.ready.is_some() {
                write(&mut self.sampler)?;
                written += 1;
            }
            CONSOLE.show("animating", written as u64, Some(self.frames as u64));
        }
        Ok(())
    }
}

/// An output that has `width` values for each joint.
fn of_joints(sampler: &mut Sampler, output: &str, joints: usize, width: usize) -> Result<Tensor> {
    let tensor = sampler.read(output)?;
    ensure!(tensor.values().len() == joints * width, "`{output}` is {:?}, for {joints} joints", tensor.shape());
    Ok(tensor)
}

fn positions(sampler: &mut Sampler, joints: usize) -> Result<Vec<Vec3>> {
    Ok(of_joints(sampler, "joints", joints, 3)?.values().chunks_exact(3).map(Vec3::from_slice).collect())
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments
        .flags
        .on_ranks_reading(arguments.prompt.as_deref(), arguments.input_files(), |rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let kind = ending(&arguments.output);
    ensure!(
        ["bvh", "npy", "mp4"].contains(&kind.as_str()),
        "the output {} must end in .bvh, .npy or .mp4",
        arguments.output.display()
    );
    ensure!(kind == "npy" || arguments.values == "frame", "--values applies only to a .npy file");
    ensure!(kind == "mp4" || arguments.size.is_none(), "--size applies only to an .mp4 file");
    ensure!(arguments.speed.is_none_or(f32::is_finite), "--speed must be a finite number");
    let session = Session::start(&arguments.flags, rank)?;
    session.refuse_setting("roots", "give --path or --speed")?;
    let model = session.open(&arguments.model)?;
    let description = model.describe()?;
    let (Some(task), Some(fps @ 1..)) = (Task::find(&description, "motion"), description["motion_fps"].as_u64()) else {
        bail!("the {} family makes no motion; `rillet info` lists its tasks", plain(&description["family"]));
    };
    let fps = fps as usize;
    if let Some(problem) = description["parts"]["network"]["problem"].as_str() {
        bail!("{problem}");
    }
    let joints = skeleton(arguments, &description)?;
    let needs_joints = kind != "npy" || arguments.values != "frame";
    ensure!(
        !needs_joints || !joints.is_empty(),
        "this model's frames have no known skeleton; write them to a .npy file"
    );

    let Route { roots, start, places } = route(arguments, &session, &model, task, fps)?;
    let frames =
        arguments.frames.map_or(if places.is_empty() { USUAL_FRAMES } else { places.len() }, |frames| frames as usize);
    let mut prompts = vec![json!({"prompt": arguments.prompt.as_deref().map(input::prompt).transpose()?})];
    if let Some(file) = &arguments.prompts {
        Task::need(&description, "read_prompts").context("--prompts cannot be used")?;
        let listed = model
            .run(
                "read_prompts",
                &Options::new(&json!({"file": input::file(file)?.to_string_lossy(), "frames": frames}))?,
            )?
            .json()?;
        prompts = items(&listed["prompts"]).cloned().collect();
        prompts.reverse();
    }
    let mut request = task.request();
    request.set("--prompt", "prompt", prompts.pop().unwrap_or_default()["prompt"].as_str())?;
    request.set("--seed", "seed", arguments.seed.map(Seed::value).transpose()?)?;
    request.set_role("--guidance", "guidance", arguments.guidance)?;
    request.set("--path", "start", start)?;
    request.add_remaining_settings(&session.settings);
    let mut options = Options::new(&request.options)?;
    if let Some(roots) = roots {
        options = options.with_tensor("roots", roots)?;
    }
    if arguments.offsets.is_some() {
        task.need_option("--offsets", "offsets")?;
        let offsets = joints.iter().flat_map(|joint| joint.offset.to_array()).collect();
        options = options.with_tensor("offsets", Tensor::floats(&[joints.len(), 3], offsets))?;
    }
    session.announce_device(&arguments.flags)?;

    session.inputs(&description).with(arguments.input_files()).refuse(&arguments.output)?;
    let destination = Destination::create(&arguments.output)?;
    let (mut animation, start) =
        (Animation { sampler: model.sampler("motion", &options)?, prompts, steps: 0, frames }, Instant::now());
    let (described, mut given) = (animation.sampler.describe()?, request.options);
    summary::announce(&description, &described);
    if arguments.prompts.is_some() {
        given["prompt"] = Json::Null;
    }
    let recorder = arguments.metadata.recorder(&session, &arguments.model, &description);
    let metadata = recorder.record("motion", &described, &given, arguments.flags_to_repeat(frames));
    match kind.as_str() {
        "bvh" => write_bvh(&mut animation, destination, &joints, fps),
        "npy" => write_npy(&mut animation, destination, &arguments.values),
        _ => {
            let writer = Writer::new(Container::Mp4, destination, fps, None, metadata);
            write_video(&mut animation, writer, &joints, &places, arguments.size.unwrap_or(USUAL_SIZE))
        }
    }?;
    CONSOLE.say(&format!(
        "{}: {frames} frames at {fps} a second, made in {:.1} s",
        arguments.output.display(),
        start.elapsed().as_secs_f64()
    ));
    Ok(())
}

fn write_bvh(animation: &mut Animation, destination: Destination, joints: &[Joint], fps: usize) -> Result<()> {
    let mut file = BufWriter::new(destination.file.try_clone()?);
    let mut frames = bvh::write_header(&mut file, joints, animation.frames, fps)?;
    animation.each_frame(|sampler| {
        let (root, rotations) =
            (positions(sampler, joints.len())?[0], of_joints(sampler, "rotations", joints.len(), 9)?);
        Ok(frames.write(&mut file, root, rotations.values())?)
    })?;
    destination.finish(|_| Ok(file.flush()?))
}

fn write_npy(animation: &mut Animation, destination: Destination, output: &str) -> Result<()> {
    let (mut file, mut frames) = (BufWriter::new(destination.file.try_clone()?), Some(animation.frames));
    animation.each_frame(|sampler| {
        let row = sampler.read(output)?;
        ensure!(
            row.shape().len() > 1 && row.shape()[0] == 1 && !row.values().is_empty(),
            "`{output}` is not f32 [1, ...]"
        );
        if let Some(frames) = frames.take() {
            let sides: Vec<_> = row.shape()[1..].iter().map(usize::to_string).collect();
            let header =
                format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({frames}, {})}}", sides.join(", "));
            // Version 1.0, and 118 bytes of header, which put the values at byte 128.
            file.write_all(b"\x93NUMPY\x01\x00\x76\x00").and_then(|()| writeln!(file, "{header:117}"))?;
        }
        Ok(file.write_all(row.bytes())?)
    })?;
    destination.finish(|_| Ok(file.flush()?))
}

fn write_video(
    animation: &mut Animation,
    mut writer: Writer,
    joints: &[Joint],
    places: &[Vec3],
    [width, height]: [usize; 2],
) -> Result<()> {
    let mut scene = drawing::Scene::new(joints, places);
    writer.start([width, height])?;
    let work = animation.each_frame(|sampler| {
        let bytes = scene.draw(&positions(sampler, joints.len())?, [width, height])?;
        writer.add_frames(&Frames { bytes: &bytes, width, height, first: 0, count: 1 })
    });
    writer.finish_after(work).map(drop)
}
