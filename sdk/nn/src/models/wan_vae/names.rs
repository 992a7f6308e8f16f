//! The VAE's tensor names in diffusers.

const IN_RES: [(&str, &str); 5] = [
    ("residual.0.", "norm1."),
    ("residual.2.", "conv1."),
    ("residual.3.", "norm2."),
    ("residual.6.", "conv2."),
    ("shortcut.", "conv_shortcut."),
];

pub fn diffusers_name(name: &str, patchified: bool) -> String {
    let parts: Vec<&str> = name.split('.').collect();
    let number = |text: &str| text.parse::<usize>().unwrap_or(0);
    let (module, taken) = match parts[..] {
        ["conv1", ..] => ("quant_conv".into(), 1),
        ["conv2", ..] => ("post_quant_conv".into(), 1),
        [side, "conv1", ..] => (format!("{side}.conv_in"), 2),
        [side, "head", "0", ..] => (format!("{side}.norm_out"), 3),
        [side, "head", "2", ..] => (format!("{side}.conv_out"), 3),
        [side, "middle", "1", ..] => (format!("{side}.mid_block.attentions.0"), 3),
        [side, "middle", index, ..] => (format!("{side}.mid_block.resnets.{}", number(index) / 2), 3),
        ["encoder", _, stage, _, "2", ..] if patchified => (format!("encoder.down_blocks.{stage}.downsampler"), 5),
        ["encoder", _, stage, _, index, ..] if patchified => {
            (format!("encoder.down_blocks.{stage}.resnets.{index}"), 5)
        }
        ["decoder", _, stage, _, "3", ..] if patchified => (format!("decoder.up_blocks.{stage}.upsampler"), 5),
        ["decoder", _, stage, _, index, ..] if patchified => (format!("decoder.up_blocks.{stage}.resnets.{index}"), 5),
        ["encoder", _, index, ..] => (format!("encoder.down_blocks.{index}"), 3),
        ["decoder", _, index, ..] => match (number(index) / 4, number(index) % 4) {
            (stage, 3) => (format!("decoder.up_blocks.{stage}.upsamplers.0"), 3),
            (stage, index) => (format!("decoder.up_blocks.{stage}.resnets.{index}"), 3),
        },
        _ => return name.to_owned(),
    };
    let rest = parts[taken..].join(".");
    let renamed = IN_RES.iter().find_map(|(from, to)| Some(format!("{to}{}", rest.strip_prefix(from)?)));
    format!("{module}.{}", renamed.unwrap_or(rest))
}

#[cfg(test)]
mod tests {
    use super::diffusers_name;

    /// The golden cases cover the names of the 2.2 VAE.
    #[test]
    fn names_of_the_first_vae() {
        for (wan, diffusers) in [
            ("encoder.downsamples.3.shortcut.bias", "encoder.down_blocks.3.conv_shortcut.bias"),
            ("encoder.downsamples.5.time_conv.weight", "encoder.down_blocks.5.time_conv.weight"),
            ("decoder.upsamples.6.residual.3.gamma", "decoder.up_blocks.1.resnets.2.norm2.gamma"),
            ("decoder.upsamples.11.resample.1.weight", "decoder.up_blocks.2.upsamplers.0.resample.1.weight"),
        ] {
            assert_eq!(diffusers_name(wan, false), diffusers);
        }
    }
}
