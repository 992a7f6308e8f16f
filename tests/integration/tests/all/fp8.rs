//! The precision fp8. The CPU emulates its linears and convolutions; attention in 8 bits needs Hopper.

use crate::golden;
use rillet_integration::*;
use rillet_rs::{Tensor, abi};
use serde_json::{Value as Json, json};

on_each_device!(golden_cases_stay_close, the_decoder_stays_above_38_db, a_reset_and_a_fork_keep_the_bits);

/// The spec's emulation of the published recipe is off by 0.08 on `forward`.
const LIMIT: f64 = 0.1;

fn golden_cases_stay_close(device: Device) {
    let parts: &[&str] =
        if device == Device::Cpu { &["linears"] } else { &["linears", "attention", r#"["linears","attention"]"#] };
    let names = [
        "forward",
        "forward-token-causal",
        "generate-guided",
        "stream-multishot",
        "stream-relative-rope",
        "stream-v1-rebuild",
        "stream-extend-lora",
    ];
    let check = |name: &str| {
        let case = SOURCE.join("tests/golden/wan/cases").join(name);
        let worst = |flags: &[&str]| golden::errors(&case, device, flags).unwrap().into_values().fold(0.0, f64::max);
        let plain = worst(&["--precision", "bf16"]);
        for part in parts {
            let error = worst(&["--precision", "fp8", "--set", &format!("fp8_parts={part}")]);
            println!("{name}: {plain:.4} in bf16, {error:.4} with {part} in FP8");
            // Guidance multiplies every error, and the case's own limit shows by how much.
            assert!(
                error < LIMIT.max(8.0 * plain) && (error > 1.5 * plain || *part == "attention"),
                "{name} with {part}: {error}"
            );
        }
    };
    std::thread::scope(|scope| drop(names.map(|name| scope.spawn(move || check(name)))));
}

fn the_decoder_stays_above_38_db(device: Device) {
    let (file, shape) =
        if device == Device::Cpu { ("MG-LightVAE_v2.pth", [2, 48, 2, 3]) } else { ("Wan2.2_VAE.pth", [3, 48, 11, 20]) };
    let latents = Tensor::floats(&shape, varied(&shape).values().iter().map(|value| value * 2f32.sqrt()).collect());
    let decode = |precision: &str| {
        let load = json!({"parts": [], "vae_file": file, "precision": precision});
        let model = device.runtime(json!({})).load(&checkpoint("full-longlive2-5b"), &load).unwrap();
        let mut decoder = model.decoder(&options(json!({}))).unwrap();
        decoder.push(&latents.view()).unwrap();
        decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap().planar()
    };
    let (narrow, wide) = (decode("fp8"), decode("bf16"));
    let squares: f64 = narrow.values().iter().zip(wide.values()).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    // Pictures run from -1 to 1.
    let decibels = 10.0 * (4.0 * wide.values().len() as f64 / squares).log10();
    println!("{file}: {decibels:.1} dB");
    assert!(decibels > 38.0 && decibels.is_finite());
}

fn a_reset_and_a_fork_keep_the_bits(device: Device) {
    let model = device.runtime(json!({})).load(&checkpoint("longlive2-tiny"), &json!({"precision": "fp8"})).unwrap();
    let settings: Json = json!({"prompt": "a", "width": 224, "height": 160});
    let mut sampler = model.sampler("stream", &small_stream(settings.clone())).unwrap();
    let start = blocks(&mut sampler, 4);
    let (cache, rest) = (sampler.fork_cache("cache").unwrap(), blocks(&mut sampler, 2));
    let mut resumed = model.sampler("stream", &small_stream(settings).with_cache("cache", &cache).unwrap()).unwrap();
    assert_eq!(blocks(&mut resumed, 2), rest);
    sampler.reset().unwrap();
    assert_eq!(blocks(&mut sampler, 4), start);
}
