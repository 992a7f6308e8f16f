//! The client of a build without the feature `download`. It never connects, so models come from the hub's cache.

use super::cache::Blob;
use super::name::Name;
use super::repository::Listing;
use anyhow::{Result, bail};
use std::fs::File;

pub enum Client {}

impl Client {
    pub fn connect(_name: &Name, _has_copy: bool) -> Result<(Self, Listing)> {
        bail!("this rillet was built without the feature `download`")
    }

    pub fn blob(&self, _commit: &str, _file: &str) -> Result<Blob> {
        match *self {}
    }

    pub fn download(&self, _commit: &str, _file: &str, _size: u64, _partial: &mut File) -> Result<()> {
        match *self {}
    }
}
