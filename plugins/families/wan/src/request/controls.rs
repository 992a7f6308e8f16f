//! The options of a stream that an update can change between blocks, other than its prompts.

use crate::prompts::Interpolation;
use rillet_nn::diffusion::Guidance;
use rillet_sdk::{Map, Result, Saved, Value, error, plain};
use serde::{Deserialize, Serialize};

/// The largest motion that lowers the strength any further, as a root mean square of pixels from −1 to 1.
const FULL_MOTION: f64 = 0.2;

/// Each field has its option's name, and saved state holds those names.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub struct Controls {
    pub seed: i64,
    pub sampling_steps: usize,
    pub denoising_step_list: Vec<f64>,
    pub guidance_scale: f64,
    /// The low-noise expert's scale, in a model that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guidance_scale_2: Option<f64>,
    pub strength: f64,
    pub adaptive_strength: bool,
    pub control_scale: f64,
    pub transition_blocks: usize,
    pub prompt_interpolation: Interpolation,
    /// Empty for the strengths that the model was loaded with.
    pub lora_strengths: Vec<f64>,
}

impl Controls {
    fn to_options(&self) -> Map {
        if let Value::Map(options) = plain(self) { options } else { Map::new() }
    }

    /// These controls, with the values of `options` that the schema has checked. A count of steps replaces a list of them.
    pub fn updated(&self, options: &Map) -> Result<Self> {
        let mut own = self.to_options();
        if options.get("sampling_steps").is_some() {
            own.set("denoising_step_list", Value::List(Vec::new()));
        }
        for (name, value) in &mut own.0 {
            *value = options.get(name).unwrap_or(value).clone();
        }
        serde_json::from_value(own.to_json()).map_err(|error| error!(Internal, "the schema has let through {error}"))
    }

    /// The options in which these controls differ from `earlier` ones.
    pub fn changes_since(&self, earlier: &Self) -> Map {
        let (mut own, earlier) = (self.to_options(), earlier.to_options().to_json());
        own.0.retain(|name, value| value.to_json() != earlier[name]);
        own
    }

    /// The entry `name` of saved state, if it has one.
    pub fn restore(state: Saved, name: &str) -> Result<Option<Self>> {
        let controls: Option<Self> = state.plain(name)?;
        let is_sound = |controls: &Self| {
            (1..=1000).contains(&controls.sampling_steps)
                && controls.denoising_step_list.iter().all(|step| (0.0..=1000.0).contains(step))
                && (0.0..=1.0).contains(&controls.strength)
                && controls.transition_blocks < 1 << 31
        };
        state.check(name, controls.as_ref().is_none_or(is_sound)).map(|()| controls)
    }

    pub fn guidance(&self) -> Guidance {
        let is_off = self.guidance_scale == 1.0 && self.guidance_scale_2.is_none_or(|scale| scale == 1.0);
        if is_off { Guidance::None } else { Guidance::ClassifierFree(self.guidance_scale) }
    }

    /// StreamDiffusionV2's motion-aware strength (arXiv:2511.07399), from a block's motion and the strength of the block before.
    pub fn adapted_strength(&self, motion: f64, previous: f64) -> f64 {
        (0.9 * (self.strength - 0.1 * (motion / FULL_MOTION).min(1.0)) + 0.1 * previous).max(0.0)
    }
}
