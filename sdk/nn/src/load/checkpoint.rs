//! A network's tensors within a weight file, and the LoRAs to merge into them.

use crate::Lora;
use rillet_sdk::{Adapter, Context, Map, Result, Source, WeightFile, bail, error};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The wrappers that FSDP, activation checkpointing and `torch.compile` add to a module's name.
const WRAPPERS: [&str; 3] = ["_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod."];

/// The most modules that an error lists.
const MAX_NAMED: usize = 4;

type Alias = Arc<dyn Fn(&str) -> String + Send + Sync>;

/// One state dict of a weight file. A tensor's *stored* name is its name in the file, and its *plain* name is that
/// without the nesting, wrappers and prefixes that training code adds.
#[derive(Clone)]
pub struct Checkpoint {
    /// The file, or the shards, that the tensors are in.
    pub file: Arc<WeightFile>,
    /// The keys that the state dict was found under, such as `generator/`.
    pub nest: String,
    /// From plain names to stored ones.
    names: BTreeMap<String, String>,
    alias: Option<Alias>,
    /// The stored names that a packed file has only in other forms.
    pub(crate) packed: BTreeSet<String>,
    /// The LoRAs that are merged into tensors as they are read.
    pub loras: Vec<Lora>,
    /// Gives another name by which LoRAs may know a tensor.
    pub lora_alias: Option<fn(&str) -> String>,
}

impl Checkpoint {
    /// Opens the file that the user has `given`, else the first of the `usual` names that the folder has. Files of two
    /// models are an error.
    pub fn find(source: &Source, given: Option<&str>, usual: &[&str]) -> Result<Arc<Self>> {
        let path = if given.is_some() { given } else { source.find_one(usual)? };
        let path = path.ok_or_else(|| error!(NotFound, "the model's folder has no {}", usual.join(" or ")))?;
        Self::new(source.weights(path)?, &[], &[]).map(Arc::new)
    }

    /// Finds a state dict in `file`: at each of `levels`, it descends into the first key that is there. FSDP's and
    /// `torch.compile`'s wrappers, and then each of `prefixes`, are taken off the names.
    pub fn new(file: WeightFile, levels: &[&[&str]], prefixes: &[&str]) -> Result<Self> {
        let mut nest = String::new();
        for keys in levels {
            let mut deeper = keys.iter().map(|key| format!("{nest}{key}/"));
            nest = deeper.find(|deeper| file.tensors.keys().any(|name| name.starts_with(deeper))).unwrap_or(nest);
        }
        let plain = |stored: &String| {
            let name = stored.strip_prefix(&nest).filter(|name| !name.contains('/'))?;
            let name = WRAPPERS.iter().fold(name.to_owned(), |name, wrapper| name.replace(wrapper, ""));
            let name = prefixes.iter().fold(name.as_str(), |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
            Some((name.to_owned(), stored.clone()))
        };
        Ok(Self {
            names: file.tensors.keys().filter_map(plain).collect(),
            packed: file.packed_tensors().map(str::to_owned).collect(),
            file: file.into(),
            nest,
            alias: None,
            loras: Vec::new(),
            lora_alias: None,
        })
    }

    /// For a file in another naming than the constructor's: `alias` turns each name that is asked for into the file's
    /// plain name.
    pub fn set_alias(&mut self, alias: impl Fn(&str) -> String + Send + Sync + 'static) {
        self.alias = Some(Arc::new(alias));
    }

    /// From now on, `name` is read from another tensor of the file, which must have its shape.
    pub fn redirect(&mut self, name: &str, stored: String) -> Result<()> {
        let (file, shape_of) = (&self.file, |stored: &str| self.file.tensors.get(stored).map(|tensor| &tensor.0));
        let (wanted, found) = (shape_of(self.stored_name(name)?), shape_of(&stored));
        let found = found.ok_or_else(|| error!(BadFile, "{} has no tensor `{stored}`", file.path))?;
        if let Some(wanted) = wanted.filter(|wanted| *wanted != found) {
            bail!(
                BadFile,
                "{}: `{stored}` has the shape {found:?}, and stands for `{name}`, which has {wanted:?}",
                file.path
            );
        }
        self.names.insert(self.plain(name), stored);
        Ok(())
    }

    pub(crate) fn plain(&self, name: &str) -> String {
        self.alias.as_ref().map_or_else(|| name.to_owned(), |alias| alias(name))
    }

    fn lora_names(&self, name: &str) -> Vec<String> {
        [name.to_owned(), self.plain(name)].into_iter().chain(self.lora_alias.map(|alias| alias(name))).collect()
    }

    pub(crate) fn lora_updates_of(&self, name: &str) -> Vec<Adapter<'_>> {
        let names = if self.loras.is_empty() { Vec::new() } else { self.lora_names(name) };
        self.loras.iter().flat_map(|lora| lora.adapters(self, &names)).collect()
    }

    /// Refuses a LoRA that changes none of the tensors `names`, and warns of one that also has updates for other
    /// tensors.
    pub fn check_loras(&self, context: &Context, names: &[&String]) -> Result<()> {
        let names = || names.iter().flat_map(|name| self.lora_names(name));
        self.loras.iter().try_for_each(|lora| lora.check_coverage(context, self, names()))
    }

    /// A copy with the LoRAs of the option `lora` in place of its own, if that option is given.
    pub fn with_loras(&self, context: &Context, source: &Source, options: &Map) -> Result<Arc<Self>> {
        let adapters = options.get("lora").map(|_| Lora::open_all(context, source, options)).transpose()?;
        Ok(Self { loras: adapters.unwrap_or_else(|| self.loras.clone()), ..self.clone() }.into())
    }

    /// The checkpoint's entry under `contents` in a model's description: every tensor, and what each LoRA does to it.
    pub fn contents(&self) -> Map {
        let adapters: Vec<Map> = self.loras.iter().map(|lora| lora.contents(self)).collect();
        Map::new()
            .with("names", self.names().collect::<Vec<_>>())
            .with("tensors", self.file.contents(self.names.values().map(String::as_str)))
            .with("adapters", adapters)
    }

    /// The `identity` of a model's description: a digest of a sample of the weights. Saved state of format 1 depends on
    /// it.
    pub fn identity(&self) -> String {
        self.loras.iter().fold(format!("{:016x}/{}", self.file.digest, self.nest), |all, lora| all + &lora.identity())
    }

    /// Whether the state dict has a tensor of this name.
    pub fn has(&self, name: &str) -> bool {
        self.names.contains_key(&self.plain(name))
    }

    /// The plain names, in the file's own naming.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.keys().map(String::as_str)
    }

    /// A tensor's name in the file, or an error if it is missing.
    pub fn stored_name(&self, name: &str) -> Result<&str> {
        let name = self.plain(name);
        self.names
            .get(&name)
            .map(String::as_str)
            .ok_or_else(|| error!(BadFile, "{} has no tensor `{name}`", self.file.path))
    }

    /// A tensor's shape, which must have `RANK` sides above 0.
    pub fn shape<const RANK: usize>(&self, name: &str) -> Result<[usize; RANK]> {
        let shape = &self.file.tensors[self.stored_name(name)?].0;
        let odd = || {
            error!(
                BadFile,
                "{}: `{}` has the shape {shape:?}, not one of {RANK} sides above 0",
                self.file.path,
                self.plain(name)
            )
        };
        shape.as_slice().try_into().ok().filter(|_| !shape.contains(&0)).ok_or_else(odd)
    }

    /// How many layers there are: one more than the highest number that follows `prefix` in a name.
    pub fn count_layers(&self, prefix: &str) -> usize {
        let number = |name: &str| name.strip_prefix(prefix)?.split('.').next()?.parse::<u16>().ok();
        self.names().filter_map(number).max().map_or(0, |last| usize::from(last) + 1)
    }

    /// Checks the tensors that are not `used`, and that `expected` does not excuse. A whole unread module means that
    /// the file is of another architecture, and is an error. Anything else, such as a trainer's buffers, gets a
    /// warning.
    pub fn report_unused(
        &self,
        context: &Context,
        used: &BTreeSet<String>,
        expected: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let unused: Vec<_> = self.names().filter(|name| !used.contains(*name) && !expected(name)).collect();
        let is_weight = |name: &&str| {
            let in_layer = name.split('.').any(|part| part.parse::<usize>().is_ok());
            let is_matrix = self.file.tensors[&self.names[*name]].0.len() > 1;
            name.ends_with("weight") && (in_layer || is_matrix)
        };
        let is_read =
            |module: &str| used.range(module.to_owned()..).next().is_some_and(|name| name.starts_with(module));
        let outermost_unread = |name: &'_ str| -> Option<String> {
            name.match_indices('.')
                .map(|(dot, _)| dot)
                .find(|dot| !is_read(&name[..=*dot]))
                .map(|dot| name[..dot].into())
        };
        let modules: BTreeSet<String> = unused.iter().copied().filter(is_weight).filter_map(outermost_unread).collect();
        // A packed model goes on opening, whatever the release that packed it let through.
        if !modules.is_empty() && !self.file.is_packed() {
            let named: Vec<_> = modules.iter().take(MAX_NAMED).map(|module| format!("`{module}`")).collect();
            let more = if modules.len() > MAX_NAMED {
                format!(" and {} more", modules.len() - MAX_NAMED)
            } else {
                String::new()
            };
            bail!(
                Unsupported,
                "{} has modules that this network would run without: {}{more}; it is another kind of model, or its config is another's",
                self.file.path,
                named.join(", ")
            );
        }
        if let Some(first) = unused.first() {
            context.warn(&format!("{}: {} tensors are not used, such as `{first}`", self.file.path, unused.len()));
        }
        Ok(())
    }
}
