//! The groups, arrays and attributes of an HDF5 file.

use std::ops::Range;
use std::sync::Arc;

use hdf5_pure::{AttrValue, ChunkIndex, Dataset, Datatype, DatatypeByteOrder, File, FormatError, Layout};
use lockstep_store::{Object, Result, Store, invalid, require};
use serde_json::Value;

use super::ranged::Ranged;
use crate::import::recording::array::{Array, Data, Element, Kind, count, unsupported};
use crate::import::recording::array_episode::{Attributes, Group};

/// Deflate, shuffle, Fletcher-32, scale-offset and LZF: all that h5py has without plugins, but for SZIP.
const FILTERS: [u16; 5] = [1, 2, 3, 6, 32000];
const CURE: &str = "store it again with h5py's default libver, and with gzip or no compression";
/// Links can lead in a circle.
const MAX_DEPTH: usize = 4;
/// The library takes a soft link of h5py's default format for an object at the undefined address.
const UNDEFINED_ADDRESS: u64 = u64::MAX;
const SOFT_LINK: &str = "a soft link";

pub struct Hdf5Group {
    file: Arc<Ranged>,
    group: hdf5_pure::Group,
    /// From the root, with a slash at its end.
    path: String,
    /// Whether its file has the format of HDF5 1.10 or later.
    is_of_newer_format: bool,
    /// Whether what was never written holds its array's fill value.
    fills: bool,
}

struct Source(Arc<Ranged>);

impl hdf5_pure::Source for Source {
    fn len(&self) -> u64 {
        self.0.size
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<(), FormatError> {
        if offset == UNDEFINED_ADDRESS {
            return Err(FormatError::Source(SOFT_LINK.into()));
        }
        self.0.read_at(offset, bytes).map_err(|error| FormatError::Source(error.to_string()))
    }
}

/// Words an error of the library about the object `name`.
fn checked<T>(file: &Ranged, name: &str, outcome: Result<T, hdf5_pure::Error>) -> Result<T> {
    use hdf5_pure::Error::{FileMarkedInUse, Format};
    file.unless_failed(outcome.map_err(|error| match error {
        Format(FormatError::UnsupportedVirtualLayout | FormatError::UnsupportedExternalStorage) => {
            unsupported(name, "links to other files", "copy their values in with h5repack")
        }
        Format(FormatError::Source(cause)) if cause == SOFT_LINK => {
            unsupported(name, SOFT_LINK, "make that a hard link")
        }
        FileMarkedInUse(_) => invalid!("{name} is unfinished: its writer has not closed it; wait, or run `h5clear -s`"),
        _ => invalid!("{name} is not readable as HDF5 ({error}); restore it"),
    }))
}

impl Hdf5Group {
    /// A file's root.
    pub fn open(store: &Store, object: &Object, fills: bool) -> Result<Hdf5Group> {
        let (file, Object { key, size }) = (Ranged::open(store, object)?, object);
        let opened = checked(&file, key, File::from_source(Source(file.clone())))?;
        let end = opened.superblock().eof_address;
        require!(end <= *size, "{key} is cut short: it has {size} of its {end} bytes; restore it");
        Ok(Hdf5Group {
            file,
            group: opened.root(),
            path: String::new(),
            is_of_newer_format: opened.superblock().version >= 3,
            fills,
        })
    }

    /// Its file, and its path unless it is the root.
    pub fn name(&self) -> String {
        self.name_of("").trim_end_matches(['/', ':']).into()
    }

    fn name_of(&self, path: &str) -> String {
        format!("{}:{}{path}", self.file.key, self.path)
    }

    fn checked<T>(&self, outcome: Result<T, hdf5_pure::Error>) -> Result<T> {
        checked(&self.file, &self.name(), outcome)
    }

    /// Each with its name.
    pub fn groups(&self) -> Result<Vec<(String, Hdf5Group)>> {
        let child = |(name, group): (String, _)| {
            let path = format!("{}{name}/", self.path);
            (name, Hdf5Group { file: self.file.clone(), group, path, ..*self })
        };
        Ok(self.checked(self.group.iter_groups())?.map(child).collect())
    }

    pub fn attributes(&self) -> Result<Attributes> {
        let mut all = Attributes::new();
        for (name, value) in self.checked(self.group.attrs())? {
            add_attribute(&mut all, name, json_of(&value));
        }
        Ok(all)
    }

    /// An error if import cannot read the array, or its recorder has not filled it.
    fn data(&self, name: &str, dataset: Dataset, shape: &[usize]) -> Result<Box<dyn Data>> {
        if let Some(what) = unknown_storage(&dataset, self.is_of_newer_format) {
            return Err(unsupported(name, what, CURE));
        }
        if matches!(dataset.datatype(), Ok(Datatype::VariableLength { is_string: false, .. })) {
            return Err(unsupported(name, "rows of different lengths", "pad them with zeros to one length"));
        }
        require!(
            self.fills || checked(&self.file, name, is_written(&dataset, shape))?,
            "{name} has values that were never written; restore it, or give --fill-missing-chunks to take its fill value"
        );
        Ok(Box::new(Hdf5Data { file: self.file.clone(), name: name.into(), dataset }))
    }

    fn add_paths(&self, start: &str, paths: &mut Vec<String>) -> Result<()> {
        paths.extend(self.checked(self.group.datasets())?.iter().map(|name| format!("{start}{name}")));
        if start.matches('/').count() < MAX_DEPTH {
            for (name, group) in self.groups()? {
                group.add_paths(&format!("{start}{name}/"), paths)?;
            }
        }
        Ok(())
    }
}

fn json_of(value: &AttrValue) -> Value {
    let text = value.as_str().or_else(|| value.as_strings()?.first().map(String::as_str));
    match text {
        Some(text) => serde_json::from_str(text).ok().filter(Value::is_object).unwrap_or_else(|| text.into()),
        None => value.as_f64().or(value.as_i64().map(|number| number as f64)).into(),
    }
}

fn add_attribute(all: &mut Attributes, name: String, value: Value) {
    let value = match value {
        Value::Object(fields) => {
            return fields.into_iter().for_each(|(field, value)| add_attribute(all, format!("{name}.{field}"), value));
        }
        // LIBERO's own scripts join the pieces of an instruction, and strip its quotes.
        Value::Array(pieces) if pieces.iter().all(Value::is_string) => {
            String::from_iter(pieces.iter().filter_map(Value::as_str)).into()
        }
        // So that 20 equals 20.0.
        Value::Number(number) => number.as_f64().into(),
        other => other,
    };
    let unquoted = value.as_str().and_then(|text| text.strip_prefix('"')?.strip_suffix('"')).map(Value::from);
    all.insert(name, unquoted.unwrap_or(value));
}

impl Group for Hdf5Group {
    fn paths(&self) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        self.add_paths("", &mut paths).map(|()| paths)
    }

    fn array(&self, path: &str) -> Result<Option<Arc<Array>>> {
        use hdf5_pure::Error::{Format, NotADataset, NotAGroup};
        let (file, name) = (&self.file, self.name_of(path));
        let dataset = match self.group.dataset(path) {
            Err(Format(FormatError::PathNotFound(_)) | NotADataset(_) | NotAGroup(_)) => {
                return file.unless_failed(Ok(None));
            }
            outcome => checked(file, &name, outcome)?,
        };
        let shape = Vec::from_iter(checked(file, &name, dataset.shape())?.into_iter().map(|length| length as usize));
        let element = element_of(&checked(file, &name, dataset.datatype())?);
        let chunk_rows = dataset.chunk_shape().ok().flatten().and_then(|chunk| chunk.first().copied()).unwrap_or(1);
        let data = self.data(&name, dataset, &shape);
        Ok(Some(Arc::new(Array { name, shape, element, chunk_rows: chunk_rows.min(u32::MAX.into()) as usize, data })))
    }
}

/// What an array is stored with, if the library lacks it.
fn unknown_storage(dataset: &Dataset, is_of_newer_format: bool) -> Option<String> {
    if let Some(filter) = dataset.filter_pipeline().iter().find(|filter| !FILTERS.contains(&filter.id)) {
        let known_as = filter.name.as_deref().map_or(String::new(), |name| format!(" ({name})"));
        return Some(format!("the HDF5 filter {}{known_as}", filter.id));
    }
    // The newer format has checksums, so a layout that does not parse is not a damaged one.
    let is_unknown = is_of_newer_format && matches!(dataset.chunk_index(), Err(_) | Ok(Some(ChunkIndex::BTreeV2)));
    is_unknown.then(|| "a newer kind of chunks, from libver=\"latest\"".into())
}

/// Recorders create their arrays first, and HDF5 gives zeros for what they have not got round to.
fn is_written(dataset: &Dataset, shape: &[usize]) -> Result<bool, hdf5_pure::Error> {
    Ok(match dataset.layout()? {
        Layout::Contiguous { address, .. } => address.is_some() || count(shape) == 0,
        Layout::Chunked { chunk_shape, .. } => {
            let along = shape.iter().zip(chunk_shape).map(|(length, own)| length.div_ceil(own.max(1) as usize));
            dataset.chunks()?.len() >= count(&Vec::from_iter(along))
        }
        _ => true,
    })
}

fn element_of(datatype: &Datatype) -> Element {
    let number =
        |kind, size: &u32, order: &_| Element::number(kind, *size as usize, *order == DatatypeByteOrder::BigEndian);
    match datatype {
        Datatype::FixedPoint { size, byte_order, layout } => {
            number(if layout.signed { Kind::Signed } else { Kind::Unsigned }, size, byte_order)
        }
        Datatype::FloatingPoint { size, byte_order, .. } => number(Kind::Float, size, byte_order),
        // h5py stores booleans so.
        Datatype::Enumeration { base_type, .. } => element_of(base_type),
        Datatype::String { size, .. } => Element::Bytes(*size as usize),
        Datatype::VariableLength { is_string: true, .. } => Element::Text,
        _ => Element::Other,
    }
}

struct Hdf5Data {
    file: Arc<Ranged>,
    name: String,
    dataset: Dataset,
}

impl Data for Hdf5Data {
    fn bytes(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        checked(&self.file, &self.name, self.dataset.read_raw_rows(rows.start as u64, rows.len() as u64))
    }

    fn texts(&self, rows: Range<usize>) -> Result<Vec<String>> {
        checked(&self.file, &self.name, self.dataset.read_string_rows(rows.start as u64, rows.len() as u64))
    }
}
