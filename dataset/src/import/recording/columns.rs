//! Which of a recording's features are the state, the action, touch and the task.

use lockstep_store::{Result, require};
use serde::Serialize;

use super::info::Info;
use super::pick::Pick;
use super::pick_lists;
use crate::import::ambiguities::Ambiguities;
use crate::import::options::ImportOptions;
use crate::names::canonical;
use crate::robot::{Robot, Touch};

/// State and action in FACT's layout.
const EEF62: [&str; 2] = ["observation.state_eef62", "action.eef62_absolute"];
pub const ENVIRONMENT: &str = "observation.environment_state";
pub const TIMESTAMP: &str = "timestamp";
const TOUCH_COLUMN: &str = "observation.tactile_force";
/// A force and a torque, in three directions each.
const WRENCH: usize = 6;
const FINGERS: usize = 10;

#[derive(Serialize)]
pub struct Columns {
    pub state: Vec<Pick>,
    pub environment: Option<Pick>,
    pub action: Vec<Pick>,
    pub touch: Option<(String, Touch)>,
    pub task: TaskSource,
}

/// Where each row's task comes from.
#[derive(Serialize)]
pub enum TaskSource {
    /// LeRobot's `task_index`, or its list of episodes.
    Recorded,
    /// The user's text.
    Given(String),
    /// A column or an attribute of text, or a column of indices into LeRobot's tasks.
    Column(String),
}

struct Role {
    what: &'static str,
    flag: &'static str,
    in_facts_layout: &'static str,
    /// LeRobot's name, then openpi's.
    standard: [&'static str; 2],
    /// Whether a name in lower case may be a part of it.
    suits: fn(&str) -> bool,
}

const STATE: Role = Role {
    what: "state",
    flag: "--state-columns",
    in_facts_layout: EEF62[0],
    standard: ["observation.state", "state"],
    suits: |name| {
        !name.contains("action") && ["state", "pos", "proprio", "joint", "gripper"].iter().any(|w| name.contains(w))
    },
};

const ACTION: Role = Role {
    what: "action",
    flag: "--action-columns",
    in_facts_layout: EEF62[1],
    standard: ["action", "actions"],
    suits: |name| name.contains("action"),
};

impl Columns {
    /// `base` is the robot of the dataset to append to.
    pub fn choose(
        info: &Info,
        options: &ImportOptions,
        base: Option<&Robot>,
        open: &mut Ambiguities,
    ) -> Result<Columns> {
        let layout = info.layout.as_ref();
        let state = STATE.choose(info, &options.state_columns, layout.map_or(&[], |of| &of.state), open)?;
        let is_free = |name: &&str| {
            info.numeric_features().contains(name)
                && state.iter().all(|pick| pick.feature != *name)
                && base.is_none_or(|base| base.environment_columns > 0)
        };
        let environment = match options.environment_column.as_deref() {
            Some("none") => None,
            Some(name) => Some(check_known(info, "--environment-column", name).map(|()| Pick::whole(name))?),
            None => layout.map_or(Some(ENVIRONMENT), |of| of.environment).filter(is_free).map(Pick::whole),
        };
        let action = ACTION.choose(info, &options.action_columns, layout.map_or(&[], |of| &of.action), open)?;
        let touch = touch(info, options.touch_column.as_deref(), base, open)?;
        let task = match (&options.task, options.task_column.as_deref().or(layout.and_then(|of| of.task))) {
            (Some(text), _) => TaskSource::Given(canonical(text)),
            (None, Some(name)) => TaskSource::Column(name.trim_start_matches('/').into()),
            (None, None) => TaskSource::Recorded,
        };
        Ok(Columns { state, environment, action, touch, task })
    }

    pub fn are_named_eef62(&self) -> bool {
        self.state == [Pick::whole(EEF62[0])] && self.action == [Pick::whole(EEF62[1])]
    }

    pub fn all(&self) -> impl Iterator<Item = &str> {
        let picks = self.state.iter().chain(&self.environment).chain(&self.action);
        picks.map(|pick| pick.feature.as_str()).chain(self.touch.iter().map(|(name, _)| name.as_str()))
    }
}

impl Role {
    /// `usual` is what the recording's maker takes, if that is known.
    fn choose(
        &self,
        info: &Info,
        wanted: &Option<Vec<String>>,
        usual: &[Pick],
        open: &mut Ambiguities,
    ) -> Result<Vec<Pick>> {
        let Role { what, flag, .. } = self;
        let known = info.numeric_features();
        let facts = EEF62.iter().all(|name| known.contains(name)).then_some(self.in_facts_layout);
        let standard = facts.into_iter().chain(self.standard).find(|name| known.contains(name));
        let standard = if let [pick] = usual { Some(pick.feature.as_str()) } else { standard };
        let suits = |name: &&str| *name != ENVIRONMENT && (self.suits)(&name.to_lowercase());
        let likely: Vec<&str> = known.iter().copied().filter(suits).collect();
        if let Some(items) = wanted {
            return pick_lists::parse(info, flag, items, standard, &likely);
        }
        if !usual.is_empty() {
            return Ok(usual.to_vec());
        }
        if let Some(name) = standard {
            return Ok(vec![Pick::whole(name)]);
        }
        let described = known.iter().map(|&name| format!("{name} [{}]", info.features[name].width()));
        let standard = self.standard[usize::from(info.layout.is_some())];
        let described = described.collect::<Vec<_>>().join(", ");
        open.add(format!("{what}: there is no {standard}; {} lists {described}", info.origin()), flag, &likely);
        Ok(Vec::new())
    }
}

fn touch(
    info: &Info,
    wanted: Option<&str>,
    base: Option<&Robot>,
    open: &mut Ambiguities,
) -> Result<Option<(String, Touch)>> {
    let name = wanted.unwrap_or(TOUCH_COLUMN);
    if name == "none" || (wanted.is_none() && !info.features.contains_key(name)) {
        return Ok(None);
    }
    check_known(info, "--touch-column", name)?;
    let (shape, width) = (info.features[name].shape(), info.features[name].width());
    let axes = Vec::from_iter(shape.iter().copied().filter(|&length| length > 1));
    let channels = match (&axes[..], &shape[..]) {
        // Hands, fingers and channels.
        ([2, 5, WRENCH], _) => WRENCH,
        ([fingers, _, ..], _) => width / fingers,
        (_, &[_, channels]) if wanted.is_some() => channels,
        _ if wanted.is_some() || width == FINGERS * WRENCH => WRENCH,
        _ => {
            let problem = format!("{name} is left out: its shape is {shape:?}, not [60]");
            open.warnings.push(format!("{problem}; --touch-column takes it anyway"));
            return Ok(None);
        }
    };
    require!(
        width > 0 && width.is_multiple_of(channels),
        "--touch-column {name} has the shape {shape:?}; declare it in {} as [fingers, channels]",
        info.origin()
    );
    let sensor = match base.map(|base| base.touch) {
        Some(None) if wanted.is_none() && width != FINGERS * WRENCH => return Ok(None),
        Some(Some(earlier)) if earlier.fingers * earlier.channels == width => earlier,
        _ => Touch { fingers: width / channels, channels },
    };
    Ok(Some((name.into(), sensor)))
}

fn check_known(info: &Info, flag: &str, name: &str) -> Result<()> {
    let known = info.numeric_features();
    require!(
        known.contains(&name),
        "{flag} {name} is not a numeric feature; {} lists {}",
        info.origin(),
        known.join(", ")
    );
    Ok(())
}
