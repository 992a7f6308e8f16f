//! What each GPU architecture offers, and the tile shapes that follow from it. This is the one place that reads meaning into a
//! compute capability, which is `10 * major + minor`.

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Features {
    /// `wgmma` and the other instructions that only Hopper has.
    pub wgmma: bool,
    pub fp8_tensor_cores: bool,
    /// Programmatic dependent launch: a kernel can start while the previous one finishes.
    pub dependent_launch: bool,
    /// The most shared memory that a block can have. An SM has 1 KB more, and keeps 1 KB back for each of its blocks.
    pub shared_bytes: usize,
    #[serde(flatten)]
    pub tiles: Tiles,
}

/// The tile shapes of the kernels on `mma.sync`. Hopper's own kernels fill its shared memory with whatever suits each problem.
#[derive(Clone, Copy, Serialize)]
pub struct Tiles {
    /// The columns of the widest tile of `gemm_mma`, which has 128 rows. Its accumulators take half of the registers, and a wider
    /// tile reads fewer bytes for each product, which a GeForce's narrow memory bus needs.
    pub gemm_columns: usize,
    /// The stages of that tile's pipeline, each of 24 KB. More of them hide more latency.
    pub gemm_stages: usize,
    /// The keys that bf16 attention takes at a time beside 128 queries: as many as leave room for a second block on the SM, whose
    /// products then overlap this one's softmax.
    pub attention_keys: usize,
    /// The tokens of one expert that a block of `grouped_gemm_tiled` takes, and so how many share the decoding of a weight. Their
    /// f32 sums take half of the registers.
    pub expert_slots: usize,
}

/// A row of the table: the KB of shared memory that a block can have, and the tiles that fit in it.
fn row(compute_capability: u32) -> (usize, Tiles) {
    match compute_capability {
        // A100 and Orin
        80 | 87 => (163, Tiles { gemm_columns: 256, gemm_stages: 5, attention_keys: 64, expert_slots: 128 }),
        // Hopper
        90 => (227, Tiles { gemm_columns: 256, gemm_stages: 5, attention_keys: 64, expert_slots: 128 }),
        // Data-centre Blackwell and Thor, for which NVRTC 12.8 spills registers at 64 keys
        100..120 => (227, Tiles { gemm_columns: 256, gemm_stages: 5, attention_keys: 48, expert_slots: 128 }),
        // Every GeForce, and the workstation cards and DGX Spark that share their SMs
        _ => (99, Tiles { gemm_columns: 256, gemm_stages: 4, attention_keys: 32, expert_slots: 128 }),
    }
}

impl Features {
    pub fn of(compute_capability: u32) -> Self {
        let (shared_kib, tiles) = row(compute_capability);
        Self {
            wgmma: compute_capability == 90,
            fp8_tensor_cores: compute_capability >= 89,
            dependent_launch: compute_capability >= 90,
            shared_bytes: shared_kib << 10,
            tiles,
        }
    }
}

impl Tiles {
    pub fn of(compute_capability: u32) -> Self {
        row(compute_capability).1
    }
}
