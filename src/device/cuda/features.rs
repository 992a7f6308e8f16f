//! The architecture that a GPU's kernels are compiled for.

use super::libraries::Version;
use rillet_base::{Result, ensure};
use rillet_kernels::architecture::Features;

/// Earlier ones reset the host's locale, and know no Blackwell.
pub const OLDEST_NVRTC: Version = [12, 8, 0];

/// The oldest NVRTC that rillet accepts and that compiles for this architecture.
pub fn oldest_nvrtc(compute_capability: u32) -> Version {
    match compute_capability {
        103 | 121 => [12, 9, 0],
        88 | 110 => [13, 0, 0],
        _ => OLDEST_NVRTC,
    }
}

/// The architecture whose code a GPU runs: its own, or under the option `act_as`, a lesser one's.
#[derive(Clone, Copy)]
pub struct Architecture {
    /// `10 * major + minor`
    pub compute_capability: u32,
    /// The GPU's own compute capability.
    own: u32,
}

impl Architecture {
    pub fn new(own: u32, acted: Option<u32>) -> Result<Self> {
        ensure!(own >= 80, Unsupported, "the GPU is sm_{own}; rillet needs sm_80 or later");
        let compute_capability = acted.unwrap_or(own);
        let [has, needs] = [own, compute_capability].map(Features::of);
        let is_able = has.shared_bytes >= needs.shared_bytes
            && has.fp8_tensor_cores >= needs.fp8_tensor_cores
            && has.dependent_launch >= needs.dependent_launch;
        ensure!(is_able, Unsupported, "the GPU is sm_{own}, which lacks some of what sm_{compute_capability} has");
        Ok(Self { compute_capability, own })
    }

    pub fn features(self) -> Features {
        Features::of(self.compute_capability)
    }

    /// The GPU's own compute capability, for which kernels are assembled.
    pub fn own(self) -> u32 {
        self.own
    }

    /// NVRTC's options for the target. The `a` adds Hopper's own instructions.
    ///
    /// A GPU that acts as a lesser one compiles to that one's PTX, which can hold no later instruction, and has ptxas assemble it for
    /// itself. The driver could do that too, but it takes one kernel at a time.
    pub fn target(self) -> String {
        let compiled = self.compute_capability.min(self.own);
        match (compiled == self.own, self.features().wgmma) {
            (true, true) => format!("-arch=sm_{compiled}a"),
            (true, false) => format!("-arch=sm_{compiled}"),
            (false, _) => format!("-arch=sm_{compiled} --ptxas-options=-arch=sm_{}", self.own),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Architecture;

    #[test]
    fn a_gpu_acts_only_as_one_whose_features_it_has() {
        let target = |own, acted| Architecture::new(own, acted).ok().map(Architecture::target);
        let able = [(90, None), (89, None), (90, Some(86)), (90, Some(120)), (89, Some(86)), (86, Some(86))];
        let targets = [
            "-arch=sm_90a",
            "-arch=sm_89",
            "-arch=sm_86 --ptxas-options=-arch=sm_90",
            "-arch=sm_90",
            "-arch=sm_86 --ptxas-options=-arch=sm_89",
            "-arch=sm_86",
        ];
        assert_eq!(able.map(|(own, acted)| target(own, acted).unwrap()), targets);
        for (own, acted) in [(75, None), (86, Some(89)), (89, Some(120)), (120, Some(80))] {
            assert_eq!(target(own, acted), None);
        }
    }
}
