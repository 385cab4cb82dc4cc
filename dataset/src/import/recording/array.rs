//! An array of HDF5 or Zarr, read a few rows at a time. Its first axis is time.

use std::fmt::Display;
use std::ops::Range;

use half::f16;
use lockstep_store::{Error, Result, invalid, require};

/// The most bytes of one read, and of one chunk.
pub const MAX_BYTES: usize = 1 << 30;
/// Rows are read together until they are about this large, and beyond it only to finish a chunk.
const WINDOW_BYTES: usize = 2 << 20;
const MAX_WINDOW_BYTES: usize = 32 << 20;

pub struct Array {
    /// Its file and its path there, for errors.
    pub name: String,
    pub shape: Vec<usize>,
    pub element: Element,
    /// How many rows are compressed together.
    pub chunk_rows: usize,
    /// An error if it is stored in a way that import cannot read, which matters only if it is used.
    pub data: Result<Box<dyn Data>>,
}

/// Where an array's values come from.
pub trait Data: Send + Sync {
    /// The elements of some rows, in C order.
    fn bytes(&self, rows: Range<usize>) -> Result<Vec<u8>>;

    /// The text in each of some rows, where the element is [`Element::Text`].
    fn texts(&self, rows: Range<usize>) -> Result<Vec<String>>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    Number(Number),
    /// A string of this many bytes, padded with zeros.
    Bytes(usize),
    /// The same, in little-endian UTF-32.
    Utf32(usize),
    /// A string of any length.
    Text,
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Number {
    pub kind: Kind,
    /// In bytes.
    pub size: usize,
    pub is_big_endian: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Float,
    Signed,
    Unsigned,
}

impl Element {
    pub const BYTE: Element = Element::Number(Number { kind: Kind::Unsigned, size: 1, is_big_endian: false });

    pub fn number(kind: Kind, size: usize, is_big_endian: bool) -> Element {
        match (kind, size) {
            (Kind::Float, 1) => Element::Other,
            (_, 1 | 2 | 4 | 8) => Element::Number(Number { kind, size, is_big_endian: is_big_endian && size > 1 }),
            _ => Element::Other,
        }
    }

    /// In bytes. It is 1 where there is no fixed size.
    pub fn size(self) -> usize {
        match self {
            Element::Number(Number { size, .. }) | Element::Bytes(size) | Element::Utf32(size) => size.max(1),
            Element::Text | Element::Other => 1,
        }
    }

    pub fn is_text(self) -> bool {
        matches!(self, Element::Bytes(_) | Element::Utf32(_) | Element::Text)
    }
}

impl Number {
    pub fn values(self, bytes: &[u8]) -> Vec<f64> {
        fn all<const N: usize>(number: Number, bytes: &[u8], value: impl Fn([u8; N]) -> f64) -> Vec<f64> {
            let in_order = |mut word: [u8; N]| {
                if number.is_big_endian {
                    word.reverse();
                }
                word
            };
            bytes.as_chunks().0.iter().map(|&word| value(in_order(word))).collect()
        }
        match (self.kind, self.size) {
            (Kind::Float, 2) => all(self, bytes, |word| f16::from_le_bytes(word).into()),
            (Kind::Float, 4) => all(self, bytes, |word| f32::from_le_bytes(word).into()),
            (Kind::Float, _) => all(self, bytes, f64::from_le_bytes),
            (Kind::Signed, 1) => all(self, bytes, |word| i8::from_le_bytes(word).into()),
            (Kind::Signed, 2) => all(self, bytes, |word| i16::from_le_bytes(word).into()),
            (Kind::Signed, 4) => all(self, bytes, |word| i32::from_le_bytes(word).into()),
            (Kind::Signed, _) => all(self, bytes, |word| i64::from_le_bytes(word) as f64),
            (Kind::Unsigned, 1) => all(self, bytes, |word| u8::from_le_bytes(word).into()),
            (Kind::Unsigned, 2) => all(self, bytes, |word| u16::from_le_bytes(word).into()),
            (Kind::Unsigned, 4) => all(self, bytes, |word| u32::from_le_bytes(word).into()),
            (Kind::Unsigned, _) => all(self, bytes, |word| u64::from_le_bytes(word) as f64),
        }
    }

    /// A value as such an element holds it.
    pub fn bytes(self, value: f64) -> Vec<u8> {
        let bits = match (self.kind, self.size) {
            (Kind::Float, 2) => f16::from_f64(value).to_bits().into(),
            (Kind::Float, 4) => (value as f32).to_bits().into(),
            (Kind::Float, _) => value.to_bits(),
            (Kind::Signed, _) => value as i64 as u64,
            (Kind::Unsigned, _) => value as u64,
        };
        let mut bytes = bits.to_le_bytes()[..self.size].to_vec();
        if self.is_big_endian {
            bytes.reverse();
        }
        bytes
    }
}

impl Array {
    /// A scalar has one.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    /// Elements in a row.
    pub fn width(&self) -> usize {
        count(self.row_shape())
    }

    pub fn row_bytes(&self) -> usize {
        self.width().saturating_mul(self.element.size())
    }

    /// The end of the rows that are best read together with this one.
    pub fn window_end(&self, row: usize) -> usize {
        let rows_in = |bytes: usize| (bytes / self.row_bytes().max(1)).max(1);
        let step = rows_in(WINDOW_BYTES).next_multiple_of(self.chunk_rows.max(1));
        (row + 1).next_multiple_of(step).min(row + rows_in(MAX_WINDOW_BYTES))
    }

    /// `rows` must be among its own.
    pub fn bytes(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let Array { name, shape, .. } = self;
        let data = self.data.as_ref().map_err(Error::clone)?;
        let size = rows.len().saturating_mul(self.row_bytes());
        require!((1..=MAX_BYTES).contains(&size), "{name} has the shape {shape:?}, which is empty or too large");
        let bytes = data.bytes(rows)?;
        require!(bytes.len() == size, "{name} has fewer values than its shape {shape:?}; restore it");
        Ok(bytes)
    }

    pub fn numbers(&self, rows: Range<usize>) -> Result<Vec<f64>> {
        match self.element {
            Element::Number(number) => Ok(number.values(&self.bytes(rows)?)),
            _ => Err(invalid!("{} does not hold numbers", self.name)),
        }
    }

    /// One for each row.
    pub fn texts(&self, rows: Range<usize>) -> Result<Vec<String>> {
        require!(self.width() == 1, "{} has the shape {:?}, not one text a row", self.name, self.shape);
        let each = |text: fn(&[u8]) -> String| {
            let bytes = self.bytes(rows.clone())?;
            Ok(bytes.chunks_exact(self.element.size()).map(|own| text(own).trim_end_matches('\0').into()).collect())
        };
        match self.element {
            Element::Bytes(_) => each(|bytes| String::from_utf8_lossy(bytes).into()),
            Element::Utf32(_) => each(|bytes| bytes.as_chunks().0.iter().filter_map(letter).collect()),
            Element::Text => self.data.as_ref().map_err(Error::clone)?.texts(rows),
            _ => Err(invalid!("{} does not hold text", self.name)),
        }
    }
}

fn letter(word: &[u8; 4]) -> Option<char> {
    char::from_u32(u32::from_le_bytes(*word))
}

/// The elements of a shape, or `usize::MAX` if there are more.
pub fn count(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}

/// The error for a sound array that import cannot read. It never makes an episode unusable.
pub fn unsupported(name: &str, what: impl Display, cure: &str) -> Error {
    let cause = format!("it is stored with {what}, which import does not read; {cure}, or leave it out");
    Error::Refused { verb: "read", url: name.into(), cause }
}
