//! ComfyUI's descriptions of quantised layers, and the Hadamard rotation (ConvRot) that its INT8 weights may have.
//!
//! A layer's description is JSON, in the bytes of its tensor `comfy_quant`, in the file's header, or in both. An unknown
//! format or key is refused, since it may change what the stored values mean.

use super::PARSED_BYTES;
use super::entry::{Data, Entry, Place};
use crate::device::cpu::Threads;
use rillet_base::{Dtype, Result, bail, check_host_memory, ensure, error};
use serde::Deserialize;
use serde_json::Value as Json;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

/// The key of a safetensors header that describes the file's layers.
pub const HEADER_KEY: &str = "_quantization_metadata";
pub const TENSOR_NAME: &str = "comfy_quant";
/// A header may name layers without this prefix, though their tensors have it.
const NETWORK_PREFIX: &str = "model.diffusion_model.";
const INT8_FORMAT: &str = "int8_tensorwise";
const FP8_FORMATS: [&str; 4] = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_rowwise", "float8_e4m3fn_blockwise"];
/// Keys that choose ComfyUI's kernel, name the type before quantisation, or repeat what the scale's shape says.
const KEYS_WITHOUT_EFFECT: [&str; 3] = ["full_precision_matrix_mult", "orig_dtype", "per_row"];
/// ComfyUI's `convrot_groupsize`, where a description has none.
const DEFAULT_ROTATION: usize = 256;
const TASK_ELEMENTS: usize = 1 << 16;

/// How a layer's weight is quantised.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// `block` is the side of the square blocks that share a scale, if the description states one.
    Fp8 { block: Option<usize> },
    /// `rotation` is the number of consecutive input columns that were rotated together.
    Int8 { rotation: Option<usize> },
}

#[derive(Deserialize)]
struct Header {
    layers: BTreeMap<String, Json>,
}

impl Format {
    fn parse(description: &Json) -> Result<Self> {
        let Some(name) = description["format"].as_str().or(description.as_str()) else {
            bail!(Unsupported, "it names no `format`");
        };
        let own_keys: &[&str] = match name {
            INT8_FORMAT => &["convrot", "convrot_groupsize"],
            _ if FP8_FORMATS.contains(&name) => &["group_size"],
            _ => bail!(
                Unsupported,
                "the format `{name}` cannot be read; use a file in BF16, F16, F32, FP8, `{INT8_FORMAT}` or GGUF"
            ),
        };
        // Settings may also be nested under `params`. The outer ones come last, and so win.
        let (nested, outer) = (description["params"].as_object(), description.as_object());
        let outer =
            outer.into_iter().flatten().filter(|(key, _)| *key != "format" && (*key != "params" || nested.is_none()));
        let settings: BTreeMap<&str, &Json> =
            nested.into_iter().flatten().chain(outer).map(|(key, value)| (key.as_str(), value)).collect();
        if let Some(key) = settings.keys().find(|key| !own_keys.contains(key) && !KEYS_WITHOUT_EFFECT.contains(key)) {
            bail!(
                Unsupported,
                "the key `{key}` is unknown for the format `{name}`, and may change what the weight means"
            );
        }
        let size = |key: &str| {
            let parse = |value: &&Json| {
                value
                    .as_u64()
                    .map(|size| size as usize)
                    .ok_or_else(|| error!(BadFile, "`{key}` is {value}, not a size"))
            };
            settings.get(key).map(parse).transpose()
        };
        if name != INT8_FORMAT {
            return Ok(Self::Fp8 { block: size("group_size")? });
        }
        match settings.get("convrot") {
            None | Some(Json::Bool(false)) => Ok(Self::Int8 { rotation: None }),
            Some(Json::Bool(true)) => {
                let group = size("convrot_groupsize")?.unwrap_or(DEFAULT_ROTATION);
                ensure!(
                    group >= 4 && group.is_power_of_two() && group.ilog2().is_multiple_of(2),
                    BadFile,
                    "`convrot_groupsize` is {group}; it must be 4, 16, 64 or a higher power of 4"
                );
                Ok(Self::Int8 { rotation: Some(group) })
            }
            Some(other) => bail!(BadFile, "`convrot` is {other}, not true or false"),
        }
    }

    fn read(entry: &Entry) -> Result<Self> {
        let (Data::Dense(Place { file, bytes }), Ok(Dtype::U8)) = (&entry.data, &entry.dtype) else {
            bail!(BadFile, "it is not a tensor of bytes");
        };
        check_host_memory(bytes.len().saturating_mul(PARSED_BYTES))?;
        let description = serde_json::from_slice(&file.bytes(bytes.start, bytes.len())?);
        Self::parse(&description.map_err(|error| error!(BadFile, "it is not JSON: {error}"))?)
    }
}

/// The format of each described layer, by the name of its weight. `headers` has each shard's value of [`HEADER_KEY`].
pub fn formats(entries: &BTreeMap<String, Entry>, headers: &BTreeSet<String>) -> Result<BTreeMap<String, Format>> {
    let mut formats = BTreeMap::new();
    let mut add = |weight: String, format: Format| {
        let agrees = *formats.entry(weight.clone()).or_insert(format) == format;
        ensure!(
            agrees,
            BadFile,
            "`{weight}` has two descriptions, in `{TENSOR_NAME}` or `{HEADER_KEY}`, that disagree"
        );
        Ok(())
    };
    for (name, entry) in entries {
        if let Some(module) = name.strip_suffix(TENSOR_NAME) {
            add(format!("{module}weight"), Format::read(entry).map_err(|error| error.within(format!("`{name}`")))?)?;
        }
    }
    for header in headers {
        check_host_memory(header.len() * PARSED_BYTES)?;
        let Header { layers } = serde_json::from_str(header)
            .map_err(|error| error!(BadFile, "`{HEADER_KEY}` in its header is damaged: {error}"))?;
        for (layer, description) in layers {
            let format =
                Format::parse(&description).map_err(|error| error.within(format!("`{layer}` in `{HEADER_KEY}`")))?;
            let weight = format!("{layer}.weight");
            add(if entries.contains_key(&weight) { weight } else { format!("{NETWORK_PREFIX}{weight}") }, format)?;
        }
    }
    Ok(formats)
}

/// Multiplies each `group` consecutive values by ConvRot's matrix, which is its own inverse.
///
/// The matrix is a Kronecker power of the 4×4 one that has -1/2 on its anti-diagonal and 1/2 elsewhere, so each factor is
/// one pass of butterflies. It is not Sylvester's Hadamard matrix.
pub fn unrotate(threads: &Threads, group: usize, values: &mut [f32]) {
    let mut groups: Vec<&mut [f32]> = values.chunks_exact_mut(group).collect();
    let Ok(()) = threads.try_for_each_chunk(&mut groups, TASK_ELEMENTS.div_ceil(group), |_, groups| {
        for values in groups {
            for stride in (0..group.ilog2()).step_by(2).map(|bits| 1 << bits) {
                values.chunks_exact_mut(4 * stride).for_each(|quarters| butterflies(quarters, stride));
            }
        }
        Ok::<(), Infallible>(())
    });
}

/// Applies the 4×4 matrix across four consecutive runs of `stride` values.
#[inline]
fn butterflies(quarters: &mut [f32], stride: usize) {
    let (front, back) = quarters.split_at_mut(2 * stride);
    let ((a, b), (c, d)) = (front.split_at_mut(stride), back.split_at_mut(stride));
    for ((a, b), (c, d)) in a.iter_mut().zip(b).zip(c.iter_mut().zip(d)) {
        let half_sum = 0.5 * ((*a + *b) + (*c + *d));
        (*a, *b, *c, *d) = (half_sum - *d, half_sum - *c, half_sum - *b, half_sum - *a);
    }
}
