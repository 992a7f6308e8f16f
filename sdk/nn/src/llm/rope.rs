//! Rotary position embeddings (RoPE) as Hugging Face configs describe them: plain, linear, dynamic, YaRN, Llama 3 and
//! multimodal.

use crate::{ConfigSection, add_gathered, stage_indices};
use rillet_sdk::{Context, Dtype, Result, Tensor, bail, error};
use serde_json::{Value as Json, json};
use std::f64::consts::TAU;

/// A token's position in time, height and width. The three are equal except under multimodal RoPE.
pub type Position = [usize; 3];

/// A model's RoPE frequencies.
#[derive(Clone)]
pub struct Rope {
    /// Each channel pair's frequency, and the axis of a position that it reads.
    pairs: Vec<(f64, usize)>,
    /// YaRN's attention factor.
    gain: f64,
    /// Whether the config has an `mrope_section`, so that the axes of a position matter.
    pub multimodal: bool,
}

impl Rope {
    /// Reads `rope_theta`, and `rope_scaling` or `rope_parameters`.
    pub fn read(llm: &ConfigSection, head_size: usize) -> Result<Self> {
        let ConfigSection(file, json) = *llm;
        let scaling =
            ConfigSection(file, &json[if json["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" }]);
        let theta = scaling.number("rope_theta", Some(llm.number("rope_theta", Some(1e6))?))?;
        let kind = ["rope_type", "type"].iter().find_map(|key| scaling.1[key].as_str()).unwrap_or("default");
        let factor = || scaling.number("factor", None);
        let original = || scaling.number("original_max_position_embeddings", json["max_position_embeddings"].as_f64());
        let size = head_size as f64;
        // How much of a frequency is divided by the factor.
        let slowed: Box<dyn Fn(f64, f64) -> f64> = match kind {
            "default" | "mrope" | "dynamic" => Box::new(|_, _| 0.0),
            "linear" => Box::new(|_, _| 1.0),
            "yarn" => {
                let pair_of = |key, usual| {
                    Result::Ok(
                        size * (original()? / (TAU * scaling.number(key, Some(usual))?)).ln() / (2.0 * theta.ln()),
                    )
                };
                let (low, high) =
                    (pair_of("beta_fast", 32.0)?.floor().max(0.0), pair_of("beta_slow", 1.0)?.ceil().min(size - 1.0));
                Box::new(move |pair, _| (pair - low) / if high == low { 1e-3 } else { high - low })
            }
            "llama3" => {
                let (original, low, high) =
                    (original()?, scaling.number("low_freq_factor", None)?, scaling.number("high_freq_factor", None)?);
                Box::new(move |_, frequency| 1.0 - (original * frequency / TAU - low) / (high - low))
            }
            other => bail!(
                Unsupported,
                "{file}: RoPE of the kind `{other}`; it must be default, mrope, dynamic, linear, yarn or llama3"
            ),
        };
        let factor = if matches!(kind, "linear" | "yarn" | "llama3") { factor()? } else { 1.0 };
        let gain = if kind == "yarn" {
            scaling.number("attention_factor", Some(1.0 + 0.1 * factor.max(1.0).ln()))?
        } else {
            1.0
        };

        let multimodal = kind == "mrope" || !scaling.1["mrope_section"].is_null();
        let runs = if multimodal {
            serde_json::from_value(scaling.1["mrope_section"].clone()).ok()
        } else {
            Some([head_size as u16 / 2, 0, 0])
        };
        let runs =
            runs.filter(|runs: &[u16; 3]| runs.iter().map(|run| usize::from(*run)).sum::<usize>() == head_size / 2);
        let runs = runs.ok_or_else(|| {
            error!(BadFile, "{file}: `mrope_section` must be three counts that add up to {}", head_size / 2)
        })?;
        let parts = (0..3).flat_map(|part| std::iter::repeat_n(part, runs[part].into()));
        let pair = |(pair, part): (usize, usize)| {
            let frequency = theta.powf(-2.0 * pair as f64 / size);
            let share = slowed(pair as f64, frequency).clamp(0.0, 1.0);
            (frequency * (1.0 - share + share / factor), part)
        };
        Ok(Self { pairs: parts.enumerate().map(pair).collect(), gain, multimodal })
    }

    /// Rounds each frequency to bfloat16, as a model does that was trained with its buffers cast to that type.
    pub fn round_to_bf16(&mut self) {
        for (frequency, _) in &mut self.pairs {
            let bits = (*frequency as f32).to_bits();
            *frequency = f32::from_bits((bits + 0x7fff + (bits >> 16 & 1)) & !0xffff).into();
        }
    }

    /// The frequencies, for a model's identity. They are f32, so that the last bit of `powf` does not count.
    pub fn contents(&self) -> Json {
        let pairs: Vec<_> = self.pairs.iter().map(|(frequency, axis)| (*frequency as f32, *axis)).collect();
        json!({"pairs": pairs, "gain": self.gain as f32, "multimodal": self.multimodal})
    }

    /// Host f32 `[positions, head size]`: each pair's cosine and sine.
    pub fn table(&self, positions: &[Position]) -> Tensor {
        let angles = positions
            .iter()
            .flat_map(|position| self.pairs.iter().map(|(frequency, part)| position[*part] as f64 * frequency));
        let values =
            angles.map(f64::sin_cos).flat_map(|(sine, cosine)| [cosine, sine].map(|value| (self.gain * value) as f32));
        Tensor::from_f32(values.collect(), &[positions.len(), 2 * self.pairs.len()])
    }

    /// [`Self::table`], in scratch memory on the device. The many tokens of a grid have few coordinates on each axis, so only
    /// those are computed and uploaded, and the device puts the rows together.
    pub fn stage(&self, context: &Context, positions: &[Position]) -> Result<Tensor> {
        let spans = [0, 1, 2].map(|axis| {
            let coordinates = || positions.iter().map(|position| position[axis]);
            coordinates().min().unwrap_or(0)..coordinates().max().map_or(0, |last| last + 1)
        });
        if spans.iter().map(ExactSizeIterator::len).sum::<usize>() >= positions.len() {
            return context.stage(&self.table(positions), Dtype::F32);
        }
        let table = context.scratch(Dtype::F32, &[positions.len(), 2 * self.pairs.len()])?;
        context.zero(&table)?;
        for (axis, span) in spans.into_iter().enumerate() {
            let rows = self.table(&span.clone().map(|coordinate| [coordinate; 3]).collect::<Vec<_>>());
            let is_own = self.pairs.iter().flat_map(|(_, own)| [*own == axis; 2]).cycle();
            let values =
                rows.to_vec::<f32>().into_iter().zip(is_own).map(|(value, is_own)| if is_own { value } else { 0.0 });
            let rows = context.stage(&Tensor::from_f32(values.collect(), rows.shape()), Dtype::F32)?;
            let indices = stage_indices(context, positions.iter().map(|position| position[axis] - span.start), None)?;
            add_gathered(context, &rows, &indices, &table)?;
        }
        Ok(table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frequencies(config: Json) -> Result<Vec<f64>> {
        Ok(Rope::read(&ConfigSection("config", &config), 8)?
            .pairs
            .iter()
            .map(|pair| (pair.0 * 1e6).round() / 1e6)
            .collect())
    }

    #[test]
    fn each_kind_scales_its_frequencies() {
        let scaled = |scaling: Json| frequencies(json!({"rope_theta": 1e4, "rope_scaling": scaling}));
        assert_eq!(scaled(json!({"type": "dynamic", "factor": 4})).unwrap(), [1.0, 0.1, 0.01, 0.001]);
        assert_eq!(scaled(json!({"rope_type": "linear", "factor": 4})).unwrap(), [0.25, 0.025, 0.0025, 0.00025]);
        // 0.01 makes 1.59 turns in 1000 positions, which is 0.197 of the way from 1 to 4.
        let llama = json!({"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 1000});
        assert_eq!(scaled(llama).unwrap(), [1.0, 0.1, 0.002975, 0.000125]);
        assert_eq!(frequencies(json!({"rope_parameters": {"rope_theta": 16}})).unwrap(), [1.0, 0.5, 0.25, 0.125]);
        assert!(scaled(json!({"type": "longrope"})).unwrap_err().message.contains("longrope"));
        assert!(
            scaled(json!({"type": "mrope", "mrope_section": [1, 1, 1]})).unwrap_err().message.contains("add up to 4")
        );
    }
}
