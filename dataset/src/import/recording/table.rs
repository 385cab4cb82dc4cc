//! One episode's rows, checked, and the frames that they become.

use std::ops::Range;

use arrow_array::RecordBatch;
use lockstep_store::{Result, invalid, require};
use sha2::{Digest, Sha256};

use super::columns::{Columns, TIMESTAMP, TaskSource};
use super::episodes::Entry;
use super::parquet_table::{MAX_WIDTH, numbers, scalars, texts_at};
use super::pick::Pick;
use super::resampling::{Clock, Quantity, Resampling, Timing, check_duration};
use super::tables::{Rows, TableSource};
use super::tasks::Tasks;
use crate::episode::{Motion, Series};
use crate::import::activity::active_frames;
use crate::names::canonical;

const FRAME: &str = "frame_index";
const TASK: &str = "task_index";
/// Differences and squares of values up to this are still finite in f32.
const MAX_MAGNITUDE: f64 = 1e18;

/// An episode's rows, and why some may be missing, as a clause about them.
pub type RowCount = (usize, Option<&'static str>);

pub struct Table {
    pub file: TableSource,
    /// The episode's rows within the file.
    pub range: Range<usize>,
    pub state: Joined,
    pub action: Joined,
    pub touch: Option<Series<f32>>,
    /// Rows a second, by its timestamps.
    pub recorded_hz: f64,
    resampling: Resampling,
    /// The frames that trimming leaves.
    pub kept: Range<usize>,
    /// The row of each of those.
    pub grid: Vec<usize>,
    /// Why rows may be missing at the start or in the middle, as a clause about the rows.
    holes: Option<&'static str>,
    /// Each frame at which a task begins, the first frame among them.
    pub tasks: Vec<(usize, String)>,
    pub warnings: Vec<String>,
}

/// Features side by side.
pub struct Joined {
    pub series: Series<f32>,
    /// The width of each feature as a whole.
    pub widths: Vec<usize>,
}

/// What is kept of a table until its episode is converted.
pub struct Usable<'a> {
    pub entry: &'a Entry,
    pub tasks: Vec<String>,
    pub steps: usize,
    pub warnings: Vec<String>,
    pub row_count: RowCount,
    /// Each needed camera's place, and its video.
    pub videos: Vec<(usize, String)>,
}

impl Table {
    pub fn read(
        rows: Rows,
        entry: &Entry,
        columns: &Columns,
        fps: f64,
        timing: &Timing,
        texts: &Tasks,
    ) -> Result<Table> {
        let Rows { file, range, mut warnings } = rows;
        let (key, rows) = (file.key(), range.len());
        check_duration(key, rows, rows as f64 / fps)?;
        let task = if let TaskSource::Column(name) = &columns.task { name } else { TASK };
        let batch = file.read(&Vec::from_iter(columns.all().chain([TIMESTAMP, FRAME, task])), range.clone())?;

        let state = join(key, &batch, &Vec::from_iter(columns.state.iter().chain(&columns.environment)))?;
        let action = join(key, &batch, &Vec::from_iter(&columns.action))?;
        let mut touch = None;
        if let Some((name, sensor)) = &columns.touch {
            let series = finite(key, &batch, &Pick::whole(name))?.0;
            let wanted = sensor.fingers * sensor.channels;
            require!(series.width == wanted, "{key} has {} numbers a row in {name}, not {wanted}", series.width);
            touch = Some(series);
        }
        let mut clock = Clock::new(key, rows, fps, scalars(key, &batch, TIMESTAMP)?)?;
        warnings.append(&mut clock.warnings);
        let resampling = Resampling::new(&clock, timing);
        let idle = || invalid!("nothing moves in {key}, so --trim-idle would leave none of it");
        let kept = match timing.trims_idle {
            true => while_active(&state.series, &action.series, timing, &resampling.grid).ok_or_else(idle)?,
            false => 0..resampling.grid.len(),
        };
        let grid = resampling.grid[kept.clone()].to_vec();
        // Nothing else depends on this column, so it may hold anything.
        let frames = scalars(key, &batch, FRAME).ok().flatten().unwrap_or_default();
        let is_counted = frames.iter().enumerate().all(|(row, &frame)| frame == row as f64);
        let holes = clock.holes.or((!is_counted).then_some("whose frame_index does not count up from 0"));
        let length = entry.length.map(|length| length as f64);
        for (what, count) in [("its length", length), ("its range of indices", entry.indices)] {
            if let Some(count) = count.filter(|&count| count != rows as f64) {
                warnings.push(format!("{what} in meta/ counts {count} rows, but {key} has {rows}, and they are taken"));
            }
        }
        let is_index = numbers(key, &batch, task).is_ok_and(|indices| indices.is_some()) && !texts.is_empty();
        let tasks = match &columns.task {
            TaskSource::Given(text) => vec![(0, text.clone())],
            TaskSource::Column(name) if !is_index => written_tasks(key, &batch, name, &grid)?,
            _ => indexed_tasks(task, scalars(key, &batch, task)?, &grid, entry, texts, &mut warnings),
        };
        let recorded_hz = clock.rate;
        Ok(Table { file, range, state, action, touch, recorded_hz, resampling, kept, grid, holes, tasks, warnings })
    }

    /// How many frames it has before trimming.
    pub fn untrimmed_frames(&self) -> usize {
        self.resampling.grid.len()
    }

    /// The recorded values, with one row for each frame.
    pub fn motion(&self, timing: &Timing) -> Motion {
        let held = |series: &Series<f32>| series.select(self.grid.iter().copied());
        let actions = self.resampling.actions(&self.action.series, &timing.quantities);
        let action = actions.select(self.kept.clone());
        Motion { state: held(&self.state.series), action, touch: self.touch.as_ref().map(held) }
    }

    pub fn key(&self) -> &str {
        self.file.key()
    }

    pub fn rows(&self) -> usize {
        self.range.len()
    }

    pub fn row_count(&self) -> RowCount {
        (self.rows(), self.holes)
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

/// `None` if nothing moves.
fn while_active(state: &Series<f32>, action: &Series<f32>, timing: &Timing, grid: &[usize]) -> Option<Range<usize>> {
    let is_rate = |column: usize| matches!(timing.quantities[column], Some(Quantity::Step | Quantity::Velocity));
    let states = (0..state.width).map(|column| (state.column(column), false));
    let actions = (0..action.width).map(|column| (action.column(column), is_rate(column)));
    let rows = active_frames(states.chain(actions).collect())?;
    let last = grid.partition_point(|&row| row < rows.end - 1).min(grid.len() - 1);
    Some((grid.partition_point(|&row| row <= rows.start) - 1).min(last)..last + 1)
}

fn join(key: &str, batch: &RecordBatch, picks: &[&Pick]) -> Result<Joined> {
    let parts = picks.iter().map(|pick| finite(key, batch, pick)).collect::<Result<Vec<_>>>()?;
    let mut series = Series::new(parts.iter().map(|(part, _)| part.width).sum());
    let names = Pick::join(picks.iter().copied(), ", ");
    require!(series.width <= MAX_WIDTH, "{key} has more than {MAX_WIDTH} values a row in {names}");
    for row in 0..batch.num_rows() {
        parts.iter().for_each(|(part, _)| series.values.extend_from_slice(part.row(row)));
    }
    Ok(Joined { series, widths: parts.iter().map(|&(_, width)| width).collect() })
}

/// The picked columns, and the width of their feature. The other columns may hold anything.
fn finite(key: &str, batch: &RecordBatch, pick: &Pick) -> Result<(Series<f32>, usize)> {
    let name = &pick.feature;
    let missing = || invalid!("{key} has no column {name}, which the recording declares");
    let Series { width, values } = numbers(key, batch, name)?.ok_or_else(missing)?;
    let too_narrow = || invalid!("{key} has {width} values a row in {name}, so no {pick}; count from 0");
    let columns = pick.within(width).ok_or_else(too_narrow)?;
    let mut series = Series::new(columns.len());
    for (row, values) in values.chunks_exact(width).enumerate() {
        for column in columns.clone() {
            let value = values[column];
            require!(value.abs() <= MAX_MAGNITUDE, "{key} has {value:e} in {name}[{column}] at row {row}; correct it");
            series.values.push(value as f32);
        }
    }
    Ok((series, width))
}

/// From a column of text.
fn written_tasks(key: &str, batch: &RecordBatch, name: &str, grid: &[usize]) -> Result<Vec<(usize, String)>> {
    let text = |&row: &usize| match &texts_at(batch, name, row)[..] {
        [] => Err(invalid!("{key} has no text in {name} at row {row}; give another --task-column, or --task")),
        texts => Ok(canonical(&texts.join("; "))),
    };
    let mut tasks = Vec::from_iter(grid.iter().map(text).collect::<Result<Vec<_>>>()?.into_iter().enumerate());
    tasks.dedup_by(|later, earlier| later.1 == earlier.1);
    Ok(tasks)
}

/// A row without a known task has the episode's.
fn indexed_tasks(
    column: &str,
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
        warnings
            .push(format!("its {column} {index} is not among the tasks in meta/, so the episode's tasks are taken"));
    }
    let mut tasks: Vec<_> = grid.iter().map(|&row| text(indices[row]).unwrap_or(&listed)).enumerate().collect();
    tasks.dedup_by_key(|&mut (_, task)| task);
    tasks.into_iter().map(|(step, task)| (step, task.clone())).collect()
}
