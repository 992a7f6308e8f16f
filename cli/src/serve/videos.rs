//! `/v1/videos`: jobs that outlive their requests, and keep their MP4s in temporary files.

use super::access::Tenant;
use super::body::{self, Body};
use super::error::ApiError;
use super::queue::{Event, Events, Goal};
use super::{Server, parameters, unix_time};
use crate::console::plain;
use crate::conversation::{Part, SamplerArguments};
use crate::http::random_id;
use crate::metadata;
use crate::output::{Container, Destination, Writer};
use crate::task::{self, Task};
use crate::video::frame_rate;
use anyhow::{Context, Result, anyhow, ensure};
use axum::Extension;
use axum::extract::{Path, RawQuery, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use rillet_base::lock;
use serde_json::{Value as Json, json};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tempfile::TempPath;
use tokio::io::AsyncReadExt;
use tokio::task::{AbortHandle, spawn_blocking};

/// Beyond this many ended jobs of one key, the oldest is deleted.
const MOST_ENDED_JOBS: usize = 100;
const LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// How long a server that is shutting down waits for a client to fetch a video that has just been finished.
const TIME_TO_FETCH: Duration = Duration::from_secs(5);
const CHUNK_BYTES: u64 = 256 << 10;

struct Job {
    id: String,
    tenant: Tenant,
    /// The video object of the API.
    video: Json,
    file: Option<TempPath>,
    ended_at: Option<Instant>,
    was_fetched: bool,
    work: AbortHandle,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.work.abort();
    }
}

/// In the order of their creation.
#[derive(Default)]
pub struct Jobs(Mutex<Vec<Job>>);

impl Jobs {
    /// Another key's job is not found, just as one that does not exist.
    fn with<T>(&self, tenant: &Tenant, id: &str, body: impl FnOnce(&mut Job) -> T) -> Result<T, ApiError> {
        let found = lock(&self.0).iter_mut().find(|job| job.id == id && job.tenant == *tenant).map(body);
        found.ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "video_not_found", "there is no such video"))
    }

    pub fn expire(&self) {
        lock(&self.0).retain(|job| job.ended_at.is_none_or(|time| time.elapsed() < LIFETIME));
    }

    fn drop_oldest(&self, tenant: &Tenant) {
        let (mut jobs, has_ended) = (lock(&self.0), |job: &&Job| job.tenant == *tenant && job.ended_at.is_some());
        if jobs.iter().filter(has_ended).count() > MOST_ENDED_JOBS {
            let oldest = jobs.iter().filter(has_ended).map(|job| job.ended_at).min();
            jobs.retain(|job| job.tenant != *tenant || Some(job.ended_at) != oldest);
        }
    }

    /// Whether a video is being made, or its client is likely to come for it.
    pub fn are_awaited(&self) -> bool {
        let is_fresh =
            |job: &Job, time: Instant| job.file.is_some() && !job.was_fetched && time.elapsed() < TIME_TO_FETCH;
        lock(&self.0).iter().any(|job| job.ended_at.is_none_or(|time| is_fresh(job, time)))
    }
}

/// A video that has been queued.
struct Order {
    events: Events,
    fps: usize,
    frames: Option<u64>,
    /// The options that the client and the operator gave, and the flags that `rillet video` would also need.
    given: Json,
    flags: Vec<String>,
}

/// The video's length, from `seconds`, `num_frames` or `pixel_frames`, or else the model's usual one.
fn take_length(server: &Server, body: &mut Body, request: &mut task::Request, fps: usize) -> Result<Option<u64>> {
    let seconds = body.take::<Json>("seconds")?.map(|seconds| plain(&seconds).parse::<f64>());
    let timed =
        seconds.transpose().context("`seconds` must be a number")?.map(|seconds| (seconds * fps as f64).round() as u64);
    let lengths: Vec<u64> =
        [timed, body.take("num_frames")?, body.take("pixel_frames")?].into_iter().flatten().collect();
    ensure!(lengths.len() <= 1, "give only one of `seconds`, `num_frames` and `pixel_frames`");
    let task = request.task;
    let usual = [&request.options["pixel_frames"], &task.model["pixel_frames"], task.default("pixel_frames")];
    let frames = lengths.first().copied().or(usual.into_iter().find_map(Json::as_u64));
    let (most, is_stream) = (server.limits.max_frames, task.name == "stream");
    ensure!(frames.is_some() || !is_stream, "this model has no usual length; give `seconds`");
    if let Some(frames) = frames {
        ensure!((1..=most).contains(&frames), "the video would have {frames} frames, and must have from 1 to {most}");
    }
    // The engine stops a stream that takes no length.
    request.set(
        "a length",
        "pixel_frames",
        frames.filter(|_| task.has("pixel_frames") || !(is_stream || lengths.is_empty())),
    )?;
    Ok(frames)
}

fn submit(server: &Server, tenant: &Tenant, mut body: Body) -> Result<Order, ApiError> {
    parameters::check_model(server, body.take::<String>("model")?.as_deref())?;
    let mut request = server.request(Task::video(&server.description).context("this model makes no video")?)?;
    parameters::take_prompt_and_size(&mut body, &mut request)?;
    let fps = frame_rate(&server.description)?;
    if body.take::<f64>("fps")?.is_some_and(|given| given != fps as f64) {
        return Err(anyhow!("`fps` must be the model's frame rate, which is {fps}").into());
    }
    let frames = take_length(server, &mut body, &mut request, fps)?;
    body.take_images("input_reference")?;
    parameters::take_options(server, &mut body, &mut request)?;
    if request.value("inputs").as_array().is_some_and(|inputs| !inputs.is_empty()) {
        return Err(anyhow!("the server takes no input video, so `inputs` must be empty").into());
    }
    let parts: Vec<_> = (0..body.images.len()).map(Part::Image).collect();
    let arguments = SamplerArguments::new(&parameters::for_tenant(&request, tenant), &parts, body.images.into())?;
    let events = server.queue.submit(vec![arguments], Goal::Frames(frames), body.charge)?.remove(0);
    let length = frames.map(|frames| format!("--frames={frames}"));
    let flags = metadata::uploaded_images(parts.len()).into_iter().chain(length).collect();
    // The flag gives the length.
    request.options["pixel_frames"] = Json::Null;
    Ok(Order { events, fps, frames, given: request.options, flags })
}

/// Writes the frames as they come. `report` takes each change to the video object.
async fn write(server: &Server, mut order: Order, report: impl Fn(Json)) -> Result<TempPath, ApiError> {
    let description = order.events.started().await?;
    report(json!({"status": "in_progress", "seed": description["options"]["seed"]}));
    let file = tempfile::Builder::new().prefix("rillet-").suffix(".mp4").tempfile();
    let (file, path) = file.context("cannot make a temporary file").map_err(ApiError::internal)?.into_parts();
    let metadata = server.recorder.record("video", &description, &order.given, order.flags);
    let mut writer = Writer::new(Container::Mp4, Destination::temporary(file, &path), order.fps, None, metadata);
    if let (Some(width), Some(height)) = (description["width"].as_u64(), description["height"].as_u64()) {
        writer.start([width as usize, height as usize])?;
    }
    loop {
        match order.events.next().await? {
            Event::Progress(share) => report(json!({"progress": (100.0 * share).min(99.0) as u64})),
            Event::Frames(block) => {
                report(json!({"size": format!("{}x{}", block.size[0], block.size[1])}));
                let added = spawn_blocking(move || writer.add_frames(&block.frames()).map(|()| writer)).await;
                writer = added.map_err(ApiError::internal)?.map_err(ApiError::internal)?;
            }
            Event::Finished(description) => {
                let finished = spawn_blocking(move || writer.finish_after(Ok(()))).await;
                let frames = finished.map_err(ApiError::internal)?.map_err(ApiError::internal)?;
                report(json!({"seconds": seconds(frames, order.fps), "warnings": description["warnings"]}));
                return Ok(path);
            }
            _ => {}
        }
    }
}

fn seconds(frames: u64, fps: usize) -> String {
    ((1000.0 * frames as f64 / fps as f64).round() / 1000.0).to_string()
}

async fn work(server: Arc<Server>, tenant: Tenant, id: String, order: Order) {
    let report = |changes: Json| {
        let change =
            |job: &mut Job| crate::console::members(&changes).for_each(|(name, value)| job.video[name] = value.clone());
        _ = server.jobs.with(&tenant, &id, change);
    };
    let (outcome, now) = (write(&server, order, report).await, unix_time());
    report(match &outcome {
        Ok(_) => json!({"status": "completed", "progress": 100}),
        Err(error) => json!({"status": "failed", "error": error.to_json()}),
    });
    report(json!({"completed_at": now, "expires_at": now + LIFETIME.as_secs()}));
    _ = server.jobs.with(&tenant, &id, |job| (job.file, job.ended_at) = (outcome.ok(), Some(Instant::now())));
    server.jobs.drop_oldest(&tenant);
}

type Answer = Result<axum::Json<Json>, ApiError>;

pub async fn create(
    State(server): State<Arc<Server>>,
    Extension(tenant): Extension<Tenant>,
    request: Request,
) -> Answer {
    let owner = tenant.clone();
    let order = body::read(&server, request, move |server, body| submit(server, &owner, body)).await?;
    let id = format!("video_{}", random_id().map_err(ApiError::internal)?);
    let [width, height] = ["width", "height"].map(|side| order.given.get(side).unwrap_or(&server.description[side]));
    let video = json!({
        "id": id, "object": "video", "model": server.name, "status": "queued", "progress": 0, "created_at": unix_time(),
        "completed_at": null, "expires_at": null, "error": null, "remixed_from_video_id": null, "prompt": order.given["prompt"],
        "size": (width.is_u64() && height.is_u64()).then(|| format!("{width}x{height}")),
        "seconds": order.frames.map(|frames| seconds(frames, order.fps)),
    });
    // The runtime has one thread, so the work starts only after the job is listed.
    let work = tokio::spawn(work(server.clone(), tenant.clone(), id.clone(), order)).abort_handle();
    lock(&server.jobs.0).push(Job {
        id,
        tenant,
        video: video.clone(),
        file: None,
        ended_at: None,
        was_fetched: false,
        work,
    });
    Ok(axum::Json(video))
}

#[derive(serde::Deserialize)]
struct Query {
    after: Option<String>,
    limit: Option<usize>,
    order: Option<String>,
    variant: Option<String>,
}

fn parse_query(RawQuery(query): RawQuery) -> Result<Query> {
    serde_urlencoded::from_str(&query.unwrap_or_default()).context("the query is not valid")
}

pub async fn list(State(server): State<Arc<Server>>, Extension(tenant): Extension<Tenant>, query: RawQuery) -> Answer {
    let (Query { after, limit, order, .. }, jobs) = (parse_query(query)?, lock(&server.jobs.0));
    let mut own: Vec<_> = jobs.iter().filter(|job| job.tenant == tenant).map(|job| &job.video).collect();
    if order.as_deref() != Some("asc") {
        own.reverse();
    }
    let after =
        after.map(|id| own.iter().position(|video| video["id"] == id).context("`after` is no video of this key"));
    let rest = &own[after.transpose()?.map_or(0, |index| index + 1)..];
    let page = &rest[..limit.unwrap_or(20).min(rest.len())];
    let [first, last] = [page.first(), page.last()].map(|video| video.map(|video| &video["id"]));
    Ok(axum::Json(
        json!({"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": page.len() < rest.len()}),
    ))
}

pub async fn show(
    State(server): State<Arc<Server>>,
    Extension(tenant): Extension<Tenant>,
    Path(id): Path<String>,
) -> Answer {
    server.jobs.with(&tenant, &id, |job| axum::Json(job.video.clone()))
}

/// Also cancels a job that has not ended.
pub async fn delete(
    State(server): State<Arc<Server>>,
    Extension(tenant): Extension<Tenant>,
    Path(id): Path<String>,
) -> Answer {
    server.jobs.with(&tenant, &id, |_| ())?;
    lock(&server.jobs.0).retain(|job| job.id != id);
    Ok(axum::Json(json!({"id": id, "object": "video.deleted", "deleted": true})))
}

pub async fn download(
    State(server): State<Arc<Server>>,
    Extension(tenant): Extension<Tenant>,
    Path(id): Path<String>,
    query: RawQuery,
) -> Result<Response, ApiError> {
    if parse_query(query)?.variant.is_some_and(|variant| variant != "video") {
        return Err(anyhow!("the only `variant` is `video`").into());
    }
    let open = |job: &mut Job| {
        let path = job.file.as_ref().with_context(|| format!("the video has the status {}", job.video["status"]))?;
        job.was_fetched = true;
        std::fs::File::open(path).map_err(ApiError::internal)
    };
    let file = server.jobs.with(&tenant, &id, open)??;
    let length = file.metadata().map_err(ApiError::internal)?.len();
    let chunks = futures_util::stream::try_unfold(tokio::fs::File::from_std(file), |mut file| async move {
        let mut chunk = Vec::new();
        (&mut file).take(CHUNK_BYTES).read_to_end(&mut chunk).await?;
        std::io::Result::Ok((!chunk.is_empty()).then_some((chunk, file)))
    });
    let headers = [(header::CONTENT_TYPE, "video/mp4".to_owned()), (header::CONTENT_LENGTH, length.to_string())];
    Ok((headers, axum::body::Body::from_stream(chunks)).into_response())
}
