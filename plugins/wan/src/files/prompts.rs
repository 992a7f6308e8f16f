//! LongLive's prompt files. Each becomes a list of videos, with a prompt for every block.

use crate::inputs::latent_frames;
use rillet_sdk::{Context, Error, Map, Result, Value, bail, ensure, error, lines, read_text};
use serde_json::Value as Json;
use std::path::{Path, PathBuf};

const IMAGE_ENDINGS: [&str; 3] = ["png", "jpg", "jpeg"];

/// Each is a string in the result.
const MOST_BLOCKS: usize = 1 << 20;

/// How a video is cut into blocks and shots.
struct Timeline<'a> {
    /// The first latent frame of each block.
    starts: Vec<usize>,
    cut_prefix: &'a str,
    blocks_per_shot: usize,
    switches: Vec<usize>,
    warn: &'a dyn Fn(&str),
}

pub fn read_prompts(context: &Context, options: &Map) -> Result<Map> {
    let (frames, block) =
        (latent_frames(options.need("pixel_frames", Map::count)?), options.need("num_frame_per_block", Map::count)?);
    ensure!(frames / block <= MOST_BLOCKS, InvalidArgument, "`pixel_frames` makes more than {MOST_BLOCKS} blocks");
    let path = Path::new(options.need("path", Map::text)?);
    let from_images = options.flag("i2v") || has_pictures(path)?;
    let lead = usize::from(options.flag("independent_first_frame") && !from_images);
    let timeline = Timeline {
        starts: (0..lead).chain((lead..frames).step_by(block)).collect(),
        cut_prefix: options.text("scene_cut_prefix").unwrap_or_default(),
        blocks_per_shot: options.count("chunks_per_shot").unwrap_or(0),
        switches: options
            .list("switch_frame_indices")
            .unwrap_or_default()
            .iter()
            .filter_map(Value::as_float)
            .map(|frame| frame as usize)
            .collect(),
        warn: &|message| context.warn(message),
    };
    Ok(Map::new().with("videos", timeline.read(path, from_images)?))
}

/// In name order, without hidden ones.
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

fn has_pictures(path: &Path) -> Result<bool> {
    Ok(path.is_dir() && entries(&inner_folder(path, "images"))?.iter().any(|entry| ends_in(entry, &IMAGE_ENDINGS)))
}

fn video(name: impl ToString, prompts: Vec<String>) -> Map {
    Map::new().with("name", name.to_string()).with("prompts", prompts)
}

impl Timeline<'_> {
    fn read(&self, path: &Path, from_images: bool) -> Result<Vec<Map>> {
        let videos = if !path.is_dir() {
            ensure!(
                !from_images,
                InvalidArgument,
                "with `i2v`, {} must be a folder of pictures and prompts",
                path.display()
            );
            self.read_file(path)?
        } else if from_images {
            self.read_images(path)?
        } else {
            let folders = entries(&inner_folder(path, "caption"))?;
            folders
                .iter()
                .filter(|folder| folder.is_dir())
                .map(|folder| self.read_captions(folder))
                .collect::<Result<_>>()?
        };
        ensure!(!videos.is_empty(), BadFile, "{} holds no prompts", path.display());
        Ok(videos)
    }

    fn read_file(&self, path: &Path) -> Result<Vec<Map>> {
        let text = read_text(path)?;
        if !ends_in(path, &["jsonl", "json"]) && !text.trim_start().starts_with("{\"prompts\"") {
            return Ok(lines(&text)
                .enumerate()
                .map(|(index, (_, line))| video(index, vec![line.to_owned()]))
                .collect());
        }
        let of_line = |(index, (number, line))| {
            let prompts =
                self.switched(line).map_err(|error| error.within(format!("{}, line {number}", path.display())))?;
            Ok(video(index, prompts))
        };
        lines(&text).enumerate().map(of_line).collect()
    }

    /// One line of `{"prompts": […]}`, whose prompts follow one another with no cut.
    fn switched(&self, line: &str) -> Result<Vec<String>> {
        let record: Json =
            serde_json::from_str(line).map_err(|error| error!(BadFile, "not a whole JSON object: {error}"))?;
        let prompts =
            serde_json::from_value::<Vec<String>>(record["prompts"].clone()).ok().filter(|prompts| !prompts.is_empty());
        let prompts = prompts.ok_or_else(|| error!(BadFile, "`prompts` must be a list of strings"))?;
        if self.switches.is_empty() {
            return Ok(self.spread(&prompts, None, ""));
        }
        let (count, switches) = (prompts.len(), self.switches.len());
        ensure!(
            count == switches + 1,
            BadFile,
            "it has {count} prompts, and the {switches} `switch_frame_indices` need {}",
            switches + 1
        );
        ensure!(self.switches.is_sorted(), InvalidArgument, "`switch_frame_indices` must rise");
        let chosen = self.starts.iter().map(|start| self.switches.partition_point(|switch| switch <= start));
        self.report_unreached(count, chosen.clone().next_back().map_or(0, |last| last + 1));
        Ok(chosen.map(|index| prompts[index].clone()).collect())
    }

    fn read_captions(&self, folder: &Path) -> Result<Map> {
        let mut files: Vec<_> =
            entries(folder)?.into_iter().filter(|file| ends_in(file, &["json"]) && stem(file) != "global").collect();
        files.sort_by_key(|file| {
            stem(file)
                .split(|character: char| !character.is_ascii_digit())
                .filter_map(|digits| digits.parse().ok())
                .collect::<Vec<u64>>()
        });
        let caption = |file: &PathBuf| {
            let shot: Json = serde_json::from_str(&read_text(file)?)
                .map_err(|error| error!(BadFile, "{} is not valid JSON: {error}", file.display()))?;
            shot["caption"]
                .as_str()
                .map(str::to_owned)
                .ok_or_else(|| error!(BadFile, "{} has no `caption`", file.display()))
        };
        let shots: Vec<String> = files.iter().map(caption).collect::<Result<_>>()?;
        ensure!(!shots.is_empty(), BadFile, "{} has no shot, such as 0.json", folder.display());

        let file = folder.join("shot_durations.txt");
        let lengths = if file.exists() {
            let text = read_text(&file)?;
            let length = |word: &str| {
                word.parse().map_err(|_| error!(BadFile, "{}: `{word}` is not a number of blocks", file.display()))
            };
            let words = text
                .split(|character: char| character == ',' || character.is_whitespace())
                .filter(|word| !word.is_empty());
            let lengths: Vec<usize> = words.map(length).collect::<Result<_>>()?;
            if lengths.len() + 1 < shots.len() {
                bail!(BadFile, "{} has {} lengths for {} shots", file.display(), lengths.len(), shots.len());
            }
            Some(lengths)
        } else {
            (self.blocks_per_shot > 0).then(|| vec![self.blocks_per_shot; shots.len()])
        };
        Ok(video(
            folder.file_name().unwrap_or_default().to_string_lossy(),
            self.spread(&shots, lengths, self.cut_prefix),
        ))
    }

    fn read_images(&self, folder: &Path) -> Result<Vec<Map>> {
        let of_image = |image: &PathBuf| {
            let file = inner_folder(folder, "prompts").join(format!("{}.txt", stem(image)));
            let shots: Vec<String> = lines(&read_text(&file)?).map(|(_, line)| line.to_owned()).collect();
            ensure!(!shots.is_empty(), BadFile, "{} holds no prompts", file.display());
            Ok(video(stem(image), self.spread(&shots, None, self.cut_prefix))
                .with("image", image.to_string_lossy().into_owned()))
        };
        entries(&inner_folder(folder, "images"))?
            .iter()
            .filter(|file| ends_in(file, &IMAGE_ENDINGS))
            .map(of_image)
            .collect()
    }

    /// Gives each shot its length in blocks, or else an even share. The last one runs to the end.
    fn spread(&self, shots: &[String], lengths: Option<Vec<usize>>, prefix: &str) -> Vec<String> {
        let (blocks, mut prompts, mut reached) = (self.starts.len(), Vec::new(), 0);
        for (index, shot) in shots.iter().enumerate() {
            let even = blocks / shots.len() + usize::from(index < blocks % shots.len());
            let length =
                if index + 1 == shots.len() { blocks } else { lengths.as_ref().map_or(even, |lengths| lengths[index]) };
            let length = length.min(blocks - prompts.len());
            reached += usize::from(length > 0);
            prompts.extend(
                (0..length).map(|block| if index > 0 && block == 0 { format!("{prefix}{shot}") } else { shot.clone() }),
            );
        }
        self.report_unreached(shots.len(), reached);
        prompts
    }

    fn report_unreached(&self, count: usize, reached: usize) {
        if reached < count {
            (self.warn)(&format!(
                "a video of {} blocks has room for only {reached} of its {count} prompts; make it longer",
                self.starts.len()
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// Reads `path` among these files, for five blocks of three frames.
    fn read(files: &[(&str, &str)], path: &str, blocks_per_shot: usize, switches: &[usize]) -> Result<Json> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = folder.path().join(name);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        let timeline = Timeline {
            starts: vec![0, 3, 6, 9, 12],
            cut_prefix: "!",
            blocks_per_shot,
            switches: switches.into(),
            warn: &|_| (),
        };
        Ok(timeline
            .read(&folder.path().join(path), has_pictures(&folder.path().join(path))?)?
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
    fn pictures_find_their_prompts() {
        let expected = json!([["a", "a", "a", "!b", "b"]]);
        assert_eq!(read(&[("images/x.png", ""), ("prompts/x.txt", "a\n\nb")], "", 0, &[]).unwrap(), expected);
        assert_eq!(read(&[("x.PNG", ""), ("x.txt", "a\nb\n")], "", 0, &[]).unwrap(), expected);
        assert!(read(&[("x.png", "")], "", 0, &[]).unwrap_err().message.contains("x.txt"));
    }
}
