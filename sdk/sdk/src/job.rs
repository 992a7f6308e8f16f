//! Work that goes on beside an object's calls.

use crate::Context;
use crate::context::{Held, host_call};
use rillet_abi as abi;
use rillet_base::{Result, error, lock};
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

type Body = Box<dyn Fn(&Context) -> Result<()> + Send + Sync>;

/// Dropping it cancels the work, and waits for it to stop.
pub struct Job<T> {
    /// First, so that the work has stopped when its body goes.
    job: Held<abi::Job>,
    _body: Arc<Body>,
    result: Arc<Mutex<Option<T>>>,
}

impl<T: Send + 'static> Job<T> {
    /// Runs `work` on a thread and a context of its own. Its result should hold no device memory.
    pub fn start(context: &Context, work: impl Fn(&Context) -> Result<T> + Send + Sync + 'static) -> Result<Self> {
        unsafe extern "C" fn call(user: *mut c_void, context: *mut abi::Context) -> *mut abi::Error {
            // SAFETY: `user` is the body, which outlives the job.
            unsafe { Context::guard(context, &*user.cast::<Body>()) }
        }
        let (result, mut raw) = (Arc::new(Mutex::new(None)), std::ptr::null_mut());
        let slot = result.clone();
        let body: Arc<Body> = Arc::new(Box::new(move |context| work(context).map(|value| *lock(&slot) = Some(value))));
        // SAFETY: a callback that any thread may run, with its own data, and a place for the job.
        unsafe {
            host_call!(context.host, job_start(context.raw, call, Arc::as_ptr(&body).cast_mut().cast(), &mut raw))
        }?;
        Ok(Self { job: Held { raw, release: context.host.0.job_release }, _body: body, result })
    }

    /// Gives the result, once. After a cancelled wait the work goes on.
    pub fn wait(&mut self, context: &Context) -> Result<T> {
        // SAFETY: our job.
        unsafe { host_call!(context.host, job_wait(context.raw, self.job.raw)) }?;
        lock(&self.result).take().ok_or_else(|| error!(Internal, "a job gave nothing"))
    }
}
