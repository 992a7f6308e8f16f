//! Device operations and attention backends against plain f64 versions, through the plugin in `tests/conformance`.

use rillet_integration::{BUILD, Device, Log, assert_mentions, on_each_device, options, refusal};
use rillet_rs::{Model, abi};
use serde_json::{Value as Json, json};

fn load(device: Device, precision: &str, mut settings: Json) -> (Model, &'static Log) {
    settings["plugins"] = json!([BUILD.join("libconformance.so")]);
    let ((runtime, log), folder) = (device.logged_runtime(settings), tempfile::tempdir().unwrap());
    (runtime.load(folder.path(), &json!({"family": "conformance", "precision": precision})).unwrap(), log)
}

fn cases_of(model: &Model, operation: &str, light: bool) -> Vec<Json> {
    let results =
        model.run("check", &options(json!({"operation": operation, "light": light}))).unwrap().json().unwrap();
    let cases = results["cases"].as_array().unwrap();
    assert!(!cases.is_empty());
    if matches!(operation, "attention_accuracy" | "winograd") {
        println!("{results}");
    }
    cases.clone()
}

fn is_fault(case: &Json) -> bool {
    let [floor, error, limit] = ["floor", "error", "limit"].map(|name| case[name].as_f64().unwrap());
    case["strays"] != 0 || !(floor..=limit).contains(&error)
}

/// The cases of an operation that are beyond their limits.
pub fn faults_of(model: &Model, operation: &str, light: bool) -> Vec<Json> {
    cases_of(model, operation, light).into_iter().filter(is_fault).collect()
}

/// Gives what the runtime logged.
fn check(device: Device, operation: &str, settings: Json) -> Vec<String> {
    let (mut logged, mut faults) = (Vec::new(), Vec::new());
    let light = std::env::var_os("RILLET_TEST_LIGHT").is_some();
    for precision in ["f32", "bf16"].into_iter().skip(light.into()) {
        let (model, log) = load(device, precision, settings.clone());
        faults.extend(faults_of(&model, operation, light).iter().map(|case| format!("{precision}: {case}")));
        logged.append(&mut log.0.lock().unwrap());
    }
    assert!(faults.is_empty(), "{faults:#?}");
    logged
}

fn requests_run_by(backend: &str, device: Device) -> usize {
    check(device, "attention", json!({"attention_backend": backend}))
        .iter()
        .filter(|message| message.ends_with(&format!("runs on `{backend}`")))
        .count()
}

macro_rules! operations {
    ($($operation:ident),*) => {
        $(fn $operation(device: Device) {
            check(device, stringify!($operation), json!({}));
        })*
        on_each_device!($($operation),*);
    };
}

operations!(
    arithmetic,
    convolution,
    copy,
    fp8_layers,
    int8_groups,
    int8_rotation,
    matmul,
    add_norm,
    store,
    upsample,
    gather,
    qk_norm_rope,
    sampling,
    top_k_top_p,
    group_norm,
    experts,
    fp8_weights,
    int4_weights,
    attention_accuracy
);

#[test]
fn winograd_on_the_cpu() {
    check(Device::Cpu, "winograd", json!({}));
}

#[test]
#[ignore = "needs a GPU"]
fn winograd_on_cuda() {
    let (model, _) = load(Device::Cuda, "bf16", json!({}));
    assert_eq!(faults_of(&model, "winograd", false), [] as [Json; 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_plugin_calls_cublas_on_the_cores_stream() {
    check(Device::Cuda, "libraries", json!({}));
}

/// The paths of the cards that have no kernels of ours for these.
#[test]
#[ignore = "needs a GPU"]
fn library_products_on_cuda() {
    for operation in ["matmul", "convolution", "upsample"] {
        check(Device::Cuda, operation, json!({"library_products": true}));
    }
}

/// The kernels of the cards that are not Hopper.
#[test]
#[ignore = "needs a GPU"]
fn acting_as_sm_86() {
    let (model, _) = load(Device::Cuda, "bf16", json!({"act_as": "sm_86"}));
    let light = std::env::var_os("RILLET_TEST_LIGHT").is_some();
    let products = ["matmul", "convolution", "upsample", "winograd", "int8_rotation", "int8_groups"];
    for operation in products.into_iter().chain(["attention", "store", "attention_accuracy"]) {
        assert_eq!(faults_of(&model, operation, light), [] as [Json; 0], "{operation}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn experts_acting_as_sm_86() {
    for precision in ["bf16", "int8"] {
        let cases = cases_of(&load(Device::Cuda, precision, json!({"act_as": "sm_86"})).0, "experts", false);
        assert_eq!(cases.iter().any(|case| case["case"].as_str().unwrap().contains("INT8")), precision == "int8");
        assert_eq!(cases.into_iter().filter(is_fault).collect::<Vec<_>>(), [] as [Json; 0]);
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn hopper_attention_on_cuda() {
    assert!(requests_run_by("hopper", Device::Cuda) >= 30);
    assert!(
        check(Device::Cuda, "attention_accuracy", json!({}))
            .iter()
            .any(|message| message.ends_with("runs on `hopper`"))
    );
}

/// A backend need not round where it may, so the shared cases have no floors. Ours must, and bf16 loses only 0.0035.
#[test]
#[ignore = "needs a Hopper GPU"]
fn hopper_attends_in_8_bits() {
    let (model, _) = load(Device::Cuda, "bf16", json!({}));
    for (operation, mark, count) in [
        ("attention_accuracy", "Normal", 1),
        ("attention_accuracy", "Outliers", 1),
        ("attention_accuracy", "KeyMean", 1),
        ("store", "true", 5),
        ("attention", "Nothing, approximate: true", 1),
    ] {
        let mut cases = cases_of(&model, operation, false);
        cases.retain(|case| case["case"].as_str().unwrap().contains(mark));
        let is_rounded = |case: &Json| (0.01..0.0502).contains(&case["error"].as_f64().unwrap());
        assert!(cases.len() == count && cases.iter().all(is_rounded), "{cases:#?}");
    }
}

fn general_attention(device: Device) {
    assert!(requests_run_by(device.name(), device) > 60);
}

fn safe_operations_refuse_bad_tensors(device: Device) {
    let (model, _) = load(device, "f32", json!({}));
    let report = model.run("misuse", &options(json!({}))).unwrap().json().unwrap();
    assert!(report["calls"].as_u64().unwrap() > 100 && report["faults"] == json!([]), "{report:#}");
}

on_each_device!(general_attention, safe_operations_refuse_bad_tensors);

#[test]
#[ignore = "needs a GPU"]
fn cudnn_attention_on_cuda() {
    assert!(requests_run_by("cudnn", Device::Cuda) >= 8);
}

#[test]
fn a_panic_in_a_plugin_is_an_error() {
    let (model, _) = load(Device::Cpu, "f32", json!({}));
    assert_mentions(&refusal(model.run("panic", &options(json!({}))), abi::ERROR_INTERNAL), &["asked to", "lib.rs"]);
    model.run("check", &options(json!({"operation": "arithmetic"}))).unwrap();
}
