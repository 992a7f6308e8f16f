//! What the name of a LoRA's tensor says: its kind, its role, and the network's tensor that it is for.

use crate::Checkpoint;
use std::collections::BTreeSet;

/// What follows a module's name in the two factors. PEFT may put the LoRA's own name next.
const FACTORS: [[&str; 2]; 5] = [
    [".lora_A.", ".lora_B."],
    [".lora_down.", ".lora_up."],
    [".lora.down.", ".lora.up."],
    [".lora_linear_layer.down.", ".lora_linear_layer.up."],
    ["_lora.down.", "_lora.up."],
];
/// What follows it in a whole difference, and in the tensor that that is for.
const DIFFERENCES: [[&str; 2]; 5] = [
    [".diff", ".weight"],
    [".diff_b", ".bias"],
    [".diff_m", ".modulation"],
    [".w_norm", ".weight"],
    [".b_norm", ".bias"],
];
/// What the names of other kinds of adapter contain.
const OTHER_KINDS: [(&str, &str); 16] = [
    (".dora_scale", "DoRA"),
    (".lora_magnitude_vector", "DoRA"),
    (".lora_mid.", "a Tucker decomposition"),
    (".lokr_", "LoKr"),
    (".hada_", "LoHa"),
    (".oft_", "OFT"),
    (".boft_", "BOFT"),
    (".lora_E", "AdaLoRA"),
    (".lora_embedding_", "a LoRA of an embedding"),
    (".ia3_", "IA3"),
    (".on_input", "IA3"),
    (".vera_", "VeRA"),
    (".a1.weight", "GLoRA"),
    (".set_weight", "a replaced weight"),
    (".modules_to_save.", "a replaced module"),
    (".trainable_tokens_", "trained tokens"),
];
/// What trainers put before a module's name.
const PREFIXES: [&str; 9] = [
    "base_model_",
    "model_",
    "diffusion_model_",
    "transformer_",
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
    "pipe_",
    "dit_",
];
/// A prefix with one of these words is that of another network, whose modules may be named like this one's.
const OTHER_NETWORKS: [&str; 16] = [
    "text",
    "te",
    "te1",
    "te2",
    "t5",
    "clip",
    "vit",
    "vision",
    "vae",
    "vace",
    "controlnet",
    "critic",
    "fake",
    "real",
    "teacher",
    "discriminator",
];

pub enum Role<'a> {
    /// The first factor. `up` and `bias` are the names that the second and its bias would have.
    Down {
        module: &'a str,
        adapter: &'a str,
        up: String,
        bias: String,
    },
    Difference {
        target: String,
    },
}

pub fn role(name: &str) -> Option<Role<'_>> {
    let difference = |[ending, target]: &[&str; 2]| {
        Some(Role::Difference { target: format!("{}{target}", name.strip_suffix(ending)?) })
    };
    let factor = |[down, up]: &[&str; 2]| {
        let (module, adapter) = name.strip_suffix("weight")?.rsplit_once(down)?;
        let [up, bias] = ["weight", "bias"].map(|leaf| format!("{module}{up}{adapter}{leaf}"));
        Some(Role::Down { module, adapter: adapter.trim_end_matches('.'), up, bias })
    };
    DIFFERENCES.iter().find_map(difference).or_else(|| FACTORS.iter().find_map(factor))
}

pub fn other_kind(name: &str) -> Option<&'static str> {
    OTHER_KINDS.iter().find(|(mark, _)| name.contains(mark)).map(|(_, kind)| *kind)
}

/// A name without what differs between trainers: kohya's has underscores for dots.
pub fn key(name: &str) -> String {
    let flat = name.replace('.', "_");
    let mut rest = flat.as_str();
    while let Some(shorter) = PREFIXES.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        rest = shorter.trim_start_matches('_');
    }
    rest.to_owned()
}

/// What a trainer has put before the names of `network`'s tensors, beyond what [`key`] takes off. It is empty if they
/// are found without it, or if two prefixes would do.
pub fn unknown_prefix<'a>(network: &Checkpoint, targets: &[&'a str]) -> &'a str {
    let aliases = network.names().filter_map(|name| Some(network.lora_alias?(name)));
    let keys: BTreeSet<String> = network.names().map(key).chain(aliases.map(|name| key(&name))).collect();
    let is_known = |name: &str| network.has(name) || keys.contains(&key(name));
    if targets.iter().any(|target| is_known(target)) {
        return "";
    }
    let prefix_of = |target: &&'a str| {
        let cuts = target.match_indices('.').map(|(dot, _)| target.split_at(dot + 1));
        // A number is that of a layer, or of a second network such as `transformer_2`.
        let is_foreign = |word: &str| OTHER_NETWORKS.contains(&word) || word.parse::<usize>().is_ok();
        let mut cuts = cuts.take_while(|(prefix, _)| !prefix.split(['.', '_']).any(is_foreign));
        cuts.find(|(_, rest)| is_known(rest)).map(|(prefix, _)| prefix)
    };
    let prefixes: BTreeSet<&str> = targets.iter().filter_map(prefix_of).collect();
    prefixes.first().copied().filter(|_| prefixes.len() == 1).unwrap_or_default()
}
