//! Saving, loading and forking, which go through the state that a plugin gives of its object.

use super::stateful::{Stateful, is_collective};
use super::{Model, history};
use crate::context::Context;
use crate::saved::{self, Hashes, Label, Origin, Target};
use rillet_abi as abi;
use rillet_base::ffi::{self, c_string};
use rillet_base::{Error, ErrorKind, Map, Result, bail, error};
use std::sync::Arc;

pub trait Savable: Sized {
    const KIND: &str;
    /// The state that the core keeps beside the plugin's object.
    type Own: Default;

    fn object(&self) -> &Stateful<Self::Own>;

    /// `make` is given the family's lifecycle for this kind.
    fn assemble(model: &Model, make: impl FnOnce(*const abi::Lifecycle) -> Result<Stateful<Self::Own>>)
    -> Result<Self>;

    fn save_own(_own: &Self::Own) -> Result<Map> {
        Ok(Map::new())
    }

    fn restore_own(_saved: &Map) -> Result<Self::Own> {
        Ok(Self::Own::default())
    }

    /// Gives the bytes that the state takes.
    fn save(&self, target: Target) -> Result<usize> {
        let model = &self.object().model;
        self.object().lifecycle.save.ok_or_else(|| unsupported::<Self>(model))?;
        let identity = Some(identity::<Self>(model)?);
        let is_share = model.runtime.world.is_some() && is_collective(Self::KIND, &Map::new());
        with_state(self, |context, state| {
            let history = is_share.then(|| format!("{:032x}", context.history.0.get()));
            saved::write(context, Label { identity, history, ..label::<Self>(model) }, state, target)
        })
    }

    fn load(model: &Arc<Model>, origin: Origin) -> Result<Self> {
        let _bound = model.runtime.device.bind()?;
        let reader = model.context(false)?;
        let saved =
            saved::read(&reader, (&label::<Self>(model), || identity::<Self>(model)), origin).map(|(label, state)| {
                let history = label.history.and_then(|history| u128::from_str_radix(&history, 16).ok());
                (history::of_state(history, &state), state)
            });
        let restored = || {
            let (history, state) = saved.as_ref().map_err(Clone::clone)?;
            restore(model, state, *history).map_err(|error| match error.kind {
                ErrorKind::InvalidArgument | ErrorKind::NotFound | ErrorKind::Internal | ErrorKind::BadFile => {
                    error!(BadFile, "{origin}: the state does not suit this model: {error}")
                }
                _ => error.within(origin),
            })
        };
        // A rank cannot tell from a bad file whether the others are loading too, so a decoder is always its own.
        let Some(world) = model.runtime.world.as_ref().filter(|_| is_collective(Self::KIND, &Map::new())) else {
            return restored();
        };
        let _turn = model.runtime.together(&format!("loading a {}", Self::KIND), &Map::new())?;
        let history = saved.as_ref().map(|(history, _)| (format!("{history:x}"), Default::default()));
        let all = world.all_gather_message(world.compare_outcomes(history.map_err(Clone::clone))?)?;
        if let Some(rank) = all.iter().position(|history| *history != all[0]) {
            bail!(InvalidArgument, "{origin}: ranks 0 and {rank} are loading shares of different saves");
        }
        world.compare_outcomes(restored().map(|object| (object, Default::default())))
    }

    fn duplicate(&self) -> Result<Self> {
        let Stateful { model, options, .. } = self.object();
        let agree = || model.runtime.together(&format!("forking a {}", Self::KIND), &Map::new());
        let _turn = is_collective(Self::KIND, options).then(agree).transpose()?;
        let _bound = model.runtime.device.bind()?;
        let (history, state) = with_state(self, |context, state| Ok((context.history.0.get(), state)))?;
        restore(model, &state, history)
    }
}

fn label<T: Savable>(model: &Model) -> Label {
    let layout = if is_collective(T::KIND, &Map::new()) { model.layout } else { crate::transport::Layout::ALONE };
    Label {
        kind: T::KIND.into(),
        family: model.family.name.into(),
        fingerprint: model.fingerprint(),
        share: layout.share(),
        identity: None,
        history: None,
    }
}

fn identity<T: Savable>(model: &Model) -> Result<Hashes> {
    model.identity.hashes(&model.runtime, ["decoder", "encoder"].contains(&T::KIND))
}

fn unsupported<T: Savable>(model: &Model) -> Error {
    error!(Unsupported, "the {} family cannot save, load or fork a {}", model.family.name, T::KIND)
}

/// Runs `body` on the whole state, while the object is held still. A failure of `body` is not the object's.
fn with_state<T: Savable, R>(savable: &T, body: impl FnOnce(&Context, Map) -> Result<R>) -> Result<R> {
    let object = savable.object();
    let save = object.lifecycle.save.ok_or_else(|| unsupported::<T>(&object.model))?;
    object.enter(|state| {
        let own = T::save_own(&state.own)?;
        state.context.queue.wait()?;
        // SAFETY: a plugin's entry, given its own object.
        let family = state.context.shielded(|| state.context.call(|context| unsafe { save(context, object.raw()) }))?;
        let whole = Map::new().with("task", object.task.as_str()).with("options", object.options.clone());
        Ok(body(&state.context, whole.with("core", own).with("family", family)))
    })?
}

fn restore<T: Savable>(model: &Arc<Model>, state: &Map, history: u128) -> Result<T> {
    let (task, described) = (state.need("task", Map::text)?, state.need("options", Map::map)?);
    let options = model.family.schema.task(T::KIND, task)?.options.restored(described)?;
    let (own, family) = (T::restore_own(state.need("core", Map::map)?)?, state.need("family", Map::map)?);
    T::assemble(model, |lifecycle| {
        // SAFETY: the family's own table.
        let restore =
            unsafe { ffi::growable(lifecycle, "a lifecycle") }?.restore.ok_or_else(|| unsupported::<T>(model))?;
        let (context, mut raw) = (model.context(is_collective(T::KIND, &options))?, std::ptr::null_mut());
        options.with_abi(|options| {
            family.with_abi(|state| {
                // SAFETY: a plugin's entry, given its own model and a place for the object.
                context.call(|context| unsafe {
                    restore(context, model.raw(), c_string(task).as_ptr(), options, state, &mut raw)
                })
            })
        })?;
        context.history.0.set(history);
        // Queued work reads the state's stores.
        let settled = context.queue.wait();
        context.release_scratch();
        let mut in_force = options.clone();
        in_force.0.extend(described.0.clone().into_iter().filter(|(name, _)| options.get(name).is_none()));
        // SAFETY: `raw` is what that lifecycle made.
        let object = unsafe { Stateful::adopt(model, lifecycle, task, in_force, context, raw) }?;
        object.hold()?.own = own;
        settled.map(|()| object)
    })
}
