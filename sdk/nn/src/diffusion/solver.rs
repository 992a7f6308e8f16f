//! The solvers: how one step turns a latent and the model's velocity into the next latent.

use super::Schedule;
use crate::combine;
use rillet_sdk::{Context, Result, Tensor, error};

/// The rule of a denoising step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Solver {
    /// `x ← x + (σ' − σ) · v`, where σ' is the next noise level.
    Euler,
    /// The Euler–Maruyama step of Flow-GRPO (arXiv:2505.05470), which adds fresh noise in every step.
    StochasticEuler {
        /// Scales the added noise: the paper's `a`.
        noise_level: f64,
    },
    /// The second-order predictor and corrector of UniPC (arXiv:2302.04867), in its `bh2` form.
    UniPc,
    /// DPM-Solver++ (arXiv:2211.01095), in its second-order multistep form.
    DpmPlusPlus,
    /// Each step predicts the clean sample and adds fresh noise to it, as few-step distilled models are sampled.
    Renoise,
}

/// The weights of a first-order step: `x ← latent · x + velocity · v + noise_std · noise`.
#[derive(Clone, Copy, Debug)]
pub struct EulerWeights {
    /// The weight of the latent.
    pub latent: f64,
    /// The weight of the velocity.
    pub velocity: f64,
    /// The standard deviation of the added noise; `None` for a deterministic step.
    pub noise_std: Option<f64>,
}

/// The latents that a solver's history holds: three clean-sample predictions in a ring, and then the corrected sample.
pub(super) const HISTORY_SLOTS: usize = 4;

/// The tensors of one solver step, all dense f32. `out` may be `latent` or `noise`.
pub(super) struct StepTensors<'a> {
    pub latent: &'a Tensor,
    pub velocity: &'a Tensor,
    pub noise: Option<&'a Tensor>,
    /// `[HISTORY_SLOTS, elements]`, for every solver but the two Euler ones.
    pub history: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

impl Solver {
    pub(super) fn has_history(self) -> bool {
        !matches!(self, Self::Euler | Self::StochasticEuler { .. })
    }
}

impl Schedule {
    /// Whether the solver adds fresh noise in this step.
    pub fn adds_noise(&self, step: usize) -> bool {
        match self.solver {
            Solver::StochasticEuler { .. } => true,
            Solver::Renoise => step + 1 < self.steps(),
            _ => false,
        }
    }

    /// The weights of the Euler step at `step`, which is the stochastic one with [`Solver::StochasticEuler`].
    /// The weights give the mean and the standard deviation that a step's log-probability needs.
    pub fn euler_weights(&self, step: usize) -> EulerWeights {
        let (t, dt) = (self.sigmas[step], self.sigmas[step] - self.sigmas[step + 1]);
        let Solver::StochasticEuler { noise_level } = self.solver else {
            return EulerWeights { latent: 1.0, velocity: -dt, noise_std: None };
        };
        // Flow-GRPO subtracts the levels in f32. Its first step has t = 1, so there it divides by 1 − the next level.
        let dt = f64::from(dt as f32);
        let diffusion = noise_level * (t / (1.0 - if step == 0 { self.sigmas[1] } else { t })).sqrt();
        let drift = diffusion * diffusion / (2.0 * t);
        EulerWeights {
            latent: 1.0 - dt * drift,
            velocity: -dt * (1.0 + drift * (1.0 - t)),
            noise_std: Some(diffusion * dt.sqrt()),
        }
    }

    /// Takes step `i`.
    pub(super) fn solve(&self, context: &Context, i: usize, tensors: StepTensors) -> Result<()> {
        let (StepTensors { latent: x, velocity, noise, history, out }, sigmas) = (tensors, &self.sigmas);
        let fresh_noise = || noise.ok_or_else(|| error!(InvalidArgument, "step {i} of {:?} needs noise", self.solver));
        let Some(history) = history.filter(|_| i + 1 < self.steps()) else {
            // The last step of every solver is of first order.
            let weights = self.euler_weights(i);
            let mut terms = vec![(weights.latent, x), (weights.velocity, velocity)];
            if let Some(std) = weights.noise_std {
                terms.push((std, fresh_noise()?));
            }
            return combine(context, &terms, out);
        };
        let slot = |index: usize| history.at(0, index).slice(0, 0..x.elements());
        // The clean-sample predictions of steps i, i − 1 and i − 2.
        let [m0, m1, m2] = [i, i + 2, i + 1].map(|step| slot(step % 3));
        combine(context, &[(1.0, x), (-sigmas[i], velocity)], &m0)?;
        if self.solver == Solver::Renoise {
            return combine(context, &[(1.0 - sigmas[i + 1], &m0), (sigmas[i + 1], fresh_noise()?)], out);
        }
        let corrected = slot(3);
        if self.solver == Solver::UniPc && i > 0 {
            let [a, b, c, d] = self.corrector(i);
            combine(context, &[(a, &corrected), (b, &m0), (c, &m1), (d, &m2)], &corrected)?;
        } else {
            combine(context, &[(1.0, x)], &corrected)?;
        }
        let [a, b, c] = self.predictor(i);
        combine(context, &[(a, &corrected), (b, &m0), (c, &m1)], out)
    }

    /// The half log-SNR `λ = ln(α / σ)`, where `α = 1 − σ`. Rounding can put a σ of 1 just above 1.
    fn lambda(&self, i: usize) -> f64 {
        ((1.0 - self.sigmas[i]).max(0.0) / self.sigmas[i]).ln()
    }

    /// UniPC's corrector at step `i ≥ 1`: the weights of the previous corrected sample, and of the clean-sample
    /// predictions `m` of steps `i`, `i − 1` and `i − 2`.
    fn corrector(&self, i: usize) -> [f64; 4] {
        let h = self.lambda(i) - self.lambda(i - 1);
        let phi = (-h).exp_m1();
        // c = older · (m[i−2] − m[i−1]) + newer · (m[i] − m[i−1])
        let (older, newer) = if i == 1 {
            (0.0, 0.5)
        } else {
            let r = (self.lambda(i - 2) - self.lambda(i - 1)) / h;
            let g1 = -phi / h - 1.0;
            let g2 = -g1 / h - 0.5;
            let (b1, b2) = (g1 / phi, 2.0 * g2 / phi);
            let rho = (b1 - b2) / (1.0 - r);
            (rho / r, b1 - rho)
        };
        let prediction_weight = -(1.0 - self.sigmas[i]) * phi;
        [
            self.sigmas[i] / self.sigmas[i - 1],
            prediction_weight * newer,
            prediction_weight * (1.0 - older - newer),
            prediction_weight * older,
        ]
    }

    /// The second-order predictor, which UniPC and DPM-Solver++ share: the weights of the corrected sample, and of the
    /// clean-sample predictions `m` of steps `i` and `i − 1`.
    fn predictor(&self, i: usize) -> [f64; 3] {
        let h = self.lambda(i + 1) - self.lambda(i);
        // d / 2 = slope · (m[i−1] − m[i]). An infinite λ gives 0.
        let slope = if i == 0 { 0.0 } else { 0.5 * h / (self.lambda(i - 1) - self.lambda(i)) };
        let prediction_weight = -(1.0 - self.sigmas[i + 1]) * (-h).exp_m1();
        [self.sigmas[i + 1] / self.sigmas[i], prediction_weight * (1.0 - slope), prediction_weight * slope]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_finite_at_any_shift() {
        for shift in [0.1, 0.3, 1.0, 3.3, 17.0] {
            let (dpm, unipc) =
                (Schedule::linear(Solver::DpmPlusPlus, 6, shift), Schedule::linear(Solver::UniPc, 6, shift));
            assert!(
                (0..5)
                    .flat_map(|i| dpm.predictor(i))
                    .chain((1..5).flat_map(|i| unipc.corrector(i)))
                    .all(f64::is_finite)
            );
        }
    }
}
