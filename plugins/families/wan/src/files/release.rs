//! Which release a network is, and so which preset it runs with. Many releases have the same tensors, so the path has to tell.

use super::places;
use rillet_nn::Checkpoint;
use rillet_sdk::{Context, ErrorKind, Evidence, Map, Release, Result, Source, Value, WeightFile, bail};
use serde_json::Value as Json;
use std::path::Path;
use std::sync::LazyLock;

static RELEASES: LazyLock<Vec<Release>> = LazyLock::new(rillet_nn::releases::<crate::Wan>);

/// A release's settings, held as the first row of the release table that has them.
#[derive(Clone, Copy)]
pub struct Preset(&'static Release);

impl Preset {
    /// The schema admits only the table's names.
    pub fn named(name: &str) -> Self {
        let defines = |row: &&Release| row.preset.as_deref() == Some(name) && !row.defaults.is_empty();
        Self(RELEASES.iter().find(defines).expect("the table defines every preset of the schema"))
    }

    pub fn wan() -> Self {
        Self::named("wan")
    }

    /// The preset of the LongLive that was trained from Wan 2.2 5B if `large`, and else from Wan 2.1.
    pub fn longlive(large: bool) -> Self {
        Self::named(if large { "longlive2" } else { "longlive1" })
    }

    fn of(release: &Release) -> Option<Self> {
        release.preset.as_deref().map(Self::named)
    }

    pub fn name(self) -> &'static str {
        self.0.preset.as_deref().unwrap_or_default()
    }

    pub fn is_wan(self) -> bool {
        self.name() == "wan"
    }

    /// The preset's defaults for a task; `None` for a task that the network was not trained for.
    pub fn options(self, task: &str) -> Option<Map> {
        if let Value::Map(options) = self.0.defaults.get(task)?.clone().into() { Some(options) } else { None }
    }
}

/// The `model_index.json` of the diffusers folder in whose `transformer/` the network lies.
pub fn pipeline_of(source: &Source, network: &str) -> Result<Option<Json>> {
    let full_path = source.full_path(network);
    let folder = Path::new(&full_path).parent().and_then(Path::file_name).unwrap_or_default();
    if !folder.to_string_lossy().starts_with("transformer") {
        return Ok(None);
    }
    match source.json(&places::above(network, "model_index.json")) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        index => index.map(Some),
    }
}

/// The release that a path suggests. Without the file's tensors, a release is told only roughly from its other sizes.
pub fn by_path(path: &str, pipeline: Option<&Json>) -> Option<&'static Release> {
    Release::identify(&RELEASES, Evidence { path, pipeline, ..Default::default() })
}

/// The release that has a file of just this name.
pub fn by_published_name(path: &str) -> Option<&'static Release> {
    RELEASES.iter().find(|row| row.files.iter().any(|file| Path::new(path).ends_with(file)))
}

/// Whether Wan itself published the release, and not someone who trained from it.
pub fn is_base(release: &Release) -> bool {
    Preset::of(release).is_some_and(Preset::is_wan)
}

/// What is known of a network's origin.
pub struct Origin {
    pub release: Option<&'static Release>,
    pipeline_class: Option<String>,
}

impl Origin {
    /// Refuses a release that cannot run. One that only its name gives away runs if the caller has chosen a preset for it.
    pub fn of(context: &Context, source: &Source, options: &Map, file: &WeightFile) -> Result<Self> {
        let tensors: Vec<&str> = file.tensors.keys().map(String::as_str).collect();
        let rows_of = |endings: &[&str]| {
            let mut named = file.tensors.iter().filter(|(name, _)| endings.iter().any(|ending| name.ends_with(ending)));
            named.find_map(|(_, (shape, _))| shape.first().copied())
        };
        let patch = crate::network::PATCH.pow(2);
        let sizes = [
            ("latent_channels", rows_of(&["head.head.weight", "proj_out.weight"]).unwrap_or(0) / patch),
            ("width", rows_of(&["patch_embedding.weight"]).unwrap_or(0)),
        ];
        let (full_path, pipeline) = (source.full_path(&file.path), pipeline_of(source, &file.path)?);
        let identify = |path| {
            let evidence = Evidence { path, pipeline: pipeline.as_ref(), tensors: &tensors, sizes: &sizes };
            Release::identify(&RELEASES, evidence)
        };
        // A packed model keeps only the path within its folder, so no more than that may decide its preset.
        let release = identify(&full_path).filter(|row| row.refused.is_some()).or_else(|| identify(&file.path));
        if let Some((row, refusal)) = release.and_then(|row| Some((row, row.refusal(&file.path)?))) {
            // A packed model opens in every later version, whatever that has learnt of its source.
            if !source.is_packed() && (options.get("preset").is_none() || row.has_tensors(&tensors)) {
                return Err(refusal);
            }
            context.warn(&format!("{} is {}, and does not run with its publisher's settings", file.path, row.name));
        }
        let pipeline_class = pipeline.and_then(|index| Some(index["_class_name"].as_str()?.to_owned()));
        Ok(Self { release: release.filter(|row| row.refused.is_none()), pipeline_class })
    }

    /// A sign that the network is not Wan's own, and so needs other settings than Wan's.
    fn sign_of_retraining(&self, checkpoint: &Checkpoint, network_class: Option<&str>) -> Option<String> {
        let is_wans =
            |class: &&str| RELEASES.iter().any(|row| is_base(row) && row.pipelines.iter().any(|its| its == class));
        let pipeline = self.pipeline_class.as_deref().filter(|class| !is_wans(class));
        let class = pipeline.or(network_class.filter(|class| class.contains("Causal")));
        let nested = checkpoint.nest.strip_suffix('/').filter(|key| key.starts_with("generator"));
        class.map(|class| format!("its class is `{class}`")).or(nested.map(|key| format!("it is stored under `{key}`")))
    }

    /// `configured` is whether a publisher's whole config gives the settings, so that none need be known.
    pub fn preset(
        &mut self,
        context: &Context,
        source: &Source,
        checkpoint: &Checkpoint,
        network_class: Option<&str>,
        (large, configured): (bool, bool),
    ) -> Result<Preset> {
        if let Some(preset) = self.release.filter(|row| !is_base(row)).and_then(Preset::of) {
            return Ok(preset);
        }
        let (path, mut sign) = (&checkpoint.file.path, self.sign_of_retraining(checkpoint, network_class));
        if sign.is_none() && self.release.is_none() {
            if let Some((replaced, preset)) = replaced_network(source, path, large).filter(|_| !configured) {
                let name = preset.name();
                context.warn(&format!(
                    "{path} is of no known release, and takes the preset `{name}` of {replaced}; the option `preset` chooses another"
                ));
                return Ok(preset);
            }
            // Self-Forcing's code, which every streaming trainer builds on, wraps the network in a module `model`.
            let is_wrapped = checkpoint.file.tensors.contains_key("model.head.head.weight");
            sign = is_wrapped.then(|| "its tensors are named as a streaming trainer names them".into());
        }
        let Some(sign) = sign else { return Ok(Preset::wan()) };
        self.release = None;
        if !configured && !source.is_packed() {
            let presets =
                RELEASES.iter().filter(|row| !row.defaults.is_empty()).filter_map(|row| row.preset.as_deref());
            bail!(
                InvalidArgument,
                "{path} is of no known release, and is not Wan's own, since {sign}; set the option `preset` to one of {}, or give its publisher's config",
                presets.collect::<Vec<_>>().join(", ")
            );
        }
        Ok(Preset::longlive(large))
    }
}

/// The published streaming network of the model's folder, in whose place the caller has put `network`.
fn replaced_network<'a>(source: &'a Source, network: &str, large: bool) -> Option<(&'a str, Preset)> {
    let has_size =
        |row: &&Release| row.sizes.get("latent_channels").map_or(!large, |channels| (*channels == 48) == large);
    let mut published = (source.files.iter())
        .filter(|file| *file != network && !places::is_comfyui(network))
        .filter_map(|file| Some((file.as_str(), Preset::of(by_published_name(file).filter(has_size)?)?)));
    published.next().filter(|_| published.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schema_offers_the_presets_of_the_table() {
        let schema: Json = serde_json::from_str(include_str!("../schema.json")).unwrap();
        let mut offered: Vec<String> = serde_json::from_value(schema["load"]["preset"]["choices"].clone()).unwrap();
        let mut used: Vec<&str> = RELEASES.iter().filter_map(Preset::of).map(Preset::name).collect();
        offered.sort();
        used.sort();
        used.dedup();
        assert_eq!(offered, used);
        assert!(RELEASES.iter().all(|row| row.preset.is_some() != row.refused.is_some()));
    }
}
