use crate::trial::{Operand, Trial, indices, roundings, scale_at, tensor_of};
use rillet_nn::{Duplicate, Upsample};
use rillet_sdk::{Convolution, Dtype, Geometry, Result};

const fn same(padding: [usize; 3]) -> Geometry {
    Geometry { stride: [1; 3], pad_before: padding, pad_after: padding }
}

/// The input, the outputs and the taps, and the geometry.
const CASES: [([usize; 4], [usize; 4], Geometry); 18] = [
    ([1, 1, 1, 1], [1, 1, 1, 1], same([0; 3])),
    ([3, 1, 1, 5], [7, 3, 3, 3], same([0, 1, 1])),
    ([3, 7, 9, 3], [10, 3, 3, 3], same([0, 1, 1])),
    ([6, 5, 13, 48], [64, 3, 3, 3], same([0, 1, 1])),
    ([4, 11, 6, 40], [12, 3, 3, 3], same([0, 1, 1])),
    ([4, 9, 19, 128], [12, 3, 3, 3], same([0, 1, 1])),
    ([3, 17, 18, 64], [256, 3, 3, 3], same([0, 1, 1])),
    ([4, 3, 21, 128], [128, 3, 3, 3], same([0, 1, 1])),
    ([5, 3, 4, 24], [48, 3, 1, 1], same([0; 3])),
    ([2, 9, 7, 16], [264, 1, 2, 2], same([0, 1, 1])),
    ([2, 9, 7, 64], [256, 1, 2, 2], same([0, 1, 1])),
    ([2, 8, 10, 20], [20, 1, 3, 3], Geometry { stride: [1, 2, 2], pad_before: [0; 3], pad_after: [0, 1, 1] }),
    ([2, 13, 9, 200], [72, 1, 3, 3], Geometry { stride: [1, 2, 1], pad_before: [0, 0, 2], pad_after: [0, 1, 0] }),
    ([12, 3, 5, 16], [96, 3, 3, 3], same([0, 1, 1])),
    ([3, 19, 7, 144], [400, 3, 3, 3], same([0, 1, 1])),
    ([3, 4, 4, 16], [16, 3, 3, 3], same([1, 1, 1])),
    ([2, 9, 17, 32], [64, 1, 2, 2], Geometry { stride: [1; 3], pad_before: [0, 0, 1], pad_after: [0, 1, 0] }),
    ([5, 3, 5, 32], [32, 3, 1, 1], Geometry { stride: [2, 1, 1], pad_before: [0; 3], pad_after: [0; 3] }),
];

pub fn check(trial: &mut Trial) -> Result<()> {
    let wide = trial.context.dtype();
    // The input's type, and whether it comes in runs, with a bias and an addend, and into padded rows.
    let variants = [(wide, false), (wide, true), (Dtype::Fp8, true)];
    for case @ ((shape @ [frames, .., channels], [outputs, kt, kh, kw], geometry), (dtype, full)) in
        trial.own(CASES).into_iter().flat_map(|case| variants.map(|variant| (case, variant)))
    {
        if dtype == Dtype::Fp8 && wide == Dtype::F32 {
            continue;
        }
        let (input, weight) =
            (trial.operand(dtype, &shape, 0)?, trial.operand(dtype, &[outputs, kt, kh, kw, channels], 0)?);
        let cut = if full { frames / 2 } else { 0 };
        let inputs: Vec<_> = [0..cut, cut..frames]
            .into_iter()
            .filter(|run| !run.is_empty())
            .map(|run| trial.context.keep(&input.tensor.slice(0, run), dtype))
            .collect::<Result<_>>()?;
        let out_shape = geometry.output_shape(&inputs, &weight.tensor);
        let (out, scales) = (
            trial.output(wide, &out_shape, if full { 8 + outputs % 8 } else { 0 })?,
            trial.scales(dtype == Dtype::Fp8, outputs)?,
        );
        let bias = full.then(|| trial.operand(Dtype::F32, &[outputs], 0)).transpose()?;
        let addend = full.then(|| trial.operand(wide, &out_shape, 3)).transpose()?;
        let plain = Convolution::new(&inputs, &weight.tensor, geometry, &out.tensor);
        trial.context.convolve(Convolution {
            weight_scales: tensor_of(&scales),
            bias: tensor_of(&bias),
            addend: tensor_of(&addend),
            ..plain
        })?;

        let element = |[t, y, x, o]: [usize; 4]| {
            let tap = |(number, offset): (usize, [usize; 3])| {
                let [t, y, x] = [0, 1, 2].map(|axis| {
                    ([t, y, x][axis] * geometry.stride[axis] + offset[axis]).wrapping_sub(geometry.pad_before[axis])
                });
                if t >= shape[0] || y >= shape[1] || x >= shape[2] {
                    return 0.0;
                }
                let (point, taps) = (
                    &input.values[((t * shape[1] + y) * shape[2] + x) * channels..],
                    &weight.values[(o * kt * kh * kw + number) * channels..],
                );
                point[..channels].iter().zip(taps).map(|(a, b)| a * b).sum()
            };
            let added =
                bias.iter().map(|bias| bias.values[o]).chain(addend.iter().map(|addend| addend.at(&[t, y, x, o])));
            indices([kt, kh, kw]).enumerate().map(tap).sum::<f64>() * scale_at(&scales, o) + added.sum::<f64>()
        };
        // A library rounds its sums before the epilogue, and FP8 tensor cores drop bits of them.
        let allowed = roundings(wide) * (1 + usize::from(full)) + usize::from(dtype == Dtype::Fp8);
        trial.compare(case, &out, &indices(out_shape).map(element).collect::<Vec<_>>(), allowed)?;
    }
    Ok(())
}

/// The input, the outputs, and the shortcut's channels, time factor and dropped frames.
const UPSAMPLINGS: [([usize; 4], usize, Option<[usize; 3]>); 6] = [
    ([1, 1, 1, 3], 5, None),
    ([2, 3, 5, 16], 8, None),
    ([1, 4, 3, 10], 10, Some([10, 2, 1])),
    ([4, 5, 7, 32], 32, Some([32, 2, 0])),
    ([3, 2, 9, 24], 24, Some([48, 1, 0])),
    ([2, 7, 19, 64], 64, Some([128, 1, 0])),
];

pub fn check_upsample(trial: &mut Trial) -> Result<()> {
    let (context, dtype) = (trial.context, trial.context.dtype());
    for case @ (shape @ [frames, height, width, channels], outputs, shortcut) in UPSAMPLINGS {
        let (input, bias) = (trial.operand(dtype, &shape, 0)?, trial.operand(Dtype::F32, &[outputs], 0)?);
        let taps = trial.normal(outputs * channels * 9, (9.0 * channels as f32).sqrt().recip());
        let weight = trial.upload(Dtype::F32, &[outputs, channels, 3, 3], 0, taps)?;
        let [source_channels, time_factor, dropped_frames] = shortcut.unwrap_or([1, 1, 0]);
        let source: Operand =
            trial.operand(dtype, &[(frames + dropped_frames) / time_factor, height, width, source_channels], 0)?;
        let duplicate = shortcut.map(|_| Duplicate { source: &source.tensor, time_factor, dropped_frames });
        let result =
            Upsample::new(context, &weight.tensor, bias.tensor.clone())?.apply(context, &input.tensor, duplicate)?;
        let out = trial.output(dtype, result.shape(), 0)?;
        context.copy(&result, &out.tensor)?;

        let element = |[t, y, x, o]: [usize; 4]| {
            let tap = |[c, dy, dx]: [usize; 3]| {
                let [y, x] = [y + dy, x + dx].map(|place| place.wrapping_sub(1) / 2);
                if y < height && x < width { input.at(&[t, y, x, c]) * weight.at(&[o, c, dy, dx]) } else { 0.0 }
            };
            let (time, repeats) = (t + dropped_frames, 4 * time_factor * outputs / source_channels);
            let channel = (((o * time_factor + time % time_factor) * 2 + y % 2) * 2 + x % 2) / repeats;
            let duplicated = shortcut.map_or(0.0, |_| source.at(&[time / time_factor, y / 2, x / 2, channel]));
            indices([channels, 3, 3]).map(tap).sum::<f64>() + bias.values[o] + duplicated
        };
        // The folded weights, the phases and the sum.
        trial.compare(
            case,
            &out,
            &indices([frames, 2 * height, 2 * width, outputs]).map(element).collect::<Vec<_>>(),
            3 * roundings(dtype),
        )?;
    }
    Ok(())
}
