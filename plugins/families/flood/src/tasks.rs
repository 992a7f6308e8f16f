//! The stateless tasks.

use crate::config::ROOT;
use crate::inputs::rows_of;
use crate::model::Flood;
use crate::path::{Path, Waypoint};
use crate::skeleton::{FRAME, Placement, Skeleton};
use crate::{path_file, prompt_file};
use rillet_sdk::{Context, Map, Result, Tensor, bail, ensure, read_text, try_collect};

pub fn run(context: &Context, model: &Flood, task: &str, options: &Map) -> Result<Map> {
    match task {
        "encode_text" => Ok(Map::new()
            .with("embeds", model.encode(context, options.need("prompt", Map::text)?)?.to_host(context)?.values)),
        "recover" => recover(context, options),
        "plan_path" => plan_path(options),
        "read_prompts" => read_prompts(context, options),
        _ => bail!(Internal, "the schema's task `{task}` has no code"),
    }
}

fn recover(context: &Context, options: &Map) -> Result<Map> {
    let frames = rows_of(context, options, "frames", FRAME)?;
    let (skeleton, mut placement) = (Skeleton::of(context, options)?, Placement::of(options));
    let mut poses = |values: &[f32]| {
        skeleton.poses(values.chunks_exact(FRAME).map(|frame| {
            placement.advance(std::array::from_fn(|index| frame[index]));
            (placement, frame)
        }))
    };
    let [joints, rotations] = match frames {
        Some(frames) => frames.with_slice(poses)?,
        None => poses(&[]),
    }?;
    Ok(Map::new().with("joints", joints).with("rotations", rotations))
}

fn listed_waypoints(options: &Map) -> Result<Vec<Waypoint>> {
    let mut waypoints: Vec<Waypoint> = Vec::new();
    for (index, fields) in options.maps("waypoints").enumerate() {
        let place = [fields.need("x", Map::float)?, fields.need("z", Map::float)?].into();
        let waypoint = Waypoint { place, seconds: fields.float("time"), heading: fields.float("heading") };
        waypoint.check(waypoints.last()).map_err(|error| error.within(format!("waypoint {index}")))?;
        waypoints.push(waypoint);
    }
    Ok(waypoints)
}

fn plan_path(options: &Map) -> Result<Map> {
    let (speed, turn_rate) = (options.need("speed", Map::float)?, options.need("turn_rate", Map::float)?);
    let through = |waypoints: Vec<Waypoint>| {
        let first = waypoints.first();
        for (name, overruled, column) in [
            ("speed", first.is_some_and(|first| first.seconds.is_some()), "times"),
            ("turn_rate", first.is_some_and(|first| first.heading.is_some()), "headings"),
        ] {
            let refused = overruled && options.was_given(name);
            ensure!(!refused, InvalidArgument, "`{name}` is for waypoints without {column}, and these have them");
        }
        Path::through(&waypoints, speed, turn_rate)
    };
    let Path { roots, places, first_heading } = match (options.text("file"), options.get("waypoints")) {
        (Some(file), None) => {
            path_file::parse(&read_text(file.as_ref())?).and_then(through).map_err(|error| error.within(file))?
        }
        (None, Some(_)) => through(listed_waypoints(options)?)?,
        _ => bail!(InvalidArgument, "give `file` or `waypoints`, and not both"),
    };
    let frames = places.len();
    let ground = try_collect(2 * frames, places.iter().flat_map(|place| place.as_vec2().to_array()))?;
    Ok(Map::new()
        .with("start", Map::new().with("x", places[0].x).with("z", places[0].y).with("heading", first_heading))
        .with("roots", Tensor::from_f32(roots.into_flattened(), &[frames, ROOT]))
        .with("places", Tensor::from_f32(ground, &[frames, 2])))
}

fn read_prompts(context: &Context, options: &Map) -> Result<Map> {
    let (file, frames) = (options.need("file", Map::text)?, options.need("frames", Map::count)?);
    let text = read_text(file.as_ref())?;
    let prompts = prompt_file::parse(&text, frames).map_err(|error| error.within(file))?;
    let (reached, count) = (prompts.iter().filter(|(start, _)| *start < frames).count(), prompts.len());
    if reached < count {
        context.warn(&format!("{frames} frames reach only {reached} of the {count} prompts in {file}"));
    }
    let listed =
        prompts[..reached].iter().map(|(frame, prompt)| Map::new().with("frame", *frame).with("prompt", *prompt));
    Ok(Map::new().with("prompts", listed.collect::<Vec<_>>()))
}
