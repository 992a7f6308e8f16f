//! The steps of a build that come after Cargo's. They need neither make nor Python, so they also run on Windows.

mod headers;
mod install;

use anyhow::{Result, bail};
use std::path::{Path, PathBuf};

/// The checkout.
fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn main() -> Result<()> {
    match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [command, folder] if command == "headers" => headers::write_both(folder.as_ref()),
        [command, build, prefix] if command == "install" => install::install(build.as_ref(), prefix.as_ref()),
        _ => bail!("usage: rillet-tools headers FOLDER, or rillet-tools install BUILD_FOLDER PREFIX"),
    }
}
