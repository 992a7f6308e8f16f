//! Where each part's file is: under its released name, or repackaged under a name that tells which part it is.

use rillet_sdk::{Map, Result, Source, bail};

const WEIGHT_ENDINGS: [&str; 5] = [".safetensors", ".sft", ".gguf", ".pt", ".pth"];

pub struct Role {
    pub option: &'static str,
    pub usual: &'static [&'static str],
    /// Whether a file whose path is this, in lower case, could be a repackaging.
    suits: fn(&str) -> bool,
}

pub const LONGLIVE_1: &str = "longlive_base.pt";
pub const STREAMING_FILES: [&str; 2] = ["model_bf16.pt", LONGLIVE_1];

pub const NETWORK: Role = Role {
    option: "weights",
    usual: &[
        STREAMING_FILES[0],
        STREAMING_FILES[1],
        "transformer/diffusion_pytorch_model.safetensors.index.json",
        "transformer/diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.safetensors.index.json",
        "diffusion_pytorch_model.safetensors",
    ],
    suits: |path| !["vae", "t5", "text_encoder", "lora", "adapter", "clip"].iter().any(|word| path.contains(word)),
};
pub const TEXT_ENCODER: Role = Role {
    option: "text_encoder_file",
    usual: &[
        "models_t5_umt5-xxl-enc-bf16.pth",
        "text_encoder/model.safetensors.index.json",
        "text_encoder/model.safetensors",
    ],
    suits: |path| path.contains("umt5") || path.contains("text_encoder/"),
};
pub const TOKENIZER: Role = Role {
    option: "tokenizer_file",
    usual: &["umt5-xxl/tokenizer.json", "tokenizer/tokenizer.json", "tokenizer.json"],
    suits: |_| false,
};
const DIFFUSERS_VAES: [&str; 2] =
    ["vae/diffusion_pytorch_model.safetensors.index.json", "vae/diffusion_pytorch_model.safetensors"];
/// A folder may hold both of Wan's VAEs, so each of these prefers its own.
pub const VAE_2_2: Role = Role {
    option: "vae_file",
    usual: &["Wan2.2_VAE.pth", "Wan2.1_VAE.pth", DIFFUSERS_VAES[0], DIFFUSERS_VAES[1]],
    suits: |path| is_full_vae(path) && !path.replace('_', ".").contains("2.1"),
};
pub const VAE_2_1: Role = Role {
    option: "vae_file",
    usual: &["Wan2.1_VAE.pth", "Wan2.2_VAE.pth", DIFFUSERS_VAES[0], DIFFUSERS_VAES[1]],
    suits: |path| is_full_vae(path) && !path.replace('_', ".").contains("2.2"),
};

fn is_full_vae(path: &str) -> bool {
    path.contains("vae") && !path.contains("lightvae")
}

impl Role {
    /// One shard stands for its set.
    pub fn repackaged<'a>(&self, source: &'a Source) -> Vec<&'a str> {
        let is_weights = |path: &str| WEIGHT_ENDINGS.iter().any(|ending| path.ends_with(ending));
        let mut files: Vec<&str> = source.files.iter().map(String::as_str).collect();
        files.retain(|file| is_weights(file) && (self.suits)(&file.to_lowercase()));
        files.dedup_by_key(|file| {
            file.rsplit_once("-of-").and_then(|(start, _)| start.rsplit_once('-')).map_or(*file, |(stem, _)| stem)
        });
        files
    }

    pub fn released<'a>(&self, source: &'a Source) -> Option<&'a str> {
        self.usual.iter().find_map(|name| source.find(name))
    }

    /// The file that the option names, else the first usual one, else the only one that suits.
    pub fn locate<'a>(&self, source: &'a Source, options: &'a Map) -> Result<&'a str> {
        let Self { option, usual, .. } = self;
        match (options.text(option).or_else(|| self.released(source)), &self.repackaged(source)[..]) {
            (Some(path), _) | (None, &[path]) => Ok(path),
            (None, []) => bail!(
                NotFound,
                "the model's folder has no {}; add one, or set the option `{option}`",
                usual.join(" or ")
            ),
            (None, [first, second, ..]) => {
                bail!(
                    InvalidArgument,
                    "the model's folder has both {first} and {second}; choose with the option `{option}`"
                )
            }
        }
    }
}
