//! A stream with live input and live controls: video to video, VACE, TAEHV, mixed prompts and restarts.

use crate::saving::committed;
use rillet_integration::*;
use rillet_rs::{Decoder, Encoder, Model, Options, Pixels, Sampler, Tensor, abi};
use serde_json::{Value as Json, json};

on_each_device!(
    any_chunks_give_the_same_video,
    an_encoder_gives_what_frames_give,
    an_encoder_of_each_format_goes_on,
    a_restart_equals_an_earlier_update,
    saved_state_goes_on_from_any_step,
    controls_apply_from_the_next_block,
    lora_strengths_are_those_of_loading,
    a_preview_estimates_the_block,
    taehv_decodes_a_frame_at_a_time_across_saves,
    a_steady_stream_allocates_nothing,
);

const VACE: &str = "Wan2_1-VACE_module_1_3B_bf16.safetensors";
const SIZE: [usize; 2] = [16, 32];

fn load(device: Device, name: &str, options: Json) -> Model {
    device.runtime(json!({})).load(&checkpoint(name), &changed(options, json!({"released_lora": false}))).unwrap()
}

fn with_taehv(device: Device) -> Model {
    load(device, "causal-forcing-tiny", json!({"vae_file": "taew2_1.pth", "vae_encoder_file": "taew2_1.pth"}))
}

fn with_vace(device: Device) -> Model {
    load(device, "longlive1-vace-tiny", json!({"vace_file": VACE}))
}

/// Blocks of two in a window that is full after two, so that later blocks evict.
fn stream(model: &Model, changes: Json) -> Sampler {
    let small = json!({"prompt": "a fox", "height": SIZE[0], "width": SIZE[1], "local_attn_size": 4, "sink_size": 1});
    model.sampler("stream", &small_stream(changed(small, changes))).unwrap()
}

/// A video whose frames differ by unequal amounts, so that its motion varies.
fn video(frames: usize) -> Tensor {
    let (noise, area) = (varied(&[frames, 3, SIZE[0], SIZE[1]]), 3 * SIZE[0] * SIZE[1]);
    let values = noise.values().iter().enumerate().map(|(index, value)| value * 0.02 * (index / area * 5 % 11) as f32);
    Tensor::floats(noise.shape(), values.collect())
}

fn give(sampler: &mut Sampler, tensors: &[(&str, &Tensor)], frames: std::ops::Range<usize>) {
    let add =
        |all: Options, (name, tensor): &(&str, &Tensor)| all.with_tensor(name, tensor.rows(frames.clone())).unwrap();
    sampler.update(&tensors.iter().fold(options(json!({})), add)).unwrap();
}

fn count(sampler: &Sampler, name: &str) -> usize {
    sampler.describe().unwrap()[name].as_u64().unwrap() as usize
}

fn mask(frames: usize) -> Tensor {
    let noise = varied(&[frames, 1, SIZE[0], SIZE[1]]);
    Tensor::floats(noise.shape(), noise.values().iter().map(|value| value.abs()).collect())
}

fn any_chunks_give_the_same_video(device: Device) {
    let (video, mask) = (video(24), mask(24));
    let all = [("video", &video), ("control_video", &video), ("control_mask", &mask)];
    for (model, tensors, first_needed) in [(with_taehv(device), &all[..1], 8), (with_vace(device), &all[..], 5)] {
        let settings = json!({"inputs": ["video"], "adaptive_strength": true, "pixel_frames": 21});
        let mut whole = stream(&model, settings.clone());
        give(&mut whole, tensors, 0..24);
        let expected = blocks(&mut whole, 3);

        let (mut sampler, mut given, mut made) = (stream(&model, settings), 0, Vec::new());
        assert_eq!(count(&sampler, "frames_needed"), first_needed);
        for _ in 0..3 {
            // One frame, and then all that the block lacks.
            for frames in [1, count(&sampler, "frames_needed") - 1] {
                assert_mentions(&refusal(sampler.step(), abi::ERROR_STATE), &["waits for", "`video`"]);
                give(&mut sampler, tensors, given..given + frames);
                given += frames;
            }
            made.push(blocks(&mut sampler, 1));
        }
        assert_eq!((given, count(&sampler, "finished_frames")), (21, 21));
        assert_eq!(Tensor::join(&made), expected);
    }
}

fn push(encoder: &mut Encoder, frames: &Tensor) {
    let ([height, width], area) = (SIZE, SIZE[0] * SIZE[1]);
    let at = |index: usize| frames.values()[index / (3 * area) * 3 * area + index % 3 * area + index / 3 % area];
    let bytes: Vec<u8> = (0..frames.values().len()).flat_map(|index| at(index).to_ne_bytes()).collect();
    encoder.push(&Pixels { bytes: &bytes, format: abi::FORMAT_RGB32F, width, height }).unwrap();
}

fn an_encoder_gives_what_frames_give(device: Device) {
    let video = video(21);
    let all = [("video", &video), ("control_video", &video)];
    for (model, inputs) in [(with_taehv(device), &["video"][..]), (with_vace(device), &["video", "control"])] {
        let settings = json!({"adaptive_strength": true, "pixel_frames": 21, "inputs": inputs});
        let [mut direct, mut fed] = [(); 2].map(|()| stream(&model, settings.clone()));
        give(&mut direct, &all[..inputs.len()], 0..21);
        let mut encoder =
            model.encoder(&options(json!({"height": SIZE[0], "width": SIZE[1], "inputs": inputs}))).unwrap();
        for frames in [0..2, 2..3, 3..14, 14..21] {
            push(&mut encoder, &video.rows(frames));
            encoder.feed(&mut fed).unwrap();
            encoder = Encoder::from_bytes(&model, &encoder.to_bytes().unwrap()).unwrap();
        }
        encoder.finish().and_then(|()| encoder.feed(&mut fed)).unwrap();
        assert_close(device, &blocks(&mut fed, 3), &blocks(&mut direct, 3));
        assert_eq!(fed.describe().unwrap()["strength"], direct.describe().unwrap()["strength"]);
        assert!(fed.describe().unwrap()["strength"].as_f64().unwrap() < 0.79);
    }
}

fn an_encoder_of_each_format_goes_on(device: Device) {
    let (model, video) = (with_taehv(device), video(8));
    let mut fresh = model.encoder(&options(json!({"height": SIZE[0], "width": SIZE[1]}))).unwrap();
    let latents = |encoder: &mut Encoder| {
        let mut sampler = stream(&model, json!({"inputs": ["video"]}));
        push(encoder, &video.rows(2..8));
        encoder.feed(&mut sampler).unwrap();
        blocks(&mut sampler, 1)
    };
    push(&mut fresh, &video.rows(0..2));
    let paths = committed("wan.encoder", |path| fresh.save(path));
    let expected = latents(&mut fresh);
    for path in paths {
        assert_close(device, &latents(&mut Encoder::load(&model, &path).unwrap()), &expected);
    }
}

/// A stream with both inputs and enough of them for four blocks.
fn controlled(model: &Model, changes: Json) -> Sampler {
    let (mut sampler, video) =
        (stream(model, changed(json!({"strength": 0.9, "sampling_steps": 3}), changes)), video(29));
    give(&mut sampler, &[("video", &video), ("control_video", &video), ("control_mask", &mask(29))], 0..29);
    sampler
}

fn changes() -> [Json; 4] {
    [
        json!({"prompt": "a boat", "seed": 3, "control_scale": 0.5}),
        json!({"prompts": ["a fox", "rain"], "prompt_weights": [[1, 2], [0.1, 0.7]], "transition_blocks": 2}),
        json!({"guidance_scale": 2, "strength": 0.95, "sampling_steps": 4, "cut": true}),
        json!({"inputs": ["control"], "prompts": ["rain", "a boat"]}),
    ]
}

fn a_restart_equals_an_earlier_update(device: Device) {
    let mut before = controlled(&with_vace(device), json!({"multi_shot_rope_offset": 8}));
    blocks(&mut before, 2);
    let unchanged = blocks(&mut before.fork().unwrap(), 2);
    for (index, change) in changes().into_iter().enumerate() {
        let [mut early, mut late] = [(); 2].map(|()| before.fork().unwrap());
        early.update(&options(changed(change.clone(), json!({"close_block": true})))).unwrap();
        let expected = blocks(&mut early, 2);
        assert!(relative_error(&expected, &unchanged) > 0.02, "{change}");

        assert_eq!(late.step().unwrap().ready, None);
        // The change comes with the restart, or is pending when that comes.
        late.update(&options(changed(change.clone(), json!({"restart": index % 2 == 0})))).unwrap();
        late.update(&options(json!({"restart": true}))).unwrap();
        refusal(late.fork_cache("cache"), abi::ERROR_STATE);
        assert!(blocks(&mut late, 2) == expected, "{change}");
    }
}

fn saved_state_goes_on_from_any_step(device: Device) {
    let model = with_vace(device);
    let run = |saves: bool| {
        let (mut sampler, mut made) =
            (controlled(&model, json!({"adaptive_strength": true, "strength": 1, "sampling_steps": 4})), Vec::new());
        let mut updates = changes().into_iter().chain([json!({"guidance_scale": 1, "restart": true})]);
        while made.len() < 4 {
            if sampler.step().unwrap().ready.is_some() {
                made.push(sampler.read("latents").unwrap());
            } else if let Some(update) = updates.next() {
                sampler.update(&options(update)).unwrap();
            }
            if saves {
                sampler = Sampler::from_bytes(&model, &sampler.to_bytes().unwrap()).unwrap();
            }
        }
        assert!(updates.next().is_none());
        Tensor::join(&made)
    };
    assert_eq!(run(true), run(false));
}

fn controls_apply_from_the_next_block(device: Device) {
    let model = with_vace(device);
    let settings =
        json!({"seed": 5, "strength": 0.95, "control_scale": 0.25, "guidance_scale": 3, "sampling_steps": 2});
    let mut updated = controlled(&model, json!({}));
    updated.update(&options(settings.clone())).unwrap();
    let in_force = &updated.describe().unwrap()["options"];
    assert!(settings.as_object().unwrap().iter().all(|(name, value)| in_force[name].as_f64() == value.as_f64()));
    let mut made_so = controlled(&model, settings);
    assert_eq!(blocks(&mut updated, 2), blocks(&mut made_so, 2));

    updated.step().unwrap();
    updated.update(&options(json!({"strength": 0, "guidance_scale": 1}))).unwrap();
    assert_eq!(blocks(&mut updated, 1), blocks(&mut made_so, 1));
    assert_eq!(blocks(&mut updated, 1), updated.read("video_latents").unwrap());
    assert_eq!(updated.describe().unwrap()["cached_frames"], json!([0, 5, 6, 7]));
}

fn lora_strengths_are_those_of_loading(device: Device) {
    let modules = [("blocks.0.self_attn.q", [256, 256]), ("blocks.1.cross_attn.v", [256, 256])];
    let (folder, runtime) = (adapted_checkpoint("causal-forcing-tiny", &modules), device.runtime(json!({})));
    let [model, stronger] = [1.0, 3.0].map(|strength| {
        runtime.load(folder.path(), &json!({"lora": [{"file": "a.safetensors", "strength": strength}]})).unwrap()
    });
    let (mut sampler, mut plain) = (stream(&model, json!({})), stream(&model, json!({})));
    sampler.step().unwrap();
    assert_mentions(
        &refusal(sampler.update(&options(json!({"lora_strengths": [1, 2]}))), abi::ERROR_INVALID_ARGUMENT),
        &["1 LoRAs"],
    );
    sampler.update(&options(json!({"lora_strengths": [3]}))).unwrap();
    let mut restarted = sampler.fork().unwrap();
    restarted.update(&options(json!({"restart": true}))).unwrap();
    assert_eq!(blocks(&mut restarted, 2), blocks(&mut stream(&stronger, json!({})), 2));
    assert_eq!(blocks(&mut sampler, 1), blocks(&mut plain, 1));
    assert!(relative_error(&blocks(&mut sampler, 1), &blocks(&mut plain, 1)) > 0.02);
}

fn a_preview_estimates_the_block(device: Device) {
    let model = with_taehv(device);
    let steps = |count: usize| json!({"sampling_steps": count, "denoising_step_list_first_chunk": []});
    let mut sampler = stream(&model, steps(2));
    refusal(sampler.read("preview"), abi::ERROR_STATE);
    sampler.step().unwrap();
    // A block of one step ends with the same estimate.
    assert_eq!(sampler.read("preview").unwrap(), blocks(&mut stream(&model, steps(1)), 1));
    assert_eq!(blocks(&mut sampler, 1), sampler.read("preview").unwrap());
}

fn frames_of(decoder: &mut Decoder, latents: &Tensor) -> Tensor {
    decoder.push(&latents.view()).unwrap();
    decoder.take(abi::FORMAT_RGB32F).unwrap().unwrap().planar()
}

fn taehv_decodes_a_frame_at_a_time_across_saves(device: Device) {
    let (model, latents) = (with_taehv(device), varied(&[4, 16, 2, 3]));
    let mut decoder = model.decoder(&options(json!({}))).unwrap();
    let whole = frames_of(&mut decoder, &latents);
    decoder.reset().unwrap();
    let parts = [0, 1, 2, 3].map(|frame| {
        decoder = Decoder::from_bytes(&model, &decoder.to_bytes().unwrap()).unwrap();
        frames_of(&mut decoder, &latents.rows(frame..frame + 1))
    });
    assert_eq!(parts.each_ref().map(|frames| frames.shape()[0]), [1, 4, 4, 4]);
    assert_eq!(Tensor::join(&parts), whole);
}

fn a_steady_stream_allocates_nothing(device: Device) {
    let (runtime, files) =
        (device.runtime(json!({})), json!({"vae_file": "taew2_1.pth", "vae_encoder_file": "taew2_1.pth"}));
    let model = runtime.load(&checkpoint("causal-forcing-tiny"), &files).unwrap();
    let mut sampler = stream(&model, json!({"inputs": ["video"], "num_frame_per_block": 1}));
    let mut encoder = model.encoder(&options(json!({"height": SIZE[0], "width": SIZE[1]}))).unwrap();
    let mut decoder = model.decoder(&options(json!({}))).unwrap();
    let [.., before, _, after] = [(); 8].map(|()| {
        push(&mut encoder, &video(4));
        assert!(encoder.feed(&mut sampler).unwrap());
        sampler.advance().and_then(|_| decoder.push(&sampler.view("latents")?)).unwrap();
        decoder.take(abi::FORMAT_RGB8).unwrap().unwrap();
        crate::fitting::counter(&runtime, "allocations")
    });
    assert_eq!(before, after);
}

#[test]
fn ranks_follow_every_control_and_restart() {
    let load = json!({"vace_file": VACE, "released_lora": false});
    for layout in [json!({"guidance_ranks": 2}), json!({"ulysses_ranks": 2, "split_weights": true})] {
        let (alone, split) =
            crate::ranks::alone_and_split(&checkpoint("longlive1-vace-tiny"), load.clone(), 2, layout, |_, model| {
                let mut sampler = controlled(&model, json!({}));
                Tensor::join(&changes().map(|change| {
                    sampler
                        .step()
                        .and_then(|_| sampler.update(&options(changed(change, json!({"restart": true})))))
                        .unwrap();
                    blocks(&mut sampler, 1)
                }))
            });
        split.iter().for_each(|out| assert_close(Device::Cpu, out, &alone));
    }
}

#[test]
fn bad_input_is_refused_and_changes_nothing() {
    let (model, frames) = (with_taehv(Device::Cpu), video(8));
    let (mut sampler, mut untouched) = (stream(&model, json!({})), stream(&model, json!({})));
    [&mut sampler, &mut untouched].into_iter().for_each(|sampler| give(sampler, &[("video", &frames)], 0..8));
    let bytes = Tensor::floats(frames.shape(), vec![255.0; frames.values().len()]);
    for (update, tensor, cause) in [
        (json!({"prompt_weights": [0.5, 0.5], "prompts": ["a", "b"]}), None, "list of rows"),
        (json!({"prompt_weights": [[0, 0]], "prompts": ["a", "b"]}), None, "a weight above 0"),
        (json!({"prompt_weights": [[-1]]}), None, "the least is 0"),
        (json!({"sampling_steps": 3, "denoising_step_list": [900]}), None, "only one of them"),
        (json!({"inputs": ["control"]}), None, "`vace_file`"),
        (json!({}), Some(("prompt_embeds", varied(&[2, 3, 128]))), "`prompt_weights`"),
        (json!({"prompt": "a boat"}), Some(("video", bytes)), "from -1 to 1"),
        (json!({}), Some(("video", varied(&[1, 3, 16, 16]))), "[any, 3, 16, 32]"),
        (json!({}), Some(("video_latents", varied(&[1, 16, 2, 4]))), "both as `video` and as `video_latents`"),
        (json!({}), Some(("control_mask", mask(1))), "needs `control_video`"),
    ] {
        let update = options(changed(update, json!({"seed": 1})));
        let update =
            tensor.into_iter().fold(update, |update, (name, tensor)| update.with_tensor(name, tensor).unwrap());
        assert_mentions(&refusal(sampler.update(&update), abi::ERROR_INVALID_ARGUMENT), &[cause]);
    }
    assert_eq!(blocks(&mut sampler, 1), blocks(&mut untouched, 1));

    let both =
        options(json!({"prompt": "a", "inputs": ["video"]})).with_tensor("initial_latents", varied(&[1, 16, 2, 4]));
    assert_mentions(
        &refusal(model.sampler("stream", &both.unwrap()), abi::ERROR_INVALID_ARGUMENT),
        &["`initial_latents`"],
    );
}

#[test]
fn a_frame_wise_stream_takes_an_image_as_its_first_latent_frame() {
    let (model, image) = (Device::Cpu.load("causal-forcing-tiny"), varied(&[3, 16, 32]));
    let video = Tensor::floats(&[1, 3, 16, 32], image.values().to_vec());
    let encoded = model.run("encode_video", &options(json!({})).with_tensor("video", video).unwrap()).unwrap();
    let [from_image, from_latents] =
        [("image", image), ("initial_latents", encoded.tensor("latents").unwrap())].map(|(name, tensor)| {
            blocks(
                &mut model
                    .sampler("stream", &options(json!({"prompt": "a"})).with_tensor(name, tensor).unwrap())
                    .unwrap(),
                3,
            )
        });
    assert_eq!(from_image, from_latents);
}

#[test]
fn a_cut_is_on_offer_only_where_it_starts_a_shot() {
    let offers = |model: &Model| {
        let sampler = model.sampler("stream", &options(json!({"prompt": "a", "width": 32, "height": 32}))).unwrap();
        sampler.describe().unwrap()["controls"].as_array().unwrap().contains(&json!("cut"))
    };
    let demo = Device::Cpu.runtime(json!({})).load(&SOURCE.join("examples/demo/model"), &json!({})).unwrap();
    assert_eq!(
        [Device::Cpu.load("longlive2-tiny"), Device::Cpu.load("longlive1-tiny"), demo].each_ref().map(offers),
        [true, false, false]
    );
}

/// The golden cases fill no tile of the convolution kernels.
#[test]
#[ignore = "needs a GPU"]
fn taehv_on_cuda_agrees_with_the_cpu_over_many_tiles() {
    for (name, file, [height, width]) in
        [("causal-forcing-tiny", "taew2_1.pth", [136, 200]), ("longlive2-tae-tiny", "taew2_2.safetensors", [208, 304])]
    {
        let [on_cpu, on_cuda] = [Device::Cpu, Device::Cuda].map(|device| {
            let model = load(device, name, json!({"vae_file": file, "vae_encoder_file": file}));
            let video = options(json!({})).with_tensor("video", varied(&[13, 3, height, width])).unwrap();
            let latents = model.run("encode_video", &video).and_then(|outputs| outputs.tensor("latents")).unwrap();
            [frames_of(&mut model.decoder(&options(json!({}))).unwrap(), &varied(latents.shape())), latents]
        });
        on_cuda.iter().zip(&on_cpu).for_each(|(out, expected)| assert_close(Device::Cuda, out, expected));
    }
}
