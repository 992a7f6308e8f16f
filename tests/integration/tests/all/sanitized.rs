//! A whole pipeline in this process, for compute-sanitizer to watch.

use rillet_integration::{Device, checkpoint, options, varied};
use rillet_rs::abi;
use serde_json::json;

#[test]
#[ignore = "needs a GPU"]
fn a_guided_stream_from_a_picture() {
    stream("bf16", true);
    stream("fp8", false);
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
