//! The published checkpoints that a family knows.

use rillet_sdk::{Evidence, Family, Release};

/// The rows for `F` in the table `releases` of its schema, where the commands read them too.
pub fn releases<F: Family>() -> Vec<Release> {
    let objects = serde_json::Deserializer::from_slice(F::SCHEMA.to_bytes()).into_iter::<serde_json::Value>();
    let table = objects.map_while(Result::ok).find(|object| object.get("releases").is_some()).unwrap_or_default();
    Release::table(&table, &F::NAME.to_string_lossy()).expect("the core has checked the schema")
}

/// The name of the release of `F` that has its network at this path.
pub fn release_name<F: Family>(path: &str) -> Option<String> {
    Release::identify(&releases::<F>(), Evidence { path, ..Evidence::default() }).map(|row| row.name.clone())
}
