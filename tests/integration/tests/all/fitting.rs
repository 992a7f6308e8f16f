//! A model stays within a budget, and gives what it gives without one.

use rillet_integration::*;
use rillet_rs::{Model, Runtime, Tensor, abi};
use serde_json::{Value as Json, json};
use std::path::Path;

on_each_device!(
    streamed_layers_give_the_same_bits,
    wan_keeps_its_plan,
    the_plan_counts_the_cache_as_it_is_stored,
    the_idle_expert_leaves_the_device,
    bagel_keeps_its_plan,
    samplers_on_two_threads_share_streamed_layers,
    tiles_give_the_whole_picture,
    a_tiled_decoder_stops_allocating,
    an_absurd_request_changes_no_later_one,
    replacing_a_tensor_does_not_end_streaming,
);

const LAYERS: usize = 32;

type Run<'a> = &'a dyn Fn(&Model) -> Tensor;

/// A checkpoint whose first layer's rows are repeated, since streaming saves nothing on two layers.
fn deepened(name: &str, prefix: &str, count: &str) -> tempfile::TempDir {
    edited_checkpoint(name, |recipe, config| {
        let (rows, first) = (network_rows(recipe), format!("{prefix}.0."));
        let model: Vec<_> = rows.iter().filter(|row| row[0].as_str().unwrap().contains(&first)).cloned().collect();
        let present = config.pointer_mut(count).unwrap();
        for layer in present.as_u64().unwrap() as usize..LAYERS {
            rows.extend(model.iter().cloned().map(|mut row| {
                row[0] = row[0].as_str().unwrap().replace(&first, &format!("{prefix}.{layer}.")).into();
                row
            }));
        }
        *present = LAYERS.into();
    })
}

pub fn deep_wan() -> tempfile::TempDir {
    deepened("longlive2-tiny", "blocks", "/num_layers")
}

pub fn counter(runtime: &Runtime, name: &str) -> u64 {
    runtime.describe().unwrap()["memory"][name].as_u64().unwrap()
}

/// Gives the sampler's plan and the pictures.
fn video(model: &Model) -> (Json, Tensor) {
    let mut sampler = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap();
    let mut decoder = model.decoder(&options(json!({}))).unwrap();
    let block = |_| {
        decoder.push(&blocks(&mut sampler, 1).view()).unwrap();
        decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap().planar()
    };
    let pictures = Tensor::join(&(0..2).map(block).collect::<Vec<_>>());
    (sampler.describe().unwrap()["plan"].take(), pictures)
}

fn picture(model: &Model) -> (Json, Tensor) {
    let edit = small_image(json!({"prompt": "a", "steps": 3})).with_tensor("image", varied_picture(32, 48));
    let mut sampler = model.sampler("image", &edit.unwrap()).unwrap();
    let mut decoder = model.decoder(&options(json!({}))).unwrap();
    decoder.push(&finished(&mut sampler, "latents").view()).unwrap();
    (sampler.describe().unwrap()["plan"].take(), decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap().planar())
}

fn streamed_layers_give_the_same_bits(device: Device) {
    let painting = |model: &Model| finished(&mut model.sampler("image", &small_painting(json!({}))).unwrap(), "latent");
    let reply = |model: &Model, limit: &str| {
        let request = options(json!({"prompt": "a", limit: 4, "keep_logits": true}));
        finished(&mut model.sampler("text", &request).unwrap(), "logits")
    };
    let cases: [(&str, Json, Run); 6] = [
        ("longlive2-tiny", json!({}), &|model| video(model).1),
        ("longlive2-tiny", json!({"precision": "fp8"}), &|model| video(model).1),
        ("bagel/tiny", json!({}), &|model| picture(model).1),
        ("bagel/tiny", json!({"precision": "fp8"}), &|model| reply(model, "max_tokens")),
        ("hunyuan/tiny", json!({"expert_bits": 4}), &painting),
        ("hunyuan/tiny", json!({}), &|model| reply(model, "max_new_tokens")),
    ];
    for (name, settings, run) in cases {
        let [kept, streamed] = [false, true].map(|streams| {
            let runtime = device.runtime(json!({}));
            let settings = changed(settings.clone(), json!({"stream_layers": streams}));
            let result = run(&runtime.load(&checkpoint(name), &settings).unwrap());
            assert_eq!(counter(&runtime, "fetched_bytes") > 0, streams, "{name}");
            result
        });
        assert!(kept == streamed, "{name}");
    }
}

fn an_absurd_request_changes_no_later_one(device: Device) {
    let (folder, runtime) = (deep_wan(), device.runtime(json!({"memory_budget": 1u64 << 32})));
    let model = runtime.load(folder.path(), &json!({"parts": []})).unwrap();
    let absurd = model.sampler("stream", &small_stream(json!({"prompt": "a", "width": 16384, "height": 16384})));
    assert_mentions(&refusal(absurd, abi::ERROR_OUT_OF_MEMORY), &["KV cache and activations", "4294967296"]);
    streamed(&model, json!({"prompt": "a"}), 1);
    assert_eq!(counter(&runtime, "streamed_layer_bytes"), 0);
}

fn replacing_a_tensor_does_not_end_streaming(device: Device) {
    let model = device
        .runtime(json!({}))
        .load(&checkpoint("bagel/tiny"), &json!({"parts": [], "stream_layers": true}))
        .unwrap();
    for name in ["language_model.model.norm.weight", "language_model.model.norm_moe_gen.weight"] {
        let tensors = options(json!({})).with_tensor(name, varied(&[1])).unwrap();
        let derived = model.derive(&options(json!({})).with_map("tensors", tensors).unwrap());
        assert_mentions(&refusal(derived, abi::ERROR_UNSUPPORTED), &["while layers are streamed"]);
    }
}

fn assert_keeps_plan(device: Device, folder: &Path, settings: Json, run: fn(&Model) -> (Json, Tensor)) {
    let lazy = changed(settings, json!({"parts": []}));
    let runtime = device.runtime(json!({}));
    let (plan, expected) = run(&runtime.load(folder, &lazy).unwrap());
    let (peak, estimate) = (counter(&runtime, "peak_bytes"), plan["peak_bytes"].as_f64().unwrap());
    println!("{plan} for a peak of {peak}");
    assert!(plan["stream_layers"] == false && (0.8..1.25).contains(&(estimate / peak as f64)), "{plan} for {peak}");

    let runtime = device.runtime(json!({"memory_budget": peak * 3 / 4}));
    let model = runtime.load(folder, &lazy).unwrap();
    let (plan, out) = run(&model);
    assert!(plan["stream_layers"] == true && plan["fits"] == true, "{plan}");
    assert_close(device, &out, &expected);
    let [kept, all] = ["kept_layer_bytes", "streamed_layer_bytes"].map(|name| counter(&runtime, name));
    assert!(0 < kept && kept < all && counter(&runtime, "peak_bytes") <= peak * 3 / 4, "{kept} of {all} stay");
    drop(model);
    assert_eq!(counter(&runtime, "used_bytes"), 0);

    let runtime = device.runtime(json!({"memory_budget": peak / 50}));
    let message = refusal(runtime.load(folder, &json!({"parts": ["network"]})), abi::ERROR_OUT_OF_MEMORY);
    assert_mentions(&message, &["the weights need"]);
    assert_eq!(counter(&runtime, "peak_bytes"), 0);
}

fn wan_keeps_its_plan(device: Device) {
    assert_keeps_plan(device, deep_wan().path(), json!({"vae_file": "MG-LightVAE.pth"}), video);
}

fn the_idle_expert_leaves_the_device(device: Device) {
    let settings = json!({"width": 32, "height": 32, "pixel_frames": 5, "sample_solver": "euler", "sampling_steps": 4, "guidance_scale": 1});
    let request = options(changed(settings, json!({"timestep_shift": 5})))
        .with_tensor("prompt_embeds", varied(&[3, 128]))
        .unwrap();
    // Gives the latents, the bytes that each step of two clips fetched, and the most that was in use after a step.
    let run = |runtime: &Runtime| {
        let model =
            runtime.load(&checkpoint("wan22-t2v-a14b-tiny"), &json!({"parts": [], "stream_layers": true})).unwrap();
        let (mut fetched, mut used, mut latents) = (Vec::new(), 0, Vec::new());
        for _ in 0..2 {
            let mut sampler = model.sampler("generate", &request).unwrap();
            for _ in 0..4 {
                let before = counter(runtime, "fetched_bytes");
                sampler.step().unwrap();
                fetched.push(counter(runtime, "fetched_bytes") - before);
                used = used.max(counter(runtime, "used_bytes"));
            }
            latents.push(sampler.read("latents").unwrap());
        }
        (latents, fetched, used)
    };
    let (expected, fetched, used) = run(&device.runtime(json!({})));
    let expert = fetched[0];
    assert_eq!(fetched, [expert, 0, expert, 0, 0, 0, 0, 0]);
    // There is room for one expert. On a GPU, offloaded layers leave an eighth of the budget to the driver. The CPU reads a layer
    // from its file before that replaces another, and an expert has two, each with some vectors.
    let room = used - expert + 4096;
    let budget = if device == Device::Cpu { room + expert / 2 + (64 << 10) } else { room * 8 / 7 };
    let (latents, fetched, _) = run(&device.runtime(json!({"memory_budget": budget})));
    assert!(latents == expected);
    // That extra room can hold one of the idle expert's small layers for the prompt.
    let least = if device == Device::Cpu { expert - expert / 12 } else { expert };
    assert!(fetched.chunks(2).all(|steps| (least..=expert).contains(&steps[0]) && steps[1] == 0), "{fetched:?}");
}

/// In FP8 that depends on the card, on the attention backend and on `use_relative_rope`.
fn the_plan_counts_the_cache_as_it_is_stored(device: Device) {
    let generic = if device == Device::Cpu { "cpu" } else { "cuda" };
    for (backend, relative) in [(None, false), (None, true), (Some(generic), false)] {
        let [short, long] = [64, 1088].map(|window| {
            let runtime = device.runtime(json!({"attention_backend": backend}));
            let model = runtime
                .load(&checkpoint("longlive2-tiny"), &json!({"precision": "fp8", "parts": ["network"]}))
                .unwrap();
            let request = small_stream(json!({"local_attn_size": window, "use_relative_rope": relative, "width": 256}));
            let sampler =
                model.sampler("stream", &request.with_tensor("prompt_embeds", varied(&[3, 128])).unwrap()).unwrap();
            [
                sampler.describe().unwrap()["plan"]["peak_bytes"].as_f64().unwrap(),
                counter(&runtime, "used_bytes") as f64,
            ]
        });
        let (planned, used) = (long[0] - short[0], long[1] - short[1]);
        assert!((0.9..1.1).contains(&(planned / used)), "{backend:?}, {relative}: {planned} bytes planned for {used}");
    }
}

fn bagel_keeps_its_plan(device: Device) {
    let folder = deepened("bagel/tiny", "language_model.model.layers", "/llm_config/num_hidden_layers");
    // It would win over its copy in config.json.
    std::fs::remove_file(folder.path().join("files/llm_config.json")).unwrap();
    assert_keeps_plan(device, folder.path(), json!({}), picture);
}

fn samplers_on_two_threads_share_streamed_layers(device: Device) {
    let folder = deep_wan();
    let run = |runtime: &Runtime| {
        let settings = json!({"parts": [], "stream_layers": true, "stream_text_encoder": true});
        let model = runtime.load(folder.path(), &settings).unwrap();
        let samplers =
            [0, 1].map(|seed| model.sampler("stream", &small_stream(json!({"prompt": "a", "seed": seed}))).unwrap());
        let latents = std::thread::scope(|scope| {
            samplers
                .map(|mut sampler| scope.spawn(move || (blocks(&mut sampler, 2), sampler)))
                .map(|thread| thread.join().unwrap())
        });
        (latents.map(|(latents, _)| latents), counter(runtime, "streamed_layer_bytes"))
    };
    let roomy = device.runtime(json!({}));
    let (expected, layers) = run(&roomy);
    let tight = device.runtime(json!({"memory_budget": counter(&roomy, "peak_bytes") - layers / 4}));
    assert!(run(&tight).0 == expected && counter(&tight, "fetched_bytes") > 2 * layers);
}

fn tiles_give_the_whole_picture(device: Device) {
    for (name, channels) in [("longlive2-tiny", 48), ("longlive1-tiny", 16)] {
        let [(whole, most), (tiled, less)] = [false, true].map(|tiled| {
            let runtime = device.runtime(json!({}));
            let model = runtime.load(&checkpoint(name), &json!({"parts": []})).unwrap();
            let mut decoder = model.decoder(&options(json!({"tiled": tiled}))).unwrap();
            decoder.push(&varied(&[3, channels, 24, 6]).view()).unwrap();
            (decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap().planar(), counter(&runtime, "peak_bytes"))
        });
        assert_close(device, &tiled, &whole);
        assert!(less < most, "{name}: {less} bytes in tiles, and {most} whole");
    }
}

fn a_tiled_decoder_stops_allocating(device: Device) {
    let runtime = device.runtime(json!({}));
    let model = runtime.load(&checkpoint("longlive2-tiny"), &json!({"parts": []})).unwrap();
    let mut decoder = model.decoder(&options(json!({"tiled": true}))).unwrap();
    let [.., before, after] = [(); 4].map(|()| {
        decoder.push(&varied(&[1, 48, 8, 2]).view()).unwrap();
        decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap();
        counter(&runtime, "allocations")
    });
    assert_eq!(before, after);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn the_5b_stream_has_a_plan_for_12_gb() {
    let runtime = Device::Cuda.runtime(json!({"memory_budget": 12_000_000_000u64}));
    let model = runtime.load(&checkpoint("full-longlive2-5b"), &json!({"parts": [], "precision": "fp8"})).unwrap();
    let plan = &model.describe().unwrap()["plan"];
    assert!(plan["fits"] == true, "{plan}");
}
