//! Which of a recording's columns are the state, the action and touch.

use super::meta::Info;
use crate::{Error, Result, Touch};

/// State and action, in order of preference: FACT's layout, LeRobot's, and openpi's.
const PAIRS: [(&str, &str); 3] =
    [("observation.state_eef62", "action.eef62_absolute"), ("observation.state", "action"), ("state", "actions")];
const TOUCH_COLUMN: &str = "observation.tactile_force";
pub(super) const TOUCH: Touch = Touch { fingers: 10, channels: 6 };
pub(super) const TOUCH_WIDTH: usize = TOUCH.fingers * TOUCH.channels;

pub(super) struct Columns {
    pub state: &'static str,
    pub action: &'static str,
    pub touch: Option<&'static str>,
}

impl Columns {
    pub fn choose(info: &Info, warnings: &mut Vec<String>) -> Result<Columns> {
        let has = |name| info.features.contains_key(name);
        let Some((state, action)) = PAIRS.into_iter().find(|&(state, action)| has(state) && has(action)) else {
            let known: Vec<_> = info.features.keys().map(String::as_str).collect();
            return Err(Error::Invalid(format!(
                "the recording needs the features observation.state and action, but meta/info.json lists {}",
                known.join(", ")
            )));
        };
        let mut touch = None;
        if let Some(feature) = info.features.get(TOUCH_COLUMN) {
            if feature.shape.iter().copied().map(f64::from).product::<f64>() == TOUCH_WIDTH as f64 {
                touch = Some(TOUCH_COLUMN);
            } else {
                let shape = &feature.shape;
                warnings.push(format!("{TOUCH_COLUMN} is left out: its shape is {shape:?}, not [{TOUCH_WIDTH}]"));
            }
        }
        Ok(Columns { state, action, touch })
    }

    pub fn are_named_eef62(&self) -> bool {
        (self.state, self.action) == PAIRS[0]
    }
}
