//! Recorded work. Graphs are built node by node and never captured from a stream: during a capture, the host program's
//! waits for the whole device fail, and can crash in the driver.

use super::kernels::Launch;
use super::{Gpu, Shared, Stream, driver};
use cudarc::driver::sys;
use rillet_base::Result;
use std::ptr::null_mut;
use std::sync::Arc;

/// A chain with fewer kernels starts sooner launched one by one than as a graph.
const MIN_GRAPH_KERNELS: usize = 4;

/// The edge of a programmatic dependent launch: it is passed once the earlier kernel calls `pdl_launch_dependents`.
const PROGRAMMATIC: sys::CUgraphEdgeData =
    sys::CUgraphEdgeData { from_port: 1, to_port: 0, type_: 1, reserved: [0; 5] };

/// A call into a library such as cuBLASLt. It cannot be a node, so each run of the graph makes the call again.
pub type Call = Box<dyn Fn(&Stream) -> Result<()> + Send>;

enum Step {
    Kernels(Chain),
    Call(Call),
}

#[derive(Default)]
pub struct Graph(Vec<Step>);

impl Graph {
    /// # Safety
    /// As for [`Launch::start`], whenever the graph runs.
    pub(super) unsafe fn add_kernel(&mut self, gpu: &Arc<Gpu>, launch: &Launch, starts_early: bool) -> Result<()> {
        if !matches!(self.0.last(), Some(Step::Kernels(_))) {
            self.0.push(Step::Kernels(Chain::new(gpu)?));
        }
        let Some(Step::Kernels(chain)) = self.0.last_mut() else { unreachable!("just made") };
        let (mut node, before) = (null_mut(), chain.nodes.last().map(|node| node.0));
        let overlapped = before.filter(|_| starts_early && gpu.overlaps_kernels);
        let awaited = if overlapped.is_some() { &[] } else { before.as_slice() };
        // SAFETY: a live graph and its last node. The driver copies the arguments.
        unsafe {
            driver!(cuGraphAddKernelNode_v2(&mut node, chain.graph.0, awaited.as_ptr(), awaited.len(), &launch.0))?;
            if let Some(before) = overlapped {
                driver!(cuGraphAddDependencies_v2(chain.graph.0, &before, &node, &PROGRAMMATIC, 1))?;
            }
        }
        chain.nodes.push(Shared(node));
        Ok(())
    }

    pub(super) fn add_call(&mut self, call: Call) {
        self.0.push(Step::Call(call));
    }

    pub(super) fn finish(mut self) -> Result<Self> {
        for step in &mut self.0 {
            if let Step::Kernels(chain) = step
                && chain.nodes.len() >= MIN_GRAPH_KERNELS
            {
                // SAFETY: a live graph, and a place for the result.
                unsafe { driver!(cuGraphInstantiateWithFlags(&mut chain.executable.0, chain.graph.0, 0)) }?;
            }
        }
        Ok(self)
    }

    pub fn launch(&self, stream: &Stream) -> Result<()> {
        self.0.iter().try_for_each(|step| match step {
            Step::Kernels(chain) => chain.launch(stream),
            Step::Call(call) => call(stream),
        })
    }
}

/// Kernels that follow one another.
struct Chain {
    gpu: Arc<Gpu>,
    graph: Shared<sys::CUgraph>,
    nodes: Vec<Shared<sys::CUgraphNode>>,
    /// Null for a short chain.
    executable: Shared<sys::CUgraphExec>,
}

impl Chain {
    fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let mut graph = null_mut();
        // SAFETY: a place for the graph.
        unsafe { driver!(cuGraphCreate(&mut graph, 0)) }?;
        Ok(Self { gpu: gpu.clone(), graph: Shared(graph), nodes: Vec::new(), executable: Shared(null_mut()) })
    }

    fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the handles are live, each node owns its arguments, and the plugin keeps the memory that they name.
        // Zeros are valid parameters.
        unsafe {
            if !self.executable.0.is_null() {
                return driver!(cuGraphLaunch(self.executable.0, stream.raw.0));
            }
            self.nodes.iter().try_for_each(|node| {
                let mut launch = Launch(std::mem::zeroed());
                driver!(cuGraphKernelNodeGetParams_v2(node.0, &mut launch.0))?;
                launch.start(stream)
            })
        }
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        let _bound = self.gpu.bind();
        // SAFETY: each is destroyed once; the driver lets a launch in flight finish.
        unsafe {
            if !self.executable.0.is_null() {
                sys::cuGraphExecDestroy(self.executable.0);
            }
            sys::cuGraphDestroy(self.graph.0);
        }
    }
}
