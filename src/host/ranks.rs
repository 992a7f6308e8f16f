//! Layouts and collectives.

use super::{take_error, tensor, with_context};
use crate::attention::{Splitting, attend_split};
use crate::collectives;
use crate::context::Context;
use rillet_abi as abi;
use rillet_base::{Attention, Result, Split, ffi};
use std::ffi::c_void;

pub unsafe extern "C" fn arrange(context: *mut abi::Context, divisible: *const abi::Divisible) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { with_context(context, |context| context.arrange(&ffi::growable(divisible, "rillet_divisible")?)) }
}

pub unsafe extern "C" fn layout(context: *mut abi::Context, layout: *mut abi::RanksLayout) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header, and `growable` has accepted the layout.
    unsafe {
        with_context(context, |context| {
            ffi::growable(layout, "rillet_ranks_layout")?;
            ffi::write_back(layout, &context.layout().to_abi());
            Ok(())
        })
    }
}

pub unsafe extern "C" fn gather(
    context: *mut abi::Context,
    group: *const abi::Group,
    whole: *const abi::Tensor,
    runs: *const usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let group = *ffi::reference(group, "the group")?;
            collectives::all_gather(context, group, &tensor(whole)?, ffi::slice(runs, group.count, "the runs")?)
        })
    }
}

pub unsafe extern "C" fn finish(context: *mut abi::Context) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { with_context(context, collectives::finish) }
}

pub unsafe extern "C" fn sum(
    context: *mut abi::Context,
    group: *const abi::Group,
    parts: *const abi::Tensor,
    runs: *const usize,
    out: *const abi::Tensor,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let group = *ffi::reference(group, "the group")?;
            let runs = (!runs.is_null()).then(|| ffi::slice(runs, group.count, "the runs")).transpose()?;
            collectives::reduce(context, group, &tensor(parts)?, runs, &tensor(out)?)
        })
    }
}

pub unsafe extern "C" fn lend(
    context: *mut abi::Context,
    body: unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void) -> *mut abi::Error,
    user: *mut c_void,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            context.world()?.lend(&context.queue, |comm, stream| take_error(body(user, comm, stream)))
        })
    }
}

/// Lends `body` the splitting of a request with this many sequences.
pub(super) unsafe fn with_splitting(
    context: &Context,
    raw: *const abi::Splitting,
    sequences: usize,
    body: impl FnOnce(&Splitting) -> Result<()>,
) -> Result<()> {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        let (raw, ranks) = (ffi::sized(raw, "the splitting")?, context.layout().sequence().count);
        let splits = ffi::slice(raw.splits, sequences, "the splits")?.iter().map(|split| Split::from_abi(split, ranks));
        body(&Splitting {
            splits: splits.collect::<Result<_>>()?,
            channels: Some(raw.channels).filter(|channels| *channels > 0),
            make_queries: &|| raw.make_queries.map_or(Ok(()), |make| take_error(make(raw.user, context.as_abi()))),
        })
    }
}

pub unsafe extern "C" fn attend(
    context: *mut abi::Context,
    request: *const abi::Attention,
    splitting: *const abi::Splitting,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let request = Attention::from_abi(request)?;
            with_splitting(context, splitting, request.sequences.len(), |splitting| {
                attend_split(context, &request, splitting)
            })
        })
    }
}
