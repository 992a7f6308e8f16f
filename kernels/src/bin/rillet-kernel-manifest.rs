//! Prints the kernels' sources, entry points and struct layouts as JSON, for `tools/check_kernels.py`.

fn main() -> serde_json::Result<()> {
    serde_json::to_writer_pretty(std::io::stdout(), &rillet_kernels::manifest())
}
