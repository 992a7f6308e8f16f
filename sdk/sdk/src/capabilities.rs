//! What a device can do, so that no family asks for its kind or its architecture number.

use crate::Context;
use rillet_abi as abi;

/// What the device of a [`Context`] can do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// Work is queued on a stream and runs later. Otherwise a call's work is done when it returns.
    pub async_queue: bool,
    /// Device memory is host memory, which Rust code may read and write.
    pub host_memory: bool,
    /// CUDA graphs can be recorded, unless the user has turned them off.
    pub graphs: bool,
    /// Kernels may use `wgmma` and TMA, as on Hopper.
    pub wgmma: bool,
    /// Convolutions take FP8 inputs. The CPU emulates them.
    pub fp8_convolution: bool,
    /// GEMMs run FP8 inputs on tensor cores. Otherwise FP8 saves memory, and no time.
    pub fp8_tensor_cores: bool,
    /// Convolutions take operands that have had Winograd's transform along time, and can add to their output.
    pub winograd: bool,
    /// GEMMs read and write INT8 with a scale for each 128 or 256 columns, within their own kernel. The CPU emulates that.
    pub int8_groups: bool,
}

impl Context {
    /// What this context's device can do.
    pub fn capabilities(&self) -> Capabilities {
        // SAFETY: the current context.
        let ask = |table: &abi::DeviceExtension| unsafe { (table.capabilities)(self.raw) };
        let bits = self.host.extension().map_or(0, ask);
        Capabilities {
            async_queue: bits & abi::CAPABILITY_ASYNC_QUEUE != 0,
            host_memory: bits & abi::CAPABILITY_HOST_MEMORY != 0,
            graphs: bits & abi::CAPABILITY_GRAPHS != 0,
            wgmma: bits & abi::CAPABILITY_WGMMA != 0,
            fp8_convolution: bits & abi::CAPABILITY_FP8_CONVOLUTION != 0,
            fp8_tensor_cores: bits & abi::CAPABILITY_FP8_TENSOR_CORES != 0,
            winograd: bits & abi::CAPABILITY_WINOGRAD != 0,
            int8_groups: bits & abi::CAPABILITY_INT8_GROUPS != 0,
        }
    }
}
