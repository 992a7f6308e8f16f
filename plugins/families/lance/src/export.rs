//! A conversation as the options of a cache. A caller can read only the tensors at the top of an export, so the items hold
//! shapes, and their data lies end to end in `pixels` and `noises`.

use crate::Lance;
use crate::conversation::{Conversation, Item};
use crate::media::Media;
use rillet_nn::bytes_of;
use rillet_nn::mot::MotModel;
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, Value, bail, ensure, try_with_capacity};

/// The items and the settings, less `cache_salt`, which is a secret.
pub fn export(conversation: &Conversation) -> Result<Map> {
    let describe = |item: &Item| match item {
        Item::Text(ids) => Map::new().with("tokens", ids.iter().map(|id| *id as usize).collect::<Vec<_>>()),
        Item::Media(media) => {
            let [height, width] = media.frames[0].size;
            let shape = &[media.frames.len(), height, width, 3][usize::from(!media.is_video)..];
            let noise_shape = media.noise.as_ref().map(|noise| noise.shape().to_vec());
            Map::new().with("shape", shape.to_vec()).with("noise_shape", noise_shape)
        }
    };
    let frames = || conversation.media().flat_map(|media| &media.frames);
    let mut pixels: Vec<u8> = try_with_capacity(frames().map(|frame| frame.bytes.len()).sum())?;
    frames().for_each(|frame| pixels.extend(&frame.bytes[..]));
    let noises: Vec<f32> = conversation.media().flat_map(|media| &media.noise).flat_map(Tensor::to_vec).collect();

    let (mut options, lengths) = (conversation.settings.clone(), [pixels.len(), noises.len()]);
    options.0.remove("cache_salt");
    Ok(options
        .with("items", conversation.items.iter().map(describe).collect::<Vec<_>>())
        .with("pixels", (lengths[0] > 0).then(|| Tensor::from_vec(pixels, Dtype::U8, &lengths[..1])))
        .with("noises", (lengths[1] > 0).then(|| Tensor::from_f32(noises, &lengths[1..]))))
}

/// The part of `pixels` or `noises` that no item has taken yet.
struct Rest {
    name: &'static str,
    values: Tensor,
}

impl Rest {
    fn new(context: &Context, options: &Map, name: &'static str, dtype: Dtype) -> Result<Self> {
        let values = match options.tensor(name) {
            Some(given) if given.dtype() == dtype && given.shape().len() == 1 => context.to_host(given, dtype)?,
            Some(given) => bail!(InvalidArgument, "`{name}` is {given:?}; it must be {dtype:?} with one axis"),
            None => Tensor::host_zeros(dtype, &[0])?,
        };
        Ok(Self { name, values })
    }

    fn take(&mut self, shape: &[usize]) -> Result<Tensor> {
        let (count, left) = (bytes_of(shape), self.values.shape()[0]);
        ensure!((3..=4).contains(&shape.len()), InvalidArgument, "the shape {shape:?} must have 3 or 4 axes");
        ensure!(count <= left, InvalidArgument, "`{}` has {left} values left, too few for {shape:?}", self.name);
        let taken = self.values.slice(0, 0..count).reshape(shape);
        self.values = self.values.slice(0, count..left);
        Ok(taken)
    }
}

fn counts(item: &Map, name: &str) -> Option<Vec<usize>> {
    item.list(name).map(|list| list.iter().filter_map(Value::as_float).map(|number| number as usize).collect())
}

/// The items of options as [`export`] gives them.
pub fn import_items(context: &Context, model: &Lance, options: &Map) -> Result<Vec<Item>> {
    let mut pixels = Rest::new(context, options, "pixels", Dtype::U8)?;
    let mut noises = Rest::new(context, options, "noises", Dtype::F32)?;
    let vocabulary = model.variant(false).llm().vocabulary;
    let mut import = |item: &Map| match ["tokens", "shape", "noise_shape"].map(|name| counts(item, name)) {
        [Some(ids), None, None] => {
            ensure!(ids.iter().all(|id| *id < vocabulary), InvalidArgument, "`tokens` must lie below {vocabulary}");
            Ok(Item::Text(ids.into_iter().map(|id| id as u32).collect()))
        }
        [None, Some(shape), noise_shape] => {
            let (source, noise) = (pixels.take(&shape)?, noise_shape.map(|shape| noises.take(&shape)).transpose()?);
            let media = match shape.len() {
                3 => Media::image(context, &source, noise.as_ref()),
                _ => Media::video(context, &source, None, noise.as_ref()),
            };
            Ok(Item::Media(media?.into()))
        }
        _ => bail!(InvalidArgument, "give either `tokens` or a `shape`"),
    };
    let numbered = options.maps("items").enumerate();
    let items = numbered.map(|(index, item)| import(item).map_err(|error| error.within(format!("item {index}"))));
    let items = items.collect::<Result<_>>()?;
    for Rest { name, values } in [pixels, noises] {
        ensure!(values.shape() == [0], InvalidArgument, "`{name}` has {} values that no item takes", values.shape()[0]);
    }
    Ok(items)
}
