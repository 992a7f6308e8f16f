//! What those who train BAGEL need: their own scheduler, log-probabilities, and new weights. Also its step caches and FP8.

use crate::golden;
use rillet_integration::*;
use rillet_rs::{Model, Options, Tensor, abi};
use serde_json::{Value as Json, json};

on_each_device!(
    the_caller_can_be_the_scheduler,
    a_given_transition_has_its_log_probability,
    a_given_token_has_its_log_probability,
    replaced_tensors_equal_a_reload,
    step_caches_skip_only_what_their_rules_say,
    bagel_in_fp8_stays_close,
);

fn the_caller_can_be_the_scheduler(device: Device) {
    let model = device.load("tiny");
    let request = || {
        small_image(json!({"prompt": "a", "trajectory": true, "frozen": [1]}))
            .with_tensor("noise", varied(&[6, 64]))
            .unwrap()
    };
    let drive = |pace: f32| {
        let mut sampler = model.sampler("image", &request()).unwrap();
        let times = [sampler.read("timesteps").unwrap().values(), &[0.0]].concat();
        for pair in times.windows(2) {
            let x = sampler.read("latent").unwrap();
            let v = sampler.step().and_then(|_| sampler.read("velocity")).unwrap();
            let next = x.values().iter().zip(v.values()).map(|(x, v)| x - pace * (pair[0] - pair[1]) * v).collect();
            sampler
                .update(
                    &options(json!({"log_prob": pair[0]}))
                        .with_tensor("latent", Tensor::floats(x.shape(), next))
                        .unwrap(),
                )
                .unwrap();
        }
        assert_eq!(sampler.read("log_probs").unwrap().values(), &times[..3]);
        assert_eq!(sampler.read("latent").unwrap().rows(1..2), varied(&[6, 64]).rows(1..2));
        assert_eq!(sampler.read("trajectory_latents").unwrap().rows(3..4), sampler.read("latents").unwrap());
        sampler.read("trajectory").unwrap()
    };
    let own = finished(&mut model.sampler("image", &request()).unwrap(), "trajectory");
    assert_close(device, &drive(1.0), &own);
    assert!(relative_error(&drive(0.5), &own) > 0.1);
}

fn a_given_transition_has_its_log_probability(device: Device) {
    let (model, request) = (device.load("tiny"), |seed: i64| {
        small_image(json!({"prompt": "a", "seed": seed, "trajectory": true, "sde": {"noise_level": 0.7}}))
    });
    let mut rollout = model.sampler("image", &request(1)).unwrap();
    let (path, expected) = (finished(&mut rollout, "trajectory"), rollout.read("log_probs").unwrap());
    let at = |members: Json, step: usize| {
        options(members)
            .with_tensor("latent", Tensor::floats(&[6, 64], path.rows(step..step + 1).values().to_vec()))
            .unwrap()
    };
    let mut judge = model.sampler("image", &request(2)).unwrap();
    for (step, next, matches) in [(2, 3, true), (0, 1, true), (1, 1, false)] {
        judge.update(&at(json!({"step": step}), step)).unwrap();
        judge.step().and_then(|_| judge.update(&at(json!({}), next))).unwrap();
        let gap = (judge.read("log_probs").unwrap().values()[step] - expected.values()[step]).abs();
        assert_eq!(gap < 1e-4, matches, "step {step}: {gap}");
    }
    let frozen = small_image(json!({"frozen": [0, 4], "sde": {"noise_level": 0.7}}))
        .with_tensor("noise", varied(&[6, 64]))
        .unwrap();
    let mut own = model.sampler("image", &frozen).unwrap();
    let (next, expected) = (finished(&mut own, "latent"), own.read("log_probs").unwrap());
    own.update(&options(json!({})).with_tensor("latent", next).unwrap()).unwrap();
    assert!(relative_error(&own.read("log_probs").unwrap(), &expected) < 1e-5);
    assert_mentions(&refusal(judge.update(&options(json!({"step": 3}))), abi::ERROR_INVALID_ARGUMENT), &["below 3"]);
}

fn a_given_token_has_its_log_probability(device: Device) {
    let request =
        json!({"prompt": "a", "forced_tokens": [5, 300], "max_tokens": 4, "temperature": 0.5, "keep_logits": true});
    let mut sampler = device.load("tiny").sampler("text", &options(request)).unwrap();
    let (logits, tokens) = (finished(&mut sampler, "logits"), sampler.read("tokens").unwrap());
    assert_eq!(tokens.integers()[..2], [5, 300]);
    let log_prob = |(row, token): (&[f32], &i64)| {
        2.0 * row[*token as usize] - row.iter().map(|logit| (2.0 * logit).exp()).sum::<f32>().ln()
    };
    let expected =
        Tensor::floats(tokens.shape(), logits.values().chunks(512).zip(tokens.integers()).map(log_prob).collect());
    assert!(relative_error(&sampler.read("token_log_probs").unwrap(), &expected) < 1e-5);
}

fn replaced_tensors_equal_a_reload(device: Device) {
    let layer = "language_model.model.layers.1";
    let rounds = [
        [
            format!("{layer}.self_attn.k_proj.weight"),
            format!("{layer}.mlp_moe_gen.up_proj.weight"),
            "llm2vae.bias".into(),
        ],
        [
            format!("{layer}.self_attn.v_proj.bias"),
            format!("{layer}.mlp_moe_gen.gate_proj.weight"),
            format!("{layer}.input_layernorm.weight"),
        ],
    ];
    // A recipe's tensor with next to no spread is its centre.
    const VALUE: f32 = 0.015625;
    let mut shapes = std::collections::HashMap::new();
    let edited = edited_checkpoint("tiny", |recipe, _| {
        for row in
            network_rows(recipe).iter_mut().filter(|row| rounds.as_flattened().iter().any(|name| row[0] == *name))
        {
            (row[3], row[4]) = (json!(VALUE), json!(-100));
            shapes.insert(
                row[0].as_str().unwrap().to_owned(),
                serde_json::from_value::<Vec<usize>>(row[2].clone()).unwrap(),
            );
        }
    });
    let replacing = |tensors: Options| options(json!({})).with_map("tensors", tensors).unwrap();
    let derive = |model: &Model, names: &[String]| {
        let filled = |name: &String| Tensor::floats(&shapes[name], vec![VALUE; shapes[name].iter().product()]);
        model
            .derive(&replacing(
                names.iter().fold(options(json!({})), |all, name| all.with_tensor(name, filled(name)).unwrap()),
            ))
            .unwrap()
    };
    let paint = |model: &Model| {
        finished(&mut model.sampler("image", &small_image(json!({"prompt": "a", "width": 96}))).unwrap(), "latent")
    };
    for precision in [if device == Device::Cpu { "f32" } else { "bf16" }, "fp8"] {
        let (runtime, load) = (device.runtime(json!({})), json!({"precision": precision}));
        let (model, used) = (runtime.load(&checkpoint("tiny"), &load).unwrap(), || {
            runtime.describe().unwrap()["memory"]["used_bytes"].as_u64().unwrap()
        });
        let (original, before) = (paint(&model), used());
        let derived = derive(&derive(&model, &rounds[0]), &rounds[1]);
        assert!(used() - before < before / 2, "{} bytes, then {}", before, used());
        assert_eq!(paint(&model), original);

        let misshapen = replacing(options(json!({})).with_tensor("llm2vae.bias", varied(&[3])).unwrap());
        assert_mentions(&refusal(model.derive(&misshapen), abi::ERROR_INVALID_ARGUMENT), &["`llm2vae.bias`", "[64]"]);
        let misnamed = replacing(options(json!({})).with_tensor("llm2vae.bais", varied(&[64])).unwrap());
        assert_mentions(&model.derive(&misnamed).err().unwrap().message, &["did you mean `llm2vae.bias`"]);
        drop(model);
        let out = paint(&derived);
        assert_eq!(out, paint(&runtime.load(edited.path(), &load).unwrap()));
        assert!(relative_error(&out, &original) > 0.05);
    }
}

fn step_caches_skip_only_what_their_rules_say(device: Device) {
    let model = device.load("tiny");
    let run = |cache: Json| {
        // Guidance begins at the third step.
        let mut sampler = model
            .sampler(
                "image",
                &small_image(json!({"prompt": "a", "steps": 8, "cfg_interval": [0, 0.9], "cache": cache})),
            )
            .unwrap();
        let latent = finished(&mut sampler, "latent");
        sampler.reset().unwrap();
        assert_eq!(finished(&mut sampler, "latent"), latent);
        (latent, sampler.read("reused").unwrap().integers().to_vec())
    };
    let (plain, _) = run(Json::Null);
    // The no-image branch counts its own passes, even where it equals main.
    let taylor = json!({"kind": "taylor", "warmup": 2});
    let request = small_image(json!({"prompt": "a", "steps": 8, "cfg_interval": [0, 0.9], "cache": taylor}));
    let apart = request.with_cache("no_image_context", &model.cache(&options(json!({}))).unwrap()).unwrap();
    assert_eq!(finished(&mut model.sampler("image", &apart).unwrap(), "latent"), run(taylor).0);
    for never in [
        json!({"kind": "taylor", "interval": 1}),
        json!({"kind": "blocks", "threshold": 0, "last": 1}),
        json!({"kind": "tea", "threshold": 0}),
    ] {
        let (latent, reused) = run(never);
        assert_close(device, &latent, &plain);
        assert_eq!(reused, [0; 7]);
    }
    assert_eq!(run(json!({"kind": "taylor", "warmup": 2, "interval": 2})).1, [0, 0, 1, 0, 1, 0, 1]);
    assert_eq!(run(json!({"kind": "blocks", "warmup": 1, "threshold": 9, "max_run": 2})).1, [0, 1, 0, 1, 1, 0, 1]);
    assert_eq!(run(json!({"kind": "tea", "threshold": 1e9})).1, [0, 1, 0, 1, 1, 1, 1]);
}

fn bagel_in_fp8_stays_close(device: Device) {
    // bf16 is off by 0.013 at most, so the lower bounds show that FP8 ran.
    for (name, output, range) in [
        ("t2i-global", "latent", 0.03..0.062),
        ("t2i-text-channel", "latent", 0.04..0.08),
        ("edit", "latent", 0.06..0.12),
        ("text", "logits", 0.05..0.11),
    ] {
        // The tokens are given, since a different one would change all the later logits.
        let case = SOURCE.join("tests/golden/bagel/cases").join(name);
        let forced = rillet_rs::read_tensors(&case.join("expected.safetensors"), |name| name == "tokens").unwrap();
        let forced = forced.get("tokens").map(|tokens| format!("--set=forced_tokens={:?}", tokens.integers()));
        let flags: Vec<_> = ["--precision", "fp8"].into_iter().chain(forced.as_deref()).collect();
        let error = golden::errors(&case, device, &flags).unwrap()[output];
        println!("{name}: {error:.4}");
        assert!(range.contains(&error), "{name}: {error}");
    }
}
