//! The texts and images that a context holds, read back from its tokens. From them an image request makes its three
//! branches, so that a context gives the same image as the same `items`.

use crate::Bagel;
use crate::cached_context::{CachedContext, is_text};
use crate::items::Item;
use rillet_nn::llm::token_of;
use rillet_nn::mot::MotModel;
use rillet_sdk::{Context, Result, bail, ensure, error};
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    /// An image that has been through the ViT, and not through the VAE.
    VitImage,
    VaeAndVitImage,
}

struct Entry {
    kind: Kind,
    span: Range<usize>,
}

pub struct History<'a> {
    context: &'a Context,
    model: &'a Bagel,
    cached: &'a CachedContext,
    /// How many leading tokens were imported without their ids. They are kept as they are.
    unknown_tokens: usize,
    /// The texts and images after the unknown tokens.
    entries: Vec<Entry>,
}

impl<'a> History<'a> {
    pub fn read(context: &'a Context, model: &'a Bagel, cached: &'a CachedContext) -> Result<Self> {
        let (labels, [open, close]) = (cached.kv.labels(), model.vocabulary()?.text_delimiters()?.map(u64::from));
        let ends_image = |index: usize| cached.images.binary_search_by_key(&index, |(last, _)| *last).is_ok();
        let starts_entry = |index: &usize| match [labels[index - 1], labels[*index]] {
            [before, own] if is_text(before) && is_text(own) => before == close && own == open,
            [before, own] => is_text(before) || is_text(own) || ends_image(index - 1),
        };
        let unknown_tokens = labels.iter().take_while(|label| **label == 0).count();
        let (mut entries, mut start) = (Vec::new(), unknown_tokens);
        while start < labels.len() {
            let end = (start + 1..labels.len()).find(starts_entry).unwrap_or(labels.len());
            // The VAE's block and the vision encoder's have a position each.
            let kind = match labels[start] {
                label if is_text(label) => Kind::Text,
                _ if cached.positions[start] == cached.positions[end - 1] && ends_image(end - 1) => Kind::VitImage,
                _ => Kind::VaeAndVitImage,
            };
            entries.push(Entry { kind, span: start..end });
            start = end;
        }
        Ok(Self { context, model, cached, unknown_tokens, entries })
    }

    fn ids(&self, entry: &Entry) -> Vec<u32> {
        self.cached.kv.labels()[entry.span.clone()].iter().copied().map(token_of).collect()
    }

    /// The entry as an image request with this seed would append it.
    fn item(&self, entry: &Entry, seed: i64) -> Result<Item> {
        if entry.kind == Kind::Text {
            return Ok(Item::Text(self.ids(entry)));
        }
        let found = self.cached.pixels.iter().find(|(last, _)| last + 1 == entry.span.end);
        let (_, image) = found.ok_or_else(|| {
            error!(
                InvalidArgument,
                "the context's image at token {} must be encoded again, and its pixels did not come with the context; append it with `for_editing` before the context is exported or saved, and with `think` give `system`",
                entry.span.start
            )
        })?;
        Ok(Item::Image(image.to_edit(seed).into()))
    }

    /// A fork that has the tokens before the entry of this number, and then `items`.
    fn fork_with(&self, number: usize, items: &[Item]) -> Result<CachedContext> {
        let mut cached = self.cached.fork(self.context)?;
        if let Some(entry) = self.entries.get(number) {
            cached.truncate(self.context, entry.span.start)?;
        }
        cached.check_capacity(self.model, items.iter().map(|item| item.token_count(self.model)).sum::<Result<_>>()?)?;
        items.iter().try_for_each(|item| item.append_to(self.context, self.model, &mut cached)).map(|()| cached)
    }

    /// The context as an image request builds it: it starts with `system`, and every image has been through the VAE.
    pub fn for_image_request(&self, system: Option<&[u32]>, seed: i64) -> Result<CachedContext> {
        let missing = system.filter(|ids| self.entries.first().is_none_or(|first| self.ids(first) != *ids));
        if missing.is_some() && self.unknown_tokens > 0 {
            bail!(
                InvalidArgument,
                "`think` puts a system prompt first, and the context was imported without `tokens`; give `system`, which may be empty"
            );
        }
        let stays = |entry: &&Entry| missing.is_none() && entry.kind != Kind::VitImage;
        let kept = self.entries.iter().take_while(stays).count();
        let again = self.entries[kept..].iter().map(|entry| self.item(entry, seed));
        let items = missing.map(|ids| Ok(Item::Text(ids.to_vec()))).into_iter().chain(again);
        self.fork_with(kept, &items.collect::<Result<Vec<_>>>()?)
    }

    /// The no-text branch: the context before its last item if that is a text, and else all of it.
    pub fn without_last_text(&self) -> Result<CachedContext> {
        let ends_in_image = matches!(self.cached.positions[..], [.., before, last] if before == last);
        ensure!(
            !self.entries.is_empty() || self.unknown_tokens == 0 || ends_in_image,
            InvalidArgument,
            "the context was imported without `tokens`, so its last text cannot be found; give `no_text_context`, or a `prompt`"
        );
        let ends_in_text = self.entries.last().is_some_and(|entry| entry.kind == Kind::Text);
        self.fork_with(self.entries.len() - usize::from(ends_in_text), &[])
    }

    /// The no-image branch: the context's texts alone. None if that is the context itself.
    pub fn without_images(&self) -> Result<Option<CachedContext>> {
        ensure!(
            !self.cached.has_image(self.unknown_tokens),
            InvalidArgument,
            "the context has an image and was imported without `tokens`, so its texts cannot be read; give them as `no_image_context`"
        );
        let Some(first) = self.entries.iter().position(|entry| entry.kind != Kind::Text) else { return Ok(None) };
        let texts = self.entries[first..].iter().filter(|entry| entry.kind == Kind::Text);
        self.fork_with(first, &texts.map(|entry| Item::Text(self.ids(entry))).collect::<Vec<_>>()).map(Some)
    }
}
