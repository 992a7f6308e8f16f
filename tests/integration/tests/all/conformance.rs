//! Device operations and attention backends against plain f64 versions, through the plugin in `tests/conformance`.

use rillet_integration::{BUILD, Device, assert_mentions, on_each_device, options, refusal};
use rillet_rs::{Model, Observer, Runtime, abi};
use serde_json::json;
use std::sync::Mutex;

#[derive(Default)]
struct Log(Mutex<Vec<String>>);

impl Observer for Log {
    fn log(&self, _level: i32, message: &str) {
        self.0.lock().unwrap().push(message.to_owned());
    }
}

fn load(device: Device, precision: &str, backend: Option<&str>, log: &'static Log) -> Model {
    let settings = json!({"device": device.name(), "attention": backend, "plugins": [BUILD.join("libconformance.so")]});
    let folder = tempfile::tempdir().unwrap();
    Runtime::observed(&settings, log)
        .unwrap()
        .load(folder.path(), &json!({"family": "conformance", "precision": precision}))
        .unwrap()
}

/// Gives what the runtime logged.
fn check(device: Device, operation: &str, backend: Option<&str>) -> Vec<String> {
    let (log, mut faults): (&Log, _) = (Box::leak(Box::default()), Vec::new());
    for precision in ["f32", "bf16"] {
        let results = load(device, precision, backend, log)
            .run("check", &options(json!({"operation": operation})))
            .unwrap()
            .json()
            .unwrap();
        let cases = results["cases"].as_array().unwrap();
        assert!(!cases.is_empty());
        let failed = cases
            .iter()
            .filter(|case| case["strays"] != 0 || case["error"].as_f64().unwrap() > case["limit"].as_f64().unwrap());
        faults.extend(failed.map(|case| format!("{precision}: {case}")));
    }
    assert!(faults.is_empty(), "{faults:#?}");
    log.0.lock().unwrap().clone()
}

fn requests_run_by(backend: &str, device: Device) -> usize {
    check(device, "attention", Some(backend))
        .iter()
        .filter(|message| message.ends_with(&format!("runs on `{backend}`")))
        .count()
}

macro_rules! operations {
    ($($operation:ident),*) => {
        $(fn $operation(device: Device) {
            check(device, stringify!($operation), None);
        })*
        on_each_device!($($operation),*);
    };
}

operations!(arithmetic, convolution, copy, matmul, rows, upsample);

fn general_attention(device: Device) {
    assert!(requests_run_by(device.name(), device) > 60);
}

on_each_device!(general_attention);

#[test]
#[ignore = "needs a GPU"]
fn cudnn_attention_on_cuda() {
    assert!(requests_run_by("cudnn", Device::Cuda) >= 8);
}

#[test]
fn a_panic_in_a_plugin_is_an_error() {
    let model = load(Device::Cpu, "f32", None, Box::leak(Box::default()));
    assert_mentions(&refusal(model.run("panic", &options(json!({}))), abi::ERROR_INTERNAL), &["asked to", "lib.rs"]);
    model.run("check", &options(json!({"operation": "arithmetic"}))).unwrap();
}
