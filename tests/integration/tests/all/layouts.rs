//! Golden cases and the command line, on several ranks.

use crate::golden::{cases, check_all, errors, faults};
use rillet_integration::*;
use rillet_rs::read_tensors;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Those that every rank does whole.
const UNSPLIT_TASKS: [&str; 9] =
    ["text_encode", "encode_clip", "vae_decode", "vae_encode", "vae", "preprocess", "tokenize", "sequence", "vision"];

/// `t2 u2 experts` is two tensor ranks by two Ulysses ranks, with `split_experts`.
fn flags(layout: &str) -> Vec<String> {
    let (mut ranks, mut flags) = (1, Vec::new());
    for word in layout.split(' ') {
        let axis = ["tensor", "ulysses", "ring", "guidance"].into_iter().find(|axis| axis[..1] == word[..1]);
        let degree = axis.zip(word[1..].parse::<usize>().ok()).inspect(|(_, degree)| ranks *= degree);
        flags.extend([
            "--set".into(),
            degree.map_or(format!("split_{word}=true"), |(axis, degree)| format!("{axis}_ranks={degree}")),
        ]);
    }
    [flags, vec!["--ranks".into(), ranks.to_string()]].concat()
}

fn faults_in(layout: &str, case: &Path, device: Device, precision: &str) -> Vec<String> {
    let flags = flags(layout);
    faults(case, device, precision, &flags.iter().map(String::as_str).collect::<Vec<_>>())
        .iter()
        .map(|fault| format!("{layout}: {fault}"))
        .collect()
}

/// Wan's usual test model has two heads, and the distilled ones of HunyuanImage-3 have no second branch.
fn allows(checkpoint: &str, layout: &str) -> bool {
    let two_heads = ["longlive", "wan", "causal"].iter().any(|name| checkpoint.starts_with(name))
        && !checkpoint.ends_with("4heads");
    let one_branch = ["tiny-distil", "tiny-guidance"].contains(&checkpoint);
    // Wan's other models for whole clips share the rest of their code with the usual one.
    let is_repeated = (checkpoint.starts_with("wan21") || checkpoint.contains("a14b")) && layout != "u2 g2 weights";
    !(is_repeated || two_heads && ["u3", "u4"].contains(&layout) || one_branch && layout.contains("g2"))
}

/// Each case runs in a third of the layouts, and each layout on a third of the cases, unless `RILLET_TEST_THOROUGH` asks for all.
fn check_family(family: &str, layouts: &[&str]) {
    let (mut runs, mut cases) = (Vec::new(), cases());
    let step = if std::env::var_os("RILLET_TEST_THOROUGH").is_some() { 1 } else { 3 };
    cases.sort();
    for (index, case) in cases.iter().enumerate() {
        let description = read_json(&case.join("case.json"));
        let [own, task, checkpoint] = ["family", "task", "checkpoint"].map(|key| description[key].as_str().unwrap());
        let wanted = layouts
            .iter()
            .skip(index % step)
            .step_by(step)
            .filter(|layout| own == family && !UNSPLIT_TASKS.contains(&task) && allows(checkpoint, layout));
        runs.extend(wanted.map(|layout| (case.clone(), *layout)));
    }
    assert!(layouts.iter().all(|layout| runs.iter().any(|(_, run)| run == layout)));
    check_all(&runs, 4, |(case, layout)| faults_in(layout, case, Device::Cpu, "f32"));
}

#[test]
fn wan_passes_in_each_layout() {
    check_family("wan", &["u2", "r2", "g2", "u3", "r3 weights", "u4", "u2 r2", "u2 g2 weights"]);
}

#[test]
fn bagel_passes_in_each_layout() {
    check_family("bagel", &["t2", "u2", "r2", "g2", "g3", "t3", "u3 weights", "t4", "t2 u2", "u2 r2", "r2 g2"]);
}

#[test]
fn lance_passes_in_each_layout() {
    check_family("lance", &["t2", "r2", "u2 g2 weights"]);
}

#[test]
fn hunyuan_passes_in_each_layout() {
    check_family(
        "hunyuan",
        &["t2", "u2", "r2", "g2", "t2 experts", "r3 experts", "u3 weights", "t4", "t2 u2 experts", "u2 g2 experts"],
    );
}

#[test]
fn every_case_passes_in_the_layout_that_is_chosen() {
    let split = |case: &PathBuf| read_json(&case.join("case.json"))["family"] != "flood";
    check_all(&cases().into_iter().filter(split).collect::<Vec<_>>(), 4, |case| {
        faults(case, Device::Cpu, "f32", &["--ranks", "2"])
    });
}

fn golden_cases_pass_in_bf16(device: Device) {
    let runs = [
        ("wan/cases/stream-qk-truncation", "u2"),
        ("wan/cases/generate-guided", "r2"),
        ("wan/cases/stream-clean-recache-guided", "g2"),
        ("wan/cases/stream-relative-rope", "u2 weights"),
        ("bagel/cases/t2i-global", "u2"),
        ("bagel/cases/t2i-global", "r2"),
        ("bagel/cases/cache-blocks", "g2"),
        ("bagel/cases/think-keep", "t2"),
        ("lance/cases/edit-video", "u2"),
        ("lance/cases/ask-video", "t2"),
        ("hunyuan/cases/t2i-cfg", "u2"),
        ("hunyuan/cases/t2i-cfg", "r2"),
        ("hunyuan/cases/t2i-cfg", "g2"),
        ("hunyuan/cases/t2i-cfg", "t2"),
        ("hunyuan/cases/t2i-cfg", "u2 experts"),
    ];
    check_all(&runs, 4, |(case, layout)| faults_in(layout, &SOURCE.join("tests/golden").join(case), device, "bf16"));
}

fn fewer_bits_lose_no_more_than_on_one_rank(device: Device) {
    let runs = [
        ("wan/cases/stream-multishot", "u2", "--precision=fp8", 0.03..0.06),
        ("bagel/cases/t2i-global", "t2", "--precision=fp8", 0.035..0.08),
        ("hunyuan/cases/forward", "u2 experts", "--precision=fp8 --set=expert_bits=4", 0.07..0.105),
    ];
    check_all(&runs, 3, |(case, layout, bits, range)| {
        let worst = |ranks: Vec<String>| {
            let flags: Vec<_> = bits.split(' ').chain(ranks.iter().map(String::as_str)).collect();
            errors(&SOURCE.join("tests/golden").join(case), device, &flags).unwrap().into_values().fold(0.0, f64::max)
        };
        let (whole, split) = (worst(Vec::new()), worst(flags(layout)));
        println!("{case}: {whole:.4} on one rank, {split:.4} with {layout}");
        // The two round at other places, so their errors are alike and not equal.
        // The lower bounds are above what bf16 loses, so they show that fewer bits were used.
        let is_right = split <= 1.25 * whole && range.contains(&whole) && range.contains(&split);
        Vec::from_iter((!is_right).then(|| format!("{case}: {split} against {whole}, of {range:?}")))
    });
}

/// The latents and the pictures that a command writes.
fn written(
    mut command: Command,
    arguments: &str,
    model: &str,
    device: Device,
    flags: &[String],
) -> Vec<rillet_rs::Tensor> {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.safetensors");
    command.args(arguments.split(' ')).arg("-m").arg(checkpoint(model)).args(["--device", device.name()]).args(flags);
    succeed(command.arg("-o").arg(&out));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    read_tensors(&out, |_| true).unwrap().into_values().collect()
}

const VIDEO: &str = "video -p fox --size 64x32 --frames 37 --steps 2";

fn assert_as_one_rank(command: Command, arguments: &str, model: &str, device: Device, flags: &[String]) {
    let (split, whole) =
        (written(command, arguments, model, device, flags), written(program("rillet"), arguments, model, device, &[]));
    assert_eq!(split.len(), 2);
    split.iter().zip(&whole).for_each(|(split, whole)| assert_close(device, split, whole));
}

fn a_rank_may_have_no_token(device: Device) {
    let runs = [
        (
            "video -p fox --size 32x32 --frames 9 --steps 1 --set num_frame_per_block=1 --set sink_size=1",
            "longlive2-tiny",
            "u2",
        ),
        ("image -p fox --size 16x16 --steps 2", "bagel/tiny", "r2"),
    ];
    for (arguments, model, layout) in runs {
        assert_as_one_rank(program("rillet"), arguments, model, device, &flags(layout));
    }
}

on_each_device!(a_rank_may_have_no_token, golden_cases_pass_in_bf16, fewer_bits_lose_no_more_than_on_one_rank);

#[test]
fn the_command_line_gives_what_one_rank_does() {
    assert_as_one_rank(program("rillet"), VIDEO, "longlive2-tiny", Device::Cpu, &flags("u2"));
    let painting = "image -p fox --steps 1 --set bot_task=image --set tiled=true";
    let sharing_tiles = [flags("t2"), vec!["--set".into(), "across_ranks=true".into()]].concat();
    assert_as_one_rank(program("rillet"), painting, "hunyuan/tiny", Device::Cpu, &sharing_tiles);
    let reply = |ranks: &str| {
        let arguments = ["text", "-p", "fox", "--max-tokens", "5", "--device", "cpu", "--ranks", ranks, "-m"];
        succeed(program("rillet").args(arguments).arg(checkpoint("bagel/tiny"))).stdout
    };
    assert_eq!(reply("2"), reply("1"));
}

#[test]
fn a_rank_alone_counts_what_it_would_send() {
    let mut bench = program("rillet");
    bench.args(
        "bench bagel --device cpu --size 64x64 --samples 1 --stages denoise --json --ranks 4 --set alone=true -m"
            .split(' '),
    );
    let report: serde_json::Value =
        serde_json::from_slice(&succeed(bench.arg(checkpoint("bagel/tiny"))).stdout).unwrap();
    assert!(report["stages"]["denoise"]["sent_bytes"].as_u64().unwrap() > 0);
}

#[test]
#[ignore = "needs a GPU and PyTorch"]
fn torchrun_starts_the_ranks() {
    let mut torchrun = Command::new("python3");
    torchrun.args(["-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]).arg(BUILD.join("rillet"));
    assert_as_one_rank(torchrun, VIDEO, "longlive2-tiny", Device::Cuda, &[]);
}

/// The manual's command, with both nodes on this machine and its first card.
#[test]
#[ignore = "needs a GPU and PyTorch"]
fn torchrun_starts_two_nodes() {
    let endpoint = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let node = format!(
        "python3 -m torch.distributed.run --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {endpoint} --rdzv-id fox \
         --local-addr 127.0.0.1 --no-python \"$@\" --set ranks_timeout=60"
    );
    let mut nodes = Command::new("sh");
    nodes.args(["-c", &format!("{node} & {node} && wait $!"), "sh"]).arg(BUILD.join("rillet"));
    assert_as_one_rank(nodes, VIDEO, "longlive2-tiny", Device::Cuda, &[]);
}

#[test]
fn a_layout_that_cannot_work_is_refused_with_those_that_can() {
    let said = |model: &str, flags: Vec<String>| {
        let output = program("rillet")
            .arg("info")
            .arg(checkpoint(model))
            .args(["--device", "cpu"])
            .args(flags)
            .output()
            .unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let refusals: [(&str, &str, &[&str]); 5] = [
        ("longlive2-tiny", "u4", &["ulysses_ranks=4 cannot work", "ulysses_ranks=2 ring_ranks=2; ", "ring_ranks=4"]),
        ("longlive2-tiny", "t2", &["tensor_ranks=2 cannot work", "ulysses_ranks=2; "]),
        ("hunyuan/tiny-distil", "g2", &["guidance_ranks=2 cannot work", "tensor_ranks=2"]),
        ("bagel/tiny", "t2 experts", &["an expert for each of 2 ranks"]),
        ("flood-tiny", "u2", &["flood family runs on one rank"]),
    ];
    for (model, layout, parts) in refusals {
        let (succeeded, message) = said(model, flags(layout));
        assert!(!succeeded && message.matches("error: ").count() == 1, "{message}");
        assert_mentions(&message, parts);
    }
    let (succeeded, message) = said("longlive2-tiny-4heads", flags("u3"));
    let warnings: Vec<&str> = message.lines().filter(|line| !line.contains("made up")).collect();
    assert!(succeeded, "{message}");
    assert_eq!(warnings, ["warning: 4 heads are padded to go on 3 ranks, which wastes 33% of attention's time"]);
}
