//! What samplers, decoders, encoders and caches have in common: a plugin's object, its context, one caller at a time, and the
//! memory of a failure.

use super::Model;
use super::inputs::{detached, with_inputs};
use crate::context::Context;
use crate::ffi::{Report, Reporter};
use crate::loader::entry;
use rillet_abi as abi;
use rillet_base::ffi::{self, c_string};
use rillet_base::{Error, Map, Result, bail, catch_panic, check_host_memory};
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

/// `Own` is what the core keeps for this kind of object.
pub struct Stateful<Own> {
    state: Mutex<State<Own>>,
    cancel: Arc<AtomicBool>,
    pub task: String,
    pub options: Map,
    raw: usize,
    pub(super) lifecycle: abi::Lifecycle,
    pub model: Arc<Model>,
}

pub struct State<Own> {
    /// Before `own`, so that its stream has drained when that memory goes.
    pub context: Box<Context>,
    pub own: Own,
    failure: Option<Error>,
}

/// Whether every rank makes the calls on an object with these options.
pub fn is_collective(kind: &str, options: &Map) -> bool {
    !["decoder", "encoder"].contains(&kind) || options.flag("across_ranks")
}

impl<Own: Default> Stateful<Own> {
    /// # Safety
    /// `lifecycle` comes from this model's family, for objects of this `kind`.
    pub unsafe fn create(
        model: &Arc<Model>,
        lifecycle: *const abi::Lifecycle,
        kind: &str,
        task: &str,
        given: &Map,
    ) -> Result<Self> {
        let collective = is_collective(kind, given);
        let _turn =
            collective.then(|| model.runtime.together(&format!("making a {kind} for `{task}`"), given)).transpose()?;
        let options = model.options_for(kind, task, given)?;
        // SAFETY: the caller's promise.
        let create = entry(unsafe { ffi::growable(lifecycle, "a lifecycle") }?.create, "create")?;
        let _bound = model.runtime.device.bind()?;
        let (context, mut raw) = (model.context(collective)?, std::ptr::null_mut());
        let mut made = false;
        let outcome = with_inputs(&context, model, &options.noting_given(given), |options| {
            let task = c_string(task);
            // SAFETY: a plugin's entry, given its own model and a place for the object.
            context.call(|context| unsafe { create(context, model.raw(), task.as_ptr(), options, &mut raw) })?;
            made = true;
            Ok(())
        });
        context.release_scratch();
        // An object that exists is adopted even when something failed afterwards, so that it is released.
        // SAFETY: the caller's promise, and `raw` is what that lifecycle made.
        let object = made.then(|| unsafe { Self::adopt(model, lifecycle, task, detached(&options), context, raw) });
        outcome.and_then(|()| object.expect("the plugin succeeded"))
    }

    /// # Safety
    /// `raw` is an object of `lifecycle` that nothing else owns.
    pub unsafe fn adopt(
        model: &Arc<Model>,
        lifecycle: *const abi::Lifecycle,
        task: &str,
        options: Map,
        context: Box<Context>,
        raw: *mut c_void,
    ) -> Result<Self> {
        Ok(Self {
            // SAFETY: the caller's promise.
            lifecycle: unsafe { ffi::growable(lifecycle, "a lifecycle") }?,
            cancel: context.cancel.clone(),
            state: Mutex::new(State { context, own: Own::default(), failure: None }),
            task: task.to_owned(),
            options,
            raw: raw as usize,
            model: model.clone(),
        })
    }
}

impl<Own> Stateful<Own> {
    pub fn raw(&self) -> *mut c_void {
        self.raw as _
    }

    /// Takes no lock, so it is safe beside any other call.
    pub fn cancel(&self) {
        self.cancel.store(true, Ordering::Relaxed);
    }

    pub fn hold(&self) -> Result<MutexGuard<'_, State<Own>>> {
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                bail!(Busy, "the object is in use, by another thread or by this one's caller")
            }
        }
    }

    /// Readies it for a thread of the library's. It no longer touches the caller's stream, and its reports go to the receiver.
    pub fn detach_from_caller(&self) -> Result<(Reporter, Receiver<Report>)> {
        let context = &mut self.hold()?.context;
        let (reporter, reports) = context.reporter.for_job();
        (context.reporter, context.queue.ignores_caller) = (reporter.clone(), true);
        Ok((reporter, reports))
    }

    /// Holds a healthy object whose work is all done.
    pub fn hold_settled(&self) -> Result<MutexGuard<'_, State<Own>>> {
        let mut state = self.hold()?;
        state.attempt(|state| state.context.queue.wait())?;
        Ok(state)
    }

    /// Runs `body` on a healthy object.
    pub fn enter<T>(&self, body: impl FnOnce(&mut State<Own>) -> Result<T>) -> Result<T> {
        let _bound = self.model.runtime.device.bind()?;
        self.hold()?.attempt(body)
    }

    /// Passes the task's checked `updates` to an entry of the plugin.
    pub fn update(
        &self,
        state: &State<Own>,
        kind: &str,
        given: &Map,
        entry: unsafe extern "C" fn(*mut abi::Context, *mut c_void, *const abi::Value) -> *mut abi::Error,
    ) -> Result<()> {
        let updates = self.model.family.schema.task(kind, &self.task)?.updates.check_given(given)?;
        with_inputs(&state.context, &self.model, &updates, |updates| {
            // SAFETY: a plugin's entry, given its own object.
            state.context.call_shielded(|context| unsafe { entry(context, self.raw(), updates) }).map(drop)
        })
    }

    pub fn describe(&self) -> Result<Map> {
        let (_bound, state) = (self.model.runtime.device.bind()?, self.hold()?);
        let ask = |describe: unsafe extern "C" fn(_, _) -> _| {
            // SAFETY: a plugin's entry, given its own object.
            state.context.call(|context| unsafe { describe(context, self.raw()) })
        };
        check_host_memory(self.options.host_bytes())?;
        let backends: Vec<&str> = state.context.backends.borrow().iter().copied().collect();
        let description = self.lifecycle.describe.map(ask).transpose()?.unwrap_or_default();
        // A family may have chosen other defaults than its schema's.
        let mut options = self.options.clone();
        options.0.extend(description.map("options").cloned().unwrap_or_default().0);
        Ok(description
            .with("task", self.task.as_str())
            .with("options", options)
            .with("attention_backends", backends)
            .with("warnings", state.context.reporter.warnings())
            .with("failure", state.failure.as_ref().map(|error| error.message.as_str())))
    }

    /// Also mends an object that has failed, and withdraws a cancel.
    pub fn reset(&self, reset_own: impl FnOnce(&mut Own)) -> Result<()> {
        let (_bound, mut state) = (self.model.runtime.device.bind()?, self.hold()?);
        let reset = entry(self.lifecycle.reset, "reset")?;
        if let Some(cuda) = &state.context.queue.cuda {
            cuda.stream.wait()?;
        }
        // SAFETY: a plugin's entry, given its own object.
        if let Err(error) = state.context.call_shielded(|context| unsafe { reset(context, self.raw()) }) {
            // Unless it was refused, it may have stopped halfway.
            if !error.kind.is_refusal() {
                state.failure = Some(error.clone());
            }
            return Err(error);
        }
        self.cancel.store(false, Ordering::Relaxed);
        state.context.queue.cuda.iter().for_each(|cuda| cuda.forget_raised());
        state.failure = None;
        state.context.history.add(b"reset");
        reset_own(&mut state.own);
        Ok(())
    }
}

impl<Own> State<Own> {
    pub fn attempt<T>(&mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if let Some(failure) = &self.failure {
            bail!(State, "an earlier call failed, so the object must be reset or released: {failure}");
        }
        let outcome = self.context.queue.raised().and_then(|()| catch_panic(|| body(self)));
        outcome.as_ref().err().into_iter().for_each(|error| self.context.note_failure(error));
        self.failure = outcome.as_ref().err().filter(|error| error.kind.spoils_state()).cloned();
        outcome
    }
}

impl<Own> Drop for Stateful<Own> {
    fn drop(&mut self) {
        let (_bound, state) = (self.model.runtime.device.bind(), crate::lock(&self.state));
        // Memory that another context allocated is about to be freed in that one's order.
        let _ = state.context.queue.wait();
        if let Some(release) = self.lifecycle.release {
            // SAFETY: released once, before its model.
            unsafe { release(state.context.as_abi(), self.raw()) };
        }
    }
}
