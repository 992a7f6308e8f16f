//! Samplers for flow matching, where `x = (1 − σ) · clean + σ · noise` and the model gives `noise − clean`.

use crate::combine;
use rillet_sdk::{Context, Dtype, Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    UniPc,
    DpmPlusPlus,
    /// Each step predicts the clean sample and adds fresh noise to it.
    Renoise,
}

pub struct Schedule {
    pub method: Method,
    pub sigmas: Vec<f64>,
    /// What the model is told, from 0 to 1000.
    pub timesteps: Vec<f64>,
}

/// Moves a level of noise towards 1.
pub fn warp(shift: f64, u: f64) -> f64 {
    shift * u / (1.0 + (shift - 1.0) * u)
}

impl Schedule {
    /// Evenly spaced before the shift.
    pub fn even(method: Method, steps: usize, shift: f64) -> Self {
        let first = if method == Method::UniPc { f64::from(0.999f32) } else { 1.0 };
        Self::listed(method, (0..steps).map(|i| first + i as f64 * (-first / steps as f64)), shift)
    }

    /// At these levels, from 1 down, before the shift.
    pub fn listed(method: Method, levels: impl Iterator<Item = f64>, shift: f64) -> Self {
        let sigmas: Vec<f64> = levels.map(|u| warp(shift, u)).collect();
        let timestep = |sigma: &f64| if method == Method::Renoise { 1000.0 * sigma } else { (1000.0 * sigma).trunc() };
        Self { method, timesteps: sigmas.iter().map(timestep).collect(), sigmas }
    }

    pub fn steps(&self) -> usize {
        self.sigmas.len()
    }

    /// `ln(α / σ)`. Rounding can put a σ of 1 just above it.
    fn lambda(&self, i: usize) -> f64 {
        ((1.0 - self.sigmas[i]).max(0.0) / self.sigmas[i]).ln()
    }

    /// UniPC's corrected sample at step `i ≥ 1`: the weights of the last corrected one, and of the predictions of steps
    /// `i`, `i − 1` and `i − 2`.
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
        let pull = -(1.0 - self.sigmas[i]) * phi;
        [self.sigmas[i] / self.sigmas[i - 1], pull * newer, pull * (1.0 - older - newer), pull * older]
    }

    /// The sample after step `i`: the weights of the corrected one, and of the predictions of steps `i` and `i − 1`.
    fn predictor(&self, i: usize) -> [f64; 3] {
        let h = self.lambda(i + 1) - self.lambda(i);
        // d / 2 = slope · (m[i−1] − m[i]). An infinite λ gives 0.
        let slope = if i == 0 { 0.0 } else { 0.5 * h / (self.lambda(i - 1) - self.lambda(i)) };
        let pull = -(1.0 - self.sigmas[i + 1]) * (-h).exp_m1();
        [self.sigmas[i + 1] / self.sigmas[i], pull * (1.0 - slope), pull * slope]
    }
}

/// A schedule, and room for what its steps remember.
pub struct Solver {
    pub schedule: Schedule,
    /// The last three predictions of the clean sample, in turn, and then the corrected sample.
    pub memory: Tensor,
}

impl Solver {
    pub fn new(context: &Context, schedule: Schedule, most_elements: usize) -> Result<Self> {
        Ok(Self { schedule, memory: context.zeros(Dtype::F32, &[4, most_elements])? })
    }

    /// Whether step `i` needs fresh noise.
    pub fn renoises(&self, i: usize) -> bool {
        self.schedule.method == Method::Renoise && i + 1 < self.schedule.steps()
    }

    /// Takes step `i` on the dense f32 `x`. After the last one, `x` is the result.
    pub fn step(
        &self,
        context: &Context,
        i: usize,
        x: &Tensor,
        velocity: &Tensor,
        noise: Option<&Tensor>,
    ) -> Result<()> {
        let Schedule { method, sigmas, .. } = &self.schedule;
        let slot = |index: usize| self.memory.at(0, index).slice(0, 0..x.elements());
        let [now, before, earlier] = [i, i + 2, i + 1].map(|step| slot(step % 3));
        if i + 1 == sigmas.len() {
            return combine(context, &[(1.0, x), (-sigmas[i], velocity)], x);
        }
        combine(context, &[(1.0, x), (-sigmas[i], velocity)], &now)?;
        if *method == Method::Renoise {
            let noise = noise.expect("this step renoises");
            return combine(context, &[(1.0 - sigmas[i + 1], &now), (sigmas[i + 1], noise)], x);
        }
        let corrected = slot(3);
        if *method == Method::UniPc && i > 0 {
            let [a, b, c, d] = self.schedule.corrector(i);
            combine(context, &[(a, &corrected), (b, &now), (c, &before), (d, &earlier)], &corrected)?;
        } else {
            combine(context, &[(1.0, x)], &corrected)?;
        }
        let [a, b, c] = self.schedule.predictor(i);
        combine(context, &[(a, &corrected), (b, &now), (c, &before)], x)
    }
}

/// Host f32 `[timesteps, width]`: the cosines and then the sines of `t · 10000^(−k / half)`.
pub fn timestep_features(timesteps: &[f64], width: usize) -> Tensor {
    let half = width / 2;
    let feature = |t: f64, k: usize| {
        let angle = t * 10000f64.powf(-((k % half) as f64) / half as f64);
        (if k < half { angle.cos() } else { angle.sin() }) as f32
    };
    Tensor::from_f32(
        timesteps.iter().flat_map(|t| (0..width).map(|k| feature(*t, k))).collect(),
        &[timesteps.len(), width],
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schedules_match_the_publishers() {
        let unipc = Schedule::even(Method::UniPc, 4, 5.0);
        assert_eq!(unipc.timesteps, [999.0, 937.0, 833.0, 624.0]);
        assert!(unipc.sigmas.iter().zip([0.999800, 0.937265, 0.833055, 0.624687]).all(|(a, b)| (a - b).abs() < 1e-6));
        assert_eq!(Schedule::even(Method::Renoise, 4, 5.0).timesteps[..2], [1000.0, 937.5]);
    }

    #[test]
    fn weights_are_finite_at_any_shift() {
        for shift in [0.1, 0.3, 1.0, 3.3, 17.0] {
            let (dpm, unipc) = (Schedule::even(Method::DpmPlusPlus, 6, shift), Schedule::even(Method::UniPc, 6, shift));
            assert!(
                (0..5)
                    .flat_map(|i| dpm.predictor(i))
                    .chain((1..5).flat_map(|i| unipc.corrector(i)))
                    .all(f64::is_finite)
            );
        }
    }
}
