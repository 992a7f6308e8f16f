//! `rillet bench`

mod attention;
mod wan;

use crate::console::{self, members, plain};
use crate::setup::{Flags, Session, parse_size};
use anyhow::Result;
use serde_json::{Value as Json, json};
use std::path::PathBuf;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Name {
    /// A block of LongLive with its cache full, and the decoding of it
    Wan,
    /// Each attention backend, on the shapes of the released models
    Attention,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Stage {
    Denoise,
    Decode,
    /// Both at once, with the pictures taken to the host
    Stream,
}

#[derive(clap::Args)]
pub struct Arguments {
    name: Name,
    /// The model; made-up weights of the released 5B shapes unless given
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// In pixels; the model's usual size unless given
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<[usize; 2]>,
    /// Timed blocks for each stage
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    /// The prompt's length; padding costs nothing, so a longer one is slower
    #[arg(long, default_value_t = 128)]
    prompt_tokens: u16,
    #[arg(long, value_delimiter = ',', default_value = "denoise,decode,stream")]
    stages: Vec<Stage>,
    /// Print every sample, the commit and the hardware as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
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
    let session = Session::start(&arguments.flags)?;
    let mut report = match arguments.name {
        Name::Wan => wan::measure(&session, arguments)?,
        Name::Attention => attention::measure(&session, arguments)?,
    };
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
    for (name, stage) in members(&report["stages"]) {
        let [seconds, peak] =
            [stage["median_seconds"].as_f64().unwrap_or(f64::NAN), console::gigabytes(&stage["peak_bytes"])];
        let rate = report["pictures_per_block"].as_f64().unwrap_or(f64::NAN) / seconds;
        lines.push(format!("{name:8}{seconds:9.4} s a block{rate:8.1} pictures a second{peak:7.2} GB"));
    }
    console::print(&lines)
}
