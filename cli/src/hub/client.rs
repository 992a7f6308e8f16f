//! Requests to the hub, through `hf-hub`. This adds what `huggingface_hub` has and that crate lacks: timeouts, a file's checksum
//! from before the redirect to storage, `Retry-After`, and downloads that go on where they broke.

use super::cache::Blob;
use super::environment;
use super::name::Name;
use super::repository::Listing;
use crate::console::CONSOLE;
use crate::interrupt;
use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use reqwest::header::{ACCEPT_ENCODING, HeaderMap, HeaderValue};
use reqwest::{StatusCode, Url, redirect};
use std::fs::File;
use std::io::Write;
use std::time::Duration;

const MOST_RETRIES: u32 = 5;
/// Fewer retries are made when the cache has a copy to fall back on.
const MOST_RETRIES_BEFORE_CACHE: u32 = 2;
/// The pause before the first retry. It doubles with each later one.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const MOST_REDIRECTS: usize = 10;
/// Given no token, `hf-hub` looks for one itself. Given one that no header can hold, it sends none.
const NO_TOKEN: &str = "\n";

/// Why one attempt failed.
enum Fault {
    /// An HTTP error, and any `Retry-After` time.
    Status(StatusCode, Option<Duration>),
    Silent(Duration),
    Connection(anyhow::Error),
    /// A failure that a retry would meet again.
    Lasting(anyhow::Error),
}

type Attempt<T> = std::result::Result<T, Fault>;

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        let is_lasting = error.is_builder() || error.is_redirect();
        // The address of a file in storage holds a signature.
        let error = error.without_url().into();
        if is_lasting { Self::Lasting(error) } else { Self::Connection(error) }
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Lasting(error.into())
    }
}

impl From<HFError> for Fault {
    fn from(error: HFError) -> Self {
        match error {
            HFError::Request { source, .. } => source.into(),
            HFError::Xet { .. } => Self::Connection(error.into()),
            HFError::RateLimited { retry_after, context } => Self::Status(context.status, retry_after),
            HFError::Http { context } | HFError::AuthRequired { context } | HFError::Forbidden { context } => {
                Self::Status(context.status, None)
            }
            HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } | HFError::EntryNotFound { .. } => {
                Self::Status(StatusCode::NOT_FOUND, None)
            }
            _ => Self::Lasting(error.into()),
        }
    }
}

impl Fault {
    /// How long to wait before retry number `retries`, counted from 0. None if no retry can help.
    fn pause(&self, retries: u32) -> Option<Duration> {
        let usual = FIRST_PAUSE * (1 << retries);
        match self {
            Self::Status(status, asked) if status.is_server_error() || [408, 429].contains(&status.as_u16()) => {
                Some(asked.unwrap_or(usual).min(LONGEST_PAUSE))
            }
            Self::Silent(_) | Self::Connection(_) => Some(usual),
            Self::Status(..) | Self::Lasting(_) => None,
        }
    }

    fn into_error(self) -> anyhow::Error {
        match self {
            Self::Status(status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND), _) => {
                anyhow!(
                    "the hub answers {status}; check the name, and set HF_TOKEN to a valid token if it is private or gated"
                )
            }
            Self::Status(status, _) => anyhow!("the hub answers {status}"),
            Self::Silent(time) => anyhow!("the hub sent nothing for {} s", time.as_secs()),
            Self::Connection(error) => error.context("the connection to the hub failed"),
            Self::Lasting(error) => error,
        }
    }
}

/// Tries again after a fault that may pass. With `has_copy`, it does not wait long.
fn with_retries<T>(has_copy: bool, mut attempt: impl FnMut() -> Attempt<T>) -> Attempt<T> {
    for retries in 0..if has_copy { MOST_RETRIES_BEFORE_CACHE } else { MOST_RETRIES } {
        let fault = match attempt() {
            Ok(value) => return Ok(value),
            Err(fault) => fault,
        };
        let is_slow = |pause: &Duration| matches!(fault, Fault::Silent(_)) || pause.as_secs() > 1;
        let pause = fault.pause(retries).filter(|pause| !(has_copy && is_slow(pause)));
        let Some(pause) = pause.filter(|_| interrupt::exit_code().is_none()) else { return Err(fault) };
        if is_slow(&pause) {
            CONSOLE.say(&format!("warning: {:#}; trying again in {:.0} s", fault.into_error(), pause.as_secs_f64()));
        }
        std::thread::sleep(pause);
    }
    attempt()
}

/// One repository on the hub.
pub struct Client {
    runtime: tokio::runtime::Runtime,
    repository: HFRepository<RepoTypeModel>,
    /// A client that follows no redirect.
    direct: reqwest::Client,
    address: Url,
    token: Option<String>,
}

impl Client {
    fn new(name: &Name, token: Option<String>) -> Result<Self> {
        let endpoint = environment::endpoint();
        let address = Url::parse(&format!("{endpoint}/{}", name.id())).context("HF_ENDPOINT is not an address")?;
        let http = || {
            let uncompressed = HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]);
            reqwest::Client::builder()
                .user_agent(concat!("rillet/", env!("CARGO_PKG_VERSION")))
                .default_headers(uncompressed)
        };
        let hub = HFClient::builder()
            .endpoint(endpoint)
            .token(token.as_deref().unwrap_or(NO_TOKEN))
            .client(http().build()?)
            .retry_max_attempts(0)
            .build()?;
        Ok(Self {
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            repository: hub.model(&name.owner, &name.repository),
            direct: http().redirect(redirect::Policy::none()).build()?,
            address,
            token,
        })
    }

    /// Lists the revision that `name` gives. `has_copy` tells whether the cache could serve in the hub's place.
    pub fn connect(name: &Name, has_copy: bool) -> Result<(Self, Listing)> {
        let list = |client: &Self| with_retries(has_copy, || client.list(name.revision()));
        let client = Self::new(name, environment::token())?;
        match list(&client) {
            // The hub refuses an expired token even where it needs none.
            Err(Fault::Status(StatusCode::UNAUTHORIZED, _)) if client.token.is_some() => {
                let anonymous = Self::new(name, None)?;
                let listing = list(&anonymous).map_err(Fault::into_error)?;
                CONSOLE.say(&format!("warning: the hub refuses your token, so {} is read without it", name.id()));
                Ok((anonymous, listing))
            }
            listing => Ok((client, listing.map_err(Fault::into_error)?)),
        }
    }

    fn wait<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Attempt<T> {
        self.runtime.block_on(async { tokio::time::timeout(limit, work).await }).map_err(|_| Fault::Silent(limit))
    }

    fn list(&self, revision: &str) -> Attempt<Listing> {
        let info = self.wait(environment::metadata_timeout(), self.repository.info().revision(revision).send())??;
        Ok(Listing {
            commit: info.sha.context("the hub's listing has no commit").map_err(Fault::Lasting)?,
            files: info.siblings.into_iter().flatten().map(|file| file.rfilename).collect(),
        })
    }

    pub fn blob(&self, commit: &str, file: &str) -> Result<Blob> {
        with_retries(false, || self.ask_for_blob(commit, file)).map_err(Fault::into_error)
    }

    /// Storage has ETags of its own, so the first checksum on the way there is the one that counts.
    fn ask_for_blob(&self, commit: &str, file: &str) -> Attempt<Blob> {
        let (mut address, mut linked) = (self.address.clone(), None);
        if let Ok(mut segments) = address.path_segments_mut() {
            segments.extend(["resolve", commit]).extend(file.split('/'));
        }
        for _ in 0..MOST_REDIRECTS {
            let token = self.token.iter().filter(|_| address.origin() == self.address.origin());
            let request = token.fold(self.direct.head(address.clone()), |request, token| request.bearer_auth(token));
            let response = self.wait(environment::metadata_timeout(), async { request.send().await })??;
            let header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.trim().to_owned());
            let (status, number) = (response.status(), |name| header(name)?.parse::<u64>().ok());
            if status.as_u16() >= 400 {
                return Err(Fault::Status(status, number("retry-after").map(Duration::from_secs)));
            }
            linked = linked.or(header("x-linked-etag"));
            let is_last = status.is_success();
            let etag = linked.clone().or(header("etag").filter(|_| is_last));
            if let Some((etag, size)) =
                etag.zip(number("x-linked-size").or(number("content-length").filter(|_| is_last)))
            {
                return Blob::new(&etag, size).map_err(Fault::Lasting);
            }
            let next = header("location").and_then(|location| address.join(&location).ok());
            address = next.context("the hub does not give its checksum and size").map_err(Fault::Lasting)?;
        }
        Err(Fault::Lasting(anyhow!("the hub redirects without end")))
    }

    /// Appends to `partial` until it has `size` bytes. Every advance earns a fresh set of retries.
    pub fn download(&self, commit: &str, file: &str, size: u64, partial: &mut File) -> Result<()> {
        let mut furthest = partial.metadata()?.len();
        while partial.metadata()?.len() != size {
            let attempt = || {
                let outcome = self.append(commit, file, size, partial);
                let held = partial.metadata()?.len();
                let advanced = held > furthest;
                furthest = furthest.max(held);
                if advanced && outcome.as_ref().is_err_and(|fault| fault.pause(0).is_some()) { Ok(()) } else { outcome }
            };
            with_retries(false, attempt)
                .map_err(Fault::into_error)
                .context("the download stopped; run the command again to go on")?;
        }
        Ok(())
    }

    fn append(&self, commit: &str, file: &str, size: u64, partial: &mut File) -> Attempt<()> {
        let (mut held, limit) = (partial.metadata()?.len(), environment::download_timeout());
        let ask = |range| {
            let request = self.repository.download_file_stream().filename(file).revision(commit).maybe_range(range);
            Attempt::Ok(self.wait(limit, request.send())??)
        };
        let rest = (1..size).contains(&held).then(|| ask(Some(held..size))).transpose()?;
        // A server that ignores the range sends another length.
        let mut body = match rest.filter(|(length, _)| *length == Some(size - held)) {
            Some((_, body)) => body,
            None => {
                let (_, body) = ask(None)?;
                partial.set_len(0)?;
                held = 0;
                body
            }
        };
        let title = format!("{file}, MB");
        while let Some(piece) = self.wait(limit, body.next())?.transpose()? {
            held += piece.len() as u64;
            if held > size {
                partial.set_len(0)?;
                return Err(Fault::Lasting(anyhow!("more than its {size} bytes came")));
            }
            partial.write_all(&piece)?;
            CONSOLE.show(&title, held / 1_000_000, Some(size / 1_000_000));
            if interrupt::exit_code().is_some() {
                return Err(Fault::Lasting(anyhow!("interrupted")));
            }
        }
        if held == size { Ok(()) } else { Err(Fault::Connection(anyhow!("{held} of {size} bytes came"))) }
    }
}
