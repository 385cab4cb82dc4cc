//! One of a recording's Parquet files, read a few rows and columns at a time, whichever types its writer chose.

use std::fmt::Display;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Decimal256Type, Float16Type, Float32Type, Float64Type};
use arrow_array::{Array, ArrayRef, RecordBatch, downcast_integer_array};
use arrow_schema::DataType;
use lockstep_store::{Error, Result, invalid, require};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::ColumnChunkMetaData;

use super::files::{Files, Local};
use crate::episode::Series;
use crate::import::machine;

const MAGIC: &[u8; 4] = b"PAR1";
pub const MAX_WIDTH: usize = 1024;

pub struct ParquetTable {
    pub key: String,
    file: Local,
    metadata: ArrowReaderMetadata,
    /// The first row of each row group, and then the number of rows.
    starts: Vec<usize>,
}

impl ParquetTable {
    pub fn open(files: &Files, key: &str) -> Result<ParquetTable> {
        let file = files.open(key)?;
        let size = files.size(key).unwrap_or(0);
        let reader = file.reader(key)?;
        let has_magic = |at: u64| {
            let mut word = [0; 4];
            reader.read_exact_at(&mut word, at).map(|()| word == *MAGIC).map_err(|error| unreadable(key, error))
        };
        require!(
            size < 4 || !has_magic(0)? || (size > 4 && has_magic(size - 4)?),
            "{key} is unfinished: it has no footer, as after an interrupted recording or copy; restore it"
        );
        // Without the writer's own Arrow schema, every kind of list reads as a plain one.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let metadata = ArrowReaderMetadata::load(&reader, options).map_err(|error| unreadable(key, error))?;
        // The library panics on these, or asks for as much memory as they say.
        let is_inside = |chunk: &ColumnChunkMetaData| {
            let offsets =
                [chunk.data_page_offset(), chunk.compressed_size(), chunk.dictionary_page_offset().unwrap_or(0)];
            offsets.iter().all(|offset| (0..size as i64).contains(offset))
        };
        let mut starts = vec![0];
        for group in metadata.metadata().row_groups() {
            let rows = u32::try_from(group.num_rows()).ok().filter(|_| group.columns().iter().all(is_inside));
            let rows = rows.ok_or_else(|| unreadable(key, "its footer points outside it"))?;
            starts.push(starts[starts.len() - 1] + rows as usize);
        }
        Ok(ParquetTable { key: key.into(), file, metadata, starts })
    }

    pub fn rows(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    pub fn has(&self, column: &str) -> bool {
        self.metadata.schema().column_with_name(column).is_some()
    }

    /// Reads those of the columns that it has. `rows` must not be empty.
    pub fn read(&self, columns: &[&str], rows: Range<usize>) -> Result<RecordBatch> {
        let mut batches = self.batches(columns, rows.clone(), rows.len())?;
        let batch = batches.next().transpose()?.filter(|batch| batch.num_rows() == rows.len());
        batch.ok_or_else(|| self.lacks_rows())
    }

    pub fn batches(
        &self,
        columns: &[&str],
        rows: Range<usize>,
        at_once: usize,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(self.file.reader(&self.key)?, self.metadata.clone());
        let wanted = columns.iter().filter_map(|name| builder.schema().index_of(name).ok());
        let mask = ProjectionMask::roots(builder.parquet_schema(), wanted);
        let first = self.starts.partition_point(|&start| start <= rows.start) - 1;
        let groups = first..self.starts.partition_point(|&start| start < rows.end);
        let builder = builder.with_projection(mask).with_batch_size(at_once).with_row_groups(groups.collect());
        let reader = builder.with_offset(rows.start - self.starts[first]).with_limit(rows.len()).build();
        let key = self.key.clone();
        Ok(reader.map_err(|error| unreadable(&key, error))?.map(move |batch| batch.map_err(|e| unreadable(&key, e))))
    }

    pub fn lacks_rows(&self) -> Error {
        unreadable(&self.key, format!("it does not have the {} rows that its footer counts", self.rows()))
    }
}

fn unreadable(key: &str, cause: impl Display) -> Error {
    machine::unreadable(key, &cause, format!("{key} is not readable as Parquet ({cause}); restore it"))
}

/// A column of scalars, lists or nested lists of any numeric type, as flat rows. `None` if there is no such column.
pub fn numbers(key: &str, batch: &RecordBatch, name: &str) -> Result<Option<Series<f64>>> {
    let Some(column) = batch.column_by_name(name) else { return Ok(None) };
    let mut array = column.clone();
    let mut width = 1;
    loop {
        if let Some(at) = array.logical_nulls().and_then(|nulls| nulls.iter().position(|valid| !valid)) {
            return Err(invalid!("{key} has a null in {name} at row {}; correct it", at / width));
        }
        let Some(list) = array.as_list_opt::<i32>() else { break };
        let length = list.value_length(0);
        if let Some(at) = (0..list.len()).find(|&at| list.value_length(at) != length) {
            let (row, other) = (at / width, list.value_length(at));
            return Err(invalid!("{key} has {other} values in {name} at row {row}, but {length} at row 0"));
        }
        width *= length as usize;
        require!((1..=MAX_WIDTH).contains(&width), "{key} has {width} values a row in {name}, not 1 to {MAX_WIDTH}");
        array = list.values().clone();
    }
    let values = floats(&array).ok_or_else(|| invalid!("{key} has {} in {name}, not numbers", array.data_type()))?;
    Ok(Some(Series { width, values }))
}

/// The values of an array of any of Parquet's types of numbers, or of booleans. That of a null is arbitrary.
fn floats(array: &dyn Array) -> Option<Vec<f64>> {
    let unscaled = |digits: String, scale: &i8| format!("{digits}e{}", -scale).parse().unwrap_or(f64::NAN);
    Some(downcast_integer_array! {
        array => array.values().iter().map(|&value| value as f64).collect(),
        DataType::Boolean => array.as_boolean().values().iter().map(f64::from).collect(),
        DataType::Float16 => array.as_primitive::<Float16Type>().values().iter().map(|value| value.to_f64()).collect(),
        DataType::Float32 => array.as_primitive::<Float32Type>().values().iter().map(|&value| value.into()).collect(),
        DataType::Float64 => array.as_primitive::<Float64Type>().values().to_vec(),
        DataType::Decimal128(_, scale) => {
            array.as_primitive::<Decimal128Type>().values().iter().map(|of| unscaled(of.to_string(), scale)).collect()
        }
        DataType::Decimal256(_, scale) => {
            array.as_primitive::<Decimal256Type>().values().iter().map(|of| unscaled(of.to_string(), scale)).collect()
        }
        _ => return None,
    })
}

/// One number a row, which may be in a list.
pub fn scalars(key: &str, batch: &RecordBatch, name: &str) -> Result<Option<Vec<f64>>> {
    let Some(Series { width, values }) = numbers(key, batch, name)? else { return Ok(None) };
    require!(width == 1, "{key} has {width} values a row in {name}, not one; correct it");
    Ok(Some(values))
}

/// A cell of metadata, which may be empty.
pub fn number_at(batch: &RecordBatch, name: &str, row: usize) -> Option<f64> {
    let cell = cell(batch, name, row).filter(|cell| !cell.is_empty() && cell.is_valid(0))?;
    let number = match cell.as_string_opt::<i32>() {
        Some(texts) => texts.value(0).trim().parse().ok()?,
        None => floats(&cell)?[0],
    };
    number.is_finite().then_some(number)
}

pub fn texts_at(batch: &RecordBatch, name: &str, row: usize) -> Vec<String> {
    let texts = |cell: ArrayRef| Some(cell.as_string_opt::<i32>()?.iter().flatten().map(String::from).collect());
    cell(batch, name, row).and_then(texts).unwrap_or_default()
}

fn cell(batch: &RecordBatch, name: &str, row: usize) -> Option<ArrayRef> {
    let column = batch.column_by_name(name)?;
    Some(column.as_list_opt::<i32>().map_or_else(|| column.slice(row, 1), |list| list.value(row)))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{BooleanArray, Decimal128Array, Float16Array, Int8Array, StringArray, UInt64Array};

    use super::*;

    #[test]
    fn numbers_of_every_type_are_read_and_only_metadata_may_have_them_as_text() {
        let decimals = Decimal128Array::from(vec![-1250]).with_precision_and_scale(9, 3).unwrap();
        let columns: [(ArrayRef, _, _); 8] = [
            (Arc::new(Int8Array::from(vec![-3])), Some(-3.0), true),
            (Arc::new(UInt64Array::from(vec![1 << 40])), Some(1_099_511_627_776.0), true),
            (Arc::new(Float16Array::from(vec![half::f16::from_f32(0.5)])), Some(0.5), true),
            (Arc::new(BooleanArray::from(vec![true])), Some(1.0), true),
            (Arc::new(decimals), Some(-1.25), true),
            (Arc::new(StringArray::from(vec!["7"])), Some(7.0), false),
            (Arc::new(StringArray::from(vec!["seven"])), None, false),
            (Arc::new(Int8Array::from(vec![None])), None, false),
        ];
        for (column, expected, is_data) in columns {
            let batch = RecordBatch::try_from_iter([("x", column)]).unwrap();
            assert_eq!(number_at(&batch, "x", 0), expected);
            assert_eq!(scalars("table", &batch, "x").ok().flatten(), expected.filter(|_| is_data).map(|x| vec![x]));
        }
    }
}
