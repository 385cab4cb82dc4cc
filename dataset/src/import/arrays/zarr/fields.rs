//! Reads the fields of a chunk, which may end early.

/// What is wrong with some bytes.
pub type Fault = Box<dyn std::error::Error>;

/// `length` bytes from `start` on.
pub fn part(bytes: &[u8], start: usize, length: usize) -> Result<&[u8], Fault> {
    Ok(bytes.get(start..start + length).ok_or("it ends early")?)
}

/// The little-endian number of four bytes at `start`.
pub fn word(bytes: &[u8], start: usize) -> Result<usize, Fault> {
    Ok(u32::from_le_bytes(part(bytes, start, 4)?.try_into()?) as usize)
}
