//! The pass that gives each of several replies its next token. All that changes from one token to the next goes through
//! fixed buffers, so the pass is one graph.

use crate::Bagel;
use crate::memory::Memory;
use crate::pass::{Keys, Pass};
use crate::trunk;
use crate::writer::Writer;
use rillet_nn::{Chooser, gather, indices};
use rillet_sdk::{Context, Dtype, Graphs, Result, Tensor};

/// Of each reply: its places, its draw, its range of keys and its token.
const SECTIONS: [usize; 4] = [4, 4, 2, 1];

pub type Reply<'a> = (&'a mut Writer, &'a mut Memory);

#[derive(Default)]
pub struct TokenPass(Option<Buffers>);

struct Buffers {
    numbers: Tensor,
    angles: Tensor,
    logits: Tensor,
    chooser: Chooser,
    /// By the generation of each reply's store.
    graphs: Graphs<Vec<u64>>,
}

impl Buffers {
    fn new(context: &Context, model: &Bagel, rows: usize) -> Result<Self> {
        Ok(Self {
            numbers: context.owned(Dtype::I32, &[rows * SECTIONS.iter().sum::<usize>()])?,
            angles: context.owned(Dtype::F32, &[rows, model.config.head_size()])?,
            logits: context.owned(Dtype::F32, &[rows, model.config.vocabulary])?,
            chooser: Chooser::new(context, rows)?,
            graphs: Graphs::default(),
        })
    }

    /// Gives the sections.
    fn upload(&self, context: &Context, model: &Bagel, replies: &[Reply]) -> Result<[Tensor; 4]> {
        let (count, mut sections) = (replies.len(), SECTIONS.map(|_| Vec::new()));
        for (index, (writer, memory)) in replies.iter().enumerate() {
            sections[0].extend([index, index, memory.rows() - memory.room.start, index].map(|number| number as i32));
            sections[1].extend(writer.draw().words());
            sections[2].extend([0, memory.rows() as i32 + 1]);
            sections[3].push(writer.next() as i32);
        }
        let (numbers, positions) =
            (sections.concat(), replies.iter().map(|(_, memory)| [memory.position(); 3]).collect::<Vec<_>>());
        let length = numbers.len();
        context.copy(&indices(numbers, &[length]), &self.numbers.slice(0, 0..length))?;
        context.copy(&model.config.rope.table(&positions), &self.angles.slice(0, 0..count))?;
        Ok(std::array::from_fn(|which| {
            let start = count * SECTIONS[..which].iter().sum::<usize>();
            self.numbers.slice(0, start..start + count * SECTIONS[which]).reshape(&[count, SECTIONS[which]])
        }))
    }

    fn run(&mut self, context: &Context, model: &Bagel, replies: &mut [Reply]) -> Result<()> {
        let (config, network, count) = (&model.config, model.network(context)?, replies.len());
        let reserve = |(writer, memory): &mut Reply| {
            writer.check_room(model, memory)?;
            if !memory.has_room() {
                memory.make_room(context, model, writer.rows_to_reserve(model, memory))?;
            }
            memory.kv.reserve(context, memory.room)
        };
        let generations = replies.iter_mut().map(reserve).collect::<Result<_>>()?;
        let ([places, draws, ranges, ids], logits) =
            (self.upload(context, model, replies)?, self.logits.slice(0, 0..count));
        let pass = Pass {
            shares: vec![(&network.expert, 0..count)],
            places,
            angles: self.angles.clone(),
            ranges: Some(ranges),
            keys: Keys::Tokens,
            blocks: replies.iter().map(|(_, memory)| (&**memory, 1)).collect(),
        };
        self.graphs.run(context, generations, &|context| {
            let x = context.activations(&[count, config.width])?;
            gather(context, &network.embedding, &ids.at(1, 0), &x)?;
            trunk::run(context, config, &pass, &x, 0..config.layers)?;
            network.head.apply_into(context, &network.expert.final_norm(context, &x)?, &logits)?;
            self.chooser.nominate(context, &logits, &draws)
        })?;
        for (index, ((writer, _), choice)) in replies.iter_mut().zip(self.chooser.choices(context, count)?).enumerate()
        {
            let kept =
                writer.rules.keep_logits.then(|| context.to_host(&logits.at(0, index), Dtype::F32)).transpose()?;
            writer.chosen = Some((choice, kept.map_or(Vec::new(), |logits| logits.to_vec())));
        }
        Ok(())
    }
}

impl TokenPass {
    /// It waits for the device, since a step must say whether the reply has ended.
    pub fn run(&mut self, context: &Context, model: &Bagel, replies: &mut [Reply]) -> Result<()> {
        let _range = context.trace(c"token");
        for replies in replies.chunks_mut(trunk::most_shared_rows(context)) {
            let buffers = match self.0.take().filter(|buffers| buffers.logits.shape()[0] >= replies.len()) {
                Some(buffers) => buffers,
                None => Buffers::new(context, model, replies.len().next_power_of_two())?,
            };
            self.0.insert(buffers).run(context, model, replies)?;
        }
        Ok(())
    }

    pub fn graphs_recorded(&self) -> usize {
        self.0.as_ref().map_or(0, |buffers| buffers.graphs.recorded())
    }
}
