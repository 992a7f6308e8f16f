//! What differs between operating systems.

#[cfg(not(windows))]
pub use linux::*;
#[cfg(windows)]
pub use windows::*;

#[cfg(not(windows))]
mod linux {
    /// The library's file in a build.
    pub const BUILT_LIBRARY: &str = "librillet.so";
    /// The library's file once it is installed.
    pub const INSTALLED_LIBRARY: &str = "librillet.so.1";

    pub fn parent_process() -> Option<u32> {
        Some(std::os::unix::process::parent_id())
    }

    /// Replaces this process, and returns only if that fails.
    pub fn exec(mut command: std::process::Command) -> std::io::Error {
        std::os::unix::process::CommandExt::exec(&mut command)
    }
}

#[cfg(windows)]
mod windows {
    pub const BUILT_LIBRARY: &str = "rillet.dll";
    pub const INSTALLED_LIBRARY: &str = BUILT_LIBRARY;

    pub fn parent_process() -> Option<u32> {
        None
    }

    pub fn exec(_: std::process::Command) -> std::io::Error {
        std::io::ErrorKind::Unsupported.into()
    }
}
