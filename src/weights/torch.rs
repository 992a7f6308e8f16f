//! `torch.save` archives: a zip of one pickle and the raw bytes of each storage.

use super::entry::{Data, Entry, Place};
use super::file::OpenFile;
use super::pickle::{self, Id, Node, Pickle};
use super::{LONGEST_NAME, PARSED_BYTES, codecs};
use rillet_base::{Dtype, MAX_RANK, Result, check_host_memory, ensure, error};
use std::collections::{BTreeMap, HashMap};
use std::io::BufReader;
use std::ops::Range;
use std::sync::Arc;

const LARGEST_PICKLE: usize = 64 << 20;
const E5M2: &str = "torch.float8_e5m2";
const DEEPEST: usize = 8;
/// Shared containers are walked once for each path to them, which could be made to take for ever.
const MOST_VISITS: usize = 2_000_000;

/// Where each member's bytes lie, by its name without the archive's top folder.
fn members(file: &OpenFile) -> Result<HashMap<String, Range<usize>>> {
    let damaged = |error| error!(BadFile, "the archive is damaged or cut short ({error}); download it again");
    let mut archive = zip::ZipArchive::new(BufReader::new(&file.file)).map_err(damaged)?;
    let mut members = HashMap::new();
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(damaged)?;
        let name = member.name().map_err(damaged)?;
        let stored = member.compression() == zip::CompressionMethod::Stored;
        ensure!(stored, Unsupported, "`{name}` in the archive is compressed, which torch.save never does");
        let start = member.data_start().unwrap_or(u64::MAX) as usize;
        let bytes = start..start.saturating_add(member.size() as usize);
        ensure!(bytes.end <= file.length, BadFile, "`{name}` reaches beyond the end of the archive");
        members.insert(name.split_once('/').map_or(&*name, |(_, rest)| rest).to_owned(), bytes);
    }
    Ok(members)
}

pub fn entries(file: &Arc<OpenFile>) -> Result<BTreeMap<String, Entry>> {
    let members = members(file)?;
    let data = members.get("data.pkl").ok_or_else(|| error!(BadFile, "this zip is not a torch.save archive"))?;
    ensure!(data.len() <= LARGEST_PICKLE, BadFile, "its pickle is larger than {LARGEST_PICKLE} bytes");
    let big_endian =
        members.get("byteorder").is_some_and(|bytes| file.bytes(bytes.start, 3).is_ok_and(|order| order == b"big"));
    ensure!(!big_endian, Unsupported, "it was saved on a big-endian machine");
    // A byte of a pickle can be a whole node, in a vector that doubles.
    check_host_memory(2 * data.len() * PARSED_BYTES)?;
    let pickle = pickle::parse(&file.bytes(data.start, data.len())?)?;
    let mut walk = Walk { pickle: &pickle, file, members: &members, entries: BTreeMap::new(), visits: 0 };
    walk.visit(pickle.root, "", 0)?;
    Ok(walk.entries)
}

struct Walk<'a> {
    pickle: &'a Pickle,
    file: &'a Arc<OpenFile>,
    members: &'a HashMap<String, Range<usize>>,
    entries: BTreeMap<String, Entry>,
    visits: usize,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, id: Id, path: &str, depth: usize) -> Result<()> {
        self.visits += 1;
        ensure!(self.visits < MOST_VISITS, BadFile, "its pickle holds more than {MOST_VISITS} values");
        if depth > DEEPEST || path.len() > LONGEST_NAME {
            return Ok(());
        }
        let child = |key: &dyn std::fmt::Display| {
            format!("{path}{}{key:.LONGEST_NAME$}", if path.is_empty() { "" } else { "/" })
        };
        match &self.pickle.nodes[id] {
            Node::Dict(pairs) => pairs.iter().try_for_each(|(key, value)| match &self.pickle.nodes[*key] {
                Node::Text(key) => self.visit(*value, &child(key), depth + 1),
                Node::Int(key) => self.visit(*value, &child(key), depth + 1),
                _ => self.visit(*value, path, DEEPEST + 1),
            }),
            Node::Sequence(items) => {
                items.iter().enumerate().try_for_each(|(index, item)| self.visit(*item, &child(&index), depth + 1))
            }
            Node::Call { function, arguments } => match (self.global(*function), self.items(*arguments)) {
                (Some("torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3"), Some(arguments)) => {
                    let entry = self.tensor(arguments).unwrap_or_else(|| Err(error!(BadFile, "its record is damaged")));
                    self.entries.insert(path.to_owned(), entry.map_err(|error| error.within(format!("`{path}`")))?);
                    Ok(())
                }
                (
                    Some("torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state"),
                    Some([data, ..]),
                ) => self.visit(*data, path, depth + 1),
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }

    fn global(&self, id: Id) -> Option<&'a str> {
        if let Node::Global(name) = &self.pickle.nodes[id] { Some(name) } else { None }
    }

    fn items(&self, id: Id) -> Option<&'a [Id]> {
        if let Node::Sequence(items) = &self.pickle.nodes[id] { Some(items) } else { None }
    }

    fn count(&self, id: Id) -> Option<usize> {
        if let Node::Int(value) = self.pickle.nodes[id] { value.try_into().ok() } else { None }
    }

    fn counts(&self, id: Id) -> Option<Vec<usize>> {
        self.items(id)?.iter().take(MAX_RANK + 1).map(|item| self.count(*item)).collect()
    }

    /// The arguments are the storage, the offset, the shape, the strides, two unused ones, and in the third version
    /// the type.
    fn tensor(&self, arguments: &[Id]) -> Option<Result<Entry>> {
        let [storage, offset, shape, strides, ..] = *arguments else { return None };
        let Node::Persistent(storage) = self.pickle.nodes[storage] else { return None };
        let [_, kind, key, ..] = *self.items(storage)? else { return None };
        let Node::Text(key) = &self.pickle.nodes[key] else { return None };
        let kind = arguments.get(6).and_then(|id| self.global(*id)).or(self.global(kind))?;
        let dtype = match kind {
            "torch.FloatStorage" => Dtype::F32,
            "torch.BFloat16Storage" => Dtype::Bf16,
            "torch.HalfStorage" => Dtype::F16,
            "torch.DoubleStorage" => Dtype::F64,
            "torch.ByteStorage" => Dtype::U8,
            "torch.IntStorage" => Dtype::I32,
            "torch.LongStorage" => Dtype::I64,
            "torch.float8_e4m3fn" | E5M2 => Dtype::Fp8,
            other => return Some(Entry::unreadable(other.to_owned(), self.counts(shape)?)),
        };
        let bytes = self.members.get(&format!("data/{key}"))?;
        let start = bytes
            .start
            .checked_add(self.count(offset)?.checked_mul(dtype.size())?)
            .filter(|start| *start <= bytes.end)?;
        let place = Place { file: self.file.clone(), bytes: start..bytes.end };
        Some(Entry::plain(place, dtype, self.counts(shape)?, Some(self.counts(strides)?)).and_then(|entry| {
            match entry.data {
                Data::Dense(place) if kind == E5M2 => Entry::coded(place, &codecs::E5M2, entry.shape),
                _ => Ok(entry),
            }
        }))
    }
}
