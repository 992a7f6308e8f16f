//! Seeded inputs, guarded outputs, and the comparison.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::SeedableRng;
use rand_distr::{Distribution, StandardNormal};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor};

/// Elements on each side of an output, which must stay as they were.
const GUARD: usize = 64;

pub struct Trial<'a> {
    pub context: &'a Context,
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

impl Operand {
    pub fn at(&self, index: &[usize]) -> f64 {
        self.values[index.iter().zip(self.tensor.shape()).fold(0, |flat, (index, side)| flat * side + index)]
    }
}

impl<'a> Trial<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, random: ChaCha8Rng::seed_from_u64(1), results: Vec::new() }
    }

    /// Normal values of eight significant bits, which every float type holds.
    pub fn normal(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        let values = StandardNormal.sample_iter(&mut self.random).take(count);
        values.map(|value: f32| f32::from_bits((value * deviation).to_bits() & 0xffff_0000)).collect()
    }

    /// `values` in rows that are `padding` elements further apart than they need be.
    pub fn upload(&self, dtype: Dtype, shape: &[usize], padding: usize, values: Vec<f32>) -> Result<Operand> {
        let tensor = self.output(dtype, shape, padding)?.tensor;
        self.context.copy(&Tensor::from_f32(values, shape), &tensor)?;
        Ok(Operand { values: self.download(&tensor)?, tensor })
    }

    pub fn operand(&mut self, dtype: Dtype, shape: &[usize], padding: usize) -> Result<Operand> {
        let values = self.normal(shape.iter().product(), 1.0);
        self.upload(dtype, shape, padding, values)
    }

    pub fn output(&self, dtype: Dtype, shape: &[usize], padding: usize) -> Result<Output> {
        let last = shape.len() - 1;
        let padded = [&shape[..last], &[shape[last] + padding]].concat();
        let count: usize = padded.iter().product();
        let whole =
            self.context.keep(&Tensor::from_f32(vec![f32::NAN; count + 2 * GUARD], &[count + 2 * GUARD]), dtype)?;
        Ok(Output { tensor: whole.slice(0, GUARD..GUARD + count).reshape(&padded).slice(last, 0..shape[last]), whole })
    }

    pub fn download(&self, tensor: &Tensor) -> Result<Vec<f64>> {
        Ok(self.context.to_host(tensor, Dtype::F32)?.to_vec::<f32>().into_iter().map(f64::from).collect())
    }

    /// Records the relative L2 error. `roundings` is how often a right result may pass through bf16.
    pub fn compare(
        &mut self,
        case: impl std::fmt::Debug,
        out: &Output,
        expected: &[f64],
        roundings: usize,
    ) -> Result<()> {
        let values = self.download(&out.tensor)?;
        assert_eq!(values.len(), expected.len(), "{case:?}");
        let strays = self.download(&out.whole)?.iter().filter(|value| !value.is_nan()).count().abs_diff(values.len());
        let differences = values
            .iter()
            .zip(expected)
            .filter(|(value, expected)| value != expected)
            .map(|(value, expected)| (value - expected).powi(2));
        let size: f64 = expected.iter().filter(|value| value.is_finite()).map(|value| value * value).sum();
        let error = (differences.sum::<f64>() / size.max(1e-30)).sqrt();
        // One rounding to eight bits is off by at most 2^-8, and by about 0.4 of that on average.
        let limit = if roundings == 0 {
            5e-6
        } else {
            (roundings as f64).sqrt() * if values.len() < 100 { 4e-3 } else { 2.5e-3 }
        };
        let result = Map::new().with("case", format!("{case:?}")).with("strays", strays).with("limit", limit);
        self.results.push(result.with("error", if error.is_finite() { error } else { f64::MAX }));
        Ok(())
    }
}

pub fn roundings(dtype: Dtype) -> usize {
    usize::from(dtype == Dtype::Bf16)
}
