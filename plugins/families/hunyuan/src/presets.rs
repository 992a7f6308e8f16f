//! The system prompts in a release's `system_prompt.py`.

use crate::literals::{self, Literals};
use rillet_sdk::{Map, Result, Source, bail, error};

const FILE: &str = "system_prompt.py";

/// None when the folder has no such file. An error in the file is reported only to requests that need a preset.
pub struct Presets(Option<Result<Literals>>);

/// The variable that the publisher keeps a preset in.
fn variable(preset: &str) -> String {
    if preset == "en_unified" { "unified_system_prompt_en".into() } else { format!("t2i_system_prompt_{preset}") }
}

impl Presets {
    pub fn read(source: &Source) -> Self {
        Self(source.find(FILE).map(|path| literals::read(&source.text(path)?).map_err(|error| error.within(path))))
    }

    /// A request's system prompt, from `system_prompt`, `use_system_prompt` and `bot_task`.
    pub fn choose(&self, options: &Map) -> Result<String> {
        if let Some(given) = options.text("system_prompt") {
            return Ok(given.to_owned());
        }
        let preset = match (options.need("use_system_prompt", Map::text)?, options.need("bot_task", Map::text)?) {
            ("None", _) => None,
            ("custom", _) => bail!(InvalidArgument, "`use_system_prompt` is `custom`, so give `system_prompt`"),
            ("dynamic", "think" | "think_recaption") => Some("en_think_recaption"),
            ("dynamic", "recaption") => Some("en_recaption"),
            ("dynamic", _) => Some("en_vanilla"),
            (preset, _) => Some(preset),
        };
        match (&self.0, preset) {
            (Some(literals), Some(preset)) => {
                let literals = literals.as_ref().map_err(Clone::clone)?;
                let text =
                    literals.get(preset).or_else(|| literals.get(&variable(preset))).map(|text| text.trim().to_owned());
                text.ok_or_else(|| {
                    error!(BadFile, "{FILE} has no preset `{preset}` that is a plain string; give `system_prompt`")
                })
            }
            (None, Some(preset)) => bail!(
                NotFound,
                "the model's folder has no {FILE}, which holds its system prompt `{preset}`; add the release's file, or give `system_prompt`, which may be empty"
            ),
            (_, None) => Ok(String::new()),
        }
    }
}
