//! Checks and conversions for the latents and pixels that an image family exchanges with its caller.

use crate::given_or_normal;
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, bail};

/// The form of an image VAE's latents.
#[derive(Clone, Copy)]
pub struct LatentSpace {
    /// The latents' channels.
    pub channels: usize,
    /// The spatial compression: image pixels to a latent pixel, along each side.
    pub downsample: usize,
}

impl LatentSpace {
    /// Checks latents `[count, channels, H, W]`, and returns the count, the height and the width of their images, as a
    /// decoder's `measure` does.
    pub fn measure(self, latents: &Tensor) -> Result<[usize; 3]> {
        match *latents.shape() {
            [count @ (1..), channels, height @ (1..), width @ (1..)] if channels == self.channels => {
                Ok([count, height * self.downsample, width * self.downsample])
            }
            _ => bail!(InvalidArgument, "the latents are {latents:?}; they must be [count, {}, H, W]", self.channels),
        }
    }

    /// Checks that `latent`, which a caller gave as the option `name`, is floats `[channels, H, W]`.
    pub fn check_latent(self, name: &str, latent: &Tensor) -> Result<()> {
        let side = |axis: usize| latent.shape().get(axis).map_or(1, |side| (*side).max(1));
        latent.check_floats(name, &[self.channels, side(1), side(2)])
    }

    /// Checks a caller's `pixels`, floats `[3, height, width]`, and returns the shape of their latent.
    pub fn shape_for(self, pixels: &Tensor) -> Result<[usize; 3]> {
        match (pixels.shape(), self.downsample) {
            (&[3, height @ (1..), width @ (1..)], unit)
                if height % unit == 0 && width % unit == 0 && pixels.dtype().is_float() =>
            {
                Ok([self.channels, height / unit, width / unit])
            }
            (_, unit) => bail!(
                InvalidArgument,
                "`pixels` is {pixels:?}; it must be floats of [3, height, width], in multiples of {unit}"
            ),
        }
    }

    /// Runs the task `encode_image`, which has the options `pixels`, `seed` and `noise`. `encode` takes pixels `[H, W,
    /// 3]` and the noise, and returns the latent.
    pub fn encode_task(
        self,
        context: &Context,
        options: &Map,
        encode: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Map> {
        let (pixels, seed) = (options.need("pixels", Map::tensor)?, options.need("seed", Map::int)?);
        let shape = self.shape_for(pixels)?;
        context.to_host(pixels, Dtype::F32)?.check_range("pixels", -1.0..=1.0)?;
        let noise = given_or_normal(context, options.tensor("noise"), seed, 0, &shape)?;
        Ok(Map::new().with("latent", encode(&pixels.permute(&[1, 2, 0]), &noise)?))
    }

    /// Runs the task `decode_latent`, which has the option `latent`. `decode` returns pixels `[H, W, 3]`.
    pub fn decode_task(
        self,
        context: &Context,
        options: &Map,
        decode: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Map> {
        let latent = options.need("latent", Map::tensor)?;
        self.check_latent("latent", latent)?;
        let pixels = context.stage(&decode(latent)?.permute(&[2, 0, 1]), Dtype::F32)?;
        context.check_finite(&pixels, c"the decoded image")?;
        Ok(Map::new().with("pixels", context.to_host(&pixels, Dtype::F32)?))
    }
}

/// A decoder's `decode` for images that do not depend on one another: writes `decode(latents[i])` to `images[i]`.
pub fn decode_each(
    context: &Context,
    latents: &Tensor,
    images: &Tensor,
    decode: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    (0..latents.shape()[0]).try_for_each(|index| context.copy(&decode(&latents.at(0, index))?, &images.at(0, index)))
}
