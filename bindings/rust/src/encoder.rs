//! The encoder, and the frames that it takes.

use crate::library::{Handle, call, create};
use crate::{Error, Model, Options, Result, Sampler};
use rillet_abi as abi;
use serde_json::Value as Json;

pub struct Encoder(pub(crate) Handle);

/// Any number of whole frames on the host, densely packed.
pub struct Pixels<'a> {
    pub bytes: &'a [u8],
    /// An `abi::FORMAT_*` value.
    pub format: u32,
    pub width: usize,
    pub height: usize,
}

impl Pixels<'_> {
    /// The C form, which describes no more than `bytes`.
    pub(crate) fn to_abi(&self) -> Result<abi::Pixels> {
        let pixel_bytes = match self.format {
            abi::FORMAT_RGB8 => 3,
            abi::FORMAT_RGB32F => 12,
            _ => 4,
        };
        let (Self { bytes, width, height, .. }, side) = (self, |side: usize| i32::try_from(side).unwrap_or(i32::MAX));
        let frame_bytes = width.saturating_mul(*height).saturating_mul(pixel_bytes);
        if frame_bytes == 0 || !bytes.len().is_multiple_of(frame_bytes) {
            return Err(Error::invalid(format!("{} bytes are no whole frames of {width}x{height}", bytes.len())));
        }
        Ok(abi::Pixels {
            size: size_of::<abi::Pixels>(),
            format: self.format,
            device: abi::DEVICE_CPU,
            data: bytes.as_ptr().cast(),
            row_pitch: 0,
            width: side(*width),
            height: side(*height),
            count: (bytes.len() / frame_bytes) as i64,
        })
    }
}

impl Model {
    pub fn encoder(&self, options: &Options) -> Result<Encoder> {
        // SAFETY: live handles.
        unsafe { create!(encoder_create(self.0.raw, options.raw()), encoder_release) }.map(Encoder)
    }
}

impl Encoder {
    pub fn push(&mut self, pixels: &Pixels) -> Result<()> {
        // SAFETY: the C form describes the borrowed bytes.
        unsafe { self.push_pixels(pixels.to_abi()?) }
    }

    /// `rillet_encoder_push`, for padded rows or device memory. It sets `size` itself.
    ///
    /// # Safety
    /// `data` is memory as the other fields describe it.
    pub unsafe fn push_pixels(&mut self, pixels: abi::Pixels) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(encoder_push(self.0.raw, &abi::Pixels { size: size_of::<abi::Pixels>(), ..pixels })) }
    }

    pub fn finish(&mut self) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { call!(encoder_finish(self.0.raw)) }
    }

    fn take_on(&mut self, device: i32) -> Result<Option<Options>> {
        // SAFETY: a live handle. Releasing the null that stands for no tensors does nothing.
        let updates = unsafe { create!(encoder_take(self.0.raw, device), options_release) }?;
        Ok((!updates.raw.is_null()).then(|| Options::from(updates)))
    }

    /// The tensors that were made since the last take, on the host.
    pub fn take(&mut self) -> Result<Option<Options>> {
        self.take_on(abi::DEVICE_CPU)
    }

    /// Gives those tensors to a stream without moving them off the device, and tells whether there were any.
    pub fn feed(&mut self, stream: &mut Sampler) -> Result<bool> {
        self.take_on(abi::DEVICE_ANY)?.map_or(Ok(false), |updates| stream.update(&updates).map(|()| true))
    }

    pub fn reset(&mut self) -> Result<()> {
        // SAFETY: a live handle.
        unsafe { call!(encoder_reset(self.0.raw)) }
    }

    pub fn fork(&self) -> Result<Self> {
        // SAFETY: a live handle.
        unsafe { create!(encoder_fork(self.0.raw), encoder_release) }.map(Self)
    }

    pub fn describe(&self) -> Result<Json> {
        // SAFETY: a live handle.
        Options::from(unsafe { create!(encoder_describe(self.0.raw), options_release) }?).json()
    }
}
