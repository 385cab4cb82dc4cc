//! One episode's rows, checked, at the recording's own rate.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use sha2::{Digest, Sha256};

use super::cells::{MAX_WIDTH, numbers, scalars};
use super::clock::{Clock, check_duration};
use super::episodes::Entry;
use super::tables::{Rows, TableFile};
use super::tasks::Tasks;
use crate::episode::Series;
use crate::error::require;
use crate::import::columns::Columns;
use crate::{Error, Result};

const TIMESTAMP: &str = "timestamp";
const FRAME: &str = "frame_index";
const TASK: &str = "task_index";
/// Differences and squares of values up to this are still finite in f32.
const MAX_MAGNITUDE: f64 = 1e18;

pub struct Table {
    pub file: Arc<TableFile>,
    /// Within the file.
    pub range: Range<usize>,
    pub state: Joined,
    pub action: Joined,
    pub touch: Option<Series<f32>>,
    /// The row of each 20 Hz step.
    pub grid: Vec<usize>,
    /// Why rows may be missing at the start or in the middle, as a clause about the rows.
    pub holes: Option<&'static str>,
    /// Each step at which a task begins, the first step among them.
    pub tasks: Vec<(usize, String)>,
    pub warnings: Vec<String>,
}

/// Features side by side.
pub struct Joined {
    pub series: Series<f32>,
    pub widths: Vec<usize>,
}

impl Table {
    pub fn read(rows: Rows, entry: &Entry, columns: &Columns, fps: f64, texts: &Tasks) -> Result<Table> {
        let Rows { file, range, mut warnings } = rows;
        let (key, rows) = (&file.sheet.key, range.len());
        check_duration(key, rows, rows as f64 / fps)?;
        let batch = file.sheet.read(&Vec::from_iter(columns.all().chain([TIMESTAMP, FRAME, TASK])), range.clone())?;

        let (state, action) = (join(key, &batch, &columns.state)?, join(key, &batch, &columns.action)?);
        let mut touch = None;
        if let Some((name, sensor)) = &columns.touch {
            let (series, wanted) = (finite(key, &batch, name)?, sensor.fingers * sensor.channels);
            require!(series.width == wanted, "{key} has {} numbers a row in {name}, not {wanted}", series.width);
            touch = Some(series);
        }
        let Clock { grid, holes, warnings: of_time } = Clock::new(key, rows, fps, scalars(key, &batch, TIMESTAMP)?)?;
        warnings.extend(of_time);
        // Nothing else depends on this column, so it may hold anything.
        let frames = scalars(key, &batch, FRAME).ok().flatten().unwrap_or_default();
        let is_counted = frames.iter().enumerate().all(|(row, &frame)| frame == row as f64);
        let holes = holes.or((!is_counted).then_some("whose frame_index does not count up from 0"));
        let counts =
            [("its length", entry.length.map(|length| length as f64)), ("its range of indices", entry.indices)];
        for (what, count) in counts {
            if let Some(count) = count.filter(|&count| count != rows as f64) {
                warnings.push(format!("{what} in meta/ counts {count} rows, but {key} has {rows}, and they are taken"));
            }
        }
        let tasks = tasks(scalars(key, &batch, TASK)?, &grid, entry, texts, &mut warnings);
        Ok(Table { file, range, state, action, touch, grid, holes, tasks, warnings })
    }

    pub fn key(&self) -> &str {
        &self.file.sheet.key
    }

    pub fn rows(&self) -> usize {
        self.range.len()
    }

    /// The text of each of its `tasks`.
    pub fn texts(&self) -> Vec<String> {
        self.tasks.iter().map(|(_, task)| task.clone()).collect()
    }

    /// The same for the same episode, whatever its index and whichever version of LeRobot holds it.
    pub fn origin(&self) -> String {
        let mut hash = Sha256::new();
        for series in [&self.state.series, &self.action.series].into_iter().chain(&self.touch) {
            hash.update(bytemuck::cast_slice(&series.values));
        }
        hex::encode(&hash.finalize()[..8])
    }
}

fn join(key: &str, batch: &RecordBatch, names: &[String]) -> Result<Joined> {
    let parts = names.iter().map(|name| finite(key, batch, name)).collect::<Result<Vec<_>>>()?;
    let widths: Vec<usize> = parts.iter().map(|part| part.width).collect();
    let mut series = Series::new(widths.iter().sum());
    require!(series.width <= MAX_WIDTH, "{key} has more than {MAX_WIDTH} values a row in {}", names.join(", "));
    for row in 0..batch.num_rows() {
        parts.iter().for_each(|part| series.values.extend_from_slice(part.row(row)));
    }
    Ok(Joined { series, widths })
}

fn finite(key: &str, batch: &RecordBatch, name: &str) -> Result<Series<f32>> {
    let missing = || Error::Invalid(format!("{key} has no column {name}, which meta/info.json declares"));
    let Series { width, values } = numbers(key, batch, name)?.ok_or_else(missing)?;
    if let Some(at) = values.iter().position(|value| value.is_nan() || value.abs() > MAX_MAGNITUDE) {
        let (value, row, column) = (values[at], at / width, at % width);
        return Err(Error::Invalid(format!("{key} has {value:e} in {name}[{column}] at row {row}; correct it")));
    }
    Ok(Series { width, values: values.into_iter().map(|value| value as f32).collect() })
}

/// A row without a known task has the episode's.
fn tasks(
    indices: Option<Vec<f64>>,
    grid: &[usize],
    entry: &Entry,
    texts: &Tasks,
    warnings: &mut Vec<String>,
) -> Vec<(usize, String)> {
    let listed = entry.tasks.join("; ");
    let Some(indices) = indices.filter(|_| !texts.is_empty()) else { return vec![(0, listed)] };
    let text = |index: f64| texts.get(&(index as u64)).filter(|_| index >= 0.0);
    if let Some(index) = indices.iter().find(|&&index| text(index).is_none()) {
        warnings.push(format!("its {TASK} {index} is not among the tasks in meta/, so the episode's tasks are taken"));
    }
    let mut tasks: Vec<_> = grid.iter().map(|&row| text(indices[row]).unwrap_or(&listed)).enumerate().collect();
    tasks.dedup_by_key(|&mut (_, task)| task);
    tasks.into_iter().map(|(step, task)| (step, task.clone())).collect()
}
