//! A network's layers. They stay on the device, unless they are offloaded or their weights are sharded over ranks.
//! Then later layers are prefetched or all-gathered while one computes, or are read again from the model's files.

use crate::{Linear, LoadOverrides, Loader};
use rillet_sdk::{Context, Dtype, Gathering, Offloaded, Prefetch, Result, Tensor, runs_of, shares};
use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

const ALIGNMENT: usize = 256;
/// The most layers to prefetch. A prefetched layer cannot give way to other allocations.
const MOST_AHEAD: usize = 3;

/// A layer whose large weights can be offloaded or sharded.
pub trait Matrices: Clone {
    /// Whether the weights may be sharded over ranks. False if a rank runs the layer without the others, and so needs all of
    /// it.
    const SPLITS: bool = true;

    /// The layer's large tensors, which must be dense.
    fn matrices(&mut self) -> Vec<&mut Tensor>;
}

/// A layer's matrices, as one block of bytes that is offloaded or sharded.
struct RemoteLayer {
    home: Home,
    /// Each matrix's type and shape, and its place in the block.
    layout: Vec<(Dtype, Vec<usize>, Range<usize>)>,
}

enum Home {
    /// This rank's shard, and the length of each rank's.
    Sharded(Tensor, Vec<usize>),
    Offloaded(Offloaded),
}

enum LayerPrefetch<'a> {
    Gathering(Gathering<'a>),
    Prefetch(Prefetch),
    /// The layer is only in the model's files.
    InFiles(&'a Offloaded),
}

/// Reads the layer of this index again.
type Reload<T> = Box<dyn Fn(&Context, usize) -> Result<T> + Send + Sync>;

/// The layers of a network, wherever their weights are.
pub struct Layers<T> {
    layers: Vec<(T, Option<RemoteLayer>)>,
    reload: Option<Reload<T>>,
}

/// A large weight outside the layers, such as an embedding. It is offloaded when they are, so it takes no room while nothing
/// reads it.
pub struct Streamable<T>(T, Option<RemoteLayer>);

impl Matrices for Tensor {
    const SPLITS: bool = false;

    fn matrices(&mut self) -> Vec<&mut Tensor> {
        vec![self]
    }
}

impl Matrices for Linear {
    const SPLITS: bool = false;

    fn matrices(&mut self) -> Vec<&mut Tensor> {
        vec![self.matrix()]
    }
}

impl RemoteLayer {
    /// Takes a layer's matrices out of it. With one rank they are offloaded, and with several each rank keeps a shard.
    fn take(context: &Context, layer: &mut impl Matrices, ranks: usize, is_reloadable: bool) -> Result<Self> {
        let (matrices, index) = (layer.matrices(), if ranks > 1 { context.layout().sequence.index } else { 0 });
        let lengths: Vec<_> = matrices.iter().map(|matrix| matrix.bytes().next_multiple_of(ALIGNMENT)).collect();
        let runs: Vec<_> =
            shares(lengths.iter().sum::<usize>() / ALIGNMENT, ranks).iter().map(|units| units * ALIGNMENT).collect();
        let kept = runs_of(&runs).nth(index).expect("a run for each member");
        let (own, mut layout) = (context.zeros(Dtype::U8, &[kept.len()])?, Vec::new());
        for (matrix, Range { start, .. }) in matrices.into_iter().zip(runs_of(&lengths)) {
            let whole = std::mem::replace(matrix, Tensor::host_zeros(Dtype::F32, &[0])?);
            let end = start + whole.bytes();
            let (from, to) = (start.max(kept.start), end.min(kept.end));
            if from < to {
                let bytes = whole.reinterpret(Dtype::U8, &[whole.bytes()]);
                context.copy(
                    &bytes.slice(0, from - start..to - start),
                    &own.slice(0, from - kept.start..to - kept.start),
                )?;
            }
            layout.push((whole.dtype(), whole.shape().to_vec(), start..end));
        }
        Ok(Self {
            home: if ranks > 1 {
                Home::Sharded(own, runs)
            } else {
                Home::Offloaded(Offloaded::new(context, &own, is_reloadable)?)
            },
            layout,
        })
    }

    fn prefetch<'a>(&'a self, context: &'a Context) -> Result<LayerPrefetch<'a>> {
        let (own, runs) = match &self.home {
            Home::Offloaded(offloaded) => {
                return Ok(offloaded
                    .fetch(context)?
                    .map_or(LayerPrefetch::InFiles(offloaded), LayerPrefetch::Prefetch));
            }
            Home::Sharded(own, runs) => (own, runs),
        };
        let (whole, group) = (context.scratch(Dtype::U8, &[runs.iter().sum()])?, context.layout().sequence);
        context.copy(own, &whole.slice(0, runs_of(runs).nth(group.index).expect("a run for each member")))?;
        context.start_gather(group, &whole, runs).map(LayerPrefetch::Gathering)
    }

    /// Lets the device keep the matrices of a layer that was read again.
    fn offer(&self, context: &Context, offloaded: &Offloaded, layer: &mut impl Matrices) -> Result<()> {
        let placed =
            layer.matrices().into_iter().zip(&self.layout).map(|(matrix, (.., place))| (&*matrix, place.start));
        offloaded.offer(context, &placed.collect::<Vec<_>>())
    }

    fn with_weights<T: Matrices>(&self, layer: &T, bytes: &Tensor) -> T {
        let mut layer = layer.clone();
        for (matrix, (dtype, shape, place)) in layer.matrices().into_iter().zip(&self.layout) {
            *matrix = bytes.slice(0, place.clone()).reinterpret(*dtype, shape);
        }
        layer
    }
}

impl LayerPrefetch<'_> {
    fn finish(self, context: &Context) -> Result<Tensor> {
        match self {
            Self::Gathering(gathering) => gathering.finish(),
            Self::Prefetch(prefetch) => prefetch.finish(context),
            Self::InFiles(_) => unreachable!("only a cursor meets reloadable layers, and it reads those itself"),
        }
    }

    fn takes_scratch(&self) -> bool {
        match self {
            Self::Gathering(_) => true,
            Self::Prefetch(prefetch) => prefetch.is_passing,
            Self::InFiles(_) => false,
        }
    }
}

fn load_layer<T: Matrices>(
    loader: &Loader,
    is_reloadable: bool,
    build: impl FnOnce(&Loader) -> Result<T>,
) -> Result<(T, Option<RemoteLayer>)> {
    let (layout, mut loader) = (loader.context.layout(), loader.clone());
    let ranks = if layout.split_weights != 0 && T::SPLITS { layout.sequence.count } else { 1 };
    let is_remote = ranks > 1 || loader.overrides.is_some_and(|LoadOverrides { offloads, .. }| *offloads);
    // The weight cache would keep the whole layer on the device.
    loader.overrides = loader.overrides.filter(|_| !is_remote);
    let mut layer = loader.counted_as_layer(ranks, || build(&loader))?;
    let remote = (is_remote && !loader.is_dry_run())
        .then(|| RemoteLayer::take(loader.context, &mut layer, ranks, is_reloadable))
        .transpose()?;
    Ok((layer, remote))
}

impl<T: Matrices> Streamable<T> {
    /// Loads the weight that `build` reads, and offloads it if the loader offloads layers.
    pub fn load(loader: &Loader, build: impl FnOnce(&Loader) -> Result<T>) -> Result<Self> {
        load_layer(loader, false, build).map(|(weight, remote)| Self(weight, remote))
    }

    /// The weight on the device, for the current call.
    pub fn get(&self, context: &Context) -> Result<Cow<'_, T>> {
        let Self(weight, Some(remote)) = self else { return Ok(Cow::Borrowed(&self.0)) };
        Ok(Cow::Owned(remote.with_weights(weight, &remote.prefetch(context)?.finish(context)?)))
    }
}

impl<T: Matrices> Layers<T> {
    /// Loads `count` layers under `module`, as [`Loader::layers`] does. `build` also takes the layer's index.
    pub fn load(
        loader: &Loader,
        stage: &str,
        module: &str,
        count: usize,
        build: impl Fn(&Loader, usize) -> Result<T>,
    ) -> Result<Self> {
        Self::read(loader, stage, module, count, build, None)
    }

    /// As [`Self::load`]. Offloaded layers that the host has no room for are not spilled to a file: `build` reads them again from
    /// the model's own files, for each pass. That suits a network whose passes are long, and not one that generates text.
    pub fn load_reloadable(
        loader: &Loader,
        stage: &str,
        module: &str,
        count: usize,
        build: impl Fn(&Loader, usize) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (build, checkpoint, name) = (Arc::new(build), loader.checkpoint.clone(), loader.module_name(module));
        let rebuild = build.clone();
        let reload = move |context: &Context, index| rebuild(&checkpoint.loader(context).at(&name).at(index), index);
        Self::read(loader, stage, module, count, &*build, Some(Box::new(reload)))
    }

    fn read(
        loader: &Loader,
        stage: &str,
        module: &str,
        count: usize,
        build: impl Fn(&Loader, usize) -> Result<T>,
        reload: Option<Reload<T>>,
    ) -> Result<Self> {
        let layer = |index: usize| {
            let layer = load_layer(loader, reload.is_some(), |loader| build(&loader.at(module).at(index), index))?;
            loader.progress(stage, index + 1, count).map(|()| layer)
        };
        Ok(Self { layers: (0..count).map(layer).collect::<Result<_>>()?, reload })
    }

    /// If the layers are offloaded, lets other layers take their place on the device, until they are next used.
    pub fn mark_idle(&self, context: &Context) -> Result<()> {
        self.layers.iter().try_for_each(|(_, remote)| match remote {
            Some(RemoteLayer { home: Home::Offloaded(offloaded), .. }) => offloaded.mark_idle(context),
            _ => Ok(()),
        })
    }

    /// Gives these layers in turn, each with its index. If they are sharded, every rank of the sequence group must go through
    /// them.
    pub fn each<'a>(&'a self, context: &'a Context, layers: Range<usize>) -> Cursor<'a, T> {
        Cursor { context, all: self, left: layers, ahead: VecDeque::new() }
    }
}

/// An iterator over layers that prefetches the next ones. It also stops when the call is cancelled.
pub struct Cursor<'a, T> {
    context: &'a Context,
    all: &'a Layers<T>,
    left: Range<usize>,
    /// The prefetches of the next layers.
    ahead: VecDeque<LayerPrefetch<'a>>,
}

impl<'a, T: Matrices> Cursor<'a, T> {
    fn layer(&mut self, index: usize) -> Result<Cow<'a, T>> {
        let (layer, remote) = &self.all.layers[index];
        let Some(remote) = remote else { return Ok(Cow::Borrowed(layer)) };
        let prefetch = self.ahead.pop_front().map_or_else(|| remote.prefetch(self.context), Ok)?;
        let layer = match (prefetch, &self.all.reload) {
            (LayerPrefetch::InFiles(offloaded), Some(reload)) => {
                let mut layer = reload(self.context, index)?;
                remote.offer(self.context, offloaded, &mut layer).map(|()| layer)?
            }
            (prefetch, _) => remote.with_weights(layer, &prefetch.finish(self.context)?),
        };
        for next in self.left.clone().take(MOST_AHEAD).skip(self.ahead.len()) {
            match &self.all.layers[next].1 {
                Some(next) if !self.ahead.iter().any(LayerPrefetch::takes_scratch) => {
                    self.ahead.push_back(next.prefetch(self.context)?)
                }
                _ => break,
            }
        }
        Ok(Cow::Owned(layer))
    }
}

impl<'a, T: Matrices> Iterator for Cursor<'a, T> {
    type Item = Result<(usize, Cow<'a, T>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.left.next().map(|index| Ok((index, self.context.check_cancelled().and_then(|()| self.layer(index))?)))
    }
}
