//! Seeded inputs, guarded outputs, and the comparison.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::SeedableRng;
use rand_distr::{Distribution, StandardNormal};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor};

/// Elements on each side of an output, which must stay as they were.
const GUARD: usize = 64;

pub struct Trial<'a> {
    pub context: &'a Context,
    pub light: bool,
    /// Which share of a long list of cases to run, and of how many.
    pub share: [usize; 2],
    random: ChaCha8Rng,
    pub results: Vec<Map>,
}

/// A tensor on the device, and its values in row-major order.
pub struct Operand {
    pub tensor: Tensor,
    pub values: Vec<f64>,
}

/// It starts as NaN, so an element that is never written shows.
pub struct Output {
    pub tensor: Tensor,
    whole: Tensor,
}

/// Every index of a shape, in row-major order.
pub fn indices<const RANK: usize>(shape: [usize; RANK]) -> impl Iterator<Item = [usize; RANK]> {
    (0..shape.iter().product()).map(move |flat: usize| {
        std::array::from_fn(|axis| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis])
    })
}

/// INT8 operands use most of their range.
fn deviation(dtype: Dtype) -> f32 {
    if dtype == Dtype::I8 { 40.0 } else { 1.0 }
}

/// A host tensor of any float type, FP8 included.
fn on_host(values: &[f32], dtype: Dtype) -> Tensor {
    let tensor = Tensor::host_zeros(dtype, &[values.len()]).expect("cases are small");
    if !values.is_empty() {
        // SAFETY: the tensor is ours alone.
        unsafe { tensor.write(&[0], values) };
    }
    tensor
}

fn floats_of(tensor: &Tensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.elements()];
    if !values.is_empty() {
        tensor.reshape(&[values.len()]).read(&[0], &mut values);
    }
    values
}

pub fn rounded_to_fp8(values: &[f32]) -> Vec<f32> {
    floats_of(&on_host(values, Dtype::Fp8))
}

pub fn relative_error(values: &[f64], expected: &[f64]) -> f64 {
    let unequal = values.iter().zip(expected).filter(|(value, expected)| value != expected);
    let size: f64 = expected.iter().filter(|value| value.is_finite()).map(|value| value * value).sum();
    (unequal.map(|(value, expected)| (value - expected).powi(2)).sum::<f64>() / size.max(1e-30)).sqrt()
}

impl Operand {
    pub fn at(&self, index: &[usize]) -> f64 {
        self.values[index.iter().zip(self.tensor.shape()).fold(0, |flat, (index, side)| flat * side + index)]
    }
}

impl<'a> Trial<'a> {
    /// This trial's share of the cases.
    pub fn own<T>(&self, cases: impl IntoIterator<Item = T>) -> Vec<T> {
        cases.into_iter().skip(self.share[0]).step_by(self.share[1]).collect()
    }

    pub fn new(context: &'a Context, light: bool) -> Self {
        Self { context, light, share: [0, 1], random: ChaCha8Rng::seed_from_u64(1), results: Vec::new() }
    }

    /// Normal values of eight significant bits, which every float type holds.
    pub fn normal(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let values = StandardNormal.sample_iter(&mut self.random).take(count);
        values.map(|value: f32| f32::from_bits((value * deviation).to_bits() & 0xffff_0000)).collect()
    }

    /// `values` in rows that are `padding` elements further apart than they need be.
    pub fn upload(&self, dtype: Dtype, shape: &[usize], padding: usize, values: Vec<f32>) -> Result<Operand> {
        let tensor = self.output(dtype, shape, padding)?.tensor;
        self.context.copy(&on_host(&values, dtype).reshape(shape), &tensor)?;
        Ok(Operand { values: self.download(&tensor)?, tensor })
    }

    pub fn operand(&mut self, dtype: Dtype, shape: &[usize], padding: usize) -> Result<Operand> {
        let values = self.normal(shape.iter().product(), deviation(dtype));
        self.upload(dtype, shape, padding, values)
    }

    /// Positive f32 near 1, if they are `wanted`.
    pub fn scales(&mut self, wanted: bool, count: usize) -> Result<Option<Operand>> {
        let values = self.normal(count, 0.5).into_iter().map(f32::exp).collect();
        wanted.then(|| self.upload(Dtype::F32, &[count], 0, values)).transpose()
    }

    /// For a quantised operand of this type, the scales that bring its values near 1.
    pub fn scales_of(&mut self, dtype: Dtype, count: usize) -> Result<Option<Operand>> {
        let values = self.normal(count, 0.5).into_iter().map(|value| value.exp() / deviation(dtype)).collect();
        dtype.is_quantized().then(|| self.upload(Dtype::F32, &[count], 0, values)).transpose()
    }

    pub fn output(&self, dtype: Dtype, shape: &[usize], padding: usize) -> Result<Output> {
        let last = shape.len() - 1;
        let padded = [&shape[..last], &[shape[last] + padding]].concat();
        let count: usize = padded.iter().product();
        let whole = self.context.keep(&on_host(&vec![f32::NAN; count + 2 * GUARD], dtype), dtype)?;
        Ok(Output { tensor: whole.slice(0, GUARD..GUARD + count).reshape(&padded).slice(last, 0..shape[last]), whole })
    }

    pub fn download(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        Ok(floats_of(&self.context.to_host(tensor, tensor.dtype())?).into_iter().map(f64::from).collect())
    }

    /// Records the relative L2 error. `roundings` is how often a right result may pass through bf16.
    pub fn compare(
        &mut self,
        case: impl std::fmt::Debug,
        out: &Output,
        expected: &[f64],
        roundings: usize,
    ) -> Result<()> {
        self.compare_within(case, out, expected, limit(out, roundings))
    }

    pub fn compare_within(
        &mut self,
        case: impl std::fmt::Debug,
        out: &Output,
        expected: &[f64],
        limit: f64,
    ) -> Result<()> {
        self.compare_between(case, out, expected, [0.0, limit])
    }

    /// For work that must round: an error below `floor` shows that it did not.
    pub fn compare_between(
        &mut self,
        case: impl std::fmt::Debug,
        out: &Output,
        expected: &[f64],
        [floor, limit]: [f64; 2],
    ) -> Result<()> {
        let values = self.download(&out.tensor)?;
        assert_eq!(values.len(), expected.len(), "{case:?}");
        let strays = self.download(&out.whole)?.iter().filter(|value| !value.is_nan()).count().abs_diff(values.len());
        let error = relative_error(&values, expected);
        let result = Map::new().with("case", format!("{case:?}")).with("strays", strays).with("limit", limit);
        self.results.push(result.with("floor", floor).with("error", if error.is_finite() { error } else { f64::MAX }));
        Ok(())
    }
}

pub fn limit(out: &Output, roundings: usize) -> f64 {
    // One rounding to eight bits is off by at most 2^-8, and by about 0.4 of that on average. FP8 has four bits fewer.
    let once = if out.tensor.elements() < 100 { 4e-3 } else { 2.5e-3 };
    let squares = roundings + if out.tensor.dtype() == Dtype::Fp8 { 256 } else { 0 };
    if squares == 0 { 5e-6 } else { (squares as f64).sqrt() * once }
}

pub fn roundings(dtype: Dtype) -> usize {
    usize::from(dtype == Dtype::Bf16)
}

/// One of the scales, or 1 if there are none.
pub fn scale_at(scales: &Option<Operand>, index: usize) -> f64 {
    scales.as_ref().map_or(1.0, |scales| scales.values[index])
}

pub fn tensor_of(operand: &Option<Operand>) -> Option<&Tensor> {
    operand.as_ref().map(|operand| &operand.tensor)
}
