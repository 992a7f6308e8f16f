//! The sizes to which a given image is brought.

use crate::config::Config;
use rillet_nn::llm::pair;
use rillet_sdk::{Map, Result, ensure};

/// The most for the longer side, the least for the shorter, and what each side is a multiple of.
#[derive(Clone, Copy)]
struct Limits([f64; 3]);

#[derive(Clone, Copy)]
pub struct Sizing {
    vae: Limits,
    vit: Limits,
    max_pixels: f64,
}

/// The heights and widths that one image is resized to.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// The size that the other two are resized from, which is also the size of an edit.
    pub base: [usize; 2],
    pub vae: [usize; 2],
    pub vit: [usize; 2],
}

/// Refuses limits that were given the wrong way round, which would shrink every image to the smaller.
pub fn check_order(options: &Map) -> Result<()> {
    ["vae_size", "vit_size"].into_iter().try_for_each(|name| {
        let [most, least] = pair(options, name)?;
        ensure!(most >= least, InvalidArgument, "`{name}` is [{most}, {least}]; the most comes first, then the least");
        Ok(())
    })
}

impl Sizing {
    pub fn read(config: &Config, options: &Map) -> Result<Self> {
        let limits =
            |name, stride: usize| pair(options, name).map(|[most, least]| Limits([most, least, stride as f64]));
        Ok(Self {
            vae: limits("vae_size", config.latent.map_or(16, |latent| latent.stride()))?,
            vit: limits("vit_size", config.vision.map_or(14, |vision| vision.patch))?,
            max_pixels: options.need("max_pixels", Map::float)?,
        })
    }

    fn fit(&self, size: [usize; 2], Limits([most, least, stride]): Limits) -> [usize; 2] {
        let snap = |size: [f64; 2], factor: f64| {
            size.map(|side| ((side * factor).round_ties_even() / stride).round_ties_even().max(1.0) * stride)
        };
        let mut size @ [height, width] = size.map(|side| side as f64);
        size = snap(size, (most / height.max(width)).min(1.0).max(least / height.min(width)));
        if size[0] * size[1] > self.max_pixels {
            // The publishers take no square root here.
            size = snap(size, self.max_pixels / (size[0] * size[1]));
        }
        if size[0].max(size[1]) > most {
            size = snap(size, most / size[0].max(size[1]));
        }
        size.map(|side| side as usize)
    }

    pub fn of(&self, size: [usize; 2]) -> Sizes {
        self.with_base(self.fit(size, self.vae))
    }

    pub fn with_base(&self, base: [usize; 2]) -> Sizes {
        Sizes { base, vae: self.fit(base, self.vae), vit: self.fit(base, self.vit) }
    }

    /// Adds the options that `read` takes.
    pub fn add_to(&self, options: Map) -> Map {
        let [vae, vit] = [self.vae, self.vit].map(|Limits([most, least, _])| vec![most as usize, least as usize]);
        options.with("vae_size", vae).with("vit_size", vit).with("max_pixels", self.max_pixels as usize)
    }
}
