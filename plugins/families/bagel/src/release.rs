//! Which release a folder holds.

use rillet_nn::{read_config, releases};
use rillet_sdk::{Error, Evidence, Release, Source};

pub const FAMILY: &str = "bagel";

/// The name of the release that a network's file is.
pub fn name_of(path: &str) -> Option<String> {
    Release::identify(&releases::<crate::Bagel>(), Evidence { path, ..Evidence::default() }).map(|row| row.name.clone())
}

/// The error for Lance's repository, or for the folder of one of its transformers. Those have BAGEL's tensors under BAGEL's
/// names.
pub fn refusal(source: &Source) -> Option<Error> {
    // A packed model must always open.
    if source.is_packed() {
        return None;
    }
    let (table, folder) = (releases::<crate::Bagel>(), source.folder());
    let is_bagel = read_config(source, "config.json").is_ok_and(|config| config["model_type"] == FAMILY);
    let by_path = |file: &String| {
        let path = folder.join(file);
        Release::identify(&table, Evidence { path: &path.to_string_lossy(), ..Evidence::default() })?.refusal(file)
    };
    let transformers =
        source.files.iter().filter(|file| file.ends_with(".safetensors") && !(is_bagel && file.contains('/')));
    let by_config = || {
        let config = read_config(source, "llm_config.json").ok().filter(|_| !source.has("config.json"))?;
        config["rope_scaling"].get("mrope_section")?;
        table.iter().find(|row| row.name == "Lance")?.refusal(&folder.to_string_lossy())
    };
    transformers.filter_map(by_path).next().or_else(by_config)
}
