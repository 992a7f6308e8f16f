//! Serves the page, and passes its commands to the player one at a time.

use super::player::Command;
use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use std::net::TcpListener;
use std::sync::Arc;
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;

const LONGEST_COMMAND: usize = 64 << 10;
const POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'none'";

type Player = Arc<Mutex<dyn FnMut(Command) -> Result<Bytes> + Send>>;

/// Any user of the machine can reach the port, so every path starts with 128 random bits.
pub fn new_secret() -> Result<String> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

pub fn serve(
    listener: TcpListener,
    secret: String,
    player: impl FnMut(Command) -> Result<Bytes> + Send + 'static,
) -> Result<()> {
    let routes = Router::new()
        .route("/{secret}", get(Redirect::temporary(&format!("/{secret}/"))))
        .route("/{secret}/", get(Html(include_str!("page.html"))))
        .route("/{secret}/page.css", get(([(header::CONTENT_TYPE, "text/css")], include_str!("page.css"))))
        .route("/{secret}/page.js", get(([(header::CONTENT_TYPE, "text/javascript")], include_str!("page.js"))))
        .route("/{secret}/command", post(obey))
        .layer(DefaultBodyLimit::max(LONGEST_COMMAND))
        .layer(middleware::from_fn_with_state(secret, guard))
        .with_state(Arc::new(Mutex::new(player)) as Player);
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build()?;
    runtime.block_on(async { Ok(axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await?) })
}

/// A command whose browser has gone is dropped while it waits for the lock.
async fn obey(State(player): State<Player>, Json(command): Json<Command>) -> Response {
    let mut player = player.lock_owned().await;
    match tokio::task::spawn_blocking(move || player(command)).await {
        Ok(Ok(reply)) => reply.into_response(),
        Ok(Err(error)) => (StatusCode::CONFLICT, format!("{error:#}")).into_response(),
        Err(panic) => (StatusCode::INTERNAL_SERVER_ERROR, panic.to_string()).into_response(),
    }
}

async fn guard(State(secret): State<String>, request: Request, next: Next) -> Response {
    let given = request.uri().path().split('/').nth(1).unwrap_or_default();
    if !bool::from(given.as_bytes().ct_eq(secret.as_bytes())) {
        return (StatusCode::FORBIDDEN, "open the whole address that rillet printed when it started").into_response();
    }
    if !is_from_the_page(request.headers()) {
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

/// Host stops a site whose name leads here, and Origin one that posts here. A tunnel may change the port.
fn is_from_the_page(headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let (name, port) = host.split_once(':').unwrap_or((host, "80"));
    let is_local = (name == "127.0.0.1" || name.eq_ignore_ascii_case("localhost")) && port.parse::<u16>().is_ok();
    is_local && headers.get_all(header::ORIGIN).iter().all(|origin| *origin == format!("http://{host}"))
}
