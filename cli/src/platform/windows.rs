//! Windows' console events, pipes and links. A new file inherits its folder's access list.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsHandle;
use std::path::{Component, Path, PathBuf, Prefix};
use std::sync::OnceLock;
use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_DELETE_ON_CLOSE;
use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::Win32::System::LibraryLoader::SetDllDirectoryW;
use windows_sys::core::{BOOL, w};

pub use std::process::exit as exit_at_once;

pub const CUDA_DRIVER: &str = "nvcuda.dll";

const SIGHUP: i32 = 1;
const SIGINT: i32 = 2;

/// Takes the working directory, which may be a downloaded model's, out of every search for a DLL.
pub fn prepare_process() {
    // SAFETY: a string that ends in NUL.
    unsafe { SetDllDirectoryW(w!("")) };
}

/// Calls `handler` on another thread for Ctrl-C and for the console's closing, with the numbers of the signals that those are on Linux.
pub fn watch_signals(handler: fn(i32)) {
    static HANDLER: OnceLock<fn(i32)> = OnceLock::new();
    extern "system" fn on_event(event: u32) -> BOOL {
        let is_closing = ![CTRL_C_EVENT, CTRL_BREAK_EVENT].contains(&event);
        HANDLER.get().inspect(|handler| handler(if is_closing { SIGHUP } else { SIGINT }));
        if is_closing {
            // Windows ends the program when this returns, or else after five seconds, in which the main thread closes its file.
            std::thread::sleep(std::time::Duration::MAX);
        }
        true.into()
    }
    HANDLER.get_or_init(|| handler);
    // SAFETY: a function of the right type, which lasts as long as the program.
    unsafe { SetConsoleCtrlHandler(Some(on_event), true.into()) };
}

/// There is nothing to pass on, since Windows sends Ctrl-C to every process of the console.
pub fn terminate(_child: &std::process::Child) {}

/// Bytes pass through it unchanged.
pub fn standard_output() -> io::Result<File> {
    Ok(io::stdout().as_handle().try_clone_to_owned()?.into())
}

/// It goes by the name, since asking for a pipe's metadata would connect to it.
pub fn is_named_pipe(path: &Path) -> bool {
    let Some(Component::Prefix(prefix)) = path.components().next() else { return false };
    matches!(prefix.kind(), Prefix::DeviceNS(device) if device.eq_ignore_ascii_case("pipe"))
}

/// A file that goes when it is closed, and a path by which this program can open it until then.
pub fn transient_file() -> io::Result<(File, PathBuf)> {
    let create =
        |path: &Path| File::options().write(true).create_new(true).custom_flags(FILE_FLAG_DELETE_ON_CLOSE).open(path);
    let (file, path) = tempfile::Builder::new().disable_cleanup(true).make(create)?.into_parts();
    Ok((file, path.to_path_buf()))
}

/// Makes a new file, which may be to replace an earlier one.
pub fn create_successor(path: &Path, _earlier: Option<&Metadata>) -> io::Result<File> {
    File::create_new(path)
}

/// Whether no other user can read the file at `path`, or have written it. That holds within the user's profile.
pub fn is_private(path: &Path, _file: &Metadata) -> bool {
    let profile = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    profile.zip(path.canonicalize().ok()).is_some_and(|(profile, path)| path.starts_with(profile))
}

/// Makes a file of the hub's cache appear at `link`. `from_link` is the way to it from the link's folder. A symbolic link needs a
/// privilege, and a hard one needs NTFS.
pub fn link_blob(from_link: &str, link: &Path) -> io::Result<()> {
    let blob = link.with_file_name(from_link);
    fs::hard_link(&blob, link).or_else(|_| fs::rename(&blob, link))
}
