//! Finding a language model's weights, and the errors of weights that its config does not describe.

use crate::Checkpoint;
use rillet_sdk::{Error, ErrorKind, Map, Result, Source, ensure};
use std::path::Path;
use std::sync::Arc;

/// Whether `index` lists `file` as a shard, as BAGEL's release does with its one file.
fn is_index_of(source: &Source, index: &str, file: &str) -> bool {
    let lists = |json: serde_json::Value| {
        let mut shards = json["weight_map"].as_object().into_iter().flatten().filter_map(|(_, shard)| shard.as_str());
        shards.any(|shard| Path::new(index).with_file_name(shard) == Path::new(file))
    };
    index.ends_with(".index.json") && source.json(index).is_ok_and(lists)
}

/// Opens the file that the option `weights` names, or else the one of the `usual` names that the folder has. Several
/// are an error.
pub fn find_network(source: &Source, options: &Map, usual: &[&str]) -> Result<Arc<Checkpoint>> {
    let given = options.text("weights");
    // Packing has chosen already.
    if given.is_none() && !source.is_packed() {
        let found: Vec<&str> = usual.iter().filter_map(|name| source.find(name)).collect();
        let stands_alone = |path: &&str| !found.iter().any(|file| is_index_of(source, path, file));
        let networks: Vec<&str> = found.iter().copied().filter(stands_alone).collect();
        ensure!(
            networks.len() < 2,
            InvalidArgument,
            "the model's folder holds more than one network: {}; choose one with `weights`",
            networks.join(" and ")
        );
    }
    Checkpoint::find(source, given, usual)
}

/// Adds the names of the `configs` that gave the sizes to the error of a tensor that is missing, left over or of
/// another shape.
pub fn sized_by(configs: &str, mut error: Error) -> Error {
    if matches!(error.kind, ErrorKind::BadFile | ErrorKind::Unsupported) {
        error.message += &format!("; the sizes come from {configs}, which must belong with these weights");
    }
    error
}
