//! Reading and checking what a request gives: its size, its tensors and its prompt.

use crate::Wan;
use crate::network::{Config, PATCH};
use crate::prompts::Prompt;
use crate::runner::Grid;
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, bail, ensure};
use std::ops::RangeInclusive;

/// Refuses floats `[frames, 3, height, width]` that are not from -1 to 1, such as bytes that were only cast.
pub fn check_pixels(context: &Context, name: &str, video: &Tensor) -> Result<()> {
    (0..video.shape()[0])
        .try_for_each(|frame| context.to_host(&video.at(0, frame), Dtype::F32)?.check_range(name, -1.0..=1.0))
}

/// Refuses frames on the host whose values leave `range`. Frames on the device are not read, since that would wait for the device.
pub fn check_host_range(context: &Context, name: &str, video: &Tensor, range: RangeInclusive<f32>) -> Result<()> {
    let frames = if video.on_host() { video.shape()[0] } else { 0 };
    (0..frames).try_for_each(|frame| context.to_host(&video.at(0, frame), Dtype::F32)?.check_range(name, range.clone()))
}

/// Refuses all but a float tensor whose shape matches `pattern`, where 0 stands for any length but 0.
pub fn check_shape(name: &str, tensor: &Tensor, pattern: &[usize]) -> Result<()> {
    let fits = tensor.rank() == pattern.len()
        && tensor.shape().iter().zip(pattern).all(|(side, wanted)| *side > 0 && (*wanted == 0 || side == wanted));
    let wanted = || {
        pattern
            .iter()
            .map(|side| if *side == 0 { "any".into() } else { side.to_string() })
            .collect::<Vec<_>>()
            .join(", ")
    };
    ensure!(
        fits && tensor.dtype().is_float(),
        InvalidArgument,
        "`{name}` is {tensor:?}; it must be floats of [{}]",
        wanted()
    );
    Ok(())
}

/// The tensor of this name, if there is one, after `check_shape`.
pub fn shaped<'a>(options: &'a Map, name: &str, pattern: &[usize]) -> Result<Option<&'a Tensor>> {
    options.tensor(name).map(|tensor| check_shape(name, tensor, pattern).map(|()| tensor)).transpose()
}

/// The channels that go with the latents, which a network either needs or refuses.
pub fn conditioning<'a>(options: &'a Map, config: &Config, grid: Grid, frames: usize) -> Result<Option<&'a Tensor>> {
    match (config.in_channels - config.out_channels, options.tensor("conditioning")) {
        (0, None) => Ok(None),
        (0, Some(_)) => bail!(InvalidArgument, "this network takes no `conditioning`"),
        (extra, None) => bail!(InvalidArgument, "this network needs `conditioning` of {extra} channels"),
        (extra, Some(_)) => shaped(options, "conditioning", &grid.shape(frames, extra)),
    }
}

/// Refuses all but the text encoder's `[tokens, text width]`, after `leading` axes of any length.
pub fn check_embeddings(name: &str, embeddings: &Tensor, leading: usize, config: &Config) -> Result<()> {
    check_shape(name, embeddings, &[vec![0; leading + 1], vec![config.text_width]].concat())?;
    let most = config.text_len;
    ensure!(
        embeddings.shape()[leading] <= most,
        InvalidArgument,
        "`{name}` is {embeddings:?}; the most tokens is {most}"
    );
    Ok(())
}

/// The prompt in `text_name`, or the encoder's output in `embeddings_name`.
pub fn prompt(
    context: &Context,
    options: &Map,
    config: &Config,
    [text_name, embeddings_name]: [&str; 2],
) -> Result<Option<Prompt>> {
    let Some(embeddings) = options.tensor(embeddings_name) else {
        return Ok(options.text(text_name).map(|text| Prompt::Text(text.into())));
    };
    check_embeddings(embeddings_name, embeddings, 0, config)?;
    // The negative prompt has a default, which embeddings replace.
    let has_text =
        if text_name == NEGATIVE[0] { options.was_given(text_name) } else { options.get(text_name).is_some() };
    ensure!(!has_text, InvalidArgument, "give `{text_name}` or `{embeddings_name}`, not both");
    Ok(Some(Prompt::Embeddings(context.keep(embeddings, context.dtype())?)))
}

pub const POSITIVE: [&str; 2] = ["prompt", "prompt_embeds"];
pub const NEGATIVE: [&str; 2] = ["negative_prompt", "negative_embeds"];

/// The grid of a `[frames, channels, H, W]` tensor.
pub fn grid_of(name: &str, latents: &Tensor) -> Result<Grid> {
    let [.., height, width] = latents.dims::<4>();
    ensure!(
        height.is_multiple_of(PATCH) && width.is_multiple_of(PATCH),
        InvalidArgument,
        "`{name}` is {latents:?}; its height and width must be even"
    );
    Ok(Grid([height, width]))
}

/// The size that `width` and `height` ask for. Where they are silent it is `implied`, which they must not contradict,
/// or else `usual` pixels.
pub fn grid(model: &Wan, options: &Map, implied: Option<(&str, Grid)>, usual: [usize; 2]) -> Result<Grid> {
    let (stride, unit) = (model.stride, model.stride * PATCH);
    let fallback = implied.map_or(usual, |(_, grid)| grid.0.map(|side| side * stride));
    let [height, width] =
        [("height", 0), ("width", 1)].map(|(name, axis)| options.count(name).unwrap_or(fallback[axis]));
    // A tie goes down, so that 720 gives the released 704.
    let [near_height, near_width] = [height, width].map(|side| ((side + (unit - 1) / 2) / unit).max(1) * unit);
    ensure!(
        [height, width] == [near_height, near_width],
        InvalidArgument,
        "the size {width}x{height} is off this model's grid of {unit} pixels; the nearest is {near_width}x{near_height}"
    );
    if let Some((name, _)) = implied.filter(|_| [height, width] != fallback) {
        bail!(InvalidArgument, "the size is {width}x{height}, but `{name}` is for {}x{}", fallback[1], fallback[0]);
    }
    Ok(Grid([height / stride, width / stride]))
}
