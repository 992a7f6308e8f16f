//! `hf://OWNER/REPOSITORY[@REVISION][/PATH]`

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;
use std::path::Path;

#[derive(Debug, PartialEq)]
pub struct Name {
    pub owner: String,
    pub repository: String,
    pub revision: Option<String>,
    /// A file or a folder; empty for the root.
    pub path: String,
}

pub fn stays_inside(path: &str) -> bool {
    // On Windows these start a drive, a parent folder or a file's alternate stream.
    let is_special = cfg!(windows) && path.contains(['\\', ':']);
    !is_special && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// Splits `REVISION[/PATH]`. The hub's own references have slashes; any other revision spells its own as `%2F`.
fn split_revision(text: &str) -> (&str, &str) {
    let parts = if ["refs/pr/", "refs/convert/"].iter().any(|start| text.starts_with(start)) { 3 } else { 1 };
    text.match_indices('/').nth(parts - 1).map_or((text, ""), |(end, _)| (&text[..end], &text[end + 1..]))
}

impl Name {
    pub const PREFIX: &str = "hf://";

    /// `OWNER/REPOSITORY`
    pub fn id(&self) -> String {
        format!("{}/{}", self.owner, self.repository)
    }

    pub fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// Parses an `hf://` name. None for a text without that prefix.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let parse =
            |rest| Self::bare(rest).with_context(|| format!("`{text}` is not hf://OWNER/REPOSITORY[@REVISION][/PATH]"));
        text.strip_prefix(Self::PREFIX).map(parse).transpose()
    }

    /// A model needs no prefix, unless it could be a path that was mistyped.
    pub fn of_model(path: &Path) -> Result<Option<Self>> {
        let text = path.to_str().unwrap_or_default();
        let bare = || Self::bare(text).filter(|name| name.path.is_empty() && !Path::new(&name.owner).exists());
        Ok(Self::parse(text)?.or_else(bare))
    }

    fn bare(text: &str) -> Option<Self> {
        let text = Some(text.strip_suffix('/').unwrap_or(text)).filter(|text| stays_inside(text))?;
        let (owner, rest) = text.split_once('/')?;
        let (repository, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        let (revision, path) = match rest.strip_prefix('@').map(split_revision) {
            Some((revision, path)) => (Some(percent_decode_str(revision).decode_utf8().ok()?), path),
            None => (None, rest.trim_start_matches('/')),
        };
        let is_word = |word: &&str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let is_valid = [owner, repository].iter().all(is_word) && revision.as_deref().is_none_or(stays_inside);
        is_valid.then(|| Self {
            owner: owner.into(),
            repository: repository.into(),
            revision: revision.map(Into::into),
            path: path.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_names_from_paths() {
        let of = |text: &str| Name::of_model(Path::new(text));
        let name = |revision: Option<&str>, path: &str| {
            Some(Name {
                owner: "Some-Lab".into(),
                repository: "Model2.2".into(),
                revision: revision.map(Into::into),
                path: path.into(),
            })
        };
        assert_eq!(of("Some-Lab/Model2.2").unwrap(), name(None, ""));
        assert_eq!(of("hf://Some-Lab/Model2.2@v1/vae/a b.pt").unwrap(), name(Some("v1"), "vae/a b.pt"));
        assert_eq!(of("Some-Lab/Model2.2@refs/pr/1").unwrap(), name(Some("refs/pr/1"), ""));
        assert_eq!(of("hf://Some-Lab/Model2.2@refs/pr/12/vae").unwrap(), name(Some("refs/pr/12"), "vae"));
        assert_eq!(of("hf://Some-Lab/Model2.2@fix%2Fvae/a@b.pt").unwrap(), name(Some("fix/vae"), "a@b.pt"));
        for path in ["model", "./a", "../a", "/a/b", "a/b/c", "src/missing", "~/a", "a b/c"] {
            assert_eq!(of(path).unwrap(), None, "{path}");
        }
        for wrong in ["hf://a", "hf://a/b/../c", "hf://a/b@", "hf://a/b?c", "hf://a/b@..%2Fc"] {
            assert!(of(wrong).is_err(), "{wrong}");
        }
    }
}
