//! Sharing work among ranks. `rillet_plugin.h` documents the operations.

use crate::Context;
use crate::context::host_call;
use rillet_abi as abi;
use rillet_base::ffi::c_string;
use rillet_base::{Attention, Group, Result, Split, Tensor, catch_panic};
use std::ffi::c_void;
use std::ptr::{null, null_mut};

pub type MakeQueries<'a> = &'a dyn Fn(&Context) -> Result<()>;

/// `rillet_splitting`
#[derive(Clone, Copy)]
pub struct Splitting<'a> {
    pub splits: &'a [Split],
    pub channels: Option<usize>,
    pub make_queries: Option<MakeQueries<'a>>,
}

impl<'a> Splitting<'a> {
    pub fn new(splits: &'a [Split]) -> Self {
        Self { splits, channels: None, make_queries: None }
    }

    /// Lends the C form to `body`.
    pub(crate) fn with_abi<T>(
        &self,
        context: &Context,
        sequences: usize,
        body: impl FnOnce(*const abi::Splitting) -> T,
    ) -> T {
        unsafe extern "C" fn call(user: *mut c_void, context: *mut abi::Context) -> *mut abi::Error {
            // SAFETY: `user` is the function, which outlives the request.
            unsafe { Context::guard(context, *user.cast::<MakeQueries>()) }
        }
        let ranks = context.layout().sequence.count;
        let fits = |split: &Split| split.queries.runs.len() == ranks && split.keys.runs.len() == ranks;
        assert!(
            self.splits.len() == sequences && self.splits.iter().all(fits),
            "a split for each sequence, with a run for each rank"
        );
        let splits: Vec<_> = self.splits.iter().map(Split::to_abi).collect();
        body(&abi::Splitting {
            size: size_of::<abi::Splitting>(),
            splits: splits.as_ptr(),
            channels: self.channels.unwrap_or(0),
            make_queries: self.make_queries.map(|_| call as _),
            user: self.make_queries.as_ref().map_or(null_mut(), |make| std::ptr::from_ref(make).cast_mut().cast()),
        })
    }
}

/// A gather that goes on beside the context's work, until this is finished or dropped.
#[must_use]
pub struct Gathering<'a> {
    context: &'a Context,
    whole: Option<Tensor>,
}

impl Gathering<'_> {
    pub fn finish(mut self) -> Result<Tensor> {
        let whole = self.whole.take().expect("it is finished once");
        // SAFETY: the current context.
        unsafe { host_call!(self.context.host, ranks_finish(self.context.raw)) }.map(|()| whole)
    }
}

impl Drop for Gathering<'_> {
    fn drop(&mut self) {
        if let Some(whole) = self.whole.take() {
            let _ = Gathering { context: self.context, whole: Some(whole) }.finish();
        }
    }
}

impl Context {
    /// Call it as the model loads, before anything asks for the layout. `size` is filled in.
    pub fn arrange(&self, model: abi::Divisible) -> Result<()> {
        // SAFETY: a live struct.
        unsafe {
            host_call!(
                self.host,
                ranks_arrange(self.raw, &abi::Divisible { size: size_of::<abi::Divisible>(), ..model })
            )
        }
    }

    pub fn layout(&self) -> abi::RanksLayout {
        // SAFETY: zeros are a valid layout, and its size is set.
        unsafe {
            let mut layout = abi::RanksLayout { size: size_of::<abi::RanksLayout>(), ..std::mem::zeroed() };
            host_call!(self.host, ranks_layout(self.raw, &mut layout)).expect("the core knows this size");
            layout
        }
    }

    /// Each member has filled a run of the first axis, and `runs` has their lengths.
    pub fn start_gather(&self, group: Group, whole: &Tensor, runs: &[usize]) -> Result<Gathering<'_>> {
        assert_eq!(runs.len(), group.count, "a run for each member");
        let gathering = Gathering { context: self, whole: Some(whole.clone()) };
        // SAFETY: a tensor that the access has checked, and which is kept until the gather is finished. On the host the
        // gather is over when this call returns.
        let start = || unsafe { host_call!(self.host, ranks_gather(self.raw, &group, &whole.to_abi(), runs.as_ptr())) };
        self.access().writes([whole]).run(start).map(|()| gathering)
    }

    pub fn gather(&self, group: Group, whole: &Tensor, runs: &[usize]) -> Result<()> {
        if group.count == 1 { Ok(()) } else { self.start_gather(group, whole, runs)?.finish().map(drop) }
    }

    /// Gives every member the dense tensor of member `from`.
    pub fn broadcast(&self, group: Group, tensor: &Tensor, from: usize) -> Result<()> {
        let runs: Vec<_> = (0..group.count).map(|member| if member == from { tensor.elements() } else { 0 }).collect();
        self.gather(group, &tensor.reshape(&[tensor.elements()]), &runs)
    }

    /// Adds the members' `parts` to `out`; with `runs`, only this member's run of them.
    pub fn sum_into(&self, group: Group, parts: &Tensor, runs: Option<&[usize]>, out: &Tensor) -> Result<()> {
        assert!(runs.is_none_or(|runs| runs.len() == group.count), "a run for each member");
        // SAFETY: the access has checked the tensors, and the core checks their shapes.
        self.access().reads([parts]).writes([out]).run(|| unsafe {
            host_call!(
                self.host,
                ranks_sum(self.raw, &group, &parts.to_abi(), runs.map_or(null(), <[_]>::as_ptr), &out.to_abi())
            )
        })
    }

    pub fn attend_split(&self, request: &Attention, splitting: Splitting) -> Result<()> {
        let attend = |splitting| {
            // SAFETY: the access has checked the tensors, and the core checks their shapes.
            request.with_abi(|raw| unsafe { host_call!(self.host, attend_split(self.raw, raw, splitting)) })
        };
        let made_queries = splitting.make_queries.map(|_| &request.queries);
        let access = self.attention_access(request)?.writes(made_queries);
        access.run(|| splitting.with_abi(self, request.sequences.len(), attend))
    }

    /// `body` takes the `ncclComm_t` of all the ranks and its `CUstream`, and makes one call or one group.
    pub fn with_communicator(&self, body: impl Fn(*mut c_void, *mut c_void) -> Result<()>) -> Result<()> {
        type Guarded<'a> = &'a dyn Fn(*mut c_void, *mut c_void) -> *mut abi::Error;
        unsafe extern "C" fn call(
            user: *mut c_void,
            communicator: *mut c_void,
            stream: *mut c_void,
        ) -> *mut abi::Error {
            // SAFETY: `user` is the closure below, which outlives `ranks_lend`.
            unsafe { (*user.cast::<Guarded>())(communicator, stream) }
        }
        let mut guarded: Guarded = &|communicator, stream| match catch_panic(|| body(communicator, stream)) {
            Ok(()) => null_mut(),
            // SAFETY: a code and a string.
            Err(error) => unsafe { (self.host.0.error_create)(error.kind as i32, c_string(&error.message).as_ptr()) },
        };
        // SAFETY: a callback with its own data.
        unsafe { host_call!(self.host, ranks_lend(self.raw, call, (&raw mut guarded).cast())) }
    }
}
