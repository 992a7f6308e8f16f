//! Stepping many samplers at once. The family does their shared work ahead; then each takes its own step, so that a
//! failure or a cancel is one sampler's alone.

use super::Sampler;
use super::sampler::{Loan, begin_step};
use super::stateful::State;
use crate::context::Context;
use crate::transport::World;
use rillet_abi as abi;
use rillet_base::{Result, ensure};
use std::sync::{Arc, MutexGuard};

type Held<'a> = MutexGuard<'a, State<Loan>>;

pub fn step_batch(samplers: &[&Sampler]) -> Result<Vec<Result<abi::Step>>> {
    for (index, sampler) in samplers.iter().enumerate() {
        let repeated = samplers[..index].iter().any(|earlier| std::ptr::eq(*earlier, *sampler));
        ensure!(!repeated, InvalidArgument, "sampler {index} is in the batch twice");
    }
    let mut outcomes = vec![None; samplers.len()];
    while let Some(first) = outcomes.iter().position(Option::is_none) {
        let of_model = |index: &usize| Arc::ptr_eq(&samplers[*index].object.model, &samplers[first].object.model);
        let (indices, group): (Vec<_>, Vec<_>) =
            (first..samplers.len()).filter(of_model).map(|index| (index, samplers[index])).unzip();
        indices.into_iter().zip(step_group(&group)).for_each(|(index, outcome)| outcomes[index] = Some(outcome));
    }
    Ok(outcomes.into_iter().flatten().collect())
}

/// Steps samplers that all belong to one model.
fn step_group<'a>(samplers: &[&'a Sampler]) -> Vec<Result<abi::Step>> {
    let bound = samplers[0].object.model.runtime.device.bind();
    let turn = samplers[0].object.model.runtime.take_turn();
    let begin = |sampler: &&'a Sampler| -> Result<Held<'a>> {
        bound.as_ref().map_err(Clone::clone)?;
        turn.as_ref().map_err(Clone::clone)?;
        let mut state = sampler.object.hold()?;
        state.attempt(begin_step).map(|()| state)
    };
    let held: Vec<_> = samplers.iter().map(begin).collect();
    let able: Vec<_> = samplers
        .iter()
        .zip(&held)
        .filter_map(|(sampler, state)| Some((*sampler, &*state.as_ref().ok()?.context)))
        .collect();
    let ordered = prepare(&able);
    let finish = |(sampler, state): (&&Sampler, Result<Held>)| {
        state?.attempt(|state| ordered.clone().and_then(|()| sampler.finish_step(state)))
    };
    samplers.iter().zip(held).map(finish).collect()
}

/// Runs the pass that the samplers share. It fails only when their streams could not be ordered, or the ranks have stopped.
fn prepare(members: &[(&Sampler, &Context)]) -> Result<()> {
    let [(first, leader), followers @ ..] = members else { return Ok(()) };
    let Some(prepare) = first.table.prepare_batch.filter(|_| !followers.is_empty()) else { return Ok(()) };
    followers.iter().try_for_each(|(_, context)| leader.queue.follow(&context.queue))?;
    let raws: Vec<_> = members.iter().map(|(sampler, _)| sampler.object.raw()).collect();

    // SAFETY: a plugin's entry, given distinct objects of its own, which are all held.
    let outcome = leader.shielded(|| leader.call(|context| unsafe { prepare(context, raws.as_ptr(), raws.len()) }));

    leader.services.world.iter().try_for_each(World::check)?;
    if let Err(error) = outcome {
        leader.reporter.log(abi::LOG_WARNING, &format!("a batch's samplers step one by one: {error}"));
    }
    followers.iter().try_for_each(|(_, context)| context.queue.follow(&leader.queue))
}
