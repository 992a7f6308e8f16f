//! The model that a benchmark measures.

use super::benchmark::{Benchmark, write_recipe};
use super::{Arguments, Timer};
use crate::console::{members, plain};
use crate::pipeline::{Delivery, Pipeline};
use crate::setup::Session;
use crate::task::{Request, Task};
use anyhow::{Context, Result, ensure};
use rillet_rs::{Model, Options, abi};
use serde_json::{Value as Json, json};

const USUAL_PROMPT_TOKENS: usize = 128;

pub struct Subject<'a> {
    pub session: &'a Session,
    pub benchmark: &'a Benchmark,
    pub timer: Timer<'a>,
    pub model: Model,
    pub description: Json,
    pub prompt_tokens: usize,
    size: Option<[usize; 2]>,
    decoder_options: Json,
    _folder: tempfile::TempDir,
}

impl<'a> Subject<'a> {
    /// Opens the user's model, or else the recipe.
    pub fn open(session: &'a Session, arguments: &Arguments, benchmark: &'a Benchmark, recipe: &str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let model = match &arguments.model {
            Some(path) => session.open(path)?,
            None => {
                write_recipe(recipe, folder.path())?;
                session.load(&session.locate(folder.path())?, benchmark.load.clone())?
            }
        };
        let (description, wanted) = (model.describe()?, &benchmark.family);
        let family = plain(&description["family"]);
        ensure!(
            wanted.is_empty() || family == *wanted,
            "this benchmark is for the family {wanted}, and the model is of {family}"
        );
        Ok(Self {
            decoder_options: session.decoder_options(&description),
            session,
            benchmark,
            timer: Timer::new(session, arguments),
            description,
            model,
            prompt_tokens: (arguments.prompt_tokens.map(usize::from).or(benchmark.prompt_tokens))
                .unwrap_or(USUAL_PROMPT_TOKENS),
            size: arguments.size.or(benchmark.size),
            _folder: folder,
        })
    }

    pub fn pipeline(&self, delivery: Delivery) -> Result<Pipeline> {
        Ok(Pipeline::new(self.model.decoder(&Options::new(&self.decoder_options)?)?, abi::FORMAT_RGB8, delivery))
    }

    /// A prompt of digits, since a digit is always one token. Prompts of different numbers start differently.
    pub fn prompt(&self, number: usize) -> String {
        number.to_string().chars().rev().chain(('0'..='9').cycle()).take(self.prompt_tokens).collect()
    }

    /// The benchmark's request of a task. `length` is a role and its value, which makes the request last for every sample.
    pub fn request(&self, task: &str, prompt_number: usize, length: Option<(&str, usize)>) -> Result<Request<'_>> {
        let mut request = Task::need(&self.description, task)?.request();
        if task != "text" {
            request.set_size(self.size)?;
        }
        request.set("the prompt", "prompt", self.benchmark.embeds.is_empty().then(|| self.prompt(prompt_number)))?;
        if let Some((role, value)) = length.filter(|(role, _)| request.task.role(role).is_some()) {
            request.set_role("--samples", role, Some(value))?;
        }
        members(&self.benchmark.options[task]).for_each(|(name, value)| request.options[name] = value.clone());
        request.add_settings(&self.session.settings);
        Ok(request)
    }

    /// The entries that every report has, and the benchmark's `facts`.
    pub fn report(&self, request: &Request, sampler: Json) -> Json {
        let in_force =
            members(&request.task.schema["options"]).map(|(name, _)| (name.clone(), request.value(name).clone()));
        let sources = json!({"model": self.description, "options": in_force.collect::<Json>(), "sampler": sampler});
        let mut report =
            json!({"precision": self.description["options"]["precision"], "prompt_tokens": self.prompt_tokens});
        for side in ["width", "height"] {
            if let Some(pixels) =
                [request.value(side), &self.description[side]].into_iter().find(|value| !value.is_null())
            {
                report[side] = pixels.clone();
            }
        }
        for (name, pointer) in &self.benchmark.facts {
            report[name] = sources.pointer(pointer).cloned().unwrap_or_default();
        }
        report
    }

    /// An entry of the report that the benchmark cannot run without.
    pub fn number(&self, report: &Json, name: &str) -> Result<usize> {
        let problem = self.description["parts"]["network"]["problem"].as_str();
        let cause = || problem.map_or(format!("the model does not describe its {name}"), str::to_owned);
        report[name].as_u64().filter(|number| *number > 0).map(|number| number as usize).with_context(cause)
    }
}
