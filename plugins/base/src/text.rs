//! Text as people type and save it.

use crate::{Error, Result, ensure, error};
use std::path::Path;

const LARGEST_FILE: u64 = 1 << 30;

/// The error for a name that is not among `known`. It offers the nearest one, or lists them when none is near.
pub fn unknown_name<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let known: Vec<&str> = known.into_iter().collect();
    match nearest_name(name, known.iter().copied()) {
        Some(near) => error!(InvalidArgument, "unknown {what} `{name}`; did you mean `{near}`?"),
        None if known.is_empty() => error!(InvalidArgument, "unknown {what} `{name}`; there are none"),
        None => error!(InvalidArgument, "unknown {what} `{name}`; the choices are {}", known.join(", ")),
    }
}

/// The one that was probably meant, if any is close.
pub fn nearest_name<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let closeness = |other: &str| {
        let contained = name.len() > 2 && (other.contains(name) || name.contains(other));
        strsim::normalized_damerau_levenshtein(name, other) + if contained { 0.4 } else { 0.0 }
    };
    known.into_iter().max_by(|a, b| closeness(a).total_cmp(&closeness(b))).filter(|near| closeness(near) >= 0.55)
}

/// A file that a user wrote, through [`decode_text`].
pub fn read_text(path: &Path) -> Result<String> {
    let io = |error| Error::io(path.display(), &error);
    ensure!(
        path.metadata().map_err(io)?.len() <= LARGEST_FILE,
        BadFile,
        "{} is too large for a text file",
        path.display()
    );
    decode_text(&std::fs::read(path).map_err(io)?).map_err(|error| error.within(path.display()))
}

/// The lines that are not blank, trimmed, each with its number.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty())
}

/// The text of a file in UTF-8 or UTF-16, without its byte-order mark and with `\n` ending its lines.
pub fn decode_text(bytes: &[u8]) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks::<2>();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty()).ok_or_else(|| error!(BadFile, "broken UTF-16 text"))
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|fault| {
            let line = 1 + bytes[..fault.utf8_error().valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
            error!(BadFile, "line {line} is not UTF-8; save the file as UTF-8")
        })?,
    };
    if text.contains('\0') {
        return Err(error!(BadFile, "it holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8"));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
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
    }
}
