//! KV storage.

use super::ranks::with_splitting;
use super::{give, take_error, tensor, with_context};
use crate::kv::{KeyTransform, Kv, KvAttention, KvSequence};
use rillet_abi as abi;
use rillet_base::{Attention, Extent, Result, Tensor, ensure, error, ffi};
use std::ffi::c_void;

unsafe fn store<'a>(kv: *mut abi::Kv) -> Result<&'a mut Kv> {
    // SAFETY: `create` or `fork` made it, and its object is used by one thread at a time.
    unsafe { kv.cast::<Kv>().as_mut() }.ok_or_else(|| error!(InvalidArgument, "the KV store is NULL"))
}

pub unsafe extern "C" fn create(
    context: *mut abi::Context,
    layout: *const abi::KvLayout,
    kv: *mut *mut abi::Kv,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let layout = ffi::sized(layout, "the layout")?;
            ffi::output(kv, "kv")?.write(give(Kv::new(context, &layout)?));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn bytes(
    context: *mut abi::Context,
    layout: *const abi::KvLayout,
    rows: usize,
    bytes: *mut usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let (dtype, shape) = Kv::new(context, &ffi::sized(layout, "the layout")?)?.storage_shape(context, rows);
            ffi::output(bytes, "bytes")?.write(Tensor::bytes_for(dtype, &shape)?);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn fork(
    context: *mut abi::Context,
    kv: *mut abi::Kv,
    fork: *mut *mut abi::Kv,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            context.forbid_recording("a fork")?;
            ffi::output(fork, "fork")?.write(give(store(kv)?.fork()?));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn restore(
    context: *mut abi::Context,
    kv: *mut abi::Kv,
    saved: *const abi::Kv,
    rows: *mut usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header, so `saved` is the core's own store and not `kv`.
    unsafe {
        with_context(context, |context| {
            let saved = ffi::reference(saved.cast(), "the saved store")?;
            ffi::output(rows, "rows")?.write(store(kv)?.restore(context, saved)?);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn reserve(
    context: *mut abi::Context,
    kv: *mut abi::Kv,
    rows: abi::Span,
    generation: *mut u64,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            ffi::output(generation, "generation")?.write(store(kv)?.reserve(context, rows)?);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn target(
    context: *mut abi::Context,
    kv: *mut abi::Kv,
    layer: usize,
    rows: abi::Span,
    keys: *mut *mut c_void,
    values: *mut *mut c_void,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |_| {
            let (keys, values) = (ffi::output(keys, "keys")?, ffi::output(values, "values")?);
            let place = store(kv)?.target(layer, rows)?;
            keys.write(place.as_ref().map_or(std::ptr::null_mut(), |place| place.keys.data().cast()));
            values.write(place.as_ref().map_or(std::ptr::null_mut(), |place| place.values.data().cast()));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn attend(context: *mut abi::Context, request: *const abi::KvAttention) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header; the stores are checked to be distinct before they are borrowed.
    unsafe {
        with_context(context, |context| {
            let raw = ffi::sized(request, "the KV request")?;
            let listed = ffi::slice(raw.sequences, raw.sequence_count, "the sequences")?;
            let distinct = listed.iter().enumerate().all(|(i, one)| listed[..i].iter().all(|other| other.kv != one.kv));
            ensure!(distinct, InvalidArgument, "two sequences name one KV store; give each a fork");
            let sequence = |raw: &abi::KvSequence| {
                let writes = ffi::slice(raw.writes, raw.write_count, "the writes")?;
                let reads = ffi::slice(raw.reads, raw.read_count, "the reads")?;
                Ok(KvSequence { kv: store(raw.kv)?, tokens: raw.tokens, queries: raw.queries, writes, reads })
            };
            let sequences = listed.iter().map(sequence).collect::<Result<Vec<_>>>()?;
            let attention = |queries: Tensor| {
                ensure!(queries.rank() == 3, InvalidArgument, "queries {queries:?} are not [count, heads, head size]");
                let plain = Attention::new(queries, Vec::new(), Tensor::from_abi(&raw.out)?);
                Ok(Attention {
                    ranges: Tensor::from_optional_abi(&raw.ranges)?,
                    scale: raw.scale,
                    approximate: raw.approximate != 0,
                    out_scales: Tensor::from_optional_abi(&raw.out_scales)?,
                    ..plain
                })
            };
            let attention = Tensor::from_optional_abi(&raw.queries)?.map(attention).transpose()?;
            let transform = raw.transform_keys.map(|transform| {
                move |sequence, row, stored: &Tensor, out: &Tensor| {
                    take_error(transform(raw.user, context.as_abi(), sequence, row, &stored.to_abi(), &out.to_abi()))
                }
            });
            let new = Extent::new(Tensor::from_abi(&raw.keys)?, Tensor::from_abi(&raw.values)?);
            let transform = transform.as_ref().map(|transform| transform as KeyTransform);
            let request = KvAttention { layer: raw.layer, new, sequences, attention, transform };
            if raw.splitting.is_null() {
                return request.run(context);
            }
            with_splitting(context, raw.splitting, listed.len(), |splitting| request.run_split(context, splitting))
        })
    }
}

pub unsafe extern "C" fn truncate(context: *mut abi::Context, kv: *mut abi::Kv, rows: usize) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            context.forbid_recording("a truncation").and_then(|()| store(kv)?.truncate(rows))
        })
    }
}

pub unsafe extern "C" fn read(
    context: *mut abi::Context,
    kv: *mut abi::Kv,
    layer: usize,
    rows: abi::Span,
    keys: *const abi::Tensor,
    values: *const abi::Tensor,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            store(kv)?.read(context, layer, rows, &Extent::new(tensor(keys)?, tensor(values)?))
        })
    }
}

pub unsafe extern "C" fn broadcast(
    context: *mut abi::Context,
    kv: *mut abi::Kv,
    group: *const abi::Group,
    from: usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| store(kv)?.broadcast(context, *ffi::reference(group, "the group")?, from))
    }
}

pub unsafe extern "C" fn release(kv: *mut abi::Kv) {
    // SAFETY: `create` or `fork` made it.
    unsafe { super::release::<Kv, _>(kv) }
}

pub unsafe extern "C" fn find_prefix(
    context: *mut abi::Context,
    labels: *const u64,
    count: usize,
    held: usize,
    fork: *mut *mut abi::Kv,
    rows: *mut usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let (fork, rows) = (ffi::output(fork, "fork")?, ffi::output(rows, "rows")?);
            let found = Kv::find_prefix(context, ffi::slice(labels, count, "the labels")?, held)?;
            rows.write(found.as_ref().map_or(0, |(_, rows)| *rows));
            fork.write(found.map_or(std::ptr::null_mut(), |(kv, _)| give(kv)));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn store_prefix(
    context: *mut abi::Context,
    labels: *const u64,
    count: usize,
    kv: *mut abi::Kv,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| store(kv)?.share_prefix(context, ffi::slice(labels, count, "the labels")?))
    }
}
