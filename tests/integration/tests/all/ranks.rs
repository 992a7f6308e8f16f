//! Ranks through the C API: what they hold and send, and how they disagree and fail.

use crate::conformance::faults_of;
use rillet_integration::*;
use rillet_rs::{Model, Runtime, Sampler, Tensor, abi};
use serde_json::{Value as Json, json};
use std::ffi::c_void;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

/// Calls `body` with each rank's number and the options of its runtime, on a thread each.
fn on_threads<T: Send>(count: usize, body: impl Fn(usize, Json) -> T + Sync) -> Vec<T> {
    static GROUPS: AtomicUsize = AtomicUsize::new(0);
    let (id, body) = (GROUPS.fetch_add(1, Ordering::Relaxed).to_string(), &body);
    let options = |rank| json!({"rank": rank, "ranks": count, "ranks_id": id, "threads": 1, "ranks_timeout": 120});
    std::thread::scope(|scope| {
        let ranks: Vec<_> = (0..count)
            .map(|rank| (rank, options(rank)))
            .map(|(rank, options)| scope.spawn(move || body(rank, options)))
            .collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Runs the test of this name again as two processes on one card, and gives how they ended. In those, it calls `body`.
fn on_processes(test: &str, body: impl FnOnce(usize, Json)) -> Option<[Output; 2]> {
    std::sync::LazyLock::force(&BUILD);
    if let Ok(options) = std::env::var("RILLET_TEST_RANK") {
        let options: Json = serde_json::from_str(&options).unwrap();
        body(options["rank"].as_u64().unwrap() as usize, options);
        return None;
    }
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--nocapture", "--exact", &format!("ranks::{test}")])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.envs([
            ("NCCL_HOSTID", format!("rank-{rank}").as_str()),
            ("NCCL_COMM_ID", &address),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
        ]);
        command
            .env("RILLET_TEST_RANK", json!({"rank": rank, "ranks": 2, "ranks_timeout": 40}).to_string())
            .spawn()
            .unwrap()
    };
    Some([0, 1].map(start).map(|rank| rank.wait_with_output().unwrap()))
}

fn with_id(options: Json) -> Json {
    changed(options, json!({"ranks_id": rillet_rs::ranks_id().unwrap()}))
}

#[track_caller]
fn assert_passed(rank: &Output) {
    let [out, errors] = [&rank.stdout, &rank.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(rank.status.success() && out.contains("1 passed"), "{}\n{out}\n{errors}", rank.status);
    print!("{out}");
}

fn conformance(device: Device, options: Json) -> Runtime {
    device.runtime(changed(options, json!({"plugins": [BUILD.join("libconformance.so")]})))
}

fn check(runtime: &Runtime, layout: Json, operations: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let model = runtime.load(folder.path(), &changed(layout.clone(), json!({"family": "conformance"}))).unwrap();
    for operation in operations {
        let faults = faults_of(&model, operation, false);
        assert!(faults.is_empty(), "{layout} {operation}: {faults:#?}");
    }
}

#[test]
fn attention_and_collectives_equal_one_ranks() {
    for (tensor, ulysses, ring, precision) in [
        (1, 2, 1, "f32"),
        (1, 1, 2, "f32"),
        (1, 3, 1, "f32"),
        (1, 1, 3, "f32"),
        (1, 4, 1, "f32"),
        (1, 2, 2, "f32"),
        (2, 2, 1, "f32"),
        (1, 2, 2, "bf16"),
    ] {
        let layout =
            json!({"tensor_ranks": tensor, "ulysses_ranks": ulysses, "ring_ranks": ring, "precision": precision});
        on_threads(tensor * ulysses * ring, |_, options| {
            check(&conformance(Device::Cpu, options), layout.clone(), &["split_attention", "collectives"])
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_and_collectives_on_nccl() {
    let body = |_, options| {
        let runtime = conformance(Device::Cuda, with_id(options));
        check(&runtime, json!({"ulysses_ranks": 2}), &["communicator", "collectives", "split_attention"]);
        check(&runtime, json!({"ring_ranks": 2}), &["split_attention"]);
    };
    on_processes("attention_and_collectives_on_nccl", body).iter().flatten().for_each(assert_passed);
}

/// One rank's failure aborts the runtime's communicator, and the caller's then serves another runtime.
#[test]
#[ignore = "needs a GPU"]
fn the_callers_communicator_outlives_an_abort() {
    #[repr(C)]
    struct Id([u8; 128]);
    let body = |rank: usize, _| {
        rillet_rs::ranks_id().unwrap();
        let (mut id, mut communicator) = (Id([0; 128]), std::ptr::null_mut::<c_void>());
        // SAFETY: the library has loaded NCCL, and these are its signatures.
        unsafe {
            let nccl = libloading::Library::new("libnccl.so.2").unwrap();
            assert_eq!(nccl.get::<unsafe extern "C" fn(*mut Id) -> i32>("ncclGetUniqueId").unwrap()(&mut id), 0);
            let join =
                nccl.get::<unsafe extern "C" fn(*mut *mut c_void, i32, Id, i32) -> i32>("ncclCommInitRank").unwrap();
            assert_eq!(join(&mut communicator, 2, id, rank as i32), 0);
        }
        let options = json!({"nccl_comm": communicator.addr(), "ranks_timeout": 20});
        let runtime = conformance(Device::Cuda, options.clone());
        assert_eq!(runtime.describe().unwrap()["options"]["rank"], rank);
        let mut sampler = warm_stream(&runtime);
        if rank == 1 {
            sampler.canceller().cancel();
        }
        println!("{}", refusal(step_on(&mut sampler), if rank == 1 { abi::ERROR_CANCELLED } else { abi::ERROR_RANKS }));
        drop((sampler, runtime));
        check(&conformance(Device::Cuda, options), json!({}), &["communicator"]);
    };
    on_processes("the_callers_communicator_outlives_an_abort", body).iter().flatten().for_each(assert_passed);
}

#[test]
#[ignore = "needs a GPU"]
fn a_killed_rank_is_an_error_on_the_other() {
    let body = |rank, options| {
        let mut sampler = warm_stream(&Device::Cuda.runtime(changed(with_id(options), json!({"ranks_timeout": 20}))));
        if rank == 1 {
            // SAFETY: it only ends this process.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        println!("{}", refusal(step_on(&mut sampler), abi::ERROR_RANKS));
        refusal(sampler.step(), abi::ERROR_RANKS);
    };
    if let Some([survivor, killed]) = on_processes("a_killed_rank_is_an_error_on_the_other", body) {
        assert_eq!(killed.status.code(), None);
        assert_passed(&survivor);
    }
}

/// An endless one, which has made a block.
fn warm_stream(runtime: &Runtime) -> Sampler {
    let model = runtime.load(&checkpoint("longlive2-tiny"), &json!({"parts": []})).unwrap();
    let mut sampler = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap();
    blocks(&mut sampler, 1);
    sampler
}

/// Until it fails.
fn step_on(sampler: &mut Sampler) -> rillet_rs::Result<()> {
    (0..50).try_for_each(|_| sampler.step().and_then(|_| sampler.wait()))
}

#[test]
fn a_rank_that_is_cancelled_leaves_or_stalls_is_an_error_on_the_others() {
    for (fate, cause) in [
        ("cancelled", "rank 1 stopped: the call was cancelled"),
        ("gone", "rank 1 has released its runtime"),
        ("stalled", "rank 1 did not answer within 4 s"),
    ] {
        let over = AtomicUsize::new(0);
        on_threads(2, |rank, options| {
            let mut sampler = warm_stream(
                &Device::Cpu
                    .runtime(changed(options, json!({"ranks_timeout": if fate == "stalled" { 4 } else { 120 }}))),
            );
            match (rank, fate) {
                (0, _) => {
                    let outcome = step_on(&mut sampler);
                    over.store(1, Ordering::Relaxed);
                    assert_mentions(&refusal(outcome, abi::ERROR_RANKS), &[cause]);
                    assert_mentions(&refusal(sampler.step(), abi::ERROR_RANKS), &[cause]);
                }
                (_, "cancelled") => {
                    sampler.canceller().cancel();
                    refusal(sampler.step(), abi::ERROR_CANCELLED);
                }
                (_, "stalled") => std::iter::repeat(())
                    .take_while(|()| over.load(Ordering::Relaxed) == 0)
                    .for_each(|()| std::thread::sleep(Duration::from_millis(20))),
                _ => {}
            }
        });
    }
    let lonely = Runtime::new(&json!({"device": "cpu", "ranks": 2, "ranks_id": "nobody", "ranks_timeout": 0.05}));
    assert_mentions(&refusal(lonely, abi::ERROR_RANKS), &["no thread of this process joined as rank 1"]);
    assert_mentions(
        &refusal(Runtime::new(&json!({"device": "cpu", "ranks": 2})), abi::ERROR_INVALID_ARGUMENT),
        &["ranks_id"],
    );
}

#[test]
fn a_disagreement_is_refused_on_every_rank_and_changes_nothing() {
    let same = edited_checkpoint("longlive2-tiny", |_, _| ());
    let other = edited_checkpoint("longlive2-tiny", |recipe, _| network_rows(recipe)[0][4] = json!(-9));
    let expected = streamed(&Device::Cpu.load("longlive2-tiny"), json!({"prompt": "a"}), 1);
    on_threads(2, |rank, options| {
        let (runtime, own) = (Device::Cpu.runtime(options), same.path());
        let load = |other: &Path, options| runtime.load(if rank == 0 { own } else { other }, &options);
        assert_mentions(
            &refusal(load(other.path(), json!({})), abi::ERROR_BAD_FILE),
            &["different models", "model_bf16.pt"],
        );
        assert_mentions(&refusal(load(Path::new("missing"), json!({})), abi::ERROR_NOT_FOUND), &["missing"]);
        let precision = json!({"precision": (["f32", "bf16"][rank])});
        assert_mentions(
            &refusal(load(own, precision), abi::ERROR_INVALID_ARGUMENT),
            &["ranks 0 and 1 differ in `precision`"],
        );

        let model = load(own, json!({})).unwrap();
        let refused = |request| refusal(model.sampler("stream", &request), abi::ERROR_INVALID_ARGUMENT);
        assert_mentions(&refused(small_stream(json!({"prompt": "a", "seed": rank}))), &["differ in `seed`"]);
        let noise = Tensor::floats(&[2, 48, 2, 4], vec![rank as f32; 768]);
        assert_mentions(
            &refused(small_stream(json!({"prompt": "a"})).with_tensor("noise", noise).unwrap()),
            &["differ in `noise`"],
        );
        assert_mentions(&refused(small_stream(json!({"prompt": "a", "width": 65}))), &["65"]);
        assert_close(Device::Cpu, &streamed(&model, json!({"prompt": "a"}), 1), &expected);
    });
}

/// What `body` gives on one rank, and on each of several in this layout.
pub fn alone_and_split<T: Send>(
    path: &Path,
    options: Json,
    count: usize,
    layout: Json,
    body: impl Fn(&Runtime, Model) -> T + Sync,
) -> (T, Vec<T>) {
    let run = |runtime, options| {
        let runtime = Device::Cpu.runtime(runtime);
        body(&runtime, runtime.load(path, &options).unwrap())
    };
    (
        run(json!({}), options.clone()),
        on_threads(count, |_, runtime| run(runtime, changed(options.clone(), layout.clone()))),
    )
}

fn used_bytes(runtime: &Runtime) -> f64 {
    runtime.describe().unwrap()["memory"]["used_bytes"].as_f64().unwrap()
}

#[test]
fn a_rank_keeps_its_share_of_the_cache_and_sends_what_the_formula_says() {
    let (whole, split) =
        alone_and_split(&checkpoint("longlive2-tiny-4heads"), json!({}), 4, json!({}), |runtime, model| {
            let before = used_bytes(runtime);
            let cache = model.cache(&options(json!({"width": 256, "height": 128}))).unwrap();
            let (cache_bytes, sent) =
                (used_bytes(runtime) - before, || runtime.describe().unwrap()["sent_bytes"].as_u64().unwrap_or(0));
            drop(cache);
            let step = |ratio: Json| {
                let mut sampler = model
                    .sampler(
                        "stream",
                        &small_stream(json!({"prompt": "a", "width": 256, "height": 128, "qk_quant_ratio": ratio})),
                    )
                    .unwrap();
                let before = sent();
                sampler.step().map(|_| sent() - before).unwrap()
            };
            (
                cache_bytes,
                [step(Json::Null), step(json!(0.28125))],
                model.describe().unwrap()["network"]["layers"].as_u64().unwrap(),
            )
        });
    // 16 of the 64 tokens go to each of three ranks: one head of q, k, v and the output in each layer, and then the velocity.
    let bytes = |kept: u64| 3 * 16 * (whole.2 * (2 * kept + 2 * 128) + 4 * 48) * 4;
    // Every rank also keeps the last 40 latent frames, for a decoder.
    let latents = f64::from(40 * 48 * 8 * 16 * 4);
    assert!(
        split.iter().all(|rank| 4.0 * (rank.0 - latents) == whole.0 - latents && rank.1 == [bytes(128), bytes(40)]),
        "{whole:?} {split:?}"
    );
}

#[test]
fn a_rank_keeps_its_share_of_the_weights() {
    let layouts = [
        ("bagel/tiny", json!({"tensor_ranks": 2})),
        ("bagel/tiny", json!({"ulysses_ranks": 2, "split_weights": true})),
        ("hunyuan/tiny", json!({"ring_ranks": 2, "split_experts": true})),
    ];
    for (name, layout) in layouts {
        // In FP8 the CPU holds them itself, and does not leave them in the file.
        let options = json!({"precision": "fp8", "parts": ["network"]});
        let (whole, split) = alone_and_split(&checkpoint(name), options, 2, layout.clone(), |runtime, model| {
            let (used, surveyed) =
                (used_bytes(runtime), model.describe().unwrap()["parts"]["network"]["bytes"].as_f64().unwrap());
            drop(model);
            [used - used_bytes(runtime), surveyed]
        });
        // What is used includes the scratch of loading, so it is the savings that must agree.
        let saves = |rank: &[f64; 2]| rank[1] < 0.8 * whole[1] && whole[0] - rank[0] > 0.95 * (whole[1] - rank[1]);
        assert!(split.iter().all(saves), "{layout}: {split:?} of {whole:?}");
    }
}

#[test]
fn a_cache_moves_between_guidance_ranks() {
    let (whole, split) =
        alone_and_split(&checkpoint("longlive2-tiny"), json!({}), 4, json!({"guidance_ranks": 2}), |_, model| {
            let request = || small_stream(json!({"prompt": "a", "negative_prompt": "b", "guidance_scale": 2}));
            let mut sampler = model.sampler("stream", &request()).unwrap();
            blocks(&mut sampler, 1);
            let [positive, negative] = ["cache", "negative_cache"].map(|name| sampler.fork_cache(name).unwrap());
            let swapped =
                request().with_cache("cache", &negative).unwrap().with_cache("negative_cache", &positive).unwrap();
            blocks(&mut model.sampler("stream", &swapped).unwrap(), 2)
        });
    split.iter().for_each(|latents| assert_close(Device::Cpu, latents, &whole));
}

#[test]
fn a_context_is_exported_whole_and_weights_are_replaced_in_part() {
    const NAME: &str = "language_model.model.layers.0.mlp.down_proj.weight";
    let width =
        read_json(&checkpoint("bagel/tiny").join("files/llm_config.json"))["hidden_size"].as_u64().unwrap() as usize;
    let (whole, split) =
        alone_and_split(&checkpoint("bagel/tiny"), json!({"parts": []}), 3, json!({"tensor_ranks": 3}), |_, model| {
            let tensors = options(json!({})).with_tensor(NAME, varied(&[width, 768])).unwrap();
            let model = model.derive(&options(json!({})).with_map("tensors", tensors).unwrap()).unwrap();
            let mut cache = model.cache(&options(json!({}))).unwrap();
            cache.append(&options(json!({"text": "a red fox"}))).unwrap();
            let exported = cache.export().unwrap();
            let request = options(json!({"prompt": "b", "max_tokens": 2, "keep_logits": true}))
                .with_cache("context", &model.cache(&exported).unwrap());
            [
                exported.tensor("keys").unwrap(),
                finished(&mut model.sampler("text", &request.unwrap()).unwrap(), "logits"),
            ]
        });
    split
        .iter()
        .flat_map(|rank| rank.iter().zip(&whole))
        .for_each(|(split, whole)| assert_close(Device::Cpu, split, whole));
}

#[test]
fn a_step_cache_decides_alike() {
    for layout in [json!({"guidance_ranks": 2}), json!({"ring_ranks": 4})] {
        let (whole, split) = alone_and_split(&checkpoint("bagel/tiny"), json!({"parts": []}), 4, layout, |_, model| {
            let request = small_image(json!({"prompt": "a", "steps": 12, "cache": {"kind": "tea", "threshold": 1.5}}));
            let mut sampler = model.sampler("image", &request).unwrap();
            [finished(&mut sampler, "latents"), sampler.read("reused").unwrap()]
        });
        assert!([0, 1].iter().all(|reused| whole[1].integers()[1..].contains(reused)), "{:?}", whole[1]);
        split
            .iter()
            .flat_map(|rank| rank.iter().zip(&whole))
            .for_each(|(split, whole)| assert_close(Device::Cpu, split, whole));
    }
}

#[test]
fn a_packed_model_is_read_in_parts() {
    let wide = edited_checkpoint("hunyuan/tiny", |recipe, config| {
        config["moe_intermediate_size"] = json!([256, 256]);
        for row in recipe["weights"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .flat_map(|file| file["tensors"].as_array_mut().unwrap())
        {
            let name = row[0].as_str().unwrap();
            if let Some(axis) = ["gate_and_up_proj", "down_proj"].iter().position(|module| name.contains(module)) {
                row[2][axis] = json!(2 * row[2][axis].as_u64().unwrap());
            }
        }
    });
    let paint = |_: &Runtime, model: Model| {
        finished(&mut model.sampler("image", &small_painting(json!({"steps": 1}))).unwrap(), "latents")
    };
    for bits in [4, 8] {
        let folder = tempfile::tempdir().unwrap();
        Device::Cpu
            .runtime(json!({}))
            .pack(wide.path(), &json!({"expert_bits": bits, "parts": ["network"]}), folder.path())
            .unwrap();
        let (whole, split) = alone_and_split(folder.path(), json!({"parts": []}), 2, json!({"tensor_ranks": 2}), paint);
        split.iter().for_each(|latents| assert_close(Device::Cpu, latents, &whole));
    }
}

#[test]
fn each_rank_saves_and_loads_its_own_share() {
    let request = || small_stream(json!({"prompt": "a"}));
    let shares = on_threads(2, |_, runtime| {
        let runtime = Device::Cpu.runtime(runtime);
        let models = [(); 2].map(|()| runtime.load(&checkpoint("longlive2-tiny"), &json!({})).unwrap());
        crate::saving::assert_goes_on(&models, "stream", &request(), 5, &|_, _| ());
        models[0].sampler("stream", &request()).unwrap().to_bytes().unwrap()
    });
    let alone = Sampler::from_bytes(&Device::Cpu.load("longlive2-tiny"), &shares[1]);
    assert_mentions(&refusal(alone, abi::ERROR_INVALID_ARGUMENT), &["saved by rank 1 of", "this is one rank"]);
    on_threads(2, |_, runtime| {
        let model = Device::Cpu.runtime(runtime).load(&checkpoint("longlive2-tiny"), &json!({})).unwrap();
        assert_mentions(&refusal(Sampler::from_bytes(&model, &shares[0]), abi::ERROR_INVALID_ARGUMENT), &["rank 0 of"]);
        model.sampler("stream", &request()).unwrap().advance().unwrap();
    });
}
