//! When a block starts, and when its frames are due. This is a pure function of the times that it is told, in seconds.
//!
//! A block's *cost* is how long before its first frame is due it must start, so that none of its frames is late.

use std::collections::{BTreeMap, VecDeque};

/// The costs that are remembered: of the latest blocks, and of the latest blocks that began with each update.
const RECENT_BLOCKS: usize = 8;
const RECENT_CHANGES: usize = 4;
/// Until this many costs are known, a block starts as soon as it can.
const LEAST_COSTS: usize = 2;
/// A block that begins with an update that has never been timed is assumed to cost this much more.
const UNTIMED_CHANGE: f64 = 1.5;
/// The margin for jitter: a share of the cost, and a time for waking the thread.
const MARGIN_SHARE: f64 = 0.08;
const MARGIN_SECONDS: f64 = 0.012;
/// Frames are due this share of a period before the ticks of a reader whose clock has their rate, so that it misses none.
const READER_JITTER: f64 = 0.25;
/// The most that a block is shortened to catch up with its input.
const CATCH_UP_SHARE: f64 = 0.125;

#[derive(Default)]
struct Costs(VecDeque<f64>);

impl Costs {
    fn add(&mut self, cost: f64, remembered: usize) {
        self.0.push_front(cost);
        self.0.truncate(remembered);
    }

    fn worst(&self) -> f64 {
        self.0.iter().copied().fold(0.0, f64::max)
    }
}

#[derive(Default)]
struct Block {
    start: f64,
    /// The names of the updates that it began with.
    changes: Vec<String>,
    cost: f64,
    frames: usize,
    /// The time from one of its frames to the next.
    spacing: f64,
}

#[derive(Default)]
pub struct Pacer {
    period: f64,
    extra_margin: f64,
    costs: Costs,
    change_costs: BTreeMap<String, Costs>,
    /// When the next frame to be made is due. It is none until the reader has started the clock.
    deadline: Option<f64>,
    /// Whether the next block cannot be on time because the reader stalled.
    is_excused: bool,
    block: Block,
    pub blocks: usize,
    /// The frames of the latest finished block.
    pub block_frames: usize,
    pub late_frames: u64,
    pub late_seconds: f64,
}

impl Pacer {
    pub fn new(fps: f64, extra_margin: f64) -> Self {
        Self { period: 1.0 / fps, extra_margin, ..Self::default() }
    }

    pub fn has_started(&self) -> bool {
        self.deadline.is_some()
    }

    /// Starts the clock at the first of the frames that are waiting, and gives their times.
    pub fn start_clock(&mut self, now: f64, waiting: usize) -> impl Iterator<Item = f64> + use<> {
        let period = self.period;
        let start = now - READER_JITTER * period;
        self.deadline = Some(start + waiting as f64 * period);
        (0..waiting).map(move |index| start + index as f64 * period)
    }

    /// The expected cost of a block that begins with these updates.
    pub fn cost(&self, changes: &[String]) -> f64 {
        // Blocks get slower while the KV cache fills, so a rise is expected to go on.
        let rise = self.costs.0.front().zip(self.costs.0.get(1)).map_or(0.0, |(last, before)| (last - before).max(0.0));
        let rise = if self.costs.0.len() < RECENT_BLOCKS { rise } else { 0.0 };
        let usual = self.costs.worst() + rise;
        let of_change = |name| self.change_costs.get(name).map_or(UNTIMED_CHANGE * usual, Costs::worst);
        changes.iter().map(of_change).fold(usual, f64::max)
    }

    /// The last moment at which a block can start, with this share of its margin to spare.
    fn last_start(&self, changes: &[String], share_of_margin: f64) -> Option<f64> {
        let cost = self.cost(changes);
        let margin = MARGIN_SHARE * cost + MARGIN_SECONDS + self.extra_margin;
        self.deadline.filter(|_| self.costs.0.len() >= LEAST_COSTS).map(|due| due - cost - share_of_margin * margin)
    }

    /// When the next block should start, if these updates are waiting for it.
    pub fn start_time(&self, changes: &[String]) -> f64 {
        self.last_start(changes, 1.0).unwrap_or(f64::NEG_INFINITY)
    }

    /// Whether these updates would make a block late that starts now, and that is on time without them.
    pub fn should_defer(&self, now: f64, changes: &[String]) -> bool {
        let is_on_time = |changes, share| self.last_start(changes, share).is_none_or(|last| now <= last);
        !is_on_time(changes, 0.5) && is_on_time(&[], 0.0)
    }

    /// Whether the block in progress is still on time if it starts again now, with these updates.
    pub fn can_restart(&self, now: f64, changes: &[String]) -> bool {
        !self.has_started() || self.last_start(changes, 0.5).is_some_and(|last| now <= last)
    }

    /// The player has had to wait for the reader until now.
    pub fn reader_resumed(&mut self, now: f64) {
        self.is_excused = self.deadline.is_some_and(|due| now + self.cost(&[]) > due);
    }

    /// Begins a block, or begins it again. With `catches_up` the time that it has to spare is taken out of its playing time,
    /// so that later frames follow their input sooner.
    pub fn begin_block(&mut self, now: f64, changes: Vec<String>, catches_up: bool) {
        let spare = if catches_up { (self.start_time(&[]) - now).max(0.0) } else { 0.0 };
        let spacing = self.period - f64::min(spare / self.block_frames.max(1) as f64, CATCH_UP_SHARE * self.period);
        self.block = Block { start: now, changes, spacing, ..Block::default() };
    }

    /// The time at which the block's next frame is due. A late frame is due at once, and delays all later ones.
    pub fn frame_ready(&mut self, now: f64) -> f64 {
        let block = &mut self.block;
        block.cost = block.cost.max(now - block.start - block.frames as f64 * block.spacing);
        block.frames += 1;
        let Some(due) = self.deadline else { return now };
        if now > due && !self.is_excused {
            (self.late_frames, self.late_seconds) = (self.late_frames + 1, self.late_seconds + now - due);
        }
        self.deadline = Some(due.max(now) + block.spacing);
        due.max(now)
    }

    pub fn end_block(&mut self) {
        let Block { changes, cost, frames, .. } = std::mem::take(&mut self.block);
        // The first block also compiles kernels and allocates, so it tells little of the others.
        if self.blocks > 0 && frames > 0 {
            self.costs.add(cost, RECENT_BLOCKS);
            changes.into_iter().for_each(|name| self.change_costs.entry(name).or_default().add(cost, RECENT_CHANGES));
        }
        (self.blocks, self.block_frames, self.is_excused) = (self.blocks + 1, frames, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A model's times, in a simulation of the player's thread.
    struct Simulation {
        pacer: Pacer,
        now: f64,
        denoising: f64,
        /// The decoding of each latent frame, which gives four frames.
        decoding: f64,
        latent_frames: usize,
    }

    impl Simulation {
        /// It has played some blocks.
        fn new(fps: f64, denoising: f64, decoding: f64, latent_frames: usize) -> Self {
            let mut simulation = Self { pacer: Pacer::new(fps, 0.0), now: 0.0, denoising, decoding, latent_frames };
            simulation.block(0.0, Vec::new(), 0.0, false);
            simulation.pacer.start_clock(simulation.now, 4 * latent_frames).for_each(drop);
            (0..10).for_each(|_| _ = simulation.plain_block());
            simulation
        }

        /// A large model: blocks of 32 frames, at 24 a second.
        fn large() -> Self {
            Self::new(24.0, 0.5, 0.06, 8)
        }

        /// Gives the times at which the frames are due.
        fn block(&mut self, start: f64, changes: Vec<String>, extra_cost: f64, catches_up: bool) -> Vec<f64> {
            self.now = self.now.max(start);
            self.pacer.begin_block(self.now, changes, catches_up);
            self.now += self.denoising + extra_cost;
            let mut times = Vec::new();
            for _ in 0..self.latent_frames {
                self.now += self.decoding;
                times.extend([(); 4].map(|()| self.pacer.frame_ready(self.now)));
            }
            self.pacer.end_block();
            times
        }

        fn plain_block(&mut self) -> Vec<f64> {
            self.block(self.pacer.start_time(&[]), Vec::new(), 0.0, false)
        }

        /// Plays until a prompt that is given at `time` shows, and gives that delay.
        fn delay_of_prompt(&mut self, time: f64, extra_cost: f64) -> f64 {
            while self.pacer.start_time(&[]).max(self.now) < time {
                self.plain_block();
            }
            let start = |simulation: &Self| simulation.pacer.start_time(&prompt()).max(time).max(simulation.now);
            if self.pacer.should_defer(start(self), &prompt()) {
                self.plain_block();
            }
            self.block(start(self), prompt(), extra_cost, false)[0] - time
        }
    }

    fn prompt() -> Vec<String> {
        vec!["prompt".into()]
    }

    #[test]
    fn a_block_starts_just_in_time_and_its_frames_keep_the_rate() {
        let mut simulation = Simulation::large();
        let start = simulation.pacer.start_time(&[]);
        let times = [simulation.plain_block(), simulation.plain_block()].concat();
        assert!((0.56..0.63).contains(&(times[0] - start)), "{}", times[0] - start);
        assert!(times.windows(2).all(|pair| (pair[1] - pair[0] - 1.0 / 24.0).abs() < 1e-9));
        assert_eq!(simulation.pacer.late_frames, 0);
    }

    #[test]
    fn a_change_at_any_time_shows_within_a_block_and_its_cost_and_makes_no_frame_late() {
        for extra_cost in [0.03, 0.25] {
            let mut simulation = Simulation::large();
            let delays: Vec<f64> =
                (0..200).map(|index| simulation.delay_of_prompt(20.0 + 4.321 * f64::from(index), extra_cost)).collect();
            let (least, most) = delays[1..].iter().fold((9.0, 0.0), |(a, b), delay| (delay.min(a), delay.max(b)));
            let (cost, block) = (0.56 + extra_cost, 32.0 / 24.0);
            let with_margin = 1.08 * cost + 0.012;
            assert!(cost <= least && least < with_margin + 0.05 && most <= with_margin + block, "{least} to {most}");
            assert_eq!(simulation.pacer.late_frames, 0);
        }
    }

    #[test]
    fn a_costly_update_is_remembered_after_many_cheap_blocks() {
        let mut simulation = Simulation::large();
        simulation.delay_of_prompt(20.0, 0.2);
        (0..20).for_each(|_| _ = simulation.block(0.0, vec!["strength".into()], 0.0, false));
        let pacer = &simulation.pacer;
        assert!((pacer.cost(&prompt()) - 0.76).abs() < 1e-9 && (pacer.cost(&["strength".into()]) - 0.56).abs() < 1e-9);
        assert!(pacer.should_defer(pacer.start_time(&[]), &prompt()));
        assert!(!pacer.should_defer(pacer.start_time(&prompt()), &prompt()));
    }

    #[test]
    fn a_block_restarts_only_while_it_can_still_be_on_time() {
        let mut simulation = Simulation::large();
        simulation.delay_of_prompt(20.0, 0.0);
        let start = simulation.pacer.start_time(&prompt());
        assert!(simulation.pacer.can_restart(start + 0.02, &prompt()));
        assert!(!simulation.pacer.can_restart(start + 0.1, &prompt()));
        assert!(Pacer::new(24.0, 0.0).can_restart(5.0, &prompt()));
    }

    #[test]
    fn rising_costs_and_a_slow_decoder_are_allowed_for() {
        let mut simulation = Simulation { pacer: Pacer::new(24.0, 0.0), now: 0.0, ..Simulation::large() };
        simulation.denoising = 0.1;
        simulation.block(0.0, Vec::new(), 3.0, false);
        simulation.pacer.start_clock(simulation.now, 32).for_each(drop);
        for _ in 0..6 {
            simulation.denoising += 0.1;
            simulation.plain_block();
        }
        assert_eq!(simulation.pacer.late_frames, 0);
        // The second latent frame comes 0.03 s later than its four frames could be shown, so the block starts that much sooner.
        let mut slow = Simulation::new(40.0, 0.01, 0.13, 2);
        assert!((slow.pacer.cost(&[]) - 0.17).abs() < 1e-9 && slow.plain_block().len() == 8);
    }

    #[test]
    fn a_late_frame_is_counted_and_delays_the_rest_unless_the_reader_stalled() {
        let mut simulation = Simulation::large();
        let late = simulation.block(simulation.pacer.start_time(&[]), Vec::new(), 1.0, false);
        assert!(late.windows(2).all(|pair| pair[1] - pair[0] > 0.0416) && simulation.pacer.late_frames == 1);
        assert!((simulation.pacer.late_seconds - 0.943).abs() < 0.001);
        simulation.pacer.reader_resumed(100.0);
        assert!((simulation.block(100.0, Vec::new(), 0.0, false)[0] - 100.56).abs() < 1e-9);
        assert_eq!(simulation.pacer.late_frames, 1);
        // A model that never keeps up gets every change at once.
        let slow = Simulation::new(24.0, 3.0, 0.1, 8);
        assert!(slow.pacer.late_frames >= 10 && !slow.pacer.should_defer(slow.now, &prompt()));
    }

    #[test]
    fn the_clock_catches_up_with_a_camera() {
        let mut simulation = Simulation::new(16.0, 0.04, 0.01, 1);
        // The camera's frames come 0.5 s before they are needed, as after a slow first block.
        let first = simulation.pacer.start_time(&[]) - 0.5;
        let mut delay = |index: i32| {
            let complete = first + 0.25 * f64::from(index);
            let start = complete.max(simulation.pacer.start_time(&[]) - 0.25);
            simulation.block(start, Vec::new(), 0.0, true)[0] - complete
        };
        let delays: Vec<f64> = (0..30).map(&mut delay).collect();
        assert!(delays[0] > 0.55 && (0.05..0.07).contains(&delays[29]), "{delays:?}");
        assert_eq!(simulation.pacer.late_frames, 0);
    }
}
