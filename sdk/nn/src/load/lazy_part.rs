//! A part of a model: its file is checked when the model opens, and its weights are read when they are first needed.

use rillet_sdk::{Context, Map, Result, lock};
use std::sync::{Arc, Mutex};

#[derive(Clone)]
pub struct CheckedFile<File> {
    pub file: File,
    pub path: String,
    /// What its weights take once loaded.
    pub bytes: usize,
}

pub struct LazyPart<File, Weights> {
    /// A fault here is reported only to those who need the part.
    surveyed: Result<CheckedFile<File>>,
    weights: Mutex<Option<Arc<Weights>>>,
}

impl<File, Weights> LazyPart<File, Weights> {
    pub fn new(surveyed: Result<CheckedFile<File>>) -> Self {
        Self { surveyed, weights: Mutex::default() }
    }

    pub fn file(&self) -> Result<&File> {
        self.surveyed.as_ref().map(|surveyed| &surveyed.file).map_err(Clone::clone)
    }

    pub fn weights(&self, context: &Context, load: impl FnOnce(&File) -> Result<Weights>) -> Result<Arc<Weights>> {
        let mut slot = lock(&self.weights);
        if let Some(weights) = &*slot {
            return Ok(weights.clone());
        }
        let _range = context.trace(c"load");
        let weights = load(self.file()?)?;
        // Other streams will read them.
        context.wait()?;
        Ok(slot.insert(Arc::new(weights)).clone())
    }

    /// As `weights`, but unless `keep`, those that are not loaded yet are read for this use alone.
    pub fn weights_if_kept(
        &self,
        context: &Context,
        keep: bool,
        load: impl FnOnce(&File) -> Result<Weights>,
    ) -> Result<Arc<Weights>> {
        if keep || self.loaded().is_some() { self.weights(context, load) } else { load(self.file()?).map(Arc::new) }
    }

    pub fn loaded(&self) -> Option<Arc<Weights>> {
        lock(&self.weights).clone()
    }

    /// What its weights take; 0 if it is unusable.
    pub fn bytes(&self) -> usize {
        self.surveyed.as_ref().map_or(0, |surveyed| surveyed.bytes)
    }

    /// What loading it would add.
    pub fn unloaded_bytes(&self) -> Result<usize> {
        let bytes = self.surveyed.as_ref().map_err(Clone::clone)?.bytes;
        Ok(if self.loaded().is_some() { 0 } else { bytes })
    }

    pub fn describe(&self) -> Map {
        match &self.surveyed {
            Ok(CheckedFile { path, bytes, .. }) => Map::new().with("file", path.as_str()).with("bytes", *bytes),
            Err(error) => Map::new().with("problem", error.message.as_str()),
        }
    }
}
