//! Linux's shared libraries, file modes, floating-point environment, threads and forks.

use super::{entries_of, folders_in, variable};
use libloading::os::unix::{RTLD_LOCAL, RTLD_NOW};
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::{DirBuilder, File, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

pub use libloading::os::unix::Library;
pub use std::os::unix::fs::FileExt;

const KEPT_LOADED: c_int = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;

/// # Safety
/// The library's initialisers run.
pub(super) unsafe fn load_library(path: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: the caller's promise.
    unsafe { Library::open(Some(path), KEPT_LOADED) }
}

pub(super) fn loaded_library(name: &Path) -> Result<Library, libloading::Error> {
    // SAFETY: nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), KEPT_LOADED | libc::RTLD_NOLOAD) }
}

/// The linker's `nodelete` flag has done it.
pub fn keep_self_loaded() {}

/// The file that holds the code at `address`.
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, which `dladdr` fills with a name that lasts as long as the library.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))?
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
}

pub(super) fn users_cache_folder() -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))
}

/// The library folders of CUDA toolkits and of Python environments.
pub fn cuda_folders() -> Vec<PathBuf> {
    let toolkits =
        [folders_in("CUDA_HOME"), folders_in("CUDA_PATH"), vec!["/usr/local/cuda".into(), "/opt/cuda".into()]];
    let pythons = folders_in("PATH").into_iter().filter(|bin| bin.is_absolute() && bin.join("python3").exists());
    let environments = [
        folders_in("VIRTUAL_ENV"),
        folders_in("CONDA_PREFIX"),
        pythons.filter_map(|bin| bin.parent().map(Path::to_owned)).collect(),
        folders_in("HOME").iter().map(|home| home.join(".local")).collect(),
    ]
    .concat();
    // On Arm, NVIDIA's builds for servers are `sbsa`, and those for Jetson are `aarch64`.
    let own_target = format!("targets/{}-linux/lib", std::env::consts::ARCH);
    let libraries = |root: &PathBuf| ["lib64", "lib", &own_target, "targets/sbsa-linux/lib"].map(|lib| root.join(lib));
    let versions = environments.iter().flat_map(|root| entries_of(&root.join("lib")));
    let sites = versions
        .filter(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python3")))
        .flat_map(|version| [version.join("site-packages"), version.join("dist-packages")]);
    let wheels = sites.flat_map(|site| entries_of(&site.join("nvidia"))).map(|package| package.join("lib"));
    let conda = folders_in("CONDA_PREFIX");
    toolkits.iter().flatten().chain(&conda).flat_map(libraries).chain(wheels).collect()
}

/// Begins an NVTX range, which NVIDIA's profilers show.
pub fn begin_range(name: &str) {
    nvtx::range_push!("{name}");
}

pub fn end_range() {
    nvtx::range_pop!();
}

pub fn mode_of(metadata: &Metadata) -> u32 {
    metadata.mode()
}

pub fn permissions(mode: u32) -> Option<Permissions> {
    Some(Permissions::from_mode(mode))
}

/// Fails if the file exists. The user's umask narrows `mode`.
pub fn create_file(path: &Path, mode: u32) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(mode).open(path)
}

pub fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().mode(mode).create(path)
}

/// A file's inode, its length and its times, which no other file shares.
pub fn stamp_of(file: &File) -> io::Result<[i64; 6]> {
    let file = file.metadata()?;
    Ok([file.ino() as i64, file.len() as i64, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()])
}

/// A thread's floating-point environment: its traps, its rounding and its flags.
#[derive(Clone, Copy)]
pub enum FloatEnvironment {
    /// Room for any `fenv_t`.
    Whole([u64; 8]),
    /// MXCSR alone, which is enough for a thread whose x87 unit has the default settings. `fegetenv` and `fesetenv` also save
    /// and load the x87 state, which takes longer than all the rest of a short call.
    #[cfg(target_arch = "x86_64")]
    Sse(super::mxcsr::Mxcsr),
}

#[cfg(target_arch = "x86_64")]
fn has_default_x87_settings() -> bool {
    const NO_TRAPS_AND_NEAREST: u16 = 0x037f;
    let mut control = 0u16;
    // SAFETY: `fnstcw` writes two bytes, the size of `control`.
    unsafe { std::arch::asm!("fnstcw [{}]", in(reg) &raw mut control, options(nostack)) };
    control == NO_TRAPS_AND_NEAREST
}

/// Room for the C library's `struct _pthread_cleanup_buffer`.
#[repr(C)]
struct CleanupBuffer([usize; 8]);

unsafe extern "C" {
    fn fegetenv(environment: *mut [u64; 8]) -> c_int;
    fn fesetenv(environment: *const [u64; 8]) -> c_int;
    fn _pthread_cleanup_push(buffer: *mut CleanupBuffer, handler: extern "C" fn(*mut c_void), argument: *mut c_void);
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

impl FloatEnvironment {
    /// Gives this thread the default environment, which Rust assumes, and returns the one that it had.
    pub fn reset() -> Self {
        const FE_DFL_ENV: *const [u64; 8] = usize::MAX as _;
        #[cfg(target_arch = "x86_64")]
        if has_default_x87_settings() {
            return Self::Sse(super::mxcsr::Mxcsr::reset());
        }
        let mut former = [0; 8];
        // SAFETY: room for an environment, and the C library's name for the default one.
        unsafe {
            fegetenv(&mut former);
            fesetenv(FE_DFL_ENV);
        }
        Self::Whole(former)
    }

    /// Call this just before control goes back to the code that the environment came from.
    pub fn restore(&self) {
        match self {
            // SAFETY: `fegetenv` filled it.
            Self::Whole(environment) => _ = unsafe { fesetenv(environment) },
            #[cfg(target_arch = "x86_64")]
            Self::Sse(register) => register.restore(),
        }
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
