//! Finding and loading plugins.

use crate::platform::{self, SharedLibrary};
use crate::schema::Schema;
use rillet_abi as abi;
use rillet_base::{Map, Result, ensure, error, ffi};
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub struct Family {
    pub name: &'static str,
    pub table: abi::Family,
    pub schema: Schema,
}

// SAFETY: the table's pointers lead to constants of a library that is never unloaded.
unsafe impl Send for Family {}
// SAFETY: as above.
unsafe impl Sync for Family {}

#[derive(Clone, Copy)]
pub struct Backend {
    pub name: &'static str,
    pub table: abi::AttentionBackend,
}

// SAFETY: as for `Family`.
unsafe impl Send for Backend {}
// SAFETY: as for `Family`.
unsafe impl Sync for Backend {}

#[derive(Default)]
pub struct Registry {
    pub families: Vec<Arc<Family>>,
    pub backends: Vec<Backend>,
    /// Each file that was tried: what it gave, or why it could not be used.
    pub reports: Vec<Map>,
}

/// An entry that a plugin may have left out.
pub fn entry<F>(function: Option<F>, verb: &str) -> Result<F> {
    function.ok_or_else(|| error!(Unsupported, "the plugin does not offer `{verb}`"))
}

impl Family {
    /// # Safety
    /// `T` is the table that the ABI defines for `name`.
    pub unsafe fn extension<T: abi::Growable>(&self, name: &CStr) -> Result<T> {
        // SAFETY: a plugin's entry, given a string.
        let found = self.table.extension.map(|find| unsafe { find(name.as_ptr()) }).filter(|table| !table.is_null());
        let found = found.ok_or_else(|| error!(Unsupported, "the {} family has no {name:?}", self.name))?;
        // SAFETY: the caller's promise.
        unsafe { ffi::growable(found.cast(), "an extension") }
    }
}

fn candidates() -> Vec<PathBuf> {
    let libraries_in = |folder: &Path, prefix: &str| {
        let named = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with(prefix) && name.ends_with(DLL_SUFFIX)
        };
        platform::entries_of(folder).into_iter().filter(named).collect::<Vec<_>>()
    };
    let listed = platform::folders_in("RILLET_PLUGIN_PATH").into_iter().flat_map(|folder| libraries_in(&folder, ""));
    let own_prefix = format!("{DLL_PREFIX}rillet_");
    // An installed tree has a folder of plugins; a build tree has them beside the core.
    let beside =
        platform::own_folder().map(|own| [libraries_in(&own.join("rillet"), ""), libraries_in(&own, &own_prefix)]);
    listed.chain(beside.into_iter().flatten().flatten()).collect()
}

impl Registry {
    /// A file in `named` must load. One that is merely found is skipped with a report. The first of a name wins.
    pub fn discover<'a>(host: &'static abi::Host, named: impl Iterator<Item = &'a str>) -> Result<Self> {
        platform::keep_self_loaded();
        let mut registry = Self::default();
        for path in named {
            let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
            let report = registry.load(host, &absolute).map_err(|error| error.within(format!("plugin {path}")))?;
            registry.reports.push(report.with("path", path));
        }
        for path in candidates() {
            let report = registry.load(host, &path).unwrap_or_else(|error| Map::new().with("problem", error.message));
            registry.reports.push(report.with("path", path.display().to_string()));
        }
        Ok(registry)
    }

    fn load(&mut self, host: &'static abi::Host, path: &Path) -> Result<Map> {
        let library = SharedLibrary::open(path).map_err(|fault| error!(NotFound, "{fault}"))?;
        let start =
            library.symbol("rillet_plugin_entry").ok_or_else(|| error!(BadFile, "it has no `rillet_plugin_entry`"))?;
        // SAFETY: the ABI gives that symbol this type, and says that all that it returns lasts for ever.
        let (families, backends) = unsafe {
            let start = std::mem::transmute::<*mut std::ffi::c_void, abi::PluginEntryFn>(start);
            let plugin = ffi::growable(start(host), "the plugin")?;
            ensure!(
                plugin.abi == abi::PLUGIN_ABI,
                Unsupported,
                "it is for ABI {}, not {}",
                plugin.abi,
                abi::PLUGIN_ABI
            );
            ensure!(
                plugin.host_size <= size_of::<abi::Host>(),
                Unsupported,
                "it needs a later rillet than {}",
                env!("CARGO_PKG_VERSION")
            );
            let family = |raw: &*const abi::Family| {
                let table = ffi::growable(*raw, "a family")?;
                let name = ffi::text(table.name, "a family's name")?;
                let schema = Schema::parse(ffi::text(table.schema, "a family's schema")?, name)?;
                Ok(Arc::new(Family { name, table, schema }))
            };
            let backend = |raw: &*const abi::AttentionBackend| {
                let table = ffi::growable(*raw, "an attention backend")?;
                Ok(Backend { name: ffi::text(table.name, "a backend's name")?, table })
            };
            let families = ffi::slice(plugin.families, plugin.family_count, "the families")?;
            let backends = ffi::slice(plugin.attention_backends, plugin.attention_backend_count, "the backends")?;
            (
                families.iter().map(family).collect::<Result<Vec<_>>>()?,
                backends.iter().map(backend).collect::<Result<Vec<_>>>()?,
            )
        };
        let taken = |name: &str| error!(State, "an earlier plugin already provides `{name}`");
        if let Some(family) = families.iter().find(|new| self.families.iter().any(|old| old.name == new.name)) {
            return Err(taken(family.name));
        }
        if let Some(backend) = backends.iter().find(|new| self.backends.iter().any(|old| old.name == new.name)) {
            return Err(taken(backend.name));
        }
        let report = Map::new()
            .with("families", families.iter().map(|family| family.name).collect::<Vec<_>>())
            .with("attention_backends", backends.iter().map(|backend| backend.name).collect::<Vec<_>>());
        self.families.extend(families);
        self.backends.extend(backends);
        Ok(report)
    }

    /// A sentence for each plugin that was skipped, to follow an error about something missing.
    pub fn problems(&self) -> String {
        let sentence = |report: &Map| {
            Some(format!(" The plugin {} was skipped: {}.", report.text("path")?, report.text("problem")?))
        };
        self.reports.iter().filter_map(sentence).collect()
    }
}
