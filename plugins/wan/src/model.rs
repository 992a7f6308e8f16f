//! A model: its four parts, and the settings that go with them.

use crate::files::{self, NetworkFile, Preset, Settings};
use crate::network::{Config, Network};
use crate::picture::{self, Fit};
use crate::runner::Grid;
use crate::vae::{self, VaeFile};
use rillet_nn::umt5::TextEncoder;
use rillet_nn::{AnyPart, Part, Shared};
use rillet_sdk::{Context, Dtype, Map, Result, Source, Tensor, abi, ensure, share};
use std::sync::Arc;

/// A config that a folder runs with, unless another is given.
const OWN_CONFIG: &str = "rillet.yaml";

#[derive(Clone)]
pub struct Wan {
    source: Source,
    network_file: Result<NetworkFile>,
    network: Shared<Network>,
    pub text_encoder: Arc<TextEncoder>,
    decoder: Arc<Part<VaeFile, vae::Decoder>>,
    encoder: Arc<Part<VaeFile, vae::Encoder>>,
    /// Pixels to a latent point, on each side.
    pub stride: usize,
    /// The usual height and width, in pixels.
    pub size: [usize; 2],
}

impl Wan {
    pub fn open(context: &Context, source: &Source, given: &Map) -> Result<(Self, Map)> {
        let config =
            given.text("config").or((source.has(OWN_CONFIG) && given.get("preset").is_none()).then_some(OWN_CONFIG));
        let settings = config.map(|path| Settings::read(context, source, path)).transpose()?.unwrap_or_default();
        let options = settings.load_options(source, given)?;
        let network_file = files::open_network(context, source, &options);
        let (config, sizes) = (network_file.as_ref().ok(), network_file.clone().map(|file| file.config));
        let checkpoint = network_file.clone().map(|file| file.checkpoint);
        let network = Shared::survey(context, &checkpoint, move |loader| Network::load(loader, &sizes.clone()?));
        let text_encoder =
            TextEncoder::new(context, files::open_text_encoder(context, source, &options, config), &options).into();
        let decoder = Arc::new(Part::new(files::open_decoder(context, source, &options, config)));
        let encoder = Arc::new(Part::new(files::open_encoder(context, source, &options, config)));

        let shape = decoder.file().or(encoder.file()).ok().map(|vae| vae.shape);
        let channels = config.map(|file| file.config.out_channels).or(shape.map(|shape| shape.channels));
        let large = channels.is_none_or(|channels| channels == 48);
        let stride = shape.map_or(if large { 16 } else { 8 }, vae::Shape::stride);
        let preset =
            options.text("preset").map(Preset::named).or(config.map(|file| file.preset)).unwrap_or(Preset::Wan);
        let (size, description) = settings.describe(preset, large, stride, files::scheduler_shift(source)?);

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

        let model =
            Self { source: source.clone(), network_file, network, text_encoder, decoder, encoder, stride, size };
        model.load_parts(context, &options.texts("parts").collect::<Vec<_>>())?;
        let parts = Map::new()
            .with("network", model.network.describe())
            .with("text_encoder", model.text_encoder.part.describe())
            .with("decoder", model.decoder.describe())
            .with("encoder", model.encoder.describe());
        let window = description.map("defaults").and_then(|defaults| defaults.map("stream")?.count("local_attn_size"));
        let cache_bytes = model.network_config().ok().zip(window).and_then(|(config, window)| {
            let tokens = Grid(size.map(|side| side / stride)).tokens();
            let ulysses = context.layout().ulysses;
            let width = share(config.heads, ulysses.count, ulysses.index).len() * config.head_size();
            let packed = context.wants_fp8(abi::FP8_ATTENTION) && context.compute_capability() == 90;
            Tensor::bytes_for(
                if packed { Dtype::Fp8 } else { context.dtype() },
                &[config.layers, 2, window, tokens, width],
            )
            .ok()
        });
        let description =
            description.with("cache_bytes", cache_bytes).with("parts", parts).with("latent_channels", channels);
        Ok(model.described(description))
    }

    fn described(self, description: Map) -> (Self, Map) {
        let file = self.network_file.as_ref().ok();
        let description = description.with("identity", file.map(|file| file.checkpoint.identity()));
        let description = description.with("network", file.map(NetworkFile::describe));
        (self, description)
    }

    pub fn adapted(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        let file = self.network_file.clone()?.adapted(context, &self.source, options)?;
        let network = self.network.derive(context, &file.checkpoint, &Map::new())?;
        Ok(Self { network_file: Ok(file), network, ..self.clone() }.described(Map::new()))
    }

    fn load_parts(&self, context: &Context, wanted: &[&str]) -> Result<()> {
        let files = [
            ("network", self.network_config().map(drop)),
            ("text_encoder", self.text_encoder.part.file().map(drop)),
            ("decoder", self.decoder.file().map(drop)),
            ("encoder", self.encoder.file().map(drop)),
        ];
        // A fault in any file is found before minutes go into another.
        files.into_iter().filter(|(name, _)| wanted.contains(name)).try_for_each(|(_, file)| file)?;
        wanted.iter().try_for_each(|name| match *name {
            "network" => self.network(context).map(drop),
            "text_encoder" => self.text_encoder.layers(context).map(drop),
            "decoder" => self.decoder(context).map(drop),
            _ => self.encoder(context).map(drop),
        })
    }

    pub fn network_config(&self) -> Result<&Config> {
        self.network_file.as_ref().map(|file| &file.config).map_err(Clone::clone)
    }

    pub fn network(&self, context: &Context) -> Result<Arc<Network>> {
        self.network.get(context)
    }

    pub fn decoder(&self, context: &Context) -> Result<Arc<vae::Decoder>> {
        self.decoder.weights(context, |file| vae::Decoder::load(&file.checkpoint.loader(context), file))
    }

    pub fn decoder_identity(&self) -> Result<String> {
        self.decoder.file().map(|file| file.checkpoint.identity())
    }

    pub fn encoder(&self, context: &Context) -> Result<Arc<vae::Encoder>> {
        self.encoder.weights(context, |file| vae::Encoder::load(&file.checkpoint.loader(context), file))
    }

    /// The latent `[1, Z, H, W]` that a video starts from.
    pub fn encode_first_picture(&self, context: &Context, image: &Tensor, grid: Grid, fit: Fit) -> Result<Tensor> {
        ensure!(
            self.encoder.file()?.shape.packed,
            Unsupported,
            "only the 5B models can start from an `image`; this one was not trained to"
        );
        let video = picture::prepare(context, image, grid.0.map(|side| side * self.stride), fit)?;
        self.encoder(context)?.encode(context, &video)
    }
}
