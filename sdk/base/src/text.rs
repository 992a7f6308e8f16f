//! Text as people type and save it.

use crate::{Error, Result, bail, check_host_memory, ensure, error};
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// The most that a text file may hold.
pub const MOST_TEXT_BYTES: usize = 64 << 20;
/// A longer name is no typing slip, and comparing it would take time and memory in proportion.
const LONGEST_NAME: usize = 256;

/// The error for a name that is not among `known`. It offers the nearest one, or lists them when none is near.
pub fn unknown_name<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    if name.len() > LONGEST_NAME {
        return error!(InvalidArgument, "unknown {what} `{name:.40}…`, of {} bytes", name.len());
    }
    let known: Vec<&str> = known.into_iter().collect();
    match nearest_name(name, known.iter().copied()) {
        Some(near) => error!(InvalidArgument, "unknown {what} `{name}`; did you mean `{near}`?"),
        None if known.is_empty() => error!(InvalidArgument, "unknown {what} `{name}`; there are none"),
        None => error!(InvalidArgument, "unknown {what} `{name}`; the choices are {}", known.join(", ")),
    }
}

/// The one that was probably meant, if any is close.
pub fn nearest_name<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if name.len() > LONGEST_NAME {
        return None;
    }
    let closeness = |other: &str| {
        let contained = name.len() > 2 && (other.contains(name) || name.contains(other));
        strsim::normalized_damerau_levenshtein(name, other) + if contained { 0.4 } else { 0.0 }
    };
    known.into_iter().max_by(|a, b| closeness(a).total_cmp(&closeness(b))).filter(|near| closeness(near) >= 0.55)
}

/// A file or a pipe that a user wrote, through [`decode_text`].
pub fn read_text(path: &Path) -> Result<String> {
    read_text_from(File::open(path).map_err(|error| Error::io(path.display(), &error))?, path.display())
}

/// As [`read_text`], for what is already open. Errors call it `name`.
pub fn read_text_from(reader: impl Read, name: impl Display) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(MOST_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|error| Error::io(&name, &error))?;
    ensure!(
        bytes.len() <= MOST_TEXT_BYTES,
        BadFile,
        "{name} is too large for a text file; the most is {} MiB ({MOST_TEXT_BYTES} bytes)",
        MOST_TEXT_BYTES >> 20
    );
    decode_text(&bytes).map_err(|error| error.within(name))
}

/// The lines that are not blank, trimmed, each with its number.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty())
}

/// The text of a file in UTF-8, or in UTF-16 with a byte-order mark. The mark is dropped, and `\n` ends its lines.
pub fn decode_text(bytes: &[u8]) -> Result<String> {
    // The decoder reserves three bytes for each, and mending the line ends makes two copies.
    check_host_memory(bytes.len().saturating_mul(6))?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if is_malformed {
        let line = 1 + text.chars().take_while(|c| *c != char::REPLACEMENT_CHARACTER).filter(|c| *c == '\n').count();
        bail!(BadFile, "line {line} is not {}; save the file as UTF-8", encoding.name());
    }
    ensure!(!text.contains('\0'), BadFile, "it holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8");
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offers_the_nearest_name_or_all() {
        let known = ["sampling_steps", "seed", "sink_size"];
        assert!(unknown_name("option", "sink_sise", known).message.ends_with("did you mean `sink_size`?"));
        assert!(unknown_name("option", "steps", known).message.ends_with("did you mean `sampling_steps`?"));
        assert!(unknown_name("option", "zzz", known).message.ends_with("sampling_steps, seed, sink_size"));
    }

    #[test]
    fn reads_text_as_editors_save_it() {
        assert_eq!(decode_text(b"\xef\xbb\xbfa\r\nb\rc").unwrap(), "a\nb\nc");
        assert_eq!(decode_text(b"\xff\xfe\xe9\0\r\0\n\0").unwrap(), "é\n");
        assert_eq!(decode_text(b"\xfe\xff\0\xe9").unwrap(), "é");
        assert!(decode_text(b"a\ncaf\xe9").unwrap_err().message.starts_with("line 2"));
        assert!(decode_text(b"a\0b\0").is_err());
        assert!(decode_text(b"\xff\xfea\0b").unwrap_err().message.starts_with("line 1 is not UTF-16LE"));
    }

    #[test]
    fn text_is_read_up_to_its_limit_and_no_further() {
        let letters = |count: u64| read_text_from(std::io::repeat(b'a').take(count), "it");
        assert_eq!(letters(MOST_TEXT_BYTES as u64).unwrap().len(), MOST_TEXT_BYTES);
        assert!(letters(u64::MAX).unwrap_err().message.ends_with("the most is 64 MiB (67108864 bytes)"));
    }
}
