//! The player: a stream, a decoder and perhaps an encoder, on a thread of their own. `docs/live.md` is the guide.
//!
//! The caller's threads and the player's meet in [`State`], whose lock is held only for bookkeeping.

mod input;
mod output;
mod pacing;
mod snapshots;
mod steering;
mod worker;

use crate::device::{PixelFormat, Pixels, Queue};
use crate::ffi::{Report, Reporter};
use crate::lock;
use crate::objects::{Decoder, Encoder, Model, Sampler};
use crate::schema::{CORE, Task};
use input::{Arrival, InputFrame, InputQueue};
use output::OutputQueue;
use pacing::Pacer;
use rillet_abi as abi;
use rillet_base::{Error, ErrorKind, Map, Result, Value, bail, catch_panic, ensure, error};
use snapshots::{OptionsInForce, Snapshot};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use steering::Steering;
use worker::Worker;

/// As much as a call of the API gets.
const STACK_BYTES: usize = 8 << 20;
/// The stream's updates that only the player sends.
const OWN_UPDATES: [&str; 3] = ["restart", "close_block", "inputs"];
const FORMATS: [(&str, PixelFormat); 4] = [
    ("rgb8", PixelFormat::Rgb8),
    ("rgba8", PixelFormat::Rgba8),
    ("bgra8", PixelFormat::Bgra8),
    ("rgb32f", PixelFormat::Rgb32f),
];

struct Settings {
    fps: f64,
    is_paced: bool,
    format: PixelFormat,
    frames_on_device: bool,
    /// The video ends before the frame of this number.
    length: i64,
}

struct State {
    pacer: Pacer,
    steering: Steering,
    input: InputQueue,
    output: OutputQueue,
    /// Oldest first. None if the player keeps none.
    snapshots: Option<Vec<Snapshot>>,
    /// The sampler's description, as of its latest block.
    stream: Arc<Map>,
    restarts: usize,
    /// How the thread has ended.
    outcome: Option<Result<()>>,
    is_closing: bool,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    settings: Settings,
    epoch: Instant,
    sampler: Sampler,
    decoder: Decoder,
    encoder: Option<Encoder>,
}

pub struct Player {
    /// None only while it is released.
    shared: Option<Arc<Shared>>,
    thread: Option<JoinHandle<()>>,
    options: Map,
    /// On a GPU, copies input frames in the order of the caller's stream.
    caller_queue: Mutex<Option<Queue>>,
    /// The log messages of the player's thread, which wait for a thread of the caller's.
    reports: Mutex<Vec<Receiver<Report>>>,
    /// One for each object, with its warnings.
    reporters: Vec<Reporter>,
}

impl Shared {
    fn model(&self) -> &Arc<Model> {
        &self.sampler.object.model
    }

    fn task(&self) -> Result<&Task> {
        self.model().family.schema.task("sampler", "stream")
    }

    fn now(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64()
    }

    /// Sleeps for as long as `until` gives a time that has not come. It is asked again whenever the state changes.
    fn sleep(&self, mut until: impl FnMut(&State) -> f64) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        loop {
            let seconds = until(&state) - self.now();
            if seconds <= 0.0 {
                return state;
            }
            let timeout = Duration::from_secs_f64(seconds.min(3600.0));
            state = self.changed.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Gives what `fork` makes of the sampler, unless snapshots have been given up.
    fn fork_if_wanted(&self, fork: impl FnOnce(&Sampler) -> Result<Map>) -> Result<Option<Map>> {
        let is_wanted = lock(&self.state).snapshots.is_some();
        is_wanted.then(|| fork(&self.sampler)).transpose()
    }
}

impl State {
    fn failure(&self) -> Option<Error> {
        let error = self.outcome.clone()?.err()?.within("the player has stopped");
        // The caller would take such a code for a refusal of its own call, which it could make again.
        Some(if error.kind.is_refusal() { Error::new(ErrorKind::Internal, error.message) } else { error })
    }

    /// Whether another block may be made. At most two wait, so that nothing is made for a reader that has stalled.
    fn has_room(&self) -> bool {
        self.output.waiting.len() <= self.pacer.block_frames.max(1)
    }

    /// When the next frame can be taken, if one is ready. Playing starts once the first block is whole, since its first
    /// frames come slower than later ones will.
    fn next_time(&self, settings: &Settings) -> Option<f64> {
        let is_held = settings.is_paced && self.pacer.blocks == 0 && self.outcome.is_none();
        self.output.waiting.front().filter(|_| !is_held).map(|frame| frame.due)
    }
}

/// The encoder of a stream that has `inputs`. It gets the size, and the caller's options that it has too.
fn encoder_for(model: &Arc<Model>, request: &Map, stream: &Map) -> Result<Option<Encoder>> {
    let Some(inputs) = request.list("inputs").filter(|inputs| !inputs.is_empty()) else { return Ok(None) };
    let schema = &model.family.schema.task("encoder", "encoder")?.options;
    let mut options = request.clone().with("inputs", Value::List(inputs.to_vec()));
    ["width", "height"].into_iter().for_each(|side| options.set(side, stream.count(side)));
    options.0.retain(|name, _| schema.has(name));
    Encoder::create(model, &options).map(Some)
}

impl Player {
    pub fn create(model: &Arc<Model>, request: &Map, given: &Map) -> Result<Self> {
        let (runtime, mut options) = (&model.runtime, CORE.player.resolve(given, None)?);
        ensure!(runtime.world.is_none(), Unsupported, "a player runs on one rank");
        let task = model.family.schema.task("sampler", "stream")?;
        let request = &task.options.check_given(request)?;
        let fps = options.float("fps").or(model.describe().float("fps")).filter(|fps| *fps > 0.0);
        let fps = fps.ok_or_else(|| error!(InvalidArgument, "the model describes no `fps`, so give that option"))?;
        options.set("fps", fps);
        let frames_on_device = options.flag("frames_on_device");
        ensure!(!frames_on_device || runtime.device.gpu.is_some(), InvalidArgument, "`frames_on_device` needs a GPU");
        let format = FORMATS.iter().find(|(name, _)| options.text("format") == Some(name));
        let format = format.ok_or_else(|| error!(Internal, "the player has no such format"))?.1;

        let _bound = runtime.device.bind()?;
        let sampler = Sampler::create(model, Some("stream"), request)?;
        let stream = sampler.object.describe()?;
        let decoder = Decoder::create(model, &options.map("decoder").cloned().unwrap_or_default())?;
        let encoder = encoder_for(model, request, &stream)?;
        let mut in_force = options.flag("snapshots").then(|| OptionsInForce(request.clone()));
        if let Some(OptionsInForce(request)) = &mut in_force {
            ensure!(task.options.has("cache"), Unsupported, "`snapshots` needs a stream with the option `cache`");
            ensure!(encoder.is_none(), Unsupported, "a stream with `inputs` has no `snapshots`");
            sampler.object.enter(|state| {
                request.visit_leaves(&mut |value| {
                    if let Value::Tensor(tensor) = value {
                        **tensor = state.context.queue.to_host(tensor)?;
                    }
                    Ok(())
                })
            })?;
        }
        let input = match &encoder {
            Some(encoder) => {
                let block_frames = stream.count("frames_needed").unwrap_or(0);
                InputQueue::new(options.count("input_frames"), block_frames, 4 * encoder.size[0] * encoder.size[1])?
            }
            None => InputQueue::default(),
        };

        let mut detached = vec![sampler.object.detach_from_caller()?, decoder.object.detach_from_caller()?];
        detached.extend(encoder.as_ref().map(|encoder| encoder.object.detach_from_caller()).transpose()?);
        let (reporters, reports): (Vec<_>, _) = detached.into_iter().unzip();
        let length = stream.map("options").and_then(|options| options.int("pixel_frames")).unwrap_or(i64::MAX);
        let state = State {
            pacer: Pacer::new(fps, options.need("margin_seconds", Map::float)?),
            steering: Steering::default(),
            input,
            output: OutputQueue::default(),
            snapshots: in_force.as_ref().map(|_| Vec::new()),
            stream: Arc::new(stream),
            restarts: 0,
            outcome: None,
            is_closing: false,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            changed: Condvar::new(),
            settings: Settings { fps, is_paced: options.flag("paced"), format, frames_on_device, length },
            epoch: Instant::now(),
            sampler,
            decoder,
            encoder,
        });
        let caller_queue = Mutex::new(runtime.device.gpu.as_ref().map(|_| model.queue()).transpose()?);
        let (mut worker, own) = (Worker::new(shared.clone(), reporters[0].clone(), in_force)?, shared.clone());
        let thread =
            std::thread::Builder::new().name("rillet-player".into()).stack_size(STACK_BYTES).spawn(move || {
                let outcome = catch_panic(|| worker.run());
                lock(&own.state).outcome = Some(outcome);
                own.changed.notify_all();
            });
        let thread = thread.map_err(|error| error!(OutOfMemory, "cannot start a thread: {error}"))?;
        let (shared, thread, reports) = (Some(shared), Some(thread), Mutex::new(reports));
        Ok(Self { shared, thread, options, caller_queue, reports, reporters })
    }

    fn shared(&self) -> &Shared {
        self.shared.as_deref().expect("it is there until the player drops")
    }

    pub fn device(&self) -> abi::Device {
        self.shared().model().runtime.device.id()
    }

    /// Passes the thread's log messages to the callback, unless another call is doing so. Progress has no caller to hear it.
    fn deliver_reports(&self) {
        let Ok(reports) = self.reports.try_lock() else { return };
        for report in reports.iter().flat_map(Receiver::try_iter).filter(|report| matches!(report, Report::Log { .. }))
        {
            // Only progress can cancel.
            let _ = self.shared().model().runtime.reporter.deliver(report);
        }
    }

    pub fn take(&self) -> Result<abi::PlayerFrame> {
        self.deliver_reports();
        let (shared, settings) = (self.shared(), &self.shared().settings);
        let _bound = settings.frames_on_device.then(|| shared.model().runtime.device.bind()).transpose()?;
        let mut guard = lock(&shared.state);
        let (state, now) = (&mut *guard, shared.now());
        let count = match state.next_time(settings) {
            None => return Self::report(state, now, settings, false),
            Some(_) if !settings.is_paced => 1,
            Some(_) => {
                if !state.pacer.has_started() {
                    let times = state.pacer.start_clock(now, state.output.waiting.len());
                    state.output.waiting.iter_mut().zip(times).for_each(|(frame, time)| frame.due = time);
                }
                state.output.waiting.iter().take_while(|frame| frame.due <= now).count()
            }
        };
        let was_full = !state.has_room();
        if count > 0 {
            state.output.lend(count)?;
        }
        let (report, has_room) = (Self::report(state, now, settings, count > 0), state.has_room());
        drop(guard);
        // Waking the thread for nothing could cost the caller its processor.
        if was_full && has_room {
            shared.changed.notify_all();
        }
        report
    }

    fn report(state: &State, now: f64, settings: &Settings, is_new: bool) -> Result<abi::PlayerFrame> {
        let has_ended = state.outcome.is_some() && state.output.waiting.is_empty();
        if let Some(failure) = state.failure().filter(|_| has_ended && !is_new) {
            return Err(failure);
        }
        let counters = abi::PlayerFrame {
            is_new: is_new.into(),
            done: (has_ended && state.failure().is_none()).into(),
            index: -1,
            input_index: -1,
            now,
            next_time: state.next_time(settings).unwrap_or(-1.0),
            late_frames: state.pacer.late_frames as i64,
            dropped_frames: state.output.dropped,
            dropped_inputs: state.input.dropped,
            ..Default::default()
        };
        Ok(state.output.lent.as_ref().map_or(counters, |frame| abi::PlayerFrame {
            data: frame.buffer.memory.data().cast_const().cast(),
            row_pitch: frame.size[1] * settings.format.pixel_bytes(),
            width: frame.size[1] as i32,
            height: frame.size[0] as i32,
            index: frame.index,
            change: frame.change,
            input_index: frame.input.map_or(-1, |arrival| arrival.index),
            input_time: frame.input.map_or(0.0, |arrival| arrival.time),
            ready_time: frame.ready,
            time: frame.due,
            ..counters
        }))
    }

    pub fn wait(&self, seconds: f64) -> Result<()> {
        ensure!(seconds >= 0.0, InvalidArgument, "the timeout is {seconds} seconds");
        let (shared, limit) = (self.shared(), self.shared().now() + seconds);
        drop(shared.sleep(|state| match state.next_time(&shared.settings) {
            Some(time) => time.min(limit),
            None if state.outcome.is_some() => f64::NEG_INFINITY,
            None => limit,
        }));
        self.deliver_reports();
        Ok(())
    }

    pub fn steer(&self, given: &Map) -> Result<i64> {
        let shared = self.shared();
        let mut updates = shared.task()?.updates.check_given(given)?;
        if let Some(name) = OWN_UPDATES.iter().find(|name| updates.get(name).is_some()) {
            bail!(InvalidArgument, "the player sends the update `{name}` itself");
        }
        steering::own_tensors(&mut updates)?;
        let mut state = lock(&shared.state);
        state.failure().map_or(Ok(()), Err)?;
        let number = state.steering.add(updates)?;
        drop(state);
        shared.changed.notify_all();
        Ok(number)
    }

    pub fn input(&self, pixels: &Pixels) -> Result<()> {
        let (shared, count, time) = (self.shared(), pixels.count(), self.shared().now());
        ensure!(shared.encoder.is_some(), State, "this stream takes no frames; give it the option `inputs`");
        let is_paced = shared.settings.is_paced;
        let (skipped, first_index) = {
            let mut state = lock(&shared.state);
            state.failure().map_or(Ok(()), Err)?;
            let input = &mut state.input;
            let fits = is_paced || input.waiting.is_empty() || input.waiting.len() + count <= input.capacity;
            ensure!(fits, Full, "{} input frames are waiting; take some frames first", input.waiting.len());
            // These would be dropped before the call returned.
            let skipped = if is_paced { count.saturating_sub(input.capacity) } else { 0 };
            (input.given, input.dropped) = (input.given + count as i64, input.dropped + skipped as i64);
            (skipped, input.given - count as i64)
        };
        let on_device = !pixels.rows.on_host();
        let _bound = on_device.then(|| shared.model().runtime.device.bind()).transpose()?;
        let queue = on_device.then(|| lock(&self.caller_queue));
        for index in skipped..count {
            let frame = pixels.frames(index..index + 1);
            let spare = lock(&shared.state).input.spare_for(&frame);
            let (buffer, pixels) = input::Buffer::fill(spare, &frame, queue.as_ref().and_then(|queue| queue.as_ref()))?;
            let (input, arrival) =
                (&mut lock(&shared.state).input, Arrival { index: first_index + index as i64, time });
            input.waiting.push_back(InputFrame { pixels, buffer, arrival });
            if is_paced {
                input.drop_oldest();
            }
        }
        shared.changed.notify_all();
        Ok(())
    }

    /// The options for a stream that goes on from the start of the block with this frame.
    pub fn snapshot(&self, frame: i64) -> Result<Map> {
        let state = lock(&self.shared().state);
        let Some(snapshots) = &state.snapshots else {
            bail!(State, "the player keeps no snapshots: it lacks the option `snapshots`, or ran short of memory");
        };
        let is_taken = state.output.lent.as_ref().is_some_and(|lent| (0..=lent.index).contains(&frame));
        ensure!(is_taken, InvalidArgument, "frame {frame} has not been shown");
        let snapshot = snapshots.iter().rfind(|snapshot| snapshot.frame <= frame);
        snapshot.map(|snapshot| snapshot.options.clone()).ok_or_else(|| error!(State, "frame {frame} was too long ago"))
    }

    pub fn describe(&self) -> Map {
        let state = lock(&self.shared().state);
        let (State { pacer, input, output, .. }, stream) = (&*state, state.stream.clone());
        let description = Map::new()
            .with("blocks", pacer.blocks)
            .with("block_seconds", pacer.cost(&[]))
            .with("restarts", state.restarts)
            .with("changes", state.steering.count)
            .with("refusals", state.steering.refusals())
            .with("taken_frames", output.taken)
            .with("waiting_frames", output.waiting.len())
            .with("late_frames", pacer.late_frames as i64)
            .with("late_seconds", pacer.late_seconds)
            .with("dropped_frames", output.dropped)
            .with("given_inputs", input.given)
            .with("waiting_inputs", input.waiting.len())
            .with("dropped_inputs", input.dropped)
            .with("snapshots", state.snapshots.iter().flatten().map(|snapshot| snapshot.frame).collect::<Vec<_>>())
            .with("failure", state.failure().map(|error| error.message));
        drop(state);
        description
            .with("options", self.options.clone())
            .with("stream", Map::clone(&stream))
            .with("warnings", self.reporters.iter().flat_map(Reporter::warnings).collect::<Vec<_>>())
    }
}

impl Drop for Player {
    fn drop(&mut self) {
        let Some(shared) = self.shared.take() else { return };
        let model = shared.model().clone();
        let _bound = model.runtime.device.bind();
        lock(&shared.state).is_closing = true;
        shared.changed.notify_all();
        shared.sampler.object.cancel();
        shared.decoder.object.cancel();
        shared.encoder.iter().for_each(|encoder| encoder.object.cancel());
        let _ = self.thread.take().map(JoinHandle::join);
        if let Some(queue) = lock(&self.caller_queue).take().filter(|_| shared.settings.frames_on_device) {
            // The caller's stream may still be reading frames that are about to be freed.
            let _ = queue.follow_caller().and_then(|()| queue.wait());
        }
        // The objects go while the CUDA context is bound.
        drop(shared);
    }
}
