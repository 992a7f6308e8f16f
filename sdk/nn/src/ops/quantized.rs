//! Quantised weights. They are quantised one tensor at a time as they load, or read from a packed model.

use super::check::Op;
use crate::{GemmInput, Loader, RowFormat, hadamard_size, ops::int4};
use rillet_sdk::abi::WeightPart;
use rillet_sdk::{
    Adapter, Context, Dtype, Result, Span, Tensor, WeightRequest, ensure, error, packed_name, part_shape,
};
use sha2::{Digest, Sha256};

/// How weights are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WeightBits {
    /// Not quantised: floats of the model's precision.
    Whole,
    /// FP8 (E4M3), with a scale for each row.
    Eight,
    /// See [`int4`](super::int4).
    Four,
}

/// A weight matrix that may be quantised or, with one more axis in front of each tensor, a stack of them.
#[derive(Clone)]
pub struct Quantized {
    /// Floats or FP8 `[rows, depth]`, or 4-bit codes, u8 `[groups, rows, 64]`.
    pub values: Tensor,
    /// For 4-bit weights: the FP8 bits of each group's scale, u8 `[groups, rows]`.
    pub group_scales: Option<Tensor>,
    /// For FP8 and 4-bit weights: f32 `[rows]`.
    pub scales: Option<Tensor>,
}

/// One of a quantised matrix's tensors: its name in a packed file, its type and shape, and this rank's shard of it.
type Part = (&'static str, (Dtype, Vec<usize>), WeightPart);

/// The matching shard of a vector with one value for each row.
fn of_rows(part: WeightPart) -> WeightPart {
    if part.axis == 0 { part } else { WeightPart::default() }
}

/// The matching shard of 4-bit codes or group scales, whose first axis is the groups.
fn of_groups(part @ WeightPart { axis, run, .. }: WeightPart) -> WeightPart {
    let groups = Span { start: run.start / int4::GROUP, count: run.count / int4::GROUP };
    if axis == 0 { WeightPart { axis: 1, ..part } } else { WeightPart { axis: 0, run: groups, ..part } }
}

impl WeightBits {
    /// The bytes of a matrix. `whole` is the type that it has when it is not quantised.
    pub fn bytes(self, [rows, depth]: [usize; 2], whole: Dtype) -> usize {
        match self {
            Self::Whole => rows * depth * whole.size(),
            Self::Eight => rows * (depth + 4),
            Self::Four => rows * (depth / 2 + depth / int4::GROUP + 4),
        }
    }
}

impl Quantized {
    /// Quantises dense floats on the device.
    pub fn new(context: &Context, matrix: &Tensor, bits: WeightBits) -> Result<Self> {
        Ok(match bits {
            WeightBits::Whole => Self::whole(matrix.clone()),
            WeightBits::Eight => Self::eight(to_fp8(context, matrix)?),
            WeightBits::Four => Self::four(int4::quantize(context, matrix)?),
        })
    }

    fn whole(values: Tensor) -> Self {
        Self { values, group_scales: None, scales: None }
    }

    fn eight([values, scales, _]: [Tensor; 3]) -> Self {
        Self { values, group_scales: None, scales: Some(scales) }
    }

    fn four([values, group_scales, scales]: [Tensor; 3]) -> Self {
        Self { values, group_scales: Some(group_scales), scales: Some(scales) }
    }
}

/// Returns the values, and the scale and the L2 norm of each index of the first axis.
fn to_8_bits(context: &Context, weight: &Tensor, format: RowFormat) -> Result<[Tensor; 3]> {
    Op("quantisation").arg("weight", weight).dense()?.must(weight.rank() > 0, format_args!("have rows"))?;
    let rows = weight.reshape(&[weight.shape()[0], weight.shape()[1..].iter().product()]);
    let GemmInput { values, scales, l2_norms, .. } =
        GemmInput::convert(context, &rows, format, |dtype, shape| context.owned(dtype, shape))?;
    // The norms are scratch, which weights must not hold.
    let l2_norms = context.keep(&l2_norms.expect("a norm made it"), Dtype::F32)?;
    Ok([values.reshape(weight.shape()), scales.expect("it is quantised"), l2_norms])
}

fn to_fp8(context: &Context, weight: &Tensor) -> Result<[Tensor; 3]> {
    to_8_bits(context, weight, RowFormat::Fp8)
}

/// The suffix of a form's name, so that weights that were packed with some LoRAs are never taken for others. A LoRA
/// goes by the path of the pack's copy of it, and the core compares the caller's files with those copies.
fn tag(adapters: &[Adapter]) -> String {
    if adapters.is_empty() {
        return String::new();
    }
    let line = |Adapter { file, scale, .. }: &Adapter| {
        format!("{}*{:08x}\n", file.metadata("rillet_packed_as").unwrap_or(&file.path), scale.to_bits())
    };
    let listed: String = adapters.iter().map(line).collect();
    let digits: String = Sha256::digest(listed)[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("+{digits}")
}

impl Loader<'_> {
    /// Reads a tensor as FP8, with a scale for each index of its first axis. LoRAs are merged first.
    pub fn fp8(&self, request: WeightRequest) -> Result<GemmInput> {
        let [values, scales, l2_norms] = self.fp8_parts(request)?;
        let [scales, l2_norms] = [scales, l2_norms].map(|vector| Some(vector).filter(|_| !self.is_dry_run()));
        Ok(GemmInput { values, scales, l2_norms, rotated: false })
    }

    /// Reads a tensor as rotated INT8, with a scale for each index of its first axis. LoRAs are merged first. The other axes
    /// together, or this rank's shard of them, must have a [`hadamard_size`].
    pub fn int8(&self, request: WeightRequest) -> Result<GemmInput> {
        let (name, part) = (self.full_name(request.name), request.part);
        let width = part_shape(request.shape, part).iter().skip(1).product();
        let size =
            hadamard_size(width).ok_or_else(|| error!(Unsupported, "`{name}` cannot be rotated in rows of {width}"))?;
        let cuts_a_block = part.axis == 1 && !part.run.start.is_multiple_of(size);
        ensure!(
            !(cuts_a_block && self.checkpoint.file.is_packed()),
            InvalidArgument,
            "these tensor ranks would cut a rotated block of the packed `{name}`; use fewer, or the original model"
        );
        let [values, scales] =
            if size == 128 { ["int8-128", "int8-128-scales"] } else { ["int8-64", "int8-64-scales"] };
        let parts = [
            (values, (Dtype::I8, request.shape.to_vec()), part),
            (scales, (Dtype::F32, request.shape[..1].to_vec()), of_rows(part)),
        ];
        let to_int8 = |context: &Context, weight: &Tensor| {
            to_8_bits(context, weight, RowFormat::Int8).map(|[values, scales, _]| [values, scales])
        };
        let [values, scales] = self.in_parts(request, parts, to_int8)?;
        Ok(GemmInput { values, scales: Some(scales).filter(|_| !self.is_dry_run()), l2_norms: None, rotated: true })
    }

    fn fp8_parts(&self, request: WeightRequest) -> Result<[Tensor; 3]> {
        let (values, each_row) = ((Dtype::Fp8, request.shape.to_vec()), (Dtype::F32, request.shape[..1].to_vec()));
        let rows = of_rows(request.part);
        self.in_parts(
            request,
            [("fp8", values, request.part), ("fp8-scales", each_row.clone(), rows), ("fp8-lengths", each_row, rows)],
            to_fp8,
        )
    }

    /// Reads a matrix, or its shard `part`, and quantises it. For 4 bits, its rows must be whole groups.
    pub fn quantized(&self, name: &str, shape: [usize; 2], part: WeightPart, bits: WeightBits) -> Result<Quantized> {
        let (request, [codes, group_scales, scales]) =
            (WeightRequest { name, shape: &shape, part, ..Default::default() }, int4::parts(shape));
        match bits {
            WeightBits::Whole => self.fetch(request, None).map(Quantized::whole),
            WeightBits::Eight => self.fp8_parts(request).map(Quantized::eight),
            WeightBits::Four => self
                .in_parts(
                    request,
                    [
                        ("q4", codes, of_groups(part)),
                        ("q4-tops", group_scales, of_groups(part)),
                        ("q4-scales", scales, of_rows(part)),
                    ],
                    int4::quantize,
                )
                .map(Quantized::four),
        }
    }

    /// Reads the quantised tensors from a packed file if it has them, and else makes them from the weight with `make`.
    fn in_parts<const PARTS: usize>(
        &self,
        request: WeightRequest,
        parts: [Part; PARTS],
        make: fn(&Context, &Tensor) -> Result<[Tensor; PARTS]>,
    ) -> Result<[Tensor; PARTS]> {
        let (context, file) = (self.context, &self.checkpoint.file);
        let bytes = parts
            .iter()
            .map(|(_, (dtype, shape), part)| Tensor::bytes_for(*dtype, &part_shape(shape, *part)))
            .sum::<Result<usize>>()?;
        let (stored, adapters) = self.locate(&request)?;
        let tag = tag(&adapters);
        let forms = parts.each_ref().map(|(form, ..)| format!("{form}{tag}"));
        // Convolutions, whose axes are reordered, go on to change their scales.
        let packable = request.axes.is_none() && !self.replaces(request.name);
        let packed = packable && file.tensors.contains_key(&packed_name(stored, &forms[0]));
        if packed && !self.is_dry_run() {
            let read = (0..PARTS).map(|index| {
                let (name, (_, (dtype, shape), part)) = (&packed_name(stored, &forms[index]), &parts[index]);
                file.read(
                    context,
                    &WeightRequest { name, shape, dtype: Some(*dtype), part: *part, ..Default::default() },
                )
            });
            return Ok(read.collect::<Result<Vec<_>>>()?.try_into().expect("a tensor for each part"));
        }
        let whole = if packed { self.stand_in(request.name, bytes) } else { self.fetch(request, Some(bytes)) }?;
        if self.is_dry_run() {
            return Ok(std::array::from_fn(|_| whole.clone()));
        }
        let made = make(context, &whole)?;
        forms
            .iter()
            .zip(&made)
            .filter(|_| packable)
            .try_for_each(|(form, part)| file.keep(context, stored, form, part))?;
        Ok(made)
    }
}
