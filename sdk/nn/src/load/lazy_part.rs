//! A part of a model: its file is checked when the model opens, and its weights are read when they are first needed.

use crate::{Resident, Unloading};
use rillet_sdk::{Context, Map, Result};
use std::sync::Arc;

/// A part's file after a dry run has found every tensor.
#[derive(Clone)]
pub struct CheckedFile<File> {
    /// Whatever the part needs to read its weights.
    pub file: File,
    /// The path that the model's description shows.
    pub path: String,
    /// The memory that the weights take once loaded.
    pub bytes: usize,
}

/// Weights that are read at first use, and then shared. Most families use [`SharedPart`](crate::SharedPart), which is
/// built on it.
pub struct LazyPart<File, Weights> {
    /// An error here is reported only to requests that need the part.
    checked: Result<CheckedFile<File>>,
    weights: Resident<Weights>,
}

impl<File, Weights> LazyPart<File, Weights> {
    /// A part that is not loaded yet, from the outcome of checking its file.
    pub fn new(checked: Result<CheckedFile<File>>) -> Self {
        Self { checked, weights: Resident::default() }
    }

    /// The checked file, or why the part is unusable.
    pub fn file(&self) -> Result<&File> {
        self.checked.as_ref().map(|checked| &checked.file).map_err(Clone::clone)
    }

    /// The weights, which `load` reads if this is their first use.
    pub fn weights(&self, context: &Context, load: impl FnOnce(&File) -> Result<Weights>) -> Result<Arc<Weights>> {
        self.weights.get_or_load(|| self.read(context, load))
    }

    fn read(&self, context: &Context, load: impl FnOnce(&File) -> Result<Weights>) -> Result<Weights> {
        let _range = context.trace(c"load");
        let weights = load(self.file()?)?;
        // Other streams will read them.
        context.wait().map(|()| weights)
    }

    /// Unloads the weights if nothing holds them and `is_outdated` says so. The next use loads them again.
    pub fn unload_if(&self, is_outdated: impl FnOnce(&Weights) -> bool) {
        self.weights.unload_if(is_outdated);
    }

    /// The weights, if they are loaded.
    pub fn loaded(&self) -> Option<Arc<Weights>> {
        self.weights.get()
    }

    /// The memory that the weights take; 0 if the part is unusable.
    pub fn bytes(&self) -> usize {
        self.checked.as_ref().map_or(0, |checked| checked.bytes)
    }

    /// The memory that loading the part would add, or why it is unusable.
    pub fn unloaded_bytes(&self) -> Result<usize> {
        let bytes = self.checked.as_ref().map_err(Clone::clone)?.bytes;
        Ok(if self.loaded().is_some() { 0 } else { bytes })
    }

    /// The part's entry in a model's description: its `file` and `bytes`, or its `problem`.
    pub fn describe(&self) -> Map {
        match &self.checked {
            Ok(CheckedFile { path, bytes, .. }) => Map::new().with("file", path.as_str()).with("bytes", *bytes),
            Err(error) => Map::new().with("problem", error.message.as_str()),
        }
    }
}

impl<File, Weights: Send + Sync + 'static> LazyPart<File, Weights> {
    /// As [`Self::weights`], for a part that is used now and then, such as an encoder. With `keep`, the runtime may
    /// unload the weights when it is short of memory and nothing holds them. Without it, they are read for this use
    /// alone.
    pub fn weights_if_kept(
        &self,
        context: &Context,
        keep: bool,
        load: impl FnOnce(&File) -> Result<Weights>,
    ) -> Result<Arc<Weights>> {
        self.reclaimable_weights(context, keep, |_| false, load)
    }

    /// `is_borrowed` is as in [`Unloading`].
    pub(crate) fn reclaimable_weights(
        &self,
        context: &Context,
        keep: bool,
        is_borrowed: fn(&Weights) -> bool,
        load: impl FnOnce(&File) -> Result<Weights>,
    ) -> Result<Arc<Weights>> {
        if !keep {
            return self.loaded().map_or_else(|| load(self.file()?).map(Arc::new), Ok);
        }
        let unloading = Unloading { bytes: self.bytes(), is_borrowed };
        self.weights.get_or_load_reclaimable(context, unloading, || self.read(context, load))
    }
}
