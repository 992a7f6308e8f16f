//! Multi-head self-attention, with optional QK norm, RoPE, a KV cache and sequence parallelism.

use super::attention::norm_and_rope;
use crate::{AttentionConfig, GemmInput, Linear, Loader, Matrices, Norm, Residual, RmsNorm, Rope, TokenShard};
use rillet_sdk::{Attention, Context, Extent, Queries, Result, Splitting, Tensor, abi};

/// The weights of a self-attention sublayer.
#[derive(Clone)]
pub struct SelfAttention {
    q: Linear,
    k: Linear,
    v: Linear,
    o: Linear,
    norm_q: Option<RmsNorm>,
    norm_k: Option<RmsNorm>,
    head_size: usize,
}

/// What self-attention needs to know of a forward pass, beside the tokens themselves.
#[derive(Clone, Copy)]
pub struct SelfAttentionInputs<'a> {
    /// This rank's tokens.
    pub shard: &'a TokenShard,
    /// The RoPE of the queries.
    pub query_rope: Option<&'a Rope>,
    /// The RoPE of the new keys. It differs from the queries' when only some tokens give keys.
    pub key_rope: Option<&'a Rope>,
    /// The keys and values that the queries attend to.
    pub kv: &'a dyn KvSource,
    /// The layer's index, by which a KV cache finds its storage.
    pub layer: usize,
}

impl<'a> SelfAttentionInputs<'a> {
    /// Every token attends to every token of the pass, with no KV cache.
    pub fn new(shard: &'a TokenShard, rope: Option<&'a Rope>) -> Self {
        Self { shard, query_rope: rope, key_rope: rope, kv: &NoKvCache { ranges: None }, layer: 0 }
    }

    fn splitting(&self) -> Splitting<'a> {
        Splitting { channels: self.query_rope.map(|rope| rope.kept_channels), ..self.shard.splitting() }
    }
}

/// Where self-attention's new keys and values go, and which keys and values its queries see. A family with a KV cache
/// implements it; any other uses [`NoKvCache`].
pub trait KvSource {
    /// The place in the cache for this layer's new keys and values, if the projections can write there directly.
    fn target(&self, context: &Context, layer: usize) -> Result<Option<Extent>>;

    /// Takes this rank's `new` keys and values, and computes attention for the `queries`, if there are any.
    fn attend(
        &self,
        context: &Context,
        layer: usize,
        new: &Extent,
        queries: Option<Queries>,
        splitting: Splitting,
    ) -> Result<()>;
}

/// Attention among the tokens of one forward pass.
pub struct NoKvCache<'a> {
    /// A mask: i32 `[tokens, 2]`, the start and the end of the keys that each token sees. Without it each sees all.
    pub ranges: Option<&'a Tensor>,
}

impl KvSource for NoKvCache<'_> {
    fn target(&self, _context: &Context, _layer: usize) -> Result<Option<Extent>> {
        Ok(None)
    }

    fn attend(
        &self,
        context: &Context,
        _layer: usize,
        new: &Extent,
        queries: Option<Queries>,
        splitting: Splitting,
    ) -> Result<()> {
        let Some(Queries { heads, out, out_scales, approximate }) = queries else { return Ok(()) };
        let plain = Attention::new(heads.clone(), vec![new.clone()], out.clone());
        context.attend_split(
            &Attention { ranges: self.ranges.cloned(), out_scales: out_scales.cloned(), approximate, ..plain },
            splitting,
        )
    }
}

impl SelfAttention {
    /// Reads the four projections, which are quantised if the precision asks for it, and any QK norm.
    pub fn load(loader: &Loader, config: &AttentionConfig) -> Result<Self> {
        let ([q, k, v, o], [norm_q, norm_k]) = (config.projection_names, config.norm_names);
        Ok(Self {
            q: config.load_projection(loader, q)?,
            k: config.load_projection(loader, k)?,
            v: config.load_projection(loader, v)?,
            o: config.load_projection(loader, o)?,
            norm_q: config.load_norm(loader, norm_q)?,
            norm_k: config.load_norm(loader, norm_k)?,
            head_size: config.head_size()?,
        })
    }

    /// `SelfAttention(norm(x))`, `[tokens, width]`, for the caller to add to `x`.
    pub fn forward(
        &self,
        context: &Context,
        x: &mut Residual,
        norm: Norm,
        inputs: SelfAttentionInputs,
    ) -> Result<Tensor> {
        let h = self.q.normalized_shared_input(&[&self.k, &self.v], context, x, norm)?;
        let new = self.project_kv(context, &h, inputs)?;
        // The queries are made on demand, so that with several ranks their GEMM overlaps the exchange of keys and values.
        let q = context.activations(h.values.shape())?;
        let make_queries = |context: &Context| {
            self.q.apply_into(context, &h, &q)?;
            norm_and_rope(context, &q, |q| inputs.shard.residual(q), self.norm_q.as_ref(), inputs.query_rope)
        };
        // Once the queries exist nothing reads `h`, so attention may write over it.
        let attended = self.o.attention_output(context, &h)?;
        let queries = Queries {
            heads: &self.by_head(&q),
            out: &self.by_head(&attended.values),
            out_scales: attended.scales.as_ref(),
            approximate: context.wants_fp8(abi::FP8_ATTENTION),
        };
        let splitting = Splitting { make_queries: Some(&make_queries), ..inputs.splitting() };
        inputs.kv.attend(context, inputs.layer, &new, Some(queries), splitting)?;
        self.o.apply_into(context, &attended, &q)?;
        Ok(q)
    }

    /// Only stores the keys and values of `norm(x)` in the KV cache, as the last layer of a pass that fills a cache does.
    pub fn write_kv(&self, context: &Context, x: &mut Residual, norm: Norm, inputs: SelfAttentionInputs) -> Result<()> {
        let h = self.q.normalized_shared_input(&[&self.k, &self.v], context, x, norm)?;
        let new = self.project_kv(context, &h, inputs)?;
        context.check_finite(&new.keys, c"the cache")?;
        inputs.kv.attend(context, inputs.layer, &new, None, inputs.splitting())
    }

    fn project_kv(&self, context: &Context, h: &GemmInput, inputs: SelfAttentionInputs) -> Result<Extent> {
        let h = h.rows(inputs.shard.local_kv_tokens());
        let scratch = || context.activations(h.values.shape()).map(|tokens| self.by_head(&tokens));
        let new =
            inputs.kv.target(context, inputs.layer)?.map_or_else(|| Ok(Extent::new(scratch()?, scratch()?)), Ok)?;
        let [keys, values] = [&new.keys, &new.values].map(|place| place.reshape(h.values.shape()));
        self.v.apply_into(context, &h, &values)?;
        self.k.apply_into(context, &h, &keys)?;
        norm_and_rope(context, &keys, |keys| inputs.shard.keys(keys), self.norm_k.as_ref(), inputs.key_rope)?;
        Ok(new)
    }

    fn by_head(&self, x: &Tensor) -> Tensor {
        x.split(1, self.head_size)
    }
}

impl Matrices for SelfAttention {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        [&mut self.q, &mut self.k, &mut self.v, &mut self.o].map(Linear::matrix).into()
    }
}
