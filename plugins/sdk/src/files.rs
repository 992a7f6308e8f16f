//! A model's files.

use crate::Context;
use crate::context::{Held, Host, host_call};
use rillet_abi as abi;
use rillet_base::ffi::{self, c_string};
use rillet_base::{Dtype, Result, Tensor, decode_text, error, part_shape};
use std::collections::BTreeMap;
use std::ptr::{null, null_mut};

/// A model's folder. The core keeps it until the model is released, so only the model may hold one.
#[derive(Clone)]
pub struct Source {
    raw: *const abi::Source,
    host: Host,
    /// Every file, by its path from the folder, sorted.
    pub files: Vec<String>,
}

// SAFETY: the header lets any thread use a source.
unsafe impl Send for Source {}
// SAFETY: as above.
unsafe impl Sync for Source {}

impl Source {
    /// # Safety
    /// `raw` is from the core, and outlives the result.
    pub(crate) unsafe fn new(context: &Context, raw: *const abi::Source) -> Self {
        // SAFETY: the caller's promise; each path is a string until the first null.
        let path =
            |index| unsafe { ffi::text((context.host.0.source_file)(raw, index), "a path") }.ok().map(str::to_owned);
        Self { raw, host: context.host, files: (0..).map_while(path).collect() }
    }

    pub fn has(&self, path: &str) -> bool {
        self.files.iter().any(|file| file == path)
    }

    /// The shallowest file whose path ends in these whole components.
    pub fn find(&self, ending: &str) -> Option<&str> {
        let matching = self.files.iter().filter(|file| std::path::Path::new(file).ends_with(ending));
        matching.min_by_key(|file| file.matches('/').count()).map(String::as_str)
    }

    /// A text file, in whatever encoding and line ends it was saved with.
    pub fn text(&self, path: &str) -> Result<String> {
        let (mut bytes, mut count) = (null(), 0);
        // SAFETY: places for the results, which are then bytes that the source keeps.
        let bytes = unsafe {
            host_call!(self.host, source_read(self.raw, c_string(path).as_ptr(), &mut bytes, &mut count))?;
            ffi::slice(bytes, count, "a file")?
        };
        decode_text(bytes).map_err(|error| error.within(path))
    }

    pub fn json(&self, path: &str) -> Result<serde_json::Value> {
        serde_json::from_str(&self.text(path)?).map_err(|error| error!(BadFile, "{path} is not valid JSON: {error}"))
    }

    pub fn weights(&self, path: &str) -> Result<WeightFile> {
        let (mut raw, mut shapes) = (null_mut(), BTreeMap::new());
        // SAFETY: a place for the file; its listing is valid until it is released.
        unsafe {
            host_call!(self.host, weights_open(self.raw, c_string(path).as_ptr(), &mut raw))?;
            let file = Held { raw, release: self.host.0.weights_release };
            for info in (0..).map_while(|index| (self.host.0.weights_info)(raw, index).as_ref()) {
                let shape = ffi::slice(info.shape.cast::<usize>(), info.ndim as usize, "a shape")?.to_vec();
                shapes.insert(ffi::text(info.name, "a name")?.to_owned(), (shape, Dtype::from_abi(info.dtype).ok()));
            }
            Ok(WeightFile { file, path: path.to_owned(), tensors: shapes, digest: (self.host.0.weights_digest)(raw) })
        }
    }

    pub fn tokenizer(&self, path: &str) -> Result<Tokenizer> {
        self.tokenizer_from(&self.text(path)?).map_err(|error| error.within(path))
    }

    /// From the text of a `tokenizer.json`.
    pub fn tokenizer_from(&self, json: &str) -> Result<Tokenizer> {
        let mut raw = null_mut();
        // SAFETY: the text's bytes, and a place for the tokenizer.
        unsafe { host_call!(self.host, tokenizer_create(json.as_ptr(), json.len(), &mut raw)) }?;
        Ok(Tokenizer { tokenizer: Held { raw, release: self.host.0.tokenizer_release }, host: self.host })
    }
}

pub struct WeightFile {
    file: Held<abi::Weights>,
    pub path: String,
    /// Each tensor's shape, and its type if the core can read that.
    pub tensors: BTreeMap<String, (Vec<usize>, Option<Dtype>)>,
    /// Of the names, the shapes and a sample of every tensor.
    pub digest: u64,
}

/// `weight += scale * up · down`, or with no `up`, `weight += scale * down`.
pub struct Adapter<'a> {
    pub file: &'a WeightFile,
    pub down: &'a str,
    pub up: Option<&'a str>,
    pub scale: f32,
}

/// `rillet_weight_request` documents the fields.
#[derive(Clone, Copy, Default)]
pub struct WeightRequest<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub dtype: Option<Dtype>,
    pub axes: Option<&'a [usize]>,
    pub rows: Option<&'a [usize]>,
    pub adapters: &'a [Adapter<'a>],
    pub part: abi::WeightPart,
}

impl WeightFile {
    /// The names under which `keep` was called when the file was packed.
    pub fn packed_tensors(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().filter_map(|name| Some(name.strip_prefix("packed/")?.split_once('/')?.1))
    }

    /// If the model is being packed, stores `tensor` in place of `name`.
    pub fn keep(&self, context: &Context, name: &str, form: &str, tensor: &Tensor) -> Result<()> {
        let [name, form] = [name, form].map(c_string);
        // SAFETY: our file, two strings and a live tensor.
        unsafe {
            host_call!(
                context.host,
                weights_keep(context.raw, self.file.raw, name.as_ptr(), form.as_ptr(), &tensor.to_abi())
            )
        }
    }

    pub fn read(&self, context: &Context, request: &WeightRequest) -> Result<Tensor> {
        assert!(request.axes.is_none_or(|axes| axes.len() == request.shape.len()), "one axis for each side");
        let name = c_string(request.name);
        let axes: Option<Vec<i32>> = request.axes.map(|axes| axes.iter().map(|axis| *axis as i32).collect());
        let names: Vec<_> =
            request.adapters.iter().map(|adapter| (c_string(adapter.down), adapter.up.map(c_string))).collect();
        let adapters = request.adapters.iter().zip(&names).map(|(adapter, (down, up))| abi::Adapter {
            weights: adapter.file.file.raw,
            down: down.as_ptr(),
            up: up.as_ref().map_or(null(), |up| up.as_ptr()),
            scale: adapter.scale,
        });
        let adapters: Vec<_> = adapters.collect();
        let raw = abi::WeightRequest {
            size: size_of::<abi::WeightRequest>(),
            name: name.as_ptr(),
            shape: request.shape.as_ptr().cast(),
            ndim: request.shape.len() as i32,
            dtype: request.dtype.map(Dtype::to_abi).unwrap_or_default(),
            axes: axes.as_ref().map_or(null(), Vec::as_ptr),
            rows: request.rows.map_or(null(), |rows| rows.as_ptr().cast()),
            row_count: request.rows.map_or(0, <[_]>::len),
            adapters: adapters.as_ptr(),
            adapter_count: adapters.len(),
            part: request.part,
        };
        let (mut buffer, mut data, mut dtype) = (null_mut(), null_mut(), abi::Dtype::default());
        // SAFETY: all that the request points to lives until the call returns, which gives memory of this shape.
        unsafe {
            host_call!(
                context.host,
                weights_read(context.raw, self.file.raw, &raw, &mut buffer, &mut data, &mut dtype)
            )?;
            let read = part_shape(request.shape, request.part);
            let side = |axis: usize| request.rows.filter(|_| axis == 0).map_or(read[axis], <[_]>::len);
            let shape: Vec<_> =
                (0..request.shape.len()).map(|i| side(request.axes.map_or(i, |axes| axes[i]))).collect();
            Ok(context.tensor(buffer, data, Dtype::from_abi(dtype)?, &shape))
        }
    }
}

pub struct Tokenizer {
    tokenizer: Held<abi::Tokenizer>,
    host: Host,
}

impl Tokenizer {
    /// A token's bytes, which may be part of a character.
    pub fn decode(&self, id: u32) -> Result<Vec<u8>> {
        let (mut bytes, mut count) = (Vec::new(), 32);
        while count > bytes.len() {
            bytes.resize(count, 0);
            // SAFETY: room for that many bytes.
            unsafe {
                host_call!(
                    self.host,
                    tokenizer_decode(self.tokenizer.raw, id, bytes.as_mut_ptr(), bytes.len(), &mut count)
                )
            }?;
        }
        bytes.truncate(count);
        Ok(bytes)
    }

    /// Those of a whole text.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        // Normalising can make three bytes of one.
        Ok(self.encode(text, 3 * text.len() + 1)?.0)
    }

    /// That of a text that is one token.
    pub fn id(&self, token: &str) -> Result<Option<u32>> {
        self.encode(token, 1).map(|(ids, count)| ids.first().copied().filter(|_| count == 1))
    }

    /// At most `most` ids, with no special token added, and how many the whole text has.
    pub fn encode(&self, text: &str, most: usize) -> Result<(Vec<u32>, usize)> {
        let (mut ids, mut count) = (vec![0; most], 0);
        // SAFETY: the text's bytes, and room for `most` ids.
        unsafe {
            host_call!(
                self.host,
                tokenizer_encode(self.tokenizer.raw, text.as_ptr(), text.len(), ids.as_mut_ptr(), most, &mut count)
            )
        }?;
        ids.truncate(count);
        Ok((ids, count))
    }
}
