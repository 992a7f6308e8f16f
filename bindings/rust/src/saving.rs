//! Saving and loading samplers, caches, decoders and encoders.

use crate::library::{c_string, call, create};
use crate::{Cache, Decoder, Encoder, Error, Model, Result, Sampler};
use rillet_abi as abi;
use std::ffi::CString;
use std::path::Path;

fn nowhere() -> abi::Storage {
    abi::Storage { size: size_of::<abi::Storage>(), ..Default::default() }
}

fn c_path(path: &Path) -> Result<CString> {
    c_string(path.to_str().ok_or_else(|| Error::invalid(format!("{} is not UTF-8", path.display())))?)
}

macro_rules! saving {
    ($($object:ident: $save:ident, $load:ident, $release:ident;)*) => {$(
        impl $object {
            pub fn save(&self, path: &Path) -> Result<()> {
                let path = c_path(path)?;
                // SAFETY: a live handle and a string.
                unsafe { call!($save(self.0.raw, &mut abi::Storage { path: path.as_ptr(), ..nowhere() })) }
            }

            pub fn to_bytes(&self) -> Result<Vec<u8>> {
                let mut storage = nowhere();
                // SAFETY: a live handle; then a buffer of the size that goes with it.
                unsafe {
                    call!($save(self.0.raw, &mut storage))?;
                    let mut bytes = rillet_base::try_filled(0, storage.used)?;
                    (storage.buffer, storage.buffer_size) = (bytes.as_mut_ptr().cast(), bytes.len());
                    call!($save(self.0.raw, &mut storage)).map(|()| bytes)
                }
            }

            pub fn load(model: &Model, path: &Path) -> Result<Self> {
                let path = c_path(path)?;
                // SAFETY: a live handle and a string.
                unsafe { create!($load(model.0.raw, &abi::Storage { path: path.as_ptr(), ..nowhere() }), $release) }
                    .map(|handle| Self(handle.into()))
            }

            pub fn from_bytes(model: &Model, bytes: &[u8]) -> Result<Self> {
                let storage = abi::Storage { buffer: bytes.as_ptr().cast_mut().cast(), buffer_size: bytes.len(), ..nowhere() };
                // SAFETY: a live handle, and a buffer that is only read.
                unsafe { create!($load(model.0.raw, &storage), $release) }.map(|handle| Self(handle.into()))
            }
        }
    )*};
}

saving! {
    Sampler: sampler_save, sampler_load, sampler_release;
    Cache: cache_save, cache_load, cache_release;
    Decoder: decoder_save, decoder_load, decoder_release;
    Encoder: encoder_save, encoder_load, encoder_release;
}
