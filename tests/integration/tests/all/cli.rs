//! The rillet program, as people run it.

use rillet_integration::*;
use rillet_rs::read_tensors;
use serde_json::{Value as Json, json};
use std::path::Path;
use std::process::{Command, Stdio};

fn video(folder: &Path, arguments: &str) -> Command {
    let mut command = program("rillet");
    command
        .current_dir(folder)
        .args(["video", "--size", "64x32", "-m"])
        .arg(checkpoint("longlive2-tiny"))
        .args(arguments.split(' '));
    command
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

on_each_device!(flags_reach_the_model);

fn flags_reach_the_model(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let flags = "-p fox --frames 11 --seed 3 --steps 2 --guidance 2 --lora lora.pt:0.5 -o out.safetensors";
    let settings =
        "--set num_frame_per_block=2 --set local_attn_size=6 --set sink_size=2 --set negative_prompt=1 --set threads=1";
    succeed(&mut video(folder.path(), &format!("{flags} {settings} --device {}", device.name())));
    let tensors = read_tensors(&folder.path().join("out.safetensors"), |_| true).unwrap();
    let model = device
        .runtime(json!({}))
        .load(&checkpoint("longlive2-tiny"), &json!({"lora": {"file": "lora.pt", "strength": 0.5}}))
        .unwrap();
    assert_eq!(
        tensors["latents"],
        streamed(&model, json!({"prompt": "fox", "seed": 3, "guidance_scale": 2, "negative_prompt": "1"}), 2)
    );
    let mut decoder = model.decoder(&options(json!({}))).unwrap();
    decoder.push(&tensors["latents"].view()).unwrap();
    assert_eq!(tensors["video"], decoder.take(rillet_rs::abi::FORMAT_RGB32F).unwrap().unwrap().planar().rows(0..11));
}

on_each_device!(the_decoder_can_sit_on_another_device);

fn the_decoder_can_sit_on_another_device(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let make = |more: &str| {
        succeed(&mut video(
            folder.path(),
            &format!("-p fox --frames 40 --precision f32 -o out.safetensors --device {}{more}", device.name()),
        ));
        read_tensors(&folder.path().join("out.safetensors"), |_| true).unwrap()
    };
    let (together, apart) = (make(""), make(" --decoder-device cpu"));
    assert!(together["latents"] == apart["latents"] && relative_error(&apart["video"], &together["video"]) < 1e-4);
}

#[test]
fn a_prompt_file_makes_a_video_of_each_line() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("p.txt"), "\u{feff}fox\r\n\r\nboat").unwrap();
    succeed(&mut video(folder.path(), "--prompts p.txt --frames 3 -o out.y4m"));
    assert_eq!(names_in(folder.path()), ["out-0.y4m", "out-1.y4m", "p.txt"]);
    let piped = succeed(&mut video(folder.path(), "-p boat --frames 3 -o -")).stdout;
    assert!(
        piped.starts_with(b"YUV4MPEG2 W64 H32 F24:1")
            && piped == std::fs::read(folder.path().join("out-1.y4m")).unwrap()
    );
    assert_eq!(piped.len() - piped.iter().position(|byte| *byte == b'\n').unwrap() - 1, 3 * (6 + 64 * 32 * 3 / 2));
}

#[test]
fn an_endless_stream_ends_with_its_reader() {
    let mut child = video(Path::new("/"), "-p fox --endless -o -").stdout(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(&mut child.stdout.take().unwrap(), &mut vec![0; 130 * 64 * 48]).unwrap();
    assert!(child.wait().unwrap().success());
}

#[test]
fn an_interrupt_keeps_the_pictures_so_far_and_spares_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let runs = [("out.y4m", libc::SIGINT), ("out-interrupted-1.y4m", libc::SIGTERM)];
    for (name, signal) in runs {
        let mut command = video(folder.path(), &format!("-p fox --frames 1000000 --seed {signal} -o out.y4m"));
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        while !folder.path().join(name).metadata().is_ok_and(|file| file.len() > 10_000) {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        // SAFETY: it takes no pointer, and the child has not been reaped.
        unsafe { libc::kill(child.id() as i32, signal) };
        assert_eq!(child.wait().unwrap().code(), Some(128 + signal));
    }
    assert_eq!(names_in(folder.path()), ["out-interrupted-1.y4m", "out.y4m"]);
    for (name, seed) in runs {
        let kept = std::fs::read(folder.path().join(name)).unwrap();
        let whole = format!("-p fox --frames {} --seed {seed} -o -", kept.len() / (64 * 48 + "FRAME\n".len()));
        assert!(kept == succeed(&mut video(folder.path(), &whole)).stdout, "{name}");
    }
}

#[test]
fn a_clip_that_could_not_be_decoded_is_refused_at_once() {
    let flags = "-p a --set preset=wan --frames 40001 --memory 800MB -o out.mp4";
    let output = video(tempfile::tempdir().unwrap().path(), flags).output().unwrap();
    assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["this clip needs", "--frames"]);
}

#[test]
fn a_failure_is_one_message_and_spares_the_output() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("out.mp4"), "earlier").unwrap();
    for (arguments, cause) in [
        ("-o out.mp4", "-p"),
        ("-p a -o out.gif", ".mp4"),
        ("-p a -o missing/out.mp4", "no folder missing"),
        ("-p a -o out.mp4 --set sink_sise=1", "`sink_size`"),
        ("-p a -o out.mp4 --set precison=bf16", "`precision`"),
        ("-p a -o out.mp4 --set chunks_per_shot=2", "`chunks_per_shot`"),
        ("-p a -o out.mp4 --set vae_file=out.mp4", "not safetensors"),
        ("--prompts none.txt --set prompt=a -o out.mp4", "either"),
        ("-p a --endless --frames 5 -o -", "--prompts"),
        ("-p a --endless --set pixel_frames=5 -o -", "--prompts"),
        ("-p a -o out.mp4 --frames 0", "least is 1"),
        ("-p a -o other.mp4 --image out.mp4", "PNG, JPEG or WebP"),
        ("-p a -o out.mp4 --image out.mp4", "also an input"),
        ("-p a -o out.mp4 --weights none.pt", "none.pt"),
        ("-p a -o out.mp4 --guidance 1e38", "NaN or infinity"),
        ("--prompts none.txt -o out.mp4", "none.txt"),
    ] {
        let output = video(folder.path(), &format!("{arguments} --device cpu")).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        let lines = message.lines().filter(|line| !line.starts_with("model: ") && !line.contains("made up")).count();
        assert!(output.status.code() == Some(1) && lines == 1, "{arguments}: {message}");
        assert_mentions(&message, &["error: ", cause]);
    }
    assert_eq!(
        (names_in(folder.path()).len(), std::fs::read(folder.path().join("out.mp4")).unwrap()),
        (1, b"earlier".to_vec())
    );
}

#[test]
fn what_would_be_ignored_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for (arguments, model, cause) in [
        ("bench attention", "flood-tiny", "only --device"),
        ("bench flood --size 64x64", "flood-tiny", "--size"),
        ("bench wan", "bagel/tiny", "family wan"),
        ("bench bagel --stages text --set bogus=1", "bagel/tiny", "`bogus`"),
        ("bench wan --stages decode --size 32x32 --set tiled=3", "longlive2-tiny", "`tiled`"),
        ("motion -p a --size 64x64 -o a.bvh", "flood-tiny", "--size"),
        ("motion -p a --set roots=[0,0,1] -o a.bvh", "flood-tiny", "`roots`"),
        ("motion -p a --guidance nan -o a.bvh", "flood-tiny", "a finite number"),
        ("image -p a --guidance inf -o a.png", "bagel/tiny", "a finite number"),
        ("video -p a --guidance inf -o a.mp4", "longlive2-tiny", "a finite number"),
        ("pack --set parts=[] -o packed", "flood-tiny", "`parts`"),
    ] {
        let mut command = program("rillet");
        command.current_dir(&folder).args(arguments.split(' ')).args(["--device", "cpu", "-m"]).arg(checkpoint(model));
        assert_mentions(&String::from_utf8(command.output().unwrap().stderr).unwrap(), &["error: ", cause]);
    }
    assert!(names_in(folder.path()).is_empty());
}

#[test]
fn info_doctor_and_bench_report() {
    let text = |command: &mut Command| String::from_utf8(succeed(command).stdout).unwrap();
    let info = text(program("rillet").args(["info", "--device", "cpu"]).arg(checkpoint("full-longlive2-5b")));
    assert_mentions(&info, &["longlive2", "10.00 GB  model_bf16.pt", "local_attn_size: int 1..16384 = 32"]);
    let nested = text(program("rillet").args(["info", "--device", "cpu", "-m"]).arg(checkpoint("bagel/tiny")));
    assert_mentions(&nested, &["\n    max_tokens: int 1..16777216 = 1000", "for_editing", "Options of deriving"]);
    let small = ["info", "--device", "cpu", "--precision", "bf16", "--memory", "20GB"];
    assert_mentions(
        &text(program("rillet").args(small).arg(checkpoint("full-longlive2-5b"))),
        &["layers are offloaded"],
    );

    let plugins = tempfile::tempdir().unwrap();
    std::fs::write(plugins.path().join("broken.so"), "no library").unwrap();
    assert_mentions(
        &text(program("rillet").arg("doctor").env("RILLET_PLUGIN_PATH", plugins.path())),
        &["broken.so unusable", "family wan", "cudnn"],
    );

    let report = text(
        program("rillet")
            .args("bench wan --json --size 32x32 --samples 2 -m".split(' '))
            .arg(checkpoint("longlive2-tiny")),
    );
    let report: Json = serde_json::from_str(&report).unwrap();
    assert!(
        ["denoise", "decode", "stream"].iter().all(|stage| report["stages"][stage]["seconds"]
            .as_array()
            .unwrap()
            .len()
            == 2)
    );
    assert!(report["commit"].is_string() && report["hardware"]["device"].is_string());
}

#[test]
fn the_motion_bench_times_every_step() {
    let mut bench = program("rillet");
    bench.args("bench flood --json --device cpu --samples 1 --stages steered --set window=60 -m".split(' '));
    let report: Json = serde_json::from_slice(&succeed(bench.arg(checkpoint("flood-tiny"))).stdout).unwrap();
    let stage = &report["stages"]["steered"];
    let seconds: Vec<f64> = serde_json::from_value(stage["seconds"].clone()).unwrap();
    let p99 = stage["p99_seconds"].as_f64().unwrap();
    assert_eq!(seconds.len(), 300);
    assert!(seconds.contains(&p99) && seconds.iter().filter(|time| **time > p99).count() <= 3);
    assert_eq!(report["work"], "a window of 60 with guidance 4.0, f32");
}
