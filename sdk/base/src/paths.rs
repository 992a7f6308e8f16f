//! Paths in the forms that every system takes. On Linux these functions add nothing to the standard library's.

use std::io;
use std::path::{Component, MAIN_SEPARATOR, Path, PathBuf, Prefix};

/// As `canonicalize`, but on Windows without the prefix `\\?\` where it can be left out: other programs, and people, do not expect it.
pub fn real_path(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    let path = path.as_ref();
    // Windows cannot resolve the links of a path on some RAM disks and network drives, nor Wine those of a long one.
    dunce::canonicalize(path)
        .or_else(|error| if cfg!(windows) && path.exists() { std::path::absolute(path) } else { Err(error) })
}

/// A form of `path` that may be longer than Windows' 260 characters. The standard library finds it by itself, but `tempfile` and the
/// loader of DLLs do not.
pub fn long_path(path: &Path) -> PathBuf {
    let extended = || {
        let full = std::path::absolute(path).ok()?;
        let Some(Component::Prefix(prefix)) = full.components().next() else { return None };
        match prefix.kind() {
            Prefix::Disk(_) => Some(format!(r"\\?\{}", full.to_str()?).into()),
            Prefix::UNC(..) => Some(format!(r"\\?\UNC{}", &full.to_str()?[1..]).into()),
            _ => None,
        }
    };
    cfg!(windows).then(extended).flatten().unwrap_or_else(|| path.to_owned())
}

/// A path as a model's listing has it, with `/` between its parts on every system. Use it on each path that `Path` has joined.
pub fn with_slashes(path: impl AsRef<Path>) -> String {
    let text = path.as_ref().to_string_lossy();
    // After this prefix, Windows takes a slash for a letter.
    if text.starts_with(r"\\?\") { text.into_owned() } else { text.replace(MAIN_SEPARATOR, "/") }
}
