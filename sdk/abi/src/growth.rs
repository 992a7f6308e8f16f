//! The size that each struct that may grow had when it was first released.

use crate::*;

/// # Safety
/// The struct starts with a `usize`, and zero bytes are a value of it.
pub unsafe trait Growable: Copy {
    /// What a program that was built against the first release sets as its `size`.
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
    Family.extension,
    Frames.count,
    KvAttention.splitting,
    KvLayout.split_heads,
    Launch.arguments,
    Lifecycle.restore,
    Matmul.out_scales,
    Plugin.attention_backend_count,
    RanksLayout.split_weights,
    SamplerTable.prepare_batch,
    Splitting.user,
    Step.done,
    Storage.used,
    WeightInfo.shape,
    WeightRequest.part,
}
