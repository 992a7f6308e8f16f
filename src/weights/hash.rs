//! Hashes of tensors, of every byte. Saved state and packed models hold them, so they must never change.
//!
//! A tensor's bytes are hashed in chunks, which an open file remembers. What has been loaded was hashed as it was read, so only
//! the rest is read here.

use super::entry::{Data, Entry, Place};
use super::file::CHUNK_BYTES;
use super::{Weights, packed};
use crate::device::Recipe;
use crate::device::cpu::Threads;
use rillet_base::Result;
use std::collections::HashMap;
use xxhash_rust::xxh3::Xxh3;

/// The chunks that are read between two reports of progress.
const BATCH_CHUNKS: usize = (1 << 30) / CHUNK_BYTES;
/// The chunks that one thread reads into one buffer.
const TASK_CHUNKS: usize = 4;

/// A callback that takes the number of chunks done and their total. Its error cancels the hashing.
pub type Progress<'a> = &'a dyn Fn(usize, usize) -> Result<()>;

/// With its length, so that no two sequences of fields give the same bytes.
pub fn add_field(hasher: &mut Xxh3, bytes: &[u8]) {
    hasher.update(&(bytes.len() as u64).to_le_bytes());
    hasher.update(bytes);
}

impl Entry {
    pub(super) fn places(&self) -> Vec<&Place> {
        match &self.data {
            Data::Dense(place) | Data::Strided(place, _) | Data::Coded(place, _) => vec![place],
            Data::Scaled { values, scales, .. } => [values.places(), scales.places()].concat(),
            Data::Recipe(_) | Data::Replaced => Vec::new(),
        }
    }

    /// All that says what its bytes mean.
    fn add_form(&self, hasher: &mut Xxh3) {
        add_field(hasher, bytemuck::cast_slice(&self.shape));
        add_field(hasher, self.dtype.as_ref().map_or_else(|name| name.as_str(), |dtype| dtype.name()).as_bytes());
        match &self.data {
            Data::Dense(_) | Data::Replaced => add_field(hasher, &[]),
            Data::Strided(_, strides) => add_field(hasher, bytemuck::cast_slice(strides)),
            Data::Coded(_, codec) => add_field(hasher, codec.name.as_bytes()),
            Data::Scaled { values, scales, rotation } => {
                [values, scales].iter().for_each(|entry| entry.add_form(hasher));
                rotation.iter().for_each(|group| add_field(hasher, format!("convrot {group}").as_bytes()));
            }
            Data::Recipe(Recipe { seed, center, spread }) => {
                add_field(hasher, &[&seed.to_le_bytes()[..], &center.to_le_bytes(), &spread.to_le_bytes()].concat())
            }
        }
    }
}

fn hash_unread_chunks(threads: &Threads, places: &[&Place], progress: Progress) -> Result<()> {
    let total = places.iter().flat_map(|place| place.unhashed_chunks()).count();
    let (mut unread, mut done) = (places.iter().flat_map(|place| place.unhashed_chunks()), 0);
    loop {
        let mut batch: Vec<Place> = unread.by_ref().take(BATCH_CHUNKS).collect();
        if total > BATCH_CHUNKS {
            progress(if batch.is_empty() { total } else { done }, total)?;
        }
        if batch.is_empty() {
            return Ok(());
        }
        threads.try_for_each_chunk(&mut batch, TASK_CHUNKS, |_, chunks| {
            let mut buffer = vec![0; chunks.iter().map(|chunk| chunk.bytes.len()).max().unwrap_or(0)];
            chunks.iter().try_for_each(|Place { file, bytes }| file.hash_chunk(bytes.start, &mut buffer[..bytes.len()]))
        })?;
        done += batch.len();
    }
}

impl Weights {
    /// A hash of these tensors in this order, whatever they are called. A packed tensor is all of its forms.
    pub fn hash(&self, threads: &Threads, names: &[impl AsRef<str>], progress: Progress) -> Result<u128> {
        let mut entries = names.iter().map(|name| self.entry(name.as_ref())).collect::<Result<Vec<_>>>()?;
        if entries.iter().any(|entry| matches!(entry.data, Data::Replaced)) {
            let mut forms = HashMap::<_, Vec<_>>::new();
            for (name, entry) in &self.entries {
                forms.entry(packed::original_name(name)).or_default().push(entry);
            }
            entries.extend(names.iter().filter_map(|name| forms.remove(&Some(name.as_ref()))).flatten());
        }
        let (places, mut hasher) = (entries.iter().flat_map(|entry| entry.places()).collect::<Vec<_>>(), Xxh3::new());
        hash_unread_chunks(threads, &places, progress).map_err(|error| error.within(&self.path))?;
        entries.iter().for_each(|entry| entry.add_form(&mut hasher));
        for Place { file, bytes } in places.into_iter().flat_map(Place::chunks) {
            hasher.update(&file.known_hash(&bytes).expect("every chunk has been hashed").to_le_bytes());
        }
        Ok(hasher.digest128())
    }

    /// A hash of every tensor, with its name.
    pub fn hash_all(&self, threads: &Threads, progress: Progress) -> Result<u128> {
        let (names, mut hasher) = (self.entries.keys().collect::<Vec<_>>(), Xxh3::new());
        names.iter().for_each(|name| add_field(&mut hasher, name.as_bytes()));
        hasher.update(&self.hash(threads, &names, progress)?.to_le_bytes());
        Ok(hasher.digest128())
    }

    /// Fails if the file of one of these tensors has been written to since it was opened.
    pub fn check_unchanged(&self, names: &[impl AsRef<str>]) -> Result<()> {
        names.iter().try_for_each(|name| {
            let places = self.entry(name.as_ref())?.places();
            places.iter().try_for_each(|place| place.file.checked(Ok(()))).map_err(|error| error.within(&self.path))
        })
    }

    /// Equal in two processes only if they have opened the very same files.
    pub fn stamp(&self) -> u64 {
        let mut hasher = Xxh3::new();
        for entry in self.entries.values() {
            entry.add_form(&mut hasher);
            entry.places().iter().for_each(|place| hasher.update(bytemuck::cast_slice(&place.file.stamp)));
        }
        hasher.digest()
    }
}
