//! QK norm and RoPE of a language model's fused QKV projection, written straight to where attention reads them.

use super::check::Op;
use crate::ops::gather::index_at;
use crate::{GEMV_ROWS, TASK_ELEMENTS};
use rillet_kernels::norm::{Counts, Target, qk_norm_rope};
use rillet_sdk::{Context, Dtype, Extent, Kernel, Result, Tensor, bail, ensure};
use std::collections::HashSet;

const OP: Op = Op("QkNormRope");

/// Splits a fused QKV projection, applies RMSNorm and RoPE to each head of the queries and keys, and writes the keys and
/// values into a KV cache. All tensors are dense, and those of activations have one type.
pub struct QkNormRope<'a> {
    /// The projection, `[tokens, (query heads + 2 · KV heads) · head size]`.
    pub qkv: &'a Tensor,
    /// i32 `[tokens, 4]`. For each token: its row of `queries`, its index in `targets`, its row there, and its row of
    /// `angles`. No two tokens may write one row.
    pub positions: &'a Tensor,
    /// An [`rope_table`](crate::rope_table), whose pair `i` is channels `i` and `i + head size / 2`.
    pub angles: &'a Tensor,
    /// The RMSNorm weights of the queries and of the keys, f32 `[head size]`.
    pub norms: [&'a Tensor; 2],
    pub epsilon: f32,
    /// Whether each KV head follows the query heads that read it. Otherwise all queries come first, then all keys, then
    /// all values.
    pub grouped: bool,
    /// Whether RoPE comes before the norm.
    pub rope_first: bool,
    /// `[query rows, query heads, head size]`
    pub queries: &'a Tensor,
    /// The extents of KV caches to write, each `[rows, KV heads, head size]`.
    pub targets: &'a [Extent],
}

impl QkNormRope<'_> {
    /// The extents that one call can write.
    pub const MAX_TARGETS: usize = 64;

    /// Whether this head size is supported: a power of two from 16 to 512.
    pub fn supports_head_size(size: usize) -> bool {
        size.is_power_of_two() && (16..=512).contains(&size)
    }

    fn inputs(&self) -> [(&'static str, &Tensor); 5] {
        let Self { qkv, positions, angles, norms, .. } = *self;
        [("qkv", qkv), ("positions", positions), ("angles", angles), ("norms", norms[0]), ("norms", norms[1])]
    }

    fn outputs(&self) -> impl Iterator<Item = &Tensor> {
        [self.queries].into_iter().chain(self.targets.iter().flat_map(|target| [&target.keys, &target.values]))
    }

    fn check(&self, context: &Context) -> Result<()> {
        let (dtype, count) = (self.queries.dtype(), self.targets.len());
        let most = Self::MAX_TARGETS;
        ensure!((1..=most).contains(&count), InvalidArgument, "QkNormRope takes 1 to {most} targets, and not {count}");
        let queries = OP.arg("queries", self.queries).floats()?.dense()?.aligned(context, 16)?;
        let ([_, query_heads, head_size], [_, key_heads, _]) =
            (queries.dims()?, OP.arg("targets", &self.targets[0].keys).dims()?);
        queries.must(Self::supports_head_size(head_size), format_args!("have a head size of 16, 32, ... or 512"))?;
        let grouped = query_heads > 0 && query_heads.is_multiple_of(key_heads);
        queries.must(grouped, format_args!("have a multiple of {key_heads} heads"))?;
        for target in self.targets {
            let [rows, _, _] = OP.arg("targets", &target.keys).dims()?;
            for tensor in [&target.keys, &target.values] {
                OP.arg("targets", tensor).exactly(dtype, &[rows, key_heads, head_size])?.aligned(context, 16)?;
            }
        }
        let ([rows, _], [angle_rows, _]) = (OP.arg("qkv", self.qkv).dims()?, OP.arg("angles", self.angles).dims()?);
        OP.arg("qkv", self.qkv).exactly(dtype, &[rows, (query_heads + 2 * key_heads) * head_size])?;
        OP.arg("positions", self.positions).exactly(Dtype::I32, &[rows, 4])?;
        OP.arg("angles", self.angles).exactly(Dtype::F32, &[angle_rows, head_size])?;
        for norm in self.norms {
            OP.arg("norms", norm).exactly(Dtype::F32, &[head_size])?;
        }
        for (name, input) in self.inputs() {
            let input = OP.arg(name, input).aligned(context, 16)?;
            self.outputs().try_for_each(|out| input.apart_from(out).map(drop))?;
        }
        Ok(())
    }

    /// The CPU's threads must not write one row twice. The kernel checks each token's positions itself, and skips a bad one.
    fn check_positions(&self) -> Result<()> {
        let mut written = HashSet::new();
        for token in 0..self.positions.shape()[0] {
            let positions @ [query_row, target, key_row, angle_row] = self.positions_of(token);
            let target = self.targets.get(target).filter(|target| key_row < target.rows());
            let Some(Extent { keys, values, .. }) =
                target.filter(|_| query_row < self.queries.shape()[0] && angle_row < self.angles.shape()[0])
            else {
                bail!(InvalidArgument, "the positions {positions:?} of token {token} of QkNormRope are out of range");
            };
            // Targets may be views of one another, so rows are told apart by their addresses.
            for (out, row) in [(self.queries, query_row), (keys, key_row), (values, key_row)] {
                let is_new = written.insert(out.address(&[row]));
                ensure!(is_new, InvalidArgument, "token {token} of QkNormRope writes a row that is already written");
            }
        }
        Ok(())
    }

    fn positions_of(&self, token: usize) -> [usize; 4] {
        [0, 1, 2, 3].map(|column| index_at(self.positions, &[token, column]))
    }

    pub fn run(&self, context: &Context) -> Result<()> {
        self.check(context)?;
        context.access().reads(self.inputs().map(|(_, input)| input)).writes(self.outputs()).run(|| {
            if context.is_cuda() {
                return self.launch(context);
            }
            self.check_positions()?;
            let [rows, width] = self.qkv.dims();
            context.parallel_runs(rows, TASK_ELEMENTS / width, |run| run.for_each(|row| self.run_row(row)))
        })
    }

    fn launch(&self, context: &Context) -> Result<()> {
        let ([rows, width], [query_rows, query_heads, head_size]) = (self.qkv.dims(), self.queries.dims());
        let room = if self.targets.len() == 1 { 1 } else { Self::MAX_TARGETS };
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
        let kernel = qk_norm_rope().define("T", self.qkv.dtype()).define("HEAD_SIZE", head_size);
        let kernel = kernel.define("GROUPED", u8::from(self.grouped)).define("ROPE_FIRST", u8::from(self.rope_first));
        let kernel = kernel.define("TARGETS", room).threads(rows * width / 16).early(rows <= GEMV_ROWS);
        let kernel = [self.qkv, self.positions, self.angles, self.norms[0], self.norms[1], self.queries]
            .into_iter()
            .fold(kernel, Kernel::arg);
        // SAFETY: `check` has covered the shapes, and the kernel checks each place.
        unsafe { context.launch(kernel.arg(self.epsilon).arg(counts).arg(targets.as_slice())) }
    }

    fn run_row(&self, row: usize) {
        let ([query_row, target, key_row, angle_row], [_, query_heads, size]) =
            (self.positions_of(row), self.queries.dims());
        let Extent { keys, values, .. } = &self.targets[target];
        let [mut x, mut weights, mut angles] = [(); 3].map(|()| vec![0.0; size]);
        self.angles.read(&[angle_row], &mut angles);
        let (key_heads, group_size) = (keys.shape()[1], query_heads / keys.shape()[1]);
        let stored = |part: usize, head: usize| match (self.grouped, part) {
            (_, 0) => head + if self.grouped { 2 * (head / group_size) } else { 0 },
            (true, _) => head * (group_size + 2) + group_size + part - 1,
            (false, _) => query_heads + (part - 1) * key_heads + head,
        };
        let rope = |x: &mut [f32]| {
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
                self.qkv.read(&[row, stored(part, head) * size], &mut x);
                if norm.is_some() {
                    if self.rope_first {
                        rope(&mut x);
                    }
                    let inverse =
                        (x.iter().map(|value| value * value).sum::<f32>() / size as f32 + self.epsilon).sqrt().recip();
                    x.iter_mut().zip(&weights).for_each(|(value, weight)| *value *= inverse * weight);
                    if !self.rope_first {
                        rope(&mut x);
                    }
                }
                // SAFETY: the access writes `out`, and `check_positions` has shown that no other token has this row.
                unsafe { out.write(&[out_row, head], &x) };
            }
        }
    }
}
