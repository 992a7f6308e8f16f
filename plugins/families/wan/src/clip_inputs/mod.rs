//! What a whole clip is made from, beside its prompt: a first and a last image, VACE's control, and a video to transform.

mod encoding;
mod pixels;

pub use encoding::clip_tokens;
pub use pixels::{Image, Video};

use crate::Wan;
use crate::inputs::shaped;
use crate::runner::Grid;
use encoding::ClipEncoder;
use rillet_nn::wan_vae::{latent_frames, pixel_frames};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, bail, ensure};

const CONTROLS: [&str; 3] = ["control_video", "control_mask", "reference_images"];

/// The encoded inputs, all f32. A stream has none.
#[derive(Default)]
pub struct ClipInputs {
    /// The latent frames before the clip's own that stand for VACE's reference images. They are denoised, and then dropped.
    pub references: usize,
    /// CLIP's tokens of the images.
    pub image_tokens: Option<Tensor>,
    /// VACE's input, with the references.
    pub control: Option<Tensor>,
    /// The latents of `video`.
    pub source: Option<Tensor>,
}

/// The caller's inputs, or those of saved state, before anything is encoded.
#[derive(Default)]
pub struct GivenInputs<'a> {
    /// The first and the last image, for a network that takes them in channels of their own.
    pub images: [Option<&'a Tensor>; 2],
    video: Option<Video<'a>>,
    control: Option<Video<'a>>,
    mask: Option<Video<'a>>,
    reference_images: Option<&'a Tensor>,
    pub references: usize,
    saved: Option<Saved<'a>>,
}

impl<'a> GivenInputs<'a> {
    /// Refuses an input that the model does not take, and the lack of one that it needs.
    pub fn read(model: &Wan, options: &'a Map, saved: Option<Saved<'a>>) -> Result<Self> {
        if let Some(saved) = saved {
            let references = saved.plain::<Option<u16>>("references")?.unwrap_or(0).into();
            return Ok(Self { references, saved: Some(saved), ..Self::default() });
        }
        let (config, [first, last]) =
            (model.network_config()?, ["image", "last_image"].map(|name| options.tensor(name)));
        let has_conditioning = options.get("conditioning").is_some();
        if config.takes_images() {
            ensure!(
                first.is_some() || (has_conditioning && config.image.is_none() && last.is_none()),
                InvalidArgument,
                "this is an image-to-video model, and needs an `image`"
            );
            ensure!(first.is_none() || !has_conditioning, InvalidArgument, "give `image` or `conditioning`, not both");
        }
        match (config.image.map(|image| image.positions.is_some()), last) {
            (Some(true), None) => {
                bail!(InvalidArgument, "this model goes from a first to a last frame, and needs a `last_image`")
            }
            (Some(false), Some(_)) => bail!(Unsupported, "Wan 2.1 I2V takes no `last_image`; FLF2V and Wan 2.2 I2V do"),
            (_, Some(_)) if !config.takes_images() => {
                bail!(Unsupported, "this model takes no `last_image`; Wan 2.1 FLF2V and Wan 2.2 I2V do")
            }
            _ => {}
        }
        if config.image.is_some() {
            model.image_encoder_config()?;
        }
        if let Some(name) = CONTROLS.iter().find(|name| options.get(name).is_some()) {
            model.vace_config().map_err(|error| error.within(format!("`{name}`")))?;
        }
        let reference_images = options.tensor("reference_images");
        if let Some(all) = reference_images {
            ensure!(
                all.rank() == 4 && (1..=usize::from(u16::MAX)).contains(&all.shape()[0]),
                InvalidArgument,
                "`reference_images` is {all:?}; it must be bytes of [images, height, width, 3]"
            );
        }
        Ok(Self {
            images: [first, last].map(|image| image.filter(|_| config.takes_images())),
            video: Video::find(options, "video", 3)?,
            control: Video::find(options, "control_video", 3)?,
            mask: Video::find(options, "control_mask", 1)?,
            references: reference_images.map_or(0, |all| all.shape()[0]),
            reference_images,
            saved: None,
        })
    }

    fn videos(&self) -> impl Iterator<Item = Video<'a>> {
        [self.video, self.control, self.mask].into_iter().flatten()
    }

    /// The height and width of any video.
    pub fn size(&self) -> Option<[usize; 2]> {
        self.videos().next().map(|video| video.size)
    }

    /// The latent frames of any video, without the references.
    pub fn frames(&self) -> Option<usize> {
        let saved = |name| self.saved?.0.tensor(name)?.shape().first().copied();
        let saved = saved("control").or(saved("source")).map(|frames| frames.saturating_sub(self.references));
        saved.or(self.videos().next().map(|video| latent_frames(video.frames)))
    }

    pub fn has_video(&self) -> bool {
        self.video.is_some() || self.saved.is_some_and(|saved| saved.0.tensor("source").is_some())
    }

    /// The inputs of a clip of `frames` latent frames with its references, and any conditioning that its images make. Everything is
    /// checked before an encoder is loaded.
    pub fn encode(
        &self,
        context: &Context,
        model: &Wan,
        grid: Grid,
        frames: usize,
    ) -> Result<(ClipInputs, Option<Tensor>)> {
        let (config, references, has_vace) = (model.network_config()?, self.references, model.vace_config().is_ok());
        ensure!(
            frames > references,
            InvalidArgument,
            "`noise` needs a latent frame beyond the {references} references"
        );
        if let Some(saved) = self.saved {
            return Ok((ClipInputs::restore(context, model, saved, grid, [references, frames])?, None));
        }
        let (own, size) = (frames - references, grid.0.map(|side| side * model.stride));
        self.videos().try_for_each(|video| video.check(context, pixel_frames(own), size))?;
        ensure!(
            references == 0 || (self.video.is_none() && self.images[0].is_none()),
            InvalidArgument,
            "`reference_images` cannot go with `video` or `image`"
        );
        ensure!(
            own > 1 || self.images[1].is_none(),
            InvalidArgument,
            "a `last_image` needs a clip of 5 frames or more"
        );
        let read = |index: usize, name| self.images[index].map(|image| Image::read(context, name, image)).transpose();
        let (first, last) = (read(0, "image")?, read(1, "last_image")?);
        let each_reference = self.reference_images.iter().flat_map(|all| (0..references).map(|index| all.at(0, index)));
        let reference_images: Vec<Image> =
            each_reference.map(|image| Image::read(context, "reference_images", &image)).collect::<Result<_>>()?;
        if first.is_none() && self.video.is_none() && !has_vace {
            return Ok(Default::default());
        }

        let encoder = ClipEncoder::new(context, model, grid, own)?;
        let images: Vec<&Image> = first.iter().chain(&last).collect();
        let inputs = ClipInputs {
            references,
            image_tokens: config.image.map(|_| clip_tokens(context, model, &images)).transpose()?,
            control: has_vace.then(|| encoder.control(self.control, self.mask, &reference_images)).transpose()?,
            source: self.video.map(|video| encoder.video(video)).transpose()?,
        };
        Ok((inputs, first.as_ref().map(|first| encoder.conditioning(first, last.as_ref())).transpose()?))
    }
}

impl ClipInputs {
    /// Adds the entries of saved state. A clip from a prompt alone has none.
    pub fn save(&self, state: Map) -> Map {
        let tensors = [("image_tokens", &self.image_tokens), ("control", &self.control), ("source", &self.source)];
        let state = if self.references > 0 { state.with("references", self.references) } else { state };
        let present = tensors.into_iter().filter_map(|(name, tensor)| Some((name, tensor.clone()?)));
        present.fold(state, |state, (name, tensor)| state.with(name, tensor))
    }

    fn restore(
        context: &Context,
        model: &Wan,
        state: Saved,
        grid: Grid,
        [references, frames]: [usize; 2],
    ) -> Result<Self> {
        let config = model.network_config()?;
        let keep = |name, pattern: &[usize]| {
            shaped(state.0, name, pattern)?.map(|tensor| context.keep(tensor, Dtype::F32)).transpose()
        };
        let tokens = config.image.map(|image| keep("image_tokens", &[image.positions.unwrap_or(0), image.width]));
        let control = model.vace_config().ok().map(|vace| keep("control", &grid.shape(frames, vace.channels)));
        Ok(Self {
            references,
            image_tokens: tokens.transpose()?.flatten(),
            control: control.transpose()?.flatten(),
            source: keep("source", &grid.shape(frames, config.out_channels))?,
        })
    }
}
