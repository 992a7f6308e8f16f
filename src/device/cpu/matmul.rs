//! GEMM on the `gemm` crate. Operands of any float type are converted to f32 a panel at a time, so weights stay in
//! their stored type.

use super::panels::{PANEL_WIDTH, pack};
use super::{Threads, epilogue};
use crate::device::Matmul;
use rillet_base::{Dtype, Tensor};
use std::cell::RefCell;
use std::ops::Range;

// A task is one tile of the output. It takes K in slices, so that both panels stay in the cache.
const TILE_ROWS: usize = 516;
const TILE_COLUMNS: usize = 256;
const DEPTH_SLICE: usize = 192;
/// With fewer rows than this, each output is one dot product along K, as in a GEMV.
const FEWEST_ROWS_TO_PACK: usize = 5;
/// Multiply-adds that are worth waking a thread for.
const TASK_WORK: usize = 1 << 22;

thread_local! {
    pub static PANELS: RefCell<[Vec<f32>; 3]> = const { RefCell::new([Vec::new(), Vec::new(), Vec::new()]) };
}

/// Part of an f32 matrix.
#[derive(Clone, Copy)]
pub struct Panel {
    data: *const f32,
    row_stride: isize,
    depth_stride: isize,
}

impl Panel {
    pub fn dense(values: &[f32], depth: usize) -> Self {
        Self { data: values.as_ptr(), row_stride: depth as isize, depth_stride: 1 }
    }

    /// A panel that [`pack`] wrote.
    pub fn packed(values: &[f32]) -> Self {
        Self { data: values.as_ptr(), row_stride: 1, depth_stride: PANEL_WIDTH as isize }
    }

    /// The matrix's own memory if that is f32, else a widened copy in `buffer`.
    fn of(matrix: &Tensor, rows: Range<usize>, depth: Range<usize>, buffer: &mut Vec<f32>) -> Self {
        if matrix.dtype() == Dtype::F32 {
            let data = matrix.address(&[rows.start, depth.start]).cast();
            return Self { data, row_stride: matrix.strides()[0], depth_stride: matrix.strides()[1] };
        }
        if !matrix.is_dense_from(1) {
            let flipped = Self::of(&matrix.permute(&[1, 0]), depth, rows, buffer);
            return Self { data: flipped.data, row_stride: 1, depth_stride: flipped.row_stride };
        }
        let values = sized(buffer, rows.len() * depth.len());
        rows.zip(values.chunks_exact_mut(depth.len())).for_each(|(row, to)| matrix.read(&[row, depth.start], to));
        Self::dense(values, depth.len())
    }

    /// A copy of INT8 groups in `buffer`, times their scales.
    fn of_groups(
        matrix: &Tensor,
        scales: &Tensor,
        rows: Range<usize>,
        depth: Range<usize>,
        buffer: &mut Vec<f32>,
    ) -> Self {
        let (values, columns) = (sized(buffer, rows.len() * depth.len()), matrix.shape()[1] / scales.shape()[1]);
        for (row, to) in rows.zip(values.chunks_exact_mut(depth.len())) {
            matrix.read(&[row, depth.start], to);
            for group in depth.start / columns..depth.end.div_ceil(columns) {
                let [start, end] = [group, group + 1].map(|edge| (edge * columns).clamp(depth.start, depth.end));
                let scale = epilogue::element(scales, &[row, group]);
                to[start - depth.start..end - depth.start].iter_mut().for_each(|value| *value *= scale);
            }
        }
        Self::dense(values, depth.len())
    }
}

pub fn sized(buffer: &mut Vec<f32>, length: usize) -> &mut [f32] {
    buffer.resize((length + 16).max(buffer.len()), 0.0);
    // A vector that straddles two cache lines takes twice as long to load.
    let start = buffer.as_ptr().align_offset(64);
    &mut buffer[start..start + length]
}

/// How an output is cut into tasks. The cut does not depend on the thread count, so neither do the result's bits.
pub struct Tiles {
    whole: [usize; 2],
    tile: [usize; 2],
}

impl Tiles {
    pub fn new(m: usize, max_rows: usize, n: usize) -> Self {
        let mut rows = m.div_ceil(m.div_ceil(max_rows));
        let columns = n.div_ceil(n.div_ceil(TILE_COLUMNS)).next_multiple_of(PANEL_WIDTH);
        while m.div_ceil(rows) * n.div_ceil(columns) < 4 && rows >= 128 {
            rows = rows.div_ceil(2);
        }
        Self { whole: [m, n], tile: [rows, columns] }
    }

    pub fn for_each(&self, threads: &Threads, depth: usize, task: impl Fn(Range<usize>, Range<usize>) + Sync) {
        let Self { whole: [m, n], tile: [rows, columns] } = *self;
        let across = n.div_ceil(columns);
        threads.for_each_run(m.div_ceil(rows) * across, TASK_WORK / (rows * columns * depth), |run| {
            for (top, left) in run.map(|index| (index / across * rows, index % across * columns)) {
                task(top..m.min(top + rows), left..n.min(left + columns));
            }
        });
    }
}

/// Writes `a · bᵀ` to `out`, or with `add` adds it.
///
/// # Safety
/// `a` covers `rows`, and `b` covers `columns`, over `depth`.
pub unsafe fn add_product(
    [a, b]: [Panel; 2],
    [rows, columns, depth]: [usize; 3],
    out: &mut [f32],
    pitch: usize,
    add: bool,
) {
    assert!((rows - 1) * pitch + columns <= out.len());
    // SAFETY: the caller's promise, and the check above.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, columns, depth,
            out.as_mut_ptr(), 1, pitch as isize, add,
            a.data, a.depth_stride, a.row_stride,
            b.data, b.row_stride, b.depth_stride,
            1.0, 1.0, false, false, false, gemm::Parallelism::None,
        )
    };
}

/// Computes `a · bᵀ`, where `a_panel` gives any part of `a`'s `m` rows. `finish` receives each piece of an output row
/// once, with its row and first column.
pub fn multiply(
    threads: &Threads,
    m: usize,
    b: &Tensor,
    a_panel: impl Fn(Range<usize>, Range<usize>, &mut Vec<f32>) -> Panel + Sync,
    finish: impl Fn(usize, usize, &mut [f32]) + Sync,
) {
    let [n, k] = b.dims();
    let slice = k.div_ceil(k.div_ceil(DEPTH_SLICE)).next_multiple_of(16);
    Tiles::new(m, TILE_ROWS, n).for_each(threads, k, |rows, columns| {
        PANELS.with_borrow_mut(|[a_buffer, b_buffer, sums]| {
            let sums = sized(sums, rows.len() * columns.len());
            for start in (0..k).step_by(slice) {
                let depth = start..k.min(start + slice);
                let a = a_panel(rows.clone(), depth.clone(), a_buffer);
                for first in columns.clone().step_by(PANEL_WIDTH) {
                    let part = first..columns.end.min(first + PANEL_WIDTH);
                    let b = if rows.len() >= FEWEST_ROWS_TO_PACK && b.is_dense_from(1) {
                        let panel = sized(b_buffer, PANEL_WIDTH * depth.len());
                        pack(b, part.clone(), depth.clone(), panel);
                        Panel::packed(panel)
                    } else {
                        Panel::of(b, part.clone(), depth.clone(), b_buffer)
                    };
                    let (sides, out) = ([rows.len(), part.len(), depth.len()], &mut sums[first - columns.start..]);
                    // SAFETY: each panel covers its rows over this depth.
                    unsafe { add_product([a, b], sides, out, columns.len(), start > 0) };
                }
            }
            rows.zip(sums.chunks_exact_mut(columns.len())).for_each(|(row, values)| finish(row, columns.start, values));
        });
    });
}

pub fn matmul(threads: &Threads, request: &Matmul) {
    let (Matmul { a, b, out, .. }, mut epilogue) = (request, request.epilogue.clone());
    let (group_scales, epilogue) = (epilogue.row_scales.take_if(|_| request.groups()[0].is_some()), &epilogue);
    let a_panel = |rows, depth, buffer: &mut Vec<f32>| match &group_scales {
        Some(scales) => Panel::of_groups(a, scales, rows, depth, buffer),
        None => Panel::of(a, rows, depth, buffer),
    };
    // SAFETY: each piece of the output is finished once, by one thread.
    let finish = |row, column, values: &mut [f32]| unsafe { epilogue::finish(epilogue, values, out, [row, column]) };
    multiply(threads, a.shape()[0], b, a_panel, finish);
}
