//! The options from which a stream goes on at one of its recent blocks.

use crate::objects::{Model, Sampler};
use rillet_base::{ErrorKind, Handle, Map, Result, Value};
use std::sync::Arc;

/// The options that each say what to show, so that a new one outdates the others.
const PROMPTS: [&str; 3] = ["prompt", "prompt_embeds", "prompts"];

pub struct Snapshot {
    /// The first frame of its block.
    pub frame: i64,
    pub options: Map,
}

/// The stream's first options, with the updates so far.
pub struct OptionsInForce(pub Map);

/// Forks of the stream's caches, named as its options are. The stream is between two blocks.
pub fn fork_caches(sampler: &Sampler) -> Result<Map> {
    let (mut caches, schema) = (Map::new(), sampler.object.model.family.schema.task("sampler", "stream")?);
    for name in ["cache", "negative_cache"].into_iter().filter(|name| schema.options.has(name)) {
        match sampler.fork_cache(name).map(Arc::new) {
            Ok(cache) => {
                caches.set(name, Value::Cache(Handle { address: cache.object.raw() as usize, owner: Some(cache) }));
            }
            // Without guidance there is no second cache.
            Err(error) if error.kind == ErrorKind::InvalidArgument && name != "cache" => {}
            Err(error) => return Err(error),
        }
    }
    Ok(caches)
}

impl OptionsInForce {
    fn forget_prompts(&mut self) {
        self.0.0.retain(|name, _| !PROMPTS.contains(&name.as_str()) && name != "prompt_weights");
    }

    pub fn update(&mut self, model: &Model, updates: &Map) -> Result<()> {
        let options = &model.family.schema.task("sampler", "stream")?.options;
        if PROMPTS.iter().any(|name| updates.get(name).is_some()) {
            self.forget_prompts();
        }
        for (name, value) in updates.0.iter().filter(|(name, _)| options.has(name)) {
            options.cleared_by(name).iter().for_each(|list| self.0.set(list, Value::List(Vec::new())));
            self.0.set(name, value.clone());
        }
        Ok(())
    }

    /// The options that make the latest block again from the `caches` before it. `stream` is the sampler's description.
    pub fn resume(&self, model: &Model, stream: &Map, caches: Map) -> Result<Map> {
        if caches.0.is_empty() {
            return Ok(self.0.clone());
        }
        let (mut resumed, options) = (Self(self.0.clone()), &model.family.schema.task("sampler", "stream")?.options);
        // A first frame or given noise belongs to the start of the video, and may have decided its size.
        resumed.0.0.retain(|name, value| {
            !matches!(value, Value::Cache(_)) && (value.as_tensor().is_none() || name.ends_with("_embeds"))
        });
        for side in ["width", "height"].into_iter().filter(|side| options.has(side)) {
            resumed.0.set(side, stream.count(side));
        }
        if let Some(prompt) = stream.text("prompt").filter(|_| resumed.0.get("prompt_weights").is_none()) {
            // Only a shot's first block has this prefix.
            let prefix = stream.map("options").and_then(|options| options.text("scene_cut_prefix")).unwrap_or_default();
            resumed.forget_prompts();
            resumed.0.set("prompt", prompt.strip_prefix(prefix).unwrap_or(prompt));
        }
        resumed.0.0.extend(caches.0);
        Ok(resumed.0)
    }
}
