//! One repository of the hub, and its place in the cache that `huggingface_hub` keeps.
//!
//! The crate `hf-hub` is not used: 1.0 nearly doubles this workspace's crates, and 0.5 ignores the system's certificates.

use super::name::{Name, stays_inside};
use crate::console::{CONSOLE, items, plain};
use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value as Json;
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use ureq::http::{Request, Response, StatusCode};
use ureq::{Agent, Body};

const PATIENCE: Duration = Duration::from_secs(60);
const MOST_REDIRECTS: u32 = 10;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches =
        || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

/// A commit or a blob's name, which becomes part of a path.
fn digest(text: &str) -> Result<String> {
    let text = text.trim().trim_start_matches("W/").trim_matches('"');
    ensure!(
        !text.is_empty() && text.chars().all(|digit| digit.is_ascii_alphanumeric() || digit == '-'),
        "`{text}` is not a digest"
    );
    Ok(text.to_owned())
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

struct Hub {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Hub {
    fn new() -> Self {
        let tls = ureq::tls::TlsConfig::builder().root_certs(ureq::tls::RootCerts::PlatformVerifier).build();
        let config = Agent::config_builder()
            .tls_config(tls)
            .http_status_as_error(false)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(PATIENCE))
            .user_agent(concat!("rillet/", env!("CARGO_PKG_VERSION")));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home()?.join("token")).ok());
        Self {
            agent: config.build().into(),
            endpoint: variable("HF_ENDPOINT")
                .map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').into()),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        }
    }

    /// A HEAD follows no redirect, since only the hub's own answer names the blob.
    fn ask(&self, method: &str, path: &str, from_byte: u64) -> Result<Response<Body>> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.endpoint))
            .header("Accept-Encoding", "identity");
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from_byte > 0 {
            request = request.header("Range", format!("bytes={from_byte}-"));
        }
        let request = self.agent.configure_request(request.body(())?).max_redirects(if method == "HEAD" {
            0
        } else {
            MOST_REDIRECTS
        });
        let response = self.agent.run(request.build()).with_context(|| format!("{} does not answer", self.endpoint))?;
        match response.status() {
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => {
                bail!("the hub answers {status}; check the name, and set HF_TOKEN if it is private or gated")
            }
            status if status.as_u16() >= 400 => bail!("the hub answers {status}"),
            _ => Ok(response),
        }
    }

    /// The name and the size of a file's blob.
    fn blob(&self, path: &str) -> Result<(String, u64)> {
        let mut path = path.to_owned();
        for _ in 0..MOST_REDIRECTS {
            let response = self.ask("HEAD", &path, 0)?;
            if let Some(location) = header(&response, "location").filter(|location| location.starts_with('/')) {
                path = location.to_owned();
                continue;
            }
            let either = |names: [&str; 2]| {
                names
                    .iter()
                    .find_map(|name| header(&response, name))
                    .with_context(|| format!("the hub gives no {}", names[1]))
            };
            return Ok((
                digest(either(["x-linked-etag", "etag"])?)?,
                either(["x-linked-size", "content-length"])?.parse()?,
            ));
        }
        bail!("the hub redirects without end")
    }

    /// Goes on from what `partial` holds.
    fn download(&self, path: &str, size: u64, partial: &mut File, title: &str) -> Result<()> {
        let mut held = partial.metadata()?.len();
        if held == size {
            return Ok(());
        }
        let response = self.ask("GET", path, if held < size { held } else { 0 })?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            partial.set_len(0)?;
            held = 0;
        }
        let stopped = "the download stopped; run the command again to go on";
        let body = response.into_body().into_reader();
        in_pieces(body, |piece| {
            held += piece.len() as u64;
            CONSOLE.show(title, held / 1_000_000, Some(size / 1_000_000));
            partial.write_all(piece)
        })
        .context(stopped)?;
        ensure!(held == size, "{held} of {size} bytes came, so {stopped}");
        Ok(())
    }
}

fn in_pieces(from: impl std::io::Read, mut take: impl FnMut(&[u8]) -> std::io::Result<()>) -> std::io::Result<()> {
    let mut reader = BufReader::with_capacity(1 << 20, from);
    while let piece @ [_, ..] = reader.fill_buf()? {
        let length = take(piece).map(|()| piece.len())?;
        reader.consume(length);
    }
    Ok(())
}

/// A large file's blob is named by its SHA-256.
fn matches_its_name(file: &mut File, blob: &str) -> Result<bool> {
    if blob.len() != 64 {
        return Ok(true);
    }
    let mut hash = Sha256::new();
    file.rewind()?;
    std::io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut hash)?;
    Ok(format!("{:x}", hash.finalize()) == blob)
}

pub struct Repository {
    /// None when only the cache is in use.
    hub: Option<Hub>,
    id: String,
    folder: PathBuf,
    locks: PathBuf,
    revision: String,
    commit: String,
    pub files: Vec<String>,
}

impl Repository {
    pub fn open(name: &Name) -> Result<Self> {
        let cache =
            variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub"))).context("set HF_HOME")?;
        let (cache, entry) = (std::path::absolute(cache)?, format!("models--{}--{}", name.owner, name.repository));
        let mut repository = Self {
            hub: None,
            id: format!("{}/{}", name.owner, name.repository),
            folder: cache.join(&entry),
            locks: cache.join(".locks").join(entry),
            revision: name.revision.clone().unwrap_or("main".into()),
            commit: String::new(),
            files: Vec::new(),
        };
        if variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
        {
            ensure!(repository.list_cached(), "HF_HUB_OFFLINE is set, and the cache has no copy");
        } else if let Err(fault) = repository.list_remote(Hub::new()) {
            ensure!(repository.list_cached(), "{fault:#}");
            CONSOLE.say(&format!("warning: using the cached {}, since {fault:#}", repository.id));
        }
        Ok(repository)
    }

    fn list_remote(&mut self, hub: Hub) -> Result<()> {
        let mut response = hub.ask("GET", &format!("/api/models/{}/revision/{}", self.id, self.revision), 0)?;
        let listing: Json =
            serde_json::from_slice(&response.body_mut().read_to_vec()?).context("the hub's listing is not JSON")?;
        self.commit = digest(listing["sha"].as_str().context("the hub's listing has no commit")?)?;
        self.files = items(&listing["siblings"])
            .map(|file| plain(&file["rfilename"]))
            .filter(|file| stays_inside(file))
            .collect();
        self.hub = Some(hub);
        Ok(())
    }

    fn list_cached(&mut self) -> bool {
        let named = fs::read_to_string(self.folder.join("refs").join(&self.revision)).ok();
        self.commit = named.and_then(|text| digest(&text).ok()).unwrap_or(self.revision.clone());
        let snapshot = self.snapshot();
        let files = walkdir::WalkDir::new(&snapshot).into_iter().flatten().filter(|entry| entry.path().is_file());
        self.files =
            files.filter_map(|entry| Some(entry.path().strip_prefix(&snapshot).ok()?.to_str()?.to_owned())).collect();
        !self.files.is_empty()
    }

    fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit)
    }

    pub fn files_in(&self, folder: &str) -> Vec<String> {
        self.files.iter().filter(|file| Path::new(file).starts_with(folder)).cloned().collect()
    }

    /// Gives the folder that stands for the repository's root.
    pub fn fetch(&self, wanted: &[String]) -> Result<PathBuf> {
        let Some(hub) = &self.hub else { return Ok(self.snapshot()) };
        for file in wanted.iter().filter(|file| !self.snapshot().join(file).exists()) {
            self.fetch_file(hub, file).with_context(|| file.clone())?;
        }
        // Last, so that the name never leads to a snapshot that is half there.
        let reference = self.folder.join("refs").join(&self.revision);
        if self.revision != self.commit && fs::read_to_string(&reference).ok().as_ref() != Some(&self.commit) {
            fs::create_dir_all(self.folder.join("refs"))?;
            fs::write(reference, &self.commit)?;
        }
        Ok(self.snapshot())
    }

    fn fetch_file(&self, hub: &Hub, file: &str) -> Result<()> {
        let address = format!("/{}/resolve/{}/{}", self.id, self.commit, utf8_percent_encode(file, ESCAPED));
        let ((blob, size), blobs, link) = (hub.blob(&address)?, self.folder.join("blobs"), self.snapshot().join(file));
        for folder in [&self.locks, &blobs, link.parent().context("it has no folder")?] {
            fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        }
        // Another rank, or another program, may be fetching it.
        let lock = File::create(self.locks.join(format!("{blob}.lock")))?;
        lock.lock()?;
        if !blobs.join(&blob).exists() {
            let path = blobs.join(format!("{blob}.incomplete"));
            let mut partial = File::options().create(true).read(true).append(true).open(&path)?;
            hub.download(&address, size, &mut partial, &format!("{file}, MB"))?;
            if !matches_its_name(&mut partial, &blob)? {
                fs::remove_file(&path)?;
                bail!("it came damaged; run the command again");
            }
            partial.sync_all()?;
            fs::rename(path, blobs.join(&blob))?;
        }
        if link.symlink_metadata().is_err() {
            std::os::unix::fs::symlink(format!("{}blobs/{blob}", "../".repeat(2 + file.matches('/').count())), link)?;
        }
        Ok(())
    }
}
