//! One repository's folder in the cache of `huggingface_hub`. `hf-hub` can fill it too, but neither checks a file nor resumes one.

use super::environment;
use super::name::Name;
use anyhow::{Context, Result, bail, ensure};
use rillet_base::with_slashes;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::io::{self, BufReader, Seek};
use std::path::PathBuf;

/// A commit or a blob's name, which becomes part of a path.
pub fn digest(text: &str) -> Result<String> {
    let text = text.trim().trim_start_matches("W/").trim_matches('"');
    ensure!(
        !text.is_empty() && text.chars().all(|digit| digit.is_ascii_alphanumeric() || digit == '-'),
        "`{text}` is not a digest"
    );
    Ok(text.to_owned())
}

/// A file's content, as the hub describes it.
pub struct Blob {
    name: String,
    pub size: u64,
}

fn hash_of(mut hash: impl Digest + io::Write, file: &mut File) -> Result<String> {
    file.rewind()?;
    io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut hash)?;
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

impl Blob {
    pub fn new(etag: &str, size: u64) -> Result<Self> {
        Ok(Self { name: digest(etag)?, size })
    }

    /// The hub names a large file by its SHA-256, and a small one as git does. A mirror may give a plain SHA-1, or a tag that
    /// is no checksum, which leaves only the size to check.
    fn is_in(&self, file: &mut File) -> Result<bool> {
        let as_git = Sha1::new_with_prefix(format!("blob {}\0", self.size));
        Ok(match self.name.len() {
            64 => hash_of(Sha256::new(), file)? == self.name,
            40 => hash_of(as_git, file)? == self.name || hash_of(Sha1::new(), file)? == self.name,
            _ => file.metadata()?.len() == self.size,
        })
    }
}

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(name: &Name) -> Result<Self> {
        let (root, entry) = (environment::cache()?, format!("models--{}--{}", name.owner, name.repository));
        Ok(Self { folder: root.join(&entry), locks: root.join(".locks").join(entry) })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// A revision that is not recorded may itself be a commit.
    pub fn commit_of(&self, revision: &str) -> String {
        let recorded = fs::read_to_string(self.folder.join("refs").join(revision)).ok();
        recorded.and_then(|text| digest(&text).ok()).unwrap_or(revision.into())
    }

    pub fn record(&self, revision: &str, commit: &str) -> Result<()> {
        let reference = self.folder.join("refs").join(revision);
        fs::create_dir_all(self.snapshot(commit))?;
        if self.commit_of(revision) != commit {
            reference.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(reference, commit)?;
        }
        Ok(())
    }

    pub fn files(&self, commit: &str) -> Vec<String> {
        let snapshot = self.snapshot(commit);
        let entries = walkdir::WalkDir::new(&snapshot).sort_by_file_name().into_iter().flatten();
        let files = entries.filter(|entry| entry.path().is_file());
        files.filter_map(|entry| entry.path().strip_prefix(&snapshot).ok()?.to_str().map(with_slashes)).collect()
    }

    /// Puts a file into a snapshot once its content is checked. `download` completes a file that may have the blob's start.
    pub fn add(&self, commit: &str, file: &str, blob: &Blob, download: impl Fn(&mut File) -> Result<()>) -> Result<()> {
        let (blobs, link) = (self.folder.join("blobs"), self.snapshot(commit).join(file));
        for folder in [&self.locks, &blobs, link.parent().context("it has no folder")?] {
            fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        }
        // Another rank, or another program, may be fetching it.
        let lock = File::create(self.locks.join(format!("{}.lock", blob.name)))?;
        lock.lock()?;
        if !blobs.join(&blob.name).exists() {
            let path = blobs.join(format!("{}.incomplete", blob.name));
            let mut partial = File::options().create(true).read(true).append(true).open(&path)?;
            // The damage may be in what an earlier run left, or may not come a second time.
            let mut comes_whole = || -> Result<bool> {
                download(&mut partial)?;
                let is_whole = blob.is_in(&mut partial)?;
                if !is_whole {
                    // Windows does not truncate through a handle that appends.
                    File::create(&path)?;
                }
                Ok(is_whole)
            };
            if !comes_whole()? && !comes_whole()? {
                fs::remove_file(&path)?;
                bail!("it came damaged, twice; run the command again");
            }
            partial.sync_all()?;
            fs::rename(path, blobs.join(&blob.name))?;
        }
        if link.symlink_metadata().is_err() {
            let up = "../".repeat(2 + file.matches('/').count());
            crate::platform::link_blob(&format!("{up}blobs/{}", blob.name), &link)?;
        }
        Ok(())
    }
}
