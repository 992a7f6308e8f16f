//! Which of a repository's files are needed, from the `files` of the families' schemas.

use crate::console::members;
use anyhow::Result;
use globset::{GlobBuilder, GlobMatcher};
use std::collections::BTreeMap;
use std::path::Path;

/// Settings and tokenizers are small, and any family may read them.
const SMALL: [&str; 4] = ["json", "yaml", "yml", "txt"];
const PACKED_MANIFEST: &str = "packed.json";

/// A file that can fill a role, and those beside it that it needs.
struct Choice {
    ending: String,
    companions: Vec<GlobMatcher>,
}

/// Each role of each family, with its choices in order.
pub struct Roles(Vec<(String, Vec<Choice>)>);

impl Choice {
    fn new(names: &[String]) -> Result<Self> {
        let matcher = |name: &String| Ok(GlobBuilder::new(name).literal_separator(true).build()?.compile_matcher());
        let companions = names.iter().skip(1).map(matcher).collect::<Result<_>>()?;
        Ok(Self { ending: names.first().cloned().unwrap_or_default(), companions })
    }

    fn is(&self, file: &str) -> bool {
        !self.ending.is_empty() && Path::new(file).ends_with(&self.ending)
    }
}

/// As a family finds it: the shallowest file of the first choice that has one.
fn first_of(choices: &[Choice], files: &[String]) -> Option<String> {
    let find =
        |choice: &Choice| files.iter().filter(|file| choice.is(file)).min_by_key(|file| file.matches('/').count());
    choices.iter().find_map(find).cloned()
}

fn is_small(file: &str) -> bool {
    // An index would stand for shards that may not be there.
    !file.ends_with(".index.json") && file.rsplit_once('.').is_some_and(|(_, ending)| SMALL.contains(&ending))
}

impl Roles {
    pub fn of_every_family() -> Result<Self> {
        let (probe, mut roles) = (rillet_rs::probe_plugins()?, Vec::new());
        for (_, schema) in members(&probe["families"]) {
            for (role, choices) in
                serde_json::from_value::<BTreeMap<String, Vec<Vec<String>>>>(schema["files"].clone())?
            {
                roles.push((role, choices.iter().map(|names| Choice::new(names)).collect::<Result<_>>()?));
            }
        }
        Ok(Self(roles))
    }

    pub fn usual(&self, role: &str, files: &[String]) -> Option<String> {
        self.0.iter().filter(|(name, _)| name == role).find_map(|(_, choices)| first_of(choices, files))
    }

    /// `main`, and what belongs with it in its folder.
    pub fn with_companions(&self, main: &str, files: &[String]) -> Vec<String> {
        let choices: Vec<&Choice> =
            self.0.iter().flat_map(|(_, choices)| choices).filter(|choice| choice.is(main)).collect();
        let belongs = |file: &&String| {
            let (path, mut companions) = (Path::new(file), choices.iter().flat_map(|choice| &choice.companions));
            let is_needed =
                is_small(file) || companions.any(|glob| glob.is_match(path.file_name().unwrap_or_default()));
            *file == main || (path.parent() == Path::new(main).parent() && is_needed)
        };
        files.iter().filter(belongs).cloned().collect()
    }

    /// None unless some role can be filled.
    pub fn of_model(&self, files: &[String], is_given: impl Fn(&str) -> bool) -> Vec<String> {
        if files.iter().any(|file| Path::new(file).ends_with(PACKED_MANIFEST)) {
            return files.to_vec();
        }
        let found: Vec<_> =
            self.0.iter().filter_map(|(role, choices)| Some((role, first_of(choices, files)?))).collect();
        let small = files.iter().filter(|file| !found.is_empty() && is_small(file)).cloned();
        let needed =
            found.iter().filter(|(role, _)| !is_given(role)).flat_map(|(_, main)| self.with_companions(main, files));
        small.chain(needed).collect()
    }
}
