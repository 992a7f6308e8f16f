//! The settings that each release runs with.

use rillet_sdk::{Map, Value};
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preset {
    Wan,
    LongLive2,
    LongLive1,
    SelfForcing,
}

const NAMES: [(Preset, &str); 4] = [
    (Preset::Wan, "wan"),
    (Preset::LongLive2, "longlive2"),
    (Preset::LongLive1, "longlive1"),
    (Preset::SelfForcing, "self_forcing"),
];

impl Preset {
    /// The schema admits only these names.
    pub fn named(name: &str) -> Self {
        NAMES.iter().find(|(_, known)| *known == name).map_or(Self::Wan, |(preset, _)| *preset)
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|(preset, _)| *preset == self).map_or("wan", |(_, name)| name)
    }

    /// The options of a stream. A whole-clip network gets those of the LongLive that was trained from it.
    pub fn stream(self, large: bool) -> Map {
        let values = match self {
            Self::Wan => return if large { Self::LongLive2 } else { Self::LongLive1 }.stream(large),
            Self::LongLive2 => json!({
                "num_frame_per_block": 8, "local_attn_size": 32, "sink_size": 8, "multi_shot_sink": true, "multi_shot_rope_offset": 8,
            }),
            Self::LongLive1 => json!({
                "num_frame_per_block": 3, "local_attn_size": 12, "sink_size": 3, "recache": "keep_sink",
                "sample_solver": "renoise", "scene_cut_prefix": "",
            }),
            Self::SelfForcing => json!({
                "num_frame_per_block": 3, "local_attn_size": 21, "sample_solver": "renoise", "scene_cut_prefix": "",
            }),
        };
        if let Value::Map(map) = values.into() { map } else { Map::new() }
    }
}
