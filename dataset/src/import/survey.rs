//! A quick look at every episode: which are usable, and what robot they show.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::columns::TOUCH;
use super::convert::require_frames;
use super::meta::Entry;
use super::or_skipped;
use super::source::Source;
use super::table::Table;
use crate::eef62::{self, ARM, Pose};
use crate::error::require;
use crate::{ActionKind, Error, Result, Robot, Skipped};

pub(super) struct Survey<'a> {
    /// `None` if no episode could be read.
    pub robot: Option<Robot>,
    pub usable: Vec<&'a Entry>,
    pub skipped: Vec<Skipped>,
}

/// What is kept of a table until its episode is converted.
struct Facts {
    key: String,
    /// Of the state and of the action.
    widths: [usize; 2],
    looks_like_eef62: bool,
    /// The first row that, read as EEF62, has no rotation.
    row_without_rotation: Option<usize>,
}

pub(super) fn survey<'a>(
    source: &'a Source,
    actions: Option<ActionKind>,
    warnings: &mut Vec<String>,
) -> Result<Survey<'a>> {
    let entries = &source.meta.episodes;
    let looks = entries.par_iter().map(|entry| or_skipped(entry, look_at(source, entry)));
    let looks: Vec<_> = looks.collect::<Result<_>>()?;
    let robot = describe(source, &looks.iter().flatten().collect::<Vec<_>>(), actions, warnings)?;

    let mut survey = Survey { robot, usable: Vec::new(), skipped: Vec::new() };
    for (entry, look) in entries.iter().zip(looks) {
        let verdict = match (look, &survey.robot) {
            (Ok(facts), Some(robot)) => or_skipped(entry, facts.check(robot))?,
            (look, _) => look.map(drop),
        };
        match verdict {
            Ok(()) => survey.usable.push(entry),
            Err(skipped) => survey.skipped.push(skipped),
        }
    }
    Ok(survey)
}

fn look_at(source: &Source, entry: &Entry) -> Result<Facts> {
    let table = source.table(entry.id)?;
    for camera in &source.cameras {
        let key = source.find_video(entry.id, camera)?;
        // A video in a bucket is not worth downloading twice.
        if let Some(path) = source.store.local_path(&key) {
            require_frames(&key, source.ffmpeg.count_frames(&key, &path)?, table.rows())?;
        }
    }
    let widths = [table.state.width, table.action.width];
    let wide_enough = widths == [eef62::WIDTH; 2];
    let first_row_not = |good: fn(&[f32]) -> bool| (0..table.rows()).find(|&row| !arms(&table, row).all(good));
    Ok(Facts {
        widths,
        looks_like_eef62: wide_enough && first_row_not(eef62::is_orthonormal).is_none(),
        row_without_rotation: wide_enough.then(|| first_row_not(|arm| Pose::read(arm).is_rotation())).flatten(),
        key: table.key,
    })
}

fn arms(table: &Table, row: usize) -> impl Iterator<Item = &[f32]> {
    table.state.row(row).chunks(ARM).chain(table.action.row(row).chunks(ARM))
}

impl Facts {
    fn check(&self, robot: &Robot) -> Result<()> {
        let (key, widths, usual) = (&self.key, self.widths, [robot.state_names.len(), robot.action_names.len()]);
        require!(widths == usual, "{key} has {widths:?} state and action columns, but most episodes have {usual:?}");
        if let (ActionKind::Eef62, Some(row)) = (robot.actions, self.row_without_rotation) {
            return Err(Error::Invalid(format!(
                "{key} has an EEF62 pose without a rotation at row {row}; correct it, or use --actions absolute"
            )));
        }
        Ok(())
    }
}

/// The tables count for more than the shapes in `meta/info.json`.
fn describe(
    source: &Source,
    facts: &[&Facts],
    actions: Option<ActionKind>,
    warnings: &mut Vec<String>,
) -> Result<Option<Robot>> {
    let mut votes = BTreeMap::new();
    facts.iter().for_each(|facts| *votes.entry(facts.widths).or_insert(0) += 1);
    let Some(([state, action], _)) = votes.into_iter().max_by_key(|&(_, count)| count) else { return Ok(None) };

    let (columns, wide_enough) = (&source.columns, [state, action] == [eef62::WIDTH; 2]);
    let is_eef62 = columns.are_named_eef62() || (wide_enough && facts.iter().any(|facts| facts.looks_like_eef62));
    if wide_enough && !is_eef62 && actions.is_none() {
        warnings.push("state and action have 62 columns but not EEF62's rotations, so actions stay as recorded".into());
    }
    let actions = actions.unwrap_or(if is_eef62 { ActionKind::Eef62 } else { ActionKind::Absolute });
    let widths = format!("{} has {state} columns and {} has {action}", columns.state, columns.action);
    require!(actions != ActionKind::Eef62 || wide_enough, "EEF62 has 62 columns, but {widths}; use --actions absolute");
    require!(
        actions != ActionKind::Delta || state == action,
        "--actions delta subtracts the state from the action, but {widths}; use absolute or velocity"
    );

    let names = |column: &str, width: usize| match source.meta.info.features[column].names() {
        names if names.len() == width => names,
        _ if actions == ActionKind::Eef62 => eef62::names(),
        _ => (0..width).map(|index| format!("{column}[{index}]")).collect(),
    };
    let action_names = names(columns.action, action);
    Ok(Some(Robot {
        name: source.meta.info.robot_type.clone().unwrap_or("unknown".into()),
        state_names: names(columns.state, state),
        grippers: (0..action).filter(|&column| action_names[column].to_lowercase().contains("gripper")).collect(),
        action_names,
        actions,
        touch: columns.touch.map(|_| TOUCH),
        cameras: source.cameras.clone(),
    }))
}
