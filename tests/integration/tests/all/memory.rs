//! Memory does not grow with the length of a stream, or with the number of runs.

use rillet_integration::{Device, checkpoint, on_each_device, options, small_motion, small_stream, succeed};
use rillet_rs::abi;
use serde_json::json;
use std::process::Command;

on_each_device!(memory_is_flat, runs_leave_nothing_behind);

/// The allocator's free lists move a little; one lost tensor descriptor a block would be more.
const HEAP_SLACK: usize = 64 << 10;

fn heap_bytes() -> usize {
    // SAFETY: it only reads the allocator's counters.
    let counters = unsafe { libc::mallinfo2() };
    counters.uordblks + counters.hblkhd
}

/// The heap is the whole process's, so a test runs again alone. Gives whether that has been done.
fn has_run_alone(test: &str, device: Device) -> bool {
    if std::env::var_os("RILLET_TEST_ALONE").is_some() {
        return false;
    }
    let (name, mut alone) =
        (format!("memory::{test}::{}", device.name()), Command::new(std::env::current_exe().unwrap()));
    alone
        .args(["--exact", &name, "--include-ignored", "--nocapture"])
        .env("RILLET_TEST_ALONE", "1")
        .env("RILLET_TEST_BUILD", &*rillet_integration::BUILD);
    let report = String::from_utf8(succeed(&mut alone).stdout).unwrap();
    println!("{report}");
    assert!(report.contains("1 passed"));
    true
}

fn runs_leave_nothing_behind(device: Device) {
    if has_run_alone("runs_leave_nothing_behind", device) {
        return;
    }
    let run = |cycles: usize| {
        for _ in 0..cycles / 50 {
            let runtime = device.runtime(json!({}));
            for _ in 0..50 {
                let model = runtime.load(&checkpoint("flood-tiny"), &json!({})).unwrap();
                model.sampler("motion", &small_motion(json!({}), 1)).unwrap().step().unwrap();
            }
            assert_eq!(runtime.describe().unwrap()["memory"]["used_bytes"], 0);
        }
        // A runtime's threads end a moment after it.
        let is_ours = |task: std::fs::DirEntry| {
            std::fs::read(task.path().join("comm")).is_ok_and(|name| name.starts_with(b"rillet"))
        };
        while std::fs::read_dir("/proc/self/task").unwrap().flatten().any(is_ours) {
            std::thread::yield_now();
        }
        (heap_bytes(), std::fs::read_dir("/proc/self/fd").unwrap().count())
    };
    let (early, late) = (run(100), run(1000));
    println!("heap bytes and open files after 100 cycles: {early:?}; after 1000 more: {late:?}");
    assert!(late.0 <= early.0 + HEAP_SLACK && late.1 == early.1);
}

fn memory_is_flat(device: Device) {
    if has_run_alone("memory_is_flat", device) {
        return;
    }
    let runtime = device.runtime(json!({}));
    let model = runtime.load(&checkpoint("longlive2-tiny"), &json!({"vae_file": "MG-LightVAE.pth"})).unwrap();
    let settings = json!({"prompt": "a", "width": 32, "num_frame_per_block": 1, "local_attn_size": 3, "sink_size": 1});
    let (mut sampler, mut decoder) =
        (model.sampler("stream", &small_stream(settings)).unwrap(), model.decoder(&options(json!({}))).unwrap());
    let mut run = |blocks: std::ops::Range<usize>| {
        for block in blocks {
            if block % 3 == 2 && block < 1000 {
                sampler.update(&options(json!({"prompt": if block % 2 == 0 { "b" } else { "c" }}))).unwrap();
            }
            sampler.advance().unwrap();
            decoder.push(&sampler.view("latents").unwrap()).unwrap();
            decoder.take(abi::FORMAT_RGB8).unwrap().unwrap();
        }
        let memory = runtime.describe().unwrap()["memory"].clone();
        (memory, heap_bytes(), sampler.describe().unwrap()["graphs"].clone())
    };
    let (early, late) = (run(0..10), run(10..1000));
    println!("after 10 blocks: {early:?}\nafter 1000: {late:?}");
    assert!(["used_bytes", "peak_bytes"].iter().all(|name| early.0[name] == late.0[name]) && early.2 == late.2);
    assert!(late.1 <= early.1 + HEAP_SLACK);
    assert_eq!(run(1000..1010).0["allocations"], late.0["allocations"], "a steady block allocated");
}
