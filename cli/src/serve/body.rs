//! Reading a request's body, as JSON or as a multipart form, and its images, within the server's limits.

use super::Server;
use super::error::ApiError;
use crate::image_file;
use anyhow::{Context, Result, bail, ensure};
use axum::body::Bytes;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use base64::Engine;
use futures_util::{FutureExt, StreamExt};
use rillet_rs::Tensor;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};
use std::convert::Infallible;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const MOST_BODY_BYTES: usize = 32 << 20;
/// For all requests together: their bodies, and their decoded images.
const BUDGET_BYTES: usize = 1 << 30;
const MOST_IMAGES: usize = 16;
/// In all the images of one request. It allows a photo from any phone.
const MOST_PIXELS: usize = 1 << 26;
const MOST_FORM_FIELDS: usize = 1024;
/// Parsing a body or decoding an image takes several times its size for a while, so few run at once.
const PARSERS: usize = 2;

pub struct Budget {
    bytes: Arc<Semaphore>,
    parsers: Arc<Semaphore>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { bytes: Semaphore::new(BUDGET_BYTES).into(), parsers: Semaphore::new(PARSERS).into() }
    }
}

/// One request's share of the [`Budget`], which goes back when this drops.
pub struct Charge(OwnedSemaphorePermit);

impl Charge {
    fn take(bytes: &Arc<Semaphore>, count: usize) -> Result<Self, ApiError> {
        let permit = bytes.clone().try_acquire_many_owned(count.try_into().unwrap_or(u32::MAX));
        permit.map(Self).map_err(|_| ApiError::busy("the server holds too many uploads; try again shortly"))
    }

    fn add(&mut self, count: usize) -> Result<(), ApiError> {
        Self::take(self.0.semaphore(), count).map(|more| self.0.merge(more.0))
    }
}

/// A request's parameters. Handlers take those that they know, and what is left is options by name.
pub struct Body {
    pub fields: Map<String, Json>,
    /// A form's files, by their fields' names.
    files: Vec<(String, Bytes)>,
    /// A form gives every value as text.
    pub is_form: bool,
    /// The images that have been decoded so far.
    pub images: Vec<Tensor>,
    pub charge: Charge,
}

/// Reads the body, and calls `parse` with it on a thread that may block.
pub async fn read<T: Send + 'static>(
    server: &Arc<Server>,
    request: Request,
    parse: impl FnOnce(&Server, Body) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let too_large = || {
        let message = format!("the body has more than {} MiB", MOST_BODY_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    };
    let (head, body) = request.into_parts();
    let text_of = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if text_of(header::CONTENT_LENGTH).parse::<usize>().is_ok_and(|length| length > MOST_BODY_BYTES) {
        return Err(too_large());
    }
    let boundary = multer::parse_boundary(text_of(header::CONTENT_TYPE)).ok();
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    let mut charge = Charge::take(&server.uploads.bytes, 0)?;
    let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body stopped coming");
    while let Some(chunk) = tokio::time::timeout(server.limits.idle(), chunks.next()).await.map_err(stalled)? {
        let chunk = chunk.context("the body cannot be read")?;
        if bytes.len() + chunk.len() > MOST_BODY_BYTES {
            return Err(too_large());
        }
        charge.add(chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    let (turn, server) = (server.uploads.parsers.clone().acquire_owned().await, server.clone());
    let work = move || {
        let (_turn, is_form) = (turn, boundary.is_some());
        let (fields, files) = match boundary {
            Some(boundary) => parse_form(bytes, boundary).now_or_never().context("the form is cut short")??,
            None => (parse_json(&bytes)?, Vec::new()),
        };
        parse(&server, Body { fields, files, is_form, images: Vec::new(), charge })
    };
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

fn parse_json(bytes: &[u8]) -> Result<Map<String, Json>> {
    // Windows' editors and shells put a byte order mark before a file.
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let mut fields: Map<String, Json> =
        serde_json::from_slice(text).context("the body must be a JSON object in UTF-8, or a multipart form")?;
    // OpenAI's clients merge this into the body, and requests that are written by hand often leave it as it is.
    if let Some(extra) = fields.remove("extra_body").filter(|extra| !extra.is_null()) {
        fields.extend(serde_json::from_value::<Map<_, _>>(extra).context("`extra_body` must be an object")?);
    }
    fields.retain(|_, value| !value.is_null());
    Ok(fields)
}

/// OpenAI's clients write a list as several `NAME[]`, and a map as `NAME[KEY]`.
async fn parse_form(bytes: Vec<u8>, boundary: String) -> Result<(Map<String, Json>, Vec<(String, Bytes)>)> {
    let mut form = multer::Multipart::new(futures_util::stream::iter([Ok::<_, Infallible>(bytes)]), boundary);
    let (mut fields, mut files) = (Map::new(), Vec::new());
    while let Some(field) = form.next_field().await.context("the multipart form is damaged")? {
        ensure!(field.index() < MOST_FORM_FIELDS, "the form has more than {MOST_FORM_FIELDS} fields");
        let (full_name, is_file) = (field.name().unwrap_or_default().to_owned(), field.file_name().is_some());
        let content = field.bytes().await.context("the multipart form is damaged")?;
        let (name, key) = match full_name.strip_suffix(']').and_then(|name| name.split_once('[')) {
            Some((name, key)) => (name, Some(key)),
            None => (full_name.as_str(), None),
        };
        if is_file {
            files.push((name.to_owned(), content));
            continue;
        }
        let text = Json::from(str::from_utf8(&content).with_context(|| format!("`{name}` is not UTF-8 text"))?);
        let empty = || if key == Some("") { json!([]) } else { key.map_or(Json::Null, |_| json!({})) };
        match (fields.entry(name).or_insert_with(empty), key) {
            (value @ Json::Null, None) => *value = text,
            (Json::Array(items), Some("")) => items.push(text),
            (Json::Object(members), Some(key)) => drop(members.insert(key.to_owned(), text)),
            _ => bail!("the form has `{name}` twice"),
        }
    }
    Ok((fields, files))
}

impl Body {
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.fields.remove(name) else { return Ok(None) };
        let from_text = value.as_str().filter(|_| self.is_form).and_then(|text| serde_json::from_str(text).ok());
        let parsed = serde_json::from_value(value).or_else(|error| from_text.ok_or(error));
        parsed.map(Some).with_context(|| format!("`{name}` is not valid"))
    }

    /// Decodes an image file, and gives its index in `images`.
    fn add_image(&mut self, file: &[u8]) -> Result<usize, ApiError> {
        let (index, pixels) =
            (self.images.len(), self.images.iter().map(|image| image.bytes().len() / 4).sum::<usize>());
        if index == MOST_IMAGES {
            return Err(anyhow::anyhow!("the request has more than {MOST_IMAGES} images").into());
        }
        let image = image_file::from_bytes(file, MOST_PIXELS - pixels)
            .with_context(|| format!("cannot read image {} as a PNG, JPEG or WebP image", index + 1))?;
        self.charge.add(image.bytes().len())?;
        self.images.push(image);
        Ok(index)
    }

    /// As [`Self::add_image`], for a `data:` URL, which may be in a map's `url` or `image_url`.
    pub fn add_image_url(&mut self, source: &Json) -> Result<usize, ApiError> {
        let url = [source, &source["url"], &source["image_url"], &source["image_url"]["url"]]
            .into_iter()
            .find_map(Json::as_str);
        let encoded = url.and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
        let (_, encoded) = encoded.context("an image must be a `data:` URL in base64; the server fetches nothing")?;
        // The program `base64` breaks its output into lines.
        let letters: Vec<u8> = encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
        self.add_image(&base64::prelude::BASE64_STANDARD.decode(letters).context("an image's base64 is damaged")?)
    }

    /// Decodes the images of a parameter: a form's files, or one or several `data:` URLs.
    pub fn take_images(&mut self, name: &str) -> Result<(), ApiError> {
        let files: Vec<_> = self.files.extract_if(.., |(own, _)| own == name).collect();
        files.iter().try_for_each(|(_, file)| self.add_image(file).map(drop))?;
        match self.fields.remove(name) {
            Some(Json::Array(sources)) => sources.iter().try_for_each(|source| self.add_image_url(source).map(drop)),
            source => source.map_or(Ok(()), |source| self.add_image_url(&source).map(drop)),
        }
    }

    /// Refuses any file that no handler has taken.
    pub fn refuse_files(&self) -> Result<()> {
        self.files.first().map_or(Ok(()), |(name, _)| bail!("this route takes no file `{name}`"))
    }
}
