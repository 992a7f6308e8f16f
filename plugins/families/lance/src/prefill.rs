//! Computing the keys and values of a sequence's blocks.

use crate::sequence::{Block, Content};
use crate::variant::Variant;
use rillet_nn::llm::{Fingerprint, KvContext};
use rillet_nn::mot::{BlockKind, MotModel, Prefill, block_labels};
use rillet_sdk::{Context, Result, Tensor};

impl Block<'_> {
    /// Equal labels from the start of two sequences mean equal keys and values.
    pub fn labels(&self) -> Vec<u64> {
        match &self.content {
            Content::Text(ids) => ids.iter().copied().map(u64::from).collect(),
            Content::MovedText(ids) => {
                let fingerprint = Fingerprint::of(&[&self.position.to_le_bytes()]);
                ids.iter().enumerate().map(|(index, id)| fingerprint.label(index, *id, false)).collect()
            }
            Content::Patches { media, resolution, grid, time } => {
                block_labels(&media.fingerprint(&[*resolution, *time]), grid.tokens())
            }
            Content::Latent { input, grid } => block_labels(&input.fingerprint(), grid.tokens()),
        }
    }

    fn kind(&self) -> BlockKind {
        match self.content {
            Content::Text(_) | Content::MovedText(_) => BlockKind::Text,
            Content::Patches { .. } => BlockKind::Patches,
            Content::Latent { .. } => BlockKind::Latent,
        }
    }

    /// Writes the embeddings of the last tokens of a text, or of all of any other block.
    fn embed(&self, context: &Context, model: &Variant, x: &Tensor) -> Result<()> {
        let (count, delimiters @ [open, close]) = (x.shape()[0], model.vocabulary()?.image_delimiters()?);
        match &self.content {
            Content::Text(ids) | Content::MovedText(ids) => model.embed(context, &ids[ids.len() - count..], x),
            Content::Patches { media, resolution, .. } => {
                model.embed(context, &[open], &x.slice(0, 0..1))?;
                model.vision(context)?.encode(context, &media.vit_frames(*resolution)?, &x.slice(0, 1..count - 1))?;
                model.embed(context, &[close], &x.slice(0, count - 1..count))
            }
            Content::Latent { input, grid } => {
                let tokens = input.encode(context, &*model.encoder(context)?)?;
                let embedded = model.generation(context)?.embed(context, *grid, &tokens, 0..count - 2, 0.0, &[])?;
                context.copy(&embedded, &x.slice(0, 0..count - 2))?;
                model.embed(context, &delimiters, &x.slice(0, count - 2..count))
            }
        }
    }
}

/// A context of these blocks. It shares what it has in common with `earlier`, a context of the same model, or with the prefix
/// cache, and only the rest is computed. `salt` is the option `cache_salt`.
pub fn prefill(
    context: &Context,
    model: &Variant,
    blocks: &[Block],
    earlier: Option<&KvContext>,
    salt: Option<&str>,
) -> Result<KvContext> {
    let (_range, labels) = (context.trace(c"append"), blocks.iter().flat_map(Block::labels).collect::<Vec<_>>());
    let mut kv = earlier.map_or_else(|| KvContext::new(context, model.llm().kv_layout()), |kv| kv.fork(context))?;
    // A model's two transformers have one prefix cache, so the salt also tells them apart.
    kv.salt = Some(Fingerprint::of(&[&[model.is_second.into(), salt.is_some().into()], salt.unwrap_or("").as_bytes()]));
    kv.keep_common(context, &labels)?;
    kv.reuse_prefix(context, &labels[kv.token_count()..])?;
    let mut end = 0;
    for block in blocks {
        end += block.token_count();
        let missing = end.saturating_sub(kv.token_count());
        if missing > 0 {
            let positions = &block.positions(model.llm())[block.token_count() - missing..];
            let prefill = Prefill { kind: block.kind(), labels: &labels[end - missing..end], positions };
            prefill.run(context, model, &mut kv, |x| block.embed(context, model, x))?;
            kv.publish_prefix(context)?;
        }
    }
    Ok(kv)
}
