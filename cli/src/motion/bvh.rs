//! Biovision files, in metres and degrees.

use super::Joint;
use glam::{DMat3, DVec3, Mat3, Vec3};
use std::f64::consts::{PI, TAU};
use std::io::{Result, Write};

/// The frames of a file whose header has been written.
pub struct Frames {
    /// The joints in the order in which a frame lists them, each with its latest angles.
    channels: Vec<(usize, DVec3)>,
}

pub fn write_header(file: &mut impl Write, joints: &[Joint], frames: usize, fps: usize) -> Result<Frames> {
    let mut order = Vec::new();
    writeln!(file, "HIERARCHY")?;
    write_joint(file, joints, 0, "", &mut order)?;
    writeln!(file, "MOTION\nFrames: {frames}\nFrame Time: {:.7}", 1.0 / fps as f64)?;
    Ok(Frames { channels: order.into_iter().map(|joint| (joint, DVec3::ZERO)).collect() })
}

fn write_joint(
    file: &mut impl Write,
    joints: &[Joint],
    index: usize,
    indent: &str,
    order: &mut Vec<usize>,
) -> Result<()> {
    let (Joint { name, offset, tip, .. }, inner) = (&joints[index], format!("{indent}\t"));
    let (kind, channels) = if index == 0 { ("ROOT", "6 Xposition Yposition Zposition") } else { ("JOINT", "3") };
    writeln!(file, "{indent}{kind} {name}\n{indent}{{\n{inner}OFFSET {:.7} {:.7} {:.7}", offset.x, offset.y, offset.z)?;
    writeln!(file, "{inner}CHANNELS {channels} Zrotation Xrotation Yrotation")?;
    order.push(index);
    let mut children = (0..joints.len()).filter(|child| joints[*child].parent == Some(index)).peekable();
    if children.peek().is_none() {
        writeln!(
            file,
            "{inner}End Site\n{inner}{{\n{inner}\tOFFSET {:.7} {:.7} {:.7}\n{inner}}}",
            tip.x, tip.y, tip.z
        )?;
    }
    children.try_for_each(|child| write_joint(file, joints, child, &inner, order))?;
    writeln!(file, "{indent}}}")
}

/// The ZXY Euler angles of a rotation. Of all such angles they are the nearest to `last`,
/// since programs that resample or blend a file interpolate each channel.
fn angles(rotation: DMat3, last: DVec3) -> DVec3 {
    let r = |row: usize, column: usize| rotation.col(column)[row];
    let cosine = r(2, 0).hypot(r(2, 2));
    let y = if cosine > 1e-6 { (-r(2, 0)).atan2(r(2, 2)) } else { last.z };
    // Near a right angle about X, Y is known poorly. Z is read once that has been undone, so that it makes up for it.
    let turned = rotation * DMat3::from_rotation_y(-y).x_axis;
    let (z, x) = (turned.y.atan2(turned.x), r(2, 1).atan2(cosine));
    let [one, other] =
        [DVec3::new(z, x, y), DVec3::new(z + PI, PI - x, y + PI)].map(|own| own + TAU * ((last - own) / TAU).round());
    if one.distance(last) <= other.distance(last) { one } else { other }
}

impl Frames {
    /// `rotations` are row-major.
    pub fn write(&mut self, file: &mut impl Write, root: Vec3, rotations: &[f32]) -> Result<()> {
        write!(file, "{:.6} {:.6} {:.6}", root.x, root.y, root.z)?;
        for (joint, last) in &mut self.channels {
            *last = angles(Mat3::from_cols_slice(&rotations[9 * *joint..]).transpose().as_dmat3(), *last);
            let [z, x, y] = last.to_array().map(f64::to_degrees);
            write!(file, " {z:.5} {x:.5} {y:.5}")?;
        }
        writeln!(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::f64::consts::FRAC_PI_2;

    /// The rotation of some Euler angles, rounded to f32 as a model's is.
    fn compose(angles: DVec3) -> DMat3 {
        let [z, x, y] = angles.to_array();
        (DMat3::from_rotation_z(z) * DMat3::from_rotation_x(x) * DMat3::from_rotation_y(y)).as_mat3().as_dmat3()
    }

    #[test]
    fn angles_give_the_rotation_back_even_at_a_right_angle() {
        for x in [0.0, 0.4, -1.2, FRAC_PI_2, -FRAC_PI_2, FRAC_PI_2 - 1e-7, FRAC_PI_2 - 3e-6, 1e-4 - FRAC_PI_2] {
            for (z, y) in [(0.3, -2.9), (-3.0, 1.1), (1.7, 0.0)] {
                let rotation = compose(DVec3::new(z, x, y));
                for last in [DVec3::ZERO, DVec3::new(9.0, -3.0, 2.0)] {
                    assert!(compose(angles(rotation, last)).abs_diff_eq(rotation, 4e-6), "{z} {x} {y}");
                }
            }
        }
    }

    #[test]
    fn angles_follow_whole_turns_and_somersaults() {
        for step in [DVec3::new(0.0, 0.0, 0.2), DVec3::new(0.0, PI / 16.0, 0.0), DVec3::new(-0.1, 0.17, 0.05)] {
            let mut last = DVec3::ZERO;
            for frame in 0..100 {
                let meant = DVec3::new(0.3, 0.0, 0.5) + f64::from(frame) * step;
                last = angles(compose(meant), last);
                assert!(last.abs_diff_eq(meant, 1e-3), "{last} for {meant}");
            }
        }
    }
}
