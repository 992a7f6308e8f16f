//! What the user asks of quantisation.

use crate::Context;
use rillet_abi::{self as abi, PrecisionExtension};
use rillet_base::Dtype;
use rillet_base::ffi::c_string;

impl Context {
    fn precision_table(&self) -> Option<&'static PrecisionExtension> {
        self.host.extension().ok()
    }

    /// Whether the user wants this `abi::INT8_*` part in INT8.
    pub fn wants_int8(&self, part: u32) -> bool {
        // SAFETY: the current context.
        self.precision_table().is_some_and(|table| unsafe { (table.int8_parts)(self.raw) } & part != 0)
    }

    /// The type that large linear layers are quantised to, if they are.
    pub fn linear_quantization(&self) -> Option<Dtype> {
        let fp8 = self.wants_fp8(abi::FP8_LINEARS).then_some(Dtype::Fp8);
        fp8.or_else(|| self.wants_int8(abi::INT8_LINEARS).then_some(Dtype::I8))
    }

    /// Whether the option `bf16_layers` names this module, so that it must not be quantised.
    pub fn keeps_layer(&self, module: &str) -> bool {
        // SAFETY: the current context and a string.
        self.precision_table()
            .is_some_and(|table| unsafe { (table.keeps_layer)(self.raw, c_string(module).as_ptr()) } != 0)
    }

    /// Whether each quantised layer should also run unquantised, and call [`Self::add_layer_error`].
    pub fn compares_layers(&self) -> bool {
        // SAFETY: the current context.
        self.precision_table().is_some_and(|table| unsafe { (table.compares_layers)(self.raw) } != 0)
    }

    /// Adds to a module's sums of squares: of its error, and of its unquantised output.
    pub fn add_layer_error(&self, module: &str, [error, output]: [f64; 2]) {
        if let Some(table) = self.precision_table() {
            // SAFETY: the current context and a string.
            unsafe { (table.layer_error_add)(self.raw, c_string(module).as_ptr(), error, output) };
        }
    }
}
