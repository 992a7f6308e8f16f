//! An attention backend against plain f64 code, on the requests that rillet's own must pass.

use super::{Report, conformance_plugin};
use crate::console::{items, plain};
use anyhow::{Result, bail};
use rillet_rs::{Model, Observer, Options, Runtime};
use serde_json::{Value as Json, json};
use std::sync::Mutex;

const OPERATIONS: [(&str, &str); 3] =
    [("attention", "awkward shapes"), ("attention_accuracy", "accuracy with outliers"), ("store", "KV stores")];

/// Hears which backend the router gives each new form of request to.
pub struct Choices(Mutex<Vec<String>>);

pub static CHOICES: Choices = Choices(Mutex::new(Vec::new()));

impl Observer for Choices {
    fn log(&self, _level: i32, message: &str) {
        if let (Some((_, name)), Ok(mut names)) = (message.split_once(" runs on "), self.0.lock()) {
            names.push(name.trim_matches('`').to_owned());
        }
    }
}

impl Choices {
    /// The backends that were chosen since the last call.
    pub fn take(&self) -> Vec<String> {
        self.0.lock().map(|mut names| std::mem::take(&mut *names)).unwrap_or_default()
    }
}

pub fn check(file: &str, device: &str, name: &str, report: &mut Report) -> Result<()> {
    let options = json!({"device": device, "attention_backend": name, "plugins": [file, conformance_plugin()?]});
    let empty = tempfile::tempdir()?;
    for precision in ["f32", "bf16"] {
        for (operation, title) in OPERATIONS {
            let runtime = Runtime::observed(&options, &CHOICES)?;
            let model = runtime.load(empty.path(), &json!({"family": "conformance", "precision": precision}))?;
            let (outcome, choices) = (judge(&model, operation, [0, 1]), CHOICES.take());
            let check = format!("{name}: {title} in {precision}");
            match choices.iter().filter(|choice| *choice == name).count() {
                0 if outcome.is_ok() => report.skip(&check, "it took none of the requests")?,
                taken => report.record(&format!("{check}, taking {taken} of {} requests", choices.len()), outcome)?,
            }
        }
    }
    Ok(())
}

/// Runs one of `shares` equal parts of an operation's conformance cases, and fails if any is wrong.
pub fn judge(model: &Model, operation: &str, [share, shares]: [usize; 2]) -> Result<()> {
    let request = json!({"operation": operation, "share": share, "shares": shares});
    let results = model.run("check", &Options::new(&request)?)?.json()?;
    let number = |case: &Json, name: &str| case[name].as_f64().unwrap_or(f64::NAN);
    let is_right = |case: &Json| case["strays"] == 0 && number(case, "error") <= number(case, "limit");
    let wrong: Vec<&Json> = items(&results["cases"]).filter(|case| !is_right(case)).collect();
    let Some(first) = wrong.first() else { return Ok(()) };
    bail!(
        "{} are wrong; the first has an error of {:.1e}, with a limit of {:.1e}, and {} stray or missing writes: {}",
        wrong.len(),
        number(first, "error"),
        number(first, "limit"),
        first["strays"],
        plain(&first["case"])
    )
}
