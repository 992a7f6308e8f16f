//! The layers of a denoising step as one CUDA graph. The pass reads its inputs from fixed buffers, so the graph serves
//! every step until the batch changes.

use super::ForwardBatch;
use rillet_sdk::{Context, Graphs, Result, Tensor};

/// The device buffers and the CUDA graph of the latest batch. It belongs to one sampler, since a graph runs only on the
/// context that recorded it.
#[derive(Default)]
pub struct DenoisingGraph(Option<Buffers>);

struct Buffers {
    /// For each sequence: the generation of its KV store, its stored tokens and its new tokens.
    sequences: Vec<(u64, usize, usize)>,
    slots: Tensor,
    rope: Tensor,
    key_ranges: Option<Tensor>,
    hidden: Tensor,
    graph: Graphs<()>,
}

impl DenoisingGraph {
    /// Gives the hidden states `[tokens, width]`, once `embed` has written them and `layers` has run on them in place.
    /// No scratch memory may be held but the batch's own.
    ///
    /// # Safety
    /// A recorded graph is replayed in place of `layers`. So for batches of the same KV contexts, `layers` must do the same
    /// work, on weights that have not been freed or moved.
    pub unsafe fn run(
        &mut self,
        context: &Context,
        mut batch: ForwardBatch,
        width: usize,
        embed: impl FnOnce(&Tensor) -> Result<()>,
        layers: impl Fn(&Context, &ForwardBatch, &Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        let sequences =
            batch.sequences.iter().map(|(kv, new)| Ok((kv.store.generation(context)?, kv.token_count(), *new)));
        let sequences = sequences.collect::<Result<Vec<_>>>()?;
        let like = |tensor: &Tensor| context.owned(tensor.dtype(), tensor.shape());
        let buffers = match self.0.take().filter(|buffers| buffers.sequences == sequences) {
            Some(buffers) => buffers,
            None => Buffers {
                sequences,
                slots: like(&batch.slots)?,
                rope: like(&batch.rope)?,
                key_ranges: batch.key_ranges.as_ref().map(like).transpose()?,
                hidden: context.owned(context.dtype(), &[batch.token_count(), width])?,
                graph: Graphs::default(),
            },
        };
        let Buffers { slots, rope, key_ranges, hidden, graph, .. } = self.0.insert(buffers);
        let inputs = [&mut batch.slots, &mut batch.rope].into_iter().chain(&mut batch.key_ranges);
        for (input, fixed) in inputs.zip([slots, rope].into_iter().chain(key_ranges)) {
            context.copy(input, fixed)?;
            *input = fixed.clone();
        }
        embed(hidden)?;
        let pass = |context: &Context| layers(context, &batch, hidden);
        // With guidance ranks, the other ranks' branches can change while this rank's stay, and they shape the exchanges.
        if context.layout().replicas.count > 1 {
            pass(context)?;
        } else {
            // SAFETY: the graph is dropped when a KV store's memory or a size changes, the other buffers are this value's own,
            // and the caller keeps the weights in place.
            unsafe { graph.run(context, (), &pass) }?;
        }
        Ok(hidden.clone())
    }

    /// The number of CUDA graphs that are recorded now.
    pub fn graphs_recorded(&self) -> usize {
        self.0.as_ref().map_or(0, |buffers| buffers.graph.recorded())
    }

    /// Frees the buffers after a request's last step, so that its decoder can have their memory.
    pub fn release(&mut self) {
        self.0 = None;
    }
}
