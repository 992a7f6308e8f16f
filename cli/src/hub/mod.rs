//! Models and files on the Hugging Face hub, fetched into its usual cache. Every repository is listed, and every refusal made,
//! before any weights are fetched.

#![cfg_attr(not(feature = "download"), allow(dead_code))]

mod cache;
#[cfg_attr(not(feature = "download"), path = "no_client.rs")]
mod client;
mod environment;
mod name;
mod repository;
mod selection;

use crate::setup::strings_in;
use anyhow::{Context, Result, bail};
use name::Name;
use repository::Repository;
use rillet_base::{Evidence, Release};
use selection::{Catalogue, Family, NETWORK, is_small, only};
use serde::Serialize;
use serde_json::Value as Json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

const PACKED_MANIFEST: &str = "packed.json";
const PIPELINE_INDEX: &str = "model_index.json";

/// Whether `-m` was given a name on the hub, and not a path.
pub fn names_a_model(model: &Path) -> bool {
    Name::of_model(model).is_ok_and(|name| name.is_some())
}

/// The same for the file of an option.
pub fn names_a_file(text: &str) -> bool {
    text.starts_with(Name::PREFIX)
}

/// Where a model's files are, or will be once they are fetched.
#[derive(Default)]
pub struct Plan {
    /// The model's folder, or a weight file in it.
    pub path: PathBuf,
    /// The options of loading, with a path for each name on the hub.
    pub load: Json,
    /// The name and the schema of the family, and the name of the release, as far as a listing tells.
    pub family: Option<(String, Json)>,
    pub release: Option<String>,
    /// The files to fetch, by repository and revision.
    wanted: BTreeMap<(String, String), Wanted>,
}

struct Wanted {
    repository: Repository,
    files: BTreeSet<String>,
}

#[derive(Serialize)]
pub struct RemoteFile {
    pub repository: String,
    pub file: String,
    pub bytes: u64,
    pub cached: bool,
}

/// A repository's main network.
struct Network<'a> {
    file: String,
    family: Option<&'a Family>,
    release: Option<&'a Release>,
}

impl Plan {
    /// Locates the model that `-m` names, and the files among the load options.
    pub fn new(model: &Path, load: &Json) -> Result<Self> {
        let (name, mut plan) =
            (Name::of_model(model)?, Self { path: model.into(), load: load.clone(), ..Self::default() });
        if name.is_none() && !strings_in(&mut plan.load).iter().any(|text| text.starts_with(Name::PREFIX)) {
            return Ok(plan);
        }
        let catalogue = Catalogue::of_installed_families()?;
        if let Some(name) = name {
            let planned = plan.add_model(&catalogue, &name);
            planned.with_context(|| format!("{} is not a path here, and cannot be fetched", model.display()))?;
        }
        let mut load = plan.load.clone();
        for (option, value) in load.as_object_mut().into_iter().flatten() {
            for text in strings_in(value) {
                let Some(name) = Name::parse(text)? else { continue };
                let path = plan.add_file(&catalogue, option, &name).with_context(|| format!("cannot fetch {text}"))?;
                *text = path.to_str().context("the hub's cache has a path that is not UTF-8")?.to_owned();
            }
        }
        Ok(Self { load, ..plan })
    }

    fn open(&mut self, name: &Name) -> Result<&mut Wanted> {
        let key = (name.id(), name.revision().to_owned());
        if !self.wanted.contains_key(&key) {
            self.wanted.insert(key.clone(), Wanted { repository: Repository::open(name)?, files: BTreeSet::new() });
        }
        self.wanted.get_mut(&key).context("it is not listed")
    }

    fn add_model(&mut self, catalogue: &Catalogue, name: &Name) -> Result<()> {
        let (given, needs_network) = (self.load.clone(), self.load[NETWORK].is_null());
        let published = catalogue.release_in(&name.id()).map(|(_, release)| release);
        if needs_network {
            self.refuse(published, &name.id())?;
        }
        let Wanted { repository, files: wanted } = self.open(name)?;
        let is_file = repository.files.contains(&name.path);
        let folder = if is_file { name.path.rsplit_once('/').map_or("", |(folder, _)| folder) } else { &name.path };
        let (files, path) = (repository.files_in(folder), repository.snapshot().join(&name.path));
        if files.iter().any(|file| Path::new(file).ends_with(PACKED_MANIFEST)) {
            wanted.extend(files);
            self.path = path;
            return Ok(());
        }
        let network = (needs_network || is_file).then(|| self.add_network(catalogue, name)).transpose()?.flatten();

        let (Wanted { files: wanted, .. }, mut filled) = (self.open(name)?, BTreeSet::new());
        for part in catalogue.other_parts().filter(|part| given[part].is_null()) {
            let usual = catalogue.usual(part, &files);
            filled.extend(usual.first().map(|_| part));
            // Every small file is fetched, and the family then chooses among them or refuses.
            let large: Vec<_> = usual.into_iter().filter(|file| !is_small(file)).collect();
            wanted
                .extend(only(part, &large)?.into_iter().flat_map(|main| catalogue.with_companions(main, None, &files)));
        }
        if network.is_none() && (needs_network || (filled.is_empty() && published.is_none())) {
            bail!("it has no file that any family reads");
        }
        wanted.extend(files.iter().filter(|file| is_small(file)).cloned());

        let release = network.as_ref().and_then(|network| network.release);
        for (option, file) in release.into_iter().chain(published).flat_map(|release| &release.needs) {
            let is_filled = filled.contains(option.as_str()) || filled.contains(option.trim_end_matches("_file"));
            if !is_filled && self.load[option].is_null() {
                self.load[option] = format!("{}{file}", Name::PREFIX).into();
            }
        }
        // The snapshot may hold the repository's other checkpoints, from earlier commands. A config may name one itself.
        let names_its_file = published.is_some_and(|release| !release.files.is_empty()) && given["config"].is_null();
        if let Some(Network { file, .. }) = network.filter(|_| names_its_file && !is_file) {
            self.load[NETWORK] = Path::new(&file).strip_prefix(folder)?.to_string_lossy().into();
        }
        self.path = path;
        Ok(())
    }

    /// Gives the path that the file of an option will have.
    fn add_file(&mut self, catalogue: &Catalogue, option: &str, name: &Name) -> Result<PathBuf> {
        let missing = "it has no such file, nor a usual one there";
        if option == NETWORK {
            self.refuse(catalogue.release_in(&name.id()).map(|(_, release)| release), &name.id())?;
            let network = self.add_network(catalogue, name)?.context(missing)?;
            return Ok(self.open(name)?.repository.snapshot().join(network.file));
        }
        let Wanted { repository, files: wanted } = self.open(name)?;
        let inside = repository.files_in(&name.path);
        let main = match inside.contains(&name.path) {
            true => &name.path,
            false => only(option, &catalogue.usual(option, &inside))?.context(missing)?,
        };
        wanted.extend(catalogue.with_companions(main, None, &repository.files));
        Ok(repository.snapshot().join(main))
    }

    /// With a `preset`, the caller takes charge of the settings, whatever the release.
    fn refuse(&self, release: Option<&Release>, subject: &str) -> Result<()> {
        let refusal = release.filter(|_| self.load["preset"].is_null()).and_then(|release| release.refusal(subject));
        refusal.map_or(Ok(()), |refusal| Err(refusal.into()))
    }

    /// The file that `name` is, or the only network in its folder.
    fn add_network<'a>(&mut self, catalogue: &'a Catalogue, name: &Name) -> Result<Option<Network<'a>>> {
        let (published, repository) = (catalogue.release_in(&name.id()), &self.open(name)?.repository);
        let inside = repository.files_in(&name.path);
        let candidates = match inside.contains(&name.path) {
            true => vec![&name.path],
            false => catalogue.networks(published.map(|(_, release)| release), &inside),
        };
        let identify = |file: &&String| {
            let pipeline = repository.nearest_json(file, PIPELINE_INDEX)?;
            let evidence = Evidence { path: file, pipeline: pipeline.as_ref(), ..Evidence::default() };
            let known = catalogue.release_of(evidence, &repository.files).or(published);
            let expecting = Some(catalogue.families_of(file, &repository.files)).filter(|all| all.len() == 1);
            let family = known.map(|(family, _)| family).or(expecting.map(|all| all[0]));
            Ok(Network { file: (*file).clone(), family, release: known.map(|(_, release)| release) })
        };
        let networks = candidates.iter().map(identify).collect::<Result<Vec<_>>>()?;
        // A stray file of a release that is refused does not count beside a network that runs.
        let refusal = |network: &Network| self.refuse(network.release, &network.file);
        let has_second_expert = networks.iter().any(|network| refusal(network).is_err() && network.is_in_its_folder());
        if has_second_expert || networks.iter().all(|network| refusal(network).is_err()) {
            networks.iter().try_for_each(refusal)?;
        }
        let mut networks: Vec<_> = networks.into_iter().filter(|network| refusal(network).is_ok()).collect();
        only(NETWORK, &networks.iter().map(|network| &network.file).collect::<Vec<_>>())?;
        let Some(network) = networks.pop() else { return Ok(None) };

        let Wanted { repository, files } = self.open(name)?;
        files.extend(catalogue.with_companions(&network.file, network.release, &repository.files));
        self.family = network.family.map(|family| (family.name.clone(), family.schema.clone()));
        self.release = network.release.map(|release| release.name.clone());
        Ok(Some(network))
    }

    /// Whether only settings and tokenizers, if anything, are still to be fetched.
    pub fn has_its_weights(&self) -> bool {
        self.wanted
            .values()
            .all(|Wanted { repository, files }| files.iter().all(|file| is_small(file) || repository.has(file)))
    }

    pub fn remote_files(&self) -> Result<Vec<RemoteFile>> {
        let files =
            self.wanted.values().flat_map(|wanted| wanted.files.iter().map(move |file| (&wanted.repository, file)));
        let describe = |(repository, file): (&Repository, &String)| {
            let bytes = repository.size(file).with_context(|| format!("cannot find the size of {file}"))?;
            Ok(RemoteFile {
                repository: repository.id.clone(),
                file: file.clone(),
                bytes,
                cached: repository.has(file),
            })
        };
        files.map(describe).collect()
    }

    pub fn fetch(&self) -> Result<()> {
        self.wanted.values().try_for_each(|Wanted { repository, files }| {
            repository.fetch(files).with_context(|| format!("cannot fetch {}", repository.id))
        })
    }
}

impl Network<'_> {
    /// Whether its release is known by a folder, which then belongs with the repository's other networks.
    fn is_in_its_folder(&self) -> bool {
        let folder = Path::new(&self.file).parent().unwrap_or(Path::new(""));
        self.release.is_some_and(|release| release.folders.iter().any(|name| folder.ends_with(name)))
    }
}
