//! The pass that gives velocities: a block for each branch of each request.

use crate::Bagel;
use crate::items::embed;
use crate::latent::{Generation, Grid};
use crate::memory::Memory;
use crate::pass::{Block, Share, arrange};
use crate::trunk::{self, Understanding};
use rillet_nn::language::{Keys, Pass};
use rillet_sdk::{Context, Result, Tensor};
use std::ops::Range;
use std::sync::Arc;

/// One request's share of a pass.
#[derive(Clone)]
pub struct Job<'a> {
    pub grid: Grid,
    pub latent: &'a Tensor,
    pub time: f32,
    pub frozen: &'a [bool],
    pub branches: Vec<&'a Memory>,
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
    shares: Vec<Share<'a>>,
}

impl Rows<'_> {
    pub fn latent(&self) -> Tensor {
        self.all.slice(0, self.shares[0].1.clone())
    }
}

impl<'a> Denoiser<'a> {
    pub fn new(context: &'a Context, model: &'a Bagel) -> Result<Self> {
        Ok(Self { context, model, network: model.network(context)?, generation: model.generation(context)? })
    }

    pub fn embed<'b>(&'b self, jobs: &[Job<'b>]) -> Result<Rows<'b>> {
        let Self { context, model, network, generation } = self;
        let block = |job: &Job, memory: &'b Memory| Block {
            memory,
            positions: job.grid.positions(memory.position(), model.config.rope.multimodal),
        };
        let blocks: Vec<Block> =
            jobs.iter().flat_map(|job| job.branches.iter().map(|memory| block(job, memory))).collect();
        let (pass, shares) =
            arrange(context, &model.config, &network.expert, Some(&generation.expert), &blocks, Keys::Passing)?;
        let (all, mut done) = (context.activations(&[pass.places.shape()[0], model.config.width])?, 0);
        for Job { grid, latent, time, frozen, branches } in jobs {
            let rows = generation.embed(context, *grid, latent, *time, frozen)?;
            for _ in branches {
                context.copy(&rows, &all.slice(0, done..done + grid.tokens()))?;
                done += grid.tokens();
            }
        }
        embed(
            context,
            model,
            &model.vocabulary()?.image_marks()?.repeat(blocks.len()),
            &all.slice(0, done..all.shape()[0]),
        )?;
        Ok(Rows { all, pass, shares })
    }

    pub fn run(&self, rows: &Rows, layers: Range<usize>) -> Result<()> {
        trunk::run(self.context, &self.model.config, &rows.pass, &rows.shares, &rows.all, layers)
    }

    pub fn run_all(&self, rows: &Rows) -> Result<()> {
        self.run(rows, 0..self.model.config.layers)
    }

    pub fn norm(&self, latent_rows: &Tensor) -> Result<Tensor> {
        self.generation.expert.final_norm(self.context, latent_rows)
    }
}
