//! Bad requests get errors that name the cause, and leave their handles usable.

use rillet_integration::*;
use rillet_rs::{Tensor, abi};
use serde_json::json;

on_each_device!(
    bad_requests_leave_the_model_usable,
    a_bad_update_changes_nothing,
    a_non_finite_result_is_named_and_a_reset_mends,
    a_budget_is_kept
);

fn bad_requests_leave_the_model_usable(device: Device) {
    let model = device.load("longlive2-tiny");
    let before = streamed(&model, json!({"prompt": "a"}), 2);
    let refused = |request, parts: &[&str]| {
        assert_mentions(&refusal(model.sampler("stream", &request), abi::ERROR_INVALID_ARGUMENT), parts)
    };
    for (changes, parts) in [
        (json!({"prompt": "a", "width": 1280, "height": 720}), &["1280x720", "nearest is 1280x704"][..]),
        (json!({"prompt": "a", "sink_sise": 1}), &["`sink_sise`", "did you mean `sink_size`"]),
        (json!({"prompt": "a", "sampling_steps": 0}), &["`sampling_steps`", "least is 1"]),
        (json!({"prompt": "a", "sample_solver": "dpm"}), &["`sample_solver`", "`dpm++`"]),
        (json!({"prompt": "a", "local_attn_size": 3}), &["`local_attn_size`", "at least 4"]),
        (json!({"prompts": ["a", "The scene transitions. b"], "local_attn_size": 4}), &["scene cut", "at least 6"]),
        (json!({}), &["`prompt` is required"]),
    ] {
        refused(small_stream(changes), parts);
    }
    for (name, tensor, parts) in [
        ("noise", varied(&[2, 16, 2, 4]), &["`noise`", "[any, 48, any, any]"][..]),
        ("noise", varied(&[3, 48, 2, 4]), &["3 latent frames", "is 4"]),
        ("noise", varied(&[2, 48, 4, 4]), &["64x32", "`noise` is for 64x64"]),
        ("noise", Tensor::floats(&[2, 48, 2, 4], vec![f32::NAN; 768]), &["`noise`", "NaN"]),
        ("image", varied(&[32, 64]), &["`image`"]),
        ("conditioning", varied(&[2, 4, 2, 4]), &["takes no `conditioning`"]),
    ] {
        refused(small_stream(json!({"prompt": "a"})).with_tensor(name, tensor).unwrap(), parts);
    }
    assert_mentions(
        &refusal(model.sampler("streem", &options(json!({}))), abi::ERROR_INVALID_ARGUMENT),
        &["did you mean `stream`"],
    );
    let video = options(json!({})).with_tensor("video", varied(&[7, 3, 16, 16])).unwrap();
    assert_mentions(&refusal(model.run("encode_video", &video), abi::ERROR_INVALID_ARGUMENT), &["5 and 9"]);
    assert_eq!(streamed(&model, json!({"prompt": "a"}), 2), before);
}

fn a_bad_update_changes_nothing(device: Device) {
    let (model, settings) = (device.load("longlive2-tiny"), json!({"prompt": "a", "local_attn_size": 4}));
    let mut sampler = model.sampler("stream", &small_stream(settings.clone())).unwrap();
    assert_mentions(&refusal(sampler.read("latents"), abi::ERROR_STATE), &["step until"]);
    let first = blocks(&mut sampler, 1);
    for update in [json!({"promt": "b"}), json!({"prompt": "b", "cut": true}), json!({"prompt": 3})] {
        refusal(sampler.update(&options(update)), abi::ERROR_INVALID_ARGUMENT);
    }
    assert_mentions(&refusal(sampler.read("latent"), abi::ERROR_INVALID_ARGUMENT), &["did you mean `latents`"]);
    assert_eq!(Tensor::join(&[first, blocks(&mut sampler, 2)]), streamed(&model, settings, 3));
}

fn a_non_finite_result_is_named_and_a_reset_mends(device: Device) {
    let model = device.load("longlive2-tiny");
    let huge = Tensor::floats(&[2, 128], vec![3e38; 256]);
    let mut sampler =
        model.sampler("stream", &small_stream(json!({})).with_tensor("prompt_embeds", huge).unwrap()).unwrap();
    sampler.update(&options(json!({}))).unwrap();
    assert_mentions(
        &refusal(sampler.step().and_then(|_| sampler.wait()), abi::ERROR_NOT_FINITE),
        &["the network's output"],
    );
    assert_mentions(&refusal(sampler.step(), abi::ERROR_STATE), &["reset", "NaN"]);
    sampler.reset().unwrap();
    sampler.update(&options(json!({"prompt": "a"}))).unwrap();
    assert_eq!(blocks(&mut sampler, 4), streamed(&model, json!({"prompt": "a"}), 4));

    let mut decoder = model.decoder(&options(json!({}))).unwrap();
    let outcome = decoder
        .push(&Tensor::floats(&[1, 48, 2, 2], vec![3e38; 192]).view())
        .and_then(|()| decoder.take(abi::FORMAT_RGB8).map(drop));
    assert_mentions(&refusal(outcome, abi::ERROR_NOT_FINITE), &["the decoded frames"]);
    decoder.reset().unwrap();
    decoder.push(&varied(&[1, 48, 2, 2]).view()).unwrap();
    assert_eq!(decoder.take(abi::FORMAT_RGB8).unwrap().unwrap().count, 1);
}

fn a_budget_is_kept(device: Device) {
    let runtime = device.runtime(json!({"memory_budget": 100_000_000}));
    let model = runtime.load(&checkpoint("longlive2-tiny"), &json!({})).unwrap();
    let used = || runtime.describe().unwrap()["memory"]["used_bytes"].clone();
    let (before, large) = (used(), small_stream(json!({"prompt": "a", "width": 4096, "height": 4096})));
    assert_mentions(&refusal(model.sampler("stream", &large), abi::ERROR_OUT_OF_MEMORY), &["KV cache", "100000000"]);
    assert_eq!(used(), before);
    assert_eq!(streamed(&model, json!({"prompt": "a"}), 1).shape(), [2, 48, 2, 4]);
}
