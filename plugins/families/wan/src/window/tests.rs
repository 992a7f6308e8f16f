use super::*;
use crate::prompts::PromptSchedule;
use rillet_sdk::Value;
use serde_json::{Value as Json, json};

fn record(kind: &str, pass: &Pass) -> Json {
    let rounded = |position: f64| (position * 1000.0).round() / 1000.0;
    json!({
        "kind": kind,
        "frames": pass.frames.clone().collect::<Vec<_>>(),
        "query_positions": pass.positions.iter().copied().map(rounded).collect::<Vec<_>>(),
        "attends": pass.attends.iter().map(|entry| entry.frame).collect::<Vec<_>>(),
        "key_positions": pass.attends.iter().map(|entry| rounded(entry.position)).collect::<Vec<_>>(),
    })
}

fn simulate(params: &Map) -> Vec<Json> {
    let mut window = Window::new(WindowRules::from_options(params).unwrap());
    let (block, mut steps) = (window.rules.block, Vec::new());
    for _ in 0..params.count("initial_frames").unwrap_or(0) / block {
        window.open_block(block, false);
        steps.push(record("clean", &window.close_block()));
    }
    let prompt_schedule = PromptSchedule::from_texts(params.texts("prompts"), "The scene transitions. ", false);
    for index in 0..params.texts("prompts").count() {
        let entry = prompt_schedule.at_block(index);
        if index > 0
            && window.rules.recache != Recache::None
            && entry.prompt != prompt_schedule.at_block(index - 1).prompt
        {
            steps.push(record("rebuild", &window.recache()));
        }
        window.open_block(if index == 0 && params.flag("independent_first_frame") { 1 } else { block }, entry.cut);
        steps.push(record("denoise", &window.pass()));
        steps.push(record("clean", &window.close_block()));
    }
    steps
}

#[test]
fn follows_the_published_traces() {
    let file: Json = serde_json::from_str(include_str!("../../../../../tests/golden/wan/kv-traces.json")).unwrap();
    let traces = file["traces"].as_array().unwrap();
    assert!(traces.len() >= 13);
    for trace in traces {
        let Value::Map(params) = trace["params"].clone().into() else { panic!("params are a map") };
        let (ours, mut theirs) = (simulate(&params), trace["steps"].as_array().unwrap().clone());
        for step in &mut theirs {
            for name in ["query_positions", "key_positions"] {
                step[name] = step[name].as_array().unwrap().iter().map(|position| json!(position.as_f64())).collect();
            }
        }
        assert_eq!(ours.len(), theirs.len(), "{}", trace["name"]);
        ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs, "{}", trace["name"]));
    }
}

/// Storage must hold, in each slot that a pass reads, the frame that the list says.
#[test]
fn slots_stay_true_and_dense_under_any_accepted_settings() {
    let mut state = 1u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    };
    for _ in 0..3000 {
        let (block, sink) = (1 + below(4), below(5));
        let (size, recache) = (block + sink + below(8), ["none", "keep_sink", "all"][below(3)]);
        let options = Map::new()
            .with("num_frame_per_block", block)
            .with("sink_size", sink)
            .with("local_attn_size", size)
            .with("cache_frames", size + if recache == "none" { below(2) * below(6) } else { 0 })
            .with("multi_shot_sink", below(2) == 0)
            .with("shot_clean_recache", below(2) == 0)
            .with("recache", recache);
        let mut window = Window::new(WindowRules::from_options(&options).unwrap());
        let (dense, mut storage) = (window.rules.capacity == size, vec![usize::MAX; window.rules.capacity]);
        let mut run = |pass: Pass| {
            pass.writes.iter().rev().zip(pass.frames.rev()).for_each(|(slot, frame)| storage[*slot] = frame);
            assert!(
                pass.attends.len() <= size && pass.attends.iter().all(|entry| storage[entry.slot] == entry.frame),
                "{options:?}"
            );
            assert!(!dense || pass.attends.iter().all(|entry| entry.slot < pass.attends.len()), "{options:?}");
        };
        for index in 0..20 {
            if index > 0 && recache != "none" && below(4) == 0 {
                run(window.recache());
            }
            let cut = index > 0 && below(3) == 0 && window.rules.check_cut(window.frames).is_ok();
            window.open_block(if index == 0 { 1 + below(2) * (block - 1) } else { block }, cut);
            run(window.pass());
            run(window.close_block());
        }
    }
}
