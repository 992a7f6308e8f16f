//! Input from standard input and from pipes. A pipe gives its bytes once, but every rank reads every input, and weights are
//! mapped. So each pipe is copied to a temporary file, which goes when the program ends.

use crate::platform;
use anyhow::{Context, Result, ensure};
use rillet_base::{lock, read_text};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

/// Tells the processes that are started as ranks which copies they have inherited.
const VARIABLE: &str = "RILLET_PIPES";
const STANDARD_INPUT: &str = "/dev/stdin";
const MOST_PIPED_BYTES: u64 = 4 << 30;

/// The path of each pipe that has been read, and that of its copy.
static COPIES: LazyLock<Mutex<BTreeMap<PathBuf, PathBuf>>> = LazyLock::new(|| {
    Mutex::new(std::env::var(VARIABLE).ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default())
});

pub fn is_standard_input(path: &Path) -> bool {
    ["-", STANDARD_INPUT, "/dev/fd/0"].iter().any(|name| path == Path::new(name))
}

/// A path from which `path` can be read any number of times. `-` is standard input.
pub fn file(path: impl AsRef<Path>) -> Result<PathBuf> {
    let path = Some(path.as_ref()).filter(|path| !is_standard_input(path)).unwrap_or(Path::new(STANDARD_INPUT));
    let mut copies = lock(&COPIES);
    if let Some(copy) = copies.get(path) {
        return Ok(copy.clone());
    }
    let copy = if is_standard_input(path) {
        copy_of(io::stdin()).context("cannot read standard input")?
    } else if platform::is_named_pipe(path) {
        let read = || copy_of(File::open(path)?);
        read().with_context(|| format!("cannot read the pipe {}", path.display()))?
    } else {
        return Ok(path.to_owned());
    };
    copies.insert(path.to_owned(), copy.clone());
    Ok(copy)
}

/// The copy stays open until the program ends, and the programs that it starts inherit it.
fn copy_of(pipe: impl Read) -> Result<PathBuf> {
    let (mut copy, path) = platform::transient_file().context("cannot make a temporary file")?;
    let bytes = io::copy(&mut pipe.take(MOST_PIPED_BYTES + 1), &mut copy)?;
    ensure!(bytes > 0, "it is empty");
    ensure!(bytes <= MOST_PIPED_BYTES, "the most that a pipe may give is {} GiB; give a file", MOST_PIPED_BYTES >> 30);
    std::mem::forget(copy);
    Ok(path)
}

/// Whether `path` is the copy of a pipe that only this program can open, as on Windows.
pub fn is_private_copy(path: &Path) -> bool {
    cfg!(windows) && lock(&COPIES).values().any(|copy| copy == path)
}

/// The text of `-p`. For `-` it is standard input, less the line ends that close it.
pub fn prompt(text: &str) -> Result<String> {
    if text != "-" {
        return Ok(text.to_owned());
    }
    let text = read_text(&file(text)?).context("cannot read the prompt from standard input")?;
    ensure!(!text.trim().is_empty(), "standard input holds no prompt");
    Ok(text.trim_end_matches('\n').to_owned())
}

/// Reads the pipes among a command's inputs. It must be called before the program has a second thread, and before any rank starts.
pub fn read_pipes(prompt: Option<&str>, files: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    let files: Vec<PathBuf> = files.into_iter().chain(prompt.filter(|text| *text == "-").map(Into::into)).collect();
    let readers = files.iter().filter(|path| is_standard_input(path)).count();
    ensure!(readers <= 1, "standard input is given for {readers} inputs, and can serve one");
    files.iter().try_for_each(|path| file(path).map(drop))?;
    let copies = lock(&COPIES);
    if !copies.is_empty() {
        // SAFETY: no other thread exists that could read the environment.
        unsafe { std::env::set_var(VARIABLE, serde_json::to_string(&*copies)?) };
    }
    Ok(())
}
