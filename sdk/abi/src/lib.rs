//! The `repr(C)` types of rillet, and nothing else. `rillet.h` is generated from [`public`] and the core's exports;
//! `rillet_plugin.h` from the other modules.
//!
//! A struct that starts with `size` only grows, by fields whose zero value means "as before". A struct without one is
//! frozen.
#![no_std]

pub mod extensions;
mod growth;
pub mod host;
pub mod plugin;
pub mod public;
pub mod ranks;
pub mod requests;

pub use extensions::*;
pub use growth::{Growable, HostExtension};
pub use host::*;
pub use plugin::*;
pub use public::*;
pub use ranks::*;
pub use requests::*;
