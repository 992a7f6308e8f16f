//! Writes `rillet.h` and `rillet_plugin.h`.

use crate::root;
use anyhow::{Context, Result};
use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};
use heck::ToSnakeCase;
use std::collections::HashMap;
use std::path::Path;

const PUBLIC_TYPES: &str = "sdk/abi/src/public.rs";
const PUBLIC: [&str; 3] = [PUBLIC_TYPES, "src/ffi/error.rs", "src/api/mod.rs"];
const PLUGIN: [&str; 5] = [
    "sdk/abi/src/host.rs",
    "sdk/abi/src/ranks.rs",
    "sdk/abi/src/requests.rs",
    "sdk/abi/src/plugin.rs",
    "sdk/abi/src/extensions.rs",
];
const HANDLES: &str = "src/api/handle.rs";
/// So that a plugin's compiler checks its type, and exports it unmangled.
const ENTRY: &str = "#ifdef __cplusplus\nextern \"C\"\n#endif\n#if defined(_WIN32)\n__declspec(dllexport)\n#elif defined(__GNUC__)\n__attribute__((visibility(\"default\")))\n#endif\n\
const struct rillet_plugin *rillet_plugin_entry(const struct rillet_host *host);";

/// The tool has the workspace's version, as the core does.
fn version_macros() -> String {
    let [major, minor, patch] =
        [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
    format!(
        "
/// The release that this header comes from. `rillet_probe` gives the `version` of the library that is loaded.
#define RILLET_VERSION_MAJOR {major}
#define RILLET_VERSION_MINOR {minor}
#define RILLET_VERSION_PATCH {patch}

/// Releases compare as these numbers do: `#if RILLET_VERSION >= RILLET_MAKE_VERSION(0, 1, 0)`.
#define RILLET_MAKE_VERSION(major, minor, patch) ((major) * 1000000 + (minor) * 1000 + (patch))
#define RILLET_VERSION RILLET_MAKE_VERSION(RILLET_VERSION_MAJOR, RILLET_VERSION_MINOR, RILLET_VERSION_PATCH)"
    )
}

/// The C name of each type and constant that these files declare, in order.
fn c_names(files: &[&str]) -> Result<Vec<(String, String)>> {
    let mut names = Vec::new();
    for file in files {
        for line in std::fs::read_to_string(root().join(file)).context(file.to_string())?.lines() {
            match line.split([' ', ':']).collect::<Vec<_>>()[..] {
                ["pub", "const", name, ..] => names.push((name.to_owned(), format!("RILLET_{name}"))),
                ["pub", "struct" | "type", name, ..] => {
                    names.push((name.to_owned(), format!("rillet_{}", name.to_snake_case())));
                }
                _ => {}
            }
        }
    }
    Ok(names)
}

/// `declared` are the files whose items the header has; it may also mention the `included` ones.
fn write(path: &Path, preamble: &str, sources: &[&str], declared: &[&str], included: &[&str]) -> Result<()> {
    let own = c_names(declared)?;
    let mut config = Config {
        language: Language::C,
        header: Some(preamble.trim_end().to_owned()),
        include_guard: path.file_name().map(|name| name.to_string_lossy().to_uppercase().replace('.', "_")),
        no_includes: true,
        sys_includes: vec!["stddef.h".into(), "stdint.h".into()],
        includes: included.iter().map(|_| "rillet.h".into()).collect(),
        // A context and the host table refer to each other.
        after_includes: Some(if included.is_empty() { version_macros() } else { "\nstruct rillet_context;".into() }),
        trailer: included.first().map(|_| ENTRY.into()),
        cpp_compat: true,
        usize_is_size_t: true,
        style: Style::Both,
        documentation_style: DocumentationStyle::Cxx,
        line_length: 120,
        tab_width: 4,
        ..Config::default()
    };
    config.export.include = own.iter().map(|(name, _)| name.clone()).collect();
    config.export.rename = own.into_iter().chain(c_names(included)?).collect::<HashMap<_, _>>();
    let builder = sources.iter().fold(Builder::new(), |builder, file| builder.with_src(root().join(file)));
    builder.with_config(config).generate()?.write_to_file(path);
    Ok(())
}

pub fn write_both(folder: &Path) -> Result<()> {
    write(&folder.join("rillet.h"), include_str!("rillet.txt"), &PUBLIC, &[PUBLIC_TYPES, HANDLES], &[])?;
    write(&folder.join("rillet_plugin.h"), include_str!("rillet_plugin.txt"), &PLUGIN, &PLUGIN, &[PUBLIC_TYPES])
}
