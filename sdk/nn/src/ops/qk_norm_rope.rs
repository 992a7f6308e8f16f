//! What follows a language model's joined projection: norms by head, RoPE, and each head to where attention wants it.

use crate::ops::gather::index_at;
use crate::{FEW_ROWS, TASK_ELEMENTS};
use rillet_kernels::norm::{Counts, Target, qk_norm_rope};
use rillet_sdk::{Context, Dtype, Extent, Kernel, Result, Tensor};

pub struct QkNormRope<'a> {
    /// Dense `[rows, (query heads + 2 · key heads) · head size]`.
    pub joined: &'a Tensor,
    /// i32 `[rows, 4]`: the row of `queries`, the target, its row, and the row of `angles`.
    pub places: &'a Tensor,
    /// An [`angle_table`](crate::angle_table), whose pair `i` is channels `i` and `i + head size / 2`.
    pub angles: &'a Tensor,
    /// The RMS norms' f32 weights, of queries and of keys.
    pub norms: [&'a Tensor; 2],
    pub epsilon: f32,
    /// Whether each key head and its value follow the queries that read them. Else all queries come first, then all keys.
    pub grouped: bool,
    /// Whether heads are turned before their norm.
    pub turn_first: bool,
    pub queries: &'a Tensor,
    pub targets: &'a [Extent],
}

impl QkNormRope<'_> {
    pub const MOST_TARGETS: usize = 64;

    pub fn takes_head_size(size: usize) -> bool {
        size.is_power_of_two() && (16..=512).contains(&size)
    }

    fn check(&self, context: &Context) {
        let ([rows, width], [_, query_heads, head_size]) = (self.joined.dims(), self.queries.dims());
        let key_heads = self.targets[0].keys.shape()[1];
        let is = |x: &Tensor, dtype, tail: &[usize]| {
            x.dtype() == dtype
                && x.shape().ends_with(tail)
                && x.is_dense()
                && if context.is_cuda() { !x.on_host() && x.is_aligned(16) } else { x.on_host() }
        };
        let (dtype, mut stored) = (
            self.queries.dtype(),
            self.targets.iter().flat_map(|target| [(&target.keys, target), (&target.values, target)]),
        );
        let fits = Self::takes_head_size(head_size)
            && self.targets.len() <= Self::MOST_TARGETS
            && query_heads.is_multiple_of(key_heads)
            && width == (query_heads + 2 * key_heads) * head_size
            && [self.joined, self.queries].iter().all(|x| is(x, dtype, &[]))
            && is(self.places, Dtype::I32, &[rows, 4])
            && self.norms.iter().chain([&self.angles]).all(|x| is(x, Dtype::F32, &[head_size]))
            && stored.all(|(x, target)| is(x, dtype, &[target.rows(), key_heads, head_size]));
        assert!(fits, "cannot split {:?} into {:?} and {:?}", self.joined, self.queries, self.targets);
    }

    pub fn run(&self, context: &Context) -> Result<()> {
        self.check(context);
        let ([rows, width], [query_rows, query_heads, head_size]) = (self.joined.dims(), self.queries.dims());
        if !context.is_cuda() {
            return context.parallel_runs(rows, TASK_ELEMENTS / width, |run| run.for_each(|row| self.run_row(row)));
        }
        let room = if self.targets.len() == 1 { 1 } else { Self::MOST_TARGETS };
        let target = |to: &Extent| Target { keys: (&to.keys).into(), values: (&to.values).into(), rows: to.rows() };
        let mut targets: Vec<_> = self.targets.iter().map(target).collect();
        targets.resize(room, Target::default());
        let counts = Counts {
            rows: rows as u32,
            query_heads: query_heads as u32,
            key_heads: self.targets[0].keys.shape()[1] as u32,
            query_rows: query_rows as u32,
            angle_rows: self.angles.shape()[0] as u32,
        };
        let kernel = qk_norm_rope().define("T", self.joined.dtype()).define("HEAD_SIZE", head_size);
        let kernel = kernel.define("GROUPED", u8::from(self.grouped)).define("ROPE_FIRST", u8::from(self.turn_first));
        let kernel = kernel.define("TARGETS", room).threads(rows * width / 16).early(rows <= FEW_ROWS);
        let kernel = [self.joined, self.places, self.angles, self.norms[0], self.norms[1], self.queries]
            .into_iter()
            .fold(kernel, Kernel::arg);
        // SAFETY: `check` has covered the shapes, and the kernel checks each place.
        unsafe { context.launch(kernel.arg(self.epsilon).arg(counts).arg(targets.as_slice())) }
    }

    fn run_row(&self, row: usize) {
        let ([query_row, target, key_row, angle_row], [_, query_heads, size]) =
            ([0, 1, 2, 3].map(|i| index_at(self.places, &[row, i])), self.queries.dims());
        let Extent { keys, values, .. } = &self.targets[target];
        let [mut x, mut weights, mut angles] = [(); 3].map(|()| vec![0.0; size]);
        self.angles.read(&[angle_row], &mut angles);
        let (key_heads, sharing) = (keys.shape()[1], query_heads / keys.shape()[1]);
        let stored = |part: usize, head: usize| match (self.grouped, part) {
            (_, 0) => head + if self.grouped { 2 * (head / sharing) } else { 0 },
            (true, _) => head * (sharing + 2) + sharing + part - 1,
            (false, _) => query_heads + (part - 1) * key_heads + head,
        };
        let turn = |x: &mut [f32]| {
            let (low, high) = x.split_at_mut(size / 2);
            for ((a, b), [cosine, sine]) in low.iter_mut().zip(high).zip(angles.as_chunks().0) {
                (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
            }
        };
        for (part, (out, out_row)) in
            [(self.queries, query_row), (keys, key_row), (values, key_row)].into_iter().enumerate()
        {
            let norm = self.norms.get(part).inspect(|norm| norm.read(&[0], &mut weights));
            for head in 0..out.shape()[1] {
                self.joined.read(&[row, stored(part, head) * size], &mut x);
                if norm.is_some() {
                    if self.turn_first {
                        turn(&mut x);
                    }
                    let inverse =
                        (x.iter().map(|value| value * value).sum::<f32>() / size as f32 + self.epsilon).sqrt().recip();
                    x.iter_mut().zip(&weights).for_each(|(value, weight)| *value *= inverse * weight);
                    if !self.turn_first {
                        turn(&mut x);
                    }
                }
                // SAFETY: each row has places of its own.
                unsafe { out.write(&[out_row, head], &x) };
            }
        }
    }
}
