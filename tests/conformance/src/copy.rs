use crate::trial::{Trial, indices};
use rillet_sdk::{Dtype, Result};

/// A shape, the order in which the copy takes its axes, and the padding of the source's and the target's rows.
const CASES: [([usize; 4], [usize; 4], [usize; 2]); 7] = [
    ([1, 1, 1, 1], [0, 1, 2, 3], [0, 0]),
    ([2, 3, 5, 7], [0, 1, 2, 3], [0, 0]),
    ([2, 3, 5, 7], [3, 1, 0, 2], [1, 2]),
    ([3, 17, 2, 64], [2, 0, 1, 3], [8, 0]),
    ([3, 17, 2, 6], [1, 0, 2, 3], [2, 4]),
    ([1, 113, 203, 3], [0, 3, 1, 2], [0, 1]),
    ([5, 1, 257, 128], [0, 1, 2, 3], [0, 8]),
];

pub fn check(trial: &mut Trial) -> Result<()> {
    use Dtype::{Bf16, F16, F32, F64};
    for case @ (shape, axes, [from_padding, to_padding]) in CASES {
        for types @ (from, to) in [(F32, F32), (Bf16, Bf16), (F32, Bf16), (Bf16, F32), (F16, F32), (F64, Bf16)] {
            let values = trial.normal(shape.iter().product(), 100.0);
            let source = trial.upload(from, &shape, from_padding, values.clone())?;
            let turned = source.tensor.permute(&axes);
            let out = trial.output(to, turned.shape(), to_padding)?;
            trial.context.copy(&turned, &out.tensor)?;
            let strides = axes.map(|axis| shape[axis + 1..].iter().product::<usize>());
            let element = |index: [usize; 4]| {
                f64::from(values[index.iter().zip(strides).map(|(index, stride)| index * stride).sum::<usize>()])
            };
            trial.compare((case, types), &out, &indices(turned.dims()).map(element).collect::<Vec<_>>(), 0)?;
        }
    }
    Ok(())
}
