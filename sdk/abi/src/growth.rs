//! How the ABI grows: the size that each growable struct had when it was first released, and the names of the host's extensions.

use crate::*;

/// # Safety
/// The struct starts with a `usize`, and zero bytes are a value of it.
pub unsafe trait Growable: Copy {
    /// The `size` that a program sets if it was built against the first release.
    const FIRST_SIZE: usize;
}

const fn size_of_field<Whole, Field>(_: fn(&Whole) -> &Field) -> usize {
    size_of::<Field>()
}

macro_rules! first_ended_with {
    ($($name:ident.$last:ident,)*) => {$(
        // SAFETY: each starts with its size, and has only numbers, pointers and optional functions.
        unsafe impl Growable for $name {
            const FIRST_SIZE: usize = core::mem::offset_of!($name, $last) + size_of_field(|whole: &$name| &whole.$last);
        }
        // A later field must not lie in what an earlier program holds as padding.
        const _: () = assert!($name::FIRST_SIZE.is_multiple_of(align_of::<$name>()));
    )*};
}

// A line stays as it is when its struct grows.
first_ended_with! {
    Attention.extent_count,
    AttentionBackend.pack,
    AttentionPlan.workspace_bytes,
    CacheTable.export_contents,
    Callbacks.progress,
    Convolution.out,
    DecoderTable.decode,
    Divisible.prefers_tensor_ranks,
    EncoderTable.finish,
    Family.extension,
    Frames.count,
    KvAttention.splitting,
    KvLayout.split_heads,
    Launch.arguments,
    Lifecycle.restore,
    Matmul.out_scales,
    Pixels.count,
    PlayerFrame.dropped_inputs,
    Plugin.attention_backend_count,
    RanksLayout.split_weights,
    SamplerTable.prepare_batch,
    Splitting.user,
    Step.done,
    Storage.used,
    WeightInfo.shape,
    WeightRequest.part,
}

/// A table that `Host::extension` finds.
///
/// # Safety
/// The table of this name has this type.
pub unsafe trait HostExtension: 'static {
    const NAME: &'static core::ffi::CStr;
}

macro_rules! named {
    ($($table:ident = $name:literal,)*) => {$(
        // SAFETY: the header gives each table this name.
        unsafe impl HostExtension for $table {
            const NAME: &'static core::ffi::CStr = $name;
        }
    )*};
}

named! {
    DeviceExtension = c"rillet.device/1",
    FilesExtension = c"rillet.files/1",
    IdentityExtension = c"rillet.identity/1",
    KvExtension = c"rillet.kv/1",
    PrecisionExtension = c"rillet.precision/1",
    MemoryExtension = c"rillet.memory/1",
    OffloadExtension = c"rillet.offload/1",
    TokenizerExtension = c"rillet.tokenizer/1",
}
