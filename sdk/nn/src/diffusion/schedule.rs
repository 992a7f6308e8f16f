//! The noise level of each denoising step.

use super::Solver;

/// The timestep shift of Stable Diffusion 3 (arXiv:2403.03206). A `shift` above 1 moves a noise level towards 1, so that
/// more steps are spent at high noise.
pub fn shift_sigma(shift: f64, sigma: f64) -> f64 {
    shift * sigma / (1.0 + (shift - 1.0) * sigma)
}

/// The noise levels that a sample passes through, and the solver that moves it from each to the next.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub(super) solver: Solver,
    pub(super) sigmas: Vec<f64>,
}

impl Schedule {
    /// A schedule with exactly these noise levels: the one before each step, and then the one after the last, usually 0.
    ///
    /// # Panics
    /// If `sigmas` is empty.
    pub fn new(solver: Solver, sigmas: Vec<f64>) -> Self {
        assert!(!sigmas.is_empty(), "a schedule has one noise level more than it has steps");
        Self { solver, sigmas }
    }

    /// The usual schedule: `steps` levels evenly spaced from 1 towards 0, each then moved by [`shift_sigma`].
    /// UniPC starts at 0.999, since its corrector needs a finite log-SNR.
    pub fn linear(solver: Solver, steps: usize, shift: f64) -> Self {
        let first = if solver == Solver::UniPc { f64::from(0.999f32) } else { 1.0 };
        Self::shifted(solver, (0..steps).map(|i| first + i as f64 * (-first / steps as f64)), shift)
    }

    /// A step at each of these falling levels, each moved by [`shift_sigma`]. The last step ends at 0.
    pub fn shifted(solver: Solver, levels: impl Iterator<Item = f64>, shift: f64) -> Self {
        Self::new(solver, levels.map(|level| shift_sigma(shift, level)).chain([0.0]).collect())
    }

    /// Rounds every level to f32, to match a publisher who keeps the levels in an f32 tensor.
    #[must_use]
    pub fn rounded_to_f32(self) -> Self {
        Self { sigmas: self.sigmas.iter().map(|sigma| f64::from(*sigma as f32)).collect(), ..self }
    }

    /// The schedule of a sample that starts at the noise level `sigma`, as in video-to-video. The step whose level is nearest
    /// starts at `sigma` instead, and the steps before it are left out. The later steps so keep the levels that a distilled model
    /// was trained on. A `sigma` at or above the first level changes nothing.
    #[must_use]
    pub fn starting_at(&self, sigma: f64) -> Self {
        let distance = |step: &usize| (self.sigmas[*step] - sigma).abs();
        let nearest = (0..self.steps()).min_by(|a, b| distance(a).total_cmp(&distance(b)));
        match nearest.filter(|_| sigma < self.sigmas[0]) {
            Some(step) => Self::new(self.solver, [&[sigma], &self.sigmas[step + 1..]].concat()),
            None => self.clone(),
        }
    }

    /// The solver that takes the steps.
    pub fn solver(&self) -> Solver {
        self.solver
    }

    /// The number of denoising steps.
    pub fn steps(&self) -> usize {
        self.sigmas.len() - 1
    }

    /// The noise level before each step, and then the final one.
    pub fn sigmas(&self) -> &[f64] {
        &self.sigmas
    }

    /// The timestep that the model is given at a step: `1000 σ`. With UniPC and DPM-Solver++ it is truncated to a whole
    /// number, as in their reference schedulers. `step` may be [`Self::steps`], for the final level.
    pub fn timestep(&self, step: usize) -> f64 {
        let exact = 1000.0 * self.sigmas[step];
        if matches!(self.solver, Solver::UniPc | Solver::DpmPlusPlus) { exact.trunc() } else { exact }
    }

    /// The [`Self::timestep`] of every step.
    pub fn timesteps(&self) -> Vec<f64> {
        (0..self.steps()).map(|step| self.timestep(step)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lower_start_replaces_the_nearest_step() {
        let schedule = Schedule::linear(Solver::Renoise, 4, 1.0);
        let from = |sigma| schedule.starting_at(sigma).sigmas;
        assert_eq!([from(1.0), from(0.875)], [[1.0, 0.75, 0.5, 0.25, 0.0], [0.875, 0.75, 0.5, 0.25, 0.0]]);
        assert_eq!((from(0.55), from(0.0)), (vec![0.55, 0.25, 0.0], vec![0.0, 0.0]));
    }

    #[test]
    fn schedules_match_the_publishers() {
        let unipc = Schedule::linear(Solver::UniPc, 4, 5.0);
        assert_eq!(unipc.timesteps(), [999.0, 937.0, 833.0, 624.0]);
        let published = [0.999800, 0.937265, 0.833055, 0.624687, 0.0];
        assert!(unipc.sigmas.iter().zip(published).all(|(a, b)| (a - b).abs() < 1e-6));
        assert_eq!(Schedule::linear(Solver::Renoise, 4, 5.0).timesteps()[..2], [1000.0, 937.5]);
    }
}
