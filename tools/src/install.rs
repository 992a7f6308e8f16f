//! Copies a build, for Linux or for Windows, into a tree that can be moved afterwards.

use anyhow::{Context, Result};
use std::fs;
use std::path::Path;

const PLUGINS: [&str; 9] = [
    "wan",
    "bagel",
    "lance",
    "hunyuan",
    "flood",
    "attention_cpu",
    "attention_cuda",
    "attention_cudnn",
    "attention_hopper",
];

/// The files that are the same on every system, and their places. They are part of this program, so that it needs no checkout.
const TEXTS: [(&str, &str); 6] = [
    ("include/rillet.h", include_str!("../../include/rillet.h")),
    ("include/rillet.hpp", include_str!("../../include/rillet.hpp")),
    ("include/rillet_plugin.h", include_str!("../../include/rillet_plugin.h")),
    ("lib/pkgconfig/rillet.pc", include_str!("../package/rillet.pc")),
    ("lib/cmake/rillet/rillet-config.cmake", include_str!("../package/rillet-config.cmake")),
    ("lib/cmake/rillet/rillet-config-version.cmake", include_str!("../package/rillet-config-version.cmake")),
];

/// Makes a file anew. A program that is running keeps the old one, where writing over it would crash that program.
fn place(path: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    _ = fs::remove_file(path);
    let made = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path));
    made.with_context(|| format!("cannot write {}", path.display()))
}

pub fn install(build: &Path, prefix: &Path) -> Result<()> {
    let is_windows = build.join("rillet.dll").exists();
    // Windows looks for DLLs beside the program.
    let (folder, start, end) = if is_windows { ("bin", "", "dll") } else { ("lib", "lib", "so") };
    let plugin = |name: &str, subfolder: &str| {
        [format!("{start}{name}.{end}"), format!("{folder}/{subfolder}/{start}{name}.{end}")]
    };
    let mut copies = PLUGINS.map(|name| plugin(&format!("rillet_{name}"), "rillet")).to_vec();
    copies.push(plugin("conformance", "rillet/tools"));
    let own: &[[&str; 2]] = match (is_windows, build.join("rillet.dll.lib").exists()) {
        (true, true) => {
            &[["rillet.exe", "bin/rillet.exe"], ["rillet.dll", "bin/rillet.dll"], ["rillet.dll.lib", "lib/rillet.lib"]]
        }
        (true, false) => &[
            ["rillet.exe", "bin/rillet.exe"],
            ["rillet.dll", "bin/rillet.dll"],
            ["librillet.dll.a", "lib/librillet.dll.a"],
        ],
        (false, _) => &[["rillet", "bin/rillet"], ["librillet.so", "lib/librillet.so.1"]],
    };
    copies.extend(own.iter().map(|pair| pair.map(str::to_owned)));
    for [from, _] in &copies {
        let missing = || format!("{} has no {from}; run `cargo build --release --workspace`", build.display());
        build.join(from).metadata().with_context(missing)?;
    }
    for [from, to] in &copies {
        place(&prefix.join(to), |to| fs::copy(build.join(from), to).map(drop))?;
    }
    for (path, text) in TEXTS {
        let text = text.replace("@VERSION@", env!("CARGO_PKG_VERSION")).replace("@LIBRARY_FOLDER@", folder);
        place(&prefix.join(path), |path| fs::write(path, text))?;
    }
    if is_windows {
        // Any toolchain makes its own kind of import library from this.
        let exports = concat!("LIBRARY rillet.dll\nEXPORTS\n", include_str!("../exports.txt"));
        return place(&prefix.join("lib/rillet.def"), |path| fs::write(path, exports));
    }
    #[cfg(unix)]
    place(&prefix.join("lib/librillet.so"), |link| std::os::unix::fs::symlink("librillet.so.1", link))?;
    Ok(())
}
