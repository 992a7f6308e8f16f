//! A conversation as the options of a task: what `rillet chat` and `rillet serve` make of messages and images.

use crate::console::items;
use crate::task::Request;
use anyhow::{Result, bail, ensure};
use rillet_rs::{Options, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use std::sync::Arc;

#[derive(Clone)]
pub enum Part {
    User(String),
    Assistant(String),
    /// An image of the user's, by its index among the request's images.
    Image(usize),
}

/// The arguments that create a sampler, in a form that can cross to another thread or rank.
#[derive(Clone, Deserialize, Serialize)]
pub struct SamplerArguments {
    pub task: String,
    /// An `image`, at the top or in one of the `items`, is an index into `images`.
    pub options: Json,
    #[serde(skip)]
    pub images: Arc<[Tensor]>,
}

impl SamplerArguments {
    /// The request, with `parts` before its prompt. If it has no prompt, a last text of the user's becomes that.
    pub fn new(request: &Request, mut parts: &[Part], images: Arc<[Tensor]>) -> Result<Self> {
        let (task, mut options) = (request.task, request.options.clone());
        if let (true, [earlier @ .., Part::User(prompt)]) = (options["prompt"].is_null(), parts) {
            (options["prompt"], parts) = (prompt.as_str().into(), earlier);
        }
        let has_roles = task.schema["options"]["items"]["items"]["fields"].get("role").is_some();
        let has_replies = parts.iter().any(|part| matches!(part, Part::Assistant(_)));
        ensure!(has_roles || !has_replies, "{} takes no earlier turns of a conversation", task.title());
        let item = |part: &Part| match part {
            Part::User(text) => json!({"text": text}),
            Part::Assistant(text) => json!({"text": text, "role": "assistant"}),
            Part::Image(index) => json!({"image": index}),
        };
        match parts {
            [] => {}
            _ if task.has("items") => {
                options["items"] = items(&options["items"]).cloned().chain(parts.iter().map(item)).collect()
            }
            [Part::Image(index)] if task.has("image") => options["image"] = (*index).into(),
            _ => {
                let images = if task.has("image") { "at most one image before it" } else { "no image" };
                bail!("{} takes one text, and {images}", task.title())
            }
        }
        Ok(Self { task: task.name.into(), options, images })
    }

    pub fn to_options(&self) -> Result<Options> {
        self.with_images(self.options.clone())
    }

    fn with_images(&self, mut values: Json) -> Result<Options> {
        // Whatever is not an index stays, for the library to judge.
        let mut take = |name, is_ours: &dyn Fn(&Json) -> bool| {
            values.as_object_mut().filter(|all| all.get(name).is_some_and(is_ours))?.remove(name)
        };
        let image = take("image", &|index| index.as_u64().is_some_and(|index| index < self.images.len() as u64));
        let listed = take("items", &|list| items(list).all(Json::is_object) && items(list).next().is_some());
        let mut options = Options::new(&values)?;
        if let Some(index) = image.and_then(|index| index.as_u64()) {
            options = options.with_tensor("image", self.images[index as usize].clone())?;
        }
        for item in listed.iter().flat_map(items) {
            options = options.with_item("items", self.with_images(item.clone())?)?;
        }
        Ok(options)
    }
}
