//! Saved and forked objects go on bit for bit, and files of earlier versions still open.

use rillet_integration::*;
use rillet_rs::{Cache, Decoder, Model, Options, Sampler, Step, Tensor, abi};
use serde_json::{Value as Json, json};
use std::path::PathBuf;

on_each_device!(
    wan_goes_on,
    bagel_goes_on,
    hunyuan_goes_on,
    flood_goes_on,
    two_forks_go_their_own_ways,
    a_decoder_goes_on,
    samplers_of_each_format_go_on,
    caches_and_decoders_of_each_format_go_on,
);

/// On a runtime of its own, whose results do not depend on what it has seen.
fn load(device: Device, name: &str, options: Json) -> Model {
    device.runtime(json!({"prefix_cache_bytes": 0})).load(&checkpoint(name), &options).unwrap()
}

/// What is done to a sampler before the step of that number.
type Steering<'a> = &'a dyn Fn(usize, &mut Sampler);

const UNSTEERED: Steering = &|_, _| ();

/// Before every step, one sampler is replaced by its fork, or by its bytes on the other model.
#[track_caller]
pub fn assert_goes_on(models: &[Model; 2], task: &str, request: &Options, steps: usize, steer: Steering) {
    let names = models[0].describe().unwrap()["schema"]["tasks"][task]["outputs"].take();
    let outputs = |sampler: &mut Sampler| -> Vec<_> {
        names.as_object().unwrap().keys().map(|name| (name, sampler.read(name).ok())).collect()
    };
    let [mut plain, mut moved] = [(); 2].map(|()| models[0].sampler(task, request).unwrap());
    for number in 0..steps {
        [&mut plain, &mut moved].into_iter().for_each(|sampler| steer(number, sampler));
        moved = Sampler::from_bytes(&models[1], &moved.to_bytes().unwrap()).unwrap();
        if number % 2 == 1 {
            moved = moved.fork().unwrap();
        }
        assert!(outputs(&mut moved) == outputs(&mut plain), "before step {number}");
        let [expected, step]: [Step; 2] = [&mut plain, &mut moved].map(|sampler| sampler.step().unwrap());
        assert_eq!(step, expected);
        assert!(outputs(&mut moved) == outputs(&mut plain), "after step {number}");
    }
    assert!(outputs(&mut plain).iter().any(|(_, output)| output.is_some()));
}

fn update(sampler: &mut Sampler, updates: Json) {
    sampler.update(&options(updates)).unwrap();
}

fn wan_goes_on(device: Device) {
    let models = [(); 2].map(|()| load(device, "longlive2-tiny", json!({})));
    let steer: Steering = &|step, sampler| match step {
        3 => update(sampler, json!({"prompt": "b"})),
        6 => update(sampler, json!({"cut": true})),
        9 => sampler.update(&options(json!({})).with_tensor("prompt_embeds", varied(&[3, 128])).unwrap()).unwrap(),
        15 => sampler.reset().unwrap(),
        _ => {}
    };
    let rebuilding =
        json!({"prompt": "a", "recache": "keep_sink", "use_relative_rope": true, "sample_solver": "renoise"});
    assert_goes_on(&models, "stream", &small_stream(rebuilding), 18, steer);
    let guided =
        json!({"prompts": ["a", "b", "The scene transitions. c"], "guidance_scale": 2, "negative_prompt": "d"});
    let guided = small_stream(changed(guided, json!({"sampling_steps": 4}))).with_tensor("image", varied(&[3, 32, 64]));
    assert_goes_on(&models, "stream", &guided.unwrap(), 16, UNSTEERED);
    let extended = small_stream(json!({"prompt": "a"})).with_tensor("initial_latents", varied(&[2, 48, 2, 4])).unwrap();
    assert_goes_on(&models, "stream", &extended.with_tensor("noise", varied(&[4, 48, 2, 4])).unwrap(), 5, UNSTEERED);
    let clip = options(json!({"prompt": "a", "width": 32, "height": 32, "pixel_frames": 5, "sampling_steps": 4}));
    assert_goes_on(&models, "generate", &clip.with_tensor("negative_embeds", varied(&[2, 128])).unwrap(), 4, UNSTEERED);

    let narrow = [(); 2].map(|()| load(device, "longlive2-tiny", json!({"precision": "fp8"})));
    let first_block = |model| streamed(model, json!({"prompt": "a"}), 1);
    assert!(relative_error(&first_block(&narrow[0]), &first_block(&models[0])) > 0.015, "nothing ran in FP8");
    assert_goes_on(&narrow, "stream", &small_stream(json!({"prompt": "a"})), 10, UNSTEERED);
}

fn bagel_goes_on(device: Device) {
    let models = [(); 2].map(|()| load(device, "tiny", json!({})));
    let again: Steering = &|step, sampler| {
        if step == 4 {
            sampler.reset().unwrap();
        }
    };
    let question = options(json!({"prompt": "Why?", "max_tokens": 5, "temperature": 1, "keep_logits": true}));
    assert_goes_on(&models, "text", &question, 7, again);
    let edit = json!({"prompt": "a", "think": {"max_tokens": 2}, "trajectory": true, "sde": {"noise_level": 0.5}});
    assert_goes_on(
        &models,
        "image",
        &small_image(edit).with_tensor("image", varied_picture(32, 48)).unwrap(),
        9,
        again,
    );
    for cache in [
        json!({"kind": "taylor", "warmup": 2, "interval": 2}),
        json!({"kind": "blocks", "warmup": 1, "threshold": 9}),
        json!({"kind": "tea", "threshold": 1e12}),
    ] {
        assert_goes_on(
            &models,
            "image",
            &small_image(json!({"prompt": "a", "steps": 7, "cache": cache})),
            6,
            UNSTEERED,
        );
    }
}

fn hunyuan_goes_on(device: Device) {
    let models = [(); 2].map(|()| load(device, "hunyuan/tiny", json!({})));
    let question = json!({"prompt": "a", "system_prompt": "b", "max_new_tokens": 4, "do_sample": true, "keep_hidden_states": true});
    assert_goes_on(&models, "text", &options(question), 4, UNSTEERED);
    let again: Steering = &|step, sampler| {
        if step == 3 {
            sampler.reset().unwrap();
        }
    };
    let reasoned = small_painting(json!({"bot_task": "think", "max_new_tokens": 2}));
    assert_goes_on(&models, "image", &reasoned.with_tensor("image", varied_picture(32, 48)).unwrap(), 7, again);
    let halves = small_painting(json!({"separate_advance": true, "cache": {"threshold": 1e9}}));
    assert_goes_on(&models, "image", &halves, 4, UNSTEERED);
}

fn flood_goes_on(device: Device) {
    let models = [(); 2].map(|()| load(device, "flood-tiny", json!({})));
    let steer: Steering = &|step, sampler| match step {
        5 | 33 => update(sampler, json!({"prompt": format!("walk {step}"), "replan_text": step == 5})),
        20 => sampler.update(&options(json!({})).with_tensor("path", varied(&[30, 3])).unwrap()).unwrap(),
        _ => {}
    };
    let request =
        small_motion(json!({"reset_history": true, "start": {"x": 1.5}}), 2).with_tensor("roots", varied(&[9, 3]));
    assert_goes_on(&models, "motion", &request.unwrap().with_tensor("offsets", varied(&[22, 3])).unwrap(), 36, steer);
}

fn two_forks_go_their_own_ways(device: Device) {
    let model = device.load("longlive2-tiny");
    let mut first = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap();
    blocks(&mut first, 2);
    let mut second = first.fork().unwrap();
    update(&mut second, json!({"prompt": "b"}));
    let turns: Vec<_> = (0..3).map(|_| [blocks(&mut second, 1), blocks(&mut first, 1)]).collect();
    let [steered, straight] =
        [0, 1].map(|own| Tensor::join(&turns.iter().map(|turn| turn[own].clone()).collect::<Vec<_>>()));
    assert_eq!(straight, streamed(&model, json!({"prompt": "a"}), 5).rows(4..10));
    assert_eq!(steered, streamed(&model, json!({"prompts": ["a", "a", "b"]}), 5).rows(4..10));
    assert_ne!(steered, straight);
}

fn decoded(decoder: &mut Decoder, latents: &Tensor) -> (usize, Tensor) {
    decoder.push(&latents.view()).unwrap();
    let pictures = decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap();
    (pictures.first, pictures.planar())
}

fn a_decoder_goes_on(device: Device) {
    for precision in ["bf16", "fp8"] {
        let (model, latents) =
            (load(device, "longlive2-tiny", json!({"precision": precision})), varied(&[4, 48, 2, 2]));
        let [mut plain, mut moved] = [(); 2].map(|()| model.decoder(&options(json!({}))).unwrap());
        for frame in 0..4 {
            moved = Decoder::from_bytes(&model, &moved.to_bytes().unwrap()).unwrap().fork().unwrap();
            assert!(
                decoded(&mut moved, &latents.rows(frame..frame + 1))
                    == decoded(&mut plain, &latents.rows(frame..frame + 1))
            );
        }
        let light = load(device, "longlive2-tiny", json!({"precision": precision, "vae_file": "MG-LightVAE.pth"}));
        assert_mentions(
            &refusal(Decoder::from_bytes(&light, &moved.to_bytes().unwrap()), abi::ERROR_BAD_FILE),
            &["another VAE"],
        );
        moved.push(&latents.view()).unwrap();
        assert_mentions(&refusal(moved.to_bytes(), abi::ERROR_STATE), &["16 frames are waiting"]);
    }
}

/// The committed files of each format, which the CPU wrote in f32. With `RILLET_TEST_WRITE_STATE` set, a missing one of the
/// latest format is written.
pub fn committed(name: &str, save: impl FnOnce(&PathBuf) -> rillet_rs::Result<()>) -> Vec<PathBuf> {
    // Lance and encoders are newer than format 1.
    let formats = if name.starts_with("lance") || name.ends_with("encoder") { 2..=2 } else { 1..=2 };
    let paths: Vec<_> = formats.map(|format| SOURCE.join(format!("tests/formats/state-{format}")).join(name)).collect();
    let latest = paths.last().unwrap();
    if std::env::var_os("RILLET_TEST_WRITE_STATE").is_some() && !latest.exists() {
        save(latest).unwrap();
    }
    paths
}

fn samplers_of_each_format_go_on(device: Device) {
    let clip = json!({"prompt": "a", "width": 32, "height": 32, "pixel_frames": 1, "sampling_steps": 3, "negative_prompt": "b"});
    let reply = json!({"prompt": "a", "forced_tokens": [7, 8, 9, 10]});
    let short = json!({"prompt": "a", "system_prompt": "", "guidance_scale": 1});
    // A short system prompt and a small source keep Lance's files small.
    let brief = json!({"prompt": "a", "system": "b", "vae_resolution": 32, "vit_resolution": 32});
    let with_source = |more| options(changed(brief.clone(), more)).with_tensor("image", varied_picture(8, 8)).unwrap();
    for (model, task, request, [before, after], output) in [
        (
            "wan/longlive2-tiny",
            "stream",
            small_stream(json!({"prompt": "a", "width": 32, "recache": "all"})),
            [7, 3],
            "latents",
        ),
        ("wan/longlive2-tiny", "generate", options(clip), [2, 1], "latents"),
        ("bagel/tiny", "text", options(changed(reply.clone(), json!({"max_tokens": 4}))), [2, 2], "token_log_probs"),
        ("bagel/tiny", "image", small_image(json!({"prompt": "a", "cache": {"kind": "taylor"}})), [2, 1], "latent"),
        (
            "hunyuan/tiny",
            "text",
            options(changed(reply, json!({"system_prompt": "", "max_new_tokens": 4}))),
            [2, 2],
            "token_log_probs",
        ),
        ("hunyuan/tiny", "image", small_painting(short), [1, 1], "latent"),
        (
            "lance/tiny",
            "text",
            with_source(json!({"forced_tokens": [7, 8, 9, 10], "max_tokens": 4})),
            [2, 2],
            "token_log_probs",
        ),
        ("lance/tiny", "image", with_source(json!({"steps": 3})), [2, 1], "latent"),
        ("lance/tiny", "video", with_source(json!({"steps": 3, "pixel_frames": 5})), [2, 1], "latent"),
        ("flood/flood-tiny", "motion", small_motion(json!({}), 1), [31, 2], "frame"),
    ] {
        let (name, model) = (format!("{}-{task}.sampler", model.split('/').next().unwrap()), device.load(model));
        let mut fresh = model.sampler(task, &request).unwrap();
        (0..before).for_each(|_| _ = fresh.step().unwrap());
        let paths = committed(&name, |path| fresh.save(path));
        let steps: Vec<Step> = (0..after).map(|_| fresh.step().unwrap()).collect();
        for path in paths {
            let mut loaded = Sampler::load(&model, &path).unwrap();
            steps.iter().for_each(|step| assert_eq!(loaded.step().unwrap(), *step, "{}", path.display()));
            assert_close(device, &loaded.read(output).unwrap(), &fresh.read(output).unwrap());
        }
    }
}

/// The first release wrote this file on Hopper, after three blocks, with its KV cache in 8 bits.
#[test]
#[ignore = "needs a Hopper GPU"]
fn an_8_bit_cache_of_format_1_goes_on() {
    let load = json!({"precision": "fp8", "fp8_parts": ["attention"]});
    let model = Device::Cuda.runtime(json!({})).load(&checkpoint("longlive2-tiny"), &load).unwrap();
    let mut fresh = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap();
    blocks(&mut fresh, 3);
    let mut loaded = Sampler::load(&model, &SOURCE.join("tests/formats/state-1-variants/hopper.sampler")).unwrap();
    let error = relative_error(&blocks(&mut loaded, 2), &blocks(&mut fresh, 2));
    // Two roundings of the cache, each of which moves a block by up to 0.02.
    assert!(error < 0.03, "{error}");
}

fn caches_and_decoders_of_each_format_go_on(device: Device) {
    let reply = json!({"prompt": "a", "forced_tokens": [7, 8]});
    let requests: [(_, _, _, &dyn Fn() -> Options, _, _); 5] = [
        ("wan/longlive2-tiny", "stream", "cache", &|| small_stream(json!({"prompt": "a", "width": 32})), 2, "latents"),
        (
            "bagel/tiny",
            "text",
            "context",
            &|| options(changed(reply.clone(), json!({"max_tokens": 2, "forced_tokens": [7, 480]}))),
            2,
            "token_log_probs",
        ),
        (
            "hunyuan/tiny",
            "text",
            "context",
            &|| options(changed(reply.clone(), json!({"system_prompt": ""}))),
            2,
            "token_log_probs",
        ),
        (
            "lance/tiny",
            "text",
            "context",
            &|| options(changed(reply.clone(), json!({"system": "b"}))),
            2,
            "token_log_probs",
        ),
        ("flood/flood-tiny", "motion", "snapshot", &|| small_motion(json!({}), 1), 30, "frame"),
    ];
    for (model, task, option, request, steps, output) in requests {
        let (name, model) = (format!("{}.cache", model.split('/').next().unwrap()), device.load(model));
        let run = |request: Options| {
            let mut sampler = model.sampler(task, &request).unwrap();
            (0..steps).for_each(|_| _ = sampler.step().unwrap());
            sampler
        };
        let fresh = run(request()).fork_cache(option).unwrap();
        let from = |cache: &Cache| run(request().with_cache(option, cache).unwrap()).read(output).unwrap();
        let expected = from(&fresh);
        for path in committed(&name, |path| fresh.save(path)) {
            assert_close(device, &from(&Cache::load(&model, &path).unwrap()), &expected);
        }
        assert_eq!(from(&Cache::from_bytes(&model, &fresh.to_bytes().unwrap()).unwrap()), expected, "{name}");
    }

    let (model, latents) =
        (load(device, "longlive2-tiny", json!({"vae_file": "MG-LightVAE.pth"})), varied(&[3, 48, 1, 1]));
    let mut fresh = model.decoder(&options(json!({}))).unwrap();
    decoded(&mut fresh, &latents.rows(0..2));
    let paths = committed("wan.decoder", |path| fresh.save(path));
    let ((_, expected), full_vae) = (decoded(&mut fresh, &latents.rows(2..3)), device.load("longlive2-tiny"));
    for path in paths {
        let (first, pictures) = decoded(&mut Decoder::load(&model, &path).unwrap(), &latents.rows(2..3));
        assert_eq!(first, 5);
        assert_close(device, &pictures, &expected);
        assert_mentions(&refusal(Decoder::load(&full_vae, &path), abi::ERROR_BAD_FILE), &["another VAE"]);
    }
}

#[test]
fn damaged_and_foreign_state_is_refused() {
    let folder = adapted_checkpoint("longlive2-tiny", &[("blocks.0.self_attn.q", [256, 256])]);
    let model = Device::Cpu.runtime(json!({})).load(folder.path(), &json!({})).unwrap();
    let whole = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap().to_bytes().unwrap();
    let flipped = |place: usize| [&whole[..place], &[whole[place] ^ 2], &whole[place + 1..]].concat();
    for (bytes, code, cause) in [
        (b"P6 64 32".to_vec(), abi::ERROR_BAD_FILE, "not state that rillet has saved"),
        (whole[..14].to_vec(), abi::ERROR_BAD_FILE, "cut short"),
        (whole[..whole.len() - 1].to_vec(), abi::ERROR_BAD_FILE, "cut short"),
        ([&whole[..12], &[3], &whole[13..]].concat(), abi::ERROR_UNSUPPORTED, "format 3"),
        (flipped(22), abi::ERROR_BAD_FILE, "header claims"),
        (flipped(60), abi::ERROR_BAD_FILE, "checksum"),
        (flipped(whole.len() - 99), abi::ERROR_BAD_FILE, "checksum"),
    ] {
        assert_mentions(&refusal(Sampler::from_bytes(&model, &bytes), code), &[cause]);
    }
    assert_mentions(
        &refusal(Cache::from_bytes(&model, &whole), abi::ERROR_INVALID_ARGUMENT),
        &["a sampler, not a cache"],
    );
    let adapted = model.derive(&options(json!({"lora": {"file": "a.safetensors"}}))).unwrap();
    for other in [&adapted, &Device::Cpu.load("longlive1-tiny"), &Device::Cpu.load("tiny")] {
        assert_mentions(&refusal(Sampler::from_bytes(other, &whole), abi::ERROR_INVALID_ARGUMENT), &["another model"]);
    }
    // The same weights in another folder and precision are the same model.
    let elsewhere = load(Device::Cpu, "longlive2-tiny", json!({"precision": "bf16"}));
    Sampler::from_bytes(&elsewhere, &whole).unwrap().advance().unwrap();
}

#[test]
fn a_save_that_fails_spoils_nothing() {
    let (model, folder) = (Device::Cpu.load("longlive2-tiny"), tempfile::tempdir().unwrap());
    let mut sampler = model.sampler("stream", &small_stream(json!({"prompt": "a"}))).unwrap();
    assert_mentions(
        &refusal(sampler.save(&folder.path().join("no/a")), abi::ERROR_NOT_FOUND),
        &["cannot write", "no/a"],
    );
    assert_mentions(&refusal(sampler.save(folder.path()), abi::ERROR_INVALID_ARGUMENT), &["not a plain file"]);
    assert_mentions(&refusal(Sampler::load(&model, &folder.path().join("b")), abi::ERROR_NOT_FOUND), &["/b"]);

    // A reader of the old file goes on seeing it whole.
    let path = folder.path().join("a");
    sampler.save(&path).unwrap();
    let (old, mut reader, mut seen) = (sampler.to_bytes().unwrap(), std::fs::File::open(&path).unwrap(), Vec::new());
    assert_eq!(blocks(&mut sampler, 2), streamed(&model, json!({"prompt": "a"}), 2));
    sampler.save(&path).unwrap();
    std::io::Read::read_to_end(&mut reader, &mut seen).unwrap();
    assert!(seen == old && std::fs::read(&path).unwrap() == sampler.to_bytes().unwrap());
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
