//! Which of a recording's features are the state, the action and touch.

use super::mapping::Doubts;
use super::options::ImportOptions;
use super::recording::Info;
use crate::error::require;
use crate::{Error, Result, Touch};

/// State and action in FACT's layout.
const EEF62: [&str; 2] = ["observation.state_eef62", "action.eef62_absolute"];
const TOUCH_COLUMN: &str = "observation.tactile_force";
/// A force and a torque, in three directions each.
const WRENCH: usize = 6;
const FINGERS: usize = 10;
const BOOKKEEPING: [&str; 5] = ["timestamp", "frame_index", "episode_index", "index", "task_index"];

pub(super) struct Columns {
    pub state: Vec<String>,
    pub action: Vec<String>,
    pub touch: Option<(String, Touch)>,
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
    pub fn choose(
        info: &Info,
        options: &ImportOptions,
        doubts: &mut Doubts,
        warnings: &mut Vec<String>,
    ) -> Result<Columns> {
        Ok(Columns {
            state: STATE.choose(info, &options.state_columns, doubts)?,
            action: ACTION.choose(info, &options.action_columns, doubts)?,
            touch: touch(info, options.touch_column.as_deref(), warnings)?,
        })
    }

    pub fn are_named_eef62(&self) -> bool {
        self.state == EEF62[..1] && self.action == EEF62[1..]
    }

    pub fn all(&self) -> impl Iterator<Item = &str> {
        self.state.iter().chain(&self.action).chain(self.touch.iter().map(|(name, _)| name)).map(String::as_str)
    }
}

impl Role {
    fn choose(&self, info: &Info, wanted: &Option<Vec<String>>, doubts: &mut Doubts) -> Result<Vec<String>> {
        let (Role { what, flag, .. }, known) = (self, numeric(info));
        if let Some(names) = wanted {
            require!(!names.is_empty(), "{flag} needs at least one of {}", known.join(", "));
            for (at, name) in names.iter().enumerate() {
                check_known(info, flag, name)?;
                require!(!names[..at].contains(name), "{flag} names {name} twice");
            }
            return Ok(names.clone());
        }
        let facts = EEF62.iter().all(|name| known.contains(name)).then_some(self.in_facts_layout);
        if let Some(name) = facts.into_iter().chain(self.standard).find(|name| known.contains(name)) {
            return Ok(vec![name.into()]);
        }
        let likely: Vec<&str> = known.iter().copied().filter(|name| (self.suits)(&name.to_lowercase())).collect();
        let described = known.iter().map(|&name| format!("{name} [{}]", info.features[name].width()));
        let (standard, described) = (self.standard[0], described.collect::<Vec<_>>().join(", "));
        doubts.add(format!("{what}: there is no {standard}; meta/info.json lists {described}"), flag, &likely);
        Ok(Vec::new())
    }
}

fn touch(info: &Info, wanted: Option<&str>, warnings: &mut Vec<String>) -> Result<Option<(String, Touch)>> {
    let name = wanted.unwrap_or(TOUCH_COLUMN);
    if name == "none" || (wanted.is_none() && !info.features.contains_key(name)) {
        return Ok(None);
    }
    check_known(info, "--touch-column", name)?;
    let (shape, width) = (info.features[name].shape(), info.features[name].width());
    if wanted.is_none() && width != FINGERS * WRENCH {
        warnings.push(format!("{name} is left out: its shape is {shape:?}, not [60]; --touch-column takes it anyway"));
        return Ok(None);
    }
    let channels = match shape[..] {
        [_, channels] if wanted.is_some() => channels,
        _ => WRENCH,
    };
    require!(
        width > 0 && width.is_multiple_of(channels),
        "--touch-column {name} has the shape {shape:?}; declare it in meta/info.json as [fingers, channels]"
    );
    Ok(Some((name.into(), Touch { fingers: width / channels, channels })))
}

/// Those that could be measurements.
pub(super) fn numeric(info: &Info) -> Vec<&str> {
    let names = info.features.iter().filter(|(_, feature)| feature.is_numeric()).map(|(name, _)| name.as_str());
    names.filter(|name| !BOOKKEEPING.contains(name)).collect()
}

fn check_known(info: &Info, flag: &str, name: &str) -> Result<()> {
    let known = numeric(info);
    if known.contains(&name) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{flag} {name} is not a numeric feature; meta/info.json lists {}", known.join(", "))))
}
