//! The operations that the core provides. `rillet_plugin.h` documents their fields.

use crate::Context;
use crate::context::host_call;
use rillet_abi as abi;
use rillet_base::{Access, Attention, Dtype, Extent, Result, Tensor, ensure};

/// `out = a · bᵀ`, with what the fields add.
pub struct Matmul<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub out: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    /// An `abi::ACTIVATION_*` value.
    pub activation: u32,
    pub accumulate: bool,
    pub constant_b: bool,
    pub a_scales: Option<&'a Tensor>,
    pub b_scales: Option<&'a Tensor>,
    pub out_scales: Option<&'a Tensor>,
}

impl<'a> Matmul<'a> {
    pub fn new(a: &'a Tensor, b: &'a Tensor, out: &'a Tensor) -> Self {
        Self {
            a,
            b,
            out,
            bias: None,
            activation: abi::ACTIVATION_NONE,
            accumulate: false,
            constant_b: false,
            a_scales: None,
            b_scales: None,
            out_scales: None,
        }
    }
}

/// The geometry of a convolution, over time, rows and columns.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub stride: [usize; 3],
    pub pad_before: [usize; 3],
    pub pad_after: [usize; 3],
}

impl Geometry {
    /// For runs of `[T, H, W, C]`, and `[O, KT, KH, KW, C]`.
    pub fn output_shape(&self, inputs: &[Tensor], weight: &Tensor) -> [usize; 4] {
        let joined = [inputs.iter().map(|input| input.shape()[0]).sum(), inputs[0].shape()[1], inputs[0].shape()[2]];
        let padded = |axis: usize| joined[axis] + self.pad_before[axis] + self.pad_after[axis];
        let side = |axis: usize| {
            padded(axis).checked_sub(weight.shape()[axis + 1]).map_or(0, |room| room / self.stride[axis] + 1)
        };
        [side(0), side(1), side(2), weight.shape()[0]]
    }
}

pub struct Convolution<'a> {
    pub inputs: &'a [Tensor],
    pub weight: &'a Tensor,
    pub geometry: Geometry,
    pub out: &'a Tensor,
    pub weight_scales: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub addend: Option<&'a Tensor>,
    pub accumulate: bool,
    pub winograd: bool,
}

impl<'a> Convolution<'a> {
    pub fn new(inputs: &'a [Tensor], weight: &'a Tensor, geometry: Geometry, out: &'a Tensor) -> Self {
        Self {
            inputs,
            weight,
            geometry,
            out,
            weight_scales: None,
            bias: None,
            addend: None,
            accumulate: false,
            winograd: false,
        }
    }
}

impl Context {
    pub fn matmul(&self, request: Matmul) -> Result<()> {
        let raw = abi::Matmul {
            size: size_of::<abi::Matmul>(),
            a: request.a.to_abi(),
            b: request.b.to_abi(),
            bias: Tensor::optional_to_abi(request.bias),
            out: request.out.to_abi(),
            activation: request.activation,
            accumulate: request.accumulate.into(),
            constant_b: request.constant_b.into(),
            a_scales: Tensor::optional_to_abi(request.a_scales),
            b_scales: Tensor::optional_to_abi(request.b_scales),
            out_scales: Tensor::optional_to_abi(request.out_scales),
        };
        let written_scales = request.out_scales.filter(|_| request.out.dtype() == Dtype::I8);
        let optional = [request.bias, request.a_scales, request.b_scales, request.out_scales];
        let access = self.access().reads([request.a, request.b]).reads(optional.into_iter().flatten());
        // SAFETY: the access has checked the tensors, and the core checks their shapes.
        access
            .writes([request.out])
            .writes(written_scales)
            .run(|| unsafe { host_call!(self.host, matmul(self.raw, &raw)) })
    }

    pub fn convolve(&self, request: Convolution) -> Result<()> {
        let (inputs, geometry): (Vec<_>, _) = (request.inputs.iter().map(Tensor::to_abi).collect(), request.geometry);
        let narrow = |values: [usize; 3]| values.map(|value| value as u32);
        let raw = abi::Convolution {
            size: size_of::<abi::Convolution>(),
            inputs: inputs.as_ptr(),
            input_count: inputs.len(),
            weight: request.weight.to_abi(),
            weight_scales: Tensor::optional_to_abi(request.weight_scales),
            bias: Tensor::optional_to_abi(request.bias),
            addend: Tensor::optional_to_abi(request.addend),
            out: request.out.to_abi(),
            stride: narrow(geometry.stride),
            pad_before: narrow(geometry.pad_before),
            pad_after: narrow(geometry.pad_after),
            accumulate: request.accumulate.into(),
            winograd: request.winograd.into(),
        };
        // An older core would ignore these fields.
        let is_supported = !(request.accumulate || request.winograd) || self.capabilities().winograd;
        ensure!(is_supported, Unsupported, "this device's convolutions take neither `winograd` nor `accumulate`");
        let optional = [Some(request.weight), request.weight_scales, request.bias, request.addend];
        let access = self.access().reads(request.inputs).reads(optional.into_iter().flatten());
        // SAFETY: the access has checked the tensors, and the core checks their shapes.
        access.writes([request.out]).run(|| unsafe { host_call!(self.host, convolve(self.raw, &raw)) })
    }

    pub fn attend(&self, request: &Attention) -> Result<()> {
        // SAFETY: the access has checked the tensors, and the core checks their shapes.
        let attend = || request.with_abi(|raw| unsafe { host_call!(self.host, attend(self.raw, raw)) });
        self.attention_access(request)?.run(attend)
    }

    /// These keys and values in the context's type, with each head dense and aligned to 16 bytes. They are copied only if need be.
    pub fn aligned_extent(&self, extent: &Extent) -> Result<Extent> {
        let aligned = |x: &Tensor| {
            let usable = x.dtype() == self.dtype() && x.is_dense_from(2) && x.is_aligned(16);
            if usable { Ok(x.clone()) } else { self.stage(x, self.dtype()) }
        };
        Ok(Extent::new(aligned(&extent.keys)?, aligned(&extent.values)?))
    }

    pub(crate) fn attention_access<'a>(&self, request: &'a Attention) -> Result<Access<'a>> {
        refuse_packed(&request.extents)?;
        let outputs = [Some(&request.out), request.out_scales.as_ref(), request.log_sum_exp.as_ref()];
        Ok(self.access().reads(request.tensors().flatten()).writes(outputs.into_iter().flatten()))
    }
}

/// A packed extent is a bare address, which only the core can vouch for.
fn refuse_packed(extents: &[Extent]) -> Result<()> {
    ensure!(
        extents.iter().all(|extent| extent.packed.is_none()),
        InvalidArgument,
        "a family cannot give packed extents"
    );
    Ok(())
}
