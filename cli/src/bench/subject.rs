//! The model that a benchmark measures.

use super::{Arguments, Timer, as_typed};
use crate::console::plain;
use crate::setup::Session;
use anyhow::{Result, ensure};
use rillet_rs::{Decoder, Model, Options};
use serde_json::Value as Json;

/// The names and the texts of a recipe's files.
macro_rules! recipe {
    ($folder:literal: $($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../tests/golden/", $folder, "/", $name)))),*]
    };
}
pub(super) use recipe;

pub struct Subject<'a> {
    pub session: &'a Session,
    pub timer: Timer<'a>,
    pub model: Model,
    pub description: Json,
    pub prompt_tokens: usize,
    decoder_options: Json,
    _folder: tempfile::TempDir,
}

impl<'a> Subject<'a> {
    /// The caller's model; or else the recipe's, with the `usual` options.
    pub fn open(session: &'a Session, arguments: &Arguments, files: &[(&str, &str)], usual: Json) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        for (path, text) in files.iter().map(|(name, text)| (folder.path().join(name), text)) {
            path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&path, text))?;
        }
        let model = match &arguments.model {
            Some(path) => session.open(path)?,
            None => session.load(&session.locate(folder.path())?, usual)?,
        };
        let (description, wanted) = (model.describe()?, as_typed(&arguments.name));
        let family = plain(&description["family"]);
        ensure!(family == wanted, "this benchmark is for the family {wanted}, and the model is of {family}");
        Ok(Self {
            decoder_options: session.decoder_options(&description),
            session,
            timer: Timer::new(session, arguments),
            description,
            model,
            prompt_tokens: arguments.prompt_tokens(),
            _folder: folder,
        })
    }

    pub fn decoder(&self) -> Result<Decoder> {
        Ok(self.model.decoder(&Options::new(&self.decoder_options)?)?)
    }
}
