//! The precision int8. The CPU computes the same rotation and rounding as a GPU does.

use crate::fitting::deep_wan;
use crate::fp8::{decoder_decibels, wide_decoder};
use crate::golden;
use rillet_integration::*;
use rillet_rs::{Decoder, abi};
use serde_json::json;

on_each_device!(
    golden_cases_have_under_half_of_the_error_of_fp8,
    text_keeps_its_tokens,
    a_kept_layer_stays_in_bf16,
    the_decoder_stays_above_42_db,
    a_saved_decoder_goes_on
);

/// Wan's streams, and a case of each other family.
const CASES: [&str; 6] = [
    "wan/cases/stream-multishot",
    "wan/cases/stream-relative-rope",
    "wan/cases/stream-v1-rebuild",
    "wan/cases/stream-extend-lora",
    "bagel/cases/t2i-global",
    "hunyuan/cases/forward",
];

fn golden_cases_have_under_half_of_the_error_of_fp8(device: Device) {
    golden::check_all(&CASES, 8, |name| {
        let error = |precision: &str| {
            // HunyuanImage-3's experts are FP8 under both precisions, which would hide the difference.
            let experts = name.starts_with("hunyuan").then_some(["--set", "expert_bits=16"]);
            let flags: Vec<&str> =
                ["--precision", precision].into_iter().chain(experts.into_iter().flatten()).collect();
            let errors = golden::errors(&SOURCE.join("tests/golden").join(name), device, &flags).unwrap();
            errors.into_values().fold(0.0, f64::max)
        };
        let [bf16, int8, fp8] = ["bf16", "int8", "fp8"].map(error);
        let line = format!("{name}: {bf16:.4} in bf16, {int8:.4} in int8, {fp8:.4} in fp8");
        println!("{line}");
        // An error no larger than bf16's would mean that nothing was rounded to 8 bits.
        Vec::from_iter((!(1.2 * bf16..=0.45 * fp8).contains(&int8)).then_some(line))
    });
}

/// FP8 picks another token in this case, so there is nothing to compare with. bf16 is off by 0.008.
fn text_keeps_its_tokens(device: Device) {
    let errors =
        golden::errors(&SOURCE.join("tests/golden/bagel/cases/text"), device, &["--precision", "int8"]).unwrap();
    assert!((0.015..0.038).contains(&errors.values().copied().fold(0.0, f64::max)), "{errors:?}");
}

fn a_kept_layer_stays_in_bf16(device: Device) {
    let first_block = |precision: &str, kept: &[&str]| {
        let parts = json!(["linears"]);
        let load = json!({"precision": precision, "fp8_parts": parts, "int8_parts": parts, "bf16_layers": kept});
        let model = device.runtime(json!({})).load(&checkpoint("longlive2-tiny"), &load).unwrap();
        streamed(&model, json!({"prompt": "a"}), 1)
    };
    let wide = first_block("bf16", &[]);
    for precision in ["int8", "fp8"] {
        assert_eq!(first_block(precision, &["blocks"]), wide, "{precision}");
        let error = |kept: &[&str]| relative_error(&first_block(precision, kept), &wide);
        // The projections of one attention layer then want their shared input in different formats.
        let errors = [error(&["blocks.*.self_attn.k", "blocks.*.cross_attn.q", "blocks.*.ffn"]), error(&[])];
        assert!(0.002 < errors[0] && errors[0] < 0.9 * errors[1], "{precision}: {errors:?}");
    }
}

fn the_decoder_stays_above_42_db(device: Device) {
    for tiled in [false, true] {
        // A higher figure would mean that the convolutions stayed in bf16.
        assert!((42.0..51.0).contains(&decoder_decibels(device, ["int8", "bf16"], &json!({"tiled": tiled}))));
    }
}

/// On Hopper, the decoder's convolutions in bf16 go through Winograd's transform too.
#[test]
#[ignore = "needs a GPU"]
fn the_decoder_in_bf16_stays_above_50_db() {
    assert!(decoder_decibels(Device::Cuda, ["bf16", "f32"], &json!({})) > 50.0);
}

fn a_saved_decoder_goes_on(device: Device) {
    let (model, latents) = wide_decoder(device, "int8");
    let next = |decoder: &mut Decoder, frame: usize| {
        decoder.push(&latents.rows(frame..frame + 1).view()).unwrap();
        decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap().planar()
    };
    let mut decoder = model.decoder(&options(json!({}))).unwrap();
    next(&mut decoder, 0);
    let saved = decoder.to_bytes().unwrap();
    assert!(next(&mut Decoder::from_bytes(&model, &saved).unwrap(), 1) == next(&mut decoder, 1));
    let message = refusal(Decoder::from_bytes(&wide_decoder(device, "bf16").0, &saved), abi::ERROR_UNSUPPORTED);
    assert_mentions(&message, &["with INT8 convolutions"]);
}

#[test]
fn the_plan_keeps_the_twins_of_compared_layers_on_the_device() {
    let folder = deep_wan();
    let peak = |compares: bool, offloads: bool| {
        let load = json!({"precision": "int8", "parts": [], "compare_layers": compares, "stream_layers": offloads});
        let model = Device::Cpu.runtime(json!({})).load(folder.path(), &load).unwrap();
        model.describe().unwrap()["plan"]["peak_bytes"].as_u64().unwrap()
    };
    let [resident, offloaded] = [false, true].map(|offloads| peak(true, offloads) - peak(false, offloads));
    assert!(peak(false, true) < peak(false, false) && resident > 0 && resident == offloaded, "{resident}, {offloaded}");
}
