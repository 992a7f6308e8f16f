//! A given image, which is prepared twice: for the VAE, and for the vision tower.

use crate::Hunyuan;
use crate::config::VisionConfig;
use crate::sizes::{Resolution, aspect};
use rillet_nn::llm::Fingerprint;
use rillet_nn::{Filter, RgbImage, given_or_normal};
use rillet_sdk::{Context, Map, Result, Tensor, ensure};

/// Beyond this, nearly all of an image would be cropped away, at a great cost in memory.
const MAX_ASPECT: usize = 64;

/// The token grids that a reference image's size leads to.
#[derive(Clone, Copy)]
pub struct Layout {
    pub size: [usize; 2],
    pub resolution: Resolution,
    /// The ViT's patches down and across.
    pub patches: [usize; 2],
}

pub struct Reference {
    pub layout: Layout,
    rgb: RgbImage,
    /// Host f32 `[Z, H, W]`.
    pub noise: Tensor,
    /// Whether padding tokens go through the ViT. Else its output for them is zero.
    pub encodes_padding: bool,
    /// Whether the VAE gets all of the image, stretched to its resolution. Else it gets a crop.
    stretches: bool,
    pub fingerprint: Fingerprint,
}

/// The finest grid of patches with this aspect ratio that fits in the ViT's tokens.
fn patch_grid(VisionConfig { patch, tokens, .. }: VisionConfig, size: [usize; 2]) -> [usize; 2] {
    let grid = |scale: f64| size.map(|side| ((side as f64 * scale / patch as f64).ceil() as usize).max(1));
    let (mut low, mut high) = (1e-6, 100.0);
    while high - low >= 1e-5 {
        let middle = (low + high) / 2.0;
        *if grid(middle).iter().product::<usize>() <= tokens { &mut low } else { &mut high } = middle;
    }
    grid(low)
}

impl Layout {
    pub fn new(model: &Hunyuan, size @ [height, width]: [usize; 2]) -> Result<Self> {
        ensure!(
            height.max(width) <= MAX_ASPECT * height.min(width),
            InvalidArgument,
            "an image of {width}x{height} is too narrow; one side may be {MAX_ASPECT} times the other"
        );
        Ok(Self {
            size,
            resolution: model.resolutions()?.nearest(size),
            patches: patch_grid(model.config.vision, size),
        })
    }
}

impl Reference {
    /// `item` has `image` and perhaps `noise`, and `options` has `seed`, `vit_padding` and `infer_align_image_size`.
    /// `number` tells apart the noises of a request's images.
    pub fn read(context: &Context, model: &Hunyuan, item: &Map, options: &Map, number: usize) -> Result<Self> {
        let (image, space) = (item.need("image", Map::tensor)?, model.config.vae.space);
        let layout = Layout::new(model, RgbImage::size_of(image)?)?;
        let ([height, width], seed) = (layout.resolution.grid(space.downsample), options.int("seed").unwrap_or(0));
        // Denoising numbers its noises from 0 up, so these count down from the top.
        let noise = given_or_normal(
            context,
            item.tensor("noise"),
            seed,
            usize::MAX - number,
            &[space.channels, height, width],
        )?;
        let (rgb, encodes_padding) = (RgbImage::read(context, image)?, options.text("vit_padding") != Some("zero"));
        let stretches = options.flag("infer_align_image_size");
        let settings: Vec<usize> = [encodes_padding.into()].into_iter().chain(stretches.then_some(1)).collect();
        Ok(Self {
            fingerprint: rgb.fingerprint(noise.as_slice(), &settings),
            stretches,
            layout,
            rgb,
            noise,
            encodes_padding,
        })
    }

    /// The image in the form of an item, which `read` takes.
    pub fn as_item(&self) -> Result<Map> {
        Ok(Map::new().with("image", self.rgb.to_tensor()?).with("noise", self.noise.clone()))
    }

    /// f32 `[H, W, 3]`: stretched to its resolution, or scaled to cover that and cropped to the middle.
    pub fn vae_pixels(&self) -> Result<Tensor> {
        let (given, wanted) = (self.layout.size, self.layout.resolution.size);
        if self.stretches {
            return self.rgb.resized(wanted, Filter::Lanczos)?.floats();
        }
        let exact = usize::from(aspect(given) >= aspect(wanted));
        let scaled = [0, 1].map(|axis| {
            ((wanted[exact] as f64 / given[exact] as f64 * given[axis] as f64).round_ties_even() as usize)
                .max(wanted[axis])
        });
        let corner = [0, 1].map(|axis| ((scaled[axis] - wanted[axis]) as f64 / 2.0).round_ties_even() as usize);
        self.rgb.resized(scaled, Filter::Lanczos)?.cropped(corner, wanted)?.floats()
    }

    /// Host f32 `[rows, values of a patch]`. The tokens beyond its patches are zeros.
    pub fn patches(&self, context: &Context, patch: usize, tokens: usize) -> Result<Tensor> {
        let [down, across] = self.layout.patches;
        let pixels = self.rgb.resized([down * patch, across * patch], Filter::Triangle)?.floats()?;
        let (by_patch, all) = (
            pixels.split(1, patch).split(0, patch).permute(&[0, 2, 1, 3, 4]),
            Tensor::host_zeros(pixels.dtype(), &[tokens, 3 * patch * patch])?,
        );
        context.copy(&by_patch, &all.slice(0, 0..down * across).reshape(by_patch.shape())).map(|()| all)
    }
}
