//! The pass that gives each of several replies its next token. All that changes from one token to the next goes through
//! fixed buffers, so the pass is one graph.

use super::{Embedding, Keys, KvContext, Pass};
use crate::{Choice, Draw, FEW_ROWS, Linear, Norm, QkNormRope, Streamable, TokenSampler, indices};
use rillet_sdk::{Context, Dtype, Graphs, Result, Tensor, abi};

/// Of each reply: its places, its draw, its range of keys and its token.
const SECTIONS: [usize; 4] = [4, 4, 2, 1];
/// Rows that are reserved at a time. A graph lasts until they are used up.
const ROOM_ROWS: usize = 1024;

/// A model, as the pass needs it.
pub struct LanguageModel<'a> {
    pub embedding: &'a Embedding,
    /// Runs every layer on the rows, in place.
    pub layers: &'a dyn Fn(&Context, &Pass, &Tensor) -> Result<()>,
    pub norm: Norm<'a>,
    pub head: &'a Streamable<Linear>,
}

/// One reply's share. Its row is written to the room, and is left for the caller to commit.
pub struct Feed<'a> {
    pub past: &'a mut KvContext,
    pub token: u32,
    pub draw: Draw,
    /// The most rows that the reply may still add.
    pub rows_left: usize,
    /// From the token that the device chose.
    pub wants_logits: Box<dyn Fn(u32) -> bool + 'a>,
    pub wants_hidden: bool,
}

/// What is not wanted is empty.
pub struct Chosen {
    pub choice: Choice,
    pub logits: Vec<f32>,
    /// What the head was given.
    pub hidden: Vec<f32>,
}

#[derive(Default)]
pub struct TokenFeed(Option<Buffers>);

struct Buffers {
    numbers: Tensor,
    angles: Tensor,
    hidden: Tensor,
    logits: Tensor,
    chooser: TokenSampler,
    /// By the generation of each reply's store.
    graphs: Graphs<Vec<u64>>,
}

/// The most rows of text from several requests that go through a layer at once. In FP8 more would be rounded, and a
/// request's result would depend on its batch.
pub fn most_shared_rows(context: &Context) -> usize {
    if context.wants_fp8(abi::FP8_LINEARS) { FEW_ROWS } else { QkNormRope::MOST_TARGETS }
}

impl Buffers {
    fn new(context: &Context, rows: usize, [vocabulary, width]: [usize; 2], head_size: usize) -> Result<Self> {
        Ok(Self {
            numbers: context.owned(Dtype::I32, &[rows * SECTIONS.iter().sum::<usize>()])?,
            angles: context.owned(Dtype::F32, &[rows, head_size])?,
            hidden: context.owned(context.dtype(), &[rows, width])?,
            logits: context.owned(Dtype::F32, &[rows, vocabulary])?,
            chooser: TokenSampler::new(context, rows, vocabulary)?,
            graphs: Graphs::default(),
        })
    }

    /// Gives the sections.
    fn upload(&self, context: &Context, embedding: &Embedding, feeds: &[Feed]) -> Result<[Tensor; 4]> {
        let (count, mut sections) = (feeds.len(), SECTIONS.map(|_| Vec::new()));
        for (index, Feed { past, token, draw, .. }) in feeds.iter().enumerate() {
            sections[0].extend([index, index, past.rows() - past.room.start, index].map(|number| number as i32));
            sections[1].extend(draw.words());
            sections[2].extend([0, past.rows() as i32 + 1]);
            sections[3].push(embedding.row_of(*token));
        }
        let length = count * SECTIONS.iter().sum::<usize>();
        context.copy(&indices(sections.concat(), &[length]), &self.numbers.slice(0, 0..length))?;
        Ok(std::array::from_fn(|which| {
            let start = count * SECTIONS[..which].iter().sum::<usize>();
            self.numbers.slice(0, start..start + count * SECTIONS[which]).reshape(&[count, SECTIONS[which]])
        }))
    }

    fn run(
        &mut self,
        context: &Context,
        speaker: &LanguageModel,
        feeds: &mut [Feed],
        angles: &Tensor,
    ) -> Result<Vec<Chosen>> {
        let reserve = |Feed { past, rows_left, .. }: &mut Feed| {
            if !past.has_room() {
                past.make_room(context, ROOM_ROWS.min(*rows_left))?;
            }
            past.kv.reserve(context, past.room)
        };
        let (count, generations) = (feeds.len(), feeds.iter_mut().map(reserve).collect::<Result<_>>()?);
        let [places, draws, ranges, ids] = self.upload(context, speaker.embedding, feeds)?;
        context.copy(angles, &self.angles.slice(0, 0..count))?;
        let blocks = feeds.iter().map(|feed| (&*feed.past, 1)).collect();
        let pass =
            Pass { places, angles: self.angles.clone(), ranges: Some(ranges), keys: Keys::Tokens, blocks, dealt: None };
        let [hidden, logits] = [&self.hidden, &self.logits].map(|all| all.slice(0, 0..count));
        self.graphs.run(context, generations, &|context| {
            let x = context.activations(hidden.shape())?;
            speaker.embedding.look_up(context, &ids.at(1, 0), &x)?;
            (speaker.layers)(context, &pass, &x)?;
            speaker.norm.apply(context, &x, &hidden)?;
            speaker.head.get(context)?.apply_into(context, &hidden, &logits)?;
            self.chooser.nominate(context, &logits, &draws)
        })?;
        let chosen = |(index, (feed, choice)): (usize, (&Feed, Choice))| {
            let row = |all: &Tensor, wanted: bool| {
                if wanted {
                    context.to_host(&all.at(0, index), Dtype::F32).map(|row| row.to_vec())
                } else {
                    Ok(Vec::new())
                }
            };
            Ok(Chosen {
                choice,
                logits: row(&logits, (feed.wants_logits)(choice.token))?,
                hidden: row(&hidden, feed.wants_hidden)?,
            })
        };
        feeds.iter().zip(self.chooser.choices(context, count)?).enumerate().map(chosen).collect()
    }
}

impl TokenFeed {
    /// `angles` is a host table with a row for each feed. It waits for the device, since a step must say whether the reply
    /// has ended.
    pub fn run(
        &mut self,
        context: &Context,
        speaker: &LanguageModel,
        feeds: &mut [Feed],
        angles: &Tensor,
    ) -> Result<Vec<Chosen>> {
        let (_range, mut chosen) = (context.trace(c"token"), Vec::new());
        for feeds in feeds.chunks_mut(most_shared_rows(context)) {
            let buffers = match self.0.take().filter(|buffers| buffers.logits.shape()[0] >= feeds.len()) {
                Some(buffers) => buffers,
                None => {
                    Buffers::new(context, feeds.len().next_power_of_two(), speaker.embedding.shape, angles.shape()[1])?
                }
            };
            let angles = angles.slice(0, chosen.len()..chosen.len() + feeds.len());
            chosen.extend(self.0.insert(buffers).run(context, speaker, feeds, &angles)?);
        }
        Ok(chosen)
    }

    pub fn graphs_recorded(&self) -> usize {
        self.0.as_ref().map_or(0, |buffers| buffers.graphs.recorded())
    }
}
