//! Finding a checkpoint among those of the release, its averaged weights and its text encoder.

use crate::config::Config;
use rillet_nn::umt5::Umt5;
use rillet_nn::{Checkpoint, Surveyed};
use rillet_sdk::{Context, Map, Result, Source, ensure, error};
use std::path::Path;

const RELEASED: &str = "checkpoints/seed_path_fk_300k/config.yaml";
const ENCODER: &str = "${dirs.deps}/t5_umt5-xxl-enc-bf16/models_t5_umt5-xxl-enc-bf16.pth";
const TOKENIZER_FOLDER: &str = "${dirs.deps}/t5_umt5-xxl-enc-bf16/google/umt5-xxl";
const AVERAGES: &str = "ema_state/shadow_params/";

/// The config that the options lead to, else that of the released checkpoint, else any that follows a path.
pub fn find_config(source: &Source, options: &Map) -> Option<String> {
    let own = options.text("weights").and_then(|weights| source.settings_beside(weights, "config.yaml"));
    let listed = || source.files.iter().map(String::as_str).filter(|file| Path::new(file).ends_with("config.yaml"));
    let naming = |class: &str| listed().find(|file| source.text(file).is_ok_and(|text| text.contains(class)));
    let usual = || source.find(RELEASED).or_else(|| naming("DiffForcingPosition")).or_else(|| naming("DiffForcing"));
    options.text("config").map(str::to_owned).or(own).or_else(|| usual().map(str::to_owned))
}

pub fn is_flood(source: &Source, options: &Map) -> bool {
    let names_flood =
        |path: String| path.ends_with(RELEASED) || source.text(&path).is_ok_and(|text| text.contains("DiffForcing"));
    find_config(source, options).is_some_and(names_flood)
}

/// The parameters, in the order in which their averages are listed.
fn parameters(layers: usize) -> Vec<String> {
    let linears = |prefix: &str, names: &[&str]| -> Vec<String> {
        names.iter().flat_map(|name| ["weight", "bias"].map(|part| format!("{prefix}{name}.{part}"))).collect()
    };
    let attention = |prefix: String| {
        [
            linears(&prefix, &["q", "k", "v", "o"]),
            vec![format!("{prefix}norm_q.weight"), format!("{prefix}norm_k.weight")],
        ]
        .concat()
    };
    let block = |prefix: String| {
        [
            vec![format!("{prefix}modulation")],
            attention(format!("{prefix}self_attn.")),
            linears(&prefix, &["cross_attn_norm_layer"]),
            attention(format!("{prefix}cross_attn.")),
            linears(&prefix, &["ffn.0", "ffn.2"]),
        ]
    };
    let first = [
        "patch_embedding",
        "text_embedding.0",
        "text_embedding.2",
        "time_embedding.0",
        "time_embedding.2",
        "time_projection.1",
    ];
    let blocks = (0..layers).flat_map(|layer| block(format!("blocks.{layer}."))).flatten();
    linears("", &first)
        .into_iter()
        .chain(blocks)
        .chain(["head.modulation".into()])
        .chain(linears("head.", &["head"]))
        .collect()
}

/// Its parameters are the averaged ones, if the file has those.
pub fn open_network(source: &Source, options: &Map, config_path: &str, config: &Config) -> Result<Checkpoint> {
    let path = options.text("weights").map_or_else(
        || Path::new(config_path).with_file_name("model.ckpt").to_string_lossy().into_owned(),
        str::to_owned,
    );
    let mut checkpoint = Checkpoint::new(source.weights(&path)?, &[&["state_dict"]], &["model."])?;
    let layers = checkpoint.count_layers("blocks.");
    ensure!(layers == config.layers, BadFile, "{path} has {layers} blocks, but {config_path} says {}", config.layers);
    let stored_under = |prefix: &str| checkpoint.file.tensors.keys().filter(|name| name.starts_with(prefix)).count();
    if stored_under("ema_state/") > 0 {
        let (names, averages) = (parameters(layers), stored_under(AVERAGES));
        ensure!(
            averages == names.len(),
            BadFile,
            "{path} has {averages} averaged tensors for {} parameters",
            names.len()
        );
        names
            .iter()
            .enumerate()
            .try_for_each(|(index, name)| checkpoint.redirect(name, format!("{AVERAGES}{index}")))?;
    }
    Ok(checkpoint)
}

/// A path of the config, from the model's folder. The config lies in `checkpoints/NAME` of the release.
fn expand(config_path: &str, path: &str) -> String {
    let config = Path::new(config_path);
    let release = config.ancestors().nth(3).map_or_else(|| config.with_file_name("../.."), Path::to_owned);
    let folder = |name| release.join(name).to_string_lossy().into_owned();
    path.replace("${dirs.deps}", &folder("deps")).replace("${dirs.checkpoints}", &folder("checkpoints"))
}

pub fn open_text_encoder(
    context: &Context,
    source: &Source,
    options: &Map,
    config_path: &str,
    config: &Config,
) -> Result<Surveyed<Umt5>> {
    let locate = |option, usual: &str| options.text(option).map_or_else(|| expand(config_path, usual), str::to_owned);
    let path = locate("text_encoder_file", config.encoder_path.as_deref().unwrap_or(ENCODER));
    let tokenizer = locate(
        "tokenizer_file",
        &format!("{}/tokenizer.json", config.tokenizer_folder.as_deref().unwrap_or(TOKENIZER_FOLDER)),
    );
    let files = source.weights(&path).and_then(|weights| Ok((weights, source.tokenizer(&tokenizer)?)));
    let (weights, tokenizer) = files.map_err(|fault| match fault.kind {
        rillet_sdk::ErrorKind::NotFound => {
            error!(NotFound, "there is no text encoder ({fault}); unpack deps.zip in the model's folder, or give `prompt_embeds` and `null_embeds`")
        }
        _ => fault,
    })?;
    let encoder = Umt5::open(weights, tokenizer, config.most_tokens)?;
    encoder.check_width(config.text_width, config_path)?;
    Ok(Surveyed { bytes: encoder.survey(context)?.bytes, file: encoder, path })
}
