//! The safetensors container.

use super::Entry;
use memmap2::Mmap;
use rillet_base::{Dtype, Result, Tensor, ensure, error};
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype as Stored, SafeTensorError};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

const LARGEST_HEADER: usize = 100_000_000;

const TYPES: [(Stored, Dtype); 8] = [
    (Stored::F32, Dtype::F32),
    (Stored::BF16, Dtype::Bf16),
    (Stored::F16, Dtype::F16),
    (Stored::F64, Dtype::F64),
    (Stored::F8_E4M3, Dtype::Fp8),
    (Stored::U8, Dtype::U8),
    (Stored::I32, Dtype::I32),
    (Stored::I64, Dtype::I64),
];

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
        let known = TYPES.iter().find(|(stored, _)| *stored == info.dtype);
        let dtype = known.map(|(_, dtype)| *dtype).ok_or_else(|| format!("{:?}", info.dtype));
        let bytes = 8 + length + info.data_offsets.0..8 + length + info.data_offsets.1;
        let entry = Entry::mapped(file, bytes, dtype, info.shape.clone(), None);
        Ok((name.clone(), entry.map_err(|error| error.within(format!("`{name}`")))?))
    };
    metadata.tensors().into_iter().map(entry).collect()
}

/// The tensors are dense, and on the host.
pub fn write(
    path: &Path,
    tensors: &BTreeMap<String, Tensor>,
    (key, value): (&str, &str),
) -> Result<(), SafeTensorError> {
    let view = |tensor: &Tensor| {
        assert!(tensor.on_host() && tensor.is_dense());
        let (stored, _) = TYPES.into_iter().find(|(_, dtype)| *dtype == tensor.dtype()).expect("every type is listed");
        // SAFETY: a dense host tensor has this many bytes, and `tensors` outlives the view.
        TensorView::new(stored, tensor.shape().to_vec(), unsafe {
            std::slice::from_raw_parts(tensor.data(), tensor.bytes())
        })
    };
    let views =
        tensors.iter().map(|(name, tensor)| Ok((name, view(tensor)?))).collect::<Result<Vec<_>, SafeTensorError>>()?;
    safetensors::serialize_to_file(views, Some([(key.to_owned(), value.to_owned())].into()), path)
}
