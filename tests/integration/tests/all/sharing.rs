//! The runtime owns the memory: models and requests share one budget, and forks share their KV caches.

use crate::fitting::{counter, deep_wan};
use rillet_integration::*;
use rillet_rs::{Model, Sampler, Tensor, abi};
use serde_json::{Value as Json, json};

on_each_device!(
    two_models_on_one_budget_both_plan_truly,
    a_reservation_ends_with_its_request,
    offloading_ends_with_the_request_that_needed_it,
    an_idle_part_is_unloaded_and_a_busy_one_is_not,
    a_fork_and_one_block_copy_about_one_block,
    forks_that_go_on_in_any_order_give_the_same_bits,
);

fn lazy() -> Json {
    json!({"parts": [], "vae_file": "MG-LightVAE.pth"})
}

fn start(model: &Model, changes: Json) -> Sampler {
    model.sampler("stream", &small_stream(changed(json!({"prompt": "a"}), changes))).unwrap()
}

fn plan(sampler: &Sampler) -> Json {
    sampler.describe().unwrap()["plan"].take()
}

fn bytes(plan: &Json, name: &str) -> u64 {
    plan[name].as_u64().unwrap()
}

/// Runs a block of each sampler in turn, with a decoder each, so that all are at their peak at once.
fn frames<const N: usize>(mut requests: [(&Model, &mut Sampler); N]) -> [Tensor; N] {
    let mut decoders = requests.each_ref().map(|(model, _)| model.decoder(&options(json!({}))).unwrap());
    std::array::from_fn(|index| {
        decoders[index].push(&blocks(requests[index].1, 1).view()).unwrap();
        decoders[index].take(abi::FORMAT_RGB32F).unwrap().unwrap().planar()
    })
}

fn two_models_on_one_budget_both_plan_truly(device: Device) {
    let (folder, roomy) = (deep_wan(), device.runtime(json!({})));
    let alone = roomy.load(folder.path(), &lazy()).unwrap();
    let [expected] = frames([(&alone, &mut start(&alone, json!({})))]);

    // Either model fits whole, and both do not. Each is opened while the budget is still untouched.
    let budget = counter(&roomy, "peak_bytes") * 7 / 4;
    let runtime = device.runtime(json!({"memory_budget": budget}));
    let models = [(); 2].map(|()| runtime.load(folder.path(), &lazy()).unwrap());
    let [mut first, mut second] = models.each_ref().map(|model| start(model, json!({})));
    let [whole, offloaded] = [&first, &second].map(plan);
    assert!(whole["fits"] == true && whole["stream_layers"] == false, "{whole}");
    assert!(offloaded["fits"] == true && offloaded["stream_layers"] == true, "{offloaded}");
    assert!(bytes(&whole, "peak_bytes") + bytes(&offloaded, "available_bytes") <= budget, "{whole} and {offloaded}");
    for out in frames([(&models[0], &mut first), (&models[1], &mut second)]) {
        assert_close(device, &out, &expected);
    }
}

fn a_reservation_ends_with_its_request(device: Device) {
    let runtime = device.runtime(json!({"memory_budget": 1u64 << 30}));
    let [model, other] = [(); 2].map(|()| runtime.load(&checkpoint("longlive2-tiny"), &lazy()).unwrap());
    // A text would be encoded in the background, whose scratch comes and goes.
    let start = |model: &Model, changes| {
        model
            .sampler("stream", &small_stream(changes).with_tensor("prompt_embeds", varied(&[3, 128])).unwrap())
            .unwrap()
    };
    drop(start(&other, json!({})));
    let room = || bytes(&plan(&start(&model, json!({}))), "available_bytes");
    let (before, usual) = (room(), bytes(&plan(&start(&model, json!({}))), "peak_bytes"));
    for owner in [&model, &other] {
        let large = start(owner, json!({"local_attn_size": 2000}));
        let longer_cache = bytes(&plan(&large), "peak_bytes") - usual;
        assert!(longer_cache > 5_000_000 && room() + longer_cache <= before);
        drop(large);
        assert_eq!(room(), before);
    }
}

fn offloading_ends_with_the_request_that_needed_it(device: Device) {
    let (folder, roomy, large) = (deep_wan(), device.runtime(json!({})), json!({"local_attn_size": 800}));
    let model = roomy.load(folder.path(), &lazy()).unwrap();
    let budget = bytes(&plan(&start(&model, large.clone())), "peak_bytes") * 9 / 10;
    let expected = blocks(&mut start(&model, json!({})), 1);

    let runtime = device.runtime(json!({"memory_budget": budget}));
    let model = runtime.load(folder.path(), &lazy()).unwrap();
    let sampler = start(&model, large);
    assert!(plan(&sampler)["stream_layers"] == true && counter(&runtime, "streamed_layer_bytes") > 0);
    drop(sampler);
    let mut small = start(&model, json!({}));
    assert!(plan(&small)["stream_layers"] == false, "{}", plan(&small));
    assert!(blocks(&mut small, 1) == expected);
    assert_eq!(counter(&runtime, "streamed_layer_bytes"), 0);
}

fn an_idle_part_is_unloaded_and_a_busy_one_is_not(device: Device) {
    let (path, settings, roomy) = (checkpoint("longlive2-tiny"), json!({"parts": []}), device.runtime(json!({})));
    let decoder = |model: &Model| model.decoder(&options(json!({})));
    let model = roomy.load(&path, &settings).unwrap();
    drop(decoder(&model).unwrap());
    let (weights, loading) = (counter(&roomy, "used_bytes"), counter(&roomy, "peak_bytes"));

    let runtime = device.runtime(json!({"memory_budget": loading + weights / 2}));
    let [first, second] = [(); 2].map(|()| runtime.load(&path, &settings).unwrap());
    let busy = decoder(&first).unwrap();
    refusal(decoder(&second), abi::ERROR_OUT_OF_MEMORY);
    drop(busy);
    for model in [&second, &first] {
        drop(decoder(model).unwrap());
        assert_eq!(counter(&runtime, "used_bytes"), weights);
    }
}

fn a_fork_and_one_block_copy_about_one_block(device: Device) {
    const BLOCKS: u64 = 128;
    for precision in ["bf16", "fp8"] {
        let runtime = device.runtime(json!({}));
        let model = runtime.load(&checkpoint("longlive2-tiny"), &json!({"precision": precision})).unwrap();
        // A block is 128 tokens, as a tile of the 8-bit cache is.
        let request = |blocks: u64| json!({"width": 256, "height": 256, "local_attn_size": 2 * blocks});
        let used = || counter(&runtime, "used_bytes");
        let [short, long] = [BLOCKS, 2 * BLOCKS].map(|window| {
            // Until the first block, the prompt's encoding may still hold scratch.
            let mut sampler = start(&model, request(window));
            blocks(&mut sampler, 1);
            used()
        });
        let block = (long - short) / BLOCKS;
        for (steps_fork, step) in [(false, 1), (true, 1), (true, 3)] {
            let mut original = start(&model, request(BLOCKS));
            blocks(&mut original, 2);
            let before = used();
            let mut fork = original.fork().unwrap();
            assert!(used() - before < BLOCKS * block, "the fork itself copied the cache");
            let (mut going, idle) = if steps_fork { (fork, original) } else { (original, fork) };
            blocks(&mut going, step);
            assert!(used() - before < BLOCKS * block, "the step copied the cache");
            // The copies belong to the sampler that stood still, so they are all that it holds beyond a new fork.
            fork = idle.fork().unwrap();
            drop(idle);
            let with_copies = used();
            drop(fork);
            let _unused_fork = going.fork().unwrap();
            let copied = (with_copies as f64 - used() as f64) / block as f64;
            // A step also rewrites the block before it, whose clean pass was still due at the fork.
            assert!((copied - (step + 1) as f64).abs() < 0.5, "{precision}: {copied} blocks were copied for {step}");
        }
    }
}

/// A fork that stood still must find its own keys again, whether it takes the shared memory back or copies it.
fn forks_that_go_on_in_any_order_give_the_same_bits(device: Device) {
    for precision in ["bf16", "fp8"] {
        let runtime = device.runtime(json!({}));
        let model = runtime.load(&checkpoint("longlive2-tiny"), &json!({"precision": precision})).unwrap();
        let expected = blocks(&mut start(&model, json!({})), 12);
        let mut samplers = vec![(start(&model, json!({})), 0)];
        let mut state = 1u64;
        for turn in 0..80 {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            let (index, count) = ((state >> 40) as usize % samplers.len(), samplers.len());
            let (sampler, done) = &mut samplers[index];
            match (state >> 33) % 8 {
                0..=2 if *done < 12 => {
                    assert!(blocks(sampler, 1) == expected.rows(2 * *done..2 * *done + 2), "{precision}: turn {turn}");
                    *done += 1;
                }
                3 | 4 if count < 5 => {
                    let fork = (sampler.fork().unwrap(), *done);
                    samplers.push(fork);
                }
                5 => {
                    let loaded = (Sampler::from_bytes(&model, &sampler.to_bytes().unwrap()).unwrap(), *done);
                    samplers.push(loaded);
                }
                _ if count > 2 => drop(samplers.swap_remove(index)),
                _ => {}
            }
        }
        assert!(samplers.iter().any(|(_, done)| *done > 3), "no sampler filled its window");
    }
}
