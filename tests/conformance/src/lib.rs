//! A family whose tasks check one device operation each, on a list of awkward shapes that every device shares, against
//! a plain f64 version. A task gives each case's error and limit, and `tests/integration` judges them.

mod approximate;
mod attention;
mod convolution;
mod copy;
mod experts;
mod int8;
mod int8_groups;
mod language;
mod layers;
mod libraries;
mod matmul;
mod misuse;
mod ranks;
mod timing;
mod trial;
mod winograd;

use rillet_sdk::{Context, Family, Map, Result, Source, abi, export_plugin};
use std::ffi::CStr;
use std::sync::Arc;
use trial::Trial;

struct Conformance;

export_plugin!(families: [Conformance], attention_backends: []);

impl Family for Conformance {
    const NAME: &'static CStr = c"conformance";
    const SCHEMA: &'static CStr = cr#"{"tasks": {
        "check": {"kind": "run", "help": "check an operation", "options": {"operation": {"type": "string", "required": true},
            "light": {"type": "bool", "default": false, "help": "leave out the largest GEMMs"},
            "share": {"type": "int", "default": 0, "min": 0, "help": "which share of a long list of cases to run"},
            "shares": {"type": "int", "default": 1, "min": 1, "help": "how many shares there are"}}},
        "time_attention": {"kind": "run", "help": "time attention with heads of 128", "options": {
            "queries": {"type": "int", "min": 1}, "keys": {"type": "int", "min": 1}, "heads": {"type": "int", "min": 1}, "samples": {"type": "int"}}},
        "linear": {"kind": "run", "help": "a linear layer in 8 bits", "options": {
            "x": {"type": "tensor"}, "weight": {"type": "tensor"}, "format": {"type": "string", "choices": ["fp8", "int8"]}}},
        "attention": {"kind": "run", "help": "attention through a KV cache that may be in 8 bits", "options": {
            "q": {"type": "tensor"}, "k": {"type": "tensor"}, "v": {"type": "tensor"}}},
        "misuse": {"kind": "run", "help": "call nn's operations with bad arguments"},
        "panic": {"kind": "run", "help": "panic inside the plugin"}
    }}"#;

    fn load(context: &Context, _source: Source, _options: &Map) -> Result<(Self, Map)> {
        context.arrange(abi::Divisible { heads: 12, key_heads: 12, tensor_ranks: 4, ..Default::default() })?;
        Ok((Self, Map::new()))
    }

    fn run(self: &Arc<Self>, context: &Context, task: &str, options: &Map) -> Result<Map> {
        assert!(task != "panic", "asked to");
        if task == "time_attention" {
            return timing::time_attention(context, options);
        }
        if task == "linear" {
            return int8::linear(context, options);
        }
        if task == "attention" {
            return approximate::attention(context, options);
        }
        if task == "misuse" {
            return misuse::run(context);
        }
        let check = match options.need("operation", Map::text)? {
            "attention" => attention::check,
            "convolution" => convolution::check,
            "attention_accuracy" => approximate::check_accuracy,
            "store" => approximate::check_store,
            "split_attention" => ranks::check_split_attention,
            "collectives" => ranks::check_collectives,
            "communicator" => ranks::check_communicator,
            "copy" => copy::check,
            "libraries" => libraries::check,
            "matmul" => matmul::check,
            "add_norm" => layers::check_add_norm,
            "fp8_layers" => layers::check_fp8,
            "int8_rotation" => int8::check_rotation,
            "int8_groups" => int8_groups::check,
            "arithmetic" => layers::check_arithmetic,
            "gather" => language::check_gather,
            "qk_norm_rope" => language::check_qk_norm_rope,
            "sampling" => language::check_sampling,
            "top_k_top_p" => language::check_top_k_top_p,
            "experts" => experts::check,
            "fp8_weights" => experts::check_fp8_weights,
            "int4_weights" => experts::check_int4_weights,
            "group_norm" => layers::check_group_norm,
            "winograd" => winograd::check,
            "upsample" => convolution::check_upsample,
            other => rillet_sdk::bail!(InvalidArgument, "unknown operation `{other}`"),
        };
        let mut trial = Trial::new(context, options.flag("light"));
        trial.share = [options.need("share", Map::count)?, options.need("shares", Map::count)?];
        check(&mut trial).map(|()| Map::new().with("cases", trial.results))
    }
}
