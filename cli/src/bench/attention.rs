//! Each attention backend on the shapes that matter, beside the router's choice.

use super::{Arguments, summary};
use crate::check::{CHOICES, conformance_plugin};
use crate::console::{CONSOLE, items, plain};
use crate::setup::Session;
use anyhow::Result;
use rillet_rs::{Options, Runtime};
use serde_json::{Value as Json, json};

/// Queries, keys and heads: a 5B video model with its KV cache full and in its first block, a 1.3B one, a short prompt, and one token.
const SHAPES: [[usize; 3]; 5] =
    [[7040, 28160, 24], [7040, 7040, 24], [4680, 18720, 12], [7040, 129, 24], [1, 4096, 28]];

pub fn measure(session: &Session, arguments: &Arguments) -> Result<Json> {
    let (description, plugin, empty) = (session.runtime.describe()?, conformance_plugin()?, tempfile::tempdir()?);
    let (on_gpu, mut results) = (!description["gpu"].is_null(), Vec::new());
    for asked in [&Json::Null]
        .into_iter()
        .chain(items(&description["attention_backends"]).filter(|name| on_gpu && *name != "cpu"))
    {
        for precision in if on_gpu { &["bf16", "fp8"][..] } else { &["f32"] } {
            let runtime = Runtime::observed(
                &json!({"device": description["options"]["device"], "attention_backend": asked, "plugins": [plugin]}),
                &CHOICES,
            )?;
            let model = runtime.load(empty.path(), &json!({"family": "conformance", "precision": precision}))?;
            // Only the router's choice is timed in 8 bits, and a CPU gets a sixteenth of each side.
            for [queries, keys, heads] in SHAPES.into_iter().filter(|_| asked.is_null() || *precision != "fp8") {
                let [queries, keys] = [queries, keys].map(|side| if on_gpu { side } else { side.div_ceil(16) });
                CONSOLE.show("attention", results.len() as u64, None);
                let request = json!({"queries": queries, "keys": keys, "heads": heads, "samples": arguments.samples});
                let seconds: Vec<f64> = serde_json::from_value(
                    model.run("time_attention", &Options::new(&request)?)?.json()?["seconds"].take(),
                )?;
                let (mut result, backend) = (summary(&seconds), CHOICES.take().pop().unwrap_or_default());
                result["tflops"] = (512e-12 * (queries * keys * heads) as f64
                    / result["median_seconds"].as_f64().unwrap_or(f64::NAN))
                .into();
                (result["shape"], result["precision"]) = (json!([queries, keys, heads]), json!(precision));
                (result["routed"], result["backend"]) = (asked.is_null().into(), backend.as_str().into());
                results.extend((asked.is_null() || *asked == backend).then_some(result));
            }
        }
    }
    Ok(json!({"work": "attention with heads of 128, as [queries, keys, heads]", "results": results}))
}

pub fn lines(report: &Json) -> Vec<String> {
    let mut results: Vec<&Json> = items(&report["results"]).collect();
    results.sort_by_key(|result| items(&report["results"]).position(|first| first["shape"] == result["shape"]));
    let line = |result: &Json| {
        let [seconds, rate] = ["median_seconds", "tflops"].map(|name| result[name].as_f64().unwrap_or(f64::NAN));
        let [shape, precision, backend] = ["shape", "precision", "backend"].map(|name| plain(&result[name]));
        let note = if result["routed"] == true { "  the router's choice" } else { "" };
        format!("{shape:18}{precision:6}{backend:8}{:9.3} ms{rate:8.1} TFLOP/s{note}", 1e3 * seconds)
    };
    results.into_iter().map(line).collect()
}
