//! The epilogue of a GEMM or a convolution. `kernels/gemm/epilogue.cuh` is the CUDA version.

use crate::device::{Epilogue, GATED_RUN};
use rillet_base::Tensor;
use rillet_base::math::{exp, gelu_tanh};

pub fn element(tensor: &Tensor, index: &[usize]) -> f32 {
    let mut value = [0.0];
    tensor.read(index, &mut value);
    value[0]
}

/// Adds the run of `from` that starts at `index` to `values`, or with `product` multiplies them by it.
#[inline]
fn merge<const RANK: usize>(values: &mut [f32], from: &Tensor, mut index: [usize; RANK], product: bool) {
    // A decoder's last rows have few channels, and clearing a longer buffer would be most of their time.
    let mut buffer = [0.0; 64];
    for values in values.chunks_mut(buffer.len()) {
        let terms = &mut buffer[..values.len()];
        from.read(&index, terms);
        values
            .iter_mut()
            .zip(terms)
            .for_each(|(value, term)| *value = if product { *value * *term } else { *value + *term });
        index[RANK - 1] += values.len();
    }
}

/// Finishes a piece of one row, which starts at `index` of `out`.
///
/// # Safety
/// No other thread is using that piece.
pub unsafe fn finish<const RANK: usize>(epilogue: &Epilogue, values: &mut [f32], out: &Tensor, index: [usize; RANK]) {
    let (row, column) = (&index[..1], [index[RANK - 1]]);
    let multiply = |values: &mut [f32], factor: f32| values.iter_mut().for_each(|value| *value *= factor);
    epilogue.row_scales.iter().for_each(|scales| multiply(values, element(scales, row)));
    epilogue.column_scales.iter().for_each(|scales| merge(values, scales, column, true));
    epilogue.bias.iter().for_each(|bias| merge(values, bias, column, false));
    if epilogue.gelu {
        values.iter_mut().for_each(|value| *value = gelu_tanh(*value));
    }
    if epilogue.gated {
        let (runs, mut place) = (values.as_chunks::<GATED_RUN>().0, index);
        place[RANK - 1] /= 2;
        for [gates, values] in runs.as_chunks().0 {
            let products: [f32; GATED_RUN] = std::array::from_fn(|i| gates[i] / (1.0 + exp(-gates[i])) * values[i]);
            // SAFETY: the caller's promise.
            unsafe { out.write(&place, &products) };
            place[RANK - 1] += GATED_RUN;
        }
        return;
    }
    match &epilogue.addend {
        Some(addend) if addend.is_dense_from(RANK - 1) => merge(values, addend, index, false),
        Some(addend) => {
            let mut place = index;
            for value in values.iter_mut() {
                *value += element(addend, &place);
                place[RANK - 1] += 1;
            }
        }
        None => {}
    }
    epilogue.out_scales.iter().for_each(|scales| multiply(values, element(scales, row).recip()));
    if epilogue.accumulate {
        merge(values, out, index, false);
    }
    // SAFETY: the caller's promise.
    unsafe { out.write(&index, values) };
}
