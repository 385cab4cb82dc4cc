//! Push-T's keypoints as `gym-pusht` and LeRobot have them: the block's eight corners. The replay buffer's own nine
//! are other points, which that simulator does not give.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use lockstep_store::{Result, invalid};

use crate::import::recording::array::{Array, Data, Element, Kind};

/// In the block's own frame, in the simulator's order.
const CORNERS: [[f64; 2]; 8] =
    [[-60., 0.], [60., 0.], [60., 30.], [-60., 30.], [-15., 30.], [15., 30.], [15., 120.], [-15., 120.]];

pub fn names() -> Vec<String> {
    (0..CORNERS.len()).flat_map(|corner| ["x", "y"].map(|axis| format!("keypoint_{corner}_{axis}"))).collect()
}

/// `None` unless these are the arrays of Push-T.
pub fn corners(arrays: &BTreeMap<String, Arc<Array>>) -> Option<Array> {
    let of_shape = |path: &str, shape: &[usize]| arrays.get(path).filter(|array| array.row_shape() == shape);
    let state = of_shape("keypoint", &[9, 2]).and(of_shape("action", &[2])).and(of_shape("state", &[5]))?;
    Some(Array {
        name: state.name.clone(),
        shape: vec![state.rows(), 2 * CORNERS.len()],
        element: Element::number(Kind::Float, 8, false),
        chunk_rows: state.chunk_rows,
        data: Ok(Box::new(Corners(state.clone()))),
    })
}

/// Computed from the state: the agent's position, and the block's position and angle.
struct Corners(Arc<Array>);

impl Data for Corners {
    fn bytes(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let of_row = |&[_, _, x, y, angle]: &[f64; 5]| {
            let (sin, cos) = libm::sincos(angle);
            CORNERS.map(|[across, along]| [across * cos - along * sin + x, across * sin + along * cos + y])
        };
        Ok(self.0.numbers(rows)?.as_chunks().0.iter().flat_map(of_row).flatten().flat_map(f64::to_le_bytes).collect())
    }

    fn texts(&self, _: Range<usize>) -> Result<Vec<String>> {
        Err(invalid!("{} does not hold text", self.0.name))
    }
}
