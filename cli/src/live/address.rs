//! The secret in the page's address, and how an open page finds the next one after a restart.
//!
//! Any user of the machine can reach the port, so every path starts with a secret that is new in each run. It is a hash of the
//! run's random nonce, which is public, and of a key that lasts. An open page holds the key, and never sends it, so it can work out
//! the next run's secret, and a stranger who listens on the port meanwhile learns nothing of use.

use crate::http::random_id;
use crate::platform;
use anyhow::Result;
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

const KEY_FILE: &str = "live-key";
const HEX_DIGITS: usize = 32;

#[derive(Clone)]
pub struct Address {
    pub secret: String,
    pub nonce: String,
    /// Each port has its own, so that one server's nonce opens no other.
    pub key: String,
}

fn hash(text: &str) -> String {
    Sha256::digest(text).iter().take(HEX_DIGITS / 2).map(|byte| format!("{byte:02x}")).collect()
}

/// The user's key in `folder`, which is `fresh` if there is none yet. A file that another user could read or have written is not used.
fn stored_key(folder: &Path, fresh: &str) -> Option<String> {
    let path = folder.join(KEY_FILE);
    if !path.exists() {
        fs::create_dir_all(folder).ok()?;
        let mut file = tempfile::NamedTempFile::new_in(folder).ok()?;
        file.write_all(fresh.as_bytes()).ok()?;
        // Another server may have stored its key meanwhile.
        let _ = file.persist_noclobber(&path);
    }
    let (file, mut key) = (File::open(&path).ok()?, String::new());
    let is_private = platform::is_private(&path, &file.metadata().ok()?);
    file.take(2 * HEX_DIGITS as u64).read_to_string(&mut key).ok()?;
    (is_private && key.len() == HEX_DIGITS).then_some(key)
}

impl Address {
    /// Without a usable `folder` the key lasts for this run only.
    pub fn new(port: u16, folder: Option<&Path>) -> Result<Self> {
        let (fresh, nonce) = (random_id()?, random_id()?);
        let users_key = folder.and_then(|folder| stored_key(folder, &fresh)).map_or_else(random_id, Ok)?;
        let key = hash(&format!("{users_key}:{port}"));
        Ok(Self { secret: hash(&format!("{key}:{nonce}")), nonce, key })
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use std::os::unix::fs::PermissionsExt;

    #[test]
    fn a_key_lasts_for_one_port_and_only_in_a_private_file() {
        let folder = tempfile::tempdir().unwrap();
        let address = |port| Address::new(port, Some(folder.path())).unwrap();
        let (first, again) = (address(1), address(1));
        assert!(first.key == again.key && first.secret != again.secret && first.key != address(2).key);
        fs::set_permissions(folder.path().join(KEY_FILE), fs::Permissions::from_mode(0o644)).unwrap();
        assert!(address(1).key != first.key && address(1).key != address(1).key);
    }
}
