//! Running the steps of one stream or many, as graphs where that pays.

use crate::network::Network;
use crate::pass::{Shape, StepBatch, StreamStep, stream_state_words, stream_states};
use crate::window::ACTIVE;
use crate::workspace::Workspace;
use rillet_sdk::{Context, Dtype, Graphs, Result, Tensor};
use std::sync::{Arc, OnceLock};

/// With more streams the GPU takes longer than the launches do, so a graph would save nothing.
const MAX_GRAPH_STREAMS: usize = 4;

/// The latents that a step finished, `[streams, pose]`. The first stream to read brings them all to the host.
pub struct FinishedLatents {
    on_device: Tensor,
    on_host: OnceLock<Tensor>,
}

impl FinishedLatents {
    pub fn new(on_device: Tensor) -> Arc<Self> {
        Arc::new(Self { on_device, on_host: OnceLock::new() })
    }

    pub fn place(&self, stream: usize) -> Tensor {
        self.on_device.at(0, stream)
    }

    /// Waits for the step, and gives one stream's latent.
    pub fn read(&self, context: &Context, stream: usize) -> Result<Vec<f32>> {
        let all = match self.on_host.get() {
            Some(all) => all,
            None => context.to_host(&self.on_device, Dtype::F32).map(|all| self.on_host.get_or_init(|| all))?,
        };
        Ok(all.at(0, stream).to_vec())
    }
}

/// Runs a sampler's steps, and those of the batches in which it comes first.
pub struct Runner {
    /// On CUDA: the place from which every graph reads the stream states.
    stream_states: Option<Tensor>,
    /// One set for a lone stream and one for batches, so that batches never evict the graphs that `prepare` recorded.
    graphs: Option<[Graphs<(Shape, Dtype)>; 2]>,
    pub workspace: Workspace,
}

impl Runner {
    pub fn new(context: &Context, network: &Network, use_graph: bool) -> Result<Self> {
        let stream_states = context
            .capabilities()
            .graphs
            .then(|| context.owned(Dtype::I32, &[MAX_GRAPH_STREAMS, stream_state_words(&network.config)]));
        Ok(Self {
            stream_states: stream_states.transpose()?,
            graphs: (use_graph && context.capabilities().graphs).then(Default::default),
            workspace: Workspace::default(),
        })
    }

    pub fn may_record(&self) -> bool {
        self.graphs.is_some()
    }

    pub fn recorded(&self) -> usize {
        self.graphs.iter().flatten().map(Graphs::recorded).sum()
    }

    /// Records a graph for each window length. The stream has no frame yet, so no latent changes.
    pub fn prepare(&mut self, context: &Context, network: &Network, empty: StreamStep) -> Result<()> {
        // The longest goes first, so that the others fit in its scratch.
        for length in (1..=empty.window.size / ACTIVE).rev() {
            let streams = [StreamStep { rows: length * ACTIVE, ..empty.clone() }];
            (0..2).try_for_each(|_| self.run(context, network, &streams).map(drop))?;
        }
        context.wait()
    }

    /// Steps streams that have the same guidance passes, and gives whether a graph ran.
    pub fn run(&mut self, context: &Context, network: &Network, streams: &[StreamStep]) -> Result<bool> {
        let (shape, few) = (Shape::of(streams), streams.len() <= MAX_GRAPH_STREAMS);
        let workspace = (!few).then(|| self.workspace.begin_pass());
        let upload = |all: &Tensor| {
            let stream_states = stream_states(network, streams);
            let place = workspace.map_or_else(
                || Ok(all.slice(0, 0..streams.len())),
                |workspace| workspace.take(context, Dtype::I32, stream_states.shape()),
            )?;
            context.copy(&stream_states, &place).map(|()| place)
        };
        let uploaded = self.stream_states.as_ref().map(upload).transpose()?;
        let pass = StepBatch { shape, streams, stream_states: uploaded.as_ref(), workspace };
        let Some(graphs) = self.graphs.as_mut().filter(|_| few).map(|both| &mut both[usize::from(streams.len() > 1)])
        else {
            return network.step(context, &pass).map(|()| false);
        };
        let key = (shape, network.dtype);
        // SAFETY: a model has one network of each type and never unloads it, and the sampler holds the model. The key
        // gives every size. All else that a step reads is in the runner's own upload, or is named there and held by its
        // stream.
        unsafe { graphs.run(context, key, &|context| network.step(context, &pass)) }.map(|()| graphs.holds(&key))
    }
}
