//! HunyuanImage-3's text: its constraints, its system prompts, its turns, and the image that follows it.

use rillet_integration::*;
use rillet_rs::{Model, Options, Sampler, Tensor, abi};
use serde_json::{Value as Json, json};

on_each_device!(reasoning_passes_its_rows_to_the_picture, replies_share_a_pass, hidden_states_equal_those_of_a_prefill);

fn ids(model: &Model, text: &str) -> Vec<i64> {
    model.run("tokenize", &options(json!({"text": text}))).unwrap().tensor("ids").unwrap().integers().to_vec()
}

fn text_of(model: &Model, ids: &[i64]) -> String {
    String::from_utf8(
        model.run("detokenize", &options(json!({"ids": ids}))).unwrap().tensor("text").unwrap().bytes().to_vec(),
    )
    .unwrap()
}

fn question(changes: Json) -> Options {
    options(changed(json!({"prompt": "a red fox", "system_prompt": "", "max_new_tokens": 12}), changes))
}

fn reply(model: &Model, changes: Json, output: &str) -> Tensor {
    finished(&mut model.sampler("text", &question(changes)).unwrap(), output)
}

/// Each row of the sequence, as text.
fn sequence(model: &Model, request: Json) -> rillet_rs::Result<Vec<String>> {
    let tokens = model.run("sequence", &options(request))?.tensor("tokens")?;
    Ok(tokens.integers().chunks(tokens.shape()[1]).map(|row| text_of(model, row)).collect())
}

fn reasoning_passes_its_rows_to_the_picture(device: Device) {
    let model = device.runtime(json!({"prefix_cache_bytes": 0})).load(&checkpoint("hunyuan/tiny"), &json!({})).unwrap();
    let thought = "a house</think><recaption>a small house</recaption>";
    let request = json!({"bot_task": "think_recaption", "auto_size": true, "guidance_scale": 1, "forced_tokens": ids(&model, thought)});
    let mut sampler = model.sampler("image", &small_painting(request)).unwrap();
    assert_mentions(&refusal(sampler.read("latent"), abi::ERROR_STATE), &["text stage"]);
    let prompt_rows = sampler.describe().unwrap()["computed_rows"].as_u64().unwrap();

    let (latent, description) = (finished(&mut sampler, "latent"), sampler.describe().unwrap());
    let written = text_of(&model, sampler.read("tokens").unwrap().integers());
    assert!(written.starts_with(&format!("{thought}<answer><boi><img_size_128><img_ratio_")), "{written}");
    // Only the ratio, which the text stage chose but was never fed.
    assert_eq!(description["computed_rows"], prompt_rows + 1);
    assert_eq!(sampler.read("cot_text").unwrap().bytes(), thought.as_bytes());
    let plain = json!({"cot_text": thought, "guidance_scale": 1, "width": description["width"], "height": description["height"]});
    assert_close(device, &latent, &finished(&mut model.sampler("image", &small_painting(plain)).unwrap(), "latent"));
    sampler.reset().unwrap();
    assert_eq!(finished(&mut sampler, "latent"), latent);
}

fn replies_share_a_pass(device: Device) {
    let model = device
        .runtime(json!({}))
        .load(&checkpoint("hunyuan/tiny"), &json!({"precision": "fp8", "expert_bits": 4}))
        .unwrap();
    let requests = (0..18).map(|number| json!({"prompt": "fox ".repeat(number), "forced_tokens": vec![number; 6], "max_new_tokens": 6, "keep_logits": true}));
    let mut samplers: Vec<Sampler> =
        requests.clone().map(|request| model.sampler("text", &question(request)).unwrap()).collect();
    (0..6).for_each(|_| Sampler::step_batch(&mut samplers).unwrap().into_iter().for_each(|step| assert!(step.is_ok())));
    for (sampler, request) in samplers.iter_mut().zip(requests.clone()) {
        // Activations in FP8 would be off by more.
        assert!(relative_error(&sampler.read("logits").unwrap(), &reply(&model, request, "logits")) < 0.02);
    }
    let unquantised =
        device.runtime(json!({})).load(&checkpoint("hunyuan/tiny"), &json!({"precision": "bf16"})).unwrap();
    let expected = reply(&unquantised, requests.clone().next().unwrap(), "logits");
    assert!(relative_error(&samplers[0].read("logits").unwrap(), &expected) > 0.015, "nothing was quantised");
    assert_eq!(samplers[0].describe().unwrap()["graphs"], if device == Device::Cuda { 2 } else { 0 });
}

fn hidden_states_equal_those_of_a_prefill(device: Device) {
    let (model, forced) = (device.load("hunyuan/tiny"), [7, 8, 9]);
    let request = json!({"keep_hidden_states": true, "forced_tokens": forced, "max_new_tokens": 3, "prompt": "a"});
    let states = reply(&model, request.clone(), "hidden_states");
    let rows = model
        .run("sequence", &options(json!({"prompt": "a", "system_prompt": "", "bot_task": "auto"})))
        .unwrap()
        .tensor("tokens")
        .unwrap()
        .shape()[1];
    assert_eq!(states.shape(), [rows + 2, 256]);
    // The same rows, all from the prefill of a longer sequence.
    let turns = json!([{"text": "a"}, {"role": "assistant", "text": text_of(&model, &forced)}]);
    assert_eq!(ids(&model, &text_of(&model, &forced)), forced);
    assert_close(
        device,
        &reply(&model, changed(request, json!({"items": turns})), "hidden_states").rows(0..rows + 2),
        &states,
    );
}

#[test]
fn an_answer_never_starts_an_image() {
    let model = Device::Cpu.load("hunyuan/tiny");
    let request = |seed: i64| json!({"seed": seed, "temperature": 1000, "top_k": 0, "top_p": 1, "max_new_tokens": 150, "stop_tokens": []});
    let written: String =
        (0..6).map(|seed| text_of(&model, reply(&model, request(seed), "tokens").integers())).collect();
    assert!(
        written.len() > 1000
            && ["<boi>", "<eoi>", "<img>", "<cfg>", "<timestep>", "<joint_img_sep>", "<img_size_128>", "<img_ratio_"]
                .iter()
                .all(|banned| !written.contains(banned))
    );
    let tokens = |changes| reply(&model, changes, "tokens");
    assert_eq!(tokens(json!({"seed": 1})), tokens(json!({"seed": 1})));
    assert_ne!(tokens(json!({"seed": 1})), tokens(json!({"seed": 2})));
    assert_eq!(tokens(json!({"top_k": 1})), tokens(json!({"do_sample": false})));
}

#[test]
fn a_stop_token_ends_an_answer_and_is_not_shown() {
    let model = Device::Cpu.load("hunyuan/tiny");
    let free = reply(&model, json!({"do_sample": false, "stop_tokens": []}), "tokens").integers().to_vec();
    let end = (1..free.len())
        .find(|end| {
            !free[..*end].contains(&free[*end]) && ids(&model, &text_of(&model, &free[*end..=*end])) == [free[*end]]
        })
        .unwrap();
    let stopped = json!({"do_sample": false, "stop_tokens": text_of(&model, &free[end..=end])});
    assert_eq!(reply(&model, stopped.clone(), "tokens").integers(), &free[..=end]);
    assert_eq!(reply(&model, stopped, "reply").bytes(), text_of(&model, &free[..end]).as_bytes());
    assert_mentions(
        &refusal(model.sampler("text", &question(json!({"stop_tokens": "two words"}))), abi::ERROR_INVALID_ARGUMENT),
        &["`two words`"],
    );
}

#[test]
fn a_size_can_be_chosen_without_reasoning() {
    let model = Device::Cpu.load("hunyuan/tiny-base");
    let ratio = reply(&model, json!({"bot_task": "img_ratio"}), "tokens");
    assert!(ratio.shape() == [1] && text_of(&model, ratio.integers()).starts_with("<img_ratio_"));
    let mut sampler =
        model.sampler("image", &small_painting(json!({"auto_size": true, "system_prompt": "", "steps": 1}))).unwrap();
    assert_eq!(finished(&mut sampler, "tokens"), ratio);
    let size = sampler.describe().unwrap();
    let rows = sequence(&model, json!({"prompt": "", "height": size["height"], "width": size["width"]})).unwrap();
    assert!(rows[0].contains(&text_of(&model, ratio.integers())));
}

#[test]
fn turns_follow_the_template() {
    let model = Device::Cpu.load("hunyuan/tiny");
    let items = json!([{"text": "1"}, {"text": "2"}, {"role": "assistant", "text": "3</think>4"}]);
    let request =
        json!({"system_prompt": "0", "items": items, "prompt": "5", "cot_text": "6</think><recaption>7</recaption>"});
    let rows = sequence(&model, request.clone()).unwrap();
    let expected = "<|startoftext|>0\n\nUser: 12\n\nAssistant: <think>3</think>4\n\nUser: 5\n\nAssistant: <think>6</think><recaption>7</recaption><answer><boi>";
    assert!(
        rows[0].starts_with(expected)
            && rows[1].starts_with(&expected.replace(|digit| ('1'..='7').contains(&digit), "<cfg>")),
        "{rows:?}"
    );
    let dropped = sequence(&model, changed(request, json!({"drop_think": true}))).unwrap();
    assert!(dropped[0].starts_with(&expected.replace("<think>3</think>", "").replace("<think>6</think>", "")));
    assert_mentions(&refusal(sequence(&model, json!({"items": items})), abi::ERROR_INVALID_ARGUMENT), &["user's turn"]);
}

#[test]
fn presets_are_read_as_data() {
    let (folder, runtime) = (edited_checkpoint("hunyuan/tiny", |_, _| ()), Device::Cpu.runtime(json!({})));
    let start = |request: Json| {
        let rows = sequence(
            &runtime.load(folder.path(), &json!({"parts": []})).unwrap(),
            changed(json!({"prompt": "x"}), request),
        )?;
        rillet_rs::Result::Ok(rows[0]["<|startoftext|>".len()..rows[0].find("User: ").unwrap()].to_owned())
    };
    assert_eq!(start(json!({"system_prompt": " a "})).unwrap(), " a \n\n");
    assert_mentions(
        &refusal(start(json!({"use_system_prompt": "en_unified"})), abi::ERROR_NOT_FOUND),
        &["no system_prompt.py"],
    );
    let source = "\u{feff}raise SystemExit\r\nunified_system_prompt_en = \"\"\"\r\nOne.\r\nTwo.\r\n\"\"\"\r\nv = 'Three.'\r\nP = {'en_vanilla': [v]}\r\n";
    std::fs::write(folder.path().join("files/system_prompt.py"), source).unwrap();
    let presets = ["en_unified", "dynamic", "None"].map(|preset| start(json!({"use_system_prompt": preset})).unwrap());
    assert_eq!(presets, ["One.\nTwo.\n\n", "Three.\n\n", ""]);
    assert_mentions(
        &refusal(start(json!({"use_system_prompt": "en_recaption"})), abi::ERROR_BAD_FILE),
        &["system_prompt.py", "en_recaption"],
    );
}
