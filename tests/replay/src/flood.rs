//! The tasks of the `flood` cases.

use crate::{Case, Tensors};
use anyhow::{Context, Result, bail, ensure};
use rillet_rs::{Cache, Data, Model, Options, Sampler, Tensor};
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;

const STATUS: [&str; 6] = ["steps", "frames", "window", "history_cutoff", "history_resets", "visible_history"];

struct Script<'a> {
    case: &'a Case,
    model: Model,
    stream: Option<Sampler>,
    snapshots: BTreeMap<&'a str, Cache>,
    /// Each output's row shape, and its rows.
    outputs: BTreeMap<&'a str, (Vec<usize>, Data)>,
}

pub fn replay(case: &Case) -> Result<Tensors> {
    let model = case.load("flood", json!({"parts": []}))?;
    match case.task.as_str() {
        "recover" => {
            let mut options = json!({});
            case.settings.apply_rest(&mut options);
            let outputs =
                model.run("recover", &Options::new(&options)?.with_tensor("frames", case.input("frames")?.clone())?)?;
            ["joints", "rotations"].into_iter().map(|name| Ok((name.to_owned(), outputs.tensor(name)?))).collect()
        }
        "stream" => Script { case, model, stream: None, snapshots: BTreeMap::new(), outputs: BTreeMap::new() }.run(),
        other => bail!("unknown task `{other}`"),
    }
}

fn text<'a>(event: &'a Json, key: &str) -> Result<&'a str> {
    event[key].as_str().with_context(|| format!("it has no `{key}`"))
}

impl<'a> Script<'a> {
    fn run(mut self) -> Result<Tensors> {
        for (index, event) in
            self.case.params["events"].as_array().context("the case has no `events`")?.iter().enumerate()
        {
            let outcome = self.play(event);
            if event["rejected"] == true {
                ensure!(outcome.is_err(), "event {index} was not rejected");
            } else {
                outcome.with_context(|| format!("event {index}"))?;
            }
        }
        let whole = |(name, (row, data)): (&str, (Vec<usize>, Data))| {
            let count = match &data {
                Data::F32(values) => values.len(),
                Data::I64(values) => values.len(),
                Data::U8(values) => values.len(),
            };
            (name.to_owned(), Tensor::new(&[&[count / row.iter().product::<usize>()], &row[..]].concat(), data))
        };
        Ok(self.outputs.into_iter().map(whole).collect())
    }

    fn stream(&mut self) -> Result<&mut Sampler> {
        self.stream.as_mut().context("no stream has started")
    }

    fn input(&self, event: &Json, key: &str) -> Result<&'a Tensor> {
        self.case.input(text(event, key)?)
    }

    fn play(&mut self, event: &'a Json) -> Result<()> {
        match text(event, "op")? {
            "start" => self.stream = Some(self.start(event)?),
            "step" => self.steps(event, "roots", "roots")?,
            "replan" => self.steps(event, "paths", "path")?,
            "snapshot" => {
                let snapshot = self.stream()?.fork_cache("snapshot")?;
                self.snapshots.insert(text(event, "name")?, snapshot);
            }
            "restore" => {
                let snapshot = self.snapshots.get(text(event, "name")?).context("there is no such snapshot")?;
                let updates = Options::new(&json!({}))?.with_cache("snapshot", snapshot)?;
                self.stream()?.update(&updates)?;
            }
            "status" => {
                let status = self.stream()?.describe()?;
                if let (_, Data::I64(rows)) =
                    self.outputs.entry(text(event, "out")?).or_insert((vec![STATUS.len()], Data::I64(Vec::new())))
                {
                    rows.extend(STATUS.map(|name| status[name].as_i64().unwrap_or(-1)));
                }
            }
            "close" => self.stream = None,
            other => bail!("unknown op `{other}`"),
        }
        Ok(())
    }

    fn start(&self, event: &Json) -> Result<Sampler> {
        let given = event
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| !["op", "noise", "rejected"].contains(&name.as_str()));
        let mut members: Json = given.map(|(name, value)| (name.clone(), value.clone())).collect();
        self.case.settings.apply(&self.model.describe()?["schema"]["tasks"]["motion"]["options"], &mut members);
        self.case.settings.apply_rest(&mut members);
        let mut options = Options::new(&members)?;
        if !event["noise"].is_null() {
            options = options.with_tensor("noise", self.input(event, "noise")?.clone())?;
        }
        if let Some(features) = self.case.inputs.get("null_text").filter(|_| self.case.params["text"] == "inputs") {
            options = options.with_tensor("null_embeds", features.clone())?;
        }
        Ok(self.model.sampler("motion", &options)?)
    }

    /// One step for each item of the input that `key` names, which it takes as `option`.
    fn steps(&mut self, event: &'a Json, key: &str, option: &str) -> Result<()> {
        let (items, prompt) = (self.input(event, key)?, text(event, "prompt")?);
        let features = (self.case.params["text"] == "inputs" && !prompt.is_empty())
            .then(|| self.case.input(&format!("text.{prompt}")));
        let (features, frame) =
            (features.transpose()?, self.model.describe()?["network"]["frame_values"].as_u64().unwrap_or(0) as usize);
        let recorded = [("out", "frame", vec![frame]), ("joints_out", "joints", vec![22, 3])];
        let recorded: Vec<_> =
            recorded.into_iter().filter_map(|(key, output, row)| Some((event[key].as_str()?, output, row))).collect();
        for (name, _, row) in &recorded {
            self.outputs.entry(name).or_insert((row.clone(), Data::F32(Vec::new())));
        }
        for index in 0..items.shape().first().copied().unwrap_or(0) {
            let item = Tensor::floats(&items.shape()[1..], items.rows(index..index + 1).values().to_vec());
            let updates = Options::new(&json!({"prompt": prompt, "replan_text": event["replan_text"] == true}))?
                .with_tensor(option, item)?;
            let updates = features
                .into_iter()
                .try_fold(updates, |updates, features| updates.with_tensor("prompt_embeds", features.clone()))?;
            self.stream()?.update(&updates)?;
            if self.stream()?.step()?.ready.is_none() {
                continue;
            }
            for (name, output, _) in &recorded {
                let row = self.stream()?.read(output)?;
                if let Some((_, Data::F32(rows))) = self.outputs.get_mut(name) {
                    rows.extend(row.values());
                }
            }
        }
        Ok(())
    }
}
