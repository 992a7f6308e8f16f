//! The flags that commands share, and the runtime and model that they ask for.

use crate::console::{self, CONSOLE, gigabytes, members, plain};
use crate::output::Inputs;
use crate::{hub, input, seed};
use anyhow::{Context, Result, bail, ensure};
use rillet_rs::{Model, Rank, Runtime, Settings};
use serde_json::{Value as Json, json};
use std::cell::OnceCell;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Flags {
    /// cpu or cuda[:N]; a GPU if one works unless given
    #[arg(long)]
    pub device: Option<String>,
    /// f32, bf16, fp8 or int8; f32 on the CPU and bf16 on CUDA unless given
    #[arg(long)]
    precision: Option<String>,
    /// A LoRA to merge into the network; may be repeated
    #[arg(long, value_name = "FILE[:STRENGTH]")]
    lora: Vec<String>,
    /// A file that replaces the folder's main network
    #[arg(long, value_name = "FILE")]
    weights: Option<String>,
    /// The publisher's YAML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
    /// Devices to split the work over; 1, or those of the job that torchrun, mpirun or srun started, unless given
    #[arg(long, value_name = "N")]
    pub ranks: Option<usize>,
    /// The most memory to allocate on the device, such as 24G
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    memory: Option<u64>,
    /// An option of the runtime, of loading or of the task that runs, as `rillet info` lists them; the value is JSON or a bare string
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
}

/// A model's path, with or without `-m`.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct ModelWithOptionalFlag {
    /// The model's folder, a weight file in it, or OWNER/NAME on the Hugging Face hub
    model: Option<PathBuf>,
    /// The model, as a flag
    #[arg(short = 'm', long = "model", value_name = "MODEL")]
    flagged: Option<PathBuf>,
}

impl ModelWithOptionalFlag {
    pub fn path(&self) -> &Path {
        self.model.as_ref().or(self.flagged.as_ref()).expect("one is required")
    }
}

pub struct Session {
    pub runtime: Runtime,
    pub settings: Settings,
    /// Whether this is the rank that writes the results.
    pub leads: bool,
    /// The schema of the runtime's options.
    pub runtime_schema: Json,
    options: Json,
    load: Json,
    /// The folder or the weight file that the model was loaded from.
    loaded_from: OnceCell<PathBuf>,
}

fn parse_bytes(text: &str) -> Result<u64> {
    let text = text.trim().to_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (base, prefix) =
        unit.strip_suffix("IB").map_or((1000f64, unit.trim_end_matches('B')), |prefix| (1024.0, prefix));
    let power = ["", "K", "M", "G", "T"].iter().position(|known| *known == prefix);
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * base.powi(power as i32));
    bytes
        .filter(|bytes| (1.0..1e18).contains(bytes))
        .map(|bytes| bytes as u64)
        .context("give a size such as 24G, 22.5GiB or 800M")
}

/// Parses `WxH`.
pub fn parse_size(text: &str) -> Result<[usize; 2]> {
    let sides = text
        .split_once(['x', 'X', '*', '×'])
        .and_then(|(width, height)| Some([width.trim().parse().ok()?, height.trim().parse().ok()?]));
    sides.context("give the width and the height, such as 1280x704")
}

/// JSON has no NaN or infinity, and would pass one on as if it had not been given.
pub fn parse_finite(text: &str) -> Result<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).context("give a finite number")
}

/// The library looks in the model's folder first, but a file that the user can see from here is the one that is meant.
fn find_from_here(path: &mut String) -> Result<()> {
    if let Some(found) = std::path::absolute(input::file(&path)?).ok().filter(|path| path.exists()) {
        *path = found.to_string_lossy().into_owned();
    }
    Ok(())
}

/// Whether an option of loading takes the path of a file.
pub fn names_a_file(option: &str) -> bool {
    ["weights", "config", "lora"].contains(&option) || option.ends_with("_file")
}

pub fn strings_in(value: &mut Json) -> Vec<&mut String> {
    match value {
        Json::String(text) => vec![text],
        Json::Array(items) => items.iter_mut().flat_map(strings_in).collect(),
        Json::Object(fields) => fields.values_mut().flat_map(strings_in).collect(),
        _ => Vec::new(),
    }
}

/// Gives the full path to each file among the options of loading that can be seen from here.
pub fn locate_files(load: &mut Json) -> Result<()> {
    let files = load.as_object_mut().into_iter().flatten().filter(|(name, _)| names_a_file(name));
    files.flat_map(|(_, value)| strings_in(value)).try_for_each(find_from_here)
}

fn parse_lora(text: &str) -> Json {
    let split = text
        .rsplit_once(':')
        .and_then(|(file, strength)| Some((file, strength.parse::<f64>().ok().filter(|value| value.is_finite())?)));
    let (file, strength) = split.filter(|_| !Path::new(text).exists()).unwrap_or((text, 1.0));
    json!({"file": file, "strength": strength})
}

impl Flags {
    /// Whether none but `--device` is given.
    pub fn has_only_device(&self) -> bool {
        let Self { device: _, precision, lora, weights, config, ranks, memory, set } = self;
        let texts = [precision, weights, config].into_iter().flatten().chain(lora).chain(set);
        texts.count() == 0 && memory.is_none() && ranks.is_none_or(|count| count == 1)
    }

    /// Reads the pipes among the files that these flags name, and among the command's own inputs.
    pub fn read_pipes(&self, prompt: Option<&str>, files: impl IntoIterator<Item = PathBuf>) -> Result<()> {
        let loras = self.lora.iter().map(|text| plain(&parse_lora(text)["file"]));
        let settings = self.set.iter().filter_map(|setting| setting.split_once('='));
        let set = settings.filter(|(name, _)| names_a_file(name) || *name == "path").map(|(_, file)| file.to_owned());
        let own = self.weights.iter().chain(&self.config).cloned().chain(loras).chain(set);
        input::read_pipes(prompt, own.map(PathBuf::from).chain(files))
    }

    /// The options of loading, from the flags and from the settings that any family has.
    fn load_options(&self, settings: &Settings, probe: &Json) -> Result<Json> {
        let loras = (!self.lora.is_empty()).then(|| self.lora.iter().map(|text| parse_lora(text)).collect::<Json>());
        let mut load =
            json!({"precision": self.precision, "lora": loras, "weights": self.weights, "config": self.config});
        members(&probe["families"]).for_each(|(_, schema)| settings.apply(&schema["load"], &mut load));
        locate_files(&mut load).map(|()| load)
    }

    /// As [`Session::locate`], without starting a device.
    pub fn locate(&self, model: &Path) -> Result<hub::Plan> {
        let settings = Settings::parse(&self.set)?;
        let load = self.load_options(&settings, &rillet_rs::probe_plugins()?)?;
        settings.unused().next().map_or(Ok(()), |name| bail!("`{name}` is not an option of loading"))?;
        hub::Plan::new(model, &load)
    }

    /// Calls `work` as each rank.
    pub fn on_ranks(&self, work: impl Fn(&Rank) -> Result<()> + Sync) -> Result<()> {
        self.on_ranks_reading(None, [], work)
    }

    /// Calls `work` as each rank, for a command with a prompt and input files, which every rank can then read even if they are pipes.
    pub fn on_ranks_reading(
        &self,
        prompt: Option<&str>,
        files: impl IntoIterator<Item = PathBuf>,
        work: impl Fn(&Rank) -> Result<()> + Sync,
    ) -> Result<()> {
        self.read_pipes(prompt, files)?;
        rillet_rs::on_ranks(self.ranks, self.device.as_deref(), &Settings::parse(&self.set)?, |rank| {
            console::speak(rank.leads());
            seed::share_among(rank);
            work(rank)
        })
    }
}

impl Session {
    pub fn start(flags: &Flags, rank: &Rank) -> Result<Self> {
        Self::start_with(flags, rank, json!({}))
    }

    /// `options` has the command's own defaults for the runtime.
    pub fn start_with(flags: &Flags, rank: &Rank, mut options: Json) -> Result<Self> {
        let (settings, mut probe) = (Settings::parse(&flags.set)?, rillet_rs::probe_plugins()?);
        (options["device"], options["memory_budget"]) = (json!(flags.device), json!(flags.memory));
        rank.apply(&mut options);
        settings.apply(&probe["runtime_options"], &mut options);
        let runtime = Runtime::observed(&options, &*CONSOLE)?;

        let load = flags.load_options(&settings, &probe)?;
        Ok(Self {
            runtime,
            settings,
            leads: rank.leads(),
            runtime_schema: probe["runtime_options"].take(),
            options,
            load,
            loaded_from: OnceCell::new(),
        })
    }

    /// A session with these options on another device, as a single rank.
    pub fn on_device(&self, device: &str) -> Result<Self> {
        let mut options = self.options.clone();
        options["device"] = device.into();
        let mut load = self.load.clone();
        for all in [&mut options, &mut load].into_iter().filter_map(Json::as_object_mut) {
            all.retain(|name, _| !name.contains("rank") && !name.starts_with("split_"));
        }
        Ok(Self {
            runtime: Runtime::observed(&options, &*CONSOLE)?,
            settings: Settings::parse(&[])?,
            leads: true,
            runtime_schema: self.runtime_schema.clone(),
            options,
            load,
            loaded_from: OnceCell::new(),
        })
    }

    /// Where a model's files are or will be, with what the flags say of loading. No weights are fetched.
    pub fn locate(&self, model: &Path) -> Result<hub::Plan> {
        hub::Plan::new(model, &self.load)
    }

    pub fn open(&self, model: &Path) -> Result<Model> {
        self.open_at(&self.locate(model)?)
    }

    /// No weights are read until they are needed, so that a bad request is refused at once.
    pub fn open_at(&self, plan: &hub::Plan) -> Result<Model> {
        self.load(plan, json!({"parts": []}))
    }

    /// Fetches and loads a model, with the plan's options over some `usual` ones. Also refuses a setting that is no option of anything.
    pub fn load(&self, plan: &hub::Plan, usual: Json) -> Result<Model> {
        plan.fetch()?;
        let given = members(&plan.load).filter(|(_, value)| !value.is_null());
        let options = members(&usual).chain(given).map(|(name, value)| (name.clone(), value.clone())).collect();
        let model = self.runtime.load(&plan.path, &options)?;
        self.loaded_from.get_or_init(|| plan.path.clone());
        if self.settings.unused().next().is_some() {
            let schema = model.describe()?["schema"].take();
            let of_tasks = members(&schema["tasks"]).map(|(_, task)| &task["options"]);
            let known: Vec<&str> = of_tasks
                .chain([&self.runtime_schema, &schema["load"]])
                .flat_map(members)
                .map(|(name, _)| name.as_str())
                .collect();
            if let Some(name) = self.settings.unused().find(|name| !known.contains(name)) {
                let near = rillet_base::nearest_name(name, known);
                let hint = near.map_or("`rillet info` lists them".into(), |near| format!("did you mean `{near}`?"));
                bail!("unknown option `{name}`; {hint}");
            }
        }
        Ok(model)
    }

    /// The options of loading that the user gave.
    pub fn load_options(&self) -> &Json {
        &self.load
    }

    /// The files of the model that this session has loaded, by its description.
    pub fn inputs(&self, description: &Json) -> Inputs {
        self.loaded_from.get().map(|path| Inputs::of_model(path, description)).unwrap_or_default()
    }

    /// The settings that the decoder of the described model takes.
    pub fn decoder_options(&self, description: &Json) -> Json {
        let mut options = json!({});
        self.settings.apply(&description["schema"]["tasks"]["decoder"]["options"], &mut options);
        options
    }

    /// Refuses a `--set` of an option that the command fills itself.
    pub fn refuse_setting(&self, name: &str, reason: &str) -> Result<()> {
        ensure!(self.settings.get(name).is_none(), "`{name}` cannot be set here; {reason}");
        Ok(())
    }

    /// Says which device was taken, if the user did not choose.
    pub fn announce_device(&self, flags: &Flags) -> Result<()> {
        if flags.device.is_none() {
            CONSOLE.say(&format!("device: {}", self.device_name()?));
        }
        Ok(())
    }

    /// Refuses each `--set` that nothing has taken, in a command that runs no task.
    pub fn refuse_other_settings(&self) -> Result<()> {
        self.settings
            .unused()
            .next()
            .map_or(Ok(()), |name| bail!("`{name}` is not an option of the runtime or of loading"))
    }

    /// The device and its kind, such as `cuda:0 (NVIDIA H100)`.
    pub fn device_name(&self) -> Result<String> {
        let description = self.runtime.describe()?;
        let detail = description["gpu"]["name"]
            .as_str()
            .map_or(format!("{} threads", description["options"]["threads"]), str::to_owned);
        Ok(format!("{} ({detail})", plain(&description["options"]["device"])))
    }
}

/// Shows the profile, if the option `profile` asked for one.
impl Drop for Session {
    fn drop(&mut self) {
        for (name, stage) in members(&self.runtime.describe().unwrap_or_default()["profile"]) {
            let (seconds, peak) = (stage["seconds"].as_f64().unwrap_or(f64::NAN), gigabytes(&stage["peak_bytes"]));
            CONSOLE.say(&format!(
                "{name:18}{:>6} times{seconds:10.3} s{peak:9.3} GB at the peak",
                stage["count"].to_string()
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_sizes_as_people_type_them() {
        let bytes = ["24G", "1.5 GiB", "800mb", "12", "G", "-1G", "3X"].map(|text| parse_bytes(text).ok());
        assert_eq!(bytes, [Some(24_000_000_000), Some(3 << 29), Some(800_000_000), Some(12), None, None, None]);
        assert_eq!(
            ["64x32", "1280*704", "64"].map(|text| parse_size(text).ok()),
            [Some([64, 32]), Some([1280, 704]), None]
        );
        assert_eq!(
            [parse_lora("a:b.pt:0.5"), parse_lora("a:b.pt")],
            [json!({"file": "a:b.pt", "strength": 0.5}), json!({"file": "a:b.pt", "strength": 1.0})]
        );
    }
}
