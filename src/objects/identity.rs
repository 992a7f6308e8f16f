//! What tells a model from others, wherever its files are and whatever it runs on. Saved state holds it, so the same model must
//! give the same in every version.

use crate::device::Queue;
use crate::weights::Source;
use rillet_base::{Map, Result, Value};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

/// Of a large tensor.
const SAMPLED_ELEMENTS: usize = 1024;

/// A family that does not say what its state depends on depends on all the weights that it opened.
pub fn or_of_files(description: Map, source: &Source) -> Map {
    if description.get("identity").is_some() {
        return description;
    }
    description.with("identity", format!("{:x?}", source.weight_digests()))
}

/// Adds a sample of each tensor among `options` to `digest`.
pub fn with_tensors(queue: &Queue, mut digest: u64, options: &Map) -> Result<u64> {
    for (name, value) in &options.0 {
        match value {
            Value::Map(map) => digest = with_tensors(queue, digest, map)?,
            Value::Tensor(tensor) => {
                let (mut sample, mut hasher) = ((**tensor).clone(), Xxh3::with_seed(digest));
                for axis in 0..sample.rank() {
                    let (side, inner) = (sample.shape()[axis], sample.shape()[axis + 1..].iter().product::<usize>());
                    sample = sample.slice(axis, 0..side.min(SAMPLED_ELEMENTS.div_ceil(inner.max(1))));
                }
                let sample = queue.to_host(&sample)?;
                hasher.update(name.as_bytes());
                hasher.update(sample.reinterpret(rillet_base::Dtype::U8, &[sample.bytes()]).as_slice());
                digest = hasher.digest();
            }
            _ => {}
        }
    }
    Ok(digest)
}

pub fn fingerprint(family: &str, description: &Map, given_tensors: u64) -> String {
    let identity = description.text("identity").unwrap_or_default();
    format!("{:016x}", xxh3_64(format!("{family}\n{identity}\n{given_tensors:x}").as_bytes()))
}
