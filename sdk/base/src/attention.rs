//! Attention requests. `rillet_attention` documents the fields.

use crate::{Dtype, Result, Tensor, ensure, ffi};
use rillet_abi::{self as abi, Sequence, Span};

const MAX_HEAD_SIZE: usize = 1024;

/// A place in a backend's own form of keys and values.
#[derive(Clone, Copy, Debug)]
pub struct Packed {
    pub address: usize,
    pub row: usize,
}

#[derive(Clone, Debug)]
pub struct Extent {
    pub keys: Tensor,
    pub values: Tensor,
    pub key_scales: Option<Tensor>,
    pub value_scales: Option<Tensor>,
    pub packed: Option<Packed>,
}

impl Extent {
    pub fn new(keys: Tensor, values: Tensor) -> Self {
        Self { keys, values, key_scales: None, value_scales: None, packed: None }
    }

    pub fn rows(&self) -> usize {
        self.keys.shape()[0]
    }

    /// The C form, which points into `self`.
    pub fn to_abi(&self) -> abi::Extent {
        abi::Extent {
            keys: self.keys.to_abi(),
            values: self.values.to_abi(),
            key_scales: Tensor::optional_to_abi(self.key_scales.as_ref()),
            value_scales: Tensor::optional_to_abi(self.value_scales.as_ref()),
            packed: self.packed.map_or(0, |packed| packed.address) as _,
            packed_row: self.packed.map_or(0, |packed| packed.row),
        }
    }

    /// # Safety
    /// The memory that `raw` describes stays valid while the result is used.
    pub unsafe fn from_abi(raw: &abi::Extent) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            Ok(Self {
                keys: Tensor::from_abi(&raw.keys)?,
                values: Tensor::from_abi(&raw.values)?,
                key_scales: Tensor::from_optional_abi(&raw.key_scales)?,
                value_scales: Tensor::from_optional_abi(&raw.value_scales)?,
                packed: (!raw.packed.is_null()).then_some(Packed { address: raw.packed as usize, row: raw.packed_row }),
            })
        }
    }
}

#[derive(Clone, Debug)]
pub struct Attention {
    pub queries: Tensor,
    pub query_scales: Option<Tensor>,
    pub out: Tensor,
    pub out_scales: Option<Tensor>,
    pub log_sum_exp: Option<Tensor>,
    pub ranges: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub scale: f32,
    pub approximate: bool,
    pub sequences: Vec<Sequence>,
    pub extents: Vec<Extent>,
}

impl Attention {
    /// One sequence with no mask, scaled by `1 / sqrt(head size)`.
    pub fn new(queries: Tensor, extents: Vec<Extent>, out: Tensor) -> Self {
        let [count, _, head_size] = queries.dims();
        let all = Sequence { queries: Span { start: 0, count }, extents: Span { start: 0, count: extents.len() } };
        let scale = (head_size as f32).sqrt().recip();
        let sequences = vec![all];
        Self {
            queries,
            query_scales: None,
            out,
            out_scales: None,
            approximate: false,
            log_sum_exp: None,
            ranges: None,
            bias: None,
            scale,
            sequences,
            extents,
        }
    }

    pub fn extents_of(&self, sequence: &Sequence) -> &[Extent] {
        &self.extents[sequence.extents.start..][..sequence.extents.count]
    }

    pub fn keys_of(&self, sequence: &Sequence) -> usize {
        self.extents_of(sequence).iter().map(Extent::rows).sum()
    }

    /// How many query heads share a key head.
    pub fn group(&self) -> usize {
        self.extents.first().map_or(1, |extent| self.queries.shape()[1] / extent.keys.shape()[1])
    }

    pub fn is_packed(&self) -> bool {
        self.extents.iter().any(|extent| extent.packed.is_some())
    }

    pub fn key_dtype(&self) -> Dtype {
        self.extents.first().map_or(self.queries.dtype(), |extent| extent.keys.dtype())
    }

    /// Every place that may hold a tensor, in a fixed order.
    pub fn tensors(&self) -> impl Iterator<Item = Option<&Tensor>> {
        let optional =
            [&self.query_scales, &self.out_scales, &self.log_sum_exp, &self.ranges, &self.bias].map(Option::as_ref);
        let extents = self.extents.iter().flat_map(|extent| {
            [Some(&extent.keys), Some(&extent.values), extent.key_scales.as_ref(), extent.value_scales.as_ref()]
        });
        [Some(&self.queries), Some(&self.out)].into_iter().chain(optional).chain(extents)
    }

    /// The part of [`Self::validate`] that concerns `out` and its scales. The queries have three axes.
    pub fn validate_output(&self) -> Result<()> {
        let (Self { queries, out, out_scales, .. }, [count, heads, head_size]) = (self, self.queries.dims());
        let (width, group) = (heads * head_size, abi::INT8_BLOCK as usize);
        let (is_laid_out, scales_shape) = match out.dtype() {
            Dtype::F32 | Dtype::Bf16 => (out.rank() == 3 && out.is_dense_from(2), None),
            Dtype::Fp8 => (out.is_dense(), Some(vec![count])),
            Dtype::I8 => {
                (out.is_dense() && out.is_aligned(4) && width.is_multiple_of(group), Some(vec![count, width / group]))
            }
            _ => (false, None),
        };
        let suits = is_laid_out && out.shape() == queries.shape();
        ensure!(suits, InvalidArgument, "the output {out:?} does not suit queries {queries:?}");
        let Some(shape) = scales_shape else {
            ensure!(out_scales.is_none(), InvalidArgument, "only an FP8 or INT8 output has `out_scales`");
            return Ok(());
        };
        let fits = |scales: &Tensor| scales.dtype() == Dtype::F32 && scales.shape() == shape && scales.is_dense();
        ensure!(
            out_scales.as_ref().is_some_and(fits),
            InvalidArgument,
            "the `out_scales` of {out:?} must be dense f32 {shape:?}: {out_scales:?}"
        );
        Ok(())
    }

    /// Refuses whatever the ABI does not call legal.
    pub fn validate(&self) -> Result<()> {
        let queries = &self.queries;
        let operand = |tensor: &Tensor| {
            tensor.rank() == 3
                && tensor.is_dense_from(2)
                && matches!(tensor.dtype(), Dtype::F32 | Dtype::Bf16 | Dtype::Fp8)
        };
        let optional = |tensor: &Option<Tensor>, what: &str, dtype, shape: &[usize], dense: bool| {
            let fits = |x: &Tensor| x.dtype() == dtype && x.shape() == shape && (!dense || x.is_dense());
            ensure!(tensor.as_ref().is_none_or(fits), InvalidArgument, "{what} must be {dtype} {shape:?}: {tensor:?}");
            Ok(())
        };
        ensure!(operand(queries), InvalidArgument, "queries {queries:?} are not [count, heads, dense head]");
        let [count, heads, head_size] = queries.dims();
        ensure!(heads > 0 && (1..=MAX_HEAD_SIZE).contains(&head_size), InvalidArgument, "bad heads in {queries:?}");
        self.validate_output()?;
        ensure!(self.scale.is_finite(), InvalidArgument, "the scale is {}", self.scale);
        optional(&self.query_scales, "query scales", Dtype::F32, &[count, heads], false)?;
        optional(&self.log_sum_exp, "the log-sum-exp", Dtype::F32, &[count, heads], true)?;
        optional(&self.ranges, "ranges", Dtype::I32, &[count, 2], true)?;
        for Extent { keys, values, key_scales, value_scales, .. } in &self.extents {
            let first = &self.extents[0].keys;
            let fits = operand(keys) && operand(values) && keys.shape() == values.shape();
            let alike = fits && keys.shape()[1..] == first.shape()[1..] && keys.shape()[2] == head_size;
            let typed = keys.dtype() == first.dtype() && values.dtype() == first.dtype();
            let grouped = alike && heads.is_multiple_of(keys.shape()[1]);
            ensure!(typed && grouped, InvalidArgument, "keys {keys:?} and values {values:?} do not suit {queries:?}");
            optional(key_scales, "key scales", Dtype::F32, &keys.shape()[..2], false)?;
            optional(value_scales, "value scales", Dtype::F32, &keys.shape()[..2], false)?;
        }
        let mut next = 0usize;
        for Sequence { queries, extents } in &self.sequences {
            let known = extents.start.saturating_add(extents.count) <= self.extents.len();
            ensure!(queries.start == next && known, InvalidArgument, "bad sequence: {queries:?} on {extents:?}");
            next = next.saturating_add(queries.count);
        }
        ensure!(next == count, InvalidArgument, "the sequences hold {next} of {count} queries");
        let longest = self.sequences.iter().map(|sequence| self.keys_of(sequence)).max().unwrap_or(0);
        optional(&self.bias, "the bias", Dtype::F32, &[count, heads, longest], false)
    }

    /// Lends the C form to `body`.
    pub fn with_abi<T>(&self, body: impl FnOnce(&abi::Attention) -> T) -> T {
        let optional = |tensor: &Option<Tensor>| Tensor::optional_to_abi(tensor.as_ref());

        let extents: Vec<_> = self.extents.iter().map(Extent::to_abi).collect();
        body(&abi::Attention {
            size: size_of::<abi::Attention>(),
            queries: self.queries.to_abi(),
            query_scales: optional(&self.query_scales),
            out: self.out.to_abi(),
            out_scales: optional(&self.out_scales),
            approximate: self.approximate.into(),
            log_sum_exp: optional(&self.log_sum_exp),
            ranges: optional(&self.ranges),
            bias: optional(&self.bias),
            scale: self.scale,
            sequences: self.sequences.as_ptr(),
            sequence_count: self.sequences.len(),
            extents: extents.as_ptr(),
            extent_count: extents.len(),
        })
    }

    /// # Safety
    /// `raw` is null or a request whose memory stays valid while the result is used.
    pub unsafe fn from_abi(raw: *const abi::Attention) -> Result<Self> {
        // SAFETY: the caller's promise covers the struct and all that it points to.
        unsafe {
            let raw = ffi::sized(raw, "the attention request")?;

            Ok(Self {
                queries: Tensor::from_abi(&raw.queries)?,
                query_scales: Tensor::from_optional_abi(&raw.query_scales)?,
                out: Tensor::from_abi(&raw.out)?,
                out_scales: Tensor::from_optional_abi(&raw.out_scales)?,
                approximate: raw.approximate != 0,
                log_sum_exp: Tensor::from_optional_abi(&raw.log_sum_exp)?,
                ranges: Tensor::from_optional_abi(&raw.ranges)?,
                bias: Tensor::from_optional_abi(&raw.bias)?,
                scale: raw.scale,
                sequences: ffi::slice(raw.sequences, raw.sequence_count, "sequences")?.to_vec(),
                extents: ffi::slice(raw.extents, raw.extent_count, "extents")?
                    .iter()
                    .map(|raw| Extent::from_abi(raw))
                    .collect::<Result<_>>()?,
            })
        }
    }
}
