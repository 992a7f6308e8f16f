//! Records the commit, which benchmark reports carry, and lists the files of `bench/recipes` for the program to embed.

use std::io::Result;
use std::path::{Path, PathBuf};
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn files_under(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    Ok(path.read_dir()?.map(|entry| files_under(&entry?.path())).collect::<Result<Vec<_>>>()?.concat())
}

/// Writes an array of each file's relative path and contents.
fn list_recipes() -> Result<()> {
    const FOLDER: &str = "../bench/recipes";
    println!("cargo:rerun-if-changed={FOLDER}");
    let mut files = files_under(Path::new(FOLDER))?;
    files.sort();
    let entry = |path: &PathBuf| {
        let path = path.to_string_lossy().replace('\\', "/");
        let name = &path[FOLDER.len() + 1..];
        format!("({name:?}, include_bytes!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {path:?}))),\n")
    };
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    std::fs::write(out.join("recipes.rs"), format!("&[\n{}]", files.iter().map(entry).collect::<String>()))
}

/// Gives the main thread the 8 MiB of stack that it has on Linux. With MinGW it also links OpenH264's C++ library statically.
fn link_for_windows() {
    let variable = |name| std::env::var(name).unwrap_or_default();
    match (variable("CARGO_CFG_TARGET_OS").as_str(), variable("CARGO_CFG_TARGET_ENV").as_str()) {
        ("windows", "msvc") => {
            println!("cargo:rustc-link-arg-bins=/STACK:8388608");
            // The library's linker may be writing `rillet.pdb` at the same time.
            println!("cargo:rustc-link-arg-bins=/PDB:{}/rillet-cli.pdb", variable("OUT_DIR"));
        }
        ("windows", _) => {
            println!("cargo:rustc-link-arg-bins=-Wl,--stack,8388608");
            println!(
                "cargo:rustc-link-arg-bins=-Wl,-(,-l:libstdc++.a,-l:libpthread.a,-lgcc_eh,-lgcc,-lmingwex,-lmsvcrt,-lkernel32,-)"
            );
        }
        _ => {}
    }
}

fn main() -> Result<()> {
    println!("cargo:rerun-if-changed={}", git(&["rev-parse", "--git-path", "logs/HEAD"]).unwrap_or("build.rs".into()));
    println!("cargo:rustc-env=RILLET_COMMIT={}", git(&["rev-parse", "HEAD"]).unwrap_or("unknown".into()));
    link_for_windows();
    list_recipes()
}
