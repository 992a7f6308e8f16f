//! Windows' DLLs, files and floating-point environment. A file has no mode there, and inherits its folder's access list.

use super::{entries_of, folders_in, variable};
use libloading::os::windows::{LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR};
use std::ffi::{OsString, c_void};
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::windows::ffi::OsStringExt;
use std::os::windows::fs::FileExt as _;
use std::path::{Path, PathBuf};
use windows_sys::Win32::Foundation::HMODULE;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleFileNameW, GetModuleHandleExW,
};

pub use libloading::os::windows::Library;

/// The most UTF-16 units that a path can have.
const LONGEST_PATH: usize = 32768;

/// A bare name, and a DLL's own imports, are looked for beside the program and in the system's folder, and the imports also beside
/// that DLL. The usual search would include the working directory, which may be a downloaded model's.
///
/// # Safety
/// The library's initialisers run.
pub(super) unsafe fn load_library(path: &Path) -> Result<Library, libloading::Error> {
    let (path, own_folder) = match std::path::absolute(path) {
        Ok(full) if path.components().count() > 1 => (rillet_base::long_path(&full), LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR),
        _ => (path.to_owned(), 0),
    };
    // SAFETY: the caller's promise.
    let library = unsafe { Library::load_with_flags(&path, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | own_folder) }?;
    library.pin().map(|()| library)
}

pub(super) fn loaded_library(name: &Path) -> Result<Library, libloading::Error> {
    Library::open_already_loaded(name)
}

/// The DLL that holds the code at `address`, which then stays loaded until the process ends.
fn pinned_module(address: *const c_void) -> Option<HMODULE> {
    let (flags, mut module) =
        (GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, std::ptr::null_mut());
    // SAFETY: with these flags the address is only compared, and `module` is a place for the result.
    (unsafe { GetModuleHandleExW(flags, address.cast(), &mut module) } != 0).then_some(module)
}

/// Our threads end a moment after their runtime, and plugins keep the host table, so `FreeLibrary` must not unmap us.
pub fn keep_self_loaded() {
    pinned_module(keep_self_loaded as *const c_void);
}

/// The file that holds the code at `address`.
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    let (module, mut name) = (pinned_module(address)?, vec![0; LONGEST_PATH]);
    // SAFETY: a loaded module, and a buffer of this length.
    let length = unsafe { GetModuleFileNameW(module, name.as_mut_ptr(), LONGEST_PATH as u32) };
    rillet_base::real_path(OsString::from_wide(&name[..length as usize])).ok()
}

pub(super) fn users_cache_folder() -> Option<PathBuf> {
    variable("LOCALAPPDATA")
}

/// The folders of `PATH`, and the DLL folders of CUDA toolkits and of Python environments.
pub fn cuda_folders() -> Vec<PathBuf> {
    let path: Vec<_> = folders_in("PATH").into_iter().filter(|folder| folder.is_absolute()).collect();
    // A virtual environment has its `python.exe` in `Scripts`, and any other at its top.
    let pythons = path.iter().filter(|folder| folder.join("python.exe").exists());
    let pythons = pythons.flat_map(|folder| folder.ancestors().take(1 + usize::from(folder.ends_with("Scripts"))));
    let environments = [folders_in("VIRTUAL_ENV"), folders_in("CONDA_PREFIX"), pythons.map(Path::to_owned).collect()];
    let wheels = environments.iter().flatten().flat_map(|root| entries_of(&root.join(r"Lib\site-packages\nvidia")));
    let conda = folders_in("CONDA_PREFIX").into_iter().map(|root| root.join("Library"));
    let roots = folders_in("CUDA_HOME").into_iter().chain(folders_in("CUDA_PATH")).chain(conda).chain(wheels);
    // CUDA 13 has moved its DLLs into a folder for the architecture.
    let installed = roots.flat_map(|root| ["bin", r"bin\x64", r"bin\x86_64"].map(|folder| root.join(folder)));
    path.iter().cloned().chain(installed).collect()
}

/// There are no NVTX ranges here, since that crate's C does not compile with MinGW.
pub fn begin_range(_name: &str) {}

pub fn end_range() {}

pub fn mode_of(_: &Metadata) -> u32 {
    0o777
}

pub fn permissions(_mode: u32) -> Option<Permissions> {
    None
}

/// Fails if the file exists.
pub fn create_file(path: &Path, _mode: u32) -> io::Result<File> {
    File::create_new(path)
}

pub fn create_folder(path: &Path, _mode: u32) -> io::Result<()> {
    std::fs::create_dir(path)
}

/// A file's volume, its index there, its length and its times, which no other file shares.
pub fn stamp_of(file: &File) -> io::Result<[i64; 6]> {
    let file = winapi_util::file::information(file)?;
    let [made, written] = [file.creation_time(), file.last_write_time()].map(Option::unwrap_or_default);
    Ok([file.volume_serial_number(), file.file_index(), file.file_size(), made, written, 0].map(|part| part as i64))
}

/// The part of `std::os::unix::fs::FileExt` that the core uses. Here it also moves the file's cursor.
pub trait FileExt {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
}

impl FileExt for File {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            match self.seek_read(&mut bytes[done..], offset + done as u64)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }
}

/// A thread's floating-point environment: its traps, its rounding and its flags. On x86-64 Windows that is the register MXCSR.
pub type FloatEnvironment = super::mxcsr::Mxcsr;

/// Runs the host's code. A thread that ends there is not unwound, so nothing more is needed.
pub fn sleep_if_thread_ends(body: &mut dyn FnMut()) {
    body();
}

/// Windows has no `fork`.
pub fn forks() -> u64 {
    0
}
