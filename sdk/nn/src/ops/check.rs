//! The checks of an operation's arguments. [`Access`](rillet_sdk::Access) checks their device and permissions; these
//! check everything else that the operation's kernel and its CPU code rely on to stay within the tensors.

use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};
use std::ops::Range;

/// An operation, by the name that its errors give.
#[derive(Clone, Copy)]
pub struct Op(pub &'static str);

impl Op {
    pub fn arg<'a>(self, name: &'static str, tensor: &'a Tensor) -> Argument<'a> {
        Argument { op: self, name, tensor }
    }
}

/// One tensor of an operation. Each method states a requirement, and fails if the tensor does not meet it.
#[derive(Clone, Copy)]
pub struct Argument<'a> {
    op: Op,
    name: &'static str,
    tensor: &'a Tensor,
}

impl Argument<'_> {
    /// `requirement` completes "it must".
    pub fn must(self, holds: bool, requirement: std::fmt::Arguments) -> Result<Self> {
        let Self { op: Op(op), name, tensor } = self;
        ensure!(holds, InvalidArgument, "`{name}` of {op} is {tensor:?}; it must {requirement}");
        Ok(self)
    }

    pub fn dtype(self, dtype: Dtype) -> Result<Self> {
        self.must(self.tensor.dtype() == dtype, format_args!("be {dtype}"))
    }

    pub fn floats(self) -> Result<Self> {
        self.must(self.tensor.dtype().is_float(), format_args!("be f32, bf16, f16 or f64"))
    }

    pub fn floats_or_fp8(self) -> Result<Self> {
        if self.tensor.dtype() == Dtype::Fp8 { Ok(self) } else { self.floats() }
    }

    pub fn shape(self, shape: &[usize]) -> Result<Self> {
        self.must(self.tensor.shape() == shape, format_args!("have the shape {shape:?}"))
    }

    pub fn dense(self) -> Result<Self> {
        self.must(self.tensor.is_dense(), format_args!("be dense"))
    }

    /// Dense, and of this type and shape.
    pub fn exactly(self, dtype: Dtype, shape: &[usize]) -> Result<Self> {
        self.dtype(dtype)?.shape(shape)?.dense()
    }

    /// For a kernel's vector loads. The CPU code needs no alignment.
    pub fn aligned(self, context: &Context, bytes: usize) -> Result<Self> {
        let aligned = context.capabilities().host_memory || self.tensor.data().addr().is_multiple_of(bytes);
        self.must(aligned, format_args!("start at a multiple of {bytes} bytes"))
    }

    /// Its sides, each of which a kernel can count in 32 bits.
    pub fn dims<const RANK: usize>(self) -> Result<[usize; RANK]> {
        self.must(self.tensor.rank() == RANK, format_args!("have {RANK} dimensions"))?;
        self.must(self.tensor.shape().iter().all(|side| *side < 1 << 31), format_args!("have sides below 2^31"))?;
        Ok(self.tensor.dims())
    }

    /// The tensor as `[rows, last axis]`. A matrix may have gaps between its rows; any other tensor must be dense.
    pub fn rows(self) -> Result<Tensor> {
        self.must(self.tensor.rank() > 0, format_args!("have a dimension"))?;
        self.must(self.tensor.is_dense_from(usize::from(self.tensor.rank() == 2)), format_args!("have dense rows"))?;
        let rows = self.tensor.as_rows();
        self.op.arg(self.name, &rows).dims::<2>()?;
        Ok(rows)
    }

    /// For an input that threads read while others write `out`.
    pub fn apart_from(self, out: &Tensor) -> Result<Self> {
        self.must(!may_overlap(self.tensor, out), format_args!("not overlap the output"))
    }

    /// For an input of which each thread reads only the elements that it then writes in `out`.
    pub fn same_or_apart_from(self, out: &Tensor) -> Result<Self> {
        let steps = |x: &Tensor, axis: usize| if x.shape()[axis] == 1 { 0 } else { x.strides()[axis] };
        let same = (self.tensor.data(), self.tensor.dtype().size(), self.tensor.shape())
            == (out.data(), out.dtype().size(), out.shape())
            && (0..out.rank()).all(|axis| steps(self.tensor, axis) == steps(out, axis));
        self.must(same || !may_overlap(self.tensor, out), format_args!("be the output itself, or not overlap it"))
    }
}

/// The addresses from a tensor's lowest byte to its highest.
fn span(tensor: &Tensor) -> Range<isize> {
    let (start, size) = (tensor.data() as isize, tensor.dtype().size() as isize);
    let steps = tensor.shape().iter().zip(tensor.strides()).map(|(side, stride)| (*side as isize - 1) * stride * size);
    steps.fold(start..start + size, |span, step| span.start + step.min(0)..span.end + step.max(0))
}

/// False only if the tensors share no byte: they lie apart, or are different columns of one matrix.
fn may_overlap(a: &Tensor, b: &Tensor) -> bool {
    if a.elements() == 0 || b.elements() == 0 {
        return false;
    }
    let (first, second) = (span(a), span(b));
    if first.end <= second.start || second.end <= first.start {
        return false;
    }
    // The bytes of a row, and from one row to the next.
    let rows = |x: &Tensor| {
        let size = x.dtype().size() as isize;
        (x.rank() == 2 && x.is_dense_from(1)).then(|| (x.shape()[1] as isize * size, x.strides()[0] * size))
    };
    match rows(a).zip(rows(b)) {
        Some(((a_bytes, pitch), (b_bytes, b_pitch))) if pitch == b_pitch && pitch > 0 => {
            let offset = (second.start - first.start).rem_euclid(pitch);
            offset < a_bytes || offset + b_bytes > pitch
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_is_found_for_every_pair_of_blocks_of_a_matrix() {
        let matrix = Tensor::from_f32(vec![0.0; 20], &[4, 5]);
        let runs = |side: usize| (0..side).flat_map(move |start| (start + 1..=side).map(move |end| start..end));
        let blocks: Vec<_> = runs(4).flat_map(|rows| runs(5).map(move |columns| [rows.clone(), columns])).collect();
        let view = |[rows, columns]: &[Range<usize>; 2]| matrix.slice(0, rows.clone()).slice(1, columns.clone());
        for (a, b) in blocks.iter().flat_map(|a| blocks.iter().map(move |b| (a, b))) {
            let shared = [0, 1].iter().all(|axis| a[*axis].start < b[*axis].end && b[*axis].start < a[*axis].end);
            assert_eq!(may_overlap(&view(a), &view(b)), shared, "{a:?} and {b:?}");
        }
    }
}
