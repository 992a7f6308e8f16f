//! LongLive's prompt files. Each becomes a list of videos, with a prompt for every block.

use rillet_nn::wan_vae::{latent_frames, pixel_frames};
use rillet_sdk::{Context, Error, Map, Result, Source, Value, bail, ensure, error, lines, read_text};
use serde::Deserialize;
use std::cell::Cell;
use std::path::{Path, PathBuf};

const IMAGE_ENDINGS: [&str; 4] = ["png", "jpg", "jpeg", "webp"];

/// Limits on the result. It repeats a prompt for each block, so a small file can ask for a large one.
const MOST_VIDEOS: usize = 100_000;
const MOST_PROMPTS: usize = 1_000_000;
const MOST_BYTES: usize = 64 << 20;

/// How videos are cut into blocks and shots.
#[derive(Default)]
struct Timeline<'a> {
    /// In latent frames: a video, a block, and the single frame that may come first.
    frames: usize,
    block: usize,
    lead: usize,
    /// Whether the caller chose `frames`. If not, a video whose shots all have lengths is as long as those.
    frames_given: bool,
    cut_prefix: &'a str,
    blocks_per_shot: usize,
    switches: Vec<usize>,
    /// The prompts in the result so far, and their bytes.
    listed: Cell<(usize, usize)>,
    /// The videos that are too short for some of their prompts.
    cut_short: Cell<usize>,
    /// Whether any video has taken its lengths from `blocks_per_shot`, and from `switches`.
    used_blocks_per_shot: Cell<bool>,
    used_switches: Cell<bool>,
}

#[derive(Deserialize)]
struct Line {
    prompts: Vec<String>,
}

#[derive(Deserialize)]
struct Shot {
    caption: String,
}

pub fn read_prompts(context: &Context, source: &Source, options: &Map) -> Result<Map> {
    let path = locate(source, options)?;
    let has_first_frame = options.flag("has_first_frame");
    let from_images = (options.flag("i2v") && !has_first_frame) || has_images(&path)?;
    let switches = options.list("switch_frame_indices").unwrap_or_default().iter().filter_map(Value::as_float);
    let timeline = Timeline {
        frames: latent_frames(options.need("pixel_frames", Map::count)?),
        block: options.need("num_frame_per_block", Map::count)?,
        lead: usize::from(options.flag("independent_first_frame") && !from_images && !has_first_frame),
        frames_given: options.was_given("pixel_frames"),
        cut_prefix: options.text("scene_cut_prefix").unwrap_or_default(),
        blocks_per_shot: options.count("chunks_per_shot").unwrap_or(0),
        switches: switches.map(|frame| frame as usize).collect(),
        ..Timeline::default()
    };
    ensure!(timeline.switches.is_sorted(), InvalidArgument, "`switch_frame_indices` must rise");
    let videos = timeline.read(&path, from_images)?;

    for (name, unused, takers) in [
        ("switch_frame_indices", !timeline.switches.is_empty() && !timeline.used_switches.get(), "JSON lines"),
        (
            "chunks_per_shot",
            timeline.blocks_per_shot > 0 && !timeline.used_blocks_per_shot.get(),
            "folders of captions with no shot_durations.txt",
        ),
    ] {
        let refused = unused && options.was_given(name);
        ensure!(!refused, InvalidArgument, "`{name}` is for {takers}, and {} holds none", path.display());
    }
    if timeline.cut_short.get() > 0 {
        context.warn(&format!(
            "{}: {} of its {} videos have no room for all of their prompts; make them longer",
            path.display(),
            timeline.cut_short.get(),
            videos.len()
        ));
    }
    Ok(Map::new().with("videos", videos))
}

/// A caller's path is first sought where the program runs, and a config's in the model's folder.
fn locate(source: &Source, options: &Map) -> Result<PathBuf> {
    let path = PathBuf::from(options.need("path", Map::text)?);
    let in_model = source.folder().join(&path);
    Ok(if in_model.exists() && !(options.was_given("path") && path.exists()) { in_model } else { path })
}

/// A folder's entries in name order, without hidden ones.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = folder.read_dir().map_err(|error| Error::io(folder.display(), &error))?;
    let mut paths: Vec<_> =
        listing.flatten().map(|entry| entry.path()).filter(|path| !stem(path).starts_with('.')).collect();
    paths.sort();
    Ok(paths)
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn ends_in(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}

fn inner_folder(folder: &Path, name: &str) -> PathBuf {
    Some(folder.join(name)).filter(|inner| inner.is_dir()).unwrap_or_else(|| folder.to_owned())
}

fn has_images(path: &Path) -> Result<bool> {
    Ok(path.is_dir() && entries(&inner_folder(path, "images"))?.iter().any(|entry| ends_in(entry, &IMAGE_ENDINGS)))
}

fn video(name: impl ToString, prompts: Vec<String>) -> Map {
    Map::new().with("name", name.to_string()).with("prompts", prompts)
}

fn check_video_count(path: &Path, count: usize) -> Result<()> {
    ensure!(count <= MOST_VIDEOS, BadFile, "{} has {count} videos; the most is {MOST_VIDEOS}", path.display());
    Ok(())
}

/// Whether a text starts with a JSON object. A pipe has no ending to tell by.
fn is_json(text: &str) -> bool {
    let first = text.trim_start_matches(|character: char| character.is_whitespace() || character == '[');
    first.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
}

/// The lengths in blocks of a folder's shots. The last one's may be left out.
fn shot_durations(file: &Path, shots: usize) -> Result<Vec<usize>> {
    let text = read_text(file)?;
    let length = |word: &str| match word.parse::<u32>() {
        Ok(blocks @ 1..) => Ok(blocks as usize),
        _ => bail!(BadFile, "{}: `{word}` is not a number of blocks, from 1 to {}", file.display(), u32::MAX),
    };
    let words =
        text.split(|character: char| character == ',' || character.is_whitespace()).filter(|word| !word.is_empty());
    let count = words.clone().count();
    ensure!((shots - 1..=shots).contains(&count), BadFile, "{} has {count} lengths for {shots} shots", file.display());
    words.map(length).collect()
}

impl Timeline<'_> {
    fn read(&self, path: &Path, from_images: bool) -> Result<Vec<Map>> {
        let videos = if !path.is_dir() {
            ensure!(
                !from_images,
                InvalidArgument,
                "with `i2v`, {} must be a folder of images and prompts",
                path.display()
            );
            self.read_file(path)?
        } else if from_images {
            self.read_images(path)?
        } else {
            let mut folders = entries(&inner_folder(path, "caption"))?;
            folders.retain(|folder| folder.is_dir());
            check_video_count(path, folders.len())?;
            folders.iter().map(|folder| self.read_captions(folder)).collect::<Result<_>>()?
        };
        ensure!(!videos.is_empty(), BadFile, "{} holds no prompts", path.display());
        Ok(videos)
    }

    fn read_file(&self, path: &Path) -> Result<Vec<Map>> {
        let text = read_text(path)?;
        check_video_count(path, lines(&text).count())?;
        let json = ends_in(path, &["jsonl", "json"]) || is_json(&text);
        let of_line = |(index, (number, line)): (usize, (usize, &str))| {
            let prompts = if json { self.switched(line) } else { Ok(vec![line.to_owned()]) };
            Ok(video(index, prompts.map_err(|error| error.within(format!("{}, line {number}", path.display())))?))
        };
        lines(&text).enumerate().map(of_line).collect()
    }

    /// One line of `{"prompts": […]}`, whose prompts follow one another with no cut.
    fn switched(&self, line: &str) -> Result<Vec<String>> {
        let wanted = r#"it must be a whole JSON object, such as {"prompts": ["one", "two"]}"#;
        ensure!(line.starts_with('{'), BadFile, "{wanted}");
        let Line { prompts } = serde_json::from_str(line).map_err(|error| error!(BadFile, "{wanted}: {error}"))?;
        ensure!(!prompts.is_empty(), BadFile, "`prompts` is empty");
        let blocks = self.blocks_before(self.frames);
        if self.switches.is_empty() {
            return self.assign(&prompts, even_shares(blocks, prompts.len()), blocks, "");
        }
        let (count, switches) = (prompts.len(), self.switches.len());
        ensure!(
            count == switches + 1,
            BadFile,
            "it has {count} prompts, and the {switches} `switch_frame_indices` need {}",
            switches + 1
        );
        self.used_switches.set(true);
        let ends = self.switches.iter().map(|frame| self.blocks_before(*frame));
        self.assign(&prompts, ends.scan(0, |start, end| Some(end - std::mem::replace(start, end))), blocks, "")
    }

    fn read_captions(&self, folder: &Path) -> Result<Map> {
        let mut files: Vec<_> =
            entries(folder)?.into_iter().filter(|file| ends_in(file, &["json"]) && stem(file) != "global").collect();
        files.sort_by_cached_key(|file| {
            stem(file)
                .split(|character: char| !character.is_ascii_digit())
                .filter_map(|digits| digits.parse().ok())
                .collect::<Vec<u64>>()
        });
        let caption = |file: &PathBuf| {
            let shot: Shot = serde_json::from_str(&read_text(file)?)
                .map_err(|error| error!(BadFile, "{} is not JSON with a `caption`: {error}", file.display()))?;
            Ok(shot.caption)
        };
        let shots: Vec<String> = files.iter().map(caption).collect::<Result<_>>()?;
        ensure!(!shots.is_empty(), BadFile, "{} has no shot, such as 0.json", folder.display());

        let (file, usual_blocks) = (folder.join("shot_durations.txt"), self.blocks_before(self.frames));
        let (lengths, all_stated) = if file.exists() {
            let lengths = shot_durations(&file, shots.len())?;
            let all_stated = lengths.len() == shots.len();
            (lengths, all_stated)
        } else if self.blocks_per_shot > 0 {
            self.used_blocks_per_shot.set(true);
            (vec![self.blocks_per_shot; shots.len()], false)
        } else {
            (even_shares(usual_blocks, shots.len()).collect(), false)
        };
        let own_blocks = (all_stated && !self.frames_given).then(|| lengths.iter().sum::<usize>());
        let prompts = self.assign(&shots, lengths, own_blocks.unwrap_or(usual_blocks), self.cut_prefix);
        let prompts = prompts.map_err(|error| error.within(folder.display()))?;
        let video = video(folder.file_name().unwrap_or_default().to_string_lossy(), prompts);
        Ok(match own_blocks {
            Some(blocks) => video.with("pixel_frames", pixel_frames(self.lead + (blocks - self.lead) * self.block)),
            None => video,
        })
    }

    fn read_images(&self, folder: &Path) -> Result<Vec<Map>> {
        let blocks = self.blocks_before(self.frames);
        let of_image = |image: &PathBuf| {
            let file = inner_folder(folder, "prompts").join(format!("{}.txt", stem(image)));
            let text = read_text(&file)?;
            let shots: Vec<&str> = lines(&text).map(|(_, line)| line).collect();
            ensure!(!shots.is_empty(), BadFile, "{} holds no prompts", file.display());
            let prompts = self.assign(&shots, even_shares(blocks, shots.len()), blocks, self.cut_prefix);
            let prompts = prompts.map_err(|error| error.within(file.display()))?;
            Ok(video(stem(image), prompts).with("image", image.to_string_lossy().into_owned()))
        };
        let mut images = entries(&inner_folder(folder, "images"))?;
        images.retain(|file| ends_in(file, &IMAGE_ENDINGS));
        check_video_count(folder, images.len())?;
        images.iter().map(of_image).collect()
    }

    /// How many blocks start before this latent frame.
    fn blocks_before(&self, frame: usize) -> usize {
        frame.min(self.lead) + frame.saturating_sub(self.lead).div_ceil(self.block)
    }

    /// A prompt for each of `blocks`. Each shot has its length in blocks, but the last runs to the end. The first block of
    /// each later shot starts with `prefix`.
    fn assign(
        &self,
        shots: &[impl AsRef<str>],
        lengths: impl IntoIterator<Item = usize>,
        blocks: usize,
        prefix: &str,
    ) -> Result<Vec<String>> {
        let (mut prompts, mut reached) = (Vec::new(), 0);
        let lengths = lengths.into_iter().take(shots.len() - 1).chain([blocks]);
        for (index, (shot, length)) in shots.iter().map(AsRef::as_ref).zip(lengths).enumerate() {
            let length = length.min(blocks - prompts.len());
            self.count_prompts(length, shot.len())?;
            reached += usize::from(length > 0);
            // A prompt that has the prefix itself would start a shot in each of its blocks.
            let plain = shot.strip_prefix(self.cut_prefix).unwrap_or(shot);
            let opening = if index == 0 || prefix.is_empty() { shot.into() } else { format!("{prefix}{plain}") };
            prompts.extend([opening].into_iter().chain(std::iter::repeat(plain).map(str::to_owned)).take(length));
        }
        self.cut_short.set(self.cut_short.get() + usize::from(reached < shots.len()));
        Ok(prompts)
    }

    /// Refuses `count` more prompts of this size, if the result has no room for them.
    fn count_prompts(&self, count: usize, bytes: usize) -> Result<()> {
        let (listed, listed_bytes) = self.listed.get();
        let (listed, listed_bytes) = (listed + count, listed_bytes.saturating_add(count.saturating_mul(bytes)));
        ensure!(
            listed <= MOST_PROMPTS && listed_bytes <= MOST_BYTES,
            InvalidArgument,
            "with a prompt for each block, the videos pass the limit of {MOST_PROMPTS} prompts or {} MiB in all; make \
             them shorter or fewer",
            MOST_BYTES >> 20
        );
        self.listed.set((listed, listed_bytes));
        Ok(())
    }
}

/// The blocks of each shot, shared evenly. The earliest shots take the remainder.
fn even_shares(blocks: usize, shots: usize) -> impl Iterator<Item = usize> {
    (0..shots).map(move |index| blocks / shots + usize::from(index < blocks % shots))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value as Json, json};

    /// Reads `path` among these files, for five blocks of three frames.
    fn read(files: &[(&str, &str)], path: &str, blocks_per_shot: usize, switches: &[usize]) -> Result<Json> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = folder.path().join(name);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        let timeline = Timeline {
            frames: 15,
            block: 3,
            frames_given: true,
            cut_prefix: "!",
            blocks_per_shot,
            switches: switches.into(),
            ..Timeline::default()
        };
        Ok(timeline
            .read(&folder.path().join(path), has_images(&folder.path().join(path))?)?
            .iter()
            .map(|video| video.to_json()["prompts"].clone())
            .collect())
    }

    #[test]
    fn a_line_is_a_video() {
        assert_eq!(read(&[("p.txt", "\u{feff}a\r\n\r\n b")], "p.txt", 0, &[]).unwrap(), json!([["a"], ["b"]]));
        assert!(read(&[("p.txt", "\n")], "p.txt", 0, &[]).unwrap_err().message.ends_with("holds no prompts"));
    }

    #[test]
    fn prompts_switch_at_the_next_block() {
        let file = [("p.jsonl", "\n{\"prompts\": [\"a\", \"b\", \"c\"]}")];
        assert_eq!(read(&file, "p.jsonl", 0, &[3, 7]).unwrap(), json!([["a", "b", "b", "c", "c"]]));
        assert_eq!(read(&file, "p.jsonl", 0, &[]).unwrap(), json!([["a", "a", "b", "b", "c"]]));
        assert!(read(&file, "p.jsonl", 0, &[3]).unwrap_err().message.contains("line 2: it has 3 prompts"));
    }

    #[test]
    fn shots_take_their_lengths() {
        let shots = [
            ("caption/v/10.json", r#"{"caption": "b"}"#),
            ("caption/v/2.json", r#"{"caption": "a"}"#),
            ("caption/v/global.json", "{}"),
        ];
        assert_eq!(read(&shots, "", 0, &[]).unwrap(), json!([["a", "a", "a", "!b", "b"]]));
        assert_eq!(read(&shots, "", 1, &[]).unwrap(), json!([["a", "!b", "b", "b", "b"]]));
        let timed = [&shots[..], &[("caption/v/shot_durations.txt", "4,\n9")]].concat();
        assert_eq!(read(&timed, "", 1, &[]).unwrap(), json!([["a", "a", "a", "a", "!b"]]));
    }

    #[test]
    fn images_find_their_prompts() {
        let expected = json!([["a", "a", "a", "!b", "b"]]);
        assert_eq!(read(&[("images/x.png", ""), ("prompts/x.txt", "a\n\nb")], "", 0, &[]).unwrap(), expected);
        assert_eq!(read(&[("x.PNG", ""), ("x.txt", "a\nb\n")], "", 0, &[]).unwrap(), expected);
        assert!(read(&[("x.png", "")], "", 0, &[]).unwrap_err().message.contains("x.txt"));
    }
}
