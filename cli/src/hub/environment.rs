//! The variables of `huggingface_hub`, with its meanings and defaults.

use anyhow::{Context, Result};
use std::path::PathBuf;
use std::time::Duration;

const USUAL_TIMEOUT_SECONDS: u32 = 10;

/// The first of these that is set.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

/// A path from the environment, with `~` and `$NAME` expanded, since a service's or a container's variables pass through no shell.
fn path(names: &[&str]) -> Option<PathBuf> {
    let home = || Some(std::env::home_dir()?.to_str()?.to_owned());
    variable(names)
        .map(|text| shellexpand::full_with_context_no_errors(&text, home, |name| variable(&[name])).as_ref().into())
}

fn home() -> Option<PathBuf> {
    let caches = || path(&["XDG_CACHE_HOME"]).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    path(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache() -> Result<PathBuf> {
    let cache = path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")));
    Ok(std::path::absolute(cache.context("there is no home folder for the cache; set HF_HOME")?)?)
}

pub fn endpoint() -> String {
    variable(&["HF_ENDPOINT"]).map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').into())
}

pub fn token() -> Option<String> {
    let saved = || std::fs::read_to_string(path(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?).ok();
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(saved)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]))
}

pub fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

fn timeout(name: &str) -> Duration {
    let seconds = variable(&[name]).and_then(|text| text.trim().parse::<u32>().ok()).filter(|seconds| *seconds > 0);
    Duration::from_secs(seconds.unwrap_or(USUAL_TIMEOUT_SECONDS).into())
}

/// How long a request for a listing, or for a file's checksum, may be silent.
pub fn metadata_timeout() -> Duration {
    timeout("HF_HUB_ETAG_TIMEOUT")
}

/// How long a download may be silent.
pub fn download_timeout() -> Duration {
    timeout("HF_HUB_DOWNLOAD_TIMEOUT")
}
