//! The launch of `kernels/norm/add_norm.cu`.

use super::{AddNorm, NormKind};
use crate::GEMV_ROWS;
use rillet_kernels::norm::{self as kernels, Stages, Table, add_norm};
use rillet_sdk::hadamard::{SIGNS, hadamard_size};
use rillet_sdk::{Context, Result, Tensor, ensure};

/// Enough loads in flight to fill the memory bus, in few enough registers.
const ACCESSES_PER_THREAD: usize = 4;
const BLOCK_THREADS: usize = 128;

pub fn run(context: &Context, pass: &AddNorm) -> Result<()> {
    let AddNorm { x, branch, out, tables, norm, .. } = pass;
    let [rows, width] = x.dims();
    let head_size = norm.rope.map(|rope| rope.frame_angles.shape()[1]);
    let suits = |vector: &usize| {
        let aligned = |tensor: &Tensor| tensor.is_aligned((vector * tensor.dtype().size()).min(16));
        width.is_multiple_of(*vector)
            && head_size.is_none_or(|size| size.is_multiple_of(*vector))
            && pass.matrices().chain(pass.floats()).all(aligned)
    };
    let vector = [8, 4, 2].into_iter().find(suits).unwrap_or(1);
    ensure!(
        vector > 1 || head_size.is_none(),
        InvalidArgument,
        "RoPE needs tensors that are aligned to pairs of channels"
    );
    ensure!(
        vector == 8 || !norm.hadamard,
        InvalidArgument,
        "a Hadamard rotation needs rows that are aligned to 16 bytes"
    );
    // The lanes that hold one rotated block exchange its values.
    let fewest_lanes = hadamard_size(width).filter(|_| norm.hadamard).map_or(1, |size| size / vector);
    let lanes = (width / vector).div_ceil(ACCESSES_PER_THREAD).next_power_of_two().clamp(fewest_lanes, 512);
    let block_rows = (BLOCK_THREADS / lanes).max(1);

    let [bias, gate, scale, shift] = tables.each_ref().map(Option::is_some);
    let (layer, rms, epsilon) = match norm.kind {
        NormKind::None => (false, false, 0.0),
        NormKind::Layer(epsilon) => (true, false, epsilon),
        NormKind::Rms(epsilon) => (false, true, epsilon),
    };
    let stages = Stages {
        bias,
        add: branch.is_some(),
        gate,
        write_out: out.is_some(),
        layer_norm: layer,
        rms_norm: rms,
        write_sum: pass.write_sum,
        scale,
        shift,
        silu: norm.silu,
        rope: head_size.is_some(),
        row_scales: pass.row_stats.is_some(),
        hadamard: norm.hadamard,
    };
    let mut kernel = add_norm()
        .define("X", x.dtype())
        .define("BRANCH", branch.as_ref().unwrap_or(x).dtype())
        .define("OUT", out.as_ref().unwrap_or(x).dtype())
        .define("WIDTH", width)
        .define("VECTOR", vector)
        .define("LANES", lanes)
        .define("STAGES", stages.bits())
        .define("HEAD_SIZE", head_size.unwrap_or(2))
        .shape([rows.div_ceil(block_rows), 1, 1], [lanes, block_rows, 1])
        .early(rows <= GEMV_ROWS);

    let stride = |matrix: Option<&Tensor>| matrix.map_or(0, |matrix| matrix.strides()[0]);
    for matrix in [Some(x), branch.as_ref(), out.as_ref()] {
        kernel = kernel.arg(matrix).arg(stride(matrix));
    }
    kernel = kernel.arg(rows as u32).arg(pass.group_rows as u32).arg(pass.first_row as u32);
    for table in tables.each_ref().map(Option::as_ref) {
        kernel = kernel.arg(Table { data: table.into(), stride: stride(table) });
    }
    let rope = norm.rope.map_or(kernels::Rope::default(), |rope| kernels::Rope {
        frame_angles: (&rope.frame_angles).into(),
        spatial_angles: (&rope.spatial_angles).into(),
        frame_tokens: rope.spatial_angles.shape()[0],
        frame_channels: rope.frame_channels,
        kept_channels: rope.kept_channels,
    });
    kernel = kernel.arg(rope).arg(epsilon).arg(norm.out_scale.map_or(1.0, f32::recip));
    let [scales, l2_norms] = [0, 1].map(|which| pass.row_stats.as_ref().map(|both| &both[which]));
    // SAFETY: `AddNorm::check` has shown that every tensor covers its rows, and `vector` suits their alignment.
    unsafe { context.launch(kernel.arg(scales).arg(l2_norms).arg(SIGNS as u64).arg((SIGNS >> 64) as u64)) }
}
