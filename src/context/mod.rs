//! The context that every call into a plugin receives: a queue, the model's settings, and the runtime's services.

mod history;
mod precision;
mod services;

pub use history::History;
pub use precision::Precision;
pub use services::Services;

use crate::device::{Account, Arena, Queue, cuda};
use crate::ffi::Reporter;
use crate::ffi::error::take_error;
use crate::profile::OpenStage;
use crate::transport::{Exchange, Layout, ParallelConfig, World};
use rillet_abi as abi;
use rillet_base::{Error, Map, Owner, Result, bail, ensure, error};
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Plugins see only the first field.
#[repr(C)]
pub struct Context {
    public: abi::Context,
    pub queue: Queue,
    pub services: Arc<Services>,
    pub reporter: Reporter,
    pub precision: Precision,
    /// The number of the model that it works for.
    pub model: u64,
    /// The user's parallel config, while the model loads and has no layout yet.
    pub parallel_config: Cell<Option<ParallelConfig>>,
    pub layout: Cell<Layout>,
    /// Whether every rank makes its calls.
    pub collective: bool,
    pub cancel: Arc<AtomicBool>,
    shielded: Cell<bool>,
    has_recorded: Cell<bool>,
    stages: RefCell<Vec<OpenStage>>,
    pub result: RefCell<Map>,
    pub history: History,
    /// The attention backends that have run here.
    pub backends: RefCell<BTreeSet<&'static str>>,
    /// The attention plans that the graph being recorded refers to.
    pub recorded: RefCell<Vec<Owner>>,
}

// SAFETY: the one pointer in `public` is the static host table.
unsafe impl Send for Context {}

pub struct Graph {
    graph: cuda::Graph,
    /// The scratch memory whose addresses it holds.
    arena: Arena,
    _refers_to: Vec<Owner>,
}

impl Context {
    /// Boxed, since plugins may keep its address.
    pub fn new(
        services: &Arc<Services>,
        precision: Precision,
        model: u64,
        account: &Arc<Account>,
    ) -> Result<Box<Self>> {
        let queue = Queue::charging(&services.device, account.clone())?;
        let public = abi::Context {
            size: size_of::<abi::Context>(),
            host: services.host,
            device: services.device.id(),
            dtype: precision.dtype.to_abi(),
            fp8_parts: precision.fp8_parts,
            multiprocessors: services.device.gpu.as_ref().map_or(0, |gpu| gpu.multiprocessors as u32),
            compute_capability: services.device.gpu.as_ref().map_or(0, |gpu| gpu.compute_capability),
        };
        let (cancel, shielded, has_recorded, stages, result, backends, recorded) = Default::default();
        Ok(Box::new(Self {
            public,
            queue,
            services: services.clone(),
            reporter: services.reporter.for_object(),
            precision,
            model,
            parallel_config: Cell::default(),
            layout: Cell::new(Layout::ALONE),
            collective: false,
            cancel,
            shielded,
            has_recorded,
            stages,
            result,
            history: History::default(),
            backends,
            recorded,
        }))
    }

    pub fn as_abi(&self) -> *mut abi::Context {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// Calls an entry of a plugin, and gives the result that it set.
    pub fn call(&self, entry: impl FnOnce(*mut abi::Context) -> *mut abi::Error) -> Result<Map> {
        // SAFETY: plugins return null or an error from the host table.
        let outcome = unsafe { take_error(entry(self.as_abi())) };
        let result = self.result.take();
        outcome.map(|()| result).inspect_err(|error| self.note_failure(error))
    }

    pub fn layout(&self) -> Layout {
        self.layout.get()
    }

    pub fn world(&self) -> Result<&World> {
        let world = self.services.world.as_ref().filter(|_| self.collective);
        world.ok_or_else(|| error!(InvalidArgument, "this call is one rank's own, and cannot reach others"))
    }

    /// An empty set of transfers between this rank and others.
    pub fn exchange(&self) -> Result<Exchange<'_>> {
        Ok(Exchange::new(self.world()?, &self.queue))
    }

    /// Tells the other ranks of a failure, since they would wait for this one.
    pub fn note_failure(&self, error: &Error) {
        self.world().iter().for_each(|world| world.note_failure(error));
    }

    /// Chooses the layout of the model that is loading.
    pub fn arrange(&self, model: &abi::Divisible) -> Result<()> {
        let parallel_config = self
            .parallel_config
            .take()
            .ok_or_else(|| error!(State, "the ranks are arranged once, as a model loads"))?;
        let (layout, warning) = Layout::choose(
            self.services.world.as_ref().map_or([0, 1], |world| [world.rank, world.count]),
            parallel_config,
            model,
        )?;
        warning.iter().for_each(|warning| self.reporter.log(abi::LOG_WARNING, warning));
        self.layout.set(layout);
        Ok(())
    }

    /// One request to cancel stops one call.
    pub fn check_cancelled(&self) -> Result<()> {
        ensure!(
            self.shielded.get() || !self.cancel.swap(false, Ordering::Relaxed),
            Cancelled,
            "the call was cancelled"
        );
        Ok(())
    }

    /// Runs work that a cancel is not meant for, and leaves any for the next step.
    pub fn shielded<T>(&self, work: impl FnOnce() -> T) -> T {
        self.shielded.set(true);
        let outcome = work();
        self.shielded.set(false);
        outcome
    }

    pub fn call_shielded(&self, entry: impl FnOnce(*mut abi::Context) -> *mut abi::Error) -> Result<Map> {
        self.shielded(|| self.call(entry))
    }

    /// Gives back the scratch of work that does not repeat, unless a graph refers to it.
    pub fn release_scratch(&self) {
        if !self.has_recorded.get() {
            self.queue.release_scratch();
        }
    }

    /// Offloaded layers show that memory is short, so a finished sampler then leaves its scratch to the decoder.
    pub fn release_scratch_if_short(&self) -> Result<()> {
        if self.has_recorded.get() || self.queue.device.offload.offloaded_bytes() == 0 {
            return Ok(());
        }
        self.queue.release_scratch();
        // Another stream can have the memory only once this one has passed its release.
        self.queue.wait()
    }

    /// Work that is being recorded does not run, so it is not timed.
    pub fn begin_stage(&self, name: String) {
        crate::platform::begin_range(&name);
        if self.services.profile.is_some() && !self.is_recording() {
            self.stages.borrow_mut().push(OpenStage::begin(&self.queue, name));
        }
    }

    pub fn end_stage(&self) {
        if let Some(profile) = self.services.profile.as_ref().filter(|_| !self.is_recording()) {
            self.stages.borrow_mut().pop().into_iter().for_each(|stage| profile.end(&self.queue, stage));
        }
        crate::platform::end_range();
    }

    pub fn cuda(&self, needed_by: &str) -> Result<&cuda::Queue> {
        let missing = || Error::new(rillet_base::ErrorKind::Unsupported, format!("{needed_by} needs a CUDA device"));
        self.queue.cuda.as_ref().ok_or_else(missing)
    }

    pub fn is_recording(&self) -> bool {
        self.queue.cuda.as_ref().is_some_and(cuda::Queue::is_recording)
    }

    pub fn forbid_recording(&self, doing: &str) -> Result<()> {
        self.queue.cuda.as_ref().map_or(Ok(()), |cuda| cuda.forbid_recording(doing))
    }

    fn graph_queue(&self) -> Result<&cuda::Queue> {
        // A graph reuses the places that were free when it was recorded. This comes first, so that the CPU finds the fault too.
        ensure!(!self.queue.holds_scratch(), InvalidArgument, "scratch memory is held across a graph");
        let cuda = self.cuda("a graph")?;
        if !self.services.graphs {
            bail!(Unsupported, "graphs are turned off");
        }
        Ok(cuda)
    }

    pub fn record(&self, body: impl FnOnce() -> Result<()>) -> Result<Graph> {
        ensure!(
            !self.precision.compares_layers(),
            Unsupported,
            "comparing layers reads their outputs, which no graph can"
        );
        let graph = self.graph_queue()?.record(body);
        let refers_to = self.recorded.take();
        self.has_recorded.set(self.has_recorded.get() || graph.is_ok());
        Ok(Graph { graph: graph?, arena: self.queue.arena.clone(), _refers_to: refers_to })
    }

    pub fn launch_graph(&self, graph: &Graph) -> Result<()> {
        ensure!(graph.arena == self.queue.arena, InvalidArgument, "a graph runs only on the context that recorded it");
        graph.graph.launch(&self.graph_queue()?.stream)
    }
}
