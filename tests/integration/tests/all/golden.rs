//! Every golden case, through `rillet-replay`.

use rillet_integration::{Device, SOURCE, checkpoint, program, read_json, relative_error};
use rillet_rs::read_tensors;
use std::path::{Path, PathBuf};

/// Prints each output's error, and gives those beyond their limits.
pub fn faults(case: &Path, model: &Path, device: Device, precision: &str) -> Vec<String> {
    let (name, out) = (case.file_name().unwrap().display(), tempfile::NamedTempFile::new().unwrap());
    let mut replay = program("rillet-replay");
    replay.arg(case).arg("--model").arg(model).arg("--out").arg(out.path()).args([
        "--device",
        device.name(),
        "--precision",
        precision,
    ]);
    let output = replay.output().unwrap();
    if !output.status.success() {
        return vec![format!("{name}: {}", String::from_utf8_lossy(&output.stderr))];
    }
    let [outputs, expected] = [out.path(), &case.join("expected.safetensors")]
        .map(|path| read_tensors(path, |name| !name.starts_with("probe.")).unwrap());
    let check = |(output, limits): (&String, &serde_json::Value)| {
        let (error, limit) = (relative_error(&outputs[output], &expected[output]), limits[precision].as_f64()?);
        let line = format!("{name} {output} in {precision}: {error:.2e} of {limit}");
        println!("{line}");
        (error.is_nan() || error > limit).then_some(line)
    };
    read_json(&case.join("case.json"))["outputs"].as_object().unwrap().iter().filter_map(check).collect()
}

pub fn cases() -> Vec<PathBuf> {
    let cases: Vec<_> =
        SOURCE.join("tests/golden/wan/cases").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!cases.is_empty());
    cases
}

fn replay_all(device: Device, precision: &str) {
    let replay = |case: &PathBuf| {
        faults(case, &checkpoint(read_json(&case.join("case.json"))["checkpoint"].as_str().unwrap()), device, precision)
    };
    let (cases, threads) = (cases(), std::thread::available_parallelism().unwrap().get().min(8));
    let faults: Vec<String> = std::thread::scope(|scope| {
        let share = |first| cases.iter().skip(first).step_by(threads).flat_map(replay).collect::<Vec<_>>();
        let workers: Vec<_> = (0..threads).map(|first| scope.spawn(move || share(first))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn cpu_f32() {
    replay_all(Device::Cpu, "f32");
}

#[test]
fn cpu_bf16() {
    replay_all(Device::Cpu, "bf16");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_bf16() {
    replay_all(Device::Cuda, "bf16");
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_f32() {
    replay_all(Device::Cuda, "f32");
}
