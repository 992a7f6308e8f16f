//! Element-wise kernels, copies and gathers.

use crate::Address;
use crate::declare::{sources, structs};

sources! {
    ACTIVATION = ["elementwise/activation.cu"] {
        /// ReLU, in place.
        fn relu;
        /// A scaled tanh, in place.
        fn soft_clamp;
        /// 1 above a level and else 0, in place.
        fn threshold;
    }
    ARITHMETIC = ["elementwise/arithmetic.cu"] {
        /// A weighted sum of tensors.
        fn linear_combination;
        /// An element-wise product, in place.
        fn multiply;
        /// GELU in its erf form, in place.
        fn exact_gelu;
        /// The L1 norms of a difference and of its reference.
        fn l1_distance;
    }
    COPY = ["elementwise/copy.cu"] {
        /// A strided copy that may convert. Its last argument is a slice of [`Axis`].
        fn copy;
    }
    DIFFERENCE = ["elementwise/difference.cu"] {
        /// Partial sums of a difference's squares.
        fn squared_difference;
        /// Raises a number to the root mean square that partial sums give.
        fn raise_to_rms;
    }
    GATHER = ["elementwise/gather.cu"] {
        /// Copies or adds rows by index.
        fn gather;
    }
    RESIZE = ["elementwise/resize.cu"] {
        /// Converts a pixel format to RGB floats of another size.
        fn read_pixels;
    }
    UTILITIES = ["elementwise/utilities.cu"] {
        /// Clears bytes.
        fn zero;
        /// Reports a NaN or an infinity to the host.
        fn check_finite;
        /// Makes up weights from a seed.
        fn synthesize;
        /// Quantises to FP8, with a scale for each row.
        fn quantize_rows;
        /// Converts RGB floats to a pixel format.
        fn write_pixels;
    }
}

structs! {
    /// One term of a [`linear_combination`].
    struct Term in "elementwise/arithmetic.cu" {
        data: Address,
        length: usize,
        weight: f32,
        padding: u32,
    };

    /// All the terms.
    struct Terms in "elementwise/arithmetic.cu" {
        at: [Term; MAX_TERMS],
    };

    /// One axis of a [`copy`].
    struct Axis in "elementwise/copy.cu" {
        length: usize,
        from_stride: isize,
        to_stride: isize,
    };
}

pub const MAX_TERMS: usize = 4;
