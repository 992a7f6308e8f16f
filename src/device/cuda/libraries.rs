//! Finding NVIDIA's libraries: already in the process, in `RILLET_CUDA_PATH`, on the loader's path, in a toolkit, or in
//! a conda or pip environment.

use crate::lock;
use crate::platform::{self, SharedLibrary, entries_of, folders_in};
use rillet_base::{Map, Result, bail, error, unknown_name};
use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

pub struct Library {
    pub name: &'static str,
    /// File names, each with the oldest driver that can run it.
    files: &'static [(&'static str, i32)],
    /// A function that every version has.
    probe: &'static str,
    install: &'static str,
    found: Mutex<Option<SharedLibrary>>,
}

pub static DRIVER: Library = Library::new("cuda", &[("libcuda.so.1", 0)], "cuInit", "NVIDIA's driver, 525 or later");
pub static NVRTC: Library = Library::new(
    "nvrtc",
    &[("libnvrtc.so.13", 13000), ("libnvrtc.so.12", 0)],
    "nvrtcVersion",
    "the CUDA toolkit, or run `pip install nvidia-cuda-nvrtc` (`nvidia-cuda-nvrtc-cu12` for drivers before 580)",
);
pub static CUBLAS_LT: Library = Library::new(
    "cublasLt",
    &[("libcublasLt.so.13", 13000), ("libcublasLt.so.12", 0)],
    "cublasLtMatmul",
    "the CUDA toolkit, or run `pip install nvidia-cublas` (`nvidia-cublas-cu12` for drivers before 580)",
);
pub static CUDNN: Library = Library::new(
    "cudnn",
    &[("libcudnn.so.9", 0)],
    "cudnnGetVersion",
    "cuDNN 9, or run `pip install nvidia-cudnn-cu13` (`nvidia-cudnn-cu12` for drivers before 580)",
);
pub static NCCL: Library = Library::new(
    "nccl",
    &[("libnccl.so.2", 0)],
    "ncclCommSplit",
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

impl Library {
    const fn new(
        name: &'static str,
        files: &'static [(&'static str, i32)],
        probe: &'static str,
        install: &'static str,
    ) -> Self {
        Self { name, files, probe, install, found: Mutex::new(None) }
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
        if let Some(library) = files.iter().find_map(|file| SharedLibrary::already_loaded(file)) {
            return Ok(library);
        }
        if std::ptr::eq(self, &CUDNN) {
            // cuDNN opens these by name, and would not find them in a wheel's folder.
            let _ = (NVRTC.open(), CUBLAS_LT.open());
        }
        let loader = PathBuf::new();
        let elsewhere = if is_driver { Vec::new() } else { installation_folders() };
        let mut faults = String::new();
        for folder in [folders_in("RILLET_CUDA_PATH"), vec![loader.clone()], elsewhere].concat() {
            for path in files.iter().map(|file| folder.join(file)).filter(|path| folder == loader || path.exists()) {
                match SharedLibrary::open(&path) {
                    Ok(library) => return Ok(library),
                    Err(fault) if folder != loader => faults += &format!(" One could not be opened: {fault}."),
                    Err(_) => {}
                }
            }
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

    pub fn describe(&self) -> Map {
        let entry = Map::new().with("name", self.name);
        match self.symbol(self.probe) {
            Ok(address) => entry.with("path", platform::file_of(address).map(|path| path.display().to_string())),
            Err(error) => entry.with("problem", error.message),
        }
    }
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
