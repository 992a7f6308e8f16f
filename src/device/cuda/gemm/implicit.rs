//! The one form in which our own kernels take both operations: an implicit GEMM over a few frames. A plain GEMM is a 1 × 1
//! convolution of an image with one row.

use super::epilogue::as_image;
use crate::device::{Convolution, Epilogue, Matmul};
use rillet_base::{Result, Tensor};
use rillet_kernels::gemm::MAX_FRAMES;

pub(super) struct ImplicitGemm<'a> {
    /// Whether the frames and the weight have had Winograd's transform along time.
    pub winograd: bool,
    /// Each `[H, W, C]`.
    pub frames: &'a [Tensor],
    /// `[O, KT, KH, KW, C]`
    pub weight: &'a Tensor,
    pub out: &'a Tensor,
    /// The padding above the image, and to its left.
    pub padding: [usize; 2],
    pub epilogue: &'a Epilogue,
}

impl ImplicitGemm<'_> {
    /// The frames that have tiles of their own, and the taps in time that a tile runs. Under Winograd's transform, one tile
    /// computes both frames.
    pub fn frames_and_taps(&self) -> [usize; 2] {
        if self.winograd { [1, self.frames.len()] } else { [self.out.shape()[0], self.weight.shape()[1]] }
    }
}

pub(super) fn launch_gemm(request: &Matmul, launch: impl FnOnce(ImplicitGemm) -> Result<()>) -> Result<()> {
    let (Matmul { a, b, out, epilogue, .. }, depth) = (request, request.b.shape()[1]);
    let (frames, weight) = ([as_image(a).at(0, 0)], b.split(1, depth).split(2, depth).split(3, depth));
    launch(ImplicitGemm {
        winograd: false,
        frames: &frames,
        weight: &weight,
        out: &as_image(out),
        padding: [0; 2],
        epilogue,
    })
}

/// Whether a convolution can be an [`ImplicitGemm`].
pub(super) fn is_regular(request: &Convolution) -> bool {
    let (Convolution { stride, pad_before, pad_after, winograd, .. }, [_, taps_t, taps_y, ..]) =
        (request, request.weight.dims::<5>());
    *stride == [1; 3] && pad_before[0] + pad_after[0] == 0 && (taps_t <= 3 || *winograd) && taps_y <= 3
}

/// Computes a regular convolution into `out`, which has the shape of the request's, with as many frames at a time as a launch takes.
pub(super) fn launch_convolution(
    request: &Convolution,
    out: &Tensor,
    launch: impl Fn(ImplicitGemm) -> Result<()>,
) -> Result<()> {
    let (Convolution { weight, pad_before, winograd, epilogue, .. }, frames) = (request, request.frames());
    let (count, padding) = (out.shape()[0], [pad_before[1], pad_before[2]]);
    let past = frames.len() - count;
    (0..count).step_by(MAX_FRAMES - past).try_for_each(|first| {
        let part = first..count.min(first + MAX_FRAMES - past);
        let addend = epilogue.addend.as_ref().map(|addend| addend.slice(0, part.clone()));
        let (frames, out, epilogue) =
            (&frames[first..part.end + past], &out.slice(0, part), &Epilogue { addend, ..epilogue.clone() });
        launch(ImplicitGemm { winograd: *winograd, frames, weight, out, padding, epilogue })
    })
}
