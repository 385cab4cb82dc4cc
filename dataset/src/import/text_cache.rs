//! `text_cache.npz` of FACT's layout. The names of its arrays are not published, so only a clear case is taken.

use std::collections::HashMap;
use std::io::{self, Cursor};

use half::f16;
use half::slice::HalfFloatSliceExt;
use npyz::NpyFile;
use zip::ZipArchive;

use super::precomputed::halves;
use super::source::Source;
use crate::{Error, MAX_TOKENS, Result, TextEncoder, TextEncoding};

const KEY: &str = "text_cache.npz";
const MAX_UNPACKED_BYTES: u128 = 8 << 30;

pub(super) struct TextCache {
    width: usize,
    /// Without padding.
    tokens: HashMap<String, Vec<f16>>,
}

struct Array {
    name: String,
    shape: Vec<usize>,
    content: Content,
}

enum Content {
    Floats(Vec<f16>),
    Integers(Vec<i64>),
    Texts(Vec<String>),
    Other,
}

impl TextCache {
    /// `None` if there is no such file. [`Error::Invalid`] says why one cannot be used.
    pub fn read(source: &Source) -> Result<Option<TextCache>> {
        let Some(bytes) = source.files.store.get(KEY)? else { return Ok(None) };
        let cure = "encode the instructions anew with --text-encoder umt5:PATH";
        let arrays = arrays(&bytes).map_err(|error| Error::Invalid(format!("cannot read {KEY} ({error}); {cure}")))?;
        let cache = by_name(&arrays, source).or_else(|| stacked(&arrays)).filter(TextCache::is_sound);
        let listed = arrays.iter().take(8).map(|array| format!("{} {:?}", array.name, array.shape));
        let listed = listed.collect::<Vec<_>>().join(", ");
        let unclear =
            || Error::Invalid(format!("cannot tell which tokens of {KEY} ({listed}) are which task's; {cure}"));
        cache.map(Some).ok_or_else(unclear)
    }

    fn is_sound(&self) -> bool {
        self.tokens.values().all(|tokens| (self.width..=MAX_TOKENS * self.width).contains(&tokens.len()))
    }

    pub fn lacks<'a>(&self, tasks: &'a [String]) -> Option<&'a String> {
        tasks.iter().find(|task| !self.tokens.contains_key(*task))
    }
}

impl TextEncoder for TextCache {
    fn encoding(&self) -> TextEncoding {
        TextEncoding { identity: "precomputed".into(), width: self.width }
    }

    fn encode(&self, tasks: &[String]) -> Result<Vec<Vec<f32>>> {
        if let Some(task) = self.lacks(tasks) {
            return Err(Error::Invalid(format!(
                "{KEY} lacks the task {task:?}; use --text-encoder umt5:PATH, or none"
            )));
        }
        Ok(tasks.iter().map(|task| self.tokens[task].to_f32_vec()).collect())
    }
}

/// One `[tokens, width]` array for each task, named by its text or its index.
fn by_name(arrays: &[Array], source: &Source) -> Option<TextCache> {
    let named: HashMap<&str, &Array> = arrays.iter().map(|array| (array.name.as_str(), array)).collect();
    let mut cache = None;
    for (index, task) in &source.tasks {
        let names = [task.clone(), index.to_string(), format!("task_{index}")];
        let array = names.iter().find_map(|name| named.get(name.as_str()))?;
        let (Content::Floats(values), &[_, width @ (1..)]) = (&array.content, &array.shape[..]) else { return None };
        let cache = cache.get_or_insert(TextCache { width, tokens: HashMap::new() });
        // Any further array could be a mask that we would fail to apply.
        (width == cache.width && arrays.len() == source.tasks.len()).then_some(())?;
        cache.tokens.insert(task.clone(), before_zeros(values, width).to_vec());
    }
    cache
}

/// One `[tasks, tokens, width]` array, the tasks' texts, and perhaps a mask or the lengths.
fn stacked(arrays: &[Array]) -> Option<TextCache> {
    let (mut all, mut texts, mut lengths) = (None, None, None);
    for array in arrays {
        let is_second = match (&array.content, &array.shape[..]) {
            (Content::Floats(values), &[_, tokens @ (1..), width @ (1..)]) => {
                all.replace((values, tokens, width)).is_some()
            }
            (Content::Texts(values), [_]) => texts.replace(values).is_some(),
            (Content::Integers(mask), &[_, tokens @ (1..)]) if array.name.contains("mask") => {
                let length = |mask: &[i64]| mask.iter().take_while(|&&real| real != 0).count();
                lengths.replace(mask.chunks(tokens).map(length).collect::<Vec<_>>()).is_some()
            }
            (Content::Integers(counts), [_]) if array.name.contains("len") => {
                lengths.replace(counts.iter().map(|&count| count as usize).collect()).is_some()
            }
            _ => true,
        };
        (!is_second).then_some(())?;
    }
    let ((values, tokens, width), texts) = (all?, texts?);
    (values.len() == texts.len() * tokens * width).then_some(())?;
    let of_task = |(at, (task, values)): (usize, (&String, &[f16]))| match &lengths {
        Some(lengths) => Some((task.clone(), values.get(..lengths.get(at)?.checked_mul(width)?)?.to_vec())),
        None => Some((task.clone(), before_zeros(values, width).to_vec())),
    };
    let tokens = texts.iter().zip(values.chunks(tokens * width)).enumerate().map(of_task).collect::<Option<_>>()?;
    Some(TextCache { width, tokens })
}

fn before_zeros(values: &[f16], width: usize) -> &[f16] {
    &values[..values.iter().rposition(|&value| value != f16::ZERO).map_or(0, |last| (last / width + 1) * width)]
}

fn arrays(bytes: &[u8]) -> io::Result<Vec<Array>> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    if archive.decompressed_size().is_some_and(|size| size > MAX_UNPACKED_BYTES) {
        return Err(io::Error::other("it holds more than 8 GiB"));
    }
    let array = |index| {
        let file = archive.by_index(index)?;
        let name = file.name()?.trim_end_matches(".npy").to_string();
        let array = NpyFile::new(file)?;
        let (shape, kind) = (array.shape().iter().map(|&length| length as usize).collect(), array.dtype().descr());
        let content = match kind.trim_matches(['\'', '<', '>', '|']) {
            "f2" | "f4" => Content::Floats(halves(array)?),
            "i8" => Content::Integers(array.into_vec()?),
            "i4" => Content::Integers(array.into_vec::<i32>()?.into_iter().map(i64::from).collect()),
            "b1" => Content::Integers(array.into_vec::<bool>()?.into_iter().map(i64::from).collect()),
            kind if kind.starts_with('U') => Content::Texts(array.into_vec()?),
            _ => Content::Other,
        };
        Ok(Array { name, shape, content })
    };
    (0..ZipArchive::new(Cursor::new(bytes))?.len()).map(array).collect()
}
