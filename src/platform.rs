//! The code that is specific to Linux: opening shared libraries, forks, a thread's state, and where things are kept.

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use std::env;
use std::ffi::{CStr, OsStr, c_int, c_void};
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

/// A thread's floating-point environment: its traps, its rounding and its flags. It has room for any `fenv_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FloatEnvironment([u64; 8]);

/// Room for the C library's `struct _pthread_cleanup_buffer`.
#[repr(C)]
struct CleanupBuffer([usize; 8]);

unsafe extern "C" {
    fn fegetenv(environment: *mut FloatEnvironment) -> c_int;
    fn fesetenv(environment: *const FloatEnvironment) -> c_int;
    fn _pthread_cleanup_push(buffer: *mut CleanupBuffer, handler: extern "C" fn(*mut c_void), argument: *mut c_void);
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

impl FloatEnvironment {
    /// Gives this thread the default environment, which Rust assumes, and returns the one that it had.
    pub fn reset() -> Self {
        const FE_DFL_ENV: *const FloatEnvironment = usize::MAX as _;
        let mut former = Self([0; 8]);
        // SAFETY: room for an environment, and the C library's name for the default one.
        unsafe {
            fegetenv(&mut former);
            fesetenv(FE_DFL_ENV);
        }
        former
    }

    /// Call this just before control goes back to the code that the environment came from.
    pub fn restore(&self) {
        // SAFETY: `fegetenv` filled it.
        unsafe { fesetenv(self) };
    }
}

/// Runs the host's code. If that ends the thread, the thread sleeps for ever instead, since unwinding through our frames
/// would abort the process. Python before 3.14 ends a daemon thread so, when the interpreter exits under it.
///
/// The handler runs only once the unwinding has left this frame, so neither it nor `body` may own anything that needs dropping.
#[inline(never)]
pub fn sleep_if_thread_ends(body: &mut dyn FnMut()) {
    extern "C" fn sleep(_: *mut c_void) {
        loop {
            std::thread::sleep(std::time::Duration::MAX);
        }
    }
    let mut buffer = CleanupBuffer([0; 8]);
    // SAFETY: the buffer stays in place until it is popped; `body` only calls a C function, so no panic can skip that.
    unsafe {
        _pthread_cleanup_push(&mut buffer, sleep, std::ptr::null_mut());
        body();
        _pthread_cleanup_pop(&mut buffer, 0);
    }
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
