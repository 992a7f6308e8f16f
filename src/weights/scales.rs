//! Quantised files of other tools. A weight takes up the scale that is stored beside it, and what cannot be read is named.

use super::codecs;
use super::comfy::{self, Format};
use super::entry::{Data, Entry};
use crate::device::cpu::Threads;
use rillet_base::{Dtype, Result, Tensor, bail, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

/// How a tensor's name ends, and the format that has such tensors.
const UNREADABLE: [(&str, &str); 10] = [
    ("quantized_weight_values", "NVFP4"),
    (".weight_scale_2", "NVFP4"),
    (".weight_global_scale", "NVFP4"),
    (".bitsandbytes__nf4", "NF4"),
    (".bitsandbytes__fp4", "bitsandbytes' FP4"),
    (".absmax", "NF4"),
    (".SCB", "bitsandbytes' INT8"),
    (".qweight", "GPTQ, AWQ or SVDQuant"),
    (".weight_packed", "compressed-tensors' packed"),
    (".pre_quant_scale", "AWQ-smoothed"),
];
/// In spite of its name, the last is a factor too.
const SCALES: [&str; 3] = ["scale_weight", "weight_scale", "weight_scale_inv"];
/// These are for rounding a layer's input, or describe the file.
const WITHOUT_EFFECT: [&str; 4] = ["scale_input", "input_scale", comfy::TENSOR_NAME, MARK];
const MARK: &str = "scaled_fp8";
/// The side of the blocks that share a scale, where they do not divide the weight.
const USUAL_BLOCK: usize = 128;

fn last_part(name: &str) -> &str {
    name.rsplit(['.', '/']).next().unwrap_or(name)
}

/// The rows and columns of a weight, and of the blocks that share a scale.
fn blocks(weight: &[usize], scales: &[usize]) -> Option<[[usize; 2]; 2]> {
    let matrix = |shape: &[usize]| [shape.first().copied().unwrap_or(1), shape.iter().skip(1).product()];
    let (sides, counts) = (matrix(weight), matrix(scales));
    let block = |axis: usize| {
        let (side, count) = (sides[axis], counts[axis]);
        let usual = (side.div_ceil(USUAL_BLOCK) == count).then_some(USUAL_BLOCK);
        usual.or(side.checked_div(count).filter(|block| *block > 0 && block * count == side))
    };
    Some([sides, [block(0)?, block(1)?]])
}

/// Scales the elements of a weight of this `shape`, from `first` on.
pub fn apply(threads: &Threads, shape: &[usize], scales: &Tensor, first: usize, values: &mut [f32]) {
    let [[_, columns], [height, width]] = blocks(shape, scales.shape()).expect("`fold` checked it");
    let (scales, across) = (scales.as_slice::<f32>(), columns.div_ceil(width));
    let Ok(()) = threads.try_for_each_chunk(values, 1 << 16, |start, mut chunk| {
        let mut place = first + start;
        while !chunk.is_empty() {
            let (row, column) = (place / columns, place % columns);
            let (run, rest) = chunk.split_at_mut(chunk.len().min(width - column % width).min(columns - column));
            run.iter_mut().for_each(|value| *value *= scales[row / height * across + column / width]);
            (place, chunk) = (place + run.len(), rest);
        }
        Ok::<(), Infallible>(())
    });
}

fn is_fp8(entry: &Entry) -> bool {
    entry.dtype == Ok(Dtype::Fp8) || matches!(entry.data, Data::Coded(_, codec) if codec.elements == 1)
}

/// The integers of an INT8 weight as floats, if the weight and its scales fit their description.
fn int8_values(name: &str, entry: Entry, scales: Option<&Entry>, rotation: Option<usize>) -> Result<Entry> {
    let (Data::Dense(place), Ok(Dtype::I8), shape) = (entry.data, entry.dtype, entry.shape) else {
        bail!(BadFile, "`{name}` is described as INT8, but is not stored as safetensors' I8");
    };
    let Some(Entry { shape: scales, .. }) = scales else {
        bail!(BadFile, "`{name}` is in INT8, and lacks its `{}`", SCALES[1]);
    };
    ensure!(
        scales.iter().enumerate().all(|(axis, side)| *side == 1 || axis == 0 && Some(side) == shape.first()),
        BadFile,
        "`{name}` {shape:?} has scales {scales:?}; INT8 needs one for the tensor, or one for each row"
    );
    if let Some(group) = rotation {
        ensure!(
            matches!(shape[..], [_, columns] if columns.is_multiple_of(group)),
            BadFile,
            "`{name}` {shape:?} is not a matrix whose columns fill groups of its `convrot_groupsize`, {group}"
        );
    }
    Entry::coded(place, &codecs::INT8, shape)
}

/// Whether the scales of a weight are those of square blocks with this side.
fn has_blocks_of(side: usize, weight: &[usize], scales: &[usize]) -> bool {
    blocks(weight, scales)
        .is_some_and(|[whole, block]| (0..2).all(|axis| block[axis].min(whole[axis]) == side.min(whole[axis])))
}

/// Afterwards every FP8 tensor, and every INT8 weight of ComfyUI's, reads as the floats that it stands for.
/// `comfy_headers` has each shard's value of [`comfy::HEADER_KEY`].
pub fn fold(mut entries: BTreeMap<String, Entry>, comfy_headers: &BTreeSet<String>) -> Result<BTreeMap<String, Entry>> {
    let found =
        |(ending, format): &(&str, &'static str)| Some((entries.keys().find(|name| name.ends_with(ending))?, *format));
    if let Some((name, format)) = UNREADABLE.iter().find_map(found) {
        bail!(Unsupported, "it holds {format} weights, such as `{name}`; use a file in BF16, F16, F32, FP8 or GGUF");
    }
    let formats = comfy::formats(&entries, comfy_headers)?;
    let has_scales = entries.keys().map(|name| last_part(name)).any(|part| part == MARK || SCALES.contains(&part));
    entries.retain(|name, _| !WITHOUT_EFFECT.contains(&last_part(name)));
    let names: Vec<String> = entries.keys().cloned().collect();
    for name in names {
        let Some(mut entry) = entries.remove(&name) else { continue };
        let module = name.strip_suffix("weight").filter(|_| last_part(&name) == "weight");
        let scales =
            module.and_then(|module| SCALES.iter().find_map(|scale| entries.remove(&format!("{module}{scale}"))));
        if let (Some(module), None, true) = (module, &scales, is_fp8(&entry) && entry.shape.len() == 2) {
            let mut beside = entries.range(module.to_owned()..).map_while(|(other, _)| other.strip_prefix(module));
            let unknown = beside.any(|other| other.contains("scale") && !other.contains('.'));
            ensure!(
                !has_scales && !unknown,
                BadFile,
                "`{name}` is in FP8, and lacks its `{}` or `{}`",
                SCALES[0],
                SCALES[1]
            );
        }
        if entry.dtype == Ok(Dtype::Fp8) {
            entry = match entry.data {
                Data::Dense(place) => Entry::coded(place, &codecs::E4M3, entry.shape)?,
                _ => Entry::unreadable("FP8 that is not dense".into(), entry.shape)?,
            };
        }
        let mut rotation = None;
        match (formats.get(&name), &scales) {
            (Some(Format::Int8 { rotation: described }), _) => {
                rotation = *described;
                entry = int8_values(&name, entry, scales.as_ref(), rotation)?;
            }
            (Some(Format::Fp8 { block: Some(side) }), Some(scales)) => ensure!(
                has_blocks_of(*side, &entry.shape, &scales.shape),
                Unsupported,
                "`{name}` {:?} has scales {:?}, which cannot be read with its `group_size`, {side}",
                entry.shape,
                scales.shape
            ),
            (None, Some(_)) if entry.dtype == Ok(Dtype::I8) => bail!(
                Unsupported,
                "`{name}` is in INT8, and no `{}` or `{}` says whether it is rotated",
                comfy::TENSOR_NAME,
                comfy::HEADER_KEY
            ),
            _ => {}
        }
        if let Some(scales) = scales {
            let floats = |entry: &Entry| entry.dtype.as_ref().is_ok_and(|dtype| dtype.is_float());
            ensure!(
                floats(&entry) && floats(&scales) && blocks(&entry.shape, &scales.shape).is_some(),
                Unsupported,
                "`{name}` {:?} has scales {:?} that are no factors of FP8 rows or blocks; use a file in BF16, F16, F32, FP8 or GGUF",
                entry.shape,
                scales.shape
            );
            let shape = entry.shape.clone();
            entry = Entry {
                shape,
                dtype: Ok(Dtype::F32),
                data: Data::Scaled { values: entry.into(), scales: scales.into(), rotation },
            };
        }
        entries.insert(name, entry);
    }
    Ok(entries)
}
