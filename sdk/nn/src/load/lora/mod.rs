//! LoRAs in the namings of PEFT, kohya and ComfyUI. They are merged into the weights as those are read.

mod alpha;
mod names;

use crate::Checkpoint;
use alpha::Alphas;
use names::{Role, key};
use rillet_sdk::{
    Adapter, Context, Dtype, Map, Result, Source, WeightFile, WeightRequest, bail, ensure, error, with_slashes,
};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, OnceLock};

const NESTS: [&[&str]; 2] = [&["state_dict"], &["generator_lora"]];
/// What PEFT and diffusers call the file in a LoRA's folder.
const FILES_IN_FOLDER: [&str; 4] =
    ["adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin"];

struct Update {
    /// The LoRA's name for the tensor that this is added to.
    target: String,
    /// By stored names.
    down: String,
    up: Option<String>,
    scale: f32,
}

impl Update {
    fn tensors(&self) -> impl Iterator<Item = &str> {
        [Some(self.down.as_str()), self.up.as_deref()].into_iter().flatten()
    }
}

/// How a LoRA's names meet those of its network.
struct Matching {
    prefix: String,
    /// The indices of the updates, by the `key` of their tensors.
    updates: BTreeMap<String, Vec<usize>>,
}

/// One LoRA file, with the scale of each of its updates. Put it in [`Checkpoint::loras`] to apply it.
#[derive(Clone)]
pub struct Lora {
    /// The file that holds the factors.
    pub file: Arc<WeightFile>,
    /// In the order of their targets' keys.
    updates: Arc<[Update]>,
    matching: Arc<OnceLock<Matching>>,
    /// The tensors that are no part of an update.
    strays: Vec<String>,
}

fn read_alpha(context: &Context, file: &WeightFile, name: &str) -> Result<f64> {
    let (shape, stored) = &file.tensors[name];
    ensure!(shape.iter().all(|side| *side == 1), BadFile, "{}: `{name}` is not one number", file.path);
    let dtype = stored.filter(|stored| matches!(stored, Dtype::I32 | Dtype::I64)).unwrap_or(Dtype::F32);
    let value = context.to_host(
        &file.read(context, &WeightRequest { name, shape, dtype: Some(dtype), ..Default::default() })?,
        dtype,
    )?;
    Ok(match dtype {
        Dtype::I32 => value.as_slice::<i32>()[0].into(),
        Dtype::I64 => value.as_slice::<i64>()[0] as f64,
        _ => value.as_slice::<f32>()[0].into(),
    })
}

/// `path` is a file, or a folder as PEFT or diffusers saves it.
fn open_file(source: &Source, path: &str) -> Result<WeightFile> {
    source.weights(path).or_else(|fault| {
        let mut within = FILES_IN_FOLDER.iter().map(|name| with_slashes(Path::new(path).join(name)));
        let found = within.find(|file| source.has(file) || Path::new(&source.full_path(file)).is_file());
        found.map_or(Err(fault), |file| source.weights(&file))
    })
}

fn refuse_other_kinds(adapter: &Checkpoint) -> Result<()> {
    let path = &adapter.file.path;
    if let Some((name, kind)) = adapter.names().find_map(|name| Some((name, names::other_kind(name)?))) {
        bail!(
            Unsupported,
            "{path}: `{name}` is of {kind}, which cannot be applied; merge it with the program that trained it"
        );
    }
    let own_name = |name| if let Some(Role::Down { adapter, .. }) = names::role(name) { Some(adapter) } else { None };
    let adapters: BTreeSet<&str> = adapter.names().filter_map(own_name).filter(|name| !name.is_empty()).collect();
    ensure!(
        adapters.len() <= 1,
        Unsupported,
        "{path} holds several of PEFT's adapters, and does not say which were active: {}; save each alone",
        Vec::from_iter(adapters).join(", ")
    );
    Ok(())
}

impl Lora {
    /// Opens one item of the option `lora`: a map of `file`, `alpha` and `strength`.
    pub fn open(context: &Context, source: &Source, lora: &Map) -> Result<Self> {
        let checkpoint = Checkpoint::new(open_file(source, lora.need("file", Map::text)?)?, &NESTS, &[])?;
        let (file, strength) = (&checkpoint.file, lora.float("strength").unwrap_or(1.0));
        // A packed model goes on opening, whatever the release that packed it let through.
        if !file.is_packed() {
            refuse_other_kinds(&checkpoint)?;
        }
        let alphas = Alphas::read(source, &checkpoint, lora.float("alpha").is_some())?;
        let (mut updates, mut used) = (Vec::new(), BTreeSet::new());
        for (name, role) in checkpoint.names().filter_map(|name| Some((name, names::role(name)?))) {
            let down = checkpoint.stored_name(name)?.to_owned();
            used.insert(name.to_owned());
            match role {
                Role::Difference { target } => updates.push(Update { target, down, up: None, scale: strength as f32 }),
                Role::Down { module, up, bias, .. } => {
                    let alpha = format!("{module}.alpha");
                    let stored_alpha = checkpoint
                        .stored_name(&alpha)
                        .ok()
                        .map(|alpha| read_alpha(context, file, alpha))
                        .transpose()?;
                    let rank = file.tensors[&down].0.first().copied().unwrap_or(1);
                    let scale = (strength * alphas.scale(module, rank, lora.float("alpha").or(stored_alpha))) as f32;
                    ensure!(scale.is_finite(), BadFile, "{}: `{module}` would be scaled by {scale}", file.path);
                    let stored_up = Some(checkpoint.stored_name(&up)?.to_owned());
                    updates.push(Update { target: format!("{module}.weight"), down, up: stored_up, scale });
                    if let Ok(bias) = checkpoint.stored_name(&bias) {
                        updates.push(Update { target: format!("{module}.bias"), down: bias.into(), up: None, scale });
                    }
                    used.extend([up, bias, alpha]);
                }
            }
        }
        updates.sort_by_cached_key(|update| key(&update.target));
        let strays = checkpoint.names().filter(|name| !used.contains(*name)).map(str::to_owned).collect();
        Ok(Self { file: file.clone(), updates: updates.into(), matching: Arc::default(), strays })
    }

    /// Opens every item of the option `lora`.
    pub fn open_all(context: &Context, source: &Source, options: &Map) -> Result<Vec<Self>> {
        options.maps("lora").map(|lora| Self::open(context, source, lora)).collect()
    }

    fn matching(&self, network: &Checkpoint) -> &Matching {
        self.matching.get_or_init(|| {
            let targets: Vec<&str> = self.updates.iter().map(|update| update.target.as_str()).collect();
            let (prefix, mut updates) = (names::unknown_prefix(network, &targets), BTreeMap::<_, Vec<_>>::new());
            for (index, target) in targets.iter().enumerate() {
                updates.entry(key(target.strip_prefix(prefix).unwrap_or(target))).or_default().push(index);
            }
            Matching { prefix: prefix.to_owned(), updates }
        })
    }

    /// The updates of a tensor of `network` that goes by any of `names`.
    pub(crate) fn adapters(
        &self,
        network: &Checkpoint,
        names: &[String],
    ) -> impl Iterator<Item = Adapter<'_>> + use<'_> {
        let updates = &self.matching(network).updates;
        names.iter().find_map(|name| updates.get(&key(name))).into_iter().flatten().map(|index| {
            let Update { down, up, scale, .. } = &self.updates[*index];
            Adapter { file: &self.file, down, up: up.as_deref(), scale: *scale }
        })
    }

    /// All that it does to `network`, for a description's `contents`.
    pub(crate) fn contents(&self, network: &Checkpoint) -> Map {
        let updates = &self.matching(network).updates;
        let all =
            || updates.iter().flat_map(|(key, indices)| indices.iter().map(move |index| (key, &self.updates[*index])));
        let effect = |(key, update): (&String, &Update)| {
            Map::new()
                .with("for", key.as_str())
                .with("factors", update.tensors().count())
                .with("scale", f64::from(update.scale))
        };
        Map::new()
            .with("updates", all().map(effect).collect::<Vec<_>>())
            .with("tensors", self.file.contents(all().flat_map(|(_, update)| update.tensors())))
    }

    /// This LoRA's share of [`Checkpoint::identity`].
    pub(crate) fn identity(&self) -> String {
        let scales =
            self.updates.iter().fold(0u32, |sum, update| sum.rotate_left(1).wrapping_add(update.scale.to_bits()));
        format!("+{:016x}*{scales:08x}", self.file.digest)
    }

    /// A LoRA that matches none of `names` is an error, and one that matches in part is a warning.
    pub(crate) fn check_coverage(
        &self,
        context: &Context,
        network: &Checkpoint,
        names: impl Iterator<Item = String>,
    ) -> Result<()> {
        let (keys, mut applied, mut left) = (names.map(|name| key(&name)).collect::<BTreeSet<_>>(), 0, Vec::new());
        let Matching { prefix, updates } = self.matching(network);
        for (key, indices) in updates {
            let tensors = indices.iter().flat_map(|index| self.updates[*index].tensors());
            if keys.contains(key) { applied += tensors.count() } else { left.extend(tensors) }
        }
        left.extend(self.strays.iter().map(String::as_str));
        let (path, example) = (&self.file.path, left.first().copied().unwrap_or("none"));
        ensure!(
            applied > 0,
            BadFile,
            "{path}: no tensor is a `lora_A`, `lora_down` or `diff` of this network; it has, for one, `{example}`"
        );
        let replaces = |name: &&String| keys.contains(&key(name.strip_prefix(prefix).unwrap_or(name)));
        if let Some(name) = self.strays.iter().find(replaces).filter(|_| !self.file.is_packed()) {
            bail!(
                Unsupported,
                "{path}: `{name}` replaces a whole tensor, as PEFT's `modules_to_save` does, which cannot be applied; merge it with the program that trained it"
            );
        }
        if !left.is_empty() {
            context.warn(&format!(
                "{path}: {applied} tensors were applied and {} were not, such as `{example}`",
                left.len()
            ));
        }
        Ok(())
    }
}

/// Whether two updates add the same, by every byte of their tensors.
pub(crate) fn is_same_update(context: &Context, a: &Adapter, b: &Adapter) -> bool {
    let hashes = |Adapter { file, down, up, .. }: &Adapter| {
        [Some(*down), *up]
            .into_iter()
            .flatten()
            .map(|name| file.hash(context, Some(name)).ok())
            .collect::<Option<Vec<_>>>()
    };
    let same_tensors = std::ptr::eq(a.file, b.file) && (a.down, a.up) == (b.down, b.up);
    a.scale == b.scale && (same_tensors || hashes(a).is_some_and(|own| Some(own) == hashes(b)))
}

pub(crate) fn check_fit(Adapter { file, down, up, .. }: &Adapter, weight: &[usize]) -> Result<()> {
    let matrix = |shape: &[usize]| {
        shape.split_first().map(|(rows, rest)| (*rows, rest.iter().fold(1usize, |all, side| all.saturating_mul(*side))))
    };
    let (path, shape_of) = (&file.path, |name: &str| &file.tensors[name].0);
    let Some(up) = up else {
        let sides = |shape: &[usize]| shape.iter().copied().filter(|side| *side != 1).collect::<Vec<_>>();
        let misfit = || error!(BadFile, "{path}: `{down}` {:?} does not fit a tensor of {weight:?}", shape_of(down));
        return (sides(shape_of(down)) == sides(weight)).then_some(()).ok_or_else(misfit);
    };
    let product =
        matrix(shape_of(up)).zip(matrix(shape_of(down))).filter(|((_, rank), (other, _))| rank == other && *rank > 0);
    ensure!(
        product.is_some_and(|((outputs, _), (_, inputs))| matrix(weight) == Some((outputs, inputs))),
        BadFile,
        "{path}: `{down}` {:?} and `{up}` {:?} do not fit a weight of {weight:?}",
        shape_of(down),
        shape_of(up)
    );
    Ok(())
}
