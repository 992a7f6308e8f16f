//! The routes, and the guard in front of them.

use super::error::ApiError;
use super::{Server, chat, images, parameters, videos};
use axum::extract::{MatchedPath, Path, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use std::sync::Arc;

/// The one path that needs no key, since a load balancer's probe has none.
const HEALTH_PATH: &str = "/health";

pub fn router(server: Arc<Server>) -> Router {
    let no_route = ApiError::new(StatusCode::NOT_FOUND, "unknown_route", "there is no such route");
    let no_method = ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "unknown_method", "this route has no such method");
    Router::new()
        .route(HEALTH_PATH, get(health))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/images/generations", post(images::generate))
        .route("/v1/images/edits", post(images::edit))
        .route("/v1/videos", post(videos::create).get(videos::list))
        .route("/v1/videos/{id}", get(videos::show).delete(videos::delete))
        .route("/v1/videos/{id}/content", get(videos::download))
        .fallback(no_route)
        .method_not_allowed_fallback(no_method)
        .layer(middleware::from_fn_with_state(server.clone(), guard))
        .with_state(server)
}

/// Checks the site and the key before any body is read, and counts the response.
async fn guard(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let mut admitted = server.access.check_site(request.headers());
    if request.uri().path() != HEALTH_PATH {
        let tenant = admitted.and_then(|()| server.access.tenant(request.headers()));
        admitted = tenant.map(|tenant| drop(request.extensions_mut().insert(tenant)));
    }
    let mut response = match admitted {
        Ok(()) => next.run(request).await,
        Err(refusal) => refusal.into_response(),
    };
    for (name, value) in [(header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CACHE_CONTROL, "no-store")] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    server.metrics.count_response(route.as_ref().map_or("other", MatchedPath::as_str), response.status().as_u16());
    response
}

async fn health(State(server): State<Arc<Server>>) -> Result<Json<Value>, ApiError> {
    if server.queue.is_closed() { Err(ApiError::stopping()) } else { Ok(Json(json!({"status": "ok"}))) }
}

async fn metrics(State(server): State<Arc<Server>>) -> Result<Response, ApiError> {
    let runtime = server.runtime.clone();
    let description = tokio::task::spawn_blocking(move || runtime.describe()).await.map_err(ApiError::internal)?;
    let text = server.metrics.to_text(server.queue.accepted(), &description.map_err(ApiError::internal)?);
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

fn model(server: &Server) -> Value {
    json!({"id": server.name, "object": "model", "created": server.started_at, "owned_by": "rillet"})
}

async fn list_models(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({"object": "list", "data": [model(&server)]}))
}

async fn show_model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Json<Value>, ApiError> {
    parameters::check_model(&server, Some(&name)).map(|()| Json(model(&server)))
}
