//! Waypoints as people save them: a table from a spreadsheet, or JSON.

use crate::FPS;
use crate::path::Waypoint;
use glam::DVec2;
use rillet_sdk::{Error, Result, bail, check_host_memory, ensure, error, lines, unknown_name};
use serde_json::value::RawValue;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
enum Field {
    X,
    Y,
    Z,
    Time,
    Heading,
}

/// A column's field, and its unit in metres, seconds or radians.
type Column = (Field, f64);

/// A table of short cells takes up to this many times its text while it is read, so a path file has a limit of its own.
const GROWTH: usize = 64;
const MAX_BYTES: usize = 16 << 20;

const DEGREE: f64 = std::f64::consts::PI / 180.0;
const NAMES: [(&str, Column); 8] = [
    ("x", (Field::X, 1.0)),
    ("y", (Field::Y, 1.0)),
    ("z", (Field::Z, 1.0)),
    ("time", (Field::Time, 1.0)),
    ("t", (Field::Time, 1.0)),
    ("seconds", (Field::Time, 1.0)),
    ("frame", (Field::Time, 1.0 / FPS as f64)),
    ("heading", (Field::Heading, 1.0)),
];
const UNNAMED: [Column; 2] = [NAMES[0].1, NAMES[2].1];

/// From a name, and perhaps a unit: `x`, `X (cm)`, `heading_degrees`.
fn column(title: &str) -> Result<Column> {
    let lower = title.to_lowercase();
    let mut words = lower
        .split(|character: char| character.is_whitespace() || "_()[]/".contains(character))
        .filter(|word| !word.is_empty());
    let name = words.next().unwrap_or_default();
    let known = NAMES.iter().find(|(known, _)| *known == name);
    let (field, unit) = known.ok_or_else(|| unknown_name("column", title, NAMES.map(|(name, _)| name)))?.1;
    let factor = match (field, words.collect::<Vec<_>>().join(" ").as_str()) {
        (_, "") | (Field::X | Field::Y | Field::Z, "m" | "metres" | "meters") | (Field::Heading, "rad" | "radians") => {
            1.0
        }
        (Field::X | Field::Y | Field::Z, "cm") => 0.01,
        (Field::Time, "s" | "sec" | "seconds") if name != "frame" => 1.0,
        (Field::Heading, "°" | "deg" | "degrees") => DEGREE,
        (_, other) => {
            bail!(BadFile, "the column `{title}` has the unknown unit `{other}`; use m, cm, s, radians or degrees")
        }
    };
    Ok((field, unit * factor))
}

fn columns<'a>(titles: impl Iterator<Item = &'a str>) -> Result<Vec<Column>> {
    let columns: Vec<Column> = titles.map(column).collect::<Result<_>>()?;
    let count = |wanted| columns.iter().filter(|(field, _)| *field == wanted).count();
    ensure!(columns.iter().all(|(field, _)| count(*field) == 1), BadFile, "two columns give the same thing");
    ensure!(count(Field::X) == 1 && count(Field::Z) + count(Field::Y) > 0, BadFile, "there must be an `x` and a `z`");
    Ok(columns)
}

/// Without `columns`, the values are X and Z.
fn add(waypoints: &mut Vec<Waypoint>, columns: Option<&[Column]>, values: &[f64]) -> Result<()> {
    let (count, hint) =
        (values.len(), if columns.is_none() { ", x and z, unless they are named, as in time,x,z" } else { "" });
    let columns = columns.unwrap_or(&UNNAMED);
    ensure!(count == columns.len(), BadFile, "it has {count} values; there must be {}{hint}", columns.len());
    let get = |wanted| {
        columns.iter().zip(values).find(|((field, _), _)| *field == wanted).map(|((_, unit), value)| value * unit)
    };
    // Beside Z, Y is the height. Alone, it is a drawing's second axis.
    let place = DVec2::from([get(Field::X), get(Field::Z).or(get(Field::Y))].map(Option::unwrap_or_default));
    let waypoint = Waypoint { place, seconds: get(Field::Time), heading: get(Field::Heading) };
    waypoint.check(waypoints.last()).map(|()| waypoints.push(waypoint))
}

fn on_line(number: usize) -> impl Fn(Error) -> Error {
    move |error| error!(BadFile, "line {number}: {error}")
}

/// With a decimal point or a decimal comma.
fn number(cell: &str) -> Result<f64> {
    cell.replace(',', ".").replace('\u{2212}', "-").parse().map_err(|_| match cell {
        "" => error!(BadFile, "a cell is empty"),
        _ => error!(BadFile, "`{cell}` is not a number"),
    })
}

/// Without the empty ones at the end.
fn cells(line: &str, separator: Option<u8>) -> Result<Vec<String>> {
    let Some(separator) = separator else { return Ok(line.split_whitespace().map(str::to_owned).collect()) };
    let mut reader = csv::ReaderBuilder::new().has_headers(false).delimiter(separator).from_reader(line.as_bytes());
    let record = reader.records().next().transpose().map_err(|error| error!(BadFile, "{error}"))?;
    let mut cells: Vec<String> = record.iter().flatten().map(|cell| cell.trim().trim_matches('"').to_owned()).collect();
    cells.truncate(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
    Ok(cells)
}

/// Margins go, and under titles so do remarks. A column with any number stays, so that a misspelt title is an error.
fn drop_other_columns(table: &mut [(usize, Vec<String>)], has_titles: bool) {
    let mut matters = vec![false; table.iter().map(|(_, cells)| cells.len()).max().unwrap_or(0)];
    for (row, (_, cells)) in table.iter().enumerate() {
        for (matters, cell) in matters.iter_mut().zip(cells) {
            *matters |=
                if has_titles { number(cell).is_ok() || row == 0 && column(cell).is_ok() } else { !cell.is_empty() };
        }
    }
    for (_, cells) in table {
        let mut matters = matters.iter();
        cells.retain(|_| matters.next() == Some(&true));
    }
}

fn from_table(text: &str) -> Result<Vec<Waypoint>> {
    // Lines keep their tabs, since those may stand around empty cells.
    let all: Vec<&str> = text.lines().collect();
    let is_remark = |line: &str| {
        // A spreadsheet's errors, such as #REF!, start like remarks.
        let line = line.trim_start_matches('"');
        line.starts_with("sep=") || line.strip_prefix('#').is_some_and(|rest| rest.is_empty() || rest.starts_with(' '))
    };
    let rows: Vec<_> =
        lines(text).filter(|(_, line)| !is_remark(line)).map(|(number, _)| (number, all[number - 1])).collect();
    let separator = b";\t|,"
        .iter()
        .copied()
        .find(|separator| rows.first().is_some_and(|(_, line)| line.trim().as_bytes().contains(separator)));
    let mut table = Vec::new();
    for (line, row) in rows {
        table
            .extend(Some((line, cells(row, separator).map_err(on_line(line))?)).filter(|(_, cells)| !cells.is_empty()));
    }
    let has_titles = table.first().is_some_and(|(_, cells)| cells.iter().all(|cell| number(cell).is_err()));
    drop_other_columns(&mut table, has_titles);
    let (titles, rows) = table.split_at(has_titles.into());
    let named = titles.first().map(|(line, titles)| columns(titles.iter().map(String::as_str)).map_err(on_line(*line)));
    let (mut waypoints, named) = (Vec::new(), named.transpose()?);
    for (line, cells) in rows {
        let values: Result<Vec<f64>> = cells.iter().map(|cell| number(cell)).collect();
        values.and_then(|values| add(&mut waypoints, named.as_deref(), &values)).map_err(on_line(*line))?;
    }
    Ok(waypoints)
}

fn from_json(text: &str) -> Result<Vec<Waypoint>> {
    let invalid = |error: serde_json::Error| {
        error!(BadFile, "line {}: this is not a JSON list of waypoints: {error}", error.line())
    };
    let list = match text.trim_start().starts_with('{') {
        true => {
            let streams: BTreeMap<String, &RawValue> = serde_json::from_str(text).map_err(invalid)?;
            let list = streams.get("waypoints").filter(|list| streams.len() == 1 && list.get().starts_with('['));
            list.ok_or_else(|| {
                error!(BadFile, "line 1: a JSON object must hold the list `waypoints`, and nothing else")
            })?
            .get()
        }
        false => text,
    };
    let mut waypoints = Vec::new();
    for item in serde_json::from_str::<Vec<&RawValue>>(list).map_err(invalid)?.into_iter().map(RawValue::get) {
        let added = match (serde_json::from_str::<Vec<f64>>(item), serde_json::from_str::<BTreeMap<String, f64>>(item))
        {
            (Ok(values), _) => add(&mut waypoints, None, &values),
            (_, Ok(streams)) => columns(streams.keys().map(String::as_str)).and_then(|columns| {
                add(&mut waypoints, Some(&columns), &streams.values().copied().collect::<Vec<_>>())
            }),
            _ => {
                Err(error!(BadFile, r#"a waypoint is [x, z], or numbers by name, as in {{"time": 1, "x": 0, "z": 2}}"#))
            }
        };
        added.map_err(|error| {
            on_line(1 + text[..item.as_ptr().addr() - text.as_ptr().addr()].matches('\n').count())(error)
        })?;
    }
    Ok(waypoints)
}

pub fn parse(text: &str) -> Result<Vec<Waypoint>> {
    ensure!(
        text.len() <= MAX_BYTES,
        BadFile,
        "it has {} bytes; the most for a path is {} MiB",
        text.len(),
        MAX_BYTES >> 20
    );
    check_host_memory(GROWTH * text.len())?;
    if text.trim_start().starts_with(['[', '{']) { from_json(text) } else { from_table(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_waypoints() {
        let clean = parse("time,x,z\n0,0,0\n1.5,-2.25,3\n").unwrap();
        assert_eq!(clean[1], Waypoint { place: DVec2::new(-2.25, 3.0), seconds: Some(1.5), heading: None });
        for text in [
            "sep=;\nTime (s);X (m);Z (m);;\n0;0;0;;\n;;;;\n1,5;-2,25;3;;\n;;;;",
            "\"t\",\"x\",\"z\"\n\"0\",\"0\",\"0\"\n\"1,5\",\"\u{2212}2,25\",\"3\"",
            "\t\t\t\n\tz\tx\tframe\n\t0\t0\t0\n\t3\t-2.25\t45",
            "# a walk, drawn by eye\n\nseconds  x  y\n0 0 0\n1.5 -2.25 +3E0",
            "name,t,,x,z,remarks\nstart,0,,0,0\ndoor,1.5,,-2.25,3,\"slow, then fast\"",
            "time, x_cm, y, z\n0, 0, 0.9, 0\n1.5, -225, 0.9, 3\u{a0}",
            r#"[{"t": 0, "x": 0, "z": 0}, {"t": 1.5, "x": -2.25, "z": 3}]"#,
            r#" {"waypoints": [{"time": 0, "x": 0, "z": 0}, {"z": 3, "x": -2.25, "frame": 45}]}"#,
        ] {
            assert_eq!(parse(text).unwrap(), clean, "{text}");
        }
        assert_eq!(parse("0,0\n1,2").unwrap(), parse("[[0, 0], [1, 2]]").unwrap());
        assert_eq!(parse("x,z,heading (°)\n0,0,180").unwrap()[0].heading, Some(std::f64::consts::PI));
    }

    #[test]
    fn a_fault_names_its_line_and_its_cause() {
        for (text, message) in [
            ("x,z\n0,0\n\n1,5,2,5", "line 4: it has 4 values; there must be 2"),
            ("0,0,0", "line 1: it has 3 values; there must be 2, x and z, unless"),
            ("x,z\n0,0\n,1", "line 3: a cell is empty"),
            ("x,z\n0,#REF!", "line 2: `#REF!` is not a number"),
            ("x,z\n0,0\n#REF!,1", "line 3: `#REF!` is not a number"),
            ("x;z\n1.234,5;0", "line 2: `1.234,5` is not a number"),
            ("0,o\n1,1", "line 1: `o` is not a number"),
            ("x,z\n0,NaN", "line 2: a value is not finite"),
            ("x,z,headng\n0,0,1", "line 1: unknown column `headng`; did you mean `heading`?"),
            ("x (ft),z\n0,0", "line 1: the column `x (ft)` has the unknown unit `ft`"),
            ("t,frame,x,z", "line 1: two columns"),
            ("Walk in cm\nx,z\n0,0", "line 1: unknown column `Walk`"),
            ("Walk in cm,\nx,z\n0,0", "line 1: unknown column `Walk in cm`"),
            ("t,x", "line 1: there must be an `x` and a `z`"),
            ("t,x,z\n1,0,0\n1,1,1", "line 3: the time is not later"),
            ("[[0, 0],\n[1, 2],]", "line 2: this is not a JSON list"),
            ("{\"waypoints\": [\n[0, 0],\n[1, \"2\"]]}", "line 3: a waypoint is"),
            ("[[0, 0],\n{\"x\": 1, \"z\": 1, \"t\": 2}]", "line 2: every waypoint must have a time"),
        ] {
            let error = parse(text).unwrap_err().message;
            assert!(error.starts_with(message), "{error}");
        }
    }
}
