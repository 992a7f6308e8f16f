//! Errors in the form of OpenAI's API.

use crate::console::CONSOLE;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use rillet_rs::abi;
use serde_json::{Value as Json, json};

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into() }
    }

    pub fn busy(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "server_busy", message)
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is shutting down")
    }

    /// A failure that is not the client's. Its cause may name the server's files, so only the log gets that.
    pub fn internal(error: impl Into<anyhow::Error>) -> Self {
        CONSOLE.say(&format!("error: {:#}", error.into()));
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "internal_error",
            "the request failed; the server's log has the cause",
        )
    }

    /// A failure of the library's, or of the work around it.
    pub fn of_model(error: anyhow::Error) -> Self {
        match code_of(&error) {
            Some(abi::ERROR_INVALID_ARGUMENT | abi::ERROR_UNSUPPORTED) => error.into(),
            Some(abi::ERROR_OUT_OF_MEMORY) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "out_of_memory", format!("{error:#}"))
            }
            Some(abi::ERROR_NOT_FINITE) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "not_finite", format!("{error:#}"))
            }
            _ => Self::internal(error),
        }
    }

    pub fn to_json(&self) -> Json {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({"message": self.message, "type": kind, "param": null, "code": self.code})
    }
}

/// The library's `abi::ERROR_*` code, if the error is the library's.
pub fn code_of(error: &anyhow::Error) -> Option<i32> {
    error.downcast_ref::<rillet_rs::Error>().map(|error| error.code)
}

/// A plain error is a fault in the request.
impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", format!("{error:#}"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, axum::Json(json!({"error": self.to_json()}))).into_response();
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
