//! The texts and pictures that a context holds, read back from its rows. From them an image request makes its three
//! branches, so that a context gives the same picture as the same `items`.

use crate::Bagel;
use crate::items::Item;
use crate::memory::{Memory, is_text};
use rillet_nn::llm::token_of;
use rillet_sdk::{Context, Result, bail, ensure, error};
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    /// It has been through the vision encoder, and not through the VAE.
    SeenPicture,
    EditablePicture,
}

struct Entry {
    kind: Kind,
    rows: Range<usize>,
}

pub struct History<'a> {
    context: &'a Context,
    model: &'a Bagel,
    memory: &'a Memory,
    /// The first rows, if they were imported without `tokens`. They are taken as they are.
    unknown_rows: usize,
    /// All that follows those.
    entries: Vec<Entry>,
}

impl<'a> History<'a> {
    pub fn read(context: &'a Context, model: &'a Bagel, memory: &'a Memory) -> Result<Self> {
        let (labels, [open, close]) = (memory.past.labels(), model.vocabulary()?.text_marks()?.map(u64::from));
        let ends_picture = |row: usize| memory.pictures.binary_search_by_key(&row, |(last, _)| *last).is_ok();
        let starts_entry = |row: &usize| match [labels[row - 1], labels[*row]] {
            [before, own] if is_text(before) && is_text(own) => before == close && own == open,
            [before, own] => is_text(before) || is_text(own) || ends_picture(row - 1),
        };
        let unknown_rows = labels.iter().take_while(|label| **label == 0).count();
        let (mut entries, mut start) = (Vec::new(), unknown_rows);
        while start < labels.len() {
            let end = (start + 1..labels.len()).find(starts_entry).unwrap_or(labels.len());
            // The VAE's block and the vision encoder's have a position each.
            let kind = match labels[start] {
                label if is_text(label) => Kind::Text,
                _ if memory.positions[start] == memory.positions[end - 1] && ends_picture(end - 1) => Kind::SeenPicture,
                _ => Kind::EditablePicture,
            };
            entries.push(Entry { kind, rows: start..end });
            start = end;
        }
        Ok(Self { context, model, memory, unknown_rows, entries })
    }

    fn ids(&self, entry: &Entry) -> Vec<u32> {
        self.memory.past.labels()[entry.rows.clone()].iter().copied().map(token_of).collect()
    }

    /// The entry as an image request with this seed would append it.
    fn item(&self, entry: &Entry, seed: i64) -> Result<Item> {
        if entry.kind == Kind::Text {
            return Ok(Item::Text(self.ids(entry)));
        }
        let found = self.memory.pixels.iter().find(|(last, _)| last + 1 == entry.rows.end);
        let (_, image) = found.ok_or_else(|| {
            error!(
                InvalidArgument,
                "the context's picture at row {} must be encoded again, and its pixels did not come with the context; append it with `for_editing` before the context is exported or saved, and with `think` give `system`",
                entry.rows.start
            )
        })?;
        Ok(Item::Image(image.to_edit(seed).into()))
    }

    /// A fork that has the rows before the entry of this number, and then `items`.
    fn fork_with(&self, number: usize, items: &[Item]) -> Result<Memory> {
        let mut memory = self.memory.fork(self.context)?;
        if let Some(entry) = self.entries.get(number) {
            memory.truncate(self.context, entry.rows.start)?;
        }
        memory.check_room(self.model, items.iter().map(|item| item.rows(self.model)).sum::<Result<_>>()?)?;
        items.iter().try_for_each(|item| item.append_to(self.context, self.model, &mut memory)).map(|()| memory)
    }

    /// The context as an image request builds it: it starts with `system`, and every picture has been through the VAE.
    pub fn for_image_request(&self, system: Option<&[u32]>, seed: i64) -> Result<Memory> {
        let missing = system.filter(|ids| self.entries.first().is_none_or(|first| self.ids(first) != *ids));
        if missing.is_some() && self.unknown_rows > 0 {
            bail!(
                InvalidArgument,
                "`think` puts a system prompt first, and the context was imported without `tokens`; give `system`, which may be empty"
            );
        }
        let stays = |entry: &&Entry| missing.is_none() && entry.kind != Kind::SeenPicture;
        let kept = self.entries.iter().take_while(stays).count();
        let again = self.entries[kept..].iter().map(|entry| self.item(entry, seed));
        let items = missing.map(|ids| Ok(Item::Text(ids.to_vec()))).into_iter().chain(again);
        self.fork_with(kept, &items.collect::<Result<Vec<_>>>()?)
    }

    /// The no-text branch: the context before its last item if that is a text, and else all of it.
    pub fn without_last_text(&self) -> Result<Memory> {
        let ends_in_picture = matches!(self.memory.positions[..], [.., before, last] if before == last);
        ensure!(
            !self.entries.is_empty() || self.unknown_rows == 0 || ends_in_picture,
            InvalidArgument,
            "the context was imported without `tokens`, so its last text cannot be found; give `no_text_context`, or a `prompt`"
        );
        let ends_in_text = self.entries.last().is_some_and(|entry| entry.kind == Kind::Text);
        self.fork_with(self.entries.len() - usize::from(ends_in_text), &[])
    }

    /// The no-image branch: the context's texts alone. None if that is the context itself.
    pub fn without_pictures(&self) -> Result<Option<Memory>> {
        ensure!(
            !self.memory.has_picture(self.unknown_rows),
            InvalidArgument,
            "the context has a picture and was imported without `tokens`, so its texts cannot be read; give them as `no_image_context`"
        );
        let Some(first) = self.entries.iter().position(|entry| entry.kind != Kind::Text) else { return Ok(None) };
        let texts = self.entries[first..].iter().filter(|entry| entry.kind == Kind::Text);
        self.fork_with(first, &texts.map(|entry| Item::Text(self.ids(entry))).collect::<Vec<_>>()).map(Some)
    }
}
