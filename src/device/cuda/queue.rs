//! A stream, with the state that only its one user touches.

use super::copy::Staging;
use super::gemm::{cublas, cudnn};
use super::kernels::Launch;
use super::{Event, Gpu, Graph, Stream, driver, memory};
use crate::device::memory::Charge;
use crate::device::requests::not_finite;
use crate::device::{PixelFormat, Recipe};
use rillet_abi as abi;
use rillet_base::{Dtype, Kernel, Owner, Result, Tensor, ensure, ffi};
use rillet_kernels::elementwise;
use std::cell::{OnceCell, RefCell};
use std::ffi::CStr;
use std::sync::Arc;

pub struct Queue {
    pub stream: Arc<Stream>,
    pub(super) staging: RefCell<Staging>,
    pub(super) matmuls: RefCell<cublas::PlanCache>,
    pub(super) cudnn: RefCell<Option<cudnn::Handle>>,
    /// A pinned word in which the device puts the number, from 1, of the stage that was not finite.
    raised: Tensor,
    stages: RefCell<Vec<String>>,
    handover: Event,
    /// For uploads that go on beside the stream's work.
    aside: OnceCell<Stream>,
    recording: RefCell<Option<Graph>>,
}

impl Queue {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let queue = Self {
            stream: Arc::new(Stream::new(gpu)?),
            staging: RefCell::default(),
            matmuls: RefCell::default(),
            cudnn: RefCell::default(),
            raised: gpu.pinned(size_of::<u32>())?,
            stages: RefCell::default(),
            handover: Event::new(gpu)?,
            aside: OnceCell::new(),
            recording: RefCell::default(),
        };
        queue.forget_raised();
        Ok(queue)
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.stream.gpu
    }

    pub(in crate::device) fn allocate(&self, charge: Charge) -> Result<(*mut u8, Owner)> {
        memory::allocate(&self.stream, charge)
    }

    pub fn is_recording(&self) -> bool {
        self.recording.borrow().is_some()
    }

    pub fn forbid_recording(&self, doing: &str) -> Result<()> {
        ensure!(!self.is_recording(), InvalidArgument, "a graph cannot hold {doing}");
        Ok(())
    }

    /// Fails while a graph is recorded: a library that takes the stream would run its work now, and not with the graph.
    pub fn decline_recording(&self, library: &str) -> Result<()> {
        ensure!(!self.is_recording(), Unsupported, "a graph cannot hold work with {library}");
        ensure!(!self.gpu().is_dry_run(), Unsupported, "a dry run has no memory for {library} to work on");
        Ok(())
    }

    /// Records what `body` would queue.
    pub fn record(&self, body: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.forbid_recording("another graph")?;
        self.recording.replace(Some(Graph::default()));
        let (outcome, graph) = (rillet_base::catch_panic(body), self.recording.take());
        outcome.and_then(|()| graph.unwrap_or_default().finish())
    }

    /// Makes a library call now, or whenever the graph that is being recorded runs.
    pub fn call(&self, call: impl Fn(&Stream) -> Result<()> + Send + 'static) -> Result<()> {
        match &mut *self.recording.borrow_mut() {
            Some(graph) => graph.add_call(Box::new(call)),
            None if self.gpu().is_dry_run() => {}
            None => call(&self.stream)?,
        }
        Ok(())
    }

    pub fn wait(&self) -> Result<()> {
        self.forbid_recording("a wait")?;
        self.stream.wait()?;
        self.raised()
    }

    pub fn raised(&self) -> Result<()> {
        self.gpu().broken.get().cloned().map_or(Ok(()), Err)?;
        // SAFETY: a pinned word of ours; the device may write it at any time.
        let stage = unsafe { self.raised.data().cast::<u32>().read_volatile() } as usize;
        stage.checked_sub(1).map_or(Ok(()), |index| Err(not_finite(&self.stages.borrow()[index])))
    }

    /// Clears the record of a NaN or an infinity. The stream must be idle.
    pub fn forget_raised(&self) {
        // SAFETY: a pinned word of ours.
        unsafe { self.raised.data().cast::<u32>().write_volatile(0) };
    }

    pub fn follow_caller(&self) -> Result<()> {
        self.handover.record(self.gpu().caller_stream)?;
        self.handover.hold(self.stream.raw)
    }

    /// Puts our later work behind what `other` holds now.
    pub fn follow(&self, other: &Self) -> Result<()> {
        if other.stream.is_idle()? {
            return Ok(());
        }
        self.handover.record(other.stream.raw)?;
        self.handover.hold(self.stream.raw)
    }

    /// Starts a copy after the work so far, which later work does not wait for. Both tensors must outlast the event.
    pub fn upload_aside(&self, pinned: &Tensor, to: &Tensor) -> Result<Event> {
        if self.gpu().is_dry_run() {
            return Event::new(self.gpu());
        }
        let aside = match self.aside.get() {
            Some(aside) => aside,
            None => Stream::new(self.gpu()).map(|made| self.aside.get_or_init(|| made))?,
        };
        let arrived = Event::new(self.gpu())?;
        self.handover.record(self.stream.raw)?;
        self.handover.hold(aside.raw)?;
        assert!(pinned.is_dense() && to.is_dense() && pinned.bytes() == to.bytes());
        // SAFETY: two dense tensors of one size.
        unsafe { driver!(cuMemcpyHtoDAsync_v2(to.data() as u64, pinned.data().cast(), to.bytes(), aside.raw.0)) }?;
        arrived.record(aside.raw).map(|()| arrived)
    }

    pub fn lead_caller(&self) -> Result<()> {
        self.handover.record(self.stream.raw)?;
        self.handover.hold(self.gpu().caller_stream)
    }

    /// # Safety
    /// The arguments are what the kernel takes, and keep it within their memory.
    pub unsafe fn launch(&self, kernel: Kernel) -> Result<()> {
        // SAFETY: the caller's promise.
        kernel.with_abi(|launch| unsafe { self.launch_raw(launch) })
    }

    /// # Safety
    /// As for [`Self::launch`], and the strings are as the header says.
    pub unsafe fn launch_raw(&self, raw: &abi::Launch) -> Result<()> {
        ensure!(!raw.source.is_null() && !raw.entry.is_null(), InvalidArgument, "a launch has no source or entry");
        if raw.grid.contains(&0) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let (source, entry, options) = unsafe {
            let options = if raw.options.is_null() { "" } else { ffi::text(raw.options, "the options")? };
            (CStr::from_ptr(raw.source), CStr::from_ptr(raw.entry), options)
        };
        if let Some(dry_run) = &self.gpu().dry_run {
            return dry_run.launch(source, options);
        }
        let launch = Launch::new(self.gpu().kernels.function(source, entry, options, raw.shared_bytes)?, raw);
        // SAFETY: the caller's promise.
        let launched = unsafe {
            match &mut *self.recording.borrow_mut() {
                Some(graph) => graph.add_kernel(self.gpu(), &launch, raw.starts_early != 0),
                None => launch.start(&self.stream),
            }
        };
        launched.map_err(|error| error.within(format!("kernel {entry:?}")))
    }

    pub fn zero(&self, tensor: &Tensor) -> Result<()> {
        let kernel = elementwise::zero().define("T", Dtype::F32).threads(tensor.bytes().div_ceil(16));
        // SAFETY: a dense device tensor has this many bytes.
        unsafe { self.launch(kernel.arg(tensor).arg(tensor.bytes())) }
    }

    pub fn check_finite(&self, tensor: &Tensor, stage: &str) -> Result<()> {
        let mut stages = self.stages.borrow_mut();
        let index = stages.iter().position(|known| known == stage).unwrap_or_else(|| {
            stages.push(stage.to_owned());
            stages.len() - 1
        });
        let kernel = elementwise::check_finite().define("T", tensor.dtype()).threads(tensor.elements().div_ceil(8));
        // SAFETY: it reads a dense tensor, and writes our word.
        unsafe { self.launch(kernel.arg(tensor).arg(tensor.elements()).arg(&self.raised).arg(index as u32 + 1)) }
    }

    pub fn synthesize(&self, recipe: Recipe, first: usize, out: &Tensor) -> Result<()> {
        let kernel = elementwise::synthesize().define("T", out.dtype()).threads(out.elements());
        let kernel =
            kernel.arg(out).arg(out.elements()).arg(first).arg(recipe.seed).arg(recipe.center).arg(recipe.spread);
        // SAFETY: it writes each element of a dense tensor.
        unsafe { self.launch(kernel) }
    }

    pub fn quantize_rows(&self, from: &Tensor, to: &Tensor, scales: &Tensor) -> Result<()> {
        let [rows, width] = from.dims();
        let kernel = elementwise::quantize_rows().define("T", from.dtype()).threads(32 * rows);
        // SAFETY: two dense matrices of one shape, and a scale for each row.
        unsafe { self.launch(kernel.arg(from).arg(to).arg(scales).arg(rows).arg(width as u32)) }
    }

    pub fn write_pixels(&self, frames: &Tensor, format: PixelFormat, rounding: f32, rows: &Tensor) -> Result<()> {
        let (count, width) = (frames.elements() / 3, frames.shape()[2] as u32);
        let kernel = elementwise::write_pixels().define("T", frames.dtype()).threads(count);
        // SAFETY: `rows` has a row of `width` pixels in this format for each row of the pictures.
        unsafe {
            self.launch(
                kernel
                    .arg(frames)
                    .arg(rows)
                    .arg(count)
                    .arg(width)
                    .arg(rows.strides()[0])
                    .arg(format as u32)
                    .arg(rounding),
            )
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // The pinned blocks go back to the pool next, and queued work may still use them.
        let (_bound, _) = (self.gpu().bind(), self.stream.wait());
        crate::lock(&self.gpu().idle_cudnn).extend(self.cudnn.take());
    }
}
