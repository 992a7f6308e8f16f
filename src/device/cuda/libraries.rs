//! Finding NVIDIA's libraries: already in the process, in `RILLET_CUDA_PATH`, on the loader's path, in a toolkit, or in
//! a conda or pip environment.

use super::features::{OLDEST_NVRTC, oldest_nvrtc};
use crate::lock;
use crate::platform::{self, SharedLibrary, entries_of, folders_in};
use rillet_base::{Map, Result, bail, error, unknown_name};
use std::ffi::c_void;
use std::mem::transmute;
use std::path::{Path, PathBuf};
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
    &[("libcuda.so.1", 0)],
    "cuInit",
    VersionQuery::Written("cuDriverGetVersion", 1000),
    "NVIDIA's driver, 525 or later",
);
pub static NVRTC: Library = Library::new(
    "nvrtc",
    &[("libnvrtc.so.13", 13000), ("libnvrtc.so.12", 0)],
    "nvrtcVersion",
    VersionQuery::Pair("nvrtcVersion"),
    "the CUDA toolkit, or run `pip install nvidia-cuda-nvrtc` (`nvidia-cuda-nvrtc-cu12` for drivers before 580)",
);
pub static CUBLAS_LT: Library = Library::new(
    "cublasLt",
    &[("libcublasLt.so.13", 13000), ("libcublasLt.so.12", 0)],
    "cublasLtMatmul",
    VersionQuery::Returned("cublasLtGetVersion", 10000),
    "the CUDA toolkit, or run `pip install nvidia-cublas` (`nvidia-cublas-cu12` for drivers before 580)",
);
pub static CUDNN: Library = Library::new(
    "cudnn",
    &[("libcudnn.so.9", 0)],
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
            None => Ok(*found.insert(self.search()?)),
        }
    }

    fn search(&self) -> Result<SharedLibrary> {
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
        let elsewhere = if is_driver { Vec::new() } else { installation_folders() };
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

/// The library folders of toolkits and of Python environments.
fn installation_folders() -> Vec<PathBuf> {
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
    let libraries = |root: &PathBuf| ["lib64", "lib", "targets/x86_64-linux/lib"].map(|folder| root.join(folder));
    let versions = environments.iter().flat_map(|root| entries_of(&root.join("lib")));
    let sites = versions
        .filter(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python3")))
        .flat_map(|version| [version.join("site-packages"), version.join("dist-packages")]);
    let wheels = sites.flat_map(|site| entries_of(&site.join("nvidia"))).map(|package| package.join("lib"));
    let conda = folders_in("CONDA_PREFIX");
    toolkits.iter().flatten().chain(&conda).flat_map(libraries).chain(wheels).collect()
}
