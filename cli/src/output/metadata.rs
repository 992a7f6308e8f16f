//! Where each format keeps an output's metadata, which is a text.
//!
//! | format | place |
//! | --- | --- |
//! | PNG | the iTXt chunk `rillet` |
//! | JPEG | comment segments that start with `rillet:` |
//! | MP4 | the description |
//! | safetensors | the entry `rillet` of `__metadata__` |

use anyhow::{Result, ensure};
use mp4_atom::{Atom, Desc, Ftyp, Hdlr, Header, Ilst, Meta, Moov, ReadAtom, ReadFrom, Udta};
use serde::Deserialize;
use serde_json::Value as Json;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;

pub const KEY: &str = "rillet";
/// No more of a file than this is searched.
const MOST_BYTES: u64 = 100 << 20;
const JPEG_PREFIX: &[u8] = b"rillet:";
const JPEG_COMMENT: u8 = 0xfe;
const JPEG_START_OF_SCAN: u8 = 0xda;

pub fn mp4_user_data(text: &str) -> Udta {
    let desc = Some(Desc { country_indicator: 0, language_indicator: 0, text: text.into() });
    let mut meta = Meta { hdlr: Hdlr { handler: b"mdir".into(), name: String::new() }, items: Vec::new() };
    meta.push(Ilst { desc, ..Ilst::default() });
    Udta { meta: Some(meta), ..Udta::default() }
}

/// Puts the text after the JPEG's first segment, which is JFIF's and must stay first.
pub fn add_to_jpeg(file: &mut Vec<u8>, text: &str) {
    let segment = |part: &[u8]| {
        let length = (2 + JPEG_PREFIX.len() + part.len()) as u16;
        [&[0xff, JPEG_COMMENT], &length.to_be_bytes(), JPEG_PREFIX, part].concat()
    };
    let place = 4 + usize::from(u16::from_be_bytes([file[4], file[5]]));
    file.splice(place..place, text.as_bytes().chunks(65000).flat_map(segment));
}

fn of_jpeg(mut file: impl Read) -> Result<Option<String>> {
    let (mut text, mut header) = (Vec::new(), [0; 4]);
    file.read_exact(&mut [0; 2])?;
    while file.read_exact(&mut header).is_ok() && header[0] == 0xff && header[1] != JPEG_START_OF_SCAN {
        let mut body = vec![0; usize::from(u16::from_be_bytes([header[2], header[3]])).saturating_sub(2)];
        file.read_exact(&mut body)?;
        text.extend(body.strip_prefix(JPEG_PREFIX).filter(|_| header[1] == JPEG_COMMENT).unwrap_or_default());
    }
    Ok(Some(String::from_utf8(text)?).filter(|text| !text.is_empty()))
}

fn of_png(file: impl BufRead + Seek) -> Result<Option<String>> {
    let reader = png::Decoder::new(file).read_info()?;
    // Ours is never compressed, and one that is could inflate without limit.
    let chunk = reader.info().utf8_text.iter().find(|chunk| chunk.keyword == KEY && !chunk.compressed);
    Ok(chunk.map(|chunk| chunk.get_text()).transpose()?)
}

/// A program that rewrites the file may move the index behind the frames.
fn of_mp4(mut file: impl BufRead + Seek) -> Result<Option<String>> {
    while let Some(header @ Header { kind, size: Some(size) }) = Option::<Header>::read_from(&mut file)? {
        if kind == Moov::KIND {
            ensure!(size as u64 <= MOST_BYTES, "its index has {size} bytes");
            let meta = Moov::read_atom(&header, &mut file)?.udta.and_then(|udta| udta.meta);
            return Ok(meta.and_then(|meta| Some(meta.get::<Ilst>()?.desc.clone()?.text)));
        }
        file.seek_relative(size.try_into()?)?;
    }
    Ok(None)
}

fn of_safetensors(mut file: impl Read) -> Option<String> {
    // The rest of a weight file's header may be large, and is passed over.
    #[derive(Deserialize)]
    struct Header {
        __metadata__: Entries,
    }
    #[derive(Deserialize)]
    struct Entries {
        rillet: String,
    }
    let mut length = [0; 8];
    file.read_exact(&mut length).ok()?;
    let header: Header = serde_json::from_reader(file.take(u64::from_le_bytes(length).min(MOST_BYTES))).ok()?;
    Some(header.__metadata__.rillet)
}

/// None for a file that is no image, video or output of rillet's, such as a model's weights.
pub fn read(path: &Path) -> Result<Option<Json>> {
    let mut file = BufReader::new(File::open(path)?);
    let text = match file.fill_buf()? {
        [0x89, b'P', b'N', b'G', ..] => of_png(file)?,
        [0xff, 0xd8, 0xff, ..] if super::ending(path) != "safetensors" => of_jpeg(file.take(MOST_BYTES))?,
        start if start.get(4..8) == Some(Ftyp::KIND.as_ref()) => of_mp4(file)?,
        _ if ["y4m", "bvh", "npy", "png", "jpg", "jpeg", "webp", "mp4"].contains(&super::ending(path).as_str()) => None,
        _ => return Ok(of_safetensors(file).and_then(|text| parse(&text))),
    };
    let record = text.and_then(|text| parse(&text));
    ensure!(
        record.is_some(),
        "it has no metadata from rillet; Y4M, BVH and NumPy files never do, and editors often drop it"
    );
    Ok(record)
}

fn parse(text: &str) -> Option<Json> {
    serde_json::from_str::<Json>(text).ok().filter(|record| record[KEY].is_string())
}
