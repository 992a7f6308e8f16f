//! Rules of the plugin ABI that both of its sides apply.

/// How many of these rows are left when those that saw a later one are taken off the end.
pub fn whole_rows(labels: &[u64]) -> usize {
    labels.iter().rposition(|label| label & rillet_abi::LABEL_TIED == 0).map_or(0, |last| last + 1)
}

/// The name under which a packed file lists a form of a tensor.
pub fn packed_name(name: &str, form: &str) -> String {
    format!("packed/{form}/{name}")
}
