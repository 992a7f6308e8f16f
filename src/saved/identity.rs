//! A model's identity tells it from every other, wherever its files are and whatever it runs on. Saved state holds it, so the same model
//! must give the same in every version.
//!
//! Weights are hashed when the identity is first asked for, from the files as the family opened them.

use crate::context::Services;
use crate::device::Queue;
use crate::device::cpu::Threads;
use crate::lock;
use crate::transport::World;
use crate::weights::{CHUNK_BYTES, Opened, Reads, Source, add_field};
use rillet_base::{Dtype, Map, Result, Tensor, Value, error};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, Weak};
use xxhash_rust::xxh3::{Xxh3, xxh3_64, xxh3_128};

/// The part that only the state of a decoder or an encoder depends on.
pub const DECODER: &str = "decoder";
/// The part for what a model was derived with, beyond what its family has described.
const DERIVED: &str = "derived";
/// The key by which a map among a description's `contents` stands for tensors.
const WEIGHTS_KEY: &str = "rillet_weights";
/// How much of a tensor is brought to the host at a time.
const SLICE_BYTES: usize = 64 << 20;

/// A hash for each part of a model, such as `network` or `config`.
pub type Hashes = BTreeMap<String, String>;

#[derive(Clone, Default)]
struct Part {
    /// A hash of everything but the weights.
    outline: u128,
    /// Some tensors of a file, or with no names all of them.
    tensors: Vec<(Arc<Opened>, Option<Vec<String>>)>,
    /// Whole files, in no order.
    files: Vec<Arc<Opened>>,
}

#[derive(Default)]
pub struct Identity {
    parts: BTreeMap<String, Part>,
    /// Whether the family has said what the model consists of.
    is_described: bool,
    hashes: Mutex<Hashes>,
}

/// The identities, by the number of their model, which is all that a plugin's context knows of it.
static OF_MODELS: Mutex<BTreeMap<u64, Weak<Identity>>> = Mutex::new(BTreeMap::new());

fn add_tensor(queue: &Queue, hasher: &mut Xxh3, tensor: &Tensor) -> Result<()> {
    add_field(hasher, tensor.dtype().name().as_bytes());
    add_field(hasher, bytemuck::cast_slice(tensor.shape()));
    let tensor = if tensor.rank() == 0 { tensor.reshape(&[1]) } else { tensor.clone() };
    let rows = tensor.shape()[0];
    let step = (SLICE_BYTES / (tensor.bytes() / rows.max(1)).max(1)).max(1);
    for first in (0..rows).step_by(step) {
        let slice = tensor.slice(0, first..rows.min(first + step));
        let dense = if slice.on_host() && slice.is_dense() { slice } else { queue.to_host(&slice)? };
        let bytes = dense.reinterpret(Dtype::U8, &[dense.bytes()]);
        let mut chunks: Vec<_> = bytes.as_slice::<u8>().chunks(CHUNK_BYTES).map(|chunk| (chunk, 0)).collect();
        let Ok(()) = queue.device.threads.try_for_each_chunk(&mut chunks, 4, |_, chunks| {
            chunks.iter_mut().for_each(|(chunk, hash)| *hash = xxh3_128(chunk));
            Ok::<(), Infallible>(())
        });
        chunks.iter().for_each(|(_, hash)| hasher.update(&hash.to_le_bytes()));
    }
    Ok(())
}

/// Adds all of a value, in which a null entry is as good as none. `stands_in` is asked first of every value within it, and says
/// whether it has dealt with that one.
pub fn add_value(
    queue: &Queue,
    hasher: &mut Xxh3,
    value: &Value,
    stands_in: &mut dyn FnMut(&mut Xxh3, &Value) -> Result<bool>,
) -> Result<()> {
    add_field(hasher, value.type_name().as_bytes());
    if stands_in(hasher, value)? {
        return Ok(());
    }
    match value {
        Value::Bool(flag) => hasher.update(&[u8::from(*flag)]),
        Value::Int(number) => hasher.update(&number.to_le_bytes()),
        Value::Float(number) => hasher.update(&number.to_le_bytes()),
        Value::String(text) => add_field(hasher, text.as_bytes()),
        Value::Bytes(bytes) => add_field(hasher, bytes),
        Value::Tensor(tensor) => add_tensor(queue, hasher, tensor)?,
        Value::List(items) => items.iter().try_for_each(|item| add_value(queue, hasher, item, stands_in))?,
        Value::Map(map) => {
            for (name, item) in map.0.iter().filter(|(name, _)| map.get(name).is_some()) {
                add_field(hasher, name.as_bytes());
                add_value(queue, hasher, item, stands_in)?;
            }
        }
        Value::Null | Value::Cache(_) | Value::Kv(_) => {}
    }
    add_field(hasher, &[]);
    Ok(())
}

/// The tensors of a value, where they are in it.
fn only_tensors(value: &Value) -> Value {
    let is_something = |value: &Value| !matches!(value, Value::Null);
    match value {
        Value::Tensor(_) => value.clone(),
        Value::List(items) => Some(items.iter().map(only_tensors).collect::<Vec<_>>())
            .filter(|items| items.iter().any(is_something))
            .into(),
        Value::Map(map) => {
            let kept = Map(map.0.iter().map(|(name, item)| (name.clone(), only_tensors(item))).collect());
            Some(kept).filter(|kept| kept.0.values().any(is_something)).into()
        }
        _ => Value::Null,
    }
}

impl Part {
    /// An entry of a description's `contents`.
    fn described(queue: &Queue, source: &Source, value: &Value) -> Result<Self> {
        let (mut hasher, mut tensors) = (Xxh3::new(), Vec::new());
        add_value(queue, &mut hasher, value, &mut |_, value| {
            let Some((map, number)) = value.as_map().and_then(|map| Some((map, map.int(WEIGHTS_KEY)?))) else {
                return Ok(false);
            };
            let names = map.list("tensors").map(|_| map.texts("tensors").map(str::to_owned).collect());
            tensors.push((source.weights_numbered(number as u64)?, names));
            Ok(true)
        })?;
        Ok(Self { outline: hasher.digest128(), tensors, files: Vec::new() })
    }

    /// All that a call has read, and its options with each file's content in place of its path.
    fn of_call(queue: &Queue, reads: &Reads, options: &Value) -> Result<Self> {
        let (mut hasher, mut tensors) = (Xxh3::new(), Vec::new());
        let small_files: BTreeSet<u128> = reads.small_files.values().map(|bytes| xxh3_128(bytes)).collect();
        small_files.iter().for_each(|hash| hasher.update(&hash.to_le_bytes()));
        add_value(queue, &mut hasher, options, &mut |hasher, value| {
            let Some(path) = value.as_str() else { return Ok(false) };
            let small_file = reads.small_files.get(path).inspect(|bytes| add_field(hasher, bytes));
            let weights = reads.weights.iter().find(|opened| opened.path == path);
            tensors.extend(weights.map(|opened| (opened.clone(), None)));
            let mut paths = reads.small_files.keys().chain(reads.weights.iter().map(|opened| &opened.path));
            let is_folder = paths.any(|file| !path.is_empty() && std::path::Path::new(file).starts_with(path));
            Ok(small_file.is_some() || weights.is_some() || is_folder)
        })?;
        Ok(Self { outline: hasher.digest128(), tensors, files: reads.weights.clone() })
    }

    fn hash(&self, services: &Services) -> Result<u128> {
        let (threads, mut hasher) = (&services.device.threads, Xxh3::new());
        let progress = |done, total| services.reporter.progress("hashing weights", done as u64, total as u64);
        hasher.update(&self.outline.to_le_bytes());
        for (opened, names) in &self.tensors {
            let hash = match names {
                Some(names) => opened.weights.hash(threads, names, &progress),
                None => opened.weights.hash_all(threads, &progress),
            };
            hasher.update(&hash?.to_le_bytes());
        }
        let files = self.files.iter().map(|opened| opened.weights.hash_all(threads, &progress));
        files.collect::<Result<BTreeSet<_>>>()?.iter().for_each(|hash| hasher.update(&hash.to_le_bytes()));
        Ok(hasher.digest128())
    }
}

impl Identity {
    fn registered(model: u64, parts: BTreeMap<String, Part>, is_described: bool) -> Arc<Self> {
        let (identity, mut all) = (Arc::new(Self { parts, is_described, hashes: Mutex::default() }), lock(&OF_MODELS));
        all.retain(|_, other| other.strong_count() > 0);
        all.insert(model, Arc::downgrade(&identity));
        identity
    }

    pub fn of_model(number: u64) -> Result<Arc<Self>> {
        let identity = lock(&OF_MODELS).get(&number).and_then(Weak::upgrade);
        identity.ok_or_else(|| error!(State, "a model has no identity until it is loaded"))
    }

    /// A family that describes no `contents` depends on all that it has read, and on its own `options`.
    pub fn loaded(
        (model, queue): (u64, &Queue),
        (source, reads): (&Source, &Reads),
        description: &Map,
        options: Map,
    ) -> Result<Arc<Self>> {
        let mut parts = BTreeMap::new();
        if let Some(contents) = description.map("contents") {
            set_parts(queue, source, &mut parts, contents)?;
        } else {
            let told = Map::new().with("options", options).with("identity", description.get("identity").cloned());
            parts.insert("files or options".into(), Part::of_call(queue, reads, &told.into())?);
        }
        Ok(Self::registered(model, parts, description.map("contents").is_some()))
    }

    /// The caller's tensors are hashed at once, since they are only lent.
    pub fn derived(
        &self,
        (model, queue): (u64, &Queue),
        (services, source, reads): (&Services, &Source, &Reads),
        changes: &Map,
        options: &Map,
    ) -> Result<Arc<Self>> {
        let (mut parts, options) = (self.parts.clone(), Value::from(options.clone()));
        let added = match changes.map("contents").filter(|_| self.is_described) {
            Some(contents) => {
                set_parts(queue, source, &mut parts, contents)?;
                Some(only_tensors(&options))
                    .filter(|tensors| !matches!(tensors, Value::Null))
                    .map(|tensors| Part::of_call(queue, &Reads::default(), &tensors))
            }
            None => Some(Part::of_call(queue, reads, &options)),
        };
        if let Some(added) = added {
            let (hash, earlier) = (added?.hash(services)?, parts.entry(DERIVED.into()).or_default());
            earlier.outline = xxh3_128([earlier.outline, hash].map(u128::to_le_bytes).as_flattened());
        }
        Ok(Self::registered(model, parts, self.is_described))
    }

    /// Only decoders and encoders depend on the part [`DECODER`].
    pub fn hashes(&self, services: &Services, with_decoder: bool) -> Result<Hashes> {
        let mut known = lock(&self.hashes);
        let wanted = self.parts.iter().filter(|(name, _)| with_decoder || *name != DECODER);
        wanted
            .map(|(name, part)| {
                if !known.contains_key(name) {
                    known.insert(name.clone(), format!("{:032x}", part.hash(services)?));
                }
                Ok((name.clone(), known[name].clone()))
            })
            .collect()
    }

    /// One hash for all that a sampler or a cache depends on.
    pub fn whole(&self, services: &Services) -> Result<u128> {
        let (hashes, mut hasher) = (self.hashes(services, false)?, Xxh3::new());
        hashes.iter().flat_map(<[_; 2]>::from).for_each(|text| add_field(&mut hasher, text.as_bytes()));
        Ok(hasher.digest128())
    }
}

fn set_parts(queue: &Queue, source: &Source, parts: &mut BTreeMap<String, Part>, contents: &Map) -> Result<()> {
    for (name, value) in &contents.0 {
        match value {
            Value::Null => parts.remove(name),
            value => parts.insert(name.clone(), Part::described(queue, source, value)?),
        };
    }
    Ok(())
}

/// Gives every rank the failure of any, and refuses files that the ranks have read by one path with different content. Weights
/// are hashed only where the ranks have not opened the very same file.
pub fn compare_on_ranks<T>(world: &World, threads: &Threads, outcome: Result<(T, Reads)>) -> Result<T> {
    let (made, reads) = world.compare_outcomes(outcome.map(|(made, reads)| {
        let small_files = reads.small_files.iter().map(|(path, bytes)| (path.clone(), xxh3_64(bytes)));
        let samples = reads.weights.iter().map(|opened| (opened.path.clone(), opened.sampled_digest));
        let digests = small_files.chain(samples).collect();
        ((made, reads), digests)
    }))?;
    let files = || reads.weights.iter();
    let stamps: BTreeMap<String, u64> = files().map(|opened| (opened.path.clone(), opened.weights.stamp())).collect();
    let all = world.all_gather_message(stamps.clone())?;
    let copies = files().filter(|opened| all.iter().any(|theirs| theirs.get(&opened.path) != stamps.get(&opened.path)));
    let hashes =
        copies.map(|opened| Ok((opened.path.clone(), opened.weights.hash_all(threads, &|_, _| Ok(()))? as u64)));
    world.compare_outcomes(hashes.collect::<Result<_>>().map(|hashes| (made, hashes)))
}
