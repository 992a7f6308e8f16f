//! A part of a model that one constructor builds from one checkpoint.

use crate::{Checkpoint, Loader, Part, Shelf, Stock, Survey, Surveyed};
use rillet_sdk::{Context, Map, Result};
use std::collections::BTreeSet;
use std::sync::Arc;

type Build<T> = Arc<dyn Fn(&Loader) -> Result<T> + Send + Sync>;

type Built<T> = (Arc<T>, Shelf);

/// A part's file, its constructor, and the tensors that that reads.
struct Plan<T>(Arc<Checkpoint>, Build<T>, Arc<BTreeSet<String>>);

impl<T> Clone for Plan<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone(), self.2.clone())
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
        let surveyed = checkpoint.clone().and_then(|checkpoint| {
            let (Survey { bytes, names }, path) = (checkpoint.survey(context, &build)?, checkpoint.file.path.clone());
            Ok(Surveyed { file: Plan(checkpoint, Arc::new(build), names.into()), path, bytes })
        });
        Self(Arc::new(Part::new(surveyed)))
    }

    fn build(
        context: &Context,
        Plan(checkpoint, build, _): &Plan<T>,
        shelf: Shelf,
        replacements: &Map,
    ) -> Result<Built<T>> {
        let (stock, mut loader) = (Stock { shelf: shelf.into(), replacements }, checkpoint.loader(context));
        loader.stock = Some(&stock);
        Ok((build(&loader)?.into(), stock.shelf.take()))
    }

    fn loaded(&self, context: &Context) -> Result<Arc<Built<T>>> {
        self.0.weights(context, |plan| Self::build(context, plan, Shelf::default(), &Map::new()))
    }

    pub fn get(&self, context: &Context) -> Result<Arc<T>> {
        Ok(self.loaded(context)?.0.clone())
    }

    pub fn replacing(&self, context: &Context, tensors: &Map) -> Result<Self> {
        if !self.names().iter().any(|name| tensors.get(name).is_some()) {
            return Ok(self.clone());
        }
        Ok(Self(self.0.holding(Self::build(context, self.0.file()?, self.loaded(context)?.1.clone(), tensors)?).into()))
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
        self.0.file().into_iter().flat_map(|plan| plan.2.iter()).collect()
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
