//! One of the released transformers, with all that it needs to serve a request. Each part is read when it is first needed.

use crate::config::{self, LATENT, POSITION_TABLE, VisionConfig};
use crate::files::{self, LLM_CONFIG};
use crate::model::Vae;
use crate::sequence::IMAGE_SIZE;
use crate::vision::Vision;
use rillet_nn::llm::{TextLimits, sized_by};
use rillet_nn::mot::{
    Generation, Grid, MotConfig, MotModel, MotTransformer, PositionTable, Understanding, Vocabulary, replacements,
};
use rillet_nn::wan_vae::{Decoder, Encoder, pixel_frames};
use rillet_nn::{
    AnyPart, Checkpoint, Footprint, MemoryEstimate, MemoryPlan, MemoryPlanner, MemoryStrategy, SharedPart, bytes_of,
};
use rillet_sdk::{Context, Map, Result, Source};
use std::sync::Arc;

/// The module of a transformer's file that holds a vision encoder of its own, which wins over the shared one.
const OWN_VISION: &str = "vit_model";
const TYPICAL_TOKENS: usize = 2048;
/// The conditional branch, and the one without the prompt.
const BRANCHES: usize = 2;

#[derive(Clone)]
pub struct Variant {
    /// Whether it is the transformer for videos, in a model that has both.
    pub is_second: bool,
    transformer: MotTransformer,
    vision_config: Result<VisionConfig>,
    pub main: Arc<Checkpoint>,
    /// The shared vision encoder's file, unless `main` has its own.
    vision_file: Option<Result<Arc<Checkpoint>>>,
    vision: SharedPart<Vision>,
    vae: Vae,
    planner: Arc<MemoryPlanner>,
    /// The experts of the model's other transformer, which take memory once they are loaded.
    other: Option<(SharedPart<Understanding>, SharedPart<Generation>)>,
}

/// The sizes of a request that decide its memory.
#[derive(Clone, Copy)]
pub struct Workload {
    pub context_tokens: usize,
    /// The latent tokens that it denoises, if any.
    pub grid: Option<Grid>,
    pub branches: usize,
}

/// The config of the transformer whose weights are at `path`.
pub fn read_config(source: &Source, path: &str) -> Result<MotConfig> {
    config::read_llm(&source.json(&files::companion(source, path, LLM_CONFIG))?)
}

/// The ranks that a transformer of this config can be split over.
pub fn arrange(context: &Context, llm: &MotConfig) -> Result<()> {
    context.arrange(llm.divisible(BRANCHES)).map(drop)
}

impl Variant {
    pub fn open(
        context: &Context,
        source: &Source,
        options: &Map,
        path: &str,
        vae: &Vae,
        planner: &Arc<MemoryPlanner>,
    ) -> Result<Self> {
        let (llm, mut main) =
            (read_config(source, path)?, Arc::unwrap_or_clone(Checkpoint::find(source, Some(path), &[])?));
        // PEFT is often given the language model alone.
        main.lora_alias = Some(|name| name.strip_prefix("language_model.").unwrap_or(name).to_owned());
        let main = main.with_loras(context, source, options)?;

        let has_vision = main.has(&format!("{OWN_VISION}.patch_embed.proj.weight"));
        let vit_path = files::shared(source, options, "vit_file", files::VIT);
        let vision_file = (!has_vision).then(|| Checkpoint::find(source, Some(&vit_path.clone()?), &[]));
        // The transformer's config repeats the vision encoder's, so its folder can do without that encoder's.
        let vit_config = (vit_path.ok().and_then(|vit| source.settings_beside(&vit, "config.json")))
            .unwrap_or_else(|| files::companion(source, path, LLM_CONFIG));
        let vision_config = source.json(&vit_config).and_then(|json| VisionConfig::read(&vit_config, &json));

        let max_context = options.count("max_context").unwrap_or(llm.max_positions);
        let limits = TextLimits { vocabulary: llm.vocabulary, max_context };
        let ([a, b], vit, width, file) =
            ([(); 2].map(|()| llm.clone()), vision_config.clone(), llm.width, Ok(main.clone()));
        let transformer = MotTransformer {
            config: llm,
            max_context,
            vocabulary: Vocabulary::open(source, |name| files::companion(source, path, name), limits).map(Arc::new),
            network: SharedPart::dry_run(context, &file, move |loader| {
                Understanding::load(loader, &a).map_err(|error| sized_by(LLM_CONFIG, error))
            }),
            generation: SharedPart::dry_run(context, &file, move |loader| {
                Generation::load(loader, &b, LATENT, POSITION_TABLE).map_err(|error| sized_by(LLM_CONFIG, error))
            }),
        };
        let variant = Self {
            is_second: false,
            transformer,
            vision: SharedPart::dry_run(context, vision_file.as_ref().unwrap_or(&file), move |loader| {
                let loader = if has_vision { loader.at(OWN_VISION) } else { loader.clone() };
                Vision::load(&loader, &vit.clone()?, width).map_err(|error| sized_by(&vit_config, error))
            }),
            vae: vae.clone(),
            planner: planner.clone(),
            other: None,
            vision_config,
            main,
            vision_file,
        };
        variant.check_unused(context).map(|()| variant)
    }

    /// A part that is unusable says so when it is needed.
    fn check_unused(&self, context: &Context) -> Result<()> {
        if self.transformer.network.is_usable() {
            let expected = |name: &str| {
                name == PositionTable::NAME
                    || (!self.transformer.generation.is_usable()
                        && Generation::TENSORS.iter().any(|mark| name.contains(mark)))
                    || (!self.vision.is_usable() && name.starts_with(OWN_VISION))
            };
            let used = self.replaceable().cloned().collect();
            self.main.report_unused(context, &used, expected).map_err(|error| sized_by(LLM_CONFIG, error))?;
            self.main.check_loras(context, &self.replaceable().collect::<Vec<_>>())?;
        }
        match &self.vision_file {
            Some(Ok(file)) if self.vision.is_usable() => {
                file.report_unused(context, &self.vision.names().into_iter().cloned().collect(), |_| false)
            }
            _ => Ok(()),
        }
    }

    /// Makes two transformers those of one model.
    pub fn pair(first: &mut Self, second: &mut Self) {
        second.is_second = true;
        first.other = Some((second.transformer.network.clone(), second.transformer.generation.clone()));
        second.other = Some((first.transformer.network.clone(), first.transformer.generation.clone()));
    }

    pub fn path(&self) -> &str {
        &self.main.file.path
    }

    /// Adds what the transformer is made of to a description's `contents`.
    pub fn add_contents(&self, contents: Map) -> Map {
        let name = |part: &str| if self.is_second { format!("video_{part}") } else { part.to_owned() };
        contents
            .with(&name("network"), self.main.contents())
            .with(&name("vision"), self.vision_file.iter().flatten().next().map(|file| file.contents()))
            .with(&name("config"), config::contents(self.llm(), self.vision_config.as_ref().ok()))
    }

    pub fn parts(&self) -> [(&str, &dyn AnyPart); 5] {
        [
            ("network", &self.transformer.network),
            ("generation", &self.transformer.generation),
            ("vision", &self.vision),
            ("encoder", &self.vae.encoder),
            ("decoder", &self.vae.decoder),
        ]
    }

    fn estimate(&self, context: &Context, Workload { context_tokens, grid, branches }: Workload) -> MemoryEstimate {
        let latent_parts = [self.transformer.generation.footprint(), self.vae.decoder.footprint()]
            .into_iter()
            .filter(|_| grid.is_some());
        let other = self.other.iter().flat_map(|(network, generation)| [loaded(network), loaded(generation)]);
        let Grid([frames, rows, columns]) = grid.unwrap_or(Grid([0; 3]));
        let frame_bytes = bytes_of(&[pixel_frames(frames), rows, columns, LATENT.stride().pow(2), 3, size_of::<f32>()]);
        let decoding = |tiled| {
            let per_token =
                self.vae.file.as_ref().map_or(0, |file| Decoder::bytes_per_latent_pixel(context, file, tiled));
            frame_bytes + bytes_of(&[rows, columns, per_token])
        };
        MemoryEstimate {
            parts: latent_parts.chain(other).chain([self.transformer.network.footprint()]).collect(),
            // The encoders are done with before the first step.
            encoders: [self.vision.footprint().bytes + self.vae.encoder.footprint().bytes, 0],
            work: self.llm().work_bytes(context, context_tokens, frames * rows * columns * branches),
            decoding: [false, true].map(decoding),
            ..Default::default()
        }
    }

    fn typical_estimate(&self, context: &Context) -> MemoryEstimate {
        let [rows, columns] = IMAGE_SIZE.map(|side| side / LATENT.stride());
        let (context_tokens, grid) = (TYPICAL_TOKENS.min(self.max_context()), Some(Grid([1, rows, columns])));
        self.estimate(context, Workload { context_tokens, grid, branches: BRANCHES })
    }

    /// The memory plan of an image of the usual size.
    pub fn typical_plan(&self, context: &Context) -> Result<MemoryPlan> {
        self.planner.preview(context, &self.typical_estimate(context))
    }

    pub fn reserve_memory(&self, context: &Context, workload: Workload) -> Result<MemoryPlan> {
        self.planner.reserve(context, &self.estimate(context, workload))
    }

    pub fn strategy(&self, context: &Context) -> Result<MemoryStrategy> {
        self.planner.strategy(context, || self.typical_estimate(context))
    }

    /// The tensors of the transformer's file that some part reads.
    fn replaceable(&self) -> impl Iterator<Item = &String> {
        let vision = self.vision.names().into_iter().filter(|_| self.vision_file.is_none());
        self.transformer.network.names().into_iter().chain(self.transformer.generation.names()).chain(vision)
    }

    /// The transformer with the options `lora` and `tensors` of a derived model.
    pub fn changed(&self, context: &Context, source: &Source, options: &Map) -> Result<Self> {
        let (main, tensors) =
            (self.main.with_loras(context, source, options)?, replacements(options, self.replaceable())?);
        main.check_loras(context, &self.replaceable().collect::<Vec<_>>())?;
        let mut changed = self.clone();
        changed.transformer = self.derive_transformer(context, &main, &tensors)?;
        if self.vision_file.is_none() {
            changed.vision = self.vision.derive_replacing(context, &main, &tensors, || Ok(false))?;
        }
        Ok(Self { main, ..changed })
    }

    /// How many ids the tokenizer has. The head is wider, and its other rows are never chosen.
    pub fn known_ids(&self) -> Result<usize> {
        let (tokenizer, [mut known, mut unknown]) = (&self.vocabulary()?.tokenizer, [0, self.llm().vocabulary]);
        while known + 1 < unknown {
            let middle = known.midpoint(unknown);
            *if tokenizer.decode(middle as u32)?.is_empty() { &mut unknown } else { &mut known } = middle;
        }
        Ok(unknown)
    }

    pub fn vision(&self, context: &Context) -> Result<Arc<Vision>> {
        self.vision.get_if_kept(context, !self.strategy(context)?.release_encoders)
    }

    pub fn encoder(&self, context: &Context) -> Result<Arc<Encoder>> {
        self.vae.encoder.get_if_kept(context, !self.strategy(context)?.release_encoders)
    }

    pub fn decoder(&self, context: &Context) -> Result<Arc<Decoder>> {
        self.vae.decoder.get(context)
    }
}

/// The memory that a part takes now.
fn loaded<T>(part: &SharedPart<T>) -> Footprint {
    Footprint::whole(if matches!(part.unloaded_bytes(), Ok(0)) {
        part.footprint().when(part.is_offloaded())
    } else {
        0
    })
}

impl MotModel for Variant {
    fn transformer(&self) -> &MotTransformer {
        &self.transformer
    }

    fn offloads_layers(&self, context: &Context) -> Result<bool> {
        self.planner.offloads(context, self.transformer.network.footprint(), || self.typical_estimate(context))
    }
}
