//! A new request's inputs, and the checks of its options against one another.

use crate::Bagel;
use crate::cache::Cache;
use crate::items::{Item, Preprocessor};
use crate::sizes::check_order;
use rillet_nn::llm::{ControlTokens, check_forced_tokens, warn_unused};
use rillet_nn::mot::{Denoiser, Guidance, MotModel};
use rillet_sdk::{Context, Map, Result, Value, ensure};

/// The system prompt that the model was tuned to plan images with, to the byte: `GEN_THINK_SYSTEM_PROMPT` in
/// `inferencer.py` of <https://github.com/ByteDance-Seed/Bagel> (Apache 2.0).
const THINKING_PROMPT: &str = "You should first think about the planning process in the mind and then generate the image. \n\
    The planning process is enclosed within <think> </think> tags, i.e. <think> planning process here </think> image here";

pub struct Request {
    /// The publisher's system prompt for `think`, which comes even before the context.
    pub thinking_prompt: Option<Vec<u32>>,
    pub system: Option<Item>,
    pub items: Vec<Item>,
    pub negative: Option<Item>,
    /// The size of the last image, in the items or else in the context.
    pub image_size: Option<[usize; 2]>,
    /// The options whose defaults differ for an edit, and that the caller left open.
    pub editing_defaults: Map,
}

/// The publisher's settings for editing. The schema has those for text to image.
fn editing_defaults(options: &Map) -> Map {
    let mut all =
        Map::new().with("cfg_img_scale", 2.0).with("cfg_interval", vec![0.0, 1.0]).with("renorm", "text_channel");
    all.0.retain(|name, _| !options.was_given(name));
    all
}

impl Request {
    pub fn read(
        context: &Context,
        model: &Bagel,
        preprocessor: Preprocessor,
        generates_image: bool,
        options: &Map,
    ) -> Result<Self> {
        check_order(options)?;
        if generates_image { Guidance::check_interval(options) } else { check_forced(model, options) }?;
        let earlier = context.cache_option::<Cache>(options, "context")?.map(|cache| &cache.cached);
        let text = |name, control| {
            let text = options.text(name).filter(|text| !text.is_empty());
            text.map(|text| Item::text(model, text, control).map_err(|error| error.within(format!("`{name}`"))))
                .transpose()
        };
        let system = text("system", ControlTokens::Allowed)?;
        let length = earlier.map_or(0, |cached| cached.token_count());
        let system_tokens = system.as_ref().map_or(Ok(0), |system| system.token_count(model))?;
        model.check_capacity(length, system_tokens)?;
        let items = preprocessor.items(context, model, options, generates_image, length + system_tokens)?;
        let size_of = |item: &Item| if let Item::Image(image) = item { Some(image.sizes.base) } else { None };
        let given_size = items.iter().rev().find_map(size_of);
        let edits = generates_image && (given_size.is_some() || earlier.is_some_and(|cached| cached.has_image(length)));
        let prompt = (options.get("think").is_some() && options.get("system").is_none()).then_some(THINKING_PROMPT);
        Ok(Self {
            thinking_prompt: prompt.map(|text| model.vocabulary()?.block(text, ControlTokens::Allowed)).transpose()?,
            system,
            items,
            negative: text("negative", ControlTokens::read(options))?,
            image_size: given_size.or(earlier.and_then(|cached| cached.image_size())),
            editing_defaults: if edits { editing_defaults(options) } else { Map::new() },
        })
    }

    /// Warns of an image request's options that its other options leave without effect.
    pub fn warn_unused(&self, context: &Context, options: &Map, denoiser: &Denoiser) {
        let unused = |names: &[&str], reason| warn_unused(context, options, names, reason);
        if options.get("think").is_none() {
            unused(&["temperature", "top_k", "top_p", "keep_logits"], "on an image without `think`");
        }
        if denoiser.guidance.branches() == 1 {
            let reason = "while `cfg_text_scale` is 1 or less";
            unused(
                &["negative", "no_text_context", "no_image_context", "cfg_interval", "renorm", "renorm_min"],
                reason,
            );
            if options.float("cfg_img_scale") > Some(1.0) {
                unused(&["cfg_img_scale"], reason);
            }
            return;
        }
        if denoiser.guidance.branches() == 2 {
            unused(&["no_image_context"], "while `cfg_img_scale` is 1 or less");
        }
        if !self.items.is_empty() {
            unused(&["no_text_context"], "beside further items, since the no-text branch then follows from the last");
        }
        if !denoiser.is_ever_guided() {
            context.warn("no step's time lies within `cfg_interval`, so the image has no guidance");
        }
    }
}

fn check_forced(model: &Bagel, options: &Map) -> Result<()> {
    check_forced_tokens(options, "max_tokens")?;
    let (forced, [_, end]) =
        (options.list("forced_tokens").unwrap_or_default(), model.vocabulary()?.text_delimiters()?);
    ensure!(
        !forced.iter().rev().skip(1).filter_map(Value::as_float).any(|id| id == f64::from(end)),
        InvalidArgument,
        "`forced_tokens` goes on after the token {end}, which ends a reply"
    );
    Ok(())
}
