//! A part of a model that one constructor builds from one checkpoint.

use crate::{Checkpoint, Loader, Part, Shelf, Stock, Survey, Surveyed};
use rillet_sdk::{Context, Map, Result, bail};
use std::collections::BTreeSet;
use std::sync::Arc;

type Build<T> = Arc<dyn Fn(&Loader) -> Result<T> + Send + Sync>;

type Built<T> = (Arc<T>, Shelf);

struct Plan<T> {
    checkpoint: Arc<Checkpoint>,
    build: Build<T>,
    /// The tensors that it reads.
    names: BTreeSet<String>,
    /// Those that came from the caller, and that the file therefore cannot give again.
    given: BTreeSet<String>,
}

impl<T> Plan<T> {
    fn survey(
        context: &Context,
        checkpoint: Arc<Checkpoint>,
        build: Build<T>,
        given: BTreeSet<String>,
    ) -> Result<Surveyed<Self>> {
        let (Survey { bytes, names }, path) = (checkpoint.survey(context, &*build)?, checkpoint.file.path.clone());
        Ok(Surveyed { file: Self { checkpoint, build, names, given }, path, bytes })
    }

    fn build(&self, context: &Context, stock: Stock) -> Result<Built<T>> {
        let mut loader = self.checkpoint.loader(context);
        loader.stock = Some(&stock);
        Ok(((self.build)(&loader)?.into(), stock.shelf.take()))
    }
}

/// Derived models share the parts that they do not change.
pub struct Shared<T>(Arc<Part<Plan<T>, Built<T>>>);

impl<T> Shared<T> {
    pub fn survey(
        context: &Context,
        checkpoint: &Result<Arc<Checkpoint>>,
        build: impl Fn(&Loader) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        let surveyed = checkpoint
            .clone()
            .and_then(|checkpoint| Plan::survey(context, checkpoint, Arc::new(build), BTreeSet::new()));
        Self(Arc::new(Part::new(surveyed)))
    }

    fn loaded(&self, context: &Context) -> Result<Arc<Built<T>>> {
        let stock = Stock { shelf: Default::default(), replacements: &Map::new(), stale: &BTreeSet::new() };
        self.0.weights(context, |plan| plan.build(context, stock))
    }

    pub fn get(&self, context: &Context) -> Result<Arc<T>> {
        Ok(self.loaded(context)?.0.clone())
    }

    /// The part with the adapters of `checkpoint`, and with `replacements` for some tensors. What changes is read again and
    /// never unmerged, so no rounding is left behind.
    pub fn derive(&self, context: &Context, checkpoint: &Arc<Checkpoint>, replacements: &Map) -> Result<Self> {
        let Ok(old) = self.0.file() else { return Ok(self.clone()) };
        let updates = |checkpoint: &Checkpoint, name: &str| -> Vec<_> {
            checkpoint.adapters_of(name).iter().map(|adapter| (adapter.file.digest, adapter.scale)).collect()
        };
        let (replaced, others): (BTreeSet<_>, BTreeSet<_>) =
            old.names.iter().cloned().partition(|name| replacements.get(name).is_some());
        let stale: BTreeSet<_> =
            others.into_iter().filter(|name| updates(&old.checkpoint, name) != updates(checkpoint, name)).collect();
        if replaced.is_empty() && stale.is_empty() {
            return Ok(self.clone());
        }
        if let Some(name) = stale.intersection(&old.given).next() {
            bail!(InvalidArgument, "`{name}` was given as a tensor, so its adapters cannot change");
        }
        let part = Part::new(Ok(Plan::survey(context, checkpoint.clone(), old.build.clone(), &old.given | &replaced)?));
        if self.0.unloaded_bytes()? == 0 || !replaced.is_empty() {
            let stock = Stock { shelf: self.loaded(context)?.1.clone().into(), replacements, stale: &stale };
            part.weights(context, |plan| plan.build(context, stock))?;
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
    fn load(&self, context: &Context) -> Result<()>;
    fn describe(&self) -> Map;
}

impl<T> AnyPart for Shared<T> {
    fn names(&self) -> Vec<&String> {
        self.0.file().into_iter().flat_map(|plan| &plan.names).collect()
    }

    fn is_usable(&self) -> bool {
        self.0.file().is_ok()
    }

    fn unloaded_bytes(&self) -> Result<usize> {
        self.0.unloaded_bytes()
    }

    fn load(&self, context: &Context) -> Result<()> {
        self.loaded(context).map(drop)
    }

    fn describe(&self) -> Map {
        self.0.describe()
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
