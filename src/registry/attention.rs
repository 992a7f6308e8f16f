//! Routing attention requests to backends, and keeping their plans.

use super::{Backend, Registry, entry};
use crate::context::Context;
use crate::lock;
use rillet_abi as abi;
use rillet_base::{Attention, Dtype, ErrorKind, Result, bail, ensure, unknown_name};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// Prompts of ever new lengths would otherwise grow the table without end.
const MOST_PLANS: usize = 256;

struct Plan {
    backend: Backend,
    /// The backend's state. The lock keeps runs one at a time.
    state: Mutex<usize>,
    workspace_bytes: usize,
    recordable: bool,
}

impl Drop for Plan {
    fn drop(&mut self) {
        if let Some(release) = self.backend.table.plan_release {
            // SAFETY: the backend made this state, and it is released once.
            unsafe { release(*lock(&self.state) as _) };
        }
    }
}

#[derive(Default)]
struct Plans {
    /// Each with the time of its last use.
    by_form: HashMap<Vec<isize>, (Arc<Plan>, u64)>,
    clock: u64,
}

pub struct Router {
    backends: Vec<Backend>,
    preferred: Option<String>,
    plans: Mutex<Plans>,
}

/// All of a request but its addresses and its scale.
fn form_of(request: &Attention) -> Vec<isize> {
    let mut form = vec![request.extents.len() as isize];
    for tensor in request.tensors() {
        form.push(tensor.map_or(-1, |tensor| tensor.dtype() as isize));
        if let Some(tensor) = tensor {
            form.push(tensor.data().addr() as isize % 16);
            form.extend(tensor.shape().iter().map(|side| *side as isize).chain(tensor.strides().iter().copied()));
        }
    }
    let spans = request.sequences.iter().flat_map(|sequence| [sequence.queries, sequence.extents]);
    form.extend(spans.flat_map(|span| [span.start as isize, span.count as isize]));
    form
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
            plans: Mutex::default(),
        })
    }

    pub fn release_plans(&self) {
        lock(&self.plans).by_form.clear();
    }

    pub fn run(&self, context: &Context, request: &Attention) -> Result<()> {
        request.validate()?;
        context.queue.check_resident(request.tensors().flatten())?;
        if request.queries.elements() == 0 {
            return Ok(());
        }
        request.with_abi(|raw| {
            let plan = self.plan_for(context, request, raw)?;
            if context.is_recording() {
                ensure!(plan.recordable, Unsupported, "a graph cannot hold the {} backend", plan.backend.name);
                context.recorded.borrow_mut().push(plan.clone());
            }
            context.backends.borrow_mut().insert(plan.backend.name);
            let workspace = context.queue.scratch(Dtype::U8, &[plan.workspace_bytes])?;
            let (run, state) = (entry(plan.backend.table.run, "run")?, lock(&plan.state));
            // SAFETY: the backend's own state, a request of the planned form, and the workspace that it asked for.
            unsafe { crate::host::take_error(run(context.as_abi(), *state as _, raw, workspace.data().cast())) }
        })
    }

    fn plan_for(&self, context: &Context, request: &Attention, raw: &abi::Attention) -> Result<Arc<Plan>> {
        let form = form_of(request);
        {
            let Plans { by_form, clock } = &mut *lock(&self.plans);
            *clock += 1;
            if let Some((plan, used)) = by_form.get_mut(&form) {
                *used = *clock;
                return Ok(plan.clone());
            }
        }
        // Planning can take a second, so other threads go on meanwhile.
        let plan = Arc::new(self.choose(context, request, raw)?);
        let Plans { by_form, clock } = &mut *lock(&self.plans);
        if by_form.len() >= MOST_PLANS {
            let oldest = by_form.values().map(|(_, used)| *used).min();
            by_form.retain(|_, (_, used)| Some(*used) != oldest);
        }
        by_form.insert(form, (plan.clone(), *clock));
        Ok(plan)
    }

    fn choose(&self, context: &Context, request: &Attention, raw: &abi::Attention) -> Result<Plan> {
        // SAFETY: a plugin's entry, given a checked request.
        let score = |backend: &Backend| backend.table.score.map_or(0, |score| unsafe { score(context.as_abi(), raw) });
        let mut able: Vec<_> =
            self.backends.iter().map(|backend| (score(backend), *backend)).filter(|(score, _)| *score > 0).collect();
        able.sort_by_key(|(score, backend)| {
            std::cmp::Reverse((self.preferred.as_deref() == Some(backend.name), *score))
        });
        let keys: usize = request.extents.iter().map(rillet_base::Extent::rows).sum();
        let what = format!("attention of {:?} over {keys} keys", request.queries);
        for (_, backend) in able {
            let mut plan = abi::AttentionPlan { size: size_of::<abi::AttentionPlan>(), ..Default::default() };
            let make = entry(backend.table.plan, "plan")?;
            // SAFETY: as above, with a place for the plan.
            match unsafe { crate::host::take_error(make(context.as_abi(), raw, &mut plan)) } {
                Ok(()) => {
                    context.runtime.log(abi::LOG_DEBUG, &format!("{what} runs on `{}`", backend.name));
                    let (state, recordable) = (Mutex::new(plan.state as usize), plan.recordable != 0);
                    return Ok(Plan { backend, state, workspace_bytes: plan.workspace_bytes, recordable });
                }
                Err(error) if error.kind == ErrorKind::Unsupported => {
                    context.runtime.log(abi::LOG_INFO, &format!("`{}` passed on {what}: {error}", backend.name));
                }
                Err(error) => return Err(error),
            }
        }
        bail!(
            NotFound,
            "no backend can run {what}; install the attention plugins.{}",
            context.runtime.registry.problems()
        )
    }
}
