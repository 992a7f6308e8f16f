use super::handle::{self, Encoder, Model, Options};
use super::options::given;
use super::storage;
use crate::device::Pixels;
use crate::ffi::error::{guard, quietly};
use crate::objects::{self, Savable};
use rillet_abi as abi;
use rillet_base::ffi;

/// Makes an encoder at the start of a video. Its options are those of the schema's task `encoder`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_create(
    model: *const Model,
    options: *const Options,
    encoder: *mut *mut Encoder,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(encoder, || objects::Encoder::create(handle::object(model)?, given(options)?)) }
}

/// Encodes the next frames. They may have any size: they are scaled to cover the encoder's, and cropped around their centre.
/// On CUDA it queues the work and returns. A push that is cancelled or runs out of memory may have encoded its first frames;
/// the description's `pixel_frames` counts them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_push(encoder: *mut Encoder, pixels: *const abi::Pixels) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe {
        let encoder = handle::object(encoder)?;
        encoder
            .push(&Pixels::from_abi(&ffi::sized(pixels, "rillet_pixels")?, encoder.object.model.runtime.device.id())?)
    })
}

/// Ends the video, so that frames which were waiting for later ones are encoded too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_finish(encoder: *mut Encoder) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(encoder) }?.finish())
}

/// Gives the tensors that were made since the last take, named for `rillet_sampler_update` of a `stream`; or NULL if there are
/// none. With `RILLET_DEVICE_CPU` it waits for them, and they last as long as the options. With `RILLET_DEVICE_ANY` those on a
/// GPU stay there, with no wait, and are lent until the next push, finish, reset or release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_take(
    encoder: *mut Encoder,
    device: i32,
    updates: *mut *mut Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create_optional(updates, || Ok(handle::object(encoder)?.take(device)?.map(Into::into))) }
}

/// Makes the push in progress, or else the next one, fail with `RILLET_ERROR_CANCELLED`. A reset withdraws the cancel.
/// Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_cancel(encoder: *const Encoder) {
    // SAFETY: the caller keeps to the header.
    let encoder = || unsafe { handle::object_anywhere(encoder) };
    quietly(|| encoder().map(|encoder| encoder.object.cancel()));
}

/// Drops the waiting tensors and starts a new video. It also mends an encoder that has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_reset(encoder: *mut Encoder) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(encoder) }?.reset())
}

/// Makes an encoder at the same point of the video. No tensor may be waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_fork(encoder: *mut Encoder, fork: *mut *mut Encoder) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(fork, || handle::object(encoder)?.duplicate()) }
}

/// Writes what the encoder remembers of its video. No tensor may be waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_save(encoder: *mut Encoder, storage: *mut abi::Storage) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { storage::save(handle::object(encoder)?, storage) })
}

/// Makes an encoder from one that was saved with this model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_load(
    model: *const Model,
    storage: *const abi::Storage,
    encoder: *mut *mut Encoder,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(encoder, || storage::load(handle::object(model)?, storage)) }
}

/// Gives the same entries as `rillet_sampler_describe`, with `width`, `height` and `pixel_frames` (those encoded so far).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_describe(
    encoder: *mut Encoder,
    description: *mut *mut Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(description, || Ok(handle::object(encoder)?.describe()?.into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_encoder_release(encoder: *mut Encoder) {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::release(encoder) }
}
