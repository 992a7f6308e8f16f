//! A part of a model that one constructor builds from one checkpoint.

use crate::load::lora::is_same_update;
use crate::{CheckedFile, Checkpoint, DryRun, Footprint, LazyPart, LoadOverrides, Loader, WeightCache};
use rillet_sdk::{Context, Map, Result, bail, ensure};
use std::collections::BTreeSet;
use std::sync::Arc;

type Build<T> = Arc<dyn Fn(&Loader) -> Result<T> + Send + Sync>;

struct Built<T> {
    weights: Arc<T>,
    shelf: WeightCache,
    streams: bool,
}

struct Recipe<T> {
    checkpoint: Arc<Checkpoint>,
    build: Build<T>,
    /// The tensors that it reads.
    names: BTreeSet<String>,
    /// Those that came from the caller, and that the file therefore cannot give again.
    given: BTreeSet<String>,
    footprint: Footprint,
}

impl<T> Recipe<T> {
    fn survey(
        context: &Context,
        checkpoint: Arc<Checkpoint>,
        build: Build<T>,
        given: BTreeSet<String>,
    ) -> Result<CheckedFile<Self>> {
        let (DryRun { bytes, layers, names }, path) =
            (checkpoint.survey(context, &*build)?, checkpoint.file.path.clone());
        let footprint =
            Footprint { bytes, layer_bytes: layers.iter().sum(), largest_layer: layers.into_iter().max().unwrap_or(0) };
        Ok(CheckedFile { file: Self { checkpoint, build, names, given, footprint }, path, bytes })
    }

    fn build(&self, context: &Context, stock: LoadOverrides) -> Result<Built<T>> {
        let mut loader = self.checkpoint.loader(context);
        loader.stock = Some(&stock);
        Ok(Built { weights: (self.build)(&loader)?.into(), shelf: stock.shelf.take(), streams: stock.streams })
    }
}

/// Derived models share the parts that they do not change.
pub struct SharedPart<T>(Arc<LazyPart<Recipe<T>, Built<T>>>);

impl<T> SharedPart<T> {
    pub fn survey(
        context: &Context,
        checkpoint: &Result<Arc<Checkpoint>>,
        build: impl Fn(&Loader) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        let surveyed = checkpoint
            .clone()
            .and_then(|checkpoint| Recipe::survey(context, checkpoint, Arc::new(build), BTreeSet::new()));
        Self(Arc::new(LazyPart::new(surveyed)))
    }

    fn read(&self, context: &Context, keep: bool, streams: bool) -> Result<Arc<T>> {
        let stock =
            LoadOverrides { shelf: Default::default(), replacements: &Map::new(), stale: &BTreeSet::new(), streams };
        Ok(self.0.weights_if_kept(context, keep, |recipe| recipe.build(context, stock))?.weights.clone())
    }

    pub fn get(&self, context: &Context) -> Result<Arc<T>> {
        self.read(context, true, false)
    }

    /// If it is not loaded yet, `streams` says whether its layers are to be streamed.
    pub fn get_streaming(&self, context: &Context, streams: impl FnOnce() -> Result<bool>) -> Result<Arc<T>> {
        self.0.loaded().map_or_else(|| self.read(context, true, streams()?), |built| Ok(built.weights.clone()))
    }

    /// Unless `keep`, one that is not loaded yet is read for this use alone.
    pub fn get_if_kept(&self, context: &Context, keep: bool) -> Result<Arc<T>> {
        self.read(context, keep, false)
    }

    /// Once it is loaded whole, it has no layers to stream.
    pub fn footprint(&self) -> Footprint {
        let footprint = self.0.file().map(|recipe| recipe.footprint).unwrap_or_default();
        if self.0.loaded().is_some_and(|built| !built.streams) { Footprint::whole(footprint.bytes) } else { footprint }
    }

    /// The part with the adapters of `checkpoint`. What changes is read again and never unmerged, so no rounding is left behind.
    pub fn derive(&self, context: &Context, checkpoint: &Arc<Checkpoint>) -> Result<Self> {
        self.derive_replacing(context, checkpoint, &Map::new(), || Ok(false))
    }

    /// Also with `replacements` for some tensors. Those need the part loaded, so `streams` is as for [`Self::get_streaming`].
    pub fn derive_replacing(
        &self,
        context: &Context,
        checkpoint: &Arc<Checkpoint>,
        replacements: &Map,
        streams: impl FnOnce() -> Result<bool>,
    ) -> Result<Self> {
        let Ok(old) = self.0.file() else { return Ok(self.clone()) };
        let is_stale = |name: &String| {
            let (before, after) = (old.checkpoint.adapters_of(name), checkpoint.adapters_of(name));
            before.len() != after.len() || !before.iter().zip(&after).all(|(a, b)| is_same_update(context, a, b))
        };
        let (replaced, others): (BTreeSet<_>, BTreeSet<_>) =
            old.names.iter().cloned().partition(|name| replacements.get(name).is_some());
        let stale: BTreeSet<_> = others.into_iter().filter(is_stale).collect();
        if replaced.is_empty() && stale.is_empty() {
            return Ok(self.clone());
        }
        if let Some(name) = stale.intersection(&old.given).next() {
            bail!(InvalidArgument, "`{name}` was given as a tensor, so its adapters cannot change");
        }
        let part =
            LazyPart::new(Ok(Recipe::survey(context, checkpoint.clone(), old.build.clone(), &old.given | &replaced)?));
        if !replaced.is_empty() {
            self.get_streaming(context, streams)?;
        }
        if let Some(old) = self.0.loaded() {
            ensure!(
                !old.streams || replaced.is_empty(),
                Unsupported,
                "tensors cannot be replaced while layers are streamed"
            );
            let stock =
                LoadOverrides { shelf: old.shelf.clone().into(), replacements, stale: &stale, streams: old.streams };
            part.weights(context, |recipe| recipe.build(context, stock))?;
        }
        Ok(Self(part.into()))
    }
}

/// What a model does with all its parts alike.
pub trait AnyPart {
    /// The tensors that it reads.
    fn names(&self) -> Vec<&String>;
    fn is_usable(&self) -> bool;
    /// What loading it would add.
    fn unloaded_bytes(&self) -> Result<usize>;
    fn load(&self, context: &Context, streams: bool) -> Result<()>;
    fn describe(&self) -> Map;
}

impl<T> AnyPart for SharedPart<T> {
    fn names(&self) -> Vec<&String> {
        self.0.file().into_iter().flat_map(|recipe| &recipe.names).collect()
    }

    fn is_usable(&self) -> bool {
        self.0.file().is_ok()
    }

    fn unloaded_bytes(&self) -> Result<usize> {
        self.0.unloaded_bytes()
    }

    fn load(&self, context: &Context, streams: bool) -> Result<()> {
        self.read(context, true, streams).map(drop)
    }

    fn describe(&self) -> Map {
        self.0.describe()
    }
}

impl<T> Clone for SharedPart<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
