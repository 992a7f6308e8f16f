//! One tensor of a weight file, and reading it as it is stored.

use super::codecs::Codec;
use super::file::{CHUNK_BYTES, OpenFile, Runs};
use super::{comfy, scales};
use crate::device::{Queue, Recipe};
use rillet_abi::WeightPart;
use rillet_base::{Dtype, MAX_RANK, Result, Tensor, bail, ensure, error, part_of, part_shape, write_floats};
use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use xxhash_rust::xxh3::Xxh3;

const SAMPLE_BYTES: usize = 2048;
/// The elements that one thread dequantises at a time, few enough to stay in the L2 cache.
const RUN_ELEMENTS: usize = 1 << 16;

pub struct Entry {
    pub shape: Vec<usize>,
    /// The file's own name for a type that cannot be read.
    pub dtype: Result<Dtype, String>,
    pub(super) data: Data,
}

#[derive(Clone)]
pub struct Place {
    pub file: Arc<OpenFile>,
    pub bytes: Range<usize>,
}

pub enum Data {
    Dense(Place),
    /// In elements.
    Strided(Place, Vec<usize>),
    /// Block-quantised values. They read as f32, as `Scaled` ones do.
    Coded(Place, &'static Codec),
    Scaled {
        values: Box<Entry>,
        scales: Box<Entry>,
        /// The size of the groups of columns whose Hadamard rotation is undone after scaling.
        rotation: Option<usize>,
    },
    Recipe(Recipe),
    /// A packed file has it only in other forms.
    Replaced,
}

/// The part of a tensor to read.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    All,
    Rows(&'a [usize]),
    Part(WeightPart),
}

fn check_rank(shape: &[usize]) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, Unsupported, "it has {} dimensions; the most is {MAX_RANK}", shape.len());
    Ok(())
}

impl Place {
    /// Keeps the bytes that a tensor of this shape needs. `None` is more than can be counted.
    fn narrowed(self, needed: Option<usize>, shape: &[usize]) -> Result<Self> {
        let needed = needed.filter(|needed| self.bytes.end <= self.file.length && *needed <= self.bytes.len());
        let needed = needed.ok_or_else(|| error!(BadFile, "its shape {shape:?} reaches beyond its data"))?;
        Ok(Self { bytes: self.bytes.start..self.bytes.start + needed, ..self })
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = Self> {
        let chunk = |start| Self { file: self.file.clone(), bytes: start..self.bytes.end.min(start + CHUNK_BYTES) };
        self.bytes.clone().step_by(CHUNK_BYTES).map(chunk)
    }

    pub(super) fn unhashed_chunks(&self) -> impl Iterator<Item = Self> {
        self.chunks().filter(|chunk| self.file.known_hash(&chunk.bytes).is_none())
    }

    fn read(&self, queue: &Queue, runs: Runs, to: &Tensor) -> Result<()> {
        let (threads, runs) = (&queue.device.threads, Runs { start: self.bytes.start + runs.start, ..runs });
        let hashes = to.bytes() == self.bytes.len() && self.unhashed_chunks().next().is_some();
        let unfinished = RefCell::new(Xxh3::new());
        queue.fill(to, |skipped, piece| {
            // SAFETY: dense host memory that nothing else is using: staging, or a tensor that the caller has just made.
            let bytes = unsafe { std::slice::from_raw_parts_mut(piece.data(), piece.bytes()) };
            if hashes {
                self.file.read_and_hash(threads, (&self.bytes, skipped), bytes, &mut unfinished.borrow_mut())
            } else {
                self.file.read(threads, runs, skipped, bytes)
            }
        })
    }
}

impl Entry {
    pub(super) fn plain(place: Place, dtype: Dtype, shape: Vec<usize>, strides: Option<Vec<usize>>) -> Result<Self> {
        check_rank(&shape)?;
        let dense = Tensor::bytes_for(dtype, &shape).ok();
        let is_dense = |strides: &[usize]| {
            let axes = (0..shape.len()).filter(|axis| shape[*axis] > 1);
            strides.len() == shape.len()
                && axes.into_iter().all(|axis| strides[axis] == shape[axis + 1..].iter().product::<usize>())
        };
        let data = match strides.filter(|strides| dense.is_some_and(|bytes| bytes > 0) && !is_dense(strides)) {
            None => Data::Dense(place.narrowed(dense, &shape)?),
            Some(strides) => {
                let mut axes = shape.iter().zip(&strides);
                let last =
                    axes.try_fold(0usize, |last, (side, stride)| last.checked_add((side - 1).checked_mul(*stride)?));
                let reach = last.and_then(|last| last.checked_add(1)?.checked_mul(dtype.size()));
                Data::Strided(place.narrowed(reach.filter(|_| strides.len() == shape.len()), &shape)?, strides)
            }
        };
        Ok(Self { shape, dtype: Ok(dtype), data })
    }

    pub(super) fn coded(place: Place, codec: &'static Codec, shape: Vec<usize>) -> Result<Self> {
        check_rank(&shape)?;
        let elements = Tensor::bytes_for(Dtype::F32, &shape).ok().map(|bytes| bytes / 4);
        let needed = elements.and_then(|elements| elements.div_ceil(codec.elements).checked_mul(codec.bytes));
        Ok(Self { data: Data::Coded(place.narrowed(needed, &shape)?, codec), shape, dtype: Ok(Dtype::F32) })
    }

    pub(super) fn unreadable(dtype: String, shape: Vec<usize>) -> Result<Self> {
        check_rank(&shape).map(|()| Self { shape, dtype: Err(dtype), data: Data::Replaced })
    }

    /// Whether the tensor is stored quantised, so that `dtype` is only the type that it is dequantised to.
    pub fn is_decoded(&self) -> bool {
        matches!(self.data, Data::Coded(..) | Data::Scaled { .. })
    }

    /// Hashes a small tensor whole, and the middle of any other.
    pub(super) fn sample(&self, hasher: &mut Xxh3) -> Result<()> {
        match &self.data {
            Data::Dense(Place { file, bytes })
            | Data::Strided(Place { file, bytes }, _)
            | Data::Coded(Place { file, bytes }, _) => {
                let count = bytes.len().min(SAMPLE_BYTES);
                hasher.update(&file.bytes(bytes.start + (bytes.len() - count) / 2, count)?);
            }
            Data::Scaled { values, scales, rotation } => {
                values.sample(hasher).and_then(|()| scales.sample(hasher))?;
                rotation.iter().for_each(|group| hasher.update(&(*group as u64).to_le_bytes()));
            }
            Data::Recipe(Recipe { seed, center, spread }) => {
                hasher.update(&[&seed.to_le_bytes()[..], &center.to_le_bytes(), &spread.to_le_bytes()].concat())
            }
            Data::Replaced => {}
        }
        Ok(())
    }

    /// New memory, on the host or the device. `shape` is the tensor's, but for sides of 1 in front.
    pub(super) fn read(&self, queue: &Queue, dtype: Dtype, shape: &[usize], selection: Selection) -> Result<Tensor> {
        let gather = |rows: &[usize], fill: &dyn Fn(usize, &Tensor) -> Result<()>| {
            let gathered = Tensor::host_zeros(dtype, &[&[rows.len()], &shape[1..]].concat())?;
            rows.iter().enumerate().try_for_each(|(index, row)| fill(*row, &gathered.at(0, index))).map(|()| gathered)
        };
        let whole = match (&self.data, selection) {
            (Data::Replaced, _) => {
                bail!(
                    InvalidArgument,
                    "it was packed with another precision, quantisation or LoRA; pack the original model again"
                )
            }
            (_, Selection::All | Selection::Part(_)) if queue.is_dry_run() => queue.owned(dtype, shape)?,
            (Data::Dense(place), Selection::Rows(rows)) => {
                return gather(rows, &|row, to| place.read(queue, Runs::one(row * to.bytes(), to.bytes()), to));
            }
            (Data::Dense(place), Selection::Part(part)) => {
                let (runs, read) = (runs_of_part(dtype, shape, part)?, queue.owned(dtype, &part_shape(shape, part))?);
                return place.read(queue, runs, &read).map(|()| read);
            }
            (Data::Dense(place), Selection::All) => {
                let read = queue.owned(dtype, shape)?;
                return place.read(queue, Runs::one(0, read.bytes()), &read).map(|()| read);
            }
            (Data::Recipe(recipe), Selection::Rows(rows)) => {
                return gather(rows, &|row, to| queue.synthesize(*recipe, row * to.elements(), to));
            }
            (Data::Recipe(recipe), _) => {
                let made = queue.owned(dtype, shape)?;
                queue.synthesize(*recipe, 0, &made).map(|()| made)?
            }
            (Data::Strided(place, strides), _) => {
                let reach = Tensor::host_zeros(dtype, &[place.bytes.len() / dtype.size()])?;
                place.read(queue, Runs::one(0, reach.bytes()), &reach)?;
                queue.to_host(&reach.strided(0, &self.shape, bytemuck::cast_slice(strides)))?.reshape(shape)
            }
            (_, Selection::Rows(rows)) => return gather(rows, &|row, to| self.decode(queue, row * to.elements(), to)),
            _ => self.decoded(queue)?.reshape(shape),
        };
        select(queue, whole, selection)
    }

    /// A quantised tensor as floats of `dtype` on the device, decoded a cache-sized run at a time on its way there. Any other
    /// tensor gives `None`.
    pub(super) fn read_decoded(&self, queue: &Queue, dtype: Dtype, shape: &[usize]) -> Result<Option<Tensor>> {
        let (values, scales, rotation) = match &self.data {
            Data::Scaled { values, scales, rotation } => (&**values, Some(scales), *rotation),
            _ => (self, None, None),
        };
        let Data::Coded(place, codec) = &values.data else { return Ok(None) };
        let factors = scales.map(|scales| scales.decoded(queue)).transpose()?;
        let (threads, read, size) = (&queue.device.threads, queue.owned(dtype, shape)?, dtype.size());
        let decode_run = |first_wanted: usize, to: &mut [u8]| {
            let count = to.len() / size;
            let Range { start: first, end } = whole_groups(first_wanted, count, rotation);
            let mut floats = vec![0.0; end - first];
            let blocks = first / codec.elements..(first + floats.len()).div_ceil(codec.elements);
            let stored =
                place.file.bytes(place.bytes.start + blocks.start * codec.bytes, blocks.len() * codec.bytes)?;
            codec.decode(threads, &stored, first % codec.elements, &mut floats);
            factors.iter().for_each(|factors| scales::apply(threads, &self.shape, factors, first, &mut floats));
            rotation.iter().for_each(|group| comfy::unrotate(threads, *group, &mut floats));
            // SAFETY: `to` has room for as many elements, and starts at a whole one of aligned memory.
            unsafe { write_floats(&floats[first_wanted - first..][..count], to.as_mut_ptr(), dtype) };
            Ok(())
        };
        queue.fill(&read, |skipped, piece| {
            // SAFETY: dense host memory that nothing else is using: staging, or the tensor that was just made.
            let bytes = unsafe { std::slice::from_raw_parts_mut(piece.data(), piece.bytes()) };
            threads.try_for_each_chunk(bytes, RUN_ELEMENTS * size, |start, bytes| {
                let firsts = ((skipped + start) / size..).step_by(RUN_ELEMENTS);
                firsts.zip(bytes.chunks_mut(RUN_ELEMENTS * size)).try_for_each(|(first, to)| decode_run(first, to))
            })
        })?;
        Ok(Some(read))
    }

    /// All of it, as f32 on the host.
    fn decoded(&self, queue: &Queue) -> Result<Tensor> {
        let floats = Tensor::host_zeros(Dtype::F32, &self.shape)?;
        self.decode(queue, 0, &floats).map(|()| floats)
    }

    /// Fills new, dense f32 on the host with the elements from `first` on.
    pub(super) fn decode(&self, queue: &Queue, first: usize, to: &Tensor) -> Result<()> {
        assert!(to.on_host() && to.is_dense() && to.dtype() == Dtype::F32);
        // SAFETY: checked above, and every caller has just made the tensor. Each use ends before the next begins.
        let floats = || unsafe { std::slice::from_raw_parts_mut(to.data().cast::<f32>(), to.elements()) };
        match &self.data {
            Data::Coded(place, codec) => {
                let blocks = first / codec.elements..(first + to.elements()).div_ceil(codec.elements);
                let bytes = Tensor::host_zeros(Dtype::U8, &[blocks.len() * codec.bytes])?;
                place.read(queue, Runs::one(blocks.start * codec.bytes, bytes.bytes()), &bytes)?;
                codec.decode(&queue.device.threads, bytes.as_slice(), first % codec.elements, floats());
            }
            Data::Scaled { values, scales, rotation } => {
                let groups = whole_groups(first, to.elements(), *rotation);
                if groups.len() > to.elements() {
                    let wider = Tensor::host_zeros(Dtype::F32, &[groups.len()])?;
                    self.decode(queue, groups.start, &wider)?;
                    floats().copy_from_slice(&wider.as_slice()[first - groups.start..][..to.elements()]);
                    return Ok(());
                }
                let factors = scales.decoded(queue)?;
                values.decode(queue, first, to)?;
                scales::apply(&queue.device.threads, &self.shape, &factors, first, floats());
                rotation.iter().for_each(|group| comfy::unrotate(&queue.device.threads, *group, floats()));
            }
            _ => {
                let dtype = self.dtype.clone().map_err(|dtype| error!(Unsupported, "it is stored as {dtype}"))?;
                let all = self.read(queue, dtype, &self.shape, Selection::All)?;
                let wanted = all.reshape(&[all.elements()]).slice(0, first..first + to.elements());
                queue.copy(&wanted.reshape(to.shape()), to)?;
            }
        }
        Ok(())
    }
}

/// The elements that must be decoded to get `count` from `first` on, since a rotation mixes all of a group.
fn whole_groups(first: usize, count: usize, rotation: Option<usize>) -> Range<usize> {
    let group = rotation.unwrap_or(1);
    first / group * group..(first + count).next_multiple_of(group)
}

fn runs_of_part(dtype: Dtype, shape: &[usize], part @ WeightPart { axis, blocks, run }: WeightPart) -> Result<Runs> {
    // The view checks the part, and is never read.
    part_of(&Tensor::host_zeros(dtype, &vec![1; shape.len()])?.broadcast(shape), part)?;
    let inner = dtype.size() * shape[axis + 1..].iter().product::<usize>();
    Ok(Runs { start: run.start * inner, length: run.count * inner, stride: shape[axis] / blocks * inner })
}

/// A copy, since a view would keep the whole.
pub fn select(queue: &Queue, whole: Tensor, selection: Selection) -> Result<Tensor> {
    match selection {
        Selection::All => Ok(whole),
        Selection::Rows(rows) => {
            let gathered = Tensor::host_zeros(whole.dtype(), &[&[rows.len()], &whole.shape()[1..]].concat())?;
            let copy = |(index, row): (usize, &usize)| queue.copy(&whole.at(0, *row), &gathered.at(0, index));
            rows.iter().enumerate().try_for_each(copy).map(|()| gathered)
        }
        Selection::Part(part) => {
            let view = part_of(&whole, part)?;
            let copy = queue.owned(whole.dtype(), view.shape())?;
            queue.copy(&view, &copy).map(|()| copy.reshape(&part_shape(whole.shape(), part)))
        }
    }
}
