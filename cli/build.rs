//! Records the commit, which benchmark reports carry.

use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn main() {
    println!("cargo:rerun-if-changed={}", git(&["rev-parse", "--git-path", "logs/HEAD"]).unwrap_or("build.rs".into()));
    println!("cargo:rustc-env=RILLET_COMMIT={}", git(&["rev-parse", "HEAD"]).unwrap_or("unknown".into()));
}
