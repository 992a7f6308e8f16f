//! The player's thread. For each block it encodes the input, waits for the right moment, denoises and decodes.
//!
//! It waits on the host for each stage before it queues the next. So it knows when frames are really ready, and its objects never
//! order themselves through the caller's stream, which would make the caller's rendering wait for a whole block.

use super::input::{self, Arrival, InputFrame};
use super::output::{Buffer, Frame};
use super::snapshots::{OptionsInForce, Snapshot, fork_caches};
use super::steering::Change;
use super::{Shared, State};
use crate::device::Queue;
use crate::device::cuda::Event;
use crate::ffi::Reporter;
use crate::lock;
use crate::objects::Encoder;
use rillet_abi as abi;
use rillet_base::{ErrorKind, Map, Result, Tensor, ensure};
use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard};

/// A snapshot is kept for this long after the last frame of its block is taken, while that frame travels to a screen.
const SNAPSHOT_SECONDS: f64 = 0.5;
/// The most input frames that wait for their output, in a family that gives fewer frames than it takes.
const MOST_ARRIVALS: usize = 4096;

/// A point in the work of one of the player's objects. Waiting for it sleeps, where waiting for a stream would spin.
struct Fence(Option<Event>);

impl Fence {
    fn new(queue: &Queue) -> Result<Self> {
        queue.device.gpu.as_ref().map(Event::new).transpose().map(Self)
    }

    fn record(&self, queue: &Queue) -> Result<()> {
        self.0.iter().zip(&queue.cuda).try_for_each(|(event, cuda)| event.record(cuda.stream.raw))
    }

    fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(Event::wait)
    }

    /// Waits for all the queue's work, and reports any fault in it.
    fn settle(&self, queue: &Queue) -> Result<()> {
        self.record(queue).and_then(|()| self.wait()).and_then(|()| queue.raised())
    }
}

pub struct Worker {
    shared: Arc<Shared>,
    reporter: Reporter,
    /// Allocates the frames' buffers.
    queue: Queue,
    fences: [Fence; 2],
    /// With the option `snapshots`.
    in_force: Option<OptionsInForce>,
    /// The input frames that have been encoded, and whose output has not been decoded.
    arrivals: VecDeque<Arrival>,
    next_frame: i64,
    /// The latest change that the stream has been given.
    change: i64,
    /// Whether the last block left the waiting changes to the next one.
    has_deferred: bool,
    /// The count of dropped input frames when the last block began.
    dropped_inputs: i64,
}

impl Worker {
    pub fn new(shared: Arc<Shared>, reporter: Reporter, in_force: Option<OptionsInForce>) -> Result<Self> {
        let queue = shared.model().queue()?;
        let next_frame = lock(&shared.state).stream.int("first_pixel_frame").unwrap_or(0);
        let fences = [Fence::new(&queue)?, Fence::new(&queue)?];
        let (arrivals, change, has_deferred, dropped_inputs) = Default::default();
        Ok(Self {
            shared,
            reporter,
            queue,
            fences,
            in_force,
            arrivals,
            next_frame,
            change,
            has_deferred,
            dropped_inputs,
        })
    }

    /// Plays until the video ends or the player is released.
    pub fn run(&mut self) -> Result<()> {
        let shared = self.shared.clone();
        let _bound = shared.model().runtime.device.bind()?;
        if self.next_frame > 0 && shared.task()?.outputs.contains_key("cached_latents") {
            // The stream goes on from a cache, so the decoder must have seen the frames before it.
            self.decode("cached_latents", false)?;
        }
        loop {
            let caches = self.prepare()?;
            self.wait_for_reader()?;
            shared.encoder.iter().try_for_each(|encoder| self.feed(encoder))?;
            let changes = self.wait_for_start()?;
            self.apply(changes)?;
            let step = self.denoise()?;
            self.publish_description(caches)?;
            if !step.ready.is_null() {
                self.decode("latents", true)?;
            }
            lock(&shared.state).pacer.end_block();
            shared.changed.notify_all();
            if step.done != 0 || self.next_frame >= shared.settings.length {
                return Ok(());
            }
        }
    }

    /// Sleeps for as long as `until` gives a time that has not come. It fails once the player is being released.
    fn sleep(&self, mut until: impl FnMut(&State) -> f64) -> Result<MutexGuard<'_, State>> {
        let state = self.shared.sleep(|state| if state.is_closing { f64::NEG_INFINITY } else { until(state) });
        ensure!(!state.is_closing, Cancelled, "the player was released");
        Ok(state)
    }

    fn sleep_unless(&self, mut is_ready: impl FnMut(&State) -> bool) -> Result<MutexGuard<'_, State>> {
        self.sleep(|state| if is_ready(state) { f64::NEG_INFINITY } else { f64::INFINITY })
    }

    fn settle_sampler(&self) -> Result<()> {
        self.shared.sampler.object.enter(|state| self.fences[0].settle(&state.context.queue))
    }

    /// Does the next block's work that no change can affect. It gives the caches for that block's snapshot.
    fn prepare(&mut self) -> Result<Option<Map>> {
        if self.shared.settings.is_paced && self.shared.task()?.updates.has("close_block") {
            self.with_room(|shared| shared.sampler.update(&Map::new().with("close_block", true)))?;
        }
        let forks = self.in_force.is_some() && self.next_frame > 0;
        let caches =
            if forks { self.with_room(|shared| shared.fork_if_wanted(fork_caches))? } else { Some(Map::new()) };
        self.settle_sampler().map(|()| caches.filter(|_| self.in_force.is_some()))
    }

    /// Runs work that may need the memory which the snapshots hold. The stream matters more than they do.
    fn with_room<T>(&mut self, work: impl Fn(&Shared) -> Result<T>) -> Result<T> {
        match work(&self.shared) {
            Err(error) if error.kind == ErrorKind::OutOfMemory && self.in_force.take().is_some() => {
                self.reporter.log(abi::LOG_WARNING, &format!("the player keeps no more snapshots: {error}"));
                let snapshots = lock(&self.shared.state).snapshots.take();
                drop(snapshots);
                work(&self.shared)
            }
            outcome => outcome,
        }
    }

    fn wait_for_reader(&self) -> Result<()> {
        if !lock(&self.shared.state).has_room() {
            self.sleep_unless(State::has_room)?.pacer.reader_resumed(self.shared.now());
        }
        Ok(())
    }

    /// Encodes input frames as they come, until the stream has those of its next block.
    fn feed(&mut self, encoder: &Encoder) -> Result<()> {
        let shared = self.shared.clone();
        while shared.sampler.object.describe()?.count("frames_needed").unwrap_or(0) > 0 {
            let updates = loop {
                let frame = self.sleep_unless(|state| !state.input.waiting.is_empty())?.input.waiting.pop_front();
                frame.map_or(Ok(()), |frame| self.encode(encoder, frame))?;
                if let Some(updates) = encoder.take(abi::DEVICE_ANY)? {
                    break updates;
                }
            };
            encoder.object.enter(|state| self.fences[0].settle(&state.context.queue))?;
            shared.sampler.update(&updates)?;
            // The encoder's next push overwrites what the sampler is copying.
            self.settle_sampler()?;
        }
        Ok(())
    }

    fn encode(&mut self, encoder: &Encoder, InputFrame { pixels, buffer, arrival }: InputFrame) -> Result<()> {
        if let Err(error) = pixels.check_finite() {
            self.reporter.log(abi::LOG_WARNING, &format!("an input frame was dropped: {error}"));
            lock(&self.shared.state).input.dropped += 1;
        } else {
            buffer.copied.iter().try_for_each(Event::wait)?;
            encoder.push(&pixels)?;
            if !pixels.rows.on_host() {
                encoder.object.enter(|state| self.fences[0].settle(&state.context.queue))?;
            }
            if self.arrivals.len() == MOST_ARRIVALS {
                self.arrivals.pop_front();
            }
            self.arrivals.push_back(arrival);
        }
        let mut state = lock(&self.shared.state);
        state.input.recycle(buffer);
        let undersized = state.input.take_undersized();
        drop(state);
        if let Some((_, bytes)) = undersized {
            let larger = input::Buffer::on_host(bytes)?;
            lock(&self.shared.state).input.recycle(larger);
        }
        Ok(())
    }

    /// Waits until the block should start, and gives the changes that it begins with. They are held back until then, so
    /// that a text encoder runs once for a burst of prompts, and always as a part of the cost that is measured.
    fn wait_for_start(&mut self) -> Result<Vec<Change>> {
        let shared = self.shared.clone();
        let (is_paced, has_input) = (shared.settings.is_paced, shared.encoder.is_some());
        let dropped_inputs = lock(&shared.state).input.dropped;
        // A camera that floods is never caught up with, so its frames play at the usual rate.
        let catches_up = is_paced && has_input && dropped_inputs == self.dropped_inputs;
        let start_time = |state: &State| match is_paced && !catches_up {
            true => state.pacer.start_time(&state.steering.names()),
            false => f64::NEG_INFINITY,
        };
        let mut state = self.sleep(start_time)?;
        let (now, names) = (shared.now(), state.steering.names());
        let may_defer = is_paced && !has_input && !self.has_deferred && !names.is_empty();
        let defers = may_defer && state.pacer.should_defer(now, &names);
        let (names, changes) = if defers { Default::default() } else { (names, state.steering.take()) };
        state.pacer.begin_block(now, names, catches_up);
        drop(state);
        (self.has_deferred, self.dropped_inputs) = (defers, dropped_inputs);
        Ok(changes)
    }

    /// A change that the stream refuses is reported, and the video goes on without it.
    fn apply(&mut self, changes: Vec<Change>) -> Result<()> {
        for Change { number, updates } in changes {
            match self.shared.sampler.update(&updates) {
                Ok(()) => self.in_force.iter_mut().try_for_each(|all| all.update(self.shared.model(), &updates))?,
                Err(error) if error.kind.spoils_state() => return Err(error),
                Err(error) => {
                    self.reporter.log(abi::LOG_WARNING, &format!("the stream refused a change: {error}"));
                    lock(&self.shared.state).steering.note_refusal(number, &error);
                }
            }
            self.change = number;
        }
        Ok(())
    }

    /// Takes the block's steps, and gives the last. The device has at most two queued, so that it never waits for the host,
    /// and a restart or a release never waits for a whole block.
    fn denoise(&mut self) -> Result<abi::Step> {
        let shared = self.shared.clone();
        let mut may_restart = shared.settings.is_paced && shared.task()?.updates.has("restart");
        loop {
            let step = self.with_room(|shared| shared.sampler.step())?;
            if !step.ready.is_null() || step.done != 0 {
                return Ok(step);
            }
            shared.sampler.object.enter(|state| self.fences[0].record(&state.context.queue))?;
            self.fences.swap(0, 1);
            self.fences[0].wait()?;
            let wants_restart = |state: &State| {
                !state.steering.is_empty() && state.pacer.can_restart(shared.now(), &state.steering.names())
            };
            if !may_restart || !wants_restart(&lock(&shared.state)) {
                continue;
            }
            self.settle_sampler()?;
            let mut state = lock(&shared.state);
            if wants_restart(&state) {
                // Without a deadline, a slider that keeps moving would restart the block for ever.
                may_restart = state.pacer.has_started();
                let (names, changes) = (state.steering.names(), state.steering.take());
                state.pacer.begin_block(shared.now(), names, false);
                state.restarts += 1;
                drop(state);
                self.apply(changes)?;
                shared.sampler.update(&Map::new().with("restart", true))?;
            }
        }
    }

    /// Makes the block's description and snapshot known, before any of its frames.
    fn publish_description(&self, caches: Option<Map>) -> Result<()> {
        let stream = Arc::new(self.shared.sampler.object.describe()?);
        let resume = |(in_force, caches): (&OptionsInForce, _)| in_force.resume(self.shared.model(), &stream, caches);
        let options = self.in_force.as_ref().zip(caches).map(resume).transpose()?;
        let mut state = lock(&self.shared.state);
        let taken = state.output.lent.as_ref().map_or(0, |frame| frame.index);
        let oldest_needed = taken - (SNAPSHOT_SECONDS * self.shared.settings.fps) as i64;
        let outdated: Vec<Snapshot> = state.snapshots.as_mut().map_or_else(Vec::new, |snapshots| {
            snapshots.extend(options.map(|options| Snapshot { frame: self.next_frame, options }));
            let count = snapshots.iter().skip(1).take_while(|next| next.frame <= oldest_needed).count();
            snapshots.drain(..count).collect()
        });
        let replaced = std::mem::replace(&mut state.stream, stream);
        // Releasing a cache waits for its stream, so the lock goes first.
        drop((state, outdated, replaced));
        Ok(())
    }

    /// Decodes an output a latent frame at a time, so that the first frames do not wait for the last.
    fn decode(&mut self, output: &str, is_shown: bool) -> Result<()> {
        let shared = self.shared.clone();
        // SAFETY: the sampler lends it until its next call, which comes after this function.
        let latents = unsafe { Tensor::from_abi(&shared.sampler.read(output, abi::DEVICE_ANY)?) }?;
        ensure!(latents.rank() > 0, Internal, "the stream's `{output}` has no axis of frames");
        self.settle_sampler()?;
        let mut pushed = 0;
        while pushed < latents.shape()[0] {
            pushed = match shared.decoder.push(&latents.slice(0, pushed..pushed + 1)) {
                // A decoder may take only whole blocks.
                Err(error) if error.kind == ErrorKind::InvalidArgument && pushed == 0 => {
                    shared.decoder.push(&latents).map(|()| latents.shape()[0])?
                }
                outcome => outcome.map(|()| pushed + 1)?,
            };
            shared.decoder.object.enter(|state| self.fences[0].settle(&state.context.queue))?;
            while let Some(size) = shared.decoder.next_frame_size()? {
                let buffer = self.take_frame(size)?;
                let mut state = lock(&shared.state);
                if !is_shown || self.next_frame >= shared.settings.length {
                    state.output.free.push_back(buffer);
                    continue;
                }
                let (index, ready, input) = (self.next_frame, shared.now(), self.arrivals.pop_front());
                let due = state.pacer.frame_ready(ready);
                state.output.waiting.push_back(Frame { buffer, size, index, due, ready, change: self.change, input });
                drop(state);
                shared.changed.notify_all();
                self.next_frame += 1;
            }
        }
        Ok(())
    }

    fn take_frame(&self, [height, width]: [usize; 2]) -> Result<Buffer> {
        let (settings, spare) = (&self.shared.settings, lock(&self.shared.state).output.free.pop_front());
        let bytes = height * width * settings.format.pixel_bytes();
        let buffer = Buffer::reuse(spare, &self.queue, bytes, settings.frames_on_device)?;
        let request = abi::Frames {
            format: settings.format as u32,
            device: buffer.memory.device().kind,
            buffer: buffer.memory.data().cast(),
            buffer_size: bytes,
            capacity: 1,
            ..Default::default()
        };
        // SAFETY: the buffer is ours, and is as the request says.
        unsafe { self.shared.decoder.take(request) }?;
        self.shared.decoder.recall().map(|()| buffer)
    }
}
