//! Finding a checkpoint among those of the release, its averaged weights and its text encoder.

use crate::config::{Config, ROOT};
use rillet_nn::umt5::{Umt5, open_tokenizer};
use rillet_nn::{CheckedFile, Checkpoint};
use rillet_sdk::{Context, ErrorKind, Map, Result, Source, WeightFile, bail, ensure, error, with_slashes};
use std::path::Path;

const RELEASED: &str = "checkpoints/seed_path_fk_300k/config.yaml";
const ENCODER: &str = "${dirs.deps}/t5_umt5-xxl-enc-bf16/models_t5_umt5-xxl-enc-bf16.pth";
const TOKENIZER_FOLDER: &str = "${dirs.deps}/t5_umt5-xxl-enc-bf16/google/umt5-xxl";
const AVERAGES: &str = "ema_state/shadow_params/";

fn weights_beside(config: &str) -> String {
    with_slashes(Path::new(config).with_file_name("model.ckpt"))
}

/// The configs that could be meant: the one that the options lead to, else the best of the folder's.
fn candidates(source: &Source, options: &Map) -> Vec<String> {
    let own = || options.text("weights").and_then(|weights| source.settings_beside(weights, "config.yaml"));
    if let Some(config) = options.text("config").map(str::to_owned).or_else(own) {
        return vec![config];
    }
    let mut configs: Vec<String> = (source.files.iter())
        .filter(|file| Path::new(file).ends_with("config.yaml") && is_flood_config(source, file))
        .cloned()
        .collect();
    // A download may have every checkpoint's config, and only some of their weights.
    let preferences: [&dyn Fn(&String) -> bool; 3] = [
        &|config| options.get("weights").is_none() && source.has(&weights_beside(config)),
        &|config| Path::new(config).ends_with(RELEASED),
        &|config| source.text(config).is_ok_and(|text| text.contains("DiffForcingPosition")),
    ];
    for preferred in preferences {
        if configs.iter().any(preferred) {
            configs.retain(preferred);
        }
    }
    configs
}

fn is_flood_config(source: &Source, path: &str) -> bool {
    path.ends_with(RELEASED) || source.text(path).is_ok_and(|text| text.contains("DiffForcing"))
}

/// Wan claims 10 for a network, which this one resembles, and 5 for the text encoder that they share. So a folder with
/// a network of each is an error, unless an option says which is meant.
pub fn claim(source: &Source, options: &Map) -> u32 {
    if !candidates(source, options).iter().any(|config| is_flood_config(source, config)) {
        return 0;
    }
    let is_own = |file: WeightFile| file.tensors.keys().any(|name| name.contains("cross_attn_norm_layer"));
    match options.text("weights") {
        Some(path) if source.weights(path).is_ok_and(is_own) => 20,
        _ if options.get("config").is_some() => 20,
        Some(_) => 8,
        None => 10,
    }
}

/// The paths of the checkpoint's config and of its weights.
pub fn find_checkpoint(source: &Source, options: &Map) -> Result<[String; 2]> {
    match &candidates(source, options)[..] {
        [] => bail!(NotFound, "the model's folder has no checkpoints/NAME/config.yaml"),
        [config] => Ok([config.clone(), options.text("weights").map_or_else(|| weights_beside(config), str::to_owned)]),
        several => bail!(
            InvalidArgument,
            "the folder holds {} models: {}; choose one with the option `config`",
            several.len(),
            several.join(", ")
        ),
    }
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

/// Refuses a network whose sizes are not the config's.
fn check_sizes(checkpoint: &Checkpoint, config_path: &str, config: &Config) -> Result<()> {
    let (path, layers) = (&checkpoint.file.path, checkpoint.count_layers("blocks."));
    ensure!(layers == config.layers, BadFile, "{path} has {layers} blocks, but {config_path} says {}", config.layers);
    let [width, inputs, ..] = checkpoint.shape::<5>("patch_embedding.weight")?;
    for (key, stated, stored) in [
        ("hidden_dim", config.width, width),
        ("input_dim", ROOT + config.pose, inputs),
        ("ffn_dim", config.ffn_width, checkpoint.shape::<2>("blocks.0.ffn.0.weight")?[0]),
        ("freq_dim", config.frequencies, checkpoint.shape::<2>("time_embedding.0.weight")?[1]),
        ("text_config.dim", config.text_width, checkpoint.shape::<2>("text_embedding.0.weight")?[1]),
    ] {
        ensure!(
            stated == stored,
            BadFile,
            "{path} has a `{key}` of {stored}, but {config_path} says {stated}; give its own config with the option `config`"
        );
    }
    Ok(())
}

/// The network's parameters are the averaged (EMA) ones if the file has those, unless `use_ema` says otherwise.
pub fn open_network(
    source: &Source,
    options: &Map,
    [config_path, path]: [&str; 2],
    config: &Config,
) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::new(source.weights(path)?, &[&["state_dict"]], &["model."])?;
    check_sizes(&checkpoint, config_path, config)?;
    let stored_under = |prefix: &str| checkpoint.file.tensors.keys().filter(|name| name.starts_with(prefix)).count();
    let has_averages = stored_under("ema_state/") > 0;
    if options.choice("use_ema").unwrap_or(has_averages) {
        ensure!(
            has_averages,
            InvalidArgument,
            "`use_ema` is set, and {path} has no averaged weights under `ema_state`"
        );
        let (names, averages) = (parameters(config.layers), stored_under(AVERAGES));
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
    let folder = |name| with_slashes(release.join(name));
    path.replace("${dirs.deps}", &folder("deps")).replace("${dirs.checkpoints}", &folder("checkpoints"))
}

pub fn open_text_encoder(
    context: &Context,
    source: &Source,
    options: &Map,
    config_path: &str,
    config: &Config,
) -> Result<CheckedFile<Umt5>> {
    let usual = || expand(config_path, config.encoder_path.as_deref().unwrap_or(ENCODER));
    let path = options.text("text_encoder_file").map_or_else(usual, str::to_owned);
    let weights = source.weights(&path).map_err(|fault| match fault.kind {
        ErrorKind::NotFound => {
            error!(NotFound, "there is no text encoder ({fault}); unpack deps.zip in the model's folder, or give `prompt_embeds` and `null_embeds`")
        }
        _ => fault,
    })?;
    let folder = expand(config_path, config.tokenizer_folder.as_deref().unwrap_or(TOKENIZER_FOLDER));
    let mut released = ["tokenizer.json", "spiece.model"].map(|name| format!("{folder}/{name}")).into_iter();
    let is_there = |file: &String| !source.bytes(file).is_err_and(|fault| fault.kind == ErrorKind::NotFound);
    let tokenizer = options.text("tokenizer_file").map(str::to_owned).or_else(|| released.find(is_there));
    let tokenizer = open_tokenizer(context, source, tokenizer.as_deref(), &weights)?;
    let encoder = Umt5::open(weights, tokenizer, config.max_tokens)?;
    encoder.check_width(config.text_width, config_path)?;
    Ok(CheckedFile { bytes: encoder.dry_run(context)?.bytes, file: encoder, path })
}
