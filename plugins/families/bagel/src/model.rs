//! A model: its parts, each read when it is first needed.

use crate::config::Config;
use crate::denoising::{DEFAULT_SIDE, MAX_BRANCHES};
use crate::latent::LatentLayout;
use crate::vae;
use crate::vision::Vision;
use rillet_nn::llm::{TextLimits, find_network, sized_by};
use rillet_nn::mot::{Generation, MotModel, MotTransformer, Understanding, Vocabulary, replacements};
use rillet_nn::{
    AnyPart, Checkpoint, MemoryEstimate, MemoryPlan, MemoryPlanner, MemoryStrategy, SharedPart, bytes_of, release_name,
};
use rillet_sdk::{Context, Map, Result, Source, ensure};
use std::sync::Arc;

const NETWORKS: [&str; 3] = ["ema.safetensors", "model.safetensors.index.json", "model.safetensors"];
const VAE: &str = "ae.safetensors";
/// The configs that give the sizes of each part.
const LLM_CONFIG: &str = "llm_config.json (or config.json without it)";
const ALL_CONFIGS: &str = "config.json, llm_config.json and vit_config.json";
/// Parts of the names of the tensors that only `vision` reads.
const VISION_TENSORS: [&str; 3] = ["vit_model.", "connector.", "vit_pos_embed."];
const TYPICAL_TOKENS: usize = 2048;
/// For the memory estimate: about how many values the VAE decoder holds for each pixel.
const VALUES_PER_PIXEL: usize = 1024;

#[derive(Clone)]
pub struct Bagel {
    pub config: Config,
    source: Source,
    main: Result<Arc<Checkpoint>>,
    latent_layout: Result<LatentLayout>,
    transformer: MotTransformer,
    vision: SharedPart<Vision>,
    encoder: SharedPart<vae::Encoder>,
    decoder: SharedPart<vae::Decoder>,
    planner: Arc<MemoryPlanner>,
    /// The memory plan of a request with no options, before anything was loaded.
    plan: Option<MemoryPlan>,
}

/// The sizes of a request that decide its memory.
#[derive(Clone, Copy)]
pub struct Workload {
    /// The tokens of its context.
    pub context_tokens: usize,
    /// The latent tokens of the image that it generates, or 0.
    pub image_tokens: usize,
    pub branches: usize,
}

impl Bagel {
    pub fn open(context: &Context, source: &Source, options: &Map) -> Result<(Self, Map)> {
        let (config, main) = (Config::read(source)?, find_network(source, options, &NETWORKS));
        let main = main.and_then(|main| {
            let mut main = Arc::unwrap_or_clone(main);
            // PEFT is often given the language model alone.
            main.lora_alias = Some(|name| name.strip_prefix("language_model.").unwrap_or(name).to_owned());
            main.with_loras(context, source, options)
        });
        context.arrange(config.llm.divisible(MAX_BRANCHES))?;
        let latent_layout = main.clone().and_then(|main| LatentLayout::read(&main, &config));
        let vae = config.latent().and_then(|latent| {
            let file = Checkpoint::find(source, None, &[VAE])?;
            ensure!(latent.downsample == vae::DOWNSAMPLE, Unsupported, "config.json is for another VAE than FLUX's");
            Ok(file)
        });
        let ([a, b, c], channels, layout) = (
            [(); 3].map(|()| config.clone()),
            config.latent.map_or(0, |latent| latent.channels),
            latent_layout.clone(),
        );
        let max_context = options.count("max_context").unwrap_or(config.llm.max_positions);
        let transformer = MotTransformer {
            config: config.llm.clone(),
            max_context,
            vocabulary: Vocabulary::open(
                source,
                str::to_owned,
                TextLimits { vocabulary: config.llm.vocabulary, max_context },
            )
            .map(Arc::new),
            network: SharedPart::dry_run(context, &main, move |loader| {
                Understanding::load(loader, &a.llm).map_err(|error| sized_by(LLM_CONFIG, error))
            }),
            generation: SharedPart::dry_run(context, &main, move |loader| {
                let LatentLayout { config, table } = layout.clone()?;
                Generation::load(loader, &b.llm, config, table).map_err(|error| sized_by(ALL_CONFIGS, error))
            }),
        };
        let mut model = Self {
            planner: MemoryPlanner::new(context, options.choice("stream_layers"))?.into(),
            plan: None,
            transformer,
            vision: SharedPart::dry_run(context, &main, move |loader| {
                Vision::load(loader, c.vision()?, c.llm.width).map_err(|error| sized_by(ALL_CONFIGS, error))
            }),
            encoder: SharedPart::dry_run(context, &vae, move |loader| {
                vae::Encoder::load(loader, channels).map_err(|error| sized_by("config.json", error))
            }),
            decoder: SharedPart::dry_run(context, &vae, move |loader| {
                vae::Decoder::load(loader, channels).map_err(|error| sized_by("config.json", error))
            }),
            source: source.clone(),
            main: main.clone(),
            config,
            latent_layout,
        };
        if let (Ok(main), true) = (&main, model.transformer.network.is_usable()) {
            let used = model.replaceable().cloned().collect();
            main.report_unused(context, &used, |name| model.may_go_unread(name))
                .map_err(|error| sized_by(ALL_CONFIGS, error))?;
            main.check_loras(context, &model.replaceable().collect::<Vec<_>>())?;
        }
        if let (Ok(vae), true) = (&vae, model.encoder.is_usable() && model.decoder.is_usable()) {
            let used = model.encoder.names().into_iter().chain(model.decoder.names()).cloned().collect();
            vae.report_unused(context, &used, |_| false)?;
        }
        model.plan = Some(model.planner.preview(context, &model.typical_estimate(context))?);
        model.load_parts(context, &options.texts("parts").collect::<Vec<_>>())?;
        let contents = source
            .contents()
            .with("network", main.ok().map(|main| main.contents()))
            .with("vae", vae.ok().map(|vae| vae.contents()))
            .with("config", model.config.contents());
        let description = model.describe().with("contents", contents);
        Ok((model, description))
    }

    /// Whether a tensor that no part reads is expected in the network's file. A part that is unusable says so when it
    /// is needed.
    fn may_go_unread(&self, name: &str) -> bool {
        let of_unusable = |part: &dyn AnyPart, delimiters: &[&str]| {
            !part.is_usable() && delimiters.iter().any(|mark| name.contains(mark))
        };
        // The publisher runs SigLIP without its last layer and its pooling head, which a fine-tune may still store.
        let last_layer =
            self.config.vision.map(|vision| format!("vit_model.vision_model.encoder.layers.{}.", vision.tower.layers));
        // The release's index lists the VAE's tensors too.
        let mut others =
            ["vit_model.vision_model.head.", "encoder.", "decoder."].into_iter().chain(last_layer.as_deref());
        of_unusable(&self.transformer.generation, &Generation::TENSORS)
            || of_unusable(&self.vision, &VISION_TENSORS)
            || others.any(|prefix| name.starts_with(prefix))
    }

    fn parts(&self) -> [(&str, &dyn AnyPart); 5] {
        [
            ("network", &self.transformer.network),
            ("generation", &self.transformer.generation),
            ("vision", &self.vision),
            ("encoder", &self.encoder),
            ("decoder", &self.decoder),
        ]
    }

    fn load_parts(&self, context: &Context, wanted: &[&str]) -> Result<()> {
        if wanted.contains(&"network") {
            self.vocabulary()?;
        }
        let parts = self.parts();
        parts
            .iter()
            .filter(|(name, _)| wanted.contains(name))
            .try_for_each(|(_, part)| part.load(context, self.offloads_layers(context)?))
    }

    fn estimate(
        &self,
        context: &Context,
        Workload { context_tokens, image_tokens, branches }: Workload,
    ) -> MemoryEstimate {
        let (config, size) = (&self.config, context.dtype().size());
        let stride = config.latent.map_or(0, |latent| latent.stride());
        let image_parts = [self.transformer.generation.footprint(), self.decoder.footprint()]
            .into_iter()
            .filter(|_| image_tokens > 0);
        let encoders = [self.vision.footprint().bytes, self.encoder.footprint().bytes];
        MemoryEstimate {
            parts: image_parts.chain([self.transformer.network.footprint()]).collect(),
            // The encoders are done with before the first step.
            encoders: [encoders.iter().sum(), 0],
            work: config.llm.work_bytes(context, context_tokens, image_tokens * branches),
            decoding: [bytes_of(&[image_tokens, stride, stride, VALUES_PER_PIXEL, size]); 2],
            ..Default::default()
        }
    }

    fn typical_estimate(&self, context: &Context) -> MemoryEstimate {
        let side = self
            .latent_layout
            .as_ref()
            .map_or(0, |latent_layout| DEFAULT_SIDE.min(latent_layout.largest_side()) / latent_layout.config.stride());
        self.estimate(
            context,
            Workload { context_tokens: TYPICAL_TOKENS.min(self.max_context()), image_tokens: side * side, branches: 3 },
        )
    }

    pub fn reserve_memory(&self, context: &Context, workload: Workload) -> Result<MemoryPlan> {
        self.planner.reserve(context, &self.estimate(context, workload))
    }

    fn strategy(&self, context: &Context) -> Result<MemoryStrategy> {
        self.planner.strategy(context, || self.typical_estimate(context))
    }

    fn describe(&self) -> Map {
        let parts = self.parts().iter().fold(Map::new(), |all, (name, part)| all.with(name, part.describe()));
        let latent_layout = self.latent_layout.as_ref().ok();
        let vit_side = self.config.vision.map(|vision| vision.side * vision.patch);
        let within = |most: Option<usize>, usual: [usize; 2]| {
            most.filter(|most| *most < usual[0]).map(|most| vec![most, (most * usual[1]).div_ceil(usual[0])])
        };
        let largest_side = latent_layout.map(|latent_layout| latent_layout.largest_side());
        // The schema has the release's sizes, which a model with smaller position tables could not take.
        let sizes = Map::new()
            .with("vae_size", within(largest_side, [1024, 512]))
            .with("vit_size", within(vit_side, [980, 224]));
        Map::new()
            .with(
                "defaults",
                ["text", "image", "cache", "prepare_image"]
                    .iter()
                    .fold(Map::new(), |all, task| all.with(task, sizes.clone())),
            )
            .with("identity", self.main.as_ref().ok().map(|main| main.identity()))
            .with("release", self.main.as_ref().ok().and_then(|main| release_name::<Self>(&main.file.path)))
            .with("parts", parts)
            .with("plan", self.plan.as_ref().map(MemoryPlan::describe))
            .with("default_task", if latent_layout.is_some() { "image" } else { "text" })
            .with("max_context", self.max_context())
            .with("vocabulary", self.config.llm.vocabulary)
            .with("stride", latent_layout.map(|latent_layout| latent_layout.config.stride()))
            .with("largest_side", largest_side)
    }

    fn replaceable(&self) -> impl Iterator<Item = &String> {
        self.transformer
            .network
            .names()
            .into_iter()
            .chain(self.transformer.generation.names())
            .chain(self.vision.names())
    }

    pub fn changed(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        let main = self.main.clone()?.with_loras(context, &self.source, options)?;
        let tensors = replacements(options, self.replaceable())?;
        if options.get("lora").is_some() {
            main.check_loras(context, &self.replaceable().collect::<Vec<_>>())?;
        }
        let contents = Map::new().with("network", main.contents());
        let model = Self {
            transformer: self.derive_transformer(context, &main, &tensors)?,
            vision: self.vision.derive_replacing(context, &main, &tensors, || Ok(false))?,
            main: Ok(main),
            ..self.clone()
        };
        let description = model.describe().with("contents", contents);
        Ok((model, description))
    }

    /// The layout's sizes are trusted only once the generation expert's tensors have been found to match them.
    pub fn latent_layout(&self) -> Result<LatentLayout> {
        self.latent_layout
            .clone()
            .and_then(|latent_layout| self.transformer.generation.unloaded_bytes().map(|_| latent_layout))
    }

    pub fn vision(&self, context: &Context) -> Result<Arc<Vision>> {
        self.vision.get_if_kept(context, !self.strategy(context)?.release_encoders)
    }

    pub fn encoder(&self, context: &Context) -> Result<Arc<vae::Encoder>> {
        self.encoder.get_if_kept(context, !self.strategy(context)?.release_encoders)
    }

    pub fn decoder(&self, context: &Context) -> Result<Arc<vae::Decoder>> {
        self.decoder.get(context)
    }
}

impl MotModel for Bagel {
    fn transformer(&self) -> &MotTransformer {
        &self.transformer
    }

    fn offloads_layers(&self, context: &Context) -> Result<bool> {
        self.planner.offloads(context, self.transformer.network.footprint(), || self.typical_estimate(context))
    }
}
