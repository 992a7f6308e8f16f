//! Low-rank adapters, which are merged into the weights as those are read.

use crate::{Checkpoint, Survey};
use rillet_sdk::{Adapter, Context, Map, Result, Source, ensure};

const DOWN: &str = ".lora_A.weight";
const UP: &str = ".lora_B.weight";

pub struct Lora {
    pub checkpoint: Checkpoint,
    /// The rank unless given.
    pub alpha: Option<f64>,
    pub strength: f64,
}

impl Lora {
    /// From a map of `file`, `alpha` and `strength`. The other arguments are those of [`Checkpoint::new`].
    pub fn open(source: &Source, lora: &Map, levels: &[&[&str]], prefixes: &[&str]) -> Result<Self> {
        let checkpoint = Checkpoint::new(source.weights(lora.need("file", Map::text)?)?, levels, prefixes)?;
        Ok(Self { checkpoint, alpha: lora.float("alpha"), strength: lora.float("strength").unwrap_or(1.0) })
    }

    /// The update of a weight of this shape that goes by any of `names`.
    pub(crate) fn adapter(&self, names: &[&str], shape: &[usize]) -> Result<Option<Adapter<'_>>> {
        let (checkpoint, mut modules) =
            (&self.checkpoint, names.iter().filter_map(|name| name.strip_suffix(".weight")));
        let adapted = |module: &&str| [DOWN, UP].iter().any(|half| checkpoint.has(&format!("{module}{half}")));
        let Some(module) = modules.find(adapted) else { return Ok(None) };
        let (down, up) = (format!("{module}{DOWN}"), format!("{module}{UP}"));
        let ([rank, inputs], [outputs, up_rank]) = (checkpoint.shape(&down)?, checkpoint.shape(&up)?);
        ensure!(
            rank == up_rank && shape == [outputs, inputs],
            BadFile,
            "{}: `{down}` {:?} and `{up}` {:?} do not fit a weight of {shape:?}",
            checkpoint.file.path,
            [rank, inputs],
            [outputs, up_rank]
        );
        let scale = (self.strength * self.alpha.map_or(1.0, |alpha| alpha / rank as f64)) as f32;
        Ok(Some(Adapter {
            file: &checkpoint.file,
            down: checkpoint.stored_name(&down)?,
            up: checkpoint.stored_name(&up)?,
            scale,
        }))
    }

    /// An adapter that matches nothing is an error, and one that matches in part is a warning.
    pub fn check_coverage(&self, context: &Context, survey: &Survey) -> Result<()> {
        let applies = |name: &&str| {
            let module = name.strip_suffix(DOWN).or(name.strip_suffix(UP));
            module.is_some_and(|module| survey.names.contains(&format!("{module}.weight")))
        };
        let (used, left): (Vec<&str>, Vec<&str>) = self.checkpoint.names().partition(applies);
        let (path, example) = (&self.checkpoint.file.path, left.first().unwrap_or(&"none"));
        ensure!(
            !used.is_empty(),
            BadFile,
            "{path}: no tensor is a `lora_A` or `lora_B` of this network; it has, for one, `{example}`"
        );
        if !left.is_empty() {
            context.warn(&format!(
                "{path}: {} tensors were applied and {} were not, such as `{example}`",
                used.len(),
                left.len()
            ));
        }
        Ok(())
    }
}
