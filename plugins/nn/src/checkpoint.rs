//! Reading a network's tensors by name, so that a constructor reads like its checkpoint.

use crate::lora::check_fit;
use crate::{Lora, Stock};
use rillet_sdk::{
    Adapter, Context, Dtype, Map, Result, Source, Tensor, WeightFile, WeightRequest, bail, ensure, error, part_shape,
    same_shape,
};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;

/// What training code wraps around a module's name.
const WRAPPERS: [&str; 3] = ["_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod."];

type Alias = Arc<dyn Fn(&str) -> String + Send + Sync>;

/// One state dict of a weight file.
#[derive(Clone)]
pub struct Checkpoint {
    pub file: Arc<WeightFile>,
    /// The keys that it was found under, such as `generator/`.
    pub nest: String,
    /// From plain names to stored ones.
    names: BTreeMap<String, String>,
    alias: Option<Alias>,
    /// The stored names that a packed file has only in other forms.
    packed: BTreeSet<String>,
    pub adapters: Vec<Lora>,
    /// Another name by which adapters may know a tensor.
    pub adapter_alias: Option<fn(&str) -> String>,
}

/// What a constructor asked for.
#[derive(Default)]
pub struct Survey {
    /// What the tensors take once loaded.
    pub bytes: usize,
    /// What each layer that can be streamed takes of that.
    pub layers: Vec<usize>,
    pub names: BTreeSet<String>,
}

impl Checkpoint {
    /// At each of `levels`, descends into the first key that is there. Wrappers, and then each of `prefixes`, are taken
    /// off the names.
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
            adapters: Vec::new(),
            adapter_alias: None,
        })
    }

    /// From now on, a name is asked for in one naming and looked up as `alias` turns it.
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

    fn plain(&self, name: &str) -> String {
        self.alias.as_ref().map_or_else(|| name.to_owned(), |alias| alias(name))
    }

    fn adapter_names(&self, name: &str) -> Vec<String> {
        [name.to_owned(), self.plain(name)].into_iter().chain(self.adapter_alias.map(|alias| alias(name))).collect()
    }

    pub(crate) fn adapters_of(&self, name: &str) -> Vec<Adapter<'_>> {
        let names = if self.adapters.is_empty() { Vec::new() } else { self.adapter_names(name) };
        self.adapters.iter().flat_map(|lora| lora.adapters(&names)).collect()
    }

    /// Refuses an adapter that changes none of these tensors, and warns of one that has updates for others.
    pub fn check_adapters(&self, context: &Context, names: &[&String]) -> Result<()> {
        let names = || names.iter().flat_map(|name| self.adapter_names(name));
        self.adapters.iter().try_for_each(|lora| lora.check_coverage(context, names()))
    }

    /// With the adapters of the option `lora` in place of its own, if that is given.
    pub fn adapted(&self, context: &Context, source: &Source, options: &Map) -> Result<Arc<Self>> {
        let adapters = options.get("lora").map(|_| Lora::open_all(context, source, options)).transpose()?;
        Ok(Self { adapters: adapters.unwrap_or_else(|| self.adapters.clone()), ..self.clone() }.into())
    }

    /// For a model's description. It tells these weights from others, wherever their files are.
    pub fn identity(&self) -> String {
        self.adapters
            .iter()
            .fold(format!("{:016x}/{}", self.file.digest, self.nest), |all, lora| all + &lora.identity())
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains_key(&self.plain(name))
    }

    /// The plain names, in the file's own naming.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.keys().map(String::as_str)
    }

    pub fn stored_name(&self, name: &str) -> Result<&str> {
        let name = self.plain(name);
        self.names
            .get(&name)
            .map(String::as_str)
            .ok_or_else(|| error!(BadFile, "{} has no tensor `{name}`", self.file.path))
    }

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

    /// Runs a constructor without reading anything, to check every name and shape.
    pub fn survey<T>(&self, context: &Context, build: impl FnOnce(&Loader) -> Result<T>) -> Result<Survey> {
        let survey = RefCell::default();
        build(&Loader { context, checkpoint: self, prefix: String::new(), survey: Some(&survey), stock: None })?;
        Ok(survey.take())
    }

    pub fn loader<'a>(&'a self, context: &'a Context) -> Loader<'a> {
        Loader { context, checkpoint: self, prefix: String::new(), survey: None, stock: None }
    }

    /// Warns of tensors that are not `used`, and that `expected` does not excuse.
    pub fn report_unused(&self, context: &Context, used: &BTreeSet<String>, expected: impl Fn(&str) -> bool) {
        let unused: Vec<_> = self.names().filter(|name| !used.contains(*name) && !expected(name)).collect();
        if let Some(first) = unused.first() {
            context.warn(&format!("{}: {} tensors are not used, such as `{first}`", self.file.path, unused.len()));
        }
    }
}

/// A checkpoint, seen from within one module.
#[derive(Clone)]
pub struct Loader<'a> {
    pub context: &'a Context,
    pub checkpoint: &'a Checkpoint,
    prefix: String,
    survey: Option<&'a RefCell<Survey>>,
    pub stock: Option<&'a Stock<'a>>,
}

impl Loader<'_> {
    #[must_use]
    pub fn at(&self, module: impl Display) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..self.clone() }
    }

    /// Reads a tensor. In a survey the result is an empty stand-in, so pass it through `prepare` before any use.
    pub fn read(&self, request: WeightRequest) -> Result<Tensor> {
        if request.rows.is_some() {
            return self.fetch(request, None);
        }
        self.shelved(&[request.name], |_| self.fetch(request, None))
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn is_survey(&self) -> bool {
        self.survey.is_some()
    }

    /// Checks a tensor's shape, and gives its name in the file and its adapters.
    pub(crate) fn locate(&self, request: &WeightRequest) -> Result<(&str, Vec<Adapter<'_>>)> {
        let (checkpoint, name) = (self.checkpoint, self.full_name(request.name));
        let (stored, plain) = (checkpoint.stored_name(&name)?, checkpoint.plain(&name));
        let (path, (shape, _)) = (&checkpoint.file.path, &checkpoint.file.tensors[stored]);
        ensure!(
            same_shape(shape, request.shape),
            BadFile,
            "{path}: `{plain}` has the shape {shape:?}, not {:?}",
            request.shape
        );
        let adapters = checkpoint.adapters_of(&name);
        adapters.iter().try_for_each(|adapter| check_fit(adapter, request.shape)).map(|()| (stored, adapters))
    }

    /// `kept_bytes` is what a survey counts, if the tensor will be converted.
    pub(crate) fn fetch(&self, request: WeightRequest, kept_bytes: Option<usize>) -> Result<Tensor> {
        let (context, file, name) = (self.context, &self.checkpoint.file, self.full_name(request.name));
        if let Some(given) = self.stock.map(|stock| stock.replacement(context, &name, &request)).transpose()?.flatten()
        {
            return Ok(given);
        }
        let ((stored, adapters), path) = (self.locate(&request)?, &file.path);
        if !self.is_survey() {
            return file.read(context, &WeightRequest { name: stored, adapters: &adapters, ..request });
        }
        ensure!(
            !self.checkpoint.packed.contains(stored),
            InvalidArgument,
            "{path}: `{stored}` was packed with another precision, quantisation or adapter; pack the original model again"
        );
        let dtype = file.tensors[stored].1.filter(|dtype| dtype.is_float());
        let dtype = dtype.ok_or_else(|| {
            error!(
                Unsupported,
                "{path}: `{}` is not stored as floats; use a file in BF16, F16, F32, FP8 or GGUF",
                self.checkpoint.plain(&name)
            )
        })?;
        let merged = if adapters.is_empty() { dtype } else { Dtype::F32 };
        let loaded = request.dtype.unwrap_or(if context.is_cuda() { context.dtype() } else { merged });
        let bytes = request.rows.map_or(Tensor::bytes_for(loaded, &part_shape(request.shape, request.part))?, |_| 0);
        self.stand_in(request.name, kept_bytes.unwrap_or(bytes))
    }

    /// Counts a tensor in the survey.
    pub(crate) fn stand_in(&self, name: &str, bytes: usize) -> Result<Tensor> {
        if let Some(mut survey) = self.survey.map(RefCell::borrow_mut) {
            let name = self.full_name(name);
            survey.bytes += bytes;
            survey.names.extend([self.checkpoint.plain(&name), name]);
        }
        Tensor::host_zeros(Dtype::F32, &[0])
    }

    /// Builds something of which only one part in `parts` will be kept.
    pub(crate) fn discounted<T>(&self, parts: usize, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let (before, built) = (self.surveyed_bytes(), build()?);
        if let Some(mut survey) = self.survey.map(RefCell::borrow_mut) {
            survey.bytes = before + (survey.bytes - before).div_ceil(parts);
        }
        Ok(built)
    }

    fn surveyed_bytes(&self) -> usize {
        self.survey.map_or(0, |survey| survey.borrow().bytes)
    }

    /// As [`Self::discounted`], for a layer: one that is kept whole can be streamed.
    pub(crate) fn counted_as_layer<T>(&self, parts: usize, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let (before, built) = (self.surveyed_bytes(), self.discounted(parts, build)?);
        if let Some(mut survey) = self.survey.map(RefCell::borrow_mut).filter(|_| parts == 1) {
            let kept = survey.bytes - before;
            survey.layers.push(kept);
        }
        Ok(built)
    }

    /// The type that a tensor has in the file.
    pub fn stored_dtype(&self, name: &str) -> Result<Option<Dtype>> {
        Ok(self.checkpoint.file.tensors[self.checkpoint.stored_name(&self.full_name(name))?].1)
    }

    /// In the type that suits products on this device.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.read(WeightRequest { name, shape, ..Default::default() })
    }

    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.read(WeightRequest { name, shape, dtype: Some(Dtype::F32), ..Default::default() })
    }

    /// A matrix that is in no file, in the activations' type.
    pub fn constant(&self, shape @ [rows, columns]: [usize; 2], entry: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
        let (context, entries) =
            (self.context, (0..rows * columns).map(|index| entry(index / columns, index % columns)));
        if let Some(survey) = self.survey {
            survey.borrow_mut().bytes += Tensor::bytes_for(context.dtype(), &shape)?;
            return Tensor::host_zeros(Dtype::F32, &[0]);
        }
        context.keep(&context.to_host(&Tensor::from_f32(entries.collect(), &shape), context.dtype())?, context.dtype())
    }

    /// Works on a tensor that was really read.
    pub fn prepare(&self, tensor: Tensor, work: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
        if self.survey.is_some() { Ok(tensor) } else { work(tensor) }
    }

    /// Builds `count` layers under `module`, reporting progress.
    pub fn layers<T>(
        &self,
        stage: &str,
        module: &str,
        count: usize,
        build: impl Fn(&Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let layer = |index: usize| {
            let layer = build(&self.at(module).at(index))?;
            self.progress(stage, index + 1, count).map(|()| layer)
        };
        (0..count).map(layer).collect()
    }

    pub fn progress(&self, stage: &str, done: usize, total: usize) -> Result<()> {
        if self.survey.is_some() { Ok(()) } else { self.context.progress(stage, done, total) }
    }
}
