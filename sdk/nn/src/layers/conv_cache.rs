//! The past frames that causal convolutions keep between chunks.

use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, Value, ensure};

/// The last frames of input to each causal convolution of a network, which pad the next chunk of a video.
///
/// The convolutions are not named: each chunk must call [`Self::extend`] for them in the same order.
#[derive(Default)]
pub struct ConvCache {
    /// Each frame is `[1, H, W, C]`, or for the scales of quantised pixels, `[1, scales, H · W]`.
    kept: Vec<Vec<Tensor>>,
    next: usize,
    /// Frames that have had their last use, for any layer whose frames have as many bytes.
    spare: Vec<Tensor>,
    compact: bool,
}

impl ConvCache {
    /// Starts the next chunk. With `compact` the cache keeps no spare frames, for the price of a copy: a new frame
    /// takes the place of an old one, which moves to scratch for its last use. Freeing the spares instead would
    /// fragment CUDA's pools.
    pub fn rewind(&mut self, compact: bool) {
        (self.next, self.compact) = (0, compact);
    }

    /// The number of convolutions that have run in this chunk.
    pub(crate) fn position(&self) -> usize {
        self.next
    }

    /// Goes on with the convolution at an earlier [`Self::position`]. Those that are left out keep their frames.
    pub(crate) fn skip_to(&mut self, position: usize) {
        self.next = position;
    }

    /// The cached frames, as a list for saved state.
    pub fn save(&self) -> Value {
        self.kept.iter().map(|frames| Map::new().with("frames", frames.clone())).collect::<Vec<_>>().into()
    }

    /// Reads the list that [`Self::save`] gave.
    pub fn restore(context: &Context, layers: &[Saved]) -> Result<Self> {
        // Activations take this context's type. The scales of quantised frames, which have no axis of channels, stay f32.
        let is_activation = |frame: &Tensor| frame.dtype().is_float() && frame.rank() == 4;
        let keep =
            |frame: &Tensor| context.keep(frame, if is_activation(frame) { context.dtype() } else { frame.dtype() });
        let kept = layers.iter().map(|layer| layer.tensors("frames").map(keep).collect()).collect::<Result<_>>()?;
        Ok(Self { kept, ..Self::default() })
    }

    fn frame(&mut self, context: &Context, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        let shape = [&[1], shape].concat();
        let bytes = Tensor::bytes_for(dtype, &shape)?;
        match self.spare.iter().position(|frame| frame.bytes() == bytes) {
            Some(index) => Ok(self.spare.swap_remove(index).reinterpret(dtype, &shape)),
            None => context.owned(dtype, &shape),
        }
    }

    /// Takes over the spare frames of a cache whose convolutions have run, so that both need only one set.
    pub fn take_spares(&mut self, other: &mut Self) {
        self.spare.append(&mut other.spare);
    }

    /// Returns the next convolution's input: its `past` cached frames, which are zeros at first, and then new frames of
    /// `shape`, which `fill` writes. The input comes as runs of frames. It must only be read, and only before the next
    /// call.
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

/// Pairs each of consecutive runs of frames with the range of frames that it holds.
pub fn with_frames(runs: &[Tensor]) -> impl Iterator<Item = (std::ops::Range<usize>, &Tensor)> {
    runs.iter().scan(0, |end, run| {
        *end += run.shape()[0];
        Some((*end - run.shape()[0]..*end, run))
    })
}
