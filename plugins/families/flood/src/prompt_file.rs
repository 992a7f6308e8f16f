//! A file with a prompt on each line, perhaps after the frame or the time at which it starts.

use crate::FPS;
use rillet_sdk::{Result, bail, ensure, error, lines};

const MAX_PROMPTS: usize = 100_000;
const FORMS: &str = "a frame such as `75:`, or a time such as `2.5s:` or `1:30`";
const SECOND: f64 = FPS as f64;
/// The names of each unit, and its length in frames.
const UNITS: [(&[&str], f64); 4] = [
    (&["f", "frame", "frames"], 1.0),
    (&["ms"], SECOND / 1000.0),
    (&["s", "sec", "secs", "second", "seconds"], SECOND),
    (&["min", "mins", "minute", "minutes"], 60.0 * SECOND),
];
/// These end any start. A start that is plainly a time may also end in a space, or in one of `SEPARATORS`.
const COLONS: [char; 3] = [':', '\t', '：'];
const SEPARATORS: [char; 6] = [',', ';', '|', '-', '–', '—'];
const SPACES: [char; 4] = [' ', '\u{a0}', '\u{202f}', '\u{3000}'];

fn unit_named(word: &str) -> Option<f64> {
    UNITS.iter().find(|(names, _)| names.iter().any(|name| word.eq_ignore_ascii_case(name))).map(|(_, frames)| *frames)
}

/// The longest start of `text` whose characters are all `wanted`, and the rest.
fn split_while(text: &str, wanted: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|character| !wanted(character)).unwrap_or(text.len()))
}

/// A number with a decimal point or comma, as it is written, and the rest.
fn split_number(text: &str) -> Option<(&str, &str)> {
    let number = split_while(text, |character| matches!(character, '0'..='9' | '.' | ',')).0.trim_end_matches(',');
    value_of(number).map(|_| text.split_at(number.len()))
}

fn value_of(number: &str) -> Option<f64> {
    number.replace(',', ".").parse().ok()
}

/// The seconds of `m:ss` or `h:mm:ss`, which may have a fraction, and the rest.
fn split_clock(text: &str) -> Option<(f64, &str)> {
    let (first, mut rest) = split_while(text, |character| character.is_ascii_digit());
    let (mut seconds, mut fields) = (value_of(first)?, 1);
    while let Some((field, after)) = rest.strip_prefix(':').and_then(split_number) {
        let value = value_of(field)?;
        let is_two_digits = split_while(field, |character| character.is_ascii_digit()).0.len() == 2;
        if !is_two_digits || value >= 60.0 || seconds.fract() != 0.0 {
            return None;
        }
        (seconds, rest, fields) = (60.0 * seconds + value, after, fields + 1);
    }
    (2..=3).contains(&fields).then_some((seconds, rest))
}

/// The frames of a clock's time or of a number with a unit, and the rest.
fn split_time(text: &str) -> Option<(f64, &str)> {
    split_clock(text).map(|(seconds, rest)| (seconds * SECOND, rest)).or_else(|| {
        let (number, rest) = split_number(text)?;
        let (word, rest) = split_while(rest.trim_start_matches(SPACES), char::is_alphabetic);
        Some((value_of(number)? * unit_named(word)?, rest))
    })
}

/// The first frame and the prompt, if the line starts in one of the `FORMS`.
fn split_start(line: &str) -> Option<(f64, &str)> {
    let Some((frames, rest)) = split_time(line) else {
        let (number, rest) = split_while(line, |character| character.is_ascii_digit());
        let prompt = rest.trim_start_matches(SPACES).strip_prefix(COLONS)?;
        // `1:5` may be a clock's time.
        let is_clock =
            rest.strip_prefix(':').is_some_and(|prompt| prompt.starts_with(|first: char| first.is_ascii_digit()));
        return Some((value_of(number).filter(|_| !is_clock)?, prompt.trim()));
    };
    let spaced = rest.trim_start_matches(SPACES);
    if let Some(prompt) = spaced.strip_prefix(COLONS) {
        return Some((frames, prompt.trim()));
    }
    let prompt =
        spaced.strip_prefix(SEPARATORS).or((spaced.len() < rest.len() || rest.is_empty()).then_some(spaced))?.trim();
    // A range, as in `0s - 2s`, is none of the forms.
    (!resembles_start(prompt) && split_time(prompt).is_none()).then_some((frames, prompt))
}

/// Whether a line starts with what is meant as a frame or a time, in any form.
fn resembles_start(line: &str) -> bool {
    let is_time_word = |word: &str| {
        let links = ["", "t", "m", "h", "at", "to", "from", "time"];
        unit_named(word).is_some() || links.iter().any(|link| word.eq_ignore_ascii_case(link))
    };
    let labelled = line.split_once(|character| COLONS.contains(&character) || "])".contains(character)).is_some_and(
        |(label, _)| {
            label.contains(|character: char| character.is_ascii_digit())
                && label.split(|character: char| !character.is_alphabetic()).all(is_time_word)
        },
    );
    // No action starts with a zero, and every list of starts does.
    labelled || split_number(line).and_then(|(number, _)| value_of(number)) == Some(0.0)
}

/// A line's first frame, if it states one, and its prompt.
fn parse_line(line: &str) -> Result<(Option<f64>, &str)> {
    match split_start(line) {
        Some((frames, prompt)) => Ok((Some(frames.round()), prompt)),
        None if resembles_start(line) => {
            let start: String = line.chars().take_while(|character| !character.is_whitespace()).take(20).collect();
            bail!(BadFile, "the start of `{start} …` is unclear; write {FORMS}")
        }
        None => Ok((None, line)),
    }
}

/// Each prompt, with its first frame. Those without a start share `frames` evenly.
pub fn parse(text: &str, frames: usize) -> Result<Vec<(usize, &str)>> {
    let count = lines(text).count();
    ensure!(count > 0, BadFile, "it holds no prompts");
    ensure!(count <= MAX_PROMPTS, BadFile, "it has {count} prompts; the most is {MAX_PROMPTS}");
    let (mut has_starts, mut prompts) = (None, Vec::<(usize, &str)>::new());
    for (index, (number, line)) in lines(text).enumerate() {
        let (stated, prompt) = parse_line(line).map_err(|error| error!(BadFile, "line {number}: {error}"))?;
        ensure!(
            *has_starts.get_or_insert(stated.is_some()) == stated.is_some(),
            BadFile,
            "line {number}: every prompt must have a start, or none; a start is {FORMS}"
        );
        ensure!(
            stated.is_some() || count <= frames,
            InvalidArgument,
            "{frames} frames have no room for its {count} prompts"
        );
        let start = stated.unwrap_or((index * frames / count) as f64);
        ensure!(start < 1e12, BadFile, "line {number}: {start} is not a frame");
        match prompts.last() {
            None => ensure!(start == 0.0, BadFile, "line {number}: the first prompt must start at 0"),
            Some((last, _)) => {
                ensure!(start as usize > *last, BadFile, "line {number}: it does not start later than the one before")
            }
        }
        prompts.push((start as usize, prompt));
    }
    Ok(prompts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_start_where_they_say_or_share_the_frames() {
        assert_eq!(
            parse("walk\n\n note: run \n2 jumps\n", 100).unwrap(),
            [(0, "walk"), (33, "note: run"), (66, "2 jumps")]
        );
        assert_eq!(
            parse("0: walk\n1,5 s:run: fast\n60\tstop\n3s:", 1).unwrap(),
            [(0, "walk"), (45, "run: fast"), (60, "stop"), (90, "")]
        );
    }

    #[test]
    fn a_fault_names_its_line() {
        for (text, line) in [
            ("0: a\nb", 2),
            ("a\n\n5: b", 3),
            ("5: a", 1),
            ("0: a\n9: b\n9: c", 3),
            ("0: a\n-1: b", 2),
            ("0: a\nnan: b", 2),
        ] {
            assert!(parse(text, 100).unwrap_err().message.starts_with(&format!("line {line}:")), "{text}");
        }
    }
}
