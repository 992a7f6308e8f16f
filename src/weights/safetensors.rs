//! The safetensors container.

use super::entry::{Entry, Place};
use super::file::OpenFile;
use super::{LARGEST_HEADER, PARSED_BYTES, check_whole, codecs};
use rillet_base::{Dtype, Result, Tensor, check_host_memory, ensure, error};
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype as Stored, SafeTensorError};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

const TYPES: [(Stored, Dtype); 9] = [
    (Stored::F32, Dtype::F32),
    (Stored::BF16, Dtype::Bf16),
    (Stored::F16, Dtype::F16),
    (Stored::F64, Dtype::F64),
    (Stored::F8_E4M3, Dtype::Fp8),
    (Stored::I8, Dtype::I8),
    (Stored::U8, Dtype::U8),
    (Stored::I32, Dtype::I32),
    (Stored::I64, Dtype::I64),
];

/// Lists a file's tensors, and adds the header's `__metadata__` to `notes`.
pub fn entries(file: &Arc<OpenFile>, notes: &mut BTreeMap<String, String>) -> Result<BTreeMap<String, Entry>> {
    let start = file.bytes(0, 9)?;
    let length =
        start.split_first_chunk().filter(|(_, rest)| rest == b"{").map(|(length, _)| usize::from_le_bytes(*length));
    let length = length.ok_or_else(|| error!(BadFile, "this is not safetensors, GGUF or a torch.save archive"))?;
    ensure!(length <= LARGEST_HEADER, BadFile, "its header has {length} bytes; the most is {LARGEST_HEADER}");
    ensure!(8 + length <= file.length, BadFile, "the file ends within its header; download it again");
    check_host_memory(length * PARSED_BYTES)?;
    let metadata: Metadata = serde_json::from_slice(&file.bytes(8, length)?)
        .map_err(|error| error!(BadFile, "its header is damaged: {error}"))?;
    check_whole(metadata.data_len().saturating_add(8 + length), file)?;
    notes.extend(metadata.metadata().clone().into_iter().flatten());
    let entry = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let place =
            Place { file: file.clone(), bytes: 8 + length + info.data_offsets.0..8 + length + info.data_offsets.1 };
        let entry = match TYPES.iter().find(|(stored, _)| *stored == info.dtype) {
            Some((_, dtype)) => Entry::plain(place, *dtype, info.shape.clone(), None),
            None if info.dtype == Stored::F8_E5M2 => Entry::coded(place, &codecs::E5M2, info.shape.clone()),
            None => Entry::unreadable(format!("{:?}", info.dtype), info.shape.clone()),
        };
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
