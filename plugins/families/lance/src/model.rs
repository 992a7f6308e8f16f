//! A model: one transformer, or the released two, and the VAE that they share.

use crate::config::{FPS, LATENT};
use crate::files;
use crate::variant::{self, Variant};
use rillet_nn::mot::MotModel;
use rillet_nn::wan_vae::{Decoder, Encoder, VaeFile};
use rillet_nn::{MemoryPlanner, SharedPart, release_name};
use rillet_sdk::{Context, Map, Result, Source, bail, ensure};
use std::sync::Arc;

pub struct Lance {
    /// The one transformer, or the one for images and then the one for videos.
    pub variants: Vec<Arc<Variant>>,
    source: Source,
}

#[derive(Clone)]
pub struct Vae {
    pub file: Result<Arc<VaeFile>>,
    pub encoder: SharedPart<Encoder>,
    pub decoder: SharedPart<Decoder>,
}

impl Vae {
    fn open(context: &Context, source: &Source, options: &Map) -> Self {
        let file = files::shared(source, options, "vae_file", files::VAE).and_then(|path| {
            let file = VaeFile::open(source, &path)?;
            let fits = [file.shape.channels, file.shape.stride()] == [LATENT.channels, LATENT.stride()];
            ensure!(fits, Unsupported, "{path} is not the VAE of Wan 2.2, which Lance needs");
            Ok(Arc::new(file))
        });
        let (checkpoint, [a, b]) =
            (file.clone().map(|file| Arc::new(file.checkpoint.clone())), [(); 2].map(|()| file.clone()));
        Self {
            encoder: SharedPart::dry_run(context, &checkpoint, move |loader| Encoder::load(loader, &*a.clone()?)),
            decoder: SharedPart::dry_run(context, &checkpoint, move |loader| Decoder::load(loader, &*b.clone()?)),
            file,
        }
    }
}

fn refuse_change(paths: &[&str]) -> Result<()> {
    if let [image, video] = paths {
        bail!(
            InvalidArgument,
            "LoRAs and tensors are for one transformer; load {image} or {video} alone, with `weights`"
        );
    }
    Ok(())
}

impl Lance {
    pub fn open(context: &Context, source: &Source, options: &Map) -> Result<(Self, Map)> {
        let paths = files::networks(source, options)?;
        if options.get("lora").is_some() && options.list("lora").is_none_or(|all| !all.is_empty()) {
            refuse_change(&paths.iter().map(String::as_str).collect::<Vec<_>>())?;
        }
        variant::arrange(context, &variant::read_config(source, &paths[0])?)?;
        let vae = Vae::open(context, source, options);
        let planner = MemoryPlanner::new(context, options.choice("stream_layers"))?.into();
        let open = |path: &String| Variant::open(context, source, options, path, &vae, &planner);
        let mut variants = paths.iter().map(open).collect::<Result<Vec<_>>>()?;
        if let [image, video] = &mut variants[..] {
            let sizes = |variant: &Variant| {
                (
                    variant.llm().vocabulary,
                    variant.llm().divisible(1).tensor_ranks,
                    variant.llm().heads,
                    variant.llm().key_heads,
                )
            };
            ensure!(
                sizes(image) == sizes(video),
                BadFile,
                "{} differ in their sizes; choose one with `weights`",
                paths.join(" and ")
            );
            Variant::pair(image, video);
        }
        let model = Self { variants: variants.into_iter().map(Arc::new).collect(), source: source.clone() };
        let description = model.describe().with("plan", model.variants[0].typical_plan(context)?.describe());

        let wanted: Vec<&str> = options.texts("parts").collect();
        for variant in &model.variants {
            for (_, part) in variant.parts().iter().filter(|(name, _)| wanted.contains(name)) {
                part.load(context, variant.offloads_layers(context)?)?;
            }
        }
        let contents = source.contents().with("vae", vae.file.ok().map(|file| file.checkpoint.contents()));
        let contents = model.variants.iter().fold(contents, |all, variant| variant.add_contents(all));
        Ok((model, description.with("contents", contents)))
    }

    /// The transformer that the publisher uses for a request with or without a video, or else the only one.
    pub fn variant(&self, involves_video: bool) -> &Arc<Variant> {
        &self.variants[if involves_video { self.variants.len() - 1 } else { 0 }]
    }

    fn describe(&self) -> Map {
        let first = &self.variants[0];
        let mut parts = first.parts().iter().fold(Map::new(), |all, (name, part)| all.with(name, part.describe()));
        for second in &self.variants[1..] {
            second.parts()[..3].iter().for_each(|(name, part)| parts.set(&format!("video_{name}"), part.describe()));
        }
        let name = |variant: &Arc<Variant>| release_name::<Self>(&self.source.full_path(variant.path()));
        let names: Option<Vec<String>> = self.variants.iter().map(name).collect();
        Map::new()
            .with("identity", self.variants.iter().map(|variant| variant.main.identity()).collect::<String>())
            .with("release", names.map(|names| names.join(" and ")))
            .with("parts", parts)
            .with("default_task", "image")
            .with("fps", FPS)
            .with("max_context", first.max_context())
            .with("vocabulary", first.llm().vocabulary)
            .with("stride", LATENT.stride())
    }

    pub fn changed(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        refuse_change(&self.variants.iter().map(|variant| variant.path()).collect::<Vec<_>>())?;
        let variant = self.variants[0].changed(context, &self.source, options)?;
        let contents = Map::new().with("network", variant.main.contents());
        let model = Self { variants: vec![variant.into()], source: self.source.clone() };
        let description = model.describe().with("contents", contents);
        Ok((model, description))
    }
}
