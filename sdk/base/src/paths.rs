//! Paths in the forms that every system takes. On Linux these functions add nothing to the standard library's.

use std::io;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

/// As `canonicalize`, but on Windows without the prefix `\\?\` where it can be left out: other programs, and people, do not expect it.
pub fn real_path(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    dunce::canonicalize(path)
}

/// A form of `path` that may be longer than Windows' 260 characters. The standard library finds it by itself, but `tempfile` and the
/// loader of DLLs do not. The path's folder must exist.
pub fn long_path(path: &Path) -> PathBuf {
    let extended = || {
        let full = std::path::absolute(path).ok()?;
        Some(full.parent()?.canonicalize().ok()?.join(full.file_name()?))
    };
    cfg!(windows).then(extended).flatten().unwrap_or_else(|| path.to_owned())
}

/// A path as a model's listing has it, with `/` between its parts on every system. Use it on each path that `Path` has joined.
pub fn with_slashes(path: impl AsRef<Path>) -> String {
    let text = path.as_ref().to_string_lossy();
    // After this prefix, Windows takes a slash for a letter.
    if text.starts_with(r"\\?\") { text.into_owned() } else { text.replace(MAIN_SEPARATOR, "/") }
}
