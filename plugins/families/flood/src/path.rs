//! From waypoints on the ground to a root row for each frame.

use crate::FPS;
use crate::window::Root;
use glam::DVec2;
use rillet_sdk::{Result, ensure, try_with_capacity};
use std::f64::consts::{PI, TAU};

/// About four days.
const MAX_FRAMES: f64 = 1e7;
const MAX_VALUE: f64 = 1e6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Waypoint {
    /// X and Z.
    pub place: DVec2,
    pub seconds: Option<f64>,
    pub heading: Option<f64>,
}

impl Waypoint {
    /// Checks that this waypoint can come after `last`.
    pub fn check(&self, last: Option<&Self>) -> Result<()> {
        let sane = self
            .place
            .to_array()
            .into_iter()
            .chain(self.seconds)
            .chain(self.heading)
            .all(|value| value.abs() <= MAX_VALUE);
        ensure!(sane, InvalidArgument, "a value is not finite, or beyond ±{MAX_VALUE:e}");
        ensure!(self.seconds.is_none_or(|seconds| seconds >= 0.0), InvalidArgument, "the time is negative");
        let Some(last) = last else { return Ok(()) };
        for (what, own, other) in [("time", self.seconds, last.seconds), ("heading", self.heading, last.heading)] {
            ensure!(own.is_some() == other.is_some(), InvalidArgument, "every waypoint must have a {what}, or none");
        }
        ensure!(
            self.seconds.is_none() || self.seconds > last.seconds,
            InvalidArgument,
            "the time is not later than the one before"
        );
        Ok(())
    }
}

pub struct Path {
    pub roots: Vec<Root>,
    /// Each frame's place.
    pub places: Vec<DVec2>,
    pub first_heading: f64,
}

/// Into `[-π, π)`.
fn wrapped(angle: f64) -> f64 {
    (angle + PI).rem_euclid(TAU) - PI
}

fn direction(step: DVec2) -> Option<f64> {
    (step.length() > 1e-9).then(|| step.x.atan2(step.y))
}

impl Path {
    /// Waypoints without times are passed at `speed`. Without headings the character faces along the path, and turns by
    /// at most `turn_rate` radians a second.
    pub fn through(waypoints: &[Waypoint], speed: f64, turn_rate: f64) -> Result<Self> {
        ensure!(
            waypoints.len() >= 2,
            InvalidArgument,
            "a path needs two waypoints or more, and this has {}",
            waypoints.len()
        );
        let mut times = vec![waypoints[0].seconds.unwrap_or(0.0)];
        for pair in waypoints.windows(2) {
            times.push(
                pair[1].seconds.unwrap_or(times[times.len() - 1] + pair[0].place.distance(pair[1].place) / speed),
            );
        }
        let last_frame = (times[times.len() - 1] * FPS as f64 - 1e-6).ceil().max(1.0);
        ensure!(
            last_frame < MAX_FRAMES,
            InvalidArgument,
            "the path takes {last_frame:e} frames; the most is {MAX_FRAMES:e}"
        );
        let at = |frame: usize| {
            let time = frame as f64 / FPS as f64;
            let next = times.partition_point(|passed| *passed <= time).clamp(1, times.len() - 1);
            let (from, to) = (waypoints[next - 1], waypoints[next]);
            let share = if time >= times[next] {
                1.0
            } else {
                ((time - times[next - 1]) / (times[next] - times[next - 1])).max(0.0)
            };
            (
                from.place.lerp(to.place, share),
                from.heading.zip(to.heading).map(|(from, to)| from + share * wrapped(to - from)),
            )
        };
        let frames = last_frame as usize + 1;
        let mut course: (Vec<DVec2>, Vec<Option<f64>>) = (try_with_capacity(frames)?, try_with_capacity(frames)?);
        course.extend((0..frames).map(at));
        let (places, headings) = course;

        let steps = || places.windows(2).map(|pair| pair[1] - pair[0]);
        let first_heading = headings[0].or_else(|| steps().find_map(direction)).unwrap_or(0.0);
        let (mut heading, mut along, most) = (first_heading, first_heading, turn_rate / FPS as f64);
        let mut roots = try_with_capacity::<Root>(frames)?;
        for (step, given) in steps().zip(&headings[1..]) {
            along = direction(step).unwrap_or(along);
            let turn = given.map_or(wrapped(along - heading).clamp(-most, most), |given| wrapped(given - heading));
            // The stream adds up the rounded turns, so this does too.
            heading += f64::from(turn as f32);
            let moved = DVec2::from_angle(heading).rotate(step);
            roots.push([turn, moved.x, moved.y].map(|value| value as f32));
        }
        // The first row moves nothing, but the network reads it.
        roots.insert(0, [0.0, roots[0][1], roots[0][2]]);
        Ok(Self { roots, places, first_heading })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn untimed(places: &[[f64; 2]]) -> Vec<Waypoint> {
        places.iter().map(|place| Waypoint { place: (*place).into(), seconds: None, heading: None }).collect()
    }

    #[test]
    fn a_straight_walk_in_any_direction_is_the_same_row() {
        for end in [[0.0, 6.0], [-6.0, 0.0], [3.6, -4.8]] {
            let path = Path::through(&untimed(&[[0.0; 2], [0.0; 2], end, end]), 1.2, 4.0).unwrap();
            assert_eq!(path.roots.len(), 151);
            assert!(path.roots.iter().all(|[turn, x, z]| turn.abs() + x.abs() + (z - 0.04).abs() < 1e-6));
        }
    }

    #[test]
    fn a_corner_towards_x_is_a_left_turn_at_the_turn_rate() {
        let turns = |rate| {
            Path::through(&untimed(&[[0.0; 2], [0.0, 1.2], [2.4, 1.2]]), 1.2, rate)
                .unwrap()
                .roots
                .into_iter()
                .map(|root| root[0])
        };
        assert!((turns(3.0).sum::<f32>() - PI as f32 / 2.0).abs() < 1e-5);
        assert!((turns(3.0).fold(0.0, f32::max) - 0.1).abs() < 1e-6);
        assert_eq!(turns(100.0).filter(|turn| *turn > 1e-4).count(), 1);
    }

    #[test]
    fn given_headings_turn_the_short_way() {
        let waypoint =
            |seconds, heading| Waypoint { place: DVec2::ZERO, seconds: Some(seconds), heading: Some(heading) };
        let path = Path::through(&[waypoint(1.0, 3.0), waypoint(2.0, -3.0)], 1.2, 0.01).unwrap();
        assert_eq!((path.roots.len(), path.first_heading), (61, 3.0));
        assert!(path.roots[..=30].iter().all(|root| *root == [0.0; 3]));
        assert!((path.roots.iter().map(|root| f64::from(root[0])).sum::<f64>() - (TAU - 6.0)).abs() < 1e-6);
    }
}
