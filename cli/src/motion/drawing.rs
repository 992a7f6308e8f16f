//! Frames of a skeleton on its path, from a camera that follows it.

use super::Joint;
use anyhow::{Context, Result};
use glam::{Mat3, Vec2, Vec3};
use tiny_skia::{Color, LineCap, Paint, PathBuilder, Pixmap, Stroke, Transform};

/// The camera's offset from the point that it looks at, in metres.
const EYE: Vec3 = Vec3::new(2.6, 1.7, 3.4);
const LOOKING_HEIGHT: f32 = 0.7;
/// The focal length, in frame heights.
const FOCAL_LENGTH: f32 = 1.35;
const NEAREST: f32 = 0.2;
/// The metres of ground that are drawn on each side.
const REACH: i32 = 9;
/// The share of the way to the character that the camera goes in a frame.
const FOLLOWING: f32 = 0.15;

/// The greatest distance from the pelvis to the point that the camera looks at, so that no jump or fall leaves the frame.
const FARTHEST: f32 = 0.7;

type Colour = [u8; 4];

const GRID: Colour = [150, 155, 165, 110];
const PATH: Colour = [40, 160, 90, 255];
const SHADOW: Colour = [0, 0, 0, 45];
const SIDES: [(&str, Colour); 3] =
    [("left", [40, 110, 220, 255]), ("right", [230, 110, 30, 255]), ("", [45, 45, 55, 255])];

pub struct Scene<'a> {
    joints: &'a [Joint],
    path: &'a [Vec3],
    target: Option<Vec3>,
}

struct Canvas {
    pixels: Pixmap,
    eye: Vec3,
    /// Rotates world coordinates to the camera's: right, down and ahead.
    view: Mat3,
}

impl Canvas {
    /// `width` is in hundredths of the frame's height.
    fn draw(&mut self, lines: impl IntoIterator<Item = [Vec3; 2]>, [red, green, blue, alpha]: Colour, width: f32) {
        let (size, mut outline) =
            (Vec2::new(self.pixels.width() as f32, self.pixels.height() as f32), PathBuilder::new());
        for [a, b] in lines
            .into_iter()
            .map(|ends| ends.map(|end| self.view * (end - self.eye)))
            .filter(|[a, b]| a.z.max(b.z) > NEAREST)
        {
            let [from, to] = [(a, b), (b, a)].map(|(end, other)| {
                let seen = if end.z < NEAREST { end.lerp(other, (NEAREST - end.z) / (other.z - end.z)) } else { end };
                size / 2.0 + seen.truncate() / seen.z * FOCAL_LENGTH * size.y
            });
            outline.move_to(from.x, from.y);
            outline.line_to(to.x, to.y);
        }
        let (mut paint, stroke) =
            (Paint::default(), Stroke { width: width * size.y / 100.0, line_cap: LineCap::Round, ..Stroke::default() });
        paint.set_color_rgba8(red, green, blue, alpha);
        if let Some(outline) = outline.finish() {
            self.pixels.stroke_path(&outline, &paint, &stroke, Transform::identity(), None);
        }
    }
}

impl<'a> Scene<'a> {
    pub fn new(joints: &'a [Joint], path: &'a [Vec3]) -> Self {
        Self { joints, path, target: None }
    }

    /// Draws a pose, and returns the frame as RGB bytes.
    pub fn draw(&mut self, positions: &[Vec3], [width, height]: [usize; 2]) -> Result<Vec<u8>> {
        let wanted = positions[0].with_y(LOOKING_HEIGHT);
        let eased = self.target.map_or(wanted, |target| target.lerp(wanted, FOLLOWING));
        let target = *self.target.insert(positions[0].move_towards(eased, FARTHEST));
        let (ahead, right) = (-EYE.normalize(), Vec3::Y.cross(EYE).normalize());
        let pixels = Pixmap::new(width as u32, height as u32).context("the frame's size is 0, or too large")?;
        let mut canvas =
            Canvas { pixels, eye: target + EYE, view: Mat3::from_cols(right, ahead.cross(right), ahead).transpose() };
        canvas.pixels.fill(Color::from_rgba8(246, 246, 242, 255));

        let (middle, far) = (target.round().with_y(0.0), REACH as f32);
        let across = |metre: i32| {
            [(Vec3::X, Vec3::Z), (Vec3::Z, Vec3::X)]
                .map(|(side, along)| [-far, far].map(|end| middle + side * metre as f32 + along * end))
        };
        canvas.draw((-REACH..=REACH).flat_map(across), GRID, 0.17);
        canvas.draw(
            self.path.windows(2).filter(|pair| pair[0].distance(middle) < 2.0 * far).map(|pair| [pair[0], pair[1]]),
            PATH,
            0.6,
        );

        let bone =
            |(joint, position): (&'a Joint, &Vec3)| Some((joint.name.as_str(), [positions[joint.parent?], *position]));
        let mut bones: Vec<_> = self.joints.iter().zip(positions).filter_map(bone).collect();
        canvas.draw(bones.iter().map(|(_, ends)| ends.map(|end| end.with_y(0.0))), SHADOW, 1.2);
        bones.sort_by(|(_, a), (_, b)| (a[0] + a[1]).dot(EYE).total_cmp(&(b[0] + b[1]).dot(EYE)));
        for (name, ends) in bones {
            let colour =
                SIDES.into_iter().find(|(side, _)| name.starts_with(side)).map_or(SHADOW, |(_, colour)| colour);
            canvas.draw([ends], colour, if name == "head" { 4.5 } else { 1.3 });
        }
        Ok(canvas
            .pixels
            .data()
            .as_chunks::<4>()
            .0
            .iter()
            .flat_map(|[red, green, blue, _]| [*red, *green, *blue])
            .collect())
    }
}
