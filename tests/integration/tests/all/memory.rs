//! Memory does not grow with the length of a stream or the number of runs, and only linearly with a request.

use rillet_integration::*;
use rillet_rs::abi;
use serde_json::json;

on_each_device!(memory_is_flat, runs_leave_nothing_behind);

/// The allocator's free lists move a little; one lost tensor descriptor a block would be more.
const HEAP_SLACK: usize = 64 << 10;

/// The whole process's, so a test of it runs alone.
fn heap_bytes() -> usize {
    // SAFETY: it only reads the allocator's counters.
    let counters = unsafe { libc::mallinfo2() };
    counters.uordblks + counters.hblkhd
}

fn runs_leave_nothing_behind(device: Device) {
    if has_run_alone() {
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
    if has_run_alone() {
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

#[test]
fn an_edits_memory_grows_in_step_with_its_tokens() {
    let measure = |words: usize| {
        let runtime = Device::Cpu.runtime(json!({"prefix_cache_bytes": 0}));
        let model = runtime.load(&checkpoint("hunyuan/tiny"), &json!({})).unwrap();
        let picture = || options(json!({})).with_tensor("image", varied_picture(128, 128)).unwrap();
        let request = small_painting(json!({"steps": 1, "guidance_scale": 1, "prompt": " a".repeat(words)}));
        let request = request.with_item("items", picture()).unwrap().with_item("items", picture()).unwrap();
        let mut sampler = model.sampler("image", &request).unwrap();
        finished(&mut sampler, "latent");
        let rows = sampler.describe().unwrap()["computed_rows"].as_f64().unwrap();
        (rows, runtime.describe().unwrap()["memory"]["peak_bytes"].as_f64().unwrap())
    };
    let [(few_rows, small_peak), (many_rows, large_peak)] = [2500, 7500].map(measure);
    println!("{small_peak} bytes for {few_rows} rows, and {large_peak} for {many_rows}");
    assert!(large_peak / many_rows < small_peak / few_rows);
    assert!(large_peak < 4.0 * many_rows * many_rows, "no less than one head's scores");
}
