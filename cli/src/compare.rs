//! `rillet compare`

use crate::console::{CONSOLE, members, plain, print};
use crate::pipeline::step_until;
use crate::setup::{Flags, Session, parse_size};
use crate::task::Task;
use crate::{input, interrupt};
use anyhow::{Result, ensure};
use rillet_rs::{Options, Rank, Step};
use serde_json::json;
use std::cell::Cell;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's folder, a weight file in it, or OWNER/NAME on the Hugging Face hub
    #[arg(short, long)]
    model: PathBuf,
    /// The request's prompt; - reads standard input
    #[arg(short, long, allow_hyphen_values = true, default_value = "A red fox runs through fresh snow.")]
    prompt: String,
    /// The sampler task to run; the one that the model was trained for unless given
    #[arg(long)]
    task: Option<String>,
    /// In pixels; the model's usual size unless given
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<[usize; 2]>,
    /// How many of the request's steps to run, after any reasoning
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u64).range(1..))]
    first_steps: u64,
    /// How many of the worst layers the suggested option keeps in bf16
    #[arg(long, value_name = "N", default_value_t = 4)]
    keep: usize,
    /// Print the errors as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.flags.on_ranks_reading(Some(&arguments.prompt), [], |rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let session = Session::start(&arguments.flags, rank)?;
    session.refuse_setting("compare_layers", "this command always compares")?;
    let model = session.load(&session.locate(&arguments.model)?, json!({"parts": [], "compare_layers": true}))?;
    let description = model.describe()?;
    let (precision, already_kept) =
        (plain(&description["options"]["precision"]), &description["options"]["bf16_layers"]);
    ensure!(["fp8", "int8"].contains(&&*precision), "{precision} quantises nothing; give --precision fp8 or int8");
    session.announce_device(&arguments.flags)?;

    let task = Task::need(&description, &arguments.task.clone().unwrap_or(plain(&description["default_task"])))?;
    let mut request = task.request();
    request.set("--prompt", "prompt", Some(input::prompt(&arguments.prompt)?))?;
    request.set_size(arguments.size)?;
    request.add_remaining_settings(&session.settings);
    let mut samplers = [model.sampler(task.name, &Options::new(&request.options)?)?];
    let (_stops, steps) = (interrupt::cancels(&samplers[0]), Cell::new(0));
    let count = |_, _: &mut _, step: Step| {
        steps.set(steps.get() + u64::from(step.ready != Some("text") || task.name == "text"));
        CONSOLE.show("comparing", steps.get(), Some(arguments.first_steps));
        Ok(())
    };
    step_until(&mut samplers, |_| steps.get() == arguments.first_steps, count)?;
    samplers[0].wait()?;

    let measured = model.describe()?["layer_errors"].take();
    // JSON has no NaN, so a layer that gave one has no number.
    let mut errors: Vec<_> =
        members(&measured).map(|(layer, error)| (layer, error.as_f64().unwrap_or(f64::INFINITY))).collect();
    ensure!(!errors.is_empty(), "no quantised linear layer ran, so there is nothing to compare");
    errors.sort_by(|a, b| b.1.total_cmp(&a.1));
    let worst = errors.iter().take(arguments.keep).map(|(layer, _)| json!(layer));
    let kept = json!(already_kept.as_array().into_iter().flatten().cloned().chain(worst).collect::<Vec<_>>());
    if arguments.json {
        return print(&[json!({"precision": precision, "layer_errors": measured, "bf16_layers": kept}).to_string()]);
    }
    let mean = errors.iter().map(|(_, error)| error).sum::<f64>() / errors.len() as f64;
    let mut lines =
        vec![format!("The relative L2 error of each linear layer in {precision}, against bf16 on the same inputs:")];
    lines.extend(errors.iter().map(|(layer, error)| format!("{error:8.4}  {layer}")));
    lines.push(format!("{mean:8.4}  the mean of {} layers", errors.len()));
    let option = format!("bf16_layers={kept}").replace('\'', r"'\''");
    lines.extend((arguments.keep > 0).then(|| format!("\nTo keep the worst in bf16: --set '{option}'")));
    print(&lines)
}
