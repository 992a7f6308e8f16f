//! Serves the page, its stream of frames, its commands and its camera's frames.

use super::address::Address;
use super::audience::Audience;
use super::studio::{Command, Studio};
use crate::http::{is_loopback_name, is_same_site};
use anyhow::{Context, Result};
use axum::body::{Body, Bytes};
use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use image::{ImageFormat, ImageReader, Limits};
use rillet_rs::{Pixels, abi};
use std::convert::Infallible;
use std::io::Cursor;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;

const LONGEST_COMMAND: usize = 64 << 10;
const LARGEST_UPLOAD: usize = 16 << 20;
const LONGEST_INPUT_SIDE: u32 = 4096;
const HEARTBEAT: Duration = Duration::from_millis(500);
/// The one path that needs no secret. It gives the nonce of this run.
const NONCE_PATH: &str = "/nonce";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; media-src blob:; \
                      frame-ancestors 'none'";
const FILES: [(&str, &str, &str); 6] = [
    ("page.css", "text/css", include_str!("page/page.css")),
    ("page.js", "text/javascript", include_str!("page/page.js")),
    ("connection.js", "text/javascript", include_str!("page/connection.js")),
    ("controls.js", "text/javascript", include_str!("page/controls.js")),
    ("input.js", "text/javascript", include_str!("page/input.js")),
    ("screen.js", "text/javascript", include_str!("page/screen.js")),
];

#[derive(Clone)]
struct App {
    studio: Arc<Mutex<Studio>>,
    audience: Arc<Audience>,
}

/// Serves until `stop` is ready.
pub fn serve(
    listener: TcpListener,
    address: Address,
    mut studio: Studio,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    studio.publish()?;
    let app = App { audience: studio.audience.clone(), studio: Arc::new(Mutex::new(studio)) };
    let Address { secret, nonce, key } = address;
    let files = FILES.iter().fold(Router::new(), |routes, (name, kind, text)| {
        routes.route(&format!("/{{secret}}/{name}"), get(([(header::CONTENT_TYPE, *kind)], *text)))
    });
    let routes = files
        .route(NONCE_PATH, get(nonce))
        .route("/{secret}", get(Redirect::temporary(&format!("/{secret}/"))))
        .route("/{secret}/", get(Html(include_str!("page/page.html"))))
        .route("/{secret}/key", get(key))
        .route("/{secret}/watch/{codec}", get(watch))
        .route("/{secret}/command", post(obey).layer(DefaultBodyLimit::max(LONGEST_COMMAND)))
        .route("/{secret}/input/{feeder}", post(input).layer(DefaultBodyLimit::max(LARGEST_UPLOAD)))
        .layer(middleware::from_fn_with_state(secret, guard))
        .with_state(app.clone());
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build()?;
    runtime.block_on(async {
        // A small frame must not wait to be joined with the next.
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|socket| _ = socket.set_nodelay(true));
        tokio::spawn(beat(app));
        tokio::spawn(axum::serve(listener, routes).into_future());
        stop.await;
        Ok(())
    })
}

/// The heartbeat goes on during a slow command, so that a page can tell a busy server from a hung one.
async fn beat(app: App) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        if !app.studio.try_lock().is_ok_and(|mut studio| studio.publish().is_ok()) {
            app.audience.send_status(None);
        }
    }
}

async fn watch(State(app): State<App>, Path((_, codec)): Path<(String, String)>) -> Response {
    let Some(mut messages) = app.audience.admit(codec == "h264") else {
        return (StatusCode::SERVICE_UNAVAILABLE, "too many pages are open; close one").into_response();
    };
    let stream =
        futures_util::stream::poll_fn(move |task| messages.poll_recv(task).map(|next| next.map(Ok::<_, Infallible>)));
    ([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(stream)).into_response()
}

/// A request whose browser has gone is dropped while it waits for the lock.
async fn with_studio<T: IntoResponse + Send + 'static>(
    app: App,
    work: impl FnOnce(&mut Studio) -> Result<T> + Send + 'static,
) -> Response {
    let mut studio = app.studio.lock_owned().await;
    match tokio::task::spawn_blocking(move || work(&mut studio)).await {
        Ok(Ok(reply)) => reply.into_response(),
        Ok(Err(error)) => (StatusCode::CONFLICT, format!("{error:#}")).into_response(),
        Err(panic) => (StatusCode::INTERNAL_SERVER_ERROR, panic.to_string()).into_response(),
    }
}

async fn obey(State(app): State<App>, command: Result<Json<Command>, JsonRejection>) -> Response {
    match command {
        Ok(Json(command)) => with_studio(app, move |studio| studio.obey(command).map(Json)).await,
        Err(refusal) if refusal.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            (refusal.status(), format!("the command has over {LONGEST_COMMAND} bytes; shorten the prompt"))
                .into_response()
        }
        Err(refusal) => refusal.into_response(),
    }
}

/// The body has any number of frames. Each is the time of its capture as an f64, its length as a u32, and a JPEG file.
async fn input(State(app): State<App>, Path((_, feeder)): Path<(String, String)>, body: Bytes) -> Response {
    let feed = move |studio: &mut Studio| {
        let mut rest = &body[..];
        while !rest.is_empty() {
            let parts = rest.split_first_chunk().and_then(|(captured, rest)| {
                let (length, rest) = rest.split_first_chunk()?;
                Some((f64::from_le_bytes(*captured), rest.split_at_checked(u32::from_le_bytes(*length) as usize)?))
            });
            let (captured, (file, later)) = parts.context("an input frame is cut short")?;
            let (mut reader, mut limits) =
                (ImageReader::with_format(Cursor::new(file), ImageFormat::Jpeg), Limits::default());
            (limits.max_image_width, limits.max_image_height) = (Some(LONGEST_INPUT_SIDE), Some(LONGEST_INPUT_SIDE));
            reader.limits(limits);
            let image = reader.decode().context("an input frame cannot be read")?.into_rgb8();
            let (width, height) = (image.width() as usize, image.height() as usize);
            studio.input(&feeder, &Pixels { bytes: &image, format: abi::FORMAT_RGB8, width, height }, captured)?;
            rest = later;
        }
        Ok(())
    };
    with_studio(app, feed).await
}

async fn guard(State(secret): State<String>, request: Request, next: Next) -> Response {
    let given = request.uri().path().split('/').nth(1).unwrap_or_default();
    if !bool::from(given.as_bytes().ct_eq(secret.as_bytes())) && request.uri().path() != NONCE_PATH {
        return (StatusCode::FORBIDDEN, "open the whole address that rillet printed when it started").into_response();
    }
    if !is_same_site(request.headers(), is_loopback_name) {
        return (StatusCode::FORBIDDEN, "only this program's own page, at 127.0.0.1 or localhost, may use it")
            .into_response();
    }
    let mut response = next.run(request).await;
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
