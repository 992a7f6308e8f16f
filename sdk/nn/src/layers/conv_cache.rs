//! The past frames that causal convolutions keep between chunks.

use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, Value, ensure};

/// A pass takes each convolution's frames in the order of the network's layers.
#[derive(Default)]
pub struct ConvCache {
    /// Each frame is `[1, H, W, C]`.
    kept: Vec<Vec<Tensor>>,
    next: usize,
    /// Frames that have had their last use, for any layer of their shape to take.
    spare: Vec<Tensor>,
    compact: bool,
}

impl ConvCache {
    /// Starts the next chunk. With `compact` it needs no spare frames, for the price of a copy: a new frame takes the place
    /// of an old one, which has its last use in scratch. Freeing the spares instead would scatter gaps through CUDA's pools.
    pub fn rewind(&mut self, compact: bool) {
        (self.next, self.compact) = (0, compact);
    }

    pub fn save(&self) -> Value {
        self.kept.iter().map(|frames| Map::new().with("frames", frames.clone())).collect::<Vec<_>>().into()
    }

    pub fn restore(context: &Context, layers: &[Saved]) -> Result<Self> {
        let keep = |frame: &Tensor| {
            context.keep(frame, if frame.dtype().is_float() { context.dtype() } else { frame.dtype() })
        };
        let kept = layers.iter().map(|layer| layer.tensors("frames").map(keep).collect()).collect::<Result<_>>()?;
        Ok(Self { kept, ..Self::default() })
    }

    fn frame(&mut self, context: &Context, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        let found = self.spare.iter().position(|frame| frame.dtype() == dtype && frame.shape()[1..] == *shape);
        found.map_or_else(|| context.owned(dtype, &[&[1], shape].concat()), |index| Ok(self.spare.swap_remove(index)))
    }

    /// Gives the `past` frames before this chunk, zeros at first, followed by those of `shape`, which `fill` writes.
    /// They come as runs of frames, and are only to be read, and only before the next call.
    pub fn extend(
        &mut self,
        context: &Context,
        past: usize,
        dtype: Dtype,
        shape: &[usize],
        fill: impl FnOnce(&[Tensor]) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let (lasting, frame) = (shape[0].min(past), &shape[1..]);
        if self.next == self.kept.len() {
            let zeros = (0..past).map(|_| self.frame(context, dtype, frame)).collect::<Result<Vec<_>>>()?;
            zeros.iter().try_for_each(|frame| context.zero(frame))?;
            self.kept.push(zeros);
        }
        let mut runs = self.kept[self.next].clone();
        let fits = |run: &Tensor| run.dtype() == dtype && run.shape().split_first() == Some((&1, frame));
        ensure!(
            runs.len() == past && runs.iter().all(fits),
            State,
            "the frames that were loaded do not suit this network"
        );
        if shape[0] > lasting {
            runs.push(context.scratch(dtype, &[&[shape[0] - lasting], frame].concat())?);
        }
        for oldest in 0..lasting {
            let place = if self.compact {
                let moved = context.scratch(dtype, runs[oldest].shape())?;
                context.copy(&runs[oldest], &moved)?;
                std::mem::replace(&mut runs[oldest], moved)
            } else {
                self.frame(context, dtype, frame)?
            };
            runs.push(place);
        }
        fill(&runs[past..])?;
        self.spare.extend(self.kept[self.next].drain(..lasting).filter(|_| !self.compact));
        self.kept[self.next].extend_from_slice(&runs[runs.len() - lasting..]);
        self.next += 1;
        Ok(runs)
    }
}

/// Each run, with the frames of the whole that it holds.
pub fn with_frames(runs: &[Tensor]) -> impl Iterator<Item = (std::ops::Range<usize>, &Tensor)> {
    runs.iter().scan(0, |end, run| {
        *end += run.shape()[0];
        Some((*end - run.shape()[0]..*end, run))
    })
}
