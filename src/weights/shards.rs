//! Weights in several files. Every shard is opened, so that an incomplete download is found before anything is loaded.

use super::{Entry, MOST_TENSORS, PARSED_BYTES, Weights};
use rillet_base::{Result, bail, check_host_memory, ensure, error, with_slashes};
use serde::Deserialize;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

const MOST_SHARDS: usize = 999;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

type Open<'a> = &'a dyn Fn(&str) -> Result<Weights>;

/// `index` is the text of the file at `path`.
pub fn by_index(path: &str, shown: &str, index: &str, open: Open) -> Result<BTreeMap<String, Entry>> {
    check_host_memory(index.len() * PARSED_BYTES)?;
    let Index { weight_map } =
        serde_json::from_str(index).map_err(|error| error!(BadFile, "{shown} is not an index of shards: {error}"))?;
    ensure!(weight_map.len() <= MOST_TENSORS, BadFile, "{shown} lists more than {MOST_TENSORS} tensors");
    let (mut shards, mut entries) = (HashMap::new(), BTreeMap::new());
    for (name, file) in weight_map {
        if !shards.contains_key(&file) {
            ensure!(shards.len() < MOST_SHARDS, BadFile, "{shown} lists more than {MOST_SHARDS} shards");
            let shard = open(&with_slashes(Path::new(path).with_file_name(&file)));
            shards.insert(file.clone(), shard.map_err(|error| error.within(format!("a shard of {shown}")))?);
        }
        let entry = shards.get_mut(&file).and_then(|shard| shard.entries.remove(&name));
        let entry = entry.ok_or_else(|| error!(BadFile, "{file} lacks `{name}`, which {shown} lists"))?;
        entries.insert(name, entry);
    }
    Ok(entries)
}

/// Given a path such as `model-00002-of-00003.safetensors`, gives the path of every shard.
pub fn siblings(path: &str) -> Option<Vec<String>> {
    let (rest, ending) = path.rsplit_once('.')?;
    let (rest, total) = rest.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let count = total.parse().ok().filter(|count| *count <= MOST_SHARDS)?;
    let digits = number.parse().is_ok_and(|number| (1..=count).contains(&number)).then_some(number.len())?;
    Some((1..=count).map(|number: usize| format!("{stem}-{number:0digits$}-of-{total}.{ending}")).collect())
}

pub fn by_names(paths: &[String], open: Open) -> Result<BTreeMap<String, Entry>> {
    let mut entries = BTreeMap::new();
    for path in paths {
        let shard = open(path).map_err(|error| error.within(format!("one of {} shards", paths.len())))?;
        for (name, entry) in shard.entries {
            if entries.insert(name.clone(), entry).is_some() {
                bail!(BadFile, "{} has `{name}`, which an earlier shard has too", shard.path);
            }
        }
    }
    Ok(entries)
}
