//! `/v1/images/generations` and `/v1/images/edits`

use super::access::Tenant;
use super::body::{self, Body};
use super::error::ApiError;
use super::queue::{Event, Events, Goal};
use super::{Server, parameters, unix_time};
use crate::conversation::{Part, SamplerArguments};
use crate::metadata;
use crate::output::{Image, Still};
use crate::task::Task;
use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::Extension;
use axum::extract::{Request, State};
use base64::Engine;
use serde_json::{Value as Json, json};
use std::sync::Arc;

const MOST_IMAGES: i64 = 10;

/// The images of one request, which have been queued.
struct Batch {
    images: Vec<Events>,
    format: (&'static str, Still),
    /// The options that the client and the operator gave, and the number of input images.
    given: Json,
    inputs: usize,
}

/// The number of images, and their format.
fn take_output(body: &mut Body) -> Result<(i64, (&'static str, Still))> {
    let count = body.take("n")?.unwrap_or(1);
    ensure!((1..=MOST_IMAGES).contains(&count), "`n` is {count}, and must be from 1 to {MOST_IMAGES}");
    let delivery = body.take::<String>("response_format")?;
    ensure!(
        delivery.is_none_or(|name| name == "b64_json"),
        "`response_format` must be `b64_json`; the server keeps no images"
    );
    match body.take::<String>("output_format")?.as_deref() {
        None | Some("png") => Ok((count, ("png", Still::Png))),
        Some("jpeg" | "jpg") => Ok((count, ("jpeg", Still::Jpeg))),
        Some(_) => bail!("`output_format` must be `png` or `jpeg`"),
    }
}

fn submit(server: &Server, tenant: &Tenant, mut body: Body, edits: bool) -> Result<Batch, ApiError> {
    parameters::check_model(server, body.take::<String>("model")?.as_deref())?;
    let mut request = server.request(Task::image(&server.description)?)?;
    parameters::take_prompt_and_size(&mut body, &mut request)?;
    let (count, format) = take_output(&mut body)?;
    if edits {
        ["image", "images"].into_iter().try_for_each(|name| body.take_images(name))?;
        body.images.first().context("`image` is required")?;
    }
    if body.fields.contains_key("pixel_frames") {
        return Err(anyhow!("an image has one frame, so it takes no `pixel_frames`").into());
    }
    parameters::take_options(server, &mut body, &mut request)?;
    request.ask_for_one_frame();
    let (parts, images): (Vec<_>, Arc<[_]>) = ((0..body.images.len()).map(Part::Image).collect(), body.images.into());
    let salted = parameters::for_tenant(&request, tenant);
    let sample = |index| SamplerArguments::new(&salted.for_sample(index)?, &parts, images.clone());
    let images =
        server.queue.submit((0..count).map(sample).collect::<Result<_>>()?, Goal::Frames(Some(1)), body.charge)?;
    Ok(Batch { images, format, given: request.options, inputs: parts.len() })
}

/// An image, and the description of its sampler.
async fn receive(mut events: Events) -> Result<(Image, Json), ApiError> {
    let mut image = None;
    loop {
        match events.next().await? {
            Event::Frames(block) => image = Some(Image::first_of(&block.frames())),
            Event::Finished(description) => return Ok((image.expect("the engine checks for a frame"), description)),
            _ => {}
        }
    }
}

async fn respond(
    server: Arc<Server>,
    tenant: Tenant,
    request: Request,
    edits: bool,
) -> Result<axum::Json<Json>, ApiError> {
    let batch = body::read(&server, request, move |server, body| submit(server, &tenant, body, edits)).await?;
    let Batch { images, format: (format, still), given, inputs } = batch;
    let (mut data, mut size) = (Vec::new(), String::new());
    for events in images {
        let (image, description) = receive(events).await?;
        size = format!("{}x{}", image.width, image.height);
        let metadata = server.recorder.record("image", &description, &given, metadata::uploaded_images(inputs));
        let encode = move || still.encode(Some(&image), None, metadata.as_deref());
        let file =
            tokio::task::spawn_blocking(move || encode().map(|file| base64::prelude::BASE64_STANDARD.encode(file)));
        let file = file.await.map_err(ApiError::internal)?.map_err(ApiError::internal)?;
        data.push(
            json!({"b64_json": file, "seed": description["options"]["seed"], "warnings": description["warnings"]}),
        );
    }
    Ok(axum::Json(json!({"created": unix_time(), "data": data, "output_format": format, "size": size})))
}

pub async fn generate(
    State(server): State<Arc<Server>>,
    Extension(tenant): Extension<Tenant>,
    request: Request,
) -> Result<axum::Json<Json>, ApiError> {
    respond(server, tenant, request, false).await
}

pub async fn edit(
    State(server): State<Arc<Server>>,
    Extension(tenant): Extension<Tenant>,
    request: Request,
) -> Result<axum::Json<Json>, ApiError> {
    respond(server, tenant, request, true).await
}
