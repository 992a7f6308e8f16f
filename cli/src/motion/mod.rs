//! `rillet motion`

mod bvh;
mod drawing;

use crate::console::{CONSOLE, items, plain};
use crate::output::{Container, Destination, Format, Writer, ending};
use crate::setup::{Flags, Session, parse_finite, parse_size};
use crate::{input, summary};
use anyhow::{Context, Result, bail, ensure};
use glam::Vec3;

use rillet_rs::{Model, Options, Pictures, Rank, Sampler, Tensor};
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
    /// Frames in the file, at 30 a second; those of the path, or else 150, unless given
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
    /// Decides the noise
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<i64>,
    /// The guidance scale; 1 is none
    #[arg(long, allow_negative_numbers = true, value_parser = parse_finite)]
    guidance: Option<f64>,
    #[command(flatten)]
    flags: Flags,
}

impl Arguments {
    fn input_files(&self) -> impl Iterator<Item = PathBuf> {
        self.prompts.iter().chain(&self.path).chain(&self.offsets).cloned()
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
    roots: Tensor,
    start: Json,
    /// Each frame's place on the ground; none without a path.
    places: Vec<Vec3>,
}

fn route(arguments: &Arguments, model: &Model, mut options: Json) -> Result<Route> {
    let Some(file) = &arguments.path else {
        let ahead =
            arguments.speed.unwrap_or(0.0) / model.describe()?["motion_fps"].as_f64().unwrap_or(f64::NAN) as f32;
        return Ok(Route {
            roots: Tensor::floats(&[1, 3], vec![0.0, 0.0, ahead]),
            start: Json::Null,
            places: Vec::new(),
        });
    };
    options["file"] = input::file(file)?.to_string_lossy().into();
    let plan = model.run("plan_path", &Options::new(&options)?)?;
    let places = plan.tensor("places")?.values().as_chunks().0.iter().map(|[x, z]| Vec3::new(*x, 0.0, *z)).collect();
    // It stands where the path ends.
    let roots = Tensor::join(&[plan.tensor("roots")?, Tensor::floats(&[1, 3], vec![0.0; 3])]);
    Ok(Route { roots, start: plan.json()?["start"].take(), places })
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
struct Take {
    sampler: Sampler,
    prompts: Vec<Json>,
    steps: u64,
    frames: usize,
}

impl Take {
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

fn positions(sampler: &mut Sampler) -> Result<Vec<Vec3>> {
    Ok(sampler.read("joints")?.values().chunks_exact(3).map(Vec3::from_slice).collect())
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
    let Some(fps) = description["motion_fps"].as_u64().map(|fps| fps as usize) else {
        bail!("the {} family makes no motion; `rillet info` lists its tasks", plain(&description["family"]));
    };
    if let Some(problem) = description["parts"]["network"]["problem"].as_str() {
        bail!("{problem}");
    }
    let joints = skeleton(arguments, &description)?;
    let needs_joints = kind != "npy" || arguments.values != "frame";
    ensure!(
        !needs_joints || !joints.is_empty(),
        "this model's frames have no known skeleton; write them to a .npy file"
    );

    let (tasks, mut planning) = (&description["schema"]["tasks"], json!({"speed": arguments.speed}));
    if arguments.path.is_some() {
        session.settings.apply(&tasks["plan_path"]["options"], &mut planning);
    }
    let Route { roots, start, places } = route(arguments, &model, planning)?;
    let frames =
        arguments.frames.map_or(if places.is_empty() { USUAL_FRAMES } else { places.len() }, |frames| frames as usize);
    let mut prompts = vec![json!({"prompt": arguments.prompt.as_deref().map(input::prompt).transpose()?})];
    if let Some(file) = &arguments.prompts {
        let listed = model
            .run(
                "read_prompts",
                &Options::new(&json!({"file": input::file(file)?.to_string_lossy(), "frames": frames}))?,
            )?
            .json()?;
        prompts = items(&listed["prompts"]).cloned().collect();
        prompts.reverse();
    }
    let mut options = json!({"prompt": prompts.pop().unwrap_or_default()["prompt"], "seed": arguments.seed, "cfg_scale": arguments.guidance, "start": start});
    session.settings.apply(&tasks["motion"]["options"], &mut options);
    session.settings.apply_rest(&mut options);
    let mut options = Options::new(&options)?.with_tensor("roots", roots)?;
    if arguments.offsets.is_some() {
        let offsets = joints.iter().flat_map(|joint| joint.offset.to_array()).collect();
        options = options.with_tensor("offsets", Tensor::floats(&[joints.len(), 3], offsets))?;
    }
    session.announce_device(&arguments.flags)?;

    session.inputs(&description).with(arguments.input_files()).refuse(&arguments.output)?;
    let destination = Destination::create(&arguments.output)?;
    let (mut take, start) =
        (Take { sampler: model.sampler("motion", &options)?, prompts, steps: 0, frames }, Instant::now());
    summary::announce(&description, &take.sampler.describe()?);
    let [width, height] = arguments.size.unwrap_or(USUAL_SIZE);
    match kind.as_str() {
        "bvh" => write_bvh(&mut take, destination, &joints, fps),
        "npy" => write_npy(&mut take, destination, &arguments.values),
        _ => write_video(&mut take, destination, drawing::Scene::new(&joints, &places), Format { width, height, fps }),
    }?;
    CONSOLE.say(&format!(
        "{}: {frames} frames at {fps} a second, made in {:.1} s",
        arguments.output.display(),
        start.elapsed().as_secs_f64()
    ));
    Ok(())
}

fn write_bvh(take: &mut Take, destination: Destination, joints: &[Joint], fps: usize) -> Result<()> {
    let mut file = BufWriter::new(destination.file.try_clone()?);
    let mut frames = bvh::write_header(&mut file, joints, take.frames, fps)?;
    take.each_frame(|sampler| {
        Ok(frames.write(&mut file, positions(sampler)?[0], sampler.read("rotations")?.values())?)
    })?;
    destination.finish(|_| Ok(file.flush()?))
}

fn write_npy(take: &mut Take, destination: Destination, output: &str) -> Result<()> {
    let (mut file, mut frames) = (BufWriter::new(destination.file.try_clone()?), Some(take.frames));
    take.each_frame(|sampler| {
        let row = sampler.read(output)?;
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

fn write_video(take: &mut Take, destination: Destination, mut scene: drawing::Scene, format: Format) -> Result<()> {
    let (mut writer, Format { width, height, .. }) =
        (Writer::start(Container::Mp4, destination, format, None)?, format);
    let work = take.each_frame(|sampler| {
        let bytes = scene.draw(&positions(sampler)?, [width, height])?;
        writer.add_pictures(&Pictures { bytes: &bytes, width, height, first: 0, count: 1 })
    });
    writer.finish_after(work).map(drop)
}
