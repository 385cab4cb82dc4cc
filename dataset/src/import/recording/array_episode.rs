//! The arrays of one episode, read as the columns of a table.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::types::Float64Type;
use arrow_array::{ArrayRef, ListArray, RecordBatch, StringArray};
use lockstep_store::{Result, invalid, require};
use serde_json::Value;

use super::array::{Array, Element};
use super::columns::TIMESTAMP;
use super::parquet_table::MAX_WIDTH;

/// By name. The fields of one that holds JSON are named `attribute.field`.
pub type Attributes = BTreeMap<String, Value>;

/// A group of HDF5 or Zarr.
pub trait Group: Send + Sync {
    /// The paths of the arrays below it.
    fn paths(&self) -> Result<Vec<String>>;

    /// `None` if there is no such array.
    fn array(&self, path: &str) -> Result<Option<Arc<Array>>>;
}

pub struct Episode {
    /// Where it is, for errors.
    pub key: String,
    pub group: Arc<dyn Group>,
    /// Its own, and those of its file.
    pub attributes: Attributes,
    /// If the arrays hold all episodes one after another, its rows and the end of the last episode.
    pub span: Option<(Range<usize>, usize)>,
}

impl Episode {
    /// Its rows in the arrays. Unless the recording lists them, the array at `path` has as many.
    pub fn rows(&self, path: &str) -> Result<Range<usize>> {
        let rows = match &self.span {
            Some((span, _)) => span.clone(),
            None => 0..self.any_array(path)?.rows(),
        };
        require!(!rows.is_empty(), "{} has no rows; remove the episode", self.key);
        Ok(rows)
    }

    /// An array that has the episode's `rows`.
    pub fn array(&self, path: &str, rows: &Range<usize>) -> Result<Arc<Array>> {
        self.with_rows(self.any_array(path)?, rows)
    }

    /// `None` unless that array is a number for each row. Recorders also give its name to a date, or to several clocks.
    pub fn timestamps(&self, rows: &Range<usize>) -> Result<Option<Arc<Array>>> {
        let is_clock = |array: &Arc<Array>| matches!(array.element, Element::Number(_)) && array.width() == 1;
        Ok(self.group.array(TIMESTAMP)?.filter(is_clock).and_then(|array| self.with_rows(array, rows).ok()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.attributes.contains_key(name) || !matches!(self.group.array(name), Ok(None))
    }

    /// Reads those of the columns that it has. A text for the whole episode is given to each row.
    pub fn read(&self, columns: &[&str], rows: Range<usize>) -> Result<RecordBatch> {
        let mut found = Vec::new();
        for &name in columns {
            let array = if name == TIMESTAMP { self.timestamps(&rows)? } else { self.group.array(name)? };
            let text = self.attributes.get(name).and_then(Value::as_str).filter(|_| name != TIMESTAMP);
            let column = match (array, text) {
                (Some(array), _) if array.element.is_text() => self.texts(array, &rows)?,
                (Some(array), _) => self.numbers(array, &rows)?,
                (None, Some(text)) => Arc::new(StringArray::from(vec![text; rows.len()])),
                (None, None) => continue,
            };
            found.push((name, column));
        }
        RecordBatch::try_from_iter(found).map_err(|_| invalid!("{} has none of {}", self.key, columns.join(", ")))
    }

    fn any_array(&self, path: &str) -> Result<Arc<Array>> {
        self.group.array(path)?.ok_or_else(|| invalid!("{} has no {path}; restore it", self.key))
    }

    fn with_rows(&self, array: Arc<Array>, rows: &Range<usize>) -> Result<Arc<Array>> {
        let (name, own) = (&array.name, array.rows());
        let (wanted, known_by) = match self.span {
            Some((_, end)) => (end, "the last episode ends at"),
            None => (rows.end, "the episode's state has"),
        };
        require!(own == wanted, "{name} has {own} rows, but {known_by} {wanted}; correct it");
        Ok(array)
    }

    fn texts(&self, array: Arc<Array>, rows: &Range<usize>) -> Result<ArrayRef> {
        let texts = match array.rows() {
            1 => vec![array.texts(0..1)?.concat(); rows.len()],
            _ => self.with_rows(array, rows)?.texts(rows.clone())?,
        };
        Ok(Arc::new(StringArray::from(texts)))
    }

    fn numbers(&self, array: Arc<Array>, rows: &Range<usize>) -> Result<ArrayRef> {
        let array = self.with_rows(array, rows)?;
        let width = array.width();
        require!((1..=MAX_WIDTH).contains(&width), "{} has {width} values a row, not 1 to {MAX_WIDTH}", array.name);
        let values = array.numbers(rows.clone())?;
        let rows = values.chunks_exact(width).map(|row| Some(row.iter().copied().map(Some)));
        Ok(Arc::new(ListArray::from_iter_primitive::<Float64Type, _, _>(rows)))
    }
}
