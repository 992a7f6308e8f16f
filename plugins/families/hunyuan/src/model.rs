//! A model: its parts, each read when it is first needed.

use crate::config::{Config, SETTINGS_FILE};
use crate::latent::Generation;
use crate::memory::{self, Workload};
use crate::presets::Presets;
use crate::sizes::Resolutions;
use crate::transformer::Transformer;
use crate::vae;
use crate::vision::Vision;
use crate::vocabulary::Vocabulary;
use rillet_nn::llm::{find_network, sized_by};
use rillet_nn::{AnyPart, Checkpoint, MemoryPlanner, SharedPart, WeightBits};
use rillet_sdk::{Context, Dtype, Map, Result, Source, bail, ensure};
use std::sync::Arc;

const NETWORKS: [&str; 2] = ["model.safetensors.index.json", "model.safetensors"];

#[derive(Clone)]
pub struct Hunyuan {
    pub config: Arc<Config>,
    pub presets: Arc<Presets>,
    pub planner: Arc<MemoryPlanner>,
    pub streams: bool,
    source: Source,
    checkpoint: Result<Arc<Checkpoint>>,
    vocabulary: Result<Arc<Vocabulary>>,
    pub network: SharedPart<Transformer>,
    pub generation: SharedPart<Generation>,
    pub vision: SharedPart<Vision>,
    pub encoder: SharedPart<vae::Encoder>,
    pub decoder: SharedPart<vae::Decoder>,
}

fn expert_bits(context: &Context, options: &Map) -> Result<(usize, WeightBits)> {
    let count = options.count("expert_bits").unwrap_or(if context.linear_quantization().is_some() { 8 } else { 16 });
    match memory::EXPERT_BITS.into_iter().find(|(known, _)| *known == count) {
        Some(found) => Ok(found),
        None => bail!(InvalidArgument, "option `expert_bits` is {count}; it must be 4, 8 or 16"),
    }
}

/// Without its settings an Instruct release would run with the base model's template, steps and guidance.
fn check_settings(context: &Context, source: &Source, options: &Map) -> Result<()> {
    if source.has(SETTINGS_FILE) || options.get("generation_config").is_some() {
        return Ok(());
    }
    let problem = format!(
        "the model's folder has no {SETTINGS_FILE}, which gives its template, steps and guidance; add the release's file, or give its settings as the option `generation_config` ({{}} for the base model's)"
    );
    // A packed model must always open.
    ensure!(source.is_packed(), NotFound, "{problem}");
    context.warn(&problem);
    Ok(())
}

impl Hunyuan {
    pub fn open(context: &Context, source: &Source, options: &Map) -> Result<(Self, Map)> {
        let (bit_count, bits) = expert_bits(context, options)?;
        let (config, file) = (Arc::new(Config::read(source, options, bits)?), find_network(source, options, &NETWORKS));
        let file = file.and_then(|file| file.with_loras(context, source, options));
        check_settings(context, source, options)?;
        context.arrange(config.divisible())?;
        let [a, b, c, d, e] = [(); 5].map(|()| config.clone());
        let by_config = |error| sized_by("config.json", error);
        let model = Self {
            presets: Presets::read(source).into(),
            streams: options.flag("stream_layers"),
            source: source.clone(),
            checkpoint: file.clone(),
            planner: MemoryPlanner::new(context, Some(options.flag("stream_layers")))?.into(),
            vocabulary: Vocabulary::open(source, &config).map(Arc::new),
            network: SharedPart::dry_run(context, &file, move |loader| {
                Transformer::load(loader, &a).map_err(by_config)
            }),
            generation: SharedPart::dry_run(context, &file, move |loader| {
                Generation::load(loader, &b).map_err(by_config)
            }),
            vision: SharedPart::dry_run(context, &file, move |loader| {
                Vision::load(loader, c.vision, c.width).map_err(by_config)
            }),
            encoder: SharedPart::dry_run(context, &file, move |loader| {
                vae::Encoder::load(loader, &d.vae).map_err(by_config)
            }),
            decoder: SharedPart::dry_run(context, &file, move |loader| {
                vae::Decoder::load(loader, &e.vae).map_err(by_config)
            }),
            config,
        };
        if let (Ok(file), true) = (&file, model.network.is_usable()) {
            let used = model.names().into_iter().cloned().collect();
            file.report_unused(context, &used, |name| model.may_go_unread(name)).map_err(by_config)?;
            file.check_loras(context, &model.names())?;
        }
        let plan = memory::typical_plan(context, &model)?;
        model.load_parts(context, &options.texts("parts").collect::<Vec<_>>(), Workload::default())?;
        let contents = source
            .contents()
            .with("network", file.as_ref().ok().map(|file| file.contents()))
            .with("config", model.config.contents());
        let description = Map::new()
            .with("contents", contents)
            .with("release", model.config.release())
            .with("parts", model.parts().iter().fold(Map::new(), |all, (name, part)| all.with(name, part.describe())))
            .with("identity", file.ok().map(|file| file.identity()))
            .with("defaults", model.config.defaults())
            .with("plan", plan.describe())
            .with("default_task", "image")
            .with("expert_bits", bit_count)
            .with("max_context", model.config.max_positions)
            .with("vocabulary", model.config.vocabulary)
            .with("base_size", model.config.base_size);
        Ok((model, description))
    }

    pub fn with_loras(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        let checkpoint = self.checkpoint.clone()?.with_loras(context, &self.source, options)?;
        checkpoint.check_loras(context, &self.names())?;
        let model = Self {
            network: self.network.derive(context, &checkpoint)?,
            generation: self.generation.derive(context, &checkpoint)?,
            vision: self.vision.derive(context, &checkpoint)?,
            encoder: self.encoder.derive(context, &checkpoint)?,
            decoder: self.decoder.derive(context, &checkpoint)?,
            checkpoint: Ok(checkpoint.clone()),
            ..self.clone()
        };
        let contents = Map::new().with("network", checkpoint.contents());
        Ok((model, Map::new().with("identity", checkpoint.identity()).with("contents", contents)))
    }

    /// Whether a tensor that no part reads is expected in the file. A part that is unusable says so when it is needed.
    fn may_go_unread(&self, name: &str) -> bool {
        let prefixes: [(&dyn AnyPart, &[&str]); 4] = [
            (&self.generation, &["timestep_", "time_embed", "guidance_emb.", "patch_embed.", "final_layer."]),
            (&self.vision, &["vision_model.", "vision_aligner."]),
            (&self.encoder, &["vae.encoder."]),
            (&self.decoder, &["vae.decoder."]),
        ];
        let of_unusable = prefixes.into_iter().filter(|(part, _)| !part.is_usable()).flat_map(|(_, prefixes)| prefixes);
        // SigLIP's pooling head is stored, and never run.
        of_unusable.chain(&["vision_model.head."]).any(|prefix| name.starts_with(prefix))
    }

    fn names(&self) -> Vec<&String> {
        self.parts().into_iter().flat_map(|(_, part)| part.names()).collect()
    }

    pub fn parts(&self) -> [(&str, &dyn AnyPart); 5] {
        [
            ("network", &self.network),
            ("generation", &self.generation),
            ("vision", &self.vision),
            ("encoder", &self.encoder),
            ("decoder", &self.decoder),
        ]
    }

    /// Nothing is read unless all of them fit, with room for the work.
    pub fn load_parts(&self, context: &Context, names: &[&str], workload: Workload) -> Result<()> {
        if names.contains(&"network") {
            self.vocabulary()?;
            memory::check(context, self, names, workload)?;
        }
        self.parts()
            .iter()
            .filter(|(name, _)| names.contains(name))
            .try_for_each(|(_, part)| part.load(context, self.streams))
    }

    /// The type that the routed experts have once loaded, unless they are quantised.
    pub fn expert_dtype(&self, context: &Context) -> Result<Dtype> {
        let checkpoint = self.checkpoint.clone()?;
        checkpoint.file.loaded_dtype(
            context,
            checkpoint.stored_name("model.layers.0.mlp.experts.0.down_proj.weight")?,
            false,
        )
    }

    pub fn vocabulary(&self) -> Result<&Vocabulary> {
        self.vocabulary.as_deref().map_err(Clone::clone)
    }

    pub fn resolutions(&self) -> Result<Resolutions> {
        Ok(Resolutions { base: self.config.base_size, rows: self.vocabulary()?.ratios.len() })
    }
}
