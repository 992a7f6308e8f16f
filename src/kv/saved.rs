//! A cache among an object's state. Its extents are kept as they are, since they decide how attention rounds.

use super::{Kv, Storage, next_generation};
use crate::attention::{Router, packed_bytes};
use crate::context::Context;
use crate::device::Queue;
use rillet_base::{Dtype, Handle, Result, Span, Tensor, Value, ensure, error};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// All of a cache but its content. Saved state holds it.
#[derive(Deserialize, Serialize)]
pub struct KvForm {
    layers: usize,
    heads: usize,
    head_size: usize,
    /// The backend in whose own form the tokens are.
    packed_by: Option<String>,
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
        KvForm { layers, heads, head_size, packed_by, rows: self.extents.iter().map(|extent| extent.count).collect() }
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
        let extent = |(&count, &(dtype, shape)): (&usize, &(Dtype, &[usize]))| {
            let fits = match (packer, shape) {
                (Some(packer), &[own, bytes]) => {
                    dtype == Dtype::U8
                        && own == layers
                        && bytes >= packed_bytes(context, packer, count, heads, head_size)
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
            user: None,
        })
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
            self.extents = saved.extents.clone();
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
