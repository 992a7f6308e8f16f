//! Reading a network's tensors by name, so that a constructor reads like its checkpoint.

use crate::load::lora::check_fit;
use crate::{Checkpoint, LoadOverrides};
use rillet_sdk::{Adapter, Context, Dtype, Result, Tensor, WeightRequest, ensure, part_shape, same_shape, try_collect};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;

/// What a constructor asked for when it was run without reading anything.
#[derive(Default)]
pub struct DryRun {
    /// The memory that the tensors take once loaded.
    pub bytes: usize,
    /// The share of `bytes` of each layer that can be offloaded.
    pub layers: Vec<usize>,
    /// The tensors that the constructor reads.
    pub names: BTreeSet<String>,
    /// The bytes of second copies, which are neither offloaded nor split with their layers. They join `bytes` at the end.
    copies: usize,
}

impl Checkpoint {
    /// Runs a constructor without reading anything, to check every name and shape.
    pub fn dry_run<T>(&self, context: &Context, build: impl FnOnce(&Loader) -> Result<T>) -> Result<DryRun> {
        let dry_run = RefCell::default();
        build(&Loader { context, checkpoint: self, prefix: String::new(), dry_run: Some(&dry_run), overrides: None })?;
        let counted: DryRun = dry_run.take();
        Ok(DryRun { bytes: counted.bytes + counted.copies, copies: 0, ..counted })
    }

    /// A loader at the checkpoint's root, which really reads.
    pub fn loader<'a>(&'a self, context: &'a Context) -> Loader<'a> {
        Loader { context, checkpoint: self, prefix: String::new(), dry_run: None, overrides: None }
    }
}

/// Reads a checkpoint's tensors by their names within one module, as candle's `VarBuilder` does.
#[derive(Clone)]
pub struct Loader<'a> {
    /// The device and the precision to load for.
    pub context: &'a Context,
    /// Where the tensors come from.
    pub checkpoint: &'a Checkpoint,
    prefix: String,
    dry_run: Option<&'a RefCell<DryRun>>,
    /// Tensors to take in place of the file's, when a model is derived from another.
    pub overrides: Option<&'a LoadOverrides<'a>>,
}

impl Loader<'_> {
    /// The loader of a submodule, such as `self_attn` or a layer's number.
    #[must_use]
    pub fn at(&self, module: impl Display) -> Self {
        Self { prefix: format!("{}{module}.", self.prefix), ..self.clone() }
    }

    /// Reads a tensor. A dry run gives an empty stand-in, so do any work on the result within [`Self::prepare`].
    pub fn read(&self, request: WeightRequest) -> Result<Tensor> {
        if request.rows.is_some() {
            return self.fetch(request, None);
        }
        self.cached(&[request.name], |_| self.fetch(request, None))
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// The full name of a submodule, or with an empty name, of this loader's own module.
    pub(crate) fn module_name(&self, module: &str) -> String {
        self.full_name(module).trim_end_matches('.').to_owned()
    }

    /// Runs a constructor past the weight cache and its replacements, for a second copy of tensors in another form.
    pub(crate) fn uncached<T>(&self, build: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let (before, built) = (self.counted_bytes(), build(&Self { overrides: None, ..self.clone() })?);
        if let Some(mut dry_run) = self.dry_run.map(RefCell::borrow_mut) {
            dry_run.copies += std::mem::replace(&mut dry_run.bytes, before) - before;
        }
        Ok(built)
    }

    /// Whether this is a dry run, which checks names and shapes and reads nothing.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }

    /// Checks a tensor's shape, and gives its name in the file and its LoRAs.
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
        let adapters = checkpoint.lora_updates_of(&name);
        adapters.iter().try_for_each(|adapter| check_fit(adapter, request.shape)).map(|()| (stored, adapters))
    }

    /// `kept_bytes` is what a dry run counts, if the tensor will be converted.
    pub(crate) fn fetch(&self, request: WeightRequest, kept_bytes: Option<usize>) -> Result<Tensor> {
        let (context, file, name) = (self.context, &self.checkpoint.file, self.full_name(request.name));
        if let Some(given) =
            self.overrides.map(|overrides| overrides.replacement(context, &name, &request)).transpose()?.flatten()
        {
            return Ok(given);
        }
        let ((stored, adapters), path) = (self.locate(&request)?, &file.path);
        if !self.is_dry_run() {
            return file.read(context, &WeightRequest { name: stored, adapters: &adapters, ..request });
        }
        ensure!(
            !self.checkpoint.packed.contains(stored),
            InvalidArgument,
            "{path}: `{stored}` was packed with another precision, quantisation or LoRA; pack the original model again"
        );
        ensure!(
            file.tensors[stored].1.is_some_and(|dtype| dtype.is_float()),
            Unsupported,
            "{path}: `{}` is not stored as floats; use a file in BF16, F16, F32, FP8 or GGUF",
            self.checkpoint.plain(&name)
        );
        let loaded = request.dtype.map_or_else(|| file.loaded_dtype(context, stored, !adapters.is_empty()), Ok)?;
        let bytes = request.rows.map_or(Tensor::bytes_for(loaded, &part_shape(request.shape, request.part))?, |_| 0);
        self.stand_in(request.name, kept_bytes.unwrap_or(bytes))
    }

    /// Counts a tensor in the dry run.
    pub(crate) fn stand_in(&self, name: &str, bytes: usize) -> Result<Tensor> {
        if let Some(mut dry_run) = self.dry_run.map(RefCell::borrow_mut) {
            let name = self.full_name(name);
            dry_run.bytes += bytes;
            dry_run.names.extend([self.checkpoint.plain(&name), name]);
        }
        Tensor::host_zeros(Dtype::F32, &[0])
    }

    /// Builds weights of which this rank keeps only one share in `parts`, and counts only that share.
    pub(crate) fn discounted<T>(&self, parts: usize, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let (before, built) = (self.counted_bytes(), build()?);
        if let Some(mut dry_run) = self.dry_run.map(RefCell::borrow_mut) {
            dry_run.bytes = before + (dry_run.bytes - before).div_ceil(parts);
        }
        Ok(built)
    }

    fn counted_bytes(&self) -> usize {
        self.dry_run.map_or(0, |dry_run| dry_run.borrow().bytes)
    }

    /// As [`Self::discounted`], for a layer: one that is kept whole can be offloaded.
    pub(crate) fn counted_as_layer<T>(&self, parts: usize, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let (before, built) = (self.counted_bytes(), self.discounted(parts, build)?);
        if let Some(mut dry_run) = self.dry_run.map(RefCell::borrow_mut).filter(|_| parts == 1) {
            let kept = dry_run.bytes - before;
            dry_run.layers.push(kept);
        }
        Ok(built)
    }

    /// The type that a tensor has in the file.
    pub fn stored_dtype(&self, name: &str) -> Result<Option<Dtype>> {
        Ok(self.checkpoint.file.tensors[self.checkpoint.stored_name(&self.full_name(name))?].1)
    }

    /// Reads a GEMM weight, in the type that suits this device.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.read(WeightRequest { name, shape, ..Default::default() })
    }

    /// Reads a tensor as f32, as norms and biases need it.
    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.read(WeightRequest { name, shape, dtype: Some(Dtype::F32), ..Default::default() })
    }

    /// A matrix that is in no file, in the activations' type.
    pub fn constant(&self, shape @ [rows, columns]: [usize; 2], entry: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
        let (context, entries) =
            (self.context, (0..rows * columns).map(|index| entry(index / columns, index % columns)));
        if let Some(dry_run) = self.dry_run {
            dry_run.borrow_mut().bytes += Tensor::bytes_for(context.dtype(), &shape)?;
            return Tensor::host_zeros(Dtype::F32, &[0]);
        }
        let matrix = Tensor::from_f32(try_collect(rows * columns, entries)?, &shape);
        context.keep(&context.to_host(&matrix, context.dtype())?, context.dtype())
    }

    /// Applies `work` to a tensor, unless this is a dry run and the tensor a stand-in.
    pub fn prepare(&self, tensor: Tensor, work: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
        if self.dry_run.is_some() { Ok(tensor) } else { work(tensor) }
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

    /// Reports progress to the host, unless this is a dry run.
    pub fn progress(&self, stage: &str, done: usize, total: usize) -> Result<()> {
        if self.dry_run.is_some() { Ok(()) } else { self.context.progress(stage, done, total) }
    }
}
