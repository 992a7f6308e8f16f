//! Keys and values that are computed once: the prefix cache, and contexts that a caller passes on.

use rillet_integration::*;
use rillet_rs::{Data, Model, Options, Runtime, Tensor, abi};
use serde_json::{Value as Json, json};

on_each_device!(
    a_hit_equals_the_plain_run,
    one_pixel_misses,
    an_adapter_misses,
    bagel_shares_prefixes_too,
    injected_rows_equal_the_plain_run
);

fn open(device: Device, name: &str, settings: Json) -> (Runtime, Model) {
    let runtime = device.runtime(settings);
    let model = runtime.load(&checkpoint(name), &json!({})).unwrap();
    (runtime, model)
}

fn uncached(device: Device, name: &str) -> Model {
    open(device, name, json!({"prefix_cache_bytes": 0})).1
}

fn counter(runtime: &Runtime, name: &str) -> u64 {
    runtime.describe().unwrap()["prefix_cache"][name].as_u64().unwrap()
}

/// The latent; and the rows that were computed and reused, and the pictures that were encoded.
fn paint(model: &Model, request: &Options) -> (Tensor, [u64; 3]) {
    let mut sampler = model.sampler("image", request).unwrap();
    let (latent, description) = (finished(&mut sampler, "latent"), sampler.describe().unwrap());
    (latent, ["computed_rows", "reused_rows", "encoded_pictures"].map(|name| description[name].as_u64().unwrap()))
}

fn edit(picture: &Tensor, changes: Json) -> Options {
    small_painting(changes).with_tensor("image", picture.clone()).unwrap()
}

fn with_one_pixel_changed(picture: &Tensor) -> Tensor {
    let mut bytes = picture.bytes().to_vec();
    bytes[1000] ^= 1;
    Tensor::new(picture.shape(), Data::U8(bytes))
}

fn a_hit_equals_the_plain_run(device: Device) {
    let ((runtime, model), picture) = (open(device, "hunyuan/tiny", json!({})), varied_picture(64, 64));
    let (first, [computed, reused, encoded]) = paint(&model, &edit(&picture, json!({})));
    // The unconditional row has the picture from the other one.
    assert!(computed > 320 && reused > 320 && encoded == 1 && counter(&runtime, "hits") == 0);
    assert_eq!(paint(&model, &edit(&picture, json!({}))), (first, [0, computed + reused, 0]));
    let other = edit(&picture, json!({"prompt": "a blue boat on a lake"}));
    let (latent, [computed, _, encoded]) = paint(&model, &other);
    assert!((1..60).contains(&computed) && encoded == 0, "{computed}");
    assert_close(device, &latent, &paint(&uncached(device, "hunyuan/tiny"), &other).0);
}

fn one_pixel_misses(device: Device) {
    let (model, picture) = (device.load("hunyuan/tiny"), varied_picture(64, 64));
    paint(&model, &edit(&picture, json!({})));
    for request in [
        edit(&with_one_pixel_changed(&picture), json!({})),
        edit(&picture, json!({"seed": 1})),
        edit(&picture, json!({"vit_padding": "zero"})),
    ] {
        let [computed, _, encoded] = paint(&model, &request).1;
        assert!(computed > 320 && encoded == 1);
    }
}

fn an_adapter_misses(device: Device) {
    let modules =
        [("model.layers.0.self_attn.qkv_proj", [1024, 256]), ("model.layers.0.mlp.experts.3.down_proj", [256, 128])];
    let (folder, runtime) = (adapted_checkpoint("hunyuan/tiny", &modules), device.runtime(json!({})));
    let adapters = [
        json!([]),
        json!({"file": "a.safetensors"}),
        json!({"file": "a.safetensors", "strength": 2}),
        json!({"file": "b.safetensors"}),
    ];
    let models = adapters.map(|lora| runtime.load(folder.path(), &json!({"lora": lora})).unwrap());
    let results = models.each_ref().map(|model| paint(model, &small_painting(json!({}))));
    assert!(results.windows(2).all(|pair| pair[0].1 == pair[1].1 && relative_error(&pair[0].0, &pair[1].0) > 1e-3));
    assert_eq!([counter(&runtime, "hits"), counter(&runtime, "entries")], [0, 8]);
    drop(models);
    assert_eq!(counter(&runtime, "bytes"), 0);
}

fn bagel_shares_prefixes_too(device: Device) {
    let ((runtime, model), picture) = (open(device, "bagel/tiny", json!({})), varied_picture(32, 48));
    let latent = |model: &Model, picture: &Tensor, prompt: &str| {
        finished(
            &mut model
                .sampler(
                    "image",
                    &small_image(json!({"prompt": prompt})).with_tensor("image", picture.clone()).unwrap(),
                )
                .unwrap(),
            "latent",
        )
    };
    let first = latent(&model, &picture, "a fox");
    let (misses, reused) = (counter(&runtime, "misses"), counter(&runtime, "reused_rows"));
    assert_eq!(latent(&model, &picture, "a fox"), first);
    assert!(counter(&runtime, "misses") == misses && counter(&runtime, "reused_rows") > reused + 16);
    assert_close(
        device,
        &latent(&model, &picture, "a boat"),
        &latent(&uncached(device, "bagel/tiny"), &picture, "a boat"),
    );
    let misses = counter(&runtime, "misses");
    latent(&model, &with_one_pixel_changed(&picture), "a fox");
    // Both forms of the picture, and the text that follows them.
    assert_eq!(counter(&runtime, "misses"), misses + 3);
}

#[test]
fn the_least_recently_used_makes_room() {
    let request = |digit: char| options(json!({"system_prompt": digit.to_string().repeat(100), "prompt": ""}));
    // A row takes 4096 bytes, so two of these fit.
    let (runtime, model) = open(Device::Cpu, "hunyuan/tiny", json!({"prefix_cache_bytes": 1_100_000}));
    let hits = "1213121"
        .chars()
        .map(|digit| model.sampler("text", &request(digit)).unwrap().describe().unwrap()["computed_rows"] == 0);
    assert_eq!(hits.collect::<Vec<_>>(), [false, false, true, false, true, false, true]);
    assert_eq!(["entries", "evictions"].map(|name| counter(&runtime, name)), [2, 2]);
    assert!(counter(&runtime, "bytes") <= 1_100_000);
}

#[test]
fn the_prefix_cache_gives_way_to_the_budget() {
    let request = |digit: char| options(json!({"system_prompt": digit.to_string().repeat(1000), "prompt": ""}));
    let (roomy, model) = open(Device::Cpu, "hunyuan/tiny", json!({}));
    model.sampler("text", &request('0')).unwrap();
    let budget = roomy.describe().unwrap()["memory"]["peak_bytes"].as_u64().unwrap() + 6_000_000;
    let (runtime, model) = open(Device::Cpu, "hunyuan/tiny", json!({"memory_budget": budget}));
    "0123".chars().for_each(|digit| drop(model.sampler("text", &request(digit)).unwrap()));
    assert!(counter(&runtime, "evictions") > 0);
}

fn injected_rows_equal_the_plain_run(device: Device) {
    let (model, picture) = (uncached(device, "hunyuan/tiny"), varied_picture(64, 64));
    let thought = "a small house</think><recaption>a house under the moon</recaption>";
    let ids = model.run("tokenize", &options(json!({"text": thought}))).unwrap().tensor("ids").unwrap();
    let text = json!({"prompt": "a red fox", "system_prompt": "You draw pictures. Keep the light soft.", "bot_task": "think", "forced_tokens": ids.integers(), "max_new_tokens": ids.shape()[0]});
    let mut writer = model.sampler("text", &options(text).with_tensor("image", picture.clone()).unwrap()).unwrap();
    assert_eq!(finished(&mut writer, "cot_text").bytes(), thought.as_bytes());
    let request = |picture: &Tensor| edit(picture, json!({"cot_text": thought, "guidance_scale": 1}));
    let (plain, [all, ..]) = paint(&model, &request(&picture));

    let forked = writer.fork_cache("context").unwrap();
    let (exported, rows) = (forked.export().unwrap(), forked.describe().unwrap()["length"].as_u64().unwrap());
    let import = |names: &[&str]| {
        names
            .iter()
            .fold(options(json!({})), |all, name| all.with_tensor(name, exported.tensor(name).unwrap()).unwrap())
    };
    let (whole, by_tokens) =
        (model.cache(&exported).unwrap(), model.cache(&import(&["keys", "values", "tokens"])).unwrap());
    // Without fingerprints, only the rows before the picture's `<timestep>` match.
    let timestep = model.run("tokenize", &options(json!({"text": "<timestep>"}))).unwrap().tensor("ids").unwrap();
    let tokens = exported.tensor("tokens").unwrap();
    let before_picture = tokens.integers().iter().position(|token| [*token] == timestep.integers()).unwrap() as u64;
    for (cache, reused, encoded) in [(&forked, rows, 0), (&whole, rows, 0), (&by_tokens, before_picture, 1)] {
        let (latent, counters) = paint(&model, &request(&picture).with_cache("context", cache).unwrap());
        assert_eq!(counters, [all - reused, reused, encoded]);
        assert_close(device, &latent, &plain);
    }
    let other = request(&with_one_pixel_changed(&picture)).with_cache("context", &whole).unwrap();
    assert_eq!(paint(&model, &other).1[2], 1);
    assert_mentions(&refusal(model.cache(&import(&["keys", "values"])), abi::ERROR_INVALID_ARGUMENT), &["tokens"]);
}

#[test]
fn imported_rows_are_used_but_never_shared() {
    let model = Device::Cpu.load("hunyuan/tiny");
    let mut first = uncached(Device::Cpu, "hunyuan/tiny").sampler("image", &small_painting(json!({}))).unwrap();
    let (exported, plain) = (first.fork_cache("context").unwrap().export().unwrap(), finished(&mut first, "latent"));
    let wrong = varied(exported.tensor("values").unwrap().shape());
    let cache = model.cache(&exported.with_tensor("values", wrong).unwrap()).unwrap();
    assert!(
        relative_error(&paint(&model, &small_painting(json!({})).with_cache("context", &cache).unwrap()).0, &plain)
            > 1e-2
    );
    assert_eq!(paint(&model, &small_painting(json!({}))).0, plain);
}

#[test]
fn a_cache_takes_the_pieces_of_a_sequence() {
    let (model, picture) = (uncached(Device::Cpu, "hunyuan/tiny"), varied_picture(64, 64));
    let mut cache = model.cache(&options(json!({}))).unwrap();
    ["Draw.", "\n\n", "User: "].iter().for_each(|text| cache.append(&options(json!({"text": text}))).unwrap());
    let before = cache.describe().unwrap()["length"].as_u64().unwrap() as usize;
    cache.append(&options(json!({})).with_tensor("image", picture.clone()).unwrap()).unwrap();
    assert_mentions(
        &refusal(cache.truncate(before + 9), abi::ERROR_INVALID_ARGUMENT),
        &["within an image", &format!("keep {}", before + 4)],
    );
    let request = || edit(&picture, json!({"system_prompt": "Draw.", "guidance_scale": 1}));
    let plain = paint(&model, &request()).0;
    // The second cut leaves the picture's `<timestep>` and nothing of its span.
    for (length, encoded) in [(before + 326, 0), (before + 4, 1)] {
        cache.truncate(length).unwrap();
        let (latent, counters) = paint(&model, &request().with_cache("context", &cache).unwrap());
        assert_eq!(counters[1..], [length as u64, encoded]);
        assert_close(Device::Cpu, &latent, &plain);
    }
}
