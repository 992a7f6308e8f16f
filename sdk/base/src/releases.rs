//! Known releases of models: how each is recognised, and what it runs with or why it is refused. A family's schema lists its own,
//! and `docs/plugins.md` gives the format.

use crate::{Error, Result, error};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::path::Path;

/// One row of a table of releases. A table lists the more specific row first.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Release {
    pub name: String,
    /// Lets several families share one table. Empty stands for the family whose schema has the row.
    pub family: String,
    /// `OWNER/NAME` on the Hugging Face hub.
    pub repositories: Vec<String>,
    /// How the network's path ends, as published. The first is the file to fetch. A copy in another container matches too.
    pub files: Vec<String>,
    /// Words in the name of a repackaged network's file. Case and punctuation do not count.
    pub names: Vec<String>,
    /// Names of the folder that holds the network's file.
    pub folders: Vec<String>,
    /// Values of `_class_name` in diffusers' `model_index.json`.
    pub pipelines: Vec<String>,
    /// Keys that only this release sets in `model_index.json`.
    pub pipeline_keys: Vec<String>,
    /// Parts of tensor names that only this release has.
    pub tensors: Vec<String>,
    /// A network with other sizes is not this release, whatever its name.
    pub sizes: BTreeMap<String, usize>,
    /// For options of loading, the `OWNER/NAME[/PATH]` of a file that the release's own repository lacks.
    pub needs: BTreeMap<String, String>,
    /// The LoRA beside the network's file that is part of the release.
    pub lora: Option<String>,
    /// Whether the publisher runs the exponential moving average of the weights.
    pub ema: bool,
    /// A checkpoint from the middle of training, which is never picked unasked.
    pub training: bool,
    pub preset: Option<String>,
    /// The preset's task and its options, in the first row that has the preset.
    pub defaults: BTreeMap<String, Json>,
    /// The publisher's height and width in pixels, where the family's usual ones differ.
    pub frame_size: Option<[usize; 2]>,
    /// Why it cannot run, and any remedy.
    pub refused: Option<String>,
}

/// What is known of a network. Before it is fetched, that is only its path and perhaps its pipeline.
#[derive(Clone, Copy, Default)]
pub struct Evidence<'a> {
    pub path: &'a str,
    /// The `model_index.json` of the diffusers folder that holds it.
    pub pipeline: Option<&'a Json>,
    pub tensors: &'a [&'a str],
    pub sizes: &'a [(&'a str, usize)],
}

/// Repackagers spell one name as `Self-Forcing`, `self_forcing` and `SelfForcing`.
fn letters_and_digits(text: &str) -> String {
    text.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}

impl Release {
    /// The rows of one family, from a schema or a table: JSON with the key `releases`.
    pub fn table(json: &Json, family: &str) -> Result<Vec<Self>> {
        let rows = Option::<Vec<Self>>::deserialize(&json["releases"])
            .map_err(|error| error!(BadFile, "the table of releases is not valid: {error}"))?;
        Ok(rows.into_iter().flatten().filter(|row| row.family.is_empty() || row.family == family).collect())
    }

    /// The hub ignores the case of names.
    pub fn of_repository<'a>(table: &'a [Self], repository: &str) -> Option<&'a Self> {
        table.iter().find(|row| row.repositories.iter().any(|known| known.eq_ignore_ascii_case(repository)))
    }

    pub fn identify<'a>(table: &'a [Self], evidence: Evidence) -> Option<&'a Self> {
        table.iter().find(|row| row.matches(evidence))
    }

    fn matches(&self, Evidence { path, pipeline, tensors, sizes }: Evidence) -> bool {
        let has_sizes = sizes.iter().all(|(name, size)| self.sizes.get(*name).is_none_or(|wanted| wanted == size));
        let is_pipeline = pipeline.is_some_and(|index| {
            self.pipelines.iter().any(|class| index["_class_name"] == **class)
                || self.pipeline_keys.iter().any(|key| !index[key].is_null())
        });
        has_sizes && (is_pipeline || self.has_path(Path::new(path)) || self.has_tensors(tensors))
    }

    fn has_path(&self, path: &Path) -> bool {
        let name = letters_and_digits(&path.file_name().unwrap_or_default().to_string_lossy());
        self.files.iter().any(|file| path.with_extension("").ends_with(Path::new(file).with_extension("")))
            || self.names.iter().any(|word| name.contains(&letters_and_digits(word)))
            || self.folders.iter().any(|folder| path.parent().is_some_and(|parent| parent.ends_with(folder)))
    }

    pub fn has_tensors(&self, names: &[&str]) -> bool {
        self.tensors.iter().any(|mark| names.iter().any(|name| name.contains(mark)))
    }

    /// The error for a release that cannot run. `subject` is the file or the repository that was asked for.
    pub fn refusal(&self, subject: &str) -> Option<Error> {
        let reason = self.refused.as_ref()?;
        Some(error!(Unsupported, "{subject} is {}, which rillet does not run: {reason}", self.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn table() -> Vec<Release> {
        let rows = json!([
            {"name": "other", "family": "b", "names": ["net"]},
            {"name": "experts", "folders": ["high"], "pipeline_keys": ["boundary"], "tensors": ["side."], "refused": "it has two"},
            {"name": "wide", "family": "a", "names": ["My_Net"], "sizes": {"width": 8}, "repositories": ["Me/Wide"]},
            {"name": "narrow", "family": "a", "names": ["my_net"], "files": ["last/model.pt"], "pipelines": ["Narrow"]},
        ]);
        Release::table(&json!({"releases": rows}), "a").unwrap()
    }

    #[test]
    fn knows_a_release_by_any_of_its_marks() {
        let table = table();
        let name = |evidence| Release::identify(&table, evidence).map_or("", |row| &row.name);
        let at = |path| Evidence { path, ..Default::default() };
        assert_eq!(name(at("x/MyNet-fp8.gguf")), "wide");
        assert_eq!(name(Evidence { sizes: &[("width", 4)], ..at("my-net.pt") }), "narrow");
        assert_eq!([name(at("a/last/model.safetensors")), name(at("high/model.pt"))], ["narrow", "experts"]);
        assert_eq!([name(at("my_net/model.pt")), name(at("blast/model.pt")), name(at("net.pt"))], [""; 3]);
        assert_eq!(name(Evidence { tensors: &["side.0.weight"], ..at("my_net.pt") }), "experts");
        let pipelines = [json!({"_class_name": "Narrow", "boundary": null}), json!({"boundary": 0.9})];
        assert_eq!(
            pipelines.each_ref().map(|index| name(Evidence { pipeline: Some(index), ..at("model.pt") })),
            ["narrow", "experts"]
        );
        assert_eq!(Release::of_repository(&table, "me/wide").unwrap().name, "wide");
        assert_eq!(table[0].refusal("x").unwrap().message, "x is experts, which rillet does not run: it has two");
    }
}
