//! A stream, which animates one character.

use crate::batch::{FinishedLatents, Runner};
use crate::model::Flood;
use crate::network::Network;
use crate::noise::Noise;
use crate::pass::{NullText, StreamStep, passes};
use crate::skeleton::{Placement, Skeleton};
use crate::snapshot::{Snapshot, State};
use crate::steering::Steering;
use crate::stream_texts::StreamTexts;
use crate::text::{Prompt, TextEmbeddings, TextKv};
use crate::window::{ACTIVE, Frame, Root, SIZES, Window};
use rillet_sdk::{Context, Dtype, Map, Object, Result, Saved, Step, Tensor, Value, ensure, error, plain, unknown_name};
use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

pub struct Sampler {
    model: Arc<Flood>,
    network: Arc<Network>,
    state: State,
    latents: Tensor,
    texts: StreamTexts,
    guidance: f32,
    null: Option<Arc<NullText>>,
    reset_history: bool,
    skeleton: Skeleton,
    start: Placement,
    runner: Runner,
    /// Whether a batch has already run this stream's next step.
    ahead: bool,
    /// The latest committed frame: its root row, and where its latent is.
    latest: Option<(Root, Arc<FinishedLatents>, usize)>,
    /// The steps that ran without a graph, and with one.
    steps_by_graph: [usize; 2],
    seconds_preparing: f64,
}

fn check_buckets(options: &Map) -> Result<()> {
    let buckets: Vec<f64> = options.need("text_buckets", Map::list)?.iter().filter_map(Value::as_float).collect();
    let rising = !buckets.is_empty() && buckets.is_sorted_by(|bucket, next| bucket < next);
    ensure!(rising, InvalidArgument, "`text_buckets` is {buckets:?}; it must have one or more, each above the last");
    Ok(())
}

impl Object for Sampler {
    type Model = Flood;

    fn create(context: &Context, model: &Arc<Flood>, _: &str, options: &Map) -> Result<Self> {
        let (size, pose) = (options.need("window", Map::count)?, model.config.pose);
        ensure!(SIZES.contains(&size), InvalidArgument, "`window` is {size}; it must be one of {SIZES:?}");
        check_buckets(options)?;
        let noise = Noise::read(context, options, pose)?;
        if options.was_given("seed") && options.was_given("noise") {
            context.warn("`seed` has no effect beside `noise`");
        }
        let (skeleton, start) = (Skeleton::of(context, options)?, Placement::of(options));
        let null_features = options
            .tensor("null_embeds")
            .map(|tensor| TextEmbeddings::new(context, "null_embeds", tensor, &model.config)?.to_host(context))
            .transpose()?;

        let network =
            model.network(context, if options.text("precision") == Some("f32") { Dtype::F32 } else { Dtype::Bf16 })?;
        let mut sampler = Self {
            state: State {
                window: Window::new(size),
                steering: Steering::default(),
                noise: noise.clone(),
                placement: start,
            },
            latents: context.zeros(Dtype::F32, &[size, pose])?,
            texts: StreamTexts::new(null_features),
            guidance: options.need("cfg_scale", Map::float)? as f32,
            null: None,
            reset_history: options.flag("reset_history"),
            skeleton,
            start,
            runner: Runner::new(context, &network, options.flag("use_graph"))?,
            ahead: false,
            latest: None,
            steps_by_graph: [0; 2],
            seconds_preparing: 0.0,
            model: model.clone(),
            network,
        };
        if sampler.guidance != 1.0 {
            let text = sampler.texts.empty(context, model, &sampler.network)?;
            sampler.null = Some(Arc::new(NullText { constants: text.constants(context, &sampler.network)?, text }));
        }
        sampler.prepare(context)?;
        rillet_sdk::Sampler::update(&mut sampler, context, options)?;
        // A snapshot brings its own noise, which the caller's replaces.
        if options.was_given("seed") || options.was_given("noise") {
            sampler.state.noise = noise;
        }
        Ok(sampler)
    }

    fn describe(&self) -> Map {
        let graphs = Map::new()
            .with("in_use", self.runner.recorded() > 0)
            .with("recorded", self.runner.recorded())
            .with("steps_replayed", self.steps_by_graph[1])
            .with("steps_without", self.steps_by_graph[0])
            .with("seconds_preparing", self.seconds_preparing);
        self.state
            .describe()
            .with("updates", ACTIVE)
            .with("cfg_scale", f64::from(self.guidance))
            .with("precision", self.network.dtype.name())
            .with("reset_history", self.reset_history)
            .with("graphs", graphs)
            .with("text_refreshes", self.texts.refreshes)
    }

    fn save(&self, context: &Context) -> Result<Map> {
        let latest = |(root, finished, index): &(Root, Arc<FinishedLatents>, usize)| {
            let latent = Tensor::from_f32(finished.read(context, *index)?, &[1, self.model.config.pose]);
            Ok(Map::new().with("root", plain(root)).with("latent", latent))
        };
        let state = self.state.save(&self.latents)?.with("null_embeds", self.texts.null_values());
        Ok(state
            .with("skeleton", self.skeleton.save())
            .with("ahead", self.ahead)
            .with("latest", self.latest.as_ref().map(latest).transpose()?))
    }

    fn restore(context: &Context, model: &Arc<Flood>, task: &str, options: &Map, saved: Saved) -> Result<Self> {
        let mut own =
            Self::create(context, model, task, &saved.over(options, &["null_embeds"]).with("prompt", Value::Null))?;
        let state = State::restore(context, &own.network, &mut own.texts, saved)?;
        saved.check("window", state.window.size == own.state.window.size)?;
        saved.fill(context, "latents", &own.latents)?;
        state.window.frames.iter().for_each(|frame| own.texts.hold(&frame.prompt.text));
        let latest = |latest: Saved| {
            let latent = context.owned(Dtype::F32, &[1, model.config.pose])?;
            latest.fill(context, "latent", &latent)?;
            Ok((latest.plain("root")?, FinishedLatents::new(latent), 0))
        };
        (own.state, own.latest) = (state, saved.optional("latest").map(latest).transpose()?);
        (own.skeleton, own.ahead) = (Skeleton::restore(saved, "skeleton")?, saved.plain("ahead")?);
        Ok(own)
    }

    fn reset(&mut self, _: &Context) -> Result<()> {
        (self.state.window, self.state.placement) = (Window::new(self.state.window.size), self.start);
        (self.ahead, self.latest) = (false, None);
        self.state.steering.rewind();
        Ok(())
    }
}

impl Sampler {
    fn stream(&self, window: Window<Prompt>, noise: Vec<f32>) -> StreamStep {
        let rows = window.visible().next_multiple_of(ACTIVE);
        StreamStep {
            window,
            rows,
            latents: self.latents.clone(),
            noise,
            guidance: self.guidance,
            null: self.null.clone(),
            out: None,
        }
    }

    /// Compiles and records whatever a step or a new prompt will need.
    fn prepare(&mut self, context: &Context) -> Result<()> {
        if self.runner.may_record() {
            let (start, config) = (Instant::now(), &self.model.config);
            let empty = self.stream(self.state.window.clone(), vec![0.0; config.pose]);
            self.runner.prepare(context, &self.network, empty)?;
            self.texts.prepare(context, &self.network)?;
            self.seconds_preparing = start.elapsed().as_secs_f64();
        }
        Ok(())
    }

    /// This stream's input to the next step. Nothing changes until `commit`.
    fn next(&mut self, context: &Context) -> Result<StreamStep> {
        let State { window, steering, noise, .. } = &self.state;
        let noise = noise.of_frame(window.steps, self.model.config.pose)?;
        let prompt = match &steering.prompt {
            Some(prompt) => prompt.clone(),
            None => Prompt { string: Some("".into()), text: self.texts.empty(context, &self.model, &self.network)? },
        };
        let mut window = window.clone();
        window.step(Frame { root: steering.root(), prompt }, &steering.replan, self.reset_history);
        Ok(self.stream(window, noise))
    }

    fn commit(&mut self, window: Window<Prompt>, (finished, index): (Arc<FinishedLatents>, usize), by_graph: bool) {
        self.texts.hold(&window.frames[0].prompt.text);
        self.latest = window.finished().map(|frame| (frame.root, finished, index));
        self.latest.iter().for_each(|(root, ..)| self.state.placement.advance(*root));
        self.state.window = window;
        self.state.steering.after_step();
        self.steps_by_graph[usize::from(by_graph)] += 1;
    }

    fn latest_frame(&mut self, context: &Context) -> Result<Vec<f32>> {
        let (root, finished, index) = self.latest.as_ref().ok_or_else(|| {
            error!(
                State,
                "no frame is ready; a stream gives its first at step {ACTIVE}, and a restored one at its next step"
            )
        })?;
        let frame = self.network.frame(*root, &finished.read(context, *index)?);
        ensure!(frame.iter().all(|value| value.is_finite()), NotFinite, "a frame has NaN or infinite values");
        self.texts.keep_only(&self.state.window);
        Ok(frame)
    }

    /// The state of a snapshot, with its prompts in this stream's precision.
    fn adopted(&mut self, context: &Context, Snapshot { state, .. }: &Snapshot) -> Result<State> {
        let (theirs, own) = (state.window.size, self.state.window.size);
        ensure!(theirs == own, InvalidArgument, "the snapshot has a window of {theirs}, and this stream one of {own}");
        let (mut state, mut last) = (state.clone(), None::<Arc<TextKv>>);
        let prompts = state.window.frames.iter_mut().map(|frame| &mut frame.prompt).chain(&mut state.steering.prompt);
        for Prompt { text, .. } in prompts.filter(|prompt| prompt.text.tiles.dtype() != self.network.dtype) {
            let same = last.take().filter(|last| last.features.digest == text.features.digest);
            *text = same.map_or_else(|| self.texts.of(context, &self.network, &text.features), Ok)?;
            last = Some(text.clone());
        }
        Ok(state)
    }
}

impl rillet_sdk::Sampler for Sampler {
    fn step(&mut self, context: &Context) -> Result<Step> {
        if !std::mem::take(&mut self.ahead) {
            self.texts.limit(context, &self.state.window)?;
            let streams = [self.next(context)?];
            let by_graph = self.runner.run(context, &self.network, &streams)?;
            let [StreamStep { window, .. }] = streams;
            let slot = window.steps.saturating_sub(ACTIVE) % window.size;
            self.commit(window, (FinishedLatents::new(self.latents.slice(0, slot..slot + 1)), 0), by_graph);
        }
        let window = &self.state.window;
        Ok(match window.committed().checked_sub(1) {
            Some(first) => Step { ready: Some(c"frame"), first, count: 1, steps_left: 1, ..Step::default() },
            None => Step { steps_left: ACTIVE - window.steps, ..Step::default() },
        })
    }

    fn prepare_batch(context: &Context, samplers: &mut [&mut Self]) -> Result<()> {
        let (most, pose) = (samplers[0].model.streams_per_pass, samplers[0].model.config.pose);
        let finished = FinishedLatents::new(context.owned(Dtype::F32, &[samplers.len(), pose])?);
        // The first sampler's work is queued after every other's, so it may take the workspace of any.
        if let Some(holder) = samplers.iter().position(|sampler| !sampler.runner.workspace.is_empty()) {
            samplers[0].runner.workspace = std::mem::take(&mut samplers[holder].runner.workspace);
        }
        let kind = |sampler: &Self| (sampler.network.dtype.size(), passes(sampler.guidance, sampler.null.as_deref()));
        let mut waiting: Vec<_> = (0..samplers.len()).filter(|&index| !samplers[index].ahead).collect();
        waiting.sort_by_key(|&index| kind(samplers[index]));
        while let Some(&first) = waiting.first() {
            let alike = waiting.iter().take_while(|&&index| kind(samplers[index]) == kind(samplers[first])).count();
            // Each group's inputs are made only now, while the GPU runs the group before it.
            let (mut indices, mut streams) = (Vec::new(), Vec::new());
            for index in waiting.drain(..alike.div_ceil(alike.div_ceil(most))) {
                let sampler = &mut *samplers[index];
                sampler.texts.limit(context, &sampler.state.window)?;
                // A stream that cannot step is left out, and fails in its own `step`.
                if let Ok(stream) = sampler.next(context) {
                    indices.push(index);
                    streams.push(StreamStep { out: Some(finished.place(index)), ..stream });
                }
            }
            if streams.is_empty() {
                continue;
            }
            let network = samplers[first].network.clone();
            let by_graph = samplers[0].runner.run(context, &network, &streams)?;
            for (index, stream) in indices.into_iter().zip(streams) {
                samplers[index].commit(stream.window, (finished.clone(), index), by_graph);
                samplers[index].ahead = true;
            }
        }
        Ok(())
    }

    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor> {
        if name == "frame" {
            return self
                .latest_frame(context)
                .map(|frame| Tensor::from_f32(frame, &[1, crate::config::ROOT + self.model.config.pose]));
        }
        ensure!(
            self.model.config.has_skeleton,
            Unsupported,
            "this model's frames are not in the form mei138, so it gives no `{name}`"
        );
        let frame = self.latest_frame(context)?;
        let [joints, rotations] = self.skeleton.poses([(self.state.placement, frame.as_slice())].into_iter())?;
        Ok(if name == "joints" { joints } else { rotations })
    }

    fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let snapshot = context.cache_option::<Snapshot>(updates, "snapshot")?;
        let restored = snapshot.map(|snapshot| self.adopted(context, snapshot)).transpose()?;
        let base = restored.as_ref().unwrap_or(&self.state);
        let mut steering = base.steering.clone();
        steering.follow(context, updates, base.window.pending())?;
        steering.prompt = self.texts.prompt(context, &self.model, &self.network, updates, steering.prompt)?;

        if let Some((snapshot, state)) = snapshot.zip(restored) {
            context.copy(&snapshot.latents, &self.latents)?;
            state.window.frames.iter().for_each(|frame| self.texts.hold(&frame.prompt.text));
            (self.state, self.latest, self.ahead) = (state, None, false);
        }
        self.state.steering = steering;
        Ok(())
    }

    fn fork_cache(&mut self, context: &Context, name: &str) -> Result<Box<dyn Any + Send>> {
        if name != "snapshot" {
            return Err(unknown_name("cache", name, ["snapshot"]));
        }
        Ok(Box::new(Snapshot { state: self.state.clone(), latents: context.to_host(&self.latents, Dtype::F32)? }))
    }
}
