//! The transformer: its weights, and one step of some streams.

use crate::config::{Config, HEAD_SIZE, ROOT};
use crate::pass::{Branch, Modulation, Pass, Settle, Shape};
use crate::recent::Recent;
use crate::text::Text;
use crate::window::{ACTIVE, LARGEST, Root};
use rillet_nn::{Joined, Linear, Loader, Norm, angle_table, combine, multiply, timestep_features};
use rillet_sdk::{Attention, Context, Dtype, Extent, Result, Tensor, ensure};
use std::sync::Arc;

pub const EPSILON: f32 = 1e-6;
/// A frame's level is its age, until it is clean.
pub const LEVELS: usize = ACTIVE + 1;

pub struct Network {
    pub config: Config,
    /// Of the products' operands.
    pub dtype: Dtype,
    patch_embedding: Linear,
    pub text_embedding: [Linear; 2],
    pub blocks: Vec<Block>,
    /// `[blocks, width]`: the weights of cross-attention's two norms, multiplied.
    pub text_gains: Tensor,
    /// An `angle_table` with a row for each place in a window.
    pub angles: Tensor,
    /// `[levels, 2, width]`
    head_modulation: Tensor,
    /// In f32.
    pub head_weight: Tensor,
    pub head_bias: Tensor,
    /// The mean and the deviation of each value of a frame.
    statistics: [Vec<f32>; 2],
    pub texts: Recent<Arc<Text>>,
}

pub struct Block {
    /// `[levels, 6, width]`, with 1 added to the two scales.
    modulation: Tensor,
    qkv: Linear,
    qk_gains: [Tensor; 2],
    o: Linear,
    cross_norm: [Tensor; 2],
    cross_q: Linear,
    pub cross_kv: Linear,
    pub cross_o: Linear,
    cross_gains: [Tensor; 2],
    ffn: [Linear; 2],
}

/// Modules of one input as one layer, with weights and outputs of these types.
fn linear(
    loader: &Loader,
    modules: &[&str],
    outputs: usize,
    inputs: &[usize],
    [dtype, output]: [Dtype; 2],
) -> Result<Linear> {
    let parts: Vec<_> = modules.iter().map(|module| (*module, outputs)).collect();
    Linear::load_joined(
        loader,
        Joined { parts: &parts, inputs, biased: true, dtype: Some(dtype), output: Some(output), ..Default::default() },
    )
}

/// What the level adds to the modulations.
struct Time {
    /// `[levels, width]`
    embedded: Tensor,
    /// `[levels, 6 · width]`
    projected: Tensor,
}

impl Time {
    /// None in a survey.
    fn load(loader: &Loader, &Config { width, frequencies, time_scale, .. }: &Config) -> Result<Option<Self>> {
        let layer = |name, outputs, inputs| linear(loader, &[name], outputs, &[inputs], [Dtype::F32; 2]);
        let (first, second) =
            (layer("time_embedding.0", width, frequencies)?, layer("time_embedding.2", width, width)?);
        let (projection, context) = (layer("time_projection.1", 6 * width, width)?, loader.context);
        if loader.is_survey() {
            return Ok(None);
        }
        let times: Vec<f64> = (0..LEVELS).map(|level| level as f64 / ACTIVE as f64 * time_scale).collect();
        let features = timestep_features(&times, frequencies);
        let hidden = first.apply(context, &context.stage(&features, Dtype::F32)?)?;
        let silu = |x: &Tensor| Norm::default().then_silu().apply(context, x, &hidden).map(|()| &hidden);
        let embedded = second.apply(context, silu(&hidden)?)?;
        Ok(Some(Self { projected: projection.apply(context, silu(&embedded)?)?, embedded }))
    }
}

/// `[levels, parts, width]`: a module's modulation plus `by_level`. Every third part, from the second on, is a scale, and
/// gets 1 more.
fn modulation(loader: &Loader, [parts, width]: [usize; 2], by_level: Option<Tensor>) -> Result<Tensor> {
    let (context, own) = (loader.context, loader.floats("modulation", &[1, parts, width])?);
    let Some(by_level) = by_level else { return Ok(own) };
    let ones =
        Tensor::from_f32((0..parts * width).map(|index| f32::from(index / width % 3 == 1)).collect(), &[parts, width]);
    let table = context.keep(&by_level.broadcast(&[LEVELS, parts, width]), Dtype::F32)?;
    combine(context, &[(1.0, &table), (1.0, &own), (1.0, &context.stage(&ones, Dtype::F32)?)], &table).map(|()| table)
}

impl Block {
    fn load(
        loader: &Loader,
        &Config { width, ffn_width, .. }: &Config,
        dtype: Dtype,
        time: Option<&Time>,
    ) -> Result<Self> {
        let layer = |modules: &[&str], outputs, inputs| linear(loader, modules, outputs, &[inputs], [dtype; 2]);
        let pair = |first, second| Result::Ok([loader.floats(first, &[width])?, loader.floats(second, &[width])?]);
        Ok(Self {
            modulation: modulation(loader, [6, width], time.map(|time| time.projected.split(1, width)))?,
            qkv: layer(&["self_attn.q", "self_attn.k", "self_attn.v"], width, width)?,
            qk_gains: pair("self_attn.norm_q.weight", "self_attn.norm_k.weight")?,
            o: layer(&["self_attn.o"], width, width)?,
            cross_norm: pair("cross_attn_norm_layer.weight", "cross_attn_norm_layer.bias")?,
            cross_q: layer(&["cross_attn.q"], width, width)?,
            cross_kv: layer(&["cross_attn.k", "cross_attn.v"], width, width)?,
            cross_o: layer(&["cross_attn.o"], width, width)?,
            cross_gains: pair("cross_attn.norm_q.weight", "cross_attn.norm_k.weight")?,
            ffn: [layer(&["ffn.0"], ffn_width, width)?, layer(&["ffn.2"], width, ffn_width)?],
        })
    }
}

fn text_gains(context: &Context, blocks: &[Block], width: usize) -> Result<Tensor> {
    let gains = context.owned(Dtype::F32, &[blocks.len(), width])?;
    for (index, Block { cross_gains: [of_queries, of_keys], .. }) in blocks.iter().enumerate() {
        context.copy(of_keys, &gains.at(0, index))?;
        multiply(context, &gains.at(0, index), of_queries)?;
    }
    Ok(gains)
}

/// A statistic of the root row, and then of the pose.
fn statistic(loader: &Loader, name: &str, pose: usize) -> Result<Vec<f32>> {
    let read = |name: &str, count| {
        let values =
            loader.prepare(loader.floats(name, &[count])?, |values| loader.context.to_host(&values, Dtype::F32));
        values.map(|values| values.to_vec::<f32>())
    };
    Ok([read(&format!("position_{name}"), ROOT)?, read(name, pose)?].concat())
}

impl Network {
    /// `text_room` is the tokens whose keys and values it keeps.
    pub fn load(loader: &Loader, config: &Config, dtype: Dtype, text_room: usize) -> Result<Self> {
        let (context, &Config { pose, width, text_width, layers, .. }) = (loader.context, config);
        let statistics = [statistic(loader, "mean", pose)?, statistic(loader, "std", pose)?];
        let path = &loader.checkpoint.file.path;
        ensure!(
            statistics[1].iter().take(ROOT).all(|deviation| deviation.is_normal()),
            BadFile,
            "{path}: `position_std` has a value that is 0 or not finite"
        );
        let time = Time::load(loader, config)?;
        let blocks = loader.layers("loading the network", "blocks", layers, |loader| {
            Block::load(loader, config, dtype, time.as_ref())
        })?;
        let angles = angle_table(LARGEST, HEAD_SIZE, |place, pair| {
            place as f64 * 10000f64.powf(-2.0 * pair as f64 / HEAD_SIZE as f64)
        });
        let text_layer = |name, inputs| linear(loader, &[name], width, &[inputs], [dtype; 2]);
        Ok(Self {
            config: config.clone(),
            dtype,
            patch_embedding: linear(loader, &["patch_embedding"], width, &[ROOT + pose, 1, 1, 1], [dtype, Dtype::F32])?
                .padded(loader, config.input_width())?,
            text_embedding: [text_layer("text_embedding.0", text_width)?, text_layer("text_embedding.2", width)?],
            text_gains: loader.prepare(angles.clone(), |_| text_gains(context, &blocks, width))?,
            blocks,
            angles: loader.prepare(angles, |angles| context.keep(&angles, Dtype::F32))?,
            head_modulation: modulation(
                &loader.at("head"),
                [2, width],
                time.map(|time| time.embedded.split(1, width)),
            )?,
            head_weight: loader.floats("head.head.weight", &[pose, width])?,
            head_bias: loader.floats("head.head.bias", &[pose])?,
            statistics,
            texts: Recent::new(text_room),
        })
    }

    pub fn normalized(&self, root: Root) -> Root {
        let [mean, deviation] = &self.statistics;
        std::array::from_fn(|index| (root[index] - mean[index]) / deviation[index])
    }

    /// A finished frame.
    pub fn frame(&self, root: Root, latent: &[f32]) -> Vec<f32> {
        let [mean, deviation] = self.statistics.each_ref().map(|values| &values[ROOT..]);
        root.into_iter()
            .chain(latent.iter().zip(deviation).zip(mean).map(|((z, deviation), mean)| z * deviation + mean))
            .collect()
    }

    /// Updates the active latents of each stream.
    pub fn step(&self, context: &Context, pass: &Pass) -> Result<()> {
        let (Shape { passes, prompted, .. }, &Config { width, ffn_width, .. }) = (pass.shape, &self.config);
        let (all, active) = (|passes| pass.shape.all_rows(passes), |passes| pass.shape.active_rows(passes));
        let buffer = |dtype, rows: usize, width| pass.allocate(context, dtype, &[rows, width]);
        let top = |tensor: &Tensor, rows: usize| tensor.slice(0, 0..rows);
        let heads = |tensor: &Tensor| tensor.split(1, HEAD_SIZE);
        let most = all(passes).len();
        let (h, mixed, branch) =
            (buffer(self.dtype, most, width)?, buffer(self.dtype, most, width)?, buffer(self.dtype, most, width)?);
        let (qkv, hidden) = (buffer(self.dtype, most, 3 * width)?, buffer(self.dtype, most, ffn_width)?);

        let inputs = buffer(self.dtype, all(1).len(), self.config.input_width())?;
        let table = pass.begin(context, self, &inputs)?;
        let mut x = buffer(Dtype::F32, all(1).len(), width)?;
        self.patch_embedding.apply_into(context, &inputs, &x)?;

        let mut unsettled = None;
        for (index, block) in self.blocks.iter().enumerate() {
            // The passes are equal until the first cross-attention, and the last block needs only history's keys and values.
            let (distinct, last) = (if index == 0 { 1 } else { passes }, index + 1 == self.blocks.len());
            let wanted = |passes| if last { active(passes) } else { all(passes) };
            let (seen, asking, kept, reading) = (all(distinct), wanted(distinct), wanted(passes), wanted(prompted));
            let m = |part| block.modulation.at(1, part);
            let modulated = |shift| Modulation { shift: m(shift), scale: m(shift + 1) };

            table.settle(Settle::new(seen.clone(), &x, unsettled.take(), modulated(0), &h))?;
            let (projected, q) = (top(&qkv, seen.len()), top(&qkv, asking.len()).slice(1, 0..width));
            if last {
                table.settle(Settle { sum: None, ..Settle::new(asking.clone(), &x, None, modulated(0), &mixed) })?;
                block.qkv.outputs(0..width).apply_into(context, &top(&mixed, asking.len()), &q)?;
                block.qkv.outputs(width..3 * width).apply_into(
                    context,
                    &top(&h, seen.len()),
                    &projected.slice(1, width..3 * width),
                )?;
            } else {
                block.qkv.apply_into(context, &top(&h, seen.len()), &projected)?;
            }
            let [k, v] = [1, 2].map(|part| projected.split(1, width).at(1, part));
            table.turn([(asking.clone(), &q, &block.qk_gains[0]), (seen, &k, &block.qk_gains[1])])?;
            let (attended, output) = (top(&mixed, asking.len()), top(&branch, asking.len()));
            context.attend(&Attention {
                ranges: Some(table.ranges().slice(0, asking)),
                ..Attention::new(heads(&q), vec![Extent::new(heads(&k), heads(&v))], heads(&attended))
            })?;
            block.o.apply_into(context, &attended, &output)?;

            let sum = if index == 0 || last { buffer(Dtype::F32, kept.len(), width)? } else { x.clone() };
            let [scale, shift] =
                block.cross_norm.each_ref().map(|vector| vector.split(0, width).broadcast(&[LEVELS, width]));
            table.settle(Settle {
                sum: Some(&sum),
                unprompted: Some((reading.len(), index, modulated(3))),
                ..Settle::new(
                    kept.clone(),
                    &x,
                    Some(Branch { values: output, gate: Some(m(2)) }),
                    Modulation { scale, shift },
                    &h,
                )
            })?;
            x = sum;
            let in_place = |rows, branch, modulation| Settle {
                gathers: false,
                ..Settle::new(rows, &x, Some(branch), modulation, &h)
            };
            if prompted > 0 {
                let (q, output) = (top(&mixed, reading.len()), top(&branch, reading.len()));
                block.cross_q.apply_into(context, &top(&h, reading.len()), &q)?;
                table.attend_text(reading.clone(), index, &q)?;
                block.cross_o.apply_into(context, &q, &output)?;
                table.settle(in_place(reading, Branch { values: output, gate: None }, modulated(3)))?;
            }

            let (hidden, output) = (top(&hidden, kept.len()), top(&branch, kept.len()));
            block.ffn[0].apply_with_gelu_into(context, &top(&h, kept.len()), &hidden)?;
            block.ffn[1].apply_into(context, &hidden, &output)?;
            unsettled = Some(Branch { values: output, gate: Some(m(5)) });
        }

        let modulation = Modulation { shift: self.head_modulation.at(1, 0), scale: self.head_modulation.at(1, 1) };
        table.settle(Settle {
            gathers: false,
            sum: None,
            ..Settle::new(active(passes), &x, unsettled, modulation, &x)
        })?;
        table.advance(&x)
    }
}
