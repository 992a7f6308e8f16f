//! The format of saved state, which `docs/state.md` gives. Every later version must read what this one writes.

mod identity;
mod storage;
mod tree;

pub use identity::{Hashes, Identity, add_value, compare_on_ranks};
pub use storage::{Origin, Target};

use crate::context::Context;
use crate::weights::PARSED_BYTES;
use identity::DECODER;
use rillet_base::{Dtype, Map, Result, Tensor, Value, bail, check_host_memory, ensure, error, try_filled};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use storage::{Reader, Writer};
use tree::Node;

const MAGIC: &[u8; 12] = b"rillet state";
const VERSION: u32 = 2;
/// The magic, the version and the header's length.
const PREAMBLE_BYTES: usize = MAGIC.len() + 4 + 8;
const CHECKSUM_BYTES: usize = 16;
const MOST_HEADER_BYTES: usize = 64 << 20;

/// The object, model and rank that saved state belongs to.
#[derive(Deserialize, Serialize)]
pub struct Label {
    pub kind: String,
    pub family: String,
    /// In format 1 it is all that tells the model.
    pub fingerprint: String,
    pub share: String,
    /// Present from format 2 on.
    pub identity: Option<Hashes>,
    /// A hash that all the ranks' shards of one save have in common, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Header {
    label: Label,
    state: Node,
}

impl Header {
    fn total_bytes(&self, own_bytes: usize) -> Result<usize> {
        Ok(self.state.data_bytes()?.saturating_add(PREAMBLE_BYTES + own_bytes + 2 * CHECKSUM_BYTES))
    }
}

/// The runs in which a tensor is moved, so that one on the device never has a whole copy on the host.
fn runs(tensor: &Tensor) -> impl Iterator<Item = Tensor> {
    let whole = tensor.on_host() && tensor.is_dense() || tensor.elements() == 0;
    let count = if whole { 1 } else { tensor.shape()[0] };
    (0..count).map(move |index| if whole { tensor.clone() } else { tensor.slice(0, index..index + 1) })
}

/// Gives the bytes that the state takes.
pub fn write(context: &Context, label: Label, state: Map, target: Target) -> Result<usize> {
    let mut tensors = Vec::new();
    let header = Header { label, state: Node::of(&context.queue, &state.into(), &mut tensors)? };
    let json = serde_json::to_vec(&header).map_err(|error| error!(Internal, "cannot write the state: {error}"))?;
    ensure!(
        json.len() <= MOST_HEADER_BYTES,
        Unsupported,
        "the state's header takes {} bytes; the most is {MOST_HEADER_BYTES}",
        json.len()
    );
    let total = header.total_bytes(json.len())?;
    let Some(mut writer) = Writer::open(target, total)? else { return Ok(total) };
    writer.write(&[&MAGIC[..], &VERSION.to_le_bytes(), &(json.len() as u64).to_le_bytes(), &json].concat())?;
    writer.write_checksum()?;
    for run in tensors.iter().flat_map(runs) {
        let run = if run.on_host() && run.is_dense() { run } else { context.queue.to_host(&run)? };
        writer.write(run.reinterpret(Dtype::U8, &[run.bytes()]).as_slice())?;
    }
    writer.write_checksum()?;
    writer.finish().map(|()| total)
}

fn read_header(reader: &mut Reader) -> Result<Header> {
    let mut preamble = [0; PREAMBLE_BYTES];
    let known = reader.length.min(PREAMBLE_BYTES);
    reader.read(&mut preamble[..known])?;
    let magic = known.min(MAGIC.len());
    ensure!(magic > 0 && preamble[..magic] == MAGIC[..magic], BadFile, "it is not state that rillet has saved");
    reader.expect_at_least(PREAMBLE_BYTES)?;
    let version = u32::from_le_bytes(preamble[MAGIC.len()..].as_chunks().0[0]);
    ensure!(
        (1..=VERSION).contains(&version),
        Unsupported,
        "it is in format {version}, and this version of rillet reads formats 1 to {VERSION}"
    );
    let length = u64::from_le_bytes(preamble[MAGIC.len() + 4..].as_chunks().0[0]) as usize;
    ensure!(length <= MOST_HEADER_BYTES, BadFile, "its header claims {length} bytes; the most is {MOST_HEADER_BYTES}");
    reader.expect_at_least(PREAMBLE_BYTES + length + CHECKSUM_BYTES)?;
    let mut json = try_filled(0, length)?;
    reader.read(&mut json)?;
    reader.check_checksum()?;
    check_host_memory(length * PARSED_BYTES)?;
    let header: Header =
        serde_json::from_slice(&json).map_err(|error| error!(BadFile, "its header is not valid: {error}"))?;
    ensure!(header.label.identity.is_some() == (version > 1), BadFile, "its header is not one of format {version}");
    reader.expect_at_least(header.total_bytes(length)?).map(|()| header)
}

fn check_identity(saved: &Hashes, own: &Hashes) -> Result<()> {
    ensure!(saved.get(DECODER) == own.get(DECODER), BadFile, "it was saved with another VAE");
    let names: BTreeSet<_> = saved.keys().chain(own.keys()).filter(|name| saved.get(*name) != own.get(*name)).collect();
    ensure!(
        names.is_empty(),
        InvalidArgument,
        "it was saved with another model, which differs from this one in: {}",
        names.into_iter().map(String::as_str).collect::<Vec<_>>().join(", ")
    );
    Ok(())
}

/// `identity` is the model's. It may read weights, so it is asked for last.
fn check_label(saved: &Label, wanted: &Label, identity: impl FnOnce() -> Result<Hashes>) -> Result<()> {
    let Label { kind, family, fingerprint, share, .. } = saved;
    ensure!(*kind == wanted.kind, InvalidArgument, "it holds a {kind}, not a {}", wanted.kind);
    ensure!(
        *family == wanted.family && (saved.identity.is_some() || *fingerprint == wanted.fingerprint),
        InvalidArgument,
        "it was saved with another model: {family} {fingerprint}, and this is {} {}; the weights and the adapters must be the same",
        wanted.family,
        wanted.fingerprint
    );
    ensure!(*share == wanted.share, InvalidArgument, "it was saved by {share}, and this is {}", wanted.share);
    saved.identity.as_ref().map_or(Ok(()), |saved| check_identity(saved, &identity()?))
}

/// The state's tensors are on the host, and its stores on the device.
pub fn read(
    context: &Context,
    (wanted, identity): (&Label, impl FnOnce() -> Result<Hashes>),
    origin: Origin,
) -> Result<(Label, Map)> {
    let mut reader = Reader::open(origin)?;
    let whole = || {
        let (Header { label, state }, mut tensors) = (read_header(&mut reader)?, Vec::new());
        check_label(&label, wanted, identity)?;
        let Value::Map(state) = state.allocate(context, &mut tensors)? else { bail!(BadFile, "it holds no state") };
        for (dtype, run) in tensors.iter().flat_map(|(dtype, tensor)| runs(tensor).map(move |run| (*dtype, run))) {
            let direct = run.on_host() && run.dtype() == dtype;
            let stored = if direct { run.clone() } else { Tensor::host_zeros(dtype, run.shape())? };
            // SAFETY: dense host memory that was just allocated, and that nothing else has seen.
            reader.read(unsafe { std::slice::from_raw_parts_mut(stored.data(), stored.bytes()) })?;
            if !direct {
                context.queue.copy(&stored, &run)?;
            }
        }
        reader.check_checksum()?;
        context.queue.wait().map(|()| (label, state))
    };
    whole().map_err(|error| error.within(origin))
}
