//! What robot a recording shows. Every part of an import must agree on that, so the first few episodes decide.

use std::collections::BTreeMap;

use super::recording::{Joined, Table};
use super::source::Source;
use super::{or_skipped, unusable};
use crate::eef62::{self, ARM, Pose};
use crate::error::require;
use crate::{ActionKind, Error, Result, Robot};

const PROBED: usize = 16;

/// Of each feature of the state, and of the action. The tables count for more than the shapes in `meta/info.json`.
type Widths = [Vec<usize>; 2];

pub(super) struct Probe {
    pub robot: Robot,
    pub warnings: Vec<String>,
    widths: Widths,
}

impl Probe {
    pub fn of(source: &Source, actions: Option<ActionKind>) -> Result<Probe> {
        let (mut votes, mut looks_like_eef62, mut skipped) = (BTreeMap::new(), false, Vec::new());
        for entry in &source.entries {
            match or_skipped(entry.id, source.table(entry))? {
                Ok(table) => {
                    *votes.entry(widths(&table)).or_insert(0) += 1;
                    looks_like_eef62 |=
                        is_wide_enough(&widths(&table)) && first_row_not(&table, eef62::is_orthonormal).is_none();
                }
                Err(skip) => skipped.push(skip),
            }
            if votes.values().sum::<usize>() == PROBED {
                break;
            }
        }
        let most = votes.into_iter().max_by_key(|&(_, count)| count);
        let (widths, _) = most.ok_or_else(|| unusable(source, &skipped, false))?;

        let (columns, wide_enough, mut warnings) = (&source.columns, is_wide_enough(&widths), Vec::new());
        let kind = match actions {
            Some(kind) => kind,
            None if looks_like_eef62 || columns.are_named_eef62() => ActionKind::Eef62,
            None => ActionKind::Absolute,
        };
        let [state, action] = widths.each_ref().map(|parts| parts.iter().sum::<usize>());
        let sizes =
            format!("{} has {state} columns and {} has {action}", columns.state.join("+"), columns.action.join("+"));
        require!(kind != ActionKind::Eef62 || wide_enough, "EEF62 has 62 columns, but {sizes}; use --actions absolute");
        require!(
            kind != ActionKind::Delta || state == action,
            "--actions delta subtracts the state from the action, but {sizes}; use absolute or velocity"
        );
        if wide_enough && !looks_like_eef62 && (actions.is_none() || kind == ActionKind::Eef62) {
            let so =
                if kind == ActionKind::Eef62 { "which are made orthonormal" } else { "so actions stay as recorded" };
            warnings.push(format!("state and action have 62 columns but not EEF62's rotations, {so}"));
        }

        let action_names = names(source, &columns.action, &widths[1], kind);
        let robot = Robot {
            name: source.info.robot_type.clone().unwrap_or("unknown".into()),
            state_names: names(source, &columns.state, &widths[0], kind),
            grippers: (0..action).filter(|&column| action_names[column].to_lowercase().contains("gripper")).collect(),
            action_names,
            actions: kind,
            touch: columns.touch.as_ref().map(|&(_, touch)| touch),
            cameras: source.cameras.clone(),
        };
        Ok(Probe { robot, warnings, widths })
    }

    /// Whether a table is of this robot.
    pub fn check(&self, table: &Table) -> Result<()> {
        let (key, [own, usual]) = (table.key(), [widths(table), self.widths.clone()].map(|widths| widths.concat()));
        require!(own == usual, "{key} has {own:?} state and action columns, but most episodes have {usual:?}");
        if self.robot.actions == ActionKind::Eef62
            && let Some(row) = first_row_not(table, |arm| Pose::read(arm).is_rotation())
        {
            return Err(Error::Invalid(format!(
                "{key} has an EEF62 pose without a rotation at row {row}; correct it, or use --actions absolute"
            )));
        }
        Ok(())
    }
}

fn widths(table: &Table) -> Widths {
    [&table.state, &table.action].map(|Joined { widths, .. }| widths.clone())
}

fn is_wide_enough(widths: &Widths) -> bool {
    widths.iter().all(|parts| parts.iter().sum::<usize>() == eef62::WIDTH)
}

fn first_row_not(table: &Table, good: fn(&[f32]) -> bool) -> Option<usize> {
    let arms = |row| table.state.series.row(row).chunks(ARM).chain(table.action.series.row(row).chunks(ARM));
    (0..table.rows()).find(|&row| !arms(row).all(good))
}

fn names(source: &Source, features: &[String], widths: &[usize], kind: ActionKind) -> Vec<String> {
    let of_feature = |(feature, &width): (&String, &usize)| match source.info.features[feature].names() {
        names if names.len() == width && features.len() == 1 => names,
        names if names.len() == width => names.iter().map(|name| format!("{feature}.{name}")).collect(),
        _ if kind == ActionKind::Eef62 && features.len() == 1 => eef62::names(),
        _ => (0..width).map(|index| format!("{feature}[{index}]")).collect(),
    };
    features.iter().zip(widths).flat_map(of_feature).collect()
}
