//! BAGEL's contexts: building, sharing, truncating and moving them.

use rillet_integration::*;
use rillet_rs::{Cache, Model, Options, Tensor, abi};
use serde_json::{Value as Json, json};

on_each_device!(
    caches_equal_items,
    a_conversation_reuses_its_rows,
    a_context_moves_to_another_runtime,
    truncating_undoes_appends,
    caches_hold_their_own_rows_after_any_history,
    branches_share_their_prefix,
    limits_are_named_and_change_nothing,
    a_long_reply_outgrows_its_room,
    a_reset_repeats_a_sampled_reply,
);

fn empty(model: &Model) -> Cache {
    model.cache(&options(json!({"vae_size": [64, 32], "vit_size": [56, 28]}))).unwrap()
}

fn text(text: &str) -> Options {
    options(json!({"text": text}))
}

fn picture(members: Json) -> Options {
    options(members).with_tensor("image", varied_picture(32, 48)).unwrap()
}

fn length(cache: &Cache) -> usize {
    cache.describe().unwrap()["length"].as_u64().unwrap() as usize
}

fn question(mut members: Json) -> Options {
    (members["max_tokens"], members["forced_tokens"], members["keep_logits"]) =
        (json!(3), json!([7, 8, 9]), json!(true));
    options(members)
}

fn logits_after(model: &Model, cache: &Cache) -> Tensor {
    finished(&mut model.sampler("text", &question(json!({})).with_cache("context", cache).unwrap()).unwrap(), "logits")
}

fn caches_equal_items(device: Device) {
    let model = device.load("tiny");
    let mut whole = model
        .sampler(
            "image",
            &small_image(json!({"prompt": "Paint it."})).with_tensor("image", varied_picture(32, 48)).unwrap(),
        )
        .unwrap();
    let (mut no_text, mut no_image) = (empty(&model), empty(&model));
    no_text.append(&picture(json!({"for_editing": true}))).unwrap();
    let mut main = no_text.fork().unwrap();
    [&mut main, &mut no_image].into_iter().for_each(|cache| cache.append(&text("Paint it.")).unwrap());

    let names = ["context", "no_text_context", "no_image_context"];
    let given_back = names.map(|name| whole.fork_cache(name).unwrap());
    let expected = finished(&mut whole, "latent");
    for caches in [[main, no_text, no_image], given_back] {
        let request = names
            .iter()
            .zip(&caches)
            .fold(small_image(json!({"width": null, "height": null})), |options, (name, cache)| {
                options.with_cache(name, cache).unwrap()
            });
        assert_eq!(finished(&mut model.sampler("image", &request).unwrap(), "latent"), expected);
    }
}

fn a_conversation_reuses_its_rows(device: Device) {
    let (model, reply) = (device.load("tiny"), "A red fox sleeps.");
    let ids = model.run("tokenize", &text(reply)).unwrap().tensor("ids").unwrap();
    let (mut cache, mut items) = (empty(&model), Vec::new());
    // More turns than a store has extents.
    for turn in 0..6 {
        let request = json!({"prompt": format!("Question {turn}?"), "forced_tokens": ids.integers(), "max_tokens": ids.integers().len()});
        items.extend([json!({"text": request["prompt"]}), json!({"text": reply})]);
        let mut sampler = model.sampler("text", &options(request).with_cache("context", &cache).unwrap()).unwrap();
        assert_eq!(finished(&mut sampler, "reply").bytes(), reply.as_bytes());
        cache = sampler.fork_cache("context").unwrap();
    }
    let afresh = finished(&mut model.sampler("text", &question(json!({"items": items}))).unwrap(), "logits");
    assert_close(device, &logits_after(&model, &cache), &afresh);
}

fn a_context_moves_to_another_runtime(device: Device) {
    let (here, there) = (device.load("tiny"), device.load("tiny"));
    assert_eq!(length(&there.cache(&empty(&here).export().unwrap()).unwrap()), 0);
    let mut cache = empty(&here);
    cache.append(&picture(json!({"text": "What is it?"}))).unwrap();
    let contents = cache.export().unwrap();
    let [keys, values] = ["keys", "values"].map(|name| contents.tensor(name).unwrap());
    assert_eq!(keys.shape(), [3, length(&cache), 2, 128]);
    let mut moved = there.cache(&contents).unwrap();
    assert_eq!(moved.export().unwrap().tensor("keys").unwrap(), keys);
    assert_eq!(moved.export().unwrap().json().unwrap()["picture_size"], json!([32, 48]));
    let mut shorter = moved.fork().unwrap();
    shorter.truncate(length(&cache) - 1).unwrap();
    assert_eq!(shorter.export().unwrap().json().unwrap()["picture_size"], json!([32, 48]));

    let rows = |members: Json| {
        options(members).with_tensor("keys", keys.clone()).unwrap().with_tensor("values", values.clone()).unwrap()
    };
    let by_position = there.cache(&rows(json!({"position": cache.describe().unwrap()["position"]}))).unwrap();
    assert_close(device, &logits_after(&there, &by_position), &logits_after(&here, &cache));
    assert_mentions(
        &refusal(there.cache(&rows(json!({}))), abi::ERROR_INVALID_ARGUMENT),
        &["`positions`", "`position`"],
    );

    [&mut cache, &mut moved].into_iter().for_each(|cache| cache.append(&picture(json!({}))).unwrap());
    assert_close(device, &logits_after(&there, &moved), &logits_after(&here, &cache));
}

fn truncating_undoes_appends(device: Device) {
    let model = device.load("tiny");
    let mut cache = empty(&model);
    cache.append(&text("First.")).unwrap();
    let (before, expected) = (length(&cache), logits_after(&model, &cache));
    cache.append(&picture(json!({}))).unwrap();
    let (fork, after) = (cache.fork().unwrap(), length(&cache));
    let of_fork = logits_after(&model, &fork);
    assert_mentions(
        &refusal(cache.truncate(before + 1), abi::ERROR_INVALID_ARGUMENT),
        &[&format!("keep {before} or {after}")],
    );
    assert_mentions(
        &refusal(cache.truncate(after + 1), abi::ERROR_INVALID_ARGUMENT),
        &[&format!("has {after} tokens")],
    );
    cache.truncate(before).unwrap();
    assert_eq!(logits_after(&model, &cache), expected);
    cache.truncate(2).unwrap();
    cache.append(&text("Another.")).unwrap();
    assert_eq!(
        (cache.describe().unwrap()["position"].clone(), logits_after(&model, &fork)),
        (json!(length(&cache)), of_fork)
    );
}

/// Each cache is mirrored by the list of its texts, with its length before each.
fn caches_hold_their_own_rows_after_any_history(device: Device) {
    let (runtime, mut state) = (device.runtime(json!({"prefix_cache_bytes": 0})), 1u64);
    let mut below = |count: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % count
    };
    let model = runtime.load(&checkpoint("tiny"), &json!({})).unwrap();
    let used = || runtime.describe().unwrap()["memory"]["used_bytes"].take();
    let (before, mut all) = (used(), vec![(empty(&model), Vec::<(String, usize)>::new())]);
    for _ in 0..300 {
        let (chosen, count) = (below(all.len()), all.len());
        let (cache, texts) = &mut all[chosen];
        match below(10) {
            0 if count < 4 => {
                let fork = (cache.fork().unwrap(), texts.clone());
                all.push(fork);
            }
            1 if !texts.is_empty() => {
                let kept = texts.len() - 1 - below(texts.len().min(4));
                cache.truncate(texts.split_off(kept)[0].1).unwrap();
            }
            2 => *cache = Cache::from_bytes(&model, &cache.to_bytes().unwrap()).unwrap(),
            3 if count > 1 => {
                let ((cache, texts), mut plain) = (all.swap_remove(chosen), empty(&model));
                texts.iter().for_each(|(words, _)| plain.append(&text(words)).unwrap());
                assert_eq!(length(&cache), length(&plain));
                assert_close(device, &logits_after(&model, &cache), &logits_after(&model, &plain));
            }
            _ => {
                let words = below(1 << 30).to_string().split_off(below(4));
                texts.push((words.clone(), length(cache)));
                cache.append(&text(&words)).unwrap();
            }
        }
    }
    drop(all);
    assert_eq!(used(), before);
}

fn branches_share_their_prefix(device: Device) {
    let runtime = device.runtime(json!({}));
    let (model, used) = (runtime.load(&checkpoint("tiny"), &json!({})).unwrap(), || {
        runtime.describe().unwrap()["memory"]["used_bytes"].as_u64().unwrap()
    });
    let mut prefix = empty(&model);
    prefix.append(&text(&"1".repeat(2000))).unwrap();
    let branch = |index: usize| {
        let mut fork = prefix.fork().unwrap();
        fork.append(&text(&index.to_string())).unwrap();
        fork
    };
    let (before, branches) = (used(), [0, 1, 2].map(branch));
    let prefix_bytes = 2000 * 3 * 2 * 256 * 2;
    assert!(used() - before < prefix_bytes / 10, "{} more bytes", used() - before);
    assert!(relative_error(&logits_after(&model, &branches[0]), &logits_after(&model, &branches[1])) > 0.0);
}

fn limits_are_named_and_change_nothing(device: Device) {
    let model = device.runtime(json!({})).load(&checkpoint("tiny"), &json!({"max_context": 24})).unwrap();
    let mut cache = empty(&model);
    cache.append(&text("12345")).unwrap();
    let expected = logits_after(&model, &cache);
    assert_mentions(
        &refusal(cache.append(&picture(json!({"text": "1234567890"}))), abi::ERROR_INVALID_ARGUMENT),
        &["7 tokens", "the limit is 24"],
    );
    assert_eq!((length(&cache), logits_after(&model, &cache)), (7, expected));

    let large = |members: Json| small_image(members).with_tensor("image", varied_picture(300, 400)).unwrap();
    for (request, parts) in [
        (small_image(json!({"width": 208})), &["208x32", "the limit is 192"][..]),
        (small_image(json!({"frames": 2})), &["2 frames", "the limit is 1"]),
        (small_image(json!({"steps": 1})), &["`steps`", "the least is 2"]),
        (small_image(json!({"cfg_interval": [0]})), &["`cfg_interval`", "two numbers"]),
        (small_image(json!({"items": [{}]})), &["item 0", "either"]),
        (small_image(json!({"cache": {"kind": "tea", "order": 1}})), &["`tea`", "order"]),
        (
            small_image(json!({"frozen": [6]})).with_tensor("noise", varied(&[6, 64])).unwrap(),
            &["`frozen` has 6", "6 tokens"],
        ),
        (small_image(json!({})).with_tensor("noise", varied(&[5, 64])).unwrap(), &["`noise`", "[6, 64]"]),
        (large(json!({"vae_size": [256, 32]})), &["`vae_size`", "the limit is 192"]),
        (large(json!({"vae_size": [192, 32], "vit_size": [140, 28]})), &["`vit_size`", "limit is 112"]),
    ] {
        assert_mentions(&refusal(model.sampler("image", &request), abi::ERROR_INVALID_ARGUMENT), parts);
    }
    let mut sampler =
        model.sampler("text", &options(json!({"prompt": "1".repeat(17), "forced_tokens": [7, 7, 7]}))).unwrap();
    (0..3).for_each(|_| assert!(!sampler.step().unwrap().done));
    assert_mentions(&refusal(sampler.step(), abi::ERROR_INVALID_ARGUMENT), &["the limit is 24"]);
    assert_eq!(sampler.read("tokens").unwrap().integers(), [7, 7, 7]);
    // A cancel waits for a step.
    sampler.canceller().cancel();
    assert_eq!(length(&sampler.fork_cache("context").unwrap()), 24);
    refusal(sampler.step(), abi::ERROR_CANCELLED);
}

fn a_long_reply_outgrows_its_room(device: Device) {
    let (model, reply) = (device.load("tiny-mrope"), "1234567".repeat(148));
    let ids = model.run("tokenize", &text(&reply)).unwrap().tensor("ids").unwrap();
    let mut sampler =
        model.sampler("text", &options(json!({"forced_tokens": ids.integers(), "max_tokens": reply.len()}))).unwrap();
    // A fork in the middle shares the room that the next token goes into.
    (0..10).for_each(|_| assert!(!sampler.step().unwrap().done));
    let (early, mut whole, mut part) = (sampler.fork_cache("context").unwrap(), empty(&model), empty(&model));
    finished(&mut sampler, "reply");
    whole.append(&text(&reply)).and(part.append(&text(&reply[..10]))).unwrap();
    assert_close(device, &logits_after(&model, &sampler.fork_cache("context").unwrap()), &logits_after(&model, &whole));
    assert_close(device, &logits_after(&model, &early), &logits_after(&model, &part));
}

fn a_reset_repeats_a_sampled_reply(device: Device) {
    let request = |seed: i64| options(json!({"prompt": "a", "temperature": 2, "max_tokens": 40, "seed": seed}));
    let (model, plain) =
        (device.load("tiny"), device.runtime(json!({"graphs": false})).load(&checkpoint("tiny"), &json!({})).unwrap());
    let (mut sampler, mut streamed) = (model.sampler("text", &request(1)).unwrap(), Vec::new());
    loop {
        let done = sampler.step().unwrap().done;
        streamed.push(String::from_utf8(sampler.read("text").unwrap().bytes().to_vec()).unwrap());
        if done {
            break;
        }
    }
    let (tokens, log_probs) = (sampler.read("tokens").unwrap(), sampler.read("token_log_probs").unwrap());
    assert_eq!(sampler.describe().unwrap()["finish_reason"], "length");
    assert_eq!(
        streamed.concat().as_bytes(),
        model.run("detokenize", &options(json!({"ids": tokens.integers()}))).unwrap().tensor("text").unwrap().bytes()
    );
    sampler.reset().unwrap();
    assert_eq!(finished(&mut sampler, "tokens"), tokens);
    assert_eq!(finished(&mut plain.sampler("text", &request(1)).unwrap(), "token_log_probs"), log_probs);
    assert_ne!(finished(&mut model.sampler("text", &request(2)).unwrap(), "tokens"), tokens);
}
