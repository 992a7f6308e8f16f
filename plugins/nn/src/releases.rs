//! The table of the releases that rillet's own families know.

use rillet_sdk::Release;

/// A family also appends the table to its schema, where the commands read it.
pub fn releases(family: &str) -> Vec<Release> {
    let table = serde_json::from_str(include_str!("../../releases.json")).expect("releases.json is valid JSON");
    Release::table(&table, family).expect("releases.json has only known keys")
}
