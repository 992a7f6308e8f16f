//! Compiled kernels on disk. A file is a checksum and then the binary, and appears whole or not at all. Whatever goes
//! wrong here only costs a compilation.

use rillet_base::{Result, long_path};
use std::io::Write;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

pub struct KernelCache(pub Option<PathBuf>);

impl KernelCache {
    /// `key` is all that decides the binary.
    pub fn get_or_compile(&self, key: &[u8], compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.0 else { return compile() };
        let name = xxh3_128(key);
        let path = folder.join(format!("{name:032x}.cubin"));
        // Seeding with the name also catches a good file under the wrong name.
        let checksum = |binary: &[u8]| xxh3_128_with_seed(binary, name as u64).to_le_bytes();
        let stored = std::fs::read(&path).unwrap_or_default();
        if let Some((sum, binary)) = stored.split_first_chunk()
            && *sum == checksum(binary)
        {
            return Ok(binary.to_vec());
        }
        let binary = compile()?;
        let _ = store(folder, &path, &[&checksum(&binary)[..], &binary].concat());
        Ok(binary)
    }
}

fn store(folder: &Path, path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(long_path(folder))?;
    file.write_all(bytes)?;
    file.persist(long_path(path))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::entries_of;
    use std::cell::Cell;

    fn binary(key: u8) -> Vec<u8> {
        vec![key; 100_000]
    }

    #[test]
    fn compiles_once_and_again_after_damage() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, compiled) = (KernelCache(Some(folder.path().to_owned())), Cell::new(0));
        let get = || {
            let compile = || {
                compiled.set(compiled.get() + 1);
                Ok(binary(7))
            };
            assert_eq!(cache.get_or_compile(b"key", compile).unwrap(), binary(7));
            compiled.get()
        };
        assert_eq!((get(), get()), (1, 1));
        let path = entries_of(folder.path()).remove(0);
        let good = std::fs::read(&path).unwrap();
        let mut flipped = good.clone();
        flipped[500] ^= 1;
        for (count, damaged) in (2..).zip([flipped, good[..9000].to_vec(), Vec::new()]) {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!((get(), get()), (count, count));
        }
    }

    #[test]
    fn works_where_nothing_can_be_written() {
        // Permissions do not stop root, but nobody can make a folder inside a file.
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = KernelCache(Some(file.path().join("kernels")));
        assert_eq!(cache.get_or_compile(b"key", || Ok(binary(1))).unwrap(), binary(1));
    }

    #[test]
    fn writers_that_share_only_the_folder_never_see_a_partial_file() {
        let folder = tempfile::tempdir().unwrap();
        let write = || {
            let cache = KernelCache(Some(folder.path().to_owned()));
            (0..100).for_each(|key| assert_eq!(cache.get_or_compile(&[key], || Ok(binary(key))).unwrap(), binary(key)));
        };
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(write)).map(|writer| writer.join().unwrap()));
        let cache = KernelCache(Some(folder.path().to_owned()));
        (0..100).for_each(|key| assert!(cache.get_or_compile(&[key], || panic!("{key} was lost")).is_ok()));
        assert_eq!(entries_of(folder.path()).len(), 100);
    }
}
