//! A task of a model, as the commands see it through the interfaces of `docs/interfaces.md`.

use crate::console::{items, members, plain};
use anyhow::{Result, bail, ensure};
use rillet_rs::Settings;
use serde_json::{Value as Json, json};

/// The tasks that generate video, in order of preference.
pub const VIDEO_TASKS: [&str; 3] = ["stream", "generate", "video"];

#[derive(Clone, Copy)]
pub struct Task<'a> {
    /// The model's description.
    pub model: &'a Json,
    pub name: &'a str,
    pub schema: &'a Json,
}

impl<'a> Task<'a> {
    pub fn find(model: &'a Json, name: &str) -> Option<Self> {
        let (name, schema) = model["schema"]["tasks"].as_object()?.get_key_value(name)?;
        Some(Self { model, name, schema })
    }

    pub fn need(model: &'a Json, name: &str) -> Result<Self> {
        match Self::find(model, name) {
            Some(task) => Ok(task),
            None => bail!("the {} family has no task `{name}`; `rillet info` lists its own", plain(&model["family"])),
        }
    }

    /// The task with which the model generates video: its default one, unless that is for something else.
    pub fn video(model: &'a Json) -> Option<Self> {
        let default = model["default_task"].as_str().filter(|name| VIDEO_TASKS.contains(name));
        default.into_iter().chain(VIDEO_TASKS).find_map(|name| Self::find(model, name))
    }

    /// The task with which the model generates an image. A video's first frame serves if it has none.
    pub fn image(model: &'a Json) -> Result<Self> {
        Self::need(model, "image").or_else(|lack| Self::video(model).ok_or(lack))
    }

    pub fn is_video(&self) -> bool {
        VIDEO_TASKS.contains(&self.name)
    }

    pub fn has(&self, option: &str) -> bool {
        self.schema["options"].get(option).is_some()
    }

    pub fn has_update(&self, update: &str) -> bool {
        self.schema["updates"].get(update).is_some()
    }

    pub fn has_output(&self, output: &str) -> bool {
        self.schema["outputs"].get(output).is_some()
    }

    /// The option that is marked with a role, or else the one that is named like it and has no other.
    pub fn role(&self, role: &str) -> Option<&'a str> {
        let options = || members(&self.schema["options"]);
        let marked = options().find(|(_, spec)| spec["role"] == role);
        let named = || options().find(|(name, spec)| *name == role && spec["role"].is_null());
        marked.or_else(named).map(|(name, _)| name.as_str())
    }

    /// An option's value when it is not given: the model's default, else the schema's, else null.
    pub fn default(&self, option: &str) -> &'a Json {
        let of_model = &self.model["defaults"][self.name][option];
        if of_model.is_null() { &self.schema["options"][option]["default"] } else { of_model }
    }

    /// The caches that a stream with these options in force continues from. With guidance, each branch has one.
    pub fn stream_caches(&self, in_force: &Json) -> Vec<&'static str> {
        let is_guided =
            self.role("guidance").and_then(|name| in_force[name].as_f64()).is_some_and(|scale| scale != 1.0);
        ["cache"].into_iter().chain((is_guided && self.has("negative_cache")).then_some("negative_cache")).collect()
    }

    /// Names the task in a message, as in "the task `stream` of the waves family".
    pub fn title(&self) -> String {
        format!("the task `{}` of the {} family", self.name, plain(&self.model["family"]))
    }

    /// Refuses a flag whose option the task lacks.
    pub fn need_option(&self, flag: &str, option: &str) -> Result<()> {
        ensure!(self.has(option), "{flag} cannot be used: {} has no option `{option}`", self.title());
        Ok(())
    }

    pub fn request(self) -> Request<'a> {
        Request { task: self, options: json!({}) }
    }
}

/// The options for a task. It holds only those that the user gave, so that the family's defaults decide the rest.
#[derive(Clone)]
pub struct Request<'a> {
    pub task: Task<'a>,
    pub options: Json,
}

impl Request<'_> {
    /// Sets an option from a flag, if the flag was given.
    pub fn set(&mut self, flag: &str, option: &str, value: Option<impl Into<Json>>) -> Result<()> {
        if let Some(value) = value {
            self.task.need_option(flag, option)?;
            self.options[option] = value.into();
        }
        Ok(())
    }

    pub fn set_size(&mut self, size: Option<[usize; 2]>) -> Result<()> {
        self.set("--size", "width", size.map(|size| size[0]))?;
        self.set("--size", "height", size.map(|size| size[1]))
    }

    /// Sets the option that has a role from a flag, if the flag was given.
    pub fn set_role(&mut self, flag: &str, role: &str, value: Option<impl Into<Json>>) -> Result<()> {
        let Some(value) = value else { return Ok(()) };
        let Some(option) = self.task.role(role) else {
            bail!("{flag} cannot be used: {} has no option with the role `{role}`", self.task.title());
        };
        self.options[option] = value.into();
        for list in items(&self.task.schema["options"][option]["clears"]) {
            self.options[plain(list)] = json!([]);
        }
        Ok(())
    }

    /// For an image from a video's task. A stream is stopped at its first frame, but a clip is denoised whole.
    pub fn ask_for_one_frame(&mut self) {
        if self.task.is_video() && self.task.name != "stream" && self.task.has("pixel_frames") {
            self.options["pixel_frames"] = 1.into();
        }
    }

    /// Adds each `--set` that names one of the task's options.
    pub fn add_settings(&mut self, settings: &Settings) {
        settings.apply(&self.task.schema["options"], &mut self.options);
    }

    /// Also adds each `--set` that nothing has taken, so that the library refuses it by name.
    pub fn add_remaining_settings(&mut self, settings: &Settings) {
        self.add_settings(settings);
        settings.apply_rest(&mut self.options);
    }

    /// An option's value, given or by default.
    pub fn value(&self, option: &str) -> &Json {
        if self.options[option].is_null() { self.task.default(option) } else { &self.options[option] }
    }

    /// The same request for the sample of this index, which is added to the seed.
    pub fn for_sample(&self, index: i64) -> Result<Self> {
        let (mut request, seed) = (self.clone(), self.value("seed").as_i64().unwrap_or(0));
        request.set("several samples of a prompt", "seed", (index > 0).then(|| seed.wrapping_add(index)))?;
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_finds_its_role_and_sends_nothing_else() {
        let options = json!({
            "steps": {"role": "max_tokens"}, "count": {"role": "steps", "clears": ["levels"]}, "guidance": {}, "seed": {"default": 7},
        });
        let model = json!({"family": "toy", "schema": {"tasks": {"image": {"options": options}}}});
        let mut request = Task::need(&model, "image").unwrap().request();
        request.set_role("--shift", "shift", None::<f64>).unwrap();
        request.set("--size", "width", None::<i64>).unwrap();
        assert_eq!(request.options, json!({}));
        request.set_role("--steps", "steps", Some(3)).unwrap();
        request.set_role("--guidance", "guidance", Some(2)).unwrap();
        assert_eq!(request.for_sample(2).unwrap().options, json!({"count": 3, "levels": [], "guidance": 2, "seed": 9}));
        assert_eq!(
            request.set_role("--shift", "shift", Some(1)).unwrap_err().to_string(),
            "--shift cannot be used: the task `image` of the toy family has no option with the role `shift`"
        );
    }
}
