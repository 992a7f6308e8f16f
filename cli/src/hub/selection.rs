//! Which of a repository's files are needed, from the `files` and the `releases` of the families' schemas.

use crate::console::members;
use anyhow::{Result, bail};
use globset::{GlobBuilder, GlobMatcher};
use rillet_base::{Evidence, Release};
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::path::Path;

/// The key of a model's main network in a schema's `files`.
pub const NETWORK: &str = "weights";
/// Settings and tokenizers are small, and any family may read them.
const SMALL: [&str; 4] = ["json", "yaml", "yml", "txt"];
const WEIGHTS: [&str; 6] = ["safetensors", "pt", "pth", "ckpt", "bin", "gguf"];
const INDEX: &str = ".index.json";

/// A file that can serve as a part of the model, and those beside it that it needs.
struct Choice {
    part: String,
    ending: String,
    companions: Vec<GlobMatcher>,
}

pub struct Family {
    pub name: String,
    pub schema: Json,
    /// The choices for one part are in the family's order of preference.
    choices: Vec<Choice>,
    releases: Vec<Release>,
}

/// Every family that is installed.
pub struct Catalogue(Vec<Family>);

fn has_extension(file: &str, extensions: &[&str]) -> bool {
    file.rsplit_once('.').is_some_and(|(_, extension)| extensions.contains(&extension))
}

pub fn is_small(file: &str) -> bool {
    // An index would stand for shards that may not be there.
    !file.ends_with(INDEX) && has_extension(file, &SMALL)
}

fn ends_with(file: &str, ending: &str) -> bool {
    !ending.is_empty() && Path::new(file).ends_with(ending)
}

fn are_siblings(first: &str, second: &str) -> bool {
    Path::new(first).parent() == Path::new(second).parent()
}

/// The one candidate, if any. Several are an error, so that their order never decides.
pub fn only<'a>(what: &str, candidates: &[&'a String]) -> Result<Option<&'a String>> {
    if let [_, _, ..] = candidates {
        let listed: Vec<&str> = candidates.iter().map(|file| file.as_str()).collect();
        bail!("it has {} files for `{what}`: {}; name one, as hf://OWNER/NAME/PATH", listed.len(), listed.join(", "));
    }
    Ok(candidates.first().copied())
}

impl Choice {
    fn new(part: &str, names: &[String]) -> Result<Self> {
        let matcher = |name: &String| Ok(GlobBuilder::new(name).literal_separator(true).build()?.compile_matcher());
        let companions = names.iter().skip(1).map(matcher).collect::<Result<_>>()?;
        Ok(Self { part: part.into(), ending: names.first().cloned().unwrap_or_default(), companions })
    }

    fn goes_with(&self, main: &str, file: &str) -> bool {
        let name = Path::new(file).file_name().unwrap_or_default();
        are_siblings(main, file) && self.companions.iter().any(|glob| glob.is_match(name))
    }
}

impl Family {
    fn new(name: &str, schema: &Json) -> Result<Self> {
        let parts: Option<BTreeMap<String, Vec<Vec<String>>>> = serde_json::from_value(schema["files"].clone())?;
        let choices = parts.iter().flatten().flat_map(|(part, all)| all.iter().map(|names| Choice::new(part, names)));
        Ok(Self {
            name: name.into(),
            schema: schema.clone(),
            choices: choices.collect::<Result<_>>()?,
            releases: Release::table(schema, name)?,
        })
    }

    fn release_with_file(&self, file: &str) -> Option<&Release> {
        self.releases.iter().find(|release| release.files.iter().any(|ending| ends_with(file, ending)))
    }

    /// Releases that differ only in their sizes cannot be told apart before the weights are fetched.
    fn release_of(&self, evidence: Evidence) -> Option<&Release> {
        let first = Release::identify(&self.releases, evidence)?;
        Some(first).filter(|release| release.sizes.is_empty()).or(self.release_with_file(evidence.path))
    }
}

impl Catalogue {
    pub fn of_installed_families() -> Result<Self> {
        let probe = rillet_rs::probe_plugins()?;
        members(&probe["families"]).map(|(name, schema)| Family::new(name, schema)).collect::<Result<_>>().map(Self)
    }

    fn choices(&self) -> impl Iterator<Item = &Choice> {
        self.0.iter().flat_map(|family| &family.choices)
    }

    /// The longest ending decides, so that `text_encoder/model.safetensors` is not taken for a `model.safetensors`.
    fn fits(&self, choice: &Choice, file: &str, files: &[String]) -> bool {
        let is_closer = |other: &Choice| other.ending.len() > choice.ending.len() && ends_with(file, &other.ending);
        ends_with(file, &choice.ending)
            && !self.choices().any(|other| other.part != choice.part && is_closer(other))
            && (!file.ends_with(INDEX) || files.iter().any(|shard| choice.goes_with(file, shard)))
    }

    /// The families that expect a network at this path.
    pub fn families_of(&self, file: &str, files: &[String]) -> Vec<&Family> {
        let expects = |family: &&Family| {
            family.choices.iter().any(|choice| choice.part == NETWORK && self.fits(choice, file, files))
                || family.release_with_file(file).is_some()
        };
        self.0.iter().filter(expects).collect()
    }

    pub fn release_in(&self, repository: &str) -> Option<(&Family, &Release)> {
        self.0.iter().find_map(|family| Some((family, Release::of_repository(&family.releases, repository)?)))
    }

    /// Identifies a file among the releases of the families that expect it, or else of all families.
    pub fn release_of(&self, evidence: Evidence, files: &[String]) -> Option<(&Family, &Release)> {
        let expecting = self.families_of(evidence.path, files);
        let families = if expecting.is_empty() { self.0.iter().collect() } else { expecting };
        families.into_iter().find_map(|family| Some((family, family.release_of(evidence)?)))
    }

    /// The files that may be the main network: the one that the repository's release names; or those with the paths that
    /// families expect; or else those with a release's name in theirs.
    pub fn networks<'a>(&self, release: Option<&Release>, files: &'a [String]) -> Vec<&'a String> {
        let at = |path| Evidence { path, ..Default::default() };
        let is_named = |file: &str| release.and_then(|row| row.files.first()).is_some_and(|end| ends_with(file, end));
        let is_expected = |file: &str| !self.families_of(file, files).is_empty();
        let is_known = |file: &'a str| {
            has_extension(file, &WEIGHTS)
                && self.0.iter().any(|one| Release::identify(&one.releases, at(file)).is_some())
        };
        let is_finished = |file: &'a str| self.release_of(at(file), files).is_none_or(|(_, row)| !row.training);
        let tests: [&dyn Fn(&'a str) -> bool; 3] = [&is_named, &is_expected, &is_known];
        let passing = tests.iter().map(|test| files.iter().filter(|file| test(file) && is_finished(file)).collect());
        passing.into_iter().find(|found: &Vec<_>| !found.is_empty()).unwrap_or_default()
    }

    /// Every part but the network's.
    pub fn other_parts(&self) -> impl Iterator<Item = &str> {
        self.choices().map(|choice| choice.part.as_str()).filter(|part| *part != NETWORK)
    }

    /// The files of the part's first choice that has any.
    pub fn usual<'a>(&self, part: &str, files: &'a [String]) -> Vec<&'a String> {
        let of = |choice| files.iter().filter(|file| self.fits(choice, file, files)).collect::<Vec<_>>();
        self.choices().filter(|choice| choice.part == part).map(of).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// `main`, and what belongs with it in its folder.
    pub fn with_companions(&self, main: &str, release: Option<&Release>, files: &[String]) -> Vec<String> {
        let choices: Vec<&Choice> = self.choices().filter(|choice| ends_with(main, &choice.ending)).collect();
        let lora = release.and_then(|release| release.lora.as_deref()).unwrap_or_default();
        let belongs = |file: &&String| {
            *file == main
                || (are_siblings(main, file) && (is_small(file) || ends_with(file, lora)))
                || choices.iter().any(|choice| choice.goes_with(main, file))
        };
        files.iter().filter(belongs).cloned().collect()
    }
}
