//! Routing attention requests to backends, and keeping their plans.

use crate::context::Context;
use crate::ffi::error::take_error;
use crate::loader::{Backend, Registry, entry};
use crate::lock;
use rillet_abi as abi;
use rillet_base::{Attention, Dtype, ErrorKind, Extent, Lru, Result, Tensor, bail, unknown_name};
use std::sync::{Arc, Mutex};

/// Prompts of ever new lengths would otherwise grow the table without end.
const MOST_PLANS: usize = 256;

struct BackendPlan {
    backend: Backend,
    /// The backend's state. The lock keeps runs one at a time.
    state: Mutex<usize>,
    workspace_bytes: usize,

    /// Whether the backend writes a wide output in place of the quantised one.
    widens: bool,
}

impl Drop for BackendPlan {
    fn drop(&mut self) {
        if let Some(release) = self.backend.table.plan_release {
            // SAFETY: the backend made this state, and it is released once.
            unsafe { release(*lock(&self.state) as _) };
        }
    }
}

pub struct Router {
    backends: Vec<Backend>,
    preferred: Option<String>,
    /// The latest plans, by the signature of their request.
    plans: Mutex<Lru<Vec<isize>, Arc<BackendPlan>>>,
    /// Sentences for the error that no backend can run a request.
    skipped_plugins: String,
}

/// The bytes that `tokens` take in a backend's own 8-bit form, or 0 if it has none for these heads.
pub fn packed_bytes(context: &Context, backend: Backend, tokens: usize, heads: usize, head_size: usize) -> usize {
    // SAFETY: a plugin's entry, given a live context.
    backend.table.packed_bytes.map_or(0, |measure| unsafe { measure(context.as_abi(), tokens, heads, head_size) })
}

/// Quantises an extent's keys and values into its `packed` place.
pub fn pack(context: &Context, backend: Backend, extent: &Extent) -> Result<()> {
    let pack = entry(backend.table.pack, "pack")?;
    // SAFETY: a plugin's entry, given real tensors and a place in memory of the size that it asked for.
    unsafe { take_error(pack(context.as_abi(), &extent.to_abi())) }
}

/// The request with scratch in place of its quantised output.
fn widened(context: &Context, request: &Attention) -> Result<Attention> {
    let out = context.queue.scratch(context.precision.dtype, request.out.shape())?;
    Ok(Attention { out, out_scales: None, ..request.clone() })
}

/// Fills the request's quantised output, if it has one, from dense floats of the same shape.
pub(super) fn quantize_output(context: &Context, wide: &Tensor, request: &Attention) -> Result<()> {
    let Some(scales) = request.out_scales.as_ref().filter(|scales| scales.elements() > 0) else { return Ok(()) };
    let [from, to] = [wide, &request.out].map(|x| x.reshape(&[x.shape()[0], x.elements() / x.shape()[0]]));
    match to.dtype() {
        Dtype::I8 => context.queue.quantize_groups(&from, &to, scales),
        _ => context.queue.quantize_rows(&from, &to, scales),
    }
}

/// Everything about a request that a backend may plan by: all but its addresses and the size of its scale.
fn signature_of(request: &Attention) -> Vec<isize> {
    let mut signature = vec![request.extents.len() as isize, request.approximate.into(), (request.scale > 0.0).into()];
    signature.extend(request.extents.iter().map(|extent| isize::from(extent.packed.is_some())));
    for tensor in request.tensors() {
        signature.push(tensor.map_or(-1, |tensor| tensor.dtype() as isize));
        if let Some(tensor) = tensor {
            signature.push(tensor.data().addr() as isize % 16);
            signature.extend(tensor.shape().iter().map(|side| *side as isize).chain(tensor.strides().iter().copied()));
        }
    }
    let spans = request.sequences.iter().flat_map(|sequence| [sequence.queries, sequence.extents]);
    signature.extend(spans.flat_map(|span| [span.start as isize, span.count as isize]));
    signature
}

impl Router {
    pub fn new(registry: &Registry, preferred: Option<&str>) -> Result<Self> {
        let names = || registry.backends.iter().map(|backend| backend.name);
        if let Some(name) = preferred.filter(|name| names().all(|known| known != *name)) {
            let mut error = unknown_name("attention backend", name, names());
            error.message += &registry.problems();
            return Err(error);
        }
        Ok(Self {
            backends: registry.backends.clone(),
            preferred: preferred.map(str::to_owned),
            plans: Mutex::new(Lru::new(MOST_PLANS)),
            skipped_plugins: registry.problems(),
        })
    }

    /// The router of a context's runtime.
    pub fn of(context: &Context) -> &Self {
        context.services.get()
    }

    /// The backend in whose own form keys of this shape are kept, if any. One that the user named is never passed over.
    pub fn packer(&self, context: &Context, heads: usize, head_size: usize) -> Option<Backend> {
        let allowed = |backend: &&Backend| self.preferred.as_deref().is_none_or(|name| name == backend.name);
        self.backends
            .iter()
            .filter(allowed)
            .find(|backend| packed_bytes(context, **backend, 1, heads, head_size) > 0)
            .copied()
    }

    /// Runs a request on the backend that the user named, else on the one that scores it highest.
    pub fn attend(&self, context: &Context, request: &Attention) -> Result<()> {
        request.validate()?;
        context.queue.check_resident(request.tensors().flatten())?;
        if request.queries.elements() == 0 {
            return Ok(());
        }
        let plan = self.plan_for(context, request)?;
        if context.is_recording() {
            context.recorded.borrow_mut().push(plan.clone());
        }
        context.backends.borrow_mut().insert(plan.backend.name);
        let wide = plan.widens.then(|| widened(context, request)).transpose()?;
        let workspace = context.queue.scratch(Dtype::U8, &[plan.workspace_bytes])?;
        let (run, state) = (entry(plan.backend.table.run, "run")?, lock(&plan.state));
        wide.as_ref().unwrap_or(request).with_abi(|raw| {
            // SAFETY: the backend's own state, a request of the planned form, and the workspace that it asked for.
            unsafe { take_error(run(context.as_abi(), *state as _, raw, workspace.data().cast())) }
        })?;
        wide.map_or(Ok(()), |wide| quantize_output(context, &wide.out, request))
    }

    fn plan_for(&self, context: &Context, request: &Attention) -> Result<Arc<BackendPlan>> {
        let mut signature = signature_of(request);
        // A backend may score and plan by these.
        signature.extend([context.precision.dtype as isize, context.precision.fp8_parts as isize]);
        if let Some(plan) = lock(&self.plans).get(&signature) {
            return Ok(plan.clone());
        }
        // Planning can take a second, so other threads go on meanwhile.
        let plan = Arc::new(self.choose(context, request)?);
        lock(&self.plans).insert(signature, plan.clone());
        Ok(plan)
    }

    fn choose(&self, context: &Context, request: &Attention) -> Result<BackendPlan> {
        let wide = request.out_scales.as_ref().map(|_| widened(context, request)).transpose()?;
        let wide_for = |Backend { table, .. }: &Backend| {
            let writes = if request.out.dtype() == Dtype::I8 { table.writes_int8 } else { table.writes_fp8.into() };
            wide.as_ref().filter(|_| writes == 0)
        };
        let packer = request
            .is_packed()
            .then(|| self.packer(context, request.extents[0].keys.shape()[1], request.queries.shape()[2]));
        let score = |backend: &Backend| {
            let can_read = packer.is_none_or(|packer| packer.is_some_and(|packer| packer.name == backend.name));
            let Some(score) = backend.table.score.filter(|_| can_read) else { return 0 };
            // SAFETY: a plugin's entry, given a checked request.
            wide_for(backend).unwrap_or(request).with_abi(|raw| unsafe { score(context.as_abi(), raw) })
        };
        let mut able: Vec<_> =
            self.backends.iter().map(|backend| (score(backend), *backend)).filter(|(score, _)| *score > 0).collect();
        able.sort_by_key(|(score, backend)| {
            std::cmp::Reverse((self.preferred.as_deref() == Some(backend.name), *score))
        });
        let keys: usize = request.extents.iter().map(Extent::rows).sum();
        let what = format!("attention of {:?} over {keys} keys", request.queries);
        for (_, backend) in able {
            let mut plan = abi::AttentionPlan { size: size_of::<abi::AttentionPlan>(), ..Default::default() };
            let make = entry(backend.table.plan, "plan")?;
            // SAFETY: as above, with a place for the plan.
            let make = |raw: &abi::Attention| unsafe { take_error(make(context.as_abi(), raw, &mut plan)) };
            match wide_for(&backend).unwrap_or(request).with_abi(make) {
                Ok(()) => {
                    context.reporter.log(abi::LOG_DEBUG, &format!("{what} runs on `{}`", backend.name));
                    let state = Mutex::new(plan.state as usize);
                    return Ok(BackendPlan {
                        backend,
                        state,
                        workspace_bytes: plan.workspace_bytes,
                        widens: wide_for(&backend).is_some(),
                    });
                }
                Err(error) if error.kind == ErrorKind::Unsupported => {
                    context.reporter.log(abi::LOG_INFO, &format!("`{}` passed on {what}: {error}", backend.name));
                }
                Err(error) => return Err(error),
            }
        }
        bail!(NotFound, "no backend can run {what}; install the attention plugins.{}", self.skipped_plugins)
    }
}
