//! A part of a model that one constructor builds from one checkpoint.

use crate::load::lora::is_same_update;
use crate::{CheckedFile, Checkpoint, DryRun, Footprint, LazyPart, LoadOverrides, Loader, WeightCache};
use rillet_sdk::{Context, Map, Result, bail, ensure};
use std::collections::BTreeSet;
use std::sync::Arc;

type Build<T> = Arc<dyn Fn(&Loader) -> Result<T> + Send + Sync>;

struct Built<T> {
    weights: Arc<T>,
    cache: WeightCache,
    offloads: bool,
}

impl<T> Built<T> {
    fn is_borrowed(&self) -> bool {
        Arc::strong_count(&self.weights) > 1
    }
}

/// How to build a part, and what its dry run found.
struct Recipe<T> {
    checkpoint: Arc<Checkpoint>,
    build: Build<T>,
    /// The tensors that the constructor reads.
    names: BTreeSet<String>,
    /// The tensors that came from the caller, and that the file therefore cannot give again.
    given: BTreeSet<String>,
    footprint: Footprint,
}

impl<T> Recipe<T> {
    fn dry_run(
        context: &Context,
        checkpoint: Arc<Checkpoint>,
        build: Build<T>,
        given: BTreeSet<String>,
    ) -> Result<CheckedFile<Self>> {
        let (DryRun { bytes, layers, names, .. }, path) =
            (checkpoint.dry_run(context, &*build)?, checkpoint.file.path.clone());
        let footprint =
            Footprint { bytes, layer_bytes: layers.iter().sum(), largest_layer: layers.into_iter().max().unwrap_or(0) };
        Ok(CheckedFile { file: Self { checkpoint, build, names, given, footprint }, path, bytes })
    }

    fn build_from_file(&self, context: &Context, offloads: bool) -> Result<Built<T>> {
        let (replacements, stale) = (&Map::new(), &BTreeSet::new());
        self.build(context, LoadOverrides { cache: Default::default(), replacements, stale, offloads })
    }

    fn build(&self, context: &Context, overrides: LoadOverrides) -> Result<Built<T>> {
        let mut loader = self.checkpoint.loader(context);
        loader.overrides = Some(&overrides);
        Ok(Built {
            weights: (self.build)(&loader)?.into(),
            cache: overrides.cache.take(),
            offloads: overrides.offloads,
        })
    }
}

/// A part of a model, such as its transformer or its VAE decoder, which is loaded at first use. Clones share it, and so
/// do derived models that do not change it.
pub struct SharedPart<T>(Arc<LazyPart<Recipe<T>, Built<T>>>);

impl<T> SharedPart<T> {
    /// Checks the part by a dry run of `build`, and reads nothing. An error is kept for whoever needs the part, so that
    /// a model opens without the parts that it lacks.
    pub fn dry_run(
        context: &Context,
        checkpoint: &Result<Arc<Checkpoint>>,
        build: impl Fn(&Loader) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        let checked = checkpoint
            .clone()
            .and_then(|checkpoint| Recipe::dry_run(context, checkpoint, Arc::new(build), BTreeSet::new()));
        Self(Arc::new(LazyPart::new(checked)))
    }

    fn read(&self, context: &Context, offloads: bool) -> Result<Arc<T>> {
        Ok(self.0.weights(context, |recipe| recipe.build_from_file(context, offloads))?.weights.clone())
    }

    /// The weights, which are read if this is their first use.
    pub fn get(&self, context: &Context) -> Result<Arc<T>> {
        self.read(context, false)
    }

    /// As [`Self::get`], where `offloads` says whether to offload the layers. An offloaded part that nothing holds is
    /// loaded whole once `offloads` allows it, so hold the result for as long as a graph or queued work reads it.
    pub fn get_offloading(&self, context: &Context, offloads: impl FnOnce() -> Result<bool>) -> Result<Arc<T>> {
        let is_outdated = |built: &Built<T>| built.offloads && !built.is_borrowed();
        match self.0.loaded().map(|built| (is_outdated(&built), built.weights.clone())) {
            None => self.read(context, offloads()?),
            Some((true, weights)) if matches!(offloads(), Ok(false)) => {
                drop(weights);
                self.0.unload_if(is_outdated);
                self.read(context, false)
            }
            Some((_, weights)) => Ok(weights),
        }
    }

    /// As [`Self::get`], for a part that is used now and then, such as an encoder. With `keep`, the runtime may unload
    /// it when it is short of memory and nothing holds it. Without `keep`, it is read for this use alone.
    pub fn get_if_kept(&self, context: &Context, keep: bool) -> Result<Arc<T>>
    where
        T: Send + Sync + 'static,
    {
        let build = |recipe: &Recipe<T>| recipe.build_from_file(context, false);
        Ok(self.0.reclaimable_weights(context, keep, Built::is_borrowed, build)?.weights.clone())
    }

    /// Whether the part is loaded with its layers offloaded.
    pub fn is_offloaded(&self) -> bool {
        self.0.loaded().is_some_and(|built| built.offloads)
    }

    /// The part's memory, for the planner. Once it is loaded without offload, it has no layers to offload.
    pub fn footprint(&self) -> Footprint {
        let footprint = self.0.file().map(|recipe| recipe.footprint).unwrap_or_default();
        if self.0.loaded().is_some_and(|built| !built.offloads) { Footprint::whole(footprint.bytes) } else { footprint }
    }

    /// The part with the LoRAs of `checkpoint`. Tensors that change are read again and never unmerged, so no rounding
    /// error builds up.
    pub fn derive(&self, context: &Context, checkpoint: &Arc<Checkpoint>) -> Result<Self> {
        self.derive_replacing(context, checkpoint, &Map::new(), || Ok(false))
    }

    /// As [`Self::derive`], with `replacements` for some tensors by name. Those need the part loaded, so `offloads` is
    /// as for [`Self::get_offloading`].
    pub fn derive_replacing(
        &self,
        context: &Context,
        checkpoint: &Arc<Checkpoint>,
        replacements: &Map,
        offloads: impl FnOnce() -> Result<bool>,
    ) -> Result<Self> {
        let Ok(old) = self.0.file() else { return Ok(self.clone()) };
        let is_stale = |name: &String| {
            let (before, after) = (old.checkpoint.lora_updates_of(name), checkpoint.lora_updates_of(name));
            before.len() != after.len() || !before.iter().zip(&after).all(|(a, b)| is_same_update(context, a, b))
        };
        let (replaced, others): (BTreeSet<_>, BTreeSet<_>) =
            old.names.iter().cloned().partition(|name| replacements.get(name).is_some());
        let stale: BTreeSet<_> = others.into_iter().filter(is_stale).collect();
        if replaced.is_empty() && stale.is_empty() {
            return Ok(self.clone());
        }
        if let Some(name) = stale.intersection(&old.given).next() {
            bail!(InvalidArgument, "`{name}` was given as a tensor, so its LoRAs cannot change");
        }
        let part =
            LazyPart::new(Ok(Recipe::dry_run(context, checkpoint.clone(), old.build.clone(), &old.given | &replaced)?));
        // Held, so that the runtime cannot unload it before its tensors are shared.
        let _loaded = (!replaced.is_empty()).then(|| self.get_offloading(context, offloads)).transpose()?;
        if let Some(old) = self.0.loaded() {
            ensure!(
                !old.offloads || replaced.is_empty(),
                Unsupported,
                "tensors cannot be replaced while layers are streamed"
            );
            let overrides =
                LoadOverrides { cache: old.cache.clone().into(), replacements, stale: &stale, offloads: old.offloads };
            part.weights(context, |recipe| recipe.build(context, overrides))?;
        }
        Ok(Self(part.into()))
    }
}

/// A [`SharedPart`] of any type, so that a model can go through all its parts in a loop.
pub trait AnyPart {
    /// The tensors that the part reads.
    fn names(&self) -> Vec<&String>;
    /// Whether the dry run found every tensor.
    fn is_usable(&self) -> bool;
    /// The memory that loading the part would add, or why it is unusable.
    fn unloaded_bytes(&self) -> Result<usize>;
    /// Reads the weights now, unless they are loaded. With `offloads`, the layers are offloaded.
    fn load(&self, context: &Context, offloads: bool) -> Result<()>;
    /// The part's entry in a model's description.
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

    fn load(&self, context: &Context, offloads: bool) -> Result<()> {
        self.read(context, offloads).map(drop)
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
