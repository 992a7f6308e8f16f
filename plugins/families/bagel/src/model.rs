//! A model: its parts, each read when it is first needed.

use crate::config::Config;
use crate::latent::{Canvas, Generation};
use crate::painter::USUAL_SIDE;
use crate::trunk::Understanding;
use crate::vision::Vision;
use crate::vocabulary::Vocabulary;
use crate::{release, vae};
use rillet_nn::llm::{TextLimits, find_network, sized_by};
use rillet_nn::{AnyPart, Checkpoint, MemoryEstimate, MemoryPlan, MemoryPlanner, MemoryStrategy, SharedPart, bytes_of};
use rillet_sdk::{Context, Map, Result, Source, ensure, unknown_name};
use std::collections::BTreeSet;
use std::sync::Arc;

const NETWORKS: [&str; 3] = ["ema.safetensors", "model.safetensors.index.json", "model.safetensors"];
const VAE: &str = "ae.safetensors";
/// The configs that give the sizes of each part.
const TRUNK_CONFIG: &str = "llm_config.json (or config.json without it)";
const ALL_CONFIGS: &str = "config.json, llm_config.json and vit_config.json";
/// Parts of the names of the tensors that only `generation` reads, and of those that only `vision` reads.
const GENERATION_TENSORS: [&str; 5] = ["_moe_gen", "vae2llm.", "llm2vae.", "time_embedder.", "latent_pos_embed."];
const VISION_TENSORS: [&str; 3] = ["vit_model.", "connector.", "vit_pos_embed."];
const USUAL_ROWS: usize = 2048;
/// About how many tensors of the trunk's width a pass holds, and how many values the decoder does for each pixel.
const WIDE_TENSORS: usize = 6;
const VALUES_A_PIXEL: usize = 1024;

#[derive(Clone)]
pub struct Bagel {
    pub config: Config,
    pub max_context: usize,
    source: Source,
    main: Result<Arc<Checkpoint>>,
    vocabulary: Result<Arc<Vocabulary>>,
    canvas: Result<Canvas>,
    network: SharedPart<Understanding>,
    generation: SharedPart<Generation>,
    vision: SharedPart<Vision>,
    encoder: SharedPart<vae::Encoder>,
    decoder: SharedPart<vae::Decoder>,
    fit: Arc<MemoryPlanner>,
    /// For a request with no options, before anything was loaded.
    plan: Option<MemoryPlan>,
}

/// What a request will do.
#[derive(Clone, Copy)]
pub struct Work {
    /// Those of its contexts.
    pub rows: usize,
    /// The tokens of its picture, if it makes one, and its guidance branches.
    pub tokens: usize,
    pub branches: usize,
}

impl Bagel {
    pub fn open(context: &Context, source: &Source, options: &Map) -> Result<(Self, Map)> {
        let (config, main) = (Config::read(source)?, find_network(source, options, &NETWORKS));
        let main = main.and_then(|main| {
            let mut main = Arc::unwrap_or_clone(main);
            // PEFT is often given the language model alone.
            main.adapter_alias = Some(|name| name.strip_prefix("language_model.").unwrap_or(name).to_owned());
            main.adapted(context, source, options)
        });
        context.arrange(config.divisible())?;
        let canvas = main.clone().and_then(|main| Canvas::read(&main, &config));
        let vae = config.latent().and_then(|latent| {
            let file = Checkpoint::find(source, None, &[VAE])?;
            ensure!(latent.downsample == vae::DOWNSAMPLE, Unsupported, "config.json is for another VAE than FLUX's");
            Ok(file)
        });
        let ([a, b, c], channels, room) =
            ([(); 3].map(|()| config.clone()), config.latent.map_or(0, |latent| latent.channels), canvas.clone());
        let max_context = options.count("max_context").unwrap_or(config.max_positions);
        let mut model = Self {
            fit: MemoryPlanner::new(context, options.choice("stream_layers"))?.into(),
            plan: None,
            max_context,
            vocabulary: Vocabulary::open(source, TextLimits { vocabulary: config.vocabulary, max_context })
                .map(Arc::new),
            network: SharedPart::survey(context, &main, move |loader| {
                Understanding::load(loader, &a).map_err(|error| sized_by(TRUNK_CONFIG, error))
            }),
            generation: SharedPart::survey(context, &main, move |loader| {
                Generation::load(loader, &b, room.clone()?).map_err(|error| sized_by(ALL_CONFIGS, error))
            }),
            vision: SharedPart::survey(context, &main, move |loader| {
                Vision::load(loader, c.vision()?, c.width).map_err(|error| sized_by(ALL_CONFIGS, error))
            }),
            encoder: SharedPart::survey(context, &vae, move |loader| {
                vae::Encoder::load(loader, channels).map_err(|error| sized_by("config.json", error))
            }),
            decoder: SharedPart::survey(context, &vae, move |loader| {
                vae::Decoder::load(loader, channels).map_err(|error| sized_by("config.json", error))
            }),
            source: source.clone(),
            main: main.clone(),
            config,
            canvas,
        };
        if let (Ok(main), true) = (&main, model.network.is_usable()) {
            let used = model.replaceable().cloned().collect();
            main.report_unused(context, &used, |name| model.may_go_unread(name))
                .map_err(|error| sized_by(ALL_CONFIGS, error))?;
            main.check_adapters(context, &model.replaceable().collect::<Vec<_>>())?;
        }
        if let (Ok(vae), true) = (&vae, model.encoder.is_usable() && model.decoder.is_usable()) {
            let used = model.encoder.names().into_iter().chain(model.decoder.names()).cloned().collect();
            vae.report_unused(context, &used, |_| false)?;
        }
        model.plan = Some(model.fit.plan(&model.usual_needs(context)));
        model.load_parts(context, &options.texts("parts").collect::<Vec<_>>())?;
        let contents = source
            .contents()
            .with("network", main.ok().map(|main| main.contents()))
            .with("vae", vae.ok().map(|vae| vae.contents()))
            .with("config", model.config.contents());
        let description = model.describe().with("contents", contents);
        Ok((model, description))
    }

    /// Whether a tensor that no part reads is expected in the network's file. A part that is unusable says so when it is needed.
    fn may_go_unread(&self, name: &str) -> bool {
        let of_unusable =
            |part: &dyn AnyPart, marks: &[&str]| !part.is_usable() && marks.iter().any(|mark| name.contains(mark));
        // The publisher runs SigLIP without its last layer and its pooling head, which a fine-tune may still store.
        let last_layer =
            self.config.vision.map(|vision| format!("vit_model.vision_model.encoder.layers.{}.", vision.tower.layers));
        // The release's index lists the VAE's tensors too.
        let mut others =
            ["vit_model.vision_model.head.", "encoder.", "decoder."].into_iter().chain(last_layer.as_deref());
        of_unusable(&self.generation, &GENERATION_TENSORS)
            || of_unusable(&self.vision, &VISION_TENSORS)
            || others.any(|prefix| name.starts_with(prefix))
    }

    fn parts(&self) -> [(&str, &dyn AnyPart); 5] {
        [
            ("network", &self.network),
            ("generation", &self.generation),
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
            .try_for_each(|(_, part)| part.load(context, self.streams(context)?))
    }

    fn needs(&self, context: &Context, Work { rows, tokens, branches }: Work) -> MemoryEstimate {
        let (config, size) = (&self.config, context.dtype().size());
        let cache = bytes_of(&[rows, config.layers, 2, config.key_heads, config.head_size(), size]);
        let pass = bytes_of(&[rows.max(tokens * branches), WIDE_TENSORS * config.width + config.mlp_width, size]);
        let stride = config.latent.map_or(0, |latent| latent.stride());
        let painting = [self.generation.footprint(), self.decoder.footprint()].into_iter().filter(|_| tokens > 0);
        let encoders = [self.vision.footprint().bytes, self.encoder.footprint().bytes];
        MemoryEstimate {
            parts: painting.chain([self.network.footprint()]).collect(),
            // They are done with before the first step.
            encoders: [encoders.iter().sum(), 0],
            work: cache + pass / context.layout().sequence.count,
            decoding: [bytes_of(&[tokens, stride, stride, VALUES_A_PIXEL, size]); 2],
        }
    }

    fn usual_needs(&self, context: &Context) -> MemoryEstimate {
        let side =
            self.canvas.as_ref().map_or(0, |canvas| USUAL_SIDE.min(canvas.largest_side()) / canvas.config.stride());
        self.needs(context, Work { rows: USUAL_ROWS.min(self.max_context), tokens: side * side, branches: 3 })
    }

    pub fn adopt_plan(&self, context: &Context, work: Work) -> Result<MemoryPlan> {
        self.fit.adopt(&self.needs(context, work))
    }

    fn measures(&self, context: &Context) -> MemoryStrategy {
        self.fit.measures(|| self.usual_needs(context))
    }

    fn streams(&self, context: &Context) -> Result<bool> {
        self.fit.streams(self.network.footprint(), || self.usual_needs(context))
    }

    fn describe(&self) -> Map {
        let parts = self.parts().iter().fold(Map::new(), |all, (name, part)| all.with(name, part.describe()));
        let canvas = self.canvas.as_ref().ok();
        let vit_side = self.config.vision.map(|vision| vision.side * vision.patch);
        let within = |most: Option<usize>, usual: [usize; 2]| {
            most.filter(|most| *most < usual[0]).map(|most| vec![most, (most * usual[1]).div_ceil(usual[0])])
        };
        let largest_side = canvas.map(|canvas| canvas.largest_side());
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
            .with("release", self.main.as_ref().ok().and_then(|main| release::name_of(&main.file.path)))
            .with("parts", parts)
            .with("plan", self.plan.as_ref().map(MemoryPlan::describe))
            .with("default_task", if canvas.is_some() { "image" } else { "text" })
            .with("max_context", self.max_context)
            .with("vocabulary", self.config.vocabulary)
            .with("stride", canvas.map(|canvas| canvas.config.stride()))
            .with("largest_side", largest_side)
    }

    fn replaceable(&self) -> impl Iterator<Item = &String> {
        self.network.names().into_iter().chain(self.generation.names()).chain(self.vision.names())
    }

    pub fn changed(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        let (main, tensors) = (
            self.main.clone()?.adapted(context, &self.source, options)?,
            options.map("tensors").cloned().unwrap_or_default(),
        );
        let known: BTreeSet<&str> = self.replaceable().map(String::as_str).collect();
        for name in tensors.0.keys() {
            if !known.contains(name.as_str()) {
                return Err(unknown_name("tensor", name, known.iter().copied()));
            }
            ensure!(tensors.tensor(name).is_some(), InvalidArgument, "`{name}` must be a tensor");
        }
        if options.get("lora").is_some() {
            main.check_adapters(context, &self.replaceable().collect::<Vec<_>>())?;
        }
        let streams = || self.streams(context);
        let contents = Map::new().with("network", main.contents());
        let model = Self {
            network: self.network.derive_replacing(context, &main, &tensors, streams)?,
            generation: self.generation.derive_replacing(context, &main, &tensors, streams)?,
            vision: self.vision.derive_replacing(context, &main, &tensors, || Ok(false))?,
            main: Ok(main),
            ..self.clone()
        };
        let description = model.describe().with("contents", contents);
        Ok((model, description))
    }

    pub fn vocabulary(&self) -> Result<&Vocabulary> {
        self.vocabulary.as_deref().map_err(Clone::clone)
    }

    /// Its sizes are trusted only once the generation expert's tensors have been found to match them.
    pub fn canvas(&self) -> Result<Canvas> {
        self.canvas.clone().and_then(|canvas| self.generation.unloaded_bytes().map(|_| canvas))
    }

    pub fn check_room(&self, rows: usize, count: usize) -> Result<()> {
        let limit = self.max_context;
        ensure!(
            rows + count <= limit,
            InvalidArgument,
            "a context of {rows} rows has no room for {count} more; the limit is {limit} (`max_context`)"
        );
        Ok(())
    }

    pub fn network(&self, context: &Context) -> Result<Arc<Understanding>> {
        self.network.get_streaming(context, || self.streams(context))
    }

    pub fn generation(&self, context: &Context) -> Result<Arc<Generation>> {
        self.generation.get_streaming(context, || self.streams(context))
    }

    pub fn vision(&self, context: &Context) -> Result<Arc<Vision>> {
        self.vision.get_if_kept(context, !self.measures(context).release_encoders)
    }

    pub fn encoder(&self, context: &Context) -> Result<Arc<vae::Encoder>> {
        self.encoder.get_if_kept(context, !self.measures(context).release_encoders)
    }

    pub fn decoder(&self, context: &Context) -> Result<Arc<vae::Decoder>> {
        self.decoder.get(context)
    }
}
