//! A loaded model.

use super::inputs::{detached, with_inputs};
use super::precompile::{Precompiler, Request, without_handles};
use super::{Runtime, fingerprint};
use crate::context::{Context, Precision};
use crate::device::{Account, Queue};
use crate::kv::PrefixCache;
use crate::loader::{Family, Registry, entry};
use crate::saved::{Identity, compare_on_ranks};
use crate::schema::CORE;
use crate::transport::{Layout, ParallelConfig};
use crate::weights::{Packer, Reads, Source, folder_of};
use rillet_abi as abi;
use rillet_base::ffi::c_string;
use rillet_base::{Map, Result, Value, bail, ensure, error, unknown_name};
use std::ffi::c_void;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

const IDENTITY_TASK: &str = "identity";

pub struct Model {
    pub runtime: Arc<Runtime>,
    pub family: Arc<Family>,
    pub precision: Precision,
    pub layout: Layout,
    raw: usize,
    /// A number that no other model has, so that none takes this one's cached prefixes.
    number: u64,
    /// The memory account, which derived models share.
    account: Arc<Account>,
    description: Map,
    pub identity: Arc<Identity>,
    /// A sample of what it was derived with, for its fingerprint.
    derivation: u64,
    /// The context that loaded it, which also releases it.
    loader: Mutex<Box<Context>>,
    /// The model's folder, which derived models share.
    source: Arc<Source>,
    /// Present until its kernels have been compiled ahead, if its family allows that.
    precompiler: Mutex<Option<Precompiler>>,
}

fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// `path` is a folder, or a weight file that is then the main network of the folder that it belongs to. It gives the folder, and
/// the caller's options over those that the folder implies.
fn locate(runtime: &Runtime, path: &Path, given: &Map) -> Result<(Source, Map)> {
    let file = path.is_file().then(|| folder_of(path)).transpose()?;
    let source = Source::open(file.as_ref().map_or(path, |(folder, _)| folder))?;
    source.check_against_pack(&runtime.device.threads, given)?;
    let mut options = Map::new().with("precision", if runtime.device.gpu.is_some() { "bf16" } else { "f32" });
    let packed = source.packed.iter().flat_map(|packed| &packed.manifest.options);
    options.0.extend(packed.map(|(name, value)| (name.clone(), value.clone().into())));
    if let Some((_, weights)) = file {
        options.set("weights", weights);
    }
    options.0.extend(given.0.clone().into_iter().filter(|(name, _)| given.get(name).is_some()));
    Ok((source, options))
}

/// The options of loading that may change what a model computes: the family's own, unless they are transient or as usual.
fn deciding_options(family: &Family, options: &Map) -> Map {
    let (load, of_core) = (&family.schema.load, serde_json::json!(CORE.load));
    let usual = load.resolve(&Map::new(), None).unwrap_or_default().to_json();
    let decides = |(name, value): &(String, Value)| {
        of_core[name].is_null() && !load.is_transient(name) && value.to_json() != usual[name]
    };
    Map(options.0.clone().into_iter().filter(decides).collect())
}

fn choose_family(
    registry: &Registry,
    context: &Context,
    source: &Arc<Source>,
    given: &Map,
    path: &Path,
) -> Result<Arc<Family>> {
    let names = || registry.families.iter().map(|family| family.name);
    if let Some(name) = given.text("family") {
        let mut unknown = unknown_name("family", name, names());
        unknown.message += &registry.problems();
        return registry.families.iter().find(|family| family.name == name).cloned().ok_or(unknown);
    }
    let claim = |family: &Arc<Family>| {
        let source = Arc::as_ptr(source).cast();
        // SAFETY: a plugin's entry, given a live context, source and map.
        family
            .table
            .claim
            .map_or(0, |claim| given.with_abi(|options| unsafe { claim(context.as_abi(), source, options) }))
    };
    let scores: Vec<u32> = registry.families.iter().map(claim).collect();
    let best = scores.iter().copied().max().unwrap_or(0).max(1);
    let winners: Vec<_> =
        registry.families.iter().zip(scores).filter(|(_, score)| *score == best).map(|pair| pair.0).collect();
    match winners[..] {
        [family] => Ok(family.clone()),
        [] => {
            let known = names().collect::<Vec<_>>().join(", ");
            bail!(
                NotFound,
                "no family knows the model in {}; the families are: {known}.{}",
                path.display(),
                registry.problems()
            )
        }
        _ => {
            let tied = winners.iter().map(|family| family.name).collect::<Vec<_>>().join(" and ");
            bail!(InvalidArgument, "{tied} claim {} equally; set the option `family`", path.display())
        }
    }
}

/// A description's `contents` are for the core alone.
fn without_contents(mut description: Map) -> Map {
    description.0.remove("contents");
    description
}

impl Model {
    pub fn load(runtime: &Arc<Runtime>, path: &Path, given: &Map) -> Result<Arc<Self>> {
        let load = || {
            locate(runtime, path, given)
                .and_then(|(source, given)| Self::load_from(runtime, source.into(), path, &given))
        };
        let Some(world) = &runtime.world else { return load().map(|(model, _)| model) };
        // Each rank may load other parts ahead of time.
        let (_bound, _turn) =
            (runtime.device.bind()?, runtime.together("loading a model", &given.clone().with("parts", Value::Null))?);
        compare_on_ranks(world, &runtime.device.threads, load())
    }

    pub fn pack(runtime: &Arc<Runtime>, path: &Path, given: &Map, destination: &Path) -> Result<()> {
        let (chose_precision, (mut source, mut given)) =
            (given.get("precision").is_some(), locate(runtime, path, given)?);
        ensure!(
            runtime.world.is_none(),
            InvalidArgument,
            "a model is packed by one rank, and then loads on any number"
        );
        ensure!(source.packed.is_none(), InvalidArgument, "{} is packed already", path.display());
        let packer = Arc::new(Mutex::new(Packer::new(&source, destination)?));
        source.packer = Some(packer.clone());
        let source = Arc::new(source);
        let (family, reads) = Self::load_from(runtime, source.clone(), path, &given)
            .map(|(model, reads)| (model.family.clone(), reads))?;
        given.set("family", family.name);
        // These would make the next load depend on how and where this one ran.
        given.0.retain(|name, _| {
            name != "parts" && !family.schema.load.is_transient(name) && (name != "precision" || chose_precision)
        });

        let still_open = || error!(Internal, "the family kept a weight file open");
        let mut source = Arc::into_inner(source).ok_or_else(still_open)?;
        source.packer = None;
        let packer = Arc::into_inner(packer).ok_or_else(still_open)?;
        let (_bound, packer) = (runtime.device.bind()?, packer.into_inner().unwrap_or_else(PoisonError::into_inner));
        packer.finish(&Queue::new(&runtime.device)?, (&source, &reads), &given, |done, total| {
            runtime.reporter.progress("packing", done as u64, total as u64)
        })
    }

    /// Also gives the files that the model is made of.
    fn load_from(runtime: &Arc<Runtime>, source: Arc<Source>, path: &Path, given: &Map) -> Result<(Arc<Self>, Reads)> {
        let (_bound, number) = (runtime.device.bind()?, next_number());
        let account = runtime.device.accounts.open();
        source.note_options(given)?;
        let family = choose_family(
            &runtime.registry,
            &*Context::new(&runtime.services, Precision::of(given), number, &account)?,
            &source,
            given,
            path,
        )?;
        let options = family.schema.load.resolve(given, None)?.with("family", family.name);
        let precision = Precision::of(&options);
        let context = Context::new(&runtime.services, precision.clone(), number, &account)?;
        context.parallel_config.set(Some(ParallelConfig::of(&options)));
        let (load, mut raw) = (entry(family.table.load, "load")?, std::ptr::null_mut());
        let mut read_weights = || {
            let (described, reads) = source.watch(|| {
                options.with_abi(|options| {
                    // SAFETY: a plugin's entry. The source stays until the model is released.
                    context.call(|context| unsafe { load(context, Arc::as_ptr(&source).cast(), options, &mut raw) })
                })
            });
            Ok((described?, reads))
        };
        let precompiler = (family.schema.precompile && source.packer.is_none() && !source.has_pipe_among(given))
            .then(|| Precompiler { path: path.into(), options: without_handles(given) });
        let (outcome, has_compiled) = match &precompiler {
            Some(precompiler) if options.texts("parts").count() > 0 => precompiler.beside(runtime, None, read_weights),
            _ => (read_weights(), false),
        };
        let ((described, mut reads), precompiler) = (outcome?, Mutex::new(precompiler.filter(|_| !has_compiled)));
        let identity = Identity::loaded(
            (number, &context.queue),
            (&source, &reads),
            &described,
            deciding_options(&family, &options),
        );
        reads.forget_unused_weights();
        if source.has_made_up(&reads) {
            let warning =
                format!("the weights of {} are made up from its recipe.json, so results mean nothing", path.display());
            context.reporter.log(abi::LOG_WARNING, &warning);
        }
        for note in precision.shortfalls(context.queue.device.capabilities()) {
            context.reporter.log(abi::LOG_WARNING, note);
        }
        for pattern in precision.unmatched_patterns() {
            let warning = format!(
                "`{pattern}` in `bf16_layers` names no layer that would be quantised; `rillet compare` lists them"
            );
            context.reporter.log(abi::LOG_WARNING, &warning);
        }
        let (layout, name, unheeded) = (context.layout(), family.name, context.parallel_config.take());
        let unsplit = unheeded.is_some_and(|config| runtime.world.is_some() || config.ask_for_several());
        let described = fingerprint::or_of_files(without_contents(described), &source);
        let description = described.with("family", name).with("options", layout.in_force(detached(&options)));
        let loaded = identity.as_ref().map_err(Clone::clone).and_then(|_| context.queue.wait());
        let (runtime, loader) = (runtime.clone(), Mutex::new(context));
        let model = Self {
            runtime,
            family,
            precision,
            layout,
            raw: raw as usize,
            number,
            account,
            description,
            // A model that exists is adopted even when something failed afterwards, so that it is released.
            identity: identity.unwrap_or_default(),
            derivation: 0,
            loader,
            source,
            precompiler,
        };
        ensure!(!unsplit, Unsupported, "the {name} family runs on one rank");
        loaded.map(|()| (Arc::new(model), reads))
    }

    pub fn derive(self: &Arc<Self>, given: &Map) -> Result<Arc<Self>> {
        ensure!(self.family.schema.can_derive(), Unsupported, "the {} family derives no models", self.family.name);
        ensure!(!self.layout.splits_weights(), Unsupported, "a model with `split_weights` derives no others");
        ensure!(!self.precision.compares_layers(), Unsupported, "a model with `compare_layers` derives no others");
        ensure!(
            given.0.keys().any(|name| given.get(name).is_some()),
            InvalidArgument,
            "no option says how the model is to differ"
        );
        let _turn = self.runtime.together("deriving a model", given)?;
        let (options, derive) =
            (self.family.schema.derive.resolve(given, None)?, entry(self.family.table.derive, "derive")?);
        self.source.note_options(given)?;
        let _bound = self.runtime.device.bind()?;
        let (context, mut raw) =
            (Context::new(&self.runtime.services, self.precision.clone(), next_number(), &self.account)?, None);
        context.layout.set(self.layout);
        let (mut description, mut derivation, mut identity) =
            (self.description.clone(), self.derivation, Arc::default());
        let outcome = with_inputs(&context, self, &options, |lent| {
            self.source.check_against_pack(&self.runtime.device.threads, given)?;
            let mut made = std::ptr::null_mut();
            let (changes, reads) = self.source.watch(|| {
                // SAFETY: a plugin's entry, given its own model and a place for the new one.
                context.call(|context| unsafe { derive(context, self.raw(), lent, &mut made) })
            });
            let changes = changes?;
            raw = Some(made as usize);
            let files = (&*self.runtime.services, &*self.source, &reads);
            identity = self.identity.derived((context.model, &context.queue), files, &changes, &options)?;
            let mut in_force = description.map("options").cloned().unwrap_or_default();
            in_force.0.extend(detached(&options).0);
            let unidentified = changes.get("identity").is_none();
            description.0.extend(without_contents(changes).with("options", in_force).0);
            derivation = fingerprint::with_options(&context.queue, derivation, &options.clone().into(), unidentified)?;
            context.queue.wait().map(|()| reads)
        });
        // A model that exists is adopted even when something failed afterwards, so that it is released.
        let model = raw.map(|raw| Self {
            runtime: self.runtime.clone(),
            family: self.family.clone(),
            precision: self.precision.clone(),
            layout: self.layout,
            raw,
            number: context.model,
            account: self.account.clone(),
            description,
            identity,
            derivation,
            loader: Mutex::new(context),
            source: self.source.clone(),
            precompiler: Mutex::default(),
        });
        let outcome = outcome.map(|reads| (Arc::new(model.expect("the plugin succeeded")), reads));
        match &self.runtime.world {
            Some(world) => compare_on_ranks(world, &self.runtime.device.threads, outcome),
            None => outcome.map(|(model, _)| model),
        }
    }

    /// `collective` is whether every rank makes its calls.
    pub fn context(&self, collective: bool) -> Result<Box<Context>> {
        let mut context = Context::new(&self.runtime.services, self.precision.clone(), self.number, &self.account)?;
        (context.layout, context.collective) = (self.layout.into(), collective);
        Ok(context)
    }

    /// Makes a sampler by `create`. The model's first one may read its weights, so that request's kernels are compiled meanwhile.
    pub(super) fn precompiling<T>(&self, (task, options): Request, create: impl FnOnce() -> Result<T>) -> Result<T> {
        let precompiler = crate::lock(&self.precompiler).take().filter(|_| !self.source.has_pipe_among(options));
        let Some(precompiler) = precompiler else { return create() };
        precompiler.beside(&self.runtime, Some((task, &without_handles(options))), create).0
    }

    /// A stream for the core's own work on this model, whose memory counts as the model's.
    pub fn queue(&self) -> Result<Queue> {
        Queue::charging(&self.runtime.device, self.account.clone())
    }

    pub fn raw(&self) -> *mut c_void {
        self.raw as _
    }

    pub fn describe(&self) -> Map {
        let description = (self.description.clone())
            .with("fingerprint", self.fingerprint())
            .with("warnings", crate::lock(&self.loader).reporter.warnings())
            .with("default_task", self.default_task())
            .with("defaults", self.description.map("defaults").cloned().unwrap_or_default());
        let layer_errors = self.precision.layer_errors().map(|errors| ("layer_errors".into(), errors.into()));
        Map(description.0.into_iter().filter(|(name, _)| name != "identity").chain(layer_errors).collect())
            .with("schema", serde_json::json!(self.family.schema))
    }

    pub fn fingerprint(&self) -> String {
        fingerprint::of(self.family.name, &self.description, self.derivation)
    }

    /// The sampler task that suits this model.
    pub fn default_task(&self) -> &str {
        let first = self.family.schema.tasks.iter().find(|(_, task)| task.kind == "sampler");
        self.description.text("default_task").or(first.map(|(name, _)| name.as_str())).unwrap_or_default()
    }

    pub fn options_for(&self, kind: &str, task: &str, given: &Map) -> Result<Map> {
        let defaults = self.description.map("defaults").and_then(|defaults| defaults.map(task));
        self.family.schema.task(kind, task)?.options.resolve(given, defaults)
    }

    /// The core's own task, which every model has.
    fn identify(&self, given: &Map) -> Result<Map> {
        ensure!(given.0.is_empty(), InvalidArgument, "the task `{IDENTITY_TASK}` has no options");
        let parts = self.identity.hashes(&self.runtime, true)?.into_iter().map(|(name, hash)| (name, hash.into()));
        let whole = format!("{:032x}", self.identity.whole(&self.runtime)?);
        Ok(Map::new().with("identity", whole).with("parts", Map(parts.collect())))
    }

    pub fn run(self: &Arc<Self>, task: &str, given: &Map) -> Result<Map> {
        if task == IDENTITY_TASK && !self.family.schema.tasks.contains_key(task) {
            return self.identify(given);
        }
        let _turn = self.runtime.together(&format!("running `{task}`"), given)?;
        let (options, run) = (self.options_for("run", task, given)?, entry(self.family.table.run, "run")?);
        let _bound = self.runtime.device.bind()?;
        let context = self.context(true)?;
        let result = with_inputs(&context, self, &options.noting_given(given), |options| {
            // SAFETY: a plugin's entry, given its own model.
            context.call(|context| unsafe { run(context, self.raw(), c_string(task).as_ptr(), options) })
        })?;
        context.queue.wait().map(|()| result)
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        let (_bound, context) = (self.runtime.device.bind(), crate::lock(&self.loader));
        PrefixCache::of(&context).forget(self.number);
        if let Some(release) = self.family.table.model_release {
            // SAFETY: released once, after every object that holds this model.
            unsafe { release(context.as_abi(), self.raw()) };
        }
    }
}
