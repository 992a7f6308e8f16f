//! A loaded model: the transformer or its two experts, any VACE module or CLIP, the text encoder, and the VAE's decoder and encoder, each read at first use.

use crate::autoencoder::{AutoencoderFile, Decoder, Encoder};
use crate::files::{self, NetworkFile, Preset, Settings, VaceFile};
use crate::first_frame;
use crate::needs::Work;
use crate::network::{Config, Network};
use crate::runner::Grid;
use crate::vace::{Vace, VaceConfig};
use rillet_nn::umt5::TextEncoder;
use rillet_nn::wan_vae::LatentFormat;
use rillet_nn::{
    AnyPart, Checkpoint, ClipConfig, ClipVision, Footprint, LazyPart, MemoryEstimate, MemoryPlan, MemoryPlanner,
    SharedPart,
};
use rillet_sdk::{Context, Map, Result, Source, Tensor, abi, ensure, error};
use serde_json::json;
use std::sync::Arc;

/// CLIP, for a network that reads its tokens.
#[derive(Clone)]
struct ImageEncoder {
    file: Result<(Arc<Checkpoint>, ClipConfig)>,
    part: SharedPart<ClipVision>,
}

impl ImageEncoder {
    fn new(context: &Context, file: Result<(Arc<Checkpoint>, ClipConfig)>) -> Self {
        let (checkpoint, config) = (file.clone().map(|file| file.0), file.clone().map(|file| file.1));
        Self {
            file,
            part: SharedPart::dry_run(context, &checkpoint, move |loader| ClipVision::load(loader, config.clone()?)),
        }
    }
}

#[derive(Clone)]
pub struct Wan {
    pub source: Source,
    network_file: Result<NetworkFile>,
    /// The only network, or the high-noise expert.
    network: SharedPart<Network>,
    low_noise: Option<SharedPart<Network>>,
    image_encoder: Option<ImageEncoder>,
    pub text_encoder: Arc<TextEncoder>,
    vace: Option<(VaceFile, SharedPart<Vace>)>,
    decoder: Arc<LazyPart<AutoencoderFile, Decoder>>,
    encoder: Arc<LazyPart<AutoencoderFile, Encoder>>,
    /// The VAE's spatial compression: video pixels to a latent pixel, along each side.
    pub stride: usize,
    /// The usual height and width, in pixels.
    pub size: [usize; 2],
    planner: Arc<MemoryPlanner>,
    /// The size of a request with no options.
    pub usual: Work,
}

impl Wan {
    pub fn open(context: &Context, source: &Source, given: &Map) -> Result<(Self, Map)> {
        let mut settings = Settings::find(context, source, given)?;
        settings.locate_prompts(source);
        let options = settings.load_options(source, given)?;
        let network_file = files::open_network(context, source, &options, &settings);
        let (config, sizes) = (network_file.as_ref().ok(), network_file.clone().map(|file| file.config));
        let checkpoint = network_file.clone().map(|file| file.checkpoint);
        let expert = |checkpoint| {
            let sizes = sizes.clone();
            SharedPart::dry_run(context, &checkpoint, move |loader| Network::load(loader, &sizes.clone()?))
        };
        let (network, low_noise) =
            (expert(checkpoint), config.and_then(|file| file.low_noise.clone()).map(Ok).map(expert));
        let image_encoder = config
            .and_then(|file| Some(files::open_image_encoder(source, &options, file, file.config.image?)))
            .map(|file| ImageEncoder::new(context, file));
        let text_encoder =
            TextEncoder::new(context, files::open_text_encoder(context, source, &options, config), &options).into();
        let decoder = Arc::new(LazyPart::new(files::open_decoder(context, source, &options, config)));
        let encoder = Arc::new(LazyPart::new(files::open_encoder(context, source, &options, config)));

        let shape = decoder.file().or(encoder.file()).ok().map(AutoencoderFile::shape);
        let channels = config.map(|file| file.config.out_channels).or(shape.map(|shape| shape.channels));
        let large = channels.is_none_or(|channels| channels == 48);
        let stride = shape.map_or(if large { 16 } else { 8 }, LatentFormat::stride);
        let open_vace = |path| {
            let network = network_file.as_ref().map_err(Clone::clone)?;
            let file = VaceFile::open(context, source, path, network, stride)?;
            let (main, side) = (network.config.clone(), file.config.clone());
            let part = SharedPart::dry_run(context, &Ok(file.checkpoint.clone()), move |loader| {
                Vace::load(loader, &main, &side)
            });
            Result::Ok((file, part))
        };
        let vace = options.text("vace_file").or(config.and_then(NetworkFile::own_vace)).map(open_vace).transpose()?;
        let preset =
            options.text("preset").map(Preset::named).or(config.map(|file| file.preset)).unwrap_or_else(Preset::wan);
        let (size, description) = settings.describe(config, preset, [large, vace.is_some()], stride);

        let (heads, defaults) = (config.map_or(1, |file| file.config.heads), description.map("defaults"));
        let guidance = description.text("default_task").and_then(|task| defaults?.map(task)?.float("guidance_scale"));
        let usual_branches = if guidance.is_some_and(|scale| scale != 1.0) { 2 } else { 1 };
        context.arrange(abi::Divisible {
            heads,
            key_heads: heads,
            branches: 2,
            usual_branches,
            splits_weights: 1,
            ..Default::default()
        })?;

        let planner = MemoryPlanner::new(context, options.choice("stream_layers"))?.into();
        // A clip is guided by the schema's default too.
        let is_guided = guidance.map_or(description.text("default_task") == Some("generate"), |scale| scale != 1.0);
        let usual = Work::usual(&description, Grid(size.map(|side| side / stride)), 1 + usize::from(is_guided));
        let model = Self {
            source: source.clone(),
            network_file,
            network,
            low_noise,
            image_encoder,
            vace,
            text_encoder,
            decoder,
            encoder,
            stride,
            size,
            planner,
            usual,
        };
        let plan = model.planner.preview(context, &model.needs(context, usual))?;
        model.load_parts(context, &options.texts("parts").collect::<Vec<_>>())?;
        let parts = Map::new()
            .with("network", model.network.describe())
            .with("text_encoder", model.text_encoder.part.describe())
            .with("decoder", model.decoder.describe())
            .with("encoder", model.encoder.describe());
        let parts = model.vace.iter().fold(parts, |parts, (_, part)| parts.with("vace", part.describe()));
        let parts = model.low_noise.iter().fold(parts, |parts, part| parts.with("low_noise_network", part.describe()));
        let parts =
            model.image_encoder.iter().fold(parts, |parts, clip| parts.with("image_encoder", clip.part.describe()));
        let inputs = [Some("video"), model.vace.as_ref().map(|_| "control")].into_iter().flatten();
        let inputs: Vec<&str> = inputs.filter(|_| model.encoder.file().is_ok()).collect();
        let window = description.map("defaults").and_then(|defaults| defaults.map("stream")?.count("local_attn_size"));
        let cache = model.network_config().ok().zip(window);
        let description = description
            .with("cache_bytes", cache.map(|(config, cached)| Work { cached, ..usual }.cache_bytes(context, config)))
            .with("plan", plan.describe())
            .with("parts", parts)
            .with("inputs", inputs)
            .with("latent_channels", channels);
        let description = description.with("contents", model.contents());
        Ok(model.described(description))
    }

    /// Everything but the network that saved state depends on. The names and values are part of the format of that
    /// state.
    fn contents(&self) -> Map {
        let config = |config: &Config| {
            json!({
                "heads": config.heads, "layers": config.layers, "text_len": config.text_len, "eps": config.epsilon,
                "qk_norm": config.qk_norm, "cross_attn_norm": config.cross_norm,
            })
        };
        let clip = self.image_encoder.iter().flat_map(|clip| &clip.file);
        (clip.fold(self.source.contents(), |all, (file, _)| all.with("image_encoder", file.contents())))
            .with("config", self.network_config().ok().map(config))
            .with("text_encoder", self.text_encoder.part.file().ok().map(|file| file.checkpoint.contents()))
            .with("encoder", self.encoder.file().ok().map(AutoencoderFile::contents))
            .with("vace", self.vace.as_ref().map(|(file, _)| file.contents()))
            .with("decoder", self.decoder.file().ok().map(AutoencoderFile::contents))
    }

    fn described(self, description: Map) -> (Self, Map) {
        let file = self.network_file.as_ref().ok();
        let description = description
            .with("identity", file.map(|file| file.checkpoints().map(|own| own.identity()).collect::<String>()));
        let mut contents = description.map("contents").cloned().unwrap_or_default();
        if let Some(low) = file.and_then(|file| file.low_noise.as_ref()) {
            contents.set("low_noise_network", low.contents());
        }
        let description =
            description.with("contents", contents.with("network", file.map(|file| file.checkpoint.contents())));
        let description = description.with("network", file.map(NetworkFile::describe));
        (self, description)
    }

    /// A model that shares this one's weights, but for those that the LoRAs in `options` change.
    pub fn with_loras(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        let file = self.network_file.clone()?.with_loras(context, &self.source, options)?;
        let network = self.network.derive(context, &file.checkpoint)?;
        let low_noise = self.low_noise.as_ref().zip(file.low_noise.as_ref());
        let low_noise = low_noise.map(|(part, checkpoint)| part.derive(context, checkpoint)).transpose()?;
        Ok(Self { network_file: Ok(file), network, low_noise, ..self.clone() }.described(Map::new()))
    }

    fn load_parts(&self, context: &Context, wanted: &[&str]) -> Result<()> {
        let files = [
            ("network", self.network_config().map(drop)),
            ("network", self.image_encoder.iter().try_for_each(|_| self.image_encoder_config().map(drop))),
            ("text_encoder", self.text_encoder.part.file().map(drop)),
            ("decoder", self.decoder.file().map(drop)),
            ("encoder", self.encoder.file().map(drop)),
        ];
        // A fault in any file is found before minutes go into another.
        files.into_iter().filter(|(name, _)| wanted.contains(name)).try_for_each(|(_, file)| file)?;
        wanted.iter().try_for_each(|name| match *name {
            "network" => self
                .network(context)
                .and_then(|_| self.low_noise_network(context))
                .and_then(|_| self.vace(context))
                .map(drop),
            "image_encoder" => self.image_encoder.iter().try_for_each(|_| self.image_encoder(context).map(drop)),
            "text_encoder" => self.text_encoder.load(context, self.keeps_encoders(context)?).map(drop),
            "decoder" => self.decoder(context).map(drop),
            _ => self.encoder(context).map(drop),
        })
    }

    fn needs(&self, context: &Context, work: Work) -> MemoryEstimate {
        let [kept, passing] = self.text_encoder.needs();
        let clip = self.image_encoder.as_ref().map_or(0, |clip| clip.part.footprint().bytes);
        let clip_config = self.network_config().ok().filter(|_| work.cached == 0);
        MemoryEstimate {
            parts: [self.network.footprint(), Footprint::whole(self.decoder.bytes())]
                .into_iter()
                // The experts' offloaded layers take turns in the same memory.
                .chain(self.low_noise.iter().map(|part| Footprint { largest_layer: 0, ..part.footprint() }))
                .chain(self.vace.iter().map(|(_, part)| part.footprint()))
                .collect(),
            // The VAE encoder has finished before a sampler takes its memory, or else has a reservation of its own.
            encoders: [kept + self.encoder.bytes() + clip, passing.max(clip)],
            work: self.network_config().map_or(0, |config| work.sampler_bytes(context, config)),
            decoding: self.decoder.file().map_or([0; 2], |vae| work.decoding_bytes(context, vae)),
            scratch_before_decoding: clip_config.map_or(0, |config| work.scratch_bytes(context, config)),
        }
    }

    /// Plans a request's memory, and reserves it for as long as the plan lives.
    pub fn reserve_memory(&self, context: &Context, work: Work) -> Result<MemoryPlan> {
        self.planner.reserve(context, &self.needs(context, work))
    }

    /// Reserves more memory for a request of this size, which has a plan already.
    pub fn reserve_beside(&self, context: &Context, work: Work, bytes: usize) -> Result<MemoryPlan> {
        self.planner.reserve(context, &MemoryEstimate { work: bytes, ..self.needs(context, work) })
    }

    /// Whether the live requests, or else the usual one, leave room for the encoders to stay loaded.
    fn keeps_encoders(&self, context: &Context) -> Result<bool> {
        Ok(!self.planner.strategy(context, || self.needs(context, self.usual))?.release_encoders)
    }

    /// Keeps the text encoder in host memory, if the device has no room for it. That waits until the network is offloaded: the
    /// network has the first claim on that memory, and a program that makes one clip gains nothing.
    pub fn offload_text_encoder(&self, context: &Context) -> Result<()> {
        let is_wanted = self.network.is_offloaded() && !self.keeps_encoders(context)?;
        if is_wanted { self.text_encoder.offload(context) } else { Ok(()) }
    }

    /// The token ids of a prompt, and their umT5 embeddings in scratch memory.
    pub fn encode_text(&self, context: &Context, text: &str) -> Result<(Vec<usize>, Tensor)> {
        self.text_encoder.embed(context, text, self.keeps_encoders(context)?)
    }

    /// Whether the decoder should work in tiles, for latents of this height and width.
    pub fn tiles_decoder(&self, context: &Context, [height, width]: [usize; 2]) -> Result<bool> {
        let whole = self.decoder.file()?.decoding_bytes(context, [height, width], false);
        Ok(self.planner.strategy(context, MemoryEstimate::default)?.tile_decoder
            || whole > context.available_bytes()?)
    }

    pub fn network_config(&self) -> Result<&Config> {
        self.network_file.as_ref().map(|file| &file.config).map_err(Clone::clone)
    }

    pub fn network(&self, context: &Context) -> Result<Arc<Network>> {
        self.network.get_offloading(context, || {
            self.planner.offloads(context, self.network.footprint(), || self.needs(context, self.usual))
        })
    }

    pub fn has_experts(&self) -> bool {
        self.low_noise.is_some()
    }

    /// Its layers are offloaded if the high-noise expert's are, so load that one first.
    pub fn low_noise_network(&self, context: &Context) -> Result<Option<Arc<Network>>> {
        self.low_noise.as_ref().map(|part| part.get_offloading(context, || Ok(self.network.is_offloaded()))).transpose()
    }

    /// Refuses a model that only the task `generate` can run.
    pub fn check_not_only_clips(&self) -> Result<()> {
        let part = if self.has_experts() { "two experts" } else { "a CLIP image encoder" };
        ensure!(
            !self.has_experts() && self.image_encoder.is_none(),
            Unsupported,
            "a model with {part} makes only whole clips; use the task `generate`"
        );
        Ok(())
    }

    fn clip(&self) -> Result<&ImageEncoder> {
        self.network_config()?;
        self.image_encoder
            .as_ref()
            .ok_or_else(|| error!(Unsupported, "this model has no CLIP; Wan 2.1 I2V and FLF2V do"))
    }

    /// CLIP's sizes, or what is wrong with its file.
    pub fn image_encoder_config(&self) -> Result<ClipConfig> {
        let ImageEncoder { file, part } = self.clip()?;
        part.unloaded_bytes().and_then(|_| file.clone()).map(|(_, config)| config)
    }

    pub fn image_encoder(&self, context: &Context) -> Result<Arc<ClipVision>> {
        self.clip()?.part.get_if_kept(context, self.keeps_encoders(context)?)
    }

    /// The strength of each LoRA of the option `lora`.
    pub fn lora_strengths(&self) -> Vec<f64> {
        self.network_file
            .iter()
            .flat_map(|file| &file.loras)
            .map(|lora| lora.float("strength").unwrap_or(1.0))
            .collect()
    }

    /// The network with other strengths of those LoRAs. It shares the weights that they do not change. An empty list changes nothing.
    pub fn network_with_strengths(&self, context: &Context, strengths: &[f64]) -> Result<Arc<Network>> {
        let (file, count) = (self.network_file.as_ref().map_err(Clone::clone)?, strengths.len());
        ensure!(
            count == 0 || count == file.loras.len(),
            InvalidArgument,
            "`lora_strengths` has {count} numbers, and the model's option `lora` has {} LoRAs",
            file.loras.len()
        );
        let own = self.network(context)?;
        if count == 0 || strengths == self.lora_strengths() {
            return Ok(own);
        }
        let loras: Vec<Map> =
            file.loras.iter().zip(strengths).map(|(lora, strength)| lora.clone().with("strength", *strength)).collect();
        let merge = || self.with_loras(context, &Map::new().with("lora", loras))?.0.network(context);
        merge().map_err(|error| error.within("`lora_strengths`"))
    }

    pub fn vace_config(&self) -> Result<&VaceConfig> {
        let missing = || {
            error!(InvalidArgument, "a control video needs a VACE module; load the model with the option `vace_file`")
        };
        self.vace.as_ref().map(|(file, _)| &file.config).ok_or_else(missing)
    }

    pub fn vace(&self, context: &Context) -> Result<Option<Arc<Vace>>> {
        let offloads = || Ok(self.network.is_offloaded());
        self.vace.as_ref().map(|(_, part)| part.get_offloading(context, offloads)).transpose()
    }

    pub fn decoder_file(&self) -> Result<&AutoencoderFile> {
        self.decoder.file()
    }

    pub fn decoder(&self, context: &Context) -> Result<Arc<Decoder>> {
        self.decoder.weights_if_kept(context, true, |file| file.load_decoder(context))
    }

    pub fn encoder_file(&self) -> Result<&AutoencoderFile> {
        self.encoder.file()
    }

    pub fn encoder(&self, context: &Context) -> Result<Arc<Encoder>> {
        self.encoder.weights_if_kept(context, self.keeps_encoders(context)?, |file| file.load_encoder(context))
    }

    /// The latent `[1, Z, H, W]` of the image that a video starts from.
    pub fn encode_first_frame(
        &self,
        context: &Context,
        image: &Tensor,
        grid: Grid,
        filter: first_frame::ResizeFilter,
    ) -> Result<Tensor> {
        let video = first_frame::prepare(context, image, grid.0.map(|side| side * self.stride), filter)?;
        self.encoder(context)?.encode(context, &video)
    }
}
