//! Linux's signals, pipes and file modes.

use rustix::io::{FdFlags, fcntl_setfd};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

pub use signal_hook::low_level::exit as exit_at_once;

pub const CUDA_DRIVER: &str = "libcuda.so.1";

pub fn prepare_process() {}

/// `nohup` starts a program with SIGHUP ignored, and a handler would undo that.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Calls `handler` on another thread, with the number of each signal that asks the program to end.
pub fn watch_signals(handler: fn(i32)) {
    let hangup = Some(SIGHUP).filter(|signal| !is_ignored(*signal));
    if let Ok(mut signals) = Signals::new([SIGINT, SIGTERM, SIGXFSZ].into_iter().chain(hangup)) {
        // With SIGXFSZ caught, a write beyond the limit on a file's size fails as one to a full disk does.
        std::thread::spawn(move || signals.forever().filter(|signal| *signal != SIGXFSZ).for_each(handler));
    }
}

/// Asks a child that has not yet been waited for to end.
pub fn terminate(child: &std::process::Child) {
    // SAFETY: the call takes no memory, and such a child still has its id.
    unsafe { libc::kill(child.id() as i32, SIGTERM) };
}

pub fn standard_output() -> io::Result<File> {
    Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
}

pub fn is_named_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.file_type().is_fifo())
}

/// A file that goes when it is closed, and a path by which this program and those that it starts can open it until then.
pub fn transient_file() -> io::Result<(File, PathBuf)> {
    let file = tempfile::tempfile()?;
    fcntl_setfd(&file, FdFlags::empty())?;
    let path = format!("/dev/fd/{}", file.as_raw_fd());
    Ok((file, path.into()))
}

/// Makes a new file. If it is to replace an `earlier` one, it gets that one's owner and mode.
pub fn create_successor(path: &Path, earlier: Option<&Metadata>) -> io::Result<File> {
    let mode = if earlier.is_some() { 0o600 } else { 0o666 };
    let file = File::options().read(true).write(true).create_new(true).mode(mode).open(path)?;
    if let Some(earlier) = earlier {
        // Only root may give a file away, and some file systems have neither owners nor modes.
        _ = fchown(&file, Some(earlier.uid()), None);
        _ = fchown(&file, None, Some(earlier.gid()));
        _ = file.set_permissions(earlier.permissions());
    }
    Ok(file)
}

/// Whether no other user can read the file at `path`, or have written it.
pub fn is_private(_path: &Path, file: &Metadata) -> bool {
    // SAFETY: the call has no arguments and cannot fail.
    file.uid() == unsafe { libc::geteuid() } && file.mode() & 0o077 == 0
}

/// Makes a file of the hub's cache appear at `link`. `from_link` is the way to it from the link's folder.
pub fn link_blob(from_link: &str, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(from_link, link)
}
