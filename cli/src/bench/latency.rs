//! The benchmark of the player and the page's server. `docs/live.md` says what each stage measures.

use super::benchmark::Benchmark;
use super::subject::Subject;
use super::{Arguments, Stage, host_work};
use crate::console::{CONSOLE, items, members, plain};
use crate::live::{Address, Studio, serve};
use crate::setup::Session;
use crate::task::Request;
use crate::video::frame_rate;
use anyhow::{Context, Result, anyhow, ensure};
use rillet_base::math::split_mix;
use rillet_rs::{Controls, Options, Pixels, Player, abi};
use serde_json::{Value as Json, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{ScopedJoinHandle, sleep};
use std::time::{Duration, Instant};

const USUAL_SECONDS: f64 = 120.0;
/// The stages that make no changes last for this share of `--seconds`.
const SHORT_STAGE: f64 = 0.25;
/// The blocks before a measurement, beyond those that fill the KV cache. The player forgets their costs after as many.
const WARM_UP_BLOCKS: u64 = 8;
/// The delay of a camera has settled once it falls by less than this from one block to the next.
const SETTLED_SECONDS: f64 = 0.005;
/// The seconds from one change to the next are uniform in this range, so two minutes have over 30.
const GAPS: [f64; 2] = [2.0, 5.0];
/// The camera's width and height.
const CAMERA: [usize; 2] = [1280, 704];
const POLL: Duration = Duration::from_millis(100);

/// The durations of one kind of call, or of one kind of delay.
#[derive(Default)]
struct Times(Vec<f64>);

impl Times {
    fn of<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = call();
        self.0.push(start.elapsed().as_secs_f64());
        result
    }

    fn report(mut self) -> Json {
        self.0.sort_by(f64::total_cmp);
        let Some(worst) = self.0.last() else { return Json::Null };
        let (count, at) = (self.0.len(), |percent: usize| self.0[(self.0.len() - 1) * percent / 100]);
        let mean = self.0.iter().sum::<f64>() / count as f64;
        json!({"count": count, "mean": mean, "median": at(50), "p99": at(99), "worst": worst})
    }
}

/// What a reader has seen. It sleeps until each frame is due.
#[derive(Default)]
struct Reading {
    /// Each frame, and when it was taken.
    frames: Vec<(abi::PlayerFrame, Instant)>,
    takes: Times,
}

impl Reading {
    /// Reads until `is_done` says so of a frame.
    fn of(
        player: &mut Player,
        stage: &str,
        mut is_done: impl FnMut(&abi::PlayerFrame) -> Result<bool>,
    ) -> Result<Self> {
        let (mut reading, start) = (Self::default(), Instant::now());
        loop {
            player.wait(POLL)?;
            let frame = reading.takes.of(|| player.take().map(|frame| *frame))?;
            ensure!(frame.done == 0, "the stream has ended");
            CONSOLE.show(stage, start.elapsed().as_secs(), None);
            if frame.is_new != 0 {
                reading.frames.push((frame, Instant::now()));
                if is_done(&frame)? && reading.frames.len() > 1 {
                    return Ok(reading);
                }
            }
        }
    }

    fn for_seconds(player: &mut Player, stage: &str, seconds: f64) -> Result<Self> {
        let start = Instant::now();
        Self::of(player, stage, |_| Ok(start.elapsed().as_secs_f64() >= seconds))
    }

    fn report(self, player: &Player) -> Result<Json> {
        let ([(first, start), (last, end)], description) =
            ([self.frames[0], self.frames[self.frames.len() - 1]], player.describe()?);
        let seconds = (end - start).as_secs_f64();
        Ok(json!({
            "width": last.width, "height": last.height, "seconds": seconds,
            "frames_per_second": (self.frames.len() - 1) as f64 / seconds,
            "late_frames": last.late_frames - first.late_frames, "late_frames_before": first.late_frames,
            "dropped_frames": last.dropped_frames - first.dropped_frames,
            "dropped_inputs": last.dropped_inputs - first.dropped_inputs,
            "block_seconds": description["block_seconds"], "restarts": description["restarts"],
            "take_seconds": self.takes.report(),
        }))
    }
}

/// Runs `beside` on another thread for as long as `work` takes. It is told when to stop.
fn alongside<A: Send, B>(
    beside: impl FnOnce(&AtomicBool) -> Result<A> + Send,
    work: impl FnOnce(&ScopedJoinHandle<Result<A>>) -> Result<B>,
) -> Result<(A, B)> {
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| beside(&stop));
        let result = work(&thread);
        stop.store(true, Ordering::Relaxed);
        Ok((thread.join().map_err(|_| anyhow!("a thread of the benchmark stopped"))??, result?))
    })
}

fn request<'a>(subject: &'a Subject) -> Result<Request<'a>> {
    let mut request = subject.request("stream", 0, None)?;
    request.add_remaining_settings(&subject.session.settings);
    Ok(request)
}

fn player_options(subject: &Subject, is_paced: bool) -> Json {
    json!({"paced": is_paced, "decoder": subject.session.decoder_options(&subject.description)})
}

fn blocks(player: &Controls) -> Result<u64> {
    Ok(player.describe()?["blocks"].as_u64().unwrap_or(0))
}

/// Plays until the KV cache is full, the player has measured blocks that are all like the later ones, and it has caught up
/// with any camera. Each of the first of those blocks has a new prompt, if `subject` is given.
fn warm_up(player: &mut Player, subject: Option<&Subject>) -> Result<()> {
    let (controls, mut seen, mut cached, mut steady) = (Controls::clone(player), 0, 0, 0);
    let (mut delay, mut is_catching_up) = (0.0, false);
    Reading::of(player, "warming up", |frame| {
        let count = blocks(&controls)?;
        if std::mem::replace(&mut seen, count) != count {
            let earlier_delay = std::mem::replace(&mut delay, frame.time - frame.input_time);
            is_catching_up = delay < earlier_delay - SETTLED_SECONDS;
            let now_cached = items(&controls.describe()?["stream"]["cached_frames"]).count();
            steady = if std::mem::replace(&mut cached, now_cached) < now_cached { 0 } else { steady + 1 };
            if let Some(subject) = subject.filter(|_| steady <= WARM_UP_BLOCKS / 2) {
                controls.steer(&Options::new(&json!({"prompt": subject.prompt(1000 + count as usize)}))?)?;
            }
        }
        Ok(steady >= WARM_UP_BLOCKS && !is_catching_up)
    })
    .map(drop)
}

/// New prompts at random times, from a thread of their own.
fn prompts(subject: &Subject, player: &mut Player, stage: &str, seconds: f64) -> Result<Json> {
    let mut time = 0.0;
    let times = (1..).map(|number| {
        let gap = GAPS[0] + (GAPS[1] - GAPS[0]) * (split_mix(stage.len() as u64, number) >> 11) as f64 / 2f64.powi(53);
        // A short run still has a change.
        time += if number == 1 { gap.min(seconds / 2.0) } else { gap };
        (time, number as usize)
    });
    let change = |(time, number)| Ok((time, Options::new(&json!({"prompt": subject.prompt(number)}))?));
    let script = times.take_while(|(time, _)| *time < seconds).map(change).collect::<Result<Vec<_>>>()?;
    let (controls, start) = (Controls::clone(player), Instant::now());
    let last_change = controls.describe()?["changes"].as_i64().unwrap_or(0) + script.len() as i64;
    let steer = |stop: &AtomicBool| {
        let (mut calls, mut changes) = (Times::default(), Vec::new());
        for (time, updates) in script.iter().take_while(|_| !stop.load(Ordering::Relaxed)) {
            sleep(Duration::from_secs_f64(*time).saturating_sub(start.elapsed()));
            changes.push((Instant::now(), calls.of(|| controls.steer(updates))?));
        }
        Ok((calls, changes))
    };
    let ((calls, changes), reading) = alongside(steer, |steering| {
        Reading::of(player, stage, |frame| {
            let has_failed = steering.is_finished() && controls.describe()?["changes"] != last_change;
            Ok(has_failed || (frame.change >= last_change && start.elapsed().as_secs_f64() >= seconds))
        })
    })?;
    let refusals = controls.describe()?["refusals"].take();
    ensure!(refusals[0].is_null(), "the stream refused a prompt: {}", plain(&refusals[0]["message"]));
    let delay = |(sent, number): &(Instant, i64)| {
        let (_, shown) = reading.frames.iter().find(|(frame, _)| frame.change >= *number)?;
        Some((*shown - *sent).as_secs_f64())
    };
    let delays: Vec<f64> = changes.iter().map(delay).collect::<Option<_>>().context("a prompt never showed")?;
    let mut report = reading.report(player)?;
    (report["delays"], report["steer_seconds"]) = (delays.clone().into(), calls.report());
    report["delay_seconds"] = Times(delays).report();
    Ok(report)
}

/// As `prompts`, while the host uses the GPU too.
fn shared_gpu(subject: &Subject, player: &mut Player, seconds: f64) -> Result<Json> {
    let device = plain(&subject.session.runtime.describe()?["options"]["device"]);
    let Some(gpu) = device.strip_prefix("cuda:").and_then(|index| index.parse().ok()) else {
        return Ok(json!({"skipped": "it needs a GPU"}));
    };
    let (kernels, mut report) =
        alongside(|stop| host_work::run(gpu, stop), |_| prompts(subject, player, "shared", seconds))?;
    report["host_kernels_per_second"] = (kernels.len() as f64 / report["seconds"].as_f64().unwrap_or(f64::NAN)).into();
    report["host_kernel_seconds"] = Times(kernels).report();
    Ok(report)
}

/// A camera at the model's rate; or, unpaced, one that gives frames as fast as they are used.
fn camera(subject: &Subject, is_paced: bool, seconds: f64) -> Result<Json> {
    if !items(&subject.description["inputs"]).any(|input| input == "video") {
        return Ok(json!({"skipped": "the model takes no video"}));
    }
    let (mut request, [width, height]) = (request(subject)?, CAMERA);
    request.set("the camera", "inputs", Some(json!(["video"])))?;
    let options = Options::new(&player_options(subject, is_paced))?;
    let mut player = subject.model.player(&Options::new(&request.options)?, &options)?;
    let (controls, period) = (Controls::clone(&player), 1.0 / frame_rate(&subject.description)? as f64);
    // Each frame is a window on a tall picture of stripes, so the video moves.
    let picture: Vec<u8> =
        (0..2 * height * width * 3).map(|at| (at / (3 * width) + at % (3 * width) / 2) as u8).collect();
    let is_timed = AtomicBool::new(false);
    let film = |stop: &AtomicBool| {
        let (mut calls, start, mut index) = (Times::default(), Instant::now(), 0);
        while !stop.load(Ordering::Relaxed) {
            let bytes = &picture[index % height * 3 * width..][..3 * width * height];
            let give = || controls.input(&Pixels { bytes, format: abi::FORMAT_RGB8, width, height });
            match if is_timed.load(Ordering::Relaxed) { calls.of(give) } else { give() } {
                Err(error) if error.code == abi::ERROR_FULL => sleep(Duration::from_millis(1)),
                outcome => index += outcome.map(|()| 1)?,
            }
            if is_paced {
                sleep(Duration::from_secs_f64(index as f64 * period).saturating_sub(start.elapsed()));
            }
        }
        Ok(calls)
    };
    let (calls, reading) = alongside(film, |_| {
        warm_up(&mut player, None)?;
        is_timed.store(true, Ordering::Relaxed);
        Reading::for_seconds(&mut player, if is_paced { "camera" } else { "unpaced" }, seconds)
    })?;
    let since_input = |time: fn(&abi::PlayerFrame) -> f64| {
        Times(reading.frames.iter().map(|(frame, _)| time(frame) - frame.input_time).collect()).report()
    };
    let (shown, ready) = (since_input(|frame| frame.now), since_input(|frame| frame.ready_time));
    let mut report = reading.report(&player)?;
    if is_paced {
        (report["delay_seconds"], report["ready_seconds"], report["input_seconds"]) = (shown, ready, calls.report());
    }
    Ok(report)
}

/// Reads the stream of `rillet live` as a browser that decodes H.264 does.
fn watch_page(port: u16, secret: &str, seconds: f64) -> Result<Json> {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    // In HTTP 1.0 the body is not cut into chunks.
    write!(socket, "GET /{secret}/watch/h264 HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
    let (mut response, mut line) = (BufReader::new(socket), String::new());
    while response.read_line(&mut line)? > "\r\n".len() {}
    let (mut status, mut first, mut frames, mut bytes) = (Json::Null, None, 0, 0);
    loop {
        let mut lengths = [[0; 4]; 2];
        response.read_exact(lengths.as_flattened_mut())?;
        let [text_bytes, data_bytes] = lengths.map(|length| u32::from_le_bytes(length) as usize);
        let mut message = vec![0; text_bytes + data_bytes];
        response.read_exact(&mut message)?;
        let mut facts: Json = serde_json::from_slice(&message[..text_bytes])?;
        bytes += message.len();
        if facts["frame"].is_null() {
            status = facts["status"].take();
            ensure!(status["problem"].is_null(), "{}", plain(&status["problem"]));
            continue;
        }
        let Some((start, before)): &Option<(Instant, Json)> = &first else {
            if status["player"]["blocks"].as_u64() >= Some(WARM_UP_BLOCKS) {
                (first, bytes) = (Some((Instant::now(), status["player"].clone())), 0);
            }
            continue;
        };
        frames += 1;
        let elapsed = start.elapsed().as_secs_f64();
        CONSOLE.show("page", elapsed as u64, None);
        if elapsed >= seconds {
            let since = |name: &str| Some(status["player"][name].as_i64()? - before[name].as_i64()?);
            return Ok(json!({
                "width": status["width"], "height": status["height"], "seconds": elapsed, "codec": facts["codec"],
                "frames_per_second": f64::from(frames) / elapsed, "megabits_per_second": bytes as f64 * 8e-6 / elapsed,
                "late_frames": since("late_frames"), "dropped_frames": since("dropped_frames"),
                "block_seconds": status["player"]["block_seconds"],
            }));
        }
    }
}

fn page(subject: &Subject, seconds: f64) -> Result<Json> {
    let studio = Studio::new(subject.model.clone(), request(subject)?, None, player_options(subject, true))?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    let address = Address::new(port, None)?;
    let secret = address.secret.clone();
    let server = |stop: &AtomicBool| {
        serve(listener, address, studio, async {
            while !stop.load(Ordering::Relaxed) {
                tokio::time::sleep(POLL).await;
            }
        })
    };
    alongside(server, |_| watch_page(port, &secret, seconds)).map(|((), report)| report)
}

pub fn measure(session: &Session, arguments: &Arguments, benchmark: &Benchmark, stages: &[Stage]) -> Result<Json> {
    let (seconds, mut report) = (arguments.seconds.unwrap_or(USUAL_SECONDS), json!({"latency": {}}));
    let (of_camera, of_prompts): (Vec<Stage>, Vec<Stage>) =
        stages.iter().partition(|stage| matches!(stage, Stage::Camera | Stage::Unpaced));
    let camera_benchmark = benchmark.camera.as_deref().filter(|_| arguments.model.is_none()).unwrap_or(benchmark);
    for (stages, benchmark) in [(of_prompts, benchmark), (of_camera, camera_benchmark)] {
        let Some(_) = stages.first() else { continue };
        let subject = Subject::open(session, arguments, benchmark, &benchmark.recipe)?;
        (report["precision"], report["prompt_tokens"]) =
            (subject.description["options"]["precision"].clone(), subject.prompt_tokens.into());
        let mut warm_player = None;
        for stage in stages {
            // Two streams may not fit in memory, so the player goes before any other stage.
            let steered = matches!(stage, Stage::Prompts | Stage::Shared);
            warm_player = warm_player.filter(|_| steered);
            if steered && warm_player.is_none() {
                let options = Options::new(&player_options(&subject, true))?;
                let player = subject.model.player(&Options::new(&request(&subject)?.options)?, &options)?;
                warm_up(warm_player.insert(player), Some(&subject))?;
            }
            let measured = match (stage, &mut warm_player) {
                (Stage::Prompts, Some(player)) => prompts(&subject, player, "prompts", seconds)?,
                (Stage::Shared, Some(player)) => shared_gpu(&subject, player, seconds)?,
                (Stage::Page, _) => page(&subject, SHORT_STAGE * seconds)?,
                _ => camera(&subject, stage == Stage::Camera, SHORT_STAGE * seconds)?,
            };
            // A later stage may fail or be interrupted, and a run takes minutes.
            if arguments.json {
                CONSOLE.say(&line(&stage.name(), &measured));
            }
            report["latency"][stage.name()] = measured;
        }
    }
    Ok(report)
}

fn line(name: &str, stage: &Json) -> String {
    if let Some(reason) = stage["skipped"].as_str() {
        return format!("{name:8}skipped: {reason}");
    }
    let number = |pointer: &str| stage.pointer(pointer).and_then(Json::as_f64);
    let delay = number("/delay_seconds/mean").zip(number("/delay_seconds/worst"));
    let calls = ["take", "steer", "input"]
        .into_iter()
        .filter_map(|call| Some(format!("{call} {:.3} ms", 1e3 * number(&format!("/{call}_seconds/worst"))?)));
    let calls = calls.collect::<Vec<_>>().join(", ");
    let parts = [
        number("/frames_per_second")
            .map(|rate| format!("{}x{}, {rate:.1} frames a second", stage["width"], stage["height"])),
        number("/megabits_per_second").map(|rate| format!("{rate:.1} Mbit/s of {}", plain(&stage["codec"]))),
        delay.map(|(mean, worst)| {
            format!("delay {mean:.3} s on average and {worst:.3} s at worst, of {}", stage["delay_seconds"]["count"])
        }),
        Some(format!("{} late, {} dropped", stage["late_frames"], stage["dropped_frames"])),
        number("/host_kernel_seconds/worst").map(|worst| format!("the host's kernel took up to {:.1} ms", 1e3 * worst)),
        (!calls.is_empty()).then(|| format!("longest {calls}")),
    ];
    format!("{name:8}{}", parts.into_iter().flatten().collect::<Vec<_>>().join("; "))
}

pub fn lines(report: &Json) -> impl Iterator<Item = String> {
    members(&report["latency"]).map(|(name, stage)| line(name, stage))
}
