//! The changes that wait for the player's next block.

use rillet_base::{Dtype, Error, Map, Result, Tensor, Value, bail, ensure};
use std::collections::VecDeque;

/// Only changes with different names, or with tensors, add up.
const MOST_WAITING: usize = 64;
const MOST_REFUSALS: usize = 16;

/// The updates of one call, which the stream takes or refuses together.
pub struct Change {
    pub number: i64,
    pub updates: Map,
}

#[derive(Default)]
pub struct Steering {
    waiting: Vec<Change>,
    pub count: i64,
    refusals: VecDeque<Map>,
}

/// Replaces the caller's tensors by copies. It uses no thread pool, since that may be busy with the model.
pub fn own_tensors(updates: &mut Map) -> Result<()> {
    updates.visit_leaves(&mut |value| {
        match value {
            Value::Tensor(tensor) => {
                let is_plain = tensor.on_host() && tensor.is_dense();
                ensure!(is_plain, InvalidArgument, "a player takes only dense tensors on the host, not {tensor:?}");
                let copy = Tensor::host_zeros(tensor.dtype(), tensor.shape())?;
                let bytes = tensor.reinterpret(Dtype::U8, &[tensor.bytes()]);
                // SAFETY: two dense host tensors of one size, and the copy is ours alone.
                bytes.with_slice(|bytes: &[u8]| unsafe { copy.data().copy_from(bytes.as_ptr(), bytes.len()) })?;
                **tensor = copy;
            }
            Value::Cache(_) => bail!(InvalidArgument, "a player is steered with no cache"),
            _ => {}
        }
        Ok(())
    })
}

impl Steering {
    /// Gives the change's number. It replaces the waiting changes that it wholly overrides, as a slider's next value does.
    pub fn add(&mut self, updates: Map) -> Result<i64> {
        let is_overridden = |change: &Change| {
            // A stream may append a tensor where it would replace any other value.
            let is_replaceable = |(name, value): (&String, &Value)| {
                updates.get(name).is_some() && (value.as_tensor().is_none() || name.ends_with("_embeds"))
            };
            change.updates.0.iter().all(is_replaceable)
        };
        let kept = self.waiting.iter().filter(|change| !is_overridden(change)).count();
        ensure!(kept < MOST_WAITING, Full, "{kept} changes are waiting for the next block");
        self.waiting.retain(|change| !is_overridden(change));
        self.count += 1;
        self.waiting.push(Change { number: self.count, updates });
        Ok(self.count)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The names of the waiting updates.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.waiting.iter().flat_map(|change| change.updates.0.keys().cloned()).collect();
        names.sort();
        names.dedup();
        names
    }

    pub fn take(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.waiting)
    }

    pub fn note_refusal(&mut self, number: i64, error: &Error) {
        if self.refusals.len() == MOST_REFUSALS {
            self.refusals.pop_front();
        }
        self.refusals.push_back(Map::new().with("change", number).with("message", error.message.as_str()));
    }

    pub fn refusals(&self) -> Vec<Map> {
        self.refusals.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_replaces_only_those_that_it_wholly_overrides() {
        let mut steering = Steering::default();
        steering.add(Map::new().with("prompt", "a").with("cut", true)).unwrap();
        for index in 0..1000 {
            steering.add(Map::new().with("strength", f64::from(index))).unwrap();
            steering.add(Map::new().with("prompt", "b")).unwrap();
        }
        assert_eq!(steering.names(), ["cut", "prompt", "strength"]);
        assert_eq!(steering.take().iter().map(|change| change.number).collect::<Vec<_>>(), [1, 2000, 2001]);
        let frames = || Map::new().with("video", Tensor::from_f32(vec![0.0], &[1]));
        assert_eq!((0..100).filter(|_| steering.add(frames()).is_ok()).count(), MOST_WAITING);
    }
}
