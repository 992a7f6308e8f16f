//! Wan 2.2 A14B's two experts, for high noise and for low. Their tensors are alike, so only a path tells which one a file is for.

use super::{places, release};
use rillet_sdk::{ErrorKind, Map, Result, Source, bail};
use std::ops::Range;
use std::path::Path;

const LOW_FOLDER: &str = "transformer_2";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expert {
    High,
    Low,
}

/// The expert that a name tells, and where that word is: `high` or `low` before `noise`, or in capitals alone in a name of Wan 2.2.
fn word_in(name: &str) -> Option<(Expert, Range<usize>)> {
    let lower = name.to_ascii_lowercase();
    let is_of_wan22 = ["a14b", "wan22"].iter().any(|mark| lower.replace(['.', '_', '-'], "").contains(mark));
    let is_letter = |letter: char| letter.is_ascii_alphabetic();
    let tells = |word: &Range<usize>| {
        let (before, own, after) = (&name[..word.start], &name[word.clone()], &lower[word.end..]);
        let starts_word = !before.ends_with(is_letter) || own.starts_with(char::is_uppercase);
        let stands_alone = !before.ends_with(is_letter) && !after.starts_with(is_letter) && own == own.to_uppercase();
        (starts_word && after.trim_start_matches(['_', '-', '.', ' ']).starts_with("noise"))
            || (is_of_wan22 && stands_alone)
    };
    let find = |expert: Expert| {
        let mut words = lower.match_indices(expert.name()).map(|(start, word)| start..start + word.len());
        Some((expert, words.find(tells)?))
    };
    find(Expert::High).xor(find(Expert::Low))
}

fn folder_name(path: &str) -> &str {
    path.rsplit(std::path::is_separator).nth(1).unwrap_or_default()
}

impl Expert {
    pub fn name(self) -> &'static str {
        if self == Self::High { "high" } else { "low" }
    }

    fn other(self) -> Self {
        if self == Self::High { Self::Low } else { Self::High }
    }

    /// By the file's name, or else its folder's.
    pub fn by_name(path: &str) -> Option<Self> {
        let named = path.rsplit(std::path::is_separator).take(2).find_map(word_in).map(|(expert, _)| expert);
        named.or((folder_name(path) == LOW_FOLDER).then_some(Self::Low))
    }

    /// The expert that an item of the option `lora` is for; `None` for both.
    pub fn of_lora(lora: &Map) -> Option<Self> {
        match lora.text("expert") {
            Some(name) => [Self::High, Self::Low].into_iter().find(|expert| expert.name() == name),
            None => Self::by_name(lora.text("file")?),
        }
    }

    fn of_network(source: &Source, path: &str) -> Result<Option<Self>> {
        if folder_name(path) != "transformer" {
            return Ok(Self::by_name(path));
        }
        let has_boundary = release::pipeline_of(source, path)?.is_some_and(|index| !index["boundary_ratio"].is_null());
        let second = places::above(path, LOW_FOLDER);
        let has_second = places::possible_networks(source).iter().any(|file| Path::new(file).starts_with(&second));
        Ok(Self::by_name(path).or((has_boundary || has_second).then_some(Self::High)))
    }
}

/// The path that the other expert has, if it is named alike.
fn counterpart(path: &str) -> String {
    let swap = |name: &str| match (name, word_in(name)) {
        ("transformer", _) => LOW_FOLDER.to_owned(),
        (LOW_FOLDER, _) => "transformer".to_owned(),
        (_, Some((expert, word))) => {
            let (own, mut other) = (&name[word.clone()], expert.other().name().to_owned());
            let capitals = if own == own.to_uppercase() { other.len() } else { usize::from(own != own.to_lowercase()) };
            other[..capitals].make_ascii_uppercase();
            [&name[..word.start], &other, &name[word.end..]].concat()
        }
        _ => name.to_owned(),
    };
    let mut names: Vec<String> = path.split(std::path::is_separator).map(str::to_owned).collect();
    names.iter_mut().rev().take(2).for_each(|name| *name = swap(name));
    names.join("/")
}

/// The network to start with, and any low-noise expert. `chosen` is the file of either expert, or of a model with one network.
pub fn pair(source: &Source, options: &Map, chosen: &str) -> Result<(String, Option<String>)> {
    // The model's folder may be an expert's own.
    let full_path = source.full_path(chosen);
    let folder = folder_name(&full_path);
    let is_inside = !chosen.contains(std::path::is_separator)
        && (folder.ends_with("_noise_model") || folder.starts_with("transformer"));
    let path = if is_inside && !source.is_packed() { &full_path } else { chosen };
    let expert = Expert::of_network(source, path)?;
    if let Some(low) = options.text("low_noise_file") {
        if expert == Some(Expert::Low) || Expert::by_name(low) == Some(Expert::High) || low == chosen {
            bail!(
                InvalidArgument,
                "the network {chosen} must be the high-noise expert, and `low_noise_file`, {low}, the other"
            );
        }
        return Ok((chosen.into(), Some(low.into())));
    }
    let Some(expert) = expert else { return Ok((chosen.into(), None)) };
    let (alike, mut others) = (counterpart(path), places::possible_networks(source));
    let other = if source.weights(&alike).is_err_and(|error| error.kind == ErrorKind::NotFound) {
        // The two may differ in their quantisation, and so in their names.
        others.retain(|file| {
            *file != chosen
                && Expert::of_network(source, file).is_ok_and(|its| its.is_some())
                && source.weights(file).is_ok_and(|weights| places::holds_network(&weights))
        });
        match others[..] {
            [only] if Expert::of_network(source, only)? == Some(expert.other()) => only.to_owned(),
            // A packed model opens in every later version, whatever that has learnt of its source.
            _ if source.is_packed() => return Ok((chosen.into(), None)),
            _ => bail!(
                NotFound,
                "{chosen} is the {}-noise expert of Wan 2.2 A14B, and the {}-noise expert is missing; put it at {alike}, or name the two with the options `weights` and `low_noise_file`",
                expert.name(),
                expert.other().name()
            ),
        }
    } else {
        alike
    };
    Ok(if expert == Expert::High { (chosen.into(), Some(other)) } else { (other, Some(chosen.into())) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_the_expert_and_the_other_ones_name() {
        for [high, low] in [
            ["HighNoise/Wan2.2-I2V-A14B-HighNoise-Q4_K_M.gguf", "LowNoise/Wan2.2-I2V-A14B-LowNoise-Q4_K_M.gguf"],
            ["a/high_noise_model/model.safetensors", "a/low_noise_model/model.safetensors"],
            ["Wan2_2-I2V-A14B-HIGH_fp8.safetensors", "Wan2_2-I2V-A14B-LOW_fp8.safetensors"],
        ] {
            assert_eq!([high, low].map(Expert::by_name), [Some(Expert::High), Some(Expert::Low)]);
            assert_eq!([low, high].map(counterpart), [high, low]);
        }
        assert_eq!(
            ["yellow_noise.pt", "wan22_low_poly.pt", "high_noise_and_low_noise.pt"].map(Expert::by_name),
            [None; 3]
        );
    }
}
