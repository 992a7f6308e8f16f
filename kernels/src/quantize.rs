//! Quantisation of weights and of activations.

use crate::Shared;
use crate::declare::sources;
use rillet_base::hadamard::SIGNS;

sources! {
    INT4 = ["quantize/int4.cuh", "quantize/int4.cu"] {
        /// Quantises a matrix to 4-bit weights.
        fn quantize_int4;
    }
    INT8_GROUPS = ["quantize/int8_groups.cuh", "quantize/int8_groups.cu"] {
        /// Rotates floats, and quantises them to INT8 with a scale for each 128 or 256 columns.
        fn quantize_groups;
        /// Multiplies INT8 groups by their scales.
        fn dequantize_groups;
    }
}

pub(crate) const CONSTANTS: &[Shared] = &[Shared {
    file: "quantize/int8_groups.cuh",
    facts: &[
        ("HADAMARD_SIGNS[0]", SIGNS as u32 as usize),
        ("HADAMARD_SIGNS[1]", (SIGNS >> 32) as u32 as usize),
        ("HADAMARD_SIGNS[2]", (SIGNS >> 64) as u32 as usize),
        ("HADAMARD_SIGNS[3]", (SIGNS >> 96) as usize),
    ],
}];
