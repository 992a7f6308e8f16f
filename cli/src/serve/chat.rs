//! `/v1/chat/completions`

use super::access::Tenant;
use super::body::{self, Body};
use super::error::ApiError;
use super::parameters::{self, MOST_TEXT_BYTES};
use super::queue::{Event, Events, Goal};
use super::{Server, unix_time};
use crate::conversation::{Part, SamplerArguments};
use crate::http::random_id;
use crate::task::Task;
use anyhow::{Context, Result, anyhow, ensure};
use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use std::convert::Infallible;
use std::sync::Arc;

/// The most texts and images in all the messages of a request.
const MOST_PARTS: usize = 4096;
const MOST_STOPS: usize = 16;
const LONGEST_STOP: usize = 256;

#[derive(Deserialize)]
struct Message {
    role: String,
    content: Json,
}

/// Ends a reply before the first of some texts, even if that comes in pieces.
struct StopTexts {
    stops: Vec<String>,
    /// The end of the reply that may be the start of a stop.
    held: String,
}

impl StopTexts {
    fn take_from(body: &mut Body) -> Result<Self> {
        let stops: Vec<String> = match body.fields.get("stop") {
            Some(Json::String(_)) => body.take("stop")?.into_iter().collect(),
            _ => body.take("stop")?.unwrap_or_default(),
        };
        ensure!(
            stops.len() <= MOST_STOPS && stops.iter().all(|stop| (1..=LONGEST_STOP).contains(&stop.len())),
            "`stop` takes up to {MOST_STOPS} texts, each of 1 to {LONGEST_STOP} bytes"
        );
        Ok(Self { stops, held: String::new() })
    }

    /// Gives the text that can be sent now, and whether a stop has come.
    fn push(&mut self, piece: &str) -> (String, bool) {
        let text = std::mem::take(&mut self.held) + piece;
        if let Some(end) = self.stops.iter().filter_map(|stop| text.find(stop)).min() {
            return (text[..end].into(), true);
        }
        let may_begin_stop = |start: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[*start..]));
        let end = text.char_indices().map(|(start, _)| start).find(may_begin_stop).unwrap_or(text.len());
        self.held = text[end..].into();
        (text[..end].into(), false)
    }
}

/// The system prompt, and the conversation that follows it.
fn take_messages(body: &mut Body) -> Result<(Option<String>, Vec<Part>), ApiError> {
    let messages: Vec<Message> = body.take("messages")?.context("`messages` is required")?;
    let check = |holds: bool, fault: String| if holds { Ok(()) } else { Err(anyhow!(fault)) };
    check(messages.last().is_some_and(|last| last.role == "user"), "the last of `messages` must be the user's".into())?;
    let (mut system, mut parts, mut bytes) = (Vec::new(), Vec::new(), 0);
    for (index, Message { role, content }) in messages.into_iter().enumerate() {
        let pieces =
            if let Json::Array(pieces) = content { pieces } else { vec![json!({"type": "text", "text": content})] };
        check(!pieces.is_empty(), format!("message {index} has no content"))?;
        for piece in pieces {
            let (kind, text) = (piece["type"].as_str().unwrap_or_default(), piece["text"].as_str().map(str::to_owned));
            bytes += text.as_ref().map_or(0, String::len);
            check(bytes <= MOST_TEXT_BYTES, format!("`messages` has more than {MOST_TEXT_BYTES} bytes of text"))?;
            check(system.len() + parts.len() < MOST_PARTS, format!("`messages` has more than {MOST_PARTS} parts"))?;
            match (role.as_str(), kind, text) {
                ("user", "text", Some(text)) => parts.push(Part::User(text)),
                ("user", "image_url", _) => parts.push(Part::Image(body.add_image_url(&piece)?)),
                ("assistant", "text", Some(text)) => match parts.last_mut() {
                    Some(Part::Assistant(earlier)) => earlier.push_str(&text),
                    _ => parts.push(Part::Assistant(text)),
                },
                ("system" | "developer", "text", Some(text)) => {
                    check(parts.is_empty(), format!("message {index} is a system prompt, which must come first"))?;
                    system.push(text);
                }
                _ => {
                    let known = "a `system`, `developer` or `assistant` message has text, and a `user` message text or `image_url`";
                    return Err(anyhow!("message {index} is not supported; {known}").into());
                }
            }
        }
    }
    Ok(((!system.is_empty()).then(|| system.join("\n\n")), parts))
}

/// A reply that has been queued.
struct Reply {
    events: Events,
    stops: StopTexts,
    streams: bool,
    includes_usage: bool,
    /// The sampler's latest description.
    description: Json,
    tokens: u64,
}

fn submit(server: &Server, tenant: &Tenant, mut body: Body) -> Result<Reply, ApiError> {
    parameters::check_model(server, body.take::<String>("model")?.as_deref())?;
    let mut request = server.request(Task::need(&server.description, "text")?)?;
    let (system, parts) = take_messages(&mut body)?;
    request.set_role("a system message", "system_prompt", system)?;
    let (streams, stops) = (body.take("stream")?.unwrap_or(false), StopTexts::take_from(&mut body)?);
    let includes_usage = body.take::<Json>("stream_options")?.is_some_and(|options| options["include_usage"] == true);
    if body.fields.contains_key("prompt") {
        return Err(anyhow!("this route takes `messages`, and no `prompt`").into());
    }
    parameters::take_options(server, &mut body, &mut request)?;
    let arguments = SamplerArguments::new(&parameters::for_tenant(&request, tenant), &parts, body.images.into())?;
    let events = server.queue.submit(vec![arguments], Goal::Reply, body.charge)?.remove(0);
    Ok(Reply { events, stops, streams, includes_usage, description: Json::Null, tokens: 0 })
}

impl Reply {
    /// The next text, and with the last one the reason why the reply has ended.
    async fn next(&mut self) -> Result<(String, Option<&'static str>), ApiError> {
        loop {
            match self.events.next().await? {
                Event::Token(piece) => {
                    self.tokens += 1;
                    let (text, has_stopped) = self.stops.push(&piece);
                    return Ok((text, has_stopped.then_some("stop")));
                }
                Event::Finished(description) => {
                    let reason = if description["finish_reason"] == "length" { "length" } else { "stop" };
                    self.description = description;
                    return Ok((std::mem::take(&mut self.stops.held), Some(reason)));
                }
                _ => {}
            }
        }
    }

    fn usage(&self) -> Json {
        let prompt = self.description["prompt_tokens"].as_u64().unwrap_or(0);
        json!({"prompt_tokens": prompt, "completion_tokens": self.tokens, "total_tokens": prompt + self.tokens})
    }

    async fn whole(mut self, mut completion: Json) -> Result<Response, ApiError> {
        let (mut content, mut reason) = (String::new(), None);
        while reason.is_none() {
            let text;
            (text, reason) = self.next().await?;
            content += &text;
        }
        let message = json!({"role": "assistant", "content": content, "refusal": null});
        completion["choices"] = json!([{"index": 0, "message": message, "finish_reason": reason, "logprobs": null}]);
        (completion["usage"], completion["warnings"]) = (self.usage(), self.description["warnings"].take());
        Ok(axum::Json(completion).into_response())
    }

    /// Server-sent events, with a chunk for each token.
    fn streamed(self, mut heading: Json) -> Response {
        heading["object"] = "chat.completion.chunk".into();
        let chunk = move |choices: Json, usage: Json| {
            let mut chunk = heading.clone();
            (chunk["choices"], chunk["usage"]) = (choices, usage);
            format!("data: {chunk}\n\n")
        };
        let choice = |delta: Json, reason: Option<&str>| json!([{"index": 0, "delta": delta, "finish_reason": reason, "logprobs": null}]);
        let first = chunk(choice(json!({"role": "assistant", "content": ""}), None), Json::Null);
        let rest = stream::unfold(Some((self, chunk)), move |state| async move {
            let (mut reply, chunk) = state?;
            Some(match reply.next().await {
                Ok((text, None)) => (chunk(choice(json!({"content": text}), None), Json::Null), Some((reply, chunk))),
                Ok((text, reason)) => {
                    let delta = if text.is_empty() { json!({}) } else { json!({"content": text}) };
                    let usage = if reply.includes_usage { chunk(json!([]), reply.usage()) } else { String::new() };
                    (chunk(choice(delta, reason), Json::Null) + &usage + "data: [DONE]\n\n", None)
                }
                Err(error) => (format!("data: {}\n\n", json!({"error": error.to_json()})), None),
            })
        });
        let events = axum::body::Body::from_stream(stream::iter([first]).chain(rest).map(Ok::<_, Infallible>));
        // Without the second header, nginx would gather the tokens.
        let headers = [(header::CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
        (headers, events).into_response()
    }
}

pub async fn complete(
    State(server): State<Arc<Server>>,
    Extension(tenant): Extension<Tenant>,
    request: Request,
) -> Result<Response, ApiError> {
    let mut reply = body::read(&server, request, move |server, body| submit(server, &tenant, body)).await?;
    // The headers wait for the start, so that a request that the model refuses gets its own status.
    reply.description = reply.events.started().await?;
    let heading = json!({
        "id": format!("chatcmpl-{}", random_id().map_err(ApiError::internal)?), "object": "chat.completion", "created": unix_time(),
        "model": server.name, "seed": reply.description["options"]["seed"],
    });
    if reply.streams { Ok(reply.streamed(heading)) } else { reply.whole(heading).await }
}

#[cfg(test)]
mod tests {
    use super::StopTexts;

    #[test]
    fn a_stop_is_found_across_pieces_and_a_false_start_is_given_back() {
        let mut stops = StopTexts { stops: vec!["éab".into(), "xx".into()], held: String::new() };
        let pushed = ["1é", "a", "c x", "é", "ab2"].map(|piece| stops.push(piece));
        let expected = [("1", false), ("", false), ("éac ", false), ("x", false), ("", true)];
        assert_eq!(pushed, expected.map(|(text, stops)| (text.to_owned(), stops)));
    }
}
