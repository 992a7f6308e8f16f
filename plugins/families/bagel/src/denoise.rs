//! The pass that gives velocities: a block for each branch of each request.

use crate::Bagel;
use crate::latent::{Generation, Grid};
use crate::memory::Memory;
use crate::pass::{Block, Run, arrange};
use crate::trunk::{self, Understanding};
use rillet_nn::distance;
use rillet_nn::llm::{Keys, Pass, TokenSharding};
use rillet_nn::parallel::{own_tokens, runs_branch, total};
use rillet_sdk::{Context, Result, Tensor, runs_of};
use std::ops::Range;
use std::sync::Arc;

/// One request's share of a pass.
#[derive(Clone)]
pub struct Job<'a> {
    pub grid: Grid,
    pub latent: &'a Tensor,
    pub time: f32,
    pub frozen: &'a [bool],
    /// The embeddings of OPEN and CLOSE.
    pub marks: &'a Tensor,
    /// Each with its number.
    pub branches: Vec<(usize, &'a Memory)>,
}

impl Job<'_> {
    /// For each branch, where this rank's latent rows are among those of the job. It has none of another rank's branch.
    pub fn rows(&self, context: &Context) -> Vec<Range<usize>> {
        let own = own_tokens(context, self.grid.tokens()).len();
        runs_of(
            &self
                .branches
                .iter()
                .map(|(number, _)| if runs_branch(context, *number) { own } else { 0 })
                .collect::<Vec<_>>(),
        )
        .collect()
    }
}

pub struct Denoiser<'a> {
    pub context: &'a Context,
    pub model: &'a Bagel,
    network: Arc<Understanding>,
    pub generation: Arc<Generation>,
}

/// The rows of a pass as they go through the layers: every block's latent tokens, then every block's OPEN and CLOSE.
pub struct Rows<'a> {
    pub all: Tensor,
    pass: Pass<'a>,
    runs: Vec<Run<'a>>,
}

impl Rows<'_> {
    pub fn latent(&self) -> Tensor {
        self.all.slice(0, self.runs[0].1.clone())
    }
}

impl<'a> Denoiser<'a> {
    pub fn new(context: &'a Context, model: &'a Bagel) -> Result<Self> {
        Ok(Self { context, model, network: model.network(context)?, generation: model.generation(context)? })
    }

    pub fn embed<'b>(&'b self, jobs: &[Job<'b>]) -> Result<Rows<'b>> {
        let Self { context, model, network, generation } = self;
        let (mut blocks, mut everywhere) = (Vec::new(), Vec::new());
        for (grid, (number, memory)) in
            jobs.iter().flat_map(|job| job.branches.iter().map(|branch| (job.grid, *branch)))
        {
            let (all, own) =
                (grid.positions(memory.position(), model.config.rope.multimodal), own_tokens(context, grid.tokens()));
            let positions = [&all[..1], &all[1..][own], &all[all.len() - 1..]].concat();
            blocks.extend(runs_branch(context, number).then_some(Block { memory, positions }));
            everywhere.push((number, grid.tokens()));
        }
        let (mut pass, runs) =
            arrange(context, &model.config, &network.expert, Some(&generation.expert), &blocks, Keys::Passing)?;
        pass.dealt = Some(TokenSharding::new(context, &everywhere, 1));
        let (all, mut done) = (context.activations(&[pass.places.shape()[0], model.config.width])?, 0);
        for job @ Job { grid, latent, time, frozen, .. } in jobs {
            let rows = generation.embed(context, *grid, latent, own_tokens(context, grid.tokens()), *time, frozen)?;
            for count in job.rows(context).iter().map(Range::len).filter(|count| *count > 0) {
                context.copy(&rows, &all.slice(0, done..done + count))?;
                done += count;
            }
        }
        let marks = all.slice(0, done..all.shape()[0]).split(0, 2);
        jobs.first().map_or(Ok(()), |job| context.copy(&job.marks.split(0, 2).broadcast(marks.shape()), &marks))?;
        Ok(Rows { all, pass, runs })
    }

    pub fn run(&self, rows: &Rows, layers: Range<usize>) -> Result<()> {
        trunk::run(self.context, &self.model.config, &rows.pass, &rows.runs, &rows.all, layers)
    }

    pub fn run_all(&self, rows: &Rows) -> Result<()> {
        self.run(rows, 0..self.model.config.layers)
    }

    /// The sums of `|x - from|` and of `|from|` over the ranks' f32 rows. Those after the `latent` ones are OPEN and CLOSE, which
    /// every rank of a branch has, and which count once.
    pub fn distance(&self, x: &Tensor, from: &Tensor, latent: usize) -> Result<[f64; 2]> {
        let rows = 0..if self.context.layout().sequence.index == 0 { x.shape()[0] } else { latent };
        let [x, from] = [x, from].map(|all| all.slice(0, rows.clone()));
        let means = if rows.is_empty() { [0.0; 2] } else { distance(self.context, &x, &from)? };
        total(self.context, means.map(|mean| mean * x.elements() as f64))
    }

    pub fn norm(&self, latent_rows: &Tensor) -> Result<Tensor> {
        self.generation.expert.final_norm(self.context, latent_rows)
    }
}
