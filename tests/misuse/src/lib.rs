//! A family that tries, in safe code alone, each way of reaching freed, read-only or shared memory through the SDK.
//! `tests/integration/tests/all/soundness.rs` has what each attempt must give.

#![forbid(unsafe_code)]

use rillet_nn::ops::{combine, exact_gelu, multiply};
use rillet_sdk::{
    Access, Context, Dtype, Extension, Extent, Family, Handle, Kv, Map, Object, Result, Saved, Source, Span, Tensor,
    Value, bail, error, lock,
};
use std::ffi::CStr;
use std::sync::{Arc, Barrier, Mutex};

rillet_sdk::export_plugin!(families: [Misuse], attention_backends: []);

/// What earlier calls were lent. These outlive every model.
static KEPT_OPTIONS: Mutex<Option<Map>> = Mutex::new(None);
static KEPT_STATE: Mutex<Option<Map>> = Mutex::new(None);
static KEPT_SOURCE: Mutex<Option<Source>> = Mutex::new(None);

const ROWS: Span = Span { start: 0, count: 2 };
const WRAPS_TO_4: [usize; 2] = [(1 << 62) + 1, 4];

struct Misuse(Source);

fn kept<T: Clone>(slot: &Mutex<Option<T>>) -> Result<T> {
    lock(slot).clone().ok_or_else(|| error!(NotFound, "nothing has been kept"))
}

fn forged() -> Handle {
    Handle { address: 8, owner: None }
}

fn store_and_target(context: &Context) -> Result<(Kv, Extent)> {
    let mut kv = Kv::new(context, 1, 1, 8, false)?;
    kv.reserve(context, ROWS)?;
    let target = kv.target(context, 0, &[ROWS])?;
    context.zero(&target.keys).and(context.zero(&target.values))?;
    Ok((kv, target))
}

fn write_while_another_thread_reads(context: &Context) -> Result<()> {
    let ((kv, target), barrier) = (store_and_target(context)?, Barrier::new(2));
    let new = Extent::new(context.zeros(context.dtype(), &[2, 1, 8])?, context.zeros(context.dtype(), &[2, 1, 8])?);
    std::thread::scope(|scope| {
        scope.spawn(|| Access::new().reads([&target.keys]).run(|| Ok([barrier.wait(), barrier.wait()])));
        barrier.wait();
        let written = kv.write(context, 0, ROWS, &new);
        barrier.wait();
        written
    })
}

fn attempt(context: &Context, case: &str, options: &Map) -> Result<()> {
    let (on_host, on_device) = (Tensor::from_f32(vec![0.0; 4], &[4]), context.zeros(Dtype::F32, &[4])?);
    let kept_tensor = || kept(&KEPT_OPTIONS)?.need("tensor", Map::tensor).cloned();
    match case {
        "copy an option" => context.copy(options.need("tensor", Map::tensor)?, &on_device),
        "write an option" => context.zero(options.need("tensor", Map::tensor)?),
        "slice an option" => Ok(_ = options.need("tensor", Map::tensor)?.as_slice::<f32>()),
        "copy a kept option" => context.copy(&kept_tensor()?, &on_device),
        "read a kept option" => kept_tensor()?.try_to_vec::<f32>().map(drop),
        "use a cache" => context.cache_option::<Cache>(options, "cache")?.map(drop).ok_or(error!(NotFound, "no cache")),
        "use a kept cache" => context.cache_option::<Cache>(&kept(&KEPT_OPTIONS)?, "cache").map(drop),
        "use a forged cache" => {
            context.cache_option::<Cache>(&Map::new().with("c", Value::Cache(forged())), "c").map(drop)
        }
        "restore a kept store" => {
            Saved(&kept(&KEPT_STATE)?).store(context, "kv", &mut store_and_target(context)?.0).map(drop)
        }
        "restore a forged store" => Saved(&Map::new().with("kv", Value::Kv(forged())))
            .store(context, "kv", &mut store_and_target(context)?.0)
            .map(drop),
        "wrap a new shape" => Ok(_ = Tensor::from_f32(vec![0.0; 4], &WRAPS_TO_4)),
        "wrap a reshape" => Ok(_ = on_host.reshape(&WRAPS_TO_4)),
        "write a target of a dropped store" => {
            let (_, target) = store_and_target(context)?;
            context.zero(&target.keys)
        }
        "write a target after a truncation" => {
            let (mut kv, target) = store_and_target(context)?;
            kv.truncate(context, 0).and_then(|()| context.zero(&target.keys))
        }
        "write a target after a fork" => {
            let (kv, target) = store_and_target(context)?;
            kv.fork(context).and_then(|_fork| context.zero(&target.keys))
        }
        "write a store that another thread reads" => write_while_another_thread_reads(context),
        "write under a slice" => on_host.with_slice(|_: &[f32]| context.copy(&on_device, &on_host))?,
        "write after as_slice" => {
            let _values = on_host.as_slice::<f32>();
            context.copy(&on_device, &on_host)
        }
        "write a broadcast" => context.copy(&on_host, &on_device.slice(0, 0..1).broadcast(&[4])),
        "combine into a read-only tensor" => {
            combine(context, &[(1.0, &on_device)], &on_device.clone().restricted(rillet_sdk::Permission::Read))
        }
        "combine a host tensor" => combine(context, &[(1.0, &on_host)], &on_device),
        "multiply by a host tensor" => multiply(context, &on_device, &on_host),
        "apply GELU to a host tensor" => exact_gelu(context, &on_host),
        other => bail!(NotFound, "there is no case `{other}`"),
    }
}

impl Family for Misuse {
    const NAME: &'static CStr = c"misuse";
    const SCHEMA: &'static CStr = rillet_sdk::include_c_str!("schema.json");
    const EXTENSIONS: &'static [Extension] = &[Extension::cache::<Cache>()];

    fn load(_context: &Context, source: Source, _options: &Map) -> Result<(Self, Map)> {
        Ok((Self(source), Map::new()))
    }

    fn run(self: &Arc<Self>, context: &Context, _task: &str, options: &Map) -> Result<Map> {
        match options.need("case", Map::text)? {
            "keep the options" => *lock(&KEPT_OPTIONS) = Some(options.clone()),
            "keep the source" => *lock(&KEPT_SOURCE) = Some(self.0.clone()),
            "read the kept source" => return Ok(Map::new().with("text", kept(&KEPT_SOURCE)?.text("note.txt")?)),
            "return a forged store" => return Ok(Map::new().with("kv", Value::Kv(forged()))),
            case => attempt(context, case, options)?,
        }
        Ok(Map::new())
    }
}

struct Cache {
    forges: bool,
}

impl Object for Cache {
    type Model = Misuse;

    fn create(_context: &Context, _model: &Arc<Misuse>, _task: &str, options: &Map) -> Result<Self> {
        Ok(Self { forges: options.flag("forges") })
    }

    fn save(&self, context: &Context) -> Result<Map> {
        Ok(Map::new().with("kv", if self.forges { Value::Kv(forged()) } else { store_and_target(context)?.0.saved() }))
    }

    fn restore(context: &Context, _model: &Arc<Misuse>, _task: &str, _options: &Map, state: Saved) -> Result<Self> {
        *lock(&KEPT_STATE) = Some(state.0.clone());
        let rows = state.store(context, "kv", &mut Kv::new(context, 1, 1, 8, false)?)?;
        state.check("kv", rows == ROWS.count).map(|()| Self { forges: false })
    }
}

impl rillet_sdk::Cache for Cache {
    fn append(&mut self, _context: &Context, _updates: &Map) -> Result<()> {
        bail!(Unsupported, "this cache holds nothing")
    }

    fn fork(&self, _context: &Context) -> Result<Self> {
        Ok(Self { forges: self.forges })
    }
}
