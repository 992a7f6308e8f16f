//! KV storage in the core.

use crate::context::{Held, host_call};
use crate::{Context, Splitting};
use rillet_abi as abi;
use rillet_base::{
    Access, AccessGuard, AccessLock, Extent, Group, Handle, Permission, Result, Span, Tensor, Value, bail,
};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

/// A KV store: numbered rows of keys and values, one for each token, in every layer.
///
/// Many threads may read or fork a store at once. Writing one that another thread is using is an error.
pub struct Kv {
    store: Arc<Store>,
    heads: usize,
    head_size: usize,
}

struct Store {
    held: Held<abi::Kv>,
    /// Also the lock of the tensors that [`Kv::target`] lends.
    lock: Arc<AccessLock>,
}

/// Keeps a store of saved state alive and unchanged while the core reads it.
pub(crate) struct SavedStore {
    _reading: AccessGuard,
    _store: Arc<Store>,
}

impl SavedStore {
    /// `None` for a value that is no handle. A handle that [`Kv::saved`] did not make is an error.
    pub fn of(value: &Value) -> Result<Option<Self>> {
        let (Value::Cache(handle) | Value::Kv(handle)) = value else { return Ok(None) };
        match handle.owner.clone().and_then(|owner| owner.downcast::<Store>().ok()) {
            Some(store) if matches!(value, Value::Kv(_)) && store.held.raw.addr() == handle.address => {
                Ok(Some(Self { _reading: store.share()?, _store: store }))
            }
            _ => bail!(Internal, "saved state holds a handle that `Kv::saved` did not make"),
        }
    }
}

impl Store {
    fn new(context: &Context, raw: *mut abi::Kv) -> Arc<Self> {
        Arc::new(Self { held: Held { raw, release: context.host.0.kv_release }, lock: Arc::default() })
    }

    /// For a call after which another store may share the rows, so that no target may write them.
    fn share(&self) -> Result<AccessGuard> {
        self.lock.shared().inspect(AccessGuard::end_loans).map_err(|error| error.within("the KV store"))
    }

    /// For a call that may move or free the rows.
    fn change(&self) -> Result<AccessGuard> {
        self.lock.exclusive().inspect(AccessGuard::end_loans).map_err(|error| error.within("the KV store"))
    }
}

/// Takes the first row, the keys stored from there on, and the place for their replacements.
pub type KeyTransform<'a> = &'a dyn Fn(&Context, usize, &Tensor, &Tensor) -> Result<()>;

/// Queries, and the place for their results.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub heads: &'a Tensor,
    pub out: &'a Tensor,
    pub out_scales: Option<&'a Tensor>,
    pub approximate: bool,
}

/// The rows of a store that a call writes, and those that its queries read.
pub struct KvRows<'a> {
    pub writes: &'a [Span],
    pub reads: &'a [Span],
}

/// `rillet_kv_sequence`
pub struct KvSequence<'a> {
    pub kv: &'a Kv,
    pub tokens: usize,
    pub queries: usize,
    pub writes: &'a [Span],
    pub reads: &'a [Span],
}

/// `rillet_kv_attention`, with the scale `1 / sqrt(head size)`.
pub struct KvAttention<'a> {
    pub layer: usize,
    pub new: &'a Extent,
    pub sequences: &'a [KvSequence<'a>],
    /// With none, the call only stores.
    pub queries: Option<Queries<'a>>,
    pub ranges: Option<&'a Tensor>,
    pub transform_keys: Option<KeyTransform<'a>>,
    pub splitting: Option<Splitting<'a>>,
}

fn layout([layers, heads, head_size]: [usize; 3], approximate: bool, split_heads: bool) -> abi::KvLayout {
    abi::KvLayout {
        size: size_of::<abi::KvLayout>(),
        layers,
        heads,
        head_size,
        approximate: approximate.into(),
        split_heads: split_heads.into(),
        rolling: 0,
    }
}

impl Kv {
    /// With `approximate`, the rows may be kept in 8 bits, and then take no `transform_keys`.
    pub fn new(context: &Context, layers: usize, heads: usize, head_size: usize, approximate: bool) -> Result<Self> {
        Self::create(context, layout([layers, heads, head_size], approximate, false))
    }

    /// One that only calls with a [`Splitting`] write to, and of which a rank keeps only its own heads.
    pub fn split_by_head(
        context: &Context,
        layers: usize,
        heads: usize,
        head_size: usize,
        approximate: bool,
    ) -> Result<Self> {
        Self::create(context, layout([layers, heads, head_size], approximate, true))
    }

    /// As [`Self::split_by_head`], for a rolling cache of `[layers, heads, head size]`, whose rows are overwritten again and again.
    /// After a fork, only the rows that are overwritten are copied. Call [`Self::reserve`] before each pass.
    pub fn rolling(context: &Context, sizes: [usize; 3], approximate: bool) -> Result<Self> {
        Self::create(context, abi::KvLayout { rolling: 1, ..layout(sizes, approximate, true) })
    }

    /// The bytes that [`Self::split_by_head`] takes on this rank with `rows` rows, in the form that the runtime will keep
    /// them in. It allocates nothing.
    pub fn bytes_split_by_head(context: &Context, sizes: [usize; 3], approximate: bool, rows: usize) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: a layout and a place for the number.
        unsafe {
            host_call!(
                context.host,
                KvExtension::kv_bytes(context.raw, &layout(sizes, approximate, true), rows, &mut bytes)
            )
        }?;
        Ok(bytes)
    }

    fn create(context: &Context, layout: abi::KvLayout) -> Result<Self> {
        let (abi::KvLayout { heads, head_size, .. }, mut raw) = (layout, null_mut());
        // SAFETY: a layout and a place for the store.
        unsafe { host_call!(context.host, kv_create(context.raw, &layout, &mut raw)) }?;
        Ok(Self { store: Store::new(context, raw), heads, head_size })
    }

    pub fn fork(&self, context: &Context) -> Result<Self> {
        let _guard = self.store.share()?;
        let mut raw = null_mut();
        // SAFETY: our store and a place for the fork.
        unsafe { host_call!(context.host, kv_fork(context.raw, self.store.held.raw, &mut raw)) }?;
        Ok(Self { store: Store::new(context, raw), ..*self })
    }

    /// Stands for the store in the result of `Object::save`.
    pub fn saved(&self) -> Value {
        Value::Kv(Handle { address: self.store.held.raw.addr(), owner: Some(self.store.clone()) })
    }

    /// # Safety
    /// `saved` is the address of a store in the state of the current call.
    pub(crate) unsafe fn restore(&mut self, context: &Context, saved: usize) -> Result<usize> {
        let _guard = self.store.change()?;
        let mut rows = 0;
        // SAFETY: our store, the caller's promise, and a place for the number.
        unsafe { host_call!(context.host, kv_restore(context.raw, self.store.held.raw, saved as _, &mut rows)) }?;
        Ok(rows)
    }

    /// Becomes the longest prefix of these rows that the prefix cache has, if that is worth taking over the `held` ones. It gives
    /// the rows that it then has.
    pub fn recall(&mut self, context: &Context, labels: &[u64], held: usize) -> Result<usize> {
        let (mut raw, mut rows) = (null_mut(), 0);
        // SAFETY: that many labels, and places for the results.
        unsafe {
            host_call!(context.host, prefix_find(context.raw, labels.as_ptr(), labels.len(), held, &mut raw, &mut rows))
        }?;
        if raw.is_null() {
            return Ok(held);
        }
        self.store = Store::new(context, raw);
        Ok(rows)
    }

    /// Offers the prefix cache a row for each label.
    pub fn share(&self, context: &Context, labels: &[u64]) -> Result<()> {
        let _guard = self.store.share()?;
        // SAFETY: that many labels, and our store.
        unsafe {
            host_call!(context.host, prefix_store(context.raw, labels.as_ptr(), labels.len(), self.store.held.raw))
        }
    }

    /// Makes rows writable. The result changes whenever rows move, so it belongs in a graph's key.
    pub fn reserve(&mut self, context: &Context, rows: Span) -> Result<u64> {
        let _guard = self.store.change()?;
        let mut generation = 0;
        // SAFETY: our store and a place for the number.
        unsafe { host_call!(context.host, kv_reserve(context.raw, self.store.held.raw, rows, &mut generation)) }?;
        Ok(generation)
    }

    /// What [`Self::reserve`] gives, for a graph that only reads the store. Call it before each launch.
    pub fn generation(&self, context: &Context) -> Result<u64> {
        let (_guard, no_rows, mut generation) = (self.store.share()?, Span::default(), 0);
        // SAFETY: our store and a place for the number.
        unsafe { host_call!(context.host, kv_reserve(context.raw, self.store.held.raw, no_rows, &mut generation)) }?;
        Ok(generation)
    }

    /// Where to compute the keys and values that `writes` will take: the store itself if it can be, else scratch. The store's
    /// own rows are borrowed until it is next reserved, truncated, forked, shared or saved.
    pub fn target(&self, context: &Context, layer: usize, writes: &[Span]) -> Result<Extent> {
        let shape = [writes.iter().map(|span| span.count).sum(), self.heads, self.head_size];
        let (mut keys, mut values, raw) = (null_mut(), null_mut(), self.store.held.raw);
        // A fork on another thread must not come between finding the rows and lending them.
        let _guard = self.store.lock.exclusive().map_err(|error| error.within("the KV store"))?;
        if let [rows] = writes {
            // SAFETY: our store and places for the addresses.
            unsafe { host_call!(context.host, kv_target(context.raw, raw, layer, *rows, &mut keys, &mut values)) }?;
        }
        let place = |data: *mut c_void| {
            if data.is_null() {
                return context.activations(&shape);
            }
            let owner = Some(self.store.clone() as _);
            // SAFETY: the host gave dense memory of this shape, which the store keeps until its lock ends the loan.
            let rows = unsafe { Tensor::from_raw(data.cast(), context.device(), context.dtype(), &shape, owner) };
            Ok(rows.lent(&self.store.lock))
        };
        Ok(Extent::new(place(keys)?, place(values)?))
    }

    /// Makes it the store of member `from`, which has reserved the same rows in the same way.
    pub fn broadcast(&mut self, context: &Context, group: Group, from: usize) -> Result<()> {
        let _guard = self.store.change()?;
        // SAFETY: our store.
        unsafe { host_call!(context.host, kv_broadcast(context.raw, self.store.held.raw, &group, from)) }
    }

    /// Forgets the rows from this one on.
    pub fn truncate(&mut self, context: &Context, rows: usize) -> Result<()> {
        let _guard = self.store.change()?;
        // SAFETY: our store.
        unsafe { host_call!(context.host, kv_truncate(context.raw, self.store.held.raw, rows)) }
    }

    /// Copies rows out of the store.
    pub fn read(&self, context: &Context, layer: usize, rows: Span, to: &Extent) -> Result<()> {
        let (raw, access) = (self.store.held.raw, Access::new().writes([&to.keys, &to.values]));
        // SAFETY: our store, and two tensors that the access has checked.
        access.holds(&self.store.lock, Permission::Read).run(|| unsafe {
            host_call!(context.host, kv_read(context.raw, raw, layer, rows, &to.keys.to_abi(), &to.values.to_abi()))
        })
    }

    /// Writes reserved rows.
    pub fn write(&self, context: &Context, layer: usize, rows: Span, new: &Extent) -> Result<()> {
        self.attend(context, layer, new, KvRows { writes: &[rows], reads: &[] }, None, None)
    }

    /// [`Context::attend_stored`] for one sequence, which has all of `new` and all the queries.
    pub fn attend(
        &self,
        context: &Context,
        layer: usize,
        new: &Extent,
        KvRows { writes, reads }: KvRows,
        queries: Option<Queries>,
        transform_keys: Option<KeyTransform>,
    ) -> Result<()> {
        let asking = queries.map_or(0, |queries| queries.heads.shape()[0]);
        let sequences = &[KvSequence { kv: self, tokens: new.rows(), queries: asking, writes, reads }];
        context.attend_stored(KvAttention {
            layer,
            new,
            sequences,
            queries,
            ranges: None,
            transform_keys,
            splitting: None,
        })
    }
}

impl Context {
    /// Stores new keys and values, then attends.
    pub fn attend_stored(&self, request: KvAttention) -> Result<()> {
        unsafe extern "C" fn call(
            user: *mut c_void,
            context: *mut abi::Context,
            _sequence: usize,
            row: usize,
            stored: *const abi::Tensor,
            out: *const abi::Tensor,
        ) -> *mut abi::Error {
            // SAFETY: `user` is the transform, which outlives `kv_attend`; the tensors are the core's, for this call.
            unsafe {
                let transform = *user.cast::<KeyTransform>();
                Context::guard(context, |context| {
                    let stored = context.borrow_tensor(stored, Permission::Read)?;
                    transform(context, row, &stored, &context.borrow_tensor(out, Permission::Write)?)
                })
            }
        }
        let KvAttention { layer, new, sequences, queries, ranges, transform_keys, splitting } = request;
        let mut access = Access::new().reads([&new.keys, &new.values]).reads(ranges);
        if let Some(Queries { heads, out, out_scales, .. }) = queries {
            let made_queries = splitting.and_then(|splitting| splitting.make_queries).map(|_| heads);
            access = access.reads([heads]).writes([out]).writes(out_scales).writes(made_queries);
        }
        for KvSequence { kv, writes, .. } in sequences {
            access = access.holds(&kv.store.lock, if writes.is_empty() { Permission::Read } else { Permission::Write });
        }
        let sequence = |KvSequence { kv, tokens, queries, writes, reads }: &KvSequence| abi::KvSequence {
            kv: kv.store.held.raw,
            tokens: *tokens,
            queries: *queries,
            writes: writes.as_ptr(),
            write_count: writes.len(),
            reads: reads.as_ptr(),
            read_count: reads.len(),
        };
        let sequences: Vec<_> = sequences.iter().map(sequence).collect();
        let raw = abi::KvAttention {
            size: size_of::<abi::KvAttention>(),
            layer,
            keys: new.keys.to_abi(),
            values: new.values.to_abi(),
            queries: Tensor::optional_to_abi(queries.map(|queries| queries.heads)),
            out: Tensor::optional_to_abi(queries.map(|queries| queries.out)),
            out_scales: Tensor::optional_to_abi(queries.and_then(|queries| queries.out_scales)),
            approximate: queries.is_some_and(|queries| queries.approximate).into(),
            ranges: Tensor::optional_to_abi(ranges),
            scale: (new.keys.shape()[2] as f32).sqrt().recip(),
            sequences: sequences.as_ptr(),
            sequence_count: sequences.len(),
            transform_keys: transform_keys.map(|_| call as _),
            user: transform_keys
                .as_ref()
                .map_or(null_mut(), |transform| std::ptr::from_ref(transform).cast_mut().cast()),
            splitting: std::ptr::null(),
        };
        // SAFETY: the access has checked the tensors and the stores, and the rest lives until the call returns.
        let attend =
            |splitting| unsafe { host_call!(self.host, kv_attend(self.raw, &abi::KvAttention { splitting, ..raw })) };
        access.run(|| match splitting {
            Some(splitting) => splitting.with_abi(self, sequences.len(), attend),
            None => attend(raw.splitting),
        })
    }
}
