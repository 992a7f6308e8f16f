//! FloodDiffusion's streams, beyond the golden cases.

use rillet_integration::*;
use rillet_rs::abi::{ERROR_CANCELLED, ERROR_INVALID_ARGUMENT, ERROR_NOT_FOUND, ERROR_STATE};
use rillet_rs::{Model, Options, Sampler, Tensor};
use serde_json::{Value as Json, json};

on_each_device!(
    a_crowd_gets_what_each_would_alone,
    a_rejected_call_changes_nothing,
    a_snapshot_goes_on_in_another_stream,
    features_stand_for_their_string,
    text_is_computed_once,
    memory_is_flat_while_prompts_change,
    a_stream_follows_a_planned_path,
);

fn stream(model: &Model, changes: Json) -> Sampler {
    model.sampler("motion", &small_motion(changes, 1)).unwrap()
}

fn with(name: &str, tensor: Tensor) -> Options {
    options(json!({})).with_tensor(name, tensor).unwrap()
}

fn outputs(sampler: &mut Sampler, name: &str, count: usize) -> Tensor {
    Tensor::join(&(0..count).map(|_| sampler.advance().and_then(|_| sampler.read(name)).unwrap()).collect::<Vec<_>>())
}

fn a_crowd_gets_what_each_would_alone(device: Device) {
    let model = device.runtime(json!({})).load(&checkpoint("flood-tiny"), &json!({"streams_per_pass": 6})).unwrap();
    let mut kinds = vec![
        (json!({"cfg_scale": 1}), 1),
        (json!({"cfg_scale": 0}), 1),
        (json!({"cfg_scale": 0}), 3),
        (json!({}), 19),
        (json!({"precision": "bf16"}), 1),
    ];
    kinds.extend((0..6).map(|seed| {
        (json!({"seed": seed, "window": 60 + 30 * (seed % 2), "reset_history": seed > 2, "cfg_scale": 2 + seed}), 1)
    }));
    let crowd = || -> Vec<_> {
        kinds
            .iter()
            .map(|(changes, null)| model.sampler("motion", &small_motion(changes.clone(), *null)).unwrap())
            .collect()
    };
    let (mut together, mut alone) = (crowd(), crowd());
    for step in 0..50 {
        for (index, pair) in
            together.iter_mut().zip(&mut alone).enumerate().filter(|(index, _)| (step + index) % 17 == 0)
        {
            let updates = with("prompt_embeds", motion_features(3 + 4 * index, step));
            [pair.0, pair.1].into_iter().for_each(|sampler| sampler.update(&updates).unwrap());
        }
        // They join one by one, and another leads each time.
        let joined = kinds.len().min(step + 1);
        together[..joined].rotate_left(step % joined);
        let steps = Sampler::step_batch(&mut together[..joined]).unwrap();
        together[..joined].rotate_right(step % joined);
        for (index, (sampler, twin)) in together.iter_mut().zip(&mut alone).take(joined).enumerate() {
            let own = twin.step().unwrap();
            assert_eq!(steps[(index + joined - step % joined) % joined].as_ref().unwrap(), &own);
            if own.ready.is_some() {
                let error = relative_error(&sampler.read("frame").unwrap(), &twin.read("frame").unwrap());
                assert!(
                    error < if device == Device::Cpu && index != 4 { 1e-4 } else { 0.02 },
                    "stream {index} is off by {error}"
                );
            }
        }
    }
}

fn a_rejected_call_changes_nothing(device: Device) {
    let model = device.load("flood-tiny");
    let [mut sampler, mut twin] = [(); 2].map(|()| stream(&model, json!({"reset_history": true})));
    assert_mentions(&refusal(sampler.read("frame"), ERROR_STATE), &["no frame", "30"]);
    assert_eq!(outputs(&mut sampler, "frame", 2), outputs(&mut twin, "frame", 2));
    let (row, wider) = (
        |value| Tensor::floats(&[3], vec![0.0, value, 0.0]),
        stream(&model, json!({"window": 90})).fork_cache("snapshot").unwrap(),
    );
    let early = stream(&model, json!({})).fork_cache("snapshot").unwrap();
    let foreign = stream(&device.load("flood-tiny"), json!({})).fork_cache("snapshot").unwrap();
    let good = || options(json!({"replan_text": true})).with_tensor("prompt_embeds", motion_features(4, 9)).unwrap();
    for (updates, words) in [
        (good().with_tensor("roots", row(f32::NAN)), &["roots", "NaN"][..]),
        (good().with_tensor("roots", row(1e30)), &["roots", "1e30"]),
        (good().with_tensor("roots", varied(&[4])), &["roots", "rows of 3"]),
        (good().with_tensor("roots", varied(&[0, 3])), &["roots", "one or more"]),
        (good().with_tensor("path", varied(&[29, 3])), &["29 rows", "need 30"]),
        (good().with_tensor("path", varied(&[30, 3])).unwrap().with_tensor("roots", row(0.0)), &["not both"]),
        (with("path", varied(&[30, 3])).with_tensor("prompt_embeds", varied(&[0, 64])), &["prompt_embeds", "64"]),
        (with("roots", row(0.1)).with_tensor("prompt_embeds", varied(&[2, 63])), &["prompt_embeds", "64"]),
        (good().with_cache("snapshot", &wider), &["window of 90"]),
        (good().with_cache("snapshot", &foreign), &["another model"]),
        (with("prompt_embeds", varied(&[64])).with_cache("snapshot", &early), &["prompt_embeds"]),
    ] {
        assert_mentions(&refusal(sampler.update(&updates.unwrap()), ERROR_INVALID_ARGUMENT), words);
    }
    sampler.canceller().cancel();
    refusal(sampler.step(), ERROR_CANCELLED);
    assert_eq!(outputs(&mut sampler, "joints", 3), outputs(&mut twin, "joints", 3));
    assert_eq!(sampler.describe().unwrap()["history_resets"], 0);
}

#[test]
fn a_bad_start_names_its_option() {
    let model = Device::Cpu.load("flood-tiny");
    for changes in [
        json!({"window": 100}),
        json!({"cfg_scale": -1}),
        json!({"precision": "f16"}),
        json!({"text_buckets": []}),
        json!({"text_buckets": [0, 8]}),
        json!({"text_buckets": [8, 8]}),
    ] {
        let name = changes.as_object().unwrap().keys().next().unwrap().clone();
        assert_mentions(&refusal(model.sampler("motion", &small_motion(changes, 1)), ERROR_INVALID_ARGUMENT), &[&name]);
    }
}

#[test]
fn a_stream_without_noise_fails_alone() {
    let model = Device::Cpu.load("flood-tiny");
    let short = small_motion(json!({}), 1).with_tensor("noise", varied(&[1, 135])).unwrap();
    let mut samplers = [model.sampler("motion", &short).unwrap(), stream(&model, json!({}))];
    let outcomes: Vec<_> = (0..2)
        .flat_map(|_| Sampler::step_batch(&mut samplers).unwrap())
        .map(|step| step.map_err(|error| error.code).err())
        .collect();
    assert_eq!(outcomes, [None, None, Some(ERROR_STATE), None]);
    assert_eq!(samplers.map(|sampler| sampler.describe().unwrap()["steps"].clone()), [1, 2]);
}

fn a_snapshot_goes_on_in_another_stream(device: Device) {
    let model = device.load("flood-tiny");
    let mut first = stream(&model, json!({"seed": 5}));
    first.update(&with("roots", Tensor::floats(&[2, 3], vec![0.0, 0.0, 0.0, 0.02, 0.0, 0.04]))).unwrap();
    let beginning = outputs(&mut first, "joints", 3);
    let (snapshot, expected) = (first.fork_cache("snapshot").unwrap(), outputs(&mut first, "joints", 3));
    assert_eq!(snapshot.describe().unwrap()["frames"], 3);
    first.reset().unwrap();
    assert_eq!(outputs(&mut first, "joints", 3), beginning);
    drop(first);

    let resumed = |changes| {
        let request =
            options(changed(json!({"window": 60}), changes)).with_tensor("null_embeds", motion_features(1, 0)).unwrap();
        outputs(&mut model.sampler("motion", &request.with_cache("snapshot", &snapshot).unwrap()).unwrap(), "joints", 3)
    };
    assert_eq!(resumed(json!({})), expected);
    let error =
        relative_error(&resumed(json!({"precision": if device == Device::Cpu { "bf16" } else { "f32" }})), &expected);
    assert!((1e-7..0.01).contains(&error), "{error}");
}

fn features_stand_for_their_string(device: Device) {
    let (model, runtime) = (device.load("flood-tiny"), device.runtime(json!({})));
    let encode =
        |prompt| model.run("encode_text", &options(json!({"prompt": prompt}))).unwrap().tensor("embeds").unwrap();
    let [null, features] = std::thread::scope(|scope| {
        ["", "a fox runs"].map(|prompt| scope.spawn(move || encode(prompt))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(null.shape(), [1, 64]);
    let expected =
        outputs(&mut model.sampler("motion", &options(json!({"prompt": "a fox runs"}))).unwrap(), "frame", 2);

    let bare = runtime.load(&checkpoint("flood-tiny"), &json!({"text_encoder_file": "absent.pth"})).unwrap();
    let request = options(json!({"prompt": "a fox runs"})).with_tensor("prompt_embeds", features).unwrap();
    assert_mentions(&refusal(bare.sampler("motion", &request), ERROR_NOT_FOUND), &["absent.pth", "null_embeds"]);
    let mut sampler = bare.sampler("motion", &request.with_tensor("null_embeds", null).unwrap()).unwrap();
    refusal(sampler.update(&options(json!({"prompt": "a fox sits"}))), ERROR_NOT_FOUND);
    sampler.update(&options(json!({"prompt": "a fox runs"}))).unwrap();
    assert_eq!(outputs(&mut sampler, "frame", 2), expected);
}

fn text_is_computed_once(device: Device) {
    let model = device.load("flood-tiny");
    let [mut first, mut second] = [(); 2].map(|()| stream(&model, json!({})));
    for sampler in [&mut first, &mut second] {
        for step in 0..8 {
            sampler
                .update(&with("prompt_embeds", motion_features(40, step % 3)))
                .and_then(|()| sampler.step())
                .unwrap();
        }
    }
    assert_eq!([first, second].map(|sampler| sampler.describe().unwrap()["text_refreshes"].clone()), [2 + 3, 0]);
}

/// Every third frame has a prompt that was never seen, and only some frames are read.
fn run_long(device: Device, steps: usize) {
    let runtime = device.runtime(json!({}));
    let model = runtime.load(&checkpoint("flood-tiny"), &json!({"text_cache_tokens": 256})).unwrap();
    let (mut sampler, mut used) = (stream(&model, json!({"reset_history": true})), Vec::new());
    sampler.update(&with("roots", Tensor::floats(&[3], vec![0.01, 0.0, 0.04]))).unwrap();
    for step in 0..steps {
        if step % 3 == 0 && step % 200 < 120 {
            sampler.update(&with("prompt_embeds", motion_features(1 + step % 200 / 4, step))).unwrap();
        }
        sampler.step().unwrap();
        if step % 200 >= 100 {
            assert!(sampler.read("joints").unwrap().values().iter().all(|value| value.abs() < 100.0));
        }
        if step % 600 == 599 {
            used.push(runtime.describe().unwrap()["memory"]["used_bytes"].as_u64().unwrap());
        }
    }
    assert!(used.len() > 1 && used.iter().all(|bytes| *bytes == used[0]), "{used:?}");
}

fn memory_is_flat_while_prompts_change(device: Device) {
    let steps = std::env::var("RILLET_TEST_STEPS").map(|steps| steps.parse().unwrap());
    run_long(device, steps.unwrap_or(if device == Device::Cuda { 100_000 } else { 1200 }));
}

fn a_stream_follows_a_planned_path(device: Device) {
    let model = device.load("flood-tiny");
    let waypoints = json!([{"x": 5, "z": -2}, {"x": 4.6, "z": -2}, {"x": 4.6, "z": -2.4}]);
    let plan = model.run("plan_path", &options(json!({"waypoints": waypoints}))).unwrap();
    let (start, places) = (json!({"start": plan.json().unwrap()["start"]}), plan.tensor("places").unwrap());
    assert_eq!((places.shape(), &places.values()[40..]), (&[21, 2][..], &[4.6, -2.4][..]));
    let request = small_motion(start.clone(), 1).with_tensor("roots", plan.tensor("roots").unwrap()).unwrap();
    let mut sampler = model.sampler("motion", &request.with_tensor("offsets", varied(&[22, 3])).unwrap()).unwrap();
    let read = |_| sampler.advance().map(|_| ["frame", "joints"].map(|name| sampler.read(name).unwrap())).unwrap();
    let (frames, joints): (Vec<_>, Vec<_>) = (0..21).map(read).map(Into::into).unzip();

    let recover = |frames: Tensor| {
        let request = options(start.clone())
            .with_tensor("frames", frames)
            .unwrap()
            .with_tensor("offsets", varied(&[22, 3]))
            .unwrap();
        model.run("recover", &request).unwrap().tensor("joints").unwrap()
    };
    assert_eq!(recover(Tensor::join(&frames)), Tensor::join(&joints));
    let over_the_root = |(index, value): (usize, &f32)| if (9..12).contains(&(index % 138)) { 0.0 } else { *value };
    let centred = recover(Tensor::floats(
        &[21, 138],
        Tensor::join(&frames).values().iter().enumerate().map(over_the_root).collect(),
    ));
    let pelvis = centred.values().chunks(66).flat_map(|joints| [joints[0], joints[2]]).collect();
    assert!(relative_error(&Tensor::floats(&[21, 2], pelvis), &places) < 1e-6);
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_are_ready_at_the_start_and_change_no_bit() {
    let model = Device::Cuda.load("flood-tiny");
    let [mut graphed, mut plain] =
        [true, false].map(|use_graph| stream(&model, json!({"window": 90, "use_graph": use_graph})));
    assert_eq!(graphed.describe().unwrap()["graphs"]["recorded"], 3);
    assert_eq!(outputs(&mut graphed, "frame", 70), outputs(&mut plain, "frame", 70));
    let counts = |sampler: Sampler| {
        ["recorded", "steps_replayed", "steps_without"].map(|name| sampler.describe().unwrap()["graphs"][name].clone())
    };
    assert_eq!([graphed, plain].map(counts), [[3, 99, 0], [0, 0, 99]]);
}
