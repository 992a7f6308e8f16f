//! Checkpoints: released settings, faults in files, and the network's switches.

use rillet_integration::*;
use rillet_rs::{Model, Tensor, abi};
use serde_json::{Value as Json, json};
use std::path::Path;

fn load(device: Device, path: &Path, options: Json) -> rillet_rs::Result<Model> {
    device.runtime(json!({})).load(path, &options)
}

fn row<'a>(recipe: &'a mut Json, name: &str) -> &'a mut Json {
    network_rows(recipe).iter_mut().find(|row| row[0] == format!("model.{name}")).unwrap()
}

#[test]
fn released_checkpoints_have_their_released_settings() {
    let describe = |name| load(Device::Cpu, &checkpoint(name), json!({"parts": []})).unwrap().describe().unwrap();
    let facts =
        |model: &Json| json!(["default_task", "width", "height", "fps", "pixel_frames"].map(|name| &model[name]));
    let (second, first) = (describe("full-longlive2-5b"), describe("full-longlive1-1.3b"));
    assert_eq!(
        (facts(&second), facts(&first)),
        (json!(["stream", 1280, 704, 24, 121]), json!(["stream", 832, 480, 16, 81]))
    );
    for model in [&second, &first] {
        assert!(
            model["parts"].as_object().unwrap().values().all(|part| part["problem"].is_null()),
            "{}",
            model["parts"]
        );
    }
    assert_eq!((&first["network"]["lora"], &second["network"]["lora"]), (&json!(["lora.pt"]), &json!([])));
    assert_eq!(second["cache_bytes"], 30 * 2 * 32 * 880 * 3072 * 4u64);

    for (name, task, expected, timesteps) in [
        (
            "longlive2-tiny",
            "stream",
            json!([8, 32, 8, true, "none", "unipc", 1.0]),
            json!([999.0, 937.0, 833.0, 624.0]),
        ),
        (
            "longlive1-tiny",
            "stream",
            json!([3, 12, 3, false, "keep_sink", "renoise", 1.0]),
            json!([1000.0, 937.5, 2500.0 / 3.0, 625.0]),
        ),
        ("wan22-tiny-diffusers", "generate", json!([null, null, null, null, null, "unipc", 5.0]), json!(50)),
    ] {
        let model = Device::Cpu.load(name);
        assert_eq!(model.describe().unwrap()["default_task"], task);
        let sampler = model
            .sampler(task, &options(json!({"prompt": "a", "width": 32, "height": 32})))
            .unwrap()
            .describe()
            .unwrap();
        let names = [
            "num_frame_per_block",
            "local_attn_size",
            "sink_size",
            "multi_shot_sink",
            "recache",
            "sample_solver",
            "guidance_scale",
        ];
        assert_eq!(json!(names.map(|name| &sampler["options"][name])), expected);
        let own = sampler["timesteps"].as_array().unwrap();
        let close = |(a, b): (&Json, &Json)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-9;
        assert!(
            timesteps
                .as_array()
                .map_or(timesteps == own.len(), |list| list.len() == own.len() && list.iter().zip(own).all(close))
        );
    }
}

#[test]
fn faults_in_a_checkpoint_are_named() {
    let refused = |edit: fn(&mut Json, &mut Json), code, parts: &[&str]| {
        assert_mentions(
            &refusal(load(Device::Cpu, edited_checkpoint("longlive2-tiny", edit).path(), json!({})), code),
            parts,
        );
    };
    refused(
        |recipe, _| row(recipe, "blocks.1.norm3.bias")[0] = json!("other"),
        abi::ERROR_BAD_FILE,
        &["model_bf16.pt", "no tensor `blocks.1.norm3.bias`"],
    );
    refused(
        |recipe, _| row(recipe, "blocks.0.ffn.2.weight")[2] = json!([256, 500]),
        abi::ERROR_BAD_FILE,
        &["`blocks.0.ffn.2.weight`", "[256, 500]", "[256, 512]"],
    );
    refused(
        |recipe, _| row(recipe, "head.head.weight")[0] = json!("a.quantized_weight_values"),
        abi::ERROR_UNSUPPORTED,
        &["NVFP4"],
    );
    refused(
        |recipe, _| row(recipe, "text_embedding.0.weight")[2] = json!([256, 64]),
        abi::ERROR_BAD_FILE,
        &["umt5", "128", "model_bf16.pt", "64"],
    );
    refused(|_, config| config["image_dim"] = json!(1280), abi::ERROR_BAD_FILE, &["`image_dim`"]);
    refused(|_, config| config["num_heads"] = json!(-2), abi::ERROR_BAD_FILE, &["config.json", "`num_heads`"]);
    refused(
        |recipe, _| drop(recipe["weights"].as_array_mut().unwrap().remove(2)),
        abi::ERROR_NOT_FOUND,
        &["models_t5_umt5", "`text_encoder_file`"],
    );
    let other_vae = |recipe: &mut Json, _: &mut Json| {
        recipe["weights"][3] = read_json(&checkpoint("longlive1-tiny").join("recipe.json"))["weights"][3].take()
    };
    refused(other_vae, abi::ERROR_BAD_FILE, &["Wan2.1_VAE.pth", "16", "model_bf16.pt", "48"]);
    let not_an_adapter = load(Device::Cpu, &checkpoint("longlive2-tiny"), json!({"lora": {"file": "Wan2.2_VAE.pth"}}));
    assert_mentions(&refusal(not_an_adapter, abi::ERROR_BAD_FILE), &["Wan2.2_VAE.pth", "lora_A"]);
    assert_mentions(
        &refusal(load(Device::Cpu, tempfile::tempdir().unwrap().path(), json!({})), abi::ERROR_NOT_FOUND),
        &["no family", "wan"],
    );
}

#[test]
fn a_config_replaces_the_preset() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("settings.yaml");
    let text = "model_kwargs: {num_frame_per_block: 2, local_attn_size: 6}\ninference: {sink_size: 2, sampling_steps: 2}\nlogging: {seed: 5}
data: {image_or_video_shape: [1, 4, 48, 2, 4]}\ncheckpoints: {generator_ckpt: far/model_bf16.pt, lora_ckpt: far/lora.pt}\nadapter: {rank: 16, alpha: 32}";
    std::fs::write(&config, text).unwrap();
    let configured = load(Device::Cpu, &checkpoint("longlive2-tiny"), json!({"config": config})).unwrap();
    let by_hand =
        load(Device::Cpu, &checkpoint("longlive2-tiny"), json!({"lora": {"file": "lora.pt", "strength": 2}})).unwrap();
    let latents = blocks(&mut configured.sampler("stream", &options(json!({"prompt": "a"}))).unwrap(), 4);
    assert_eq!(latents, streamed(&by_hand, json!({"prompt": "a", "seed": 5}), 4));
    let clip = configured.sampler("generate", &options(json!({"prompt": "a"}))).unwrap().describe().unwrap();
    assert_eq!([&clip["options"]["seed"], &clip["options"]["sampling_steps"]], [5, 2]);
}

#[test]
fn the_releases_adapter_stays_unless_it_is_the_one_given() {
    let folder = edited_checkpoint("longlive1-tiny", |recipe, _| {
        let files = recipe["weights"].as_array_mut().unwrap();
        let mut other = files.iter().find(|file| file["path"] == "lora.pt").unwrap().clone();
        other["path"] = "style/lora.pt".into();
        other["tensors"].as_array_mut().unwrap().iter_mut().for_each(|row| row[4] = json!(-9));
        files.push(other);
    });
    std::fs::write(folder.path().join("files/v1.yaml"), "lora_ckpt: lora.pt\nadapter: {rank: 4}").unwrap();
    for config in [Json::Null, json!("v1.yaml")] {
        let adapters = |file: &str| {
            load(Device::Cpu, folder.path(), json!({"parts": [], "config": config, "lora": {"file": file}}))
                .unwrap()
                .describe()
                .unwrap()["network"]["lora"]
                .take()
        };
        assert_eq!(
            [adapters("style/lora.pt"), adapters("lora.pt")],
            [json!(["lora.pt", "style/lora.pt"]), json!(["lora.pt"])]
        );
    }
}

on_each_device!(conditioning_joins_the_latents);

/// `tests/python/test_switches.py` checks the maths of one pass; here a stream must give each block its own frames.
fn conditioning_joins_the_latents(device: Device) {
    let folder = edited_checkpoint("longlive2-tiny", |recipe, config| {
        row(recipe, "patch_embedding.weight")[2][1] = json!(53);
        config["in_dim"] = json!(53);
    });
    let model = load(device, folder.path(), json!({})).unwrap();
    assert_mentions(
        &refusal(model.sampler("stream", &small_stream(json!({"prompt": "a"}))), abi::ERROR_INVALID_ARGUMENT),
        &["5 channels"],
    );
    let run = |extra: Tensor| {
        blocks(
            &mut model
                .sampler("stream", &small_stream(json!({"prompt": "a"})).with_tensor("conditioning", extra).unwrap())
                .unwrap(),
            2,
        )
    };
    let extra = varied(&[6, 5, 2, 4]);
    let (one, other) = (run(extra.rows(0..4)), run(Tensor::join(&[extra.rows(0..2), extra.rows(4..6)])));
    assert!(one.rows(0..2) == other.rows(0..2) && relative_error(&one.rows(2..4), &other.rows(2..4)) > 0.05);
}
