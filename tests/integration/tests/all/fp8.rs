//! The precision fp8. The CPU emulates its linears and convolutions; attention in 8 bits needs Hopper.

use crate::golden;
use rillet_integration::*;
use rillet_rs::{Model, Tensor, abi};
use serde_json::{Value as Json, json};
use std::ops::Range;

on_each_device!(golden_cases_stay_close, the_decoder_stays_above_38_db, a_reset_and_a_fork_keep_the_bits);

/// Wan's cases, and their errors with the linear layers in FP8. Each is off by under 0.02 in bf16, so the lower bounds show that
/// FP8 ran. An emulation of the published FP8 recipe is off by 0.08 on `forward`, and guidance multiplies every error.
const WITH_LINEARS: [(&str, Range<f64>); 7] = [
    ("forward", 0.05..0.09),
    ("forward-token-causal", 0.03..0.06),
    ("generate-guided", 0.08..0.135),
    ("stream-multishot", 0.03..0.06),
    ("stream-relative-rope", 0.03..0.06),
    ("stream-v1-rebuild", 0.03..0.065),
    ("stream-extend-lora", 0.03..0.07),
];

/// With attention alone in 8 bits. Only the last three have an 8-bit cache; their lower bounds are above their errors in bf16.
const WITH_ATTENTION: [(&str, Range<f64>); 7] = [
    ("forward", 0.0..0.012),
    ("forward-token-causal", 0.0..0.012),
    ("generate-guided", 0.0..0.025),
    ("stream-relative-rope", 0.0..0.012),
    ("stream-multishot", 0.0075..0.015),
    ("stream-v1-rebuild", 0.0085..0.016),
    ("stream-extend-lora", 0.012..0.03),
];

fn assert_within(device: Device, parts: &str, cases: &[(&str, Range<f64>)]) {
    golden::check_all(cases, 8, |(name, range)| {
        let flags = ["--precision", "fp8", "--set", &format!("fp8_parts={parts}")];
        let errors = golden::errors(&SOURCE.join("tests/golden/wan/cases").join(name), device, &flags).unwrap();
        let error = errors.into_values().fold(0.0, f64::max);
        let line = format!("{name}: {error:.4} with {parts} in FP8, of {range:?}");
        println!("{line}");
        Vec::from_iter((!range.contains(&error)).then_some(line))
    });
}

fn golden_cases_stay_close(device: Device) {
    assert_within(device, "linears", &WITH_LINEARS);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn golden_cases_stay_close_with_8_bit_attention() {
    assert_within(Device::Cuda, "attention", &WITH_ATTENTION);
    assert_within(Device::Cuda, r#"["linears","attention"]"#, &WITH_LINEARS);
}

/// A model that has only Wan's decoder at a released width, and some latents for it.
pub fn wide_decoder(device: Device, precision: &str) -> (Model, Tensor) {
    let (file, shape) =
        if device == Device::Cpu { ("MG-LightVAE_v2.pth", [2, 48, 2, 3]) } else { ("Wan2.2_VAE.pth", [3, 48, 11, 20]) };
    let latents = Tensor::floats(&shape, varied(&shape).values().iter().map(|value| value * 2f32.sqrt()).collect());
    let load = json!({"parts": [], "vae_file": file, "precision": precision});
    (device.runtime(json!({})).load(&checkpoint("full-longlive2-5b"), &load).unwrap(), latents)
}

/// The PSNR of [`wide_decoder`]'s frames in one precision against another.
pub fn decoder_decibels(device: Device, precisions: [&str; 2], settings: &Json) -> f64 {
    let [narrow, wide] = precisions.map(|precision| {
        let (model, latents) = wide_decoder(device, precision);
        let mut decoder = model.decoder(&options(settings.clone())).unwrap();
        decoder.push(&latents.view()).unwrap();
        decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap().planar()
    });
    let squares: f64 = narrow.values().iter().zip(wide.values()).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    // Pixels run from -1 to 1.
    let decibels = 10.0 * (4.0 * wide.values().len() as f64 / squares).log10();
    println!("{precisions:?} on {}, {settings}: {decibels:.1} dB", device.name());
    decibels
}

fn the_decoder_stays_above_38_db(device: Device) {
    // Rounding to FP8 leaves no more than this, so a higher figure means that the convolutions stayed in bf16.
    assert!((38.0..46.0).contains(&decoder_decibels(device, ["fp8", "bf16"], &json!({}))));
}

fn a_reset_and_a_fork_keep_the_bits(device: Device) {
    let model = device.runtime(json!({})).load(&checkpoint("longlive2-tiny"), &json!({"precision": "fp8"})).unwrap();
    let settings: Json = json!({"prompt": "a", "width": 224, "height": 160});
    let mut sampler = model.sampler("stream", &small_stream(settings.clone())).unwrap();
    let start = blocks(&mut sampler, 4);
    let wide = streamed(&device.load("longlive2-tiny"), settings.clone(), 1);
    assert!((0.02..0.1).contains(&relative_error(&start.rows(0..2), &wide)), "the first block is not that of FP8");
    let (cache, rest) = (sampler.fork_cache("cache").unwrap(), blocks(&mut sampler, 2));
    let mut resumed = model.sampler("stream", &small_stream(settings).with_cache("cache", &cache).unwrap()).unwrap();
    assert_eq!(blocks(&mut resumed, 2), rest);
    sampler.reset().unwrap();
    assert_eq!(blocks(&mut sampler, 4), start);
}
