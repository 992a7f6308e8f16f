//! A runtime: plugins, one device, and the caller's callbacks.

use crate::attention::Router;
use crate::context::Services;
use crate::device::cpu::Threads;
use crate::device::cuda::{self, Gpu, GpuSettings, libraries};
use crate::device::{Accounts, Device, Ledger, Queue};
use crate::ffi::Reporter;
use crate::host;
use crate::kv::PrefixCache;
use crate::loader::Registry;
use crate::platform;
use crate::profile::Profile;
use crate::schema::{CORE, CORE_JSON};
use crate::transport::World;
use rillet_abi as abi;
use rillet_base::{Map, Result, bail, check_host_memory};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

pub struct Runtime {
    pub services: Arc<Services>,
    pub registry: Arc<Registry>,
    /// Where arrays are copied, once there is one.
    pub(super) array_queue: Mutex<Option<Queue>>,
    options: Map,
}

impl std::ops::Deref for Runtime {
    type Target = Services;

    fn deref(&self) -> &Services {
        &self.services
    }
}

fn discover_plugins(options: &Map) -> Result<Registry> {
    /// The host memory that the plugins' code and schemas take.
    const PLUGIN_BYTES: usize = 16 << 20;
    check_host_memory(PLUGIN_BYTES).map_err(|error| error.within("the plugins"))?;
    Registry::discover(&host::TABLE, options.texts("plugins"))
}

fn open_gpu(options: &Map, reporter: &Reporter) -> Result<Option<Gpu>> {
    let open = |which| {
        let default_cache = || Some(platform::cache_folder()?.join("kernels"));
        let kernel_cache = options.text("kernel_cache").map(PathBuf::from).or_else(default_cache);
        Gpu::open(GpuSettings {
            which,
            context: options.int("cuda_context").filter(|address| *address != 0).map(|address| address as usize),
            caller_stream: options.int("cuda_stream").unwrap_or(0) as usize,
            act_as: options.text("act_as").and_then(|name| name.strip_prefix("sm_")?.parse().ok()),
            library_products: options.flag("library_products"),
            priority: options.int("stream_priority").unwrap_or(0) as i32,
            kernel_cache: kernel_cache.filter(|folder| !folder.as_os_str().is_empty()),
        })
    };
    match options.need("device", Map::text)? {
        "cpu" => Ok(None),
        "auto" if options.get("cuda_context").is_none() => Ok(open(None)
            .inspect_err(|error| {
                // Without a driver the CPU is what the user expects. With one, it is a surprise.
                let level = if libraries::driver_version().is_some() { abi::LOG_WARNING } else { abi::LOG_DEBUG };
                reporter.log(level, &format!("no GPU can be used: {error}"));
            })
            .ok()),
        "auto" | "cuda" => open(None).map(Some),
        other => match other.strip_prefix("cuda:") {
            Some(which) => open(Some(which)).map(Some),
            None => bail!(InvalidArgument, "unknown device `{other}`; use cpu, cuda, cuda:INDEX or cuda:UUID"),
        },
    }
}

impl Runtime {
    pub fn new(given: &Map, callbacks: abi::Callbacks) -> Result<Arc<Self>> {
        let options = CORE.runtime.resolve(given, None)?;
        let reporter = Reporter::new(callbacks, options.need("log_level", Map::text)?);
        let registry = discover_plugins(&options)?.into();
        Self::assemble(options, reporter, registry, open_gpu)
    }

    /// Whether a family that allows it has its kernels compiled while its weights are read. A dry run has no other ranks.
    pub(super) fn precompiles(&self) -> bool {
        self.options.flag("precompile") && self.world.is_none()
    }

    /// A runtime with these plugins and options for a dry run, which reports to nobody.
    pub(super) fn on_stand_in(&self, stand_in: Gpu) -> Result<Arc<Self>> {
        let mut options = self.options.clone().with("threads", 1usize);
        ["precompile", "graphs", "profile"].into_iter().for_each(|name| options.set(name, false));
        let reporter = Reporter::new(abi::Callbacks::default(), "warning");
        Self::assemble(options, reporter, self.registry.clone(), |_, _| Ok(Some(stand_in)))
    }

    fn assemble(
        mut options: Map,
        reporter: Reporter,
        registry: Arc<Registry>,
        open_gpu: impl FnOnce(&Map, &Reporter) -> Result<Option<Gpu>>,
    ) -> Result<Arc<Self>> {
        let attention = Router::new(&registry, options.text("attention_backend"))?;
        let device = Arc::new(Device {
            threads: Threads::new(options.count("threads"))?,
            ledger: Arc::new(Ledger {
                budget: options.count("memory_budget"),
                failing: options.count("failing_allocation").map(|number| (number, 0.into())),
                ..Ledger::default()
            }),
            accounts: Accounts::default(),
            offload: Arc::default(),
            gpu: open_gpu(&options, &reporter)?.map(Arc::new),
        });
        let prefixes = Arc::new(PrefixCache::new(options.need("prefix_cache_bytes", Map::count)?));
        device.accounts.register(&prefixes);
        device.accounts.register(&device.offload);
        options.set("device", device.gpu.as_ref().map_or("cpu".into(), |gpu| format!("cuda:{}", gpu.index)));
        options.set("threads", device.threads.count());
        let world = World::join(&device, &options)?;
        if let Some(World { rank, count, .. }) = &world {
            options = options.with("rank", *rank).with("ranks", *count);
        }
        let services = Arc::new(Services {
            host: &host::TABLE,
            device,
            world,
            graphs: options.flag("graphs"),
            strict_memory_plan: options.flag("strict_memory_plan"),
            profile: options.flag("profile").then(Profile::default),
            reporter,
            upper_layers: vec![Arc::new(attention), prefixes],
        });
        Ok(Arc::new(Self { services, registry, array_queue: Mutex::default(), options }))
    }

    /// Begins a call that every rank makes, once they agree on it.
    pub fn together(&self, call: &str, options: &Map) -> Result<Option<MutexGuard<'_, ()>>> {
        let (_bound, turn) = (self.device.bind()?, self.take_turn()?);
        self.world.iter().try_for_each(|world| world.agree(call, options)).map(|()| turn)
    }

    /// As `together`, for a step: there is nothing to agree on, so it does not wait.
    pub fn take_turn(&self) -> Result<Option<MutexGuard<'_, ()>>> {
        self.world.as_ref().map(World::take_turn).transpose()
    }

    pub fn describe(&self) -> Result<Map> {
        let Device { ledger, offload, .. } = &*self.device;
        let memory = Map::new()
            .with("used_bytes", ledger.used.load(Relaxed))
            .with("peak_bytes", ledger.peak.load(Relaxed))
            .with("allocations", ledger.allocations.load(Relaxed))
            .with("streamed_layer_bytes", offload.offloaded_bytes())
            .with("kept_layer_bytes", offload.kept_bytes())
            .with("fetched_bytes", offload.fetched_bytes.load(Relaxed));
        let gpu = self.device.gpu.as_ref().map(|gpu| gpu.describe()).transpose()?;
        Ok(describe_plugins(&self.registry)
            .with("options", self.options.clone())
            .with("memory", memory)
            .with("warnings", self.reporter.warnings())
            .with("sent_bytes", self.world.as_ref().map(World::sent_bytes))
            .with("prefix_cache", self.services.get::<PrefixCache>().describe())
            .with("profile", self.profile.as_ref().map(Profile::describe))
            .with("gpu", gpu))
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let _bound = self.device.bind();
        self.array_queue = Mutex::default();
    }
}

fn describe_plugins(registry: &Registry) -> Map {
    let schemas =
        registry.families.iter().map(|family| (family.name.to_owned(), serde_json::json!(family.schema).into()));
    Map::new()
        .with("plugins", registry.reports.clone())
        .with("families", Map(schemas.collect()))
        .with("attention_backends", registry.backends.iter().map(|backend| backend.name).collect::<Vec<_>>())
}

/// Reports the plugins, devices and libraries on this machine, and why any cannot be used.
pub fn probe(given: &Map) -> Result<Map> {
    let options = CORE.probe.resolve(given, None)?;
    let core: serde_json::Value = serde_json::from_str(CORE_JSON).unwrap_or_default();
    let report = describe_plugins(&discover_plugins(&options)?)
        .with("version", env!("CARGO_PKG_VERSION"))
        .with("folder", platform::own_folder().map(|folder| folder.display().to_string()))
        .with("cache_folder", platform::cache_folder().map(|folder| folder.display().to_string()))
        .with("runtime_options", core["runtime"].clone())
        .with("player_options", core["player"].clone())
        .with("probe_options", core["probe"].clone());
    if !options.flag("cuda") {
        return Ok(report);
    }
    let (devices, problem) =
        cuda::list_devices().map_or_else(|error| (Vec::new(), Some(error.message)), |all| (all, None));
    Ok(report
        .with("cuda_version", libraries::driver_version().map(i64::from))
        .with("cuda_problem", problem)
        .with("gpus", devices)
        .with("libraries", libraries::ALL.iter().map(|library| library.describe()).collect::<Vec<_>>()))
}
