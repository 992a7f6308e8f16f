//! Adapters in the namings of PEFT, kohya and ComfyUI. They are merged into the weights as those are read.

use crate::Checkpoint;
use rillet_sdk::{Adapter, Context, Dtype, Map, Result, Source, WeightFile, WeightRequest, bail, ensure, error};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

/// What follows a module's name in the two factors.
const FACTORS: [[&str; 2]; 4] = [
    [".lora_A.weight", ".lora_B.weight"],
    [".lora_A.default.weight", ".lora_B.default.weight"],
    [".lora_down.weight", ".lora_up.weight"],
    [".lora.down.weight", ".lora.up.weight"],
];
/// What follows it in a whole difference, and in the tensor that that is for.
const DIFFERENCES: [[&str; 2]; 3] = [[".diff", ".weight"], [".diff_b", ".bias"], [".diff_m", ".modulation"]];
/// With one of these, a module's factors alone would give a wrong weight.
const OTHER_METHODS: [&str; 3] = [".dora_scale", ".lora_magnitude_vector", ".lora_mid."];
/// What trainers put before a module's name.
const PREFIXES: [&str; 7] =
    ["base_model_", "model_", "diffusion_model_", "transformer_", "lora_unet_", "pipe_", "dit_"];
const NESTS: [&[&str]; 2] = [&["state_dict"], &["generator_lora"]];

/// By stored names.
struct Update {
    down: String,
    up: Option<String>,
    scale: f32,
}

#[derive(Clone)]
pub struct Lora {
    pub file: Arc<WeightFile>,
    /// By the `key` of their tensors.
    updates: Arc<BTreeMap<String, Vec<Update>>>,
    /// The tensors that are no part of an update.
    strays: Vec<String>,
}

/// A name without what differs between trainers: kohya's has underscores for dots.
fn key(name: &str) -> String {
    let flat = name.replace('.', "_");
    let mut rest = flat.as_str();
    while let Some(shorter) = PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        rest = shorter.trim_start_matches('_');
    }
    rest.to_owned()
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

/// PEFT keeps alpha beside the weights. Also gives the power of the rank that it is divided by.
fn configured_alpha(source: &Source, path: &str) -> Result<(Option<f64>, f64)> {
    let by_peft = Path::new(path).file_stem().is_some_and(|stem| stem == "adapter_model");
    let Some(config) = by_peft.then(|| source.settings_beside(path, "adapter_config.json")).flatten() else {
        return Ok((None, 1.0));
    };
    let json = source.json(&config)?;
    let patterned = json["alpha_pattern"].as_object().is_some_and(|pattern| !pattern.is_empty());
    ensure!(!patterned, Unsupported, "{config} has an `alpha_pattern`; merge this adapter with PEFT");
    Ok((json["lora_alpha"].as_f64(), if json["use_rslora"] == true { 0.5 } else { 1.0 }))
}

impl Lora {
    /// From a map of `file`, `alpha` and `strength`.
    pub fn open(context: &Context, source: &Source, lora: &Map) -> Result<Self> {
        let path = lora.need("file", Map::text)?;
        let (checkpoint, strength) =
            (Checkpoint::new(source.weights(path)?, &NESTS, &[])?, lora.float("strength").unwrap_or(1.0));
        let (file, (configured, power)) = (&checkpoint.file, configured_alpha(source, path)?);
        let (mut updates, mut used) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        for name in checkpoint.names() {
            if OTHER_METHODS.iter().any(|mark| name.contains(mark)) {
                bail!(Unsupported, "{path}: `{name}` is of DoRA or a Tucker decomposition, which cannot be applied");
            }
            let down = checkpoint.stored_name(name)?.to_owned();
            let after = |[ending, other]: &[&'static str; 2]| Some((name.strip_suffix(ending)?, *other));
            if let Some((module, target)) = DIFFERENCES.iter().find_map(after) {
                used.insert(name.to_owned());
                updates.entry(key(&format!("{module}{target}"))).or_default().push(Update {
                    down,
                    up: None,
                    scale: strength as f32,
                });
            } else if let Some((module, ending)) = FACTORS.iter().find_map(after) {
                let (up, alpha) = (format!("{module}{ending}"), format!("{module}.alpha"));
                let stored_alpha =
                    checkpoint.stored_name(&alpha).ok().map(|alpha| read_alpha(context, file, alpha)).transpose()?;
                let rank = file.tensors[&down].0.first().map_or(1.0, |rank| *rank as f64);
                let scale = strength
                    * lora.float("alpha").or(stored_alpha).or(configured).map_or(1.0, |alpha| alpha / rank.powf(power));
                ensure!((scale as f32).is_finite(), BadFile, "{path}: `{module}` would be scaled by {scale}");
                let update = Update { down, up: Some(checkpoint.stored_name(&up)?.to_owned()), scale: scale as f32 };
                updates.entry(key(&format!("{module}.weight"))).or_default().push(update);
                used.extend([name.to_owned(), up, alpha]);
            }
        }
        let strays = checkpoint.names().filter(|name| !used.contains(*name)).map(str::to_owned).collect();
        Ok(Self { file: file.clone(), updates: updates.into(), strays })
    }

    /// Those of the option `lora`.
    pub fn open_all(context: &Context, source: &Source, options: &Map) -> Result<Vec<Self>> {
        options.maps("lora").map(|lora| Self::open(context, source, lora)).collect()
    }

    /// The updates of a tensor that goes by any of `names`.
    pub(crate) fn adapters(&self, names: &[String]) -> impl Iterator<Item = Adapter<'_>> + use<'_> {
        let updates = names.iter().find_map(|name| self.updates.get(&key(name))).into_iter().flatten();
        updates.map(|Update { down, up, scale }| Adapter { file: &self.file, down, up: up.as_deref(), scale: *scale })
    }

    /// Tells it from any adapter that changes weights otherwise.
    pub(crate) fn identity(&self) -> String {
        let scales = self
            .updates
            .values()
            .flatten()
            .fold(0u32, |sum, update| sum.rotate_left(1).wrapping_add(update.scale.to_bits()));
        format!("+{:016x}*{scales:08x}", self.file.digest)
    }

    /// An adapter that matches none of `names` is an error, and one that matches in part is a warning.
    pub(crate) fn check_coverage(&self, context: &Context, names: impl Iterator<Item = String>) -> Result<()> {
        let (keys, mut applied, mut left) = (names.map(|name| key(&name)).collect::<BTreeSet<_>>(), 0, Vec::new());
        for (key, updates) in self.updates.iter() {
            let tensors = updates.iter().flat_map(|update| [Some(&update.down), update.up.as_ref()]).flatten();
            if keys.contains(key) { applied += tensors.count() } else { left.extend(tensors) }
        }
        left.extend(&self.strays);
        let (path, example) = (&self.file.path, left.first().map_or("none", |name| name.as_str()));
        ensure!(
            applied > 0,
            BadFile,
            "{path}: no tensor is a `lora_A`, `lora_down` or `diff` of this network; it has, for one, `{example}`"
        );
        if !left.is_empty() {
            context.warn(&format!(
                "{path}: {applied} tensors were applied and {} were not, such as `{example}`",
                left.len()
            ));
        }
        Ok(())
    }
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
