//! Weight quantisation.

use crate::declare::sources;

sources! {
    INT4 = ["quantize/int4.cuh", "quantize/int4.cu"] {
        /// Quantises a matrix to 4-bit weights.
        fn quantize_int4;
    }
}
