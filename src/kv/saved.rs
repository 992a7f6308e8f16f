//! A cache among an object's state. Its extents are kept as they are, since they decide how attention rounds.

use super::{Kv, Storage, next_generation};
use crate::attention::{Router, packed_bytes};
use crate::context::Context;
use crate::device::Queue;
use rillet_base::{Dtype, Handle, Result, Span, Tensor, Value, ensure, error};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// In state of format 1, the tiles of this attention backend have this many bytes, and end before their means. Zeros in
/// the rest of a tile stand for no mean.
const TILES_WITHOUT_MEANS: (&str, usize) = ("hopper", 2 * 128 * 128 + 128);

/// All of a cache but its content. Saved state holds it.
#[derive(Deserialize, Serialize)]
pub struct KvForm {
    layers: usize,
    heads: usize,
    head_size: usize,
    /// The backend in whose own form the tokens are.
    packed_by: Option<String>,
    /// False in state of format 1.
    #[serde(default)]
    has_means: bool,
    /// The tokens in each extent.
    rows: Vec<usize>,
}

impl From<Kv> for Value {
    fn from(kv: Kv) -> Self {
        let kv = Arc::new(kv);
        Self::Kv(Handle { address: Arc::as_ptr(&kv).addr(), owner: Some(kv) })
    }
}

impl Kv {
    pub fn form(&self) -> KvForm {
        let (&Self { layers, heads, head_size, .. }, packed_by) = (self, self.packer.map(|packer| packer.name.into()));
        let rows = self.extents.iter().map(|extent| extent.count).collect();
        KvForm { layers, heads, head_size, packed_by, has_means: !self.lacks_means, rows }
    }

    /// The memory of each extent, with the layers as its first axis.
    pub fn contents(&self, queue: &Queue) -> Result<Vec<Tensor>> {
        let used = |Storage { count, memory, version }: &Storage| {
            let copy = version.as_ref().map(|version| version.check_out(queue)).transpose()?.flatten();
            let memory = copy.unwrap_or_else(|| (**memory).clone());
            Ok(if self.packer.is_some() { memory } else { memory.slice(2, 0..*count) })
        };
        self.extents.iter().map(used).collect()
    }

    /// A cache whose `contents` have these types and shapes, or else the context's type, and are yet to be filled.
    pub fn with_form(context: &Context, form: &KvForm, contents: &[(Dtype, &[usize])]) -> Result<Self> {
        let &KvForm { layers, heads, head_size, .. } = form;
        let sane = [layers, heads, head_size].iter().chain(&form.rows).all(|side| (1..1 << 31).contains(side));
        ensure!(sane && contents.len() == form.rows.len(), BadFile, "a KV store has an impossible shape");
        let packer = |name: &String| {
            let packer = Router::of(context).packer(context, heads, head_size).filter(|own| own.name == name);
            packer.ok_or_else(|| {
                error!(
                    Unsupported,
                    "its cache is in the 8-bit form of the attention backend `{name}`, which does not run here"
                )
            })
        };
        let packer = form.packed_by.as_ref().map(packer).transpose()?;
        let lacks_means = !form.has_means && form.packed_by.as_deref() == Some(TILES_WITHOUT_MEANS.0);
        let extent = |(&count, &(dtype, shape)): (&usize, &(Dtype, &[usize]))| {
            let fits = match (packer, shape) {
                (Some(packer), &[own, bytes]) => {
                    let [tile, needed] = [(1, 1), (count, heads)]
                        .map(|(rows, heads)| packed_bytes(context, packer, rows, heads, head_size));
                    let covers = match lacks_means {
                        true => {
                            bytes.is_multiple_of(TILES_WITHOUT_MEANS.1)
                                && bytes / TILES_WITHOUT_MEANS.1 >= needed / tile
                        }
                        false => bytes >= needed,
                    };
                    dtype == Dtype::U8 && own == layers && covers
                }
                (None, _) => dtype.is_float() && shape == [layers, 2, count, heads, head_size],
                _ => false,
            };
            ensure!(fits, BadFile, "{dtype} {shape:?} is not {count} rows of its KV store");
            let memory = context.queue.owned(if packer.is_some() { dtype } else { context.precision.dtype }, shape);
            Ok(Storage::new(count, memory.map_err(|error| error.within("the KV cache"))?, None))
        };
        let extents = form.rows.iter().zip(contents).map(extent).collect::<Result<_>>()?;
        let generation = next_generation();
        Ok(Self {
            layers,
            heads,
            head_size,
            split_heads: false,
            rolling: None,
            packer,
            extents,
            generation,
            loaded: true,
            lacks_means,
            user: None,
        })
    }

    /// The extents, in the form that their backend has today.
    fn current_extents(&self, context: &Context) -> Result<Vec<Storage>> {
        let Some(packer) = self.packer.filter(|_| self.lacks_means) else { return Ok(self.extents.clone()) };
        let (short, long) = (TILES_WITHOUT_MEANS.1, packed_bytes(context, packer, 1, 1, self.head_size));
        let lengthen = |extent: &Storage| {
            let tiles = extent.memory.split(1, short);
            let memory = context.queue.owned(Dtype::U8, &[self.layers, tiles.shape()[1] * long])?;
            context.queue.zero(&memory)?;
            context.queue.copy(&tiles, &memory.split(1, long).slice(2, 0..short))?;
            Ok(Storage::new(extent.count, memory, None))
        };
        self.extents.iter().map(lengthen).collect()
    }

    /// Takes the tokens of `saved`, and gives their number.
    pub fn restore(&mut self, context: &Context, saved: &Self) -> Result<usize> {
        let [own, theirs] = [&*self, saved].map(|kv| [kv.layers, kv.heads, kv.head_size]);
        ensure!(own == theirs, BadFile, "a KV store has layers, heads and a head size of {theirs:?}, not {own:?}");
        ensure!(
            saved.packer.is_none() || self.packer.is_some(),
            Unsupported,
            "its cache is in 8 bits, so it loads only with FP8 attention"
        );
        ensure!(
            saved.rolling.is_none() || (self.rolling.is_some() && self.packer.is_some() == saved.packer.is_some()),
            InvalidArgument,
            "a fork of a rolling KV cache must have the same layout"
        );
        self.truncate(0)?;
        (self.loaded, self.generation) = (saved.loaded, next_generation());
        if self.packer.is_some() == saved.packer.is_some() {
            self.extents = saved.current_extents(context)?;
            return self.switch_stream(context).map(|()| self.tokens());
        }
        let all = Span { start: 0, count: saved.tokens() };
        self.reserve(context, all)?;
        for piece in saved.pieces(all)? {
            let rows = [Span { start: piece.first_token, count: piece.tokens.len() }];
            (0..self.layers).try_for_each(|layer| self.store(context, layer, &rows, &saved.view(layer, &piece)?))?;
        }
        Ok(all.count)
    }
}
