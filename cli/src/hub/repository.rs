//! One revision of a repository: on the hub, or in the cache if the hub cannot be asked.

use super::cache::{Cache, digest};
use super::client::Client;
use super::environment;
use super::name::{Name, stays_inside};
use crate::console::CONSOLE;
use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

pub struct Repository {
    pub id: String,
    pub files: Vec<String>,
    /// None when only the cache is in use.
    client: Option<Client>,
    cache: Cache,
    revision: String,
    commit: String,
}

impl Repository {
    pub fn open(name: &Name) -> Result<Self> {
        let (cache, revision) = (Cache::of(name)?, name.revision().to_owned());
        let commit = cache.commit_of(&revision);
        let cached = Self { id: name.id(), files: cache.files(&commit), client: None, cache, revision, commit };
        let has_copy = !cached.files.is_empty();
        if environment::is_offline() {
            ensure!(has_copy, "HF_HUB_OFFLINE is set, and the cache has no copy");
            return Ok(cached);
        }
        match Client::connect(name, has_copy) {
            Ok((client, Listing { commit, mut files })) => {
                files.retain(|file| stays_inside(file));
                Ok(Self { client: Some(client), commit: digest(&commit)?, files, ..cached })
            }
            Err(fault) if has_copy => {
                CONSOLE.say(&format!("warning: using the cached {}, since {fault:#}", cached.id));
                Ok(cached)
            }
            Err(fault) => Err(fault),
        }
    }

    /// The folder that stands for the repository's root.
    pub fn snapshot(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    pub fn files_in(&self, folder: &str) -> Vec<String> {
        self.files.iter().filter(|file| Path::new(file).starts_with(folder)).cloned().collect()
    }

    /// Whether the file is in the cache.
    pub fn has(&self, file: &str) -> bool {
        self.snapshot().join(file).exists()
    }

    pub fn size(&self, file: &str) -> Result<u64> {
        match self.client.as_ref().filter(|_| !self.has(file)) {
            Some(client) => Ok(client.blob(&self.commit, file)?.size),
            None => Ok(self.snapshot().join(file).metadata()?.len()),
        }
    }

    /// Fetches and reads the file of this name that is in the folder of `file`, or in the nearest one above.
    pub fn nearest_json(&self, file: &str, name: &str) -> Result<Option<Json>> {
        let mut places = Path::new(file).ancestors().skip(1).map(|folder| folder.join(name));
        let Some(found) = places.find_map(|place| self.files.iter().find(|file| Path::new(file) == place)) else {
            return Ok(None);
        };
        self.fetch_file(found)?;
        // A file that is not JSON is ignored here. The family that reads it reports the fault.
        Ok(serde_json::from_str(&rillet_base::read_text(&self.snapshot().join(found))?).ok())
    }

    pub fn fetch(&self, files: &BTreeSet<String>) -> Result<()> {
        files.iter().try_for_each(|file| self.fetch_file(file))?;
        // The revision is recorded last, so that its name never leads to a snapshot that is half there.
        self.cache.record(&self.revision, &self.commit)
    }

    fn fetch_file(&self, file: &str) -> Result<()> {
        let Some(client) = self.client.as_ref().filter(|_| !self.has(file)) else { return Ok(()) };
        let fetch = || {
            let blob = client.blob(&self.commit, file)?;
            self.cache.add(&self.commit, file, &blob, |partial| client.download(&self.commit, file, blob.size, partial))
        };
        fetch().with_context(|| file.to_owned())
    }
}
