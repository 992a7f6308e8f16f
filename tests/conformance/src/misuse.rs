//! Calls of `nn`'s safe operations with arguments that their kernels cannot take. Each must give an error.

use rillet_nn::{
    Experts, GroupNorm, MoeConfig, MoeInputs, Norm, QkNormRope, Quantized, Residual, Rope, TokenSampler, WeightBits,
    combine, distance, exact_gelu, gather, indices, multiply,
};
use rillet_sdk::{Context, Device, Dtype, ErrorKind, Extent, Map, Permission, Result, Span, Tensor, abi};

type Call<'a> = Box<dyn Fn(&[Tensor]) -> Result<()> + 'a>;

/// One operation: arguments that suit it, the index of one that it writes, and the call.
struct Operation<'a> {
    name: &'static str,
    arguments: Vec<Tensor>,
    written: Option<usize>,
    call: Call<'a>,
}

fn operations(context: &Context) -> Result<Vec<Operation<'_>>> {
    let floats = |shape: &[usize]| context.zeros(Dtype::F32, shape);
    let rows = |shape: &[usize]| context.zeros(context.dtype(), shape);
    let numbers = |values: &[i32], shape: &[usize]| context.keep(&indices(values.iter().copied(), shape), Dtype::I32);
    let operation = |name, arguments, written, call| Operation { name, arguments, written, call };
    let mixture = MoeConfig {
        experts: 2,
        top_k: 1,
        width: 16,
        intermediate: 16,
        bits: WeightBits::Whole,
        local_experts: Span { start: 0, count: 2 },
    };
    let experts = Experts::new(context, mixture, |_, which| {
        Quantized::new(context, &rows(&mixture.shapes()[which])?, WeightBits::Whole)
    })?;
    let sampler = TokenSampler::new(context, 2, 8, &[])?;
    Ok(vec![
        operation(
            "combine",
            vec![floats(&[2, 8])?, floats(&[2, 8])?],
            Some(1),
            Box::new(|x| combine(context, &[(1.0, &x[0])], &x[1])),
        ),
        operation(
            "multiply",
            vec![rows(&[2, 8])?, rows(&[2, 8])?],
            Some(0),
            Box::new(|x| multiply(context, &x[0], &x[1])),
        ),
        operation("exact_gelu", vec![rows(&[2, 8])?], Some(0), Box::new(|x| exact_gelu(context, &x[0]))),
        operation(
            "distance",
            vec![floats(&[2, 8])?, floats(&[2, 8])?],
            None,
            Box::new(|x| distance(context, &x[0], &x[1]).map(drop)),
        ),
        operation(
            "gather",
            vec![rows(&[3, 8])?, numbers(&[2, 0], &[2])?, rows(&[2, 8])?],
            Some(2),
            Box::new(|x| gather(context, &x[0], &x[1], &x[2])),
        ),
        operation(
            "add_norm",
            vec![rows(&[2, 8])?, rows(&[2, 8])?, floats(&[8])?, floats(&[2, 4])?, floats(&[1, 4])?, rows(&[2, 8])?],
            Some(0),
            Box::new(|x| {
                let rope = Rope {
                    frame_angles: x[3].clone(),
                    spatial_angles: x[4].clone(),
                    frame_channels: 2,
                    kept_channels: 4,
                };
                let mut residual = Residual::new(x[0].clone());
                residual.add(context, x[1].clone(), None)?;
                residual.normalize_into(context, Norm { rope: Some(&rope), ..Norm::rms(1e-6, &x[2]) }, &x[5])
            }),
        ),
        operation(
            "group_norm",
            vec![rows(&[2, 32])?, floats(&[32])?, floats(&[32])?],
            None,
            Box::new(|x| {
                GroupNorm { weight: x[1].clone(), bias: x[2].clone(), epsilon: 1e-6 }
                    .apply(context, &x[0], false)
                    .map(drop)
            }),
        ),
        operation(
            "qk_norm_rope",
            vec![
                rows(&[1, 48])?,
                numbers(&[0; 4], &[1, 4])?,
                floats(&[1, 16])?,
                floats(&[16])?,
                rows(&[1, 1, 16])?,
                rows(&[1, 1, 16])?,
                rows(&[1, 1, 16])?,
            ],
            Some(6),
            Box::new(|x| {
                let split = QkNormRope {
                    qkv: &x[0],
                    positions: &x[1],
                    angles: &x[2],
                    norms: [&x[3], &x[3]],
                    epsilon: 1e-6,
                    grouped: false,
                    rope_first: false,
                    queries: &x[4],
                    targets: &[Extent::new(x[5].clone(), x[6].clone())],
                };
                split.run(context)
            }),
        ),
        operation(
            "sampling",
            vec![floats(&[2, 8])?, numbers(&[0; 16], &[2, 8])?],
            None,
            Box::new(move |x| sampler.sample(context, &x[0], &x[1])),
        ),
        operation(
            "int4",
            vec![rows(&[2, 128])?],
            None,
            Box::new(|x| Quantized::new(context, &x[0], WeightBits::Four).map(drop)),
        ),
        operation(
            "experts",
            vec![rows(&[2, 16])?, floats(&[2, 2])?, rows(&[2, 16])?, rows(&[2, 16, 16])?],
            Some(2),
            Box::new(move |x| {
                let mut experts = experts.clone();
                *experts.matrices()[1] = x[3].clone();
                experts.add_into(context, MoeInputs { rows: x[0].clone(), fp8_rows: None, logits: x[1].clone() }, &x[2])
            }),
        ),
    ])
}

/// A tensor like `good` on another device. On the CPU it claims to be on a GPU, at an address that faults if it is read.
fn elsewhere(context: &Context, good: &Tensor) -> Result<Tensor> {
    if !good.on_host() {
        return context.to_host(good, good.dtype());
    }
    let (gpu, address) = (Device { kind: abi::DEVICE_CUDA, index: 0 }, std::ptr::without_provenance_mut(256));
    // SAFETY: a CPU runtime has no way to reach a GPU's memory, so nothing may follow the address.
    Ok(unsafe { Tensor::from_raw(address, gpu, good.dtype(), good.shape(), None) })
}

/// The ways to spoil one argument, by name.
fn spoiled(context: &Context, operation: &Operation, index: usize) -> Result<Vec<(&'static str, Tensor)>> {
    let good = &operation.arguments[index];
    let (last, dtype) = (good.rank() - 1, good.dtype());
    let widened = |extra: usize| context.zeros(dtype, &[&good.shape()[..last], &[good.shape()[last] + extra]].concat());
    let mut ways = vec![("device", elsewhere(context, good)?), ("dtype", context.zeros(Dtype::I64, good.shape())?)];
    // `exact_gelu` takes any shape, the logits any vocabulary, and `gather` indices with any stride.
    if !matches!((operation.name, index), ("exact_gelu", _) | ("sampling", 0)) {
        ways.push(("shape", widened(1)?));
    }
    if (operation.name, index) != ("gather", 1) {
        ways.push(("stride", widened(good.shape()[last])?.split(last, 2).at(last + 1, 0)));
    }
    if operation.written == Some(index) {
        ways.push(("permission", good.clone().restricted(Permission::Read)));
    }
    Ok(ways)
}

/// Gives `calls`, the number of bad calls, and `faults`, those that did not end in an error about an argument.
pub fn run(context: &Context) -> Result<Map> {
    let (mut calls, mut faults) = (0usize, Vec::new());
    let mut expect_refusal = |case: String, outcome: Result<()>| {
        calls += 1;
        if !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::InvalidArgument) {
            faults.push(format!("{case}: {outcome:?}"));
        }
    };
    for operation in operations(context)? {
        (operation.call)(&operation.arguments).map_err(|error| error.within(operation.name))?;
        for index in 0..operation.arguments.len() {
            for (way, bad) in spoiled(context, &operation, index)? {
                let mut arguments = operation.arguments.clone();
                arguments[index] = bad;
                expect_refusal(format!("{}, argument {index}, {way}", operation.name), (operation.call)(&arguments));
            }
        }
    }
    let matrix = context.zeros(Dtype::F32, &[3, 8])?;
    let (x, shifted) = (matrix.slice(0, 0..2), matrix.slice(0, 1..3));
    expect_refusal("combine, overlap".into(), combine(context, &[(1.0, &shifted)], &x));
    expect_refusal("multiply, overlap".into(), multiply(context, &x, &shifted));
    expect_refusal("add_norm, overlap".into(), Norm::default().apply(context, &shifted, &x));
    Ok(Map::new().with("calls", calls).with("faults", faults))
}
