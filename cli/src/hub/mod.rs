//! Models and files on the Hugging Face hub, fetched into its usual cache.

mod name;
mod repository;
mod selection;

use anyhow::{Context, Result, ensure};
use name::Name;
use repository::Repository;
use selection::Roles;
use serde_json::Value as Json;
use std::path::{Path, PathBuf};

/// The folder or weight file that `-m` means. `load` has the options of loading, whose files need not be fetched.
pub fn model(path: &Path, load: &Json) -> Result<PathBuf> {
    let Some(name) = Name::of_model(path)? else { return Ok(path.to_owned()) };
    let fetch = || {
        let (repository, roles) = (Repository::open(&name)?, Roles::of_every_family()?);
        let is_file = repository.files.contains(&name.path);
        let folder = if is_file { name.path.rsplit_once('/').map_or("", |(folder, _)| folder) } else { &name.path };
        let is_given = |role: &str| !load[role].is_null() || (is_file && role == "weights");
        let mut wanted = roles.of_model(&repository.files_in(folder), is_given);
        wanted.extend(is_file.then(|| roles.with_companions(&name.path, &repository.files)).into_iter().flatten());
        ensure!(!wanted.is_empty(), "it has no file that any family reads");
        Ok(repository.fetch(&wanted)?.join(&name.path))
    };
    fetch().with_context(|| format!("{} is not a path here, and cannot be fetched", path.display()))
}

/// Replaces an `hf://` string, in the option of loading that is named `role`, with the path of its file.
pub fn fetch_option(role: &str, text: &mut String) -> Result<()> {
    if let Some(name) = Name::parse(text)? {
        let path = file(&name, role).with_context(|| format!("cannot fetch {text}"))?;
        *text = path.to_str().context("the hub's cache has a path that is not UTF-8")?.to_owned();
    }
    Ok(())
}

fn file(name: &Name, role: &str) -> Result<PathBuf> {
    let (repository, roles) = (Repository::open(name)?, Roles::of_every_family()?);
    let main = match repository.files.contains(&name.path) {
        true => name.path.clone(),
        false => {
            roles.usual(role, &repository.files_in(&name.path)).context("it has no such file, nor a usual one there")?
        }
    };
    Ok(repository.fetch(&roles.with_companions(&main, &repository.files))?.join(main))
}
