//! Stepping, steering, cancelling and forking a stream.

use rillet_integration::{
    Device, blocks, checkpoint, on_each_device, options, refusal, relative_error, small_stream, streamed, varied,
};
use rillet_rs::{Data, Tensor, abi};
use serde_json::json;

on_each_device!(
    steps_report_what_is_ready,
    an_update_equals_the_same_script,
    a_seed_decides_the_bits_on_any_thread,
    a_cancelled_step_can_be_taken_again,
    a_reset_keeps_the_latest_prompt_and_no_cancel,
    a_forked_cache_goes_on_as_its_sampler,
    threads_start_from_one_cache_at_once,
    a_negative_cache_goes_on_under_its_own_prompt,
    positions_have_no_limit,
    a_picture_in_bytes_is_fitted,
);

fn steps_report_what_is_ready(device: Device) {
    let mut sampler = device
        .load("longlive2-tiny")
        .sampler("stream", &small_stream(json!({"prompt": "a", "pixel_frames": 10})))
        .unwrap();
    let steps = [(); 4]
        .map(|()| sampler.step().unwrap())
        .map(|step| (step.ready, step.first, step.count, step.steps_left, step.done));
    assert_eq!(
        steps,
        [
            (None, 0, 0, 1, false),
            (Some("latents"), 0, 2, 2, false),
            (None, 0, 0, 1, false),
            (Some("latents"), 2, 2, 0, true)
        ]
    );
    refusal(sampler.step(), abi::ERROR_STATE);
    assert_eq!(sampler.read("latents").unwrap().shape(), [2, 48, 2, 4]);
    assert_eq!(sampler.view("latents").unwrap().on_host(), device == Device::Cpu);
}

fn an_update_equals_the_same_script(device: Device) {
    for (name, cut) in [("longlive2-tiny", true), ("longlive1-tiny", false)] {
        let model = device.load(name);
        let mut sampler = model.sampler("stream", &small_stream(json!({"prompt": "a fox"}))).unwrap();
        let first = blocks(&mut sampler, 2);
        sampler.update(&options(json!({"prompt": "a boat"}))).unwrap();
        let second = blocks(&mut sampler, 1);
        // In the middle of a block, an update waits for the next.
        sampler.step().unwrap();
        sampler.update(&options(json!({"prompt": "rain", "cut": cut}))).unwrap();
        let steered = Tensor::join(&[first, second, blocks(&mut sampler, 4)]);
        let last = if cut { "The scene transitions. rain" } else { "rain" };
        assert_eq!(
            steered,
            streamed(&model, json!({"prompts": ["a fox", "a fox", "a boat", "a boat", last, "rain"]}), 7)
        );
        assert!(relative_error(&steered, &streamed(&model, json!({"prompt": "a fox"}), 7)) > 0.05);
    }
}

fn a_seed_decides_the_bits_on_any_thread(device: Device) {
    let model = device.load("longlive2-tiny");
    let run = |seed: i64| streamed(&model, json!({"prompt": "a", "seed": seed}), 9);
    let [one, same, other] = std::thread::scope(|scope| {
        [1, 1, 2].map(|seed| scope.spawn(move || run(seed))).map(|thread| thread.join().unwrap())
    });
    assert!(one == same && relative_error(&one, &other) > 0.3);
    let plain =
        device.runtime(json!({"threads": 1, "graphs": false})).load(&checkpoint("longlive2-tiny"), &json!({})).unwrap();
    assert_eq!(streamed(&plain, json!({"prompt": "a", "seed": 1}), 9), one);
    assert!(
        relative_error(&streamed(&Device::Cpu.load("longlive2-tiny"), json!({"prompt": "a", "seed": 1}), 9), &one)
            < 0.02
    );
}

fn a_cancelled_step_can_be_taken_again(device: Device) {
    let (model, settings) = (
        device.load("longlive1-tiny"),
        json!({"prompts": ["a", "a", "b"], "guidance_scale": 2, "negative_prompt": "c"}),
    );
    let (mut sampler, mut results) = (model.sampler("stream", &small_stream(settings.clone())).unwrap(), Vec::new());
    let canceller = sampler.canceller();
    canceller.cancel();
    refusal(sampler.step(), abi::ERROR_CANCELLED);
    // These land anywhere in a step, or between two.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for pause in 0..60 {
                std::thread::sleep(std::time::Duration::from_micros(pause * 37 % 900));
                canceller.cancel();
            }
        });
        while results.len() < 6 {
            match sampler.step() {
                Ok(step) => results.extend(step.ready.map(|name| sampler.read(name).unwrap())),
                cancelled => drop(refusal(cancelled, abi::ERROR_CANCELLED)),
            }
        }
    });
    assert_eq!(Tensor::join(&results), streamed(&model, settings, 6));
}

fn a_reset_keeps_the_latest_prompt_and_no_cancel(device: Device) {
    let model = device.load("longlive2-tiny");
    let mut sampler = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap();
    blocks(&mut sampler, 4);
    sampler.update(&options(json!({"prompt": "b", "cut": true}))).unwrap();
    sampler.step().unwrap();
    sampler.canceller().cancel();
    sampler.reset().unwrap();
    assert_eq!(blocks(&mut sampler, 4), streamed(&model, json!({"prompt": "b"}), 4));
}

fn a_forked_cache_goes_on_as_its_sampler(device: Device) {
    let model = device.load("longlive2-tiny");
    let mut sampler = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap();
    let start = blocks(&mut sampler, 4);
    let (forked, expected) = (sampler.fork_cache("cache").unwrap(), blocks(&mut sampler, 3));
    assert_eq!(forked.describe().unwrap()["cached_frames"], json!([0, 1, 4, 5, 6, 7]));

    let mut filled = model
        .cache(&options(
            json!({"width": 64, "height": 32, "num_frame_per_block": 2, "local_attn_size": 6, "sink_size": 2}),
        ))
        .unwrap();
    for block in 0..4 {
        filled
            .append(
                &options(json!({"prompt": "a"})).with_tensor("latents", start.rows(2 * block..2 * block + 2)).unwrap(),
            )
            .unwrap();
    }
    for cache in [&forked, &forked, &filled.fork().unwrap()] {
        let mut resumed =
            model.sampler("stream", &small_stream(json!({"prompt": "a"})).with_cache("cache", cache).unwrap()).unwrap();
        assert_eq!(blocks(&mut resumed, 3), expected);
    }
}

fn threads_start_from_one_cache_at_once(device: Device) {
    let model = device.load("longlive2-tiny");
    let mut sampler = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap();
    blocks(&mut sampler, 1);
    let (cache, expected) = (sampler.fork_cache("cache").unwrap(), blocks(&mut sampler, 1));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            let (model, expected) = (&model, &expected);
            let request = small_stream(json!({"prompt": "a"})).with_cache("cache", &cache).unwrap();
            scope.spawn(move || {
                let mut samplers = [(); 8].map(|()| model.sampler("stream", &request).unwrap());
                assert_eq!(blocks(&mut samplers[7], 1), *expected);
            });
        }
    });
}

fn a_negative_cache_goes_on_under_its_own_prompt(device: Device) {
    let request = || small_stream(json!({"prompt": "a", "negative_prompt": "b", "guidance_scale": 3}));
    let model = device.load("longlive2-tiny");
    let mut sampler = model.sampler("stream", &request()).unwrap();
    blocks(&mut sampler, 1);
    let caches = ["cache", "negative_cache"].map(|name| (name, sampler.fork_cache(name).unwrap()));
    let (second, third) = (blocks(&mut sampler, 1), blocks(&mut sampler, 1));
    let resumed = caches.into_iter().fold(request(), |request, (name, mut cache)| {
        cache.append(&options(json!({})).with_tensor("latents", second.clone()).unwrap()).unwrap();
        request.with_cache(name, &cache).unwrap()
    });
    assert_eq!(blocks(&mut model.sampler("stream", &resumed).unwrap(), 1), third);
}

/// Attention sees only differences of position.
fn positions_have_no_limit(device: Device) {
    let model = device.runtime(json!({})).load(&checkpoint("longlive2-tiny"), &json!({"precision": "f32"})).unwrap();
    let at = |offset: f64| streamed(&model, json!({"prompt": "a", "temporal_offset": offset}), 4);
    assert!(relative_error(&at(1e9), &at(0.0)) < 1e-4);
}

fn a_picture_in_bytes_is_fitted(device: Device) {
    let model = device.load("longlive2-tiny");
    let first_frame = |image| {
        blocks(
            &mut model
                .sampler("stream", &small_stream(json!({"prompt": "a"})).with_tensor("image", image).unwrap())
                .unwrap(),
            1,
        )
        .rows(0..1)
    };
    let transparent = Tensor::new(&[50, 31, 4], Data::U8([9, 9, 9, 0].repeat(50 * 31)));
    let white = first_frame(Tensor::floats(&[3, 32, 64], vec![1.0; 3 * 32 * 64]));
    assert_eq!(first_frame(transparent), white);
    assert!(relative_error(&first_frame(varied(&[3, 32, 64])), &white) > 0.1);
}

#[test]
fn an_empty_prefix_makes_no_cut() {
    let model = Device::Cpu.load("longlive2-tiny");
    let (prompts, start) = (json!(["a", "The scene transitions. b"]), json!({"prompt": "a", "scene_cut_prefix": ""}));
    let uncut = streamed(&model, json!({"prompts": prompts, "scene_cut_prefix": ""}), 2);
    let cut = streamed(&model, json!({"prompts": prompts}), 2);
    assert!(uncut.rows(0..2) == cut.rows(0..2) && uncut != cut);

    let mut sampler = model.sampler("stream", &small_stream(start)).unwrap();
    blocks(&mut sampler, 1);
    sampler.update(&options(json!({"prompt": prompts[1], "cut": true}))).unwrap();
    assert_eq!(blocks(&mut sampler, 1), cut.rows(2..4));
}

#[test]
fn a_cut_keeps_the_script_and_a_cache_keeps_the_prefix() {
    let model = Device::Cpu.load("longlive2-tiny");
    let expected = streamed(&model, json!({"prompts": ["a", "The scene transitions. b", "c"]}), 3).rows(2..6);
    let mut sampler = model.sampler("stream", &small_stream(json!({"prompts": ["a", "b", "c"]}))).unwrap();
    blocks(&mut sampler, 1);
    let cache = sampler.fork_cache("cache").unwrap();
    sampler.update(&options(json!({"cut": true}))).unwrap();
    assert_eq!(blocks(&mut sampler, 2), expected);
    let resumed =
        small_stream(json!({"prompts": ["The scene transitions. b", "c"]})).with_cache("cache", &cache).unwrap();
    assert_eq!(blocks(&mut model.sampler("stream", &resumed).unwrap(), 2), expected);
}
