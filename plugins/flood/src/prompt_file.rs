//! A file with a prompt on each line, perhaps after the frame or the second at which it starts.

use crate::FPS;
use rillet_sdk::{Result, ensure, lines};

/// From `45: prompt` or `1.5s: prompt`. A tab serves as the colon.
fn timed(line: &str) -> Option<(f64, &str)> {
    let (start, prompt) = line.split_once([':', '\t'])?;
    let (number, unit) = start.trim_end().strip_suffix('s').map_or((start, 1), |seconds| (seconds, FPS));
    let number: f64 = number.trim().replace(',', ".").parse().ok()?;
    Some((number * unit as f64, prompt.trim()))
}

/// Each prompt, with its first frame. Those without a start share `frames` evenly.
pub fn parse(text: &str, frames: usize) -> Result<Vec<(usize, &str)>> {
    let all: Vec<_> = lines(text).collect();
    ensure!(!all.is_empty(), BadFile, "it holds no prompts");
    let (has_starts, mut prompts) = (timed(all[0].1).is_some(), Vec::<(usize, &str)>::new());
    ensure!(
        has_starts || all.len() <= frames,
        InvalidArgument,
        "{frames} frames have no room for its {} prompts",
        all.len()
    );
    for (index, &(number, line)) in all.iter().enumerate() {
        ensure!(
            timed(line).is_some() == has_starts,
            BadFile,
            "line {number}: every prompt must have a start, such as `2.5s:`, or none"
        );
        let (start, prompt) =
            timed(line).map_or(((index * frames / all.len()) as f64, line), |(start, prompt)| (start.round(), prompt));
        ensure!((0.0..1e12).contains(&start), BadFile, "line {number}: {start} is not a frame");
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
