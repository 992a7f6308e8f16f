//! HunyuanImage-3's images: steps in parts and in batches, fewer bits, and what it refuses.

use crate::golden;
use rillet_integration::*;
use rillet_rs::{Model, Options, Sampler, Tensor, abi};
use serde_json::{Value as Json, json};

on_each_device!(
    unlike_requests_share_a_pass,
    a_caller_can_be_the_scheduler,
    fewer_bits_stay_close,
    a_model_that_cannot_fit_is_refused,
    the_command_line_makes_pictures_and_text
);

fn latent(model: &Model, request: &Options) -> Tensor {
    finished(&mut model.sampler("image", request).unwrap(), "latent")
}

fn unlike_requests_share_a_pass(device: Device) {
    let runtime = device.runtime(json!({"profile": true}));
    let model = runtime.load(&checkpoint("hunyuan/tiny"), &json!({})).unwrap();
    let requests = [
        small_painting(json!({"steps": 3})),
        small_painting(json!({"width": 64, "height": 200, "guidance_scale": 1, "prompt": "a boat", "seed": 1})),
        small_painting(json!({"steps": 3, "seed": 2})).with_tensor("image", varied_picture(50, 110)).unwrap(),
    ];
    let mut samplers = requests.each_ref().map(|request| model.sampler("image", request).unwrap());
    samplers[2].canceller().cancel();
    let codes = |steps: Vec<rillet_rs::Result<_>>| {
        steps.into_iter().map(|step| step.err().map(|error| error.code)).collect::<Vec<_>>()
    };
    let outcomes: Vec<_> = (0..4).map(|_| codes(Sampler::step_batch(&mut samplers).unwrap())).collect();
    let (cancelled, ended) = (Some(abi::ERROR_CANCELLED), Some(abi::ERROR_STATE));
    assert_eq!(outcomes, [[None, None, cancelled], [None; 3], [None, ended, None], [ended, ended, None]]);
    assert_eq!(runtime.describe().unwrap()["profile"]["denoising pass"]["count"], 4);
    for (sampler, request) in samplers.iter_mut().zip(&requests) {
        assert_close(device, &sampler.read("latent").unwrap(), &latent(&model, request));
    }
}

fn a_caller_can_be_the_scheduler(device: Device) {
    let model = device.load("hunyuan/tiny-distil");
    let (plain, mut sampler) = (
        latent(&model, &small_painting(json!({}))),
        model.sampler("image", &small_painting(json!({"separate_advance": true}))).unwrap(),
    );
    let (first, sigmas) = (sampler.read("latent").unwrap(), sampler.read("sigmas").unwrap());
    let update = |sampler: &mut Sampler, name, tensor: Tensor| {
        sampler.update(&options(json!({})).with_tensor(name, tensor).unwrap())
    };
    assert_mentions(&refusal(update(&mut sampler, "velocity", first.clone()), abi::ERROR_STATE), &["separate_advance"]);
    assert_eq!(finished(&mut sampler, "latent"), plain);
    sampler.reset().unwrap();
    for pair in sigmas.values().windows(2) {
        assert_eq!(sampler.step().unwrap().ready, Some("velocity"));
        let [x, velocity] = ["latent", "velocity"].map(|name| sampler.read(name).unwrap());
        let next = x.values().iter().zip(velocity.values()).map(|(x, velocity)| x + (pair[1] - pair[0]) * velocity);
        update(&mut sampler, "latent", Tensor::floats(x.shape(), next.collect())).unwrap();
        assert_eq!(sampler.step().unwrap().done, pair[1] == 0.0);
    }
    assert_close(device, &sampler.read("latent").unwrap(), &plain);
    sampler.update(&options(json!({"step": 0})).with_tensor("latent", first.clone()).unwrap()).unwrap();
    sampler.step().unwrap();
    update(&mut sampler, "velocity", Tensor::floats(first.shape(), vec![0.0; first.values().len()])).unwrap();
    sampler.step().unwrap();
    assert_eq!(sampler.read("latent").unwrap(), first);
}

#[test]
fn tea_cache_reuses_the_last_velocity() {
    let runtime = Device::Cpu.runtime(json!({"profile": true}));
    let model = runtime.load(&checkpoint("hunyuan/tiny"), &json!({})).unwrap();
    let request = |steps: usize, threshold: f64| {
        small_painting(json!({"steps": steps, "cache": {"kind": "tea", "threshold": threshold}}))
    };
    let mut sampler = model.sampler("image", &request(4, 1e9)).unwrap();
    assert_eq!(finished(&mut sampler, "reused").integers(), [0, 1, 1, 1]);
    assert_eq!(runtime.describe().unwrap()["profile"]["denoising pass"]["count"], 1);
    assert_close(Device::Cpu, &sampler.read("latent").unwrap(), &latent(&model, &small_painting(json!({"steps": 1}))));
    assert_eq!(latent(&model, &request(2, 0.0)), latent(&model, &small_painting(json!({}))));
}

fn fewer_bits_stay_close(device: Device) {
    for name in ["forward", "text-image"] {
        let error = |precision: &str, bits: u8| {
            let flags = ["--precision", precision, "--set", &format!("expert_bits={bits}")];
            golden::errors(&SOURCE.join("tests/golden/hunyuan/cases").join(name), device, &flags)
                .unwrap()
                .into_values()
                .fold(0.0, f64::max)
        };
        let errors @ [plain, eight, four, all_eight, _] =
            [("bf16", 16), ("bf16", 8), ("bf16", 4), ("fp8", 8), ("fp8", 4)]
                .map(|(precision, bits)| error(precision, bits));
        println!("{name}: {errors:.4?}");
        // Four bits change each weight by a tenth, and FP8 by a fortieth.
        let ranges = [0.0..0.016, 0.016..0.035, 0.045..0.075, 0.045..0.08, 0.07..0.1];
        assert!(plain < eight && eight < four && eight < all_eight, "{name}: {errors:?}");
        assert!(errors.iter().zip(ranges).all(|(error, range)| range.contains(error)), "{name}: {errors:?}");
    }
}

fn a_model_that_cannot_fit_is_refused(device: Device) {
    let refused = |budget: u64, load: Json| {
        let runtime = device.runtime(json!({"memory_budget": budget}));
        let model = runtime.load(&checkpoint("hunyuan/tiny"), &changed(json!({"parts": []}), load)).unwrap();
        let message = refusal(
            model.sampler("text", &options(json!({"prompt": "a", "system_prompt": ""}))),
            abi::ERROR_OUT_OF_MEMORY,
        );
        assert_eq!(runtime.describe().unwrap()["memory"]["allocations"], 0);
        message
    };
    assert_mentions(
        &refused(5_000_000, json!({})),
        &["the model needs", "5.0 MB is free", "would fit with `expert_bits=8`", "or `expert_bits=4`"],
    );
    assert_mentions(&refused(1_000_000, json!({})), &["even with `expert_bits=4`"]);
    assert_mentions(&refused(1_000_000, json!({"expert_bits": 4})), &["no smaller"]);
    let released =
        device.runtime(json!({"memory_budget": 80_000_000_000u64})).load(&checkpoint("full-instruct"), &json!({}));
    assert_mentions(&refusal(released, abi::ERROR_OUT_OF_MEMORY), &["needs 161.9 GB", "`expert_bits=4`"]);
}

#[test]
fn bad_requests_are_refused() {
    let model = Device::Cpu.load("hunyuan/tiny");
    let with_picture = |request: Options, (height, width)| {
        request
            .with_item("items", options(json!({})).with_tensor("image", varied_picture(height, width)).unwrap())
            .unwrap()
    };
    let plain = || small_painting(json!({}));
    for (request, cause) in [
        ([(8, 8); 4].into_iter().fold(plain(), with_picture), "4 images; the most is 3"),
        (with_picture(plain(), (1, 65)), "65x1 is too narrow"),
        (plain().with_tensor("noise", varied(&[16, 8, 8])).unwrap(), "[16, 16, 16]"),
        (small_painting(json!({"prompt": "1".repeat(22_700)})), "limit is 22800"),
        (small_painting(json!({"prompt": "1".repeat(2_000_000)})), "bytes is too long"),
        (small_painting(json!({"auto_size": true, "width": 64})), "either a size or `auto_size`"),
        (small_painting(json!({"sigmas": [1]})), "one more than the steps"),
        (small_painting(json!({"items": [{}]})), "item 0 must have either"),
    ] {
        assert_mentions(&refusal(model.sampler("image", &request), abi::ERROR_INVALID_ARGUMENT), &[cause]);
    }
    for (key, value, code) in [
        ("use_mla", json!(true), abi::ERROR_UNSUPPORTED),
        ("moe_topk", json!([3]), abi::ERROR_BAD_FILE),
        ("num_experts", json!(0), abi::ERROR_BAD_FILE),
    ] {
        let folder = edited_checkpoint("hunyuan/tiny", |_, config| config[key] = value);
        assert_mentions(
            &refusal(Device::Cpu.runtime(json!({})).load(folder.path(), &json!({})), code),
            &["config.json", key],
        );
    }
    assert_mentions(
        &refusal(
            Device::Cpu.runtime(json!({})).load(&checkpoint("hunyuan/tiny"), &json!({"expert_bits": 6})),
            abi::ERROR_INVALID_ARGUMENT,
        ),
        &["4, 8 or 16"],
    );
}

#[test]
fn pixels_go_to_the_nearest_byte() {
    let mut decoder = Device::Cpu.load("hunyuan/tiny").decoder(&options(json!({}))).unwrap();
    (0..2).for_each(|_| decoder.push(&varied(&[1, 16, 3, 2]).view()).unwrap());
    let floats = decoder
        .take(abi::FORMAT_RGB32F)
        .unwrap()
        .unwrap()
        .bytes
        .as_chunks()
        .0
        .iter()
        .map(|bytes| f32::from_le_bytes(*bytes))
        .collect::<Vec<_>>();
    let expected: Vec<u8> = floats.iter().map(|value| (255.0 * (value / 2.0 + 0.5)).round() as u8).collect();
    assert_eq!(decoder.take(abi::FORMAT_RGB8).unwrap().unwrap().bytes, expected);
}

fn the_command_line_makes_pictures_and_text(device: Device) {
    let (folder, model) = (tempfile::tempdir().unwrap(), device.load("hunyuan/tiny"));
    let run = |arguments: &str| {
        let common = ["-p", "fox", "--seed", "3", "--set", "system_prompt=Draw.", "--device", device.name(), "-m"];
        succeed(
            program("rillet")
                .current_dir(folder.path())
                .args(arguments.split(' '))
                .args(common)
                .arg(checkpoint("hunyuan/tiny")),
        )
    };
    let report =
        run("image --size 140x110 --steps 2 --guidance 3 --set max_new_tokens=4 --set profile=true -o out.safetensors")
            .stderr;
    assert_mentions(
        &String::from_utf8_lossy(&report),
        &["thought: ", "144x112", "denoising pass", "decode", "GB at the peak"],
    );
    let request = json!({"prompt": "fox", "seed": 3, "system_prompt": "Draw."});
    let image = changed(
        request.clone(),
        json!({"width": 140, "height": 110, "steps": 2, "guidance_scale": 3, "max_new_tokens": 4}),
    );
    let written = rillet_rs::read_tensors(&folder.path().join("out.safetensors"), |_| true).unwrap();
    assert_eq!(written["latents"], finished(&mut model.sampler("image", &options(image)).unwrap(), "latents"));
    run("image --steps 1 --set bot_task=image --set tiled=true -o first.png");
    run("image --steps 1 --set bot_task=image --image first.png -o second.jpg");
    let reply = finished(
        &mut device
            .load("hunyuan/tiny")
            .sampler("text", &options(changed(request, json!({"max_new_tokens": 9}))))
            .unwrap(),
        "reply",
    );
    assert_eq!(run("text --max-tokens 9").stdout, [reply.bytes(), b"\n"].concat());
}
