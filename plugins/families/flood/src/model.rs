//! A model: its network in each precision, its text encoder, and the prompts that it has encoded.

use crate::config::Config;
use crate::network::Network;
use crate::text::TextEmbeddings;
use crate::{FPS, files, skeleton};
use rillet_nn::umt5::TextEncoder;
use rillet_nn::{AnyPart, Checkpoint, MemoryEstimate, MemoryPlanner, SharedPart, releases};
use rillet_sdk::{Context, Dtype, Evidence, Lru, Map, Release, Result, Source, ensure, lock};
use std::sync::{Arc, Mutex};

#[derive(Clone)]
pub struct Flood {
    pub config: Config,
    pub streams_per_pass: usize,
    /// The transformer in f32, and in bf16.
    networks: [SharedPart<Network>; 2],
    source: Source,
    checkpoint: Result<Arc<Checkpoint>>,
    text_encoder: Arc<TextEncoder>,
    /// Whether the memory plan lets the text encoder stay loaded.
    keeps_text_encoder: bool,
    /// The text encoder's output for recent prompts.
    encoded: Arc<Mutex<Lru<String, TextEmbeddings<'static>>>>,
}

impl Flood {
    pub fn open(context: &Context, source: &Source, options: &Map) -> Result<(Self, Map)> {
        ensure!(
            !matches!(options.text("precision"), Some("fp8" | "int8")),
            Unsupported,
            "FloodDiffusion runs in bf16 or f32, and not in fp8 or int8"
        );
        let [path, weights] = files::find_checkpoint(source, options)?;
        let table = releases::<Self>();
        let release = Release::identify(&table, Evidence { path: &source.full_path(&weights), ..Evidence::default() });
        release.and_then(|release| release.refusal(&weights)).map_or(Ok(()), Err)?;
        let config = Config::parse(&path, &source.text(&path)?)?;
        let (checkpoint, text_cache_tokens) = (
            files::open_network(source, options, [&path, &weights], &config)
                .and_then(|checkpoint| checkpoint.with_loras(context, source, options)),
            options.need("text_cache_tokens", Map::count)?,
        );
        let networks = [Dtype::F32, Dtype::Bf16].map(|dtype| {
            let config = config.clone();
            SharedPart::dry_run(context, &checkpoint, move |loader| {
                Network::load(loader, &config, dtype, text_cache_tokens)
            })
        });
        let text_encoder =
            TextEncoder::new(context, files::open_text_encoder(context, source, options, &path, &config), options);
        let streams_per_pass = options.need("streams_per_pass", Map::count)?;
        if let (Ok(checkpoint), true) = (&checkpoint, networks[0].is_usable()) {
            let names = networks[0].names();
            checkpoint.check_loras(context, &names)?;
            checkpoint.report_unused(context, &names.into_iter().cloned().collect(), |name| name == "loss_matrix")?;
        }
        let (source, text_encoder, encoded) =
            (source.clone(), text_encoder.into(), Mutex::new(Lru::new(text_cache_tokens)).into());
        let mut model = Self {
            config,
            streams_per_pass,
            networks,
            source,
            checkpoint,
            text_encoder,
            keeps_text_encoder: true,
            encoded,
        };
        let parts = vec![model.part(context.dtype()).footprint()];
        let plan = MemoryPlanner::new(context, Some(false))?.preview(
            context,
            &MemoryEstimate { parts, encoders: model.text_encoder.needs(), ..MemoryEstimate::default() },
        )?;
        model.keeps_text_encoder = !plan.strategy.release_encoders;
        options.texts("parts").try_for_each(|part| match part {
            "network" => model.network(context, context.dtype()).map(drop),
            _ => model
                .text_encoder
                .part
                .file()
                .and_then(|_| model.text_encoder.load(context, model.keeps_text_encoder))
                .map(drop),
        })?;

        let parts = Map::new()
            .with("network", model.part(context.dtype()).describe())
            .with("text_encoder", model.text_encoder.part.describe());
        let contents = (model.source.contents())
            .with("network", model.checkpoint.as_ref().ok().map(|checkpoint| checkpoint.contents()))
            .with("text_encoder", model.text_encoder.part.file().ok().map(|file| file.checkpoint.contents()))
            .with("config", model.config.contents());
        let defaults = Map::new().with("precision", context.dtype().name()).with("cfg_scale", model.config.guidance);
        let description = Map::new()
            .with("plan", plan.describe())
            .with("identity", model.checkpoint.as_ref().ok().map(|checkpoint| checkpoint.identity()))
            .with("contents", contents)
            .with("release", release.map(|release| release.name.as_str()))
            .with("default_task", "motion")
            .with("defaults", Map::new().with("motion", defaults))
            .with("motion_fps", FPS)
            .with("network", model.config.describe())
            .with("parts", parts)
            .with("skeleton", model.config.has_skeleton.then(skeleton::describe));
        Ok((model, description))
    }

    pub fn with_loras(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        let checkpoint = self.checkpoint.clone()?.with_loras(context, &self.source, options)?;
        checkpoint.check_loras(context, &self.networks[0].names())?;
        let [wide, narrow] = self.networks.each_ref().map(|network| network.derive(context, &checkpoint));
        let description = Map::new()
            .with("identity", checkpoint.identity())
            .with("contents", Map::new().with("network", checkpoint.contents()));
        Ok((Self { networks: [wide?, narrow?], checkpoint: Ok(checkpoint), ..self.clone() }, description))
    }

    fn part(&self, dtype: Dtype) -> &SharedPart<Network> {
        &self.networks[usize::from(dtype == Dtype::Bf16)]
    }

    pub fn network(&self, context: &Context, dtype: Dtype) -> Result<Arc<Network>> {
        self.part(dtype).get(context)
    }

    pub fn encode(&self, context: &Context, prompt: &str) -> Result<TextEmbeddings<'static>> {
        if let Some(features) = lock(&self.encoded).get(prompt) {
            return Ok(features.clone());
        }
        let (_, encoded) = self.text_encoder.embed(context, prompt, self.keeps_text_encoder)?;
        let features = TextEmbeddings::new(context, "the features", &encoded, &self.config)?.to_host(context)?;
        // A long string can have few tokens.
        lock(&self.encoded).insert_weighted(prompt.into(), features.clone(), features.tokens() + prompt.len() / 1024);
        Ok(features)
    }
}
