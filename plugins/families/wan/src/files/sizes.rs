//! The network's sizes, from its tensors and its `config.json`.

use super::{USUAL_TEXT_LEN, places};
use crate::image_embedding::ImageConfig;
use crate::network::{Config, PATCH};
use rillet_nn::{Checkpoint, ConfigSection};
use rillet_sdk::{Result, Source, bail, ensure};
use serde_json::{Value as Json, json};
use std::path::Path;

const USUAL_HEAD_SIZE: usize = 128;

/// Wan's `config.json` or that of diffusers; null when the folder has neither.
#[derive(Default)]
pub struct ConfigFile {
    path: String,
    json: Json,
}

impl ConfigFile {
    /// Finds the config beside the network, or else that of the Wan download whose network it replaces.
    pub fn find(source: &Source, network: &str) -> Result<Self> {
        if let Some(path) = source.settings_beside(network, "config.json") {
            let json = source.json(&path)?;
            if json.get("ffn_dim").is_some() {
                return Ok(Self { path, json });
            }
        }
        let mut paths: Vec<&str> = source.files.iter().map(String::as_str).collect();
        paths.retain(|path| {
            Path::new(path).ends_with("config.json")
                && (!places::is_comfyui(network) || *path == "config.json")
                && source.json(path).is_ok_and(|json| json.get("ffn_dim").is_some())
        });
        places::prefer_near(&mut paths, Some(network));
        match paths[..] {
            [] => Ok(Self::default()),
            [path] => Ok(Self { path: path.to_owned(), json: source.json(path)? }),
            [first, second, ..] => {
                bail!(
                    InvalidArgument,
                    "both {first} and {second} could describe {network}; put its own config.json beside it"
                )
            }
        }
    }

    pub fn class(&self) -> Option<&str> {
        self.json["_class_name"].as_str()
    }

    /// The first of these keys that is set, and its value.
    fn size<'a>(&self, keys: &[&'a str]) -> Result<Option<(&'a str, usize)>> {
        let key = keys.iter().find(|key| !self.json[key].is_null());
        key.map(|key| Ok((*key, ConfigSection(&self.path, &self.json).size(key)?))).transpose()
    }

    fn switch(&self, key: &str) -> Option<bool> {
        self.json.get(key).map(|value| !matches!(value, Json::Null | Json::Bool(false)))
    }

    /// The tensors give most sizes, and the config must agree with them.
    pub fn sizes_of(&self, checkpoint: &Checkpoint) -> Result<Config> {
        let (Self { path, json }, network) = (self, &checkpoint.file.path);
        let patch = &json["patch_size"];
        ensure!(
            patch.is_null() || *patch == json!([1, PATCH, PATCH]),
            Unsupported,
            "{path}: `patch_size` is {patch}, not [1, 2, 2]"
        );

        let agree = |stated: Option<(&str, usize)>, found: usize| match stated {
            Some((key, size)) if size != found => bail!(
                BadFile,
                "{path} is of another model than {network}: its `{key}` is {size}, and the network's is {found}; put the network's own config.json beside it"
            ),
            _ => Ok(found),
        };
        let side = |keys: &[&str], name: &str, axis: usize| agree(self.size(keys)?, checkpoint.shape::<2>(name)?[axis]);
        let [width, in_channels, ..] = checkpoint.shape::<5>("patch_embedding.weight")?;
        let heads = self.size(&["num_heads", "num_attention_heads"])?.map(|(_, heads)| heads);
        let of_heads = heads.zip(self.size(&["attention_head_dim"])?).map(|(heads, (_, size))| heads * size);
        agree(
            self.size(&["dim"])?.or(of_heads.map(|width| ("num_attention_heads × attention_head_dim", width))),
            width,
        )?;
        let heads = heads.unwrap_or(width.div_ceil(USUAL_HEAD_SIZE));
        ensure!(
            width.is_multiple_of(2 * heads) && width / heads >= 6,
            BadFile,
            "{network}: a width of {width} does not make {heads} heads"
        );
        let layers = agree(self.size(&["num_layers"])?, checkpoint.count_layers("blocks.").max(1))?;
        let out_channels = checkpoint.shape::<2>("head.head.weight")?[0].div_ceil(PATCH * PATCH);
        let in_some_block = |name: &str| (0..layers).any(|layer| checkpoint.has(&format!("blocks.{layer}.{name}")));
        let image_width = checkpoint.shape::<2>("img_emb.proj.1.weight").map_or(0, |[_, inputs]| inputs);
        let positions = checkpoint.stored_name("img_emb.emb_pos").ok().map(|name| &checkpoint.file.tensors[name].0);
        let image = ImageConfig {
            width: agree(self.size(&["image_dim"])?, image_width)?,
            positions: positions.and_then(|shape| shape.iter().rev().nth(1).copied()),
        };
        let config = Config {
            image: (image_width > 0).then_some(image),
            width,
            heads,
            layers,
            ffn_width: side(&["ffn_dim"], "blocks.0.ffn.0.weight", 0)?,
            in_channels: agree(self.size(&["in_dim", "in_channels"])?, in_channels)?,
            out_channels: agree(self.size(&["out_dim", "out_channels"])?, out_channels)?,
            freq_width: side(&["freq_dim"], "time_embedding.0.weight", 1)?,
            text_width: side(&["text_dim"], "text_embedding.0.weight", 1)?,
            text_len: self.size(&["text_len"])?.map_or(USUAL_TEXT_LEN, |(_, length)| length),
            epsilon: json["eps"].as_f64().unwrap_or(1e-6) as f32,
            qk_norm: self.switch("qk_norm").unwrap_or_else(|| {
                in_some_block("self_attn.norm_q.weight") || in_some_block("self_attn.norm_k.weight")
            }),
            cross_norm: self
                .switch("cross_attn_norm")
                .unwrap_or_else(|| in_some_block("norm3.weight") || in_some_block("norm3.bias")),
        };
        ensure!(
            in_channels >= out_channels,
            BadFile,
            "{network}: the network takes {in_channels} channels, fewer than the {out_channels} that it makes"
        );
        ensure!(
            config.image.is_none() || config.takes_images(),
            Unsupported,
            "{network} has an `img_emb`, and {in_channels} input channels, which are not those of Wan 2.1 I2V"
        );
        ensure!(config.freq_width.is_multiple_of(2), BadFile, "{network}: `freq_dim` must be even");
        Ok(config)
    }
}
