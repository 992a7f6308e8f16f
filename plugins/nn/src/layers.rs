//! A network's layers. With `split_weights` a rank keeps one run of each layer's bytes, and the next layer is gathered while
//! this one computes.

use crate::Loader;
use rillet_sdk::{Context, Dtype, Gathering, Result, Tensor, runs_of, shares};
use std::borrow::Cow;
use std::ops::Range;

const ALIGNMENT: usize = 256;

pub trait Matrices: Clone {
    /// Its large tensors, which are dense.
    fn matrices(&mut self) -> Vec<&mut Tensor>;
}

/// What is kept of a layer's matrices, which are thought of as one run of bytes.
struct Shard {
    own: Tensor,
    /// Each matrix's type and shape, and its place.
    forms: Vec<(Dtype, Vec<usize>, Range<usize>)>,
    runs: Vec<usize>,
}

pub struct Layers<T>(Vec<(T, Option<Shard>)>);

impl Shard {
    fn take(context: &Context, layer: &mut impl Matrices) -> Result<Self> {
        let (matrices, group) = (layer.matrices(), context.layout().sequence);
        let lengths: Vec<_> = matrices.iter().map(|matrix| matrix.bytes().next_multiple_of(ALIGNMENT)).collect();
        let runs: Vec<_> = shares(lengths.iter().sum::<usize>() / ALIGNMENT, group.count)
            .iter()
            .map(|units| units * ALIGNMENT)
            .collect();
        let kept = runs_of(&runs).nth(group.index).expect("a run for each member");
        let (own, mut forms) = (context.owned(Dtype::U8, &[kept.len()])?, Vec::new());
        for (matrix, Range { start, .. }) in matrices.into_iter().zip(runs_of(&lengths)) {
            let (whole, end) = (std::mem::replace(matrix, Tensor::host_zeros(Dtype::F32, &[0])?), |whole: &Tensor| {
                start + whole.bytes()
            });
            let (from, to) = (start.max(kept.start), end(&whole).min(kept.end));
            if from < to {
                let bytes = whole.reinterpret(Dtype::U8, &[whole.bytes()]);
                context.copy(
                    &bytes.slice(0, from - start..to - start),
                    &own.slice(0, from - kept.start..to - kept.start),
                )?;
            }
            forms.push((whole.dtype(), whole.shape().to_vec(), start..end(&whole)));
        }
        Ok(Self { own, forms, runs })
    }

    fn gather<'a>(&self, context: &'a Context) -> Result<Gathering<'a>> {
        let (whole, group) = (context.scratch(Dtype::U8, &[self.runs.iter().sum()])?, context.layout().sequence);
        context
            .copy(&self.own, &whole.slice(0, runs_of(&self.runs).nth(group.index).expect("a run for each member")))?;
        context.start_gather(group, &whole, &self.runs)
    }
}

impl<T: Matrices> Layers<T> {
    /// As [`Loader::layers`]. `build` also takes the layer's number.
    pub fn load(
        loader: &Loader,
        stage: &str,
        module: &str,
        count: usize,
        build: impl Fn(&Loader, usize) -> Result<T>,
    ) -> Result<Self> {
        let (layout, mut loader) = (loader.context.layout(), loader.clone());
        let ranks = if layout.split_weights != 0 { layout.sequence.count } else { 1 };
        // A shelf would keep the whole of each.
        loader.stock = loader.stock.filter(|_| ranks == 1);
        let layer = |index: usize| {
            let mut layer = loader.discounted(ranks, || build(&loader.at(module).at(index), index))?;
            let shard =
                (ranks > 1 && !loader.is_survey()).then(|| Shard::take(loader.context, &mut layer)).transpose()?;
            loader.progress(stage, index + 1, count).map(|()| (layer, shard))
        };
        (0..count).map(layer).collect::<Result<_>>().map(Self)
    }

    /// Without their [`Matrices`], if those are split.
    pub fn as_kept(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(layer, _)| layer)
    }

    /// Gives these layers in turn, each with its number. Every rank of the sequence group must go through them.
    pub fn each<'a>(&'a self, context: &'a Context, layers: Range<usize>) -> Cursor<'a, T> {
        Cursor { context, all: self, left: layers, ahead: None }
    }
}

pub struct Cursor<'a, T> {
    context: &'a Context,
    all: &'a Layers<T>,
    left: Range<usize>,
    ahead: Option<Gathering<'a>>,
}

impl<'a, T: Matrices> Cursor<'a, T> {
    fn layer(&mut self, index: usize) -> Result<Cow<'a, T>> {
        self.context.check_cancelled()?;
        let (layer, shard) = &self.all.0[index];
        let Some(shard) = shard else { return Ok(Cow::Borrowed(layer)) };
        let (bytes, mut layer) =
            (self.ahead.take().map_or_else(|| shard.gather(self.context), Ok)?.finish()?, layer.clone());
        let next = self.left.clone().next().and_then(|next| self.all.0[next].1.as_ref());
        self.ahead = next.map(|shard| shard.gather(self.context)).transpose()?;
        for (matrix, (dtype, shape, place)) in layer.matrices().into_iter().zip(&shard.forms) {
            *matrix = bytes.slice(0, place.clone()).reinterpret(*dtype, shape);
        }
        Ok(Cow::Owned(layer))
    }
}

impl<'a, T: Matrices> Iterator for Cursor<'a, T> {
    type Item = Result<(usize, Cow<'a, T>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.left.next().map(|index| Ok((index, self.layer(index)?)))
    }
}
