//! Finding NVIDIA's libraries: already in the process, in `RILLET_CUDA_PATH`, on the loader's path, in a toolkit, or in
//! a conda or pip environment.

use super::features::{OLDEST_NVRTC, oldest_nvrtc};
use crate::lock;
use crate::platform::{self, SharedLibrary, entries_of, folders_in};
use rillet_base::{Map, Result, bail, ensure, error, unknown_name};
use std::ffi::c_void;
use std::mem::transmute;
use std::path::PathBuf;
use std::sync::Mutex;

pub struct Library {
    pub name: &'static str,
    /// File names, each with the oldest driver that can run it.
    files: &'static [(&'static str, i32)],
    /// A function that every version has.
    probe: &'static str,
    version: VersionQuery,
    install: &'static str,
    found: Mutex<Option<SharedLibrary>>,
}

/// The major, the minor and the patch number.
pub type Version = [usize; 3];

/// The function by which a library tells its version. A packed version is `major * unit + minor * (unit / 100) + patch`.
enum VersionQuery {
    /// It writes the major and the minor number.
    Pair(&'static str),
    /// It writes a packed version of this unit.
    Written(&'static str, usize),
    /// It returns a packed version of this unit.
    Returned(&'static str, usize),
}

pub static DRIVER: Library = Library::new(
    "cuda",
    if cfg!(windows) { &[("nvcuda.dll", 0)] } else { &[("libcuda.so.1", 0)] },
    "cuInit",
    VersionQuery::Written("cuDriverGetVersion", 1000),
    "NVIDIA's driver, 525 or later",
);
pub static NVRTC: Library = Library::new(
    "nvrtc",
    if cfg!(windows) {
        &[("nvrtc64_130_0.dll", 13000), ("nvrtc64_120_0.dll", 0)]
    } else {
        &[("libnvrtc.so.13", 13000), ("libnvrtc.so.12", 0)]
    },
    "nvrtcVersion",
    VersionQuery::Pair("nvrtcVersion"),
    "the CUDA toolkit, or run `pip install nvidia-cuda-nvrtc` (`nvidia-cuda-nvrtc-cu12` for drivers before 580)",
);
pub static CUBLAS_LT: Library = Library::new(
    "cublasLt",
    if cfg!(windows) {
        &[("cublasLt64_13.dll", 13000), ("cublasLt64_12.dll", 0)]
    } else {
        &[("libcublasLt.so.13", 13000), ("libcublasLt.so.12", 0)]
    },
    "cublasLtMatmul",
    VersionQuery::Returned("cublasLtGetVersion", 10000),
    "the CUDA toolkit, or run `pip install nvidia-cublas` (`nvidia-cublas-cu12` for drivers before 580)",
);
pub static CUDNN: Library = Library::new(
    "cudnn",
    if cfg!(windows) { &[("cudnn64_9.dll", 0)] } else { &[("libcudnn.so.9", 0)] },
    "cudnnGetVersion",
    VersionQuery::Returned("cudnnGetVersion", 10000),
    "cuDNN 9, or run `pip install nvidia-cudnn-cu13` (`nvidia-cudnn-cu12` for drivers before 580)",
);
pub static NCCL: Library = Library::new(
    "nccl",
    &[("libnccl.so.2", 0)],
    "ncclCommSplit",
    VersionQuery::Written("ncclGetVersion", 10000),
    "NCCL 2.18 or later, or run `pip install nvidia-nccl-cu13` (`nvidia-nccl-cu12` for drivers before 580); only several ranks need it",
);
pub static ALL: [&Library; 5] = [&DRIVER, &NVRTC, &CUBLAS_LT, &CUDNN, &NCCL];

pub fn named(name: &str) -> Result<&'static Library> {
    let found = ALL.into_iter().find(|library| library.name == name);
    found.ok_or_else(|| unknown_name("CUDA library", name, ALL.map(|library| library.name)))
}

/// `13000` for CUDA 13.0; none without a driver.
pub fn driver_version() -> Option<i32> {
    // cudarc panics on a missing library or function.
    DRIVER.symbol("cuDriverGetVersion").ok().filter(|_| {
        // SAFETY: it opens the library that has just been found.
        unsafe { cudarc::driver::sys::is_culib_present() }
    })?;
    let mut version = 0;
    // SAFETY: the function is there, and needs no initialisation.
    unsafe { super::driver!(cuDriverGetVersion(&mut version)) }.ok().map(|()| version)
}

pub fn dotted([major, minor, patch]: Version) -> String {
    if patch == 0 { format!("{major}.{minor}") } else { format!("{major}.{minor}.{patch}") }
}

impl VersionQuery {
    fn ask(&self, library: SharedLibrary) -> Option<Version> {
        let (Self::Pair(name) | Self::Written(name, _) | Self::Returned(name, _)) = self;
        let (function, mut first, mut second) = (library.symbol(name)?, 0, 0);
        let unpack = |packed: usize, unit: usize| [packed / unit, packed % unit / (unit / 100), packed % (unit / 100)];
        // SAFETY: each function has the signature that NVIDIA documents, and needs no initialisation.
        unsafe {
            match *self {
                Self::Pair(_) => {
                    let ask = transmute::<*mut c_void, unsafe extern "C" fn(*mut u32, *mut u32) -> i32>(function);
                    (ask(&mut first, &mut second) == 0).then_some([first as usize, second as usize, 0])
                }
                Self::Written(_, unit) => {
                    let ask = transmute::<*mut c_void, unsafe extern "C" fn(*mut u32) -> i32>(function);
                    (ask(&mut first) == 0).then(|| unpack(first as usize, unit))
                }
                Self::Returned(_, unit) => {
                    Some(unpack(transmute::<*mut c_void, unsafe extern "C" fn() -> usize>(function)(), unit))
                }
            }
        }
    }
}

impl Library {
    const fn new(
        name: &'static str,
        files: &'static [(&'static str, i32)],
        probe: &'static str,
        version: VersionQuery,
        install: &'static str,
    ) -> Self {
        Self { name, files, probe, version, install, found: Mutex::new(None) }
    }

    fn open(&self) -> Result<SharedLibrary> {
        let mut found = lock(&self.found);
        match *found {
            Some(library) => Ok(library),
            None => Ok(*found.insert(self.search().inspect(|library| self.open_parts(*library))?)),
        }
    }

    /// NVRTC opens its built-ins by name, as cuDNN does its parts on Windows. They find those of a wheel only when they are already loaded.
    fn open_parts(&self, library: SharedLibrary) {
        let [major, minor, _] = self.version.ask(library).unwrap_or_default();
        let [start, end] = match (self.name, cfg!(windows)) {
            ("nvrtc", false) => ["libnvrtc-builtins".into(), format!(".so.{major}.{minor}")],
            ("nvrtc", true) => ["nvrtc-builtins".into(), format!("64_{major}{minor}.dll")],
            ("cudnn", true) => ["cudnn_".to_owned(), format!("64_{major}.dll")],
            _ => return,
        };
        let own = library.symbol(self.probe).and_then(|address| platform::file_of(address));
        for path in own.iter().filter_map(|own| own.parent()).flat_map(entries_of) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with(&start) && name.ends_with(&end) {
                let _ = SharedLibrary::open(&path);
            }
        }
    }

    fn search(&self) -> Result<SharedLibrary> {
        ensure!(
            !(cfg!(windows) && std::ptr::eq(self, &NCCL)),
            Unsupported,
            "several GPUs need NCCL, which Windows does not have; use one GPU, or Linux"
        );
        let is_driver = std::ptr::eq(self, &DRIVER);
        let driver = if is_driver { None } else { driver_version() };
        let usable = self.files.iter().filter(|(_, needs)| driver.is_none_or(|version| version >= *needs));
        let files: Vec<&str> = usable.map(|(file, _)| *file).collect();
        // One that is too old is passed over. Failing a better one, the last that serves only some of the GPUs is taken.
        let [least, enough] = if std::ptr::eq(self, &NVRTC) { nvrtc_versions() } else { [[0; 3]; 2] };
        let (mut faults, mut partial) = (String::new(), None);
        let mut serves = |library: &SharedLibrary, faults: &mut String| {
            let version = self.version.ask(*library).unwrap_or_default();
            if version < least {
                let file =
                    library.symbol(self.probe).and_then(|address| platform::file_of(address)).unwrap_or_default();
                *faults += &format!(
                    " {} is version {}, and rillet needs {} or later.",
                    file.display(),
                    dotted(version),
                    dotted(least)
                );
            } else {
                partial = Some(*library);
            }
            version >= enough
        };
        let mut loaded = files.iter().filter_map(|file| SharedLibrary::already_loaded(file));
        if let Some(library) = loaded.find(|library| serves(library, &mut faults)) {
            return Ok(library);
        }
        if std::ptr::eq(self, &CUDNN) {
            // cuDNN opens these by name, and would not find them in a wheel's folder.
            let _ = (NVRTC.open(), CUBLAS_LT.open());
        }
        let loader = PathBuf::new();
        let elsewhere = if is_driver { Vec::new() } else { platform::cuda_folders() };
        for folder in [folders_in("RILLET_CUDA_PATH"), vec![loader.clone()], elsewhere].concat() {
            for path in files.iter().map(|file| folder.join(file)).filter(|path| folder == loader || path.exists()) {
                match SharedLibrary::open(&path) {
                    Ok(library) if serves(&library, &mut faults) => return Ok(library),
                    Err(fault) if folder != loader => faults += &format!(" One could not be opened: {fault}."),
                    _ => {}
                }
            }
        }
        if let Some(library) = partial {
            return Ok(library);
        }
        let others = if is_driver { "" } else { ", in a CUDA toolkit, or in the conda or Python environment" };
        bail!(
            NotFound,
            "{} was not found in RILLET_CUDA_PATH or on the loader's path{others}. Install {}.{faults}",
            files.join(" or "),
            self.install
        )
    }

    pub fn symbol(&self, name: &str) -> Result<*mut c_void> {
        let missing = || error!(NotFound, "the {} library lacks {name}; install a later {}", self.name, self.install);
        self.open()?.symbol(name).ok_or_else(missing)
    }

    pub fn version(&self) -> Result<Option<Version>> {
        self.open().map(|library| self.version.ask(library))
    }

    pub fn describe(&self) -> Map {
        let entry = Map::new().with("name", self.name).with("version", self.version().ok().flatten().map(dotted));
        match self.symbol(self.probe) {
            Ok(address) => entry.with("path", platform::file_of(address).map(|path| path.display().to_string())),
            Err(error) => entry.with("problem", error.message),
        }
    }
}

/// The oldest NVRTC that rillet accepts, and the oldest that compiles for every GPU here.
fn nvrtc_versions() -> [Version; 2] {
    let cards = super::gpu::compute_capabilities().unwrap_or_default();
    [OLDEST_NVRTC, cards.into_iter().map(oldest_nvrtc).fold(OLDEST_NVRTC, Version::max)]
}
