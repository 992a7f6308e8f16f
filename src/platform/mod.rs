//! What differs between operating systems: shared libraries, files' modes, a thread's state, and where things are kept.
//! `linux.rs` and `windows.rs` have the same items.

#[cfg(target_arch = "x86_64")]
mod mxcsr;
#[cfg_attr(not(windows), path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

pub use system::*;

use std::env;
use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// A shared library that stays loaded until the process ends.
#[derive(Clone, Copy)]
pub struct SharedLibrary(&'static Library);

impl SharedLibrary {
    /// Opens a path, or a bare name on the loader's path.
    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: running a library's initialisers is what the user asked for by installing or naming it.
        Self::open_with(path, |path| unsafe { load_library(path) })
    }

    /// Finds a library that the process already has.
    pub fn already_loaded(name: &str) -> Option<Self> {
        Self::open_with(Path::new(name), loaded_library).ok()
    }

    fn open_with(path: &Path, load: fn(&Path) -> Result<Library, libloading::Error>) -> Result<Self, String> {
        static OPEN: Mutex<Vec<(PathBuf, SharedLibrary)>> = Mutex::new(Vec::new());
        let mut open = crate::lock(&OPEN);
        if let Some((_, library)) = open.iter().find(|(known, _)| known == path) {
            return Ok(*library);
        }
        let library = load(path)
            .map_err(|error| std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))?;
        let library = Self(Box::leak(Box::new(library)));
        open.push((path.to_owned(), library));
        Ok(library)
    }

    pub fn symbol(&self, name: &str) -> Option<*mut c_void> {
        // SAFETY: only the address is taken.
        unsafe { self.0.get::<*mut c_void>(name) }.ok().map(|symbol| *symbol).filter(|address| !address.is_null())
    }
}

/// The folder of librillet itself, which need not be the program's.
pub fn own_folder() -> Option<PathBuf> {
    Some(file_of(own_folder as *const c_void)?.parent()?.to_owned())
}

/// The folders of a variable such as `PATH`. An empty entry would mean the working directory, and is dropped.
pub fn folders_in(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value).filter(|folder| !folder.as_os_str().is_empty()).collect()
}

/// The entries of a folder, sorted; none if it cannot be read.
pub fn entries_of(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where compiled kernels are kept, unless the caller says otherwise.
pub fn cache_folder() -> Option<PathBuf> {
    variable("RILLET_CACHE_DIR").or_else(|| Some(users_cache_folder()?.join("rillet")))
}
