//! Safe plugin code cannot reach freed, read-only or shared memory. `tests/misuse` is the plugin that tries.

use rillet_integration::{BUILD, Device, assert_mentions, on_each_device, options, refusal, varied};
use rillet_rs::abi::{ERROR_INTERNAL, ERROR_INVALID_ARGUMENT, ERROR_STATE};
use rillet_rs::{Cache, Model, Options};
use serde_json::json;
use std::path::Path;

on_each_device!(memory_is_written_only_by_who_may, what_a_call_was_lent_ends_with_it);

fn load(device: Device, folder: &Path) -> Model {
    let runtime = device.runtime(json!({"plugins": [BUILD.join("libmisuse.so")]}));
    runtime.load(folder, &json!({"family": "misuse"})).unwrap()
}

fn case(name: &str) -> Options {
    options(json!({"case": name})).with_tensor("tensor", varied(&[4])).unwrap()
}

fn assert_refused(model: &Model, cases: &[(&str, i32, &str)]) {
    for (name, code, cause) in cases {
        println!("{name}");
        assert_mentions(&refusal(model.run("try", &case(name)), *code), &[cause]);
    }
}

fn memory_is_written_only_by_who_may(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let model = load(device, folder.path());
    for allowed in ["copy an option", "write a target of a dropped store"] {
        model.run("try", &case(allowed)).unwrap();
    }
    assert_refused(
        &model,
        &[
            ("write an option", ERROR_INVALID_ARGUMENT, "read-only"),
            ("slice an option", ERROR_INTERNAL, "is borrowed"),
            ("wrap a new shape", ERROR_INTERNAL, "are no f32"),
            ("wrap a reshape", ERROR_INTERNAL, "too large"),
            ("write a target after a truncation", ERROR_STATE, "loan has ended"),
            ("write a target after a fork", ERROR_STATE, "loan has ended"),
            ("write a store that another thread reads", ERROR_STATE, "in use elsewhere"),
            ("write under a slice", ERROR_STATE, "in use elsewhere"),
            ("write after as_slice", ERROR_INVALID_ARGUMENT, "read-only"),
            ("write a broadcast", ERROR_INVALID_ARGUMENT, "read-only"),
            ("combine into a read-only tensor", ERROR_INVALID_ARGUMENT, "read-only"),
            ("use a forged cache", ERROR_STATE, "not given to this call"),
            ("restore a forged store", ERROR_STATE, "not given to this call"),
            ("return a forged store", ERROR_INTERNAL, "only saved state"),
        ],
    );
    let forger = model.cache(&options(json!({"forges": true}))).unwrap();
    assert_mentions(&refusal(forger.to_bytes(), ERROR_INTERNAL), &["did not make"]);
    if device == Device::Cuda {
        let cases = ["combine a host tensor", "multiply by a host tensor", "apply GELU to a host tensor"];
        assert_refused(&model, &cases.map(|name| (name, ERROR_INVALID_ARGUMENT, "on the host")));
    }
}

fn what_a_call_was_lent_ends_with_it(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("note.txt"), "still here").unwrap();
    {
        let first = load(device, folder.path());
        let saved = first.cache(&options(json!({}))).unwrap().to_bytes().unwrap();
        let cache = Cache::from_bytes(&first, &saved).unwrap();
        for name in ["use a cache", "keep the options", "keep the source"] {
            first.run("try", &case(name).with_cache("cache", &cache).unwrap()).unwrap();
        }
    }
    let second = load(device, folder.path());
    assert_refused(
        &second,
        &[
            ("copy a kept option", ERROR_STATE, "loan has ended"),
            ("read a kept option", ERROR_STATE, "loan has ended"),
            ("use a kept cache", ERROR_STATE, "not given to this call"),
            ("restore a kept store", ERROR_STATE, "not given to this call"),
        ],
    );
    assert_eq!(second.run("try", &case("read the kept source")).unwrap().json().unwrap()["text"], "still here");
}
