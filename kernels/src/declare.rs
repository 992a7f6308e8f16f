//! The macros that declare sources, entry points and shared structs, and what they record for the kernel check.

use crate::architecture::Features;
use rillet_base::{Tensor, TensorMap};
use serde::Serialize;
use std::ffi::CStr;

#[derive(Serialize)]
pub struct Manifest {
    pub sources: Vec<Source>,
    pub shared: Vec<Shared>,
    /// The compute capabilities to compile for.
    pub architectures: Vec<(u32, Features)>,
}

/// One translation unit.
#[derive(Clone, Serialize)]
pub struct Source {
    /// Joined in this order. The last is the `.cu` file.
    pub files: &'static [&'static str],
    pub entries: &'static [&'static str],
}

/// What Rust assumes about a struct, an enum or a constant of a CUDA file.
#[derive(Clone, Serialize)]
pub struct Shared {
    pub file: &'static str,
    /// Constant expressions in CUDA C++, each with the value that it has in Rust.
    pub facts: &'static [(&'static str, usize)],
}

/// A pointer to device memory, as a field of a kernel's argument. The default is null.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Address(pub usize);

impl From<&Tensor> for Address {
    fn from(tensor: &Tensor) -> Self {
        Self(tensor.data().addr())
    }
}

impl From<Option<&Tensor>> for Address {
    fn from(tensor: Option<&Tensor>) -> Self {
        tensor.map(Self::from).unwrap_or_default()
    }
}

impl From<&Option<Tensor>> for Address {
    fn from(tensor: &Option<Tensor>) -> Self {
        tensor.as_ref().into()
    }
}

/// A type that a shared struct's field may have: it has no padding, and any bits are a value of it. This is `Pod`, but
/// for arrays of any length.
pub(crate) trait Field {}

impl Field for u8 {}
impl Field for u16 {}
impl Field for i32 {}
impl Field for u32 {}
impl Field for f32 {}
impl Field for u64 {}
impl Field for isize {}
impl Field for usize {}
impl Field for Address {}
impl Field for TensorMap {}
impl<T: Field, const LENGTH: usize> Field for [T; LENGTH] {}

pub(crate) const fn field_size<T: Field>() -> usize {
    size_of::<T>()
}

pub(crate) const fn c_str(bytes: &'static [u8]) -> &'static CStr {
    match CStr::from_bytes_with_nul(bytes) {
        Ok(text) => text,
        Err(_) => panic!("a kernel's source holds a NUL"),
    }
}

/// Declares translation units, each as its files after the prelude, and a function for each of their entry points.
macro_rules! sources {
    ($($source:ident = [$($file:literal),+ $(,)?] { $($(#[$doc:meta])* fn $entry:ident;)+ })+) => {
        $(
            static $source: &std::ffi::CStr = {
                const TEXT: &str = concat!(
                    $crate::declare::text_of!("common/prelude.cuh"), $($crate::declare::text_of!($file),)+ "\0"
                );
                // A static array has a section of its own, which the linker drops if nothing uses it. It also has one
                // address, by which the core finds the compiled module.
                static BYTES: [u8; TEXT.len()] = *TEXT.as_bytes().first_chunk().unwrap();
                $crate::declare::c_str(&BYTES)
            };
            $(
                $(#[$doc])*
                pub fn $entry() -> rillet_base::Kernel {
                    const NAME: &std::ffi::CStr = $crate::declare::c_str(concat!(stringify!($entry), "\0").as_bytes());
                    rillet_base::Kernel::new($source, NAME)
                }
            )+
        )+
        pub(crate) const SOURCES: &[$crate::Source] = &[$(
            $crate::Source { files: &["common/prelude.cuh", $($file),+], entries: &[$(stringify!($entry)),+] }
        ),+];
    };
}
pub(crate) use sources;

/// A file's text. The `#line` makes the compiler's messages name the file.
macro_rules! text_of {
    ($file:literal) => {
        concat!("#line 1 \"", $file, "\"\n", include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", $file)))
    };
}
pub(crate) use text_of;

/// Declares twins of the structs of these names in these CUDA files. Each can be passed to a kernel by value.
///
/// `then FIELD` says that the CUDA struct goes on with an array whose length is a macro. Pass `(header, slice)` for it.
macro_rules! structs {
    ($(
        $(#[$doc:meta])*
        struct $name:ident in $file:literal { $($field:ident: $type:ty),+ $(,)? } $(then $tail:ident)?;
    )+) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),+ }

            const _: () = assert!(
                size_of::<$name>() == 0 $(+ $crate::declare::field_size::<$type>())+,
                "a shared struct must spell out its padding"
            );
            impl $crate::declare::Field for $name {}
            // SAFETY: by the assertion above, it is `repr(C)` with no padding, and any bits are valid in each field.
            unsafe impl bytemuck::Zeroable for $name {}
            // SAFETY: as above.
            unsafe impl bytemuck::Pod for $name {}

            impl Default for $name {
                /// All zeros.
                fn default() -> Self {
                    bytemuck::Zeroable::zeroed()
                }
            }

            impl rillet_base::Argument for $name {
                fn append(self, words: &mut Vec<u64>) {
                    std::slice::from_ref(&self).append(words);
                }
            }
        )+
        pub(crate) const STRUCTS: &[$crate::Shared] = &[$(
            $crate::Shared {
                file: $file,
                facts: &[
                    ($crate::declare::bytes_before!($name $($tail)?), size_of::<$name>()),
                    $(
                        ($crate::declare::bytes_before!($name $field), std::mem::offset_of!($name, $field)),
                        (concat!("sizeof(", stringify!($name), "::", stringify!($field), ")"), size_of::<$type>()),
                    )+
                ],
            }
        ),+];
    };
}
pub(crate) use structs;

/// The CUDA expression for the bytes of a struct before a field, or for all of them.
macro_rules! bytes_before {
    ($name:ident) => {
        concat!("sizeof(", stringify!($name), ")")
    };
    ($name:ident $tail:ident) => {
        concat!("OFFSET(", stringify!($name), ", ", stringify!($tail), ")")
    };
}
pub(crate) use bytes_before;

/// Declares a set of options, which a kernel takes as a macro with a bit for each enumerator of a CUDA enum.
macro_rules! flags {
    (
        $(#[$doc:meta])*
        struct $name:ident in $file:literal { $($field:ident: $enumerator:ident = $bit:literal),+ $(,)? }
    ) => {
        $(#[$doc])*
        pub struct $name { $(pub $field: bool),+ }

        impl $name {
            pub fn bits(&self) -> u32 {
                0 $(| u32::from(self.$field) << $bit)+
            }
        }

        pub(crate) const FLAGS: &[$crate::Shared] =
            &[$crate::Shared { file: $file, facts: &[$((stringify!($enumerator), $bit)),+] }];
    };
}
pub(crate) use flags;
