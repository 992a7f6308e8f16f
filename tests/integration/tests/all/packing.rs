//! Packed models, and the profile of stages. Both serve every family.

use rillet_integration::*;
use rillet_rs::{Model, Tensor, abi, read_tensors};
use serde_json::{Value as Json, json};
use std::path::Path;

on_each_device!(a_packed_model_gives_the_same_bits, the_first_format_still_opens, every_family_has_a_profile);

/// A checkpoint of each family, with options of loading that quantise it.
const MODELS: [(&str, &str); 3] = [
    ("wan/longlive2-tiny", r#"{"precision": "fp8", "lora": {"file": "lora.pt", "strength": 0.5}}"#),
    ("bagel/tiny", r#"{"precision": "fp8"}"#),
    ("hunyuan/tiny", r#"{"precision": "fp8", "expert_bits": 4}"#),
];

fn pictures(name: &str, model: &Model) -> Tensor {
    let latents = match name.split_once('/').unwrap().0 {
        "wan" => streamed(model, json!({"prompt": "a"}), 1),
        "bagel" => finished(&mut model.sampler("image", &small_image(json!({"prompt": "a"}))).unwrap(), "latents"),
        _ => finished(&mut model.sampler("image", &small_painting(json!({}))).unwrap(), "latents"),
    };
    let mut decoder = model.decoder(&options(json!({}))).unwrap();
    decoder.push(&latents.view()).unwrap();
    decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap().planar()
}

fn pack(device: Device, model: &Path, load: &Json, to: &Path) {
    let settings =
        load.as_object().unwrap().iter().flat_map(|(name, value)| ["--set".into(), format!("{name}={value}")]);
    succeed(
        program("rillet").arg("pack").arg(model).arg("-o").arg(to).args(["--device", device.name()]).args(settings),
    );
}

fn a_packed_model_gives_the_same_bits(device: Device) {
    for (name, load) in MODELS {
        let (folder, runtime, load): (_, _, Json) =
            (tempfile::tempdir().unwrap(), device.runtime(json!({})), serde_json::from_str(load).unwrap());
        let (first, moved) = (folder.path().join("first"), folder.path().join("moved"));
        pack(device, &checkpoint(name), &load, &first);
        std::fs::rename(first, &moved).unwrap();
        assert_eq!(
            pictures(name, &runtime.load(&moved, &json!({})).unwrap()),
            pictures(name, &runtime.load(&checkpoint(name), &load).unwrap()),
            "{name}"
        );
        let unquantised = runtime.load(&moved, &json!({"precision": "bf16", "parts": "network"}));
        assert_mentions(&refusal(unquantised, abi::ERROR_INVALID_ARGUMENT), &["pack the original model again"]);
    }
}

#[test]
fn packed_weights_keep_their_adapters() {
    let source = adapted_checkpoint("hunyuan/tiny", &[("model.layers.1.mlp.experts.2.gate_and_up_proj", [256, 256])]);
    let (folder, runtime) = (tempfile::tempdir().unwrap(), Device::Cpu.runtime(json!({})));
    let load = json!({"expert_bits": 8, "lora": {"file": "a.safetensors"}});
    pack(Device::Cpu, source.path(), &load, folder.path());
    // The precision was not chosen, so it is left to the device that loads it.
    assert_eq!(
        read_json(&folder.path().join("packed.json"))["options"],
        changed(load.clone(), json!({"family": "hunyuan"}))
    );
    assert_eq!(
        pictures("hunyuan/", &runtime.load(folder.path(), &json!({})).unwrap()),
        pictures("hunyuan/", &runtime.load(source.path(), &load).unwrap())
    );
    for other in
        [json!({"lora": []}), json!({"lora": {"file": "a.safetensors", "strength": 2}}), json!({"expert_bits": 4})]
    {
        assert_mentions(
            &refusal(runtime.load(folder.path(), &other), abi::ERROR_INVALID_ARGUMENT),
            &["experts.", "was packed with another"],
        );
    }
}

#[test]
fn packing_spoils_nothing() {
    let (folder, runtime, model) =
        (tempfile::tempdir().unwrap(), Device::Cpu.runtime(json!({})), checkpoint("hunyuan/tiny"));
    let (packed, entries) = (folder.path().join("packed"), || folder.path().read_dir().unwrap().count());
    refusal(runtime.pack(&model, &json!({"expert_bits": 5}), &packed), abi::ERROR_INVALID_ARGUMENT);
    assert_eq!(entries(), 0);
    runtime.pack(&model, &json!({"expert_bits": 4}), &packed).unwrap();
    assert_mentions(&refusal(runtime.pack(&model, &json!({}), &packed), abi::ERROR_INVALID_ARGUMENT), &["exists"]);
    assert_mentions(
        &refusal(runtime.pack(&packed, &json!({}), &folder.path().join("again")), abi::ERROR_INVALID_ARGUMENT),
        &["packed already"],
    );
    assert!(entries() == 1 && runtime.load(&packed, &json!({})).is_ok());
    let manifest = packed.join("packed.json");
    assert_eq!(
        packed.join("weights-00001.safetensors").metadata().unwrap().permissions(),
        manifest.metadata().unwrap().permissions()
    );
    std::fs::write(&manifest, changed(read_json(&manifest), json!({"format": 2})).to_string()).unwrap();
    assert_mentions(&refusal(runtime.load(&packed, &json!({})), abi::ERROR_UNSUPPORTED), &["format is 2"]);
}

/// The folder was written once, and must never be written again.
fn the_first_format_still_opens(device: Device) {
    let folder = SOURCE.join("tests/formats/packed-1");
    let request = options(json!({"prompt": "a", "system_prompt": "", "max_new_tokens": 1, "keep_logits": true}));
    let logits = finished(
        &mut device.runtime(json!({})).load(&folder, &json!({})).unwrap().sampler("text", &request).unwrap(),
        "logits",
    );
    assert!(
        relative_error(&logits, &read_tensors(&folder.join("expected.safetensors"), |_| true).unwrap()["logits"])
            < 0.02
    );
}

fn every_family_has_a_profile(device: Device) {
    for (name, _) in MODELS {
        let runtime = device.runtime(json!({"profile": true}));
        pictures(name, &runtime.load(&checkpoint(name), &json!({})).unwrap());
        let description = runtime.describe().unwrap();
        let peak = |stage: &Json| stage["peak_bytes"].as_u64().unwrap();
        let stages = description["profile"].as_object().unwrap();
        assert!(
            stages.len() >= 4 && stages.contains_key("load") && stages["decode"]["count"].as_u64() >= Some(1),
            "{stages:?}"
        );
        assert!(
            stages
                .values()
                .all(|stage| stage["seconds"].as_f64() > Some(0.0) && peak(stage) <= peak(&description["memory"]))
        );
        assert!(peak(&stages["decode"]) > 0);
    }
    assert!(device.runtime(json!({})).describe().unwrap()["profile"].is_null());
}
