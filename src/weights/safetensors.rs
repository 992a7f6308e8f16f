//! The safetensors container.

use super::Entry;
use memmap2::Mmap;
use rillet_base::{Dtype, Result, ensure, error};
use safetensors::tensor::Metadata;
use std::collections::BTreeMap;
use std::sync::Arc;

const LARGEST_HEADER: usize = 100_000_000;

pub fn entries(file: &Arc<Mmap>) -> Result<BTreeMap<String, Entry>> {
    let header = file.split_first_chunk().map(|(length, rest)| (usize::from_le_bytes(*length), rest));
    let (length, rest) = header
        .filter(|(length, rest)| *length <= LARGEST_HEADER && rest.starts_with(b"{"))
        .ok_or_else(|| error!(BadFile, "this is neither safetensors nor a torch.save archive"))?;
    ensure!(length <= rest.len(), BadFile, "the file ends within its header; download it again");
    let metadata: Metadata =
        serde_json::from_slice(&rest[..length]).map_err(|error| error!(BadFile, "its header is damaged: {error}"))?;
    let missing = metadata.data_len().saturating_sub(rest.len() - length);
    ensure!(missing == 0, BadFile, "the file is cut short: {missing} bytes are missing; download it again");
    let entry = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => Ok(Dtype::F32),
            safetensors::Dtype::BF16 => Ok(Dtype::Bf16),
            safetensors::Dtype::F16 => Ok(Dtype::F16),
            safetensors::Dtype::F64 => Ok(Dtype::F64),
            safetensors::Dtype::U8 => Ok(Dtype::U8),
            safetensors::Dtype::I32 => Ok(Dtype::I32),
            safetensors::Dtype::I64 => Ok(Dtype::I64),
            other => Err(format!("{other:?}")),
        };
        let bytes = 8 + length + info.data_offsets.0..8 + length + info.data_offsets.1;
        let entry = Entry::mapped(file, bytes, dtype, info.shape.clone(), None);
        Ok((name.clone(), entry.map_err(|error| error.within(format!("`{name}`")))?))
    };
    metadata.tensors().into_iter().map(entry).collect()
}
