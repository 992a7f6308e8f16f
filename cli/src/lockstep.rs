//! Samplers that every rank steps alike, for commands in which only rank 0 learns what to run. It sends the other ranks
//! each call just before it makes that call itself.

use crate::conversation::SamplerArguments;
use anyhow::{Context, Result, ensure};
use rillet_rs::{Data, Error, Model, Sampler, Step, Tensor, abi};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::rc::Rc;

/// A line of JSON. The bytes of any images follow it.
#[derive(Deserialize, Serialize)]
enum Call {
    Create { id: u64, arguments: SamplerArguments, image_shapes: Vec<Vec<usize>> },
    Step(Vec<u64>),
    Release(u64),
}

/// Rank 0's side.
pub struct Leader {
    pub model: Model,
    followers: Rc<Followers>,
    created: u64,
}

struct Followers(Vec<TcpStream>);

/// A sampler that every rank has. Only [`Leader::step`] may step it.
pub struct SharedSampler {
    pub sampler: Sampler,
    id: u64,
    followers: Rc<Followers>,
}

impl Followers {
    fn send(&self, call: impl FnOnce() -> Call, images: &[Tensor]) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let line = serde_json::to_string(&call())? + "\n";
        for (rank, mut stream) in (1..).zip(&self.0) {
            let mut parts = [line.as_bytes()].into_iter().chain(images.iter().map(Tensor::bytes));
            let lost = |error| Error { code: abi::ERROR_RANKS, message: format!("rank {rank} has gone: {error}") };
            parts.try_for_each(|bytes| stream.write_all(bytes)).map_err(lost)?;
        }
        Ok(())
    }
}

impl Drop for SharedSampler {
    fn drop(&mut self) {
        // A rank that has gone is reported by the next call.
        _ = self.followers.send(|| Call::Release(self.id), &[]);
    }
}

/// Whether an error means that the ranks can do no more together.
pub fn ends_the_ranks(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Error>().is_some_and(|error| error.code == abi::ERROR_RANKS)
}

fn step_together(mut samplers: Vec<&mut Sampler>) -> Result<Vec<Result<Step>>> {
    let steps = match &mut samplers[..] {
        [only] => vec![only.step()],
        _ => Sampler::step_batch(samplers)?,
    };
    Ok(steps.into_iter().map(|step| Ok(step?)).collect())
}

impl Leader {
    /// `followers` is what `Rank::connect` gave rank 0.
    pub fn new(model: Model, followers: Vec<TcpStream>) -> Self {
        Self { model, followers: Followers(followers).into(), created: 0 }
    }

    pub fn create(&mut self, arguments: &SamplerArguments) -> Result<SharedSampler> {
        let (options, images) = (arguments.to_options()?, &arguments.images);
        self.created += 1;
        let (id, image_shapes) = (self.created, images.iter().map(|image| image.shape().to_vec()).collect());
        self.followers.send(|| Call::Create { id, arguments: arguments.clone(), image_shapes }, images)?;
        Ok(SharedSampler {
            sampler: self.model.sampler(&arguments.task, &options)?,
            id,
            followers: self.followers.clone(),
        })
    }

    /// One step of each as a batch, with an outcome for each.
    pub fn step(&self, samplers: Vec<&mut SharedSampler>) -> Result<Vec<Result<Step>>> {
        self.followers.send(|| Call::Step(samplers.iter().map(|shared| shared.id).collect()), &[])?;
        step_together(samplers.into_iter().map(|shared| &mut shared.sampler).collect())
    }
}

/// Makes rank 0's calls until it hangs up. Rank 0 reports a call that is refused, since it is refused there too.
pub fn follow(model: &Model, leader: &TcpStream) -> Result<()> {
    let (mut leader, mut samplers, mut line) = (BufReader::new(leader), BTreeMap::new(), String::new());
    let unless_fatal = |error: anyhow::Error| if ends_the_ranks(&error) { Err(error) } else { Ok(()) };
    while leader.read_line(&mut line).is_ok() && line.ends_with('\n') {
        match serde_json::from_str(&std::mem::take(&mut line))? {
            Call::Create { id, mut arguments, image_shapes } => {
                let read = |shape: &Vec<usize>| {
                    let mut bytes = rillet_base::try_filled(0, shape.iter().product())?;
                    leader.read_exact(&mut bytes).context("rank 0 has gone")?;
                    Ok(Tensor::new(shape, Data::U8(bytes)))
                };
                arguments.images = image_shapes.iter().map(read).collect::<Result<_>>()?;
                match model.sampler(&arguments.task, &arguments.to_options()?) {
                    Ok(sampler) => drop(samplers.insert(id, sampler)),
                    Err(error) => unless_fatal(error.into())?,
                }
            }
            Call::Step(ids) => {
                let mut batch: Vec<_> = ids.iter().filter_map(|id| samplers.remove_entry(id)).collect();
                ensure!(batch.len() == ids.len(), "rank 0 steps a request that this rank could not start");
                let steps = step_together(batch.iter_mut().map(|(_, sampler)| sampler).collect())?;
                steps.into_iter().filter_map(Result::err).try_for_each(unless_fatal)?;
                samplers.extend(batch);
            }
            Call::Release(id) => drop(samplers.remove(&id)),
        }
    }
    Ok(())
}
