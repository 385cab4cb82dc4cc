//! An index or a count in JSON, which pandas may have written as `3.0`.

use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Whole(pub u64);

impl TryFrom<f64> for Whole {
    type Error = String;

    fn try_from(number: f64) -> Result<Whole, String> {
        match f64::from(number as u32) == number {
            true => Ok(Whole(number as u64)),
            false => Err(format!("{number} is not a whole number from 0 to {}", u32::MAX)),
        }
    }
}
