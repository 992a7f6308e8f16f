//! From the parameters of OpenAI's API, and those that vLLM-Omni and SGLang add to it, to the options of a task.

use super::Server;
use super::access::Tenant;
use super::body::Body;
use super::error::ApiError;
use crate::console::{items, members};
use crate::setup::{names_a_file, parse_size};
use crate::task::Request;
use anyhow::{Context, Result, bail, ensure};
use axum::http::StatusCode;
use serde_json::{Value as Json, json};
use std::sync::LazyLock;

/// Of a prompt, or of all the messages of a chat.
pub const MOST_TEXT_BYTES: usize = 1 << 20;
/// Of any other option, as JSON.
const MOST_OPTION_BYTES: usize = 64 << 10;
/// Of a float whose schema gives no range. One that overflowed in the network would end all the ranks.
const LARGEST_FLOAT: f64 = 1e6;
pub const MOST_STEPS: u64 = 500;

/// Parameters that other servers have, each with the role of the option that it sets.
const ROLES: [(&str, &str); 7] = [
    ("max_tokens", "max_tokens"),
    ("max_completion_tokens", "max_tokens"),
    ("num_inference_steps", "steps"),
    ("guidance_scale", "guidance"),
    ("flow_shift", "shift"),
    ("negative_prompt", "negative_prompt"),
    ("system_prompt", "system_prompt"),
];
/// Parameters that do not bear on the result.
const IGNORED: [&str; 7] =
    ["user", "metadata", "store", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"];
/// Features that the server lacks, each with the values that do not ask for it. Many clients send those by default.
static NEUTRAL: LazyLock<Json> = LazyLock::new(|| {
    json!({
        "n": [1], "stream": [false], "frequency_penalty": [0, 0.0], "presence_penalty": [0, 0.0], "repetition_penalty": [1, 1.0],
        "logit_bias": [{}], "logprobs": [false], "top_logprobs": [0], "tools": [[]], "tool_choice": ["none", "auto"],
        "modalities": [["text"]], "response_format": [{"type": "text"}], "quality": ["auto", "standard"],
        "background": ["auto", "opaque"], "moderation": ["auto"], "partial_images": [0],
    })
});

/// Refuses a request for another model than the one that is served.
pub fn check_model(server: &Server, name: Option<&str>) -> Result<(), ApiError> {
    match name.filter(|name| *name != server.name && !server.aliases.iter().any(|alias| alias == name)) {
        Some(name) => {
            let message = format!("this server has the model `{}`, and not `{name:.200}`", server.name);
            Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message))
        }
        None => Ok(()),
    }
}

/// Takes `prompt` and `size`, which the routes for images and videos share.
pub fn take_prompt_and_size(body: &mut Body, request: &mut Request) -> Result<()> {
    let prompt: String = body.take("prompt")?.context("`prompt` is required")?;
    ensure!(prompt.len() <= MOST_TEXT_BYTES, "`prompt` has more than {MOST_TEXT_BYTES} bytes");
    request.set("`prompt`", "prompt", Some(prompt))?;
    if let Some(size) = body.take::<String>("size")?.filter(|size| size != "auto") {
        let [width, height] = parse_size(&size).context("`size` is not valid")?;
        request.set("`size`", "width", Some(width))?;
        request.set("`size`", "height", Some(height))?;
    }
    Ok(())
}

/// Whether a client must not give an option: it names a file or holds memory of the server's, or the server sets it.
fn is_reserved(name: &str, spec: &Json) -> bool {
    let is_path = names_a_file(name)
        || ["file", "path", "folder", "dir", "url"].contains(&name.rsplit('_').next().unwrap_or(name));
    let keeps_outputs = name.starts_with("keep_") || name == "trajectory";
    is_path
        || keeps_outputs
        || ["cache_salt", "items"].contains(&name)
        || spec["type"] == "tensor"
        || spec["type"] == "cache"
}

/// Refuses a reserved option at any depth, and gives a form's texts the types of the schema.
fn checked(name: &str, value: Json, spec: &Json, is_form: bool) -> Result<Json> {
    ensure!(!is_reserved(name, spec), "the option `{name}` cannot be given over HTTP");
    let (value, is_form) = match value.as_str().filter(|_| is_form && spec["type"] != "string") {
        Some(text) => (serde_json::from_str(text).unwrap_or(value), false),
        None => (value, is_form),
    };
    match value {
        Json::Array(items) => items.into_iter().map(|item| checked(name, item, &spec["items"], is_form)).collect(),
        Json::Object(fields) => {
            let field =
                |(key, value): (String, Json)| Ok((key.clone(), checked(&key, value, &spec["fields"][&key], is_form)?));
            fields.into_iter().map(field).collect()
        }
        Json::Number(number) if spec["type"] == "float" && spec["max"].is_null() => {
            let is_within = number.as_f64().is_some_and(|number| number.abs() <= LARGEST_FLOAT);
            ensure!(is_within, "the option `{name}` must be from -{LARGEST_FLOAT} to {LARGEST_FLOAT}");
            Ok(number.into())
        }
        value => Ok(value),
    }
}

/// Takes all that is left of the body as options of the request, by their names or by their roles.
pub fn take_options(server: &Server, body: &mut Body, request: &mut Request) -> Result<()> {
    body.refuse_files()?;
    let (task, mut taken) = (request.task, Vec::<(&str, String)>::new());
    for (name, value) in std::mem::take(&mut body.fields) {
        ensure!(value.to_string().len() <= MOST_OPTION_BYTES, "`{name:.200}` has more than {MOST_OPTION_BYTES} bytes");
        let role = ROLES.iter().find(|(alias, role)| name == *alias || name == *role).map(|(_, role)| *role);
        let own = members(&task.schema["options"]).map(|(own, _)| own.as_str()).find(|own| *own == name);
        let Some(option) = own.or(role.and_then(|role| task.role(role))) else {
            refuse_unless_neutral(&name, checked(&name, value, &Json::Null, body.is_form)?, request)?;
            continue;
        };
        let spec = &task.schema["options"][option];
        let value = checked(option, value, spec, body.is_form)?;
        if let Some((_, earlier)) = taken.iter().find(|(set, _)| *set == option && request.options[option] != value) {
            bail!("`{earlier}` and `{name}` both set the option `{option}`; give one of them");
        }
        match role.filter(|_| own.is_none()) {
            Some(role) => request.set_role(&name, role, Some(value))?,
            None => request.options[option] = value,
        }
        taken.push((option, name));
    }
    let [width, height] = ["width", "height"].map(|side| request.options[side].as_f64().unwrap_or(1.0) as u64);
    server.limits.check_size(width, height)?;
    if task.has("seed") && request.options["seed"].is_null() {
        request.options["seed"] = getrandom::u32()?.into();
    }
    Ok(())
}

fn refuse_unless_neutral(name: &str, value: Json, request: &Request) -> Result<()> {
    if let Some(neutral) = NEUTRAL.get(name) {
        ensure!(items(neutral).any(|own| *own == value), "this route supports `{name}` only as {}", neutral[0]);
    } else if !IGNORED.contains(&name) {
        let known = members(&request.task.schema["options"]).map(|(own, _)| own.as_str());
        let near = (name.len() < 100).then(|| rillet_base::nearest_name(name, known)).flatten();
        let hint = near.map_or(String::new(), |near| format!("; did you mean `{near}`?"));
        bail!("{} has no option `{name:.200}`{hint}", request.task.title());
    }
    Ok(())
}

/// The request with the salt that keeps its tenant's prefix cache apart from the others'.
pub fn for_tenant<'a>(request: &Request<'a>, tenant: &Tenant) -> Request<'a> {
    let mut salted = request.clone();
    if request.task.has("cache_salt") {
        salted.options["cache_salt"] = (*tenant.0).into();
    }
    salted
}
