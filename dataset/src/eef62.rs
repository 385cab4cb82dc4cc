//! EEF62: the left arm, then the right. Each is a position, two columns of a rotation matrix and 22 hand joints.

pub(crate) const WIDTH: usize = 2 * ARM;
pub(crate) const ARM: usize = POSE + JOINTS;
pub(crate) const POSE: usize = 9;
pub(crate) const JOINTS: usize = 22;

pub(crate) type Vector = [f32; 3];

#[derive(Clone, Copy)]
pub(crate) struct Pose {
    pub position: Vector,
    /// The columns of the rotation matrix.
    pub axes: [Vector; 3],
}

impl Pose {
    /// Reads the first nine numbers. The two columns need not be orthonormal.
    pub fn read(numbers: &[f32]) -> Pose {
        let [position, first, second] = [0, 3, 6].map(|at| [numbers[at], numbers[at + 1], numbers[at + 2]]);
        let x = unit(first);
        let y = unit(add(second, scale(x, -dot(second, x))));
        let z = [x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], x[0] * y[1] - x[1] * y[0]];
        Pose { position, axes: [x, y, z] }
    }

    pub fn write(&self, numbers: &mut [f32]) {
        numbers[..POSE].copy_from_slice([self.position, self.axes[0], self.axes[1]].as_flattened());
    }

    /// False if the two columns were zero or parallel.
    pub fn is_rotation(&self) -> bool {
        self.axes.iter().all(|&axis| (length(axis) - 1.0).abs() < 1e-3)
    }

    /// `target` as seen from this pose.
    pub fn relative(&self, target: &Pose) -> Pose {
        let inward = |vector| self.axes.map(|axis| dot(axis, vector));
        Pose { position: inward(sub(target.position, self.position)), axes: target.axes.map(inward) }
    }

    /// The inverse of [`Pose::relative`].
    pub fn absolute(&self, delta: &Pose) -> Pose {
        let [x, y, z] = self.axes;
        let outward = |v: Vector| add(add(scale(x, v[0]), scale(y, v[1])), scale(z, v[2]));
        Pose { position: add(self.position, outward(delta.position)), axes: delta.axes.map(outward) }
    }
}

/// Replaces each pose in `rows` by `change(that arm's pose in state, the pose)`. Hand joints stay as they are.
pub(crate) fn change_poses(state: &[f32], rows: &mut [f32], change: impl Fn(&Pose, &Pose) -> Pose) {
    let bases = [Pose::read(state), Pose::read(&state[ARM..])];
    for (arm, base) in rows.chunks_exact_mut(ARM).zip(bases.iter().cycle()) {
        change(base, &Pose::read(arm)).write(arm);
    }
}

/// Whether an arm's two columns are, as recorded, those of a rotation matrix. Joint angles will not be by chance.
pub(crate) fn is_orthonormal(arm: &[f32]) -> bool {
    let [x, y] = [3, 6].map(|at| [arm[at], arm[at + 1], arm[at + 2]]);
    [dot(x, x) - 1.0, dot(y, y) - 1.0, dot(x, y)].iter().all(|error| error.abs() < 0.05)
}

pub(crate) fn names() -> Vec<String> {
    let pose = ["x", "y", "z", "r00", "r10", "r20", "r01", "r11", "r21"].map(String::from);
    let arm: Vec<String> = pose.into_iter().chain((0..JOINTS).map(|joint| format!("hand_{joint}"))).collect();
    ["left", "right"].iter().flat_map(|side| arm.iter().map(move |name| format!("{side}_{name}"))).collect()
}

pub(crate) fn add(a: Vector, b: Vector) -> Vector {
    [a[0] + b[0], a[1] + b[1], a[2] + b[2]]
}

pub(crate) fn sub(a: Vector, b: Vector) -> Vector {
    [a[0] - b[0], a[1] - b[1], a[2] - b[2]]
}

pub(crate) fn scale(a: Vector, factor: f32) -> Vector {
    a.map(|x| x * factor)
}

pub(crate) fn length(a: Vector) -> f32 {
    dot(a, a).sqrt()
}

fn dot(a: Vector, b: Vector) -> f32 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

/// Stays finite for a zero vector, which a model can predict.
pub(crate) fn unit(a: Vector) -> Vector {
    scale(a, 1.0 / length(a).max(1e-4))
}
