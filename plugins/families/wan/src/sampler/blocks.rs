//! The life of one block: it begins, is denoised, finishes, and is closed in the KV caches.

use super::{Branch, Sampler};
use crate::kv_cache::BlockKv;
use crate::live_input::Input;
use crate::network::Network;
use crate::prompts::{Blend, Prompt};
use crate::runner::Keys;
use crate::text::{Embeddings, TextConditioning};
use rillet_nn::combine;
use rillet_nn::diffusion::{DenoisingLoop, Prediction, normal_frames};
use rillet_nn::step_cache::StepCache;
use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};
use std::ops::Range;
use std::sync::Arc;

/// The first `frames` of a buffer that is shaped `like` another, and is made at its first use.
fn buffer(context: &Context, slot: &mut Option<Tensor>, like: &Tensor, frames: usize) -> Result<Tensor> {
    if slot.is_none() {
        *slot = Some(context.zeros(Dtype::F32, like.shape())?);
    }
    Ok(slot.as_ref().expect("just made").slice(0, 0..frames))
}

impl Sampler {
    fn set_input(&self, context: &Context, latents: &Tensor, frames: Range<usize>) -> Result<()> {
        let conditioning = self.request.conditioning.as_ref().map(|all| all.slice(0, frames.clone()));
        self.runner.set_input(context, &latents.slice(0, 0..frames.len()), conditioning.as_ref())
    }

    /// Closes the latest finished block in the KV caches, under its own prompt, if it is still open.
    pub(super) fn close_block(&mut self, context: &Context) -> Result<()> {
        let was_denoised = self.finished.start >= self.first_generated;
        let keep = if self.request.skip_clean_pass && was_denoised { BlockKv::LastStep } else { BlockKv::CleanPass };
        if self.branches.iter().any(|branch| branch.kv_cache.as_ref().is_some_and(|kv_cache| kv_cache.open)) {
            self.set_input(context, &self.result, self.finished.clone())?;
        }
        for Branch { text, kv_cache, .. } in &mut self.branches {
            if let Some(kv_cache) = kv_cache.as_mut().filter(|kv_cache| kv_cache.open) {
                kv_cache.close_block(context, &mut self.runner, &text.kv, keep)?;
            }
        }
        Ok(())
    }

    /// Puts the latest updates in force, sets the block's prompt, recaches if that is new, and starts the denoising loop. After an error
    /// the call can be repeated.
    pub(super) fn begin_block(&mut self, context: &Context, frames: Range<usize>) -> Result<()> {
        for input in Input::ALL {
            let Some(feed) = self.feed(input) else { continue };
            feed.check_usable()?;
            ensure!(
                feed.missing_latent_frames(frames.len()) == 0,
                State,
                "the next block waits for {} more frames of `{}`",
                feed.missing_frames(&self.model, frames.len(), self.blocks_to_come().1),
                input.frames_name()
            );
        }
        // Reading the motion waits for the device, so it comes before the clean pass is queued.
        let strength = self.next_strength(context, frames.len())?;
        self.close_block(context)?;
        self.apply_controls(context)?;

        let generated = frames.start >= self.first_generated;
        let cut = self.course.steering.script.at_block(self.blocks_begun).cut && generated;
        let blend = self.next_blend(context, cut)?;
        // A mix or a transition changes the prompt too often to recompute the cache each time.
        let recaches = !self.course.steering.is_weighted() && self.controls.transition_blocks == 0;
        let running = self.controls.guidance().branches();
        for (branch, prompt) in self.branches[..running].iter_mut().zip([&blend.used, &self.request.negative]) {
            branch.text.set(context, &self.model, &self.runner, prompt)?;
            // The negative branch recaches whenever the positive one does, so it records the positive prompt.
            match &mut branch.kv_cache {
                Some(kv_cache) if recaches => {
                    kv_cache.recache_on_new_prompt(context, &mut self.runner, &blend.used, &branch.text.kv)?
                }
                Some(kv_cache) => kv_cache.prompt = Some(blend.used.clone()),
                None => {}
            }
        }
        self.start_denoising(context, frames.clone(), strength)?;

        let (next_block, before) = (self.blocks_begun + usize::from(generated), self.course.clone());
        let upcoming = before.steering.prompts_for(next_block);
        let embeddings = &mut self.branches[0].text.embeddings;
        if self.request.length.is_none_or(|length| frames.end < length) {
            embeddings.prepare(context, &self.model, upcoming)?;
        }
        let blends = [Some(&blend), before.blend.as_ref()];
        embeddings
            .retain(|prompt| upcoming.contains(prompt) || blends.iter().flatten().any(|blend| blend.needs(prompt)));

        let kv_caches = self.branches[..running].iter_mut().flat_map(|branch| &mut branch.kv_cache);
        kv_caches.for_each(|kv_cache| kv_cache.open_block(frames.len(), cut));
        self.feeds.iter_mut().flatten().for_each(|feed| feed.in_use = frames.len());
        (self.course.blend, self.course.strength) = (Some(blend), strength);
        (self.before_block, self.mid_block, self.blocks_begun) = (Some(before), true, next_block);
        Ok(())
    }

    /// The noise level that the next block starts from, if it has a `video`.
    fn next_strength(&self, context: &Context, frames: usize) -> Result<Option<f64>> {
        let (Some(video), controls) = (self.feed(Input::Video), &self.next.controls) else { return Ok(None) };
        Ok(Some(match self.course.strength.filter(|_| controls.adaptive_strength) {
            Some(previous) => controls.adapted_strength(video.motion(context, frames)?, previous),
            None => controls.strength,
        }))
    }

    fn use_network(&mut self, network: Arc<Network>) {
        if !Arc::ptr_eq(&self.runner.network, &network) {
            self.runner.forget_graphs();
            self.runner.network = network;
            self.branches.iter_mut().for_each(|branch| branch.text.forget());
        }
    }

    fn is_low_noise(&self, timestep: f64) -> bool {
        self.request.boundary.is_some_and(|boundary| timestep < boundary)
    }

    /// Whether this step is its network's first in the block.
    fn starts_network(&self, step: usize) -> bool {
        let is_low = |step| self.is_low_noise(self.steps.schedule.timestep(step));
        step == 0 || is_low(step) != is_low(step - 1)
    }

    /// Switches to the low-noise expert once the timestep is below the boundary. Returns the guidance scale of the expert in use.
    fn choose_expert(&mut self, context: &Context, timestep: f64) -> Result<f64> {
        let Some(low) = self.low_noise.clone().filter(|_| self.is_low_noise(timestep)) else {
            return Ok(self.controls.guidance_scale);
        };
        if !Arc::ptr_eq(&self.runner.network, &low) {
            self.runner.network.mark_idle(context)?;
        }
        self.use_network(low);
        // Each expert has its own projections of the prompt.
        let prompts = self.course.blend.iter().flat_map(|blend| [&blend.used, &self.request.negative]);
        for (branch, prompt) in
            self.branches.iter_mut().zip(prompts).filter(|(branch, _)| branch.text.prompt().is_none())
        {
            branch.text.set(context, &self.model, &self.runner, prompt)?;
        }
        Ok(self.controls.guidance_scale_2.unwrap_or(self.controls.guidance_scale))
    }

    fn apply_controls(&mut self, context: &Context) -> Result<()> {
        self.use_network(self.next.network.clone());
        self.low_noise.iter().try_for_each(|low| low.mark_idle(context))?;
        let guidance = self.next.controls.guidance();
        if guidance.branches() > self.branches.len() {
            // The past was never run under the negative prompt, so the new branch starts with the positive one's.
            let kv_cache = self.branches[0].kv_cache.as_ref().map(|own| own.fork_to_branch(context, 1)).transpose()?;
            self.branches
                .push(Branch { text: TextConditioning::new(context, &self.runner, Embeddings::default())?, kv_cache });
        }
        if guidance.branches() != self.denoising.velocities().shape()[0] {
            self.runner.forget_graphs();
            let (schedule, seed) = (self.steps.schedule.clone(), self.next.controls.seed);
            self.denoising = DenoisingLoop::new(context, schedule, guidance, self.result.shape(), seed)?;
        }
        self.controls = self.next.controls.clone();
        Ok(())
    }

    /// The first generated block and the first block of a shot use their target at once.
    fn next_blend(&mut self, context: &Context, cut: bool) -> Result<Blend> {
        let (target, interpolation) =
            (self.course.steering.target(self.blocks_begun), self.controls.prompt_interpolation);
        let blocks = if cut || self.blocks_begun == 0 { 0 } else { self.controls.transition_blocks };
        let embed = &mut |prompt: &Prompt| self.branches[0].text.embeddings.on_host(context, &self.model, prompt);
        match &self.course.blend {
            Some(blend) => blend.towards(context, target, (interpolation, blocks), embed),
            None => Blend::at(context, target, interpolation, embed),
        }
    }

    /// Starts from the given latents, or the block's noise, or `(1 − strength) · video + strength · noise`.
    fn start_denoising(&mut self, context: &Context, frames: Range<usize>, strength: Option<f64>) -> Result<()> {
        self.steps = self.request.step_rules.of_block(&self.controls, self.blocks_begun == 0, strength);
        self.denoising.reschedule(self.steps.schedule.clone(), self.controls.guidance());
        self.denoising.use_frames(frames.len());
        let start = match self.request.given.as_ref().filter(|_| frames.start < self.first_generated) {
            Some(given) => given.slice(0, frames.clone()),
            None => self.noise(context, self.request.noise.clone(), 0, frames.clone())?,
        };
        self.denoising.start(context, Some(&start))?;
        if let Some(source) = &self.request.clip.source {
            let (x, sigma) = (self.denoising.latent(), self.steps.schedule.sigmas()[0]);
            combine(context, &[(1.0 - sigma, source), (sigma, &x)], &x)?;
        }
        if let Some(control) = &self.request.clip.control {
            self.runner.set_control_scale(context, Some(self.controls.control_scale))?;
            return self.runner.control().map_or(Ok(()), |to| context.copy(control, to));
        }
        let [video, control] = &self.feeds;
        if let Some((video, strength)) = video.as_ref().zip(strength) {
            let (x, source) = (self.denoising.latent(), buffer(context, &mut self.source, &self.result, frames.len())?);
            video.copy_block(context, &source)?;
            combine(context, &[(1.0 - strength, &source), (strength, &x)], &x)?;
        }
        self.runner.set_control_scale(context, control.as_ref().map(|_| self.controls.control_scale))?;
        let control = control.as_ref().zip(self.runner.control());
        control.map_or(Ok(()), |(control, to)| control.copy_block(context, &to.slice(0, 0..frames.len())))
    }

    /// The caller's noise for these frames, or else the seed's.
    fn noise(&self, context: &Context, given: Option<Tensor>, draw: usize, frames: Range<usize>) -> Result<Tensor> {
        match given {
            Some(noise) => Ok(noise.slice(0, frames.start - self.first_generated..frames.end - self.first_generated)),
            None => normal_frames(context, self.controls.seed, draw, frames.start, self.denoising.latent().shape()),
        }
    }

    /// Predicts the velocity of each of the first `branches`, with a timestep and a position for each frame.
    fn predict(&mut self, context: &Context, (timesteps, positions): (&[f64], &[f64]), branches: usize) -> Result<()> {
        self.denoising.predict(context, |Prediction { branch, velocity, .. }| {
            let Branch { text, kv_cache } = &mut self.branches[branch];
            match kv_cache {
                Some(kv_cache) => kv_cache.predict(context, &mut self.runner, timesteps, &text.kv, &velocity),
                None if branch >= branches => Ok(()),
                None => self.runner.run(
                    context,
                    timesteps,
                    &text.kv,
                    Keys::Own { positions, ranges: None },
                    Some(&velocity),
                ),
            }
        })
    }

    /// As [`Self::predict`], through a copy of the step cache, so that a step that fails leaves no trace. Gives that copy, and whether
    /// it skipped layers.
    fn predict_with_cache(
        &mut self,
        context: &Context,
        mut cache: StepCache,
        (timesteps, positions): (&[f64], &[f64]),
        branches: usize,
    ) -> Result<(StepCache, bool)> {
        let index = self.denoising.step_index();
        // One expert's hidden states say nothing of the other's.
        if self.starts_network(index) {
            cache.forget();
        }
        let texts = self.branches.iter().take(branches).map(|branch| &branch.text.kv).collect();
        let step = self.runner.cached_step(context, timesteps, positions, texts)?;
        let (hidden, reused) = cache.run(context, &&step, index)?;
        self.denoising.predict(context, |Prediction { branch, velocity, .. }| {
            if branch < branches { step.write_velocity(&hidden, branch, &velocity) } else { Ok(()) }
        })?;
        Ok((cache, reused))
    }

    /// Takes one denoising step of the block with these frames.
    pub(super) fn denoise(&mut self, context: &Context, frames: Range<usize>) -> Result<()> {
        let _range = context.trace(c"denoising step");
        let (x, step) = (self.denoising.latent(), self.denoising.step_index());
        // In image-to-video, frame 0 is the image's clean latent at timestep 0 throughout.
        let first_latent = self.request.first_latent.clone().filter(|_| frames.start == 0);
        let hold_first_frame =
            |x: &Tensor| first_latent.as_ref().map_or(Ok(()), |latent| context.copy(latent, &x.slice(0, 0..1)));
        let timestep = self.steps.first_timestep.filter(|_| step == 0).unwrap_or(self.denoising.timestep());
        let guidance_scale = self.choose_expert(context, timestep)?;
        let mut timesteps = vec![timestep; frames.len()];
        if first_latent.is_some() {
            timesteps[0] = 0.0;
        }
        hold_first_frame(&x)?;
        self.set_input(context, &x, frames.clone())?;

        let (offset, scale) = self.request.offset_and_scale;
        let positions: Vec<f64> = frames.clone().map(|frame| (frame as f64 + offset) * scale).collect();
        // With two experts, one may be guided and the other not.
        let branches = if guidance_scale == 1.0 { 1 } else { 2 };
        let cached = match self.step_cache.clone() {
            Some(cache) => Some(self.predict_with_cache(context, cache, (&timesteps, &positions), branches)?),
            None => self.predict(context, (&timesteps, &positions), branches).map(|()| None)?,
        };
        self.denoising.guide_with(|velocities, out| match guidance_scale {
            1.0 => Ok(()),
            scale => combine(context, &[(scale, &velocities.at(0, 0)), (1.0 - scale, &velocities.at(0, 1))], out),
        })?;
        if self.denoising.steps_left() > 1 {
            let (preview, sigma) =
                (buffer(context, &mut self.preview, &self.result, frames.len())?, self.steps.schedule.sigmas()[step]);
            combine(context, &[(1.0, &x), (-sigma, &self.denoising.velocity())], &preview)?;
            hold_first_frame(&preview)?;
        }
        let fresh_noise = || {
            let number = self.steps.skipped + step;
            let given = self.request.renoise.as_ref().map(|all| all.at(0, number));
            context.stage(&self.noise(context, given, number + 1, frames.clone())?, Dtype::F32)
        };
        let noise = self.denoising.schedule().adds_noise(step).then(fresh_noise).transpose()?;
        self.denoising.advance(context, noise.as_ref())?;
        if let Some((cache, reused)) = cached {
            self.step_cache = Some(cache);
            self.reused.push(reused.into());
        }
        hold_first_frame(&x)
    }

    pub(super) fn finish_block(&mut self, context: &Context, frames: Range<usize>) -> Result<()> {
        let result = self.result.slice(0, 0..frames.len());
        context.copy(&self.denoising.latent(), &result)?;
        (self.finished, self.mid_block, self.before_block) = (frames, false, None);
        self.feeds.iter_mut().flatten().for_each(|feed| feed.finish_block());
        self.step_cache.iter_mut().for_each(StepCache::forget);
        if self.branches.len() > self.controls.guidance().branches() {
            self.runner.forget_graphs();
            self.branches.truncate(1);
        }
        context.check_finite(&result, c"the latents")
    }

    /// Drops the block under way, so that the next step begins it again.
    pub(super) fn drop_block(&mut self) {
        self.branches.iter_mut().flat_map(|branch| &mut branch.kv_cache).for_each(|kv_cache| kv_cache.drop_block());
        self.feeds.iter_mut().flatten().for_each(|feed| feed.in_use = 0);
        self.course = self.before_block.clone().expect("the update has checked it");
        (self.mid_block, self.blocks_begun) = (false, self.blocks_begun - 1);
    }
}
