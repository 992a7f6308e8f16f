//! Checks that all ranks make the same call with the same options and files, and that each learns of another's failure.

use super::exchange::Exchange;
use super::{Transport, World};
use rillet_base::{Dtype, Error, Group, Map, Result, Tensor, Value, bail, error, runs_of};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use xxhash_rust::xxh3::Xxh3;

/// Hashes, by the name of an option or a file.
type Digests = BTreeMap<String, u64>;

impl World {
    /// Gives every rank's bytes, of these lengths.
    fn gather_bytes(&self, own: Vec<u8>, lengths: &[usize]) -> Result<Vec<u8>> {
        let queue = self.own_queue();
        let (whole, place) =
            (queue.scratch(Dtype::U8, &[lengths.iter().sum()])?, runs_of(lengths).nth(self.rank).unwrap_or_default());
        queue.copy(&Tensor::from_vec(own, Dtype::U8, &[place.len()]), &whole.slice(0, place))?;
        let mut exchange = Exchange::new(self, &queue);
        exchange.all_gather(Group { index: self.rank, count: self.count, first: 0, stride: 1 }, &whole, lengths);
        exchange.finish()?;
        Ok(queue.to_host(&whole)?.to_vec())
    }

    /// Gives every rank's message. It waits for them.
    pub fn all_gather_message<T: Serialize + DeserializeOwned>(&self, message: T) -> Result<Vec<T>> {
        const LONGEST: usize = 1 << 24;
        if matches!(self.transport, Transport::Alone) {
            return Ok(vec![message]);
        }
        let (own, garbled) =
            (serde_json::to_vec(&message).unwrap_or_default(), || error!(Ranks, "the ranks made different calls"));
        let hear = || {
            let lengths = self.gather_bytes(own.len().to_le_bytes().into(), &vec![size_of::<usize>(); self.count])?;
            let lengths: Vec<usize> = lengths.as_chunks().0.iter().copied().map(usize::from_le_bytes).collect();
            if lengths.iter().any(|length| *length > LONGEST) {
                return Err(garbled());
            }
            let all = self.gather_bytes(own, &lengths)?;
            runs_of(&lengths).map(|run| serde_json::from_slice(&all[run]).map_err(|_| garbled())).collect()
        };
        hear().inspect_err(|error: &Error| self.note_failure(error))
    }

    fn digest(&self, value: &Value, hasher: &mut Xxh3) {
        match value {
            Value::List(items) => items.iter().for_each(|item| self.digest(item, hasher)),
            Value::Map(map) => map.0.values().for_each(|item| self.digest(item, hasher)),
            Value::Bytes(bytes) => hasher.update(bytes),
            // One that cannot be read is refused by the call itself.
            Value::Tensor(tensor) => {
                let queue = self.own_queue();
                if let Ok(dense) = queue.follow_caller().and_then(|()| queue.to_host(tensor)) {
                    hasher.update(dense.reinterpret(Dtype::U8, &[dense.bytes()]).as_slice());
                }
            }
            _ => {}
        }
    }

    /// Refuses, on every rank, a call that they do not all make with the same options.
    pub fn agree(&self, call: &str, options: &Map) -> Result<()> {
        let digest = |(name, value): (&String, &Value)| {
            let mut hasher = Xxh3::new();
            hasher.update(value.to_json().to_string().as_bytes());
            self.digest(value, &mut hasher);
            (name.clone(), hasher.digest())
        };
        let digests: Digests = options.0.iter().filter(|(name, _)| options.get(name).is_some()).map(digest).collect();
        let all = self.all_gather_message((call.to_owned(), digests))?;
        let (first_call, first) = &all[0];
        for (rank, (call, digests)) in all.iter().enumerate() {
            if call != first_call {
                bail!(InvalidArgument, "rank {rank} is {call} while rank 0 is {first_call}");
            }
            if let Some(name) = first.keys().chain(digests.keys()).find(|name| first.get(*name) != digests.get(*name)) {
                bail!(InvalidArgument, "in {call}, ranks 0 and {rank} differ in `{name}`");
            }
        }
        Ok(())
    }

    /// Gives every rank the failure of any in work that had no exchange, and compares the files that two have both read.
    pub fn compare_outcomes<T>(&self, outcome: Result<(T, Digests)>) -> Result<T> {
        let own = outcome
            .as_ref()
            .map(|(_, files)| files.clone())
            .map_err(|error| (error.kind as i32, error.message.clone()));
        let (all, (made, _)) = (self.all_gather_message(own)?, outcome?);
        for (rank, theirs) in all.iter().enumerate() {
            let failed = |(code, message): (i32, String)| {
                Error::new(rillet_base::ErrorKind::from_code(code), format!("rank {rank}: {message}"))
            };
            let (files, first) = (theirs.clone().map_err(failed)?, all[0].clone().unwrap_or_default());
            if let Some((file, _)) =
                files.iter().find(|(file, digest)| first.get(*file).is_some_and(|other| other != *digest))
            {
                bail!(BadFile, "ranks 0 and {rank} have different models: `{file}` is not the same");
            }
        }
        Ok(made)
    }
}
