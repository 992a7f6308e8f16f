//! An output file. It takes the place of an earlier one only once it is whole and on the disk.

use crate::{interrupt, platform};
use anyhow::{Context, Result, bail, ensure};
use rillet_base::{long_path, real_path};
use std::fs::File;
use std::io::{ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

pub struct Destination {
    pub file: File,
    pub path: PathBuf,
    /// Where the file is until it is whole. A pipe or a device has none.
    partial: Option<TempPath>,
    is_own_file: bool,
}

/// `out.mp4` becomes `out-LABEL.mp4`.
pub fn labelled(path: &Path, label: &str) -> PathBuf {
    let [stem, ending] = [path.file_stem(), path.extension()].map(|part| part.unwrap_or_default().to_string_lossy());
    path.with_file_name(format!("{stem}-{label}.{ending}"))
}

pub fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Undoes `long_path`.
fn shown(path: PathBuf) -> PathBuf {
    if cfg!(windows) { real_path(&path).unwrap_or(path) } else { path }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Destination {
    /// `-` is standard output.
    pub fn create(path: &Path) -> Result<Self> {
        Self::open(path).with_context(|| format!("cannot write {}", path.display()))
    }

    /// A new file that is written where it is, and that the caller removes.
    pub fn temporary(file: File, path: &Path) -> Self {
        Self { file, path: path.into(), partial: None, is_own_file: true }
    }

    fn open(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            ensure!(!std::io::stdout().is_terminal(), "it is a terminal; pipe it into a player");
            return Ok(Self {
                file: platform::standard_output()?,
                path: path.into(),
                partial: None,
                is_own_file: false,
            });
        }
        let path = real_path(path).unwrap_or(path.into());
        if platform::is_named_pipe(&path) || path.exists() && !path.is_file() {
            return Ok(Self { file: File::create(&path)?, path, partial: None, is_own_file: false });
        }
        let folder = folder_of(&path);
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        interrupt::watch();
        let earlier = path.metadata().ok();
        let (file, partial) = (tempfile::Builder::new().prefix("rillet-").suffix(".partial"))
            .make_in(folder_of(&long_path(&path)), |partial| platform::create_successor(partial, earlier.as_ref()))?
            .into_parts();
        interrupt::removes(partial.to_path_buf());
        Ok(Self { file, path, partial: Some(partial), is_own_file: true })
    }

    /// Whether it is a file of the program's making, and not a pipe or a device.
    pub fn is_own_file(&self) -> bool {
        self.is_own_file
    }

    /// Moves the unfinished file to where it stays if the work is cut short, even by SIGKILL: to its own path, or to
    /// `NAME-interrupted-N` if a file is there.
    pub fn expose(&mut self) -> Result<()> {
        let others = (1..).map(|count| labelled(&self.path, &format!("interrupted-{count}")));
        for place in [self.path.clone()].into_iter().chain(others) {
            let Some(partial) = self.partial.take() else { break };
            match partial.persist_noclobber(long_path(&place)) {
                Ok(()) => self.partial = Some(TempPath::try_from_path(long_path(&place))?),
                Err(refusal) if refusal.error.kind() == ErrorKind::AlreadyExists => {
                    self.partial = Some(refusal.path);
                    continue;
                }
                // On a file system that cannot rename without replacing, the file keeps its temporary name.
                Err(refusal) => self.partial = Some(refusal.path),
            }
            break;
        }
        Ok(())
    }

    /// Leaves an exposed file where it is, and gives that place. A pipe or a device has none.
    pub fn keep_unfinished(self) -> Option<PathBuf> {
        _ = self.file.sync_all();
        self.partial?.keep().ok().map(shown)
    }

    /// Puts the file in its place, once `write` has finished it.
    pub fn finish(self, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let Self { file, path, partial, .. } = self;
        let place = || -> Result<()> {
            write(&file)?;
            let Some(partial) = partial else { return Ok(()) };
            file.sync_all()?;
            // Windows does not replace a file that a player has open, and the work is not to be lost for that.
            if let Err(refusal) = partial.persist(long_path(&path)) {
                bail!("{}; the result is in {}", refusal.error, shown(refusal.path.keep()?).display());
            }
            // This makes the rename last. A folder that cannot be read, or synced, still has the file.
            _ = File::open(folder_of(&path)).and_then(|folder| folder.sync_all());
            Ok(())
        };
        place().with_context(|| format!("cannot write {}", path.display()))
    }
}
