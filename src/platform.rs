//! What is specific to Linux: opening shared libraries, forks, and where things are kept.

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

/// A shared library that stays loaded until the process ends.
#[derive(Clone, Copy)]
pub struct SharedLibrary(&'static Library);

impl SharedLibrary {
    /// Opens a path, or a bare name on the loader's path.
    pub fn open(path: &Path) -> Result<Self, String> {
        Self::open_with(path, 0)
    }

    /// Finds a library that the process already has.
    pub fn already_loaded(name: &str) -> Option<Self> {
        Self::open_with(Path::new(name), libc::RTLD_NOLOAD).ok()
    }

    fn open_with(path: &Path, flags: i32) -> Result<Self, String> {
        static OPEN: std::sync::Mutex<Vec<(PathBuf, SharedLibrary)>> = std::sync::Mutex::new(Vec::new());
        let mut open = crate::lock(&OPEN);
        if let Some((_, library)) = open.iter().find(|(known, _)| known == path) {
            return Ok(*library);
        }
        // SAFETY: running a library's initialisers is what the user asked for by installing or naming it.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE | flags) }
            .map_err(|error| std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string))?;
        let library = Self(Box::leak(Box::new(library)));
        open.push((path.to_owned(), library));
        Ok(library)
    }

    pub fn symbol(&self, name: &str) -> Option<*mut c_void> {
        // SAFETY: only the address is taken.
        unsafe { self.0.get::<*mut c_void>(name) }
            .ok()
            .map(|symbol| symbol.into_raw())
            .filter(|address| !address.is_null())
    }
}

/// The file that holds the code at `address`.
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, which `dladdr` fills with a name that lasts as long as the library.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))?
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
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

/// Where compiled kernels are kept, unless the caller says otherwise.
pub fn cache_folder() -> Option<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let users = || Some(set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")))?.join("rillet"));
    set("RILLET_CACHE_DIR").or_else(users)
}

/// The bytes that can be had without swapping; no limit if the system does not say.
pub fn available_memory() -> usize {
    let listing = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kibibytes = |line: &str| line.strip_prefix("MemAvailable:")?.strip_suffix("kB")?.trim().parse::<usize>().ok();
    listing.lines().find_map(kibibytes).map_or(usize::MAX, |count| count << 10)
}

/// How many times `fork` lies between the process that first asked and this one.
pub fn forks() -> u64 {
    static FORKS: AtomicU64 = AtomicU64::new(0);
    static WATCH: Once = Once::new();
    extern "C" fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only changes an atomic, which a child may do.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
    FORKS.load(Ordering::Relaxed)
}
