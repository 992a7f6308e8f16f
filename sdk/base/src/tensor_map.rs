//! Tensor maps, which describe a tensor to Hopper's tensor memory accelerator (TMA).

use crate::{Dtype, Result, Tensor, ensure, function_table};
use std::ffi::c_void;

function_table! {
    pub struct TensorMaps {
        fn cuTensorMapEncodeTiled(*mut TensorMap, u32, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32, u32, u32, u32, u32) -> i32;
    }
}

/// A `CUtensorMap`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct TensorMap(pub [u64; 16]);

impl TensorMaps {
    /// Whether a tensor has the alignment and the strides that TMA needs.
    pub fn can_describe(tensor: &Tensor) -> bool {
        let forward = tensor.shape().iter().zip(tensor.strides()).all(|(side, stride)| *side == 1 || *stride > 0);
        let small = tensor.shape().iter().all(|side| (1..1 << 30).contains(side));
        forward && small && tensor.is_dense_from(tensor.rank() - 1) && tensor.is_aligned(16)
    }

    /// A map for loading or storing boxes of a bf16 or 8-bit tensor. A box is 128 bytes of the last axis, swizzled in
    /// shared memory, by `sides` of the other axes.
    pub fn describe(&self, tensor: &Tensor, sides: &[usize]) -> Result<TensorMap> {
        const SWIZZLE_128: u32 = 3;
        const FETCH_256: u32 = 3;
        let (size, rank, mut map) = (tensor.dtype().size(), tensor.rank(), TensorMap::default());
        assert!(Self::can_describe(tensor) && sides.len() + 1 == rank, "no boxes of {sides:?} in {tensor:?}");
        let dtype = if tensor.dtype() == Dtype::Bf16 { 9 } else { 0 };
        let shape: Vec<u64> = tensor.shape().iter().rev().map(|side| *side as u64).collect();
        let step =
            |axis: usize| if tensor.shape()[axis] == 1 { 16 } else { tensor.strides()[axis] as u64 * size as u64 };
        let steps: Vec<u64> = (0..rank - 1).rev().map(step).collect();
        let sides: Vec<u32> = [128 / size].iter().chain(sides.iter().rev()).map(|side| *side as u32).collect();
        // SAFETY: each array has an entry for each axis, but the steps, which lack the dense one.
        #[rustfmt::skip]
        let status = unsafe {
            (self.cuTensorMapEncodeTiled)(
                &mut map, dtype, rank as u32, tensor.data().cast(), shape.as_ptr(), steps.as_ptr(), sides.as_ptr(),
                [1; crate::MAX_RANK].as_ptr(), 0, SWIZZLE_128, FETCH_256, 0,
            )
        };
        ensure!(status == 0, Device, "CUDA cannot describe {tensor:?} as a tensor map (code {status})");
        Ok(map)
    }
}
