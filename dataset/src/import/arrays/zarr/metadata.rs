//! What describes a Zarr array: `.zarray` in version 2 of the format, and `zarr.json` in version 3.

use serde_json::Value;

use super::codecs::Codec;
use crate::import::recording::array::{Element, Kind, MAX_BYTES, count};

pub const DOCUMENTS: [&str; 2] = [".zarray", "zarr.json"];
/// Each chunk of a shard takes 16 bytes of its index.
const MAX_CHUNKS_IN_SHARD: usize = 1 << 24;

pub struct Metadata {
    pub shape: Vec<usize>,
    pub element: Element,
    /// If import cannot read it, what it is stored with.
    pub storage: Result<Storage, String>,
}

pub struct Storage {
    /// The shape of what is compressed together.
    pub chunk: Vec<usize>,
    /// In the order in which they were applied.
    pub codecs: Vec<Codec>,
    /// One element, as it stands where nothing was written.
    pub fill: Vec<u8>,
    /// A file's name is this, and then its coordinates with the separator between them.
    pub prefix: String,
    pub separator: String,
    pub sharding: Option<Sharding>,
}

/// Many chunks in one file.
pub struct Sharding {
    /// Chunks along each axis.
    pub chunks: Vec<usize>,
    pub index_codecs: Vec<Codec>,
    pub is_index_first: bool,
}

impl Metadata {
    /// `None` if the document lacks what every array has.
    pub fn parse(document: &Value) -> Option<Metadata> {
        let shape = lengths(&document["shape"])?;
        let (element, storage) = match document["zarr_format"].as_u64()? {
            2 => version_2(document)?,
            3 => version_3(document)?,
            _ => return None,
        };
        let fits = |storage: &Storage| storage.chunk.len() == shape.len() && !storage.chunk.contains(&0);
        if !storage.as_ref().ok().is_none_or(fits) {
            return None;
        }
        let storage = storage.and_then(|storage| match count(&storage.chunk).saturating_mul(element.size()) {
            _ if shape.is_empty() => Err("no axes".into()),
            0..=MAX_BYTES => Ok(storage),
            _ => Err(format!("chunks of {:?}, larger than 1 GiB", storage.chunk)),
        });
        Some(Metadata { shape, element, storage })
    }
}

fn lengths(list: &Value) -> Option<Vec<usize>> {
    list.as_array()?.iter().map(|length| length.as_u64().map(|length| length as usize)).collect()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Fill values of text, and those that are given as bits, count as zeros.
fn fill(element: Element, value: &Value) -> Vec<u8> {
    let number = value.as_f64().or(value.as_bool().map(f64::from)).or_else(|| value.as_str()?.parse().ok());
    match element {
        Element::Number(kind) => kind.bytes(number.unwrap_or(0.0)),
        _ => vec![0],
    }
}

/// NumPy's name of a type, such as `<f4`.
fn numpy_element(name: &str) -> Option<Element> {
    let (is_big_endian, size) = (name.starts_with('>'), name.get(2..)?.parse::<u32>().ok()? as usize);
    Some(match name.get(1..2)? {
        "f" => Element::number(Kind::Float, size, is_big_endian),
        "i" => Element::number(Kind::Signed, size, is_big_endian),
        "u" | "b" => Element::number(Kind::Unsigned, size, is_big_endian),
        "S" => Element::Bytes(size),
        "U" if !is_big_endian => Element::Utf32(4 * size),
        _ => return None,
    })
}

fn version_2(document: &Value) -> Option<(Element, Result<Storage, String>)> {
    let mut steps = items(&document["filters"]).to_vec();
    let is_text = steps.first().is_some_and(|filter| filter["id"] == "vlen-utf8");
    steps.drain(..usize::from(is_text));
    steps.extend(Some(document["compressor"].clone()).filter(Value::is_object));
    let element = document["dtype"].as_str().and_then(numpy_element).unwrap_or(Element::Other);
    let element = if is_text { Element::Text } else { element };

    let chunk = lengths(&document["chunks"])?;
    let codecs: Result<_, _> = match document["order"] == "F" && chunk.len() > 1 {
        true => Err("Fortran order".into()),
        false => steps.iter().map(|step| Codec::named(step["id"].as_str().unwrap_or_default(), step)).collect(),
    };
    let separator = document["dimension_separator"].as_str().unwrap_or(".").into();
    let fill = fill(element, &document["fill_value"]);
    Some((
        element,
        codecs.map(|codecs| Storage { chunk, codecs, fill, prefix: String::new(), separator, sharding: None }),
    ))
}

/// An extension is its name, or an object with a name and a configuration.
fn name_of(extension: &Value) -> &str {
    extension.as_str().or(extension["name"].as_str()).unwrap_or_default()
}

fn version_3(document: &Value) -> Option<(Element, Result<Storage, String>)> {
    let outer = items(&document["codecs"]);
    let shards = outer.first().filter(|codec| name_of(codec) == "sharding_indexed").map(|of| &of["configuration"]);
    let chain = shards.map_or(outer, |shards| items(&shards["codecs"]));
    let is_big_endian = chain.first()?["configuration"]["endian"] == "big";

    let kind = &document["data_type"];
    let length = kind["configuration"]["length_bytes"].as_u64().unwrap_or(0) as usize;
    let number = |prefix: &str, own| {
        Some(Element::number(own, name_of(kind).strip_prefix(prefix)?.parse::<usize>().ok()? / 8, is_big_endian))
    };
    let element = match name_of(kind) {
        "bool" => Element::BYTE,
        "string" => Element::Text,
        "null_terminated_bytes" => Element::Bytes(length),
        "fixed_length_utf32" if !is_big_endian => Element::Utf32(length),
        _ => {
            let number =
                number("float", Kind::Float).or(number("int", Kind::Signed)).or(number("uint", Kind::Unsigned));
            number.unwrap_or(Element::Other)
        }
    };

    let storage = || {
        let (grid, keys) = (&document["chunk_grid"], &document["chunk_key_encoding"]);
        let file = lengths(&grid["configuration"]["chunk_shape"]).ok_or(format!("the chunk grid {}", name_of(grid)))?;
        let separator = keys["configuration"]["separator"].as_str();
        let (prefix, separator) = match name_of(keys) {
            "default" => (format!("c{}", separator.unwrap_or("/")), separator.unwrap_or("/").into()),
            "v2" => (String::new(), separator.unwrap_or(".").into()),
            other => return Err(format!("the chunk keys {other}")),
        };
        let (chunk, sharding) = match shards {
            Some(_) if outer.len() > 1 => return Err("shards that are compressed as a whole".into()),
            Some(shards) => sharding(shards, &file).map(|(chunk, sharding)| (chunk, Some(sharding)))?,
            None => (file, None),
        };
        let fill = fill(element, &document["fill_value"]);
        Ok(Storage { chunk, codecs: after_serializer(chain)?, fill, prefix, separator, sharding })
    };
    Some((element, storage()))
}

/// The codecs that follow the one that turns an array into bytes.
fn after_serializer(chain: &[Value]) -> Result<Vec<Codec>, String> {
    match chain {
        [first, rest @ ..] if matches!(name_of(first), "bytes" | "vlen-utf8") => {
            rest.iter().map(|codec| Codec::named(name_of(codec), &codec["configuration"])).collect()
        }
        _ => Err(format!("the codec {}", chain.first().map_or("", name_of))),
    }
}

/// Also returns the shape of a chunk.
fn sharding(configuration: &Value, file: &[usize]) -> Result<(Vec<usize>, Sharding), String> {
    let odd = || format!("shards of {file:?} in chunks of {}", configuration["chunk_shape"]);
    let chunk = lengths(&configuration["chunk_shape"]).filter(|chunk| chunk.len() == file.len()).ok_or_else(odd)?;
    let chunks = file.iter().zip(&chunk).map(|(&file, &chunk)| file.checked_div(chunk).filter(|n| n * chunk == file));
    let chunks = chunks.collect::<Option<Vec<_>>>().filter(|of| (1..=MAX_CHUNKS_IN_SHARD).contains(&count(of)));
    let of_index = items(&configuration["index_codecs"]);
    let index_codecs = after_serializer(of_index)?;
    if of_index[0]["configuration"]["endian"] == "big" || index_codecs.iter().any(|codec| *codec != Codec::Crc32c) {
        return Err("an unusual index of its shards".into());
    }
    let is_index_first = configuration["index_location"] == "start";
    Ok((chunk, Sharding { chunks: chunks.ok_or_else(odd)?, index_codecs, is_index_first }))
}
