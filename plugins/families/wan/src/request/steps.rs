//! The denoising steps of each block.

use super::Controls;
use rillet_nn::{Schedule, Solver};
use rillet_sdk::{Map, Result, Value, ensure};

const FIRST_LIST: &str = "denoising_step_list_first_chunk";

/// What decides the steps, and no update changes.
pub struct StepRules {
    pub solver: Solver,
    shift: f64,
    /// Causal Forcing's timesteps for a stream's first generated block; empty if that block is like the others.
    first_list: Vec<f64>,
    /// The first steps, which a whole clip from a `video` leaves out.
    skipped: usize,
}

/// The steps that one block runs.
pub struct BlockSteps {
    pub schedule: Schedule,
    /// The steps that video-to-video leaves out. Each step keeps its number, and so its noise.
    pub skipped: usize,
    /// The timestep of the first step, if video-to-video has moved that. It is not truncated.
    pub first_timestep: Option<f64>,
}

impl StepRules {
    /// A stream that `continues` a cache has had its first block.
    pub fn read(options: &Map, continues: bool) -> Result<Self> {
        let solver = match options.need("sample_solver", Map::text)? {
            "unipc" => Solver::UniPc,
            "dpm++" => Solver::DpmPlusPlus,
            "euler" => Solver::Euler,
            _ => Solver::Renoise,
        };
        let warped = solver != Solver::Renoise || options.flag("warp_denoising_step");
        let shift = if warped { options.need("timestep_shift", Map::float)? } else { 1.0 };
        let mut first_list: Vec<f64> =
            options.list(FIRST_LIST).unwrap_or_default().iter().filter_map(Value::as_float).collect();
        ensure!(
            solver == Solver::Renoise || first_list.is_empty() || !options.was_given(FIRST_LIST),
            InvalidArgument,
            "`{FIRST_LIST}` needs the `sample_solver` renoise"
        );
        if continues || solver != Solver::Renoise {
            first_list.clear();
        }
        Ok(Self { solver, shift, first_list, skipped: 0 })
    }

    /// Keeps only the last steps, as diffusers' video-to-video does. `strength` is their share of all.
    pub fn keep_last_steps(&mut self, controls: &Controls) -> Result<()> {
        let (steps, strength) = (self.schedule(controls, true).steps(), controls.strength);
        let kept = (steps as f64 * strength) as usize;
        ensure!(kept > 0, InvalidArgument, "a `strength` of {strength} leaves none of the {steps} steps; raise either");
        self.skipped = steps - kept;
        Ok(())
    }

    /// The schedule of the first generated block, or of a later one.
    pub fn schedule(&self, controls: &Controls, is_first: bool) -> Schedule {
        let list =
            if is_first && !self.first_list.is_empty() { &self.first_list } else { &controls.denoising_step_list };
        if list.is_empty() {
            return Schedule::linear(self.solver, controls.sampling_steps, self.shift);
        }
        Schedule::shifted(self.solver, list.iter().map(|step| step / 1000.0), self.shift)
    }

    /// The fewest and the most steps that a block's schedule has.
    pub fn step_counts(&self, controls: &Controls) -> Result<[usize; 2]> {
        ensure!(
            self.solver == Solver::Renoise || controls.denoising_step_list.is_empty(),
            InvalidArgument,
            "`denoising_step_list` needs the `sample_solver` renoise"
        );
        let [first, later] = [true, false].map(|is_first| self.schedule(controls, is_first).steps());
        Ok([first.min(later), first.max(later)])
    }

    /// `strength` is the noise level that the block starts from, in video-to-video.
    pub fn of_block(&self, controls: &Controls, is_first: bool, strength: Option<f64>) -> BlockSteps {
        let whole = self.schedule(controls, is_first);
        let Some(strength) = strength.filter(|strength| *strength < whole.sigmas()[0]) else {
            let schedule = Schedule::new(self.solver, whole.sigmas()[self.skipped..].to_vec());
            return BlockSteps { schedule, skipped: self.skipped, first_timestep: None };
        };
        let schedule = whole.starting_at(strength);
        BlockSteps { skipped: whole.steps() - schedule.steps(), schedule, first_timestep: Some(1000.0 * strength) }
    }
}
