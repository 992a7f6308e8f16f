//! A model: its parts, each read when it is first needed.

use crate::config::Config;
use crate::fit::{self, Work};
use crate::latent::Generation;
use crate::presets::Presets;
use crate::sizes::Resolutions;
use crate::trunk::Trunk;
use crate::vae;
use crate::vision::Vision;
use crate::vocabulary::Vocabulary;
use rillet_nn::{AnyPart, Bits, Checkpoint, Shared};
use rillet_sdk::{Context, Dtype, Map, Result, Source, abi, bail};
use std::sync::Arc;

const NETWORKS: [&str; 2] = ["model.safetensors.index.json", "model.safetensors"];

#[derive(Clone)]
pub struct Hunyuan {
    pub config: Arc<Config>,
    pub presets: Arc<Presets>,
    /// That of the experts in the file.
    pub stored_dtype: Dtype,
    pub streams: bool,
    source: Source,
    checkpoint: Result<Arc<Checkpoint>>,
    vocabulary: Result<Arc<Vocabulary>>,
    pub network: Shared<Trunk>,
    pub generation: Shared<Generation>,
    pub vision: Shared<Vision>,
    pub encoder: Shared<vae::Encoder>,
    pub decoder: Shared<vae::Decoder>,
}

fn expert_bits(context: &Context, options: &Map) -> Result<(usize, Bits)> {
    let count = options.count("expert_bits").unwrap_or(if context.wants_fp8(abi::FP8_LINEARS) { 8 } else { 16 });
    match fit::EXPERT_BITS.into_iter().find(|(known, _)| *known == count) {
        Some(found) => Ok(found),
        None => bail!(InvalidArgument, "option `expert_bits` is {count}; it must be 4, 8 or 16"),
    }
}

impl Hunyuan {
    pub fn open(context: &Context, source: &Source, options: &Map) -> Result<(Self, Map)> {
        let (bit_count, bits) = expert_bits(context, options)?;
        let (config, file) =
            (Arc::new(Config::read(source, bits)?), Checkpoint::find(source, options.text("weights"), &NETWORKS));
        let file = file.and_then(|file| file.adapted(context, source, options));
        context.arrange(config.divisible())?;
        let stored = file
            .clone()
            .and_then(|file| file.loader(context).stored_dtype("model.layers.0.mlp.experts.0.down_proj.weight"));
        let [a, b, c, d, e] = [(); 5].map(|()| config.clone());
        let model = Self {
            presets: Presets::read(source).into(),
            streams: options.flag("stream_layers"),
            source: source.clone(),
            checkpoint: file.clone(),
            stored_dtype: stored.ok().flatten().unwrap_or(Dtype::Bf16),
            vocabulary: Vocabulary::open(source, &config).map(Arc::new),
            network: Shared::survey(context, &file, move |loader| Trunk::load(loader, &a)),
            generation: Shared::survey(context, &file, move |loader| Generation::load(loader, &b)),
            vision: Shared::survey(context, &file, move |loader| Vision::load(loader, c.vision, c.width)),
            encoder: Shared::survey(context, &file, move |loader| vae::Encoder::load(loader, &d.vae)),
            decoder: Shared::survey(context, &file, move |loader| vae::Decoder::load(loader, &e.vae)),
            config,
        };
        if let (Ok(file), true) = (&file, model.network.is_usable()) {
            let used = model.names().into_iter().cloned().collect();
            file.report_unused(context, &used, |name| name.starts_with("vision_model.head."));
            file.check_adapters(context, &model.names())?;
        }
        let plan = fit::usual_plan(context, &model)?;
        model.load_parts(context, &options.texts("parts").collect::<Vec<_>>(), Work::default())?;
        let description = Map::new()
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

    pub fn adapted(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        let checkpoint = self.checkpoint.clone()?.adapted(context, &self.source, options)?;
        checkpoint.check_adapters(context, &self.names())?;
        let model = Self {
            network: self.network.derive(context, &checkpoint)?,
            generation: self.generation.derive(context, &checkpoint)?,
            vision: self.vision.derive(context, &checkpoint)?,
            encoder: self.encoder.derive(context, &checkpoint)?,
            decoder: self.decoder.derive(context, &checkpoint)?,
            checkpoint: Ok(checkpoint.clone()),
            ..self.clone()
        };
        Ok((model, Map::new().with("identity", checkpoint.identity())))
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
    pub fn load_parts(&self, context: &Context, names: &[&str], work: Work) -> Result<()> {
        if names.contains(&"network") {
            self.vocabulary()?;
            fit::check(context, self, names, work)?;
        }
        self.parts()
            .iter()
            .filter(|(name, _)| names.contains(name))
            .try_for_each(|(_, part)| part.load(context, self.streams))
    }

    pub fn vocabulary(&self) -> Result<&Vocabulary> {
        self.vocabulary.as_deref().map_err(Clone::clone)
    }

    pub fn resolutions(&self) -> Result<Resolutions> {
        Ok(Resolutions { base: self.config.base_size, rows: self.vocabulary()?.ratios.len() })
    }
}
