//! The description of one CUDA launch.

use crate::Tensor;
use crate::ffi::c_string;
use rillet_abi as abi;
use std::ffi::{CStr, c_void};
use std::fmt::{Display, Write};

/// Joins text files, such as CUDA sources, into one static C string. Paths are relative to the calling file.
#[macro_export]
macro_rules! include_c_str {
    ($($path:expr),+) => {
        match std::ffi::CStr::from_bytes_with_nul(concat!($(include_str!($path),)+ "\0").as_bytes()) {
            Ok(source) => source,
            Err(_) => panic!("an included file holds a NUL"),
        }
    };
}

/// A value that a kernel can take.
pub trait Argument {
    /// Appends its bytes, padded to whole words.
    fn append(self, words: &mut Vec<u64>);
}

macro_rules! plain_arguments {
    ($($plain:ty),*) => {$(
        impl Argument for $plain {
            fn append(self, words: &mut Vec<u64>) {
                [self].as_slice().append(words);
            }
        }
    )*};
}

plain_arguments!(f32, i32, u32, i64, u64, usize, isize);

/// An array, passed by value as a struct that holds it.
impl<T: bytemuck::Pod> Argument for &[T] {
    fn append(self, words: &mut Vec<u64>) {
        let (bytes, start): (&[u8], _) = (bytemuck::cast_slice(self), words.len());
        words.resize(start + bytes.len().div_ceil(8), 0);
        bytemuck::cast_slice_mut(&mut words[start..])[..bytes.len()].copy_from_slice(bytes);
    }
}

/// The address of the tensor's first element.
impl Argument for &Tensor {
    fn append(self, words: &mut Vec<u64>) {
        words.push(self.data() as u64);
    }
}

/// The address of the tensor's first element, or null.
impl Argument for Option<&Tensor> {
    fn append(self, words: &mut Vec<u64>) {
        words.push(self.map_or(0, |tensor| tensor.data() as u64));
    }
}

/// A struct that ends in an array whose length is a macro: its other fields, which fill whole words, and then the array.
impl<Header: Argument, T: bytemuck::Pod> Argument for (Header, &[T]) {
    fn append(self, words: &mut Vec<u64>) {
        self.0.append(words);
        self.1.append(words);
    }
}

/// A kernel, the macros that specialise it, its launch shape and its arguments.
#[must_use]
pub struct Kernel {
    pub source: &'static CStr,
    pub entry: &'static CStr,
    pub options: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// Whether a graph may start it by programmatic dependent launch. `rillet_launch` says what that asks of the
    /// kernel.
    pub starts_early: bool,
    words: Vec<u64>,
    starts: Vec<usize>,
}

impl Kernel {
    /// A launch of one thread with no arguments. `entry` is an `extern "C" __global__` function of `source`.
    pub fn new(source: &'static CStr, entry: &'static CStr) -> Self {
        let (options, words, starts) = Default::default();
        Self {
            source,
            entry,
            options,
            grid: [1; 3],
            block: [1; 3],
            shared_bytes: 0,
            starts_early: false,
            words,
            starts,
        }
    }

    /// Defines a macro. The core compiles the source once for each set of definitions.
    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        let _ = write!(self.options, "-D{name}={value} ");
        self
    }

    /// Sets the blocks of the grid and the threads of a block.
    pub fn shape(mut self, grid: [usize; 3], block: [usize; 3]) -> Self {
        let narrow = |side: usize| u32::try_from(side).expect("a launch is too large");
        (self.grid, self.block) = (grid.map(narrow), block.map(narrow));
        self
    }

    /// Launches at least `count` threads, in one dimension.
    pub fn threads(self, count: usize) -> Self {
        const BLOCK: usize = 256;
        self.shape([count.div_ceil(BLOCK), 1, 1], [BLOCK, 1, 1])
    }

    /// Sets a block's dynamic shared memory.
    pub fn shared(mut self, bytes: usize) -> Self {
        self.shared_bytes = bytes as u32;
        self
    }

    /// Asks for programmatic dependent launch, which hides the launch latency of a short kernel. The kernel must run
    /// `griddepcontrol.wait` before it touches what the previous kernel writes.
    pub fn early(mut self, wanted: bool) -> Self {
        self.starts_early = wanted;
        self
    }

    /// Appends the kernel's next argument.
    pub fn arg(mut self, argument: impl Argument) -> Self {
        self.starts.push(self.words.len());
        argument.append(&mut self.words);
        self
    }

    /// Calls `body` with the launch as the plugin ABI describes it.
    pub fn with_abi<T>(&self, body: impl FnOnce(&abi::Launch) -> T) -> T {
        let options = c_string(&self.options);
        let mut arguments: Vec<*mut c_void> =
            self.starts.iter().map(|start| self.words[*start..].as_ptr().cast_mut().cast()).collect();
        body(&abi::Launch {
            size: size_of::<abi::Launch>(),
            source: self.source.as_ptr(),
            entry: self.entry.as_ptr(),
            options: options.as_ptr(),
            grid: self.grid,
            block: self.block,
            shared_bytes: self.shared_bytes,
            starts_early: self.starts_early.into(),
            arguments: arguments.as_mut_ptr(),
        })
    }
}
