//! Updates of a stream. Everything in an update is checked before any of it is applied.

use super::{Sampler, Setting};
use crate::live_input::{Feed, Given, Input};
use crate::prompts::{PromptChange, Steering};
use crate::request::Controls;
use rillet_sdk::{Context, Map, Result, ensure};

/// What a call does to one input.
pub struct InputChange<'a> {
    is_on: bool,
    /// The feed of an input that the call switches on.
    new: Option<Feed>,
    given: Option<Given<'a>>,
}

impl Sampler {
    pub(super) fn apply_updates(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let restarts = updates.flag("restart") && self.mid_block;
        ensure!(
            !restarts || self.before_block.is_some(),
            Unsupported,
            "this block was begun by an earlier version of rillet, so it cannot be restarted"
        );
        let change = PromptChange::read(context, updates, &self.runner.network.config)?;
        let steer = |steering: &Steering, block: usize| {
            steering.updated(&change, block, self.first_generated + block == 0, &self.request.cut_prefix)
        };
        let steering = steer(&self.course.steering, self.blocks_begun)?;
        let before_block = self.before_block.as_ref().filter(|_| self.mid_block);
        let if_restarted = before_block.map(|course| steer(&course.steering, self.blocks_begun - 1)).transpose()?;
        let (in_force, block) = match &if_restarted {
            Some(steering) if restarts => (steering, self.blocks_begun - 1),
            _ => (&steering, self.blocks_begun),
        };
        if restarts || !change.is_empty() {
            self.check_prompts(in_force)?;
        }
        let controls = self.next.controls.updated(updates)?;
        self.request.check_controls(&controls, updates)?;
        self.check_negative_prompt(&controls)?;
        let inputs = self.read_inputs(context, updates)?;
        let next = self.prepare_setting(context, controls)?;
        if restarts || !change.is_empty() {
            self.branches[0].text.embeddings.prepare(context, &self.model, in_force.prompts_for(block))?;
        }
        if updates.flag("cut") && !self.request.has_shots() {
            context.warn("`cut` starts no shot, since this stream has no `scene_cut_prefix`, `multi_shot_sink` or `multi_shot_rope_offset`");
        }

        (self.next, self.course.steering) = (next, steering);
        if let Some((course, steering)) = self.before_block.as_mut().zip(if_restarted) {
            course.steering = steering;
        }
        if restarts {
            self.drop_block();
        }
        self.take_inputs(context, inputs)?;
        if updates.flag("close_block") && !self.mid_block && !self.is_done() {
            self.close_block(context)?;
        }
        Ok(())
    }

    /// Merges the LoRAs again if their strengths are new, and plans the memory of a negative branch that the request did not have.
    pub(super) fn prepare_setting(&mut self, context: &Context, controls: Controls) -> Result<Setting> {
        let (work, branches) = (self.request.work, controls.guidance().branches());
        if branches > work.branches && self.guidance_plan.is_none() {
            let bytes = work.branch_bytes(context, &self.runner.network.config);
            self.guidance_plan = Some(self.model.reserve_beside(context, work, bytes)?);
        }
        let network = match &controls.lora_strengths {
            strengths if *strengths == self.next.controls.lora_strengths => self.next.network.clone(),
            strengths => self.model.network_with_strengths(context, strengths)?,
        };
        Ok(Setting { controls, network })
    }

    /// Checks what options or updates say about the inputs, and makes any encoder that they need.
    pub(super) fn read_inputs<'a>(&mut self, context: &Context, options: &'a Map) -> Result<[InputChange<'a>; 2]> {
        let [video, control] = Input::ALL.map(|input| {
            let given = Given::read(context, &self.model, input, options, self.request.work)?;
            let was_on = self.feed(input).is_some();
            let is_on =
                given.is_some() || if options.get("inputs").is_some() { input.is_listed(options) } else { was_on };
            let mut new = (is_on && !was_on).then(|| self.new_feed(input)).transpose()?;
            if let Some((feed, given)) = new.as_mut().or(self.feeds[input as usize].as_mut()).zip(given.as_ref()) {
                feed.prepare(context, &self.model, given, self.request.work)?;
            }
            Result::Ok(InputChange { is_on, new, given })
        });
        Ok([video?, control?])
    }

    pub(super) fn take_inputs(&mut self, context: &Context, changes: [InputChange; 2]) -> Result<()> {
        let (_, wanted) = self.blocks_to_come();
        for (feed, InputChange { is_on, new, given }) in self.feeds.iter_mut().zip(changes) {
            *feed = new.or(feed.take()).filter(|_| is_on);
            if let Some((feed, given)) = feed.as_mut().zip(given) {
                feed.append(context, &given, wanted)?;
            }
        }
        Ok(())
    }
}
