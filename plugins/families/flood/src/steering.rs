//! The prompt and the path that a stream has been given for its next steps.

use crate::config::ROOT;
use crate::inputs::kept_rows_of;
use crate::text::Prompt;
use crate::window::{Replan, Root};
use rillet_sdk::{Context, Map, Result, Saved, Tensor, ensure, plain};

#[derive(Clone)]
pub struct Steering {
    /// None until one is given, which stands for the empty one.
    pub prompt: Option<Prompt>,
    /// Rows on the host for the next steps, from `taken` on. The last one holds.
    roots: Tensor,
    taken: usize,
    pub replan: Replan,
}

impl Default for Steering {
    fn default() -> Self {
        Self { prompt: None, roots: Tensor::from_f32(vec![0.0; ROOT], &[1, ROOT]), taken: 0, replan: Replan::default() }
    }
}

impl Steering {
    /// Takes `roots`, `path` and `replan_text`, for a stream with this many pending frames.
    pub fn follow(&mut self, context: &Context, options: &Map, pending: usize) -> Result<()> {
        let [roots, path] = ["roots", "path"].map(|name| kept_rows_of(context, options, name, ROOT));
        let (roots, path) = (roots?, path?);
        ensure!(roots.is_none() || path.is_none(), InvalidArgument, "give `roots` or `path`, and not both");
        if let Some(roots) = roots {
            (self.roots, self.taken, self.replan.roots) = (roots, 0, Vec::new());
        }
        if let Some(path) = path {
            let (count, needed) = (path.shape()[0], pending + 1);
            ensure!(
                count >= needed,
                InvalidArgument,
                "`path` has {count} rows; {pending} pending frames and the new one need {needed}"
            );
            (self.roots, self.taken) = (path, pending);
            self.replan.roots = self.rows()[..pending].to_vec();
        }
        if options.get("replan_text").is_some() {
            self.replan.text = options.flag("replan_text");
        }
        Ok(())
    }

    /// All but the prompt.
    pub fn save(&self) -> Map {
        Map::new().with("roots", self.roots.clone()).with("taken", self.taken).with("replan", plain(&self.replan))
    }

    pub fn restore(context: &Context, state: Saved, prompt: Option<Prompt>) -> Result<Self> {
        let mut steering = Self::default();
        steering.follow(context, &state.over(&Map::new(), &["roots"]), 0)?;
        Ok(Self { prompt, taken: state.plain("taken")?, replan: state.plain("replan")?, ..steering })
    }

    fn rows(&self) -> &[Root] {
        self.roots.as_slice::<f32>().as_chunks().0
    }

    pub fn root(&self) -> Root {
        self.rows()[self.taken.min(self.rows().len() - 1)]
    }

    pub fn after_step(&mut self) {
        (self.taken, self.replan) = (self.taken.saturating_add(1), Replan::default());
    }

    /// Goes back to the path's first row, for a stream that starts again.
    pub fn rewind(&mut self) {
        (self.taken, self.replan) = (0, Replan::default());
    }
}
