//! Continuous batching: requests join and leave the running batch between steps.
//!
//! Each turn gives every reply a token, and then does at most one slow thing: it admits requests, or denoises, or decodes.
//! So a token waits for one denoising step of one request at most.

use super::Limits;
use super::error::{ApiError, code_of};
use super::metrics::Metrics;
use super::parameters::MOST_STEPS;
use super::queue::{Block, Event, Goal, Ticket};
use crate::console::{CONSOLE, members};
use crate::lockstep::{Leader, SharedSampler, ends_the_ranks};
use crate::pipeline::latents_of;
use crate::summary;
use crate::task::VIDEO_TASKS;
use anyhow::{Result, anyhow, ensure};
use rillet_rs::{Decoder, Model, Options, Step, abi};
use serde_json::Value as Json;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

/// Once admissions have taken this long, the running replies get a token before the next.
const ADMISSION_TIME: Duration = Duration::from_millis(40);
/// A video pauses while this many of its blocks wait to be encoded.
const MOST_UNWRITTEN_BLOCKS: usize = 2;

/// What a running request does next.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Token,
    Denoise,
    Decode,
    /// It leaves the batch at the end of this turn.
    Ended,
}

struct Running {
    ticket: Ticket,
    shared: SharedSampler,
    decoder: Option<Decoder>,
    phase: Phase,
    /// Whether the sampler has taken its last step.
    is_sampled: bool,
    steps: usize,
    frames: u64,
    backlog: Arc<()>,
    /// When it last denoised or decoded, by which the requests take turns.
    served_at: Instant,
}

pub struct Engine {
    leader: Leader,
    description: Json,
    decoder_options: Json,
    limits: Limits,
    metrics: Arc<Metrics>,
    waiting: [VecDeque<Ticket>; 2],
    running: Vec<Running>,
    /// The lane whose first request did not fit in memory. No other may overtake it.
    short_of_memory: Option<usize>,
    /// Whether a request has left since then.
    has_freed_memory: bool,
}

impl Running {
    fn send(&self, event: Event) {
        // A client that has gone is noticed at the end of the turn.
        _ = self.ticket.events.send(Ok(event));
    }

    /// Ends the request if its work failed. Only a failure of the ranks is the whole server's.
    fn settle(&mut self, outcome: Result<()>) -> Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        self.phase = Phase::Ended;
        refuse(&self.ticket, error)
    }

    fn finish(&mut self) -> Result<()> {
        self.send(Event::Finished(self.shared.sampler.describe()?));
        self.phase = Phase::Ended;
        Ok(())
    }

    fn is_video(&self) -> bool {
        VIDEO_TASKS.contains(&self.ticket.arguments.task.as_str())
    }

    fn after_step(&mut self, step: Step, metrics: &Metrics) -> Result<()> {
        (self.is_sampled, self.steps) = (step.done, self.steps + 1);
        if self.ticket.goal == Goal::Reply {
            if self.steps == 1 {
                metrics.first_token.observe(self.ticket.arrived.elapsed());
            }
            metrics.tokens.fetch_add(1, Relaxed);
            let text = self.shared.sampler.read("text")?;
            self.send(Event::Token(String::from_utf8_lossy(text.bytes()).into_owned()));
            return if step.done { self.finish() } else { Ok(()) };
        }
        // The last token of a model that reasons first counts the denoising steps that follow it.
        self.phase = match step.ready {
            Some("text") if step.steps_left <= 1 && !step.done => Phase::Token,
            _ if step.done || (self.is_video() && latents_of(&step).is_some()) => Phase::Decode,
            _ => Phase::Denoise,
        };
        if step.ready != Some("text") {
            // Else the next token would queue behind every step that the device has yet to take.
            self.shared.sampler.wait()?;
            metrics.denoising_steps.fetch_add(1, Relaxed);
        }
        if self.is_video() && self.ticket.arguments.task != "stream" {
            self.send(Event::Progress(self.steps as f64 / (self.steps + step.steps_left + 1) as f64));
        }
        if self.is_video() && step.done && latents_of(&step).is_none() {
            return self.finish_frames();
        }
        Ok(())
    }

    fn finish_frames(&mut self) -> Result<()> {
        ensure!(self.frames > 0, "the request ended without a frame");
        self.finish()
    }

    fn decode(&mut self, model: &Model, usual_options: &Json) -> Result<()> {
        let Goal::Frames(wanted) = self.ticket.goal else { unreachable!("a reply has no latents") };
        let mut decoder = match self.decoder.take() {
            Some(decoder) => decoder,
            None => {
                let (mut options, description) = (usual_options.clone(), self.shared.sampler.describe()?);
                members(&description["decoder_options"]).for_each(|(name, value)| options[name] = value.clone());
                model.decoder(&Options::new(&options)?)?
            }
        };
        decoder.push(&self.shared.sampler.view("latents")?)?;
        while let Some(frames) = decoder.take(abi::FORMAT_RGB8)? {
            let count = (frames.count as u64).min(wanted.map_or(u64::MAX, |wanted| wanted - self.frames));
            let bytes = rillet_base::try_to_vec(&frames.bytes[..frames.bytes.len() / frames.count * count as usize])?;
            if count > 0 {
                self.send(Event::Frames(Block {
                    bytes,
                    size: [frames.width, frames.height],
                    _backlog: self.backlog.clone(),
                }));
            }
            self.frames += count;
        }
        wanted.inspect(|wanted| self.send(Event::Progress(self.frames as f64 / *wanted as f64)));
        (self.decoder, self.phase) = (Some(decoder), Phase::Denoise);
        if self.is_sampled || Some(self.frames) == wanted { self.finish_frames() } else { Ok(()) }
    }

    fn has_slow_work(&self) -> bool {
        matches!(self.phase, Phase::Denoise | Phase::Decode)
            && Arc::strong_count(&self.backlog) <= MOST_UNWRITTEN_BLOCKS
    }
}

/// Tells a request's client of its failure, unless that is the whole server's.
fn refuse(ticket: &Ticket, error: anyhow::Error) -> Result<()> {
    if ends_the_ranks(&error) {
        return Err(error);
    }
    _ = ticket.events.send(Err(ApiError::of_model(error)));
    Ok(())
}

enum Admission {
    Started(SharedSampler, Json),
    NoMemoryYet,
    Refused(ApiError),
}

impl Engine {
    pub fn new(
        leader: Leader,
        description: &Json,
        decoder_options: Json,
        limits: Limits,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            leader,
            description: description.clone(),
            decoder_options,
            limits,
            metrics,
            waiting: Default::default(),
            running: Vec::new(),
            short_of_memory: None,
            has_freed_memory: false,
        }
    }

    /// Serves until no more tickets can come, or the ranks fail.
    pub fn run(mut self, tickets: Receiver<Ticket>) -> Result<()> {
        let (mut tokens_only_until, mut has_just_denoised) = (Instant::now(), false);
        while self.receive(&tickets) {
            self.step(|request| request.phase == Phase::Token)?;
            self.remove_ended();
            let has_replies = self.running.iter().any(|request| request.phase == Phase::Token);
            let is_due = self.running.iter().any(Running::has_slow_work)
                && (!has_replies || Instant::now() >= tokens_only_until);
            // Admitting and denoising alternate, so that neither starves the other.
            let has_admitted = (has_just_denoised || !is_due) && self.admit()?;
            has_just_denoised = is_due && !has_admitted;
            if has_just_denoised {
                let start = Instant::now();
                self.denoise_or_decode(has_replies)?;
                // Tokens then get as much of the device's time as this took.
                tokens_only_until = Instant::now() + start.elapsed();
            } else if !has_replies && !has_admitted && !self.running.is_empty() {
                // Every request waits for its frames to be encoded.
                std::thread::sleep(Duration::from_millis(2));
            }
            self.remove_ended();
        }
        Ok(())
    }

    /// Takes the new tickets, and sleeps for one if there is no work. False once no more can come.
    fn receive(&mut self, tickets: &Receiver<Ticket>) -> bool {
        loop {
            let is_idle = self.running.is_empty() && self.waiting.iter().all(VecDeque::is_empty);
            match if is_idle { tickets.recv().map_err(TryRecvError::from) } else { tickets.try_recv() } {
                Ok(ticket) => self.waiting[ticket.goal.lane()].push_back(ticket),
                Err(reason) => return reason == TryRecvError::Empty,
            }
        }
    }

    /// Drops the requests that have ended, and those whose clients have gone.
    fn remove_ended(&mut self) {
        let is_wanted = |ticket: &Ticket| {
            let is_abandoned = ticket.events.is_closed();
            self.metrics.cancelled.fetch_add(is_abandoned.into(), Relaxed);
            !is_abandoned
        };
        let count = |running: &Vec<_>, waiting: &[VecDeque<_>; 2]| running.len() + waiting[0].len() + waiting[1].len();
        let before = count(&self.running, &self.waiting);
        self.waiting.iter_mut().for_each(|lane| lane.retain(is_wanted));
        self.running.retain(|request| request.phase != Phase::Ended && is_wanted(&request.ticket));
        self.has_freed_memory |= count(&self.running, &self.waiting) < before;
        for (lane, gauge) in self.metrics.running.iter().enumerate() {
            gauge.store(self.running_in(lane), Relaxed);
        }
    }

    fn running_in(&self, lane: usize) -> usize {
        self.running.iter().filter(|request| request.ticket.goal.lane() == lane).count()
    }

    /// Steps the chosen requests as one batch.
    fn step(&mut self, is_chosen: impl Fn(&Running) -> bool) -> Result<()> {
        let mut batch: Vec<_> = self.running.iter_mut().filter(|request| is_chosen(request)).collect();
        if batch.is_empty() {
            return Ok(());
        }
        let steps = self.leader.step(batch.iter_mut().map(|request| &mut request.shared).collect())?;
        batch.into_iter().zip(steps).try_for_each(|(request, step)| {
            let outcome = step.and_then(|step| request.after_step(step, &self.metrics));
            request.settle(outcome)
        })
    }

    /// Serves the request that has waited longest. With no reply to hold up, all that denoise step as one batch.
    fn denoise_or_decode(&mut self, has_replies: bool) -> Result<()> {
        let due = self.running.iter_mut().filter(|request| request.has_slow_work());
        let Some(next) = due.min_by_key(|request| request.served_at) else { return Ok(()) };
        next.served_at = Instant::now();
        if next.phase == Phase::Decode {
            let outcome = next.decode(&self.leader.model, &self.decoder_options);
            CONSOLE.clear();
            return next.settle(outcome);
        }
        let chosen = Arc::as_ptr(&next.backlog);
        let joins = |request: &Running| !has_replies && request.phase == Phase::Denoise && request.has_slow_work();
        self.step(|request| Arc::as_ptr(&request.backlog) == chosen || joins(request))
    }

    /// The lane whose first request may try to start now: of those with room, the one that has waited longest.
    fn next_lane(&mut self) -> Option<usize> {
        if let Some(lane) = self.short_of_memory.filter(|lane| !self.waiting[*lane].is_empty()) {
            return self.has_freed_memory.then_some(lane);
        }
        self.short_of_memory = None;
        let with_room = (0..2).filter(|lane| self.running_in(*lane) < self.limits.most_running()[*lane]);
        with_room.filter_map(|lane| Some((self.waiting[lane].front()?.arrived, lane))).min().map(|(_, lane)| lane)
    }

    /// Starts waiting requests, and tells whether it tried any.
    fn admit(&mut self) -> Result<bool> {
        let (start, mut has_tried) = (Instant::now(), false);
        while let Some(lane) = self.next_lane().filter(|_| !has_tried || start.elapsed() < ADMISSION_TIME) {
            let mut ticket = self.waiting[lane].pop_front().expect("the lane has a request");
            (has_tried, self.short_of_memory, self.has_freed_memory) = (true, None, false);
            match self.try_to_start(&ticket) {
                Ok(Admission::Started(shared, description)) => {
                    self.metrics.queue_time.observe(start.saturating_duration_since(ticket.arrived));
                    (ticket.arguments.images, ticket.charge) = (Arc::default(), None);
                    let phase = if ticket.goal == Goal::Reply { Phase::Token } else { Phase::Denoise };
                    let (decoder, is_sampled, steps, frames, backlog) = Default::default();
                    let request = Running {
                        ticket,
                        shared,
                        decoder,
                        phase,
                        is_sampled,
                        steps,
                        frames,
                        backlog,
                        served_at: start,
                    };
                    request.send(Event::Started(description));
                    self.running.push(request);
                }
                Ok(Admission::NoMemoryYet) => {
                    self.waiting[lane].push_front(ticket);
                    self.short_of_memory = Some(lane);
                }
                Ok(Admission::Refused(error)) => drop(ticket.events.send(Err(error))),
                Err(error) => refuse(&ticket, error)?,
            }
            CONSOLE.clear();
        }
        Ok(has_tried)
    }

    fn try_to_start(&mut self, ticket: &Ticket) -> Result<Admission> {
        let is_alone = self.running.is_empty();
        let too_large =
            |cause: String| Admission::Refused(anyhow!("the request is too large for this server: {cause}").into());
        let shared = match self.leader.create(&ticket.arguments) {
            Err(error) if matches!(code_of(&error), Some(abi::ERROR_OUT_OF_MEMORY | abi::ERROR_FULL)) => {
                return Ok(if is_alone { too_large(error.to_string()) } else { Admission::NoMemoryYet });
            }
            created => created?,
        };
        let description = shared.sampler.describe()?;
        if let Err(error) = self.check_limits(&description) {
            return Ok(Admission::Refused(error.into()));
        }
        // A plan may count on offloading, which a network that was loaded whole cannot do.
        let plan = &description["plan"];
        let starts_to_offload = plan["stream_layers"] == true && self.description["plan"]["stream_layers"] != true;
        Ok(match (plan["fits"] != false, is_alone) {
            (fits, false) if !fits || starts_to_offload => Admission::NoMemoryYet,
            // The plan is an estimate, so a request that is alone may try. But a clip would fail only once it is all denoised.
            (false, true) if ["generate", "video"].contains(&ticket.arguments.task.as_str()) => too_large(format!(
                "it needs about {} bytes, and {} are available",
                plan["peak_bytes"], plan["available_bytes"]
            )),
            _ => Admission::Started(shared, description),
        })
    }

    /// Checks the size and the steps that are in force, however the options gave them.
    fn check_limits(&self, description: &Json) -> Result<()> {
        let [width, height] = ["width", "height"].map(|side| description[side].as_u64().unwrap_or(1));
        let steps = summary::steps(&self.description, description).unwrap_or(0);
        ensure!(steps <= MOST_STEPS, "the request has {steps} denoising steps, and the most is {MOST_STEPS}");
        self.limits.check_size(width, height)
    }
}
