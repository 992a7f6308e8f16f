//! Values as a header holds them: with tensors described, and their data left to follow in order.

use crate::context::Context;
use crate::device::Queue;
use crate::kv::{Kv, KvForm};
use rillet_base::{Dtype, MAX_RANK, Map, Result, Tensor, Value, bail, error};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Node {
    Null,
    Bool(bool),
    Int(i64),
    /// The bits of a double.
    Float(u64),
    String(String),
    Bytes(Vec<u8>),
    List(Vec<Node>),
    Map(BTreeMap<String, Node>),
    Tensor(Described),
    Kv(KvForm, Vec<Described>),
}

#[derive(Deserialize, Serialize)]
pub struct Described {
    dtype: String,
    shape: Vec<usize>,
}

impl Described {
    fn of(tensor: Tensor, tensors: &mut Vec<Tensor>) -> Self {
        let described = Self { dtype: tensor.dtype().name().into(), shape: tensor.shape().into() };
        tensors.push(tensor);
        described
    }

    fn checked(&self) -> Result<(Dtype, &[usize])> {
        let sane = self.shape.len() <= MAX_RANK && self.shape.iter().all(|side| *side < 1 << 40);
        let dtype = Dtype::ALL.into_iter().find(|dtype| sane && dtype.name() == self.dtype);
        let dtype = dtype.filter(|dtype| Tensor::bytes_for(*dtype, &self.shape).is_ok());
        Ok((dtype.ok_or_else(|| error!(BadFile, "no tensor can be {} {:?}", self.dtype, self.shape))?, &self.shape))
    }

    fn bytes(&self) -> Result<usize> {
        self.checked().and_then(|(dtype, shape)| Tensor::bytes_for(dtype, shape))
    }
}

fn total(mut sizes: impl Iterator<Item = Result<usize>>) -> Result<usize> {
    sizes.try_fold(0usize, |sum, size| Ok(sum.saturating_add(size?)))
}

impl Node {
    /// Adds the value's tensors to `tensors`.
    pub fn of(queue: &Queue, value: &Value, tensors: &mut Vec<Tensor>) -> Result<Self> {
        Ok(match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(*value),
            Value::Int(value) => Self::Int(*value),
            Value::Float(value) => Self::Float(value.to_bits()),
            Value::String(text) => Self::String(text.clone()),
            Value::Bytes(bytes) => Self::Bytes(bytes.clone()),
            Value::List(items) => {
                Self::List(items.iter().map(|item| Self::of(queue, item, tensors)).collect::<Result<_>>()?)
            }
            Value::Map(map) => {
                let entries = map.0.iter().map(|(name, value)| Ok((name.clone(), Self::of(queue, value, tensors)?)));
                Self::Map(entries.collect::<Result<_>>()?)
            }
            Value::Tensor(tensor) => Self::Tensor(Described::of((**tensor).clone(), tensors)),
            Value::Kv(handle) => {
                let kv =
                    handle.owner.as_ref().and_then(|owner| owner.downcast_ref::<Kv>()).expect("results own theirs");
                Self::Kv(
                    kv.form(),
                    kv.contents(queue)?.into_iter().map(|memory| Described::of(memory, tensors)).collect(),
                )
            }
            Value::Cache(_) => bail!(Internal, "a state cannot hold a cache"),
        })
    }

    pub fn data_bytes(&self) -> Result<usize> {
        match self {
            Self::List(items) => total(items.iter().map(Self::data_bytes)),
            Self::Map(entries) => total(entries.values().map(Self::data_bytes)),
            Self::Tensor(tensor) => tensor.bytes(),
            Self::Kv(_, extents) => total(extents.iter().map(Described::bytes)),
            _ => Ok(0),
        }
    }

    /// Adds to `tensors` the places that are to be filled, each with the type of its data.
    pub fn allocate(self, context: &Context, tensors: &mut Vec<(Dtype, Tensor)>) -> Result<Value> {
        Ok(match self {
            Self::Null => Value::Null,
            Self::Bool(value) => value.into(),
            Self::Int(value) => value.into(),
            Self::Float(bits) => f64::from_bits(bits).into(),
            Self::String(text) => text.into(),
            Self::Bytes(bytes) => Value::Bytes(bytes),
            Self::List(items) => {
                Value::List(items.into_iter().map(|item| item.allocate(context, tensors)).collect::<Result<_>>()?)
            }
            Self::Map(entries) => {
                let entries = entries.into_iter().map(|(name, node)| Ok((name, node.allocate(context, tensors)?)));
                Map(entries.collect::<Result<_>>()?).into()
            }
            Self::Tensor(described) => {
                let tensor = described.checked().and_then(|(dtype, shape)| Tensor::host_zeros(dtype, shape))?;
                tensors.push((tensor.dtype(), tensor.clone()));
                tensor.into()
            }
            Self::Kv(form, extents) => {
                let extents = extents.iter().map(Described::checked).collect::<Result<Vec<_>>>()?;
                let kv = Kv::with_form(context, &form, &extents)?;
                tensors.extend(extents.iter().map(|(dtype, _)| *dtype).zip(kv.contents(&context.queue)?));
                kv.into()
            }
        })
    }
}
