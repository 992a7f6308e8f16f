//! Whole pipelines in this process, for compute-sanitizer to watch.

use rillet_integration::{
    Device, checkpoint, finished, options, small_image, small_motion, small_painting, varied, varied_picture,
};
use rillet_rs::{Sampler, abi};
use serde_json::json;

#[test]
#[ignore = "needs a GPU"]
fn a_guided_stream_from_a_picture() {
    stream("bf16", true);
}

#[test]
#[ignore = "needs a GPU"]
fn a_guided_stream_in_fp8() {
    stream("fp8", false);
}

#[test]
#[ignore = "needs a GPU"]
fn a_guided_stream_in_int8() {
    stream("int8", false);
}

fn stream(precision: &str, relative: bool) {
    let model =
        Device::Cuda.runtime(json!({})).load(&checkpoint("longlive2-tiny"), &json!({"precision": precision})).unwrap();
    let settings = json!({
        "prompts": ["a", "b", "The scene transitions. c"], "pixel_frames": 29, "num_frame_per_block": 2, "local_attn_size": 6, "sink_size": 2,
        "sampling_steps": 2, "guidance_scale": 2, "negative_prompt": "d", "use_relative_rope": relative,
    });
    let mut sampler =
        model.sampler("stream", &options(settings).with_tensor("image", varied(&[3, 32, 96])).unwrap()).unwrap();
    let (mut decoder, mut pictures) = (model.decoder(&options(json!({}))).unwrap(), 0);
    for _ in 0..4 {
        sampler.advance().unwrap();
        decoder.push(&sampler.view("latents").unwrap()).unwrap();
        pictures += decoder.take(abi::FORMAT_BGRA8).unwrap().unwrap().count;
    }
    assert_eq!(pictures, 29);
}

#[test]
#[ignore = "needs a GPU"]
fn an_edit_with_a_thought_beside_a_reply() {
    for precision in ["bf16", "fp8", "int8"] {
        let model =
            Device::Cuda.runtime(json!({})).load(&checkpoint("tiny"), &json!({"precision": precision})).unwrap();
        let edit = small_image(json!({"prompt": "a", "steps": 2, "think": {"max_tokens": 3}}))
            .with_tensor("image", varied_picture(32, 48))
            .unwrap();
        let reply = options(json!({"prompt": "b", "max_tokens": 4}));
        let mut samplers = [model.sampler("image", &edit).unwrap(), model.sampler("text", &reply).unwrap()];
        let steps: Vec<_> =
            (0..4).flat_map(|_| Sampler::step_batch(&mut samplers).unwrap()).map(|step| step.unwrap().done).collect();
        assert_eq!(steps, [false, false, false, false, false, false, true, true]);
        let mut decoder = model.decoder(&options(json!({}))).unwrap();
        decoder.push(&samplers[0].view("latents").unwrap()).unwrap();
        assert_eq!(decoder.take(abi::FORMAT_RGB8).unwrap().unwrap().width, 48);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn reasoning_and_a_painting_in_four_bits() {
    for precision in ["bf16", "fp8", "int8"] {
        let model = Device::Cuda
            .runtime(json!({}))
            .load(&checkpoint("hunyuan/tiny"), &json!({"precision": precision, "expert_bits": 4}))
            .unwrap();
        let request = small_painting(json!({"bot_task": "think", "max_new_tokens": 3, "steps": 1}))
            .with_tensor("image", varied_picture(32, 32))
            .unwrap();
        let (latents, mut decoder) = (
            finished(&mut model.sampler("image", &request).unwrap(), "latents"),
            model.decoder(&options(json!({}))).unwrap(),
        );
        decoder.push(&latents.view()).unwrap();
        assert_eq!(decoder.take(abi::FORMAT_RGB8).unwrap().unwrap().width, 128);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn two_characters() {
    let model = Device::Cuda.load("flood-tiny");
    let mut samplers =
        [1, 19].map(|null_tokens| model.sampler("motion", &small_motion(json!({}), null_tokens)).unwrap());
    let steps: Vec<_> =
        (0..31).flat_map(|_| Sampler::step_batch(&mut samplers).unwrap()).map(|step| step.unwrap().count).collect();
    assert_eq!(steps.iter().sum::<usize>(), 4);
    assert_eq!(samplers[1].read("frame").unwrap().shape(), [1, 138]);
}
