//! `rillet bench`

mod attention;
mod benchmark;
mod clips;
mod host_work;
mod images;
mod latency;
mod motion;
mod stream;
mod subject;

use crate::console::{self, CONSOLE, members, plain};
use crate::setup::{Flags, Session, parse_size};
use anyhow::{Result, bail, ensure};
use benchmark::{BENCHMARKS, Benchmark, Interface};
use rillet_rs::{Rank, Runtime};
use serde_json::{Value as Json, json};
use std::path::PathBuf;
use std::time::Instant;
use subject::Subject;

/// The benchmark that needs no model.
const ATTENTION: &str = "attention";
/// The `unit` of frames and of images in a report, whose entries keep their released values.
const PICTURES: &str = "pictures";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stage {
    /// The denoising of a block, or one step of an image
    Denoise,
    /// One denoising step of a whole video
    Clip,
    /// The decoding of a block or an image
    Decode,
    /// Denoising and decoding at once, with the frames taken to the host
    Stream,
    /// One reply
    Text,
    /// Several replies together
    Batch,
    /// From a prompt to pixels on the host
    Picture,
    /// One character's frame, on the host
    Step,
    /// One character's frame, with a new prompt every second
    Steered,
    /// As many characters as keep up
    Crowd,
    /// From a new prompt to its first frame on show
    Prompts,
    /// The same, while the host does 1 ms of GPU work at 60 Hz
    Shared,
    /// The rate of frames and of bits from the server of `rillet live`
    Page,
    /// From a camera's frame to its output
    Camera,
    /// The rate of video to video, with no clock
    Unpaced,
}

impl Stage {
    fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).map_or(String::new(), |value| value.get_name().to_owned())
    }
}

fn names_help() -> String {
    let lines: String = BENCHMARKS.iter().map(|(name, benchmark)| format!("{name}: {}\n", benchmark.help)).collect();
    format!(
        "{lines}{ATTENTION}: each attention backend, on the shapes of the released models\nany other family's name: its model, given with -m"
    )
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(help = names_help())]
    name: String,
    /// The model; made-up weights of the released shapes unless given
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// In pixels; the benchmark's own size, or else the model's usual one, unless given
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<[usize; 2]>,
    /// Timed runs of each stage
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    /// The prompt's length: the benchmark's own, or else 128, unless given. Padding costs nothing, so a longer one is slower
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    prompt_tokens: Option<u16>,
    /// For latency: the length of the stages with prompts, which is 120 unless given. The others take a quarter of it
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<f64>,
    /// The stages to run; all that the benchmark has unless given
    #[arg(long, value_delimiter = ',')]
    stages: Vec<Stage>,
    /// Print every sample, the commit and the hardware as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

fn parse_seconds(text: &str) -> Result<f64> {
    let seconds = text.parse()?;
    ensure!((0.1..=86400.0).contains(&seconds), "it must be from 0.1 to 86400");
    Ok(seconds)
}

impl Arguments {
    fn benchmark(&self, session: &Session) -> Result<Benchmark> {
        match (BENCHMARKS.get(&self.name), &self.model) {
            (Some(benchmark), _) => Ok(benchmark.clone()),
            (None, Some(path)) => {
                Ok(Benchmark { family: self.name.clone(), ..Benchmark::of_model(&session.open(path)?.describe()?)? })
            }
            (None, None) => {
                let names: Vec<_> = BENCHMARKS.keys().map(String::as_str).chain([ATTENTION]).collect();
                bail!(
                    "there is no benchmark `{}`; choose from {}, or give a model of that family with -m",
                    self.name,
                    names.join(", ")
                )
            }
        }
    }

    /// The stages to run, in the benchmark's order.
    fn stages(&self, known: &[Stage]) -> Result<Vec<Stage>> {
        if let Some(stage) = self.stages.iter().find(|stage| !known.contains(stage)) {
            bail!("this benchmark has no stage `{}`", stage.name());
        }
        Ok(known.iter().copied().filter(|stage| self.stages.is_empty() || self.stages.contains(stage)).collect())
    }
}

struct Timer<'a> {
    runtime: &'a Runtime,
    samples: usize,
}

impl<'a> Timer<'a> {
    fn new(session: &'a Session, arguments: &Arguments) -> Self {
        Self { runtime: &session.runtime, samples: arguments.samples.into() }
    }

    /// All that the GPU has in use, CUDA's own memory included; on the CPU, what the runtime allocated.
    fn taken_bytes(&self) -> Result<u64> {
        let runtime = self.runtime.describe()?;
        Ok(runtime["gpu"]["memory_taken_bytes"].as_u64().or(runtime["memory"]["used_bytes"].as_u64()).unwrap_or(0))
    }

    /// Each run makes `count` of `unit`.
    fn time(
        &self,
        stage: &str,
        warm_up: usize,
        (count, unit): (usize, &str),
        mut run: impl FnMut() -> Result<()>,
    ) -> Result<Json> {
        let (mut seconds, mut peak, mut sent) = (Vec::new(), 0, Vec::new());
        for index in 0..warm_up + self.samples {
            CONSOLE.show(stage, index as u64, Some((warm_up + self.samples) as u64));
            let start = Instant::now();
            run()?;
            seconds.push(start.elapsed().as_secs_f64());
            peak = peak.max(self.taken_bytes()?);
            sent.extend(self.runtime.describe()?["sent_bytes"].as_u64());
        }
        let mut report = summary(&seconds[warm_up..]);
        (report["warm_up_seconds"], report["peak_bytes"]) = (seconds[..warm_up].into(), peak.into());
        (report["count"], report["unit"]) = (count.into(), unit.into());
        if let [.., before, after] = sent[..] {
            report["sent_bytes"] = (after - before).into();
        }
        Ok(report)
    }
}

fn summary(seconds: &[f64]) -> Json {
    let mut sorted = seconds.to_vec();
    sorted.sort_by(f64::total_cmp);
    let median = (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0;
    json!({"median_seconds": median, "seconds": seconds})
}

fn processor() -> Option<String> {
    let listing = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    listing.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim().to_owned()))
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.flags.on_ranks(|rank| run_as(arguments, rank))
}

fn measure(session: &Session, arguments: &Arguments) -> Result<Json> {
    let Arguments { name, model, size, prompt_tokens, stages, seconds, flags, .. } = arguments;
    let is_latency = BENCHMARKS.get(name).is_some_and(|benchmark| benchmark.task == Interface::Player);
    ensure!(seconds.is_none() || is_latency, "this benchmark takes --samples, and no --seconds");
    if name == ATTENTION {
        let is_bare = model.is_none() && size.is_none() && prompt_tokens.is_none() && stages.is_empty();
        ensure!(is_bare && flags.has_only_device(), "this benchmark takes only --device, --samples and --json");
        return attention::measure(session, arguments);
    }
    let benchmark = arguments.benchmark(session)?;
    ensure!(size.is_none() || benchmark.task != Interface::Motion, "this benchmark takes no --size");
    let (stages, open) =
        (arguments.stages(&benchmark.stages)?, || Subject::open(session, arguments, &benchmark, &benchmark.recipe));
    let mut report = match benchmark.task {
        Interface::Stream => stream::measure(&open()?, &stages)?,
        Interface::Generate => clips::measure(&open()?, &stages)?,
        Interface::Image => images::measure(session, arguments, &benchmark, &stages)?,
        Interface::Player => latency::measure(session, arguments, &benchmark, &stages)?,
        Interface::Motion => motion::measure(&open()?, &stages)?,
    };
    report["work"] = benchmark.heading(&report).into();
    Ok(report)
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let session = Session::start(&arguments.flags, rank)?;
    let mut report = measure(&session, arguments)?;
    let probe = rillet_rs::probe()?;
    report["commit"] = env!("RILLET_COMMIT").into();
    report["hardware"] = json!({
        "device": session.device_name()?, "processor": processor(), "cuda_version": probe["cuda_version"], "libraries": probe["libraries"],
    });
    if arguments.json {
        return console::print(&[format!("{report:#}")]);
    }
    let mut lines = vec![format!("{} on {}", plain(&report["work"]), plain(&report["hardware"]["device"]))];
    lines.extend(attention::lines(&report));
    lines.extend(latency::lines(&report));
    for (name, stage) in members(&report["stages"]) {
        let [seconds, peak] =
            [stage["median_seconds"].as_f64().unwrap_or(f64::NAN), console::gigabytes(&stage["peak_bytes"])];
        let (rate, unit) =
            (stage["count"].as_f64().unwrap_or(f64::NAN) / seconds, plain(&stage["unit"]).replace(PICTURES, "frames"));
        let time = match stage["p99_seconds"].as_f64() {
            Some(tail) => format!("{:9.3} ms a step, 99% within{:9.3} ms", 1e3 * seconds, 1e3 * tail),
            None => format!("{seconds:9.4} s a run"),
        };
        let held = stage.get("streams_held").map_or(String::new(), |count| format!(": {count} streams keep up"));
        let sent = stage
            .get("sent_bytes")
            .map_or(String::new(), |bytes| format!(", {:.3} GB sent a run", console::gigabytes(bytes)));
        lines.push(format!("{name:8}{time}{peak:8.2} GB{rate:9.1} {unit} a second{held}{sent}"));
    }
    console::print(&lines)
}
