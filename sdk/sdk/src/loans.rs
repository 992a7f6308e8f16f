//! What the core lends to one call: tensors, caches and saved KV stores. Safe code may keep a clone of any of them, so the
//! call's context knows which are still its own.

use crate::Context;
use rillet_abi as abi;
use rillet_base::{AccessLock, Attention, Extent, Map, Permission, Result, Tensor, Value};
use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

/// The loans of one call, which end when this drops.
#[derive(Default)]
pub(crate) struct Loans {
    inputs: OnceCell<Arc<AccessLock>>,
    outputs: OnceCell<Arc<AccessLock>>,
    /// The type name and the address of each cache and KV store among the call's values.
    handles: RefCell<Vec<(&'static str, usize)>>,
}

impl Drop for Loans {
    fn drop(&mut self) {
        for lock in [&self.inputs, &self.outputs].into_iter().filter_map(OnceCell::get) {
            // Another thread may be in the middle of an operation on a clone, and the memory must outlast that.
            loop {
                match lock.exclusive() {
                    Ok(guard) => break guard.end_loans(),
                    Err(_) => std::thread::yield_now(),
                }
            }
        }
    }
}

impl Loans {
    /// `tensor` is fresh from the C form.
    pub fn lend(&self, tensor: Tensor, permission: Permission) -> Tensor {
        let lock = if permission == Permission::Write { &self.outputs } else { &self.inputs };
        tensor.lent(lock.get_or_init(Arc::default)).restricted(permission)
    }

    /// The address of a cache or a KV store, if the core gave it to this call as a value of that type.
    pub fn address_of(&self, value: &Value) -> Option<usize> {
        let (Value::Cache(handle) | Value::Kv(handle)) = value else { return None };
        self.handles.borrow().contains(&(value.type_name(), handle.address)).then_some(handle.address)
    }

    pub fn lend_extent(&self, extent: Extent, permission: Permission) -> Extent {
        let rows = if extent.packed.is_some() { Permission::ShapeOnly } else { permission };
        let input = |tensor| self.lend(tensor, permission);
        Extent {
            keys: self.lend(extent.keys, rows),
            values: self.lend(extent.values, rows),
            key_scales: extent.key_scales.map(input),
            value_scales: extent.value_scales.map(input),
            ..extent
        }
    }
}

impl Context {
    /// # Safety
    /// `raw` is an argument of the current call, which may be written if `permission` says so.
    pub(crate) unsafe fn borrow_tensor(&self, raw: *const abi::Tensor, permission: Permission) -> Result<Tensor> {
        // SAFETY: the caller's promise, and the loan ends with the call.
        Ok(self.loans.lend(unsafe { Tensor::from_abi(&*raw) }?, permission))
    }

    /// # Safety
    /// `raw` is an argument of the current call.
    pub(crate) unsafe fn borrow_map(&self, raw: *const abi::Value) -> Result<Map> {
        // SAFETY: the caller's promise, and each loan below ends with the call.
        let mut map = unsafe { Map::from_abi(raw) }?;
        map.visit_leaves(&mut |leaf| {
            let type_name = leaf.type_name();
            match leaf {
                Value::Tensor(tensor) => **tensor = self.loans.lend((**tensor).clone(), Permission::Read),
                Value::Cache(handle) | Value::Kv(handle) => {
                    self.loans.handles.borrow_mut().push((type_name, handle.address));
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(map)
    }

    /// The permissions are those of the request's inputs and of its outputs.
    ///
    /// # Safety
    /// `raw` is an argument of the current call, whose tensors may be used as the permissions say.
    pub(crate) unsafe fn borrow_attention(
        &self,
        raw: *const abi::Attention,
        [inputs, outputs]: [Permission; 2],
    ) -> Result<Attention> {
        // SAFETY: the caller's promise, and each loan below ends with the call.
        let request = unsafe { Attention::from_abi(raw) }?;
        let (input, output) = (|tensor| self.loans.lend(tensor, inputs), |tensor| self.loans.lend(tensor, outputs));
        Ok(Attention {
            queries: input(request.queries),
            query_scales: request.query_scales.map(input),
            ranges: request.ranges.map(input),
            bias: request.bias.map(input),
            extents: request.extents.into_iter().map(|extent| self.loans.lend_extent(extent, inputs)).collect(),
            out: output(request.out),
            out_scales: request.out_scales.map(output),
            log_sum_exp: request.log_sum_exp.map(output),
            ..request
        })
    }
}
