//! Weight files: a reader for each container, and the path from a stored tensor to the device.

mod packed;
mod packer;
mod pickle;
mod read;
mod recipe;
mod safetensors;
mod source;
mod torch;

pub use packer::Packer;
pub use read::{Adapter, ReadRequest};
pub use source::Source;

use crate::device::Recipe;
use memmap2::Mmap;
use rillet_base::{Dtype, Error, HOST, MAX_RANK, Result, Tensor, bail, ensure, error};
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use xxhash_rust::xxh3::Xxh3;

pub struct Entry {
    pub shape: Vec<usize>,
    /// The file's own name for a type that cannot be read.
    pub dtype: Result<Dtype, String>,
    data: Data,
}

#[derive(Clone)]
enum Data {
    /// Strides are in elements, from the start of `bytes`.
    Mapped {
        file: Arc<Mmap>,
        bytes: Range<usize>,
        strides: Option<Vec<usize>>,
    },
    Recipe(Recipe),
    /// A packed file has it only in other forms.
    Replaced,
}

/// The tensors of one file, or of a set of shards.
pub struct Weights {
    pub path: String,
    pub entries: BTreeMap<String, Entry>,
}

impl Weights {
    /// Tells the container from the content, since names mislead.
    fn open(path: &Path) -> Result<Self> {
        let shown = path.display().to_string();
        let io = |error| match path.is_symlink() && !path.exists() {
            true => error!(NotFound, "{shown} is a link to a file that does not exist; download it again"),
            false => Error::io(&shown, &error),
        };
        ensure!(!path.exists() || path.is_file(), BadFile, "{shown} is not a file");
        // SAFETY: the map is only read. As with any mapped file, it must not be cut short while in use.
        let file = Arc::new(unsafe { Mmap::map(&File::open(path).map_err(io)?) }.map_err(io)?);
        let read = || match &file[..] {
            [] => bail!(BadFile, "the file is empty"),
            bytes if bytes.starts_with(b"version https://git-lfs") => {
                bail!(BadFile, "this is a Git LFS pointer and not the weights; run `git lfs pull`")
            }
            [b'G', b'G', b'U', b'F', ..] => bail!(Unsupported, "GGUF is not supported; use safetensors or a .pt file"),
            [b'P', b'K', 3, 4, ..] => torch::entries(&file),
            [0x80, 2, 0x8a, 0x0a, ..] => {
                bail!(Unsupported, "this is the format of PyTorch before 1.6; save it again with a later version")
            }
            _ => safetensors::entries(&file),
        };
        Ok(Self { entries: read().map_err(|error| error.within(&shown))?, path: shown })
    }

    /// Of every name and shape, and of the start of some tensors, so that it reads little.
    fn fingerprint(&self) -> u64 {
        const SAMPLES: usize = 32;
        const SAMPLE_BYTES: usize = 256;
        let mut hasher = Xxh3::new();
        for (index, (name, Entry { shape, data, .. })) in self.entries.iter().enumerate() {
            hasher.update(name.as_bytes());
            hasher.update(bytemuck::cast_slice(shape));
            match data {
                Data::Mapped { file, bytes, .. } if index.is_multiple_of(self.entries.len().div_ceil(SAMPLES)) => {
                    hasher.update(
                        file.get(bytes.start..bytes.end.min(bytes.start.saturating_add(SAMPLE_BYTES)))
                            .unwrap_or_default(),
                    );
                }
                Data::Recipe(Recipe { seed, center, spread }) => {
                    hasher.update(&[seed.to_le_bytes(), f64::from(center + spread).to_le_bytes()].concat())
                }
                _ => {}
            }
        }
        hasher.digest()
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| error!(BadFile, "{} has no tensor `{name}`", self.path))
    }
}

impl Entry {
    /// Checks that every element lies within `bytes`.
    fn mapped(
        file: &Arc<Mmap>,
        bytes: Range<usize>,
        dtype: Result<Dtype, String>,
        shape: Vec<usize>,
        strides: Option<Vec<usize>>,
    ) -> Result<Self> {
        ensure!(shape.len() <= MAX_RANK, Unsupported, "it has {} dimensions; the most is {MAX_RANK}", shape.len());
        if let Ok(dtype) = dtype {
            let dense = Tensor::bytes_for(dtype, &shape).ok();
            let reach = |strides: &Vec<usize>| {
                let mut axes = shape.iter().zip(strides);
                let last =
                    axes.try_fold(0usize, |last, (side, stride)| last.checked_add((side - 1).checked_mul(*stride)?))?;
                last.checked_add(1)?.checked_mul(dtype.size()).filter(|_| strides.len() == shape.len())
            };
            let needed = dense.and_then(|dense| strides.as_ref().filter(|_| dense > 0).map_or(Some(dense), reach));
            let fits = bytes.end <= file.len() && needed.is_some_and(|needed| needed <= bytes.len());
            ensure!(fits, BadFile, "its shape {shape:?} reaches beyond its data");
        }
        Ok(Self { shape, dtype, data: Data::Mapped { file: file.clone(), bytes, strides } })
    }
}

/// Views bytes of a file as elements, through a copy if they are misaligned.
fn elements_of(file: &Arc<Mmap>, bytes: Range<usize>, dtype: Dtype) -> Result<Tensor> {
    let (bytes, count) = (&file[bytes.clone()], bytes.len() / dtype.size());
    if bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
        // SAFETY: aligned bytes of the map, which the tensor keeps; weights are never written.
        return Ok(unsafe { Tensor::from_raw(bytes.as_ptr().cast_mut(), HOST, dtype, &[count], Some(file.clone())) });
    }
    let aligned = Tensor::host_zeros(dtype, &[count])?;
    // SAFETY: the new tensor is no longer than `bytes`.
    unsafe { aligned.data().copy_from_nonoverlapping(bytes.as_ptr(), aligned.bytes()) };
    Ok(aligned)
}
