//! rillet's CUDA kernels. They ship as source, which NVRTC compiles for the user's GPU at their first launch.
//!
//! Each module here matches a folder of CUDA files. It has a function for each entry point, which starts the
//! description of a launch, and a `repr(C)` twin of each struct that the kernels take:
//!
//! ```
//! # fn launch(x: &rillet_base::Tensor) -> rillet_base::Kernel {
//! rillet_kernels::elementwise::exact_gelu().define("T", x.dtype()).threads(x.elements()).arg(x).arg(x.elements())
//! # }
//! ```
//!
//! The CUDA file documents an entry's parameters and macros. Nothing here checks a tensor: most programs want the safe
//! operations of `rillet-nn` instead. A library embeds only the sources whose entry points it uses.
//!
//! `tools/check_kernels.py` compiles each source with the macros of its `// check:` lines. It fails if the entry points,
//! or the size or a field of a shared struct, differ between Rust and CUDA. It also fails on spills in a main loop, and on
//! shared memory beyond a card's.

pub mod architecture;
pub mod attention;
pub mod collectives;
mod declare;
pub mod elementwise;
pub mod gemm;
pub mod moe;
pub mod motion;
pub mod norm;
pub mod quantize;
pub mod sampling;

pub use declare::{Address, Manifest, Shared, Source};

/// Everything that this crate declares, for the kernel check.
pub fn manifest() -> Manifest {
    use attention::hopper::{self, bf16, eight_bit};
    let sources = [
        attention::SOURCES,
        attention::packed::SOURCES,
        bf16::SOURCES,
        eight_bit::SOURCES,
        collectives::SOURCES,
        elementwise::SOURCES,
        gemm::SOURCES,
        moe::SOURCES,
        motion::SOURCES,
        norm::SOURCES,
        quantize::SOURCES,
        sampling::SOURCES,
    ];
    let structs = [
        attention::STRUCTS,
        attention::packed::STRUCTS,
        hopper::STRUCTS,
        bf16::STRUCTS,
        eight_bit::STRUCTS,
        collectives::STRUCTS,
        elementwise::STRUCTS,
        gemm::STRUCTS,
        moe::STRUCTS,
        motion::STRUCTS,
        norm::STRUCTS,
        sampling::STRUCTS,
    ];
    Manifest {
        sources: sources.concat(),
        shared: [&structs.concat(), gemm::FLAGS, norm::FLAGS, quantize::CONSTANTS].concat(),
        architectures: [80, 86, 89, 90, 100, 120].map(|number| (number, architecture::Features::of(number))).into(),
    }
}
