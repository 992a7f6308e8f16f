//! Fragmented MP4. The index (`moov`) comes first, and each frame is a fragment, so the file plays wherever it ends.

use super::h264::Sample;
use super::{Appender, Format, metadata};
use anyhow::Result;
use mp4_atom::{
    Avc1, Avcc, Codec, Dinf, Dref, DrefEntry, Encode, FixedPoint, FragmentInfo, Ftyp, Hdlr, Mdat, Mdhd, Mdia, Mehd,
    Mfhd, Mfra, Minf, Moof, Moov, Mvex, Mvhd, Stbl, Stco, Stsd, Tfdt, Tfhd, Tfra, Tkhd, Traf, Trak, Trex, Trun,
    TrunEntry, Udta, Url, Visual, Vmhd,
};

/// Each frame lasts this many ticks.
const TICKS: u32 = 1000;
const TRACK: u32 = 1;
/// Sample flags: a frame that depends on no other; and one that does, and is no point to seek to.
const KEYFRAME: u32 = 0x0200_0000;
const PREDICTED: u32 = 0x0101_0000;
const BOX_HEADER_BYTES: usize = 8;

pub struct Fragments {
    file: Appender,
    format: Format,
    /// The SPS and PPS of the first frame.
    parameters: Avcc,
    keyframes: Vec<FragmentInfo>,
    frames: u64,
    user_data: Option<Udta>,
}

fn bytes_of(atom: &impl Encode) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    atom.encode(&mut bytes)?;
    Ok(bytes)
}

impl Fragments {
    pub fn new(file: Appender, format: Format, metadata: Option<&str>) -> Self {
        let user_data = metadata.map(metadata::mp4_user_data);
        Self { file, format, parameters: Avcc::default(), keyframes: Vec::new(), frames: 0, user_data }
    }

    fn ticks(&self) -> u64 {
        self.frames * u64::from(TICKS)
    }

    /// The file's header. It states the duration so far, and has the same length whatever that is.
    fn header(&self) -> Result<Vec<u8>> {
        let (width, height) = (self.format.width as u16, self.format.height as u16);
        let timescale = self.format.fps as u32 * TICKS;
        let visual = Visual { data_reference_index: 1, width, height, ..Default::default() };
        let codec = Codec::Avc1(Avc1 { visual, avcc: self.parameters.clone(), ..Default::default() });
        let mdia = Mdia {
            mdhd: Mdhd { timescale, language: "und".into(), ..Default::default() },
            hdlr: Hdlr { handler: b"vide".into(), name: "Video".into() },
            minf: Minf {
                vmhd: Some(Vmhd::default()),
                dinf: Dinf { dref: Dref { entries: vec![DrefEntry::Url(Url::default())] } },
                stbl: Stbl { stsd: Stsd { codecs: vec![codec] }, stco: Some(Stco::default()), ..Default::default() },
                ..Default::default()
            },
        };
        let [width, height] = [width, height].map(|side| FixedPoint::new(side, 0));
        let tkhd = Tkhd { track_id: TRACK, enabled: true, in_movie: true, width, height, ..Default::default() };
        let trex = Trex {
            track_id: TRACK,
            default_sample_description_index: 1,
            default_sample_duration: TICKS,
            ..Default::default()
        };
        let moov = Moov {
            mvhd: Mvhd { timescale, rate: FixedPoint::new(1, 0), next_track_id: TRACK + 1, ..Default::default() },
            mvex: Some(Mvex { mehd: Some(Mehd { fragment_duration: self.ticks() }), trex: vec![trex] }),
            trak: vec![Trak { tkhd, mdia, ..Default::default() }],
            udta: self.user_data.clone(),
            ..Default::default()
        };
        let compatible_brands = [b"iso5", b"iso6", b"mp41"].map(Into::into).into();
        let ftyp = Ftyp { major_brand: b"iso5".into(), minor_version: 512, compatible_brands };
        Ok([bytes_of(&ftyp)?, bytes_of(&moov)?].concat())
    }

    pub fn add(&mut self, sample: Sample) -> Result<()> {
        let mut header = Vec::new();
        if self.frames == 0 {
            self.parameters = Avcc::new(&sample.sequence_parameters, &sample.picture_parameters)?;
            header = self.header()?;
        }
        let (time, flags) = (self.ticks(), if sample.is_keyframe { KEYFRAME } else { PREDICTED });
        let entry = TrunEntry { size: Some(sample.slices.len() as u32), flags: Some(flags), ..Default::default() };
        let moof = |data_offset: usize| {
            let traf = Traf {
                tfhd: Tfhd { track_id: TRACK, default_base_is_moof: true, ..Default::default() },
                tfdt: Some(Tfdt { base_media_decode_time: time }),
                trun: vec![Trun { data_offset: Some(data_offset as i32), samples: vec![entry].into() }],
                ..Default::default()
            };
            bytes_of(&Moof { mfhd: Mfhd { sequence_number: self.frames as u32 + 1 }, traf: vec![traf] })
        };
        let moof = moof(moof(0)?.len() + BOX_HEADER_BYTES)?;
        if sample.is_keyframe {
            let moof_offset = self.file.length() + header.len() as u64;
            self.keyframes.push(FragmentInfo { time, moof_offset, traf_number: 1, trun_number: 1, sample_delta: 1 });
        }
        // One write, so that a killed program leaves no part of a fragment.
        self.file.add_frame(&[&[header, moof, bytes_of(&Mdat { data: sample.slices })?].concat()])?;
        self.frames += 1;
        Ok(())
    }

    /// Adds what some players need in order to seek: the duration, and a list of the keyframes.
    pub fn finish(mut self) -> Result<()> {
        if self.frames == 0 {
            return Ok(());
        }
        self.file.replace_header(&self.header()?)?;
        let mut index = Mfra { tfra: vec![Tfra { track_id: TRACK, entries: self.keyframes }], ..Default::default() };
        index.mfro.parent_size = bytes_of(&index)?.len() as u32;
        Ok(self.file.append(&[&bytes_of(&index)?])?)
    }
}
