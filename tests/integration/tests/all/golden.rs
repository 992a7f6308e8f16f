//! Every golden case, through `rillet-replay`.

use rillet_integration::*;
use rillet_rs::read_tensors;
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The error of each output that is checked, or what `rillet-replay` said as it failed.
pub fn errors(case: &Path, device: Device, flags: &[&str]) -> Result<BTreeMap<String, f64>, String> {
    let (description, folder) = (read_json(&case.join("case.json")), tempfile::tempdir().unwrap());
    let out = folder.path().join("out.0");
    let mut replay = program("rillet-replay");
    replay
        .arg(case)
        .arg("--model")
        .arg(checkpoint(&["family", "checkpoint"].map(|key| description[key].as_str().unwrap()).join("/")))
        .arg("--out")
        .arg(&out)
        .arg("--each-rank");
    let output = replay.args(["--device", device.name()]).args(flags).output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    let files: Vec<_> =
        folder.path().read_dir().unwrap().map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
    let ranks = flags.windows(2).find(|pair| pair[0] == "--ranks").map_or(1, |pair| pair[1].parse().unwrap());
    if files.len() != ranks || files.iter().any(|file| *file != files[0]) {
        return Err("the ranks do not end with the same bits".into());
    }
    let [outputs, expected] = [&out, &case.join("expected.safetensors")]
        .map(|path| read_tensors(path, |name| !name.starts_with("probe.")).unwrap());
    let listed = description["outputs"].as_object().unwrap();
    if let Some(name) = expected.keys().find(|name| !listed.contains_key(*name)) {
        return Err(format!("case.json has no limits for `{name}`"));
    }
    if listed.is_empty() {
        return Err("case.json has no outputs".into());
    }
    let error = |name: &String| {
        Some(relative_error(&outputs[name], &expected[name])).filter(|error| !error.is_nan()).unwrap_or(f64::INFINITY)
    };
    Ok(listed.keys().map(|name| (name.clone(), error(name))).collect())
}

/// Prints each output's error, and gives those beyond their limits. Only a limit of `null` leaves an output unchecked.
pub fn faults(case: &Path, device: Device, precision: &str, flags: &[&str]) -> Vec<String> {
    let (name, limits) = (case.file_name().unwrap().display(), &read_json(&case.join("case.json"))["outputs"]);
    let check = |(output, error): (String, f64)| {
        let limit = match limits[&output].get(precision) {
            Some(Json::Null) => return None,
            Some(Json::Number(limit)) => limit.as_f64().unwrap(),
            _ => return Some(format!("{name} {output} has no limit in {precision}")),
        };
        let line = format!("{name} {output} in {precision}: {error:.2e} of {limit}");
        println!("{line}");
        (error > limit).then_some(line)
    };
    match errors(case, device, &[&["--precision", precision], flags].concat()) {
        Ok(errors) => errors.into_iter().filter_map(check).collect(),
        Err(message) => vec![format!("{name}: {message}")],
    }
}

pub fn cases() -> Vec<PathBuf> {
    let folders = GOLDEN_SETS.map(|set| SOURCE.join("tests/golden").join(set).join("cases").read_dir().unwrap());
    let cases: Vec<_> = folders.into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    assert!(
        GOLDEN_SETS.iter().all(|set| cases.iter().any(|case| case.parent().unwrap().ends_with(format!("{set}/cases"))))
    );
    cases
}

/// Runs at most `most` at a time. `check` gives an item's faults.
pub fn check_all<T: Sync>(items: &[T], most: usize, check: impl Fn(&T) -> Vec<String> + Sync) {
    assert!(!items.is_empty());
    let threads = std::thread::available_parallelism().unwrap().get().min(most);
    let faults: Vec<String> = std::thread::scope(|scope| {
        let check = &check;
        let share = move |first| items.iter().skip(first).step_by(threads).flat_map(check).collect::<Vec<_>>();
        let workers: Vec<_> = (0..threads).map(|first| scope.spawn(move || share(first))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(faults.is_empty(), "{faults:#?}");
}

fn replay_all(device: Device, precision: &str, flags: &[&str]) {
    check_all(&cases(), 8, |case| faults(case, device, precision, flags));
}

#[test]
fn an_output_is_unchecked_only_if_its_case_says_so() {
    let (original, folder) = (SOURCE.join("tests/golden/wan/cases/forward"), tempfile::tempdir().unwrap());
    for file in ["inputs.safetensors", "expected.safetensors"] {
        std::fs::copy(original.join(file), folder.path().join(file)).unwrap();
    }
    let faults_with = |outputs: Json| {
        let case = changed(read_json(&original.join("case.json")), json!({"outputs": outputs}));
        std::fs::write(folder.path().join("case.json"), case.to_string()).unwrap();
        faults(folder.path(), Device::Cpu, "f32", &[]).concat()
    };
    assert_eq!(faults_with(json!({"velocity": {"f32": null}})), "");
    assert_mentions(&faults_with(json!({"velocity": {"f32": 1e-12}})), &["velocity in f32"]);
    for limits in [json!({"bf16": 1}), json!({"f32": "1"}), json!(1)] {
        assert_mentions(&faults_with(json!({"velocity": limits})), &["velocity has no limit in f32"]);
    }
    assert_mentions(&faults_with(json!({})), &["no limits for `velocity`"]);
}

#[test]
fn cpu_f32() {
    replay_all(Device::Cpu, "f32", &[]);
}

#[test]
fn cpu_bf16() {
    replay_all(Device::Cpu, "bf16", &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_bf16() {
    replay_all(Device::Cuda, "bf16", &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_bf16_without_graphs() {
    replay_all(Device::Cuda, "bf16", &["--set", "graphs=false"]);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_bf16_as_each_lesser_card() {
    for card in ["sm_80", "sm_86", "sm_89", "sm_120"] {
        replay_all(Device::Cuda, "bf16", &["--set", &format!("act_as={card}")]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_f32() {
    replay_all(Device::Cuda, "f32", &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_bf16_with_each_backend() {
    for backend in ["attention_backend=cuda", "attention_backend=cudnn"] {
        replay_all(Device::Cuda, "bf16", &["--set", backend, "--set", "library_products=true"]);
    }
}
