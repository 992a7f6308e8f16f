//! The exported C functions: checks and conversion, and no logic. Their doc comments become `rillet.h`.
//!
//! Every function's safety rests on the caller keeping to that header: its pointers are null or as documented there.

mod array;
mod cache;
mod decoder;
mod encoder;
mod handle;
mod model;
mod names;
mod options;
mod player;
mod runtime;
mod sampler;
mod storage;
