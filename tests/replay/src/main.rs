//! Runs one golden case through the C API. `tests/golden/README.md` defines a case.

mod bagel;
mod flood;
mod hunyuan;
mod lance;
mod wan;

use anyhow::{Context, Result, bail};
use clap::Parser;
use rillet_rs::{Model, Observer, Rank, Runtime, Settings, Tensor, abi, exit_code, on_ranks};
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

type Tensors = BTreeMap<String, Tensor>;

/// Runs one golden case through the C API, and writes its outputs as safetensors.
#[derive(Clone, Parser)]
#[command(version)]
struct Arguments {
    /// The folder of case.json and inputs.safetensors
    case: PathBuf,
    /// The checkpoint: a recipe's folder, or real files
    #[arg(long)]
    model: PathBuf,
    #[arg(long)]
    out: PathBuf,
    /// cpu or cuda[:N]; a GPU if one works unless given
    #[arg(long)]
    device: Option<String>,
    /// f32, bf16, fp8 or int8
    #[arg(long)]
    precision: Option<String>,
    /// Ranks to split the work over; 1, or those of the launcher's job, unless given
    #[arg(long)]
    ranks: Option<usize>,
    /// Every other rank writes its outputs too, to OUT with its number as the ending
    #[arg(long)]
    each_rank: bool,
    /// Any option of the runtime, the model or the task
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
}

struct Case {
    task: String,
    params: Json,
    inputs: Tensors,
    settings: Settings,
    /// Its options.
    runtime: Json,
    arguments: Arguments,
}

struct Warnings;

impl Observer for Warnings {
    fn log(&self, level: i32, message: &str) {
        if level == abi::LOG_WARNING {
            eprintln!("warning: {message}");
        }
    }
}

impl Case {
    fn load(&self, family: &str, mut options: Json) -> Result<Model> {
        let (probe, mut runtime) = (rillet_rs::probe_plugins()?, self.runtime.clone());
        (options["family"], options["precision"]) = (json!(family), json!(self.arguments.precision));
        self.settings.apply(&probe["runtime_options"], &mut runtime);
        self.settings.apply(&probe["families"][family]["load"], &mut options);
        Ok(Runtime::observed(&runtime, &Warnings)?.load(&self.arguments.model, &options)?)
    }

    fn input(&self, name: &str) -> Result<&Tensor> {
        self.inputs.get(name).with_context(|| format!("inputs.safetensors has no `{name}`"))
    }
}

fn replay(arguments: Arguments, rank: &Rank) -> Result<()> {
    let mut runtime = json!({"device": arguments.device});
    rank.apply(&mut runtime);
    let (file, inputs) = (arguments.case.join("case.json"), arguments.case.join("inputs.safetensors"));
    let text = std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
    let json: Json = serde_json::from_str(&text).with_context(|| format!("{} is not valid JSON", file.display()))?;
    let case = Case {
        task: json["task"].as_str().context("the case has no `task`")?.to_owned(),
        params: Json::Object(json["params"].as_object().cloned().unwrap_or_default()),
        inputs: if inputs.exists() { rillet_rs::read_tensors(&inputs, |_| true)? } else { Tensors::new() },
        settings: Settings::parse(&arguments.set)?,
        runtime,
        arguments,
    };
    let outputs = match json["family"].as_str() {
        Some("bagel") => bagel::replay(&case)?,
        Some("flood") => flood::replay(&case)?,
        Some("hunyuan") => hunyuan::replay(&case)?,
        Some("lance") => lance::replay(&case)?,
        Some("wan") => wan::replay(&case)?,
        _ => bail!("the family {} cannot be replayed", json["family"]),
    };
    let Arguments { out, each_rank, .. } = &case.arguments;
    let path =
        if rank.leads() { Some(out.clone()) } else { each_rank.then(|| out.with_extension(rank.index().to_string())) };
    Ok(path.map_or(Ok(()), |path| rillet_rs::write_tensors(&path, &outputs))?)
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let run = |settings| {
        on_ranks(arguments.ranks, arguments.device.as_deref(), &settings, |rank| replay(arguments.clone(), rank))
    };
    let Err(error) = Settings::parse(&arguments.set).map_err(anyhow::Error::from).and_then(run) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    exit_code(error.downcast_ref()).into()
}
