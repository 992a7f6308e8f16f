//! The files on disk that may be a model's: which folder that is, what it holds, and reading the small ones.

use crate::platform::entries_of;
use rillet_base::{Error, Result, ensure, error, try_with_capacity, with_slashes};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const DEEPEST: usize = 4;
const MOST_ENTRIES: usize = 20_000;
const LARGEST_SMALL_FILE: usize = 256 << 20;
const WEIGHT_ENDINGS: [&str; 7] = [".safetensors", ".sft", ".pt", ".pth", ".bin", ".ckpt", ".gguf"];
/// Where ComfyUI keeps networks, beside `text_encoders` and `vae`.
const NETWORK_FOLDERS: [&str; 2] = ["diffusion_models", "unet"];
const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", "vocab.json", "spiece.model"];

pub fn is_named_as_weights(path: &str) -> bool {
    WEIGHT_ENDINGS.iter().any(|ending| path.ends_with(ending))
}

/// Shallow entries first, so that a huge subfolder cannot hide them.
pub fn list(root: &Path) -> Vec<String> {
    let (mut files, mut level, mut seen) = (Vec::new(), vec![root.to_owned()], 0);
    for _ in 0..DEEPEST {
        let visible = |path: &PathBuf| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."));
        let entries: Vec<_> =
            level.iter().flat_map(|folder| entries_of(folder)).filter(visible).take(MOST_ENTRIES - seen).collect();
        seen += entries.len();
        let (folders, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(|path| path.is_dir());
        files.extend(others.iter().filter_map(|path| path.strip_prefix(root).ok()?.to_str().map(with_slashes)));
        level = folders;
    }
    files
}

/// The folder of the model whose network is `file`, and the file's path from there. Links are not followed, since the files
/// that belong together lie beside the link and not beside its target.
pub fn folder_of(file: &Path) -> Result<(PathBuf, String)> {
    let file = std::path::absolute(file).map_err(|error| Error::io(file.display(), &error))?;
    let own = file.parent().unwrap_or(&file);
    let comfy = (own.ancestors().take(DEEPEST - 1).take_while(|folder| folder.file_name().is_some()))
        .find(|folder| NETWORK_FOLDERS.iter().any(|name| folder.ends_with(name)))
        .and_then(Path::parent);
    // People also keep a whole release among ComfyUI's networks.
    let is_whole = || list(own).iter().any(|path| TOKENIZER_FILES.iter().any(|name| Path::new(path).ends_with(name)));
    let folder = comfy.filter(|_| !is_whole()).unwrap_or(own);
    Ok((folder.to_owned(), with_slashes(file.strip_prefix(folder).unwrap_or(&file))))
}

/// Opening a pipe waits for its writer, so only a path that the user has given `may_be_pipe`.
pub fn read_small_file(path: &Path, may_be_pipe: bool) -> Result<Vec<u8>> {
    let shown = path.display();
    let io = |error: io::Error| match error.kind() {
        io::ErrorKind::OutOfMemory => error!(OutOfMemory, "there is no memory to read {shown}"),
        _ => Error::io(&shown, &error),
    };
    let check_size = |size: u64| {
        let most = LARGEST_SMALL_FILE;
        ensure!(size <= most as u64, BadFile, "{shown} is too large for a settings file; the most is {most} bytes");
        Ok(())
    };
    let metadata = path.metadata().map_err(io)?;
    ensure!(metadata.is_file() || may_be_pipe && !metadata.is_dir(), BadFile, "{shown} is not a file");
    check_size(metadata.len())?;
    let mut bytes = try_with_capacity(metadata.len() as usize)?;
    File::open(path).and_then(|file| file.take(LARGEST_SMALL_FILE as u64 + 1).read_to_end(&mut bytes)).map_err(io)?;
    check_size(bytes.len() as u64).map(|()| bytes)
}
