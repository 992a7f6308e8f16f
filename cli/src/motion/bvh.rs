//! Biovision files, in metres and degrees.

use super::Joint;
use glam::{DMat3, Mat3, Vec3};
use std::io::{Result, Write};

/// Gives the joints in the order in which each frame lists them.
pub fn write_header(file: &mut impl Write, joints: &[Joint], frames: usize, fps: usize) -> Result<Vec<usize>> {
    let mut order = Vec::new();
    writeln!(file, "HIERARCHY")?;
    write_joint(file, joints, 0, "", &mut order)?;
    writeln!(file, "MOTION\nFrames: {frames}\nFrame Time: {:.7}", 1.0 / fps as f64).map(|()| order)
}

fn write_joint(
    file: &mut impl Write,
    joints: &[Joint],
    index: usize,
    indent: &str,
    order: &mut Vec<usize>,
) -> Result<()> {
    let (Joint { name, offset, .. }, inner) = (&joints[index], format!("{indent}\t"));
    let (kind, channels) = if index == 0 { ("ROOT", "6 Xposition Yposition Zposition") } else { ("JOINT", "3") };
    writeln!(file, "{indent}{kind} {name}\n{indent}{{\n{inner}OFFSET {:.7} {:.7} {:.7}", offset.x, offset.y, offset.z)?;
    writeln!(file, "{inner}CHANNELS {channels} Zrotation Xrotation Yrotation")?;
    order.push(index);
    let mut children = (0..joints.len()).filter(|child| joints[*child].parent == Some(index)).peekable();
    if children.peek().is_none() {
        writeln!(file, "{inner}End Site\n{inner}{{\n{inner}\tOFFSET 0.0 0.0 0.0\n{inner}}}")?;
    }
    children.try_for_each(|child| write_joint(file, joints, child, &inner, order))?;
    writeln!(file, "{indent}}}")
}

/// About Z, X and Y, with the rotation being their product in that order.
fn angles(rotation: DMat3) -> [f64; 3] {
    let r = |row: usize, column: usize| rotation.col(column)[row];
    let cosine = r(2, 0).hypot(r(2, 2));
    let y = if cosine > 1e-6 { (-r(2, 0)).atan2(r(2, 2)) } else { 0.0 };
    // Near a right angle about X, Y is known poorly. Z is read once that has been undone, so that it makes up for it.
    let turned = rotation * DMat3::from_rotation_y(-y).x_axis;
    [turned.y.atan2(turned.x), r(2, 1).atan2(cosine), y]
}

/// `rotations` are row-major.
pub fn write_frame(file: &mut impl Write, order: &[usize], root: Vec3, rotations: &[f32]) -> Result<()> {
    write!(file, "{:.6} {:.6} {:.6}", root.x, root.y, root.z)?;
    for joint in order {
        let [z, x, y] =
            angles(Mat3::from_cols_slice(&rotations[9 * joint..]).transpose().as_dmat3()).map(f64::to_degrees);
        write!(file, " {z:.5} {x:.5} {y:.5}")?;
    }
    writeln!(file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::f64::consts::FRAC_PI_2;

    #[test]
    fn angles_give_the_rotation_back_even_at_a_right_angle() {
        let compose =
            |[z, x, y]: [f64; 3]| DMat3::from_rotation_z(z) * DMat3::from_rotation_x(x) * DMat3::from_rotation_y(y);
        for x in [0.0, 0.4, -1.2, FRAC_PI_2, -FRAC_PI_2, FRAC_PI_2 - 1e-7, FRAC_PI_2 - 3e-6, 1e-4 - FRAC_PI_2] {
            for (z, y) in [(0.3, -2.9), (-3.0, 1.1), (1.7, 0.0)] {
                let rotation = compose([z, x, y]).as_mat3().as_dmat3();
                assert!(compose(angles(rotation)).abs_diff_eq(rotation, 2e-6), "{z} {x} {y}");
            }
        }
        assert_eq!(angles(compose([0.3, FRAC_PI_2, 0.5]))[2], 0.0);
    }
}
