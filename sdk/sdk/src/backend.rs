//! Attention backends, and the C table that leads to one.

use crate::Context;
use rillet_abi as abi;
use rillet_base::{Access, Attention, Dtype, Extent, Packed, Permission, Result, Tensor, bail, catch_panic, error};
use std::ffi::{CStr, c_void};

pub struct Plan<State> {
    pub state: State,
    pub workspace_bytes: usize,
}

/// A value of the type is the state of one plan. `rillet_attention_backend` documents the functions.
pub trait AttentionBackend: Send + Sized + 'static {
    const NAME: &'static CStr;
    const WRITES_FP8: bool = false;
    const WRITES_INT8: bool = false;
    /// If not 0, the packed form is a sequence of equal tiles of this many rows, and `pack` changes only the tiles of its rows.
    const PACKED_TILE_ROWS: usize = 0;

    fn score(context: &Context, request: &Attention) -> u32;
    fn plan(context: &Context, request: &Attention) -> Result<Plan<Self>>;
    /// `workspace` is the planned number of bytes.
    fn run(&mut self, context: &Context, request: &Attention, workspace: &Tensor) -> Result<()>;

    fn packed_bytes(_context: &Context, _rows: usize, _heads: usize, _head_size: usize) -> usize {
        0
    }

    fn pack(_context: &Context, _new: &Extent, _to: Packed) -> Result<()> {
        bail!(Unsupported, "this backend packs nothing")
    }
}

/// Scoring and planning may look at a request's shapes, and not at its elements.
const SHAPES: [Permission; 2] = [Permission::ShapeOnly; 2];

#[doc(hidden)]
pub const fn backend_table<B: AttentionBackend>() -> abi::AttentionBackend {
    unsafe extern "C" fn score<B: AttentionBackend>(context: *mut abi::Context, request: *const abi::Attention) -> u32 {
        // SAFETY: the core passes its context and a checked request.
        unsafe {
            Context::guard_or(context, 0, |context| Ok(B::score(context, &context.borrow_attention(request, SHAPES)?)))
        }
    }

    unsafe extern "C" fn plan<B: AttentionBackend>(
        context: *mut abi::Context,
        request: *const abi::Attention,
        out: *mut abi::AttentionPlan,
    ) -> *mut abi::Error {
        // SAFETY: as above, with a place for the plan.
        unsafe {
            Context::guard(context, |context| {
                let plan = B::plan(context, &context.borrow_attention(request, SHAPES)?)?;
                (*out).workspace_bytes = plan.workspace_bytes;
                (*out).state = Box::into_raw(Box::new(plan)).cast();
                Ok(())
            })
        }
    }

    unsafe extern "C" fn run<B: AttentionBackend>(
        context: *mut abi::Context,
        state: *mut c_void,
        request: *const abi::Attention,
        workspace: *mut c_void,
    ) -> *mut abi::Error {
        // SAFETY: `state` is what `plan` boxed, run by one thread at a time with the workspace that it asked for.
        unsafe {
            Context::guard(context, |context| {
                let plan = &mut *state.cast::<Plan<B>>();
                let workspace = context.tensor(std::ptr::null_mut(), workspace, Dtype::U8, &[plan.workspace_bytes]);
                let workspace = context.loans.lend(workspace, Permission::Write);
                let request = context.borrow_attention(request, [Permission::Read, Permission::Write])?;
                // Taken once here, the two locks spare the backend's threads from taking them for each row.
                let access = Access::new().reads([&request.queries]).writes([&request.out]);
                access.run(|| plan.state.run(context, &request, &workspace))
            })
        }
    }

    unsafe extern "C" fn release<B: AttentionBackend>(state: *mut c_void) {
        // SAFETY: what `plan` boxed, released once.
        let plan = unsafe { Box::from_raw(state.cast::<Plan<B>>()) };
        let _ = catch_panic(|| {
            drop(plan);
            Ok(())
        });
    }

    unsafe extern "C" fn packed_bytes<B: AttentionBackend>(
        context: *mut abi::Context,
        rows: usize,
        heads: usize,
        head_size: usize,
    ) -> usize {
        // SAFETY: the core passes its context.
        unsafe { Context::guard_or(context, 0, |context| Ok(B::packed_bytes(context, rows, heads, head_size))) }
    }
    unsafe extern "C" fn pack<B: AttentionBackend>(
        context: *mut abi::Context,
        extent: *const abi::Extent,
    ) -> *mut abi::Error {
        // SAFETY: the core passes its context and a checked extent.
        unsafe {
            Context::guard(context, |context| {
                let mut new = Extent::from_abi(&*extent)?;
                let to = new.packed.take().ok_or_else(|| error!(InvalidArgument, "there is no place to pack into"))?;
                B::pack(context, &context.loans.lend_extent(new, Permission::Read), to)
            })
        }
    }
    abi::AttentionBackend {
        size: size_of::<abi::AttentionBackend>(),
        name: B::NAME.as_ptr(),
        score: Some(score::<B>),
        plan: Some(plan::<B>),
        run: Some(run::<B>),
        plan_release: Some(release::<B>),
        writes_fp8: B::WRITES_FP8 as u32,
        packed_bytes: Some(packed_bytes::<B>),
        pack: Some(pack::<B>),
        packed_tile_rows: B::PACKED_TILE_ROWS,
        writes_int8: B::WRITES_INT8 as u64,
    }
}
