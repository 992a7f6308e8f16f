//! Tensors as they were loaded, so that a constructor can run again with some replaced and share all the others.

use crate::{GemmInput, Loader};
use rillet_sdk::abi::{self, WeightPart};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, WeightRequest, part_of, part_shape};
use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// A fused SwiGLU weight alternates this many gate rows with this many value rows.
pub const GATED_RUN: usize = abi::SWIGLU_RUN as usize;

/// A loaded part's tensors, by name.
#[derive(Clone, Default)]
pub struct WeightCache(BTreeMap<String, Arc<dyn Any + Send + Sync>>);

/// What a [`Loader`] takes in place of the file's tensors.
pub struct LoadOverrides<'a> {
    /// Tensors that are loaded already. The loader adds those that it reads.
    pub cache: RefCell<WeightCache>,
    /// The caller's tensors, by name.
    pub replacements: &'a Map,
    /// The tensors whose LoRAs have changed since they were cached.
    pub stale: &'a BTreeSet<String>,
    /// Whether layers are offloaded. Offloaded layers are neither cached nor replaced.
    pub offloads: bool,
}

/// Tensors that are loaded as one, joined along their first axis.
pub(crate) struct Stack<'a> {
    /// Each tensor's name, its number of rows, and the shard of it that is read.
    pub parts: Vec<(String, usize, WeightPart)>,
    pub tail: &'a [usize],
    /// FP8 and rotated INT8 give a scale for each row.
    pub dtype: Option<Dtype>,
    /// Whether gates and values take turns, in runs of [`GATED_RUN`]. They are two parts, or one with the values first.
    pub gated: bool,
}

/// Writes the gates, as side 0, or the values.
fn place_runs(context: &Context, half: &Tensor, whole: &Tensor, axis: usize, side: usize) -> Result<()> {
    context.copy(&half.split(axis, GATED_RUN), &whole.split(axis, GATED_RUN).split(axis, 2).at(axis + 1, side))
}

/// Interleaves gates and values, from an axis that has all the values and then all the gates.
pub(crate) fn interleave(context: &Context, stored: &Tensor, whole: &Tensor, axis: usize) -> Result<()> {
    let halves = stored.split(axis, stored.shape()[axis] / 2);
    (0..2).try_for_each(|side| place_runs(context, &halves.at(axis, 1 - side), whole, axis, side))
}

impl LoadOverrides<'_> {
    /// A copy of the replacement for a tensor, if there is one.
    pub(crate) fn replacement(&self, context: &Context, name: &str, request: &WeightRequest) -> Result<Option<Tensor>> {
        let Some(given) = self.replacements.tensor(name) else { return Ok(None) };
        given.check_floats(name, request.shape)?;
        let given = match request.part {
            WeightPart { blocks: 0, .. } => given.clone(),
            part => context.to_host(&part_of(given, part)?, given.dtype())?.reshape(&part_shape(request.shape, part)),
        };
        let given = request.axes.map_or(given.clone(), |axes| given.permute(axes));
        // An upload that also converts would leave its scratch in the arena for the life of the model.
        let dtype = request.dtype.unwrap_or(context.dtype());
        let moved = if given.on_host() && !context.capabilities().host_memory {
            context.to_host(&given, dtype)?
        } else {
            given
        };
        context.keep(&moved, dtype).map(Some)
    }
}

impl Loader<'_> {
    /// The cached value for these tensors, unless one has changed. Else `make` builds it, given any old value.
    pub(crate) fn cached<T: Clone + Send + Sync + 'static>(
        &self,
        names: &[impl AsRef<str>],
        make: impl FnOnce(Option<T>) -> Result<T>,
    ) -> Result<T> {
        let (Some(overrides), key) = (self.overrides, self.full_name(names[0].as_ref())) else { return make(None) };
        let old = overrides.cache.borrow().0.get(&key).and_then(|old| old.downcast_ref::<T>()).cloned();
        let new = match old {
            Some(old) if !names.iter().any(|name| self.changes(name.as_ref())) => old,
            old => make(old)?,
        };
        overrides.cache.borrow_mut().0.insert(key, Arc::new(new.clone()));
        Ok(new)
    }

    pub(crate) fn replaces(&self, name: &str) -> bool {
        self.overrides.is_some_and(|overrides| overrides.replacements.get(&self.full_name(name)).is_some())
    }

    fn changes(&self, name: &str) -> bool {
        self.replaces(name) || self.overrides.is_some_and(|overrides| overrides.stale.contains(&self.full_name(name)))
    }

    pub(crate) fn stack(&self, stack: &Stack) -> Result<GemmInput> {
        let (context, narrow) = (self.context, stack.dtype.is_some_and(Dtype::is_quantized));
        let fetch = |(name, rows, part): &(String, usize, WeightPart)| {
            let request =
                WeightRequest { name, shape: &[&[*rows], stack.tail].concat(), part: *part, ..Default::default() };
            let mut part = match stack.dtype {
                Some(Dtype::Fp8) => self.fp8(request)?,
                Some(Dtype::I8) => self.int8(request)?,
                dtype => (&self.fetch(WeightRequest { dtype, ..request }, None)?).into(),
            };
            part.l2_norms = None;
            Result::Ok(part)
        };
        let names: Vec<&str> = stack.parts.iter().map(|(name, ..)| name.as_str()).collect();
        self.cached(&names, |old: Option<GemmInput>| {
            let wanted = |name: &str| old.is_none() || self.changes(name);
            let parts = stack
                .parts
                .iter()
                .map(|part| wanted(&part.0).then(|| fetch(part)).transpose())
                .collect::<Result<Vec<_>>>()?;
            if let (true, Some(Some(first))) = ((parts.len() == 1 && !stack.gated) || self.is_dry_run(), parts.first())
            {
                return Ok(first.clone());
            }
            let values = stack.join(context, old.as_ref(), &parts, |part| Some(&part.values))?;
            let scales =
                narrow.then(|| stack.join(context, old.as_ref(), &parts, |part| part.scales.as_ref())).transpose()?;
            Ok(GemmInput { values, scales, l2_norms: None, rotated: stack.dtype == Some(Dtype::I8) })
        })
    }
}

impl Stack<'_> {
    /// One field of `old`, with the same field of each of `parts` written over its rows.
    fn join(
        &self,
        context: &Context,
        old: Option<&GemmInput>,
        parts: &[Option<GemmInput>],
        field: fn(&GemmInput) -> Option<&Tensor>,
    ) -> Result<Tensor> {
        let all = || old.into_iter().chain(parts.iter().flatten()).filter_map(field);
        let widest = all().max_by_key(|tensor| tensor.dtype().size()).expect("a stack has parts");
        let dtype = if all().all(|tensor| tensor.dtype() == widest.dtype()) { widest.dtype() } else { Dtype::F32 };
        let lengths: Vec<usize> = self.parts.iter().map(|(_, rows, part)| part_shape(&[*rows], *part)[0]).collect();
        let whole = context.owned(dtype, &[&[lengths.iter().sum()], &widest.shape()[1..]].concat())?;
        old.and_then(field).map_or(Ok(()), |old| context.copy(old, &whole))?;
        let mut first = 0;
        for (index, (part, rows)) in parts.iter().zip(lengths).enumerate() {
            match part.as_ref().and_then(field) {
                Some(part) if self.gated && parts.len() == 1 => interleave(context, part, &whole, 0)?,
                Some(part) if self.gated => place_runs(context, part, &whole, 0, index)?,
                Some(part) => context.copy(part, &whole.slice(0, first..first + rows))?,
                None => {}
            }
            first += rows;
        }
        Ok(whole)
    }
}
