//! The stream behind the page: its prompt, controls and saved moments, which all open pages share.

use super::audience::Audience;
use super::playback::Playback;
use crate::console::{items, members, plain};
use crate::http::random_id;
use crate::task::{Request, Task};
use crate::video::frame_rate;
use anyhow::{Context, Result, ensure};
use rillet_rs::{Model, Options, Pixels, Tensor};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use std::collections::VecDeque;
use std::sync::Arc;

/// Each saved moment may come to hold as much memory as the stream's own cache.
const MOST_MOMENTS: usize = 4;
/// In characters. Text encoders read far fewer.
const LONGEST_PROMPT: usize = 4000;
const REMEMBERED_CHANGES: usize = 8;
/// The updates that have a place of their own on the page, or that are the player's.
const NOT_CONTROLS: [&str; 7] = ["prompt", "prompts", "prompt_weights", "cut", "restart", "close_block", "inputs"];

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case", deny_unknown_fields)]
pub enum Command {
    Status {},
    Steer {
        prompt: String,
        cut: bool,
    },
    /// Mixes the prompt with another, which has this share.
    Blend {
        prompt: String,
        weight: f64,
    },
    Set {
        name: String,
        value: Json,
    },
    /// Starts the video again, on the frames that the page `feeder` sends for one of the model's `inputs`; or on none.
    Input {
        input: Option<String>,
        feeder: Option<String>,
    },
    /// Keeps the start of the block that has the frame on the page's screen.
    Save {
        playback: String,
        frame: i64,
    },
    Rewind {
        moment: String,
    },
    Forget {
        moment: String,
    },
}

struct Moment {
    /// Random, so that a page which is out of date can name no other moment.
    id: String,
    frame: i64,
    request: Options,
    /// The request's prompts and controls.
    values: Json,
}

pub struct Studio {
    model: Model,
    description: Json,
    /// The stream's options, with the latest prompt and controls. It has no prompt until one is given.
    options: Json,
    player_options: Json,
    image: Option<Tensor>,
    /// The latest description of a stream.
    pub stream: Json,
    playback: Option<Playback>,
    /// The latest prompts of this playback, each with the number of its change.
    prompts: VecDeque<(i64, String)>,
    /// The latest changes of this playback, each with the options before and after it, in case the stream refuses it.
    undo: VecDeque<(i64, [Json; 2])>,
    /// The page that sends the input frames.
    feeder: Option<String>,
    moments: Vec<Moment>,
    pub audience: Arc<Audience>,
}

fn checked_prompt(text: String) -> Result<Option<String>> {
    let length = text.chars().count();
    ensure!(length <= LONGEST_PROMPT, "the prompt has {length} characters, and the most is {LONGEST_PROMPT}");
    Ok(Some(text).filter(|text| !text.trim().is_empty()))
}

/// What a request or a change says to show, in words.
fn caption(values: &Json) -> Option<String> {
    let weights = items(&values["prompt_weights"][0]).filter_map(Json::as_f64);
    let parts: Vec<_> = items(&values["prompts"])
        .zip(weights)
        .map(|(text, share)| format!("{:.0}% {}", 100.0 * share, plain(text)))
        .collect();
    values["prompt"].as_str().map(str::to_owned).or((!parts.is_empty()).then(|| parts.join(" + ")))
}

impl Studio {
    pub fn new(model: Model, request: Request, image: Option<Tensor>, player_options: Json) -> Result<Self> {
        let mut studio = Self {
            model,
            description: request.task.model.clone(),
            options: request.options,
            player_options,
            image,
            stream: Json::Null,
            playback: None,
            prompts: VecDeque::new(),
            undo: VecDeque::new(),
            feeder: None,
            moments: Vec::new(),
            audience: Arc::default(),
        };
        if studio.player_options["fps"].is_null() {
            studio.player_options["fps"] = frame_rate(&studio.description)?.into();
        }
        studio.start(studio.options.clone())?;
        // The image may have decided the size, and a stream with an input starts without the image.
        for side in ["width", "height"].into_iter().filter(|side| studio.image.is_some() && request.task.has(side)) {
            studio.options[side] = studio.stream[side].clone();
        }
        Ok(studio)
    }

    /// Gives the status, with the number of any `change` that the command made.
    pub fn obey(&mut self, command: Command) -> Result<Json> {
        let change = match command {
            Command::Status {} => None,
            Command::Steer { prompt, cut } => self.steer(prompt, cut)?,
            Command::Blend { prompt, weight } => self.blend(prompt, weight)?,
            Command::Set { name, value } => self.set(&name, value)?,
            Command::Input { input, feeder } => self.choose_input(input, feeder).map(|()| None)?,
            Command::Save { playback, frame } => self.save(&playback, frame).map(|()| None)?,
            Command::Rewind { moment } => self.rewind(&moment).map(|()| None)?,
            Command::Forget { moment } => {
                self.moments.retain(|kept| kept.id != moment);
                None
            }
        };
        let mut status = self.publish()?;
        status["change"] = change.into();
        Ok(status)
    }

    /// Sends the status to every page, and gives it.
    pub fn publish(&mut self) -> Result<Json> {
        let mut player = self.playback.as_ref().map(|playback| playback.controls.describe()).transpose()?;
        if let Some(player) = &mut player {
            self.stream = player["stream"].take();
            let is_refused = |number: i64| items(&player["refusals"]).any(|refusal| refusal["change"] == number);
            self.prompts.retain(|(number, _)| !is_refused(*number));
            for (_, [before, after]) in self.undo.iter().rev().filter(|(number, _)| is_refused(*number)) {
                for (name, _) in members(before).chain(members(after)) {
                    if self.options[name] == after[name] {
                        self.options[name] = before[name].clone();
                    }
                }
            }
            self.undo.retain(|(number, _)| !is_refused(*number));
        }
        let (task, Self { stream, options, .. }) = (self.task()?, &*self);
        let moment = |one: &Moment| json!({"id": one.id, "frame": one.frame, "prompt": caption(&one.values)});
        let status = json!({
            "fps": self.player_options["fps"], "width": stream["width"], "height": stream["height"],
            "playback": self.playback.as_ref().map(|playback| &playback.id), "player": player,
            "problem": self.playback.as_ref().and_then(Playback::problem),
            "prompts": self.prompts, "longest_prompt": LONGEST_PROMPT, "controls": self.controls()?,
            "blend": options["prompt_weights"][0][1].as_f64().map(|weight| json!([options["prompts"][1], weight])),
            "cached": stream["cached_frames"], "pinned": stream["pinned_frames"],
            "inputs": self.description["inputs"], "input": options["inputs"][0], "feeder": self.feeder,
            "moments": self.moments.iter().map(moment).collect::<Json>(),
            "can": {
                "cut": self.offers(task, "cut"), "save": self.keeps_snapshots(options)?,
                "blend": self.offers(task, "prompts") && self.offers(task, "prompt_weights"),
            },
        });
        self.audience.send_status(Some(&status));
        Ok(status)
    }

    /// Frames that come before there is a prompt are not needed.
    pub fn input(&self, feeder: &str, pixels: &Pixels, captured: f64) -> Result<()> {
        ensure!(self.feeder.as_deref() == Some(feeder), "the stream takes no frames from this page");
        self.playback.iter().try_for_each(|playback| playback.input(pixels, captured))
    }

    fn task(&self) -> Result<Task<'_>> {
        Task::need(&self.description, "stream")
    }

    /// Whether the stream has this update, and does not say that it would have no effect.
    fn offers(&self, task: Task, update: &str) -> bool {
        let in_effect = self.stream["controls"].as_array();
        task.has_update(update) && in_effect.is_none_or(|names| names.iter().any(|name| name == update))
    }

    fn keeps_snapshots(&self, options: &Json) -> Result<bool> {
        Ok(self.task()?.has("cache") && options["inputs"][0].is_null())
    }

    /// The schema of each number, switch or choice that can change between blocks, with its `name` and its `value`.
    fn controls(&self) -> Result<Vec<Json>> {
        let task = self.task()?;
        let control = |(name, spec): (&String, &Json)| {
            let value =
                Some(&self.options[name]).filter(|value| !value.is_null()).unwrap_or(&self.stream["options"][name]);
            let is_plain = match spec["type"].as_str()? {
                "string" => spec["choices"].is_array(),
                "list" => spec["items"]["type"] == "float" && !value[0].is_null(),
                other => ["bool", "int", "float"].contains(&other),
            };
            let mut control = spec.clone();
            (control["name"], control["value"]) = (name.as_str().into(), value.clone());
            (is_plain && self.offers(task, name) && !NOT_CONTROLS.contains(&name.as_str())).then_some(control)
        };
        Ok(members(&task.schema["updates"]).filter_map(control).collect())
    }

    /// Starts the video with these options. With no prompt among them it only checks them, which also loads the weights.
    fn start(&mut self, options: Json) -> Result<()> {
        let (mut request, has_prompt) = (options.clone(), caption(&options).is_some());
        if !has_prompt {
            request["prompt"] = "a video".into();
        }
        let mut image = self.image.iter().filter(|_| options["inputs"][0].is_null());
        let request = image.try_fold(Options::new(&request)?, |all, image| all.with_tensor("image", image.clone()))?;
        if has_prompt {
            // Two streams may not fit in memory.
            self.playback = None;
            return self.play(&request, options);
        }
        self.stream = self.model.player(&request, &Options::new(&self.player_options)?)?.describe()?["stream"].take();
        self.options = options;
        Ok(())
    }

    fn play(&mut self, request: &Options, options: Json) -> Result<()> {
        let mut settings = self.player_options.clone();
        settings["snapshots"] = self.keeps_snapshots(&options)?.into();
        let player = self.model.player(request, &Options::new(&settings)?)?;
        let fps = settings["fps"].as_f64().unwrap_or(1.0).ceil() as usize;
        self.stream = player.describe()?["stream"].take();
        self.playback = Some(Playback::start(player, fps, self.audience.clone())?);
        self.prompts = caption(&options).map(|text| (0, text)).into_iter().collect();
        self.undo.clear();
        self.options = options;
        Ok(())
    }

    /// Steers the video. One that has not started, or has failed, starts with the updates as options.
    fn change(&mut self, updates: Json) -> Result<Option<i64>> {
        let (task, mut options, text) = (self.task()?, self.options.clone(), caption(&updates));
        if let Some(options) = options.as_object_mut().filter(|_| text.is_some()) {
            options.retain(|name, _| !["prompt", "prompts", "prompt_weights"].contains(&name.as_str()));
        }
        for (name, value) in members(&updates).filter(|(name, _)| task.has(name)) {
            items(&task.schema["options"][name]["clears"]).for_each(|list| options[plain(list)] = json!([]));
            options[name] = value.clone();
        }
        let Some(playback) = self.playback.as_ref().filter(|playback| playback.problem().is_none()) else {
            return self.start(options).map(|()| self.playback.as_ref().map(|_| 0));
        };
        if let Some((name, _)) = members(&updates).find(|(name, _)| !task.has_update(name)) {
            anyhow::bail!("{} has no update `{name}`", task.title());
        }
        let number = playback.controls.steer(&Options::new(&updates)?)?;
        if let Some(text) = text {
            if self.prompts.len() == REMEMBERED_CHANGES {
                self.prompts.pop_front();
            }
            self.prompts.push_back((number, text));
        }
        if self.undo.len() == REMEMBERED_CHANGES {
            self.undo.pop_front();
        }
        self.undo.push_back((number, [std::mem::replace(&mut self.options, options.clone()), options]));
        Ok(Some(number))
    }

    fn steer(&mut self, prompt: String, cut: bool) -> Result<Option<i64>> {
        let prompt = checked_prompt(prompt)?;
        ensure!(prompt.is_some() || (cut && self.playback.is_some()), "the prompt is empty");
        ensure!(!cut || self.offers(self.task()?, "cut"), "this stream has no update `cut` that starts a shot");
        let updates = [("prompt", prompt.map(Json::from)), ("cut", cut.then_some(true.into()))];
        self.change(updates.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
    }

    fn blend(&mut self, other: String, weight: f64) -> Result<Option<i64>> {
        let other = checked_prompt(other)?.context("give a second prompt to blend with")?;
        let first = self.options["prompt"].as_str().or(self.options["prompts"][0].as_str());
        let first = first.context("give a prompt first")?;
        ensure!((0.0..=1.0).contains(&weight), "the weight is {weight}, and must be from 0 to 1");
        self.change(json!({"prompts": [first, other], "prompt_weights": [[1.0 - weight, weight]]}))
    }

    fn set(&mut self, name: &str, value: Json) -> Result<Option<i64>> {
        ensure!(self.controls()?.iter().any(|control| control["name"] == name), "the stream has no control `{name}`");
        ensure!(!value.is_null(), "`{name}` needs a value");
        self.change(json!({name: value}))
    }

    fn choose_input(&mut self, input: Option<String>, feeder: Option<String>) -> Result<()> {
        let mut options = self.options.clone();
        if let Some(input) = &input {
            let is_known = items(&self.description["inputs"]).any(|known| known == input);
            ensure!(is_known, "this model has no input `{input}`");
            options["inputs"] = json!([input]);
        } else if let Some(options) = options.as_object_mut() {
            options.remove("inputs");
        }
        if options != self.options {
            self.start(options)?;
        }
        self.feeder = input.and(feeder);
        Ok(())
    }

    fn save(&mut self, playback: &str, frame: i64) -> Result<()> {
        self.task()?.need_option("Save moment", "cache")?;
        ensure!(self.moments.len() < MOST_MOMENTS, "{MOST_MOMENTS} moments are saved; forget one first");
        let playback = self.playback.as_ref().filter(|current| current.id == playback);
        let controls = &playback.context("there is nothing to save yet")?.controls;
        let starts = controls.describe()?["snapshots"].take();
        let request = controls.snapshot(frame)?;
        let start = items(&starts).filter_map(Json::as_i64).filter(|start| *start <= frame).max().unwrap_or(frame);
        let (task, listed) = (self.task()?, request.json()?);
        let is_value = |name: &str| !["tensor", "cache"].contains(&&*plain(&task.schema["options"][name]["type"]));
        let values =
            members(&listed).filter(|(name, _)| is_value(name)).map(|(name, one)| (name, one.clone())).collect();
        self.moments.push(Moment { id: random_id()?, frame: start, request, values });
        Ok(())
    }

    fn rewind(&mut self, id: &str) -> Result<()> {
        let place = self.moments.iter().position(|moment| moment.id == id).context("that moment has been forgotten")?;
        let moment = self.moments.remove(place);
        (self.playback, self.feeder) = (None, None);
        let outcome = self.play(&moment.request, moment.values.clone());
        self.moments.insert(place, moment);
        outcome
    }
}
