//! The work of rank 0 on one video: generating it, decoding it and writing it.

use super::state::{self, Resumed};
use super::{Arguments, Generator, Job, Shots};
use crate::console::{CONSOLE, gigabytes};
use crate::output::{Container, Destination, Writer};
use crate::pipeline::{Delivery, Event, Pipeline, latents_of};
use crate::setup::Session;
use crate::video_input::Feeder;
use crate::{input, interrupt, summary};
use anyhow::{Context, Result, anyhow, ensure};
use rillet_rs::{Decoder, Frames, Options, Sampler};
use serde_json::Value as Json;
use std::path::Path;
use std::time::Instant;

/// The files that a video is written to. They are opened before any work, so that a bad path costs nothing.
struct Files {
    writer: Writer,
    state: Option<Destination>,
}

impl Generator<'_> {
    fn destinations(&self, output: &Path) -> Result<(Destination, Option<Destination>)> {
        let state = self.arguments.save_state.as_deref().map(Destination::create).transpose()?;
        ensure!(state.as_ref().is_none_or(Destination::is_own_file), "--save-state needs an ordinary file");
        Ok((Destination::create(output)?, state))
    }

    /// A stream that is saved ends with a whole block, so that the next file starts where this one ends.
    fn writes_whole_blocks(&self) -> bool {
        self.streams() && self.arguments.save_state.is_some()
    }

    fn open(
        &self,
        job: &Job,
        (destination, state): (Destination, Option<Destination>),
        sampler: &Json,
    ) -> Result<Files> {
        let metadata = self.recorder.record("video", sampler, &job.given, job.flags.clone());
        let wanted = job.frames.filter(|_| !self.writes_whole_blocks());
        let mut writer = Writer::new(Container::of(&job.output)?, destination, job.fps, wanted, metadata);
        if let (Some(width), Some(height)) = (sampler["width"].as_u64(), sampler["height"].as_u64()) {
            writer.start([width as usize, height as usize])?;
        }
        Ok(Files { writer, state })
    }

    pub(super) fn make(&self, mut job: Job, decoder_options: &Json, is_first: bool) -> Result<()> {
        let (options, destinations) = (self.request(&mut job)?, self.destinations(&job.output)?);
        let (decoder_model, decoder_options) = (self.decoder_model.as_ref(), Options::new(decoder_options)?);
        // The sampler and the decoder load their weights side by side.
        let (sampler, decoder) = std::thread::scope(|scope| {
            let decoder = scope.spawn(|| decoder_model.unwrap_or(&self.model).decoder(&decoder_options));
            (self.model.sampler(self.task.name, &options), decoder.join().ok().context("loading the decoder stopped"))
        });
        let (sampler, decoder) = (sampler?, decoder??);
        let described = sampler.describe()?;
        // A stream that does not fit fails at its first block, but a clip only once it is all denoised.
        ensure!(
            described["plan"]["fits"] != false || self.streams() || decoder_model.is_some(),
            "making and decoding this clip needs about {:.2} GB, and {:.2} GB is available; lower --size or --frames, or use --decoder-device",
            gigabytes(&described["plan"]["peak_bytes"]),
            gigabytes(&described["plan"]["available_bytes"])
        );
        let feeder = Feeder::new(&self.model, &sampler, std::mem::take(&mut job.inputs))?;
        let mut files = self.open(&job, destinations, &described)?;
        if is_first {
            summary::announce(self.task.model, &described);
        }
        job.extension.iter().try_for_each(|extension| extension.copy_to(&mut files.writer))?;
        self.record(job, files, feeder, Some(sampler), decoder)
    }

    /// Goes on from the file of `--resume`, whose sampler decides the task.
    pub(super) fn resume(mut self, session: &Session, path: &Path) -> Result<()> {
        let Arguments { prompt, frames, endless, output, .. } = self.arguments;
        self.check_outputs(session, [], std::slice::from_ref(output))?;
        let destinations = self.destinations(output)?;
        let mut resumed = Resumed::load(path, &self.model, self.decoder_model.as_ref().unwrap_or(&self.model))?;
        let described = resumed.sampler.describe()?;
        self.task = crate::task::Task::need(self.task.model, described["task"].as_str().unwrap_or_default())?;
        ensure!(self.task.is_video(), "{} is not a video's state", path.display());
        let is_changed = !prompt.is_empty() || !frames.is_empty() || *endless;
        ensure!(
            self.streams() || !is_changed,
            "a whole clip goes on as it was begun, so it takes no -p, --frames or --endless"
        );

        let left = resumed.header.frames_left.filter(|left| *left > 0);
        let usual = self.task.model["pixel_frames"].as_u64().filter(|_| self.streams());
        let length = self.arguments.total_frames().or(left).or(usual);
        ensure!(length.is_some() || *endless || !self.streams(), "this model has no usual length; give --frames");
        let prompts: Vec<String> = prompt.iter().map(|text| input::prompt(text)).collect::<Result<_>>()?;
        let mut shots = std::mem::take(&mut resumed.header.shots);
        if !prompts.is_empty() {
            shots = Shots::new(&prompts, &self.arguments.shot_lengths(length)?);
            shots.delay(described["finished_frames"].as_u64().unwrap_or(0));
        }
        let flags = self.arguments.flags_to_repeat(&prompts, None, length.filter(|_| self.streams()));
        let job = Job {
            frames: length.filter(|_| !endless),
            output: output.clone(),
            fps: self.fps,
            shots,
            flags,
            ..Job::default()
        };
        let mut files = self.open(&job, destinations, &described)?;
        summary::announce(self.task.model, &described);
        if let Some(frames) = resumed.waiting_frames(files.writer.pixel_format())? {
            files.writer.add_frames(&frames)?;
        }
        let Resumed { header, sampler, decoder, .. } = resumed;
        let feeder = Feeder::new(&self.model, &sampler, Vec::new())?;
        self.record(job, files, feeder, Some(sampler).filter(|_| !header.is_sampled), decoder)
    }

    /// Writes the rest of the video, and then any state. There is no sampler if it had ended before it was saved.
    fn record(
        &self,
        mut job: Job,
        files: Files,
        mut feeder: Feeder,
        mut sampler: Option<Sampler>,
        decoder: Decoder,
    ) -> Result<()> {
        let (Files { mut writer, state }, start) = (files, Instant::now());
        // A sampler that ran a block ahead of the file could not be saved.
        let delivery = if state.is_some() { Delivery::Immediate } else { Delivery::WhenReady };
        let mut pipeline = Pipeline::new(decoder, writer.pixel_format(), delivery);
        pipeline.through_host = self.decoder_model.is_some();
        let ending = match &mut sampler {
            Some(sampler) => self.write_frames(&mut job, &mut feeder, &mut pipeline, sampler, &mut writer),
            None if writer.frames() > 0 => Ok(Ending::Finished),
            None => Err(anyhow!("the video had ended before it was saved")),
        };
        let ([width, height], left) =
            (writer.size().unwrap_or_default(), job.frames.map(|all| all.saturating_sub(writer.frames())));
        let can_go_on = matches!(ending, Ok(Ending::Stopped | Ending::Interrupted));
        let work =
            ending.and_then(|ending| if ending == Ending::Interrupted { Err(anyhow!("interrupted")) } else { Ok(()) });
        let written = writer.finish_after(work);
        if let Ok(frames) = written {
            let (output, fps, seconds) = (job.output.display(), job.fps, start.elapsed().as_secs_f64());
            if job.frames.is_some_and(|wanted| frames > wanted) {
                CONSOLE.say(&format!("a saved stream ends with a whole block, so the video has {frames} frames"));
            }
            CONSOLE.say(&format!(
                "{output}: {frames} frames of {width}x{height} at {fps} a second, made in {seconds:.1} s"
            ));
            if state.is_none() {
                job.shots.warn_of_unused();
            }
        }
        match (state, sampler.filter(|_| can_go_on), &self.arguments.save_state) {
            (Some(state), Some(sampler), Some(path)) => {
                state::save(state, &sampler, &pipeline.decoder, left, job.shots)?;
                CONSOLE.say(&format!("{}: the state; give it to --resume", path.display()));
            }
            (Some(_), ..) if written.is_ok() => CONSOLE.say("the video has ended, so there is no state to save"),
            _ => {}
        }
        written.map(drop)
    }

    fn write_frames(
        &self,
        job: &mut Job,
        feeder: &mut Feeder,
        pipeline: &mut Pipeline,
        sampler: &mut Sampler,
        writer: &mut Writer,
    ) -> Result<Ending> {
        // For its state to be saved, a stream stops at the end of its block, and a clip at the end of its step.
        let saves = self.arguments.save_state.is_some();
        interrupt::let_calls_finish(saves);
        let _stops = (!saves).then(|| interrupt::cancels(sampler));
        let is_interrupted = || saves && interrupt::exit_code().is_some();
        let (mut steps, mut skipped) = (0, job.extension.as_ref().map_or(0, |extension| extension.context_frames));
        while feeder.feed(sampler)? {
            job.shots.steer(self.task, sampler)?;
            let pauses = || !self.streams() && is_interrupted();
            let last = pipeline.next_block_unless(sampler, pauses, |event| match event {
                Event::Step(sampler, step) => {
                    steps += 1;
                    if self.streams() {
                        CONSOLE.show("frames", writer.frames(), job.frames);
                    } else {
                        // Else a GPU would have many steps queued when Ctrl-C comes.
                        saves.then(|| sampler.wait()).transpose()?;
                        CONSOLE.show("denoising", steps, Some(steps + step.steps_left as u64));
                    }
                    latents_of(&step).map_or(Ok(()), |name| writer.add_latents(|| Ok(sampler.read(name)?)))
                }
                Event::Frames(frames) => add_frames(writer, frames, &mut skipped, feeder.length()),
            })?;
            if last.done || (self.stops_the_stream() && job.frames.is_some_and(|wanted| writer.frames() >= wanted)) {
                ensure!(writer.frames() > 0, "the video ended without a frame");
                return Ok(if last.done { Ending::Finished } else { Ending::Stopped });
            }
            if is_interrupted() {
                return Ok(Ending::Interrupted);
            }
        }
        while let Some(frames) = pipeline.decoder.take(writer.pixel_format())? {
            add_frames(writer, frames, &mut skipped, feeder.length())?;
        }
        Ok(sampler.wait().map(|()| Ending::Finished)?)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// The sampler or its input has no more.
    Finished,
    /// The file has the frames that were asked for, and the stream could go on.
    Stopped,
    Interrupted,
}

/// Drops the first `skipped` frames, which it counts down, and those that only fill the last block of an input of this `length`.
fn add_frames(writer: &mut Writer, frames: Frames, skipped: &mut u64, length: Option<u64>) -> Result<()> {
    let (first, frame_bytes) = ((*skipped).min(frames.count as u64) as usize, frames.bytes.len() / frames.count);
    *skipped -= first as u64;
    let room = length.map_or(usize::MAX, |length| length.saturating_sub(writer.frames()) as usize);
    match (frames.count - first).min(room) {
        0 => Ok(()),
        count => writer.add_frames(&Frames {
            bytes: &frames.bytes[first * frame_bytes..][..count * frame_bytes],
            count,
            ..frames
        }),
    }
}
