//! An allocation that fails at any point gives an error, leaks nothing, and spoils no later call.

use rillet_integration::*;
use rillet_rs::{Options, Result, Runtime, Sampler, Tensor, abi};
use serde_json::json;
use std::cell::Cell;

on_each_device!(wan_recovers, bagel_recovers, hunyuan_recovers, flood_recovers);

struct Run {
    model: &'static str,
    task: &'static str,
    request: Options,
    steps: usize,
    output: &'static str,
}

/// Makes a call again if memory was short.
fn persist<T>(failures: &Cell<usize>, mut call: impl FnMut() -> Result<T>) -> Result<T> {
    call().or_else(|error| {
        assert_eq!(error.code, abi::ERROR_OUT_OF_MEMORY, "{error}");
        failures.set(failures.get() + 1);
        call()
    })
}

impl Run {
    fn on(&self, runtime: &Runtime, failures: &Cell<usize>) -> Result<Vec<Tensor>> {
        let model = persist(failures, || runtime.load(&checkpoint(self.model), &json!({})))?;
        let mut sampler = persist(failures, || model.sampler(self.task, &self.request))?;
        for step in 0..self.steps {
            if step == 1 {
                let saved = persist(failures, || sampler.fork()?.to_bytes())?;
                sampler = persist(failures, || Sampler::from_bytes(&model, &saved))?;
            }
            persist(failures, || sampler.step())?;
        }
        let mut outputs = vec![persist(failures, || sampler.read(self.output))?];
        if self.output == "latents" {
            let mut decoder = persist(failures, || model.decoder(&options(json!({}))))?;
            persist(failures, || decoder.reset().and_then(|()| decoder.push(&outputs[0].view())))?;
            outputs.push(persist(failures, || Ok(decoder.take(abi::FORMAT_RGB32F)?.unwrap().planar()))?);
        }
        Ok(outputs)
    }

    /// With `RILLET_TEST_THOROUGH`, each allocation fails in turn, and else one in `stride`.
    fn assert_recovers(&self, device: Device, stride: usize) {
        let stride = std::env::var_os("RILLET_TEST_THOROUGH").map_or(stride, |_| 1);
        let expected = self.on(&device.runtime(json!({"prefix_cache_bytes": 0})), &Cell::new(0)).unwrap();
        let fails = |number: &usize| {
            let runtime = device.runtime(json!({"prefix_cache_bytes": 0, "failing_allocation": number}));
            let failures = Cell::new(0);
            let out = self.on(&runtime, &failures).unwrap_or_else(|error| panic!("allocation {number}: {error}"));
            assert!(out == expected, "allocation {number}");
            assert_eq!(runtime.describe().unwrap()["memory"]["used_bytes"], 0, "allocation {number}");
            failures.get() > 0
        };
        let points = (1..).step_by(stride).take_while(fails).count();
        println!("{}: {points} allocations failed", self.model);
        assert!(points >= 5 && !fails(&(2 + points * stride)), "allocation {} failed unseen", 1 + points * stride);
    }
}

fn wan_recovers(device: Device) {
    let request = small_stream(json!({"prompt": "a", "width": 32, "num_frame_per_block": 1}));
    Run { model: "wan/longlive2-tiny", task: "stream", request, steps: 4, output: "latents" }
        .assert_recovers(device, 53);
}

fn bagel_recovers(device: Device) {
    let request = small_image(json!({"prompt": "a", "steps": 3, "think": {"max_tokens": 1}}));
    Run { model: "bagel/tiny", task: "image", request, steps: 3, output: "latents" }.assert_recovers(device, 47);
}

fn hunyuan_recovers(device: Device) {
    let request = small_painting(json!({"prompt": "a", "system_prompt": ""}));
    Run { model: "hunyuan/tiny", task: "image", request, steps: 2, output: "latent" }.assert_recovers(device, 43);
}

fn flood_recovers(device: Device) {
    let request = small_motion(json!({}), 1);
    Run { model: "flood/flood-tiny", task: "motion", request, steps: 31, output: "frame" }.assert_recovers(device, 37);
}
