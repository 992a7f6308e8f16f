//! What a GPU's architecture offers. This is the one place that reads meaning into a compute capability.

#[derive(Clone, Copy)]
pub struct Features {
    /// `wgmma` and the other instructions that only Hopper has.
    pub wgmma: bool,
    pub fp8_tensor_cores: bool,
    /// Programmatic dependent launch: a kernel can start while the previous one finishes.
    pub dependent_launch: bool,
}

impl Features {
    /// `compute_capability` is `10 * major + minor`.
    pub fn of(compute_capability: u32) -> Self {
        Self {
            wgmma: compute_capability == 90,
            fp8_tensor_cores: compute_capability >= 89,
            dependent_launch: compute_capability >= 90,
        }
    }
}
