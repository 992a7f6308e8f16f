//! From frames to joints. Y is up, and at heading 0 the body faces +Z.

use crate::inputs::checked_floats;
use crate::window::Root;
use glam::{DMat3, DVec3};
use rillet_sdk::{Context, Map, Result, Saved, Tensor, Value, plain, try_with_capacity};

/// The values of a frame.
pub const FRAME: usize = 138;
const JOINTS: usize = 22;

/// The neutral SMPL-H body: each joint's name, parent and offset in metres.
const BODY: [(&str, usize, [f64; 3]); JOINTS] = [
    ("pelvis", 0, [0.0, 0.0, 0.0]),
    ("left_hip", 0, [0.0695197, -0.0914062, -0.0068153]),
    ("right_hip", 0, [-0.0676705, -0.0905217, -0.0043198]),
    ("spine1", 0, [-0.0025329, 0.1089632, -0.0266963]),
    ("left_knee", 1, [0.0342765, -0.3751986, -0.0044958]),
    ("right_knee", 2, [-0.0382901, -0.3825690, -0.0088500]),
    ("spine2", 3, [0.0054870, 0.1351804, 0.0010925]),
    ("left_ankle", 4, [-0.0135957, -0.3979604, -0.0436933]),
    ("right_ankle", 5, [0.0157738, -0.3984147, -0.0423118]),
    ("spine3", 6, [0.0014570, 0.0529222, 0.0254246]),
    ("left_foot", 7, [0.0263581, -0.0557909, 0.1192884]),
    ("right_foot", 8, [-0.0253717, -0.0481440, 0.1233480]),
    ("neck", 9, [-0.0027784, 0.2138704, -0.0428570]),
    ("left_collar", 9, [0.0788447, 0.1217493, -0.0340896]),
    ("right_collar", 9, [-0.0817592, 0.1188328, -0.0386153]),
    ("head", 12, [0.0051518, 0.0649696, 0.0513490]),
    ("left_shoulder", 13, [0.0909769, 0.0304689, -0.0088682]),
    ("right_shoulder", 14, [-0.0960124, 0.0325512, -0.0091431]),
    ("left_elbow", 16, [0.2596122, -0.0127721, -0.0274564]),
    ("right_elbow", 17, [-0.2537420, -0.0133292, -0.0214010]),
    ("left_wrist", 18, [0.2492336, 0.0089860, -0.0011709]),
    ("right_wrist", 19, [-0.2552981, 0.0077723, -0.0055592]),
];

/// Where the bone ends beyond each joint that has no child: the toes, the crown and the fingers of an adult of this
/// height.
const TIPS: [(&str, [f64; 3]); 5] = [
    ("left_foot", [0.0, 0.0, 0.06]),
    ("right_foot", [0.0, 0.0, 0.06]),
    ("head", [0.0, 0.19, 0.0]),
    ("left_wrist", [0.17, 0.0, 0.0]),
    ("right_wrist", [-0.17, 0.0, 0.0]),
];

pub fn describe() -> Vec<Map> {
    let joint = |(index, (name, parent, offset)): (usize, (&str, usize, [f64; 3]))| {
        let tip = TIPS.iter().find(|(leaf, _)| *leaf == name).map(|(_, tip)| tip.to_vec());
        let joint = Map::new().with("name", name).with("parent", (index > 0).then_some(parent));
        joint.with("offset", offset.to_vec()).with("tip", tip)
    };
    BODY.into_iter().enumerate().map(joint).collect()
}

/// Where the root is, and which way it faces.
#[derive(Clone, Copy)]
pub struct Placement {
    heading: f64,
    ground: DVec3,
    /// The first frame's root row is ignored.
    started: bool,
}

impl Placement {
    /// From the option `start`.
    pub fn of(options: &Map) -> Self {
        let [x, z, heading] =
            ["x", "z", "heading"].map(|name| options.map("start").and_then(|start| start.float(name)).unwrap_or(0.0));
        Self { heading, ground: DVec3::new(x, 0.0, z), started: false }
    }

    pub fn save(&self) -> Value {
        plain(&(self.heading, self.ground.to_array(), self.started))
    }

    pub fn restore(state: Saved, name: &str) -> Result<Self> {
        state.plain(name).map(|(heading, ground, started)| Self { heading, ground: DVec3::from_array(ground), started })
    }

    pub fn advance(&mut self, root: Root) {
        if std::mem::replace(&mut self.started, true) {
            let [turn, x, z] = root.map(f64::from);
            self.heading += turn;
            self.ground += DMat3::from_rotation_y(self.heading) * DVec3::new(x, 0.0, z);
        }
    }
}

fn vector(values: &[f32]) -> DVec3 {
    DVec3::new(values[0].into(), values[1].into(), values[2].into())
}

/// A rotation from its 6D representation.
fn rotation(values: &[f32]) -> DMat3 {
    let unit = |vector: DVec3| vector / vector.length().max(1e-12);
    let x = unit(vector(values));
    let z = unit(x.cross(vector(&values[3..])));
    DMat3::from_cols(x, z.cross(x), z)
}

/// Each joint's offset from its parent.
pub struct Skeleton([DVec3; JOINTS]);

impl Skeleton {
    /// From the option `offsets`.
    pub fn of(context: &Context, options: &Map) -> Result<Self> {
        let Some(given) = options.tensor("offsets") else { return Ok(Self(BODY.map(|(.., offset)| offset.into()))) };
        given.check_floats("offsets", &[JOINTS, 3])?;
        checked_floats(context, "offsets", given)
            .map(|floats| floats.to_vec())
            .map(|values| Self(std::array::from_fn(|joint| vector(&values[3 * joint..]))))
    }

    pub fn save(&self) -> Value {
        plain(&self.0.map(|offset| offset.to_array()))
    }

    pub fn restore(state: Saved, name: &str) -> Result<Self> {
        state.plain(name).map(|offsets: [[f64; 3]; JOINTS]| Self(offsets.map(DVec3::from_array)))
    }

    /// Positions `[frames, joints, 3]`, and rotations from each parent `[frames, joints, 3, 3]`.
    pub fn poses<'a>(&self, frames: impl ExactSizeIterator<Item = (Placement, &'a [f32])>) -> Result<[Tensor; 2]> {
        let count = frames.len();
        let (mut joints, mut rotations) =
            (try_with_capacity(count * JOINTS * 3)?, try_with_capacity(count * JOINTS * 9)?);
        for (placement, frame) in frames {
            let facing = DMat3::from_rotation_y(placement.heading);
            let own: [DMat3; JOINTS] = std::array::from_fn(|joint| {
                if joint == 0 { facing * rotation(&frame[3..]) } else { rotation(&frame[6 * joint + 6..]) }
            });
            let mut world = vec![(own[0], placement.ground + facing * vector(&frame[9..]))];
            for (joint, (_, parent, _)) in BODY.into_iter().enumerate().skip(1) {
                let (turned, position) = world[parent];
                world.push((turned * own[joint], position + turned * self.0[joint]));
            }
            joints.extend(world.iter().flat_map(|(_, position)| position.as_vec3().to_array()));
            rotations.extend(own.iter().flat_map(|rotation| rotation.transpose().as_mat3().to_cols_array()));
        }
        Ok([Tensor::from_f32(joints, &[count, JOINTS, 3]), Tensor::from_f32(rotations, &[count, JOINTS, 3, 3])])
    }
}
