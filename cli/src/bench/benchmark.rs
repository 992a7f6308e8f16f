//! The definitions of benchmarks. They are data, in `bench/recipes`, so that the code knows only the task interfaces.

use super::Stage;
use crate::console::{members, plain};
use crate::task::Task;
use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

/// The path and the contents of each file in `bench/recipes`.
const FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/recipes.rs"));

pub static BENCHMARKS: LazyLock<BTreeMap<String, Benchmark>> = LazyLock::new(|| {
    let (_, text) = FILES.iter().find(|(path, _)| *path == "benchmarks.json").expect("benchmarks.json is embedded");
    serde_json::from_slice(text).expect("benchmarks.json is valid")
});

/// The interface that a benchmark drives.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Interface {
    #[default]
    Stream,
    /// The task `generate`, from an image.
    Generate,
    /// The tasks `image` and `text`.
    Image,
    Motion,
    /// The task `stream`, through the player.
    Player,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Benchmark {
    pub help: String,
    /// Empty for a benchmark that takes a model of any family.
    pub family: String,
    pub task: Interface,
    /// In the order in which they run.
    pub stages: Vec<Stage>,
    /// The folder that is loaded when no model is given.
    pub recipe: String,
    /// The folder for the stage `picture`, if that is another.
    pub picture_recipe: Option<String>,
    /// The recipe and the options of the stages `camera` and `unpaced`, when no model is given.
    pub camera: Option<Box<Self>>,
    /// The options for loading a recipe.
    pub load: Json,
    /// The width and height without `--size`; else the model's usual ones.
    pub size: Option<[usize; 2]>,
    /// The prompt's length without `--prompt-tokens`; else 128.
    pub prompt_tokens: Option<usize>,
    /// Options for each task. `--set` overrides them.
    pub options: Json,
    /// Further options for each stream of a crowd but the first.
    pub crowd_options: Json,
    /// The options that get made-up text embeddings in place of a prompt, each with its tokens or null for the prompt's length.
    /// They need the fact `text_width`.
    pub embeds: BTreeMap<String, Option<usize>>,
    /// How much the option with the role `steps` must exceed the number of steps to take.
    pub extra_steps: usize,
    /// The frames that a latent frame decodes to. With this and the facts `block`, `window`, `latent_channels` and `stride`,
    /// a stream's block need not be generated to learn its shape.
    pub frames_per_latent: Option<usize>,
    /// Further entries of the report. Each is a JSON pointer into `model` or `sampler` (their descriptions) or `options` (those
    /// in force).
    pub facts: BTreeMap<String, String>,
    /// The report's heading, in which `{NAME}` stands for an entry of the report.
    pub work: String,
}

impl Benchmark {
    /// The benchmark of a family that has no definition: every stage that its interfaces allow, with the model's defaults.
    pub fn of_model(description: &Json) -> Result<Self> {
        let has = |name| Task::find(description, name).is_some();
        let (task, stages) = if has("stream") {
            (Interface::Stream, vec![Stage::Denoise, Stage::Decode, Stage::Stream])
        } else if has("motion") {
            let has_snapshots = Task::need(description, "motion")?.has("snapshot");
            (
                Interface::Motion,
                [Stage::Step, Stage::Steered].into_iter().chain(has_snapshots.then_some(Stage::Crowd)).collect(),
            )
        } else {
            let text = [Stage::Text, Stage::Batch].into_iter().filter(|_| has("text"));
            let image = [Stage::Denoise, Stage::Decode, Stage::Picture].into_iter().filter(|_| has("image"));
            (Interface::Image, text.chain(image).collect())
        };
        let family = plain(&description["family"]);
        ensure!(!stages.is_empty(), "the {family} family has no task `stream`, `image`, `text` or `motion` to measure");
        Ok(Self { work: format!("{family}, {{precision}}"), family, task, stages, ..Self::default() })
    }

    pub fn heading(&self, report: &Json) -> String {
        members(report)
            .fold(self.work.clone(), |text, (name, value)| text.replace(&format!("{{{name}}}"), &plain(value)))
    }
}

/// Writes an embedded recipe into a folder.
pub fn write_recipe(name: &str, folder: &Path) -> Result<()> {
    for (path, contents) in FILES {
        if let Ok(within) = Path::new(path).strip_prefix(name) {
            let path = folder.join(within);
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            std::fs::write(path, contents)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_benchmark_s_recipes_are_embedded() {
        assert!(!BENCHMARKS.is_empty());
        let all = BENCHMARKS.values().flat_map(|benchmark| benchmark.camera.as_deref().into_iter().chain([benchmark]));
        for name in all.flat_map(|benchmark| benchmark.picture_recipe.iter().chain([&benchmark.recipe])) {
            let folder = tempfile::tempdir().unwrap();
            write_recipe(name, folder.path()).unwrap();
            assert!(folder.path().join("recipe.json").is_file() && folder.path().join("files").is_dir(), "{name}");
        }
    }
}
