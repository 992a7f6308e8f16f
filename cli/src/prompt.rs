//! What `rillet image` and `rillet text` share: a request of pictures and a prompt.

use crate::console::plain;
use crate::setup::{Flags, Session};
use crate::{input, picture};
use anyhow::{Result, bail};
use rillet_rs::{Model, Options, Rank, Tensor};
use serde_json::{Value as Json, json};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's folder, a weight file in it, or OWNER/NAME on the Hugging Face hub
    #[arg(short, long)]
    model: PathBuf,
    /// What to make, or to ask; - reads standard input
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: String,
    /// A PNG, JPEG or WebP picture that comes before the prompt; may be repeated
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// Decides the noise and the sampled tokens
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<i64>,
    #[command(flatten)]
    flags: Flags,
}

impl Arguments {
    /// Calls `work` as each rank.
    pub fn on_ranks(&self, work: impl Fn(&Rank) -> Result<()> + Sync) -> Result<()> {
        self.flags.on_ranks_reading(Some(&self.prompt), self.image.iter().cloned(), work)
    }
}

pub struct Request {
    pub session: Session,
    pub model: Model,
    pub description: Json,
    /// The task's options, for the command to add its own to.
    pub options: Json,
    pictures: Vec<Tensor>,
    task: &'static str,
}

impl Request {
    pub fn open(arguments: &Arguments, rank: &Rank, task: &'static str) -> Result<Self> {
        let pictures = arguments.image.iter().map(|path| picture::read(path)).collect::<Result<_>>()?;
        let options = json!({"prompt": input::prompt(&arguments.prompt)?, "seed": arguments.seed});
        let session = Session::start(&arguments.flags, rank)?;
        let model = session.open(&arguments.model)?;
        let description = model.describe()?;
        if description["schema"]["tasks"][task].is_null() {
            bail!("the {} family has no task `{task}`; `rillet info` lists its own", plain(&description["family"]));
        }
        session.announce_device(&arguments.flags)?;
        Ok(Self { session, model, description, options, pictures, task })
    }

    fn schema(&self, task: &str) -> &Json {
        &self.description["schema"]["tasks"][task]["options"]
    }

    /// Sets an option that families have different names for.
    pub fn set(&mut self, names: [&str; 2], value: impl Into<Json>) {
        let name = names.into_iter().find(|name| self.schema(self.task).get(name).is_some()).unwrap_or(names[0]);
        let value: Json = value.into();
        if !value.is_null() {
            self.options[name] = value;
        }
    }

    /// With every setting that nothing else has taken, and the seed raised by `take`.
    pub fn sampler(&mut self, take: i64) -> Result<rillet_rs::Sampler> {
        let schema = self.schema(self.task).clone();
        self.session.settings.apply(&schema, &mut self.options);
        self.session.settings.apply_rest(&mut self.options);
        let mut members = self.options.clone();
        if take > 0 {
            members["seed"] = members["seed"].as_i64().unwrap_or(0).wrapping_add(take).into();
        }
        let with_picture = |options: Options, picture: &Tensor| {
            options.with_item("items", Options::new(&json!({}))?.with_tensor("image", picture.clone())?)
        };
        Ok(self.model.sampler(self.task, &self.pictures.iter().try_fold(Options::new(&members)?, with_picture)?)?)
    }
}
