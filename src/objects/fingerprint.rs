//! A model's `fingerprint`: a hash of a sample of its weights, which is had at once. Saved state of format 1 has nothing else to
//! tell its model by, so the same model must give the same in every version.

use crate::device::Queue;
use crate::weights::Source;
use rillet_base::{Dtype, Map, Result, Tensor, Value};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// How many elements of a large tensor are hashed.
const SAMPLED_ELEMENTS: usize = 1 << 16;

/// A family that does not say what its state depends on depends on all the weights that it opened.
pub fn or_of_files(description: Map, source: &Source) -> Map {
    if description.get("identity").is_some() {
        return description;
    }
    description.with("identity", format!("{:x?}", source.sampled_digests()))
}

/// Evenly spread along each axis.
fn sample_of(tensor: &Tensor) -> Tensor {
    let mut sample = tensor.clone();
    while sample.elements() > SAMPLED_ELEMENTS {
        let (axis, side) = sample.shape().iter().copied().enumerate().max_by_key(|(_, side)| *side).unwrap_or_default();
        sample = sample.slice(axis, 0..side / 2 * 2).split(axis, 2).at(axis + 1, 0);
    }
    sample
}

/// Adds the options that a model is derived with to `digest`: a sample of each tensor, and with `whole` all the rest.
pub fn with_options(queue: &Queue, digest: u64, value: &Value, whole: bool) -> Result<u64> {
    let add = |digest, bytes: &[u8]| xxh3_64_with_seed(bytes, digest);
    match value {
        Value::Map(map) => map.0.iter().try_fold(digest, |digest, (name, value)| {
            let with_value = with_options(queue, digest, value, whole)?;
            Ok(if with_value == digest { digest } else { add(with_value, name.as_bytes()) })
        }),
        Value::List(items) => items.iter().try_fold(digest, |digest, item| with_options(queue, digest, item, whole)),
        Value::Tensor(tensor) => {
            let sample = queue.to_host(&sample_of(tensor))?;
            Ok(add(digest, sample.reinterpret(Dtype::U8, &[sample.bytes()]).as_slice()))
        }
        Value::Bytes(bytes) if whole => Ok(add(digest, bytes)),
        other if whole => Ok(add(digest, other.to_json().to_string().as_bytes())),
        _ => Ok(digest),
    }
}

pub fn of(family: &str, description: &Map, derivation: u64) -> String {
    let identity = description.text("identity").unwrap_or_default();
    format!("{:016x}", xxh3_64(format!("{family}\n{identity}\n{derivation:x}").as_bytes()))
}
