//! One episode's Parquet table, checked, at the recording's own rate.

use arrow_array::cast::AsArray;
use arrow_array::types::Float64Type;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_schema::DataType;
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::ColumnChunkMetaData;

use super::columns::{Columns, TOUCH_WIDTH};
use crate::episode::{MAX_FRAMES, Series};
use crate::error::require;
use crate::{Error, RATE_HZ, Result};

const TIMESTAMP: &str = "timestamp";
const EPISODE: &str = "episode_index";
const MAX_WIDTH: usize = 1024;
/// Differences and squares of values up to this are still finite in f32.
const MAX_MAGNITUDE: f64 = 1e18;
/// A step between timestamps of more than this many frames is a gap.
const GAP_FRAMES: f64 = 2.0;

pub(super) struct Table {
    pub key: String,
    pub state: Series<f32>,
    pub action: Series<f32>,
    pub touch: Option<Series<f32>>,
    pub warning: Option<String>,
}

impl Table {
    pub fn read(key: &str, bytes: Bytes, episode: u64, columns: &Columns, fps: f64) -> Result<Table> {
        let names: Vec<_> =
            [columns.state, columns.action, TIMESTAMP, EPISODE].into_iter().chain(columns.touch).collect();
        let batch = decode(key, bytes, &names, fps)?;
        let optional = |name| batch.column_by_name(name).map(|array| numbers(key, name, array)).transpose();
        let required = |name| -> Result<Series<f32>> {
            let missing = || Error::Invalid(format!("{key} has no column {name}, which meta/info.json declares"));
            let Series { width, values } = optional(name)?.ok_or_else(missing)?;
            if let Some(at) = values.iter().position(|value| value.is_nan() || value.abs() > MAX_MAGNITUDE) {
                let (value, row, column) = (values[at], at / width, at % width);
                return Err(Error::Invalid(format!(
                    "{key} has {value:e} in {name}[{column}] at row {row}; correct it"
                )));
            }
            Ok(Series { width, values: values.into_iter().map(|value| value as f32).collect() })
        };

        let (state, action) = (required(columns.state)?, required(columns.action)?);
        let touch = columns.touch.map(required).transpose()?;
        if let (Some(name), Some(Series { width, .. })) = (columns.touch, &touch) {
            require!(*width == TOUCH_WIDTH, "{key} has {width} numbers a row in {name}, not {TOUCH_WIDTH}");
        }
        if let Some(other) = optional(EPISODE)?.and_then(|ids| ids.values.into_iter().find(|&id| id != episode as f64))
        {
            return Err(Error::Invalid(format!("{key} holds rows of episode {other}; correct its {EPISODE} column")));
        }
        let warning = optional(TIMESTAMP)?.map(|times| check_times(key, &times.values, fps)).transpose()?.flatten();
        Ok(Table { key: key.into(), state, action, touch, warning })
    }

    pub fn rows(&self) -> usize {
        self.state.len()
    }
}

fn decode(key: &str, bytes: Bytes, names: &[&str], fps: f64) -> Result<RecordBatch> {
    let unreadable = |cause: String| Error::Invalid(format!("{key} is not readable as Parquet ({cause}); restore it"));
    require!(
        bytes.ends_with(b"PAR1") || !bytes.starts_with(b"PAR1"),
        "{key} is unfinished: it has no footer, as after an interrupted recording or copy; restore it"
    );
    // Without the writer's own Arrow schema, every kind of list reads as a plain one.
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(bytes, options);
    let builder = builder.map_err(|error| unreadable(error.to_string()))?;
    // The library panics on these.
    let negative = |chunk: &ColumnChunkMetaData| {
        chunk.data_page_offset().min(chunk.compressed_size()).min(chunk.dictionary_page_offset().unwrap_or(0)) < 0
    };
    if builder.metadata().row_groups().iter().flat_map(|group| group.columns()).any(negative) {
        return Err(unreadable("its footer has a negative offset".into()));
    }
    let rows = builder.metadata().file_metadata().num_rows();
    require!(rows > 0, "{key} has no rows; remove the episode from meta/episodes.jsonl");
    let most_seconds = MAX_FRAMES / RATE_HZ as usize;
    require!(
        rows as f64 <= most_seconds as f64 * fps,
        "{key} has {rows} rows, and an episode may last at most {} minutes; split it",
        most_seconds / 60
    );
    let fields = builder.schema().fields().iter().enumerate();
    let wanted = fields.filter(|(_, field)| names.contains(&field.name().as_str())).map(|(index, _)| index);
    let mask = ProjectionMask::roots(builder.parquet_schema(), wanted);
    let reader = builder.with_projection(mask).with_batch_size(rows as usize).build();
    match reader.map_err(|error| unreadable(error.to_string()))?.next() {
        Some(Ok(batch)) if batch.num_rows() == rows as usize => Ok(batch),
        Some(Err(error)) => Err(unreadable(error.to_string())),
        _ => Err(unreadable(format!("it does not have the {rows} rows that its footer counts"))),
    }
}

/// A column of scalars, lists or nested lists of any numeric type, as flat rows.
fn numbers(key: &str, name: &str, column: &ArrayRef) -> Result<Series<f64>> {
    let (mut array, mut width) = (column.clone(), 1);
    loop {
        if let Some(at) = (0..array.len()).find(|&at| array.is_null(at)) {
            return Err(Error::Invalid(format!("{key} has a null in {name} at row {}; correct it", at / width)));
        }
        let Some(list) = array.as_list_opt::<i32>() else { break };
        let length = list.value_length(0);
        if let Some(at) = (0..list.len()).find(|&at| list.value_length(at) != length) {
            let (row, other) = (at / width, list.value_length(at));
            return Err(Error::Invalid(format!(
                "{key} has {other} values in {name} at row {row}, but {length} at row 0"
            )));
        }
        width *= length as usize;
        require!((1..=MAX_WIDTH).contains(&width), "{key} has {width} values a row in {name}, not 1 to {MAX_WIDTH}");
        array = list.values().clone();
    }
    let kind = array.data_type();
    let numeric = kind.is_numeric() || *kind == DataType::Boolean;
    let cast = arrow_cast::cast(&array, &DataType::Float64).ok().filter(|_| numeric);
    let cast = cast.ok_or_else(|| Error::Invalid(format!("{key} has {kind} in {name}, not numbers")))?;
    Ok(Series { width, values: cast.as_primitive::<Float64Type>().values().to_vec() })
}

/// Rows are taken to be 1 / fps apart. Timestamps only tell how true that is.
fn check_times(key: &str, times: &[f64], fps: f64) -> Result<Option<String>> {
    let steps: Vec<f64> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    if let Some(row) = steps.iter().position(|step| !(0.0..f64::INFINITY).contains(step)) {
        let (from, to) = (times[row], times[row + 1]);
        return Err(Error::Invalid(format!(
            "in {key}, time goes from {from:.3} to {to:.3} s after row {row}; correct it"
        )));
    }
    let (took, nominal) = (steps.iter().sum::<f64>(), steps.len() as f64 / fps);
    let gaps = steps.iter().filter(|&&step| step * fps > GAP_FRAMES).count();
    let drifts = (took - nominal).abs() > (GAP_FRAMES / fps).max(0.05 * nominal);
    let longest = steps.iter().copied().fold(0.0, f64::max);
    Ok((gaps > 0 || drifts).then(|| {
        format!(
            "its timestamps span {took:.2} s with steps of up to {longest:.3} s, \
             but its rows were taken for {nominal:.2} s at an even {fps} fps"
        )
    }))
}
