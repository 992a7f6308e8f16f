//! The flags that `rillet image` and `rillet text` share: a prompt, and the images that come before it.

use crate::conversation::{Part, SamplerArguments};
use crate::seed::Seed;
use crate::setup::Flags;
use crate::task::{Request, Task};
use crate::{image_file, input};
use anyhow::{Result, ensure};
use rillet_rs::{Options, Rank, Tensor};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's folder, a weight file in it, or OWNER/NAME on the Hugging Face hub
    #[arg(short, long)]
    pub model: PathBuf,
    /// What to make, or to ask; - reads standard input
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: String,
    /// A PNG, JPEG or WebP image that comes before the prompt; may be repeated
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// Decides the noise and the sampled tokens: a number, or random
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<Seed>,
    #[command(flatten)]
    pub flags: Flags,
}

impl Arguments {
    /// Calls `work` as each rank. `other` is any further file that it reads.
    pub fn on_ranks(&self, other: Option<&PathBuf>, work: impl Fn(&Rank) -> Result<()> + Sync) -> Result<()> {
        self.flags.on_ranks_reading(Some(&self.prompt), self.image.iter().chain(other).cloned(), work)
    }

    pub fn read_images(&self) -> Result<Vec<Tensor>> {
        self.image.iter().map(|path| image_file::read(path)).collect()
    }

    pub fn request<'a>(&self, task: Task<'a>) -> Result<Request<'a>> {
        let mut request = task.request();
        request.set("--prompt", "prompt", Some(input::prompt(&self.prompt)?))?;
        request.set("--seed", "seed", self.seed.map(Seed::value).transpose()?)?;
        Ok(request)
    }
}

/// A request's options with the input images: as `items` if the task takes several, and else as `image`.
pub fn with_images(request: &Request, images: &[Tensor]) -> Result<Options> {
    let (task, parts) = (request.task, (0..images.len()).map(Part::Image).collect::<Vec<_>>());
    if !images.is_empty() && !task.has("items") {
        task.need_option("--image", "image")?;
        ensure!(images.len() == 1, "{} takes one --image, and {} were given", task.title(), images.len());
    }
    SamplerArguments::new(request, &parts, images.into())?.to_options()
}
