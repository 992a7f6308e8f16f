use super::handle::{self, Decoder, Model, Options};
use super::options::given;
use super::storage;
use crate::ffi::error::{guard, quietly};
use crate::objects::{self, Savable};
use rillet_abi as abi;
use rillet_base::{Tensor, ffi};

/// Makes a decoder at the start of a video. Its options are those of the schema's task `decoder`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_create(
    model: *const Model,
    options: *const Options,
    decoder: *mut *mut Decoder,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(decoder, || objects::Decoder::create(handle::object(model)?, given(options)?)) }
}

/// Decodes the next latents, from the host or from this runtime's device. On CUDA it queues the work and returns. A push
/// that is cancelled or runs out of memory halfway may leave the decoder refusing others until it is reset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_push(decoder: *mut Decoder, latents: *const abi::Tensor) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(decoder)?.push(&Tensor::from_abi(ffi::reference(latents, "the latents")?)?) })
}

/// Gives how many frames can be taken to the host without waiting for the decoder.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_poll(decoder: *mut Decoder, ready: *mut i64) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe {
        ffi::output(ready, "ready")?.write(handle::object(decoder)?.ready()? as i64);
        Ok(())
    })
}

/// Takes frames of the oldest push that has any left. Taking to the host waits for that push alone. Taking to the
/// device does not wait, unless three pushes or more have been waiting at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_take(decoder: *mut Decoder, frames: *mut abi::Frames) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header; `sized` has accepted the struct.
    guard(|| unsafe {
        ffi::write_back(frames, &handle::object(decoder)?.take(ffi::sized(frames, "rillet_frames")?)?);
        Ok(())
    })
}

/// Makes the push in progress, or else the next one, fail with `RILLET_ERROR_CANCELLED`. The frames of earlier pushes
/// can still be taken. A reset withdraws the cancel. Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_cancel(decoder: *const Decoder) {
    // SAFETY: the caller keeps to the header.
    let decoder = || unsafe { handle::object_anywhere(decoder) };
    quietly(|| decoder().map(|decoder| decoder.object.cancel()));
}

/// Drops the waiting frames and starts a new video. It also mends a decoder that has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_reset(decoder: *mut Decoder) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(decoder) }?.reset())
}

/// Makes a decoder at the same point of the video. No frame may be waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_fork(decoder: *mut Decoder, fork: *mut *mut Decoder) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(fork, || handle::object(decoder)?.duplicate()) }
}

/// Writes what the decoder remembers of its video. No frame may be waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_save(decoder: *mut Decoder, storage: *mut abi::Storage) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { storage::save(handle::object(decoder)?, storage) })
}

/// Makes a decoder from one that was saved with this model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_load(
    model: *const Model,
    storage: *const abi::Storage,
    decoder: *mut *mut Decoder,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(decoder, || storage::load(handle::object(model)?, storage)) }
}

/// Gives the same entries as `rillet_sampler_describe`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_describe(
    decoder: *mut Decoder,
    description: *mut *mut Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(description, || Ok(handle::object(decoder)?.object.describe()?.into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_decoder_release(decoder: *mut Decoder) {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::release(decoder) }
}
