//! What differs between operating systems: signals, pipes and files' owners. `linux.rs` and `windows.rs` have the same items.

#[cfg_attr(not(windows), path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

pub use system::*;
