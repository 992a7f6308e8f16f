//! One program, so that `make gpu-kit` has one to carry.

mod batches;
mod cli;
mod conformance;
mod contexts;
mod decoder;
mod exhaustion;
mod fitting;
mod fp8;
mod golden;
mod hosting;
mod hunyuan;
mod images;
mod layouts;
mod loading;
mod memory;
mod motion;
mod packing;
mod prefixes;
mod ranks;
mod reasoning;
mod refusals;
mod sanitized;
mod saving;
mod sharing;
mod steering;
mod training;
