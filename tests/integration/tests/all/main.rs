//! One program, so that `make gpu-kit` has one to carry.

mod cli;
mod conformance;
mod decoder;
mod fp8;
mod golden;
mod loading;
mod memory;
mod refusals;
mod sanitized;
mod steering;
