//! The GGUF container, in versions 2 and 3.

use super::codecs::{self, Codec};
use super::entry::{Entry, Place};
use super::file::OpenFile;
use super::{LARGEST_HEADER, LONGEST_NAME, MOST_TENSORS};
use rillet_base::{Dtype, MAX_RANK, Result, bail, ensure, error};
use std::collections::{BTreeMap, HashMap};
use std::io::{BufReader, Read, Seek};
use std::ops::Range;
use std::sync::Arc;

const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// ComfyUI's converter reshapes a tensor whose rows are not whole blocks, and notes its shape under this and its name.
const ORIGINAL_SHAPE: &str = "comfy.gguf.orig_shape.";
/// Metadata under this name is listed as tensors too, with `gguf/` in front, so that a family can build the file's tokenizer.
const TOKENIZER: &str = "tokenizer.ggml.";

const PLAIN: [(u32, Dtype); 6] =
    [(0, Dtype::F32), (1, Dtype::F16), (26, Dtype::I32), (27, Dtype::I64), (28, Dtype::F64), (30, Dtype::Bf16)];
static CODED: [(u32, &Codec); 10] = [
    (2, &codecs::Q4_0),
    (3, &codecs::Q4_1),
    (6, &codecs::Q5_0),
    (7, &codecs::Q5_1),
    (8, &codecs::Q8_0),
    (10, &codecs::Q2_K),
    (11, &codecs::Q3_K),
    (12, &codecs::Q4_K),
    (13, &codecs::Q5_K),
    (14, &codecs::Q6_K),
];

struct Header<'a> {
    reader: BufReader<&'a std::fs::File>,
    place: usize,
    length: usize,
}

/// One value of the header: a number, a string, or an array of either.
struct Metadata {
    kind: u32,
    bytes: Range<usize>,
    /// Empty unless it is a number, or a short array of them.
    numbers: Vec<usize>,
}

impl Metadata {
    /// The value as a vector of i32 or f32, or else of its bytes. Each string there follows its length, in 8 bytes.
    fn into_entry(self, file: &Arc<OpenFile>) -> Result<Entry> {
        let dtype = match self.kind {
            4 | 5 => Dtype::I32,
            6 => Dtype::F32,
            _ => Dtype::U8,
        };
        let shape = vec![self.bytes.len() / dtype.size()];
        Entry::plain(Place { file: file.clone(), bytes: self.bytes }, dtype, shape, None)
    }
}

/// The bytes of a value that is neither a string nor an array.
fn size_of_value(kind: u32) -> Result<usize> {
    Ok(match kind {
        0 | 1 | 7 => 1,
        2 | 3 => 2,
        4..=6 => 4,
        10..=12 => 8,
        _ => bail!(BadFile, "its header is damaged: it has a value of the type {kind}"),
    })
}

impl Header<'_> {
    fn advance(&mut self, count: usize) -> Result<()> {
        self.place = self.place.saturating_add(count);
        ensure!(self.place <= self.length, BadFile, "the file ends within its header; download it again");
        ensure!(self.place <= LARGEST_HEADER, BadFile, "its header is larger than {LARGEST_HEADER} bytes");
        Ok(())
    }

    fn fill(&mut self, to: &mut [u8]) -> Result<()> {
        self.advance(to.len())?;
        self.reader.read_exact(to).map_err(|error| error!(BadFile, "cannot read its header: {error}"))
    }

    fn skip(&mut self, count: usize) -> Result<()> {
        self.advance(count)?;
        self.reader.seek_relative(count as i64).map_err(|error| error!(BadFile, "cannot read its header: {error}"))
    }

    fn number(&mut self, bytes: usize) -> Result<usize> {
        let mut value = [0; 8];
        self.fill(&mut value[..bytes]).map(|()| usize::from_le_bytes(value))
    }

    fn kind(&mut self) -> Result<u32> {
        self.number(4).map(|kind| kind as u32)
    }

    fn name(&mut self) -> Result<String> {
        let length = self.number(8)?;
        ensure!(length <= LONGEST_NAME, BadFile, "it has a name of {length} bytes; the most is {LONGEST_NAME}");
        let mut bytes = vec![0; length];
        self.fill(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).into_owned())
    }

    fn value(&mut self) -> Result<Metadata> {
        let (kind, count) = match self.kind()? {
            ARRAY => (self.kind()?, self.number(8)?),
            kind => (kind, 1),
        };
        let (start, mut numbers) = (self.place, Vec::new());
        if kind == STRING {
            (0..count).try_for_each(|_| self.number(8).and_then(|length| self.skip(length)))?;
        } else if count <= MAX_RANK {
            numbers = (0..count).map(|_| self.number(size_of_value(kind)?)).collect::<Result<_>>()?;
        } else {
            self.skip(count.saturating_mul(size_of_value(kind)?))?;
        }
        Ok(Metadata { kind, bytes: start..self.place, numbers })
    }

    /// Reads a tensor's name, shape, type and offset.
    fn tensor(&mut self) -> Result<(String, Vec<usize>, u32, usize)> {
        let (name, rank) = (self.name()?, self.number(4)?);
        ensure!(rank <= MAX_RANK, BadFile, "`{name}` has {rank} dimensions; the most is {MAX_RANK}");
        let mut shape = (0..rank).map(|_| self.number(8)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok((name, shape, self.kind()?, self.number(8)?))
    }
}

fn elements(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, side| count.checked_mul(*side))
}

pub fn entries(file: &Arc<OpenFile>) -> Result<BTreeMap<String, Entry>> {
    let mut header = Header { reader: BufReader::new(&file.file), place: 0, length: file.length };
    header.reader.rewind().map_err(|error| error!(BadFile, "cannot read its header: {error}"))?;
    let [_, version, tensors, values] = [4, 4, 8, 8].map(|bytes| header.number(bytes));
    let (version, tensors) = (version?, tensors?);
    ensure!(
        matches!(version, 2 | 3),
        Unsupported,
        "it is GGUF of version {version}; 2 and 3 can be read, if little-endian"
    );
    ensure!(tensors <= MOST_TENSORS, BadFile, "it has {tensors} tensors; the most is {MOST_TENSORS}");
    let (mut alignment, mut shapes, mut entries) = (32, HashMap::new(), BTreeMap::new());
    for _ in 0..values? {
        match (header.name()?, header.value()?) {
            (name, value) if name == "general.alignment" => alignment = value.numbers.first().copied().unwrap_or(0),
            (name, value) if name.starts_with(TOKENIZER) => {
                entries.extend([(format!("gguf/{name}"), value.into_entry(file)?)])
            }
            (name, value) => {
                shapes.extend(name.strip_prefix(ORIGINAL_SHAPE).map(|name| (name.to_owned(), value.numbers)))
            }
        }
    }
    ensure!(alignment.is_power_of_two() && alignment <= LARGEST_HEADER, BadFile, "its alignment is {alignment}");
    let listed = (0..tensors).map(|_| header.tensor()).collect::<Result<Vec<_>>>()?;

    let (data, mut end) = (header.place.next_multiple_of(alignment), 0);
    for (name, stored, kind, offset) in listed {
        let shape = shapes.remove(&name).filter(|shape| elements(shape) == elements(&stored)).unwrap_or(stored);
        let dtype = PLAIN.iter().find(|(known, _)| *known == kind).map(|(_, dtype)| *dtype);
        let codec = CODED.iter().find(|(known, _)| *known == kind).map(|(_, codec)| *codec);
        let Some((count, bytes)) =
            dtype.map(|dtype| (1, dtype.size())).or(codec.map(|codec| (codec.elements, codec.bytes)))
        else {
            bail!(Unsupported, "`{name}` has GGUF's type {kind}; use a file in F16, BF16, Q8_0, Q4, Q5 or a K-quant");
        };
        let length = elements(&shape).and_then(|elements| elements.div_ceil(count).checked_mul(bytes));
        let bytes =
            data.checked_add(offset).zip(length).and_then(|(start, length)| Some(start..start.checked_add(length)?));
        let bytes =
            bytes.ok_or_else(|| error!(BadFile, "`{name}` has the impossible shape {shape:?} or offset {offset}"))?;
        end = end.max(bytes.end);
        if bytes.end <= file.length {
            let place = Place { file: file.clone(), bytes };
            let entry = match (dtype, codec) {
                (_, Some(codec)) => Entry::coded(place, codec, shape),
                (dtype, None) => Entry::plain(place, dtype.expect("it is one or the other"), shape, None),
            };
            let entry = entry.map_err(|error| error.within(format!("`{name}`")))?;
            ensure!(entries.insert(name.clone(), entry).is_none(), BadFile, "it has two tensors named `{name}`");
        }
    }
    super::check_whole(end, file).map(|()| entries)
}
