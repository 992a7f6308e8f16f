//! A model, and the objects that are made from one. Each keeps its parents alive.

use crate::library::{Api, Handle, Raw, api, c_string, call, check, create};
use crate::{Options, Result, Tensor, View};
use rillet_abi as abi;
use serde_json::Value as Json;
use std::ffi::CStr;
use std::sync::Arc;

#[derive(Clone)]
pub struct Model(pub(crate) Arc<Handle>);
pub struct Cache(pub(crate) Handle);
pub struct Sampler(pub(crate) Arc<Handle>);
pub struct Decoder(pub(crate) Arc<Handle>);

/// Cancels a sampler's steps, or a decoder's pushes, from any thread.
pub struct Canceller {
    handle: Arc<Handle>,
    function: fn(&Api) -> unsafe extern "C" fn(Raw),
}

macro_rules! describe {
    ($($object:ty: $function:ident;)*) => {$(
        impl $object {
            pub fn describe(&self) -> Result<Json> {
                // SAFETY: a live handle.
                Options::from(unsafe { create!($function(self.0.raw), options_release) }?).json()
            }
        }
    )*};
}

describe! {
    Model: model_describe;
    Cache: cache_describe;
    Sampler: sampler_describe;
    Decoder: decoder_describe;
}

impl Model {
    pub fn run(&self, task: &str, options: &Options) -> Result<Options> {
        // SAFETY: live handles and a string.
        unsafe { create!(model_run(self.0.raw, c_string(task)?.as_ptr(), options.raw()), options_release) }
            .map(Options::from)
    }

    pub fn derive(&self, options: &Options) -> Result<Self> {
        // SAFETY: live handles.
        unsafe { create!(model_derive(self.0.raw, options.raw()), model_release) }.map(Arc::new).map(Self)
    }

    pub fn sampler(&self, task: &str, options: &Options) -> Result<Sampler> {
        // SAFETY: live handles and a string.
        unsafe { create!(sampler_create(self.0.raw, c_string(task)?.as_ptr(), options.raw()), sampler_release) }
            .map(Arc::new)
            .map(Sampler)
    }

    pub fn decoder(&self, options: &Options) -> Result<Decoder> {
        // SAFETY: live handles.
        unsafe { create!(decoder_create(self.0.raw, options.raw()), decoder_release) }.map(Arc::new).map(Decoder)
    }

    pub fn cache(&self, options: &Options) -> Result<Cache> {
        // SAFETY: live handles.
        unsafe { create!(cache_create(self.0.raw, options.raw()), cache_release) }.map(Cache)
    }
}

impl Cache {
    pub(crate) fn raw(&self) -> Raw {
        self.0.raw
    }

    pub fn append(&mut self, context: &Options) -> Result<()> {
        // SAFETY: live handles.
        unsafe { call!(cache_append(self.0.raw, context.raw())) }
    }

    pub fn truncate(&mut self, length: usize) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { call!(cache_truncate(self.0.raw, length)) }
    }

    /// The options with which [`Model::cache`] makes an equal one.
    pub fn export(&self) -> Result<Options> {
        // SAFETY: a live handle.
        unsafe { create!(cache_export(self.0.raw), options_release) }.map(Options::from)
    }

    pub fn fork(&self) -> Result<Self> {
        // SAFETY: a live handle.
        unsafe { create!(cache_fork(self.0.raw), cache_release) }.map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub ready: Option<&'static str>,
    pub first: usize,
    pub count: usize,
    pub steps_left: usize,
    pub done: bool,
}

impl Step {
    fn blank() -> abi::Step {
        abi::Step { size: size_of::<abi::Step>(), ..Default::default() }
    }

    /// # Safety
    /// The library has filled `raw`, so its name lasts until the process ends.
    unsafe fn from_abi(raw: &abi::Step) -> Self {
        Self {
            // SAFETY: the caller's promise.
            ready: (!raw.ready.is_null()).then(|| unsafe { CStr::from_ptr(raw.ready) }.to_str().unwrap_or_default()),
            first: raw.first as usize,
            count: raw.count as usize,
            steps_left: raw.steps_left as usize,
            done: raw.done != 0,
        }
    }
}

impl Sampler {
    pub fn step(&mut self) -> Result<Step> {
        let mut raw = Step::blank();
        // SAFETY: a live handle and a whole step.
        unsafe { call!(sampler_step(self.0.raw, &mut raw)).map(|()| Step::from_abi(&raw)) }
    }

    /// One step of each, with an outcome for each.
    pub fn step_batch<'a>(samplers: impl IntoIterator<Item = &'a mut Self>) -> Result<Vec<Result<Step>>> {
        let raws: Vec<Raw> = samplers.into_iter().map(|sampler| sampler.0.raw).collect();
        let (mut steps, mut errors) = (vec![Step::blank(); raws.len()], vec![std::ptr::null_mut(); raws.len()]);
        // SAFETY: three arrays of one length; each error is checked once.
        unsafe {
            call!(sampler_step_batch(raws.as_ptr(), raws.len(), steps.as_mut_ptr(), errors.as_mut_ptr()))?;
            Ok(errors
                .into_iter()
                .zip(&steps)
                .map(|(error, step)| check(error).map(|()| Step::from_abi(step)))
                .collect())
        }
    }

    /// Steps until an output is ready.
    pub fn advance(&mut self) -> Result<Step> {
        loop {
            let step = self.step()?;
            if step.ready.is_some() || step.done {
                return Ok(step);
            }
        }
    }

    pub fn update(&mut self, updates: &Options) -> Result<()> {
        // SAFETY: live handles.
        unsafe { call!(sampler_update(self.0.raw, updates.raw())) }
    }

    fn lend(&mut self, name: &str, device: i32) -> Result<View<'_>> {
        let mut raw = abi::Tensor::default();
        // SAFETY: the tensor lasts until the next call that takes `&mut self`.
        unsafe {
            call!(sampler_read(self.0.raw, c_string(name)?.as_ptr(), device, &mut raw))?;
            Ok(View::from_abi(&raw))
        }
    }

    /// An output where it is. One on the device does not wait for its step.
    pub fn view(&mut self, name: &str) -> Result<View<'_>> {
        self.lend(name, abi::DEVICE_ANY)
    }

    pub fn read(&mut self, name: &str) -> Result<Tensor> {
        self.lend(name, abi::DEVICE_CPU)?.to_tensor()
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { call!(sampler_wait(self.0.raw)) }
    }

    pub fn canceller(&self) -> Canceller {
        Canceller { handle: self.0.clone(), function: |api| api.sampler_cancel }
    }

    pub fn reset(&mut self) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { call!(sampler_reset(self.0.raw)) }
    }

    pub fn fork(&self) -> Result<Self> {
        // SAFETY: a live handle.
        unsafe { create!(sampler_fork(self.0.raw), sampler_release) }.map(Arc::new).map(Self)
    }

    pub fn fork_cache(&mut self, name: &str) -> Result<Cache> {
        // SAFETY: a live handle and a string.
        unsafe { create!(sampler_fork_cache(self.0.raw, c_string(name)?.as_ptr()), cache_release) }.map(Cache)
    }
}

impl Canceller {
    pub fn cancel(&self) {
        // SAFETY: a live handle, of the kind that the function takes.
        let _ = api().map(|api| unsafe { (self.function)(api)(self.handle.raw) });
    }
}

/// Densely packed frames on the host.
pub struct Frames<'a> {
    pub bytes: &'a [u8],
    pub width: usize,
    pub height: usize,
    pub first: usize,
    pub count: usize,
}

impl Frames<'_> {
    /// Frames in `FORMAT_RGB32F`, as `[count, 3, height, width]`.
    pub fn planar(&self) -> Tensor {
        let (values, area): (&[f32], _) = (bytemuck::cast_slice(self.bytes), self.height * self.width);
        let planes = values
            .chunks_exact(3 * area)
            .flat_map(|frame| (0..3).flat_map(move |colour| frame.iter().skip(colour).step_by(3)));
        Tensor::floats(&[self.count, 3, self.height, self.width], planes.copied().collect())
    }
}

impl Decoder {
    pub fn fork(&self) -> Result<Self> {
        // SAFETY: a live handle.
        unsafe { create!(decoder_fork(self.0.raw), decoder_release) }.map(Arc::new).map(Self)
    }

    pub fn push(&mut self, latents: &View) -> Result<()> {
        // SAFETY: a live handle and a live tensor.
        latents.with_abi(|raw| unsafe { call!(decoder_push(self.0.raw, raw)) })
    }

    /// How many frames can be taken without waiting.
    pub fn ready(&self) -> Result<usize> {
        let mut ready = 0;
        // SAFETY: a live handle and a place for the count.
        unsafe { call!(decoder_poll(self.0.raw, &mut ready)) }.map(|()| ready as usize)
    }

    /// The frames of the oldest push, in an `abi::FORMAT_*`; none when all have been taken.
    pub fn take(&mut self, format: u32) -> Result<Option<Frames<'_>>> {
        // SAFETY: no buffer is given.
        let frames = unsafe { self.take_frames(abi::Frames { format, ..Default::default() }) }?;
        let [width, height, first, count] =
            [frames.width.into(), frames.height.into(), frames.first, frames.count].map(|number: i64| number as usize);
        // SAFETY: the decoder lends this many bytes until the next take.
        let bytes = || unsafe { std::slice::from_raw_parts(frames.data.cast(), count * height * frames.row_pitch) };
        Ok((count > 0).then(|| Frames { bytes: bytes(), width, height, first, count }))
    }

    /// `rillet_decoder_take`, for a buffer of the caller's or for device memory. It sets `size` itself.
    ///
    /// # Safety
    /// `buffer` is null, or writable memory as the other fields describe it.
    pub unsafe fn take_frames(&mut self, frames: abi::Frames) -> Result<abi::Frames> {
        let mut frames = abi::Frames { size: size_of::<abi::Frames>(), ..frames };
        // SAFETY: the caller's promise.
        unsafe { call!(decoder_take(self.0.raw, &mut frames)) }.map(|()| frames)
    }

    pub fn canceller(&self) -> Canceller {
        Canceller { handle: self.0.clone(), function: |api| api.decoder_cancel }
    }

    pub fn reset(&mut self) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { call!(decoder_reset(self.0.raw)) }
    }
}
