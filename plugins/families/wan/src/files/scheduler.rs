//! The `scheduler_config.json` of a diffusers folder, which decides how a whole clip is sampled.

use super::places;
use rillet_sdk::{Map, Result, Source, bail};
use serde_json::{Value as Json, json};

/// For each class: its `sample_solver`, and the values of its keys that the solver implements.
fn solver_of(class: &str) -> Option<(&'static str, Json)> {
    match class {
        "UniPCMultistepScheduler" => {
            Some(("unipc", json!({"solver_type": "bh2", "predict_x0": true, "disable_corrector": []})))
        }
        "DPMSolverMultistepScheduler" => Some((
            "dpm++",
            json!({"algorithm_type": "dpmsolver++", "solver_type": "midpoint", "use_lu_lambdas": false}),
        )),
        _ => None,
    }
}

fn shared_keys() -> Json {
    json!({
        "solver_order": 2, "num_train_timesteps": 1000, "prediction_type": "flow_prediction", "use_flow_sigmas": true,
        "final_sigmas_type": "zero", "lower_order_final": true, "thresholding": false, "use_dynamic_shifting": false,
        "use_karras_sigmas": false, "use_exponential_sigmas": false, "use_beta_sigmas": false, "shift_terminal": null,
        "solver_p": null, "sigma_min": null, "sigma_max": null,
    })
}

/// The options of `generate` that the scheduler of the network's folder sets. With `lenient`, one that is not implemented gives
/// only its shift.
pub fn clip_options(source: &Source, network: &str, lenient: bool) -> Result<Map> {
    let mut files: Vec<&str> = source.files.iter().map(String::as_str).collect();
    files.retain(|file| {
        *file == "scheduler/scheduler_config.json" || *file == places::above(network, "scheduler/scheduler_config.json")
    });
    let Some(path) = files.into_iter().max_by_key(|file| file.len()) else { return Ok(Map::new()) };
    let config = source.json(path)?;
    let options = Map::new().with("timestep_shift", config["flow_shift"].as_f64());
    match solver(&config) {
        Ok(solver) => Ok(options.with("sample_solver", solver)),
        Err(_) if lenient => Ok(options),
        Err(cause) => bail!(Unsupported, "{path}: {cause}; set the option `preset` to `wan` to sample as Wan does"),
    }
}

fn solver(config: &Json) -> Result<&'static str, String> {
    let class = config["_class_name"].as_str().unwrap_or("UniPCMultistepScheduler");
    let (solver, own) = solver_of(class).ok_or(format!("the scheduler `{class}` is not implemented"))?;
    let shared = shared_keys();
    let mut keys = [&own, &shared].into_iter().filter_map(Json::as_object).flatten();
    match keys.find(|(key, value)| config.get(key).is_some_and(|set| set != *value)) {
        Some((key, value)) => Err(format!("`{key}` is {}, and only {value} is implemented", config[key])),
        None => Ok(solver),
    }
}
