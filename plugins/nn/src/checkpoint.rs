//! Reading a network's tensors by name, so that a constructor reads like its checkpoint.

use crate::{Lora, Operand, Stock};
use rillet_sdk::{Context, Dtype, Result, Tensor, WeightFile, WeightRequest, bail, ensure, error};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

/// What training code wraps around a module's name.
const WRAPPERS: [&str; 3] = ["_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod."];

type Alias = Box<dyn Fn(&str) -> String + Send + Sync>;

/// One state dict of a weight file.
pub struct Checkpoint {
    pub file: WeightFile,
    /// The keys that it was found under, such as `generator/`.
    pub nest: String,
    /// From plain names to stored ones.
    names: BTreeMap<String, String>,
    alias: Option<Alias>,
    pub adapters: Vec<Lora>,
}

/// What a constructor asked for.
#[derive(Default)]
pub struct Survey {
    /// What the tensors take once loaded.
    pub bytes: usize,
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
        if file.tensors.keys().any(|name| name.ends_with("quantized_weight_values")) {
            bail!(Unsupported, "{} holds NVFP4 weights; use the release in BF16", file.path);
        }
        let plain = |stored: &String| {
            let name = stored.strip_prefix(&nest).filter(|name| !name.contains('/'))?;
            let name = WRAPPERS.iter().fold(name.to_owned(), |name, wrapper| name.replace(wrapper, ""));
            let name = prefixes.iter().fold(name.as_str(), |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
            Some((name.to_owned(), stored.clone()))
        };
        Ok(Self {
            names: file.tensors.keys().filter_map(plain).collect(),
            file,
            nest,
            alias: None,
            adapters: Vec::new(),
        })
    }

    /// From now on, a name is asked for in one naming and looked up as `alias` turns it.
    pub fn set_alias(&mut self, alias: impl Fn(&str) -> String + Send + Sync + 'static) {
        self.alias = Some(Box::new(alias));
    }

    fn plain(&self, name: &str) -> String {
        self.alias.as_ref().map_or_else(|| name.to_owned(), |alias| alias(name))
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

    /// Warns of tensors that no survey asked for and that `expected` does not excuse.
    pub fn report_unused(&self, context: &Context, survey: &Survey, expected: impl Fn(&str) -> bool) {
        let unused: Vec<_> = self.names().filter(|name| !survey.names.contains(*name) && !expected(name)).collect();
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
        Ok(self.shelved(&[request.name], |_| Ok((&self.fetch(request, None)?).into()))?.values)
    }

    /// Reads a tensor and gives it in FP8, with a scale for each index of its first axis. Adapters are merged first.
    pub fn fp8(&self, request: WeightRequest) -> Result<Operand> {
        let (context, weight) = (self.context, self.fetch(request, Some(Dtype::Fp8))?);
        if self.survey.is_some() {
            return Ok((&weight).into());
        }
        let rows = weight.reshape(&[weight.shape()[0], weight.shape()[1..].iter().product()]);
        let narrow = Operand::quantize(context, &rows, |dtype, shape| context.owned(dtype, shape))?;
        Ok(Operand { values: narrow.values.reshape(weight.shape()), ..narrow })
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(crate) fn is_survey(&self) -> bool {
        self.survey.is_some()
    }

    /// `kept` is the type that a survey counts, if the tensor will be converted.
    pub(crate) fn fetch(&self, request: WeightRequest, kept: Option<Dtype>) -> Result<Tensor> {
        let (checkpoint, name) = (self.checkpoint, self.full_name(request.name));
        if let Some(given) =
            self.stock.map(|stock| stock.replacement(self.context, &name, &request)).transpose()?.flatten()
        {
            return Ok(given);
        }
        let (stored, plain) = (checkpoint.stored_name(&name)?, checkpoint.plain(&name));
        let (path, (shape, dtype)) = (&checkpoint.file.path, &checkpoint.file.tensors[stored]);
        ensure!(shape == request.shape, BadFile, "{path}: `{plain}` has the shape {shape:?}, not {:?}", request.shape);
        let adapters = checkpoint.adapters.iter().filter_map(|lora| lora.adapter(&[&name, &plain], shape).transpose());
        let adapters = adapters.collect::<Result<Vec<_>>>()?;
        let Some(survey) = self.survey else {
            return checkpoint.file.read(self.context, &WeightRequest { name: stored, adapters: &adapters, ..request });
        };
        let dtype = dtype.filter(|dtype| dtype.is_float());
        let dtype = dtype
            .ok_or_else(|| error!(Unsupported, "{path}: `{plain}` is quantised; use a file in BF16, F16 or F32"))?;
        let merged = if adapters.is_empty() { dtype } else { Dtype::F32 };
        let loaded =
            kept.or(request.dtype).unwrap_or(if self.context.is_cuda() { self.context.dtype() } else { merged });
        let mut survey = survey.borrow_mut();
        survey.bytes += request.rows.map_or(Tensor::bytes_for(loaded, shape)?, |_| 0);
        survey.names.extend([name, plain]);
        Tensor::host_zeros(Dtype::F32, &[0])
    }

    /// In the type that suits products on this device.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.read(WeightRequest { name, shape, ..Default::default() })
    }

    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.read(WeightRequest { name, shape, dtype: Some(Dtype::F32), ..Default::default() })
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
