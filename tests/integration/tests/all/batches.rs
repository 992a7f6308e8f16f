//! Stepping many samplers as one batch.

use rillet_integration::*;
use rillet_rs::{Model, Options, Sampler, Tensor, abi};
use serde_json::json;

on_each_device!(
    requests_join_and_leave,
    a_failure_or_a_cancel_is_one_samplers_alone,
    many_replies_are_each_their_own,
    the_first_sampler_replays_a_batch_s_denoising_as_a_graph,
    streams_and_other_models_join_too,
    a_large_batch_rounds_no_more_in_fp8
);

/// A task, its options, and the output to compare.
fn requests() -> Vec<(&'static str, Options, &'static str)> {
    let edit = json!({"prompt": "d", "width": null, "height": null, "cfg_interval": [0, 1], "renorm": "text_channel"});
    let forced = json!({"prompt": "A longer question?", "max_tokens": 9, "forced_tokens": [1, 2, 3, 4, 5, 6, 7, 8, 9], "keep_logits": true});
    vec![
        ("image", small_image(json!({"prompt": "a", "steps": 7})), "latent"),
        ("text", options(forced), "logits"),
        (
            "image",
            small_image(
                json!({"prompt": "b", "width": 80, "cfg_text_scale": 1, "seed": 1, "sde": {"noise_level": 0.5}}),
            ),
            "latent",
        ),
        ("image", small_image(edit).with_tensor("image", varied_picture(40, 70)).unwrap(), "latent"),
        ("image", small_image(json!({"prompt": "c", "cache": {"kind": "taylor", "warmup": 2}, "steps": 6})), "latent"),
        (
            "image",
            small_image(
                json!({"prompt": "Draw a old street near the winter here.", "temperature": 0, "think": {"max_tokens": 3}}),
            ),
            "latent",
        ),
    ]
}

fn alone(model: &Model, (task, options, output): &(&str, Options, &str)) -> Tensor {
    finished(&mut model.sampler(task, options).unwrap(), output)
}

fn requests_join_and_leave(device: Device) {
    let (model, requests) = (device.load("tiny"), requests());
    let (mut waiting, mut running, mut done) = (requests.iter(), Vec::new(), 0);
    while done < requests.len() {
        running.extend(waiting.next().map(|request| (model.sampler(request.0, &request.1).unwrap(), request)));
        // Each takes its turn as the first, whose stream does the work.
        running.rotate_left(1);
        let mut steps = Sampler::step_batch(running.iter_mut().map(|(sampler, _)| sampler)).unwrap().into_iter();
        for (mut sampler, request) in running.extract_if(.., |_| steps.next().unwrap().unwrap().done) {
            assert_close(device, &sampler.read(request.2).unwrap(), &alone(&model, request));
            done += 1;
        }
    }
}

fn a_failure_or_a_cancel_is_one_samplers_alone(device: Device) {
    let (model, plain) = (device.load("tiny"), || small_image(json!({"prompt": "a"})));
    let overflowing = plain().with_tensor("noise", Tensor::floats(&[6, 64], vec![3e38; 6 * 64])).unwrap();
    let mut samplers = [overflowing, plain(), plain(), small_image(json!({"steps": 2}))]
        .map(|options| model.sampler("image", &options).unwrap());
    samplers[1].canceller().cancel();
    let mut step = || {
        let steps = Sampler::step_batch(&mut samplers).unwrap().into_iter().zip(&samplers);
        steps
            .map(|(step, sampler)| step.and_then(|_| sampler.wait()).err().map_or(0, |error| error.code))
            .collect::<Vec<_>>()
    };
    assert_eq!(step(), [abi::ERROR_NOT_FINITE, abi::ERROR_CANCELLED, 0, 0]);
    assert_eq!(step(), [abi::ERROR_STATE, 0, 0, abi::ERROR_STATE]);
    let expected = finished(&mut model.sampler("image", &plain()).unwrap(), "latent");
    samplers[1..3].iter_mut().for_each(|sampler| assert_close(device, &finished(sampler, "latent"), &expected));
}

fn many_replies_are_each_their_own(device: Device) {
    let model = device.load("tiny");
    let request = |index: usize| {
        let forced: Vec<usize> = (0..5).map(|token| index + token).collect();
        (
            "text",
            options(
                json!({"prompt": "word ".repeat(index % 7), "max_tokens": 5, "forced_tokens": forced, "keep_logits": true}),
            ),
            "logits",
        )
    };
    for count in [11, 70] {
        let mut samplers: Vec<_> = (0..count).map(|index| model.sampler("text", &request(index).1).unwrap()).collect();
        (0..5)
            .flat_map(|_| Sampler::step_batch(&mut samplers).unwrap())
            .for_each(|step| assert_eq!(step.unwrap().count, 1));
        for index in [0, 9, count - 1] {
            assert_close(device, &samplers[index].read("logits").unwrap(), &alone(&model, &request(index)));
        }
        // The first one's stream ran them all, as a graph for each 64.
        let graphs = [0, 1].map(|index| samplers[index].describe().unwrap()["graphs"].as_u64().unwrap() as usize);
        assert_eq!(graphs, [if device == Device::Cuda { count.div_ceil(64) } else { 0 }, 0]);
    }
}

/// A graph holds addresses in its context's scratch memory, so those who stay must not replay one that the first has recorded.
fn the_first_sampler_replays_a_batch_s_denoising_as_a_graph(device: Device) {
    let reply = |limit: &str| {
        options(json!({"prompt": "a", limit: 8, "forced_tokens": [1, 2, 3, 4, 5, 6, 7, 8], "keep_logits": true}))
    };
    let lance = || options(json!({"prompt": "a", "width": 32, "height": 32, "steps": 8, "cfg_interval": [0, 1]}));
    let families = [
        ("tiny", small_image(json!({"prompt": "a", "steps": 9, "cfg_interval": [0, 1]})), reply("max_tokens")),
        ("lance/tiny", lance(), reply("max_tokens")),
        ("hunyuan/tiny", small_painting(json!({"prompt": "a", "steps": 8})), reply("max_new_tokens")),
    ];
    for (name, image, text) in &families {
        let results = [true, false].map(|graphs| {
            let model = device.runtime(json!({"graphs": graphs})).load(&checkpoint(name), &json!({})).unwrap();
            let mut samplers = Vec::from(
                [("image", image), ("text", text), ("image", image)]
                    .map(|(task, options)| model.sampler(task, options).unwrap()),
            );
            for _ in 0..2 {
                for _ in 0..3 {
                    assert!(Sampler::step_batch(&mut samplers).unwrap().iter().all(Result::is_ok));
                }
                // One for the reply and one for the images.
                let recorded = if graphs && device == Device::Cuda { 2 } else { 0 };
                let held = |sampler: &Sampler| sampler.describe().unwrap()["graphs"].as_u64().unwrap();
                assert_eq!([held(&samplers[0]), held(&samplers[1])], [recorded, 0], "{name}");
                samplers.drain(..samplers.len() - 2);
            }
            [finished(&mut samplers[0], "logits"), finished(&mut samplers[1], "latent")]
        });
        assert_eq!(results[0], results[1], "{name}");
    }
}

fn streams_and_other_models_join_too(device: Device) {
    let (wan, bagel, image) =
        (device.load("longlive2-tiny"), device.load("tiny"), ("image", small_image(json!({"steps": 3})), "latent"));
    let stream = |seed: i64| wan.sampler("stream", &small_stream(json!({"prompt": "a", "seed": seed}))).unwrap();
    let mut samplers = [stream(0), bagel.sampler("image", &image.1).unwrap(), stream(1)];
    Sampler::step_batch(&mut samplers).unwrap();
    assert!(
        Sampler::step_batch(&mut samplers).unwrap().iter().all(|step| step.as_ref().unwrap().ready == Some("latents"))
    );
    assert_eq!(samplers[0].read("latents").unwrap(), blocks(&mut stream(0), 1));
    assert_eq!(samplers[1].read("latent").unwrap(), alone(&bagel, &image));
    assert_eq!(samplers[2].read("latents").unwrap(), blocks(&mut stream(1), 1));
}

fn a_large_batch_rounds_no_more_in_fp8(device: Device) {
    let load =
        |precision| device.runtime(json!({})).load(&checkpoint("tiny"), &json!({"precision": precision})).unwrap();
    let (model, unquantised) = (load("fp8"), load("bf16"));
    let text = ("text", options(json!({"prompt": "a", "max_tokens": 1, "keep_logits": true})), "logits");
    for (request, many) in [(text, 17), (("image", small_image(json!({"prompt": "a", "steps": 2})), "velocity"), 6)] {
        let first_of = |model: &rillet_rs::Model, count: usize| {
            let mut samplers: Vec<_> = (0..count).map(|_| model.sampler(request.0, &request.1).unwrap()).collect();
            Sampler::step_batch(&mut samplers).unwrap();
            samplers[0].read(request.2).unwrap()
        };
        // Rounding more rows to FP8 gives 0.05 and more.
        let error = relative_error(&first_of(&model, many), &first_of(&model, 2));
        assert!(error < 0.02, "{}: {error}", request.0);
        let change = relative_error(&first_of(&model, 2), &first_of(&unquantised, 2));
        assert!(change > 0.015, "{}: FP8 changes it by only {change}", request.0);
    }
}
