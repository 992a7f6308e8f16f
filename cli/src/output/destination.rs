//! A file that appears whole or not at all.

use crate::interrupt;
use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::TempPath;

pub struct Destination {
    pub file: File,
    pub path: PathBuf,
    /// Where the file is until it is whole. A pipe or a device has none.
    partial: Option<TempPath>,
}

/// `out.mp4` becomes `out-LABEL.mp4`.
pub fn labelled(path: &Path, label: &str) -> PathBuf {
    let [stem, ending] = [path.file_stem(), path.extension()].map(|part| part.unwrap_or_default().to_string_lossy());
    path.with_file_name(format!("{stem}-{label}.{ending}"))
}

pub fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

impl Destination {
    /// `-` is standard output.
    pub fn create(path: &Path) -> Result<Self> {
        Self::open(path).with_context(|| format!("cannot write {}", path.display()))
    }

    fn open(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            ensure!(!std::io::stdout().is_terminal(), "it is a terminal; pipe it into a player");
            return Ok(Self {
                file: std::io::stdout().as_fd().try_clone_to_owned()?.into(),
                path: path.into(),
                partial: None,
            });
        }
        let path = path.canonicalize().unwrap_or(path.into());
        if path.exists() && !path.is_file() {
            return Ok(Self { file: File::create(&path)?, path, partial: None });
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        interrupt::watch();
        let usual = std::fs::Permissions::from_mode(0o666);
        let (file, partial) = tempfile::Builder::new()
            .prefix("rillet-")
            .suffix(".partial")
            .permissions(usual)
            .tempfile_in(folder)?
            .into_parts();
        interrupt::removes(partial.to_path_buf());
        Ok(Self { file, path, partial: Some(partial) })
    }

    /// For work that was cut short, which must not take the place of a file that is there.
    pub fn spare_existing(&mut self) {
        let others = (1..).map(|count| labelled(&self.path, &format!("interrupted-{count}")));
        let free = [self.path.clone()].into_iter().chain(others).find(|path| !path.exists());
        self.path = free.filter(|_| self.partial.is_some()).unwrap_or(self.path.clone());
    }

    /// Puts the file in its place, once `write` has finished it.
    pub fn finish(self, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let Self { file, path, partial } = self;
        let placed = write(&file).and_then(|()| Ok(partial.map(|partial| partial.persist(&path)).transpose()?));
        placed.map(drop).with_context(|| format!("cannot write {}", path.display()))
    }
}
